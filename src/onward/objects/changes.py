"""What training has changed in the user's objects: takes it in a form that can be stored, and puts it back."""

import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset, IterableDataset

from onward.base.nested import is_readable, vars_of
from onward.compute.dtensor import local
from onward.compute.tensors import is_dense
from onward.objects.baseline import Baseline, Scope
from onward.objects.clues import set_at_start
from onward.objects.packing import (
    HandleError,
    MisfitError,
    Packer,
    TooLargeError,
    Tree,
    Unpacker,
    UnstorableError,
    is_secret,
)
from onward.objects.tables import ABSENT, Attributes
from onward.objects.values import PLAIN
from onward.objects.watched import WHOLE, Array, Container, RandomGenerator, Root, Variables, Watched, marks_of

Wanted = Callable[[Watched, Any], bool]

_CACHE = re.compile(r"cache|memo(?!r)|lru", re.I)
_INCIDENTAL = re.compile(r"cache|memo(?!r)|lru|(\b|_)(hits?|miss(es)?|pid)(\b|_)", re.I)
_MONTH = 30 * 86400
_SHOWN = 2**16  # bytes


class Limit(NamedTuple):
    """How many values, and how many bytes in tensors, arrays and text."""

    items: int
    size: int


_STORED = Limit(1_000_000, 2**30)  # and twice the model's size, for teachers
_OF_DATA = Limit(1_000_000, 2**28)
_OF_CACHE = Limit(4096, 2**20)
SMALL = Limit(20_000, 2**24)


@dataclass
class Changes:
    """The changes to some objects, packed.

    Attributes:
        groups: For each owner, its path and its entries: the key of what is watched, a key in that or none, a tree,
            and a note.
        made: The objects that the trees refer to.
        left: The owners that have changes which could not be packed. None of theirs are here.
        lost: For those of them that may matter, why.
    """

    groups: list[Any] = field(default_factory=list)
    made: list[Any] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)

    def slots(self) -> Iterator[tuple[str, Any]]:
        for _, entries in self.groups:
            yield from ((key, _slot(slot)) for key, slot, _, note in entries if note != "remade")


def _slot(stored: list[Any]) -> Any:
    return stored[0] if stored else WHOLE


class Trail:
    """What one fit has changed in a trainer's objects, so that the next can tell it from what the script has built."""

    def __init__(self, watched: Collection[Watched] = ()) -> None:
        self._watched = watched
        self._left: dict[Watched, Watched] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Trail, ()  # a copy of the trainer has other objects

    def end(self) -> None:
        """Notes what the fit leaves. Whatever differs from that later is the user's edit."""
        self._left = {watched: watched.as_it_stands() for watched in self._watched if watched.changed()}
        self._watched = list(self._left)

    def changes(self) -> Iterator[tuple[Watched, list[Any], list[Any]]]:
        """Yields each changed object, with the keys that stand as training left them, and those edited since."""
        for watched in self._watched:
            if keys := watched.changed():
                edited = [] if self._left is None else self._left[watched].differing()
                if edited and (WHOLE in keys or WHOLE in edited):
                    yield watched, [], [WHOLE]
                else:
                    yield watched, [key for key in keys if key not in edited], edited


def trail_of(owner: object) -> Trail:
    trail: Trail = vars(owner).get("_trail") or Trail()
    return trail


def leave_trail(owner: object, trail: Trail) -> None:
    vars(owner)["_trail"] = trail


