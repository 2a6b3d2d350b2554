"""Tells a torch scheduler's settings from its progress, which its `state_dict` mixes.

Whatever a scheduler's state holds before its first step is a setting, at any depth: in a callable of `LambdaLR`, in an
inner scheduler, or in a private attribute. Each has a dotted name, such as "optimizer.schedule.lr_lambdas.0.start".
"""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import (
    ExponentialLR,
    LRScheduler,
    MultiplicativeLR,
    MultiStepLR,
    ReduceLROnPlateau,
    StepLR,
)

from onward.base.nested import equal
from onward.compute.torch_internals import inner_schedulers

_PROGRESS = ("._step_count", "._last_lr", "._is_initial", "._get_lr_called_within_step")  # torch's own
_INNER = ("_schedulers", "schedulers")  # an inner scheduler is named by its number alone
_LONGEST = 32  # values of a table that are recorded one by one


def named_schedulers(scheduler: LRScheduler, name: str) -> list[tuple[str, LRScheduler]]:
    """Lists a scheduler and all those within it."""
    found = [(name, scheduler)]
    for outer_name, outer in found:
        found += [(f"{outer_name}.{number}", inner) for number, inner in enumerate(inner_schedulers(outer))]
    return found


def state_of(part: Any) -> Any:
    """Gives a scheduler's `state_dict`, also of one that it holds, as a warm-up may hold what follows it."""
    if isinstance(part, LRScheduler):
        return state_of(part.state_dict())
    if type(part) is dict:
        return {key: state_of(value) for key, value in part.items()}
    return list(map(state_of, part)) if type(part) is list else part


def _load_into(part: Any, stored: Any) -> Any:
    """Loads what `state_of` gave, and returns it with each scheduler in the place of its state."""
    if isinstance(part, LRScheduler):
        part.load_state_dict(_load_into(part.state_dict(), stored))
        return part
    if type(part) is type(stored) is dict:
        return {key: _load_into(part.get(key), value) for key, value in stored.items()}
    if type(part) is type(stored) is list and len(part) == len(stored):
        return list(map(_load_into, part, stored))
    return stored


def is_scheduled(key: str) -> bool:
    """Tells whether schedulers write this entry of an optimizer's groups."""
    return key in ("lr", "momentum", "betas") or key.endswith(("_lr", "_momentum"))


def stays_at_zero(scheduler: LRScheduler, steps: int) -> bool:
    """Tells whether the rates are 0 now and after each of so many steps, which it takes and undoes."""
    groups = scheduler.optimizer.param_groups
    if any(group.get("lr") != 0 for group in groups):
        return False
    rates, state = [_rates_of(group) for group in groups], copy.deepcopy(state_of(scheduler))
    is_torchs = type(scheduler).__module__.startswith("torch.")
    stepped = [scheduler] if is_torchs else inner_schedulers(scheduler) or [scheduler]  # an adapter's only holds others
    try:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not been stepped
            for part in [*stepped] * steps:
                part.step()
                if any(group["lr"] != 0 for group in groups):
                    return False
        return True
    except (TypeError, ValueError, LookupError):  # it needs a score, or has come to its end and will say so itself
        return False
    finally:
        _load_into(scheduler, state)
        for group, own in zip(groups, rates, strict=True):
            group.update(own)


