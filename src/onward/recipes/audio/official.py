"""The splits that a data set is published with: folds, lists of files, and a table for each split."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from onward import OnwardWarning
from onward.recipes.audio.clips import SPLITS, Clip, Problems, label_of
from onward.recipes.audio.files import tables_in
from onward.recipes.audio.manifest import Columns, heading_of, is_labelled
from onward.recipes.reading import read_text

_TRAINING_TABLE = re.compile(r"(?<![a-z])(train|training|dev|development)(?![a-z])")
_TABLE_WORDS = {
    "val": ["val", "valid", "validate", "validation", "dev"],
    "test": ["test", "testing", "evaluate", "evaluation", "eval"],
}
_NOISE = "_background_noise_"  # what keyword sets ship for mixing into their clips


def _fold_numbers(clips: list[Clip]) -> list[int | None]:
    heading = heading_of(clips[0], "fold") or ""
    return [_fold_number(clip.columns.get(heading, "")) for clip in clips]


def _fold_number(cell: str) -> int | None:
    try:
        number = float(cell.casefold().removeprefix("fold").lstrip("_"))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def folds_of(clips: list[Clip]) -> list[int]:
    """The numbers in the column "fold", in order."""
    return sorted({number for number in _fold_numbers(clips) if number is not None})


def split_by_fold(clips: list[Clip], test: int | None, problems: Problems, *, validate: bool) -> int:
    """Gives the test fold, by default the highest.

    The fold before it validates, since a drawn split would put slices of one recording on both sides.
    """
    folds = folds_of(clips)
    test = folds[-1] if test is None else test
    if test not in folds:
        found = f"its folds are {', '.join(map(str, folds))}" if folds else "it has no column fold with numbers"
        problems.add(f"fold is {test}, but {found}")
        problems.raise_if_any()
    splits: dict[int | None, str] = {test: "test"}
    if validate and len(folds) > 2:
        splits[folds[folds.index(test) - 1]] = "val"
    for clip, number in zip(clips, _fold_numbers(clips), strict=True):
        clip.split = splits.get(number, "train")
        if number is None:
            problems.add("the fold is not a whole number", clip)
    return test


def split_lists(folder: Path) -> dict[str, Path]:
    """By split, a file such as validation_list.txt."""
    files = {folder / f"{word}_list.txt": split for word, split in SPLITS.items() if split != "train"}
    return {split: file for file, split in files.items() if file.is_file()}


def split_by_lists(
    clips: list[Clip], lists: Mapping[str, Path], classes: Collection[str], problems: Problems
) -> list[Clip]:
    """Puts the listed clips into their splits. A list's classes may be absent, as where only some words were kept."""
    clips = [clip for clip in clips if clip.labels != (_NOISE,) or _NOISE in classes]
    by_name = {label_of(clip.name): clip for clip in clips}
    present = {name.partition("/")[0] for name in by_name}
    for split, file in lists.items():
        lines = [line.strip().replace("\\", "/").removeprefix("./") for line in read_text(file).split("\n")]
        names = dict.fromkeys(label_of(line) for line in lines if line)
        listed = [by_name[name] for name in names if name in by_name]
        for clip in listed:
            if clip.split:
                problems.add(f"it is in {lists[clip.split].name} and in {file.name}", clip)
            clip.split = split
        if not listed:
            problems.add(f"{file.name} names none of the recordings; write one on each line, as {clips[0].name}")
        elif missing := [name for name in names if name not in by_name and name.partition("/")[0] in present]:
            warnings.warn(
                f"{len(missing)} of the recordings in {file} are missing, such as {missing[0]}, "
                f"so the {split} split is not the whole official one",
                OnwardWarning,
                stacklevel=2,
            )
    return clips


def split_tables(table: Path, splits: Iterable[str], columns: Columns) -> dict[str, Path]:
    """By split, a labelled table whose name differs in one word: fold1_evaluate.csv beside fold1_train.csv."""
    own = table.name.casefold()
    if table.is_dir() or not _TRAINING_TABLE.search(own):
        return {}
    others = {other.name.casefold(): other for other in tables_in(table.parent) if other.name != table.name}
    found = {}
    for split in splits:
        names = [_TRAINING_TABLE.sub(word, own, count=1) for word in _TABLE_WORDS[split]]
        if labelled := [others[name] for name in names if name in others and is_labelled(others[name], columns)]:
            found[split] = labelled[0]
    return found
