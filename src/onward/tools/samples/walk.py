"""Takes the run's stream of batches from a checkpoint to a step. Of a map-style dataset it reads only indices."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from onward.base.errors import OnwardError, OnwardWarning, StoreError
from onward.checkpoints.tensor_files import read_part
from onward.compute.distributed.world import SOLO
from onward.core.feeding import decides_the_order
from onward.data.feed import Feed
from onward.data.reader import MicroBatch
from onward.data.source import QUIET
from onward.data.stream import Stream
from onward.data.workers import is_ordinary_loader, unchanged
from onward.runs.layout import LOOP
from onward.runs.route import OutOfReachError, Planner
from onward.runs.stored_run import StoredRun


@dataclass(frozen=True)
class Anchor:
    """What a checkpoint says of the data."""

    step: int
    stream: dict[str, Any]
    settings: dict[str, Any]
    processes: int


class Anchors:
    """The checkpoints next to a step, between which and the step the data's settings have not changed.

    Attributes:
        start: The one before the step, or else the one after.
        witness: The one after the step, if it is not the start. The way must lead on to it.
        later_changes: The other changes of settings that were accepted after the step, in words.
    """

    def __init__(self, run: StoredRun, step: int) -> None:
        self._planner = planner = Planner(run, step)
        self.step, self.info = step, planner.info
        if (origin := self.info.forked_from) and step <= origin.step:
            raise OutOfReachError(f"it was forked at step {origin.step}, so ask its parent, {origin.run}")
        later = (change for at, change in planner.changes if at >= step)
        self.later_changes = [change.text for change in later if not decides_the_order(change.setting)]
        before, after = map(self._first_sound, planner.neighbours(lambda change: decides_the_order(change.setting)))
        if (start := before or after) is None:
            raise self.out_of_reach()
        self.start, self.witness = start, after if before else None
        if start.processes > 1 and any(position["own"] for position in start.stream["sets"].values()):
            raise OutOfReachError("each of its processes had data of its own")

    def _first_sound(self, steps: list[int]) -> Anchor | None:
        for step in steps:
            with suppress(StoreError):  # damaged, or just deleted by the trainer
                saved = self._planner.run.checkpoints.open(step)
                return Anchor(step, read_part(saved, LOOP)["stream"], saved.settings, saved.about.processes)
        return None

    def out_of_reach(self) -> OnwardError:
        changes = [(at, change) for at, change in self._planner.changes if decides_the_order(change.setting)]
        earlier = [f" since {change.text} at step {at}" for at, change in changes if at < self.step]
        return OutOfReachError(f"it has kept no checkpoint that leads there{''.join(earlier[-1:])}")


@dataclass(frozen=True)
class Batch:
    """One batch of a step.

    Attributes:
        split: The name of its training set.
        epoch: The set's completed passes.
        number: Among the batches of this pass.
        seed: What it was loaded under.
        dataset: What `content` has the indices of; None if that is the batch itself.
    """

    split: str
    epoch: int
    number: int
    seed: int
    dataset: Any
    content: Any


class OtherData(Exception):
    """At the checkpoint, the data goes on with another batch than it did in the run."""


class _Indices(Subset[Any]):
    """Gives each index in place of its sample. As a Subset, it lets `set_epoch` through to the dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, ())

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> list[Any]:
        return [index]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        return list(indices)


def _of_indices(feed: Feed) -> Feed:
    """Makes the feed give indices in place of samples, if it is an ordinary loader of a map-style dataset."""
    loader: Any = feed.data
    if feed.chunking or not is_ordinary_loader(loader) or isinstance(loader.dataset, IterableDataset):
        return feed
    if loader.batch_sampler is None:
        order: dict[str, Any] = {"batch_size": None, "sampler": loader.sampler}
    else:
        order = {"batch_sampler": loader.batch_sampler}
    return replace(feed, data=DataLoader(_Indices(loader.dataset), collate_fn=unchanged, **order))


