"""Tones on disk, for the tests of the audio recipe."""

import csv

import numpy as np
import pytest
import soundfile

PITCHES = {"007": 300, "NA": 900, "café": 2000}


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return tmp_path / "user-cache"


def tone(*pitches, seconds=0.2, rate=8000, seed=0):
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.01, len(time))
    return sum(0.25 * np.sin(2 * np.pi * pitch * time) for pitch in pitches) + noise


def record(path, *pitches, seconds=0.2, rate=8000, seed=0, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = tone(*pitches, seconds=seconds, rate=rate, seed=seed)
    soundfile.write(path, np.tile(samples[:, None], channels), rate)
    return path


def three_classes(folder, each=6):
    """A subfolder for each class. Gives rows of path, label, split and speaker; the first two takes are held out."""
    rows = []
    for label, pitch in PITCHES.items():
        for take in range(each):
            record(folder / label / f"{take}.wav", pitch + 5 * take, seed=take)
            rows.append([f"{label}/{take}.wav", label, ["test", "val", "train"][min(take, 2)], f"s{take}"])
    return rows


def write_manifest(path, rows, header=("path", "label", "split", "speaker")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *(row[: len(header)] for row in rows)])
    return path


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def datasets(trainer):
    builders = {"train": trainer.data, "val": trainer.validations[0].data, "test": trainer.test.data}
    return {split: build().dataset for split, build in builders.items()}


def splits_of(trainer):
    """By split, each clip's path and labels."""
    return {split: [(clip.name, *clip.labels) for clip in each.clips] for split, each in datasets(trainer).items()}
