"""What a module and its callbacks find as `trainer`: Lightning's own, whose loops onward runs in their place."""

import logging
import math
import os
import warnings
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from onward.api import Compute, Duration, Epochs, Steps, Trainer, UsageError
from onward.integrations.lightning.default_logger import DefaultLogger
from onward.integrations.lightning.logs import AnyMetric, Results
from onward.integrations.lightning.methods import lightning_part, overrides
from onward.integrations.lightning.strategy import Strategy

_NEW_STAGE = "end the run there, and begin another with fit(start_from=...)"
_INSTEAD_OF_ASSIGNING = {
    "accumulate_grad_batches": f"give accumulate=; for a change on the way, {_NEW_STAGE}",
    "gradient_clip_val": "give clip=, or call self.clip_gradients in configure_gradient_clipping",
    "optimizers": f"return all from configure_optimizers and choose by manual optimization, or {_NEW_STAGE}",
    "lr_scheduler_configs": f"chain the schedulers with SequentialLR, or {_NEW_STAGE}",
}
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", None: "32-true"}
_ANY_METRIC = AnyMetric()
_FOR_WORKERS = ("current_epoch", "global_step", "global_rank", "world_size", "training", "validating", "testing")
_FUNCTIONS = {"train": "fit", "sanity_check": "fit", "validate": "fit", "test": "test", "predict": "predict"}


@cache
def _mixed(ours: type, lightnings: type) -> Any:
    return type(lightnings.__name__, (ours, lightnings), {"__module__": ours.__module__})


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float | str) and isinstance(new, int | float | str) and old == new)


def facade_for(module: Any, datamodule: Any, compute: Compute, callbacks: Any, logger: Any) -> "TrainerFacade":
    """Builds the trainer of the module's own Lightning. Without a `logger` it gets the run's log, and False is none."""
    package, results = lightning_part(module, "core.module").pl, Results()
    strategy = _mixed(Strategy, package.strategies.SingleDeviceStrategy)()
    strategy.global_rank, strategy.world_size = compute.rank, compute.processes
    if compute.processes > 1:
        strategy.local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    package.utilities.rank_zero_only.rank = compute.rank
    callbacks = [callbacks] if isinstance(callbacks, package.Callback) else list(callbacks or ())
    for callback in callbacks:
        if not isinstance(callback, package.Callback):
            raise UsageError(f"{callback!r:.80} is no instance of {package.__name__}.Callback; onward's go in hooks=")
    level = logging.root.manager.disable
    logging.disable(logging.INFO)  # it tells of devices that are not its to choose
    try:
        with warnings.catch_warnings(action="ignore"):
            facade: TrainerFacade = _mixed(TrainerFacade, package.Trainer)(
                accelerator="cpu",
                strategy=strategy,
                plugins=[lightning_part(module, "plugins.environments").LightningEnvironment()],
                callbacks=callbacks,
                logger=DefaultLogger(results) if logger is None or logger is True else logger,
                num_sanity_val_steps=1,
                enable_model_summary=False,
                enable_checkpointing=any(isinstance(given, package.callbacks.Checkpoint) for given in callbacks),
                enable_progress_bar=any(isinstance(given, package.callbacks.ProgressBar) for given in callbacks),
            )
    finally:
        logging.disable(level)
    facade.precision_plugin.precision = _PRECISIONS[compute.precision]
    facade.connect(module, datamodule, results)
    return facade


