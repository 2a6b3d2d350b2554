"""`Compute(capture=True)`: one objective's graphs, which meet at the gradients."""

from collections.abc import Callable, Sequence

import torch

from onward.base.review import Context
from onward.capture.capture import Capture
from onward.capture.gradients import StaticGradients
from onward.step.captured_pass import CapturedPass
from onward.step.captured_update import CapturedUpdate
from onward.step.closures import Closure
from onward.step.forward import ForwardPass
from onward.step.losses import LossReader
from onward.step.optimizer import OptimizerState


class CapturedStep:
    """There is a graph for a micro-batch's forward and backward pass, and for each optimizer's clipping and update."""

    def __init__(
        self,
        name: str,
        capture: Capture,
        forward: ForwardPass,
        losses: LossReader,
        optimizers: Sequence[OptimizerState],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        def parameters() -> list[torch.Tensor]:
            return [parameter for each in optimizers for parameter in each.parameters()]

        self._parameters, self._gradients = parameters, StaticGradients()
        what = f"the step of {name!r}" if name else "the step"
        self.passes = CapturedPass(what, capture, forward, losses, self._gradients, parameters, scaler)
        device = forward.runtime.device
        self._updates = [CapturedUpdate(each, forward.model, capture, self._gradients, device) for each in optimizers]
        self.has_foreign_optimizer = not all(each.is_torchs for each in self._updates)  # it may keep a gradient
        self.make_room = capture.make_room

    def clip(self, measure: bool, step: int) -> list[torch.Tensor | None]:
        return [each.clip(measure, Context(step=step)) for each in self._updates]

    def update(self, make_closure: Callable[[], Closure], step: int) -> None:
        for each in self._updates:
            each.step(make_closure, Context(step=step))

    def hand_out_gradients(self) -> None:
        self._gradients.hand_out_copies(self._parameters())

    def close(self) -> None:
        for each in self._updates:
            each.close()
