"""`Compute(capture=True)`: a micro-batch's forward and backward pass as a graph.

The graph gives the gradient of that micro-batch alone. Counting and accumulating it is left to the host.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onward.base.nested import map_tensors
from onward.base.review import Context, Review
from onward.capture.capture import Capture
from onward.capture.gradients import StaticGradients
from onward.capture.graphed import Target
from onward.data.reader import MicroBatch
from onward.step.accumulation import gradients_of
from onward.step.forward import ForwardPass
from onward.step.losses import LossReader


class _Result(NamedTuple):
    """`gradients` goes by the position of the parameter, and is None if no backward pass was made."""

    review: Review
    carry: Any
    module_logs: list[tuple[str, Any]]
    gradients: dict[int, Tensor] | None


class CapturedPass:
    """Eager passes go the same way, so that it does not matter which ones were replayed.

    Args:
        parameters: Gives those of the objective's optimizers.
    """

    def __init__(
        self,
        what: str,
        capture: Capture,
        forward: ForwardPass,
        losses: LossReader,
        gradients: StaticGradients,
        parameters: Callable[[], list[Tensor]],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._capture, self._forward, self._losses, self._gradients = capture, forward, losses, gradients
        self._parameters, self._scaler = parameters, scaler
        self._weights = _WeightsOnDevice(forward.runtime.device)
        self._observed = False
        model, review = forward.model, forward.review
        exact = forward.runtime.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
        target = Target(self._pass, lambda: {"model": model, "review": review}, model.buffers, exact)
        self._graphed = capture.graphed(what, target, vital=True)
        self._recurrent = [each for each in model.modules() if isinstance(each, nn.RNNBase) and each.num_layers > 1]

    def run(
        self, batch: Any, microbatch: MicroBatch, context: Context, *, observed: bool
    ) -> tuple[Review, dict[Tensor, Tensor] | None]:
        """Gives the review and the gradients. Without those, the review is left for an ordinary backward pass.

        Args:
            observed: Whether anything else will look at the review, and may keep its tensors.
        """
        forward, parameters = self._forward, self._parameters()
        if any(each.dropout and each.training for each in self._recurrent):
            self._graphed.give_up("cuDNN replays the dropout of a recurrent layer in another way than it runs it")
        self._observed = observed
        inputs = (batch, None if microbatch.starts_sequence else forward.carry)
        variant = (context.split, observed, len(parameters), self._weights.follow(self._losses.weights))
        result: _Result = self._graphed(inputs, context, variant)
        self._capture.count(context.step, replayed=self._graphed.replayed)
        forward.carry = None if result.carry is None else map_tensors(Tensor.clone, result.carry)
        forward.module_logs = map_tensors(Tensor.clone, result.module_logs) if result.module_logs else []
        if result.gradients is None:
            self._graphed.keep_eager("it gives a dict of counts" if isinstance(result.review.count, Mapping) else None)
            return result.review, None
        review = result.review
        if observed:
            review = map_tensors(Tensor.clone, review)
        elif review.media is not None:
            review = replace(review, media=map_tensors(Tensor.clone, review.media))
        return review, {parameters[index]: gradient for index, gradient in result.gradients.items()}

    def _pass(self, inputs: tuple[Any, Any], context: Context) -> _Result:
        batch, context.carry = inputs
        forward = self._forward
        review = forward.review_of(batch, context, observed=self._observed)
        carry, module_logs = map_tensors(Tensor.detach, review.carry), forward.module_logs
        if (loss := self._losses.total(review, self._weights.weighted)) is None:
            return _Result(review, carry, module_logs, None)
        parameters = self._parameters()
        found = self._gradients.store(gradients_of(loss, parameters, self._scaler, others=forward.model.parameters()))
        gradients = {index: found[each] for index, each in enumerate(parameters) if each in found}
        if not self._observed:
            review = replace(review, output=None, carry=None)
        return _Result(map_tensors(Tensor.detach, review), carry, module_logs, gradients)


class _WeightsOnDevice:
    """The loss weights as tensors, so that a graph follows them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values: dict[str, float] = {}
        self._tensors: dict[str, Tensor] = {}

    def follow(self, weights: Mapping[str, float] | None) -> Sequence[str]:
        """Gives the terms that count: one of weight 0 is left out, as it may be NaN."""
        if not weights:
            return ()
        for name, weight in weights.items():
            if name not in self._tensors:
                self._tensors[name] = torch.empty((), dtype=torch.float64, device=self._device)
            if self._values.get(name) != weight:
                self._values[name] = weight
                self._tensors[name].fill_(weight)
        return tuple(name for name, weight in weights.items() if weight)

    def weighted(self, name: str, loss: Tensor) -> Tensor:
        """Rounded as the product with a Python number is."""
        wide = torch.promote_types(loss.dtype, torch.float32)
        return (loss.to(wide) * self._tensors[name].to(wide)).to(loss.dtype)
