"""`from_transformers`, and the object that it returns."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from onward.api import Compute, Duration, Keep, Run, UsageError, Writer
from onward.integrations.transformers.arguments import monitor_of, refuse_what_is_not_honoured, settings_of
from onward.integrations.transformers.patching import assigned
from onward.integrations.transformers.training import Training

# onward shows the progress and answers SIGTERM itself.
_REPLACED_CALLBACKS = {"ProgressCallback", "NotebookProgressCallback", "PrinterCallback", "JITCheckpointCallback"}


def from_transformers(
    trainer: Any,
    *,
    save_every: int | str | Duration | None = None,
    keep: int | str | Keep | None = None,
    compute: Compute | None = None,
) -> "TransformersTrainer":
    """Gives an unchanged Hugging Face `Trainer`, or a subclass such as TRL's, exact resuming and a run folder.

    Call `fit(run_dir)` on the result in place of `trainer.train()`. Like that, it returns a `TrainOutput`. It also
    takes `writers`, `progress`, `accept_changes` and `config` as `Trainer.fit` does, and `ignore_keys_for_eval`. All
    else is said by the `TrainingArguments`. What cannot be honoured is refused by name.

    Example:
        onward.from_transformers(trainer).fit("runs/first")
        trainer.save_model("my-model")

    Args:
        trainer: A `transformers.Trainer`.
        save_every: The interval between the checkpoints that the run resumes from. By default it is as short as is
            cheap, from 15 s to 5 min. One is also saved at each new best score and at the end.
        keep: How many of the best checkpoints to keep, "all", or a `Keep`.
        compute: A `Compute` with a `timeout` or `deterministic`. Devices and precision are the trainer's.
    """
    refuse_what_is_not_honoured(trainer)
    return TransformersTrainer(trainer, {"save_every": save_every, "keep": keep, "compute": compute})


class TransformersTrainer:
    """Trains a `transformers.Trainer` in a run folder."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer, self._options = trainer, options

    def fit(
        self,
        run_dir: str | os.PathLike[str],
        *,
        writers: Sequence[Writer] = (),
        progress: bool = True,
        accept_changes: bool = False,
        config: Mapping[str, Any] | None = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """Trains, or resumes from the run folder's newest checkpoint, and returns what `trainer.train()` would."""
        trainer = self.trainer
        refuse_what_is_not_honoured(trainer)
        if not isinstance(config, Mapping | None):
            raise UsageError("fit takes its config as a dict, such as vars(arguments)")
        options: dict[str, Any] = {"writers": writers, "progress": progress, "accept_changes": accept_changes}
        options |= self._options | monitor_of(trainer)
        # A line is written at each step at which the trainer has logged.
        make_run = partial(Run, run_dir, seed=trainer.args.seed, log_every=1, **options)
        training = Training(trainer, run_dir, make_run, settings_of(trainer) | dict(config or {}))
        handler = trainer.callback_handler
        with (
            assigned(trainer, _inner_training_loop=training.train),
            assigned(trainer.args, save_only_model=True),  # the run's own checkpoints have all the rest
            assigned(handler, callbacks=[callback for callback in handler.callbacks if not _is_replaced(callback)]),
        ):
            return trainer.train(ignore_keys_for_eval=ignore_keys_for_eval) if ignore_keys_for_eval else trainer.train()


def _is_replaced(callback: Any) -> bool:
    kind = type(callback)
    return kind.__name__ in _REPLACED_CALLBACKS and kind.__module__.startswith("transformers.")
