"""`onward.sweep`."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onward.base.errors import UsageError
from onward.config.file import FileKind, read_config
from onward.config.names import Flags
from onward.extras import require

if TYPE_CHECKING:
    from onward.config.recipe import Recipe
    from onward.tools.sweep.space import Space

_SPACE = FileKind("space", "lr: [1e-3, 1e-2]", "name a setting and its values")


def sweep(
    recipe: str | Callable[..., Any],
    run_dir: str | os.PathLike[str],
    space: Mapping[str, Any] | str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    search: str = "grid",
    trials: int | None = None,
    seeds: int = 1,
    prune_trials: bool = False,
    parallel: int | None = None,
    gpus: Sequence[int] = (),
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Runs or resumes a hyperparameter search over a recipe, and returns the rows of results.csv, the best first.

    On a signal it saves the running trials and exits the process, as `fit` does.

    Args:
        recipe: A recipe's name, or a typed function at the top level of a module that returns a Trainer.
        run_dir: The folder of the sweep, with a run folder in it for each trial.
        space: What varies, or a file of that. By setting: a list, {"uniform": [low, high]},
            {"log_uniform": [low, high]}, or a function that derives the value from the trial's other settings.
            A `fold` is not searched: each combination is trained on all of them, and ranked by the mean.
        settings: What all trials share.
        search: "grid", "random" or "tpe".
        trials: How many combinations a random or TPE search tries. Raise it to go on.
        seeds: How many seeds each combination is trained with. Raise it to add more.
        prune_trials: Stop those whose best score is worse than the median of the finished ones at the same validation.
        parallel: Worker processes; by default 1, or one for each of `gpus`. With 0 this process trains, as it does
            by default for a recipe that is defined in a notebook.
        gpus: The numbers of the GPUs to spread the trials over.
        progress: Whether to say what is going on.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__onward_recipe__"):
            raise UsageError(
                f'{frame.f_code.co_filename} is imported for its recipe; call sweep under `if __name__ == "__main__":`'
            )
    if not isinstance(space, Mapping | str | os.PathLike):
        raise UsageError(f"the space must be a dict of settings and their values, or a file, not {space!r:.80}")
    if not isinstance(settings, Mapping | None):
        raise UsageError(f"settings must be a dict of the recipe's settings, not {settings!r:.80}")
    from onward.config.recipe import Recipe  # jsonargparse is of no use to a training script

    opened = open_space(partial(Recipe, _name_of(recipe)), space, settings or {}, "the shared settings", ())
    from onward.tools.sweep.sweeping import Sweeping  # it imports Optuna, which is an extra

    return Sweeping(opened, search, trials, seeds, prune_trials, parallel, gpus, progress).run(run_dir)


def _name_of(recipe: str | Callable[..., Any]) -> str:
    """Returns the name by which workers, `onward resume` and `onward.load` will find it."""
    if isinstance(recipe, str):
        return recipe
    module, name = sys.modules.get(getattr(recipe, "__module__", "")), getattr(recipe, "__name__", "")
    if module is None or getattr(module, name, None) is not recipe:
        raise UsageError(
            f"a recipe must be a function at the top level of a module, so that its runs can name it, unlike "
            f"{recipe!r:.80}; pass what it needs as settings"
        )
    if module.__name__.startswith("onward.recipes."):
        return name
    if module.__spec__ is not None:  # also for `python -m package.script`
        return f"{module.__spec__.name}:{name}"
    file = getattr(module, "__file__", None) or ""
    return f"{file if file.endswith('.py') else module.__name__}:{name}"


def open_space(
    recipe: Callable[[], "Recipe"],
    space: Mapping[str, Any] | str | os.PathLike[str],
    shared: Mapping[str, Any],
    origin: str,
    flags: Flags,
) -> "Space":
    """Reads the space and checks it against the recipe. `origin` says where the `shared` settings come from."""
    source = "the space" if isinstance(space, Mapping) else os.fspath(space)
    given = space if isinstance(space, Mapping) else read_config(source, _SPACE)
    require("a sweep", "optuna", extra="sweep")
    from onward.tools.sweep.space import Space

    return Space(given, source, recipe(), (shared, origin, flags))
