"""`Compute(capture=True)`: runs a step as CUDA graphs, which meet at the gradients.

There is a graph for a micro-batch's forward and backward pass, and for each optimizer's clipping and update. Steps
that are not replayed go the same way, so that it does not matter which ones were.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from onward.base.nested import map_tensors
from onward.base.review import Context, Review
from onward.capture.capture import Capture
from onward.capture.graphed import Target
from onward.capture.tensors import BuffersBefore, StaticGradients
from onward.data.reader import MicroBatch
from onward.step.accumulation import gradients_of
from onward.step.execution import Gradients
from onward.step.forward import ForwardPass
from onward.step.losses import LossReader
from onward.step.optimizer import OptimizerState, all_parameters
from onward.step.optimizer_step import Closure
from onward.step.tuning import fastest_kernel


class _PassResult(NamedTuple):
    """What a pass gives. `gradients` goes by the parameter's position, and is None without a backward pass."""

    review: Review
    carry: Any
    module_logs: list[tuple[str, Any]]
    gradients: dict[int, Tensor] | None


class Captured:
    """The `Execution` that replays graphs. A pass gives one micro-batch's gradients, which the host accumulates."""

    def __init__(
        self,
        forward: ForwardPass,
        losses: LossReader,
        optimizers: Sequence[OptimizerState],
        scaler: torch.amp.GradScaler | None,
        capture: Capture,
        objective_name: str,
    ) -> None:
        self._forward, self._losses, self._scaler, self._capture = forward, losses, scaler, capture
        self._parameters = parameters = partial(all_parameters, optimizers)
        model, runtime = forward.model, forward.runtime
        self._gradients, self._weights = StaticGradients(), _WeightsOnDevice(runtime.device)
        self._observed, self._buffers = False, BuffersBefore(model)
        target = Target(
            self._pass,
            roots=lambda: {"model": model, "review": forward.review},
            buffers=model.buffers,
            parameters=lambda: [*model.parameters(), *parameters()],
            is_exact=lambda: not runtime.inexact,
        )
        what = f"the step of {objective_name!r}" if objective_name else "the step"
        self._graphed = capture.graphed(what, target, vital=True)
        self._updates = {
            optimizer: _CapturedUpdate(optimizer, model, capture, self._gradients, runtime.device)
            for optimizer in optimizers
        }
        self._optimizer_may_keep_gradients = not all(optimizer.step.is_stock for optimizer in optimizers)
        self._recurrent = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase) and layer.num_layers > 1]

    def forward_backward(
        self, batch: Any, microbatch: MicroBatch, context: Context, *, observed: bool, accumulating: bool
    ) -> tuple[Review, Gradients | None]:
        forward, parameters = self._forward, self._parameters()
        if any(layer.dropout and layer.training for layer in self._recurrent):
            self._graphed.give_up("cuDNN replays the dropout of a recurrent layer in another way than it runs it")
        self._observed = observed
        inputs = (batch, None if microbatch.starts_sequence else forward.carry)
        variant = (context.split, observed, len(parameters), self._weights.follow(self._losses.weights))
        result: _PassResult = self._graphed(inputs, context, variant)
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

    def _pass(self, inputs: tuple[Any, Any], context: Context) -> _PassResult:
        batch, context.carry = inputs
        forward = self._forward
        review = forward.review_of(batch, context, observed=self._observed)
        carry, module_logs = map_tensors(Tensor.detach, review.carry), forward.module_logs
        if (loss := self._losses.total(review, self._weights.weighted)) is None:
            return _PassResult(review, carry, module_logs, None)
        parameters = self._parameters()
        found = self._gradients.store(gradients_of(loss, parameters, self._scaler, others=forward.model.parameters()))
        gradients = {index: found[parameter] for index, parameter in enumerate(parameters) if parameter in found}
        if not self._observed:
            review = replace(review, output=None, carry=None)
        return _PassResult(map_tensors(Tensor.detach, review), carry, module_logs, gradients)

    def clip(self, optimizer: OptimizerState, measure: bool, step: int) -> Tensor | None:
        return self._updates[optimizer].clip(measure, Context(step=step))

    def step_optimizer(self, optimizer: OptimizerState, make_closure: Callable[[], Closure], step: int) -> None:
        self._updates[optimizer].update(make_closure, Context(step=step))

    def hand_out_gradients(self, *, may_be_kept: bool) -> None:
        if may_be_kept or self._optimizer_may_keep_gradients:
            self._gradients.hand_out_copies(self._parameters())

    def note_buffers(self) -> Callable[[], None]:
        self._buffers.take()
        return self._buffers.restore

    def make_room(self) -> bool:
        return self._capture.make_room()

    def close(self) -> None:
        for update in self._updates.values():
            update.close()