class TrainerFacade:
    """Is mixed into Lightning's `Trainer`. The adapter keeps its counters true, and has it call the hooks.

    Attributes:
        run: onward's trainer, while it is fitting.
        plans_ahead: Whether the module has asked how long the run is.
        guards_sanity_check: Whether it has read `sanity_checking` during that check, and so may log less there.
        load_training_data: Builds the training loader, and sets `training_batches`. None once that is done.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    # Beside `should_stop`, these are the adapter's own. An assignment to any other would change nothing in the run.
    _variables = frozenset({
        *("should_stop", "run", "until", "steps_in_epoch", "has_validated", "plans_ahead", "guards_sanity_check"),
        *("load_training_data", "training_batches", "callback_metrics", "_loggers", "_default_root_dir"),
        *("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders"),
    })  # fmt: skip
    _is_built = False
    run: Trainer | None = None
    until: Any = None
    steps_in_epoch = 0
    has_validated = plans_ahead = guards_sanity_check = should_stop = False
    load_training_data: Callable[[], None] | None = None
    training_batches: float = math.inf
    # These hide properties that read Lightning's loops.
    _results: Results = Results()
    callback_metrics: dict[str, Tensor] = {}  # noqa: RUF012
    train_dataloader: Any = None
    val_dataloaders: Any = None
    test_dataloaders: Any = None
    predict_dataloaders: Any = None

    def connect(self, module: Any, datamodule: Any, results: Results) -> None:
        calls, states = lightning_part(module, "trainer.call"), lightning_part(module, "trainer.states")
        self.call_callbacks, self.call_module = calls._call_callback_hooks, calls._call_lightning_module_hook
        self._states = {stage: (states.RunningStage(stage), states.TrainerFn(fn)) for stage, fn in _FUNCTIONS.items()}
        self._results, self.callback_metrics, self.epoch_loop = results, {}, self.fit_loop.epoch_loop
        self.state.status = states.TrainerStatus.RUNNING
        self.fit_loop.setup_data = self.need_training_data
        self.enter("train")
        self.strategy.connect(module)
        self._data_connector.attach_data(module, datamodule=datamodule)
        self._callback_connector._attach_model_callbacks()
        self._callback_connector._attach_model_logging_functions()
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._variables and self._is_built and not _is_same(getattr(self, name, self), value):
            raise self.unchangeable(name)
        if name in self._variables or not self._is_built:
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a loader's worker, which reaches the trainer through a data module, where the run stands."""
        return SimpleNamespace, (), {name: getattr(self, name) for name in _FOR_WORKERS}

    def unchangeable(self, name: str) -> UsageError:
        cure = _INSTEAD_OF_ASSIGNING.get(name, "give settings to from_lightning, and keep other values on the module")
        return UsageError(f"from_lightning cannot honour a change to self.trainer.{name}; {cure}")

    def fixed_parts(self) -> dict[str, list[Any]]:
        """Lists what could be changed in place or in a loop, where no assignment to the trainer tells of it."""
        loop, strategy = self.fit_loop, self.strategy
        return {
            "optimizers": [*strategy.optimizers, *strategy._lightning_optimizers],
            "lr_scheduler_configs": [config.scheduler for config in strategy.lr_scheduler_configs],
            "callbacks": list(self.callbacks),
            "fit_loop": [
                *(loop.max_epochs, loop.min_epochs, loop.max_steps, loop.min_steps),
                *(loop.max_batches, loop._combined_loader, loop._skip_backward),
            ],
        }

    def fit(self, *_: Any, **__: Any) -> None:
        raise UsageError("from_lightning cannot run a loop of self.trainer; use the trainer that it has returned")

    validate = test = predict = fit

    def attach(self) -> None:
        self.lightning_module.trainer, self.lightning_module._metric_attributes = self, _ANY_METRIC
        if self.datamodule is not None:
            self.datamodule.trainer = self

    def call(self, hook: str, *arguments: Any) -> Any:
        """Calls a hook of the callbacks, and then the module's."""
        if self.callbacks:
            self.call_callbacks(self, hook, *arguments)
        return self.call_module(self, hook, *arguments)

    def enter(self, stage: str, *, aside: bool = False) -> None:
        """Sets the stage. A validation `aside` is not one of fitting, so no callback stops or saves by it."""
        self.state.stage, function = self._states[stage]
        self.state.fn = type(function)("validate") if aside else function

    def need_training_data(self) -> None:
        if self.load_training_data is not None:
            load, self.load_training_data = self.load_training_data, None
            load()

    def data_hook(self, name: str) -> Any:
        """Returns the user's method of that name, or None. The data module's comes first."""
        holders = (self.datamodule, self.lightning_module)
        return next(
            (getattr(holder, name) for holder in holders if holder is not None and overrides(holder, name)), None
        )

    # Where the run stands.

    def follow(self, until: Duration, accumulate: int, log_every: Any, validate_every: Any) -> None:
        """Gives it onward's settings under its own names. One that it has no word for keeps its default."""
        if self.until and (self.fit_loop.max_epochs, self.fit_loop.max_steps) != self._limits():
            raise self.unchangeable("fit_loop")
        self.until, epochs = until, _least(validate_every, Epochs)
        self.fit_loop.max_epochs, self.epoch_loop.max_steps = self._limits()
        settings: dict[str, Any] = {"log_every_n_steps": _least(log_every, Steps, 50)}
        if validate_every is not None and validate_every == Epochs(max(epochs, 1)):
            settings |= {"check_val_every_n_epoch": epochs, "val_check_interval": 1.0}
        elif validate_every is not None:
            batches = _least(validate_every, Steps, 1) * accumulate
            settings |= {"check_val_every_n_epoch": None, "val_check_interval": batches}
        vars(self).update(settings, accumulate_grad_batches=accumulate)

    def _limits(self) -> tuple[int, int]:
        return _least(self.until, Epochs), _least(self.until, Steps)

    def counters(self) -> list[Any]:
        loop = self.epoch_loop
        steps = loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress
        return [self.fit_loop.epoch_progress, loop.batch_progress, loop.val_loop.batch_progress, *steps]

    def set_epoch(self, epoch: int) -> None:
        self.fit_loop.epoch_progress.current.completed = epoch

    def set_global_step(self, step: int) -> None:
        loop = self.epoch_loop
        if self.lightning_module.automatic_optimization:
            total = loop.automatic_optimization.optim_progress.optimizer.step.total
        else:
            total = loop.manual_optimization.optim_step_progress.total
        total.ready = total.completed = step

    @property
    def batches_done(self) -> int:
        """The number of batches that this process has begun in this epoch."""
        done: int = self.epoch_loop.batch_progress.current.ready
        return done

    @property
    def has_loggers(self) -> bool:
        """Whether there is a logger beside the run's own log, which has all of `self.log` anyway."""
        return bool(self._loggers) and not isinstance(self._loggers[0], DefaultLogger)

    def send(self, values: dict[str, Any], step: int | None = None) -> None:
        """Has Lightning give a row to the loggers."""
        if self.has_loggers:
            self._logger_connector.log_metrics(values, step)

    # What modules and callbacks read.

    num_devices = property(lambda self: self.world_size)  # on one node, since modules multiply the two
    logged_metrics = property(lambda self: self.callback_metrics)

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: value.item() for name, value in self.callback_metrics.items() if name in self._results.in_bar}

    @property
    def sanity_checking(self) -> bool:
        checking = self.state.stage is self._states["sanity_check"][0]
        self.guards_sanity_check |= checking
        return checking

    @property
    def max_epochs(self) -> int:
        self.plans_ahead = True
        return _least(self.until, Epochs)

    @property
    def max_steps(self) -> int:
        self.plans_ahead = True
        return _least(self.until, Steps)

    @property
    def num_training_batches(self) -> float:
        """The batches of one process in an epoch, or infinity if the data has no length."""
        self.need_training_data()
        return self.share_of(self.training_batches)

    def share_of(self, batches: float) -> float:
        return batches if batches == math.inf else math.ceil(batches / self.strategy.world_size)

    @property
    def estimated_stepping_batches(self) -> int:
        self.plans_ahead = True
        self.need_training_data()
        limits = [math.ceil(span.amount) for span in self.until.spans() if type(span) is Steps]
        if self.training_batches < math.inf:
            in_epoch = math.ceil(self.num_training_batches / self.accumulate_grad_batches)
            limits += [math.ceil(span.amount * in_epoch) for span in self.until.spans() if type(span) is Epochs]
        if not limits:
            raise UsageError(
                f"estimated_stepping_batches cannot be known of a run until {self.until}; give the limit in steps, "
                "or in epochs of data with a length"
            )
        return min(limits)


def _least(duration: Duration | None, unit: type, default: int = -1) -> int:
    spans = () if duration is None else duration.spans()
    return min((math.ceil(span.amount) for span in spans if type(span) is unit), default=default)
