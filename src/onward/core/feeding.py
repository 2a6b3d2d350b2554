"""Gives a run its batches, and keeps its place in them."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onward.base.describe import described
from onward.base.errors import UsageError
from onward.base.stateful import Part, ResumeInfo
from onward.compute.distributed.world import SOLO
from onward.compute.signals import Interrupted, Signals
from onward.core.opening import Opened
from onward.core.settings import Role, Setting
from onward.data.corpus_checks import corpus_settings
from onward.data.feed import Feed, is_one_shot
from onward.data.reader import MicroBatch
from onward.data.source import Notices
from onward.data.stream import Stream
from onward.data.unreadable import LeftOut


class Feeder(Part):
    """Stands in for the data of a loop that fetches its own batches. `StreamFeeder` does the real work.

    Attributes:
        left_out: The samples that could not be read, each with its split, until they are logged.
    """

    def __init__(self) -> None:
        self.left_out: list[tuple[str, LeftOut]] = []

    def take(self) -> list[MicroBatch]:
        """Gives this process's micro-batches of the next step."""
        return []

    @property
    def epochs(self) -> float:
        return 0.0

    def check_alike(self, epochs: list[float]) -> None:
        """Raises if the processes, with these epochs, have not come equally far."""

    def catch_up(self, signals: Signals) -> None:
        """Replays data that cannot seek up to its position. A signal cuts that short."""

    @property
    def intact(self) -> bool:
        """Tells whether `take` has failed and left the position as it was, so that the run can be saved."""
        return False

    @property
    def loads_together(self) -> bool:
        """Tells whether no process begins a step until all have their batches."""
        return False

    def tied_to_processes(self, state: Any, processes: int) -> str | None:
        """Says what each of that many processes had of its own in this state, which no other number can take up."""
        return None

    @property
    def has_own_data(self) -> bool:
        """Tells whether each process has been given data of its own."""
        return False

    @property
    def can_repeat(self) -> bool:
        """Tells whether another start in this process would get the same batches again."""
        return True

    def first_batch(self) -> tuple[str, str] | None:
        """Gives the digests of the batch that was due after a restart and of the one that came, if they are known."""
        return None

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any, resume: ResumeInfo) -> None:
        """Has nothing to restore."""

    def close(self) -> None:
        """Ends any loader workers."""


