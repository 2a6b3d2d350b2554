"""Turns the user's data into checked clips with cached features."""

import hashlib
import math
import os
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from onward import OnwardWarning, UsageError
from onward.recipes.audio.cache import FeatureCache
from onward.recipes.audio.clips import Clip, Problems, some
from onward.recipes.audio.features import HOP
from onward.recipes.audio.files import SUFFIXES
from onward.recipes.audio.folders import read_folder, refuse_false_classes
from onward.recipes.audio.labels import classes_of, holds_lists, refuse_leaks, refuse_unknown, settle_labels
from onward.recipes.audio.locate import locate
from onward.recipes.audio.manifest import Columns, has_plural_heading, read_manifest
from onward.recipes.audio.official import folds_of, split_by_fold, split_by_lists, split_lists, split_tables
from onward.recipes.audio.sound import BrokenClipError, sample_rate
from onward.recipes.audio.splits import copies_held_out, draw_splits

_LEAST_RATE, _HIGHEST_RATE, _LONGEST_SECONDS = 200, 32_000, 10


@dataclass(frozen=True)
class Encoding:
    """How clips and labels become tensors: all that a trained model needs to know of its training data."""

    classes: list[str]
    multi_label: bool
    rate: int
    mels: int
    seconds: float
    mean: float
    std: float


@dataclass(frozen=True)
class Splitting:
    shares: dict[str, float]
    group: str | None
    seed: int


@dataclass(frozen=True)
class Layout:
    """Where a data set keeps its labels, recordings and splits, as far as the user has said."""

    columns: Columns
    audio_dir: Path | None
    official_splits: bool | None
    fold: int | None


class Training(NamedTuple):
    """The clips of all splits, the settings that were worked out from them, and the splits that the data gives."""

    clips: list[Clip]
    encoding: Encoding
    layout: Layout
    given: set[str]


