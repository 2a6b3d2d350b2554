"""Reads a review: the terms to differentiate, their counts, and the values to log. It never waits for the device."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.base.batch_size import SizeWatch, batch_size
from onward.base.errors import UsageError
from onward.base.media import Last
from onward.base.meters import PART, Row
from onward.base.nested import is_array
from onward.base.review import Review
from onward.data.reader import MicroBatch
from onward.metrics.scorer import check_name
from onward.metrics.window import Window, as_row
from onward.step.forward import ForwardPass


class Term(NamedTuple):
    """A weighted loss to differentiate. Only a term with a count of its own has a name."""

    name: str | None
    loss: Tensor
    count: float  # type: ignore[assignment]


class Losses(NamedTuple):
    """All that one review gives.

    Attributes:
        terms: Empty if every weight is 0, or if an evaluation has no loss.
        means: The values that are logged as means, the losses among them.
        others: Last values, histograms and media, by name.
        tokens: The review's count; of a dict, that of its first term.
    """

    terms: list[Term]
    means: list[Row]
    others: list[tuple[str, Any]]
    tokens: float

    def add_to(self, window: Window) -> None:
        window.meters.pending += self.means
        for name, value in self.others:
            window.add(name, value, 1)


class LossReader:
    """Reads the reviews of one forward pass.

    Args:
        weights: Of the named losses.
        prefix: Goes before each logged name, where there are several objectives.
    """

    def __init__(self, forward: ForwardPass, weights: Mapping[str, float] | None = None, prefix: str = "") -> None:
        self._forward, self.weights, self._prefix = forward, weights, prefix
        self._checked_names: dict[str, str] = {}
        self.sizes = SizeWatch()
        self.counts_rows = False  # whether a review has left its count to be the size of its batch
        self.was_skipped = False  # whether one has passed over its batch on purpose, with no loss at all

    def read(self, review: Review, microbatch: MicroBatch, step: int | None) -> Losses | None:
        """Reads a review, or gives None if its count is 0. In training, `step` marks losses that must be finite."""
        count, counts = self._counts(review, microbatch)
        if not count:
            self.was_skipped |= review.loss is None and review.losses is None
            return None
        losses = Losses([], [], [], count if counts is None else next(iter(counts.values())))
        if review.losses is not None:
            self._read_terms(review, count, counts, step, losses)
        elif counts is not None or (self.weights is not None and review.loss is not None):
            raise UsageError("weights, and a dict of counts, are for named terms; return Review(losses={...})")
        elif review.loss is not None:
            self._add_whole_loss(_loss("loss", review.loss), count, step, losses)
        elif step is not None:
            raise UsageError("the review gave no loss in training; return Review(loss=...), or Review(count=0)")

        for group in (review.scalars, review.media):
            if group is None:
                continue
            if type(group) is not dict and not isinstance(group, Mapping):
                raise UsageError(f"a review's scalars and media are dicts by name, not {group!r}")
            for name, value in group.items():
                if group is review.media and is_array(value) and value.ndim:
                    raise UsageError(f"the media {name!r} is a bare array; wrap it in Image, Audio or Histogram")
                full_name = self._checked_names.get(name) or self._check_name(name, review)
                _add_value(full_name, value, count if counts is None else counts.get(name, count), losses)
        for name, value in self._forward.module_logs:
            check_name(name)
            _add_value(self._prefix + name, value, count, losses)
        return losses

    def total(self, review: Review, weighted: Callable[[str, Tensor], Tensor] | None = None) -> Tensor | None:
        """Gives the loss for a backward pass that comes before `read`, and so before the count is known.

        None where `read` must come first: with a dict of counts, a count of 0, nothing to train, or a faulty review.
        """
        count, named, weights = review.count, review.losses, self.weights
        if not (count is None or isinstance(count, Tensor) or (isinstance(count, Real) and count)):
            return None
        if named is None and review.loss is not None:
            terms = [Term(None, _loss("loss", review.loss), 1)]
        elif isinstance(named, Mapping) and (weights is None or weights.keys() == named.keys()):
            terms = [Term(name, _loss(f"loss {name!r}", loss), 1) for name, loss in named.items()]
            if weights is not None:
                weighted = weighted or (lambda name, loss: weights[name] * loss)
                terms = [Term(name, weighted(name, loss), 1) for name, loss, _ in terms if name and weights[name]]
        else:
            return None
        total = total_of(terms) if terms else None
        return total if total is not None and total.requires_grad else None

    def _counts(self, review: Review, microbatch: MicroBatch) -> tuple[float, dict[str, float] | None]:
        """Gives the review's count, and those of its terms if they have their own."""
        if review.count is None:
            self.counts_rows = microbatch.count is None
            return microbatch.count or self.sizes.count(microbatch.batch), None
        if not isinstance(review.count, Mapping):
            return _count(review.count), None
        counts = {name: _count(value) for name, value in review.count.items()}
        if not any(counts.values()):
            return 0, counts
        return microbatch.count or batch_size(microbatch.batch), counts

    def _check_name(self, name: str, review: Review) -> str:
        check_name(name)
        kind, _, term = name.partition("/")
        if kind in ("loss", "weight") and term in (review.losses or ()):
            raise UsageError(f"the metric name {name!r} is reserved, as onward logs each term and its weight")
        self._checked_names[name] = self._prefix + name
        return self._checked_names[name]

    def _add_whole_loss(self, loss: Tensor, count: float, step: int | None, losses: Losses) -> None:
        losses.terms.append(Term(None, loss, count))
        losses.means.append(Row(self._prefix + "loss", self._forward.detach(loss), count, count, step))

    def _read_terms(
        self, review: Review, count: float, counts: dict[str, float] | None, step: int | None, losses: Losses
    ) -> None:
        named, prefix = review.losses, self._prefix
        if review.loss is not None or not isinstance(named, Mapping) or not named:
            raise UsageError("a review gives either `loss`, or `losses` as a dict of one or more named terms")
        for what, given in (("weights", self.weights), ("counts", counts)):
            if given is not None and given.keys() != named.keys():
                raise UsageError(
                    f"the {what} name ({', '.join(given)}), but the review's losses are ({', '.join(named)}); "
                    "each term needs exactly one"
                )
        terms = []
        for name, value in named.items():
            weight = 1.0 if self.weights is None else self.weights[name]
            size = count if counts is None else counts[name]
            if not size:
                continue
            loss = _loss(f"loss {name!r}", value)
            logged = loss.detach().clone()
            losses.means.append(Row(f"{prefix}loss/{name}", logged, size, size, step if weight else None))
            if step is not None:
                losses.others.append((f"{prefix}weight/{name}", Last(weight)))
            if counts is not None:
                losses.means.append(Row(f"{prefix}loss{PART}{name}", logged if weight else 0.0, weight * size, size))
            if weight:
                terms.append(Term(name, loss if weight == 1 else weight * loss, size))
        if counts is not None:
            losses.terms.extend(terms)
        elif terms:
            self._add_whole_loss(total_of(terms), count, step, losses)
        else:  # every weight is annealed to 0
            losses.means.append(Row(prefix + "loss", 0.0, count, count))


def total_of(terms: list[Term]) -> Tensor:
    total = terms[0].loss
    for _, loss, _ in terms[1:]:
        total = total + (loss if loss.is_cpu or total.is_cpu else loss.to(total.device))
    return total


def _add_value(name: str, value: Any, count: float, losses: Losses) -> None:
    if (row := as_row(name, value, count)) is not None:
        losses.means.append(row)
    else:
        losses.others.append((name, value))


def _loss(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        if isinstance(value, int | float):  # a constant term; as the whole loss, it is refused for lack of a gradient
            return torch.tensor(float(value))
        raise UsageError(f"the review's {what} is of type {type(value).__name__}; it must be a tensor")
    if value.ndim == 0:
        return value
    if value.numel() != 1:
        raise UsageError(f"the review's {what} has the shape {tuple(value.shape)}; take its mean over the batch")
    return value.reshape(())


def _count(value: Any) -> float:
    try:
        count = float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise UsageError(f"the review's count is {value!r}; it must be a single number, 0 or more")
    return count
