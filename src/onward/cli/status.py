"""`onward status`."""

from dataclasses import asdict
from json import dumps

from onward.cli.parser import CommandParser
from onward.runs.formats import strict
from onward.tools.status import UNREADABLE, show_table, statuses


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "status",
        "RUN... [--json]",
        "Shows whether each run is running, stalled, interrupted, finished or failed, how far it has come, its "
        "best score and why it ended. It changes nothing. The exit status is 1 if a folder could not be read.",
    )
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each run")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        return parser.show_help()
    if not options.runs:
        parser.error("name a run folder, or a folder of runs")
    rows = statuses(options.runs)
    print(dumps(strict([asdict(row) for row in rows]), indent=2) if options.json else show_table(rows))
    return int(any(row.state == UNREADABLE for row in rows))
