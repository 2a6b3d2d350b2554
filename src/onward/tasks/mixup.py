"""Mixup (Zhang et al., 2018): training on weighted blends of pairs of samples."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onward.base.batch_size import batch_size
from onward.base.clock import Clock
from onward.base.durations import Duration, Epochs, Steps, duration
from onward.base.errors import UsageError, not_among, number_between
from onward.base.host_work import decided, drawn
from onward.base.nested import leaves, map_tensors
from onward.base.review import Context
from onward.tasks.criteria import Criterion, mean_loss, summed_by_sample

Pairing = tuple[Tensor, Tensor]  # each sample's partner, and its own weight: one for each sample, or one for all


class Mixup:
    """Mixup augmentation blends each input with another of its batch.

    The input's own weight is max(b, 1 - b), where b ~ Beta(alpha, alpha). It draws from torch's global generator, which
    the trainer seeds for each batch, so it has no state.

    Args:
        alpha: Near 0, most samples stay almost as they are; 1 makes all weights from 0.5 to 1 equally likely.
        per: "sample" draws a weight for each sample, "batch" one for the whole batch.
        start: When mixing begins: after a number of steps, or of whole epochs.

    Example:
        >>> objective = onward.Objective(onward.MultiClass(mixup=onward.Mixup(0.4)), optimizer)
    """

    def __init__(self, alpha: float = 0.2, *, per: str = "sample", start: str | Duration = "0 steps") -> None:
        if per not in ("sample", "batch"):
            raise not_among("Mixup's per", per, "the choices", ["sample", "batch"])
        self.alpha = number_between("Mixup's alpha", alpha, 0, math.inf)
        self.per = per
        self.start = duration(start, "Mixup's start")
        if not isinstance(self.start, Steps | Epochs) or self.start.amount % 1:
            raise UsageError(f"Mixup's start is '{self.start}', but it must be a number of steps or of whole epochs")

    def settings(self) -> dict[str, Any]:
        """Returns what a resumed run must share with its first start."""
        return {"alpha": self.alpha, "per": self.per, "start": self.start}

    def __call__(self, inputs: Any, ctx: Context, pairing: Pairing | None = None) -> "Mixed":
        """Mixes the floating-point tensors in `inputs`. In evaluation, and before `start`, it leaves them alone.

        Give an earlier result's `pairing` to mix the next chunk of the same sequences in the same way.
        """
        if not ctx.training:  # its inputs may be laid out otherwise, as a list of clips is
            return Mixed(inputs, None)
        size = batch_size(inputs)
        first = next((leaf for leaf in leaves(inputs) if _mixable(leaf, size)), None)
        if first is None:  # said at once, rather than in the epoch when mixing starts
            raise UsageError(
                "mixup found no floating-point tensor with one row for each sample among the inputs; "
                "convert pixels to floats first, and mix token indices after their embedding"
            )
        if not decided(self._has_started, ctx):
            return Mixed(inputs, None)
        if pairing is None or len(pairing[0]) != size:
            partners, weights = drawn(partial(self._draw, size), first.device)
        else:
            partners, weights = pairing
        dtype = torch.promote_types(first.dtype, torch.float32)
        mixed = Mixed(inputs, (partners.to(first.device), weights.to(first.device, dtype)))
        mixed.inputs = map_tensors(lambda leaf: mixed.blend(leaf) if _mixable(leaf, size) else leaf, inputs)
        return mixed

    def _has_started(self, ctx: Context) -> bool:
        return self.start.reached(Clock(ctx.step, ctx.epoch))

    def _draw(self, size: int) -> Pairing:
        """Draws the partners and weights on the host, so that every device gets the same pairs."""
        # b = g / (g + h) for g, h ~ Gamma(alpha), which is Gamma(alpha + 1) x U^(1 / alpha). This takes their
        # logarithms, since torch's Beta underflows for a small alpha and then gives 0.5, the strongest mix.
        shape = (2, size) if self.per == "sample" else (2,)
        gamma = torch.distributions.Gamma(torch.tensor(self.alpha + 1), 1.0, validate_args=False)
        logs = gamma.sample(shape).log() + (1 - torch.rand(shape)).log() / self.alpha
        return torch.randperm(size), (logs[0] - logs[1]).abs().sigmoid()


def _mixable(leaf: Any, size: int) -> bool:
    if not isinstance(leaf, Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
        return False
    return leaf.ndim > 0 and len(leaf) == size


@dataclass(slots=True)
class Mixed:
    """Mixed inputs, and the way to the loss that goes with them.

    Attributes:
        inputs: What to give the model.
        pairing: (partners, weights), or None where nothing was mixed.
    """

    inputs: Any
    pairing: Pairing | None

    def blend(self, values: Tensor) -> Tensor:
        """Mixes anything else that has a row for each sample, such as soft targets, as the inputs were mixed."""
        if self.pairing is None:
            return values
        partners, weights = _placed(self.pairing, values)
        if not (values.is_floating_point() or values.is_complex()):
            values = values.to(weights.dtype)
        weights = weights.reshape(-1, *[1] * (values.ndim - 1))
        return (weights * values + (1 - weights) * values[partners]).to(values.dtype)

    def loss(self, criterion: Criterion, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the mean of weight x the loss for the own target + (1 - weight) x the loss for the partner's."""
        return self.loss_and_count(criterion, outputs, targets)[0]

    def loss_and_count(self, criterion: Criterion, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the loss and a Review's `count`, which class weights and `ignore_index` affect."""
        return mixed_loss(self.pairing, criterion, outputs, targets, natural=False)


def mixed_loss(
    pairing: Pairing | None, criterion: Criterion, outputs: Tensor, targets: Tensor, *, natural: bool
) -> tuple[Tensor, Tensor | float]:
    """Gives the mean loss and its count. `natural` says that no target is negative."""
    if pairing is None:
        return mean_loss(criterion, outputs, targets, natural=natural)
    partners, weights = _placed(pairing, targets)
    summed = partial(summed_by_sample, criterion, outputs, evenly=weights.ndim == 0, natural=natural)
    (own, own_count), (other, other_count) = summed(targets), summed(targets[partners])
    total = (weights * own + (1 - weights) * other).sum()
    if isinstance(own_count, Tensor):
        count = (weights * own_count + (1 - weights) * other_count).sum()
        return total / count.where(count > 0, 1), count
    return total / (own_count * len(targets)), own_count * len(targets)


def _placed(pairing: Pairing, values: Tensor) -> Pairing:
    partners, weights = pairing
    if values.shape[:1] != partners.shape:
        raise UsageError(
            f"mixup paired {len(partners)} inputs, but got targets of the shape {tuple(values.shape)}; "
            "both need the samples on their first axis"
        )
    return partners.to(values.device), weights.to(values.device)
