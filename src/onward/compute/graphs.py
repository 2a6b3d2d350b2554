"""All that capturing a step asks of a device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onward.compute.torch_internals import END_POOL_ALLOCATION, OVERRIDES_STALE_STREAMS, RELEASE_POOL

Replay = Callable[[], None]


class Graphs(Protocol):
    """Graphs that share their memory, so that a replay of one overwrites the results of all."""

    def raising_on_waits(self) -> AbstractContextManager[object]:
        """Gives a context in which whatever would wait for the device raises a RuntimeError."""

    def obstacle_to_backward(self, parameters: Iterable[Tensor]) -> str | None:
        """Says why a backward pass to these parameters would make a capture fail, if it would."""

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any] | None:
        """Records the function's kernels without running them. Its result is filled in by each replay."""

    def free_memory(self) -> None:
        """Returns the memory of the graphs that have been dropped."""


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

    def obstacle_to_backward(self, parameters: Iterable[Tensor]) -> str | None:
        if OVERRIDES_STALE_STREAMS.exists or not any(map(_is_in_live_graph, parameters)):
            return None
        return (
            "an earlier output of the model is still held with its autograd graph, which ties the gradients to "
            "another stream; delete or detach it, or use torch 2.13 or later"
        )

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any]:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._device.index]
        # A pool ends with its last graph, and cannot be used again.
        pool = next((other.pool() for other in self._alive), None) or torch.cuda.graph_pool_handle()
        spare_state, cause = generator.clone_state(), None
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not switch back
                _overriding_stale_streams(),
                # By default, a loader's thread that pins memory would break the capture.
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                try:
                    result = function()
                except BaseException as error:
                    cause = error  # ending the capture hides it behind "a previous error"
                    raise
        except BaseException as error:
            generator.graphsafe_set_state(spare_state)  # the old state counts as capturing for good
            self._abandon(pool)
            raise (cause or error) from None
        finally:
            del cause  # its traceback holds this frame, and the activations
        self._alive.add(graph)
        return graph.replay, result

    def _abandon(self, pool: object) -> None:
        """Ends the allocator's part in a failed capture, which torch before 2.13 leaves open.

        The allocator would otherwise never again free a tensor that two streams have used, as each large batch is.
        """
        if not (END_POOL_ALLOCATION.exists and RELEASE_POOL.exists):
            return
        try:
            END_POOL_ALLOCATION.get()(self._device.index, pool)
        except RuntimeError:  # torch has ended it, and a second release of the pool would abort the process
            return
        RELEASE_POOL.get()(self._device.index, pool)

    def free_memory(self) -> None:
        torch.cuda.empty_cache()


@contextmanager
def _overriding_stale_streams() -> Iterator[None]:
    """Moves the gradients to the capturing stream, even where an autograd graph from before ties them to another."""
    if not OVERRIDES_STALE_STREAMS.exists:
        yield
        return
    before = OVERRIDES_STALE_STREAMS.get()()
    torch.autograd.graph.set_override_stale_capture_stream(True)
    try:
        yield
    finally:
        torch.autograd.graph.set_override_stale_capture_stream(before)


def _is_in_live_graph(parameter: Tensor) -> bool:
    """Tells whether an autograd graph holds the parameter's gradient node, which is otherwise made anew each time."""
    if not parameter.requires_grad:
        return False

    def notes() -> Any:
        return torch.autograd.graph.get_gradient_edge(parameter).node.metadata

    notes()["onward"] = True
    return bool(notes().pop("onward", False))


class NoGraphs:
    """Captures nothing, for a trial without a GPU that looks for what would keep a step from being captured."""

    def __init__(self, device: torch.device) -> None:
        pass

    def raising_on_waits(self) -> AbstractContextManager[object]:
        return _RaisingOnReads()

    def obstacle_to_backward(self, parameters: Iterable[Tensor]) -> str | None:
        return None

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any] | None:
        return None

    def free_memory(self) -> None:
        pass


class _RaisingOnReads(TorchFunctionMode):
    """Refuses the reads that would wait for a GPU. On the CPU they reach no operator, so no probe sees them."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (Tensor.cpu, Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"{function.__name__}() waits for the device")
        return function(*args, **(kwargs or {}))


GraphsFactory = Callable[[torch.device], Graphs]

BY_DEVICE: dict[str, GraphsFactory] = {"cuda": CudaGraphs}
