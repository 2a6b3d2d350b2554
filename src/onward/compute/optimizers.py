"""Reads and writes any torch optimizer's state, without the side effects of its own `load_state_dict`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import ASGD, Adagrad, NAdam, Optimizer

from onward.base.errors import UsageError
from onward.compute.dtensor import placed_like

OUTSIDE = "#"  # begins the name of a parameter that is not the model's


def is_stock(optimizer: object) -> bool:
    """Tells whether this is one of torch's own optimizers, and neither a subclass of one nor a wrapper."""
    return type(optimizer).__module__.startswith("torch.optim.")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Lists the parameters that the optimizers hold, but for the frozen ones."""
    return [parameter for optimizer in optimizers for parameter in parameters_of(optimizer) if parameter.requires_grad]


def outside_parameters(optimizers: Iterable[Optimizer], model: nn.Module) -> dict[str, Tensor]:
    """Numbers the parameters that any of the optimizers holds beside the model's, as "#0", "#1" and so on."""
    held = dict.fromkeys(weight for optimizer in optimizers for weight in non_model_parameters(optimizer, model))
    return {f"{OUTSIDE}{number}": parameter for number, parameter in enumerate(held)}


def non_model_parameters(optimizer: Optimizer, model: nn.Module) -> list[Tensor]:
    """Gives the parameters that the optimizer holds beside the model's, such as those of a loss."""
    own = {id(parameter) for parameter in model.parameters()}
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in own]


@torch.no_grad()
def load_non_model_parameters(optimizer: Optimizer, model: nn.Module, saved: list[Tensor]) -> None:
    parameters = non_model_parameters(optimizer, model)
    if [tensor.shape for tensor in parameters] == [tensor.shape for tensor in saved]:
        for parameter, values in zip(parameters, saved, strict=True):
            parameter.copy_(values)


@contextmanager
def with_values(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Gives each parameter other values for a while."""
    own = {parameter: parameter.detach().clone() for parameter in values}
    try:
        assign(values)
        yield
    finally:
        assign(own)


@torch.no_grad()
def assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, given in values.items():
        parameter.copy_(given)


def take_over_shards(optimizer: Optimizer) -> None:
    """Points an optimizer that was made before sharding at the parameters that have replaced its own."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            group["params"][index] = new = getattr(old, "successor", old)
            if isinstance(optimizer, Adagrad) and old in optimizer.state and optimizer.state[old]["sum"].is_meta:
                optimizer.state[old]["sum"] = torch.full_like(new, optimizer.defaults["initial_accumulator_value"])
            if new is not old and old in optimizer.state:
                optimizer.state[new] = {key: placed_like(v, new) for key, v in optimizer.state.pop(old).items()}


def has_torch_layout(state: Mapping[str, Any]) -> bool:
    """Whether a state dict is laid out as torch's are. Any other is opaque, and only its optimizer can read it."""
    return "state" in state and "param_groups" in state


def unsaved_inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Gives by attribute the wrapped optimizers whose moments `state_dict` leaves out, as many copies of SAM do."""
    if getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict:
        return {}
    inner = {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}
    return {name: wrapped for name, wrapped in inner.items() if wrapped.state is not optimizer.state}


def check_resettable(optimizer: Optimizer, by: str) -> None:
    if not has_torch_layout(optimizer.state_dict()):
        raise UsageError(f"{by} cannot reset the state of {type(optimizer).__name__}, which has a layout of its own")


def reset_state(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Returns these parameters' state to what a new optimizer has."""
    for inner in unsaved_inner_optimizers(optimizer).values():
        reset_state(inner, parameters)
    state = optimizer.state
    for parameter in parameters:
        if isinstance(optimizer, Adagrad) and parameter in state:  # it fills its state only when it is made
            state[parameter]["step"].zero_()
            state[parameter]["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
        else:
            state.pop(parameter, None)


def load_exactly(optimizer: Optimizer, state: dict[str, Any], *, keep_dtypes: bool = True) -> None:
    """Loads the state, and gives each moment the device and the memory layout that its parameter has now."""
    if not has_torch_layout(state):
        with _same_dicts(optimizer):
            optimizer.load_state_dict(state)
        return
    parameters = dict(enumerate(parameters_of(optimizer)))
    moments = {
        index: {key: _like(value, parameters[index]) for key, value in saved.items()}
        for index, saved in state["state"].items()
        if index in parameters
    }
    with _same_dicts(optimizer):
        optimizer.load_state_dict(state | {"state": state["state"] | moments})
    # Loading casts all state to its parameter's dtype, which would round float32 master weights to 16 bits.
    for index, saved in moments.items() if keep_dtypes else ():
        loaded = optimizer.state.get(parameters[index], {})
        for key, value in saved.items():
            if isinstance(value, Tensor) and isinstance(cast := loaded.get(key), Tensor) and cast.dtype != value.dtype:
                loaded[key] = value.to(cast.device)
    _place_counters(optimizer)


def _place_counters(optimizer: Optimizer) -> None:
    """Puts the counters where the optimizer makes them. torch loads `step` to the host, and all else to the device."""
    for parameter, state in optimizer.state.items():
        if isinstance(optimizer, NAdam) and "mu_product" in state:
            state["mu_product"] = state["mu_product"].to(state["step"].device)
        elif isinstance(optimizer, ASGD) and "step" in state:
            state["step"] = state["step"].to(parameter.device)


@contextmanager
def _same_dicts(optimizer: Optimizer) -> Iterator[None]:
    """Keeps the identity of the groups and the state, which loading replaces and other code may hold on to."""
    own_state = optimizer.state if is_stock(optimizer) else None  # a wrapper's may have to be that of another
    own_groups, defaults = list(optimizer.param_groups), getattr(optimizer, "defaults", {})
    had_default = "differentiable" in defaults
    yield
    if not had_default:  # which torch adds in loading
        defaults.pop("differentiable", None)
    for own, new in zip(own_groups, optimizer.param_groups, strict=True):
        own.update(new)
    optimizer.param_groups[:] = own_groups
    if own_state is not None and own_state is not optimizer.state:  # or whoever holds it keeps the old moments alive
        own_state.clear()
        own_state.update(optimizer.state)
        optimizer.state = own_state


def _like(value: Any, parameter: Tensor) -> Any:
    """Gives a moment its parameter's memory layout, since a fused kernel walks both in memory order."""
    value = placed_like(value, parameter)
    dense = isinstance(value, Tensor) and value.layout is torch.strided and value.shape == parameter.shape
    if dense and value.stride() != parameter.stride() and value.numel() > 1:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value
