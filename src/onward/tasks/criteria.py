"""What a criterion's mean is taken over, so that means stay exact under class weights, padding and mixup."""

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward.base.errors import UsageError
from onward.base.host_work import free_to_read

Criterion = Callable[..., Tensor]

IGNORED = -100  # torch's default ignore_index


def option(criterion: Criterion, name: str, default: Any = None) -> Any:
    """Gives a setting of a loss module, or a keyword bound by `functools.partial`."""
    if isinstance(criterion, partial):
        return criterion.keywords.get(name, option(criterion.func, name, default))
    return getattr(criterion, name, default)


def _function(criterion: Criterion) -> Any:
    return _function(criterion.func) if isinstance(criterion, partial) else criterion


def weighs_targets(criterion: Criterion) -> bool:
    """Whether its mean divides by the summed weights of the targets that are not ignored."""
    inner = _function(criterion)
    stock = isinstance(inner, nn.CrossEntropyLoss | nn.NLLLoss)
    return stock or inner is functional.cross_entropy or inner is functional.nll_loss


def _target_weights(criterion: Criterion, targets: Tensor, *, natural: bool) -> Tensor | None:
    """Gives what each target adds to the count, or None if each adds 1."""
    stock = weighs_targets(criterion)
    if targets.is_floating_point() or not (stock or isinstance(option(criterion, "ignore_index"), int)):
        return None
    weights: Tensor | None = option(criterion, "weight") if stock else None
    if weights is None and not may_ignore(criterion, natural=natural):
        return None
    valid: Tensor = targets != option(criterion, "ignore_index", IGNORED)
    return valid if weights is None else weights[targets * valid] * valid


def may_ignore(criterion: Criterion, *, natural: bool) -> bool:
    """Tells whether targets must be counted one by one. `natural` says that none of them is negative."""
    index = option(criterion, "ignore_index", IGNORED)
    return not natural or not isinstance(index, int) or index >= 0


def _per_sample(targets: Tensor) -> float:
    """Counts a sample's targets: 1, or a sequence's length. A constant factor, such as a width, is harmless."""
    return float(math.prod(targets.shape[1:]))


def mean_loss(
    criterion: Criterion, outputs: Tensor, targets: Tensor, *, natural: bool
) -> tuple[Tensor, Tensor | float]:
    """Gives the criterion's mean, and what it is a mean over."""
    loss = _applied(criterion, outputs, targets)
    weights = _target_weights(criterion, targets, natural=natural)
    reduction = option(criterion, "reduction")
    if weights is not None:
        count = weights.sum()
        return (loss.sum() / count if loss.ndim or reduction == "sum" else loss), count
    size = len(targets) * (1.0 if reduction == "batchmean" else _per_sample(targets))
    if reduction == "sum":
        return loss / _terms(criterion, outputs, targets), size
    return (loss.mean() if loss.ndim else loss), size


def _terms(criterion: Criterion, outputs: Tensor, targets: Tensor) -> int:
    """Counts how many values a summing criterion has added up."""
    unreduced = _unreduced(criterion)
    return len(targets) if unreduced is None else _applied(unreduced, outputs.detach(), targets).numel()


def _unreduced(criterion: Criterion) -> Criterion | None:
    if isinstance(criterion, nn.Module):
        if not isinstance(getattr(criterion, "reduction", None), str):
            return None
        twin: Any = copy.copy(criterion)
        twin.reduction = "none"
        return twin  # type: ignore[no-any-return]
    try:
        reduces = "reduction" in inspect.signature(criterion).parameters
    except (TypeError, ValueError):
        reduces = False
    return partial(criterion, reduction="none") if reduces else None


def summed_by_sample(
    criterion: Criterion, outputs: Tensor, targets: Tensor, *, evenly: bool, natural: bool
) -> tuple[Tensor, Tensor | float]:
    """Gives each sample's part of the summed loss, and of the count. With `evenly`, only their totals need be right."""
    values = _applied(_unreduced(criterion) or criterion, outputs, targets)
    weights = _target_weights(criterion, targets, natural=natural)
    counts = None if weights is None else weights.reshape(len(targets), -1).sum(1)
    if values.ndim == 0:
        shares = torch.ones(len(targets), device=values.device) if counts is None else counts
        values = values * shares if evenly else _one_by_one(criterion, outputs, targets, values, shares)
    if len(values) != len(targets):
        raise UsageError(
            f"for {len(targets)} samples the criterion gave losses of the shape {tuple(values.shape)}; "
            "mixup needs the samples on their first axis"
        )
    values = values.reshape(len(targets), -1)
    if counts is not None:
        return values.sum(1), counts
    if option(criterion, "reduction") == "batchmean":
        return values.sum(1), 1.0
    count = _per_sample(targets)
    return values.mean(1) * count, count


def _one_by_one(criterion: Criterion, outputs: Tensor, targets: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
    """Gives the summed losses of each sample, from a criterion that gives nothing but a mean."""
    samples = zip(outputs.split(1), targets.split(1), counts.tolist(), strict=True)
    values = torch.stack([criterion(*pair) * count if count else mean.new_zeros(()) for *pair, count in samples])
    tolerance = max(1e-3, 8 * torch.finfo(values.dtype).eps)
    if mean.isfinite() and not torch.isclose((values.sum() / counts.sum()).to(mean.dtype), mean, tolerance, 1e-6):
        raise UsageError(
            "this criterion's value for a batch is not the mean of its values for the samples, so it cannot take a "
            "mixup weight for each sample; give one with a `reduction` setting, or use Mixup(per='batch')"
        )
    return values


def _applied(criterion: Criterion, outputs: Tensor, targets: Tensor) -> Tensor:
    """Applies the criterion. torch's cross-entropy gets one target a row, as only that is deterministic on CUDA."""
    inner = _function(criterion)
    stock = type(inner) in (nn.CrossEntropyLoss, nn.NLLLoss) or inner in (functional.cross_entropy, functional.nll_loss)
    if not stock or outputs.ndim != targets.ndim + 1 or targets.ndim < 2 or free_to_read(targets):
        return _checked(criterion(outputs, targets))
    loss = criterion(outputs.movedim(1, -1).flatten(0, -2), targets.flatten())
    return loss.view(targets.shape) if loss.ndim else loss


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise UsageError(f"the criterion returned a {type(loss).__name__}; it must return a tensor")
    return loss