class _WeightsOnDevice:
    """The loss weights as tensors, so that a graph follows them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values: dict[str, float] = {}
        self._tensors: dict[str, Tensor] = {}

    def follow(self, weights: Mapping[str, float] | None) -> Sequence[str]:
        """Writes the weights that have changed. Gives the terms that count: one of weight 0 may be NaN."""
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
        """Multiplies the loss by its weight, with the rounding of a product with a Python number."""
        wide = torch.promote_types(loss.dtype, torch.float32)
        return (loss.to(wide) * self._tensors[name].to(wide)).to(loss.dtype)


class _CapturedUpdate:
    """One optimizer's clipping and update. It is capturable, with its rates on the device, only during its step."""

    def __init__(
        self,
        state: OptimizerState,
        model: nn.Module,
        capture: Capture,
        gradients: StaticGradients,
        device: torch.device,
    ) -> None:
        self._state, self._gradients, self._device = state, gradients, device
        optimizer = self._optimizer = state.optimizer
        self._is_stock = state.step.is_stock
        self._fuses = type(optimizer) is SGD and fastest_kernel(model, state) == "fused"  # or it reads its rate back
        self._rates: list[Tensor] = []
        self._written: list[float | None] = []
        clipping = Target(lambda measure, _: state.clip_gradients(measure), lambda: {"parameters": state.parameters()})
        self._graphed_clip = capture.graphed(f"the gradient clipping of the {state.label}", clipping, vital=False)
        stepping = Target(self._step, lambda: {state.label: optimizer})
        self._graphed_step = capture.graphed(f"the {state.label}", stepping, vital=False)
        if not self._is_stock:
            self._graphed_step.give_up(f"{type(optimizer).__name__} is not known to be fit for one")
        self._is_capturable = self._is_stock and device.type == "cuda"  # none is in a trial on the CPU
        self._after_loading: RemovableHandle | None = None
        if self._is_capturable:  # or a save would store the counters' place by whether this start has taken a step
            _move_counters_to_device(optimizer)
            self._after_loading = optimizer.register_load_state_dict_post_hook(_move_counters_to_device)

    def clip(self, measure: bool, context: Context) -> Tensor | None:
        if not (self._is_stock and (measure or self._state.clip)):
            return self._state.clip_gradients(measure)
        norm: Tensor = self._graphed_clip(measure, context, (self._state.clip, self._variant()))
        return norm.clone()

    def update(self, make_closure: Callable[[], Closure], context: Context) -> None:
        if not self._is_capturable:
            self._state.step.after_backward(make_closure)
            return
        groups = self._optimizer.param_groups
        overrides = [self._capturable_options(index, group) for index, group in enumerate(groups)]
        originals = [{key: group[key] for key in options} for group, options in zip(groups, overrides, strict=True)]
        try:
            for group, options in zip(groups, overrides, strict=True):
                group.update(options)
            self._graphed_step(None, context, self._variant())
        finally:
            for group, options in zip(groups, originals, strict=True):
                group.update(options)

    def _variant(self) -> tuple[object, ...]:
        return self._gradients.settle(self._state.parameters()), self._gradients.generation

    def _capturable_options(self, index: int, group: dict[str, Any]) -> dict[str, Any]:
        """Gives what to set in this group, for a graph to hold its update and follow its rate."""
        if "capturable" in group:
            options: dict[str, Any] = {"capturable": True}
        elif self._fuses or (type(self._optimizer) is SGD and group["fused"]):
            options = {"fused": True}
        else:
            return {}
        if isinstance(group["lr"], Tensor):
            return options
        while len(self._rates) <= index:
            self._rates.append(torch.empty((), dtype=torch.float32, device=self._device))
            self._written.append(None)
        if self._written[index] != group["lr"]:
            self._written[index] = group["lr"]
            self._rates[index].fill_(group["lr"])
        return options | {"lr": self._rates[index]}

    def _step(self, inputs: None, context: Context) -> None:
        _move_counters_to_device(self._optimizer)  # a hook may have put in state of its own
        self._state.step.stock()

    def close(self) -> None:
        """Returns the counters to the host, or an optimizer that is not capturable would wait for each of them."""
        if self._after_loading is None:
            return
        self._after_loading.remove()
        for group in self._optimizer.param_groups:
            if group.get("capturable") is False and not group.get("fused"):
                for state in (self._optimizer.state.get(parameter, {}) for parameter in group["params"]):
                    if "step" in state and "mu" not in state:  # ASGD keeps its own on the device
                        state["step"] = state["step"].cpu()


def _move_counters_to_device(optimizer: Optimizer) -> None:
    if "capturable" in optimizer.defaults:
        for parameter, state in optimizer.state.items():
            on_host = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.is_cpu}
            state.update({key: value.to(parameter.device) for key, value in on_host.items()})
