"""`onward check`, and what `onward profile` shares with it."""

import argparse
from typing import TYPE_CHECKING

from onward.cli.parser import CommandParser
from onward.cli.train import add_recipe_options, chosen_recipe
from onward.config.flags import Flags

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "check",
        "RECIPE [--config FILE] [--ignore-findings KINDS] [--NAME VALUE ...]",
        "Makes a dry run of a recipe in a few seconds, and reports what would spoil the real run. It writes nothing, "
        "and exits with 1 if it finds a fault.",
    )
    add_recipe_options(parser)
    parser.add_argument("--ignore-findings", metavar="KINDS", default="", help="kinds to ignore, as in leak,loss")
    options, flags = parser.split(arguments)
    if (trainer := trainer_or_help(parser, options, flags)) is None:
        return 0
    report = trainer.check(ignore=options.ignore_findings.replace(",", " ").split())
    print(report)
    return 0 if report.ok else 1


def trainer_or_help(parser: CommandParser, options: argparse.Namespace, flags: Flags) -> "Trainer | None":
    """Builds the trainer that the command line describes, or prints the help."""
    name, stored = chosen_recipe(parser, options)
    if name is None:
        parser.show_help()
        return None

    from onward.config.recipe import (
        Recipe,  # it imports torch, which the help and the complaints above need not wait for
    )

    recipe = Recipe(name)
    if options.help:
        parser.show_help(*recipe.help())
        return None
    return recipe.build(recipe.resolve(stored, str(options.config), flags))[0]
