"""Manifests and folders as people save them, what is refused, and the drawn splits."""

import itertools
import os
import re
import shutil
import sys
import unicodedata
from collections import Counter

import numpy as np
import pytest
import soundfile

from onward import OnwardWarning, UsageError
from onward.recipes.audio import audio
from tests.support.recordings import PITCHES, datasets, record, splits_of, three_classes, user_cache, write_manifest  # noqa: F401

CLEAN = {
    split: [(f"{label}/{take}.wav", label) for label in PITCHES for take in takes]
    for split, takes in {"train": range(2, 6), "val": [1], "test": [0]}.items()
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def rows(folder):
    return three_classes(folder)


@pytest.fixture
def manifest(folder, rows):
    return write_manifest(folder / "manifest.csv", rows)


def problems_of(data, **settings):
    with pytest.raises(UsageError) as caught:
        audio(data, **settings)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def reversed_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *rows[::-1]])


SAVED_AS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with tabs": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "a title": lambda text: 'The "big; tone set, v2\nFile,label list,,\n\n' + text,
    "Excel's hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n  \n"),
    "empty columns": lambda text: "".join(f",{line},,\n" for line in text.splitlines()),
    "case and spaces": lambda text: text.replace("path,label,split", " Path ,LABEL, Split").replace(",test", ", Test "),
    "quotes and spaces": lambda text: re.sub(r"[^,\n]+", r' "\g<0>"', text),
    "valid": lambda text: text.replace(",val,", ",valid,"),
    "validation": lambda text: text.replace(",val,", ",Validation,"),
    "dev": lambda text: text.replace(",val,", ",dev,"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "DCASE": lambda text: text.replace("path,label", "filename,scene_label").replace(",", "\t"),
    "two files joined": lambda text: text.replace("NA/0", text.splitlines()[0] + "\nNA/0"),
    "another order": reversed_rows,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, way):
    saved = SAVED_AS[way](manifest.read_text("utf-8"))
    manifest.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    trainer = audio(manifest)
    assert splits_of(trainer) == CLEAN
    assert trainer.derived["classes"] == ["007", "NA", "café"]
    assert datasets(trainer)["test"].clips[0].columns == {"speaker": "s0"}


def test_absolute_paths_and_accents_taken_apart(folder, rows, tmp_path):
    apart = [[unicodedata.normalize("NFD", cell) for cell in [str(folder / path), *rest]] for path, *rest in rows]
    found = splits_of(audio(write_manifest(tmp_path / "elsewhere.csv", apart)))
    assert [label for _, label in found["test"]] == ["007", "NA", "café"]


