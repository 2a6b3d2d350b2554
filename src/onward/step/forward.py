"""Calls a review function and books what it returns, alike in training and evaluation."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from onward.compute.compute import Runtime
from onward.compute.weights import eval_mode, strip_compile_prefix
from onward.core.errors import OnwardWarning, UsageError
from onward.core.meters import PART
from onward.core.nested import batch_size, is_array, is_opaque, leaves, map_tensors, told_size
from onward.core.reporting import inbox
from onward.core.review import Context, Review, ReviewFunction
from onward.data.move import move
from onward.data.reader import MicroBatch
from onward.metrics.scorer import check_name
from onward.metrics.window import Window

# What to differentiate: the term's name if it has a count of its own, the weighted loss, and its count.
Term = tuple[str | None, Tensor, float]


class ForwardPass:
    """One review function on one model.

    Attributes:
        prefix: Goes before each logged name, where there are several objectives.
        carry: What the last review passed on.
    """

    def __init__(
        self,
        model: nn.Module,
        review: ReviewFunction,
        runtime: Runtime,
        weights: Mapping[str, float] | None = None,
        prefix: str = "",
    ) -> None:
        self.model, self.review, self.runtime = model, review, runtime
        self.weights, self.prefix = weights, prefix
        self.carry: Any = None
        self._move = runtime.compute.move or move
        # Under CUDA graphs, a compiled model writes each output over the last.
        self._kept = (lambda tensor: tensor.detach().clone()) if runtime.compute.compile else Tensor.detach
        self._reports: list[tuple[nn.Module, str, Any]] = []
        self._names: dict[str, str] = {}
        self._size_is_checked = False

    def fetch(self, microbatch: MicroBatch) -> Any:
        return self._move(microbatch.batch, self.runtime.device)

    def call(self, batch: Any, microbatch: MicroBatch, context: Context) -> Review:
        context.carry = None if microbatch.starts_sequence else self.carry
        self._reports.clear()
        token = inbox.set(self._reports)
        try:
            if self.runtime.sharded is None:
                review = self._call(batch, context)
            else:
                review = self.runtime.sharded.around(lambda: self._call(batch, context))
        finally:
            inbox.reset(token)
        if not isinstance(review, Review):
            raise UsageError(f"the review returned a {type(review).__name__}; return onward.Review(loss=...)")
        self.carry = None if review.carry is None else map_tensors(self._kept, review.carry)
        return review

    def _call(self, batch: Any, context: Context) -> Review:
        if self.runtime.dtype is None:
            return self.review(self.model, batch, context)
        # Entered for each call: one region across an update would serve stale weights.
        with torch.autocast(self.runtime.device.type, self.runtime.dtype):
            return self.review(self.model, batch, context)

    def book(self, review: Review, microbatch: MicroBatch, window: Window, step: int | None) -> list[Term] | None:
        """Adds the review to the window; None if it is left out. In training, `step` marks its losses."""
        count: Any = review.count
        counts = None
        if count is None:
            count = microbatch.count or batch_size(microbatch.batch)
            if count == 1 and not self._size_is_checked:
                self._check_size(microbatch.batch)
        elif isinstance(count, Mapping):
            counts = {name: _count(value) for name, value in count.items()}
            count = (microbatch.count or batch_size(microbatch.batch)) if any(counts.values()) else 0
        else:
            count = _count(count)
        if not count:
            return None

        if review.losses is not None:
            terms = self._book_terms(review, count, counts, window, step)
        elif counts is not None or (self.weights is not None and review.loss is not None):
            raise UsageError("weights, and a dict of counts, are for named terms; return Review(losses={...})")
        elif review.loss is not None:
            loss = _loss("loss", review.loss)
            window.meters.pending.append((self.prefix + "loss", self._kept(loss), count, count, step))
            terms = [(None, loss, count)]
        elif step is None:
            terms = []
        else:
            raise UsageError("the review gave no loss in training; return Review(loss=...), or Review(count=0)")

        for group in (review.scalars, review.media):
            if group is not None:
                if type(group) is not dict and not isinstance(group, Mapping):
                    raise UsageError(f"a review's scalars and media are dicts by name, not {group!r}")
                for name, value in group.items():
                    if group is review.media and is_array(value) and value.ndim:
                        raise UsageError(f"the media {name!r} is a bare array; wrap it in Image, Audio or Histogram")
                    full = self._names.get(name) or self._learn(name, review)
                    window.add(full, value, count if counts is None else counts.get(name, count))
        for module, name, value in self._reports:
            check_name(name := self.module_prefixes.get(module, type(module).__name__ + "/") + name)
            window.add(self.prefix + name, value, count)
        self._reports.clear()
        return terms

    @cached_property
    def module_prefixes(self) -> dict[nn.Module, str]:
        return module_prefixes(self.model)

    def _check_size(self, batch: Any) -> None:
        self._size_is_checked, unknown = True, next(filter(is_opaque, leaves(batch)), None)
        if unknown is not None and told_size(batch) is None:
            warnings.warn(
                f"nothing tells how many samples a {type(unknown).__name__} holds, so all batches weigh the same in "
                "means and accumulated gradients; give it a __len__, or return Review(count=...)",
                OnwardWarning,
                stacklevel=1,
            )

    def _learn(self, name: str, review: Review) -> str:
        check_name(name)
        if name.partition("/")[0] in ("loss", "weight") and name.partition("/")[2] in (review.losses or ()):
            raise UsageError(f"the metric name {name!r} is reserved, as onward logs each term and its weight")
        self._names[name] = self.prefix + name
        return self._names[name]

    def _book_terms(
        self, review: Review, count: float, counts: dict[str, float] | None, window: Window, step: int | None
    ) -> list[Term]:
        losses, rows, prefix = review.losses, window.meters.pending, self.prefix
        if review.loss is not None or not isinstance(losses, Mapping) or not losses:
            raise UsageError("a review gives either `loss`, or `losses` as a dict of one or more named terms")
        for what, given in (("weights", self.weights), ("counts", counts)):
            if given is not None and given.keys() != losses.keys():
                raise UsageError(
                    f"the {what} name ({', '.join(given)}), but the review's losses are ({', '.join(losses)}); "
                    "each term needs exactly one"
                )
        terms: list[Term] = []
        for name, value in losses.items():
            weight = 1.0 if self.weights is None else self.weights[name]
            size = count if counts is None else counts[name]
            if not size:
                continue
            loss = _loss(f"loss {name!r}", value)
            rows.append((f"{prefix}loss/{name}", loss.detach().clone(), size, size, step if weight else None))
            if step is not None:
                window.last[f"{prefix}weight/{name}"] = weight
            if counts is not None:
                rows.append((f"{prefix}loss{PART}{name}", rows[-1][1] if weight else 0.0, weight * size, size, None))
            if weight:
                terms.append((name, loss if weight == 1 else weight * loss, size))
        if counts is None and not terms:  # every weight is annealed to 0
            rows.append((prefix + "loss", 0.0, count, count, None))
        if counts is not None or not terms:
            return terms
        total = total_of(terms)
        rows.append((prefix + "loss", self._kept(total), count, count, step))
        return [(None, total, count)]


@contextmanager
def eval_mode_with_reviews(model: nn.Module, reviews: Iterable[ReviewFunction]) -> Iterator[None]:
    """As `eval_mode`, also for a review that is a module, a module's method, or a ready one with a loss module."""
    parts = [
        part for each in reviews for part in (each, getattr(each, "__self__", None), getattr(each, "criterion", None))
    ]
    with ExitStack() as stack:
        for module in dict.fromkeys([model, *(part for part in parts if isinstance(part, nn.Module))]):
            stack.enter_context(eval_mode(module, flags_only=module is not model))
        yield


def module_prefixes(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: strip_compile_prefix(name) and strip_compile_prefix(name) + "/"
        for name, module in model.named_modules()
    }


def total_of(terms: list[Term]) -> Tensor:
    total = terms[0][1]
    for _, loss, _ in terms[1:]:
        total = total + (loss if loss.is_cpu or total.is_cpu else loss.to(total.device))
    return total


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
