"""Reads the loaders that `run.batches` is given, one pass at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import Sampler

from onward.base.stateful import ResumeInfo
from onward.compute.signals import Signals
from onward.core.feeding import Feeder
from onward.core.identity import Identity, other_data
from onward.core.opening import Opened
from onward.core.rereading import RereadingFeeder
from onward.core.settings import differing
from onward.core.undeclared import UndeclaredState
from onward.data.bookmark import Bookmark
from onward.data.feed import as_feed, is_of_accelerate, is_one_shot
from onward.data.fingerprint import contents, fingerprint
from onward.data.reader import MicroBatch
from onward.data.source import DataPosition, parts_of
from onward.objects.baseline import Scope
from onward.objects.changes import Changes
from onward.objects.values import GENERATORS, generator_state, set_generator_state
from onward.objects.watched import WHOLE, Watched
from onward.runs.records import Change

_NAME = "train"


@dataclass(frozen=True)
class Accumulated:
    """Stands for a loader of which each step takes a list of `size` batches."""

    loader: Any
    size: int

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.loader)
        while group := list(islice(batches, self.size)):
            yield group

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self.size)


def _taken_apart(given: Any) -> tuple[Any, int | None]:
    return (given.loader, given.size) if isinstance(given, Accumulated) else (given, None)


class Data:
    """One loader. Each pass is the first of its stream and has a seed of its own, so a new loader reads as an old one.

    Args:
        before: What was read at the same point of the loop in the last epoch.

    Attributes:
        accumulate: How many batches each step takes as a list, or None if it takes one by itself.
        ended: Whether the pass has given its last batch.
    """

    undeclared: UndeclaredState

    def __init__(self, run: Opened, given: Any, scope: Scope, before: "Data | None") -> None:
        (self.loader, self.accumulate), self._run = _taken_apart(given), run
        feed = as_feed(self.loader).built(_NAME, training=True)
        self.feeder = RereadingFeeder(run, {_NAME: feed}, self.accumulate or 1, watched=False, dealt=False)
        self._stream, self._reader = self.feeder.stream, self.feeder.stream.reader
        self._source = self._reader.source
        self._source.as_given = True
        self._dataset = getattr(feed.data, "dataset", feed.data)
        same = before if before is not None and before._dataset is self._dataset else None
        # Whether the loop makes its data anew for each pass, and which of its values the loop itself sets.
        self._rebuilt: bool = before is not None and (same is None or same._rebuilt)
        self._steered: set[str] = before.steered() if before is not None else set()
        self._marks: Any = same._marks if same else None if before else [fingerprint(feed.data), contents(feed.data)]
        scope = replace(scope, data=[(f"data.{_NAME}", feed.data)])
        trail = before.undeclared.trail() if before is not None else None
        self.undeclared = UndeclaredState(scope, run.world.rank, run.lost, run.logger.warn, trail)
        self.feeder.follow(self.undeclared)
        self._rewind_samplers = _remember_samplers(feed.data)
        self._as_left: list[Watched] = []
        self._started = self._goes_on = False
        self.ended = True

    def steered(self) -> set[str]:
        """Names the values in the data that the loop has set between two passes."""
        self._steered.update(_slot(watched.key, key) for watched in self._as_left for key in watched.differing())
        self._as_left = []
        return self._steered

    def open(self, seed: int) -> None:
        """Begins a pass. An iterator that was left by `break` goes on, as it would without onward."""
        self.steered()
        self._start()
        self._stream.intact = False
        self._goes_on = not self.ended and is_one_shot(self._source.data)
        if self._goes_on:
            return
        if not self.ended:
            self._stream.close()
            self._source.ahead.clear()
        state = self._reader.position.loader_state if self.ended else None
        self._reader.position = DataPosition(loader_state=None if isinstance(state, Bookmark) else state)
        self._reader.chunk, self._source.seed, self.ended = 0, seed, False

    def _start(self) -> None:
        if not self._started:
            self._started, tracker = True, self.undeclared.tracker
            self.undeclared.restore()
            for key in tracker.baseline.generators:  # another loader may have drawn from one before this one was made
                tracker.watched[key].kept.add(WHOLE)

    def leave(self) -> None:
        if self.ended and is_of_accelerate(self.loader):  # as it would by itself, if asked for one more batch
            self.loader.iteration += 1
            self.loader.end()
        self._as_left = [watched.as_it_stands() for watched in self.undeclared.tracker.watched.values()]

    def take(self) -> list[MicroBatch]:
        passes = self._stream.epoch
        microbatches = self.feeder.take()
        self.ended = self._stream.epoch != passes
        return microbatches

    def as_given(self, microbatches: list[MicroBatch]) -> Any:
        """Gives a step's batches in the form that the loop has asked for."""
        batches = [microbatch.batch for microbatch in microbatches]
        return batches if self.accumulate else next(iter(batches), None)

    @property
    def share(self) -> float:
        """Gives how much of the pass has been taken."""
        return 1.0 if self.ended else self._stream.epochs % 1

    def _settings(self) -> dict[str, Any]:
        return self.feeder.data_settings() | ({"accumulate": self.accumulate} if self.accumulate else {})

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._source.seed,
            "stream": self.feeder.state_dict(),
            "undeclared": self.undeclared.state_dict(),
            "settings": self._settings(),
            "marks": self._marks,
            "rebuilt": self._rebuilt,
            "steered": sorted(self._steered),
            "ended": self.ended,
            "goes_on": self._goes_on,
            "iteration": self.loader.iteration if is_of_accelerate(self.loader) else None,
        }

    def changes(self, stored: Mapping[str, Any], *, may_round: bool) -> list[Change]:
        """Tells how this loader differs from the one that was saved, as far as the loop itself has not changed it."""
        now = self._settings()
        changes = [
            Change(name, f"{name} was {old!r} and is now {now.get(name)!r}")
            for name, old in differing(stored["settings"], now).items()
        ]
        return changes + self.changes_of_content(stored, may_round=may_round)

    def changes_of_content(self, stored: Mapping[str, Any], *, may_round: bool) -> list[Change]:
        if (before := self._run.before) is None or not (stored["marks"] and self._marks) or stored["steered"]:
            return []
        then = replace(before, data={_NAME: stored["marks"][0]}, contents={_NAME: stored["marks"][1]})
        return other_data(then, Identity({}, {_NAME: self._marks[0]}, {_NAME: self._marks[1]}), may_round=may_round)[0]

    def restore(self, stored: Mapping[str, Any], resume: ResumeInfo, processes: int) -> None:
        """Goes to the place within the pass at which that many processes were saved."""
        settings, old = self._settings(), dict(stored["settings"])
        if not resume.same_processes:  # it goes on from the same sample of the whole set
            size = f"{_NAME}.batch_size"
            old[size], settings[size] = (old[size] or 1) * processes, (settings[size] or 1) * self._run.world.size
        resume = replace(resume, settings=settings, changed=differing(old, settings))
        self._source.seed, self.ended, self._goes_on = stored["seed"], stored["ended"], stored["goes_on"]
        self._take_over(stored)
        if is_of_accelerate(self.loader):
            self.loader.iteration = stored.get("iteration") or 0
        self.feeder.load_state_dict(stored["stream"], resume)
        self._reader.position.epoch = 0  # or the pass that has ended is replayed, which moves on a sampler's own count
        self.undeclared.load_state_dict(stored["undeclared"], resume)
        self._stream.prepare()
        self._start()

    def restore_between_passes(self, stored: Mapping[str, Any], resume: ResumeInfo, processes: int) -> None:
        """Restores what reading has changed. What the loop sets before a pass, it has just set."""
        if stored["rebuilt"] or (is_one_shot(self._source.data) and not stored["goes_on"]):
            self._take_over(stored)
            return
        if undeclared := stored["undeclared"]:
            steered = set(stored["steered"])
            groups = [
                [owner, [entry for entry in entries if _slot(entry[0], *entry[1]) not in steered]]
                for owner, entries in undeclared["groups"]
            ]
            undeclared = undeclared | {"groups": groups}
        self.restore({**stored, "undeclared": undeclared}, resume, processes)

    def _take_over(self, stored: Mapping[str, Any]) -> None:
        self._rebuilt, self._steered = stored["rebuilt"], set(stored["steered"])
        if not stored["marks"] or stored["steered"]:
            self._marks = stored["marks"]

    def undo(self) -> None:
        """Leaves the user's objects as it found them, for another `Data` to read the same again."""
        self.feeder.close()
        self.undeclared.tracker.return_to(Changes())
        self._rewind_samplers()


