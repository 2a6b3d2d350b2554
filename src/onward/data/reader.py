"""Reads one set, pass after pass, and deals it out to the processes."""

from collections.abc import Generator, Sequence, Sized
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from onward.base.digest import digest
from onward.base.errors import UsageError
from onward.base.heartbeat import beat
from onward.base.nested import is_stateful, leaves
from onward.compute.distributed.world import SOLO, World
from onward.data.feed import Feed, is_of_accelerate
from onward.data.fingerprint import fingerprint
from onward.data.indexed import IndexedSource, is_indexed_loader
from onward.data.iterated import ListSource, ReplaySource
from onward.data.overlap import has_own_shares
from onward.data.seeking import StatefulSource
from onward.data.source import ABSENT, DataPosition, Notices, Source
from onward.data.stateful_dataset import StatefulDatasetSource, has_stateful_dataset
from onward.data.unreadable import LeftOut, within_limit


@dataclass(slots=True)
class MicroBatch:
    """A batch, or a chunk of one.

    Attributes:
        batch: Still on the host.
        index: Counts the micro-batches of the whole run, to number their seeds.
        starts_sequence: Whether it starts a sequence, so that nothing is carried into it.
        count: The default count of a chunk; None for a whole batch.
        samples: The sequences that a chunk completes; None for a whole batch.
    """

    batch: Any
    index: int
    starts_sequence: bool
    count: float | None
    samples: int | None = None


def _source_class(data: Any, repeatable: bool) -> type[Source]:
    if is_of_accelerate(data):
        return ReplaySource
    if is_stateful(data):
        return StatefulSource
    if has_stateful_dataset(data) and not repeatable:
        return StatefulDatasetSource
    if type(data) in (list, tuple):
        return ListSource
    return IndexedSource if is_indexed_loader(data) else ReplaySource


