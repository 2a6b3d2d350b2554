"""Checks that each recording has one clear set of labels, in one split."""

import ast
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from onward import OnwardWarning
from onward.recipes.audio.clips import Clip, Problems, some

_QUOTED = r"""'[^']*'|"[^"]*\""""
_QUOTED_LIST = re.compile(rf"\[(?:(?:{_QUOTED})[,\s]*)*]")  # as pandas, NumPy and JSON write a list of names
_BRACKETED = re.compile(r"\[[^][]*]")


def _parts(cell: str, separators: str) -> tuple[str, ...]:
    parts = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    if _QUOTED_LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            parts = [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, cell)]
    return tuple(sorted({part.strip() for part in parts} - {""}))


def settle_labels(clips: list[Clip], multi_label: bool | None, separators: str, problems: Problems) -> list[Clip]:
    """The clips with their label cells taken apart, and with the rows of one file joined."""
    if multi_label is None:
        _refuse_lists(clips, separators, problems)
    first_rows: dict[tuple[str, str], Clip] = {}
    repeats = []
    for clip in clips:
        if multi_label and clip.labels:
            cell, clip.labels = clip.labels[0], _parts(clip.labels[0], separators)
            # [0, 1] may be two names, or a flag for each class.
            if len(clip.labels) > 1 and _BRACKETED.fullmatch(cell) and not _QUOTED_LIST.fullmatch(cell):
                problems.add(f"the label is {cell!r}; write the names of its classes, without brackets", clip)
        if not clip.labels:
            problems.add("the label is empty; give it one, such as 'none', or remove the row", clip)
        first = first_rows.setdefault((os.path.normpath(clip.path), clip.split), clip)
        if first is clip or not clip.labels:
            continue
        if first.labels == clip.labels:
            repeats.append(clip)
        elif multi_label or not first.labels:
            first.labels = tuple(sorted({*first.labels, *clip.labels}))
        else:
            problems.add(
                f"it is {clip.labels[0]!r} here and {first.labels[0]!r} in row {first.row}; "
                "remove one, or set multi_label to true",
                clip,
            )
    if repeats:
        warnings.warn(f"rows that repeat an earlier one count once: {some(repeats)}", OnwardWarning, stacklevel=2)
    return list(first_rows.values())


def holds_lists(clips: list[Clip], separators: str) -> bool:
    """Whether any label cell is a list. "Chirp, tweet" by itself is the name of one class."""
    if not separators:
        return False
    tight = re.compile(rf"\S[{re.escape(separators)}]\S")
    return any(map(tight.search, _by_label(clips))) or bool(_likely_lists(clips, separators))


def _likely_lists(clips: list[Clip], separators: str) -> list[Clip]:
    """A cell such as "dog;cat" is in doubt only where a part of it occurs in another label too."""
    cells = _by_label(clips)
    owners: defaultdict[str, int] = defaultdict(int)
    for cell in cells:
        for part in _parts(cell, separators):
            owners[part] += 1
    return [
        found[0]
        for cell, found in cells.items()
        if len(parts := _parts(cell, separators)) > 1 and any(owners[part] > 1 for part in parts)
    ]


def _refuse_lists(clips: list[Clip], separators: str, problems: Problems) -> None:
    if doubtful := _likely_lists(clips, separators):
        problems.add(
            f"{doubtful[0].labels[0]!r} looks like several labels; "
            "set multi_label to true if it is, or to false if it is the name of one class",
            doubtful[0],
        )


def _by_label(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    found = defaultdict(list)
    for clip in clips:
        for label in clip.labels:
            found[label].append(clip)
    return found


def refuse_leaks(clips: list[Clip], problems: Problems) -> None:
    """A file, or a link to it, must not be in two splits."""
    firsts: dict[str, Clip] = {}
    for clip in clips:
        if clip.split and (first := firsts.setdefault(os.path.realpath(clip.path), clip)).split != clip.split:
            problems.add(f"it is in the {clip.split} split, and in the {first.split} split as {first}", clip)


def _loosely(label: str) -> str:
    """Drops case, spaces, and the .0 that pandas gives whole numbers in a column with an empty cell."""
    return re.sub(r"^(\d+)\.0$", r"\1", "".join(label.casefold().split()))


def refuse_unknown(
    clips: list[Clip], classes: Sequence[str], problems: Problems, why: str = "never seen in training"
) -> None:
    known, spellings = set(classes), {_loosely(name): name for name in classes}
    for label, found in _by_label(clips).items():
        if label not in known:
            close = f"; is it {spellings[_loosely(label)]!r}?" if _loosely(label) in spellings else ""
            for clip in found:
                problems.add(f"the label {label!r} is {why}{close}", clip)


def classes_of(clips: list[Clip], named: Sequence[str], problems: Problems) -> list[str]:
    """Lists the classes. Two spellings of a label are two classes only if both are `named`."""
    by_label = _by_label(clips)
    spellings: dict[str, str] = {}
    for label in sorted(by_label):
        if (other := spellings.setdefault(_loosely(label), label)) != label and not {label, other} <= set(named):
            problems.add(
                f"{other!r} in {some(by_label[other], 1)} and {label!r} in {some(by_label[label], 1)} differ only in "
                "letter case, spaces or a final .0; write them alike, or list all classes, with both, in classes"
            )
    return sorted(by_label)
