"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.base.media import Table
from onward.runs.atomic import atomically, writing

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_text(value: object) -> str:
    """Puts an apostrophe before what a spreadsheet would take for a formula."""
    text = str(value)
    return "'" + text if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        writing(path),
        atomically(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(
            [cell if isinstance(cell, int | float | None) else as_text(cell) for cell in row] for row in rows
        )


def write_tables(folder: Path, media: Mapping[str, Any]) -> list[Path]:
    """Writes each `Table` among the media as NAME.csv, by the last part of its name unless another shares that."""
    tables = {name: item for name, item in media.items() if isinstance(item, Table)}
    short = [name.rpartition("/")[2] for name in tables]
    paths = []
    for (name, table), last in zip(tables.items(), short, strict=True):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"[^\w.-]", "_", last if short.count(last) == 1 else name)
        paths.append(folder / f"{stem}.csv")
        write_csv(paths[-1], [table.header, *table.rows])
    return paths
