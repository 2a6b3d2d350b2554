"""Streams the values in data files, each as it was written and with its place.

JSON and CSV do not pass through Arrow, which gives a column one type: 1 would become 1.0, a date in a tool's arguments
a timestamp, and "NA" nothing.
"""

import csv
import datetime
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from fsspec.utils import infer_compression

from onward import UsageError
from onward.extras import require
from onward.recipes.checks import problems_in
from onward.recipes.reading import open_text

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
FORMATS |= {".parquet": "parquet", ".arrow": "arrow"}
_PER_FILE = 2**32  # a place is the file's number times this, plus the line
_OBJECT = r'\{\s*"[^"\n]*"\s*:'
_MOST_LISTED, _MOST_TITLE_LINES = 100, 20

Values = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class DataFiles:
    """The files of one set. `columns` gives the names that they have for the keys of a row."""

    name: str
    paths: tuple[Path, ...]
    columns: Mapping[str, str | None] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return self.name


class Problems:
    """Gathers the bad rows of a set, so that the user can mend all of them in one go.

    Attributes:
        found: The reasons, by place.
        units: What each file's places count: lines, items or rows.
    """

    def __init__(self, source: DataFiles) -> None:
        self.source = source
        self.found: dict[int, str] = {}
        self.units = ["line"] * len(self.source.paths)

    def add(self, line: int, reason: object) -> None:
        self.found[line] = str(reason)

    def place(self, first: int, last: int | None = None) -> str:
        number, line = divmod(first, _PER_FILE)
        path, unit = self.source.paths[number], self.units[number]
        place = f"{unit} {line}" if last in (None, first) else f"{unit}s {line}-{(last or 0) % _PER_FILE}"
        return place if str(path) == self.source.name else f"{path}, {place}"

    def raise_if_any(self, cure: str = "") -> None:
        """Refuses the set if it has bad rows. Neighbours with the same fault are listed as one range."""
        ranges: list[tuple[int, int, str]] = []
        for line, reason in sorted(self.found.items()):
            follows = ranges and ranges[-1][1:] == (line - 1, reason)
            ranges.append((ranges.pop()[0] if follows else line, line, reason))
        listed = [f"{self.place(first, last)}: {reason}" for first, last, reason in ranges[:_MOST_LISTED]]
        if more := sum(last - first + 1 for first, last, _ in ranges[_MOST_LISTED:]):
            listed.append(f"and {more} more")
        if listed:
            raise UsageError(f"{problems_in(self.source, listed, len(self.found))}\n{cure}".rstrip())


@dataclass(frozen=True)
class _Unreadable:
    reason: str


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return (Path(name.stem) if infer_compression(str(name)) else name).suffix


def format_of(path: Path) -> str | None:
    return FORMATS.get(_suffix(path))


def read_values(problems: Problems, known: Collection[str], *, by_line: bool = False) -> Values:
    """Yields each place with its value. A plain text is one value at line 0, or `by_line` one for each line.

    `known` are the columns by which a table's header is found.
    """
    for number, path in enumerate(problems.source.paths):
        for problems.units[number], line, value in _values(path, known, by_line):
            if isinstance(value, _Unreadable):
                problems.add(number * _PER_FILE + line, value.reason)
            else:
                yield number * _PER_FILE + line, value


def _values(path: Path, known: Collection[str], by_line: bool) -> Iterator[tuple[str, int, Any]]:
    kind = format_of(path)
    if kind in ("parquet", "arrow"):
        yield from (("row", *numbered) for numbered in enumerate(_arrow_rows(path, kind), 1))
        return
    with open_text(path) as file:
        filled = list(islice((line for line in file if line.strip()), 3))
        file.seek(0)
        if not filled:
            raise UsageError(f"{path} is empty")
        if kind == "csv":
            lines = _table_rows(file, path, known)
        elif kind != "json" and not re.match(rf"\s*(\[\s*)?{_OBJECT}", "".join(filled)):
            texts = enumerate(file, 1) if by_line else [(0, file.read())]
            lines = ((line, {"text": text.removesuffix("\n" * by_line)}) for line, text in texts if text.strip())
        elif (items := _json_items(file, path, filled, known)) is not None:
            yield from (("item", *numbered) for numbered in enumerate(items, 1))
            return
        else:
            lines = ((number, _json(line.rstrip("\n"))) for number, line in enumerate(file, 1) if line.strip())
        yield from (("line", *numbered) for numbered in lines)


