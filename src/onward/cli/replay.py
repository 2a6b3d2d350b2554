"""`onward replay`."""

import sys
from contextlib import redirect_stdout

from onward.cli.parser import CommandParser


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "replay",
        "RUN --step N [--out DIR] [--debug] [--inexact] [--NAME VALUE ...]",
        "Rebuilds the weights, the optimizer state and the batches from just before a step, and confirms the way "
        "there against the log. Other flags override the recipe's settings, such as the path of its data. The run "
        "folder is only read.",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run folder")
    parser.add_argument("--step", type=int, metavar="N", help="the optimizer step to stop before; the first is 1")
    parser.add_argument("--out", "--output", metavar="DIR", help="a folder for the weights, state and batches")
    parser.add_argument("--debug", action="store_true", help="take that step, and find its first NaN or infinity")
    parser.add_argument("--inexact", action="store_true", help="go on although the replay differs from the log")
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None or options.step is None:
        parser.error("name a run folder and a --step")

    # These import torch, which the help and the complaints above need not wait for.
    from onward.tools.replay.api import replay
    from onward.tools.restore import rebuilt

    with redirect_stdout(sys.stderr):  # what a recipe prints
        trainer = rebuilt(options.run, flags)[0] if flags else None
        result = replay(
            options.run, options.step, trainer=trainer, out=options.out, debug=options.debug, inexact=options.inexact
        )
    print(result)
    if options.debug and result.cause is None:
        print(f"the loss, the gradients and the weights stay finite in step {result.step}")
    if options.out is not None:
        print(f"wrote {options.out}")
    return 0
