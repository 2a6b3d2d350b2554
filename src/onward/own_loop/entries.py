"""Sorts what the user has put into `state`, and restores in place whatever is no module or optimizer."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.base.errors import UsageError
from onward.base.nested import is_stateful
from onward.base.secrets import has_login, is_secret
from onward.base.stateful import Part, ResumeInfo
from onward.compute.optimizers import parameters_of
from onward.objects.baseline import Followed
from onward.objects.values import GENERATORS, PLAIN, generator_state, set_generator_state
from onward.runs.layout import MODEL
from onward.step.scheduler_state import named_schedulers

_CONTAINERS = (dict, list, deque, set)
_RESTORABLE = (*_CONTAINERS, *GENERATORS, Tensor, np.ndarray)


class Entries:
    """The objects in `state`, at any depth, by a path such as "notes.history".

    Attributes:
        modules: Without any wrapper for compiling or for several devices.
        together: One module that holds all of those.
        model: The one whose weights `load_weights` gives.
        schedulers: By the path of their optimizer. A second one of the same optimizer is among the `values`.
        values: What has a `state_dict` of another kind, and tensors, generators and containers.
        plain: Objects without a `state_dict`, in which training's changes are found as any undeclared state is,
            even if a library has written them.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        _check(state)
        self.names = sorted(state)
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.schedulers: dict[str, LRScheduler] = {}
        self.values: dict[str, Any] = {}
        self.plain: dict[str, Followed] = {}
        self.all = dict(_walk(state))
        for path, value in self.all.items():
            if isinstance(value, nn.Module):
                self.modules[path] = _unwrapped(value)
            elif isinstance(value, Optimizer):
                self.optimizers[path] = value
            elif isinstance(value, accelerators()):
                self.values[path] = _Accumulation(value)
            elif is_stateful(value) or isinstance(value, _RESTORABLE):
                self.values[path] = value
            elif not isinstance(value, tuple):
                self.plain[path] = value if isinstance(value, Followed) else Followed(value)
        self._pair_schedulers()
        self.together = _together(self.modules)
        self.model = self.modules.get(MODEL, self.together)
        if any(map(is_lazy, self.together.parameters())):
            raise UsageError("the model has lazy modules; run one batch through it before the Run, to give them shapes")

    def trained(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers.values() for parameter in parameters_of(optimizer)]

    def tensors(self) -> list[Tensor]:
        """Lists the tensors that may be outside the modules."""
        return self.trained() + [value for value in self.values.values() if isinstance(value, Tensor)]

    def _pair_schedulers(self) -> None:
        given = {path: value for path, value in self.values.items() if isinstance(value, LRScheduler)}
        inner = {id(part) for scheduler in given.values() for _, part in named_schedulers(scheduler, "")[1:]}
        owners = {id(optimizer): path for path, optimizer in self.optimizers.items()}
        for path, scheduler in given.items():
            owner = owners.get(id(getattr(scheduler, "optimizer", None)))
            if id(scheduler) in inner or (owner and self.schedulers.setdefault(owner, scheduler) is scheduler):
                del self.values[path]


def accelerators() -> tuple[type, ...]:
    """Gives Accelerate's class, if the script has imported it."""
    module = sys.modules.get("accelerate.accelerator")
    return (module.Accelerator,) if module else ()


class _Accumulation:
    """How many batches an `Accelerator` has accumulated. Its scaler is an entry by itself."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._accelerator.step = state["step"]


def _check(state: Mapping[str, Any]) -> None:
    if not (isinstance(state, Mapping) and state and all(isinstance(name, str) and name for name in state)):
        raise UsageError('state must name what is saved, as in {"model": model, "optimizer": optimizer}')
    for name, value in state.items():
        if value is not None and isinstance(value, PLAIN):
            raise UsageError(
                f"the state {name!r} is of type {type(value).__name__}, which cannot be restored in place. Keep it in "
                f"a dict, notes = {{{name!r}: {value!r}}}, give that in state, and use notes[{name!r}] in the loop"
            )
        if isinstance(value, Iterator) and not is_stateful(value) and not hasattr(value, "__dict__"):
            raise UsageError(f"the state {name!r} is an iterator, which cannot be saved; read it with run.batches")


def _walk(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each object once, under its shortest path."""
    queue, seen = deque(state.items()), set()
    while queue:
        path, value = queue.popleft()
        if not isinstance(value, PLAIN) and id(value) not in seen:
            seen.add(id(value))
            yield path, value
            queue.extend((f"{path}.{key}", item) for key, item in _within(value))