def _json(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        return _Unreadable(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})")


def _json_items(file: TextIO, path: Path, filled: list[str], known: Collection[str]) -> list[Any] | None:
    """Gives the rows of a file that is one JSON value: a list, or an object that holds one. None means JSON lines."""
    is_list, is_whole = filled[0].lstrip().startswith("["), _suffix(path) == ".json"
    if not is_list and not (is_whole and (len(filled) == 1 or isinstance(_json(filled[0]), _Unreadable))):
        return None
    try:
        value = json.load(file)
    except json.JSONDecodeError as error:
        if is_whole and is_list:
            raise UsageError(f"{path}, line {error.lineno}: it is not JSON ({error.msg})") from None
        file.seek(0)
        return None
    if isinstance(value, dict) and value.keys().isdisjoint(known):
        lists = [item for item in value.values() if isinstance(item, list)]
        return lists[0] if len(lists) == 1 else [value]
    return value if isinstance(value, list) else [value]


def _table_rows(file: TextIO, path: Path, known: Collection[str]) -> Values:
    """Yields a table's rows by line. Each cell is text, with its spaces, and an empty one is absent."""
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        head = list(islice(file, _MOST_TITLE_LINES))
        start, delimiter, header = _header(head, path, known)
        spaced = f"{delimiter} " in head[start]
        reader = csv.reader(chain(head[start + 1 :], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        written = next(csv.reader([head[start]], delimiter=delimiter, skipinitialspace=spaced))
        while True:
            line = start + 2 + reader.line_num
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield line, _Unreadable(f"its quotes do not match ({error})")
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                yield line, _Unreadable(f"it has more cells than the header; put a text with {delimiter!r} in quotes")
            elif any(cell.strip() for cell in cells) and cells != written:  # joined files repeat their header
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    finally:
        csv.field_size_limit(usual_limit)


def _header(head: list[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    """Finds the first line that names a known column, and the delimiter by which it names the most."""
    spelling = {name.casefold(): name for name in known}
    for start, line in enumerate(head):
        readings = [
            (delimiter, [spelling.get(cell.strip().casefold(), cell) for cell in cells])
            for delimiter in ("\t,;|" if _suffix(path) == ".tsv" else ",;\t|")
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        ]
        delimiter, header = max(readings, key=lambda reading: sum(name in known for name in reading[1]))
        if named := [name for name in header if name in known]:
            if len(set(named)) < len(named):
                raise UsageError(f"{path}, line {start + 1}: the header names a column twice")
            while not header[-1].strip():
                header.pop()
            return start, delimiter, header
    raise UsageError(
        f"{path} has no header with text, or prompt and completion, or instruction and output, but begins "
        f"{head[0].strip():.80}; name its own with columns, such as {{instruction: question, output: answer}}"
    )


def _arrow_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    require("reading Parquet or Arrow", "pyarrow", extra="finetune")
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            if kind == "parquet":
                batches = ParquetFile(file).iter_batches(1024)
            elif file.peek(6).startswith(b"ARROW1"):
                batches = pa.ipc.open_file(file).read_all().to_batches()
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                struct = pa.struct(batch.schema)
                yield from (_plain(row, struct) for row in batch.to_pylist())
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path} as {kind.title()}: {error}") from None


def _plain(value: Any, kind: Any) -> Any:
    """Undoes what Arrow adds: a struct has the keys of all rows, with null for those that this row has not."""
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        if hasattr(kind, "item_type"):  # a map
            return {key: _plain(item, kind.item_type) for key, item in value}
        return [_plain(item, kind.value_type) for item in value]
    return value.isoformat().removesuffix("T00:00:00") if isinstance(value, datetime.date) else value
