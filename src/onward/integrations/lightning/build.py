"""`from_lightning`, and the trainer that it returns."""

import inspect
import os
import warnings
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from onward.api import (
    Duration,
    Objective,
    OnwardWarning,
    Predictions,
    Result,
    Stepped,
    Trainer,
    UsageError,
    Validate,
)
from onward.extras import keeps_warnings
from onward.integrations.lightning import loaders
from onward.integrations.lightning.callbacks import Callbacks, unwrapped
from onward.integrations.lightning.default_logger import WANDB_ONLY, DefaultLogger, Experiment
from onward.integrations.lightning.evaluation import Evaluation, Prediction
from onward.integrations.lightning.facade import facade_for
from onward.integrations.lightning.logs import logged_name
from onward.integrations.lightning.methods import attributes_in, is_a, overrides, refuse_what_is_not_honoured
from onward.integrations.lightning.outputs import Outputs
from onward.integrations.lightning.stages import Stages
from onward.integrations.lightning.state import ModuleState
from onward.integrations.lightning.training import Training, updates_itself
from onward.objects.clues import attributes_used
from onward.objects.user_code import UserCode

_IN_ONWARD = {
    "max_epochs": 'until="N epochs"',
    "max_steps": 'until="N steps"',
    "max_time": 'until="N h"',
    "accumulate_grad_batches": "accumulate",
    "gradient_clip_val": "clip",
    "val_check_interval": 'validate_every="N steps"',
    "check_val_every_n_epoch": 'validate_every="N epochs"',
    "log_every_n_steps": "log_every",
    "default_root_dir": "fit(run_dir)",
    "ckpt_path": "fit(run_dir), which resumes, or fit(start_from=...)",
    **dict.fromkeys(("accelerator", "devices", "precision", "strategy"), "compute=onward.Compute(...)"),
}
_MADE_HERE = {"self", "model", "objective", "data", "validate", "predict"}


@keeps_warnings
def from_lightning(
    module: Any,
    train: Any = None,
    val: Any = None,
    *,
    datamodule: Any = None,
    until: str | Duration,
    callbacks: Any = None,
    logger: Any = None,
    **options: Any,
) -> Trainer:
    """Returns a `Trainer` for an unchanged LightningModule, which gets exact resuming, a run folder and onward's hooks.

    It calls `prepare_data`, `setup` and `configure_optimizers` now. What it cannot honour is refused by name.

    Example:
        trainer = onward.from_lightning(module, train_loader, val_loader, until="20 epochs", monitor="val_loss")
        trainer.fit("runs/first")

    Args:
        module: A LightningModule of `lightning.pytorch` or `pytorch_lightning`.
        train: The training data; by default from the `train_dataloader` of the data module, or else of the module.
        val: The validation data; by default likewise from `val_dataloader`.
        datamodule: A LightningDataModule.
        until: The limit, such as "20 epochs".
        callbacks: Lightning's callbacks. They are called as there, and their state is saved.
        logger: One of Lightning's loggers, or a list of them. By default `self.logger` writes to the run's own log.
        options: `monitor` is the logged name that ranks checkpoints, and `mode` its direction; by default those of a
            `ModelCheckpoint`. `validate_every` is an interval, and `clip` the largest gradient norm. All others are
            those of `Trainer`, such as `test`, `hooks`, `accumulate`, `seed` and `compute`.
    """
    if datamodule is None and hasattr(train, "train_dataloader"):  # as in Lightning's fit(module, datamodule)
        train, datamodule = None, train
    refuse_what_is_not_honoured(module, datamodule)
    known = inspect.signature(Trainer.__init__).parameters.keys() - _MADE_HERE
    for name in sorted(options.keys() - known - {"monitor", "mode", "validate_every", "clip"}):
        advice = f"; use {_IN_ONWARD[name]}" if name in _IN_ONWARD else ""
        raise UsageError(f"from_lightning has no option {name!r}{advice}")
    return LightningTrainer(module, datamodule, train, val, until, options | {"callbacks": callbacks, "logger": logger})


