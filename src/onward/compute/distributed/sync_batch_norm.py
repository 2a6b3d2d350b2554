"""Synchronised BatchNorm: statistics over all processes' batches, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from onward.compute.distributed.ddp import IdleRankMask


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, idle_mask: IdleRankMask) -> Tensor:
        ctx.idle_mask = idle_mask
        total = torch.zeros_like(values) if idle_mask.forward else values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros_like(gradient) if ctx.idle_mask.backward else gradient.clone()
        dist.all_reduce(total := total.contiguous())
        return total, None


@contextmanager
def synchronised_batch_norm(idle_mask: IdleRankMask) -> Iterator[None]:
    """Makes BatchNorm in training take its statistics over all processes' batches, for a while.

    torch's SyncBatchNorm would replace the user's modules, and does not run on CPUs. The function is swapped, as a
    function mode would be off while backward recomputes a checkpointed block.
    """
    plain = F.batch_norm
    F.batch_norm = partial(_batch_norm, plain, idle_mask)
    try:
        yield
    finally:
        F.batch_norm = plain


def _batch_norm(
    plain: Callable[..., Tensor],
    idle_mask: IdleRankMask,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
    over_all: Callable[[Tensor, IdleRankMask], Tensor] = _Sum.apply
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    axes, shape = [0, *range(2, values.ndim)], [-1] + [1] * (values.ndim - 2)
    own_size = values.new_full((1,), values.numel() // values.shape[1])
    sums = over_all(torch.cat([values.sum(axes), own_size]), idle_mask)
    size = sums[-1].detach()
    mean = sums[:-1] / size
    centred = values - mean.view(shape)
    variance = over_all(centred.square().sum(axes), idle_mask) / size
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach() * size / (size - 1)).to(running_var.dtype), momentum)
    outputs = centred * (variance + eps).rsqrt().view(shape)
    outputs = outputs if weight is None else outputs * weight.view(shape)
    return (outputs if bias is None else outputs + bias.view(shape)).to(input.dtype)
