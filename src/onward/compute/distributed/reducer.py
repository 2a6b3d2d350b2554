"""Averages gradients over the processes, bucket by bucket while the step's last backward pass goes on.

It works as the reducer of torch's DDP does. That one either makes a second all-reduce in each step, to find the unused
parameters, or rebuilds its buckets after the first step, so that a resumed run would add in another order. Here the
buckets are fixed, and each carries its own flags of use.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from onward.base.errors import UsageError

_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20  # bytes, as in DDP; a small first one starts the traffic early


class _Bucket:
    """Gradients of one dtype and device, followed by a flag for each that tells whether a process has it.

    Attributes:
        missing: The positions of those that the backward pass has yet to give.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.missing: set[int] = set()
        sizes = [weight.numel() for weight in parameters]
        self._flat = parameters[0].detach().new_empty(sum(sizes) + len(sizes))
        *pieces, self._flags = self._flat.split([*sizes, len(sizes)])
        self._views = [piece.view(weight.shape) for piece, weight in zip(pieces, parameters, strict=True)]
        self._work: Any = None

    @torch.no_grad()
    def send(self) -> None:
        self._flags.fill_(1)
        for position, weight in enumerate(self.parameters):
            if weight.grad is None:
                self._views[position].zero_()
                self._flags[position].zero_()
        self._copy(inwards=True)
        self._work = dist.all_reduce(self._flat.div_(dist.get_world_size()), async_op=True)

    @torch.no_grad()
    def receive(self) -> None:
        """Waits for the reduced gradients.

        A parameter that no process has used keeps none, and only then are the flags read from the device.
        """
        work, self._work = self._work, None
        work.wait()
        if any(weight.grad is None for weight in self.parameters):
            for weight, used in zip(self.parameters, self._flags.tolist(), strict=True):
                if used and weight.grad is None:
                    weight.grad = torch.empty_like(weight)
        self._copy(inwards=False)

    def _copy(self, *, inwards: bool) -> None:
        pairs = [(view, p.grad) for view, p in zip(self._views, self.parameters, strict=True) if p.grad is not None]
        if pairs:
            views, gradients = map(list, zip(*pairs, strict=True))
            torch._foreach_copy_(*((views, gradients) if inwards else (gradients, views)))


def _buckets_of(parameters: list[Tensor]) -> list[_Bucket]:
    """Groups the parameters into buckets, the last first, which is roughly the order of the backward pass."""
    full: list[list[Tensor]] = []
    filling: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for weight in reversed(parameters):
        kind = (weight.device, weight.dtype)
        filling.setdefault(kind, []).append(weight)
        if sum(held.nbytes for held in filling[kind]) >= (_BUCKET if full else _FIRST_BUCKET):
            full.append(filling.pop(kind))
    return [_Bucket(group) for group in (*full, *filling.values())]


class Reducer:
    """Reduces gradients over the processes.

    Every process sends all buckets once a step, in the same order, whichever parameters it has used.
    """

    def __init__(self) -> None:
        self._identities: list[int] = []
        self._buckets: list[_Bucket] = []
        self._hooks: list[RemovableHandle] = []
        self._overlapping, self._sent = False, 0

    def watch(self, parameters: list[Tensor]) -> None:
        """Hooks the trainable parameters before a step's first backward pass; some may have been frozen or thawed."""
        self._overlapping, self._sent = False, 0
        trainable = {id(weight): weight for weight in parameters if weight.requires_grad}
        if list(trainable) == self._identities:
            return
        for hook in self._hooks:
            hook.remove()
        self._identities, self._buckets = list(trainable), _buckets_of(list(trainable.values()))
        self._hooks = [
            weight.register_post_accumulate_grad_hook(partial(self._take, number, position))
            for number, bucket in enumerate(self._buckets)
            for position, weight in enumerate(bucket.parameters)
        ]

    def overlap(self) -> None:
        """Lets the next backward pass, the step's last, send each bucket as soon as that is complete."""
        self._overlapping = True
        for bucket in self._buckets:
            bucket.missing = set(range(len(bucket.parameters)))

    def _take(self, number: int, position: int, _: Tensor) -> None:
        if not self._overlapping:
            return
        if number < self._sent:
            raise UsageError(
                "a parameter got a second gradient in one backward pass, after the first was sent to the other "
                "processes; give torch.utils.checkpoint use_reentrant=False"
            )
        self._buckets[number].missing.discard(position)
        while self._sent < len(self._buckets) and not self._buckets[self._sent].missing:
            self._buckets[self._sent].send()
            self._sent += 1

    def finish(self) -> None:
        """Leaves all gradients averaged, those of earlier passes too."""
        for bucket in self._buckets[self._sent :]:
            bucket.send()
        self._overlapping, self._sent = False, 0
        for bucket in self._buckets:
            bucket.receive()