def _remember_samplers(loader: Any) -> Callable[[], None]:
    """Returns a function that puts back the samplers' epochs and generators, which a pass moves on."""
    samplers = [vars(part) for part in parts_of(loader) if isinstance(part, Sampler)]
    epochs = [(sampler, sampler["epoch"]) for sampler in samplers if "epoch" in sampler]
    generators = (sampler.get("generator") for sampler in samplers)
    states = [(generator, generator_state(generator)) for generator in generators if isinstance(generator, GENERATORS)]

    def rewind() -> None:
        for sampler, epoch in epochs:
            sampler["epoch"] = epoch
        for generator, state in states:
            set_generator_state(generator, state)

    return rewind


def _slot(key: str, within: Any = WHOLE) -> str:
    return key if within is WHOLE else f"{key}[{within!r}]"


class Passes(Feeder):
    """The loaders of a loop, each by its slot: the number of its `run.batches` within the epoch.

    Args:
        scope: What is saved by other means.

    Attributes:
        current: The one that the steps are taken from; None in a loop that fetches its own batches.
        is_past_step: Whether the loop has left the step that is being proved, and so cannot be handed it again.
    """

    def __init__(self, run: Opened, scope: Scope) -> None:
        super().__init__()
        self._run = run
        closed = [("model", scope.model), *scope.others, *scope.closed]
        self._scope = Scope(nn.Module(), scope.code, closed=[pair for pair in closed if not _is_data(pair[1])])
        self.current: Data | None = None
        self.is_past_step = False
        self._slots: dict[int, Data] = {}
        self._stored: dict[int, Any] = {}  # of the slots that this start has not come to yet
        self._resume: ResumeInfo | None = None
        self._processes = run.checkpoint.about.processes if run.checkpoint else 1

    def open(self, slot: int, loader: Any, seed: int, *, may_round: bool | None = None) -> tuple[Data, list[Change]]:
        """Begins a pass over the loader. Given `may_round`, it also tells how that differs from the saved one."""
        bare, accumulate = _taken_apart(loader)
        alike = (data for data in self._slots.values() if data.loader is bare and data.accumulate == accumulate)
        data = next(alike, None)
        stored, changes = self._stored.pop(slot, None), []
        if data is None:
            data = self._new(slot, loader)
            if stored is not None and self._resume is not None:
                if may_round is not None and self._resume.same_processes and not stored["rebuilt"]:
                    changes = data.changes_of_content(stored, may_round=may_round)
                data.restore_between_passes(stored, self._resume, self._processes)
        self._put(slot, data)
        data.open(seed)
        return data, changes

    def reopen(self, slot: int, loader: Any, *, may_round: bool) -> tuple[Data, list[Change]]:
        """Goes on with the pass that the loaded checkpoint was made in. Also gives how the loader has changed."""
        assert self._resume is not None
        data, stored = self._new(slot, loader), self._stored.pop(slot)
        self._put(slot, data)
        alike = self._resume.same_processes
        changes = data.changes(stored, may_round=may_round) if alike else []
        data.restore(stored, self._resume, self._processes)
        return data, changes

    def _new(self, slot: int, loader: Any) -> Data:
        data = Data(self._run, loader, self._scope, self._slots.get(slot))
        data.feeder.left_out = self.left_out
        return data

    def _put(self, slot: int, data: Data) -> None:
        old, self._slots[slot], self.current = self._slots.get(slot), data, data
        if old is not None and old not in self._slots.values():
            old.feeder.close()

    def leave(self) -> None:
        if self.current is not None:
            self.current.leave()
        self.current = None

    def take(self) -> list[MicroBatch]:
        return [] if self.current is None else self.current.take()

    def catch_up(self, signals: Signals) -> None:
        if self.current is not None:
            self.current.feeder.catch_up(signals)

    @property
    def can_repeat(self) -> bool:
        return not self.is_past_step and (self.current is None or self.current.feeder.can_repeat)

    @property
    def intact(self) -> bool:
        return self.current is not None and self.current.feeder.intact

    def state_dict(self) -> dict[int, Any]:
        return dict(sorted((self._stored | {slot: data.state_dict() for slot, data in self._slots.items()}).items()))

    def load_state_dict(self, state: dict[int, Any], resume: ResumeInfo) -> None:
        for data in set(self._slots.values()):
            data.undo()
        self._slots, self._stored, self._resume, self.current = {}, dict(state), resume, None

    def close(self) -> None:
        for data in self._slots.values():
            data.feeder.close()


def _is_data(value: object) -> bool:
    """A dataset or a sampler in `state` has to be in step with its loader too."""
    return hasattr(value, "__len__") and not isinstance(value, dict | list | nn.Module) and not hasattr(value, "shape")
