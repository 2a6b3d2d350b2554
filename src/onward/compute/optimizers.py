"""Reads and writes any torch optimizer's state, without the side effects of its own `load_state_dict`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from onward.compute.dtensor import placed_like


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def non_model_parameters(optimizer: Optimizer, model: nn.Module) -> list[Tensor]:
    """The parameters that it trains beside the model's, such as those of a loss."""
    own = {id(parameter) for parameter in model.parameters()}
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in own]


@torch.no_grad()
def load_non_model_parameters(optimizer: Optimizer, model: nn.Module, saved: list[Tensor]) -> None:
    parameters = non_model_parameters(optimizer, model)
    if [each.shape for each in parameters] == [each.shape for each in saved]:
        for parameter, values in zip(parameters, saved, strict=True):
            parameter.copy_(values)


def take_over_shards(optimizer: Optimizer) -> None:
    """Sharding has replaced the model's parameters, and an optimizer that was made earlier holds the old ones."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := getattr(old, "successor", None)) is not None:
                group["params"][index] = new
                if old in optimizer.state:
                    optimizer.state[new] = {key: placed_like(v, new) for key, v in optimizer.state.pop(old).items()}


def reset_state(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Returns these parameters' state to what a new optimizer has."""
    state = optimizer.state
    for parameter in parameters:
        if isinstance(optimizer, Adagrad) and parameter in state:  # it fills its state only when it is made
            state[parameter]["step"].zero_()
            state[parameter]["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
        else:
            state.pop(parameter, None)


def load_exactly(optimizer: Optimizer, state: dict[str, Any], *, keep_dtypes: bool = True) -> None:
    """Each moment gets the device and the memory layout that its parameter has now."""
    parameters, own_groups = dict(enumerate(parameters_of(optimizer))), list(optimizer.param_groups)
    moments = {
        index: {key: _like(value, parameters[index]) for key, value in saved.items()}
        for index, saved in state["state"].items()
        if index in parameters
    }
    optimizer.load_state_dict(state | {"state": state["state"] | moments})
    # Loading casts all state to its parameter's dtype, which would round float32 master weights to 16 bits.
    for index, saved in moments.items() if keep_dtypes else ():
        loaded = optimizer.state.get(parameters[index], {})
        for key, value in saved.items():
            if isinstance(value, Tensor) and isinstance(cast := loaded.get(key), Tensor) and cast.dtype != value.dtype:
                loaded[key] = value.to(cast.device)
    # Loading replaces the group dicts, which the user's code may hold on to.
    for own, new in zip(own_groups, optimizer.param_groups, strict=True):
        own.update(new)
    optimizer.param_groups[:] = own_groups


def _like(value: Any, parameter: Tensor) -> Any:
    """A fused kernel walks a parameter and its moments in memory order, whatever their layouts."""
    value = placed_like(value, parameter)
    dense = isinstance(value, Tensor) and value.layout is torch.strided and value.shape == parameter.shape
    if dense and value.stride() != parameter.stride() and value.numel() > 1:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value
