"""The audio recipe from the command line: training, the test's tables, prediction and resuming."""

import io
import json
import shutil
import signal
import warnings
from collections import Counter
from contextlib import redirect_stdout

import numpy as np
import pytest
import soundfile
import torch
from torch import nn
from torchmetrics.functional import classification

import onward
from onward.cli.main import main
from onward.recipes.audio import audio
from onward.recipes.audio.clips import Clip
from onward.recipes.audio.scores import macro_f1, tables
from tests.support import assert_same_run, lines, processes
from tests.support.recordings import PITCHES, read_table, record, three_classes, tone, user_cache, write_manifest  # noqa: F401

SMALL = ["--width", 8, "--lr", 0.01, "--device", "cpu", "--quiet"]


def command(*arguments):
    assert main(list(map(str, arguments))) == 0


def test_a_run_is_scored_and_predicts_without_its_data(tmp_path, run_dir, capsys):
    manifest = write_manifest(tmp_path / "data/manifest.csv", three_classes(tmp_path / "data"))
    command("train", "audio", "--data", manifest, "--run-dir", run_dir, "--epochs", 15, *SMALL)
    assert read_table(run_dir / "test/confusion.csv") == [
        ["true \\ predicted", "007", "NA", "café"],
        ["007", "1", "0", "0"],
        ["NA", "0", "1", "0"],
        ["café", "0", "0", "1"],
    ]
    assert read_table(run_dir / "test/classes.csv")[1] == ["007", "1", "1.0", "1.0", "1.0"]
    header, *rows = read_table(run_dir / "test/predictions.csv")
    assert header == ["path", "label", "predicted", "correct", "confidence", "speaker"]
    assert [row[:4] + row[5:] for row in rows] == [[f"{name}/0.wav", name, name, "1", "s0"] for name in PITCHES]

    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(tmp_path / "user-cache")
    new, out = tmp_path / "new", tmp_path / "out.csv"
    record(new / "=1+1.wav", 300, rate=44100, channels=2)
    record(new / "deep/b, c.flac", 910, rate=16000, seconds=1.3)
    record(new / "z.ogg", 2010)
    expected = [["path", "label"], ["'=1+1.wav", "007"], ["deep/b, c.flac", "NA"], ["z.ogg", "café"]]
    command("predict", run_dir, "--data", new, "--out", out)
    assert read_table(out) == expected
    (new / "list.txt").write_text("Filename\nz.ogg\ndeep\\b, c.flac\n")
    command("predict", run_dir, "--data", new / "list.txt", "--out", out)
    assert read_table(out) == [expected[0], expected[3], expected[2]]
    command("predict", run_dir, "--data", new / "z.ogg", "--out", out, "--probabilities")
    assert [row[0] for row in read_table(out)] == ["path", "z.ogg"]
    assert read_table(out)[0][1:] == list(PITCHES)
    assert onward.load(run_dir)(torch.zeros(1, 1, 32, 13)).shape == (1, 3)

    other = write_manifest(new / "other.csv", [["z.ogg", "café"], ["=1+1.wav", "NA"]], ["path", "label"])
    capsys.readouterr()
    command("test", run_dir, "--data", other)
    assert json.loads(capsys.readouterr().out)["scores"]["accuracy"] == 0.5


def test_broken_data_is_refused_before_anything_is_written(tmp_path, run_dir, capsys):
    three_classes(tmp_path / "data")
    (tmp_path / "data/NA/1.wav").write_bytes(b"")
    assert main(["train", "audio", "--data", str(tmp_path / "data"), "--run-dir", str(run_dir)]) != 0
    assert "NA/1.wav: the file is empty" in capsys.readouterr().err
    assert not run_dir.exists()


