"""The trainer's loop over epochs and steps, within a `Run`. All work is done by the trainer's own methods."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.api import Run, Steps, UsageError, load_weights
from onward.integrations.transformers.arguments import plans_ahead
from onward.integrations.transformers.evaluations import Evaluations
from onward.integrations.transformers.logs import Logs
from onward.integrations.transformers.masking import Masking
from onward.integrations.transformers.patching import assigned, overrides
from onward.integrations.transformers.shortcuts import Shortcuts, one_search_for_lomo
from onward.integrations.transformers.state import Progress, state_of
from onward.runs.locate import open_run


class Training:
    """One start of a run. `train` stands in for the trainer's `_inner_training_loop`.

    Args:
        make_run: Takes the `state` and the `config`.
    """

    def __init__(
        self, trainer: Any, run_dir: str | os.PathLike[str], make_run: Callable[..., Run], config: dict[str, Any]
    ) -> None:
        self._trainer, self._run_dir, self._make_run, self._config = trainer, run_dir, make_run, config
        self._masking = Masking(trainer.data_collator)
        self._grad_norm: Any = None
        self._rate: float | None = None

    def train(self, batch_size: int, *, ignore_keys_for_eval: list[str] | None, **_: Any) -> Any:
        from transformers.trainer import TrainOutput, deactivate_neftune

        trainer, self._ignored_keys = self._trainer, ignore_keys_for_eval
        has_ended = is_finished = False  # in a notebook, a pause leaves the block without an exception
        try:
            samples = self._prepare()
            config = self._config | ({"schedule_length": trainer.state.max_steps} if plans_ahead(trainer) else {})
            with (
                one_search_for_lomo(),
                self._masking.for_training(),
                assigned(trainer, _evaluate=partial(self._evaluate, trainer._evaluate)),
                self._make_run(state_of(trainer, self._progress), config=config) as run,
            ):
                self._train_epochs(run)
                has_ended = True
            is_finished = has_ended
        finally:
            if not is_finished:  # so that the model can be used, or the fit begun again
                trainer.is_in_train = False
                if trainer.neftune_noise_alpha is not None:
                    deactivate_neftune(trainer.model, trainer.neftune_hook_handle, trainer.accelerator)
        if is_finished:
            return self._finalize(samples)
        loss = (trainer._total_loss_scalar + trainer._tr_loss.item()) / max(trainer.state.global_step, 1)
        return TrainOutput(trainer.state.global_step, loss, {"train_loss": loss})  # paused in a notebook

    # The start and the end, which a resumed run goes through as a new one does.

    def _prepare(self) -> float:
        """Has the trainer build its loader, state, optimizer and schedule. Gives the number of samples to train on."""
        from transformers.optimization import GreedyLR

        trainer, args = self._trainer, self._trainer.args
        trainer.accelerator.free_memory()
        torch.manual_seed(args.seed)  # without a `data_seed`, Accelerate shuffles by torch's
        loader = trainer.get_train_dataloader()
        epochs, steps_in_epoch, _, samples, _, batches, steps = trainer.set_initial_training_values(args, loader)
        self._progress = Progress(trainer, batches)
        self._epochs = min(epochs, steps)  # it is endless for data without a length
        trainer._init_training_state(steps, steps_in_epoch, epochs, None, None)
        self._model, self._loader = trainer._prepare_for_training(steps, loader, None)
        self._follows_score = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        self._shortcuts = Shortcuts(trainer, self._model)
        self._started = time.time()
        trainer._initial_num_input_tokens_seen = trainer._initial_global_step = trainer._globalstep_last_logged = 0
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        self._model.zero_grad()
        self._call("on_train_begin")
        self._model.train()  # as each step will, so that the run sees the modes that it trains in
        return float(samples)

    def _finalize(self, samples: float) -> Any:
        trainer = self._trainer
        trainer.accelerator.wait_for_everyone()
        self._replace_lost_best()
        override = trainer._load_best_model if overrides(trainer, "_load_best_model") else None
        load = partial(self._load_best_model, override)
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is None:
            load()  # the trainer would not ask
        last = open_run(self._run_dir).checkpoints.newest(verify=False)
        started = self._started if last is None else time.time() - last.clock(None).seconds  # over all starts
        with assigned(trainer, _load_best_model=load):
            return trainer._finalize_training(None, samples, started)

    def _load_best_model(self, override: Callable[[], None] | None) -> None:
        """Takes the run's checkpoint, as the trainer's own folder may be lost, or overwritten by another run."""
        trainer = self._trainer
        if override and trainer.state.best_model_checkpoint:
            override()
        if trainer.state.best_global_step is not None:
            self._load("best")

    def _replace_lost_best(self) -> None:
        """Has the trainer write its best checkpoint's folder again, since scripts go on to use that path."""
        from accelerate.utils import gather_object

        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        if "no" in (args.eval_strategy, args.save_strategy):  # the run ranks by another score, or no folder is wanted
            return
        is_lost = args.should_save and self._progress.lost_best and not state.best_model_checkpoint
        if not any(gather_object([is_lost])):  # the processes save together
            return
        history = [entry for entry in state.log_history if entry.get("step", 0) <= state.best_global_step]
        epoch = history[-1].get("epoch") if history else None
        self._load("best")
        with (
            assigned(state, global_step=state.best_global_step, epoch=epoch, log_history=history),
            assigned(trainer, _push_from_checkpoint=lambda _: None),  # the Hub has had it
        ):
            trainer._save_checkpoint(self._model, None)
        trainer.accelerator.wait_for_everyone()
        if not args.load_best_model_at_end:
            self._load("last")

    def _load(self, checkpoint: str) -> None:
        model, weights = self._trainer.model, load_weights(self._run_dir, checkpoint)
        for name, weight in model.named_parameters():
            if type(weight) is not Parameter and not weight.requires_grad:  # quantised, and perhaps packed anew
                weights.pop(name, None)
        model.load_state_dict(weights, strict=False)

    # The loop.

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _train_epochs(self, run: Run) -> None:
        from transformers.trainer_utils import has_length

        trainer, self._logs = self._trainer, Logs(self._trainer, run, self._progress)
        self._evaluations = Evaluations(trainer, run, self._progress, self._logs)
        if not has_length(self._loader):
            run._limit = Steps(trainer.state.max_steps)
        for epoch in run.epochs(self._epochs):
            self._check_extension()
            if trainer.state.global_step:
                trainer.control.should_training_stop = False  # of a finished run that is extended
            elif trainer.args.eval_on_start:
                trainer._evaluate(None, self._ignored_keys, skip_scheduler=True)
            self._train_epoch(run, epoch)
            if trainer.control.should_training_stop and epoch + 1 < self._epochs:
                break
        self._check_extension()

    def _check_extension(self) -> None:
        if self._progress.cut_at not in (None, self._trainer.state.max_steps):
            raise UsageError(
                f"the run in {self._run_dir} has ended within an epoch, at step {self._progress.cut_at}, and cannot "
                "go on from there. Use a new folder; onward.load_weights gives this run's weights to begin with"
            )

    def _train_epoch(self, run: Run, epoch: int) -> None:
        from transformers.trainer_utils import has_length

        trainer, progress, state = self._trainer, self._progress, self._trainer.state
        progress.batches = 0
        self._call("on_epoch_begin")
        self._logs.pass_on()
        self._evaluations.prepare_next_step()
        _set_epoch(self._loader, epoch)
        loader = _seekable(self._loader, trainer.accelerator)
        for batches in run.batches(loader, accumulate=trainer.args.gradient_accumulation_steps):
            if not (batches := batches[: progress.batches_in_epoch - progress.batches]):
                break  # as the trainer does where a sampler gives more than its length
            self._take_step(batches, epoch)
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                break
            self._evaluations.prepare_next_step()
        is_whole = progress.batches == progress.batches_in_epoch and has_length(self._loader)
        if state.global_step >= state.max_steps and not is_whole:
            progress.cut_at = state.max_steps
        self._call("on_epoch_end")
        self._log_save_evaluate(epoch)

    def _take_step(self, batches: list[Any], epoch: int) -> None:
        """Accumulates the batches' gradients and updates the weights, with the callbacks at the trainer's points."""
        trainer, model, args, state = self._trainer, self._model, self._trainer.args, self._trainer.state
        accelerator = trainer.accelerator
        batches, items = trainer.get_batch_samples(iter(batches), len(batches), args.device)
        trainer.current_gradient_accumulation_steps = len(batches)
        always_syncs = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        for number, inputs in enumerate(batches, 1):
            is_last = number == len(batches)
            accelerator.gradient_state._set_sync_gradients(is_last)
            if number == 1:
                self._call("on_step_begin")
            with nullcontext() if is_last or always_syncs else accelerator.no_sync(model):
                loss = trainer.training_step(model, inputs, items)
            self._count(inputs, loss)
            if not is_last:
                self._call("on_substep_end")
                if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                    return

        self._grad_norm = self._shortcuts.clip()
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._rate = trainer._get_learning_rate()
        if not (accelerator.optimizer_step_was_skipped or self._follows_score):
            trainer.lr_scheduler.step()
        self._shortcuts.zero_grad()

        state.global_step += 1
        state.epoch = epoch + self._progress.batches / self._progress.batches_in_epoch
        self._call("on_step_end")
        self._log_save_evaluate(epoch)

    def _count(self, inputs: Any, loss: torch.Tensor) -> None:
        """Adds a batch to the trainer's sums, without waiting for the device."""
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        trainer._tr_loss += loss
        trainer.current_flos += self._shortcuts.flos_of(inputs)
        trainer._track_num_input_tokens(inputs)
        self._progress.batches += 1

    def _log_save_evaluate(self, epoch: int) -> None:
        trainer, norm, keys = self._trainer, self._grad_norm, self._ignored_keys
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, norm, self._model, None, epoch, keys, self._started, learning_rate=self._rate
        )
        self._logs.pass_on()

    def _evaluate(self, of_trainer: Any, trial: None, ignored_keys: Any, skip_scheduler: bool = False) -> Any:
        """Stands in for the trainer's `_evaluate`. That of `eval_on_start` skips the scheduler, and is never best."""
        evaluate = partial(of_trainer, trial, ignored_keys, skip_scheduler=skip_scheduler)
        with self._masking.for_evaluation():
            return self._evaluations.evaluate(evaluate, is_ranked=not skip_scheduler)


def _set_epoch(loader: Any, epoch: int) -> None:
    """Also tells a batch sampler that Accelerate has wrapped, which its loader overlooks."""
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def _seekable(loader: Any, accelerator: Any) -> Any:
    """Gives the plain loader within Accelerate's, in which a run finds its place without reading up to it.

    That has this process's share already, and the trainer moves each batch itself. Only a loader for which the
    processes have to talk stays as it is.
    """
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    is_independent = type(loader) is DataLoaderShard and accelerator.use_seedable_sampler
    is_alone = type(loader) in (DataLoaderShard, DataLoaderDispatcher) and accelerator.num_processes == 1
    return loader.base_dataloader if is_independent or is_alone else loader
