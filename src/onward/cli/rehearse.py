"""The command `rehearse`."""

import argparse

from onward.cli.parser import CommandParser


def main(arguments: list[str]) -> int:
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

    from onward.tools.rehearse import rehearse  # it imports torch

    verdict = rehearse(command)
    print(verdict)
    return int(not verdict.is_exact)
