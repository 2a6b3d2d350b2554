"""Keeps each clip in the split that its run has had it in, whatever is added, removed, renamed or moved."""

import hashlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from onward import OnwardWarning, UsageError
from onward.recipes.audio.clips import BY_EXPOSURE, Clip, Problems, label_of, some
from onward.recipes.audio.corpus import Splitting, Training
from onward.recipes.audio.manifest import heading_of
from onward.recipes.audio.splits import draw_splits

_ROW = np.dtype([("name", "<u8"), ("sound", "<u8"), ("split", "u1")])
NEW_RUN = "begin a new run, which may take this one's weights with start_from"


class _Row(NamedTuple):
    """Digests of a clip's name and of its features, and the place of its split in `BY_EXPOSURE`."""

    name: int
    sound: int
    split: int

    @classmethod
    def of(cls, clip: Clip) -> Self:
        name = hashlib.blake2b(os.fsencode(label_of(clip.name)), digest_size=8).digest()
        return cls(int.from_bytes(name, "little"), clip.sound, BY_EXPOSURE.index(clip.split))


class Sides:
    """The split of every clip that a run has ever had, in the run's order, and the settings that drew them."""

    def __init__(self, splitting: Splitting, rows: list[_Row]) -> None:
        self._splitting, self._rows = splitting, rows

    @classmethod
    def of(cls, clips: list[Clip], splitting: Splitting) -> Self:
        return cls(splitting, [_Row.of(clip) for clip in clips])

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        settings, _, rows = content.partition(b"\n")
        return cls(Splitting(**json.loads(settings)), [_Row(*row) for row in np.frombuffer(rows, _ROW).tolist()])

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self._splitting)).encode() + b"\n" + np.array(self._rows, _ROW).tobytes()

    def keep(self, found: Training, splitting: Splitting, data: Path) -> list[Clip]:
        """Puts each known clip on its side and in its place, and the new ones behind them, which it notes too."""
        clips = [replace(clip, split=clip.split if clip.split in found.given else "train") for clip in found.clips]
        drawn = {split: share for split, share in splitting.shares.items() if split not in found.given}
        problems, known = Problems(data), self._recognise(clips)
        if not known:  # other data altogether, as a fork may have
            draw_splits(clips, drawn, splitting.group, splitting.seed, problems)
            problems.raise_if_any()
            self._splitting = splitting
            self._rows += map(_Row.of, clips)
            return clips

        if drawn:
            self._refuse_other_draw(splitting)
        for index, place in known.items():
            clip, row = clips[index], self._rows[place]
            if clip.split == "train" and BY_EXPOSURE[row.split] not in found.given:
                clip.split = BY_EXPOSURE[row.split]
            elif BY_EXPOSURE.index(clip.split) > row.split and clip.sound == row.sound:
                had = f"this run has had it in the {BY_EXPOSURE[row.split]} split"
                problems.add(f"it is in the {clip.split} split, but {had}; put it back, or {NEW_RUN}", clip)
            self._rows[place] = _Row.of(clip)
        kept = [clips[index] for index in sorted(known, key=known.__getitem__)]
        for split in sorted(drawn.keys() - {clip.split for clip in kept}):
            problems.add(f"none of the clips of this run's {split} split is there; put them back, or {NEW_RUN}")
        problems.raise_if_any()

        new = [clip for index, clip in enumerate(clips) if index not in known]
        new = self._without_held_out(new, kept, splitting.group)
        if drawn and (joining := [clip for clip in new if clip.split == "train"]):
            warnings.warn(
                f"the run's held-out clips stay as they were drawn, so new clips count as training clips: "
                f"{some(joining)}. `onward test RUN --data PATH` scores those that the run has not seen",
                OnwardWarning,
                stacklevel=2,
            )
        self._rows += map(_Row.of, new)
        return kept + new

    def unseen(self, clips: list[Clip], data: Path) -> list[Clip]:
        """Leaves the clips that the run has trained or validated on out of other test data."""
        sounds = {row.sound for row in self._rows if BY_EXPOSURE[row.split] != "test"}
        seen = [clip for clip in clips if clip.sound in sounds]
        if len(seen) == len(clips):
            raise UsageError(
                f"the run has trained or validated on every clip of {data}, so none can test it; "
                "`onward predict` labels any clips"
            )
        if seen:
            warnings.warn(
                f"the run has trained or validated on {len(seen)} of the {len(clips)} clips of {data}, "
                f"so those are not scored: {some(seen)}",
                OnwardWarning,
                stacklevel=2,
            )
        return [clip for clip in clips if clip.sound not in sounds]

    def _recognise(self, clips: list[Clip]) -> dict[int, int]:
        """Gives, by a clip's index, the place of its row. The sound counts for more than the name."""
        listed = [_Row.of(clip) for clip in clips]
        pairs = enumerate(zip(listed, self._rows, strict=False))
        known = {index: index for index, (now, then) in pairs if now[:2] == then[:2]}  # all, if nothing has changed

        def match(key: Callable[[_Row], Hashable], indices: list[int]) -> None:
            taken, free = set(known.values()), defaultdict(list)
            for place in reversed(range(len(self._rows) if indices else 0)):
                if place not in taken:
                    free[key(self._rows[place])].append(place)
            for index in indices:
                if places := free.get(key(listed[index])):
                    known[index] = places.pop()

        match(lambda row: row[:2], [index for index in range(len(clips)) if index not in known])
        match(lambda row: row.sound, [index for index in range(len(clips)) if index not in known])
        by_sound, sounds = len(known), {row.sound for row in self._rows}
        match(lambda row: row.name, [index for index, row in enumerate(listed) if row.sound not in sounds])
        return known if by_sound or 2 * len(known) > min(len(clips), len(self._rows)) else {}  # any set has a 1.wav

    def _refuse_other_draw(self, now: Splitting) -> None:
        then = self._splitting
        settings: dict[str, tuple[object, object]] = {
            "split_seed": (then.seed, now.seed),
            "group": (then.group, now.group),
        }
        settings |= {f"{split}_share": (share, now.shares.get(split, share)) for split, share in then.shares.items()}
        for name, (old, new) in settings.items():
            if old != new:
                raise UsageError(
                    f"this run's splits were drawn with {name} {old!r}, and {new!r} would hold out clips that it has "
                    f"trained on; keep that value, or {NEW_RUN}"
                )

    def _without_held_out(self, new: list[Clip], kept: list[Clip], group: str | None) -> list[Clip]:
        """Leaves out the new training clips that are copies of held-out ones, or belong to a held-out group."""

        def group_of(clip: Clip) -> str | None:
            heading = group and heading_of(clip, group)
            return clip.columns[heading].casefold() if heading else None

        if not new:
            return new
        sounds = {row.sound for row in self._rows if BY_EXPOSURE[row.split] != "train"}
        groups = {group_of(clip) for clip in kept if clip.split != "train"} - {None}
        groups -= {group_of(clip) for clip in kept if clip.split == "train"} if groups else set()
        leaks = [clip.split == "train" and (clip.sound in sounds or group_of(clip) in groups) for clip in new]
        if left_out := [clip for clip, leak in zip(new, leaks, strict=True) if leak]:
            shared = f"sound or {group}" if group else "sound"
            warnings.warn(
                f"new clips share their {shared} with held-out ones, so they are not used: {some(left_out)}",
                OnwardWarning,
                stacklevel=2,
            )
        return [clip for clip, leak in zip(new, leaks, strict=True) if not leak]
