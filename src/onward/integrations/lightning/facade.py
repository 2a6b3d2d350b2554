"""What a module finds as `self.trainer` and `self.logger`."""

import math
import os
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onward.api import Audio, Compute, Duration, Epochs, Histogram, Image, Steps, Trainer, UsageError
from onward.integrations.lightning import logs
from onward.integrations.lightning.methods import is_a, overrides

_NEW_STAGE = "end the run there, and begin another with fit(start_from=...)"
_INSTEAD_OF_ASSIGNING = {
    "accumulate_grad_batches": f"give accumulate=; for a change on the way, {_NEW_STAGE}",
    "gradient_clip_val": "give clip=, or call self.clip_gradients in configure_gradient_clipping",
    "optimizers": f"return all from configure_optimizers and choose by manual optimization, or {_NEW_STAGE}",
    "lr_scheduler_configs": f"chain the schedulers with SequentialLR, or {_NEW_STAGE}",
}


class NotOfferedError(UsageError, AttributeError):
    """The module has read what `self.trainer` lacks here. As an AttributeError, it lets `hasattr` work."""


class _Partial:
    """Has a part of what Lightning's object of this title has, and refuses the rest by name.

    Attributes:
        _variables: All that may be assigned another value. Any other assignment would change nothing in the run.
    """

    _title = ""
    _variables: frozenset[str] = frozenset()
    _is_built = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._variables and self._is_built and not _is_same(getattr(self, name, self), value):
            raise self.unchangeable(name)
        object.__setattr__(self, name, value)

    def unchangeable(self, name: str) -> UsageError:
        cure = _INSTEAD_OF_ASSIGNING.get(
            name, "give settings to from_lightning, and keep your own values on the module"
        )
        return UsageError(f"from_lightning cannot honour a change to {self._title}.{name}; {cure}")

    def __getattr__(self, name: str) -> Any:
        raise NotOfferedError(f"from_lightning does not offer {self._title}.{name}")


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float | str) and isinstance(new, int | float | str) and old == new)


class FailedElsewhereError(RuntimeError):
    """Another process has failed. It sends this in place of its value, so that nobody waits for it."""


def gathered(value: Any, processes: int) -> list[Any]:
    """Gathers the value of each process."""
    values = [value] * processes
    if processes > 1:
        dist.all_gather_object(values, value)
    if not isinstance(value, FailedElsewhereError):
        for failure in (other for other in values if isinstance(other, FailedElsewhereError)):
            raise failure
    return values


class Experiment(_Partial):
    """The common methods of TensorBoard's `SummaryWriter`. All goes into the line of the present step."""

    _title = "self.logger.experiment"

    def __init__(self, trainer: "TrainerFacade") -> None:
        self._trainer = trainer

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._trainer.lightning_module.log(tag, scalar_value)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "CHW", **__: Any) -> None:
        axes = [dataformats.index(axis) for axis in "CHW" if axis in dataformats]
        self._trainer.media[tag] = Image(torch.as_tensor(img_tensor).permute(axes))

    def add_images(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "NCHW", **__: Any) -> None:
        row = torch.as_tensor(img_tensor).permute([dataformats.index(axis) for axis in "CHNW"]).flatten(2)
        self._trainer.media[tag] = Image(row)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, **__: Any
    ) -> None:
        self._trainer.media[tag] = Audio(snd_tensor, sample_rate)

    def add_histogram(self, tag: str, values: Any, *_: Any, **__: Any) -> None:
        self._trainer.media[tag] = Histogram(torch.as_tensor(values).detach().clone())

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        self._trainer.media[tag] = text_string

    def add_figure(self, tag: str, figure: Any, *_: Any, **__: Any) -> None:
        self._trainer.media[tag] = figure


class Logger(_Partial):
    _title = "self.logger"

    def __init__(self, trainer: "TrainerFacade") -> None:
        self.experiment, self._trainer = Experiment(trainer), trainer

    @property
    def log_dir(self) -> str:
        return self._trainer.log_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._trainer.lightning_module.log_dict(metrics)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Does nothing, since the hyperparameters are among the run's settings already."""


class Strategy(_Partial):
    """Carries out the module's `manual_backward`, `optimizer.step`, `clip_gradients` and `all_gather`."""

    _title = "self.trainer.strategy"

    def __init__(self, trainer: "TrainerFacade") -> None:
        self._trainer, self.lightning_module = trainer, trainer.lightning_module
        self._lightning_optimizers: list[Any] = []
        self._is_built = True

    @property
    def root_device(self) -> Any:
        return self.lightning_module.device

    def backward(self, loss: Tensor, optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        module = self.lightning_module
        module.on_before_backward(loss)
        module.backward(loss, *arguments, **keywords)
        module.on_after_backward()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **keywords: Any) -> Any:
        module, trainer = self.lightning_module, self._trainer

        def then_the_hooks() -> Any:
            loss = closure()
            module.on_before_optimizer_step(optimizer)
            if module.automatic_optimization:
                module.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, None)
            return loss

        result = optimizer.step(closure=then_the_hooks, **keywords)
        trainer.global_step += not module.automatic_optimization
        return result

    def clip_gradients(self, optimizer: Any, clip_val: float, algorithm: str) -> None:
        if clip_val > 0:
            clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else torch.nn.utils.clip_grad_norm_
            clip([parameter for group in optimizer.param_groups for parameter in group["params"]], clip_val)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._trainer.world_size == 1:
            return tensor
        if sync_grads or self._trainer.training:  # in an epoch's last step, some process may have no batch
            raise UsageError("from_lightning offers self.all_gather only at the end of a validation or a test")
        return torch.stack(gathered(tensor.cpu(), self._trainer.world_size)).to(tensor.device)

    def barrier(self, name: str | None = None) -> None:
        gathered(None, self._trainer.world_size)


