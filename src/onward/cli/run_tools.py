"""The commands that look into runs: `status`, `report`, `samples` and `replay`."""

import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from json import dumps
from pathlib import Path

from onward.base.spreadsheet import write_rows
from onward.cli.parser import CommandParser
from onward.runs.formats import strict
from onward.tools.results import csv_lines, rows_of_runs
from onward.tools.status import UNREADABLE, printable, show_table, statuses


def status(arguments: list[str]) -> int:
    parser = CommandParser(
        "status",
        "RUN... [--json | --csv]",
        "Shows whether each run is running, stalled, interrupted, finished or failed, how far it has come, its "
        "best score and why it ended. It changes nothing. The exit status is 1 if a folder could not be read.",
    )
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each run")
    parser.add_argument("--csv", action="store_true", help="print the settings and the scores, with a row for each run")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        return parser.show_help()
    if not options.runs:
        parser.error("name a run folder, or a folder of runs")
    if options.json and options.csv:
        parser.error("choose either --json or --csv")
    rows = statuses(options.runs)
    if options.csv:
        lines = csv_lines(rows_of_runs(rows))
        if sys.stdout.isatty():
            lines = [[printable(cell) if isinstance(cell, str) else cell for cell in line] for line in lines]
        write_rows(sys.stdout, lines)
    elif options.json:
        print(dumps(strict([asdict(row) for row in rows]), indent=2))
    else:  # into a pipe, each run stays one line
        print(show_table(rows, shutil.get_terminal_size(fallback=(0, 0)).columns))
    return int(any(row.state == UNREADABLE for row in rows))


def report(arguments: list[str]) -> int:
    parser = CommandParser(
        "report",
        "RUN... --out FILE",
        "Writes one self-contained HTML page: the curves of the runs, with back-offs, rollbacks and restarts, where "
        "the time went, and the settings that differ. Runs may be in progress. The exit status is 1 if a folder "
        "could not be read.",
    )
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page to write, such as report.html")
    parser.add_overwrite_option()
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        return parser.show_help()
    if not options.runs:
        parser.error("name a run folder, or a folder of runs")
    if options.out is None or options.out.suffix.lower() not in (".html", ".htm"):
        parser.error("name an HTML file to write, as in --out report.html")

    from onward.tools.report import write_report  # it imports NumPy, which `status` need not wait for

    left_out = write_report(options.runs, options.out, overwrite=options.overwrite)
    for row in left_out:
        print(f"onward: warning: {printable(row.reason)}; the report goes without it", file=sys.stderr)
    print(f"wrote {printable(options.out)}", file=sys.stderr)
    return int(bool(left_out))


def samples(arguments: list[str]) -> int:
    parser = CommandParser(
        "samples",
        "RUN --step N [--show] [--json] [--NAME VALUE ...]",
        "Lists the samples that a step saw, by source and index, without training. Other flags override the "
        "recipe's settings, such as the path of its data. The run folder is only read.",
    )
    parser.add_run_argument()
    parser.add_argument("--step", type=int, metavar="N", help="the optimizer step; the first is 1")
    parser.add_argument("--show", action="store_true", help="load the samples, and print them too")
    parser.add_argument("--json", action="store_true", help="print a list with an object for each sample")
    parser.add_trust_option()
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None or options.step is None:
        parser.error("name a run folder and a --step")

    # This imports torch, which the help and the complaints above need not wait for.
    from onward.tools.samples.listing import as_json, as_text, samples_of

    with redirect_stdout(sys.stderr):  # what a recipe prints
        samples = samples_of(options.run, options.step, flags, load=options.show, trust_code=options.trust_code)
    print(as_json(samples) if options.json else as_text(samples, options.step, show=options.show))
    return 0


def replay(arguments: list[str]) -> int:
    parser = CommandParser(
        "replay",
        "RUN --step N [--out DIR] [--debug] [--inexact] [--NAME VALUE ...]",
        "Rebuilds the weights, the optimizer state and the batches from just before a step, and confirms the way "
        "there against the log. Other flags override the recipe's settings, such as the path of its data. The run "
        "folder is only read.",
    )
    parser.add_run_argument()
    parser.add_argument("--step", type=int, metavar="N", help="the optimizer step to stop before; the first is 1")
    parser.add_argument("--out", "--output", metavar="DIR", help="a folder for the weights, state and batches")
    parser.add_argument("--debug", action="store_true", help="take that step, and find its first NaN or infinity")
    parser.add_argument("--inexact", action="store_true", help="go on although the replay differs from the log")
    parser.add_overwrite_option()
    parser.add_trust_option()
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None or options.step is None:
        parser.error("name a run folder and a --step")

    # These import torch, which the help and the complaints above need not wait for.
    from onward.tools.replay.api import replay as rebuild_step
    from onward.tools.restore import rebuilt

    with redirect_stdout(sys.stderr):  # what a recipe prints
        trainer = rebuilt(options.run, flags, trust_code=options.trust_code)[0] if flags else None
        result = rebuild_step(
            options.run,
            options.step,
            trainer=trainer,
            out=options.out,
            debug=options.debug,
            inexact=options.inexact,
            overwrite=options.overwrite,
            trust_code=options.trust_code,
        )
    print(result)
    if options.debug and result.cause is None:
        print(f"the loss, the gradients and the weights stay finite in step {result.step}")
    if options.out is not None:
        print(f"wrote {options.out}")
    return 0
