"""What a checkpoint holds of a trainer."""

import json
import math
import os
import re
from collections import Counter
from dataclasses import fields
from typing import Any

from onward.objects.baseline import Followed

# The names of logged times, which would make two equal runs' logs and checkpoints differ. The run has its own.
TIMES = re.compile(r"(.*_)?(runtime|per_second|step_time|preparation_time)")

_OF_STATE = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step")
_OF_TRAINER = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
# Each start sets these, and a callback may adjust them.
_INTERVALS = {"logging_steps", "eval_steps", "save_steps", "max_steps"}
_OF_TOKENIZER = {"padding_side", "truncation_side", "model_max_length"}
# A trainer's attributes that are saved in another way, or that each start makes anew.
_NOT_FOLLOWED = (
    *_OF_TRAINER,
    *("model_wrapped", "state", "control", "callback_handler", "accelerator", "processing_class", "gather_function"),
    *("train_dataset", "data_collator", "_train_dataloader", "_eval_dataloaders", "_gen_kwargs"),
    *("hub_model_id", "push_in_progress", "model_preparation_time", "_signature_columns", "_mixed_mesh_grads"),
)


class Progress:
    """How far the trainer has come: its `state`, its `control` and its sum of losses.

    Attributes:
        batches: How many of this epoch's are trained on.
        logged: How many entries of `state.log_history` are in the run's log.
        cut_at: The limit of steps that has ended the run within an epoch, if one has.
        lost_best: The trainer's `best_model_checkpoint`, if that folder is gone, as on another machine.
    """

    def __init__(self, trainer: Any, batches_in_epoch: int) -> None:
        self._trainer, self.batches_in_epoch = trainer, batches_in_epoch
        self.batches = self.logged = 0
        self.cut_at: int | None = None
        self.lost_best: str | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint or self.lost_best
        return {
            "batches": [self.batches, self.batches_in_epoch],
            "cut_at": self.cut_at,
            "trainer": {name: getattr(trainer, name) for name in _OF_TRAINER},
            "state": {name: getattr(trainer.state, name) for name in _OF_STATE} | {"best_model_checkpoint": best},
            "control": dict(vars(trainer.control)),
            "log_history": json.dumps(list(map(_without_times, trainer.state.log_history)), default=_as_json),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        vars(trainer).update(stored["trainer"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device, copy=True)
        vars(trainer.control).update(stored["control"])
        vars(state).update(stored["state"], log_history=json.loads(stored["log_history"]))
        best = state.best_model_checkpoint
        is_whole = best and os.path.isfile(os.path.join(best, "trainer_state.json"))  # which is written last
        state.best_model_checkpoint, self.lost_best = (best, None) if is_whole else (None, best)
        done, of_epoch = stored["batches"]
        self.batches = done * self.batches_in_epoch // of_epoch  # with another batch size, the same share is done
        self.cut_at, self.logged = stored["cut_at"], len(state.log_history)


def _without_times(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if TIMES.fullmatch(name) else value for name, value in entry.items()}


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def state_of(trainer: Any, progress: Progress) -> dict[str, Any]:
    """Gives the `state` of the run. What else changes in the trainer, such as GRPO's completions, the run finds."""
    scheduler, optimizer = trainer.lr_scheduler, trainer.optimizer
    if getattr(scheduler, "optimizer", None) is optimizer.optimizer:  # the user has made both, before Accelerate's wrap
        optimizer = optimizer.optimizer
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    is_tokenizer = hasattr(tokenizer, "padding_side")
    return {
        "model": trainer.model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": trainer.accelerator.scaler,
        "progress": progress,
        "trainer": Followed(trainer, _NOT_FOLLOWED),
        "state": Followed(trainer.state, {field.name for field in fields(trainer.state)} - _INTERVALS),
        "args": Followed(trainer.args),
        "tokenizer": Followed(tokenizer, vars(tokenizer).keys() - _OF_TOKENIZER) if is_tokenizer else None,
        "callbacks": _callbacks_of(trainer),
    }


def _callbacks_of(trainer: Any) -> dict[str, Followed]:
    """Names them by their class. Those of `report_to` hold a connection, and no state of the training."""
    named, seen = {}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        if not type(callback).__module__.startswith("transformers.integrations"):
            seen[name := type(callback).__name__] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = Followed(callback)
    return named