def batches_of_step(feeds: Mapping[str, Feed], anchors: Anchors, *, guessed: bool = False) -> list[Batch]:
    """Gives the step's batches. Feeds that are `guessed`, and not the recipe's, must agree with every checkpoint."""
    walk = _Walk({name: _of_indices(feed) for name, feed in feeds.items()}, anchors)
    known = [anchors.start, *([anchors.witness] if anchors.witness and walk.loads_nothing else [])]
    with closing(walk.stream):
        taken = {step: walk.take(step) for step in sorted({anchors.step, *(anchor.step + 1 for anchor in known)})}
    if walk.agrees.get(anchors.start.step) is False or (guessed and set(walk.agrees.values()) != {True}):
        raise OtherData
    if anchors.witness and walk.agrees.get(anchors.witness.step) is False:
        warnings.warn(
            f"the data does not come to where the run stood at step {anchors.witness.step}, so these may be the wrong "
            "samples. If a hook steers the data, onward replay gives the step's true batches",
            OnwardWarning,
            stacklevel=1,
        )
    return taken[anchors.step]


class _Walk:
    """Takes the stream from the first anchor to any step.

    Attributes:
        agrees: By the step of each checkpoint on the way, whether the next batch was the one that it expects.
    """

    def __init__(self, feeds: dict[str, Feed], anchors: Anchors) -> None:
        self._anchors, self._start = anchors, anchors.start
        settings = self._start.settings
        self.stream = stream = Stream(feeds, settings["seed"], settings["accumulate"], QUIET, SOLO)
        stream.batches = settings["batches_per_step"]
        self.loads_nothing = all(_dataset(feed) is not None for feed in feeds.values())
        self._leaps = all(reader.source.finds_any_batch and not reader.feed.chunking for reader in stream.readers)
        self._leaps &= not any(self._start.stream.get("sources", {}).values())
        self.agrees: dict[int, bool] = {}
        self._return_to_start()

    def _return_to_start(self) -> None:
        self.stream.close()
        self.stream.load_state_dict(copy.deepcopy(self._start.stream), (), same_processes=True, live=False)
        self.stream.prepare()
        self._done = self._start.step

    def take(self, step: int) -> list[Batch]:
        """Gives the batches of that step. Unless the data can be leapt through, ask for steps in order."""
        if self._leaps:
            self._return_to_start()
            if self.stream.skip(step - 1 - self._done):
                self._done = step - 1
        if self._done >= step:
            raise self._anchors.out_of_reach()
        while self._done < step - 1:
            self._take_next()
        return self._take_next()

    def _take_next(self) -> list[Batch]:
        reader, witness = self.stream.next_reader, self._anchors.witness
        position = replace(reader.position)
        saved = next((anchor for anchor in (self._start, witness) if anchor and anchor.step == self._done), None)
        reader.compared = None
        reader.expected = saved.stream.get("next", {}).get(reader.name) if saved else None
        microbatches = self.stream.take()
        if reader.compared is not None:
            self.agrees[self._done] = len(set(reader.compared)) == 1
        self._done += 1
        seed, dataset = reader.source.first_batch_seed(position), _dataset(reader.feed)
        return [
            Batch(reader.name, position.epoch, number, seed + number, dataset, microbatch.batch)
            for number, microbatch in zip(_numbers(position.batch, microbatches), microbatches, strict=True)
        ]


def _dataset(feed: Feed) -> Any:
    """Gives the dataset whose indices the feed yields, if it yields indices."""
    dataset = getattr(feed.data, "dataset", None)
    return dataset.dataset if isinstance(dataset, _Indices) else None


def _numbers(first: int, microbatches: list[MicroBatch]) -> list[int]:
    """Numbers each micro-batch by the batch that it is, or is a chunk of."""
    numbers = []
    for microbatch in microbatches:
        numbers.append(first)
        first += microbatch.samples != 0
    return numbers
