"""Rebuilds a run's trainer from the recipe and the settings in its folder."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.compute.weights import as_in_training, load_into
from onward.config.flags import Flags, option
from onward.config.recipe import Recipe
from onward.config.stored import RUN_THE_SCRIPT, stored_config
from onward.core.durations import duration
from onward.core.errors import OnwardWarning
from onward.core.seeding import preserved_randomness
from onward.loop.checkpointer import clock_of
from onward.loop.surroundings import adopt_surroundings
from onward.loop.trainer import Trainer
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.folder import RunFolder
from onward.store.weights import find_checkpoint, named_or_best, weights_in


def rebuilt(
    run: str | os.PathLike[str], flags: Flags = (), instead: str = RUN_THE_SCRIPT
) -> tuple[Trainer, dict[str, Any]]:
    """The run's trainer as its recipe builds it, and its config."""
    name, stored = stored_config(run, instead)
    with preserved_randomness(torch.cuda.default_generators):
        recipe = Recipe(name)
        return recipe.build(recipe.resolve(stored, str(Path(run, "config.yaml")), flags))


@dataclass
class Restored:
    """A rebuilt trainer whose clock, seed and scheduled values are those of a checkpoint.

    Attributes:
        trainer: Its model is in eval mode, on the device where the recipe built it.
        config: The recipe and its settings, with any that were overridden.
        saved: The checkpoint.
        is_best: Whether it was chosen as the best.
    """

    trainer: Trainer
    config: dict[str, Any]
    saved: AnyCheckpoint
    is_best: bool

    def use(self, average: bool | str | None) -> None:
        """Puts the checkpoint's weights into the model; `average` is as in `load_weights`."""
        with as_in_training(self.trainer.model):
            load_into(self.trainer.model, weights_in(self.saved, average, scored=self.is_best))


def restore(
    run: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    average: bool | str | None = None,
    flags: Flags = (),
) -> Restored:
    """It reads the folder, and never writes to it. Without a `checkpoint`: the best, or else the last."""
    stored_config(run)  # a script's run is refused before anything is said of its checkpoints
    info, which = RunFolder(run).require_info(), named_or_best(run, checkpoint)
    saved = find_checkpoint(run, which)
    trainer, config = rebuilt(run, flags)
    for key in sorted(trainer.derived.keys() & dict(flags).keys() - {"batch_size"}):
        if config[key] != (trained := info["settings"].get(f"config.{key}", config[key])):
            warnings.warn(
                f"the model was trained with {key} {trained!r:.80}, so this {option(key)} may spoil its outputs",
                OnwardWarning,
                stacklevel=3,
            )
    if "seed" not in dict(flags):
        trainer.seed = info["seed"]
    elif trainer.seed is None:
        trainer.seed = config["seed"]
    trainer._past.clock = clock_of(saved, duration(info["horizon"]))
    adopt_surroundings(saved, trainer, trainer.clock)
    restored = Restored(trainer, config, saved, which == "best")
    restored.use(average)
    trainer.model.eval()
    return restored
