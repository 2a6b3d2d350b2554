"""Rebuilds a run's trainer from the recipe and the settings in its folder."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from onward.base.errors import OnwardWarning
from onward.base.seeding import preserved_randomness
from onward.checkpoints.find import Found, Which, find_or_warn
from onward.config.flags import Flags, option
from onward.config.recipe import Recipe
from onward.config.stored import RUN_THE_SCRIPT, stored_config
from onward.loop.load import at_checkpoint
from onward.loop.trainer import Trainer
from onward.runs.layout import CONFIG
from onward.runs.locate import open_run
from onward.runs.records import CONFIG_PREFIX


def rebuilt(
    run: str | os.PathLike[str], flags: Flags = (), instead: str = RUN_THE_SCRIPT
) -> tuple[Trainer, dict[str, Any]]:
    """Builds the run's trainer by its recipe, and gives its config too."""
    name, stored = stored_config(run, instead)
    with preserved_randomness(torch.cuda.default_generators):
        recipe = Recipe(name)
        trainer, config = recipe.build(recipe.resolve(stored, os.path.join(run, CONFIG), flags))
    trainer.remembered.recall_from(open_run(run))
    return trainer, config


@dataclass
class Restored:
    """A rebuilt trainer whose clock, seed and scheduled values are those of a checkpoint.

    Attributes:
        trainer: Its model is in eval mode, on the device where the recipe built it.
        config: The recipe and its settings, with any that were overridden.
        found: The checkpoint.
    """

    trainer: Trainer
    config: dict[str, Any]
    found: Found


def restore(
    run: str | os.PathLike[str],
    checkpoint: Which | None = None,
    *,
    average: bool | str | None = None,
    flags: Flags = (),
) -> Restored:
    """Rebuilds the trainer at a checkpoint: by default the best, or else the last. It never writes to the folder."""
    stored_config(run)  # a script's run is refused before anything is said of its checkpoints
    found = find_or_warn(run, checkpoint)
    trainer, config = rebuilt(run, flags)
    settings = found.info.settings if found.info else {}
    for key in sorted(trainer.derived.keys() & dict(flags).keys() - {"batch_size"}):
        if config[key] != (trained := settings.get(CONFIG_PREFIX + key, config[key])):
            warnings.warn(
                f"the model was trained with {key} {trained!r:.80}, so this {option(key)} may spoil its outputs",
                OnwardWarning,
                stacklevel=3,
            )
    if "seed" not in dict(flags):
        trainer.seed = found.seed()
    elif trainer.seed is None:
        trainer.seed = config["seed"]
    with at_checkpoint(trainer, found, average, for_good=True) as clock:
        trainer._fit_state.clock = clock
    trainer.model.eval()
    return Restored(trainer, config, found)
