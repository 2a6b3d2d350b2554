"""Makes the update of several processes the one that a single process would make of all their batches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from onward.compute.compute import Runtime
from onward.compute.distributed.ddp import Reducer, broadcast_buffers, broadcast_tensors
from onward.compute.distributed.sync_batch_norm import synchronised_batch_norm
from onward.compute.optimizers import non_model_parameters
from onward.core.errors import UsageError
from onward.core.review import Context, Review
from onward.data.reader import MicroBatch
from onward.data.uneven import padding_batch
from onward.step.accumulation import Accumulation
from onward.step.forward import ForwardPass
from onward.step.losses import Term
from onward.step.optimizer import OptimizerState

Counts = Mapping[str | None, float]  # by the name of a term with a count of its own, or None for the whole loss

_NOTHING = nullcontext()


class GradientSync:
    """What the processes exchange in a step. With one process there is nothing to exchange.

    A step goes in rounds of one micro-batch for each process. Before each backward pass they add up their counts.

    Args:
        gather: Gives every process's counts.
    """

    def __init__(self, model: nn.Module, runtime: Runtime, gather: Callable[[Counts], list[Counts]]) -> None:
        self._model, self._runtime, self._gather = model, runtime, gather
        self._alone = runtime.world.size == 1
        self._optimizers: list[OptimizerState] = []
        self._reduced = False
        self.reducer = Reducer()

    def admit(self, optimizers: Sequence[OptimizerState]) -> None:
        """Takes on one objective's optimizers, or refuses them."""
        self._optimizers += optimizers
        if self._alone:
            return
        if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in self._model.modules()):
            raise UsageError("sparse gradients cannot be combined with several processes")
        if any(each.caller.closure_first for each in optimizers):
            raise UsageError(
                "an optimizer that needs a closure, such as LBFGS, cannot be combined with several processes"
            )
        orders = self._runtime.world.all_gather([each.names_and_dtypes() for each in optimizers])
        if any(order != orders[0] for order in orders):
            raise UsageError(
                "an optimizer has its parameters in another order on each process; give it a list, not a set"
            )
        for each in optimizers:
            broadcast_tensors(non_model_parameters(each.optimizer, self._model))

    def accumulating(self) -> AbstractContextManager[object]:
        """Around the forward and backward passes of one objective's step."""
        if self._alone:
            return _NOTHING
        runtime = self._runtime
        for each in self._optimizers:  # DDP reduces all of them, and must not meet another objective's gradients
            each.zero_grad()
        if runtime.sharded is None:
            self.reducer.watch([parameter for each in self._optimizers for parameter in each.parameters()])
        self._reduced = False
        return synchronised_batch_norm(runtime.idle_mask) if runtime.syncs_batch_norm else _NOTHING

    def idle_forward(self, own: MicroBatch | None, forward: ForwardPass, context: Context) -> Review | None:
        """Where forward passes communicate, a process without a micro-batch of its `own` reviews another's."""
        runtime = self._runtime
        if not runtime.in_lockstep:
            return None
        borrowed = padding_batch(own, runtime.world)
        if own is not None or borrowed is None:
            return None
        carry, runtime.idle_mask.forward = forward.carry, True
        try:
            return forward.run(replace(borrowed, starts_sequence=True), replace(context, snapshot=False))
        finally:
            forward.carry, runtime.idle_mask.forward = carry, False

    def mean_counts(self, terms: Sequence[Term]) -> Counts:
        """Each term's count in this round, as a mean over the processes. Empty if none of them has a loss."""
        own = {term.name: term.count for term in terms}
        if self._alone:
            return own
        totals: Counter[str | None] = Counter()
        for counts in self._gather(own):
            totals.update(counts)
        if totals and self._runtime.in_lockstep and list(totals) != [None]:
            raise UsageError(f"a dict of counts cannot be combined with {self._runtime.in_lockstep}")
        return {name: total / self._runtime.world.size for name, total in totals.items()}

    def overlap(self, accumulation: Accumulation, *, last: bool) -> Callable[[Tensor], Tensor] | None:
        """Wraps the last loss so that its backward pass also averages, unless the gradients must be weighted first."""
        if self._alone:
            return None
        self._reduced = last and accumulation.separate_sums <= 1 and not self._runtime.in_lockstep
        return self.reducer.reducing if self._reduced else None

    def idle_backward(self, review: Review, weights: Mapping[str, float] | None, *, borrowed: bool) -> None:
        """A backward pass that adds zero gradients, since the others' passes wait for this one's messages."""
        runtime = self._runtime
        if not runtime.in_lockstep:
            return
        named = [loss for name, loss in (review.losses or {}).items() if (weights or {}).get(name, 1)]
        losses = [each for each in (review.loss, *named) if isinstance(each, Tensor) and each.requires_grad]
        if not losses:
            raise UsageError(f"with {runtime.in_lockstep}, a review must give a loss even where its count is 0")
        runtime.idle_mask.forward, runtime.idle_mask.backward = borrowed, True  # checkpointing repeats the forward pass
        try:
            if runtime.sharded is None:  # as backward(), but the gradients are thrown away
                trainable = [each for each in self._model.parameters() if each.requires_grad]
                torch.autograd.grad(losses, trainable, allow_unused=True)
            else:
                torch.autograd.backward(losses)
        finally:
            runtime.idle_mask.forward = runtime.idle_mask.backward = False

    def average_gradients(self, accumulation: Accumulation) -> None:
        """After the last backward pass, unless that has done it."""
        if self._alone:
            return
        sharded = self._runtime.sharded
        if not accumulation.has_loss:
            if sharded is not None:
                sharded.reshard()
            return
        if accumulation.separate_sums > 1:
            accumulation.finish()  # which joins them
        if sharded is None and not self._reduced:
            self.reducer.reducing(None).backward()

    def share_buffers(self) -> None:
        if not self._alone:
            broadcast_buffers(self._model)

    def close(self) -> None:
        self.reducer.watch([])