@dataclass(frozen=True)
class Corpus:
    """Reads data. Each setting that is None is worked out by `training`, and must be known to the other methods."""

    cache: Path | None
    separators: str
    classes: list[str] | None
    multi_label: bool | None
    rate: int | None
    mels: int | None
    seconds: float | None
    mean: float | None
    std: float | None
    layout: Layout

    def encoding(self) -> Encoding | None:
        """Gives the encoding, or None if a setting has still to be worked out from the data."""
        settings = {field.name: getattr(self, field.name) for field in fields(Encoding)}
        return None if None in settings.values() else Encoding(**settings)

    def training(self, data: Path, splitting: Splitting, test_data: Path | None, *, draw: bool = True) -> Training:
        """Reads, checks and splits the data. Clips are sorted by name, so the order of the rows changes nothing."""
        problems = Problems(data)
        clips, layout = self._listed(data, problems, labelled=True, own=True), self.layout
        if (
            layout.official_splits
            or layout.fold is not None
            or (layout.official_splits is None and not splitting.group)
        ):
            clips, layout = self._split_officially(data, clips, problems, splitting)
        multi_label = self.multi_label
        if multi_label is None and data.is_file() and has_plural_heading(data, layout.columns):
            multi_label = holds_lists(clips, self.separators) or None
        clips = settle_labels(clips, multi_label, self.separators, problems)
        for clip in clips:
            clip.split = clip.split or "train"
        given = {clip.split for clip in clips}
        if test_data is not None:
            clips = [clip for clip in clips if clip.split != "test"]
        # A file of test_data is named with its manifest, as its row is not one of `data`.
        tested = replace(self, multi_label=multi_label, layout=layout).testing(test_data) if test_data else []
        outside = [replace(clip, name=f"{clip.name} of {test_data}") for clip in tested]
        refuse_leaks(clips + outside, problems)
        trained = [clip for clip in clips if clip.split == "train"]
        seen = classes_of(trained, self.classes or [], problems)
        classes = seen if self.classes is None else self.classes
        if not trained:
            problems.add("no clip is in the train split")
        else:
            if len(classes) < 2 and not multi_label:
                problems.add(f"training needs two or more classes, and there is only {classes}")
            refuse_unknown(clips + outside, seen, problems)
            refuse_unknown(trained, classes, problems, "not among the classes of the settings")

        clips.sort(key=lambda clip: clip.name)
        rate = self.rate or _lowest_rate(clips)
        if rate < _LEAST_RATE:  # the bands would hold next to nothing
            raise UsageError(f"rate is in hertz, such as 16000, and must be at least {_LEAST_RATE}, not {rate}")
        mels = self.mels or (32 if rate < 16_000 else 64)
        cache = FeatureCache(self.cache, rate, mels)
        listed, sums = clips, _prepare(clips, cache, data, problems)
        if layout.official_splits:
            clips = _without_copies(clips, problems)
        if draw:  # a run that has its splits leaves copies out instead
            if test_data is not None and not (self.rate and self.mels):
                _prepare(outside, cache, test_data, problems)
            _refuse_copies(clips + outside, problems)
            shares = {split: share for split, share in splitting.shares.items() if split not in given}
            draw_splits(clips, shares, splitting.group, splitting.seed, problems)
        problems.raise_if_any()
        trains = {id(clip) for clip in clips if clip.split == "train"}
        frames, total, squares = sums[[id(clip) in trains for clip in listed]].T
        mean = total.sum() / frames.sum()
        std = math.sqrt(max(squares.sum() / frames.sum() - mean**2, 0))
        seconds = min(float(np.quantile(frames, 0.99, method="higher")) * HOP, _LONGEST_SECONDS)
        encoding = Encoding(
            classes,
            bool(multi_label),
            rate,
            mels,
            self.seconds or round(seconds, 3),
            round(float(mean), 3) if self.mean is None else self.mean,
            self.std or round(std, 3) or 1.0,
        )
        return Training(clips, encoding, layout, given)

    def _split_officially(
        self, data: Path, clips: list[Clip], problems: Problems, splitting: Splitting
    ) -> tuple[list[Clip], Layout]:
        """Splits by the data's lists, the tables beside it, or its folds. The layout that comes back says so."""
        layout, given = self.layout, {clip.split for clip in clips} - {""}
        wanted = [split for split in splitting.shares if split not in given]
        lists = {} if given else split_lists(data)
        tables = split_tables(data, wanted, layout.columns) if layout.fold is None else {}
        by_fold = layout.fold is not None or not (given or tables or len(folds_of(clips)) < 2)
        if not (lists or tables or by_fold):
            return clips, layout
        # The stored settings of a run with drawn splits: its training clips must not become its test clips.
        if layout.official_splits is None and layout.fold is None and self.encoding() is not None:
            warnings.warn(
                f"{data} has official splits, but these settings are of a run that drew its own, so those stay; "
                "set official_splits to true or false to choose",
                OnwardWarning,
                stacklevel=2,
            )
            return clips, layout
        if by_fold:
            fold = split_by_fold(clips, layout.fold, problems, validate=splitting.group is None)
            return clips, replace(layout, official_splits=True, fold=fold)
        clips = split_by_lists(clips, lists, self.classes or [], problems) if lists else clips
        for split, table in tables.items():
            clips += [replace(clip, split=split) for clip in self._listed(table, problems, labelled=True, beside=True)]
        return clips, replace(layout, official_splits=True)

    def testing(self, data: Path) -> list[Clip]:
        """The clips of the test split, or all if there is none."""
        problems = Problems(data)
        clips = self._listed(data, problems, labelled=True)
        if self.layout.official_splits is not False and not any(clip.split for clip in clips):
            if lists := split_lists(data):
                clips = split_by_lists(clips, lists, self.classes or [], problems)
            elif self.layout.fold is not None and len(folds_of(clips)) > 1:
                split_by_fold(clips, self.layout.fold, problems, validate=False)
        clips = settle_labels(clips, self.multi_label, self.separators, problems)
        clips = [clip for clip in clips if clip.split == "test"] or clips
        for clip in clips:
            clip.split = "test"
        clips.sort(key=lambda clip: clip.name)
        if self.classes is not None:
            refuse_unknown(clips, self.classes, problems)
        return self._prepared(clips, data, problems)

    def unlabelled(self, data: Path) -> list[Clip]:
        """Every clip of a manifest or folder, or a single recording."""
        problems = Problems(data)
        if data.suffix.lower() in SUFFIXES and not data.is_dir():
            return self._prepared([Clip(data.name, str(data.absolute()))], data, problems)
        return self._prepared(self._listed(data, problems, labelled=False), data, problems)

    def _listed(
        self, data: Path, problems: Problems, *, labelled: bool, own: bool = False, beside: bool = False
    ) -> list[Clip]:
        """Lists the clips. `own` is for the training data, and `beside` for a table of its other splits."""
        if not data.exists():
            raise UsageError(f"there is no manifest or folder {data}")
        if data.is_dir():
            if own and (self.layout.audio_dir or self.layout.columns != Columns()):
                raise UsageError(f"audio_dir, path_column and label_column are for a table, but {data} is a folder")
            clips = read_folder(data, problems, labelled=labelled)
            if own and self.classes is None:
                refuse_false_classes(data, clips)
        else:
            clips = read_manifest(data, problems, self.layout.columns, labelled=labelled, beside=beside)
            locate(clips, data, self.layout.audio_dir, only_there=own)
        if not clips:
            problems.raise_if_any()
            raise UsageError(f"{data} {'holds no WAV, FLAC or OGG file' if data.is_dir() else 'lists no recording'}")
        if beside and not any(Path(clip.path).exists() for clip in clips):
            raise UsageError(
                f"none of the recordings of {data} is found, such as {clips[0].name}; "
                "fetch them, or set official_splits to false to draw that split from the training clips"
            )
        return clips

    def _prepared(self, clips: list[Clip], data: Path, problems: Problems) -> list[Clip]:
        if self.rate and self.mels:
            _prepare(clips, FeatureCache(self.cache, self.rate, self.mels), data, problems)
        problems.raise_if_any()
        return clips


