"""Public data sets in the layout that they are published in, as small trees of tones."""

import shutil

import pytest
import yaml

from onward import OnwardWarning, UsageError
from onward.recipes.audio import audio
from tests.support.cli import cli  # noqa: F401
from tests.support.recordings import datasets, read_table, record, splits_of, user_cache, write_manifest  # noqa: F401

PITCHES = {"dog": 300, "rain": 1500}


def tones(paths):
    """A recording for each path and label, none a copy of another."""
    for seed, (path, label) in enumerate(paths):
        record(path, PITCHES.get(label, 800), seconds=0.1, seed=seed)


def esc50(root):
    rows = [
        [f"{fold}-10{target}-{take}-{target}.wav", fold, target, category, "True", f"{fold}{target}{take}", take]
        for fold in range(1, 6)
        for target, category in enumerate(PITCHES)
        for take in "AB"
    ]
    tones((root / "audio" / row[0], row[3]) for row in rows)
    (root / "meta").mkdir()
    header = ["filename", "fold", "target", "category", "esc10", "src_file", "take"]
    return write_manifest(root / "meta/esc50.csv", rows, header)


def urban_sound(root):
    rows = [
        [f"{fold}-{number}-0-0.wav", fold, 0.0, 4.0, 1, fold, number, name]
        for fold in range(1, 11)
        for number, name in enumerate(PITCHES)
    ]
    tones((root / f"audio/fold{row[5]}" / row[0], row[7]) for row in rows)
    (root / "metadata").mkdir()
    header = ["slice_file_name", "fsID", "start", "end", "salience", "fold", "classID", "class"]
    return write_manifest(root / "metadata/UrbanSound8K.csv", rows, header)


def tau(root):
    rows = [(f"audio/{scene}-lyon-{take}-a.wav", scene) for take in range(5) for scene in PITCHES]
    tones((root / path, scene) for path, scene in rows)
    (setup := root / "evaluation_setup").mkdir()
    for name, some in {"train": rows[:8], "evaluate": rows[8:], "test": [row[:1] for row in rows[8:]]}.items():
        header = ("filename", "scene_label")[: len(some[0])]
        (setup / f"fold1_{name}.csv").write_text("".join("\t".join(row) + "\n" for row in [header, *some]))
    return setup / "fold1_train.csv"


def speech_commands(root):
    tones((root / word / f"{take}_nohash_0.wav", word) for take in range(5) for word in PITCHES)
    record(root / "_background_noise_/white_noise.wav", 50, seed=99)
    (root / "_background_noise_/README.md").write_text("noise")
    for name, take in {"validation": 1, "testing": 3}.items():
        (root / f"{name}_list.txt").write_text("".join(f"{word}/{take}_nohash_0.wav\n" for word in [*PITCHES, "up"]))
    return root


def fsd50k(root):
    labels = ["Bark,Dog", "Rain"]
    dev = [[number, labels[number % 2], "/m/05tny_,/m/0bt9lr", "train" if number < 6 else "val"] for number in range(8)]
    held_out = [[number, labels[number % 2], "/m/06mb1"] for number in (7, 8)]  # 7 is another clip than dev's
    parts = {"dev": dev, "eval": held_out}
    tones((root / f"FSD50K.{part}_audio/{row[0]}.wav", "") for part, rows in parts.items() for row in rows)
    (truth := root / "FSD50K.ground_truth").mkdir()
    (truth / "vocabulary.csv").write_text("0,Bark,/m/05tny_\n")
    write_manifest(truth / "eval.csv", held_out, ["fname", "labels", "mids"])
    return write_manifest(truth / "dev.csv", dev, ["fname", "labels", "mids", "split"])


def folds_of(trainer):
    return {split: {int(clip.columns["fold"]) for clip in each.clips} for split, each in datasets(trainer).items()}


