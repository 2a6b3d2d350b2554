"""Carries what the trainer logs into the run's log."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from onward.api import Run
from onward.integrations.transformers.state import TIMES, Progress

_EVAL = "eval_"
_OF_THE_RUN = {"step", "epoch", "split", "event", "tested_step"}


class Logs:
    """Reads `state.log_history`, where every `trainer.log` ends."""

    def __init__(self, trainer: Any, run: Run, progress: Progress) -> None:
        self._trainer, self._run, self._progress = trainer, run, progress

    def pass_on(self, ranked: Mapping[str, Any] | None = None) -> None:
        """Logs the new entries.

        Args:
            ranked: The scores that the trainer has just got for choosing its best model. They are the split "val".
                Any other evaluation, such as a callback's, is "eval", and ranks nothing.
        """
        history, progress = self._trainer.state.log_history, self._progress
        entries, progress.logged = history[progress.logged :], len(history)
        scores: dict[str, Any] = {}
        for entry in entries:
            scores |= {name: value for name, value in entry.items() if name.startswith(_EVAL)}
            self._log("train", {name: value for name, value in entry.items() if not name.startswith(_EVAL)})
        scores |= ranked or {}
        self._log("eval" if ranked is None else "val", {name.removeprefix(_EVAL): scores[name] for name in scores})

    def _log(self, split: str, values: Mapping[str, Any]) -> None:
        numbers = {
            "lr" if name == "learning_rate" else name: float(value)
            for name, value in values.items()
            if _is_number(value) and name not in _OF_THE_RUN and not TIMES.fullmatch(name)
        }
        if numbers.keys() - {"num_input_tokens_seen"}:  # which every entry has
            self._run.log(split, **numbers)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
