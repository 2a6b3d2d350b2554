"""Keeps a long evaluation from costing the steps before it, when the job is ended in its course.

It is part of a step, so nothing can be saved until it is over. Its step is therefore begun from a checkpoint.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from onward.api import Run
from onward.integrations.transformers.logs import Logs
from onward.integrations.transformers.patching import assigned
from onward.integrations.transformers.state import Progress

LONG = 5.0  # seconds; a shorter one ends well within the 30 that SLURM and torchrun leave after their signal


class Evaluations:
    """Surrounds the loop's evaluations. The first of each start counts as long, since none has been timed."""

    def __init__(self, trainer: Any, run: Run, progress: Progress, logs: Logs) -> None:
        self._trainer, self._run, self._progress, self._logs = trainer, run, progress, logs
        self._seconds = math.inf

    def prepare_next_step(self) -> None:
        if self._seconds >= LONG and self._ends_next_step():
            self._run.save()

    def _ends_next_step(self) -> bool:
        args, state, progress = self._trainer.args, self._trainer.state, self._progress
        step = state.global_step + 1
        if args.eval_strategy == "steps":
            return bool(step >= state.max_steps or (step % state.eval_steps == 0 and step >= args.eval_delay))
        ends_epoch = 0 < progress.batches_in_epoch - progress.batches <= args.gradient_accumulation_steps
        return bool(args.eval_strategy == "epoch" and (ends_epoch or step >= state.max_steps))

    def evaluate(self, of_trainer: Callable[[], Any], *, is_ranked: bool) -> Any:
        """Logs the scores while the weights are those that were scored."""
        handler, began = self._trainer.callback_handler, time.monotonic()
        self._logs.pass_on()
        with assigned(handler, on_prediction_step=partial(self._after_batch, handler.on_prediction_step, began)):
            scores = of_trainer()
        self._seconds = time.monotonic() - began
        self._logs.pass_on(ranked=scores if is_ranked else None)
        return scores

    def _after_batch(self, tell_callbacks: Callable[..., Any], began: float, *arguments: Any, **named: Any) -> Any:
        if time.monotonic() - began >= LONG:
            self._run.allow_pause()
        return tell_callbacks(*arguments, **named)