def test_every_problem_is_reported_at_once_with_its_row(folder, rows):
    (folder / "empty.wav").touch()
    (folder / "corrupt.wav").write_bytes(b"not a sound" * 20)
    soundfile.write(folder / "hollow.wav", np.zeros(0), 8000)
    soundfile.write(folder / "nan.wav", np.array([0, np.nan]), 8000, "FLOAT")
    for seed, name in enumerate(["unlabelled", "new", "nowhere", "wide"]):
        record(folder / f"{name}.wav", 500, seed=seed)
    (folder / "link.wav").symlink_to(folder / "NA/3.wav")
    cases = [
        (["missing.wav", "NA", "train"], "there is no such file"),
        (["empty.wav", "NA", "train"], "the file is empty"),
        (["corrupt.wav", "NA", "val"], "it is corrupt"),
        (["hollow.wav", "NA", "train"], "it holds no samples"),
        (["nan.wav", "NA", "test"], "some of its samples are NaN"),
        (["NA", "NA", "train"], "it is not a file"),
        (["unlabelled.wav", " ", "train"], "the label is empty"),
        (["./007/2.wav", "007", "test"], "it is in the test split, and in the train split as row 4 (007/2.wav)"),
        (["link.wav", "NA", "val"], "it is in the val split, and in the train split as row 11 (NA/3.wav)"),
        (["007/3.wav", "NA", "train"], "it is 'NA' here and '007' in row 5"),
        (["new.wav", "na", "test"], "the label 'na' is never seen in training; is it 'NA'?"),
        (["nowhere.wav", "NA", "tset"], "the split is 'tset'"),
        (["wide.wav", "NA", "train", "s1", "more"], "it has more cells than the header"),
    ]
    manifest = write_manifest(folder / "manifest.csv", rows)
    with manifest.open("a") as file:
        file.writelines(",".join(cells) + "\n" for cells, _ in [*cases, (["", "NA", "train"], "")])
    expected = [f"row {row} ({cells[0]}): {reason}" for row, (cells, reason) in enumerate(cases, start=20)]
    expected.append("row 33 (,NA,train,): the path is empty")
    found = problems_of(manifest)
    assert len(found) == len(expected)
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg"])
def test_a_file_that_was_cut_short_is_refused(folder, rows, suffix):
    file = record(folder / "NA" / f"cut.{suffix}", 900, seconds=8)
    os.truncate(file, file.stat().st_size * 2 // 3)
    (line,) = problems_of(folder)
    assert re.match(rf"NA/cut\.{suffix}: (the file is cut short|it is corrupt)", line)


def test_a_streamed_wav_has_no_length_and_is_no_fault(folder, rows):
    file = folder / "NA/0.wav"
    content = file.read_bytes()
    file.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert sum(map(len, splits_of(audio(folder)).values())) == 18


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs a header row .* it is empty"),
        (b"NA/0.wav,NA\n", "needs a header row with the columns path and label.*'NA/0.wav,NA'"),
        (b"path,label\n", "lists no recording"),
        (b"path,label,Label\n", "'label' and 'Label' could each be the label"),
        (b"file,filename,label\n", "'file' and 'filename' could each be the path"),
        (b'path,label\nNA/0.wav,NA\nNA/1.wav,"NA\nNA/2.wav,NA\n', "row 3: .* never closed"),
        (b"PK\x03\x04\x14\x00\x00\x00", "is not text"),
        (b"path,label\nNA/0.wav,NA\nNA/1.wav,NA\nNA/2.wav,NA\n", "two or more classes"),
        (b"path,label,split\nNA/0.wav,NA,test\n", "no clip is in the train split"),
        (b"path,label\nNA/0.wav,NA\n007/0.wav,007\n", "nothing can be held out as the test split"),
        (b"path,label\n" + b"".join(b"x/%d.wav,%d\n" % (n, n % 2) for n in range(9)), "1 problem .*\n.*none of its 9"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(manifest, content, message):
    manifest.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        audio(manifest)


def test_repeated_rows_count_once(folder, rows):
    with pytest.warns(OnwardWarning, match=r"count once: row 20 \(007/2.wav\)"):
        assert splits_of(audio(write_manifest(folder / "m.csv", [*rows, rows[2]]))) == CLEAN


def test_a_list_of_labels_is_never_guessed(folder, rows):
    rows[2][1] = "NA; 007"
    manifest = write_manifest(folder / "m.csv", rows)
    assert problems_of(manifest)[0].startswith("row 4 (007/2.wav): 'NA; 007' looks like several labels")
    assert audio(manifest, multi_label=False).derived["classes"] == ["007", "NA", "NA; 007", "café"]
    write_manifest(manifest, [*rows, ["007/3.wav", "café", "train"]])
    train = datasets(audio(manifest, multi_label=True))["train"]
    assert [train[index]["target"].tolist() for index in range(3)] == [[1, 1, 0], [1, 0, 1], [1, 0, 0]]


def test_a_comma_in_the_name_of_a_class_is_no_list(folder, rows):
    rows = [[path, label.replace("NA", "Chirp, tweet"), *rest] for path, label, *rest in rows]
    rows[6][1] = "Chirp,\N{NO-BREAK SPACE}tweet"
    assert audio(write_manifest(folder / "m.csv", rows)).derived["classes"] == ["007", "Chirp, tweet", "café"]


def test_a_folder_with_stray_files_equals_its_manifest(folder, rows, tmp_path):
    expected = splits_of(audio(write_manifest(folder / "m.csv", rows, ["path", "label"])))
    for stray in [".DS_Store", "NA/.DS_Store", "NA/._0.wav", "NA/Thumbs.db", "__MACOSX/NA/0.wav", "notes/read.txt"]:
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("junk")
    (folder / "NA" / "up").symlink_to(folder)
    assert splits_of(audio(folder)) == expected
    record(folder / "loose.WAV", 500)
    (folder / "NA" / "phone.m4a").write_text("cannot be decoded")
    assert [line[:30] for line in problems_of(folder)] == [
        "NA/phone.m4a: it is corrupt, o",
        "loose.WAV: it lies in no class",
    ]


def test_a_folder_may_have_a_level_of_splits(folder, rows, tmp_path):
    for path, _, split, _ in rows:
        target = tmp_path / "split" / split.replace("val", "Dev") / path
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / path, target)
    found = splits_of(audio(tmp_path / "split"))
    assert {split: [(name.partition("/")[2], label) for name, label in found[split]] for split in found} == CLEAN


def test_the_folder_around_a_manifest_points_to_it(tmp_path):
    write_manifest(tmp_path / "meta.csv", [[record(tmp_path / "audio/a.wav", 300), "a"]])
    with pytest.raises(UsageError, match=r"if .*meta\.csv lists the clips"):
        audio(tmp_path)


def test_drawn_splits_are_stratified_and_seeded(folder):
    for label, count in {"common": 50, "rare": 10, "single": 1}.items():
        for take in range(count):
            record(folder / label / f"{take}.wav", 500 + count, seconds=0.02, seed=take)
    found = splits_of(audio(folder, val_share=0.2))
    assert {split: Counter(label for _, label in clips) for split, clips in found.items()} == {
        "train": {"common": 35, "rare": 7, "single": 1},
        "val": {"common": 10, "rare": 2},
        "test": {"common": 5, "rare": 1},
    }
    assert splits_of(audio(folder, val_share=0.2, seed=1)) == found
    assert splits_of(audio(folder, val_share=0.2, split_seed=1)) != found


@pytest.mark.parametrize("split_seed", range(3))
def test_a_group_stays_in_one_split(folder, rows, split_seed):
    manifest = write_manifest(
        folder / "m.csv", [[p, label, s] for p, label, _, s in rows], ["path", "label", "Speaker"]
    )
    sets = datasets(audio(manifest, group="speaker", split_seed=split_seed))
    speakers = [{clip.columns["Speaker"] for clip in each.clips} for each in sets.values()]
    assert [len(each) for each in speakers] == [4, 1, 1]
    assert len(set().union(*speakers)) == 6
    assert problems_of(manifest, group="room") == ["group 'room' is not among the manifest's other columns (Speaker)"]


def test_only_a_missing_split_is_drawn(folder, rows, manifest):
    assert "the data is split already" in problems_of(manifest, group="speaker")[0]
    write_manifest(manifest, [[path, label, split.replace("val", "train")] for path, label, split, _ in rows])
    found = splits_of(audio(manifest))
    assert (found["test"], len(found["val"]), len(found["train"])) == (CLEAN["test"], 3, 12)


def test_test_data_must_not_overlap_the_training_data(folder, rows, manifest):
    other = write_manifest(folder / "other.csv", [rows[0], rows[2]], ["path", "label"])
    (line,) = problems_of(manifest, test_data=other)
    assert line == f"row 3 (007/2.wav of {other}): it is in the test split, and in the train split as row 4 (007/2.wav)"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs must be above 0"),
        ({"prune": 80}, "prune is a share"),
        ({"shift": -1}, "shift must be 0 or more"),
        ({"val_share": 0.5, "test_share": 0.5}, "must be below 1"),
        ({"rate": 16}, "rate is in hertz"),
        ({"receptive_field": 3}, "at least 5"),
        ({"model": "no.such:Model"}, "cannot import the model"),
        ({"model": "torch.nn:Linear"}, r"built as Class\(3, \*\*model_args\)"),
        ({"classes": ["007", "NA"]}, "'café' is not among the classes"),
    ],
)
def test_a_wrong_setting_is_named(manifest, settings, message):
    with pytest.raises(UsageError, match=message):
        audio(manifest, **settings)


