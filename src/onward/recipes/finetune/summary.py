"""Tells at a run's start how much data it has, and what the loss falls on."""

import json

from onward import Hook, Trainer
from onward.recipes.finetune.examples import Examples
from onward.recipes.finetune.tokens import Encoder

_MOST_SHOWN = 300  # tokens


class DataSummary(Hook):
    """Prints `text` at each start."""

    text = ""

    def start(self, trainer: Trainer) -> None:
        if self.text:
            trainer.inform(self.text)


def summary_of(trained: Examples, held_out: Examples, encoder: Encoder) -> str:
    """Gives the counts of both splits, and the first row that is trained on; of a long one, its end."""
    first = trained[0]
    counted = None if first.counted is None else first.counted[-_MOST_SHOWN:]
    shown = encoder.marked(first._replace(tokens=first.tokens[-_MOST_SHOWN:], counted=counted))
    what = "the end of the first row" if len(first.tokens) > _MOST_SHOWN else "the first row"
    validated = f"; validating on {_counts(held_out)}" if len(held_out) else ""
    return (
        f"training on {_counts(trained)}{validated}\n"
        f"{what}, with the learned tokens in [[ ]]: {json.dumps(shown, ensure_ascii=False)}"
    )


def _counts(examples: Examples) -> str:
    rows, tokens, targets = examples.row_count(), int(examples.sizes().sum()), examples.target_count()
    return f"{rows:,} row{'s' * (rows != 1)} of {tokens:,} tokens, {targets:,} of them in the loss"