class Tracker:
    """Tells the changes to a scope from now on, and those of an earlier fit that `trail` knows.

    Attributes:
        inherited: The slots that this earlier fit has changed.
        edited: Those that the user has changed since.
    """

    def __init__(self, scope: Scope, trail: Trail | None = None, roots: Collection[Root] = tuple(Root)) -> None:
        earlier = list(trail.changes()) if trail else []
        with _undone([(watched, keys) for watched, keys, _ in earlier]):
            self.baseline = Baseline(scope, roots=roots)
        self.watched = self.baseline.watched
        self.inherited: set[tuple[str, Any]] = set()
        self.edited: set[tuple[str, Any]] = set()
        for old, keys, edited in earlier:
            if (new := self.watched.get(old.key)) is not None and new.value is old.value:
                self.inherited.update((new.key, key) for key in keys)
                self.edited.update((new.key, key) for key in edited)
                new.kept.update(keys)
        self._from_start: dict[int, Any] = {}
        self._too_large: dict[tuple[str, Any], int] = {}
        self._set_by_start: set[tuple[str, Any]] = set()
        self._began = time.monotonic()

    def as_built(self) -> AbstractContextManager[None]:
        """Undoes for a while what an earlier fit has changed."""
        return _undone([(self.watched[key], [slot]) for key, slot in self.inherited])

    @cached_property
    def limit(self) -> Limit:
        return Limit(_STORED.items, _STORED.size + 2 * sum(map(_size, self.baseline.scope.model.parameters())))

    # What the code that runs at each start has done.

    def started(self) -> None:
        """Sorts what has changed since the baseline, before any step.

        Text, handles and constants are made anew at each start, and are no state. Numbers and tensors may have been
        worked out from the weights or the step, so that another start would give others: they stay changes.
        """
        baseline = self.baseline
        baseline.note_weights()
        for watched in list(self.watched.values()):
            for key in watched.differing():
                self._set_by_start.add((watched.key, key))
                if key in watched.kept or WHOLE in watched.kept or isinstance(watched, Array | RandomGenerator):
                    continue
                value = watched.get(key)
                if self._is_worked_out(watched, key, value):
                    watched.from_start[key] = value
                    continue
                watched.adopt(key)
                if key is not WHOLE and value is not None and value is not ABSENT:
                    watched.remade.append(key)
                self._keep_worked_out(baseline.extend([(watched.path_of(key), value)], watched.place.root))
        baseline.extend_to_hooks()
        self._keep_offsets()

    def _keep_offsets(self) -> None:
        """Keeps each 0 that a start has assigned, even over another 0: the next start may assign its step."""
        names: Callable[[type], set[str]] = cache(lambda kind: set_at_start(kind, self.baseline.scope.code))
        for watched in self.watched.values():
            if type(watched) is Variables and type(watched.table) is Attributes and watched.place.own:
                for name in names(type(watched.value)).difference(watched.kept):
                    if name not in watched.ignored and type(value := watched.get(name)) is int and value == 0:
                        watched.kept.add(name)
                        watched.from_start[name] = value

    def _is_worked_out(self, watched: Watched, key: Any, value: Any) -> bool:
        """Tells whether what a start has assigned may depend on the weights or the step, and can be stored."""
        if not is_readable(value):
            return False
        if type(value) is float:
            return value not in self.baseline.clues.literals and not self._clock_of(watched.name_of(key), value)
        if isinstance(value, PLAIN) or value is ABSENT or watched.key.endswith(":modules"):
            return isinstance(value, int | np.number) and not _is_process_id(watched.name_of(key), value)
        packer = Packer(self.baseline, {}, portable=True)
        packer.items, packer.size = SMALL
        try:
            self._pack(packer, watched, key)
        except (UnstorableError, RecursionError):
            return False
        self._from_start.update((id(made), made) for made in packer.objects)
        return True

    def _keep_worked_out(self, new: list[Watched]) -> None:
        """Keeps the tensors within what a start has made, unless they are large and no copies of the weights."""
        arrays = [watched for watched in new if isinstance(watched, Array) and watched.place.root is not Root.DATA]
        if sum(watched.size for watched in arrays) > SMALL.size:
            weights = [weight for weight in self.baseline.scope.weights().values() if _size(weight)]
            marks = set(map(marks_of, weights))
            tensors = [watched for watched in arrays if watched.size and isinstance(watched.value, Tensor)]
            arrays = [watched for watched in tensors if marks_of(watched.value) in marks]
        for watched in arrays:
            if watched.size and not watched.place.cut:
                watched.kept.add(WHOLE)

    # Taking the changes.

    def take(
        self, among: Iterable[Watched] | None = None, *, limit: Limit | None = None, copies: bool = False
    ) -> Changes:
        """Packs the changes. Of one owner, all or none: a flag must not come back without the file that it tells of."""
        groups: defaultdict[str, list[tuple[Watched, Any]]] = defaultdict(list)
        remade: defaultdict[str, list[Any]] = defaultdict(list)
        for watched in self.watched.values() if among is None else among:
            for key in watched.changed():
                if not is_readable(watched.held(key)):
                    continue  # it holds nothing that could come back
                if not (self._is_only_shown(watched, key) or self._is_made_on_demand(watched, key)):
                    groups[watched.place.owner].append((watched, key))
            for key in watched.remade:
                remade[watched.place.owner].append([watched.key, [key], None, "remade"])
        if not groups:
            return Changes()
        packer = Packer(self.baseline, self._from_start, copies=copies)
        packer.items, packer.size = limit or self.limit
        changes = Changes(made=packer.made)
        for owner, slots in groups.items():
            before = len(packer.made), packer.items, packer.size
            entries, loss = self._take_group(packer, slots, remembers=limit is None)
            if entries:
                changed = [entry[:2] for entry in entries]
                changes.groups.append([owner, entries + [entry for entry in remade[owner] if entry[:2] not in changed]])
                continue
            packer.forget_from(before[0])
            packer.items, packer.size = before[1:]
            changes.left.append(owner)
            if loss:
                changes.lost[owner] = loss
        return changes

    def changed_numbers(self) -> dict[str, float]:
        """Gives the changed attributes and variables that are numbers, by path. It omits clocks and cache hits."""
        numbers = {}
        for watched in self.watched.values():
            for key in watched.differing() if type(watched) is Variables and watched.place.own else ():
                value = watched.get(key)
                if type(value) in (int, float) and not (_INCIDENTAL.search(key) or self._clock_of(key, value)):
                    numbers[watched.path_of(key)] = value
        return numbers

    def _is_only_shown(self, watched: Watched, key: Any) -> bool:
        """Tells whether a module keeps a large tensor, such as its attention, that no code of the run reads."""
        if type(watched) is not Variables or not (watched.place.own and isinstance(watched.value, nn.Module)):
            return False
        value = watched.get(key)
        return isinstance(value, Tensor) and key not in self.baseline.clues.used and _size(value) > _SHOWN

    def _is_made_on_demand(self, watched: Watched, key: Any) -> bool:
        """Tells whether a library has added a class to an object, as it will again when it finds none."""
        if type(watched) is not Variables or not isinstance(value := watched.get(key), type):
            return False
        is_local = "<locals>" in value.__qualname__ and not self.baseline.scope.code.owns(value)
        return is_local and watched.first(key) is ABSENT

    def _take_group(
        self, packer: Packer, slots: list[tuple[Watched, Any]], *, remembers: bool
    ) -> tuple[list[Any], str | None]:
        """Gives one owner's entries; or none, and why unless that cannot matter."""
        entries: list[Any] = []
        obstacle = substantial = None
        for watched, key in slots:
            is_cache = _is_cache(watched, key)
            try:
                with self._within(packer, watched, key, is_cache, remembers=remembers):
                    tree, note = self._pack(packer, watched, key), self._note(watched, key)
                entries.append([watched.key, [] if key is WHOLE else [key], tree, note])
                if not (is_cache or _is_incidental(watched, key) or self._is_time(watched, key)):
                    substantial = substantial or watched.path_of(key)
            except (UnstorableError, RecursionError) as error:
                said = error if isinstance(error, UnstorableError) else "is nested too deeply to be saved"
                obstacle = f"{watched.path_of(key)} {said}"
                of_library = not (
                    watched.place.own or isinstance(error, TooLargeError) or self._has_users_function(watched, key)
                )
                if not (is_cache or of_library or isinstance(error, HandleError)):
                    return [], obstacle
                if watched.place.own and not is_cache and self._counts(watched.get(key)):  # it holds a handle
                    return [], f"{obstacle}, and the numbers beside that cannot come back without it"
        if obstacle is None:
            return entries, None
        return [], substantial and f"{obstacle}, and {substantial} cannot come back without it"

    def _is_time(self, watched: Watched, key: Any) -> bool:
        return self._clock_of(watched.name_of(key), watched.held(key)) is not None

    def _has_users_function(self, watched: Watched, key: Any) -> bool:
        """Tells whether a library's object was given a function of the user's, which it will not make again."""
        value = watched.held(key)
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        functions = (item.func if isinstance(item, partial) else item for item in filter(is_readable, held))
        return any(isinstance(item, FunctionType) and self.baseline.scope.code.owns(item) for item in functions)

    def _counts(self, value: Any, depth: int = 3) -> bool:
        """Tells whether a container, or an object of the user's, holds any number or array."""
        if isinstance(value, int | float | Tensor | np.ndarray):
            return depth < 3 and not (isinstance(value, bool | np.memmap) or self._clock_of("", value))
        if self.baseline.scope.code.owns(value):
            value = dict(vars_of(value))
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else ()
        return depth > 0 and any(self._counts(item, depth - 1) for item in filter(is_readable, inner))

    @contextmanager
    def _within(self, packer: Packer, watched: Watched, key: Any, is_cache: bool, *, remembers: bool) -> Iterator[None]:
        """Holds one value to its own limit. One that has exceeded it is not tried again until it has shrunk."""
        slot, value = (watched.key, key), watched.held(key)
        length = len(value) if isinstance(value, Collection) and not isinstance(value, Tensor | np.ndarray) else None
        if watched.place.cut and not is_cache:
            raise TooLargeError("changes in place among too many others to look through")
        limit = _OF_CACHE if is_cache else _OF_DATA if watched.place.root is Root.DATA else None
        spare = (max(0, packer.items - limit.items), max(0, packer.size - limit.size)) if limit else (0, 0)
        packer.items, packer.size = packer.items - spare[0], packer.size - spare[1]
        before = packer.items, packer.size
        try:
            if length and (length > packer.items or length >= self._too_large.get(slot, length + 1)):
                packer.spend(packer.items + 1)
            yield
        except TooLargeError:
            packer.items, packer.size = before
            if remembers and length:
                self._too_large[slot] = min(length, self._too_large.get(slot, length))
            raise
        finally:
            packer.items, packer.size = packer.items + spare[0], packer.size + spare[1]

    def _pack(self, packer: Packer, watched: Watched, key: Any) -> Tree:
        if isinstance(watched, Array):
            return packer.pack_array(local(watched.value) if isinstance(watched.value, Tensor) else watched.value)
        value, name = watched.get(key), watched.name_of(key)
        if isinstance(watched, RandomGenerator):
            return value
        if key is WHOLE:
            return packer.pack_items(value, of_dict=isinstance(watched.value, dict))
        if is_secret(name, value):
            raise HandleError("holds a secret")
        if _is_process_id(name, value):
            raise HandleError("names this process")
        clock = self._clock_of(name, value)
        # Moving a count would spoil it, and leaving a time unmoved would not. So the code must bear the value out.
        if clock == "monotonic" or (clock and name in self.baseline.clues.dated):
            return ["clock", clock, getattr(time, clock)() - value]
        return packer.pack(value)

    def _clock_of(self, name: str, value: Any) -> str | None:
        """Names the clock that this may be a reading of. A count of tokens too may pass the time of day."""
        if type(value) is not float or value.is_integer():
            return None
        if abs(value - time.time()) < _MONTH:
            return "time"
        return "monotonic" if name in self.baseline.clues.timed and value >= self._began else None

    def _note(self, watched: Watched, key: Any) -> str | None:
        """Marks a whole number that a start has assigned, and a path that must still exist when it is put back."""
        if key is WHOLE:
            return None
        value = watched.get(key)
        is_whole = isinstance(value, int) or (type(value) is float and value.is_integer())
        if is_whole and watched.from_start.get(key, ABSENT) is value:
            return "from start"
        is_path = isinstance(value, str | PurePath) and len(str(value)) < 1024 and os.path.isabs(value)
        return "path" if is_path and os.path.exists(value) else None

    # Putting them back.

    def keep(self, changes: Changes) -> None:
        """Has these slots count as changed for good, since the next script may not build them as this one has."""
        for key, slot in changes.slots():
            if key in self.watched:
                self.watched[key].kept.add(slot)

    def put(
        self, changes: Changes, wanted: Wanted | None = None, *, started: bool = True, in_place: bool = True
    ) -> dict[str, str]:
        """Gives the objects these changes. Returns the owners that they do not fit, with why that may matter."""
        unpacker, misfits = Unpacker(self.baseline, changes.made, self._from_start, in_place=in_place), {}
        for owner, entries in changes.groups:
            try:
                values = self._unpacked(unpacker, entries, wanted, started=started)
            except MisfitError as error:
                trivial = all(
                    note or isinstance(tree, bool) or _INCIDENTAL.search(str(slot)) for _, slot, tree, note in entries
                )
                misfits[owner] = "" if trivial else f"the saved state of {owner} needs {error}, which is not there"
                continue
            for watched, given in values.items():
                if given:
                    watched.put(given)
        return misfits

    def _unpacked(
        self, unpacker: Unpacker, entries: list[Any], wanted: Wanted | None, *, started: bool
    ) -> dict[Watched, dict[Any, Any]]:
        chosen = []
        for key, stored_slot, tree, note in entries:
            slot, watched = _slot(stored_slot), self.watched.get(key)
            if watched is None or not _has_room(watched, slot, tree):
                raise MisfitError(key.partition(":")[0] if slot is WHOLE else repr(slot))
            if note == "remade":
                if started and any(watched.get(slot) is nothing for nothing in (None, ABSENT)):
                    raise MisfitError(watched.path_of(slot))
            elif note == "path" and not os.path.exists(path := unpacker.unpack(tree)):
                raise MisfitError(str(path))
            elif wanted is None or wanted(watched, slot):
                chosen.append((watched, slot, tree, note))
        values: defaultdict[Watched, dict[Any, Any]] = defaultdict(dict)
        for watched, slot, tree, note in chosen:
            if isinstance(watched, Array | RandomGenerator):
                values[watched][slot] = tree
            elif slot is WHOLE:
                values[watched][slot] = unpacker.unpack_items(tree, watched.value)
            elif note == "from start":
                # A count or a size is this start's to say. What was 0 at the first start may be a step or an epoch.
                is_offset = tree == 0 and type(tree) is not bool and "rank" not in watched.name_of(slot)
                if is_offset or (watched.key, slot) not in self._set_by_start:
                    values[watched][slot] = tree
                watched.from_start[slot] = values[watched].get(slot, watched.get(slot))
            elif isinstance(tree, list) and tree[0] == "clock":
                if not self._clock_of(watched.name_of(slot), watched.get(slot)):
                    values[watched][slot] = (time.time() if tree[1] == "time" else time.monotonic()) - tree[2]
            else:
                values[watched][slot] = unpacker.unpack(tree, watched.get(slot), near=True)
        return values

    def return_to(
        self,
        changes: Changes,
        among: Collection[Watched] | None = None,
        wanted: Wanted | None = None,
        *,
        spared: Collection[str] = (),
        limit: Limit | None = None,
        in_place: bool = True,
    ) -> None:
        """Does what `put` does, and also undoes the changes that came later. It leaves alone what cannot be packed."""
        spared = {*spared, *changes.left, *self.take(among, limit=limit).left}
        stored = set(changes.slots())
        for watched in self.watched.values() if among is None else among:
            if watched.place.owner not in spared and (watched.key, WHOLE) not in stored:
                later = [key for key in watched.differing() if (watched.key, key) not in stored]
                watched.reset(key for key in later if wanted is None or wanted(watched, key))
        self.put(changes, wanted, started=False, in_place=in_place)


