"""`onward profile`."""

from onward.cli.check import trainer_or_help
from onward.cli.parser import CommandParser
from onward.cli.train import add_recipe_options


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "profile",
        "RECIPE [--config FILE] [--out FILE] [--timed-steps N] [--NAME VALUE ...]",
        "Takes a few steps of a recipe, and says where the time goes and what to try. It writes a trace, and no run.",
    )
    add_recipe_options(parser)
    parser.add_argument("--out", metavar="FILE", default="onward-trace.json", help="the trace (default: %(default)s)")
    parser.add_argument("--timed-steps", metavar="N", type=int, help="steps to time (default: 50, or 10 s of them)")
    options, flags = parser.split(arguments)
    if (trainer := trainer_or_help(parser, options, flags)) is None:
        return 0

    from onward.tools.profile import profile  # it imports torch

    print(profile(trainer, options.out, steps=options.timed_steps))
    return 0
