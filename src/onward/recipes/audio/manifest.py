"""Reads a table of recordings."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward import UsageError
from onward.recipes.audio.clips import SPLITS, Clip, Problems, label_of
from onward.recipes.reading import read_text

# For each role, groups of headings. The first group that the table has a column of decides.
_HEADINGS = {
    "path": [["path"], ["filename", "filepath", "file"], ["fname", "slicefilename", "audiofilename", "audiopath"]],
    "label": [
        ["label"],
        ["labels", "scenelabel", "eventlabel", "eventlabels", "class"],
        ["category", "classname"],
        ["tags"],
        ["target"],
    ],
    "split": [["split"], ["subset"]],
}
_PLURALS = ("labels", "eventlabels", "tags")
_MOST_TITLE_LINES = 100


def heading_key(heading: str) -> str:
    """What headings are compared by: "Scene Label" is "scene_label"."""
    return re.sub(r"[\W_]+", "", heading).casefold()


def heading_of(clip: Clip, name: str) -> str | None:
    """How the clip's table spells this one of its other columns."""
    return next((heading for heading in clip.columns if heading_key(heading) == heading_key(name)), None)


@dataclass(frozen=True)
class Columns:
    """The headings that the user has chosen, if any."""

    path: str | None = None
    label: str | None = None

    def headings(self) -> dict[str, list[list[str]]]:
        chosen = {"path": self.path, "label": self.label}
        return _HEADINGS | {role: [[heading_key(heading)]] for role, heading in chosen.items() if heading}


def is_labelled(file: Path, columns: Columns) -> bool:
    """Whether it is a table with paths and labels."""
    try:
        _find_header(file, columns, labelled=True)
    except UsageError:
        return False
    return True


def has_plural_heading(file: Path, columns: Columns) -> bool:
    """Whether its labels stand under a heading such as "labels"."""
    _, header = next(_rows(file, *_find_header(file, columns, labelled=True)))
    return heading_key(header[_roles(file, header, columns)["label"]]) in _PLURALS


def read_manifest(
    file: Path, problems: Problems, columns: Columns, *, labelled: bool, beside: bool = False
) -> list[Clip]:
    """Reads a table's rows, in order. Unless it must be `labelled`, only the paths are checked.

    A table `beside` the user's own is named wherever one of its rows is.
    """
    lines, start, delimiter = _find_header(file, columns, labelled)
    rows = _rows(file, lines, start, delimiter)
    _, header = next(rows)
    roles = _roles(file, header, columns)
    others = {index: heading for index, heading in enumerate(header) if heading and index not in roles.values()}
    width = max(index for index, heading in enumerate(header) if heading) + 1
    folder = os.path.abspath(file.parent)
    table = file.name if beside else None
    clips = []
    for row, cells in rows:
        if cells == header:  # where two files were joined
            continue
        cells += [""] * (width - len(cells))
        typed = cells[roles["path"]]
        if not typed:
            problems.add("the path is empty", Clip(delimiter.join(cells).strip(), "", row=row, table=table))
            continue
        clip = Clip(typed.replace("\\", "/"), _located(folder, typed), row=row, table=table)
        clip.columns = {heading: cells[index] for index, heading in others.items()}
        if any(cells[width:]):
            problems.add(f"it has more cells than the header; put quotes around a cell that holds {delimiter!r}", clip)
        if labelled:
            label = cells[roles["label"]]
            clip.labels = (label_of(label),) if label else ()
        if labelled and "split" in roles:
            split = cells[roles["split"]]
            clip.split = SPLITS.get(split.casefold(), "")
            if not clip.split:
                problems.add(f"the split is {repr(split) if split else 'empty'}; write train, val or test", clip)
        clips.append(clip)
    return clips


def _find_header(file: Path, columns: Columns, labelled: bool) -> tuple[list[str], int, str]:
    """Gives the file's lines, the place of the first that names the columns, and what separates those."""
    lines = io.StringIO(read_text(file)).readlines()
    known = {role: {key for group in groups for key in group} for role, groups in columns.headings().items()}
    for needed in [("path", "label")] if labelled else [("path", "label"), ("path",)]:
        for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
            for delimiter in "\t;,":  # a single column is not cut at the commas in its file names
                cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
                keys = {heading_key(cell) for cell in cells if not re.search("[\t;,]", cell)}
                if all(keys & known[role] for role in needed):
                    return lines, number, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    path, label = columns.path or "path", columns.label or "label"
    found = f"it begins with {first[:80]!r}. The settings path_column and label_column choose other headings"
    raise UsageError(
        f"{file} needs a header row with {f'the columns {path} and {label}' if labelled else f'the column {path}'}, "
        f"separated by commas, semicolons or tabs; {found if first else 'it is empty'}"
    )


def _rows(file: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the trimmed cells of each row that holds anything."""
    # A quote that is never closed swallows all later rows, this marker among them.
    reader = csv.reader([*lines[start:], "\0"], delimiter=delimiter, skipinitialspace=True)
    row = start + 1
    try:
        for cells in reader:
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            if any(trimmed := [cell.strip() for cell in cells]):
                yield row, trimmed
            row = start + reader.line_num + 1
    except csv.Error:  # the cell has grown past the reader's limit
        pass
    raise UsageError(f"{file}, row {row}: a cell opens with a quote that is never closed")


def _roles(file: Path, header: list[str], columns: Columns) -> dict[str, int]:
    keys = [heading_key(heading) for heading in header]
    roles = {}
    for role, groups in columns.headings().items():
        names = next((group for group in groups if set(group) & set(keys)), [])
        found = [index for index, key in enumerate(keys) if key in names]
        if len(found) > 1:
            headings = " and ".join(repr(header[index]) for index in found)
            raise UsageError(f"in {file}, the columns {headings} could each be the {role}; name just one {role!r}")
        if found:
            roles[role] = found[0]
    return roles


def _located(folder: str, typed: str) -> str:
    """Finds a listed file, though Windows writes backslashes, and macOS takes accented letters apart."""
    forward = typed.replace("\\", "/")
    spellings = dict.fromkeys([forward, typed, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))])
    paths = [os.path.join(folder, spelling) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])
