"""CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_text(value: object) -> str:
    """Puts an apostrophe before what a spreadsheet would take for a formula."""
    text = str(value)
    return "'" + text if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(file).writerows(
        [cell if isinstance(cell, int | float | None) else as_text(cell) for cell in row] for row in rows
    )
