"""The description of an experiment, and the things that can be done with it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from onward.compute.compute import Compute
from onward.core.clock import Clock
from onward.core.describe import described
from onward.core.durations import Duration, Percent, Steps, duration, interval
from onward.core.errors import UsageError, whole_number
from onward.core.ranking import Best
from onward.core.settings import declared_for
from onward.data.feed import Data
from onward.evaluation.predict import Predict, PredictFunction, Predictions, as_predict, predict
from onward.evaluation.scoring import Sets, evaluate
from onward.evaluation.validate import Validate
from onward.loop.ending import Result
from onward.loop.first_weights import Start
from onward.loop.fit import fit
from onward.loop.hook import Hook, Hooks
from onward.loop.keep import Keep, as_keep
from onward.loop.load import whole_weights
from onward.loop.loop import Run
from onward.loop.past import Past
from onward.loop.resume import ChangedSettingsError
from onward.loop.start import Request
from onward.metrics.scorer import check_name
from onward.step.objective import Objective
from onward.step.recovery import Rollback, Skip, as_recovery
from onward.store.folder import MemoryFolder, RunFolder
from onward.writers.predictions import PredictionWriter
from onward.writers.writer import Writer

if TYPE_CHECKING:
    from onward.tools.check import CheckReport

_READ_AT_THE_START = {
    "model",
    "objectives",
    "data",
    "validate",
    "test",
    "hooks",
    "accumulate",
    "seed",
    "recover",
    "compute",
}


class Trainer:
    """Describes an experiment; `fit` runs it.

    Any data may be given as a function that builds it, which is called only when that data is needed.

    Args:
        model: Any module. It is never wrapped, renamed or reparametrised.
        objective: What is minimised. Several, in a dict, run in its order on the same batches.
        data: A DataLoader, a list of batches or any re-iterable; or a dict of sets, taken in turn each epoch.
        until: The limit, such as "20 epochs" or "100000 steps or 24 h".
        validate: A `Validate`, or a list of them, of which the first selects the best checkpoint.
        test: Data, a dict of sets, or a `Validate`, on which the best weights are scored at the end.
        predict: How to get outputs from unlabelled batches.
        hooks: Methods and rules, in any order.
        accumulate: Batches to a step.
        seed: Of the data order, augmentation and dropout. None takes the run's stored seed, or torch's
            current one for a new run.
        log_every: The length of a log window. A bare number counts steps.
        save_every: When to save, beside at each new best and at the end.
        keep: How many of the best checkpoints to keep, "all", or a `Keep`.
        recover: What to do about a non-finite step: "raise", "skip" or a `Skip`, "rollback" or a `Rollback`.
        compute: The device and the precision.

    Attributes:
        derived: Settings that a recipe has worked out from its data, such as class names. The command line
            stores them with the run, and passes them to the recipe whenever the model is rebuilt.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective | Mapping[str, Objective],
        data: Sets,
        *,
        until: str | Duration,
        validate: Validate | Sequence[Validate] | None = None,
        test: Sets | Validate | None = None,
        predict: Predict | PredictFunction | None = None,
        hooks: Sequence[Hook] = (),
        accumulate: int = 1,
        seed: int | None = None,
        log_every: int | str | Duration = "50 steps",
        save_every: int | str | Duration = "5 min",
        keep: int | str | Keep = 1,
        recover: str | Skip | Rollback | None = None,
        compute: Compute | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not of type {type(model).__name__}")
        self.model, self.data, self.test = model, data, test
        self.objectives = _objectives(objective)
        self.until = until
        self.validate = validate
        if not isinstance(hooks, list | tuple):
            raise UsageError(f"hooks must be a list, not of type {type(hooks).__name__}")
        self.hooks = list(hooks)
        Hooks(self.hooks)  # refuses what is wrong with them now, rather than in fit
        self.accumulate = whole_number("accumulate", accumulate)
        self.seed = None if seed is None else whole_number("seed", seed, least=0)
        self.log_every, self.save_every = log_every, save_every
        self.keep, self.recover = as_keep(keep), as_recovery(recover)
        if not isinstance(compute, Compute | None):
            raise UsageError(f"compute must be onward.Compute(device=..., precision=...), not {compute!r}")
        self.compute = compute or Compute()
        self.derived: dict[str, Any] = {}
        self._predict = as_predict(predict)
        self._run: Run | None = None
        first_optimizer = next(iter(next(iter(self.objectives.values())).optimizers.values()))
        self._past = Past(declared_for(first_optimizer), Clock(horizon=self.until))

    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment that would have no effect is refused."""
        if name == "objective" and type(self) is Trainer:
            raise UsageError("a trainer's objective cannot be replaced; make another Trainer")
        if name in _READ_AT_THE_START and vars(self).get("_run") is not None:
            raise UsageError(
                f"trainer.{name} cannot be replaced during fit; let the data follow set_epoch, let the review follow "
                "ctx, or use Anneal"
            )
        super().__setattr__(name, value)

    @property
    def until(self) -> Duration:
        """The limit. Raise it and call `fit` again to go on."""
        return self._until

    @until.setter
    def until(self, limit: str | Duration) -> None:
        parsed = duration(limit, "until")
        if any(isinstance(span, Percent) for span in parsed.spans()):
            raise UsageError(f"until is '{parsed}', but a run cannot be a share of itself; give steps, epochs or time")
        self._until = parsed

    @property
    def log_every(self) -> Duration:
        return self._log_every

    @log_every.setter
    def log_every(self, every: int | str | Duration) -> None:
        self._log_every = interval(Steps(every) if isinstance(every, int) else every, "log_every")

    @property
    def save_every(self) -> Duration:
        return self._save_every

    @save_every.setter
    def save_every(self, every: int | str | Duration) -> None:
        self._save_every = interval(Steps(every) if isinstance(every, int) else every, "save_every")

    @property
    def validate(self) -> list[Validate]:
        return self.validations

    @validate.setter
    def validate(self, given: Validate | Sequence[Validate] | None) -> None:
        self.validations = _validations(given)

    def fit(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        writers: Sequence[Writer] = (),
        progress: bool = True,
        start_from: Start | None = None,
        accept_changes: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> Result:
        """Trains, or resumes. Afterwards the model holds the last weights.

        On SIGTERM, SIGINT, SIGUSR1 or SIGUSR2 it saves and exits the process; in a notebook it returns.

        Args:
            run_dir: The run folder. Without one, checkpoints and history stay in this trainer's memory.
            writers: More trackers to send the records to.
            progress: Whether to show a bar, or lines where there is no terminal.
            start_from: For a new run only: a state dict, a file of weights, another run's folder (its best
                checkpoint), or one of its checkpoint folders. Averages of the same name come along.
            accept_changes: Go on although settings, such as the rate, differ from those of the run so far.
            config: Your own settings, to be stored as config.yaml and compared on resuming.
        """
        if self._run is not None:
            raise UsageError("fit was called on a trainer that is fitting already")
        if not isinstance(writers, list | tuple) or not isinstance(config, Mapping | None):
            raise UsageError("fit takes its writers as a list, and its config as a dict, such as vars(arguments)")
        past = self._past
        folder = past.memory if run_dir is None else RunFolder(run_dir)
        current = past.is_current and past.folder is not None and past.folder.path == folder.path
        past.folder, past.is_current = folder, False
        try:
            result = fit(self, Request(folder, writers, progress, start_from, accept_changes, config, current))
        except ChangedSettingsError:
            past.is_current = current  # nothing was touched
            raise
        past.is_current, past.best = True, result.best
        if run_dir is not None:
            past.memory = MemoryFolder()  # a later fit in memory starts from the model as it then stands
        return result

    def weights(self, checkpoint: str | int = "best", *, average: bool | str | None = None) -> dict[str, Any]:
        """What `load_weights` gives, for the run that this trainer last fitted, also if that is in memory."""
        return whole_weights(self, checkpoint, average)

    def evaluate(
        self, data: Sets | Validate | None = None, *, tables: str | os.PathLike[str] | None = None
    ) -> dict[str, float]:
        """Scores the model as it stands, on `data` or else on the validation sets. It changes nothing.

        The metrics of named sets have the set's name in front, as in "dev/wer". Each `Table` that they
        give is saved as CSV in the folder `tables`.
        """
        return evaluate(self, data, None if tables is None else Path(tables))

    def predict(
        self,
        data: Data | str | os.PathLike[str],
        out: str | os.PathLike[str] | None = None,
        *,
        writer: PredictionWriter | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoint: str | int | None = None,
        average: bool | str | None = None,
    ) -> Predictions | None:
        """Outputs for every sample once, in order, with its id. It changes nothing.

        Without `run_dir`, `checkpoint` and `average`, it uses the model as it stands.

        Args:
            data: Batches, a function that builds them, or a path for the `data` function of `Predict`.
            out: A file to stream them to, which appears whole or not at all. Without one they are returned.
            writer: `writer(path, batches)`. By default it follows from the file's ending and the task.
            run_dir: The run to take weights from; by default the one that this trainer last fitted.
            checkpoint: "best", "last" or a step; by default the best, or the last if there is none.
            average: As in `load_weights`.
        """
        return predict(self, data, out, writer=writer, run_dir=run_dir, checkpoint=checkpoint, average=average)

    def check(self, *, ignore: Collection[str] = ()) -> CheckReport:
        """Rehearses the run in a few seconds, leaving no trace, and reports what would spoil it. Print the result.

        Args:
            ignore: Kinds of findings that are meant, such as "leak".
        """
        from onward.tools.check import check  # it is built on this class

        return check(self, ignore=ignore)

    # What hooks read and call.

    @property
    def clock(self) -> Clock:
        return self._run.clock if self._run else self._past.clock

    @property
    def step(self) -> int:
        """Completed steps."""
        return self.clock.step

    @property
    def epoch(self) -> int:
        """Completed epochs."""
        return self.clock.epoch

    @property
    def epoch_ended(self) -> bool:
        """Whether the last step completed an epoch."""
        return self.clock.epoch_ended

    @property
    def best(self) -> Best | None:
        """The best validation so far."""
        return self._run.validator.ranking.best if self._run else self._past.best

    def stop(self, reason: str) -> None:
        """Ends the run after this step, for good: it is validated, saved and tested."""
        active_run(self).stop(str(reason) or "stopped")

    def log(self, name: str, value: Any) -> None:
        """Adds a scalar or media to the current training line. Scalars are averaged over the calls."""
        check_name(name)
        run = active_run(self)
        run.windows[run.stream.split].add(name, value, 1)

    def event(self, name: str, /, **values: Any) -> None:
        """Writes a line with the split "event" at once."""
        for key in values.keys() & {"step", "epoch", "split", "event"}:
            check_name(key)
        active_run(self).event(name, {key: _plain(value) for key, value in values.items()})


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    return value if isinstance(value, float) else described(value)


def active_run(trainer: Trainer) -> Run:
    """The built-in hooks' way into the loop."""
    if trainer._run is None:
        raise UsageError("this works only during fit, from a hook or a review")
    return trainer._run


def _objectives(given: Any) -> dict[str, Objective]:
    named = dict(given) if isinstance(given, Mapping) else {"": given}
    if not named or not all(isinstance(each, Objective) for each in named.values()):
        raise UsageError(f"the objective must be Objective(review, optimizer), or a dict of them, not {given!r}")
    for name in named if isinstance(given, Mapping) else ():
        check_name(name, "objective")
    return named


def _validations(given: Any) -> list[Validate]:
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Validate) for each in listed):
        raise UsageError("validate must be onward.Validate(data, ...), or a list of them")
    return listed
