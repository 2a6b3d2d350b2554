"""Lets the ready reviews do on the host what a CUDA graph cannot hold, so that it is done again for each replay."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from onward.base.review import Context

Draw = Callable[[], tuple[Tensor, ...]]
Question = Callable[[Context], bool]


class HostWork(Protocol):
    def drawn(self, draw: Draw) -> tuple[Tensor, ...]: ...

    def decided(self, question: Question, context: Context) -> bool: ...


host_work: ContextVar[HostWork | None] = ContextVar("host_work", default=None)  # set in a step that may be captured


def drawn(draw: Callable[[], tuple[Tensor, ...]], device: torch.device) -> tuple[Tensor, ...]:
    """What `draw` takes from the host's generators, on the device."""

    def draw_and_send() -> tuple[Tensor, ...]:
        later = device.type == "cuda"  # only a copy to CUDA is ordered by a stream
        return tuple(each.to(device, non_blocking=later) for each in draw())

    work = host_work.get()
    return draw_and_send() if work is None else work.drawn(draw_and_send)


def decided(question: Question, context: Context) -> bool:
    """The answer to a question about the place in the run."""
    work = host_work.get()
    return question(context) if work is None else work.decided(question, context)


def free_to_read(tensor: Tensor) -> bool:
    """Whether its values can be looked at without waiting for a device, or keeping the step from being captured."""
    return tensor.is_cpu and host_work.get() is None
