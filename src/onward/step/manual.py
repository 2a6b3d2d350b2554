"""The step of an objective whose review runs its own backward passes and steps its own optimizers."""

from typing import Any

from onward.base.errors import UsageError
from onward.base.review import Context
from onward.base.stateful import ResumeInfo
from onward.step.interface import StepInput, StepResult
from onward.step.train_step import TrainStep


class ManualStep(TrainStep):
    """Calls the review, and logs. Gradients that the review leaves for its next call are saved with the run."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        compute = self._runtime.compute
        unfit = {
            "several processes": self._runtime.world.size > 1,
            "fp16": compute.precision == "fp16",
            "tune": compute.tune,
            "capture": compute.capture,
            "skipping bad steps": self._finite.skips,
            "clip": self._clips,
        }
        for name, applies in unfit.items():
            if applies:
                raise UsageError(f"manual optimization cannot be combined with {name}")

    def run(self, step: StepInput) -> StepResult:
        for number, microbatch in enumerate(step.microbatches):
            snapshot = step.window.fresh and number == 0
            context = Context(True, step.clock.step, step.clock.epoch, snapshot=snapshot, split=step.split)
            self.evidence = {"batch": microbatch.batch}
            batch = self.prepare(microbatch)
            review = self.forward.call(batch, microbatch, context)
            self._lap("forward")
            has_loss = review.loss is not None or review.losses is not None
            if (losses := self.losses.read(review, microbatch, context.step + 1 if has_loss else None)) is not None:
                self._tally.tokens += losses.tokens
                self.record(batch, microbatch, context, review, losses, step.window)
        self.evidence = {}
        self.record_update([None] * len(self.optimizers), step)
        return StepResult(updated=True)

    def _named_parameters(self) -> dict[str, Any]:
        return {name: parameter for state in self.optimizers for name, parameter in state.named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        gradients = {name: weight.grad for name, weight in self._named_parameters().items() if weight.grad is not None}
        return super().state_dict() | {"gradients": gradients}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        super().load_state_dict(state, resume)
        for name, parameter in self._named_parameters().items():
            gradient = state.get("gradients", {}).get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
