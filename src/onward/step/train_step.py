"""One objective at work: from a group of batches to an update."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from onward.compute.weights import SavedBuffers
from onward.core.durations import Steps
from onward.core.errors import UsageError
from onward.core.meters import read
from onward.core.nested import batch_size, is_stateful, map_tensors
from onward.core.review import Context, Review
from onward.core.seeding import derive, reseed
from onward.data.microbatch import is_out_of_memory, smaller_limit, split_batch
from onward.data.reader import MicroBatch
from onward.metrics.window import Mark, Window
from onward.step.accumulation import Accumulation, gradient_norm
from onward.step.forward import ForwardPass, Term
from onward.step.objective import Objective
from onward.step.optimizer import OptimizerState

if TYPE_CHECKING:
    from onward.loop.loop import Run


class Learner:
    """Trains one objective.

    Attributes:
        every: When it takes part, or None for always.
        evidence: The batch and review that an exception came from.
    """

    def __init__(self, run: Run, name: str, objective: Objective) -> None:
        self.run, self.name, self.objective = run, name, objective
        self.prefix = name and name + "/"
        self.reviewer = ForwardPass(run.model, objective.review, run.runtime, objective.weights, self.prefix)
        self.updaters = [
            OptimizerState(optimizer, objective.clips[key], objective.schedules[key], name, key)
            for key, optimizer in objective.optimizers.items()
        ]
        self.every = None if objective.every == Steps(1) else objective.every
        self.metrics = {self.prefix + name: metric for name, metric in objective.metrics.items()}
        self.scaler = run.runtime.scaler()
        self.evidence: dict[str, Any] = {}
        self._seed = derive(run.seed, "train", name)
        self._limit: int | None = None  # the most samples that fit the device at once
        self._stateful_review: Any = objective.review if is_stateful(objective.review) else None
        self._skips = run.recovery.skips
        self._careful = self._skips or self.scaler is not None
        self._needs_closure = any(updater.needs_closure for updater in self.updaters)
        if self._needs_closure and (self._careful or len(self.updaters) > 1):
            raise UsageError(
                "an optimizer that needs a closure, such as LBFGS, cannot be combined with fp16, with skipping "
                "bad steps, or with other optimizers in one objective"
            )

    def update(self, group: list[MicroBatch], window: Window, measure: bool) -> bool:
        """Whether the weights were changed. `measure` asks for gradient norms even without clipping."""
        if self._needs_closure:
            return self._update_by_closure(group, window)
        buffers = SavedBuffers(self.run.model) if self._skips else None
        mark = window.mark()
        if not self._accumulate_within_memory(group, window, mark, buffers):
            return False
        norms = self._clip(measure or self._careful or self.every is not None)
        if self._careful and not self._sound(norms, window, mark, buffers):
            return False
        for updater in self.updaters:
            updater.optimizer.step()
        self._log(norms, window)
        self.run.timer.lap("update")
        return True

    def _accumulate_within_memory(
        self, group: list[MicroBatch], window: Window, mark: Mark, buffers: SavedBuffers | None
    ) -> bool:
        """Out of memory, it starts the step again with its batches cut in half, and keeps to that size."""
        while True:
            microbatches = (
                group
                if self._limit is None
                else [part for microbatch in group for part in split_batch(microbatch, self._limit)]
            )
            try:
                return self._accumulate(microbatches, window)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.run.world.size > 1:
                    raise
                limit = smaller_limit(max(group, key=lambda microbatch: batch_size(microbatch.batch)), self._limit)
                if limit is None:
                    raise
            # Out here, the error has let go of the activations that its traceback held.
            self._limit, self.evidence = limit, {}
            window.return_to(mark)
            if buffers is not None:
                buffers.restore()
            self.run.event("out_of_memory", {"samples": limit}, self.run.clock.step + 1)
            self.run.logger.warn(
                f"out of memory: batches are now reviewed {limit} samples at a time. The update is the same unless "
                "samples affect each other, as in BatchNorm; but the run can no longer be repeated byte for byte"
            )

    def _accumulate(self, group: list[MicroBatch], window: Window) -> bool:
        for updater in self.updaters:
            updater.zero_grad()
        parameters = self.parameters() if len(group) > 1 else []
        accumulation = Accumulation(parameters, len(group), self.scaler)
        for microbatch in group:
            self._learn(microbatch, window, window.fresh and microbatch is group[0], accumulation.add_alone)
        accumulation.finish()
        return accumulation.any

    def _learn(
        self,
        microbatch: MicroBatch,
        window: Window,
        snapshot: bool,
        backward: Callable[[Review, list[Term] | None], None],
    ) -> None:
        run, reviewer, lap = self.run, self.reviewer, self.run.timer.lap
        clock, split, review = run.clock, run.stream.split, None
        try:
            reseed(self._seed + microbatch.index, run.runtime.generators)
            lap("other")
            batch = reviewer.fetch(microbatch)
            lap("transfer")
            review = reviewer.call(batch, microbatch, Context(True, clock.step, clock.epoch, None, snapshot, split))
            terms = reviewer.book(review, microbatch, window, clock.step + 1)
            lap("forward")
            backward(review, terms)
            lap("backward")
            if terms is None:
                return
            if self.metrics and review.output is not None:
                self._keep(microbatch.index, review.output, window)
            for hook in run.hooks.after_batch:
                hook(run.trainer, batch, review, split)
        except Exception:
            self.evidence = {"batch": microbatch.batch, "review": review, "outputs": review and review.output}
            raise

    def parameters(self) -> list[Tensor]:
        return [parameter for updater in self.updaters for parameter in updater.parameters()]

    def _keep(self, index: int, output: Any, window: Window) -> None:
        names = [name for name, metric in self.metrics.items() if self.run.clock.step % metric.every == 0]
        kept = map_tensors(lambda tensor: tensor.detach().clone(), output) if names else None
        for name in names:
            window.outputs.setdefault(name, []).append((index, kept))

    def _clip(self, measure: bool) -> list[Tensor | None]:
        """Unscales, lets hooks see the true gradients, and clips. Gives the norms from before clipping."""
        if self.scaler is not None:
            # An idle process may not have used the scaler yet.
            self.scaler.scale(torch.zeros((), device=self.run.runtime.device))
            for updater in self._with_gradients():
                self.scaler.unscale_(updater.optimizer)
        for hook in self.run.hooks.before_update:
            hook(self.run.trainer, self.objective)
        norms: list[Tensor | None] = []
        for updater in self.updaters:
            norm = gradient_norm(updater.parameters()) if measure or updater.clip else None
            if norm is not None and updater.clip:
                torch.nn.utils.clip_grads_with_norm_(updater.parameters(), updater.clip, norm)
            norms.append(norm)
        return norms

    def _with_gradients(self) -> list[OptimizerState]:
        return [each for each in self.updaters if any(p.grad is not None for p in each.parameters())]

    def _sound(self, norms: list[Tensor | None], window: Window, mark: Mark, buffers: SavedBuffers | None) -> bool:
        """The one read of a step, under fp16 or `Skip`. An update that is not sound is undone and logged."""
        rows = window.meters.pending
        losses = [(row[0], row[1]) for row in rows[mark[0] :] if row[4] is not None]
        checked = [*losses, *(buffers.damage() if buffers else ()), *(("gradient", norm) for norm in norms)]
        numbers = read(0.0 if value is None else value for _, value in checked)
        bad = next((name for (name, _), value in zip(checked, numbers, strict=True) if not math.isfinite(value)), None)
        # One process's bad loss is a bad gradient on the others.
        bad = min(filter(None, self.run.world.all_gather(bad)), key=lambda name: name == "gradient", default=None)
        if self.scaler is not None and self._with_gradients():
            self.scaler.update()
        if bad is None:
            self.run.recovery.skipped.pop(self.name, None)
            return True
        which, step = {"objective": self.name} if self.name else {}, self.run.clock.step + 1
        if bad == "gradient" and self.scaler is not None:
            self.run.event("skip", {**which, "reason": "fp16 overflow", "scale": self.scaler.get_scale()}, step)
        elif buffers is not None:
            buffers.restore()
            window.return_to(mark)
            self.reviewer.carry = None
            self.run.event("skip", {**which, "reason": f"non-finite {bad}"}, step)
            self.run.recovery.count_skip(self.name, bad)
        return False  # a non-finite loss that is not skipped stays in the meters, for the finiteness check

    def _log(self, norms: list[Tensor | None], window: Window) -> None:
        if self.objective.review is not self.reviewer.review:
            raise UsageError("an Objective's review cannot be replaced during fit; let it follow ctx.step or ctx.epoch")
        for updater, norm in zip(self.updaters, norms, strict=True):
            window.last.update(updater.rates.logged())
            if norm is None:
                continue
            if updater.clip or self.every is not None or self._careful:  # measured at every update
                window.meters.pending.append((updater.norm_name, norm, 1, 1, self.run.clock.step + 1))
                window.add_single_to_histogram(updater.norm_name, norm)
            else:
                window.last[updater.norm_name] = norm

    def _update_by_closure(self, group: list[MicroBatch], window: Window) -> bool:
        """The optimizer reviews the group as often as it likes; the first review is the one that is logged."""
        carry, first = self.reviewer.carry, [True]

        def closure() -> float:
            self.reviewer.carry = carry
            scratch = Window()
            scratch.fresh = False
            target = window if first[0] else scratch
            start = len(target.meters.pending)
            with torch.enable_grad():
                if not self._accumulate(group, target):
                    raise _LeftOut
            scratch.meters.pending = target.meters.pending[start:]
            norms = self._clip(measure=True)
            if first[0]:
                first[0] = False
                self._log(norms, window)
            return scratch.summary()[0][self.prefix + "loss"]

        try:
            self.updaters[0].optimizer.step(closure)
        except _LeftOut:
            return False
        self.run.timer.lap("update")
        return True

    def settings(self) -> dict[str, Any]:
        settings = {
            f"{self.prefix}weights": self.objective.weights,
            f"{self.prefix}every": self.objective.every,
        }
        if callable(own := getattr(self.objective.review, "settings", None)):
            settings |= {f"{self.prefix}review.{name}": value for name, value in own().items()}
        return settings | {name: value for each in self.updaters for name, value in each.settings().items()}

    def state_dict(self) -> dict[str, Any]:
        review = self._stateful_review
        return {
            "carry": self.reviewer.carry,
            "scaler": self.scaler and self.scaler.state_dict(),
            "samples": self._limit,
            "review": None if review is None else review.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stateful_review is not None and state["review"] is not None:
            self._stateful_review.load_state_dict(state["review"])
        self.reviewer.carry = state["carry"]
        self._limit = state["samples"] if self.run.world.size == 1 else None
        if self.scaler is not None and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


class _LeftOut(Exception):
    """No batch of the group counts."""
