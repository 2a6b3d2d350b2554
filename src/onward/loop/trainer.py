"""The description of an experiment, and the things that can be done with it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from onward.base.clock import Clock
from onward.base.describe import described
from onward.base.durations import Duration
from onward.base.errors import UsageError
from onward.base.keep import Keep
from onward.base.ranking import Best
from onward.checkpoints.find import Found, Which, find_checkpoint
from onward.compute.compute import Compute, activated
from onward.compute.meta_model import initialise
from onward.core.settings import ChangedSettingsError
from onward.data.feed import Data
from onward.data.source import QUIET
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.predict import Predict, PredictFunction, PredictionJob, Predictions
from onward.evaluation.scoring import score_sets
from onward.evaluation.validate import Validate
from onward.loop.ending import Result
from onward.loop.experiment import Experiment, Sets, plan_for
from onward.loop.fit import fit
from onward.loop.handle import RunHandle
from onward.loop.hook import Hook
from onward.loop.load import at_checkpoint, whole_weights
from onward.loop.origin import Start
from onward.loop.start import FitOptions
from onward.loop.state import TrainerState
from onward.metrics.scorer import check_name
from onward.runs.folder import RunFolder
from onward.runs.locate import address_of, folder_to_train_in
from onward.runs.outputs import outputs_in
from onward.runs.records import RunInfo
from onward.runs.remembered import Remembered
from onward.step.objective import Objective
from onward.step.recovery import Rollback, Skip
from onward.writers.predictions import PredictionWriter, destination
from onward.writers.writer import Writer

if TYPE_CHECKING:
    from onward.tools.check import CheckReport


class Trainer(Experiment):
    """Trains a model in a run that resumes exactly after it is killed.

    The constructor only describes the experiment, and `fit` runs it. Any data may be given as a function that builds
    it, which is called only when that data is needed. Each argument can also be assigned before `fit`, as in
    `trainer.until = "30 epochs"`.

    Args:
        model: Any `nn.Module`. It is never wrapped, renamed or reparametrised.
        objective: An `Objective`: the training step and its optimizers. Several, in a dict, run in its order on the
            same batches, as a GAN needs.
        data: A DataLoader, a list of batches or any re-iterable; or a dict of sets, taken in turn each epoch.
        until: The length of training, such as "20 epochs", "2B tokens" or "100000 steps or 24 h".
        validate: A `Validate`, or a list of them, of which the first selects the best checkpoint.
        test: Data, a dict of sets, or a `Validate`, on which the best weights are scored at the end.
        predict: A `Predict`, or its function, which says how to run inference on unlabelled batches.
        hooks: Callbacks, such as `EMA` or `EarlyStop`, in any order.
        accumulate: Gradient accumulation: the number of batches in each optimizer step.
        seed: The random seed of the data order, augmentation and dropout, but not of the weights that the model was
            built with. None takes the run's stored seed, or torch's current one for a new run.
        log_every: The logging interval. Each line holds the means since the line before. A bare number counts steps.
        save_every: The interval between checkpoints. By default it is as short as is cheap, from 15 s to 5 min. One
            is also saved at each new best score and at the end.
        keep: How many of the best checkpoints to keep, "all", or a `Keep`. By default what the run has kept so far,
            or the best one.
        recover: What to do about NaN or infinity in a step: "raise" (the default), "skip" or a `Skip`, "rollback" or a
            `Rollback`.
        compute: A `Compute`, which sets the device, mixed precision, compilation and sharding.

    Attributes:
        derived: Settings that a recipe has worked out from its data, such as class names. The command line
            stores them with the run, and passes them to the recipe whenever the model is rebuilt.
        remembered: A dict of bytes by name, for what a function that builds data has drawn, such as a split. It holds
            the run's own entries by the time that function is called, and is stored with the run.
        free: The names of settings in your config, or of whole sections, that may change when the run resumes, since
            they do not change what is learnt.

    Example:
        >>> import torch
        >>> import onward
        >>> model = torch.nn.Linear(4, 3)
        >>> batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(5)]
        >>> objective = onward.Objective(onward.MultiClass(), torch.optim.AdamW(model.parameters()))
        >>> trainer = onward.Trainer(model, objective, batches, until="2 epochs", validate=onward.Validate(batches))
        >>> trainer.fit("runs/first").step
        10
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
        save_every: int | str | Duration | None = None,
        keep: int | str | Keep | None = None,
        recover: str | Skip | Rollback | None = None,
        compute: Compute | None = None,
    ) -> None:
        self.model = model
        self.objective = objective
        self.data = data
        self.until = until
        self.validate = validate
        self.test = test
        self._predict = predict
        self.hooks = hooks
        self.accumulate = accumulate
        self.seed = seed
        self.log_every = log_every
        self.save_every = save_every
        self.keep = keep
        self.recover = recover
        self.compute = compute
        self.derived: dict[str, Any] = {}
        self.remembered = Remembered()
        self.free = []
        self._fit_state = TrainerState()

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps the argument `predict` from hiding the method of that name."""
        super().__setattr__("_predict" if name == "predict" else name, value)

    def fit(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        writers: Sequence[Writer] = (),
        progress: bool = True,
        start_from: Start | None = None,
        strict: bool = True,
        fork_from: str | os.PathLike[str] | None = None,
        fork_step: int | None = None,
        accept_changes: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> Result:
        """Trains the model, or resumes from the run folder's newest checkpoint, and returns a `Result`.

        Afterwards the model holds the last weights. On SIGTERM, SIGINT, SIGHUP, SIGUSR1 or SIGUSR2, as at a preemption,
        it saves a checkpoint and exits the process; in a notebook it returns.

        Args:
            run_dir: The run folder, which may be a URL such as "s3://bucket/run". Without one, checkpoints and history
                stay in this trainer's memory.
            writers: More loggers, such as `WandB` or `MLflow`. A run folder gets metrics.jsonl and TensorBoard's files
                in any case.
            progress: Whether to show a progress bar, or lines where there is no terminal.
            start_from: For a new run only: a state dict, a file of weights, a folder of `save_pretrained`,
                another run's folder (its best checkpoint), or one of its checkpoint folders. Averages of the same
                name come along.
            strict: With False, `start_from` gives the keys that fit, and the rest is listed, as for a new head.
            fork_from: For a new run only: another run to go on from, with its whole state and its log. Settings such as
                the schedule and the limit may differ from that run's. It is only read, and may be running.
            fork_step: The step of `fork_from` to go on from, by default that of its newest checkpoint. One without
                a checkpoint is reached by a replay.
            accept_changes: Resume although the settings, the code or the data differ from those of the run so far.
            config: Your own hyperparameters, to be stored as config.yaml and compared on resuming.

        Example:
            >>> trainer.fit("runs/first").step
            10
            >>> trainer.until = "3 epochs"  # a higher limit extends the finished run
            >>> trainer.fit("runs/first").step
            15
        """
        state = self._fit_state
        if state.run is not None:
            raise UsageError("fit was called on a trainer that is fitting already")
        if not isinstance(writers, list | tuple) or not isinstance(config, Mapping | None):
            raise UsageError("fit takes its writers as a list, and its config as a dict, such as vars(arguments)")
        folder = state.memory if run_dir is None else folder_to_train_in(run_dir)
        current = state.is_current and state.folder is not None and state.folder.path == folder.path
        options = FitOptions(
            folder, writers, progress, accept_changes, config, current, start_from=start_from, strict=strict
        )
        if fork_from is not None:
            from onward.tools.fork import fork_into  # its replay is built on this class

            if start_from is not None or address_of(fork_from) == folder.address:
                raise UsageError("a fork needs a folder of its own, and takes its weights from fork_from alone")
            fork = partial(fork_into, self, fork_from, fork_step, config, progress)
            options = replace(options, fork=fork, fork_from=fork_from, fork_step=fork_step)
        elif fork_step is not None:
            raise UsageError("fork_step needs fork_from, the run that it is a step of")
        state.folder, state.is_current = folder, False
        try:
            result = fit(self, state, options)
        except ChangedSettingsError as error:
            has_stepped = any(change.setting == "code" for change in error.changes)  # which only a step can show
            state.is_current = current and not has_stepped
            raise
        state.is_current, state.best = True, result.best
        if run_dir is not None:
            state.memory = RunFolder()  # a later fit in memory starts from the model as it then stands
        return result

    def weights(self, checkpoint: Which = "best", *, average: bool | str | None = None) -> dict[str, Any]:
        """Returns the state dict of a checkpoint of the run that this trainer last fitted.

        It takes `checkpoint` and `average` as `load_weights` does, and also works for a run in memory.

        Example:
            >>> result = trainer.fit()
            >>> model.load_state_dict(trainer.weights("best"))
            <All keys matched successfully>
        """
        return whole_weights(self, _find(self._fit_state, None, checkpoint), average)

    def evaluate(
        self,
        data: Sets | Validate | None = None,
        *,
        tables: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> dict[str, float]:
        """Evaluates the model with its present weights, and returns the metrics by name. It changes nothing.

        The metrics of named sets have the set's name in front, as in "dev/wer".

        Args:
            data: Batches, a dict of named sets, or a `Validate`. By default the trainer's validation sets.
            tables: A folder in which each `Table` among the metrics is saved as CSV.
            overwrite: Replace files there, although onward has not written them for this run.

        Example:
            >>> sorted(trainer.evaluate(batches))
            ['accuracy', 'loss']
        """
        if data is None and not self.validations:
            raise UsageError("evaluate needs data, as this trainer has no validation set")
        scores: dict[str, float] = {}
        options = {"overwrite": overwrite, "beside_records": True}
        with nullcontext() if tables is None else outputs_in(tables, _run_of(self._fit_state), **options) as folder:
            for plan in self.validations if data is None else [plan_for(self, data)]:
                with evaluating(self, plan, "val") as evaluator:
                    for scored in score_sets(evaluator, self.clock, tables=folder):
                        scores |= scored.prefixed_values
        return scores

    def predict(
        self,
        data: Data | str | os.PathLike[str],
        out: str | os.PathLike[str] | None = None,
        *,
        writer: PredictionWriter | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoint: Which | None = None,
        average: bool | str | None = None,
        overwrite: bool = False,
    ) -> Predictions | None:
        """Runs inference, and gives the outputs for every sample once, in order, with its id. It changes nothing.

        Without `run_dir`, `checkpoint` and `average`, it uses the model's present weights.

        Args:
            data: Batches, a function that builds them, or a path for the `data` function of `Predict`.
            out: A file to stream the outputs to, which appears whole or not at all. Without one they are returned.
            writer: `writer(path, batches)`. By default it follows from the file's ending and the task.
            run_dir: The run to take weights from; by default the one that this trainer last fitted.
            checkpoint: "best", "last" or a step; by default the best, or the last if there is none.
            average: As in `load_weights`.
            overwrite: Replace `out`, although onward has not written it for this run.

        Example:
            >>> ids, probabilities = trainer.predict(batches)
            >>> probabilities.shape
            torch.Size([40, 3])
        """
        state, output = self._fit_state, None
        if out is not None:
            run = _run_of(state) if run_dir is None else _find(state, run_dir, checkpoint).info
            output = destination(out, data, run, overwrite=overwrite)
        job = PredictionJob(self._predict, self.objectives, data, output, writer)
        with (
            activated(self.compute, self.model) as runtime,
            chosen_weights(self, run_dir, checkpoint, average) as (clock, seed),
        ):
            return job.run(self.model, runtime, clock, seed)

    def check(self, *, ignore: Collection[str] = ()) -> CheckReport:
        """Makes a dry run of a few seconds, which leaves no trace, and reports what would spoil the real run.

        Print the `CheckReport` that it returns.

        Args:
            ignore: Kinds of findings that are intended, such as "leak".
        """
        from onward.tools.check import check  # it is built on this class

        return check(self, ignore=ignore)

    # What hooks read and call.

    @property
    def clock(self) -> Clock:
        """The `Clock` says how far the run has come, in steps, epochs, tokens and seconds."""
        return self._fit_state.clock_now(self)

    @property
    def step(self) -> int:
        """This is the number of optimizer steps that are complete."""
        return self.clock.step

    @property
    def epoch(self) -> int:
        """This is the number of epochs that are complete."""
        return self.clock.epoch

    @property
    def epoch_ended(self) -> bool:
        """This is true if the last step completed an epoch."""
        return self.clock.epoch_ended

    @property
    def best(self) -> Best | None:
        """This is the best validation so far, or None before there is one."""
        state = self._fit_state
        return state.run.ranking.best if state.run else state.best

    def stop(self, reason: str) -> None:
        """Ends the run for good after this step, which is still validated, saved and tested. Call it from a hook."""
        handle_of(self).stop(str(reason) or "stopped")

    def save(self) -> None:
        """Gives this step a checkpoint, which is kept whatever `keep` says. It is made once the step is complete.

        For example, a hook's `after_step` may say `if trainer.step in (1000, 4000): trainer.save()`.
        """
        handle_of(self).save()

    def log(self, name: str, value: Any) -> None:
        """Adds a scalar or media to the training log, from a hook. Scalars are averaged over the logging interval."""
        check_name(name)
        handle_of(self).log(name, value)

    def inform(self, text: str) -> None:
        """Prints a message above the progress bar, and adds it to log.txt. Call it from a hook."""
        handle_of(self).inform(text)

    def event(self, name: str, /, **values: Any) -> None:
        """Writes a line of its own to the log at once, with the split "event". Call it from a hook."""
        for key in values.keys() & {"step", "epoch", "split", "event"}:
            check_name(key)
        handle_of(self).event(name, {key: _plain(value) for key, value in values.items()})


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    return value if isinstance(value, float) else described(value)


def handle_of(trainer: Trainer) -> RunHandle:
    """Gives a built-in hook its way to the run."""
    if trainer._fit_state.run is None:
        raise UsageError("this works only during fit, from a hook or a review")
    return trainer._fit_state.run


@contextmanager
def evaluating(trainer: Trainer, plan: Validate, single: str) -> Iterator[Evaluator]:
    """Gives an evaluator that no run knows of. One set on its own is called `single`."""
    with activated(trainer.compute, trainer.model) as runtime, trainer._fit_state.evaluating():
        seed = trainer._fit_state.seed_now(trainer)
        initialise(trainer.model, seed)
        with closing(Evaluator(plan, single, trainer.model, trainer.objectives, runtime, seed, QUIET)) as evaluator:
            yield evaluator


@contextmanager
def chosen_weights(
    trainer: Trainer, run_dir: str | os.PathLike[str] | None, checkpoint: Which | None, average: bool | str | None
) -> Iterator[tuple[Clock, int]]:
    """Gives the clock and the seed that go with the weights. With nothing chosen, the model stays as it stands."""
    seed = trainer._fit_state.seed_now(trainer)
    if run_dir is None and checkpoint is None and not average:
        initialise(trainer.model, seed)
        with trainer._fit_state.evaluating():
            yield trainer.clock, seed
        return
    found = _find(trainer._fit_state, run_dir, checkpoint)
    with at_checkpoint(trainer, found, average) as clock:
        yield clock, found.seed(seed)


def _run_of(state: TrainerState) -> RunInfo | None:
    """Gives the stored run that the trainer's weights are of. One in memory is new each time that its script runs."""
    folder = state.folder
    return state.restored if folder is None or folder.path is None else folder.written or folder.info()


def _find(state: TrainerState, run_dir: str | os.PathLike[str] | None, checkpoint: Which | None) -> Found:
    """Finds a checkpoint; without `run_dir`, in the run of the last fit."""
    if state.run is not None:
        state.run.wait_for_save()
    if run_dir is None and state.folder is not None:
        run_dir = state.folder.path if state.run else state.folder.address  # a bucket may lag behind a run
    return find_checkpoint(state.memory if run_dir is None else run_dir, checkpoint)