def test_without_soundfile_the_extra_is_named(manifest, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(UsageError, match=r"'\.\[audio\]"):
        audio(manifest)


@pytest.mark.parametrize("cell", ["['NA', '007']", '["007","NA"]', "['NA' '007']"])
def test_a_list_as_python_writes_it_holds_several_labels(folder, rows, cell):
    rows[2][1], rows[3][1] = cell, "['café']"
    manifest = write_manifest(folder / "m.csv", rows)
    assert "looks like several labels" in problems_of(manifest)[0]
    train = datasets(audio(manifest, multi_label=True))["train"]
    assert [train[index]["target"].tolist() for index in range(3)] == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(("cell", "words"), [("[0, 1, 1]", "without brackets"), ("[]", "the label is empty")])
def test_a_list_without_names_is_refused(folder, rows, cell, words):
    rows[2][1] = cell
    (line,) = problems_of(write_manifest(folder / "m.csv", rows), multi_label=True)
    assert line.startswith("row 4 ") and words in line


@pytest.mark.parametrize("labels", [("Dog", "dog"), ("1", "1.0"), ("a b", "ab")])
def test_two_spellings_of_a_label_are_two_classes_only_if_both_are_named(folder, rows, labels):
    rows[2][1], rows[3][1] = labels
    (line,) = problems_of(manifest := write_manifest(folder / "m.csv", rows))
    assert re.match(f"'{labels[0]}' in row 4 .* and '{labels[1]}' in row 5 .* differ only in", line)
    assert audio(manifest, classes=[*PITCHES, *labels]).derived["classes"] == [*PITCHES, *labels]


def test_a_given_split_that_shares_a_group_with_training_gets_a_warning(folder, rows):
    rows = [[path, label, split.replace("val", "train"), speaker] for path, label, split, speaker in rows]
    audio(write_manifest(folder / "m.csv", rows), group="speaker")
    rows[0][3] = "S3"
    with pytest.warns(
        OnwardWarning, match=r"test split shares a speaker with its train split, in row 2 \(007/0.wav\);"
    ):
        audio(write_manifest(folder / "m.csv", rows), group="speaker")


def test_a_split_of_an_unknown_name_is_not_taken_for_a_class(tmp_path):
    three_classes(tmp_path / "data/train")
    record(tmp_path / "data/eval/NA/0.wav", 950)
    with pytest.raises(UsageError, match="train/ looks like a split, but eval/ is none"):
        audio(tmp_path / "data")
    three_classes(tmp_path / "vehicles")
    (tmp_path / "vehicles/NA").rename(tmp_path / "vehicles/train")
    assert audio(tmp_path / "vehicles").derived["classes"] == ["007", "café", "train"]


def test_a_copy_of_a_training_clip_in_a_given_split_is_refused(folder, manifest, tmp_path):
    shutil.copy(folder / "007/2.wav", folder / "007/3.wav")
    for take in (0, 4):  # silence is no recording that a model could learn by heart
        soundfile.write(folder / f"NA/{take}.wav", np.zeros(1600), 8000)
    assert splits_of(audio(manifest)) == CLEAN
    other = record(tmp_path / "other/NA/new.wav", 900, seed=9).parent
    assert splits_of(audio(manifest, test_data=other.parent))["test"] == [("NA/new.wav", "NA")]
    shutil.copy(folder / "NA/5.wav", other)
    for settings in ({}, {"rate": 8000, "mels": 32}):
        (line,) = problems_of(manifest, test_data=other.parent, **settings)
        assert line.startswith("row 13 (NA/5.wav): it is in the train split, and its copy NA/5.wav of")
    shutil.copy(folder / "007/4.wav", folder / "007/0.wav")
    assert problems_of(manifest) == [
        "row 6 (007/4.wav): it is in the train split, and its copy row 2 (007/0.wav) is in the test split"
    ]


@pytest.mark.parametrize("group", [None, "speaker"])
def test_a_draw_keeps_copies_on_one_side(folder, group):
    rows = []
    for take, copy in itertools.product(range(20), "ab"):
        path = record(folder / f"{take}-{copy}.wav", 500, seconds=0.02, seed=take)
        rows.append([path.name, take % 2, f"{copy}{take // 2}"])
    found = splits_of(audio(write_manifest(folder / "m.csv", rows, ["path", "label", "speaker"]), group=group))
    takes = {split: Counter(name.partition("-")[0] for name, _ in clips) for split, clips in found.items()}
    expected = {"train": [2] * 16, "val": [2] * 2, "test": [2] * 2}
    assert {split: list(counts.values()) for split, counts in takes.items()} == expected


def test_a_copy_among_the_training_clips_changes_no_draw(folder, rows):
    drawn = splits_of(audio(folder))
    shutil.copy(folder / drawn["train"][0][0], folder / drawn["train"][1][0])
    assert splits_of(audio(folder)) == drawn
