"""Finds the methods by which a model initialises its weights, in the conventions of torch and of its libraries."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from torch import nn

Initialiser = Callable[[], object]


def initialisers_of(model: nn.Module, holders: Collection[nn.Module]) -> Iterator[Initialiser]:
    """Those that may reach the tensors of these modules, in the order of constructors: children before their parent."""
    modules = [(module, owner) for module, owner in _children_first(model, None) if _reaches(module, holders)]
    for module, _ in modules:
        if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
            yield reset
    for module, owner in modules:
        if owner is not None:
            yield partial(owner._init_weights, module)
        if own := _whole_model_initialiser(module):
            yield own
    for module, _ in modules:
        if hasattr(type(module), "reset_lora_parameters"):  # peft's layers, which must begin by adding nothing
            layer: Any = module
            yield from (partial(layer.reset_lora_parameters, adapter, True) for adapter in layer.r)


def _children_first(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, with the nearest one around it whose `_init_weights(module)` is to be applied to it."""
    if _method(module, "_init_weights", arguments=1) and not _whole_model_initialiser(module):
        owner = module
    for child in module.children():
        yield from _children_first(child, owner)
    yield module, owner


def _reaches(module: nn.Module, holders: Collection[nn.Module]) -> bool:
    return any(each in holders for each in module.modules())


def _whole_model_initialiser(module: nn.Module) -> Any:
    if hasattr(type(module), "_initialize_weights") and hasattr(type(module), "post_init"):
        return None  # transformers' own init_weights skips each module that it has met before
    return _method(module, "init_weights") or _method(module, "_init_weights")


def _method(module: nn.Module, name: str, arguments: int = 0) -> Any:
    """If the module's class has it, and it can be called so. A wrapper may pass on any attribute of what it wraps."""
    if not callable(getattr(type(module), name, None)):
        return None
    method = getattr(module, name)
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    return method
