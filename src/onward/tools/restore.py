"""Rebuilds a run's trainer from the recipe and the settings in its folder, and scores its checkpoints."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.base.errors import OnwardWarning, UsageError
from onward.base.seeding import preserved_randomness
from onward.checkpoints.find import Found, Which, find_or_warn
from onward.config.names import Flags, option
from onward.config.recipe import recipe_of_folder
from onward.config.stored import RUN_THE_SCRIPT, stored_config
from onward.evaluation.scoring import score_sets
from onward.loop.experiment import plan_for
from onward.loop.hook import offered
from onward.loop.load import at_checkpoint
from onward.loop.trainer import Trainer, evaluating
from onward.runs.layout import CONFIG
from onward.runs.locate import open_run
from onward.runs.records import CONFIG_PREFIX
from onward.tools.rebuilt_proof import RebuiltProof


def rebuilt(
    run: str | os.PathLike[str], flags: Flags = (), instead: str = RUN_THE_SCRIPT, *, trust_code: bool = False
) -> tuple[Trainer, dict[str, Any]]:
    """Builds the run's trainer by its recipe, and gives its config too."""
    name, stored = stored_config(run, instead)
    with preserved_randomness(torch.cuda.default_generators):
        source = os.path.join(run, CONFIG)
        recipe = recipe_of_folder(name, stored, source, flags, trust_code=trust_code)
        trainer, config = recipe.build(recipe.resolve(stored, source, flags))
    trainer.remembered.recall_from(open_run(run))
    if trainer.remembered.when_rebuilt is not None:
        trainer.remembered.when_rebuilt()
    return trainer, config


def settings_help(run: str, *, trust_code: bool) -> tuple[str, dict[str, tuple[str, str]]]:
    """Gives `Recipe.help` for the recipe of a run."""
    return recipe_of_folder(stored_config(run)[0], {}, os.path.join(run, CONFIG), trust_code=trust_code).help()


def proved(
    run: str | os.PathLike[str],
    found: Found,
    flags: Flags = (),
    instead: str = RUN_THE_SCRIPT,
    *,
    scores: bool = False,
    accept_changes: bool = False,
    trust_code: bool = False,
) -> tuple[Trainer, dict[str, Any]]:
    """Rebuilds the trainer for a checkpoint's weights, and refuses it if it is no longer the run's.

    With `scores` that goes for its loss and its test data too.
    """
    trainer, config = rebuilt(run, flags, instead, trust_code=trust_code)
    if found.info is not None and not accept_changes:
        RebuiltProof(open_run(run), found.info, trainer, overridden=bool(flags), scores=scores).require(
            found.saved.step
        )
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
    scores: bool = False,
    accept_changes: bool = False,
    trust_code: bool = False,
) -> Restored:
    """Rebuilds the trainer at a checkpoint: by default the best, or else the last. It never writes to the folder."""
    stored_config(run)  # a script's run is refused before anything is said of its checkpoints
    found = find_or_warn(run, checkpoint)
    trainer, config = proved(run, found, flags, scores=scores, accept_changes=accept_changes, trust_code=trust_code)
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
        trainer._fit_state.clock, trainer._fit_state.restored = clock, found.info
    trainer.model.eval()
    return Restored(trainer, config, found)


def score(restored: Restored, only: bool | str | None, tables: Path | None) -> tuple[str, dict[str, float]]:
    """Gives "test" or "val", and the scores of the live weights and of each average, or of `only` one average."""
    trainer = restored.trainer
    if trainer.test is not None:
        split, plan = "test", plan_for(trainer, trainer.test)
    elif trainer.validations:
        warnings.warn("the recipe has no test data, so its validation data is scored", OnwardWarning, stacklevel=1)
        split, plan = "val", trainer.validations[0]
    else:
        raise UsageError(f"the recipe {restored.config['recipe']} has no test data; give its Trainer test=...")
    averages = restored.found.saved.averages
    swapped_in = {hook.name for hook in trainer.hooks if offered([hook], "_scored_model")}  # scored as the plain ones
    others = [name for name in averages if name not in swapped_in]
    chosen = ["", *others] if only is None else averages if only is True else [str(only)]
    scores: dict[str, float] = {}
    with evaluating(trainer, plan, split) as evaluator:
        for average in chosen:
            with at_checkpoint(trainer, restored.found, average) as clock:
                for scored in score_sets(evaluator, clock, under=split, average=average, tables=tables):
                    scores |= scored.prefixed_values
    return split, scores