@contextmanager
def _undone(changes: list[tuple[Watched, list[Any]]]) -> Iterator[None]:
    """Gives these slots their first values for a while."""
    present = []
    for watched, keys in changes:
        if keys and not (isinstance(watched, Array) and not watched.copied):
            present.append((watched, {key: watched.get(key) for key in keys}))
            watched.reset(keys)
    try:
        yield
    finally:
        for watched, values in present:
            watched.put(values)


def _has_room(watched: Watched, slot: Any, tree: Tree) -> bool:
    """Tells whether a stored entry is of the form that this object takes."""
    if isinstance(watched, Array):
        value = watched.value
        if isinstance(value, Tensor):
            return isinstance(tree, Tensor) and (local(value) is value or local(value).shape == tree.shape)
        return isinstance(tree, np.ndarray) and tree.shape == value.shape
    if isinstance(watched, RandomGenerator):
        now = watched.get(WHOLE)
        return type(now) is type(tree) and (not isinstance(now, dict) or now["bit_generator"] == tree["bit_generator"])
    if isinstance(watched, Container):
        if slot is WHOLE:
            return isinstance(tree, list)
        return isinstance(watched.value, dict) or (isinstance(slot, int) and slot < len(watched.value))
    return isinstance(watched, Variables) and slot is not WHOLE and watched.table.may_have(slot)