def _within(value: Any) -> list[tuple[Any, Any]]:
    """Lists a container's items, and what a wrapper holds that it may not save itself."""
    if isinstance(value, nn.Module | Optimizer | Followed):
        return []
    if isinstance(value, dict | list | tuple | deque) and not is_stateful(value):
        return list(_items(value))
    kinds = (Optimizer,) if is_stateful(value) else (Optimizer, nn.Module, LRScheduler, torch.amp.GradScaler)
    return [(name, held) for name, held in getattr(value, "__dict__", {}).items() if issubclass(type(held), kinds)]


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)


def _unwrapped(module: nn.Module) -> nn.Module:
    """`torch.compile` alone stays, since its prefix is left out of all names anyway."""
    inner = module._modules.get("_orig_mod") or module
    return inner.module if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel) else module


def _together(modules: Mapping[str, nn.Module]) -> nn.Module:
    if len(modules) == 1:
        return next(iter(modules.values()))
    holder = nn.Module()
    holder._modules.update(modules)  # a ModuleDict refuses names such as "train"
    return holder


def _secrets_in(path: str, settings: dict[Any, Any]) -> dict[Any, str]:
    return {
        key: text
        for key, text in settings.items()
        if isinstance(text, str) and (is_secret(f"{path}.{key}", text) or has_login(str(key), text))
    }


class Values(Part):
    """The `values` of the entries. Each is restored in place, since the loop has its own names for them.

    A secret that the script has put into a dict is not stored, and each start keeps its own.
    """

    def __init__(self, entries: Entries) -> None:
        self._values, self._all = entries.values, entries.all
        self._paths = {id(value): path for path, value in entries.all.items()}
        self._built = {path: list(value) for path, value in self._values.items() if isinstance(value, dict)}
        self._secrets = {path: _secrets_in(path, self._values[path]) for path in self._built}

    def state_dict(self) -> dict[str, Any]:
        return {path: self._state_of(path, value) for path, value in self._values.items()}

    def _state_of(self, path: str, value: Any) -> Any:
        if is_stateful(value):
            return value.state_dict()
        if isinstance(value, GENERATORS):
            return generator_state(value)
        if not isinstance(value, _CONTAINERS):
            return value
        links = {key: self._paths[id(item)] for key, item in _items(value) if id(item) in self._paths}
        items = {key: None if key in links else item for key, item in _items(value)}
        if isinstance(value, dict):
            secrets = [key for key, text in self._secrets[path].items() if value.get(key) is text]
            items |= dict.fromkeys(secrets)
            return {"items": items, "links": links, "built": self._built[path], "secrets": secrets}
        return {"items": list(items.values()), "links": links}

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        for path in (path for path in self._values if path in state):
            value, stored = self._values[path], state[path]
            if is_stateful(value):
                value.load_state_dict(stored)
            elif isinstance(value, GENERATORS):
                set_generator_state(value, stored)
            elif isinstance(value, _CONTAINERS):
                self._fill(path, value, stored)
            else:
                _copy_into(path, value, stored)

    def _fill(self, path: str, container: Any, stored: Mapping[str, Any]) -> None:
        items = copy.copy(stored["items"])
        for key, link in stored["links"].items():
            items[key] = self._all.get(link)
        if isinstance(container, dict):  # what an edit of the script has added stays
            items |= {key: self._secrets[path].get(key, container.get(key)) for key in stored.get("secrets", ())}
            added = (key for key in self._built[path] if key not in stored["built"] and key in container)
            items |= {key: container[key] for key in added if key not in items}
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _copy_into(path: str, array: Any, stored: Any) -> None:
    if array.shape != stored.shape:
        raise UsageError(
            f"the state {path!r} has the shape {tuple(array.shape)}, and was saved as {tuple(stored.shape)}"
        )
    if isinstance(array, Tensor):
        array.detach().copy_(stored)
    else:
        array[...] = stored
