"""Cuts a trainer down to the size of a rehearsal."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import RandomSampler

from onward.base.errors import OnwardWarning
from onward.data.feed import Feed, as_feed, is_builder, named_feeds
from onward.data.source import parts_of
from onward.evaluation.validate import Validate
from onward.loop.trainer import Trainer
from onward.metrics.scorer import Costly
from onward.tools.sandbox import NEVER, ObjectSnapshot, forget_fits

_SCORED_BATCHES = 2
_MANY_SAMPLES = 50_000
_UNKNOWN_LENGTH = 100  # the batches assumed where the data has no length


def given_sets(data: Any) -> list[Any]:
    return [as_feed(given).data for given in (data.values() if isinstance(data, Mapping) else [data])]


class Stage:
    """A trainer that is ready to be rehearsed, again and again from the same start.

    Attributes:
        feeds: Every set, built, by its name.
        epoch: The steps in an epoch of the real run, as far as they can be known.
    """

    def __init__(self, trainer: Trainer, untouched: ObjectSnapshot) -> None:
        self.trainer = trainer
        if trainer.seed is None:  # or each rehearsal would take whatever seed the one before it has left
            trainer.seed = torch.initial_seed()
        self.feeds = training = named_feeds(trainer.data, "train")
        built_on_demand = is_builder(trainer.data) or any(map(is_builder, given_sets(trainer.data)))
        if built_on_demand and not any(isinstance(feed.data, Iterator) for feed in self.feeds.values()):
            trainer.data = dict(self.feeds)
        for validate in trainer.validations:
            self._shorten(validate, "val")
        if isinstance(trainer.test, Validate):
            self._shorten(trainer.test, "test")
        elif trainer.test is not None:
            trainer.test = self._short_sets(trainer.test, "test")
        for feed in self.feeds.values():
            for part in parts_of(feed.data):
                if type(part) is RandomSampler and len(part) > _MANY_SAMPLES:
                    part.replacement = True  # or each pass would begin by shuffling every index
        trainer.save_every = NEVER
        self.snapshot = ObjectSnapshot(trainer, untouched)
        regular = [feed for feed in training.values() if feed.period == 1]
        self.epoch = max(1, sum(math.ceil(_microbatches(feed) / trainer.accumulate) for feed in regular))

    def _short_sets(self, data: Any, single: str) -> dict[str, Feed]:
        feeds = named_feeds(data, single)
        self.feeds = feeds | self.feeds
        return {name: replace(feed, limit=min(feed.limit or 2**62, _SCORED_BATCHES)) for name, feed in feeds.items()}

    def _shorten(self, validate: Validate, single: str) -> None:
        validate.data = self._short_sets(validate.data, single)
        validate.metrics = {
            name: metric if metric.streams else Costly(partial(_leniently, name, metric.metric), metric.every)
            for name, metric in validate.metrics.items()
        }

    def reset(self) -> None:
        """Leaves the trainer as a new process would have it."""
        self.snapshot.restore()
        for parameter in self.snapshot.parameters.values():
            parameter.grad = None  # one that earlier training has left would pass for the rehearsal's own
        forget_fits(self.trainer)


def _microbatches(feed: Feed) -> int:
    try:
        batches = min(len(feed.data), feed.limit or math.inf)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return feed.limit or _UNKNOWN_LENGTH
    if feed.chunking is None:
        return int(batches)
    return int(batches) * sum(1 for _ in replace(feed, limit=1))


def _leniently(name: str, metric: Any, /, *outputs: Any, **named: Any) -> Any:
    try:
        return metric(*outputs, **named)
    except (ValueError, ArithmeticError, IndexError) as error:
        warnings.warn(
            f"the metric {name!r} failed on {_SCORED_BATCHES} batches with {type(error).__name__}: {error}. It may "
            "only need more data, as an AUC needs both classes; try it on the whole set with trainer.evaluate()",
            OnwardWarning,
            stacklevel=1,
        )
        return math.nan
