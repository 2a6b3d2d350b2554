"""Writes checkpoints one at a time: in the background from a reused copy, or directly where that has no room."""

import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import NonFiniteError, listed
from onward.base.heartbeat import Phase, during
from onward.base.meters import read
from onward.checkpoints.codec import encoded
from onward.checkpoints.frozen import frozen_name_in, part_of_file, same_bytes, set_apart
from onward.checkpoints.tensor_files import LiveTensors, Tensors, pieces_of
from onward.compute.distributed.world import World
from onward.compute.free_memory import free_memory
from onward.compute.host_buffers import buffer_for
from onward.runs.checkpoint import Snapshot
from onward.runs.folder import RunFolder
from onward.runs.layout import SHARD, rank_part
from onward.runs.records import CheckpointInfo

_SMALL = 2**26  # bytes; a copy of this size is no larger than what writing directly may take


def by_name(tensors: Mapping[str, Mapping[str, Tensor]], parts: Collection[str]) -> list[tuple[str, Tensor]]:
    """Lists the tensors of these parts, sharded or not, as "part/name"."""
    wanted = [(part.partition(SHARD)[0], named) for part, named in tensors.items()]
    return [(f"{part}/{name}", tensor) for part, named in wanted if part in parts for name, tensor in named.items()]


def is_written_by(stem: str, rank: int) -> bool:
    """Tells whether a file is that of a process beside the main one. Rank k writes shard k, so no replica does."""
    part = part_of_file(stem)
    return part.partition(SHARD)[0] == rank_part(rank) or part.endswith(f"{SHARD}{rank}")


