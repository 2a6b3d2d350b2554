"""One objective's training step: zero the gradients, forward, backward, accumulate, clip, update."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.clock import Tally
from onward.base.durations import Steps
from onward.base.errors import UsageError
from onward.base.meters import Row
from onward.base.nested import is_stateful, map_tensors
from onward.base.review import Context, Review
from onward.base.seeding import derive, reseed
from onward.base.stateful import Part, ResumeInfo
from onward.capture.capture import Capture
from onward.compute.compute import Runtime
from onward.compute.weights import SavedBuffers
from onward.data.microbatch import is_out_of_memory
from onward.data.reader import MicroBatch
from onward.metrics.timer import Timer
from onward.metrics.window import Mark, Window
from onward.step.accumulation import Accumulation
from onward.step.captured import Captured
from onward.step.execution import Eager, Execution
from onward.step.forward import ForwardPass
from onward.step.gradient_sync import GradientSync
from onward.step.interface import StepCallbacks, StepInput, StepResult
from onward.step.loss_weights import LossWeights
from onward.step.losses import Losses, LossReader, Term
from onward.step.memory import MemoryLimit
from onward.step.objective import Objective
from onward.step.optimizer import OptimizerState, all_parameters
from onward.step.optimizer_step import Closure
from onward.step.recovery import FiniteCheck


class _NoLoss(Exception):
    """Ends an optimizer's closure when no batch of the step counts."""