class SchedulerState:
    """Loads a scheduler's progress, and leaves it the settings that the user has changed.

    Args:
        name: What the names of its settings begin with.
    """

    def __init__(self, scheduler: LRScheduler, name: str) -> None:
        self._scheduler, self._name = scheduler, name

    def settings(self) -> dict[str, Any]:
        kinds = {name: type(inner).__name__ for name, inner in named_schedulers(self._scheduler, self._name)[1:]}
        leaves = self._leaves(state_of(self._scheduler))
        return kinds | {name: _brief(value) for name, value in leaves.items() if not name.endswith(_PROGRESS)}

    def load(self, stored: Any, changed: Collection[str]) -> None:
        if names := self._own(changed):
            stored = _mixed(state_of(self._scheduler), stored, self._name, lambda name: not _is_among(name, names))
        _load_into(self._scheduler, stored)

    def catch_up(self, stored: Any, changed: Collection[str]) -> bool:
        """Steps a changed scheduler to where the stored one stood, as if it had had its new settings all along.

        No stored rate or inner counter holds for another curve, and most schedulers work each rate out from the last.
        Gives False where there is no need or no way to do so, and `load` is to follow.
        """
        names, fresh = self._own(changed), copy.deepcopy(state_of(self._scheduler))
        steps = _position(stored) - _position(fresh)
        groups = self._scheduler.optimizer.param_groups
        if steps <= 0 or isinstance(self._scheduler, ReduceLROnPlateau) or all(map(self._holds_from_now_on, names)):
            return False
        if not all("initial_lr" in group for group in groups):  # one was added in mid-run
            return False
        rates = [_rates_of(group) for group in groups]

        def stepped(takes: Callable[[str], bool]) -> Any:
            for group, first in zip(groups, rates, strict=True):
                group.update(copy.deepcopy(first))
            _load_into(self._scheduler, copy.deepcopy(_mixed(fresh, stored, self._name, takes)))
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not been stepped
                for _ in range(steps):
                    self._scheduler.step()
            return state_of(self._scheduler)

        # What stepping leaves alone under the old settings, yet differs in the checkpoint, a hook has written.
        first, last = self._leaves(fresh), self._leaves(stored)
        old: dict[str, Any] = {}
        with suppress(LookupError, ValueError):  # the old settings may not fit the new parts
            old = self._leaves(stepped(lambda name: _is_among(name, names)))
        shared = {name for name in first.keys() & last.keys() & old.keys() if not name.endswith(_PROGRESS)}
        still = {name for name in shared if equal(first[name], old[name])}
        is_faithful = all(equal(old[name], last[name]) for name in shared - still)  # not if a setting is progress too
        reached = stepped(lambda name: is_faithful and name in still and not _is_among(name, names))
        return _position(reached) == _position(stored)

    def _own(self, changed: Collection[str]) -> list[str]:
        """Gives the names of its changed settings. A container counts only if nothing within it is known to differ."""
        names = [name for name in changed if name.startswith(self._name + ".")]
        return [name for name in names if not any(other.startswith(name + ".") for other in names)]

    def _holds_from_now_on(self, setting: str) -> bool:
        """A new factor of decay is not applied to the past, where it would compound. A new base scales the rate."""
        return setting.endswith(".base_lrs") or any(
            (isinstance(scheduler, StepLR | MultiStepLR | ExponentialLR) and setting == f"{name}.gamma")
            or (isinstance(scheduler, MultiplicativeLR) and setting.startswith(f"{name}.lr_lambdas"))
            for name, scheduler in named_schedulers(self._scheduler, self._name)
        )

    def _leaves(self, state: Any) -> dict[str, Any]:
        def walk(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
            if (branches := _branches(tree)) is None:
                yield name, tree
            for key, branch in (branches or {}).items():
                yield from walk(branch, _name_of(key, name))

        return dict(walk(state, self._name))


def _branches(tree: Any) -> dict[Any, Any] | None:
    """Gives the items of an object's attributes, or of a list of objects. Anything else is one value."""
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return tree
    return dict(enumerate(tree)) if type(tree) is list and any(type(item) is dict for item in tree) else None


def _name_of(key: object, within: str) -> str:
    return within if key in _INNER else f"{within}.{key}"


def _is_among(name: str, names: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{other}.") for other in names)


def _mixed(own: Any, stored: Any, name: str, takes: Callable[[str], bool]) -> Any:
    """Gives a state of the form of `own`, with the stored value under each name that `takes` accepts."""
    ours, theirs = _branches(own), _branches(stored)
    if ours is None or theirs is None or type(own) is not type(stored):
        return stored if takes(name) else own
    items = {
        key: _mixed(branch, theirs[key], _name_of(key, name), takes) if key in theirs else branch
        for key, branch in ours.items()
    }
    if isinstance(own, list):
        return list(items.values())
    return items | {key: branch for key, branch in theirs.items() if key not in ours and takes(_name_of(key, name))}


def _position(state: Any) -> int:
    """Gives how often it has been stepped, or 0 if its state does not say."""
    if not isinstance(state, dict):
        return 0
    if type(state.get("last_epoch")) is int:
        return int(state["last_epoch"])
    return _position(next(iter(state.get("_schedulers", ())), None))  # a ChainedScheduler does not count


def _rates_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if is_scheduled(key)}


def _brief(value: Any) -> Any:
    """Sums up a long table of rates, in figures that another machine's rounding leaves alone."""
    with suppress(TypeError, ValueError):
        if isinstance(value, Tensor | np.ndarray | list | tuple):
            table = np.ravel(np.asarray(value.tolist() if isinstance(value, Tensor) else value, dtype=float))
            if len(table) > _LONGEST:
                return f"{len(table)} values with the sum {table.sum():.5g} and the moment {table.cumsum().sum():.5g}"
    return value
