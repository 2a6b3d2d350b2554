"""`from_lightning`, and the trainer that it returns."""

import inspect
import os
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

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
from onward.integrations.lightning import loaders, optimizers
from onward.integrations.lightning.evaluation import Evaluation, Prediction
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.logs import logged_name
from onward.integrations.lightning.methods import overrides, refuse_what_is_not_honoured, trainer_attributes_in
from onward.integrations.lightning.stages import Stages
from onward.integrations.lightning.state import ModuleState
from onward.integrations.lightning.training import Training, updates_itself
from onward.objects.changes import trail_of

_IN_ONWARD = {
    "max_epochs": 'until="N epochs"',
    "max_steps": 'until="N steps"',
    "max_time": 'until="N h"',
    "accumulate_grad_batches": "accumulate",
    "gradient_clip_val": "clip",
    "val_check_interval": 'validate_every="N steps"',
    "check_val_every_n_epoch": 'validate_every="N epochs"',
    "log_every_n_steps": "log_every",
    "callbacks": "hooks, with onward's own",
    "logger": "fit(writers=[...])",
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
        options: `monitor` is the logged name that ranks checkpoints, and `mode` its direction. `validate_every` is
            an interval, and `clip` the largest gradient norm. All others are those of `Trainer`, such as `test`,
            `hooks`, `accumulate`, `seed` and `compute`.
    """
    if datamodule is None and hasattr(train, "train_dataloader"):  # as in Lightning's fit(module, datamodule)
        train, datamodule = None, train
    refuse_what_is_not_honoured(module, datamodule)
    known = inspect.signature(Trainer.__init__).parameters.keys() - _MADE_HERE
    for name in sorted(options.keys() - known - {"monitor", "mode", "validate_every", "clip"}):
        advice = f"; use {_IN_ONWARD[name]}" if name in _IN_ONWARD else ""
        raise UsageError(f"from_lightning has no option {name!r}{advice}")
    return LightningTrainer(module, datamodule, train, val, until, options)


class LightningTrainer(Trainer):
    """Adds the methods that Lightning calls around `fit`, `evaluate` and `predict`."""

    def __init__(self, module: Any, datamodule: Any, train: Any, val: Any, until: Any, options: dict[str, Any]) -> None:
        monitor, mode, clip = (options.pop(name, None) for name in ("monitor", "mode", "clip"))
        every, test = options.pop("validate_every", "1 epoch"), options.pop("test", None)
        # Assigning checks and converts them, and the module is about to ask for them.
        self.until, self.accumulate, self.compute = until, options.get("accumulate", 1), options.get("compute")
        self._facade = facade = TrainerFacade(module, datamodule, self.until, self.accumulate, clip, self.compute)
        self._stages = Stages(self._holders())
        self._prepare_module()
        facade.load_training_data = partial(self._load_training_data, train)
        optimizers.configure(facade)
        facade.need_training_data()

        transfer, state = loaders.Transfer(facade), ModuleState(facade)
        self._training, self._prediction = Training(facade, state, transfer), Prediction(facade, transfer)
        self._evaluation = Evaluation(facade, state, transfer)
        validate = self._validation(val, every=every, monitor=monitor and logged_name(monitor, "val"), mode=mode)
        if monitor and validate is None:
            raise UsageError(f"monitor={monitor!r} needs validation data and a validation_step")
        compute = replace(self.compute, move=loaders.left_in_place) if transfer.moves else self.compute
        given: dict[str, Any] = {"log_every": "50 steps or 1 epoch"} | options | {"compute": compute}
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

    def _prepare_module(self) -> None:
        facade = self._facade
        facade.attach()
        mentioned = {name for holder in self._holders() for name in trainer_attributes_in(holder)}
        if lacking := sorted(name for name in mentioned if name not in dir(facade)):
            message = f"the module mentions trainer.{', trainer.'.join(lacking)}, which from_lightning does not offer"
            warnings.warn(f"{message}; the run fails if it gets there", OnwardWarning, stacklevel=5)
        assigned = {name for holder in self._holders() for name in trainer_attributes_in(holder, assigned=True)}
        for name in sorted(assigned - facade._variables):
            message = f"the module assigns trainer.{name}, and the run fails if that changes it"
            warnings.warn(f"{message}: {facade.unchangeable(name)}", OnwardWarning, stacklevel=5)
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
        """Builds it after `configure_optimizers`, as Lightning does, unless that asks for its length."""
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
        return self._plan(facade.val_dataloaders, **options) if has_step and has_data else None

    def _test(self, given: Any) -> Validate | None:
        facade, module = self._facade, self._facade.lightning_module
        if given is not None and not overrides(module, "test_step"):
            raise UsageError(f"{type(module).__name__} has no test_step for the test data")
        if not overrides(module, "test_step") or (given is None and not facade.data_hook("test_dataloader")):
            return None

        def build() -> Any:
            facade.test_dataloaders = self._stages.test_data(
                partial(self._loader, "test", given), facade.train_dataloader
            )
            return loaders.evaluation_data(module, facade.test_dataloaders)

        return self._plan(build)

    def fit(self, run_dir: str | os.PathLike[str] | None = None, **options: Any) -> Result:
        facade, module = self._facade, self._facade.lightning_module
        if run_dir is not None and "://" not in str(run_dir):
            facade.log_dir = os.path.abspath(os.path.expanduser(run_dir))
        facade.attach()
        self._stages.set_up("fit")
        try:
            result = super().fit(run_dir, **options)
        except Exception as error:
            if facade.datamodule is not None:
                facade.datamodule.on_exception(error)
            raise
        if result.reason != "interrupted":
            self._training.end_epoch()  # of a run that ends within one
            module.on_train_end()
            module.on_fit_end()
            self._stages.tear_down("fit", "test")
            trail_of(self).end()  # what these have done is no edit of the user's
        return result

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, float]:
        self._evaluation.on_request = True
        try:
            return super().evaluate(data if isinstance(data, Validate | None) else self._plan(data), **options)
        finally:
            self._evaluation.on_request = False

    def predict(self, data: Any = None, *arguments: Any, **options: Any) -> Predictions | None:
        """Predicts as `Trainer.predict` does. Without `data`, it takes that of `predict_dataloader`."""
        self._stages.set_up("predict")
        if (data := self._loader("predict", data)) is None:
            raise UsageError("predict needs data, as there is no predict_dataloader")
        try:
            predictions = super().predict(data, *arguments, **options)
        except BaseException:
            self._prediction.end(failed=True)
            raise
        self._prediction.end(failed=False)
        self._stages.tear_down("predict")
        return predictions
