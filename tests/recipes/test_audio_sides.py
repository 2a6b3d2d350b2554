"""A run keeps each clip in the split that it was drawn into, whatever happens to the data."""

import shutil

import pytest

from onward import OnwardWarning, UsageError
from onward.cli.main import main
from onward.data.fingerprint import fingerprint
from onward.recipes.audio import audio
from onward.runs.layout import REMEMBERED
from onward.tools.restore import rebuilt
from tests.support.recordings import datasets, read_table, record, splits_of, three_classes, user_cache, write_manifest  # noqa: F401

SMALL = ["--epochs", 1, "--width", 2, "--batch-size", 16, "--device", "cpu", "--quiet"]


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def data(tmp_path):
    three_classes(tmp_path / "data", each=12)
    return tmp_path / "data"


@pytest.fixture
def drawn(data, run_dir):
    """Trains a run, and gives the names in each of its splits."""
    assert command("train", "audio", "--data", data, "--run-dir", run_dir, *SMALL) == 0
    return names(audio(data))


def names(trainer):
    return {split: [name for name, _ in clips] for split, clips in splits_of(trainer).items()}


def scored(folder):
    return [row[0] for row in read_table(folder / "predictions.csv")[1:]]


def add_clip(data):
    record(data / "007/0-new.wav", 333, seed=99)


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
def test_new_clips_train_and_are_never_scored_as_the_runs_own(data, run_dir, drawn, tmp_path):
    add_clip(data)
    (data / drawn["train"][-1]).unlink()
    assert names(audio(data))["test"] != drawn["test"]
    with pytest.warns(OnwardWarning, match="new clips count as training clips: 007/0-new.wav"):
        assert names(rebuilt(run_dir)[0]) == drawn | {"train": [*drawn["train"][:-1], "007/0-new.wav"]}
    assert command("test", run_dir, "--out", tmp_path / "own") == 0
    assert scored(tmp_path / "own") == drawn["test"]
    assert command("test", run_dir, "--data", data, "--out", tmp_path / "unseen") == 0
    assert scored(tmp_path / "unseen") == sorted(["007/0-new.wav", *drawn["test"]])

    fork = tmp_path / "fork"
    assert command("fork", run_dir, "--run-dir", fork, "--epochs", 2, "--quiet") == 0
    assert command("resume", run_dir, "--epochs", 2, "--accept-changes", "--quiet") == 0
    for run in (run_dir, fork):
        assert scored(run / "test") == drawn["test"]
        assert command("test", run, "--data", data, "--out", tmp_path / f"of-{run.name}") == 0
        assert scored(tmp_path / f"of-{run.name}") == drawn["test"]


def test_renamed_and_moved_clips_are_the_same_data(data, run_dir, drawn, tmp_path):
    before = {split: fingerprint(dataset) for split, dataset in datasets(audio(data)).items()}
    moved = {}
    for path in data.glob("*/*.wav"):  # each takes the name of another
        moved[path.relative_to(data).as_posix()] = name = f"{path.parent.name}/{(int(path.stem) + 5) % 12}.wav"
        (tmp_path / "moved" / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / "moved" / name)
    trainer, _ = rebuilt(run_dir, [("data", str(tmp_path / "moved"))])
    assert names(trainer) == {split: [moved[name] for name in listed] for split, listed in drawn.items()}
    assert {split: fingerprint(dataset) for split, dataset in datasets(trainer).items()} == before


def test_an_edited_clip_keeps_its_side_and_a_copy_crosses_none(data, run_dir, drawn):
    record(data / drawn["val"][0], 333, seed=99)
    shutil.copy(data / drawn["test"][0], data / "007/copy.wav")
    shutil.copy(data / drawn["train"][-1], data / drawn["test"][-1])
    with pytest.warns(OnwardWarning, match="new clips") as caught:
        now = names(rebuilt(run_dir)[0])
    assert "not used: 007/copy.wav" in str(caught[0].message)
    assert now == {"train": drawn["train"] + drawn["test"][-1:], "val": drawn["val"], "test": drawn["test"][:-1]}


def test_a_new_clip_of_a_held_out_group_is_not_trained_on(tmp_path, run_dir):
    rows = [[path, label, speaker] for path, label, _, speaker in three_classes(tmp_path)]
    manifest = write_manifest(tmp_path / "all.csv", rows, ["path", "label", "speaker"])
    assert command("train", "audio", "--data", manifest, "--group", "speaker", "--run-dir", run_dir, *SMALL) == 0
    drawn = names(rebuilt(run_dir)[0])
    held_out = next(speaker for path, _, speaker in rows if path in drawn["test"])
    for number, speaker in enumerate([held_out, "newcomer"]):
        rows.insert(0, [record(tmp_path / f"{speaker}.wav", 333, seed=50 + number).name, "007", speaker])
    write_manifest(manifest, rows, ["path", "label", "speaker"])
    with pytest.warns(OnwardWarning, match="new clips"):
        assert names(rebuilt(run_dir)[0]) == drawn | {"train": [*drawn["train"], "newcomer.wav"]}


def test_what_would_hold_out_a_trained_clip_is_refused(data, run_dir, drawn, tmp_path):
    rows = [[name, name.split("/")[0], "train"] for listed in drawn.values() for name in listed]
    rows[0][2] = "test"
    manifest = write_manifest(data / "all.csv", rows, ["path", "label", "split"])
    trained = write_manifest(data / "trained.csv", rows[:3], ["path", "label"])
    for flag, value, message in [
        ("split_seed", 1, "drawn with split_seed 0"),
        ("test_share", 0.5, "drawn with test_share 0.1"),
        ("data", manifest, "this run has had it in the train split"),
        ("test_data", trained, "trained or validated on every clip"),
    ]:
        with pytest.raises(UsageError, match=message):
            rebuilt(run_dir, [(flag, str(value))])[0].test.data()
    for name in drawn["val"]:
        (data / name).unlink()
    with pytest.raises(UsageError, match="none of the clips of this run's val split"):
        rebuilt(run_dir)[0].data()


def test_other_data_altogether_is_split_anew(run_dir, drawn, tmp_path):
    for number in range(20):
        record(tmp_path / "other" / ["007", "NA"][number % 2] / f"other-{number}.wav", 400 + number, seed=number)
    assert names(rebuilt(run_dir, [("data", str(tmp_path / "other"))])[0]) == names(audio(tmp_path / "other"))


def test_a_run_without_the_record_keeps_its_splits_or_is_refused(data, run_dir, drawn, capsys):
    stored = (run_dir / REMEMBERED).read_bytes()
    (run_dir / REMEMBERED).write_bytes(stored[:-30])
    with pytest.warns(OnwardWarning, match="is damaged"):
        assert names(rebuilt(run_dir)[0]) == drawn
    (run_dir / REMEMBERED).unlink()
    add_clip(data)
    for arguments in (["test", run_dir], ["resume", run_dir, "--epochs", 2, "--accept-changes"]):
        assert command(*arguments) != 0
        assert "has not stored its splits" in capsys.readouterr().err
    (data / "007/0-new.wav").unlink()
    assert command("resume", run_dir, "--epochs", 2, "--quiet") == 0
    assert (run_dir / REMEMBERED).read_bytes() == stored
