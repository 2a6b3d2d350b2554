"""Watches the loop's optimizers: notes their updates, and tells of what takes part in them and is not saved."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.base.errors import UsageError
from onward.base.nested import is_readable
from onward.compute.torch_internals import inner_schedulers, is_scaling_for
from onward.own_loop.entries import Entries, accelerators
from onward.own_loop.variables import instances_of
from onward.step.scheduler_state import named_schedulers


class Updates:
    """Hears of every step of a torch optimizer in this process.

    Attributes:
        step: The run's step that is under way.
        last: That of the last update by one of the state's optimizers.
        listener: Is told of each such update, just before it is made.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries, self._unchecked = entries, True
        self._own = set(map(id, entries.optimizers.values()))
        wrapped = [held for optimizer in entries.optimizers.values() for held in vars(optimizer).values()]
        self._wrapped = {id(held) for held in wrapped if isinstance(held, Optimizer)}
        self._strangers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self.step, self.last = 0, -1
        self.listener: Callable[[Optimizer], None] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before_update):
            yield

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) not in self._own and id(optimizer) not in self._wrapped:
            # One that lives within a step, as for a probe or an attack, has nothing to save.
            if self._strangers.setdefault(optimizer, self.step) != self.step:
                raise _missing(optimizer, "optimizer")
            return
        self.last = self.step
        if self.listener is not None:
            self.listener(optimizer)
        if self._unchecked:
            self._unchecked = False
            self._check_helpers(optimizer)

    def _check_helpers(self, optimizer: Optimizer) -> None:
        if self._unsaved_helpers(optimizer):
            gc.collect()  # one may be left of an earlier cell of a notebook
            for helper, name in self._unsaved_helpers(optimizer):
                raise _missing(helper, name)

    def _unsaved_helpers(self, optimizer: Optimizer) -> list[tuple[Any, str]]:
        """Finds the schedulers of the state's optimizers, and the scaler or the accelerator that steps this one."""
        given = list(self._entries.all.values())
        given += [held for value in given for held in getattr(value, "__dict__", {}).values() if is_readable(held)]
        schedulers = [value for value in given if isinstance(value, LRScheduler)]
        saved = {*map(id, given), *(id(part) for outer in schedulers for _, part in named_schedulers(outer, ""))}
        found: list[tuple[Any, str]] = []
        for helper in instances_of(LRScheduler, torch.amp.GradScaler, *accelerators()):
            if isinstance(helper, LRScheduler) and id(getattr(helper, "optimizer", None)) in self._own:
                found.append((helper, "scheduler"))
            elif isinstance(helper, accelerators()):
                if getattr(helper, "step", 0):  # it counts batches to accumulate
                    found.append((helper, "accelerator"))
            elif is_scaling_for(helper, optimizer):
                found.append((helper, "scaler"))
        found.sort(key=lambda pair: not inner_schedulers(pair[0]))  # the one to name is the outermost
        return [(helper, name) for helper, name in found if id(helper) not in saved]


def _missing(value: object, name: str) -> UsageError:
    return UsageError(
        f"the loop's {type(value).__name__} is not in the Run's state, so a resumed run would begin it anew; add it, "
        f'as in Run(..., {{..., "{name}": {name}}})'
    )