def _lowest_rate(clips: Sequence[Clip]) -> int:
    """Gives the lowest sample rate. Above it some clips are silent, which would tell a model of their equipment."""
    lowest = _HIGHEST_RATE
    for clip in clips:
        with suppress(BrokenClipError):  # reported with the rest, when the features are made
            lowest = min(lowest, sample_rate(clip.path))
    return lowest


def _refuse_copies(clips: list[Clip], problems: Problems) -> None:
    for clip, copy in copies_held_out(clips):
        if os.path.realpath(clip.path) != os.path.realpath(copy.path):  # `refuse_leaks` has those
            problems.add(f"it is in the {clip.split} split, and its copy {copy} is in the {copy.split} split", clip)


def _without_copies(clips: list[Clip], problems: Problems) -> list[Clip]:
    """Leaves out the copies of held-out clips, since a published set is not the user's to mend."""
    copies = [clip for clip, _ in copies_held_out(clips)]
    if not copies:
        return clips
    left_out = set(map(id, copies))
    kept = [clip for clip in clips if id(clip) not in left_out]
    for split in sorted({clip.split for clip in copies} - {clip.split for clip in kept}):
        problems.add(f"every clip of the {split} split is a copy of a held-out one")
    warnings.warn(f"copies of held-out clips are not used: {some(copies)}", OnwardWarning, stacklevel=2)
    return kept


def _prepare(clips: Sequence[Clip], cache: FeatureCache, data: Path, problems: Problems) -> np.ndarray:
    """Fills the cache. Gives each clip's frames, and the sums of its frames' mean value and mean square."""
    if len(clips) > 3 and not any(Path(clip.path).exists() for clip in clips):
        problems.add(
            f"none of its {len(clips)} files exists, as {clips[0].path} does not; "
            f"a path is absolute, or relative to {data.absolute().parent}; or set audio_dir to their folder"
        )
        problems.raise_if_any()
    sums = np.zeros((len(clips), 3))
    narrow = []
    for index, clip in enumerate(tqdm(clips, "features", unit="clip", delay=2, leave=False, disable=None)):
        try:
            features, own_rate = cache.load(clip.path)
        except BrokenClipError as error:
            problems.add(error.reason, clip)
            continue
        values = features.astype(np.float64)
        sums[index] = len(values), values.sum() / cache.mels, np.square(values).sum() / cache.mels
        content = features.tobytes()
        clip.checksum = zlib.crc32(content)
        clip.sound = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
        clip.audible = bool(features.min() < features.max())
        if own_rate < cache.rate:
            narrow.append(clip)
    if narrow:
        warnings.warn(
            f"the model listens up to {cache.rate // 2} Hz, but these are sampled below {cache.rate} Hz, "
            f"so their upper bands are silent: {some(narrow)}",
            OnwardWarning,
            stacklevel=2,
        )
    return sums
