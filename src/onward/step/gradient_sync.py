"""One objective at work on several processes, with the update that one process would make of all their batches."""

from __future__ import annotations

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from onward.compute.distributed.ddp import broadcast_buffers, broadcast_tensors
from onward.compute.distributed.sync_batch_norm import synchronised_batch_norm
from onward.compute.optimizers import non_model_parameters
from onward.core.errors import UsageError
from onward.core.review import Context, Review
from onward.data.reader import MicroBatch
from onward.data.uneven import padding_batch
from onward.metrics.window import Window
from onward.step.accumulation import Accumulation
from onward.step.forward import Term
from onward.step.objective import Objective
from onward.step.train_step import Learner

if TYPE_CHECKING:
    from onward.loop.loop import Run


class SharedLearner(Learner):
    """A step goes in rounds of one batch for each process. Before each backward pass they add up their counts."""

    def __init__(self, run: Run, name: str, objective: Objective) -> None:
        super().__init__(run, name, objective)
        sparse = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in run.model.modules())
        if self._needs_closure or sparse:
            what = "sparse gradients" if sparse else "an optimizer that needs a closure, such as LBFGS,"
            raise UsageError(f"{what} cannot be combined with several processes")
        orders = run.world.all_gather([updater.described(run.model) for updater in self.updaters])
        if any(order != orders[0] for order in orders):
            raise UsageError(
                "an optimizer has its parameters in another order on each process; give it a list, not a set"
            )
        broadcast_tensors(
            parameter for updater in self.updaters for parameter in non_model_parameters(updater.optimizer, run.model)
        )

    def update(self, group: list[MicroBatch], window: Window, measure: bool) -> bool:
        updated = super().update(group, window, measure)
        broadcast_buffers(self.run.model)
        return updated

    def _accumulate(self, group: list[MicroBatch], window: Window) -> bool:
        run, runtime, rounds = self.run, self.run.runtime, self.run.stream.rounds
        for updater in run.updaters:  # DDP reduces all of them, and must not meet another objective's gradients
            updater.zero_grad()
        if runtime.sharded is None:
            run.reducer.watch(run.parameters())
        self._accumulation = accumulation = Accumulation(self.parameters(), rounds, self.scaler)
        self._reduced = False
        with synchronised_batch_norm(runtime.idle_mask) if runtime.syncs_batch_norm else nullcontext():
            for number in range(rounds):
                self._last = number == rounds - 1
                own = group[number] if number < len(group) else None
                spare = padding_batch(own, run.world) if runtime.in_lockstep else None
                if own is not None:
                    self._learn(own, window, window.fresh and number == 0, self._backward)
                elif spare is not None:
                    self._pretend(spare)
                else:
                    self._backward(None, None)
        if not accumulation.any:
            if runtime.sharded is not None:
                runtime.sharded.reshard()
            return False
        if accumulation.pools > 1:
            accumulation.finish()
        if runtime.sharded is None and not self._reduced:
            run.reducer.reducing(None).backward()
        accumulation.finish()
        run.timer.lap("backward")
        return True

    def _pretend(self, microbatch: MicroBatch) -> None:
        run, carry = self.run, self.reviewer.carry
        run.runtime.idle_mask.forward = True
        try:
            context = Context(True, run.clock.step, run.clock.epoch, split=run.stream.split)
            self._backward(
                self.reviewer.call(self.reviewer.fetch(microbatch), replace(microbatch, starts_sequence=True), context),
                None,
            )
        finally:
            run.runtime.idle_mask.forward, self.reviewer.carry = False, carry

    def _backward(self, review: Review | None, terms: list[Term] | None) -> None:
        run, accumulation = self.run, self._accumulation
        totals: Counter[str | None] = Counter()
        for counts in run.agree({name: count for name, _, count in terms or ()}):
            totals.update(counts)
        if not totals:
            return
        if run.runtime.in_lockstep and list(totals) != [None]:
            raise UsageError(f"a dict of counts cannot be combined with {run.runtime.in_lockstep}")
        accumulation.expect({name: total / run.world.size for name, total in totals.items()})
        if terms:
            # The last backward pass can overlap with the reduction if nothing has to be done to its gradients first.
            self._reduced = self._last and accumulation.pools <= 1 and not run.runtime.in_lockstep
            accumulation.add(terms, run.reducer.reducing if self._reduced else None)
        elif review is not None and run.runtime.in_lockstep:
            self._keep_company(review)

    def _keep_company(self, review: Review) -> None:
        """The others' backward passes wait for this one's messages."""
        runtime, weights = self.run.runtime, self.objective.weights or {}
        named = [loss for name, loss in (review.losses or {}).items() if weights.get(name, 1)]
        losses = [each for each in (review.loss, *named) if isinstance(each, Tensor) and each.requires_grad]
        if not losses:
            raise UsageError(f"with {runtime.in_lockstep}, a review must give a loss even where its count is 0")
        runtime.idle_mask.backward = True
        try:
            if runtime.sharded is None:  # as backward(), but the gradients are thrown away
                trainable = [each for each in self.run.model.parameters() if each.requires_grad]
                torch.autograd.grad(losses, trainable, allow_unused=True)
            else:
                torch.autograd.backward(losses)
        finally:
            runtime.idle_mask.backward = False