class StreamFeeder(Feeder):
    """Reads the training sets through a `Stream`.

    Args:
        accumulate: The batches in each step, on each process.
        watched: Whether the run has a timeout.
        dealt: False if each process reads all of its data, and asks the others nothing.
    """

    def __init__(
        self, run: Opened, feeds: dict[str, Feed], accumulate: int, *, watched: bool, dealt: bool = True
    ) -> None:
        super().__init__()
        world = run.world if dealt else SOLO
        self._run, self._accumulate = run, accumulate
        self._stored = run.before.settings if run.before else {}
        notices = Notices(run.logger.inform, run.logger.warn, run.inexact.append, run.lost.append)
        self.stream = Stream(feeds, run.seed, accumulate, notices, world)
        tolerant = any(feed.most_unreadable is not None for feed in feeds.values())
        self.stream.loads_together = world.size > 1 and (tolerant or watched)
        self.stream.batches = self._batches_per_step()

    def _batches_per_step(self) -> int:
        """Keeps the number that the run began with, unless its user has changed `accumulate`."""
        processes, natural = self._run.world.size, self.stream.batches
        if self._stored.get("accumulate") != self._accumulate or not self.stream.deals_batches:
            return natural
        batches: int = self._stored["batches_per_step"]
        if batches % processes == 0:
            return batches
        if self._run.accepts_changes:
            return natural
        fitting = ", ".join(str(number) for number in range(1, batches + 1) if batches % number == 0)
        raise UsageError(
            f"this run takes {batches} batches a step, which {processes} processes cannot share equally. Use one of "
            f"these numbers of processes: {fitting}; or accept the change, and go on with {natural} a step"
        )

    def step_settings(self) -> dict[str, Setting]:
        """Gives the size of a step. `accumulate` is free where it only makes up for another number of processes."""
        same_steps = self._stored.get("batches_per_step") == self.stream.batches
        return {
            "accumulate": Setting(self._accumulate, Role.FREE if same_steps else Role.COMPARED),
            "batches_per_step": Setting(self.stream.batches),
        }

    def data_settings(self) -> dict[str, Any]:
        return data_settings({reader.name: reader.feed for reader in self.stream.readers})

    def take(self) -> list[MicroBatch]:
        stream = self.stream
        microbatches = stream.take()
        if stream.left_out:
            self.left_out += [(stream.split, sample) for sample in stream.left_out]
        return microbatches

    @property
    def epochs(self) -> float:
        return self.stream.epochs

    def check_alike(self, epochs: list[float]) -> None:
        self.stream.reader.check_alike(epochs)

    def catch_up(self, signals: Signals) -> None:
        with suppress(Interrupted):
            self.stream.catch_up(signals.urgent)

    @property
    def intact(self) -> bool:
        return self.stream.intact

    @property
    def loads_together(self) -> bool:
        return self.stream.loads_together

    def tied_to_processes(self, state: Any, processes: int) -> str | None:
        return self.stream.tied_to_processes(state, processes)

    @property
    def has_own_data(self) -> bool:
        return any(reader.feed.per_process for reader in self.stream.readers)

    @property
    def can_repeat(self) -> bool:
        return not any(is_one_shot(reader.feed.data) for reader in self.stream.readers)

    def first_batch(self) -> tuple[str, str] | None:
        return None if self.stream.reader.source.known_to_differ else self.stream.reader.compared

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        stream = self.stream
        stream.load_state_dict(state, resume.changed, same_processes=resume.same_processes, live=resume.in_memory)
        for reader in stream.readers:
            reader.source.built_anew = not resume.current
            name = f"{reader.name}.batch_size"  # with another, it goes on from the same sample
            old, new = resume.changed.get(name), resume.settings.get(name)
            if isinstance(old, int) and isinstance(new, int):
                reader.position.batch = reader.position.batch * old // new

    def close(self) -> None:
        self.stream.close()


def data_settings(feeds: Mapping[str, Feed]) -> dict[str, Any]:
    """Gives the settings of the training sets, each under its set's name."""
    settings: dict[str, Any] = {}
    for split, feed in feeds.items():
        settings[f"{split}.batch_size"] = getattr(feed.batcher, "batch_size", None)
        settings |= {f"{split}.sampler.{name}": number for name, number in _sampler_numbers(feed.data).items()}
        settings[f"{split}.batches"] = feed.limit
        settings[f"{split}.epochs_between"] = feed.period
        settings[f"{split}.chunks"] = feed.chunking and vars(feed.chunking)
        settings |= corpus_settings(feed.data, split)
    return {name: described(value) for name, value in settings.items()}


def is_of_a_training_set(setting: str) -> bool:
    return setting.startswith(("train.", "train/"))


def decides_the_order(setting: str) -> bool:
    """Tells whether this setting has a say in which samples a step gets."""
    return is_of_a_training_set(setting) or setting in ("accumulate", "batches_per_step", "seed")


def _sampler_numbers(data: Any) -> dict[str, Any]:
    """Finds the arguments that a user's batch sampler has in place of a `batch_size`, such as a number of tokens."""
    sampler = getattr(data, "batch_sampler", None)
    constructor = getattr(type(sampler), "__init__", None)
    if hasattr(sampler, "batch_size") or not inspect.isfunction(constructor):
        return {}
    names = [name for name in inspect.signature(constructor).parameters if not re.search("epoch|step|iter|rank", name)]
    return {name: value for name in names if isinstance(value := getattr(sampler, name, None), int | float)}
