"""Reads a number from the device without leaving the device idle."""

from collections.abc import Callable

import torch
from torch import Tensor


def begin_read(value: Tensor) -> Callable[[], Tensor]:
    """The call that it gives waits only for the work before this one, and not for what was queued since."""
    if not value.is_cuda:
        return value.cpu
    on_host, arrived = value.detach().to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(value.device))

    def finish() -> Tensor:
        arrived.synchronize()
        return on_host

    return finish
