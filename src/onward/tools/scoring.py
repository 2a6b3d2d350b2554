"""Scores a restored checkpoint as its run's own test does."""

import warnings
from pathlib import Path

from onward.base.errors import OnwardWarning, UsageError
from onward.evaluation.scoring import score_sets
from onward.loop.experiment import plan_for
from onward.loop.load import at_checkpoint
from onward.loop.trainer import evaluating
from onward.tools.restore import Restored


def score(restored: Restored, only: bool | str | None, tables: Path | None) -> tuple[str, dict[str, float]]:
    """Gives "test" or "val", and the scores of the live weights and of each average, or of `only` one average."""
    trainer = restored.trainer
    if trainer.test is not None:
        split, plan = "test", plan_for(trainer, trainer.test)
    elif trainer.validations:
        warnings.warn("the recipe has no test data, so its validation data is scored", OnwardWarning, stacklevel=1)
        split, plan = "val", trainer.validations[0]
    else:
        raise UsageError(f"the recipe {restored.config['recipe']} has no test data; give its Trainer test=...")
    averages = restored.found.saved.averages
    chosen = ["", *averages] if only is None else averages if only is True else [str(only)]
    scores: dict[str, float] = {}
    with evaluating(trainer, plan, split) as evaluator:
        for average in chosen:
            with at_checkpoint(trainer, restored.found, average or False) as clock:
                for scored in score_sets(evaluator, clock, under=split, average=average, tables=tables):
                    scores |= scored.prefixed_values
    return split, scores
