"""What a run writes and shows."""

import gc
import io
import json
import logging
import subprocess
import threading
import wave
import weakref

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Audio, Histogram, Image, Last, Review, UsageError, Validate
from onward.writers.tables import write_tables
from tests.support import (
    Noisy,
    assert_same_weights,
    classifier,
    fit_with_crashes,
    lines,
    slope,
    tensorboard_events,
    walker,
)
from tests.support import tensorboard_events as events_of

ONE = [torch.ones(1)]


def in_tensorboard(run_dir, tag):
    return [(event.step, make_ndarray(event.tensor_proto)) for event in events_of(run_dir).Tensors(tag)]


def test_the_commit_is_recorded_and_whether_its_files_were_edited(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.delenv("GIT_DIR")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    for words in (["init"], ["add", "train.py"], ["commit", "--message", "Begin"]):
        git(*words)
    for text in ("", "edited"):
        (tmp_path / "train.py").write_text(text)
        walker("1 step").fit(f"run{text}")
        recorded = json.loads((tmp_path / f"run{text}/run.json").read_text())["git"]
        assert recorded == {"commit": git("rev-parse", "HEAD"), "modified": bool(text)}


def test_the_folder_and_its_files(run_dir):
    result = classifier(test=DataLoader(Noisy(), 8)).fit(run_dir, config={"width": 8, "name": "né"})
    names = {"checkpoints", "config.yaml", "log.txt", "metrics.jsonl", "run.json", "tensorboard", "timings.jsonl"}
    assert {path.name for path in run_dir.glob("[!.]*")} == {*names, "witnesses.jsonl"}
    assert (run_dir / "config.yaml").read_text(encoding="utf-8") == "width: 8\nname: né\n"
    info = json.loads((run_dir / "run.json").read_text(encoding="utf-8"))
    assert (info["format"], info["status"], info["reason"]) == (3, "finished", "reached 3 epochs")
    assert (info["versions"]["torch"], info["hardware"]["device"], "git" in info) == (torch.__version__, "cpu", True)
    assert info["parameters"] == {"trainable": 74, "frozen": 0, "non_zero": 66}
    assert lines(run_dir) == result.history
    assert list(result.history[0]) == ["step", "epoch", "split", "loss", "accuracy", "lr", "grad_norm"]
    for line in lines(run_dir, "val") + lines(run_dir, "test"):
        assert (line["step"], np.float32(line["loss"])) in in_tensorboard(run_dir, f"{line['split']}/loss")


def test_timings_hold_the_shares_of_the_phases(run_dir):
    classifier(log_every=50).fit(run_dir)
    (line,) = [line for line in lines(run_dir, name="timings.jsonl") if "event" not in line]
    shares = [line[phase] for phase in ("loading", "transfer", "forward", "backward", "update", "validation", "saving")]
    assert min(shares) > 0 and sum(shares) + line["other"] == pytest.approx(1, abs=1e-3)
    training = line["seconds"] * (1 - line["validation"] - line["saving"])
    assert line["samples_per_second"] * training == pytest.approx(120, rel=0.1)


def test_non_finite_values_are_null(run_dir):
    walker("1 step", review=lambda m, *_: Review(m.w + 0, scalars={"a": torch.inf, "b": torch.nan})).fit(run_dir)
    assert '"a": null, "b": null' in (run_dir / "metrics.jsonl").read_text()


def test_without_a_folder_nothing_is_written_and_a_higher_limit_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, long = classifier("7 steps", test=DataLoader(Noisy(), 8)), classifier(test=DataLoader(Noisy(), 8))
    assert trainer.fit().step == 7
    trainer.until = "3 epochs"
    assert trainer.fit() == long.fit()
    assert_same_weights(trainer.model.state_dict(), long.model.state_dict())
    assert not any(tmp_path.iterdir())


def test_plain_lines_without_a_terminal_and_the_root_logger_is_left_alone(capsys, caplog):
    root = logging.getLogger()
    before = (list(root.handlers), root.level)
    walker("1 epoch", validate=Validate(ONE)).fit()
    out, err = capsys.readouterr()
    assert "step 2  epoch 1  val: loss -2\n" in err and "\r" not in err and out == ""
    assert (list(root.handlers), root.level, caplog.records) == (*before, [])
    walker("1 epoch").fit(progress=False)
    assert capsys.readouterr() == ("", "")


def test_another_tracker_gets_each_record_and_is_told_what_is_void(run_dir):
    class Tracker(onward.Writer):
        records, closed = (), 0

        def start(self, step):
            self.records = [record for record in self.records if record.step < step]

        def write(self, record):
            self.records.append(record)

        def close(self):
            self.closed += 1

    tracker = Tracker()
    for until in ("3 steps", "6 steps"):
        result = walker(until, validate=Validate(ONE), test=ONE).fit(run_dir, writers=[tracker])
    assert [{"step": r.step, "epoch": r.epoch, "split": r.split, **r.values} for r in tracker.records] == result.history
    assert tracker.closed == 2
    steps = [[step for step, _ in in_tensorboard(run_dir, tag)] for tag in ("train/loss", "val/loss", "test/loss")]
    assert steps == [[1, 2, 3, 4, 5, 6], [2, 4, 6], [6]]


def test_media_are_built_once_a_window_and_read_back_by_tensorboard(run_dir):
    snapshots = []

    def review(model, batch, ctx):
        media = {"values": Histogram(torch.tensor([ctx.step, -2, torch.nan]))}
        if ctx.snapshot:
            snapshots.append((ctx.split, ctx.step))
            figure = Figure((2, 1), dpi=10)
            picture = Image(torch.tensor([[-3.0, 1.0]]), normalize=True)
            media |= {
                "picture": picture,
                "sound": Audio(torch.tensor([0, 4.0]), 8000),
                "figure": figure,
                "text": "<b>*",
            }
        return Review(model.w + 0, scalars={"values": 1, "latest": Last(ctx.step)}, media=media)

    def make():
        return walker(
            "6 steps", ONE * 4, review=review, log_every=3, accumulate=2, validate=Validate(ONE * 2, every="6 steps")
        )

    fit_with_crashes(make, run_dir, [2])
    assert snapshots[1:] == [("train", 0), ("train", 3), ("val", 6)]
    assert [line["latest"] for line in lines(run_dir)] == [2, 6, 5]
    assert [step for step, _ in in_tensorboard(run_dir, "train/picture")] == [1, 4]

    def first(tag):
        return in_tensorboard(run_dir, tag)[0][1]

    assert np.array(PIL.Image.open(io.BytesIO(first("val/picture")[2])))[0, :, 0].tolist() == [0, 255]
    assert PIL.Image.open(io.BytesIO(first("val/figure")[2])).size == (20, 10)
    with wave.open(io.BytesIO(first("val/sound")[0])) as sound:
        assert (sound.getframerate(), np.frombuffer(sound.readframes(9), "<i2").tolist()) == (8000, [0, 32767])
    assert first("val/text/text_summary")[0] == b"    <b>*\n"
    buckets = [(low, high, count) for low, high, count in first("train/values/histogram") if count]
    assert [count for _, _, count in buckets] == [6, 2, 2, 2]
    assert all(low <= value <= high for (low, high, _), value in zip(buckets, [-2, 0, 1, 2], strict=True))


def test_gradient_norms_have_a_histogram(run_dir):
    walker("3 steps", [torch.full((1,), value) for value in (1.0, 2, 6)], objective={"clip": 1}, log_every=3).fit(
        run_dir
    )
    ((_, buckets),) = in_tensorboard(run_dir, "train/grad_norm/histogram")
    assert (lines(run_dir)[0]["grad_norm"], buckets[0, 0], buckets[-1, 1], buckets[:, 2].sum()) == (3, 1, 6, 3)


def test_the_tables_of_the_test_are_saved_as_text(run_dir):
    metrics = {"scores": lambda _: {"classes": onward.Table(["name", "f1"], [["=1+1", -0.5]])}}
    review = lambda model, batch, ctx: Review(model.w + 0, output=batch)  # noqa: E731
    walker("1 step", review=review, test=Validate(ONE, metrics=metrics)).fit(run_dir)
    assert (run_dir / "test" / "classes.csv").read_text() == "name,f1\n'=1+1,-0.5\n"
    walker("2 steps", review=review).fit(run_dir)
    assert not (run_dir / "test").exists()


def test_tables_whose_names_differ_only_in_signs_keep_a_file_each(tmp_path):
    paths = write_tables(tmp_path, {name: onward.Table([name], []) for name in ("snr<0", "snr>0")})
    assert [path.read_text() for path in paths] == ["snr<0\n", "snr>0\n"]


def test_a_text_with_a_file_name_that_is_not_utf_8_is_logged(run_dir):
    review = lambda model, batch, ctx: Review(model.w + 0, media={"file": "caf\udce9.wav"})  # noqa: E731
    walker("1 step", review=review).fit(run_dir)
    ((_, text),) = in_tensorboard(run_dir, "train/file/text_summary")
    assert text.item().strip() == rb"caf\udce9.wav"


class Gate(nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, x):
        onward.log(self, "input", x.mean() + self.level)
        return x

    def onward_log(self):
        return {"level": self.level}


def test_submodules_report_to_their_own_trainer_only():
    results, together = {}, threading.Barrier(2)

    def review(model, batch, ctx):
        together.wait(60)
        return Review(model.w * model.block(batch).mean())

    def report(level):
        trainer = walker("1 epoch", [torch.zeros(1), torch.full((3,), 4.0)], review=review, log_every=2)
        trainer.model.block = nn.Sequential(Gate(level))
        results[level] = trainer.fit(progress=False).history[0] if level == 10 else trainer.evaluate(trainer.data)

    threads = [threading.Thread(target=report, args=(level,)) for level in (10, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[level]["block.0/input"] for level in (10, 20)] == [13, 23]
    assert results[10]["block.0/level"] == 10
    assert Gate(0)(torch.ones(1)) == 1  # outside a trainer it does nothing


def test_no_output_outlives_its_batch():
    alive = []

    def review(model, batch, ctx):
        assert not any(reference() for reference in alive)
        logits = model(batch[0])
        result = Review(logits.mean(), scalars={"each": logits}, output=logits)
        alive.extend([weakref.ref(logits), weakref.ref(result.loss)])
        return result

    gc.disable()
    try:
        assert classifier(review=review, accumulate=2).fit().step == 9
    finally:
        gc.enable()


def test_a_bare_tensor_is_refused_as_media():
    def review(model, batch, ctx):
        return Review(slope(model, batch, ctx).loss, media={"picture": torch.zeros(3, 3)})

    with pytest.raises(UsageError, match="'picture' is a bare array; wrap it in Image"):
        walker("1 step", review=review).fit(progress=False)


def test_tensorboard_keeps_the_timings_of_a_step_whose_closing_lines_were_void(run_dir):
    for until in ("6 steps", "9 steps"):  # the closing validation of step 6 is taken back
        classifier(until).fit(run_dir, progress=False)
    assert [event.step for event in tensorboard_events(run_dir).Tensors("timings/seconds")] == [3, 6, 9]


@pytest.mark.parametrize(("groups", "shown"), [(2, "  lr/0 0.5  lr/1 1"), (24, "  lr/* 0.5 to 12")])
def test_the_console_has_the_range_of_many_rates_and_the_log_has_each(groups, shown, run_dir, capsys):
    model = nn.ParameterList(torch.zeros(1) for _ in range(groups))
    optimizer = torch.optim.SGD([{"params": weight, "lr": (number + 1) / 2} for number, weight in enumerate(model)])
    objective = onward.Objective(lambda model, *_: Review(sum(model).sum()), optimizer)
    onward.Trainer(model, objective, [torch.ones(1)], until="1 step", log_every=1).fit(run_dir)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "train:" in line)
    assert shown in line and line.count("lr/") == shown.count("lr/")
    assert lines(run_dir, "train")[0][f"lr/{groups - 1}"] == groups / 2


@pytest.mark.parametrize(
    ("monitor", "shown"), [("val_loss", "val_loss"), ("ptl/val_loss", "ptl/val_loss"), ("value_loss", "val/value_loss")]
)
def test_the_summary_names_the_split_of_the_monitor_once(monitor, shown, capsys):
    validate = Validate([torch.ones(1)], review=lambda *_: Review(scalars={monitor: 2.0}), monitor=monitor)
    walker("1 step", validate=validate).fit()
    assert f"best {shown} 2 at step 1" in capsys.readouterr().err
