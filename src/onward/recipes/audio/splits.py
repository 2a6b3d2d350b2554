"""Draws the held-out splits that the data does not give."""

import os
import random
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping

from onward import OnwardWarning
from onward.recipes.audio.clips import BY_EXPOSURE, Clip, Problems, some
from onward.recipes.audio.manifest import heading_of


def draw_splits(
    clips: list[Clip], shares: Mapping[str, float], group: str | None, seed: int, problems: Problems
) -> None:
    """Moves a share of each class's training clips to each split of `shares`, whole groups at a time.

    Every class keeps a training clip, and copies of a clip stay together. The order of the rows plays no part.
    """
    pool = sorted((clip for clip in clips if clip.split == "train"), key=lambda clip: clip.name)
    if group is not None and not shares:
        problems.add(f"group is {group!r}, but the data is split already; remove its split column, or leave group out")
    if not pool or not shares or not (groups := _groups(pool, group, problems)):
        return
    if group is not None:
        _warn_of_shared_groups(clips, heading_of(pool[0], group) or "")
    _draw(pool, groups, shares, seed)
    if has_copies := copies_held_out(pool):  # only then, so that a copy among the training clips moves no other clip
        _draw(pool, _joined_by_sound(groups), shares, seed)
    for split in shares:
        if not any(clip.split == split for clip in pool):
            needed = f"clips from more values of {group!r}" if group else "more clips of each class"
            needed += ", which are no copies" if has_copies else ""
            problems.add(f"nothing can be held out as the {split} split while every class is trained on; add {needed}")


def copies_held_out(clips: list[Clip]) -> list[tuple[Clip, Clip]]:
    """Pairs each clip with its copy in a split that the model sees less of, if there is one."""
    audible = [clip for clip in clips if clip.audible]
    least_seen = {clip.sound: clip for clip in sorted(audible, key=lambda clip: BY_EXPOSURE.index(clip.split))}
    return [(clip, least_seen[clip.sound]) for clip in audible if least_seen[clip.sound].split != clip.split]


def _joined_by_sound(groups: list[list[Clip]]) -> list[list[Clip]]:
    """Joins the groups that hold copies of one clip."""
    leaders = list(range(len(groups)))

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    firsts: dict[int, int] = {}
    for number, members in enumerate(groups):
        for clip in (clip for clip in members if clip.audible):
            leaders[leader_of(number)] = leader_of(firsts.setdefault(clip.sound, number))
    joined: dict[int, list[Clip]] = defaultdict(list)
    for number, members in enumerate(groups):
        joined[leader_of(number)] += members
    return list(joined.values())


def _draw(pool: list[Clip], groups: list[list[Clip]], shares: Mapping[str, float], seed: int) -> None:
    for clip in pool:
        clip.split = "train"
    groups = groups.copy()
    random.Random(seed).shuffle(groups)
    totals = _count(pool)
    left = totals.copy()
    for split, share in shares.items():
        wanted = {label: max(1, round(share * total)) for label, total in totals.items()}
        chosen = _choose([members for members in groups if members[0].split == "train"], wanted, left)
        for members in chosen:
            for clip in members:
                clip.split = split


def _count(clips: list[Clip]) -> Counter[str]:
    return Counter(label for clip in clips for label in clip.labels)


def _warn_of_shared_groups(clips: list[Clip], heading: str) -> None:
    trained = {clip.columns[heading].casefold() for clip in clips if clip.split == "train"}
    held_out = [clip for clip in clips if clip.split != "train"]
    if shared := [clip for clip in held_out if clip.columns.get(heading, "").casefold() in trained]:
        warnings.warn(
            f"the data's own {shared[0].split} split shares a {heading} with its train split, in {some(shared)}; "
            "only a drawn split is grouped, so remove the split column to keep them apart",
            OnwardWarning,
            stacklevel=2,
        )


def _groups(clips: list[Clip], group: str | None, problems: Problems) -> list[list[Clip]]:
    headings = list(clips[0].columns)
    heading = None if group is None else heading_of(clips[0], group)
    if group is not None and heading is None:
        problems.add(f"group {group!r} is not among the manifest's other columns ({', '.join(headings) or 'none'})")
        return []
    groups = defaultdict(list)
    for clip in clips:
        key = os.path.realpath(clip.path) if heading is None else clip.columns[heading].casefold()
        if not key:
            problems.add(f"the {heading} is empty, and the split is grouped by it", clip)
        groups[key].append(clip)
    return list(groups.values())


def _choose(groups: list[list[Clip]], wanted: dict[str, int], left: Counter[str]) -> list[list[Clip]]:
    """Each group in turn that brings the class counts nearer to `wanted`; failing any, the one that misses least."""
    chosen = []
    nearest: tuple[float, list[Clip]] | None = None
    missing = dict(wanted)
    for members in groups:
        counts = _count(members)
        if not counts or any(left[label] <= count for label, count in counts.items()):
            continue
        change = sum(
            ((missing[label] - count) ** 2 - missing[label] ** 2) / wanted[label] ** 2
            for label, count in counts.items()
        )
        if change < 0:
            chosen.append(members)
            left.subtract(counts)
            for label, count in counts.items():
                missing[label] -= count
        elif nearest is None or change < nearest[0]:
            nearest = change, members
    if not chosen and nearest is not None:
        chosen.append(nearest[1])
        left.subtract(_count(nearest[1]))
    return chosen
