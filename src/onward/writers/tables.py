"""Writes tables as CSV files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.base.media import Table
from onward.base.spreadsheet import write_rows
from onward.runs.atomic import atomically, writing


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        writing(path),
        atomically(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write_rows(file, rows)


def write_tables(folder: Path, media: Mapping[str, Any]) -> list[Path]:
    """Writes each `Table` among the media as NAME.csv, by the last part of its name unless another shares that."""
    tables = {name: item for name, item in media.items() if isinstance(item, Table)}
    short = [name.rpartition("/")[2] for name in tables]
    paths: list[Path] = []
    for (name, table), last in zip(tables.items(), short, strict=True):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"[^\w.-]", "_", last if short.count(last) == 1 else name)
        while (path := folder / f"{stem}.csv") in paths:  # the names differ only in what a file's name cannot hold
            stem += "_"
        write_csv(path, [table.header, *table.rows])
        paths.append(path)
    return paths
