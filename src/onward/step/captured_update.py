"""`Compute(capture=True)`: gradient clipping and an optimizer's update as graphs. Hooks and checks come in between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD

from onward.base.review import Context
from onward.capture.capture import Capture
from onward.capture.gradients import StaticGradients
from onward.capture.graphed import Target
from onward.compute.graphs import BY_DEVICE
from onward.step.closures import Closure
from onward.step.optimizer import OptimizerState
from onward.step.tuning import fastest_kernel


class CapturedUpdate:
    """The optimizer is capturable, and has its learning rates on the device, only for the length of its step."""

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
        self.is_torchs = type(optimizer).__module__.startswith("torch.optim.") and not state.caller.closure_first
        self._fuses = type(optimizer) is SGD and fastest_kernel(model, state) == "fused"  # or it reads its rate back
        self._has_graphs = device.type in BY_DEVICE  # not in a trial on the CPU, where no optimizer is capturable
        self._rates: list[Tensor] = []
        self._written: list[float | None] = []
        clipping = Target(lambda measure, _: state.clip_gradients(measure), lambda: {"parameters": state.parameters()})
        self._clip = capture.graphed(f"the gradient clipping of the {state.label}", clipping, vital=False)
        update = Target(self._update, lambda: {state.label: optimizer})
        self._step = capture.graphed(f"the {state.label}", update, vital=False)
        if not self.is_torchs:
            self._step.give_up(f"{type(optimizer).__name__} is not known to be fit for one")

    def clip(self, measure: bool, context: Context) -> Tensor | None:
        if not (self.is_torchs and (measure or self._state.clip)):
            return self._state.clip_gradients(measure)
        norm: Tensor = self._clip(measure, context, (self._state.clip, self._variant()))
        return norm.clone()

    def step(self, make_closure: Callable[[], Closure], context: Context) -> None:
        if not (self.is_torchs and self._has_graphs):
            self._state.caller.step(make_closure)
            return
        groups = self._optimizer.param_groups
        settings = [self._capturable(index, group) for index, group in enumerate(groups)]
        plain = [{key: group[key] for key in each} for group, each in zip(groups, settings, strict=True)]
        try:
            for group, each in zip(groups, settings, strict=True):
                group.update(each)
            self._step(None, context, self._variant())
        finally:
            for group, each in zip(groups, plain, strict=True):
                group.update(each)

    def _variant(self) -> tuple[object, ...]:
        return self._gradients.settle(self._state.parameters()), self._gradients.generation

    def _capturable(self, index: int, group: dict[str, Any]) -> dict[str, Any]:
        """What to set in this group."""
        if "capturable" in group:
            settings: dict[str, Any] = {"capturable": True}
        elif self._fuses or (type(self._optimizer) is SGD and group["fused"]):
            settings = {"fused": True}
        else:
            return {}
        if isinstance(group["lr"], Tensor):
            return settings
        while len(self._rates) <= index:
            self._rates.append(torch.empty((), dtype=torch.float32, device=self._device))
            self._written.append(None)
        if self._written[index] != group["lr"]:
            self._written[index] = group["lr"]
            self._rates[index].fill_(group["lr"])
        return settings | {"lr": self._rates[index]}

    def _update(self, inputs: None, context: Context) -> None:
        vars(self._optimizer)["_warned_capturable_if_run_uncaptured"] = True  # eager steps are meant
        if "capturable" in self._optimizer.defaults:
            for parameter, state in self._optimizer.state.items():  # counters, of an earlier run without graphs
                on_host = {key: each for key, each in state.items() if isinstance(each, Tensor) and each.is_cpu}
                state.update({key: each.to(parameter.device) for key, each in on_host.items()})
        self._state.caller.step_stock_optimizer()

    def close(self) -> None:
        """An optimizer that is not capturable would wait for the device at each counter."""
        for group in self._optimizer.param_groups if self.is_torchs else ():
            if group.get("capturable") is False and not group.get("fused"):
                for state in (self._optimizer.state.get(each, {}) for each in group["params"]):
                    if "step" in state and "mu" not in state:  # ASGD keeps its own on the device
                        state["step"] = state["step"].cpu()
