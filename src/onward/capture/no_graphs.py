"""Stands in for a device's graphs on the CPU, to find what would keep a step from being captured."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onward.compute.graphs import Replay

_READS = (Tensor.cpu, Tensor.tolist, Tensor.numpy, Tensor.__array__)


class NoGraphs:
    def __init__(self, device: torch.device) -> None:
        pass

    def raising_on_waits(self) -> AbstractContextManager[object]:
        return _RaisingOnReads()

    def capture(self, function: Callable[[], Any]) -> tuple[Replay, Any] | None:
        return None

    def free_memory(self) -> None:
        pass


class _RaisingOnReads(TorchFunctionMode):
    """On the CPU these reach no operator, so the probe does not see them."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _READS:
            raise RuntimeError(f"{function.__name__}() waits for the device")
        return function(*args, **(kwargs or {}))
