"""What a module logs once its last step is over is stored, as Lightning's CSVLogger stores it."""

import csv
import shutil
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, Logger

import onward
from onward import OnwardWarning
from tests.support import Crash, CrashAt, Notes, assert_same_weights, column, folder_content, lines, tensorboard_events
from tests.support.lightning_jobs import subclass, with_lightning, with_onward
from tests.support.lightning_modules import Metrics, loader


class Ending(Metrics):
    def build(self):
        super().build()
        self.losses = []

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        self.losses.append(outputs["loss"].item())
        return outputs

    def on_train_epoch_end(self):
        self.log("summed", sum(self.losses))
        self.logger.log_metrics({"batches": len(self.losses)})
        self.losses.clear()

    def on_train_end(self):
        for weight in self.net[4].bias:
            self.logger.log_metrics({"bias": weight.item()})

    def on_fit_end(self):
        self.logger.log_metrics({"steps": self.global_step})

    def teardown(self, stage):
        self.logger.log_metrics({"torn_down": 1})


def stored_by(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


@pytest.mark.parametrize("steps", [7, 10], ids=["within an epoch", "at an epoch's end"])
def test_the_log_has_what_lightning_stores_at_the_end(steps, tmp_path):
    def callback():
        return LambdaCallback(on_train_end=lambda trainer, _: trainer.logger.log_metrics({"called": 2}))

    with_lightning(Ending(), max_steps=steps, callbacks=[callback()], logger=(logger := CSVLogger(tmp_path)))
    result = with_onward(Ending(), f"{steps} steps", callbacks=[callback()]).fit(progress=False)
    for name in ("train/acc_epoch", "summed", "batches", "bias", "steps", "torn_down", "called"):
        ours = [value for split in ("train", "end") for value in column(result, name.removeprefix("train/"), split)]
        assert ours == pytest.approx(stored_by(logger, name)) and ours, name
    assert all("loss" in line for line in result.history if line["split"] == "train")


def test_the_end_of_the_test_and_media_are_stored(run_dir):
    module = subclass(
        test_step=lambda *_: None,
        on_test_end=lambda self: self.logger.log_metrics({"late": 3}),
        teardown=lambda self, stage: self.logger.experiment.add_histogram(stage, torch.arange(3.0)),
    )
    assert column(with_onward(module, "1 step", test=loader(5)).fit(run_dir, progress=False), "late", "test") == [3]
    assert all(tensorboard_events(run_dir).Tensors(f"end/{stage}/histogram") for stage in ("fit", "test"))


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end", "teardown"])
def test_the_log_is_the_same_after_a_failure_at_the_end_and_after_a_further_start(hook, tmp_path):
    failures = Notes()

    def method(self, **options):
        getattr(Ending, hook)(self, **options)
        self.logger.log_metrics({"drawn": torch.rand(())})
        if self.global_step == 7 and failures:
            raise failures.pop()

    def fit(name):
        with_onward(subclass(Ending, **{hook: method}), "7 steps").fit(tmp_path / name, progress=False)
        return (tmp_path / name / "metrics.jsonl").read_bytes()

    unbroken = fit("unbroken")
    failures.append(Crash)
    with pytest.raises(Crash):
        fit("broken")
    assert fit("broken") == unbroken and b'"end"' in unbroken
    before = folder_content(tmp_path / "broken")
    fit("broken")
    assert folder_content(tmp_path / "broken") == before


@pytest.mark.parametrize("anew", [True, False], ids=["another trainer", "the same trainer"])
def test_a_run_that_ended_within_an_epoch_is_extended_as_if_it_had_not(anew, tmp_path):
    with_onward(unbroken := Ending(), "12 steps").fit(tmp_path / "unbroken", progress=False)
    trainer = with_onward(Ending(), "7 steps")
    trainer.fit(tmp_path / "run", progress=False)
    trainer = with_onward(Ending()) if anew else trainer
    trainer.until = "12 steps"
    trainer.fit(tmp_path / "run", progress=False)
    assert lines(tmp_path / "run") == lines(tmp_path / "unbroken")
    assert_same_weights(trainer.model.state_dict(), unbroken.state_dict())


def test_a_logger_that_takes_nothing_back_misses_no_row_of_an_extension(run_dir):
    rows = Notes()

    class Remote(Logger):
        name, version, log_hyperparams = "remote", 0, lambda *_: None

        def log_metrics(self, metrics, step=None):
            rows.extend([step] * ("train/acc_step" in metrics))

    def fit(until, crash_at=None):
        options = {"logger": Remote(), "log_every": 1, "hooks": [CrashAt(crash_at)]}
        with_onward(Metrics(), until, **options).fit(run_dir, progress=False)

    fit("7 steps")
    with pytest.raises(Crash):
        fit("12 steps", crash_at=8)
    fit("12 steps")
    assert rows == list(range(12))


@pytest.mark.parametrize("place", ["{}", "file://{}"], ids=["a folder", "a bucket"])
def test_the_last_hooks_find_the_best_of_the_closing_validation(place, tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    run, found = place.format(tmp_path / "run"), Notes()
    module = subclass(Metrics, on_train_end=lambda _: found.append(onward.load_weights(run, "best")))
    assert with_onward(module, "9 steps", monitor="val/loss").fit(run, progress=False).best.step == 9
    assert_same_weights(found[0], onward.load_weights(run, 9))


def test_a_finished_runs_next_start_draws_the_same_in_the_last_hooks_and_after_them(run_dir):
    drawn = Notes()
    for _ in range(2):
        torch.manual_seed(0)
        with_onward(subclass(on_train_end=lambda _: drawn.append(torch.rand(()))), "2 steps").fit(
            run_dir, progress=False
        )
        drawn.append(torch.rand(()))
    assert drawn[:2] == drawn[2:]


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = list(loader(20).dataset)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_teardown_may_close_the_data(run_dir):
    def fit(until):
        module = subclass(teardown=lambda *_, **__: delattr(rows, "rows"))
        train = torch.utils.data.DataLoader(rows := Rows(), 4)
        return with_onward(module, until, train=train).fit(run_dir, progress=False)

    assert [fit(f"{steps} steps").step for steps in (2, 2, 3)] == [2, 2, 3]


@pytest.mark.parametrize("option", ["recompute", "deterministic"])
def test_the_last_hooks_find_the_model_and_torch_as_the_script_has_them(option, run_dir):
    def look(module):
        patched = any("forward" in vars(part) for part in module.modules())
        found.append((patched, torch.are_deterministic_algorithms_enabled()))

    found, compute = Notes(), onward.Compute(device="cpu", **{option: True})
    for _ in range(2):
        with_onward(subclass(on_train_end=look), "2 steps", compute=compute).fit(run_dir, progress=False)
    assert found == [(False, False)] * 2


def test_the_last_hooks_may_take_longer_than_the_timeout():
    module, compute = subclass(on_train_end=lambda _: time.sleep(3)), onward.Compute(device="cpu", timeout="2 s")
    assert with_onward(module, "7 steps", compute=compute).fit(progress=False).reason == "reached 7 steps"


def test_a_run_that_has_lost_its_last_checkpoint_ends_exact_again(run_dir):
    def fit():
        module = subclass(on_train_end=lambda self: [self.logger.log_metrics({"row": row}) for row in range(3)])
        return with_onward(module, "7 steps").fit(run_dir, progress=False)

    first = fit().history
    shutil.rmtree(max((run_dir / "checkpoints").glob("step-*")))
    assert (again := fit()).history == first and again.inexact == []


def test_tools_pass_over_the_end(run_dir):
    ends = Notes()
    module = subclass(Ending, on_fit_end=lambda _: ends.append(1))
    with_onward(module, "7 steps").check()
    with_onward(Ending(), "7 steps").fit(run_dir, progress=False)
    assert onward.replay(run_dir, 7, trainer=with_onward(Ending(), "7 steps")).confirmed == [5, 7] and ends == []


def predicting():
    return subclass(
        Metrics,
        predict_step=lambda self, batch, _: self(batch[0]),
        on_predict_end=lambda self: self.logger.log_metrics({"rows": 5}),
    )


def test_a_logger_stores_what_follows_a_fit_even_a_finished_one(tmp_path):
    for starts in (1, 2):
        trainer = with_onward(predicting(), "1 epoch", logger=(logger := CSVLogger(tmp_path)))
        trainer.fit(tmp_path / "run", progress=False)
        trainer.predict(loader(5))
        assert stored_by(logger, "rows") == [5] * starts
        trainer.evaluate()
        assert len(stored_by(logger, "val/f1")) == 1 + starts


def test_what_predict_gives_the_default_logger_is_shown_and_stays_out_of_the_run():
    trainer = with_onward(predicting(), "1 step")
    with pytest.warns(OnwardWarning, match="rows=5.* logger="):
        trainer.predict(loader(5))
    assert column(trainer.fit(progress=False), "rows") == []
