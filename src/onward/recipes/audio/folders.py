"""Reads a folder of recordings."""

import os
from collections import defaultdict
from pathlib import Path

from onward import UsageError
from onward.recipes.audio.clips import SPLITS, Clip, Problems, label_of
from onward.recipes.audio.files import AUDIO_FOLDER, FOLD_FOLDER, recordings_in, subfolders, tables_in
from onward.recipes.audio.manifest import Columns, is_labelled, read_manifest


def read_folder(folder: Path, problems: Problems, *, labelled: bool) -> list[Clip]:
    """Every recording at any depth, by name. If `labelled`, they lie under CLASS/ or under SPLIT/CLASS/."""
    root = os.path.abspath(folder)
    clips = [Clip(name, os.path.join(root, name)) for name in recordings_in(Path(root))]
    if not labelled:
        return clips
    places = [clip.name.split("/")[:-1] for clip in clips]
    tops = {place[0] for place in places if place}
    if clips and len(tops) < 2 and (tables := tables_in(folder) or _labelled_tables_near(folder)):
        raise UsageError(f"{folder} has no subfolder for each class; {_give_one_of(tables)}")
    by_split = all(top.casefold() in SPLITS for top in tops)
    if not by_split:
        _refuse_partial_splits(folder, tops, places)
    for clip, place in zip(clips, places, strict=True):
        if by_split and place:
            clip.split = SPLITS[place.pop(0).casefold()]
        if place:
            clip.labels = (label_of(place[0]),)
        else:
            problems.add("it lies in no class's subfolder", clip)
    return [clip for clip in clips if clip.labels]


def refuse_false_classes(folder: Path, clips: list[Clip]) -> None:
    """Folds are no classes. Nor are dev_audio/ and eval_audio/, if a table has several labels within one of them."""
    names = sorted({clip.labels[0] for clip in clips})
    if len(names) < 2 or not all(map(AUDIO_FOLDER.search, names)):
        return
    tables = _labelled_tables_near(folder)
    if not all(map(FOLD_FOLDER.search, names)):
        tables = [table for table in tables if _divides_a_folder(table, clips)]
        if not tables:
            return
    raise UsageError(
        f"in {folder}, subfolders such as {names[0]}/ and {names[1]}/ do not look like classes; "
        f"{_give_one_of(tables) if tables else 'give a table that lists the clips with their labels'}. "
        "If they are classes, name them in the setting classes"
    )


def _labelled_tables_near(folder: Path) -> list[Path]:
    """Lists the labelled tables in a folder and its subfolders; for one such as audio/, also in those beside it."""
    root = Path(os.path.abspath(folder))
    roots = [root, root.parent] if AUDIO_FOLDER.search(root.name) else [root]
    places = dict.fromkeys(place for top in roots for place in (top, *subfolders(top)))
    return [table for place in places for table in tables_in(place) if is_labelled(table, Columns())]


def _divides_a_folder(table: Path, clips: list[Clip]) -> bool:
    folder_of = {Path(clip.name).stem: clip.labels for clip in clips}
    labels = defaultdict(set)
    for row in read_manifest(table, Problems(table), Columns(), labelled=True):
        labels[folder_of.get(Path(row.name).stem)].add(row.labels)
    return any(len(found) > 1 for folder, found in labels.items() if folder is not None)


def _give_one_of(tables: list[Path]) -> str:
    return f"if {' or '.join(map(str, tables[:3]))} lists the clips, give that file"


def _refuse_partial_splits(folder: Path, tops: set[str], places: list[list[str]]) -> None:
    """train/ and eval/ are not two classes. But "train" is one, among many others or without subfolders."""
    splits = {top for top in tops if top.casefold() in SPLITS}
    inner = {place[1] for place in places if len(place) > 1 and place[0] in splits}
    if len(inner) > 1 and len(others := sorted(tops - splits)) <= 2 * len(splits):
        raise UsageError(
            f"in {folder}, {min(splits)}/ looks like a split, but {others[0]}/ is none; name that train, val or test, "
            "or move it away. If both are classes, list the clips in a manifest"
        )