def test_multi_label_clips_are_tagged_wherever_the_sound_is(tmp_path, run_dir):
    pitches, rows = {"low": 300, "mid": 1000, "high": 2500}, []
    for take in range(8):
        for tags in (["low"], ["mid"], ["high"], ["low", "mid"], ["mid", "high"], ["low", "high"]):
            path = record(tmp_path / f"{len(rows)}.wav", *(pitches[tag] for tag in tags), seed=take)
            rows.append([path.name, ",".join(tags)])
    manifest = write_manifest(tmp_path / "tags.csv", rows, ["path", "labels"])
    flags = ["--multi-label", "--mixup", 0.1, "--stratified", "--epochs", 12, *SMALL]
    command("train", "audio", "--data", manifest, "--run-dir", run_dir, *flags)
    assert lines(run_dir, "test")[0]["macro_f1"] == 1
    soundfile.write(tmp_path / "long.wav", np.concatenate([tone(300, seconds=2.08), tone(2500, seconds=0.4)]), 8000)
    command("predict", run_dir, "--data", tmp_path / "long.wav", "--out", tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv") == [["path", "labels"], ["long.wav", "high;low"]]


class Bands(nn.Module):
    def __init__(self, classes, mels, extra=0, bias=True):
        super().__init__()
        self.linear = nn.Linear(mels, classes + extra, bias)

    def forward(self, spectrograms):
        return self.linear(spectrograms.amax(3).flatten(1))


def test_a_model_of_ones_own_keeps_its_keys(tmp_path, run_dir):
    three_classes(tmp_path / "data")
    own = ["--model", f"{__name__}:Bands", "--model-args", "{mels: 32, bias: no}"]
    command("train", "audio", "--data", tmp_path / "data", "--run-dir", run_dir, *own, "--epochs", 15, *SMALL)
    assert lines(run_dir, "test")[0]["accuracy"] == 1
    Bands(3, 32, bias=False).load_state_dict(onward.load_weights(run_dir))
    with pytest.raises(onward.UsageError, match=r"logits of the shape \(3, 3\), not \(3, 4\)"):
        audio(tmp_path / "data", model=f"{__name__}:Bands", model_args={"mels": 32, "extra": 1}).evaluate()


def test_stratified_batches_and_mixup_reach_the_training(tmp_path):
    three_classes(tmp_path / "data")
    trainer = audio(tmp_path / "data", stratified=True, batch_size=3)
    assert [sorted(batch["target"].tolist()) for batch in trainer.data()] == [[0, 1, 2]] * 4
    batch, inputs = next(iter(trainer.data())), []
    for mixup in (0, 5):
        trainer = audio(tmp_path / "data", mixup=mixup, seed=1)
        trainer.model.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
        trainer.objectives[""].review(trainer.model, batch, onward.Context(training=True))
    assert [torch.equal(each, batch["windows"]) for each in inputs] == [True, False]


class Kill(onward.Hook):
    def before_step(self, trainer):
        if trainer.step == 23:
            signal.raise_signal(signal.SIGKILL)


def all_methods(folder, run, kill=False, workers=0):
    settings = {"mixup": 0.2, "swa": True, "prune": 0.8, "stratified": True, "save_every": "5 steps"}
    trainer = audio(
        folder / "data", cache=folder / "cache", epochs=10, batch_size=4, device="cpu", workers=workers, **settings
    )
    trainer.hooks += [Kill()] * kill
    trainer.fit(folder / run, progress=False)


def test_a_killed_run_with_all_methods_ends_as_an_unbroken_one(tmp_path):
    three_classes(tmp_path / "data")
    assert processes.run(all_methods, tmp_path, "killed", True) == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache")
    assert processes.run(all_methods, tmp_path, "killed", False, 1) == 0
    all_methods(tmp_path, "unbroken")
    (resumed,) = (line for line in lines(tmp_path / "killed", name="timings.jsonl") if line.get("event") == "resume")
    assert 15 <= resumed["step"] <= 21
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    best = onward.load_weights(tmp_path / "killed")
    weights = torch.cat([each.flatten() for each in best.values() if each.ndim > 1])
    assert int((weights == 0).sum()) == round(0.8 * len(weights))
    assert read_table(tmp_path / "killed/test/swa/confusion.csv")[0][1:] == list(PITCHES)


def test_a_resumed_run_notices_one_changed_clip(tmp_path, run_dir):
    manifest = write_manifest(tmp_path / "manifest.csv", three_classes(tmp_path, each=14))
    first = audio(manifest, epochs=1, width=2)
    first.fit(run_dir, progress=False)
    record(tmp_path / "007/11.wav", 1234)
    with pytest.raises(onward.UsageError, match="train"):
        audio(manifest, epochs=2, width=2, **first.derived).fit(run_dir, progress=False)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_the_tables_agree_with_torchmetrics(task):
    probabilities = torch.rand(60, 4).softmax(1) if task == "multiclass" else torch.rand(60, 4)
    targets = torch.randint(4, (60,)) if task == "multiclass" else torch.randint(2, (60, 4))
    index, size = torch.randperm(60), {"task": task, "num_classes": 4, "num_labels": 4}
    found = tables("abcd", [Clip(str(number), "") for number in range(60)], probabilities, targets, index)
    matrix = classification.confusion_matrix(probabilities, targets, **size)
    expected = matrix if task == "multiclass" else matrix.flatten(1)[:, [3, 1, 2, 0]]
    assert [list(row[1:]) for row in found["confusion"].rows] == expected.tolist()
    for column, score in enumerate([classification.precision, classification.recall, classification.f1_score], 2):
        expected = score(probabilities, targets, average=None, **size)
        assert [row[column] for row in found["classes"].rows] == pytest.approx(expected.tolist(), abs=1e-4)
    assert macro_f1(probabilities, targets, index) == pytest.approx(float(expected.mean()))
    assert [row[0] for row in found["predictions"].rows] == [str(number) for number in index.tolist()]


def test_real_speech_is_learned(real_data, tmp_path, run_dir):
    _, *rows = read_table(real_data / "fsdd/manifest.csv")
    chosen = [[real_data / "fsdd" / row[0], *row[1:]] for row in rows if row[3] == "jackson" and row[1] < "5"]
    trainer = audio(write_manifest(tmp_path / "jackson.csv", chosen), epochs=6, device="cpu")
    assert trainer.derived["batch_size"] == 8
    assert trainer.fit(run_dir, progress=False).test["accuracy"] >= 0.9
    assert Counter(row[1] for row in read_table(run_dir / "test/predictions.csv")[1:]) == dict.fromkeys("01234", 5)


def test_what_predict_prints_warns_of_and_refuses(tmp_path, run_dir, capsys):
    three_classes(tmp_path / "data")
    command("train", "audio", "--data", tmp_path / "data", "--run-dir", run_dir, "--epochs", 1, *SMALL)
    clip = tmp_path / "data/NA/0.wav"
    with redirect_stdout(io.StringIO()) as printed:  # a notebook's stream takes no bytes either
        command("predict", run_dir, "--data", clip, "--probabilities", "--mels", 32, "--batch-size", 2)
    assert printed.getvalue().startswith("path,007,NA,café\n0.wav,0.")
    assert capsys.readouterr().err == ""

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        command("predict", run_dir, "--data", clip, "--mels", 20)
    assert "the model was trained with mels 32" in capsys.readouterr().err

    before = clip.read_bytes()
    for out, words in ((clip, "the run reads as data"), (tmp_path / "labels.xlsx", "cannot be written as .xlsx")):
        assert main(["predict", str(run_dir), "--data", str(clip.parent), "--out", str(out), "--overwrite"]) == 2
        assert words in capsys.readouterr().err
    assert clip.read_bytes() == before and not (tmp_path / "labels.xlsx").exists()
