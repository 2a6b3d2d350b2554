"""Scores a trainer's model on whole sets, in a run's final test or outside a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from onward.compute.compute import Runtime
from onward.core.clock import Clock
from onward.core.errors import UsageError
from onward.core.seeding import preserved_randomness
from onward.data.feed import Data
from onward.data.source import QUIET
from onward.evaluation.evaluator import Evaluator, Scores
from onward.evaluation.validate import Validate
from onward.writers.tables import write_tables

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer

Sets = Data | Mapping[str, Data]


def plan_for(trainer: Trainer, data: Sets | Validate) -> Validate:
    """Bare data is scored with the metrics and the review of the validation."""
    if isinstance(data, Validate):
        return data
    first = trainer.validations[0] if trainer.validations else Validate(data)
    return Validate(data, metrics=first.metrics, review=first.review)


@contextmanager
def evaluating(trainer: Trainer, plan: Validate, single: str) -> Iterator[Evaluator]:
    """Outside a run, or within one and unknown to it. One set on its own is called `single`."""
    runtime = Runtime(trainer.compute, trainer.model)
    seed = next(each for each in (trainer.seed, trainer._past.seed, torch.initial_seed()) if each is not None)
    with (
        runtime.world.failing_together(),
        runtime.applied(),
        preserved_randomness(runtime.generators),
        closing(Evaluator(plan, single, trainer.model, trainer.objectives, runtime, seed, QUIET)) as evaluator,
    ):
        yield evaluator


def evaluate(trainer: Trainer, data: Sets | Validate | None, tables: Path | None) -> dict[str, float]:
    """What `Trainer.evaluate` does."""
    if data is None and not trainer.validations:
        raise UsageError("evaluate needs data, as this trainer has no validation set")
    scores: dict[str, float] = {}
    for plan in trainer.validations if data is None else [plan_for(trainer, data)]:
        with evaluating(trainer, plan, "val") as evaluator:
            for name in evaluator.readers:
                prefix = "" if list(evaluator.readers) == ["val"] else name + "/"
                values, media = evaluator.score(name, name, trainer.clock)
                scores |= {prefix + key: value for key, value in values.items()}
                if tables is not None and evaluator.runtime.world.is_main:
                    write_tables(tables / prefix, media)
    return scores


def tested(
    evaluator: Evaluator, single: str, average: str, clock: Clock, **options: Any
) -> Iterator[tuple[str, str, Scores]]:
    """For each set: its split, as "test/noisy/ema", what goes before its metrics' names, as "noisy/ema/", and those."""
    for name in evaluator.readers:
        prefix = "".join(f"{part}/" for part in (name * (name != single), average) if part)
        split = f"{single}/{prefix}".removesuffix("/")
        yield split, prefix, evaluator.score(name, split, clock, **options)
