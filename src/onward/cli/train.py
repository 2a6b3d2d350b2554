"""`onward train`, and what `onward resume` shares with it."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.base.errors import UsageError, not_among
from onward.cli.launcher import supervision_of
from onward.cli.parser import CommandParser
from onward.config.file import read_config
from onward.config.flags import Flags
from onward.config.hints import typed
from onward.config.importing import FORMS


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "train",
        "RECIPE [--run-dir DIR] [--config FILE] [--NAME VALUE ...]",
        "Trains a recipe. The same command again resumes the run. `onward train RECIPE --help` adds the "
        "recipe's own settings to this list.",
    )
    add_recipe_options(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="the run folder (default: runs/ and the recipe's name)")
    parser.add_argument("--start-from", metavar="PATH", help="weights for a new run: a run, a checkpoint or a file")
    add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["train", *arguments]
    name, stored = chosen_recipe(parser, options)
    if name is None:
        return parser.show_help()
    return train(parser, options, flags, name, stored)


def add_recipe_options(parser: CommandParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=f"{FORMS} (default: the config's own)")
    parser.add_argument("--config", metavar="FILE", help="settings in YAML or JSON; flags override them")


def chosen_recipe(parser: CommandParser, options: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    """Gives the recipe's name, which only `--help` may go without, and the content of the config file."""
    stored = {} if options.config is None else read_config(options.config)
    name = options.recipe or typed(stored.get("recipe"), str)
    if not isinstance(name, str) and not options.help:
        parser.error(f"name a recipe: {FORMS}")
    return name if isinstance(name, str) else None, stored


def add_training_options(parser: CommandParser) -> None:
    parser.add_argument("--accept-changes", action="store_true", help="resume although settings differ from the run's")
    parser.add_argument("--print-config", action="store_true", help="print every setting as YAML, and do not train")
    parser.add_argument(
        "--processes", type=int, default=1, metavar="N", help="multi-GPU training: processes on this machine"
    )
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="N",
        help="start again after a hang, a crash or a kill, up to N times",
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        help="the longest time without progress, such as '15 min' (default: the recipe's Compute)",
    )
    parser.add_argument(
        "--track", action="append", default=[], metavar="NAME", help="also log to wandb, mlflow, or both: a,b"
    )
    parser.add_argument("--quiet", action="store_true", help="print warnings and errors only")


def train(
    parser: CommandParser, options: argparse.Namespace, flags: Flags, name: str, stored: Mapping[str, Any], **more: Any
) -> int:
    """Builds the recipe and fits it. `stored` is the content of `options.config`, and `more` goes to `fit`."""
    # These import torch, which the help and the complaints above need not wait for.
    from onward.base.describe import to_yaml
    from onward.config.recipe import Recipe
    from onward.core.settings import ChangedSettingsError
    from onward.runs.locate import open_run

    with redirect_stdout(sys.stderr if options.print_config else sys.stdout):  # a module may print as it is imported
        recipe = Recipe(name)
    if options.help:
        return parser.show_help(*recipe.help())
    writers = _trackers(",".join(options.track)) if options.track else []
    supervision = supervision_of(options)
    config = recipe.resolve(stored, str(options.config), flags)
    if options.print_config:
        print(to_yaml(config), end="")
        return 0
    run_dir = Path("runs", recipe.title) if options.run_dir is None else options.run_dir
    open_run(run_dir).info()  # refuses a foreign folder before the recipe spends time on its data
    if supervision.is_needed():
        return supervision.launch(options.command_line)
    trainer, config = recipe.build(config)
    if supervision.timeout is not None:
        trainer.compute = replace(trainer.compute, timeout=supervision.timeout)
    try:
        trainer.fit(
            run_dir,
            writers=writers,
            progress=not options.quiet,
            start_from=options.start_from,
            accept_changes=options.accept_changes,
            config=config,
            **more,
        )
    except ChangedSettingsError as error:
        raise UsageError(str(ChangedSettingsError(error.folder, error.changes, "--accept-changes"))) from None
    return 0


def _trackers(names: str) -> list[Any]:
    from onward.integrations.trackers.writers import MLflow, WandB

    known = {"wandb": WandB, "mlflow": MLflow}
    chosen = dict.fromkeys(name.strip().lower() for name in names.split(","))
    for name in chosen.keys() - known.keys():
        raise not_among("--track", name, "the trackers", known)
    return [known[name]() for name in chosen]