class TrainerFacade(_Partial):
    """Stands in for Lightning's `Trainer`.

    Attributes:
        run: onward's trainer, while it is fitting.
        batches_done: Those of this process in this epoch.
        stage: "train", "sanity_check", "validation", "test" or "predict".
        log_calls: The calls of `self.log` that nobody has taken yet.
        media: Likewise what was given to `self.logger.experiment`.
        plans_ahead: Whether the module has asked how long the run is.
        guards_sanity_check: Whether it has asked for `sanity_checking` in one, and so may have left something out.
        load_training_data: Builds the training loader, and sets `training_batches`. None once that is done.
    """

    _title = "self.trainer"
    # Beside `should_stop`, these are the adapter's own: Lightning lets no module assign them.
    _variables = frozenset({
        *("should_stop", "run", "until", "stage", "current_epoch", "global_step", "batches_done", "steps_in_epoch"),
        *("is_last_batch", "has_validated", "plans_ahead", "guards_sanity_check", "callback_metrics", "log_dir"),
        *("load_training_data", "training_batches", "train_dataloader", "val_dataloaders", "test_dataloaders"),
    })  # fmt: skip
    barebones = fast_dev_run = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = gradient_clip_algorithm = None
    ckpt_path = None
    callbacks = checkpoint_callbacks = ()
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0

    def __init__(
        self, module: Any, datamodule: Any, until: Duration, accumulate: int, clip: float | None, compute: Compute
    ) -> None:
        self.lightning_module = self.model = module
        self.datamodule = datamodule
        self.until, self.accumulate_grad_batches, self.gradient_clip_val = until, accumulate, clip
        self.global_rank, self.world_size = compute.rank, compute.processes
        self.is_global_zero = self.global_rank == 0
        self.local_rank = (
            int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) if self.world_size > 1 else 0
        )
        self.num_devices, self.num_nodes = self.world_size, 1  # modules multiply the two
        self.precision = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(compute.precision or "", "32-true")
        self.log_dir = os.getcwd()
        self.run: Trainer | None = None
        self.current_epoch = self.global_step = self.batches_done = self.steps_in_epoch = 0
        self.is_last_batch = self.should_stop = self.has_validated = self.plans_ahead = self.guards_sanity_check = False
        self.stage = "train"
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.load_training_data: Callable[[], None] | None = None
        self.train_dataloader: Any = None
        self.training_batches: float = math.inf
        self.val_dataloaders: Any = None
        self.test_dataloaders: Any = None
        self.callback_metrics: dict[str, Tensor] = {}
        self.log_calls: list[logs.Call] = []
        self.media: dict[str, Any] = {}
        self.strategy = self.precision_plugin = Strategy(self)
        self.logger = Logger(self)
        self.loggers = [self.logger]
        self._is_built = True

    def attach(self) -> None:
        for module in self.lightning_module.modules():
            if is_a(module, "LightningModule"):
                module._trainer, module.log = self, MethodType(logs.log, module)
        if self.datamodule is not None:
            self.datamodule.trainer = self

    def need_training_data(self) -> None:
        if self.load_training_data is not None:
            load, self.load_training_data = self.load_training_data, None
            load()

    def count_step(self) -> None:
        """Takes over onward's clock, which has just counted a step. A second call changes nothing."""
        if self.run is not None:
            self.is_last_batch = self.run.epoch_ended
            if self.lightning_module.automatic_optimization:
                self.global_step = self.run.step

    def data_hook(self, name: str) -> Any:
        """Returns the user's method of that name, or None. The data module's comes first."""
        holders = (self.datamodule, self.lightning_module)
        return next(
            (getattr(holder, name) for holder in holders if holder is not None and overrides(holder, name)), None
        )

    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "validation")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.stage in ("validation", "test"))
    logged_metrics = property(lambda self: self.callback_metrics)
    default_root_dir = property(lambda self: self.log_dir)

    @property
    def sanity_checking(self) -> bool:
        self.guards_sanity_check |= self.stage == "sanity_check"
        return self.stage == "sanity_check"

    def _limit(self, unit: type) -> int:
        self.plans_ahead = True
        return min((math.ceil(span.amount) for span in self.until.spans() if type(span) is unit), default=-1)

    @property
    def max_epochs(self) -> int:
        return self._limit(Epochs)

    @property
    def max_steps(self) -> int:
        return self._limit(Steps)

    @property
    def num_training_batches(self) -> float:
        """The batches of one process in an epoch, or infinity if the data has no length."""
        self.need_training_data()
        batches = self.training_batches
        return batches if batches == math.inf else math.ceil(batches / self.world_size)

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
