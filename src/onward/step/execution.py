"""How a step's work on the device is run. This is the eager way; `captured` has the other, as CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from onward.base.host_work import free_to_read
from onward.base.review import Context, Review
from onward.compute.late_read import begin_read
from onward.data.reader import MicroBatch
from onward.step.accumulation import gradients_of
from onward.step.forward import ForwardPass
from onward.step.losses import LossReader
from onward.step.optimizer import OptimizerState, all_parameters
from onward.step.optimizer_step import Closure

Gradients = dict[Tensor, Tensor]


class Execution(Protocol):
    """Runs one objective's passes, clipping and updates. Counting, hooks and checks come in between, on the host."""

    def forward_backward(
        self, batch: Any, microbatch: MicroBatch, context: Context, *, observed: bool, accumulating: bool
    ) -> tuple[Review, Gradients | None]:
        """Gives the review and this micro-batch's gradients; None if the backward pass is to wait for its count.

        Args:
            observed: Whether anything else will look at the review, and may keep its tensors.
            accumulating: Whether the step has further micro-batches.
        """

    def clip(self, optimizer: OptimizerState, measure: bool, step: int) -> Tensor | None:
        """Clips the optimizer's gradients. Gives their norm from before, if it has clipped or was to `measure`."""

    def step_optimizer(self, optimizer: OptimizerState, make_closure: Callable[[], Closure], step: int) -> None:
        """Updates the parameters, as `optimizer.step()` does."""

    def hand_out_gradients(self, *, may_be_kept: bool) -> None:
        """Makes the parameters' gradients fit to be seen by code that is not onward's."""

    def note_buffers(self) -> Callable[[], None] | None:
        """Gives what puts the model's buffers back, if `make_room` may have the step start again."""

    def make_room(self) -> bool:
        """Frees the memory that it holds between steps. Gives whether there was any."""

    def close(self) -> None:
        """Leaves the optimizers as a script expects them."""


class Eager:
    """Launches each kernel from Python, as a hand-written loop does.

    Args:
        lap: Tells the timer that a phase has ended.
    """

    def __init__(
        self,
        forward: ForwardPass,
        losses: LossReader,
        optimizers: Sequence[OptimizerState],
        scaler: torch.amp.GradScaler | None,
        lap: Callable[[str], None],
    ) -> None:
        self._forward, self._losses, self._optimizers = forward, losses, optimizers
        self._scaler, self._lap = scaler, lap

    def forward_backward(
        self, batch: Any, microbatch: MicroBatch, context: Context, *, observed: bool, accumulating: bool
    ) -> tuple[Review, Gradients | None]:
        review = self._forward.call(batch, microbatch, context, observed=observed)
        count = review.count
        if count is None or accumulating or not isinstance(count, Tensor) or free_to_read(count):
            return review, None
        if self._forward.runtime.world.size > 1 or (loss := self._losses.total(review)) is None:
            return review, None
        # The count matters only in case it is 0, so it travels to the host while the backward pass is queued.
        finish_read = begin_read(count)
        self._lap("forward")
        gradients = gradients_of(loss, all_parameters(self._optimizers), self._scaler)
        self._lap("backward")
        return replace(review, count=finish_read()), gradients

    def clip(self, optimizer: OptimizerState, measure: bool, step: int) -> Tensor | None:
        return optimizer.clip_gradients(measure)

    def step_optimizer(self, optimizer: OptimizerState, make_closure: Callable[[], Closure], step: int) -> None:
        optimizer.step.after_backward(make_closure)

    def hand_out_gradients(self, *, may_be_kept: bool) -> None:
        pass  # each backward pass makes new ones

    def note_buffers(self) -> None:
        pass

    def make_room(self) -> bool:
        return False

    def close(self) -> None:
        pass
