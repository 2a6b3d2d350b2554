"""All that capturing a step asks of a device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch

Replay = Callable[[], None]


class Graphs(Protocol):
    """Graphs that share their memory, so that a replay of one overwrites the results of all."""

    def raising_on_waits(self) -> AbstractContextManager[object]:
        """Within it, whatever would wait for the device raises a RuntimeError."""

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any] | None:
        """Records the function's kernels without running them. Its result is filled in by each replay."""

    def free_memory(self) -> None:
        """After the graphs were dropped."""


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @contextmanager
    def raising_on_waits(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any]:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._device.index]
        pool = next((each.pool() for each in self._alive), None)  # a pool ends with its last graph
        spare = generator.clone_state()
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not switch back
                # By default, a loader's thread that pins memory would break the capture.
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = function()
        except BaseException:
            generator.graphsafe_set_state(spare)  # the old state counts as capturing for good
            raise
        self._alive.add(graph)
        return graph.replay, result

    def free_memory(self) -> None:
        torch.cuda.empty_cache()


GraphsFactory = Callable[[torch.device], Graphs]

BY_DEVICE: dict[str, GraphsFactory] = {"cuda": CudaGraphs}
