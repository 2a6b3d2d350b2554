"""Saves the state that nobody has declared: whatever training changes in the user's own objects."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onward.base.errors import OnwardWarning
from onward.base.stateful import Group, Part, ResumeInfo
from onward.compute.tensors import is_dense
from onward.objects.baseline import Scope, remember
from onward.objects.changes import SMALL, Changes, Tracker, Trail
from onward.objects.watched import WHOLE, Array, Container, RandomGenerator, Root, Watched

UNDECLARED = "undeclared"  # its key among the loop's parts

_CURE = (
    "Work it out from the step or the index, or save it in a state_dict; make a handle in __init__ or a hook's start"
)


class Passes(Protocol):
    """What reads the data again on resuming, and needs to know how the objects stood when its pass began."""

    def pass_state(self, changes: Changes) -> Any:
        """Gives what to store beside these changes, or None. It strikes the losses that a replay makes good."""

    def resume_pass(self, state: Any, changes: Changes, resume: ResumeInfo) -> None:
        """Takes what `pass_state` gave. It strikes from the changes those of data that is no longer the same."""


def as_stored(changes: Changes) -> dict[str, Any]:
    return dict(vars(changes))


def from_stored(state: Mapping[str, Any] | None) -> Changes:
    return Changes(**{field.name: state[field.name] for field in fields(Changes)}) if state else Changes()


def with_optimizers(scope: Scope, optimizers: Mapping[str, Optimizer]) -> Scope:
    """Adds optimizers, by path. Their state dicts are saved, but one of the user's may also count in an attribute."""
    others, declared, closed, driven = list(scope.others), list(scope.declared), list(scope.closed), list(scope.driven)
    for path, optimizer in optimizers.items():
        if scope.code.owns(optimizer) and isinstance(optimizer, Optimizer):
            others.append((path, optimizer))
            declared.append(optimizer)
            driven += [(optimizer, attribute) for attribute in _saved_attributes(optimizer)]
        else:
            closed.append((path, optimizer))
        closed += [(f"{path}.state", getattr(optimizer, "state", None)), (f"{path}.groups", optimizer.param_groups)]
        closed += [(f"{path}.group {number}", group) for number, group in enumerate(optimizer.param_groups)]
    return replace(scope, others=others, declared=declared, closed=closed, driven=driven)


def _saved_attributes(optimizer: Optimizer) -> set[str]:
    """Names what torch and its schedulers keep on an optimizer, and the optimizers that it wraps."""
    torchs = {*vars(Optimizer([torch.empty(0)], {})), "step", "_opt_called"}
    return torchs | {name for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}


