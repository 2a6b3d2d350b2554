"""`onward samples`."""

import sys
from contextlib import redirect_stdout

from onward.cli.parser import CommandParser


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "samples",
        "RUN --step N [--show] [--json] [--NAME VALUE ...]",
        "Lists the samples that a step saw, by source and index, without training. Other flags override the "
        "recipe's settings, such as the path of its data. The run folder is only read.",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run folder")
    parser.add_argument("--step", type=int, metavar="N", help="the optimizer step; the first is 1")
    parser.add_argument("--show", action="store_true", help="load the samples, and print them too")
    parser.add_argument("--json", action="store_true", help="print a list with an object for each sample")
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None or options.step is None:
        parser.error("name a run folder and a --step")

    # This imports torch, which the help and the complaints above need not wait for.
    from onward.tools.samples.listing import samples_of
    from onward.tools.samples.text import as_json, as_text

    with redirect_stdout(sys.stderr):  # what a recipe prints
        samples = samples_of(options.run, options.step, flags, load=options.show)
    print(as_json(samples) if options.json else as_text(samples, options.step, show=options.show))
    return 0
