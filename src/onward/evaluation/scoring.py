"""Scores every set of an evaluator under one naming, for a run's final test and for scoring outside a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onward.base.clock import Clock
from onward.evaluation.evaluator import Evaluator
from onward.writers.tables import write_tables


class ScoredSet(NamedTuple):
    """One set, scored with one set of weights.

    Attributes:
        split: As in "test/noisy/ema".
        prefix: As in "noisy/ema/".
        tables: The files that were written.
    """

    split: str
    prefix: str
    values: dict[str, float]
    media: dict[str, Any]
    tables: list[Path]

    @property
    def prefixed_values(self) -> dict[str, float]:
        return {self.prefix + name: value for name, value in self.values.items()}


def score_sets(
    evaluator: Evaluator, clock: Clock, *, under: str = "", average: str = "", tables: Path | None, **options: Any
) -> Iterator[ScoredSet]:
    """Scores the model as it stands. `options` are those of `Evaluator.score`.

    Args:
        under: What each split begins with. A set of that very name gets no prefix. Without it, as for validation
            sets, the split is the set's name, and a lone set "val" gets no prefix.
        average: The name of the average that the model holds, if any.
        tables: The folder for the sets' tables.
    """
    unnamed = under or ("val" if len(evaluator.readers) == 1 else "")
    for name in evaluator.readers:
        parts = [part for part in ("" if name == unnamed else name, average) if part]
        prefix = "".join(part + "/" for part in parts)
        split = "/".join([under, *parts]) if under else name
        values, media = evaluator.score(name, split, clock, **options)
        files = write_tables(tables / prefix, media) if tables and evaluator.runtime.world.is_main else []
        yield ScoredSet(split, prefix, values, media, files)