class UndeclaredState(Part):
    """The changes to a scope, from the moment that this is built, which is before any checkpoint is loaded.

    Loading only holds them. The way in calls `restore` once its own code for a start has run, which is then undone.

    Args:
        inexact: Is given what a resumed run could not restore.
        trail: What an earlier fit has changed in the same objects.
    """

    def __init__(
        self, scope: Scope, rank: int, inexact: list[str], warn: Callable[[str], None], trail: Trail | None = None
    ) -> None:
        self.tracker = Tracker(scope, trail)
        self.passes: Passes | None = None
        self._scope, self._rank, self._inexact, self._warn = scope, rank, inexact, warn
        self._stored: Mapping[str, Any] | None = None
        self._resume: ResumeInfo | None = None
        self._named: set[str] = set()

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts the user's objects back as they stand now. The weights are the caller's."""
        return remember(self._scope)

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Surrounds work that a resumed run does again if it is cut short. Large state is left as it is."""
        before = self.tracker.take(limit=SMALL, copies=True)
        try:
            yield
        except BaseException:
            self.tracker.return_to(before, limit=SMALL)
            raise

    def trail(self) -> Trail:
        return Trail(self.tracker.watched.values())

    def state_dict(self) -> dict[str, Any] | None:
        """Gives None where there is no such state."""
        changes, passes = self._take()
        self.tracker.keep(changes)
        if not (changes.groups or changes.lost or passes):
            return None
        return {"rank": self._rank, **as_stored(changes), "passes": passes}

    @property
    def has_losses(self) -> bool:
        """Tells whether any state is known not to be saved, or not to have come back."""
        return bool(self._named)

    def name_losses(self) -> None:
        """Tells the user now what cannot be saved, rather than at the next save."""
        self._take()

    def _take(self) -> tuple[Changes, Any]:
        changes = self.tracker.take()
        changes.lost |= {place.path: f"{place.path} {why}" for place, why in self.tracker.baseline.unwatched}
        passes = self.passes.pass_state(changes) if self.passes else None
        for owner, reason in changes.lost.items():
            if owner not in self._named:
                self._named.add(owner)
                with suppress(OnwardWarning):  # a filter that makes errors of warnings must not end a sound run
                    self._warn(f"{reason}, so a resumed run will not be exact. {_CURE}")
        return changes, passes

    def load_state_dict(self, state: Mapping[str, Any] | None, resume: ResumeInfo) -> None:
        self._stored, self._resume = self._own(state) if resume.same_processes else state, resume

    def _own(self, state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """A process that has stored none is given the first one's."""
        return state if state and state["rank"] == self._rank else None

    def restore(self, *, started: bool = True) -> None:
        """Puts the loaded state in place. Call it at every start, also of a new run.

        Args:
            started: False if the code of a start has not run, as for a finished run.
        """
        tracker, resume, stored = self.tracker, self._resume, self._stored
        self._stored, changes = None, from_stored(stored)
        tracker.keep(changes)
        tracker.started()
        if resume is None:
            return
        tracker.keep(changes)  # in what the start has made
        if self.passes is not None and stored:
            self.passes.resume_pass(stored["passes"], changes, resume)
        edited = tracker.edited if resume.current else set()
        if tracker.inherited:  # the objects may have gone beyond the checkpoint
            tracker.return_to(Changes(left=changes.left), wanted=_among(tracker.inherited - set(changes.slots())))
        # With other settings, what a list has merely recorded is of another experiment.
        logs = {(key, WHOLE) for key, watched in tracker.watched.items() if tracker.baseline.is_log(watched)}
        misfits = tracker.put(
            changes, _among(edited | logs if resume.changed else edited, inverted=True), started=started
        )
        self._named.update(changes.lost)
        reasons = [reason for owner, reason in misfits.items() if reason and self._is_still_there(owner)]
        if not (resume.current and tracker.inherited) or not started:
            reasons += [f"it was resumed, and {reason}" for reason in changes.lost.values()]
        if started and not resume.in_memory:
            self._inexact += [reason for reason in reasons if reason not in self._inexact]

    def _is_still_there(self, owner: str) -> bool:
        """Whoever takes away a hook or a set means its state to go too. Whoever renames a file does not."""
        scope = self._scope
        return owner.endswith(".py") or any(
            owner.startswith(path) for path, _ in [("model", None), *scope.scoring, *scope.others, *scope.data]
        )

    def rewind(self, state: Mapping[str, Any] | None) -> None:
        """Returns the model's tensors with its buffers, and whatever has become non-finite. Counters go on."""
        slots = {
            (watched.key, key)
            for watched in self.tracker.watched.values()
            if watched.place.root is not Root.DATA and not isinstance(watched, RandomGenerator)
            for key in watched.changed()
            if _is_like_a_buffer(watched, key) or _is_spoilt(watched, key)
        }
        if slots:
            self.tracker.return_to(from_stored(self._own(state)), wanted=_among(slots))


class LoopParts(Group):
    """The loop's small state on one process. Where there is no undeclared state, it has no entry for that."""

    rewinds = True

    def __init__(self, parts: Mapping[str, Part], undeclared: UndeclaredState) -> None:
        super().__init__(parts, per_process=True)
        self._undeclared = undeclared

    def state_dict(self) -> dict[str, Any]:
        undeclared = self._undeclared.state_dict()
        return super().state_dict() | ({} if undeclared is None else {UNDECLARED: undeclared})

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        super().load_state_dict(state, resume)
        self._undeclared.load_state_dict(state.get(UNDECLARED), resume)

    def rewind(self, state: Mapping[str, Any]) -> None:
        self._undeclared.rewind(state.get(UNDECLARED))


def _among(slots: set[tuple[str, Any]], *, inverted: bool = False) -> Callable[[Watched, Any], bool]:
    return lambda watched, key: ((watched.key, key) in slots or (watched.key, WHOLE) in slots) != inverted


def _value_at(watched: Watched, key: Any) -> Any:
    return watched.value if isinstance(watched, Array) else watched.get(key)


def _is_like_a_buffer(watched: Watched, key: Any) -> bool:
    holder, value = watched.place.holder, None if isinstance(watched, Container) else _value_at(watched, key)
    of_model = watched.place.root is Root.MODEL and isinstance(holder, nn.Module) and not hasattr(holder, "compute")
    return of_model and isinstance(value, Tensor) and value.is_floating_point()


def _is_spoilt(watched: Watched, key: Any) -> bool:
    value = _value_at(watched, key)
    return any(map(_is_non_finite, value if isinstance(value, list) else [value]))


def _is_non_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_dense(value) and value.is_floating_point() and value.itemsize > 1 and not value.isfinite().all()
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and not np.isfinite(value).all()
    return isinstance(value, float | np.floating) and not math.isfinite(value)
