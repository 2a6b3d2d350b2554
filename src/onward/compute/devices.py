"""Finds the devices, of whichever make, and their generators, and moves there what works with the model."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onward.base.errors import UsageError
from onward.base.nested import is_readable, vars_of
from onward.compute.optimizers import parameters_of

_DEPTH = 3  # reaches a ready review's criterion that is a partial of a module


def available() -> list[str]:
    """Lists the devices by name, the best first."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    if accelerator.type == "mps":
        return ["mps", "cpu"]
    return [*(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())), "cpu"]


def resolve(wanted: str | torch.device) -> torch.device:
    """Gives the device with its index, as tensors report it."""
    names = available()
    name = {"cpu:0": "cpu", "mps:0": "mps"}.get(str(wanted), str(wanted))
    if f"{name}:0" in names:
        name = f"{name}:{torch.get_device_module(name).current_device()}"
    if name not in names:
        reason = "; this build of torch has no CUDA" if "cuda" in name and not torch.version.cuda else ""
        raise UsageError(f"device '{wanted}' is not available{reason}; choose among {', '.join(names)}")
    return torch.device("mps:0" if name == "mps" else name)


def generators_of(kind: str) -> list[torch.Generator]:
    """Gives the default generators of all devices of this type, by index. A backend may offer none."""
    if kind == "mps":
        return [torch.mps._get_default_mps_generator()]
    backend = getattr(torch, kind, None)
    if backend is None or not hasattr(backend, "default_generators"):
        return []
    backend.init()  # which fills them in
    return list(backend.default_generators)


def refuse_float64(tensors: Iterable[Tensor], device: torch.device, what: str) -> None:
    """Raises if the device is Apple's MPS, which has no double precision, and one of the tensors needs that."""
    if device.type == "mps" and any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
        raise UsageError(
            f"{what} has a tensor of float64, NumPy's default, which Apple's MPS lacks; convert it to float32, or "
            'train with Compute("cpu")'
        )


def move_companions(
    reviews: Iterable[Any], optimizers: Iterable[Optimizer], sources: Collection[torch.device], device: torch.device
) -> None:
    """Moves the reviews' modules and the trained parameters from `sources` to `device`, and from nowhere else.

    A module that a review's code merely names, as a global or in a closure, moves only if it is trained: any other may
    be there for work on the host. Tensors keep their identity, so the optimizers' references hold.
    """
    trained = {id(parameter): parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    refuse_float64(trained.values(), device, "an optimizer")
    for review in reviews:
        named = [module for module in _named_modules(review) if any(id(p) in trained for p in module.parameters())]
        for module in (*_held_modules(review), *named):
            tensors = [*module.parameters(), *module.buffers()]
            found = {tensor.device for tensor in tensors} - {device}
            if found and found.issubset(sources):
                refuse_float64(tensors, device, f"the review's {type(module).__name__}")
                module.to(device)
    for parameter in trained.values():
        if parameter.device in sources and not hasattr(parameter, "successor"):  # sharding has replaced that one
            gradient, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.to(device)
            parameter.grad = None if gradient is None else gradient.to(device)


def _held_modules(holder: Any, depth: int = _DEPTH) -> Iterator[nn.Module]:
    """Yields the module that a callable is, is a method of, or has among its attributes or bound arguments."""
    if isinstance(holder, nn.Module):
        yield holder
    elif inspect.ismethod(holder):
        yield from _held_modules(holder.__self__, depth)
    elif depth:
        parts: Iterable[Any] = ()
        if isinstance(holder, partial):
            parts = (holder.func, *holder.args, *holder.keywords.values())
        elif isinstance(holder, dict | list | tuple):
            parts = holder.values() if isinstance(holder, Mapping) else holder
        elif (depth == _DEPTH or callable(holder)) and not isinstance(holder, type):
            parts = vars_of(holder).values()
        for part in filter(is_readable, parts):
            yield from _held_modules(part, depth - 1)


def _named_modules(review: Any) -> Iterator[nn.Module]:
    function = review.func if isinstance(review, partial) else review
    with suppress(TypeError, ValueError):  # it is no function, or a variable of its closure has no value yet
        names = inspect.getclosurevars(function)
        named = filter(is_readable, (*names.nonlocals.values(), *names.globals.values()))
        yield from (value for value in named if isinstance(value, nn.Module))
