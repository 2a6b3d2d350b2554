"""An IterableDataset with `state_dict` and `load_state_dict` in an ordinary DataLoader, which knows nothing of them.

A run that is never resumed loads no state, and gets the batches that the DataLoader gives.
"""

import random
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as stock
from torch.utils.data import DataLoader, IterableDataset

from onward.base.nested import is_plain, is_stateful
from onward.data import workers
from onward.data.bookmark import Bookmark, Progress, Snapshot, Tracked, tracked
from onward.data.seeking import INCOMPLETE_STATE, Pass, SeekingSource
from onward.data.source import DataPosition


def has_stateful_dataset(data: Any) -> bool:
    if type(data) is not DataLoader or isinstance(data.dataset, stock.IterDataPipe):  # the loader shards a pipe
        return False
    return isinstance(data.dataset, IterableDataset) and is_stateful(data.dataset)


class _Snapshots:
    """Takes a dataset's snapshots, or gives None. A DataLoader never asks for its state, so it may well raise."""

    def __init__(self, dataset: Any, *, with_generators: bool = False) -> None:
        self._dataset, self._with_generators = dataset, with_generators

    def __call__(self) -> Snapshot | None:
        with suppress(Exception):  # it may have a state only while it is being read
            state = self._dataset.state_dict()
            return Snapshot({"dataset": state, "generators": _generators()} if self._with_generators else state)
        return None


def _generators() -> tuple[Any, ...]:
    """Gives the states of a worker's generators, which are seeded once for a whole pass."""
    return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()


def _set_generators(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.from_numpy(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])


class _TrackedWorker(IterableDataset[Any]):
    """Makes a worker's batches as the DataLoader would, and sends each with its `Progress`.

    The loader takes from its workers in turn, from the first on. None lets a turn pass.
    """

    def __init__(self, loader: DataLoader[Any], bookmark: Bookmark | None) -> None:
        self.dataset: Any = loader.dataset
        self._size, self._drop_last, self._collate = loader.batch_size, loader.drop_last, loader.collate_fn
        self._bookmark = bookmark

    def _batches(self, samples: Iterator[Any]) -> Iterator[Any]:
        if self._size is None:
            yield from map(self._collate, samples)
            return
        while len(batch := list(islice(samples, self._size))) == self._size:
            yield self._collate(batch)
        if batch and not self._drop_last:
            yield self._collate(batch)

    def __iter__(self) -> Iterator[tuple[Any, Progress] | None]:
        info: Any = stock.get_worker_info()
        progress = self._bookmark.of(info.id) if self._bookmark else None
        saved = progress.snapshot.state() if progress and progress.snapshot else None
        if saved:
            self.dataset.load_state_dict(saved["dataset"])
        samples = iter(self.dataset)
        if saved:
            _set_generators(saved["generators"])
        reads = tracked(self._batches(samples), _Snapshots(self.dataset, with_generators=True), info.id, progress)
        if self._bookmark is not None:
            yield next(reads, None) if progress else None
            if info.id <= self._bookmark.read[-1].worker:  # it has had its turn in the round that was under way
                yield None
        yield from reads


class StatefulDatasetSource(SeekingSource):
    """Reads a dataset that has a state.

    With workers, only their copies of it are read and loaded. Without, it goes on from pass to pass.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._workers = self.data.num_workers
        self._take = _Snapshots(self.data.dataset)
        self._initial = None if self.data.num_workers else self._take()
        self._began_with: Snapshot | None = None  # of the pass that is under way, or that a restart is to begin
        self._restarted = False  # whether that is a checkpoint's
        self._loaded = False  # whether a state has been loaded since a pass last began at its start

    def state_dict(self, position: DataPosition) -> Any:
        """Gives the dataset's state at the start of a pass, as it stands: a hook may have changed it since the last."""
        if position.batch or self.data.num_workers:
            return None
        snapshot = self._began_with or self._take()
        return {"dataset": state} if snapshot and is_plain(state := snapshot.state()) else None

    def load_state_dict(self, state: Any, *, alike: bool, live: bool) -> None:
        if "dataset" in state and not self.data.num_workers and not live:
            self._began_with, self._restarted = Snapshot(state["dataset"]), True

    def survives_failure(self, position: DataPosition) -> bool:
        return bool(position.batch or self.data.num_workers) or self._began_with is not None

    def stored_position(self, position: DataPosition) -> DataPosition:
        bookmark = position.loader_state
        if isinstance(bookmark, Bookmark) and not is_plain(bookmark.state_dict()):
            return replace(position, loader_state=bookmark.first)
        return position

    def _bookmark(self, position: DataPosition) -> Bookmark:
        if position.batch:  # with a digest of its first batch
            return Bookmark(None, position.loader_state)
        return Bookmark(None if self.data.num_workers else self._began_with or self._take())

    def _can_seek(self, bookmark: Bookmark) -> bool:
        """Allows seeking only where the batches can confirm it, since a replay is exact."""
        known = all(progress.digest and (progress.snapshot or not progress.last) for progress in bookmark.read)
        return known and bookmark.workers == self._workers and super()._can_seek(bookmark)

    def _seek(self, position: DataPosition, bookmark: Bookmark) -> tuple[Pass | None, bool]:
        with suppress(Exception):  # it may be a state of other code. If the data is at fault, the replay raises
            return super()._seek(position, bookmark)
        return None, False

    def _from_bookmark(self, position: DataPosition, bookmark: Bookmark) -> Tracked:
        self.set_epoch(position.epoch)
        if self.data.num_workers:
            return self._in_workers(position, bookmark)
        self._load(bookmark.read[0].snapshot)
        return self._tracked(self._rebuilt(), position, self._take, bookmark.read[0])

    def _from_start(self, position: DataPosition, began_with: Snapshot | None) -> Tracked:
        if self.data.num_workers:
            self.set_epoch(position.epoch)
            yield from self._in_workers(position, None)
            return
        self._began_with = began_with
        for snapshot in self._ways_to_begin(position, began_with):
            self._load(snapshot)
            self.set_epoch(position.epoch)
            with closing(self._tracked(self._rebuilt(), position, self._take)) as reads:
                for first in reads:
                    self._loaded = self._restarted = False
                    yield from chain([first], reads)
                    return

    def _ways_to_begin(self, position: DataPosition, began_with: Snapshot | None) -> list[Snapshot | None]:
        """Gives the states to load, until one is followed by a batch.

        Some datasets go on where they stood. Others start again unless a state was loaded, and of those, some keep it
        for every later pass. The state at the end of a pass tells them apart, as it leads to an empty one.
        """
        if not (self._loaded or self._restarted or (position.batch and began_with)):
            return [None]
        if self.limit and position.epoch and not self._remembers(position):  # no pass has been read to its end
            return [self._initial if self._loaded else None]
        return [began_with or self._initial, None, self._initial]

    def _load(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            self._loaded = True
            self.data.dataset.load_state_dict(snapshot.state())

    def _in_workers(self, position: DataPosition, bookmark: Bookmark | None) -> Tracked:
        loader = workers.rebuild_loader(
            self.data,
            dataset=_TrackedWorker(self.data, bookmark),
            batch_size=None,
            collate_fn=workers.unchanged,
            worker_init_fn=workers.Shielded(workers.ShowDataset(self.data.worker_init_fn)),
        )
        with closing(self._seeded(loader, position)) as turns:
            yield from filter(None, turns)

    def _state_after_pass(self) -> None:
        self._began_with = None

    def _tell_of_incomplete_state(self) -> None:
        self.notices.inform(f"the {self.name} dataset's {INCOMPLETE_STATE}, as is so with a shuffle buffer")