class TrainStep(Part):
    """Trains one objective. `run` is the whole step; each micro-batch goes through `prepare`, `compute` and `record`.

    Args:
        skips: Whether to undo a step that is not finite.
        tally: Takes this process's tokens, ahead of the exchange of counts, with which it travels.

    Attributes:
        every: When it takes part, or None for always.
        evidence: The batch and review that an exception came from.
    """

    def __init__(
        self,
        name: str,
        objective: Objective,
        model: nn.Module,
        runtime: Runtime,
        *,
        sync: GradientSync,
        callbacks: StepCallbacks,
        capture: Capture,
        timer: Timer,
        seed: int,
        skips: bool,
        tally: Tally,
    ) -> None:
        self.name, self.objective = name, objective
        self.prefix = name + "/" if name else ""
        self.every = None if objective.every == Steps(1) else objective.every
        self.metrics = {self.prefix + name: metric for name, metric in objective.metrics.items()}
        self.optimizers = [OptimizerState(objective, name, key, model) for key in objective.optimizers]
        self.forward = ForwardPass(model, objective.review, runtime)
        self.losses = LossReader(self.forward, objective.weights, self.prefix)
        self.weights = LossWeights(self.prefix, objective)
        self.evidence: dict[str, Any] = {}
        self._model, self._runtime, self._sync, self._callbacks = model, runtime, sync, callbacks
        self._lap = timer.lap
        self._seed = derive(seed, "train", name)
        self._finite = FiniteCheck(self.optimizers, runtime, skips=skips)
        self._scaler = self._finite.scaler
        self._memory = MemoryLimit(self.forward, adapts=runtime.world.size == 1)
        self._tally = tally
        self._always_measures = self._finite.is_on or self.every is not None
        self._clips = any(optimizer.clip for optimizer in self.optimizers)
        if any(optimizer.step.closure_first for optimizer in self.optimizers):
            self._check_closure_fits()
        sync.admit(self.optimizers)
        parts = (self.forward, self.losses, self.optimizers, self._scaler)
        self._execution: Execution = Captured(*parts, capture, name) if runtime.graphs else Eager(*parts, self._lap)

    def parameters(self) -> list[Tensor]:
        return all_parameters(self.optimizers)

    def run(self, step: StepInput) -> StepResult:
        """Takes one step: accumulates the micro-batches' gradients, clips them, and steps each optimizer."""
        result = StepResult()
        if self.optimizers[0].step.closure_first and self._step_by_closure(step, result):
            return result
        make_closure = partial(self._second_pass, step, self.forward.carry)
        buffers = SavedBuffers(self._model) if self._finite.skips else None
        mark = step.window.mark()
        if self._accumulate_within_memory(step, mark, buffers, result):
            norms = self._clip(step.measure or self._always_measures, step)
            if not (self._finite.is_on and self._undo_if_not_finite(norms, step.window, mark, buffers, result)):
                for optimizer in self.optimizers:
                    self._execution.step_optimizer(optimizer, make_closure, step.clock.step)
                self.record_update(norms, step)
                self._lap("update")
                result.updated = True
        self._sync.share_buffers()
        self._execution.hand_out_gradients(may_be_kept=self._callbacks.may_keep_gradients)
        return result

    def _accumulate_within_memory(
        self, step: StepInput, mark: Mark, buffers: SavedBuffers | None, result: StepResult
    ) -> bool:
        """Accumulates the gradients, and starts again with the batches cut in half whenever memory runs out."""
        carry = self.forward.carry
        restore_buffers = self._execution.note_buffers() if buffers is None else buffers.restore
        while True:
            try:
                return self._accumulate(step)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._execution.make_room()):
                    if not self._memory.lower(error, step.microbatches):
                        raise
                    result.memory_limits += (self._memory.samples or 0,)
            # Out here, the error has let go of the activations that its traceback held.
            self.evidence, self.forward.carry = {}, carry
            step.window.return_to(mark)
            if restore_buffers is not None:
                restore_buffers()
            if result.memory_limits:
                self._memory.justify(
                    step.microbatches, Context(True, step.clock.step, step.clock.epoch, split=step.split)
                )

    def _accumulate(self, step: StepInput) -> bool:
        """Leaves the gradient of all processes' micro-batches, as of one batch. Gives whether any had a loss."""
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self._tally.tokens = 0  # a step that goes over its batches again counts them once
        microbatches = self._memory.split(step.microbatches)
        rounds = max(step.rounds, len(microbatches))
        accumulation = Accumulation(self.parameters() if rounds > 1 else [], rounds, self._scaler)
        with self._sync.accumulating(rounds):
            for number in range(rounds):
                last, snapshot = number == rounds - 1, step.window.fresh and number == 0
                own = microbatches[number] if number < len(microbatches) else None
                context = Context(True, step.clock.step, step.clock.epoch, snapshot=snapshot, split=step.split)
                padding = self._sync.idle_forward(own, self.forward, context) if self._runtime.in_lockstep else None
                if own is None:
                    self._backward(padding, [], accumulation, last=last, borrowed=True)
                else:
                    self._learn_from(own, context, step.window, accumulation, last=last)
        self._sync.average_gradients(accumulation)
        accumulation.finish()
        self._lap("backward")
        return accumulation.has_loss

    def _learn_from(
        self, microbatch: MicroBatch, context: Context, window: Window, accumulation: Accumulation, *, last: bool
    ) -> None:
        self.evidence = {"batch": microbatch.batch}
        batch = self.prepare(microbatch)
        review, losses = self.compute(batch, microbatch, context, accumulation, last=last)
        if losses is not None:
            self.record(batch, microbatch, context, review, losses, window)
        self.evidence = {}

    def prepare(self, microbatch: MicroBatch) -> Any:
        """Seeds the generators, and sends the batch to the device."""
        reseed(self._seed + microbatch.index, self._runtime.generators)
        self._lap("other")
        batch = self.forward.to_device(microbatch)
        self._lap("transfer")
        return batch

    def compute(
        self, batch: Any, microbatch: MicroBatch, context: Context, accumulation: Accumulation, *, last: bool
    ) -> tuple[Review, Losses | None]:
        """Runs the forward and the backward pass, on the device. It logs nothing, and calls no hook."""
        callbacks = self._callbacks
        if callbacks.after_forward:  # they look at the losses before the backward pass
            review, gradients = self.forward.call(batch, microbatch, context), None
        else:
            observed = bool(self.metrics or callbacks.after_batch)
            review, gradients = self._execution.forward_backward(
                batch, microbatch, context, observed=observed, accumulating=accumulation.size > 1
            )
        self.evidence["review"], self.evidence["outputs"] = review, review.output
        losses = self.losses.read(review, microbatch, context.step + 1)
        terms = [] if losses is None else losses.terms
        self._tally.tokens += 0 if losses is None else losses.tokens
        for callback in callbacks.after_forward:
            callback(review, microbatch, terms)
        self._lap("forward")
        if gradients is None:
            self._backward(review, terms, accumulation, last=last)
        elif terms:
            accumulation.add(gradients, *terms)
            self._execution.hand_out_gradients(may_be_kept=callbacks.may_keep_gradients)
        if not last:  # whose backward pass ends with the exchange of gradients
            self._lap("backward")
        return review, losses

    def _backward(
        self,
        review: Review | None,
        terms: list[Term],
        accumulation: Accumulation,
        *,
        last: bool,
        borrowed: bool = False,
    ) -> None:
        if self._sync.weigh(review, terms, accumulation, last=last):
            if terms:
                accumulation.backward(terms)
            elif review is not None:
                self._sync.idle_backward(review, self.objective.weights, borrowed=borrowed)

    def record(
        self, batch: Any, microbatch: MicroBatch, context: Context, review: Review, losses: Losses, window: Window
    ) -> None:
        """Notes the values and outputs to log, and shows the batch to the hooks."""
        losses.add_to(window)
        if self.metrics and review.output is not None:
            names = [name for name, metric in self.metrics.items() if context.step % metric.every == 0]
            kept = map_tensors(lambda tensor: tensor.detach().clone(), review.output) if names else None
            for name in names:
                window.outputs.setdefault(name, []).append((microbatch.index, kept))
        for callback in self._callbacks.after_batch:
            callback(batch, review, context.split)

    def _clip(self, measure: bool, step: StepInput) -> list[Tensor | None]:
        """Unscales, lets hooks see the true gradients, and clips. Gives each optimizer's norm from before clipping."""
        if self._finite.is_on:
            self._finite.unscale()
        for callback in self._callbacks.before_update:
            callback(self.objective)
        if not (measure or self._clips):
            return [None] * len(self.optimizers)
        return [self._execution.clip(optimizer, measure, step.clock.step) for optimizer in self.optimizers]

    def _undo_if_not_finite(
        self, norms: list[Tensor | None], window: Window, mark: Mark, buffers: SavedBuffers | None, result: StepResult
    ) -> bool:
        """Gives whether the update is to be left out. Under `Skip` it also undoes what the passes have changed."""
        bad = self._finite.first_bad(window.meters.pending[mark[0] :], buffers, norms)
        if bad == "gradient" and self._scaler is not None:
            result.loss_scale = self._scaler.get_scale()
        elif bad is not None and buffers is not None:
            buffers.restore()
            window.return_to(mark)
            self.forward.carry, result.skipped = None, bad
        return bad is not None  # a non-finite loss that is not skipped stays in the window, for the finiteness check

    def record_update(self, norms: list[Tensor | None], step: StepInput) -> None:
        """Notes the learning rates and the gradient norms to log."""
        window = step.window
        for optimizer, norm in zip(self.optimizers, norms, strict=True):
            window.last.update(optimizer.rates.logged())
            if norm is None:
                continue
            if optimizer.clip or self._always_measures:
                window.meters.pending.append(Row(optimizer.norm_name, norm, 1, 1, step.clock.step + 1))
                window.add_single_to_histogram(optimizer.norm_name, norm)
            else:
                window.last[optimizer.norm_name] = norm

    def _check_closure_fits(self) -> None:
        if self._finite.is_on or len(self.optimizers) > 1:
            raise UsageError(
                "an optimizer that needs a closure, such as LBFGS or SAM, cannot be combined with fp16, with skipping "
                "bad steps, or with other optimizers in one objective"
            )

    def _step_by_closure(self, step: StepInput, result: StepResult) -> bool:
        """Lets the optimizer ask for the passes, as LBFGS does, and logs the first. False if it expects gradients."""
        carry, passes = self.forward.carry, 0

        def closure() -> float:
            nonlocal passes
            passes += 1
            return self._closure_pass(step, carry, logged=passes == 1)

        try:
            result.updated = self.optimizers[0].step.by_closure(closure)
        except _NoLoss:
            return True
        self._lap("update")
        return result.updated

    def _second_pass(self, step: StepInput, carry_before: Any) -> Closure:
        """Gives a closure for SAM: the same batches again at other weights, of which only the gradients are kept."""
        self._check_closure_fits()

        def closure() -> float:
            carry_after = self.forward.carry
            loss = self._closure_pass(step, carry_before, logged=False)
            self.forward.carry = carry_after
            return loss

        return closure

    def _closure_pass(self, step: StepInput, carry: Any, *, logged: bool) -> float:
        """Goes over the step's batches, leaves the clipped gradients, and gives the loss."""
        self.forward.carry = carry
        scratch = Window()
        scratch.fresh = False
        window = step.window if logged else scratch
        start = len(window.meters.pending)
        with torch.enable_grad():
            if not self._accumulate(replace(step, window=window)):
                raise _NoLoss
        scratch.meters.pending = window.meters.pending[start:]
        norms = self._clip(True, step)
        if logged:
            self.record_update(norms, step)
        return scratch.joined(self._runtime.world).summary()[0][self.prefix + "loss"]

    def close(self) -> None:
        self._execution.close()

    def settings(self) -> dict[str, Any]:
        settings = {f"{self.prefix}weights": self.objective.weights, f"{self.prefix}every": self.objective.every}
        if callable(own := getattr(self.objective.review, "settings", None)):
            settings |= {f"{self.prefix}review.{name}": value for name, value in own().items()}
        for optimizer in self.optimizers:
            settings |= optimizer.settings()
        return settings

    def state_dict(self) -> dict[str, Any]:
        review: Any = self.objective.review
        return {
            "carry": self.forward.carry,
            "scaler": self._scaler and self._scaler.state_dict(),
            "samples": self._memory.samples,
            "review": review.state_dict() if is_stateful(review) else None,
            "weights": self.weights.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        review: Any = self.objective.review
        if is_stateful(review) and state["review"] is not None:
            review.load_state_dict(state["review"])
        self.weights.load_state_dict(state.get("weights") or {}, resume)
        self.forward.carry = state["carry"] if resume.same_processes else None
        self._memory.samples = state["samples"] if self._memory.adapts else None
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