def non_finite(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Names the tensors that hold NaN or infinity."""
    floats = [(name, tensor) for name, tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1]
    # A sum is far cheaper than isfinite. It can overflow, so its suspects get a second look.
    sums = torch.tensor(read(tensor.detach().sum() for _, tensor in floats), dtype=torch.float64)
    suspects = [pair for pair, finite in zip(floats, sums.isfinite().tolist(), strict=True) if not finite]
    return [name for name, tensor in suspects if not all(piece.isfinite().all() for piece in pieces_of(tensor))]


def _host_buffer(tensor: Tensor, *, reused: bool = True) -> Tensor:
    """Allocates CPU memory for a copy; pinned only if it will be reused, since pinning takes longer than one copy."""
    return buffer_for(tensor) if reused else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def size_of(parts: Mapping[str, Mapping[str, Tensor]]) -> int:
    return sum(tensor.nbytes for named in parts.values() for tensor in named.values())


def has_room(world: World, wanted: int, held: int = 0) -> bool:
    """Tells whether on each machine the copies of all its processes would leave half of the free memory.

    All get the same answer: one that went on training would wait for the others in NCCL, which gives up after minutes.

    Args:
        held: How many of the wanted bytes this process has already.
    """
    room = free_memory() if wanted > _SMALL else math.inf
    everyone = world.all_gather((socket.gethostname(), 2 * wanted - held, room))
    needs = Counter[str]()
    for machine, need, _ in everyone:
        needs[machine] += need
    return all(needs[machine] <= free for machine, _, free in everyone)


@dataclass(frozen=True)
class Cost:
    """What a save takes from this process.

    Attributes:
        written: Bytes of tensors, without the frozen ones that it shares with the checkpoint before.
        background: The CPU time of the saving thread, which training on a CPU could have used.
    """

    written: int = 0
    background: float = 0.0


class Saver:
    """Copies state and commits it on a thread. Training waits only for the copy, and for an unfinished save.

    Where a copy would take more than half of the free memory, there is none, and training waits for the disk.

    Args:
        world: All its processes save together. What they share is written by the main process alone.
        before_commit: Runs in the background first; it puts the logs that the checkpoint counts on the disk.

    Attributes:
        cost: Of the last save, once it is done. Before the first, `reserve` foresees the bytes.
    """

    def __init__(self, folder: RunFolder, world: World, before_commit: Callable[[], None]) -> None:
        self._folder, self._world, self._before_commit = folder, world.background, before_commit
        self._in_memory = folder.saves_in_memory
        self._buffer: dict[tuple[str, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "onward-saver")
        self._job: Future[None] | None = None
        self.cost = Cost()

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def save(
        self,
        step: int,
        parts: Mapping[str, Any],
        about: CheckpointInfo,
        *,
        scan: Collection[str] = (),
        allow: Collection[str] = (),
        frozen: Collection[str] = (),
        directly: bool = False,
    ) -> None:
        """Starts a save, which fails if a part in `scan` has a non-finite tensor whose "part/name" is not allowed.

        `frozen` names the parameters and buffers that have probably not changed since the last save.
        `directly` makes no copy, and returns when the checkpoint is on the disk.
        """
        self.wait()
        trees, tensors = encoded(parts)
        if not (self._world.is_main or self._in_memory):
            own = rank_part(self._world.rank)
            trees = {own: trees[own]}
        tensors, snapshot = self._own(tensors), Snapshot(step, about, trees, {})
        directly = not self._in_memory and (directly or not self._has_room_for(tensors))
        if directly:
            self._buffer = {}
        else:
            tensors = self._copy(tensors, frozen)
        scanned = [(name, tensor) for name, tensor in by_name(tensors, scan) if name not in allow]
        kind = LiveTensors if directly else Tensors
        files = {stem: kind(named) for stem, named in set_apart(tensors, frozen).items()}
        if directly:  # on this thread, so that nothing can change the tensors meanwhile
            self.cost = replace(self._commit(snapshot, files, scanned), background=0.0)
        else:
            self._job = self._thread.submit(lambda: setattr(self, "cost", self._commit(snapshot, files, scanned)))

    def _has_room_for(self, parts: dict[str, dict[str, Tensor]]) -> bool:
        return has_room(self._world, size_of(parts), held=sum(copy.nbytes for copy in self._buffer.values()))

    def _own(self, tensors: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """Selects the files that this process writes."""
        if self._world.is_main or self._in_memory:
            return tensors
        return {part: named for part, named in tensors.items() if is_written_by(part, self._world.rank)}

    def reserve(self, parts: Mapping[str, Any], frozen: Collection[str] = ()) -> None:
        """Makes the buffer for these parts in the background: fresh memory would stall the first save threefold.

        It refuses what cannot be stored, so that state which the first update has made does not wait for a save.
        """
        own = self._own(encoded(parts)[1])
        if self._in_memory:
            return
        self.wait()
        wanted = {(part, name): tensor for part, named in own.items() for name, tensor in named.items()}
        self.cost = Cost(sum(tensor.nbytes for (_, name), tensor in wanted.items() if not frozen_name_in(name, frozen)))
        if not self._has_room_for(own):
            return
        missing = {key: tensor for key, tensor in wanted.items() if key not in self._buffer}
        self._job = self._thread.submit(
            lambda: self._buffer.update({key: _host_buffer(tensor).zero_() for key, tensor in missing.items()})
        )

    def _in_buffer(self, parts: dict[str, dict[str, Tensor]], frozen: Collection[str]) -> set[tuple[str, str]]:
        """Finds the frozen tensors on the CPU of which the buffer still has an exact copy."""
        pairs = {
            (part, name): (tensor, self._buffer[part, name])
            for part, tensors in parts.items()
            for name, tensor in tensors.items()
            if (part, name) in self._buffer and frozen_name_in(name, frozen)
        }
        return set(compress(pairs, same_bytes(list(pairs.values()), torch.get_num_threads())))

    def _copy(self, parts: dict[str, dict[str, Tensor]], frozen: Collection[str]) -> dict[str, dict[str, Tensor]]:
        unchanged = self._in_buffer(parts, frozen) if frozen else set()
        spare, self._buffer = self._buffer, {}
        copies: dict[str, dict[str, Tensor]] = {part: {} for part in parts}
        streams = set()
        for part, tensors in parts.items():
            for name, tensor in tensors.items():
                copy = spare.pop((part, name), None)
                if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                    copy = _host_buffer(tensor, reused=not self._in_memory)
                if (part, name) not in unchanged:
                    copy.copy_(tensor, non_blocking=tensor.is_cuda)
                copies[part][name] = copy
                if tensor.is_cuda:
                    streams.add(torch.cuda.current_stream(tensor.device))
                if not self._in_memory:
                    self._buffer[part, name] = copy
        for stream in streams:
            stream.synchronize()
        return copies

    def _commit(self, snapshot: Snapshot, files: dict[str, Tensors], scanned: list[tuple[str, Tensor]]) -> Cost:
        world, began = self._world, time.thread_time()
        with world.failing_together():
            if bad := [name for names in world.all_gather(non_finite(scanned)) for name in names]:
                raise NonFiniteError(
                    f"{listed(bad, 3)} became non-finite at or before step {snapshot.step}, which was not saved",
                    snapshot.step,
                )
            self._before_commit()
            self._folder.commit(replace(snapshot, tensors=files), world)
            world.barrier()  # no process may read it, or exit, before it is committed
        return Cost(sum(file.written for file in files.values()), time.thread_time() - began)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self._job is not None and self._job.done():
            self.wait()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            with during(Phase.SAVING):
                job.result()

    def free_buffer(self) -> None:
        """Frees the buffer, which the next save makes anew."""
        self.wait()
        self._buffer = {}

    def close(self) -> None:
        """Lets a save in progress finish. Its error is for `wait` to raise."""
        self._thread.shutdown()
        self._buffer = {}
