"""The training loop as a module and its callbacks see it: a review for `training_step`, and a hook for the rest."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from onward.api import (
    BackOff,
    Context,
    Hook,
    Objective,
    OnwardWarning,
    Review,
    Rollback,
    Tokens,
    Trainer,
    UsageError,
)
from onward.integrations.lightning.callbacks import Callbacks, of_kind
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.loaders import Transfer, length
from onward.integrations.lightning.logs import samples_in
from onward.integrations.lightning.methods import overrides, takes_batch_idx
from onward.integrations.lightning.optimizers import LightningSchedulers
from onward.integrations.lightning.outputs import Outputs
from onward.integrations.lightning.state import ModuleState
from onward.integrations.lightning.training_logs import TrainingLogs

_NOTHING = nullcontext()
_OWN_UPDATE = ("backward", "optimizer_step", "optimizer_zero_grad")
_PER_BATCH = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping"),
)


def updates_itself(module: Any) -> str | None:
    """Names what makes the module, rather than onward, run the backward pass and the update."""
    if not module.automatic_optimization:
        return "manual optimization"
    return next((f"an overridden {name}" for name in _OWN_UPDATE if overrides(module, name)), None)


def outside_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Leaves mixed precision, which in onward spans a review, and in Lightning only the step itself."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else _NOTHING


class Training(Hook):
    """Calls the hooks of a module and its callbacks in Lightning's order, and keeps Lightning's counters.

    Args:
        before_validation: Is called after each step.
        after_test: Calls the last hooks, and gives the lines that they have logged.

    Attributes:
        schedulers: One for each optimizer.
        logs: Takes what is logged in training.
    """

    name = "lightning"
    priority = 50  # the module is up to date before other hooks look at it
    _sets_modes = True

    def __init__(
        self,
        facade: TrainerFacade,
        callbacks: Callbacks,
        outputs: Outputs,
        state: ModuleState,
        transfer: Transfer,
        before_validation: Callable[[], None],
        after_test: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._facade, self._callbacks, self._outputs = facade, callbacks, outputs
        self._state, self._transfer, self._before_validation = state, transfer, before_validation
        self._module = module = facade.lightning_module
        self._batches, self._has = facade.epoch_loop.batch_progress, frozenset[str]()
        self._updates_itself, self._takes_idx = updates_itself(module), takes_batch_idx(module.training_step)
        self.logs = TrainingLogs(facade)
        self._batch: Any = None  # the last of this step
        self._epoch_is_open = self._mixed_precision = self._has_counted = self._owes_update = False
        self._has_asked_to_stop = False
        self._validated_batches: dict[int, int] = {}  # of each loader, in the validations that are complete
        self._reviews = self._with_loss = 0  # in this step
        self._group = 1  # the number of batches that this step is expected to have
        self._unfinished: tuple[Any, Any, int] | None = None  # the arguments of the next on_train_batch_end
        self.schedulers = [LightningSchedulers(facade, optimizer, self._count_step) for optimizer in facade.optimizers]
        self._on_plateau = any(config.reduce_on_plateau for config in facade.lr_scheduler_configs)
        self._fixed = facade.fixed_parts()
        # The private attributes from here on are what the trainer asks of an adapter's hook.
        # `on_train_epoch_start` may change the data, so the epoch then begins before its first batch is read.
        self._before_pass = self._begin_epoch if callbacks.is_heard("on_train_epoch_start") else None
        self._user_objects = [] if facade.datamodule is None else [("datamodule", facade.datamodule)]
        self._user_objects += [("lightning.trainer", facade), *callbacks.watched()]
        self._driven, self._scored_model = callbacks.unwatched, state.averaged_model
        self._load_earlier_state, self._as_ckpt = state.after_undeclared, state.as_ckpt
        self._at_checkpoint = state.at_checkpoint if state.with_weights() else None
        self._after_test = after_test

    # One batch.

    _review_at_rest = None  # `training_step` may step optimizers, and calls the module's hooks

    def review(self, module: Any, batch: Any, ctx: Context) -> Review:
        if not ctx.training:
            raise UsageError(f"{type(module).__name__} has no validation_step or test_step for this data")
        if self._facade.run is None:
            return self._dry_review(batch)
        facade, results = self._facade, self._facade._results
        repeated = self._reviews >= facade.accumulate_grad_batches  # as by LBFGS's closure
        batch_idx = self._batches.current.ready - repeated
        self._reviews += 1
        if self._mixed_precision:
            torch.set_autocast_cache_enabled(False)  # as in Lightning; leaving the review's autocast undoes it
        with outside_autocast(module.device) if self._mixed_precision else _NOTHING:
            if not repeated:
                self._end_batch()
            batch = self._batch = self._transfer(batch)
            if not repeated:
                self._begin_batch(batch, batch_idx)
        if self._updates_itself:
            outputs = self._step_through_lightning(batch, batch_idx)
            loss = _loss_in(outputs, needed=False)
        else:
            outputs = self._training_step(batch, batch_idx)
            self._before_backward(loss := _loss_in(outputs, needed=True))
            if "on_train_batch_end" in self._has:
                outputs = _as_lightning_gives(outputs, loss, facade.accumulate_grad_batches)
        self._unfinished = (outputs if "on_train_batch_end" in self._has else None), batch, batch_idx
        if loss is None and not self._updates_itself:
            self.logs.write(batch)
            return Review(count=0)
        # Lightning weights the batches of a step equally, whatever their sizes.
        count = 1 if facade.accumulate_grad_batches * facade.world_size > 1 else samples_in(batch) or 1
        return Review(loss, scalars=self.logs.take(batch) if results.calls or results.media else None, count=count)

    def _training_step(self, batch: Any, batch_idx: int) -> Any:
        module = self._module
        vars(module)["_current_fx_name"] = "training_step"  # by which `self.log` chooses its defaults
        outputs = module.training_step(batch, batch_idx) if self._takes_idx else module.training_step(batch)
        vars(module)["_current_fx_name"] = None
        return outputs

    def _step_through_lightning(self, batch: Any, batch_idx: int) -> Any:
        """Leaves the backward pass and the update to Lightning's own loop, for a module that takes part in them."""
        loop = self._facade.epoch_loop
        arguments = {"batch": batch} | ({"batch_idx": batch_idx} if self._takes_idx else {})
        if self._module.automatic_optimization:
            return loop.automatic_optimization.run(self._facade.optimizers[0], batch_idx, arguments)
        return loop.manual_optimization.run(arguments)

    def _dry_review(self, batch: Any) -> Review:
        """Makes a pass before the run, as lazy modules need, and leaves no trace of it."""
        if self._updates_itself:
            raise UsageError(f"lazy modules cannot be combined with {self._updates_itself}; run a batch through them")
        self._state.start_fit()
        restore, end_hold, restore_logs = (
            self._state.remember(),
            self._outputs.hold(),
            self._facade._results.set_aside(),
        )
        loss = _loss_in(self._training_step(self._transfer(batch), 0), needed=True)
        restore()
        end_hold(False)
        restore_logs()
        return Review(loss, count=1)

    def _begin_batch(self, batch: Any, batch_idx: int) -> None:
        self._batches.increment_ready()
        self._batches.is_last_batch = batch_idx + 1 == self._facade.num_training_batches
        if "on_train_batch_start" in self._has and self._facade.call("on_train_batch_start", batch, batch_idx) == -1:
            raise UsageError(
                "from_lightning cannot honour on_train_batch_start's -1; cut the epoch with onward.limited"
            )
        self._batches.increment_started()

    def _end_batch(self) -> tuple[Any, Any, int] | None:
        facade, arguments, self._unfinished = self._facade, self._unfinished, None
        if arguments is None:
            return None
        self._batches.increment_processed()
        if "on_train_batch_end" in self._has:
            self.logs.write(arguments[1])
            savers = False if facade.world_size > 1 else None  # `after_step` then calls them
            facade.call_callbacks(facade, "on_train_batch_end", *arguments, monitoring_callbacks=savers)
            facade.call_module(facade, "on_train_batch_end", *arguments)
            self.logs.write(arguments[1])
        self._batches.increment_completed()
        return arguments

    def _before_backward(self, loss: Tensor | None) -> None:
        facade = self._facade
        most, group = facade.accumulate_grad_batches, self._group
        if "on_before_zero_grad" in self._has and (facade.batches_done - 1) % most == 0:
            facade.call("on_before_zero_grad", facade.optimizers[0])
        if loss is None:
            return
        self._with_loss += 1
        if "on_before_backward" in self._has:
            facade.call("on_before_backward", loss / most)
        if group < most and loss.requires_grad:  # onward takes a short group's mean, and Lightning divides by `most`
            loss.register_hook(lambda gradient: gradient * group / most)

    def after_batch(self, trainer: Trainer, batch: Any, review: Review, split: str) -> None:
        if "on_after_backward" in self._has and self._facade.strategy.in_step and not self._updates_itself:
            self._facade.call("on_after_backward")

    def before_update(self, trainer: Trainer, objective: Objective) -> None:
        # After a batch without a loss, or at the end of a stream.
        if self._with_loss < self._group and self._facade.world_size == 1:
            gradients = [parameter.grad for parameter in self._module.parameters() if parameter.grad is not None]
            torch._foreach_mul_(gradients, self._with_loss / self._group)
        self._before_optimizer_step()

    def _before_optimizer_step(self) -> None:
        facade, self._owes_update = self._facade, False
        if "on_before_optimizer_step" in self._has:
            facade.call("on_before_optimizer_step", facade.optimizers[0])
        if "configure_gradient_clipping" in self._has:
            arguments = facade.optimizers[0], facade.gradient_clip_val, None
            facade.call_module(facade, "configure_gradient_clipping", *arguments)

    # Steps and epochs.

    def start(self, trainer: Trainer) -> None:
        facade = self._facade
        _refuse_unfit(trainer, facade, self._updates_itself)
        every = trainer.validations[0].every if trainer.validations else None
        facade.follow(trainer.until, trainer.accumulate, trainer.log_every, every)
        self._state.start_fit()
        facade.run = trainer
        self._go_to(trainer.epoch, trainer.step)
        facade.should_stop = facade.has_validated = self._epoch_is_open = self._has_counted = False
        self._mixed_precision, self._has_asked_to_stop = trainer.compute.precision is not None, False
        self.logs = TrainingLogs(facade)
        self._fixed["fit_loop"] = facade.fixed_parts()["fit_loop"]
        facade.call("on_train_start")
        self._fixed["callbacks"], self._has = (
            list(facade.callbacks),
            frozenset(filter(self._callbacks.is_heard, _PER_BATCH)),
        )
        _warn_of_resting_dropout(self._module)
        if trainer.step:  # the first attempt has logged it
            facade._results.clear()
            self._state.note_savers()
        self._outputs.drop_rows()

    def _go_to(self, epoch: int, step: int) -> None:
        facade = self._facade
        for counter in facade.counters():
            counter.reset()
        facade.fit_loop.epoch_progress.increment_by(epoch)
        facade.set_global_step(step)
        facade.epoch_loop.val_loop._seen_batches_per_dataloader.clear()
        self._validated_batches = {}
        facade.epoch_loop._batches_that_stepped = 0 if facade.run is None else facade.run.step

    def _begin_epoch(self, trainer: Trainer) -> None:
        """Begins the next epoch, unless the present one goes on."""
        facade = self._facade
        if self._has_asked_to_stop:  # and a tool goes on all the same
            facade.should_stop = self._has_asked_to_stop = False
        if self._epoch_is_open and facade.current_epoch >= trainer.epoch:
            return
        self.end_epoch()
        self._outputs.files.sweep()
        self._epoch_is_open, facade.steps_in_epoch = True, 0
        facade.fit_loop.epoch_progress.increment_ready()
        facade.call("on_train_epoch_start")
        facade.fit_loop.epoch_progress.increment_started()
        self._batches.reset_on_run()
        self.logs.write()

    def before_step(self, trainer: Trainer) -> None:
        facade = self._facade
        self._begin_epoch(trainer)
        if not (facade.steps_in_epoch and self._has_counted):
            self._outputs.files.sweep()
            facade.training_batches, self._has_counted = length(trainer.data), True
        if (now := facade.fixed_parts()) != self._fixed:
            raise facade.unchangeable(next(name for name in now if now[name] != self._fixed[name]))
        facade.steps_in_epoch += 1
        facade.epoch_loop._batches_that_stepped, facade.strategy.in_step = trainer.step, True
        self._reviews, self._with_loss, self._owes_update = 0, 0, not self._updates_itself
        left = facade.num_training_batches - facade.batches_done if facade.world_size == 1 else math.inf
        self._group = int(min(facade.accumulate_grad_batches, left if left > 0 else math.inf))

    def _count_step(self) -> None:
        """Takes over onward's clock, which has just counted a step. A second call changes nothing."""
        facade = self._facade
        if self._owes_update:  # without a loss onward makes no update, and Lightning one without gradients
            self._before_optimizer_step()
        if facade.run is not None:
            self._batches.is_last_batch = facade.run.epoch_ended
            if self._module.automatic_optimization:
                facade.set_global_step(facade.run.step)

    def after_step(self, trainer: Trainer) -> None:
        facade = self._facade
        self._count_step()
        arguments = self._end_batch() or (None, None, facade.batches_done)
        facade.strategy.in_step, ends_epoch = False, self._batches.is_last_batch
        self.logs.write(self._batch)
        self._batch = None
        if facade.world_size > 1:
            if ends_epoch:
                self._share_weights()
            # Those that save make exchanges, so each process calls them once, however many batches it has had.
            facade.call_callbacks(facade, "on_train_batch_end", *arguments, monitoring_callbacks=True)
        self.logs.send_step()
        self._before_validation()
        if not (self._on_plateau or ends_epoch) or not _validates_now(trainer):
            self._settle(trainer)
        self._stop_if_asked(trainer)

    def _share_weights(self) -> None:
        """Passes the module's own edits of its weights to the processes that had no batch in this step."""
        for parameter in self._module.parameters():
            if type(parameter.data) is Tensor:  # a sharded model's processes all take every step
                torch.distributed.broadcast(parameter.data, 0)

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        module = self._module
        self._facade.has_validated = True
        self._validated_batches = dict(self._facade.epoch_loop.val_loop._seen_batches_per_dataloader)
        self._outputs.confirm()
        self._state.keep_validated_buffers()
        if trainer.step and not (module.automatic_optimization or overrides(module, "on_validation_model_zero_grad")):
            module.zero_grad()  # as Lightning does before it validates
        if overrides(module, "on_validation_model_train"):  # onward has put the modes back, which is for it to do
            module.on_validation_model_eval()
            module.on_validation_model_train()
        if trainer.step and _validates_now(trainer):
            self._settle(trainer)
        self._stop_if_asked(trainer)

    def _settle(self, trainer: Trainer) -> None:
        """Does what follows a step's validation, if it has one."""
        for schedulers in self.schedulers if self._on_plateau else ():
            schedulers.step_those_of("step", on_plateau=True)
        if trainer.epoch_ended:
            self.end_epoch()

    def _stop_if_asked(self, trainer: Trainer) -> None:
        if self._facade.should_stop:
            self._has_asked_to_stop = True
            stoppers = of_kind(self._facade.callbacks, "EarlyStopping")
            reasons = (getattr(stopper, "stopping_reason_message", None) for stopper in stoppers)
            trainer.stop(next(filter(None, reasons), "the module or a callback has set trainer.should_stop"))

    def end_epoch(self, step: int | None = None) -> None:
        """Ends the epoch, if one is open. After the run, it needs the last `step`."""
        facade = self._facade
        if not self._epoch_is_open:
            return
        step = facade.epoch_loop._batches_that_stepped = facade.run.step if facade.run else step or 0
        facade.fit_loop.epoch_progress.increment_processed()
        self.logs.compute_epoch()
        if facade.callbacks:
            facade.call_callbacks(facade, "on_train_epoch_end", monitoring_callbacks=False)
            self.logs.compute_epoch()
        facade.call_module(facade, "on_train_epoch_end")
        if facade.callbacks:
            self.logs.compute_epoch()
            facade.call_callbacks(facade, "on_train_epoch_end", monitoring_callbacks=True)
        self.logs.end_epoch(step - 1)
        for schedulers in self.schedulers if facade.run is not None else ():
            schedulers.step_those_of("epoch", on_plateau=True)
        self._epoch_is_open = False
        facade.fit_loop.epoch_progress.increment_completed()

    def close(self, trainer: Trainer) -> None:
        self._state.end_fit()
        self._facade.strategy.in_step = False
        self._facade.run = self._unfinished = self._batch = None

    # Checkpoints.

    def settings(self) -> dict[str, Any]:
        return self._state.settings

    def state_dict(self) -> dict[str, Any]:
        facade, loop = self._facade, self._facade.epoch_loop
        return {
            "place": [facade.current_epoch, facade.global_step, facade.batches_done, self._epoch_is_open],
            "counts": [self._batches.total.ready, loop._batches_that_stepped],
            "validated_batches": self._validated_batches,
            "has_validated": facade.has_validated,
            "steps_in_epoch": facade.steps_in_epoch,
            "logs": self.logs.state_dict(),
            "module": self._state.state_dict(),
            "outputs": self._outputs.state_dict(),
        }

    def _before_start(self, state: dict[str, Any]) -> None:
        self._state.stored = state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        facade, loop = self._facade, self._facade.epoch_loop
        epoch, global_step, batches, self._epoch_is_open = state["place"]
        self._go_to(epoch, global_step)
        if self._epoch_is_open:
            facade.fit_loop.epoch_progress.increment_ready()
            facade.fit_loop.epoch_progress.increment_started()
        in_all, loop._batches_that_stepped = state.get("counts", (batches, loop._batches_that_stepped))
        self._batches.increment_by(batches, facade.run is not None and facade.run.epoch_ended)
        self._batches.total.increment_by(in_all - batches)
        self._validated_batches = state.get("validated_batches", {})
        loop.val_loop._seen_batches_per_dataloader.update(self._validated_batches)
        facade.has_validated, facade.steps_in_epoch = state["has_validated"], state["steps_in_epoch"]
        self.logs.load_state_dict(state["logs"])
        self._state.load_state_dict(state)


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
    for timer in of_kind(facade.callbacks, "Timer") if facade.world_size > 1 else ():
        if timer._duration is not None and timer._interval == "step":  # some process may have no batch to ask it in
            raise UsageError('on several processes a Timer needs interval="epoch"; or give until="... or 2 h"')
    durations = [trainer.until, *(validate.every for validate in trainer.validations)]
    if any(isinstance(span, Tokens) for duration in durations for span in duration.spans()):
        raise UsageError("a training_step does not tell how many tokens it has seen; count in steps or samples")
    if own_update and trainer.accumulate > 1:
        raise UsageError(f"accumulate cannot be combined with {own_update}")
    cuts_rates = isinstance(trainer.recover, Rollback) or any(isinstance(hook, BackOff) for hook in trainer.hooks)
    if own_update and cuts_rates:
        raise UsageError(f"BackOff and Rollback cannot be combined with {own_update}, which may set learning rates")
    for hook in trainer.hooks if own_update else ():
        method = type(hook).before_update if isinstance(hook, Hook) else None
        if not getattr(method, "__module__", "onward.").startswith("onward."):  # pruning also masks after the step
            raise UsageError(
                f"{type(hook).__name__}.before_update would never be called with {own_update}; move its work into the "
                "module's on_before_optimizer_step"
            )
