"""Lets the ready reviews do on the host what a CUDA graph cannot hold, so that it is done again for each replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from onward.base.review import Context

Draw = Callable[[], tuple[Tensor, ...]]
Question = Callable[[Context], bool]


class HostWork(Protocol):
    def drawn(self, draw: Draw) -> tuple[Tensor, ...]: ...

    def decided(self, question: Question, context: Context) -> bool: ...


host_work: ContextVar[HostWork | None] = ContextVar("host_work", default=None)  # set in a step that may be captured


def drawn(draw: Draw, device: torch.device) -> tuple[Tensor, ...]:
    """Gives what `draw` takes from the host's generators, on the device."""

    def draw_and_send() -> tuple[Tensor, ...]:
        later = device.type == "cuda"  # only a copy to CUDA is ordered by a stream
        return tuple(tensor.to(device, non_blocking=later) for tensor in draw())

    work = host_work.get()
    return draw_and_send() if work is None else work.drawn(draw_and_send)


def decided(question: Question, context: Context) -> bool:
    """Gives the answer to a question about the place in the run."""
    work = host_work.get()
    return question(context) if work is None else work.decided(question, context)


def free_to_read(tensor: Tensor) -> bool:
    """Whether its values can be looked at without waiting for a device, or keeping the step from being captured."""
    return tensor.is_cpu and host_work.get() is None


class Labels(NamedTuple):
    """A batch's tensor of one integer for each sample, on the device, and what the host saw as it sent that."""

    tensor: Tensor
    version: int
    natural: bool  # none is negative, and so none is ignored


sent_labels: ContextVar[list[Labels] | None] = ContextVar("sent_labels", default=None)  # of the last batch in a run


@contextmanager
def noting_labels(*, needed: bool) -> Iterator[None]:
    token = sent_labels.set([] if needed else None)
    try:
        yield
    finally:
        sent_labels.reset(token)


def known_to_be_natural(labels: Tensor, context: Context) -> bool:
    """Tells whether the host has seen that none is negative, which spares the step a wait for the device."""
    if host_work.get() is not None:  # a graph works on copies, so the answer is for the whole batch
        return decided(_all_natural, context)
    sent = sent_labels.get() or ()
    return any(tensor is labels and natural and version == labels._version for tensor, version, natural in sent)


def _all_natural(_: Context) -> bool:
    sent = sent_labels.get()
    return bool(sent and all(labels.natural for labels in sent))
