"""The commands that try a recipe or a script out: `check`, `rehearse`, `profile` and `sweep`."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from onward.cli.parser import CommandParser
from onward.cli.train import add_recipe_options, chosen_recipe, imported_recipe
from onward.config.names import Flags
from onward.tools.sweep.api import open_space

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


def check(arguments: list[str]) -> int:
    parser = CommandParser(
        "check",
        "RECIPE [--config FILE] [--ignore-findings KINDS] [--NAME VALUE ...]",
        "Makes a dry run of a recipe in a few seconds, and reports what would spoil the real run. It writes nothing, "
        "and exits with 1 if it finds a fault.",
    )
    add_recipe_options(parser)
    parser.add_argument("--ignore-findings", metavar="KINDS", default="", help="kinds to ignore, as in leak,loss")
    options, flags = parser.split(arguments)
    if (trainer := _trainer_or_help(parser, options, flags)) is None:
        return 0
    report = trainer.check(ignore=options.ignore_findings.replace(",", " ").split())
    print(report)
    return 0 if report.ok else 1


def _trainer_or_help(parser: CommandParser, options: argparse.Namespace, flags: Flags) -> "Trainer | None":
    """Builds the trainer that the command line describes, or prints the help."""
    name, stored = chosen_recipe(parser, options)
    if name is None:
        parser.show_help()
        return None

    recipe = imported_recipe(options, name, stored, flags)
    if options.help:
        parser.show_help(*recipe.help())
        return None
    return recipe.build(recipe.resolve(stored, str(options.config), flags))[0]


def rehearse(arguments: list[str]) -> int:
    parser = CommandParser(
        "rehearse",
        "COMMAND...",
        "Runs a script that has an onward.Run for a few short epochs, in a temporary folder in place of its own. Then "
        "runs it again from a checkpoint in the middle, and compares the two. Any file that the loop itself writes is "
        "written as usual. The exit status is 1 if they differ.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py --lr 0.1")
    options = parser.parse_args(arguments)
    if options.help:
        return parser.show_help()
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command that trains, as in `onward rehearse python train.py`")

    from onward.tools.rehearse import rehearse as run_twice  # it imports torch

    verdict = run_twice(command)
    print(verdict)
    return int(not verdict.is_exact)


def profile(arguments: list[str]) -> int:
    parser = CommandParser(
        "profile",
        "RECIPE [--config FILE] [--out FILE] [--timed-steps N] [--NAME VALUE ...]",
        "Takes a few steps of a recipe, and says where the time goes and what to try. It writes a trace, and no run.",
    )
    add_recipe_options(parser)
    parser.add_argument("--out", metavar="FILE", default="onward-trace.json", help="the trace (default: %(default)s)")
    parser.add_argument("--timed-steps", metavar="N", type=int, help="steps to time (default: 50, or 10 s of them)")
    parser.add_overwrite_option()
    options, flags = parser.split(arguments)
    if (trainer := _trainer_or_help(parser, options, flags)) is None:
        return 0

    from onward.tools.profile import profile as measure  # it imports torch

    print(measure(trainer, options.out, steps=options.timed_steps, overwrite=options.overwrite))
    return 0


def sweep(arguments: list[str]) -> int:
    parser = CommandParser(
        "sweep",
        "RECIPE --run-dir DIR --space FILE [--NAME VALUE ...]",
        "Searches a recipe's hyperparameters, with a run folder for each trial. The recipe's flags set what all trials "
        "share. The same command again resumes the sweep, or joins it as one more worker.",
    )
    add_recipe_options(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="the folder of the sweep")
    parser.add_argument("--space", metavar="FILE", help="what varies, in YAML or JSON, as in `lr: [1e-3, 1e-2]`")
    parser.add_argument("--search", default="grid", metavar="KIND", help="grid, random or tpe (default: grid)")
    parser.add_argument("--trials", type=int, metavar="N", help="the combinations that random or tpe tries")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each combination (default: 1)")
    parser.add_argument("--prune-trials", action="store_true", help="stop the trials that are worse than the median")
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="worker processes; 0 trains in this one (default: 1, or one a GPU)"
    )
    parser.add_argument("--gpus", metavar="LIST", help="the GPUs to spread the trials over, as in 0,1")
    parser.add_argument("--quiet", action="store_true", help="print warnings and errors only")
    options, flags = parser.split(arguments)
    name, stored = chosen_recipe(parser, options)
    if name is None:
        return parser.show_help()
    if options.help:
        return parser.show_help(*imported_recipe(options, name, stored, flags).help())
    if options.run_dir is None or options.space is None:
        parser.error("a sweep needs --run-dir DIR and --space FILE")
    recipe = partial(imported_recipe, options, name, stored, flags)
    space = open_space(recipe, options.space, stored, str(options.config), flags)
    from onward.tools.sweep.sweeping import Sweeping  # it imports Optuna, which is an extra

    progress = not options.quiet
    gpus = [] if options.gpus is None else [gpu.strip() for gpu in options.gpus.split(",")]
    Sweeping(
        space, options.search, options.trials, options.seeds, options.prune_trials, options.parallel, gpus, progress
    ).run(options.run_dir)
    return 0
