"""Reads a number from the device without leaving the device idle."""

from collections.abc import Callable

import torch
from torch import Tensor

from onward.compute.host_buffers import buffer_for


def begin_read(value: Tensor) -> Callable[[], Tensor]:
    """Starts the copy, and gives a function that waits for it, but not for the work that was queued since."""
    if not value.is_cuda:
        return value.cpu
    on_host, arrived = buffer_for(value).copy_(value.detach(), non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(value.device))

    def finish() -> Tensor:
        arrived.synchronize()
        return on_host

    return finish