@pytest.mark.parametrize(
    ("make", "classes", "tested"),
    [
        (esc50, ["dog", "rain"], ["5-100-A-0.wav", "5-100-B-0.wav", "5-101-A-1.wav", "5-101-B-1.wav"]),
        (urban_sound, ["dog", "rain"], ["10-0-0-0.wav", "10-1-0-0.wav"]),
        (tau, ["dog", "rain"], ["audio/dog-lyon-4-a.wav", "audio/rain-lyon-4-a.wav"]),
        (speech_commands, ["dog", "rain"], ["dog/3_nohash_0.wav", "rain/3_nohash_0.wav"]),
        (fsd50k, ["Bark", "Dog", "Rain"], ["7", "8"]),
    ],
)
def test_a_set_trains_from_data_alone_and_is_tested_on_its_official_split(cli, tmp_path, make, classes, tested):  # noqa: F811
    data = make(tmp_path / "set")
    command = ["train", "audio", "--data", data, "--epochs", 1, "--width", 4, "--run-dir", "run", "--quiet"]
    assert cli(*command).status == 0
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["classes"], config["multi_label"]) == (classes, make is fsd50k)
    assert [row[0] for row in read_table(tmp_path / "run/test/predictions.csv")[1:]] == tested
    assert cli(*command).status == 0
    assert cli("test", "run", "--out", "again").status == 0  # from the stored settings
    assert read_table(tmp_path / "again/predictions.csv") == read_table(tmp_path / "run/test/predictions.csv")


def test_the_fold_before_the_test_fold_validates(tmp_path):
    table = esc50(tmp_path / "set")
    assert folds_of(audio(table)) == {"train": {1, 2, 3}, "val": {4}, "test": {5}}
    assert folds_of(audio(table, fold=1)) == {"train": {2, 3, 4}, "val": {5}, "test": {1}}
    grouped = folds_of(audio(table, fold=2, group="src_file"))
    assert (grouped["train"], grouped["test"]) == ({1, 3, 4, 5}, {2})
    assert folds_of(audio(table, official_splits=False))["train"] == {1, 2, 3, 4, 5}
    assert folds_of(audio(table, group="src_file"))["train"] == {1, 2, 3, 4, 5}
    with pytest.raises(UsageError, match="fold is 6, but its folds are 1, 2, 3, 4, 5"):
        audio(table, fold=6)
    table.write_text(table.read_text().replace(".wav,5,", ".wav,Fold5,").replace(".wav,4,", ".wav,4.00,"))
    assert {name[0] for name, _ in splits_of(audio(table))["train"]} == {"1", "2", "3"}
    table.write_text(table.read_text().replace(".wav,1,", ".wav,,", 1))
    with pytest.raises(UsageError, match=r"row 2 \(1-100-A-0.wav\): the fold is not a whole number"):
        audio(table)


def test_the_same_set_in_another_place_is_tested_on_the_fold_of_the_run(tmp_path):
    derived = audio(esc50(tmp_path / "set"), fold=2).derived
    moved = shutil.move(tmp_path / "set", tmp_path / "moved") / "meta/esc50.csv"
    clips = audio(tmp_path / "gone", test_data=moved, **derived).test.data().dataset.clips
    assert {clip.columns["fold"] for clip in clips} == {"2"}


def test_a_run_that_drew_its_splits_keeps_them(tmp_path):
    """As a run of 0.1 did, whose stored settings say nothing of official splits."""
    table = esc50(tmp_path / "set")
    drawn = audio(table, official_splits=False)
    with pytest.warns(OnwardWarning, match="of a run that drew its own"):
        assert splits_of(audio(table, **drawn.derived)) == splits_of(drawn)


def test_flags_choose_the_columns_and_the_audio_folder(tmp_path):
    table = esc50(tmp_path / "set")
    assert audio(table, label_column="Target").derived["classes"] == ["0", "1"]
    with pytest.raises(UsageError, match="the columns path and kind"):
        audio(table, label_column="kind")
    table.write_text(table.read_text().replace("filename", "sound"))
    with pytest.raises(UsageError, match="path_column"):
        audio(table)
    copy = shutil.copytree(tmp_path / "set/audio", tmp_path / "set/audio_16k")
    with pytest.raises(UsageError, match=r"could be .*audio/1-100-A-0.wav or .*audio_16k/1-100-A-0.wav; set audio_dir"):
        audio(table, path_column="sound")
    clips = datasets(audio(table, path_column="sound", audio_dir=copy))["test"].clips
    assert clips[0].path == str(copy / "5-100-A-0.wav")
    (copy / "1-100-B-0.wav").unlink()
    with pytest.raises(UsageError, match=r"1 problem.*\n.*row 3 \(1-100-B-0.wav\): there is no such file"):
        audio(table, path_column="sound", audio_dir=copy)
    with pytest.raises(UsageError, match="holds none of the recordings"):
        audio(table, path_column="sound", audio_dir=table.parent)


