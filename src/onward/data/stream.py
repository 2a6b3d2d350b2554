"""The stream of batches that a run consumes, and its position in them."""

import math
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from typing import Any

from onward.base.errors import UsageError
from onward.base.seeding import derive
from onward.compute.distributed.world import World
from onward.data.corpus_checks import located
from onward.data.feed import Feed
from onward.data.reader import MicroBatch, Reader
from onward.data.source import ABSENT, DataPosition, Notices
from onward.data.unreadable import LeftOut


class Stream:
    """The training sets, taken in turn within each epoch, in groups of one step each.

    Attributes:
        split: The set that the last group came from.
        epochs: Epochs consumed, with the share of the current one if every set has a length.
        batches: How many a step takes over all processes. Of a chunked set it takes `accumulate` chunks.
        rounds: The most micro-batches that any process has in the last group.
        evenly_dealt: Whether every process is known to have that many.
        left_out: The samples that `tolerant` has left out of the last group.
        loads_together: Whether the processes wait for each other's batches, so that none has begun the step when
            another's loading fails.
        intact: Whether `take` has failed and left the stream as it stood before, so that the run can be saved.
    """

    def __init__(self, feeds: dict[str, Feed], seed: int, accumulate: int, notices: Notices, world: World) -> None:
        if all(feed.period > 1 for feed in feeds.values()):
            raise UsageError("every training set is occasional; at least one must take part in every epoch")
        self.readers = [
            Reader(name, feed, derive(seed, name), notices, repeatable=False, world=world)
            for name, feed in feeds.items()
        ]
        self._chunks, self.notices, self._world = accumulate, notices, world
        self.deals_batches = not all(feed.chunking for feed in feeds.values())
        self.batches = accumulate * (world.size if self.deals_batches else 1)
        self.rounds, self.evenly_dealt = 0, True
        self.left_out: Sequence[LeftOut] = ()
        self.loads_together = self.intact = self._restarted = False
        self.epoch = self.index = 0
        self.epochs = 0.0
        self._microbatches: Generator[tuple[MicroBatch, bool], None, None] | None = None
        self._waiting = self._due(self.epoch)
        self.reader = self._waiting[0]
        self.split = self.reader.name

    def _due(self, epoch: int) -> list[Reader]:
        """Lists the sets that take part in an epoch."""
        return [reader for reader in self.readers if (epoch + 1) % reader.feed.period == 0]

    def _group_size(self, reader: Reader) -> int:
        if reader.feed.chunking:
            return self._chunks
        return self.batches // self._world.size if reader.own else self.batches

    def _steps_of(self, readers: list[Reader]) -> int | None:
        """Counts their steps in one epoch. A chunked set counts by its batches, as its chunks are not known ahead."""
        lengths = [reader.source.length() for reader in readers]
        if None in lengths:
            return None
        sizes = [1 if reader.feed.chunking else self._group_size(reader) for reader in readers]
        return sum(math.ceil((length or 0) / size) for length, size in zip(lengths, sizes, strict=True))

    @property
    def sized(self) -> bool:
        return self._steps_of(self.readers) is not None

    def steps_in(self, epochs: float) -> int | None:
        """Counts how many steps that many epochs take, if it can be known."""
        if not self.sized or any(reader.feed.chunking for reader in self.readers):
            return None
        whole = int(epochs)
        steps = sum((self._steps_of([reader]) or 0) * (whole // reader.feed.period) for reader in self.readers)
        return steps + math.ceil((epochs - whole) * (self._steps_of(self._due(whole)) or 0) - 1e-9)

    @property
    def next_reader(self) -> Reader:
        return self._waiting[0]

    def skip(self, steps: int) -> bool:
        """Moves on by that many steps without reading, which needs sources that have `finds_any_batch`.

        A negative number goes back. Gives False, and does not move, if that would leave the pass.
        """
        while True:
            reader = self.next_reader
            position, size, length = reader.position, self._group_size(reader), reader.source.length() or 0
            left = max(-(-(length - position.batch) // size), 1)
            if position.batch + steps * size < 0:
                return False
            if steps < left:
                position.batch += steps * size
                return True
            position.batch, steps = length, steps - left
            self._end_pass(reader)

    def take(self) -> list[MicroBatch]:
        """Gives this process's micro-batches of the next step. A group never spans two sets or epochs."""
        reader = self.reader = self._waiting[0]
        starting = self._microbatches is None
        group, last = self._read_group(reader)
        if starting:
            due = self._due(self.epoch)
            self._steps_in_epoch = self._steps_of(due)
            self._steps_before = self._steps_of(due[: due.index(reader)]) or 0
        if self._steps_in_epoch:
            done = reader.position.batch + reader.share_of_batch
            steps = self._steps_before + (done if reader.feed.chunking else math.ceil(done / self._group_size(reader)))
            self.epochs = self.epoch + min(steps / self._steps_in_epoch, 0.999999)  # a length may be too low
        self.index += len(group)
        self.rounds, started = len(group), reader.position.batch > 0
        if self._world.size > 1:
            group, last, started = self._dealt(reader, group, last)
        if self.left_out:
            self.evenly_dealt = self._world.size == 1
            group = [microbatch for microbatch in group if microbatch.batch is not ABSENT]
        if not self.rounds:
            if not started:
                raise reader.empty()
            self.notices.not_exact(f"the {reader.name} data now ends before the place where the run had stopped")
            self._end_pass(reader)
            return self.take()
        self.split = reader.name
        if last:
            self._end_pass(reader)
        return group

    def _read_group(self, reader: Reader) -> tuple[list[MicroBatch], bool]:
        """Gives the next micro-batches, and whether they end the pass."""
        position = reader.position
        before = position.batch, position.loader_state, reader.chunk, reader.share_of_batch
        microbatches = self._microbatches = self._microbatches or reader.microbatches(self.index)
        group: list[MicroBatch] = []
        last = True
        try:
            for microbatch, last in microbatches:
                group.append(microbatch)
                if last or len(group) == self._group_size(reader):
                    break
            if reader.feed.most_unreadable is not None or self.left_out:
                self.left_out = reader.count_left_out()
            if self.loads_together:
                self._world.barrier()
        except BaseException:
            position.batch, position.loader_state, reader.chunk, reader.share_of_batch = before
            self.intact = reader.source.survives_failure(position)
            raise
        return group, last

    def _dealt(self, reader: Reader, group: list[MicroBatch], last: bool) -> tuple[list[MicroBatch], bool, bool]:
        """Gives this process's part of the group, whether the set has ended for all, and whether any got a batch."""
        started = reader.position.batch > 0
        if not reader.own:
            self.rounds = len(group) if reader.feed.chunking else math.ceil(len(group) / self._world.size)
            self.evenly_dealt = not reader.feed.chunking and len(group) % self._world.size == 0
            return [microbatch for microbatch in group if microbatch.batch is not ABSENT], last, started
        reader.spent = last
        states = self._world.all_gather((len(group), self.index, last, started, math.inf if last else self.epochs))
        rounds, indices, lasts, starts, epochs = zip(*states, strict=True)
        self.rounds, self.epochs = max(rounds), min(epochs)
        self.evenly_dealt = min(rounds) == self.rounds
        if all(lasts):
            self.index, self.epochs = max(indices), float(self.epoch)
        return group, all(lasts), any(starts)

    def tied_to_processes(self, state: dict[str, Any], processes: int) -> str | None:
        """Gives what each of that many processes had of its own at this position, and no other number can take up."""
        for reader in self.readers:
            saved, chunking = state["sets"].get(reader.name), reader.feed.chunking
            if not saved:
                continue
            if chunking and (saved["chunk"] or (saved["batch"] and chunking.contiguous)):
                return f"a carried state within a sequence of the {reader.name} data"
            if (saved["batch"] or saved["spent"]) and (reader.feed.per_process or (saved["own"] and processes > 1)):
                return f"a position in its own {reader.name} data"
        return None

    def _end_pass(self, reader: Reader) -> None:
        self._close_pass()
        position = reader.position
        reader.position = DataPosition(
            position.epoch + 1, 0, position.batches_before + position.batch, position.loader_state
        )
        reader.chunk, reader.share_of_batch, reader.spent = 0, 0.0, False
        del self._waiting[0]
        if not self._waiting:
            self.epoch += 1
            self.epochs = float(self.epoch)
            self._waiting = self._due(self.epoch)

    def _close_pass(self) -> None:
        if self._microbatches is not None:
            self._microbatches.close()
            self._microbatches = None

    def prepare(self) -> None:
        for reader in self.readers:
            reader.source.prepare(reader.position)
            for reason in reader.source.unsaved if self._restarted else ():
                self.notices.not_exact(f"it was resumed, and {reason}", lost=True)

    def catch_up(self, stop: Callable[[], bool]) -> None:
        for reader in self.readers:
            if not reader.spent:
                reader.source.catch_up(replace(reader.position), stop)

    def close(self) -> None:
        self._close_pass()
        for reader in self.readers:
            reader.source.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "serial": self.index,
            "split": self.split,
            "waiting": [reader.name for reader in self._waiting],
            "next": {self._waiting[0].name: self._waiting[0].next_digest()},
            "datasets": {
                key: dataset.state_dict()
                for reader in self.readers
                for key, dataset in reader.source.stateful_datasets().items()
            },
            "sources": {reader.name: reader.source.state_dict(reader.position) for reader in self.readers},
            "sets": {
                reader.name: {
                    **reader.source.stored_position(reader.position).state_dict(),
                    "chunk": reader.chunk,
                    "own": reader.own,
                    "spent": reader.spent,
                    **({"unreadable": [sample.stored() for sample in reader.unreadable]} if reader.unreadable else {}),
                }
                for reader in self.readers
            },
        }

    def load_state_dict(
        self, state: dict[str, Any], changed: Collection[str], *, same_processes: bool, live: bool
    ) -> None:
        """Goes to the saved position. `changed` names the settings that differ from the checkpoint's."""
        self.epochs, self.index, self.split = state["epochs"], state["serial"], state["split"]
        self.epoch, self._restarted = int(self.epochs), self.index > 0 and not live
        due = self._due(self.epoch)
        self._waiting = [reader for reader in due if reader.name in state["waiting"]] or due
        for reader in self.readers:
            if reader.name in state["sets"]:
                saved = state["sets"][reader.name]
                reader.chunk = saved["chunk"]
                unreadable = [LeftOut(*sample) for sample in saved.get("unreadable", ())]
                reader.unreadable = unreadable and located(unreadable, getattr(reader.feed.data, "dataset", None))
                if same_processes:
                    reader.own, reader.spent = reader.own or saved["own"], saved["spent"]
                reader.expected = state.get("next", {}).get(reader.name)
                reader.position = position = DataPosition.from_state_dict(saved)
                if position.epoch or not reader.source.follower.opens_first_pass:
                    reader.source.set_epoch(
                        position.epoch if position.batch or reader.chunk else max(position.epoch - 1, 0)
                    )
            if (own_state := state.get("sources", {}).get(reader.name)) is not None:
                alike = same_processes and not any(name.startswith(reader.name + ".") for name in changed)
                reader.source.load_state_dict(own_state, alike=alike, live=live)
            for key, dataset in reader.source.stateful_datasets().items():
                if key in state["datasets"]:
                    dataset.load_state_dict(state["datasets"][key])
