"""The forward pass: calls a review function on a micro-batch, alike in training and evaluation."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.errors import UsageError
from onward.base.nested import map_tensors
from onward.base.reporting import inbox
from onward.base.review import Context, Review, ReviewFunction
from onward.compute.compilation import begin_iteration
from onward.compute.compute import Runtime
from onward.compute.weights import eval_mode, module_prefixes
from onward.data.move import move
from onward.data.reader import MicroBatch


class ForwardPass:
    """One review function on one model.

    Attributes:
        carry: What the last review passed on.
        module_logs: What modules have logged in the last call, each name with its module's path in front.
        detach: Makes a tensor of the pass fit to be kept beyond it.
    """

    def __init__(self, model: nn.Module, review: ReviewFunction, runtime: Runtime) -> None:
        self.model, self.review, self.runtime = model, review, runtime
        self.carry: Any = None
        self.module_logs: list[tuple[str, Any]] = []
        # A CUDA graph writes each output over the last.
        overwrites = runtime.compute.compile or runtime.graphs is not None
        self.detach = (lambda tensor: tensor.detach().clone()) if overwrites else Tensor.detach
        self._move = runtime.compute.move or move
        self._unobserved = getattr(review, "_unobserved_review", review)  # a ready one may then leave out its output

    def to_device(self, microbatch: MicroBatch) -> Any:
        return self._move(microbatch.batch, self.runtime.device)

    def call(self, batch: Any, microbatch: MicroBatch, context: Context, *, observed: bool = True) -> Review:
        """Reviews the micro-batch, whose `batch` is on the device. Unless `observed`, the review is only logged."""
        context.carry = None if microbatch.starts_sequence else self.carry
        review = self.review_of(batch, context, observed=observed)
        self.carry = None if review.carry is None else map_tensors(self.detach, review.carry)
        return review

    def review_of(self, batch: Any, context: Context, *, observed: bool) -> Review:
        """Reviews the batch, and leaves the carried state to the caller."""
        runtime, function = self.runtime, self.review if observed else self._unobserved
        if runtime.compiles_graphs:
            begin_iteration(self.model)
        logs: list[tuple[nn.Module, str, Any]] = []
        token = inbox.set(logs)
        try:
            if runtime.sharded is None:
                review = self._call(function, batch, context)
            else:
                review = runtime.sharded.around(lambda: self._call(function, batch, context))
        finally:
            inbox.reset(token)
        if not isinstance(review, Review):
            raise UsageError(f"the review returned a {type(review).__name__}; return onward.Review(loss=...)")
        self.module_logs = self._named(logs) if logs else []
        return review

    def run(self, microbatch: MicroBatch, context: Context) -> Review:
        return self.call(self.to_device(microbatch), microbatch, context)

    def _call(self, function: ReviewFunction, batch: Any, context: Context) -> Review:
        runtime = self.runtime
        if runtime.dtype is None:
            return function(self.model, batch, context)
        # Entered for each call: one region across an update would serve stale weights. So would a graph's cache.
        with torch.autocast(runtime.device.type, runtime.dtype, cache_enabled=False if runtime.graphs else None):
            return function(self.model, batch, context)

    def _named(self, logs: list[tuple[nn.Module, str, Any]]) -> list[tuple[str, Any]]:
        prefixes = self._module_prefixes
        return [(prefixes.get(module, type(module).__name__ + "/") + name, value) for module, name, value in logs]

    @cached_property
    def _module_prefixes(self) -> dict[nn.Module, str]:
        return module_prefixes(self.model)


def can_be_called_aside(review: ReviewFunction) -> bool:
    """Tells whether a review may get a batch out of turn. An adapter's that is part of a longer protocol may not."""
    return getattr(getattr(review, "__self__", review), "_review_at_rest", review) is not None


@contextmanager
def eval_mode_with_reviews(
    model: nn.Module, reviews: Iterable[ReviewFunction], *, flags_only: bool = False
) -> Iterator[None]:
    """Puts the model in eval mode, and each review that is a module, is a module's method, or has a loss module."""
    parts = [
        part
        for review in reviews
        for part in (review, getattr(review, "__self__", None), getattr(review, "criterion", None))
    ]
    with ExitStack() as stack:
        for module in dict.fromkeys([model, *(part for part in parts if isinstance(part, nn.Module))]):
            stack.enter_context(eval_mode(module, flags_only=flags_only or module is not model))
        yield