@pytest.mark.parametrize(
    ("make", "given", "table"),
    [
        (urban_sound, "audio", "UrbanSound8K.csv"),
        (urban_sound, "", "UrbanSound8K.csv"),
        (esc50, "", "esc50.csv"),
        (esc50, "audio", "esc50.csv"),
        (tau, "", "fold1_train.csv"),
        (fsd50k, "", "dev.csv"),
        (fsd50k, "FSD50K.dev_audio", "dev.csv"),
    ],
)
def test_a_folder_without_classes_points_to_its_table(tmp_path, make, given, table):
    make(tmp_path / "set")
    with pytest.raises(UsageError, match=f"{table}.* lists the clips, give that file"):
        audio(tmp_path / "set" / given)


@pytest.mark.parametrize("names", [["fold1", "fold2"], ["fake_audio", "real_audio"]])
def test_classes_may_have_the_names_of_such_folders(tmp_path, names):
    rows = [(f"{name}/{name}{take}.wav", name[:4]) for name in names for take in range(4)]
    tones((tmp_path / "set" / path, label) for path, label in rows)
    write_manifest(tmp_path / "set/labels.csv", rows, ["path", "label"])
    assert audio(tmp_path / "set", classes=names if names[0] == "fold1" else None).derived["classes"] == names


def test_lists_split_a_folder(tmp_path):
    root = speech_commands(tmp_path / "set")
    takes = {split: {name[name.index("/") + 1] for name, _ in each} for split, each in splits_of(audio(root)).items()}
    assert takes == {"train": {"0", "2", "4"}, "val": {"1"}, "test": {"3"}}
    classes = ["_background_noise_", "dog", "rain"]
    assert ("_background_noise_/white_noise.wav", classes[0]) in splits_of(audio(root, classes=classes))["train"]
    (root / "dog/3_nohash_0.wav").unlink()
    with pytest.warns(OnwardWarning, match="1 of the recordings in .*testing_list.txt are missing"):
        audio(root)
    (root / "testing_list.txt").write_text("dog\\1_nohash_0.wav\r\n")
    with pytest.raises(UsageError, match=r"it is in validation_list\.txt and in testing_list\.txt"):
        audio(root)
    (root / "testing_list.txt").write_text("3_nohash_0\n")
    with pytest.raises(UsageError, match=r"testing_list\.txt names none of the recordings"):
        audio(root)


def test_each_table_of_a_set_finds_its_own_recordings(tmp_path):
    table = fsd50k(tmp_path / "set")
    sets = datasets(audio(table))
    assert [clip.path for clip in (sets["val"].clips[1], sets["test"].clips[0])] == [
        str(tmp_path / f"set/FSD50K.{part}_audio/7.wav") for part in ("dev", "eval")
    ]
    assert sets["train"][0]["target"].tolist() == [1, 1, 0]
    (tmp_path / "set/FSD50K.eval_audio/8.wav").unlink()
    with pytest.raises(UsageError, match=r"row 3 of eval\.csv \(8\): there is no such file"):
        audio(table)
    shutil.rmtree(tmp_path / "set/FSD50K.eval_audio")
    write_manifest(table.with_name("eval.csv"), [[8, "Rain"]], ["fname", "labels"])
    with pytest.raises(UsageError, match=r"none of the recordings of .*eval\.csv.*official_splits to false"):
        audio(table)
    assert len(splits_of(audio(table, official_splits=False))["test"]) == 2


def test_a_name_with_a_comma_under_a_plural_heading_is_one_class(tmp_path):
    rows = [(f"{take}.wav", ["Chirp, tweet", "dog"][take % 2]) for take in range(8)]
    tones((tmp_path / "set" / path, label) for path, label in rows)
    derived = audio(write_manifest(tmp_path / "set/m.csv", rows, ["path", "labels"])).derived
    assert (derived["classes"], derived["multi_label"]) == (["Chirp, tweet", "dog"], False)


def test_a_published_set_does_not_train_on_copies_of_its_held_out_clips(tmp_path):
    root = speech_commands(tmp_path / "set")
    expected = splits_of(audio(root))
    shutil.copy(root / "dog/3_nohash_0.wav", root / "dog/0_nohash_0.wav")
    expected["train"].remove(("dog/0_nohash_0.wav", "dog"))
    with pytest.warns(OnwardWarning, match="copies of held-out clips are not used: dog/0_nohash_0.wav$"):
        assert splits_of(audio(root)) == expected
