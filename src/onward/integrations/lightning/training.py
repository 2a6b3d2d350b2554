"""The training loop as a module sees it: a review for `training_step`, and a hook for the methods around it."""

import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from onward.api import (
    BackOff,
    Context,
    Hook,
    Last,
    Objective,
    OnwardWarning,
    Review,
    Rollback,
    Tokens,
    Trainer,
    UsageError,
)
from onward.integrations.lightning.facade import TrainerFacade, gathered
from onward.integrations.lightning.loaders import Transfer, length
from onward.integrations.lightning.logs import Totals, logged_name, samples_in
from onward.integrations.lightning.methods import overrides, takes_batch_idx
from onward.integrations.lightning.optimizers import LightningSchedulers
from onward.integrations.lightning.state import ModuleState

_NOTHING = nullcontext()
_OWN_UPDATE = ("backward", "optimizer_step", "optimizer_zero_grad")
_PER_BATCH = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping"),
)


class TrainingLogs:
    """Takes the facade's calls of `self.log` into onward's training line, and keeps `callback_metrics` up to date."""

    def __init__(self, facade: TrainerFacade) -> None:
        self._facade = facade
        self._totals = Totals(facade.lightning_module)
        self._step_metrics = Totals(facade.lightning_module)  # never computed, but reset with the others

    def take(self, batch: Any) -> dict[str, Any]:
        """Returns the values of this step, and adds to those of the epoch. `batch` is None outside a step."""
        facade, values = self._facade, {}
        for call in facade.log_calls:
            on_step = batch is not None if call.on_step is None else call.on_step
            on_epoch = batch is None if call.on_epoch is None else call.on_epoch
            both = on_step and on_epoch
            if on_epoch:
                self._totals.add([(f"{call.name}_epoch" if both else call.name, self._totals.entry(call, batch))])
            elif not isinstance(call.value, Tensor):
                self._step_metrics.add([(call.name, self._step_metrics.entry(call, batch))])
            value = call.value if isinstance(call.value, Tensor) else call.value._forward_cache
            if on_step and value is not None:
                name = f"{call.name}_step" if both else call.name
                facade.callback_metrics[call.name] = facade.callback_metrics[name] = value
                values[logged_name(name, "train")] = value
        values |= {logged_name(name, "train"): item for name, item in facade.media.items()}
        facade.log_calls.clear()
        facade.media.clear()
        return values

    def write(self, batch: Any = None) -> None:
        """Logs what `take` gives, where there is no review to return the values in."""
        facade = self._facade
        if facade.log_calls or facade.media:
            for name, value in self.take(batch).items():
                if facade.run is not None:
                    facade.run.log(name, value)

    def compute_epoch(self) -> dict[str, Tensor]:
        """Computes the epoch's values over all processes, so that all take the same decisions."""
        facade, joined = self._facade, Totals(self._facade.lightning_module)
        own = {name: (kind, _on_cpu(total), samples) for name, (kind, total, samples) in self._totals.entries.items()}
        for entries in gathered(own, facade.world_size):
            joined.add(entries.items())
        values = joined.values()
        for name, value in values.items():
            facade.callback_metrics[name] = value
            if name.removesuffix("_epoch") + "_step" in facade.callback_metrics:
                facade.callback_metrics[name.removesuffix("_epoch")] = value
        return values

    def end_epoch(self) -> None:
        self.write()
        for name, value in self.compute_epoch().items():
            if self._facade.run is not None:
                self._facade.run.log(logged_name(name, "train"), Last(value))
        self._totals.reset()
        self._step_metrics.reset()

    def state_dict(self) -> dict[str, Any]:
        latest = {name: value.detach() for name, value in self._facade.callback_metrics.items()}
        return {"totals": self._totals.entries, "step_metrics": self._step_metrics.entries, "latest": latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals.entries, self._step_metrics.entries = dict(state["totals"]), dict(state["step_metrics"])
        self._facade.callback_metrics = dict(state["latest"])


def _on_cpu(total: Any) -> Any:
    return total.cpu() if isinstance(total, Tensor) else total


def updates_itself(module: Any) -> str | None:
    """Names what makes the module, rather than onward, run the backward pass and the update."""
    if not module.automatic_optimization:
        return "manual optimization"
    return next((f"an overridden {name}" for name in _OWN_UPDATE if overrides(module, name)), None)


def outside_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """onward's mixed precision spans a review, and Lightning's only the step itself."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else _NOTHING


class Training(Hook):
    """Calls a module's methods in Lightning's order.

    Attributes:
        schedulers: Those of each optimizer.
    """

    name = "lightning"
    priority = 50  # the module is up to date before other hooks look at it
    _sets_modes = True

    def __init__(self, facade: TrainerFacade, state: ModuleState, transfer: Transfer) -> None:
        self._facade, self._state, self._transfer = facade, state, transfer
        self._module = module = facade.lightning_module
        self._has = {name for name in _PER_BATCH if overrides(module, name)}
        self._updates_itself, self._takes_idx = updates_itself(module), takes_batch_idx(module.training_step)
        self._logs = TrainingLogs(facade)
        self._batch: Any = None  # the last of this step
        self._epoch_is_open = self._mixed_precision = self._has_counted = False
        self._reviews = self._with_loss = 0  # in this step
        self._group = 1  # the number of batches that this step is expected to have
        self._unfinished: tuple[Any, Any, int] | None = None  # the arguments of the next on_train_batch_end
        self.schedulers = [LightningSchedulers(facade, optimizer) for optimizer in facade.optimizers]
        self._on_plateau = any(config.reduce_on_plateau for config in facade.lr_scheduler_configs)
        self._configured = _optimization_of(facade)
        # The module may change the data there, so the epoch begins before its first batch is read.
        self._before_pass = self._begin_epoch if overrides(module, "on_train_epoch_start") else None
        self._user_objects = [] if facade.datamodule is None else [("datamodule", facade.datamodule)]
        self._load_earlier_state = state.load_earlier_attributes

    # One batch.

    _review_at_rest = None  # `training_step` may step optimizers, and calls the module's hooks

    def review(self, module: Any, batch: Any, ctx: Context) -> Review:
        if not ctx.training:
            raise UsageError(f"{type(module).__name__} has no validation_step or test_step for this data")
        if self._facade.run is None:
            return self._dry_review(batch)
        facade = self._facade
        repeated = self._reviews >= facade.accumulate_grad_batches  # as by LBFGS's closure
        batch_idx = facade.batches_done - 1 if repeated else facade.batches_done
        self._reviews += 1
        if self._mixed_precision:
            torch.set_autocast_cache_enabled(False)  # as in Lightning; leaving the review's autocast undoes it
        with outside_autocast(module.device) if self._mixed_precision else _NOTHING:
            if not repeated:
                self._end_batch()
            batch = self._batch = self._transfer(batch)
            if not repeated:
                self._begin_batch(batch)
        if self._updates_itself and module.automatic_optimization:
            outputs = self._step_through_the_module(batch, batch_idx)
        else:
            outputs = self._training_step(batch, batch_idx)
        loss = _loss_in(outputs, needed=module.automatic_optimization)
        if not self._updates_itself:
            self._before_backward(loss)
        if self._has and module.automatic_optimization:
            outputs = _as_lightning_gives(outputs, loss, facade.accumulate_grad_batches)
        self._unfinished = (outputs, batch, batch_idx) if "on_train_batch_end" in self._has else None
        if loss is None and not self._updates_itself:
            self._logs.write(batch)
            return Review(count=0)
        # Lightning weights the batches of a step equally, whatever their sizes.
        count = 1 if facade.accumulate_grad_batches * facade.world_size > 1 else samples_in(batch) or 1
        return Review(loss, scalars=self._logs.take(batch) if facade.log_calls or facade.media else None, count=count)

    def _training_step(self, batch: Any, batch_idx: int) -> Any:
        return self._module.training_step(batch, batch_idx) if self._takes_idx else self._module.training_step(batch)

    def _dry_review(self, batch: Any) -> Review:
        """Makes a pass before the run, as lazy modules need, and leaves no trace of it."""
        if self._updates_itself:
            raise UsageError(f"lazy modules cannot be combined with {self._updates_itself}; run a batch through them")
        self._state.start_fit()
        restore = self._state.remember()
        loss = _loss_in(self._training_step(self._transfer(batch), 0), needed=True)
        restore()
        self._facade.log_calls.clear()
        self._facade.media.clear()
        return Review(loss, count=1)

    def _begin_batch(self, batch: Any) -> None:
        facade = self._facade
        facade.batches_done += 1
        facade.is_last_batch = facade.batches_done == facade.num_training_batches
        if (
            "on_train_batch_start" in self._has
            and self._module.on_train_batch_start(batch, facade.batches_done - 1) == -1
        ):
            raise UsageError(
                "from_lightning cannot honour on_train_batch_start's -1; cut the epoch with onward.limited"
            )

    def _end_batch(self) -> None:
        if self._unfinished is not None:
            arguments, self._unfinished = self._unfinished, None
            self._module.on_train_batch_end(*arguments)
            self._logs.write(arguments[1])

    def _before_backward(self, loss: Tensor | None) -> None:
        facade, module = self._facade, self._module
        most, group = facade.accumulate_grad_batches, self._group
        if "on_before_zero_grad" in self._has and (facade.batches_done - 1) % most == 0:
            module.on_before_zero_grad(facade.strategy._lightning_optimizers[0])
        if loss is None:
            if not self._with_loss and self._reviews == group and facade.world_size == 1:
                self._before_optimizer_step()  # onward makes no update then, and Lightning one without gradients
            return
        self._with_loss += 1
        if "on_before_backward" in self._has:
            module.on_before_backward(loss / most)
        if group < most and loss.requires_grad:  # onward takes a short group's mean, and Lightning divides by `most`
            loss.register_hook(lambda gradient: gradient * group / most)

    def _step_through_the_module(self, batch: Any, batch_idx: int) -> Any:
        """Lightning's automatic step, for a module that overrides a part of it."""
        module, facade, outputs = self._module, self._facade, []
        optimizer = facade.optimizers[0]

        def closure() -> Tensor | None:
            outputs.append(self._training_step(batch, batch_idx))
            module.on_before_zero_grad(optimizer)
            module.optimizer_zero_grad(facade.current_epoch, batch_idx, optimizer)
            if (loss := _loss_in(outputs[-1], needed=True)) is not None:
                with outside_autocast(module.device):
                    facade.strategy.backward(loss, optimizer)
            return loss

        module.optimizer_step(facade.current_epoch, batch_idx, facade.strategy._lightning_optimizers[0], closure)
        if not outputs:
            raise UsageError("optimizer_step has not called its optimizer_closure, so training_step never ran")
        return outputs[-1]

    def after_batch(self, trainer: Trainer, batch: Any, review: Review, split: str) -> None:
        if "on_after_backward" in self._has and self._facade.training and not self._updates_itself:
            self._module.on_after_backward()

    def before_update(self, trainer: Trainer, objective: Objective) -> None:
        # After a batch without a loss, or at the end of a stream.
        if self._with_loss < self._group and self._facade.world_size == 1:
            gradients = [parameter.grad for parameter in self._module.parameters() if parameter.grad is not None]
            torch._foreach_mul_(gradients, self._with_loss / self._group)
        self._before_optimizer_step()

    def _before_optimizer_step(self) -> None:
        facade, optimizer = self._facade, self._facade.optimizers[0]
        if "on_before_optimizer_step" in self._has:
            self._module.on_before_optimizer_step(optimizer)
        if "configure_gradient_clipping" in self._has:
            self._module.configure_gradient_clipping(optimizer, facade.gradient_clip_val, None)

    # Steps and epochs.

    def start(self, trainer: Trainer) -> None:
        facade = self._facade
        _refuse_unfit(trainer, facade, self._updates_itself)
        self._state.start_fit()
        vars(facade).update(run=trainer, until=trainer.until, accumulate_grad_batches=trainer.accumulate)
        facade.current_epoch, facade.global_step, facade.batches_done = trainer.epoch, trainer.step, 0
        facade.should_stop = facade.has_validated = self._epoch_is_open = self._has_counted = False
        self._mixed_precision = trainer.compute.precision is not None
        self._logs = TrainingLogs(facade)
        self._module.on_train_start()
        _warn_of_resting_dropout(self._module)
        if trainer.step:  # the first attempt has logged it
            facade.log_calls.clear()
            facade.media.clear()

    def _begin_epoch(self, trainer: Trainer) -> None:
        """Does nothing within an epoch."""
        facade = self._facade
        if self._epoch_is_open and facade.current_epoch >= trainer.epoch:
            return
        self.end_epoch()
        self._state.let_go_of_weights()
        self._epoch_is_open, facade.batches_done, facade.steps_in_epoch = True, 0, 0
        self._module.on_train_epoch_start()
        self._logs.write()

    def before_step(self, trainer: Trainer) -> None:
        facade = self._facade
        self._begin_epoch(trainer)
        if not (facade.steps_in_epoch and self._has_counted):
            facade.training_batches, self._has_counted = length(trainer.data), True
        if (now := _optimization_of(facade)) != self._configured:
            raise facade.unchangeable(next(name for name in now if now[name] != self._configured[name]))
        facade.steps_in_epoch += 1
        self._reviews = self._with_loss = 0
        left = facade.num_training_batches - facade.batches_done if facade.world_size == 1 else math.inf
        self._group = int(min(facade.accumulate_grad_batches, left if left > 0 else math.inf))

    def after_step(self, trainer: Trainer) -> None:
        facade = self._facade
        facade.count_step()
        self._state.let_go_of_weights()
        self._end_batch()
        self._logs.write(self._batch)
        self._batch = None
        if facade.is_last_batch and facade.world_size > 1:
            self._share_weights()
        if not (self._on_plateau or facade.is_last_batch) or not _validates_now(trainer):
            self._settle(trainer)

    def _share_weights(self) -> None:
        """Passes the module's own edits of its weights to the processes that had no batch in this step."""
        for parameter in self._module.parameters():
            if type(parameter.data) is Tensor:  # a sharded model's processes all take every step
                torch.distributed.broadcast(parameter.data, 0)

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        self._facade.has_validated = True
        self._state.keep_validated_buffers()
        if trainer.step and not self._module.automatic_optimization:
            self._module.zero_grad()  # as Lightning does before it validates
        if trainer.step and _validates_now(trainer):
            self._settle(trainer)

    def _settle(self, trainer: Trainer) -> None:
        """Does what follows a step's validation, if it has one."""
        for schedulers in self.schedulers if self._on_plateau else ():
            schedulers.step_those_of("step", on_plateau=True)
        if trainer.epoch_ended:
            self.end_epoch()
        if self._facade.should_stop:
            trainer.stop("the module has set trainer.should_stop")

    def end_epoch(self) -> None:
        """Does nothing between two epochs."""
        facade = self._facade
        if not self._epoch_is_open:
            return
        self._logs.compute_epoch()
        self._module.on_train_epoch_end()
        self._logs.end_epoch()
        for schedulers in self.schedulers if facade.run is not None else ():
            schedulers.step_those_of("epoch", on_plateau=True)
        self._epoch_is_open = False
        facade.current_epoch += 1

    def close(self, trainer: Trainer) -> None:
        self._state.end_fit()
        self._facade.run = self._unfinished = self._batch = None

    # Checkpoints.

    def settings(self) -> dict[str, Any]:
        return self._state.settings

    def state_dict(self) -> dict[str, Any]:
        facade = self._facade
        return {
            "place": [facade.current_epoch, facade.global_step, facade.batches_done, self._epoch_is_open],
            "has_validated": facade.has_validated,
            "steps_in_epoch": facade.steps_in_epoch,
            "logs": self._logs.state_dict(),
            "module": self._state.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        facade = self._facade
        facade.current_epoch, facade.global_step, facade.batches_done, self._epoch_is_open = state["place"]
        facade.has_validated, facade.steps_in_epoch = state["has_validated"], state["steps_in_epoch"]
        self._logs.load_state_dict(state["logs"])
        self._state.load_state_dict(state["module"])

    def _as_ckpt(self, state: dict[str, Any]) -> dict[str, Any]:
        """Gives `export` a checkpoint of Lightning's, from this hook's stored state and the weights in the module."""
        epoch, global_step, *_ = state["place"]
        return self._state.as_ckpt(state["module"], epoch, global_step)


def _optimization_of(facade: TrainerFacade) -> dict[str, list[Any]]:
    """Lists what a module could replace in place, where no assignment to the trainer tells of it."""
    return {
        "optimizers": [*facade.optimizers, *facade.strategy._lightning_optimizers],
        "lr_scheduler_configs": [config.scheduler for config in facade.lr_scheduler_configs],
    }


def _warn_of_resting_dropout(module: torch.nn.Module) -> None:
    """Warns of a trained part in eval mode that has dropout. `from_pretrained` leaves a model so, unasked."""
    for path, part in module.named_modules():
        if part.training or not any(parameter.requires_grad for parameter in part.parameters()):
            continue
        if any(isinstance(layer, torch.nn.Dropout) and layer.p and not layer.training for layer in part.modules()):
            message = f"{path or type(part).__name__} is in eval mode, and stays so as in Lightning"
            warnings.warn(f"{message}; call its train() if it is to have dropout", OnwardWarning, stacklevel=2)
            return


def _loss_in(outputs: Any, *, needed: bool) -> Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if needed and outputs is not None and not isinstance(loss, Tensor):
        raise UsageError("training_step must return the loss, a dict with a 'loss', or None to skip the batch")
    return loss if isinstance(loss, Tensor) and (needed or loss.numel() == 1) else None


def _as_lightning_gives(outputs: Any, loss: Tensor | None, accumulate: int) -> dict[str, Any]:
    others = dict(outputs) if isinstance(outputs, Mapping) else {}
    return {} if loss is None else others | {"loss": loss.detach() / accumulate}


def _validates_now(trainer: Trainer) -> bool:
    """Tells whether a validation is sure to follow this step. One by wall time is not waited for."""
    return any(not validate.timed and validate.every.due(trainer.clock) for validate in trainer.validations)


def _refuse_unfit(trainer: Trainer, facade: TrainerFacade, own_update: str | None) -> None:
    if trainer.compute.capture:
        raise UsageError("from_lightning cannot be combined with capture, as a replayed step calls no method")
    durations = [trainer.until, *(validate.every for validate in trainer.validations)]
    if any(isinstance(span, Tokens) for duration in durations for span in duration.spans()):
        raise UsageError("a training_step does not tell how many tokens it has seen; count in steps or samples")
    if own_update and trainer.accumulate > 1:
        raise UsageError(f"accumulate cannot be combined with {own_update}")
    cuts_rates = isinstance(trainer.recover, Rollback) or any(isinstance(hook, BackOff) for hook in trainer.hooks)
    if own_update and cuts_rates:
        raise UsageError(f"BackOff and Rollback cannot be combined with {own_update}, which may set learning rates")
    for hook in _other_hooks(trainer) if own_update else ():
        method = type(hook).before_update
        if not getattr(method, "__module__", "onward.").startswith("onward."):  # pruning also masks after the step
            raise UsageError(
                f"{type(hook).__name__}.before_update would never be called with {own_update}; move its work into the "
                "module's on_before_optimizer_step"
            )


def _other_hooks(trainer: Trainer) -> list[Hook]:
    return [hook for hook in trainer.hooks if isinstance(hook, Hook) and not isinstance(hook, Training)]
