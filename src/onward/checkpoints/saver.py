"""Writes checkpoints in the background, one at a time, from a reused buffer."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import NonFiniteError, listed
from onward.base.heartbeat import Phase, during
from onward.base.meters import read
from onward.checkpoints.codec import encoded
from onward.checkpoints.frozen import frozen_name_in, same_bytes, set_apart
from onward.checkpoints.tensor_files import Tensors
from onward.compute.distributed.world import World
from onward.compute.host_buffers import buffer_for
from onward.runs.checkpoint import Snapshot
from onward.runs.folder import RunFolder
from onward.runs.layout import SHARD, rank_part
from onward.runs.records import CheckpointInfo


def by_name(tensors: Mapping[str, Mapping[str, Tensor]], parts: Collection[str]) -> list[tuple[str, Tensor]]:
    """Lists the tensors of these parts, sharded or not, as "part/name"."""
    wanted = [(part.partition(SHARD)[0], named) for part, named in tensors.items()]
    return [(f"{part}/{name}", tensor) for part, named in wanted if part in parts for name, tensor in named.items()]


def non_finite(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Names the tensors that hold NaN or infinity."""
    floats = [(name, tensor) for name, tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1]
    # A sum is far cheaper than isfinite. It can overflow, so its suspects get a second look.
    sums = torch.tensor(read(tensor.detach().sum() for _, tensor in floats), dtype=torch.float64)
    suspects = [pair for pair, finite in zip(floats, sums.isfinite().tolist(), strict=True) if not finite]
    return [name for name, tensor in suspects if not tensor.isfinite().all()]


def _host_buffer(tensor: Tensor, *, reused: bool = True) -> Tensor:
    """Allocates CPU memory for a copy; pinned only if it will be reused, since pinning takes longer than one copy."""
    return buffer_for(tensor) if reused else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


class Saver:
    """Copies state and commits it on a thread. Training waits only for the copy, and for an unfinished save.

    Args:
        world: All its processes save together. What they share is written by the main process alone.
        before_commit: Runs in the background first; it puts the logs that the checkpoint counts on the disk.
    """

    def __init__(self, folder: RunFolder, world: World, before_commit: Callable[[], None]) -> None:
        self._folder, self._world, self._before_commit = folder, world.background, before_commit
        self._in_memory = folder.saves_in_memory
        self._buffer: dict[tuple[str, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "onward-saver")
        self._job: Future[None] | None = None

    def save(
        self,
        step: int,
        parts: Mapping[str, Any],
        about: CheckpointInfo,
        *,
        scan: Collection[str] = (),
        allow: Collection[str] = (),
        frozen: Collection[str] = (),
    ) -> None:
        """Starts a save, which fails if a part in `scan` has a non-finite tensor whose "part/name" is not allowed.

        `frozen` names the parameters and buffers that have probably not changed since the last save.
        """
        self.wait()
        trees, tensors = encoded(parts)
        if not (self._world.is_main or self._in_memory):
            own = rank_part(self._world.rank)
            trees = {own: trees[own]}
        copies = self._copy(self._own(tensors), frozen)
        scanned = [(name, tensor) for name, tensor in by_name(copies, scan) if name not in allow]
        self._job = self._thread.submit(self._commit, Snapshot(step, about, trees, {}), copies, scanned, frozen)

    def _own(self, tensors: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """Selects the files that this process writes."""
        rank = self._world.rank
        if self._world.is_main or self._in_memory:
            return tensors
        # Shard k is written by rank k, so that of several replicas only the first writes.
        return {
            part: named
            for part, named in tensors.items()
            if part.partition(SHARD)[0] == rank_part(rank) or part.endswith(f"{SHARD}{rank}")
        }

    def reserve(self, parts: Mapping[str, Any]) -> None:
        """Makes the buffer for these parts in the background: fresh memory would stall the first save threefold.

        It refuses what cannot be stored, so that state which the first update has made does not wait for a save.
        """
        own = self._own(encoded(parts)[1])
        if self._in_memory:
            return
        self.wait()
        wanted = {(part, name): tensor for part, named in own.items() for name, tensor in named.items()}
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

    def _commit(
        self,
        snapshot: Snapshot,
        copies: dict[str, dict[str, Tensor]],
        scanned: list[tuple[str, Tensor]],
        frozen: Collection[str],
    ) -> None:
        world = self._world
        with world.failing_together():
            if bad := [name for names in world.all_gather(non_finite(scanned)) for name in names]:
                raise NonFiniteError(
                    f"{listed(bad, 3)} became non-finite at or before step {snapshot.step}, which was not saved",
                    snapshot.step,
                )
            self._before_commit()
            files = {stem: Tensors(tensors) for stem, tensors in set_apart(copies, frozen).items()}
            self._folder.commit(replace(snapshot, tensors=files), world)
            world.barrier()  # no process may read it, or exit, before it is committed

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