class Reader:
    """One set.

    Processes that have the same data take its batches in turn; of a chunked batch, each takes some sequences.

    Attributes:
        own: Whether this process reads all of its data, which is not the others'. None until the first batch tells.
        spent: Whether its own data has ended, while another process's goes on.
        expected: After a restart and until it reads, the digest that the checkpoint has of the next batch.
        compared: From then on, that digest and the one that it has found.
        unreadable: Each distinct sample that `tolerant` has left out.
    """

    def __init__(
        self, name: str, feed: Feed, seed: int, notices: Notices, *, repeatable: bool, world: World = SOLO
    ) -> None:
        self.name, self.feed, self._world = name, feed, world
        self.source = _source_class(feed.data, repeatable)(feed.data, name, seed, feed.limit, repeatable, notices)
        self.source.per_process = feed.per_process
        self.position = DataPosition()
        self.chunk = 0  # chunks consumed of the current batch
        self.share_of_batch = 0.0
        self.own = True if world.size == 1 or feed.per_process else None
        # Of an indexed loader, the first batch's indices may be alike although its samples are not.
        self._has_share = not self.own and has_own_shares(feed.data, name, world) and is_indexed_loader(feed.data)
        self.spent = False
        self.expected: str | None = None
        self.compared: tuple[str, str] | None = None
        self.unreadable: list[LeftOut] = []
        if feed.most_unreadable is not None and isinstance(self.source, IndexedSource):
            self.source.tolerate()

    def count_left_out(self) -> list[LeftOut]:
        """Gives the samples that any process has left out since the last call, and holds them to the limit."""
        if self.feed.most_unreadable is None:
            return []
        own, self.source.left_out = self.source.left_out, []
        shared = self.feed.chunking and not self.own  # every process has read the same batches
        new = own if shared else [sample for some in self._world.all_gather(own) for sample in some]
        if new:
            self.unreadable = within_limit(self.unreadable, new, self.feed.most_unreadable, self.name)
        return sorted(new, key=lambda left_out: (left_out.source, isinstance(left_out.sample, str), left_out.sample))

    def next_digest(self) -> str | None:
        """Gives the digest of the first batch that training has not touched, or of its indices, if known."""
        with suppress(Exception):  # a batch may hold anything, and no run may fail for the sake of a check
            upcoming = self.source.upcoming(self.position.epoch, self.position.batch + (self.chunk > 0))
            if upcoming is not ABSENT:  # a checkpoint may give back NumPy's numbers as Python's
                return digest([leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in leaves(upcoming)])
        return None

    def _compare(self, first: Any) -> None:
        """Settles `own`, by comparing the data and its first batch with those of the other processes."""
        seen = self._world.all_gather((self.source.length(), digest(first), fingerprint(self.feed.data)))
        self.own = self._has_share or any(other != seen[0] for other in seen)
        if self.own:
            self.source.notices.inform(f"each process has its own share of the {self.name} data, and reads all of it")

    def _mine(self, number: int, known: Any) -> bool:
        if self.own is None:
            self._compare(known)
        return bool(self.own or self.feed.chunking) or number % self._world.size == self._world.rank

    def microbatches(self, index: int = 0) -> Generator[tuple[MicroBatch, bool], None, None]:
        """Yields the rest of the pass, and whether each micro-batch is its last.

        The position moves before each is given.
        """
        position, chunking, rank, size = self.position, self.feed.chunking, self._world.rank, self._world.size
        if self.spent:
            return
        reading = self.source.read(replace(position)) if self.own else self.source.dealt(replace(position), self._mine)
        with closing(reading):
            for batch, last, loader_state in reading:
                beat()
                if self.expected is not None:
                    expected, self.expected = self.expected, None
                    self.compared = expected, self.next_digest() or "none"
                self.source.ahead.pop(position.batch, None)
                if chunking is None or batch is ABSENT:
                    position.batch, position.loader_state = position.batch + 1, loader_state
                    yield MicroBatch(batch, index * size + rank if self.own else index, True, None), last
                    index += 1
                    continue
                rows = batch if self.own else chunking.share(batch, rank, size)
                for chunk, count, share, sequences in chunking.split(batch if rows is None else rows, self.chunk):
                    starts_sequence = self.chunk == 0 and not (chunking.contiguous and position.batch)
                    if share < 1:
                        self.chunk, self.share_of_batch = self.chunk + 1, share
                    else:
                        self.chunk, self.share_of_batch = 0, 0.0
                        position.batch, position.loader_state = position.batch + 1, loader_state
                    own, completed = ABSENT if rows is None else chunk, sequences if share == 1 else 0
                    microbatch = MicroBatch(own, index * size + rank, starts_sequence, count, completed)
                    yield microbatch, last and share == 1
                    index += 1
        if self.own is None:
            self._compare(None)

    def whole_pass(self) -> Generator[MicroBatch, None, None]:
        """Yields this process's share of a repeatable set, from its start."""
        self.position, self.chunk, self.source.left_out = DataPosition(), 0, []
        with closing(self.microbatches()) as microbatches:
            yield from (microbatch for microbatch, _ in microbatches if microbatch.batch is not ABSENT)
        if not self.position.batch and (self._world.size == 1 or not self.own):
            raise self.empty()

    def check_alike(self, positions: list[Any]) -> None:
        """Raises unless all processes stand at the same position in this set, or each has its own share."""
        if not self.own and any(position != positions[0] for position in positions):
            raise UsageError(
                f"the {self.name} data began alike on all processes but does not end alike; "
                "if each has its own share, say so with per_process(data)"
            )

    def stated_sizes(self) -> frozenset[int]:
        """Gives the numbers of samples in a full batch and in the last, if the loader tells them."""
        batcher = self.feed.batcher
        if type(batcher) is not BatchSampler or not isinstance(batcher.sampler, Sized):
            return frozenset()
        return frozenset((batcher.batch_size, len(batcher.sampler) % batcher.batch_size or batcher.batch_size))

    def known_batches(self) -> Sequence[Any] | None:
        """Gives the batches that may differ from the first, if they can be had without reading."""
        if isinstance(self.source, ListSource):
            return list(self.source.data[: self.source.limit])
        return [] if self.source.length() == 1 else None

    def empty(self) -> UsageError:
        if self.position.epoch:
            why = (
                "under limited, an iterator goes on from epoch to epoch, and this one is spent; "
                "give a generator function, to start again in each"
                if self.feed.limit
                else "a generator is spent after one pass; give the function that makes it, a list or a DataLoader"
            )
            return UsageError(f"the {self.name} data gave no batch in epoch {self.position.epoch + 1}: {why}")
        dropped = getattr(self.feed.data, "drop_last", False)
        hint = "; with drop_last it needs at least one full batch" if dropped else ""
        return UsageError(f"the {self.name} data is empty: it gave no batch{hint}")