class LightningTrainer(Trainer):
    """Adds the methods that Lightning calls around `fit`, `evaluate` and `predict`."""

    def __init__(self, module: Any, datamodule: Any, train: Any, val: Any, until: Any, options: dict[str, Any]) -> None:
        monitor, mode, clip = (options.pop(name, None) for name in ("monitor", "mode", "clip"))
        every, test = options.pop("validate_every", "1 epoch"), options.pop("test", None)
        # Assigning these checks and converts them, and the module may ask for them before `Trainer.__init__` runs.
        self.until, self.accumulate, self.compute = until, options.get("accumulate", 1), options.get("compute")
        self.log_every = options.pop("log_every", "50 steps or 1 epoch")
        self._facade = facade = facade_for(
            module, datamodule, self.compute, options.pop("callbacks"), options.pop("logger")
        )
        vars(facade).update(gradient_clip_val=clip)
        if val is not None:  # a callback's `setup` may ask whether there is any
            facade.epoch_loop.val_loop._data_source.instance = val
        facade.follow(self.until, self.accumulate, self.log_every, Validate([], every=every).every)
        self._callbacks = callbacks = Callbacks(facade, self.compute)
        self._state_of_fit: Any = None
        self._outputs = outputs = Outputs(facade, callbacks, self._own_run)
        self._stages = Stages([holder for holder in (datamodule, callbacks, module) if holder is not None])
        self._prepare_module()
        facade.load_training_data = partial(self._load_training_data, train)
        facade.strategy.setup_optimizers(facade)
        if not facade.optimizers or is_a(facade.optimizers[0], "_MockOptimizer"):
            raise UsageError("configure_optimizers gave nothing; from_lightning needs an optimizer")
        if early := self._loaders_need_start():
            facade.call_module(facade, "on_fit_start")
        facade.need_training_data()

        transfer, state = loaders.Transfer(facade), ModuleState(facade, callbacks, outputs)
        state.started_early, self._state = early, state
        self._evaluation = evaluation = Evaluation(facade, callbacks, outputs, state, transfer)
        self._training = Training(facade, callbacks, outputs, state, transfer, evaluation.note_modes, self._after_test)
        self._prediction = Prediction(facade, evaluation, transfer)
        ranking = {"monitor": monitor, "mode": mode} if monitor else self._ranking_of_callbacks(mode)
        ranking["monitor"] = ranking["monitor"] and logged_name(ranking["monitor"], "val")
        validate = self._validation(val, every=every, **ranking)
        if monitor and validate is None:
            raise UsageError(f"monitor={monitor!r} needs validation data and a validation_step")
        compute = replace(self.compute, move=loaders.left_in_place) if transfer.moves else self.compute
        given: dict[str, Any] = options | {"compute": compute, "log_every": self.log_every}
        super().__init__(
            module,
            self._objective(clip),
            self._batches,
            until=until,
            validate=validate,
            test=self._test(test),
            predict=self._prediction,
            **given,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps the module's own hook in whatever list of hooks is assigned."""
        if name == "hooks" and isinstance(value, list | tuple) and not any(hook is self._training for hook in value):
            value = [self._training, *value]
        super().__setattr__(name, value)

    def _holders(self) -> list[Any]:
        return [holder for holder in (self._facade.datamodule, self._facade.lightning_module) if holder is not None]

    def _own_run(self) -> Any:
        """Gives the handle of the run that `fit` is at. A tool, such as a fork's replay, works with another state."""
        return self._fit_state.run if self._fit_state is self._state_of_fit else None

    def _ranking_of_callbacks(self, mode: str | None) -> dict[str, Any]:
        """Takes the monitor of the first ModelCheckpoint that has one."""
        for saver in unwrapped(self._facade.callbacks, "ModelCheckpoint"):
            if saver.monitor is not None:
                self._evaluation.monitor = saver.monitor, partial(self._monitored_by, saver)
                return {"monitor": saver.monitor, "mode": mode or saver.mode}
        return {"monitor": None, "mode": mode}

    def _monitored_by(self, saver: Any, name: str) -> Any:
        """Gives a value that validation has not logged: one of training, or the saver's own, such as "step"."""
        value = self._training.logs.value_of(name)
        if value is None and name not in self._facade.callback_metrics:
            restore = self._state.remember()  # a saver that smooths its score would count this call
            with suppress(KeyError):  # it may work the value out from one that is still to be logged
                value = saver._monitor_candidates(self._facade)[name]
            restore()
        return value

    def _loaders_need_start(self) -> bool:
        """Tells whether a loader that is still to be built reads an attribute that `on_fit_start` assigns."""
        code = UserCode(self._holders())
        _, assigned = attributes_used(type(self._facade.lightning_module), "on_fit_start", code)
        methods = ["val_dataloader"] + ["train_dataloader"] * (self._facade.load_training_data is not None)
        return any(
            assigned & attributes_used(type(holder), method, code)[0]
            for holder in self._holders()
            for method in methods
        )

    def _warn_of_what_may_fail(self) -> None:
        facade = self._facade
        holders = [*self._holders(), *facade.callbacks]

        def found(of: str, **options: bool) -> set[str]:
            return {name for holder in holders for name in attributes_in(holder, of, **options)}

        lacking = [f"trainer.{name}" for name in sorted(found("trainer") & {"fit", "validate", "test", "predict"})]
        if isinstance(facade.logger, DefaultLogger):
            lacking += [f"logger.{name}" for name in sorted(found("logger") - {*dir(facade.logger)})]
            lacking += [f"experiment.{name}" for name in sorted(found("experiment") - {*dir(Experiment)})]
            lacking += [f"wandb.{name}" for name in sorted(found("wandb") & WANDB_ONLY) if "log" in found("experiment")]
        if lacking:
            message = f"the module or a callback mentions {', '.join(lacking)}, which from_lightning does not offer"
            cure = "" if lacking[-1].startswith("trainer.") else ", unless it is given the logger that has it"
            warnings.warn(f"{message}; the run fails if it gets there{cure}", OnwardWarning, stacklevel=6)
        for name in sorted(found("trainer", assigned=True) - facade._variables):
            message = f"the module or a callback assigns trainer.{name}, and the run fails if that changes it"
            warnings.warn(f"{message}: {facade.unchangeable(name)}", OnwardWarning, stacklevel=6)

    def _prepare_module(self) -> None:
        facade = self._facade
        self._warn_of_what_may_fail()
        for holder in self._holders():
            if facade.local_rank == 0 if holder.prepare_data_per_node else facade.is_global_zero:
                holder.prepare_data()
        facade.strategy.barrier()
        self._stages.set_up("fit")
        facade.lightning_module.configure_model()
        facade.attach()  # to the submodules that have been made since

    def _loader(self, name: str, given: Any) -> Any:
        build = self._facade.data_hook(f"{name}_dataloader")
        return build() if given is None and build else given

    def _load_training_data(self, given: Any) -> None:
        """Builds the loader: after `configure_optimizers`, as Lightning does, unless that asks for its length."""
        facade = self._facade
        facade.train_dataloader = self._loader("train", given)
        if facade.train_dataloader is None:
            raise UsageError("from_lightning needs training data: give `train`, or a datamodule with train_dataloader")
        self._batches = loaders.training_data(facade.lightning_module, facade.train_dataloader)
        facade.training_batches = loaders.length(self._batches)

    def _objective(self, clip: float | None) -> Objective:
        module, training = self._facade.lightning_module, self._training
        manual = updates_itself(module) is not None
        if clip and not module.automatic_optimization:
            raise UsageError("clip cannot be combined with manual optimization; call self.clip_gradients in the step")
        named = {
            str(index) * (len(training.schedulers) > 1): schedulers
            for index, schedulers in enumerate(training.schedulers)
        }
        return Objective(
            training.review,
            {name: schedulers.optimizer for name, schedulers in named.items()},
            clip=None if manual or overrides(module, "configure_gradient_clipping") else clip or None,
            schedule={name: Stepped(schedulers) for name, schedulers in named.items() if schedulers._schedulers},
            manual=manual,
        )

    def _plan(self, data: Any, monitor: str | None = None, **options: Any) -> Validate:
        """Builds the `Validate` for a set of data, or for a function that builds one."""
        module, evaluation = self._facade.lightning_module, self._evaluation
        built = loaders.evaluation_data(module, data)
        return Validate(built, metrics={"": evaluation}, review=evaluation.review, monitor=monitor, **options)

    def _validation(self, given: Any, **options: Any) -> Validate | None:
        facade, title = self._facade, type(self._facade.lightning_module).__name__
        has_step = overrides(facade.lightning_module, "validation_step")
        facade.val_dataloaders = self._loader("val", given)
        has_data = facade.val_dataloaders is not None and facade.val_dataloaders != []
        if has_step != has_data:
            lack = "validation data" if has_step else "validation_step"
            warnings.warn(f"{title} has no {lack}, so nothing is validated", OnwardWarning, stacklevel=5)
        if not (has_step and has_data):
            return None
        self._count_batches(facade.val_dataloaders, facade.epoch_loop.val_loop, facade.validate_loop)
        return self._plan(facade.val_dataloaders, **options)

    def _count_batches(self, data: Any, *loops: Any) -> None:
        lengths = loaders.lengths(loaders.evaluation_data(self._facade.lightning_module, data))
        for loop in loops:
            loop._max_batches = list(map(self._facade.share_of, lengths))

    def _test(self, given: Any) -> Validate | None:
        facade, module = self._facade, self._facade.lightning_module
        if given is not None and not overrides(module, "test_step"):
            raise UsageError(f"{type(module).__name__} has no test_step for the test data")
        if not overrides(module, "test_step") or (given is None and not facade.data_hook("test_dataloader")):
            return None

        def build() -> Any:
            before = copy(facade.state)
            facade.enter("test")
            load = partial(self._loader, "test", given)
            facade.test_dataloaders = self._stages.test_data(load, facade.train_dataloader, is_given=given is not None)
            vars(facade.state).update(vars(before))
            self._count_batches(facade.test_dataloaders, facade.test_loop)
            return loaders.evaluation_data(module, facade.test_dataloaders)

        return self._plan(build)

    def fit(self, run_dir: str | os.PathLike[str] | None = None, **options: Any) -> Result:
        facade, outputs = self._facade, self._outputs
        if self._fit_state.run is not None:
            return super().fit(run_dir, **options)  # which refuses
        if run_dir is not None and "://" not in str(run_dir):
            facade._default_root_dir = os.path.abspath(os.path.expanduser(run_dir))
        if isinstance(facade.logger, DefaultLogger):
            facade.logger.save_dir = facade.default_root_dir
        writers = options.get("writers", ())
        options["writers"] = [*writers, outputs] if isinstance(writers, list | tuple) else writers
        options.setdefault("progress", facade.progress_bar_callback is None)
        facade.attach()
        self._stages.set_up("fit")
        self._state_of_fit, status = self._fit_state, "failed"
        try:
            result = super().fit(run_dir, **options)
            status = "success"
        except BaseException as error:
            if isinstance(error, Exception) and outputs.goes_on:
                savers = False if facade.world_size > 1 else None  # they would wait for processes that have not failed
                facade.call_callbacks(facade, "on_exception", error, monitoring_callbacks=savers)
            elif (bar := facade.progress_bar_callback) is not None:  # which may have hidden the cursor
                bar.teardown(facade, facade.lightning_module, "fit")
            if isinstance(error, Exception) and facade.datamodule is not None:
                facade.datamodule.on_exception(error)
            raise
        finally:
            self._state_of_fit = None
            self._state.end_fit()
            facade._results.clear()
            outputs.disconnect(status)
        return result

    def _after_test(self) -> list[dict[str, Any]]:
        if self._own_run() is None:
            return []
        self._training.close(self)  # so that the hooks find the same at a finished run's next start
        self._facade._results.clear()  # from saving or loading, which differ between attempts
        with self._outputs.ending(self.step):
            self._training.end_epoch(self.step)  # of a run that ends within one
            self._facade.call("on_train_end")
            self._facade.call("on_fit_end")
            self._stages.tear_down("fit", "test")
        return self._training.logs.closing_lines()

    def _finalize_loggers(self) -> None:
        """Has the loggers write what they hold, as Lightning does after each of its loops."""
        for logger in self._facade.loggers if self._fit_state.run is None else ():
            logger.finalize("success")

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, float]:
        self._evaluation.on_request = True
        self._evaluation.note_modes()
        if not isinstance(data, Validate | None):
            self._count_batches(data, self._facade.validate_loop)
        try:
            return super().evaluate(data if isinstance(data, Validate | None) else self._plan(data), **options)
        finally:
            self._evaluation.on_request = False
            self._facade.validate_loop._max_batches = self._facade.epoch_loop.val_loop._max_batches
            self._finalize_loggers()

    def predict(self, data: Any = None, *arguments: Any, **options: Any) -> Predictions | None:
        """Predicts as `Trainer.predict` does. Without `data`, it takes that of `predict_dataloader`."""
        self._stages.set_up("predict")
        if (data := self._loader("predict", data)) is None:
            raise UsageError("predict needs data, as there is no predict_dataloader")
        self._evaluation.note_modes()
        self._facade.predict_dataloaders = data
        self._facade.predict_loop.max_batches = [self._facade.share_of(loaders.length(data))]
        try:
            predictions = super().predict(data, *arguments, **options)
        except BaseException:
            self._prediction.end(failed=True)
            self._prediction.take_logged()
            raise
        self._prediction.end(failed=False)
        self._stages.tear_down("predict")
        self._finalize_loggers()
        if logged := self._prediction.take_logged():
            shown = (
                f"{name}={value.tolist()}" if isinstance(value, Tensor) else name for name, value in logged.items()
            )
            message = f"predict changes no run, so self.logger does not store {', '.join(shown)}"
            warnings.warn(f"{message}; give from_lightning a logger=", OnwardWarning, stacklevel=2)
        return predictions
