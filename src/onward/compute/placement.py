"""Moves what works with the model to its device: trained tensors outside it, and the modules that reviews hold."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.compute.devices import refuse_float64
from onward.compute.optimizers import parameters_of

_DEPTH = 3  # reaches a ready review's criterion that is a partial of a module


def move_companions(
    reviews: Iterable[Any], optimizers: Iterable[Optimizer], sources: Collection[torch.device], device: torch.device
) -> None:
    """Moves them from `sources` to `device`. What the user has put on any other device stays there.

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
            parts = getattr(holder, "__dict__", {}).values()
        for part in parts:
            yield from _held_modules(part, depth - 1)


def _named_modules(review: Any) -> Iterator[nn.Module]:
    function = review.func if isinstance(review, partial) else review
    with suppress(TypeError, ValueError):  # it is no function, or a variable of its closure has no value yet
        names = inspect.getclosurevars(function)
        yield from (
            value for value in (*names.nonlocals.values(), *names.globals.values()) if isinstance(value, nn.Module)
        )