def _is_cache(watched: Watched, key: Any) -> bool:
    """Tells whether the data keeps there what it could read again: by the name, or as samples where it had none."""
    holder, name = watched.place.holder, watched.name_of(key)
    if isinstance(getattr(type(holder), name, None), cached_property):
        return True
    if watched.place.root is not Root.DATA:
        return False
    if _CACHE.search(name) or _CACHE.search(watched.place.name):
        return True
    if not isinstance(holder, Dataset) or isinstance(holder, IterableDataset):
        return False
    if isinstance(watched, Container):
        grown = isinstance(watched.value, list) and not watched.first(WHOLE)  # as a replay buffer does
        return watched.began_empty and isinstance(watched.value, dict | list) and not grown and _of_samples(watched)
    return isinstance(watched, Variables) and watched.first(key) is None and not isinstance(watched.get(key), PLAIN)


def _of_samples(watched: Container) -> bool:
    items = watched.value.values() if isinstance(watched.value, dict) else watched.value
    return not issubclass(type(next((item for item in items if item is not None), None)), int | float)


def _is_incidental(watched: Watched, key: Any) -> bool:
    """Tells whether a value only goes with a handle or a cache, as a flag or a count of hits does."""
    if _INCIDENTAL.search(watched.name_of(key)):
        return True
    value = watched.held(key)
    is_looked_up = not watched.place.own and isinstance(value, FunctionType)  # by a library, on first use
    return is_looked_up or isinstance(value, bool | str | PurePath | None)


def _is_process_id(name: str, value: Any) -> bool:
    return type(value) is int and value == os.getpid() and "pid" in name.lower()


def _size(tensor: Tensor) -> int:
    readable = not is_lazy(tensor) and is_dense(tensor) and not tensor.is_meta
    return local(tensor).nbytes if readable else 0
