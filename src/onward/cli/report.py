"""`onward report`."""

import sys
from pathlib import Path

from onward.cli.parser import CommandParser
from onward.tools.report import write_report
from onward.tools.status import printable


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "report",
        "RUN... --out FILE",
        "Writes one self-contained HTML page: the curves of the runs, with back-offs, rollbacks and restarts, where "
        "the time went, and the settings that differ. Runs may be in progress. The exit status is 1 if a folder "
        "could not be read.",
    )
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page to write, such as report.html")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        return parser.show_help()
    if not options.runs:
        parser.error("name a run folder, or a folder of runs")
    if options.out is None or options.out.suffix.lower() not in (".html", ".htm"):  # and so never a file of a run
        parser.error("name an HTML file to write, as in --out report.html")
    left_out = write_report(options.runs, options.out.expanduser())
    for status in left_out:
        print(f"onward: warning: {printable(status.reason)}; the report goes without it", file=sys.stderr)
    print(f"wrote {printable(options.out)}", file=sys.stderr)
    return int(bool(left_out))
