"""Forks: from checkpoints, and from steps that have to be replayed."""

import json
import math
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import Cosine, Keep, Linear, UsageError, Validate, Warmup, load_weights
from onward.base.clock import Clock
from onward.base.durations import duration
from onward.runs.formats import read_schedule
from tests.runs import test_formats
from tests.support import (
    Crash,
    CrashAt,
    Noisy,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    column,
    crashing,
    folder_content,
    lines,
    processes,
    scripted,
    tensorboard_events,
    walker,
)
from tests.support.cli import cli, named, small  # noqa: F401

# ruff: noqa: F811


def info(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


@pytest.fixture
def parent(tmp_path):
    return tmp_path / "parent"


@pytest.mark.parametrize(
    ("job", "steps"),
    [("composed", [0, 21, None]), ("steered", [13]), ("rolling_back", [9]), ("curriculum", [11])],
)
def test_an_unchanged_fork_ends_with_its_parents_bytes(tmp_path, parent, job, steps):
    make = partial(crashing.composed, set(crashing.METHODS) - {"bf16"}) if job == "composed" else crashing.JOBS[job]
    make().fit(parent, progress=False)
    before = folder_content(parent)
    for step in steps:
        make().fit(tmp_path / str(step), fork_from=parent, fork_step=step, progress=False)
        assert_same_run(parent, tmp_path / str(step))
        origin = {"run": str(parent), "step": checkpoint_steps(parent)[-1] if step is None else step, "changes": []}
        assert info(tmp_path / str(step))["forked_from"] == origin | {"id": info(parent)["id"]}
    assert folder_content(parent) == before


def cooling(clock):
    return min(1, (12 - clock.step) / 5)


@pytest.mark.parametrize("schedule", [Linear(start="7 steps"), cooling])
def test_a_cool_down_from_a_step_without_a_checkpoint(parent, run_dir, schedule, cli):
    """The weight falls by the rate: by the parent's for 7 steps, and then by 3 times 1, 0.8, ... 0.2."""
    walker("20 steps", objective={"schedule": Warmup("20 %")}, log_every=5).fit(parent)
    assert checkpoint_steps(parent) == [0, 20]
    trainer = walker("12 steps", lr=3.0, objective={"schedule": schedule}, log_every=5)
    result = trainer.fit(run_dir, fork_from=parent, fork_step=7)
    at_fork = -(0 + 0.25 + 0.5 + 0.75 + 3)
    assert load_weights(run_dir, 7)["w"] == at_fork
    assert trainer.model.w.item() == pytest.approx(at_fork - 3 * (1 + 0.8 + 0.6 + 0.4 + 0.2))
    assert result.history[0] == lines(parent)[0]
    assert [event.step for event in tensorboard_events(run_dir).Tensors("train/loss")] == [5, 10, 12]
    changes = info(run_dir)["forked_from"]["changes"]
    assert [change.split()[0] for change in changes] == ["optimizer.schedule", "optimizer.lr", "until"]

    assert f"{parent} at step 7" in cli("status", run_dir).out
    (row,) = cli("status", run_dir, "--json").json()
    assert (row["forked_from"]["step"], row["restarts"]) == (7, 0)
    assert cli("report", run_dir, "--out", "page.html").status == 0
    assert f"from {parent} at step 7; optimizer.schedule was" in Path("page.html").read_text()


@pytest.mark.parametrize(("until", "rate"), [("20 steps", 1 - 4 / 10), ("16 steps", 1 - 4 / 16)])
def test_shares_are_of_the_forks_own_limit_only_if_it_has_one(parent, until, rate):
    for limit in ("10 steps", "20 steps"):
        walker(limit, objective={"schedule": Linear(final=0.5)}).fit(parent)
    result = walker(until, objective={"schedule": Linear(final=0.5)}).fit(fork_from=parent, fork_step=8)
    assert column(result, "lr")[:9] == pytest.approx([*(1 - step / 20 for step in range(8)), rate])


def test_a_step_between_a_nan_and_its_rollback_is_refused_and_those_around_it_are_not(parent):
    def make():
        def review(model, batch, ctx):
            return onward.Review(model.w * (math.nan if ctx.step == 5 else 1))

        return walker("10 steps", review=review, log_every=4, recover=onward.Rollback("4 steps", check="4 steps"))

    history = make().fit(parent).history
    with pytest.raises(UsageError, match=r"cannot be forked at step 7: .* rolled back at step 8"):
        make().fit(fork_from=parent, fork_step=7)
    for step in (5, 8):
        assert make().fit(fork_from=parent, fork_step=step).history == history


def test_a_fork_that_has_begun_goes_on_alone_and_guards_its_settings(tmp_path, parent, run_dir):
    def child(lr=0.02, **options):
        return classifier("5 epochs", lr=lr, objective={"schedule": Cosine()}, **options)

    classifier().fit(parent)
    child().fit(tmp_path / "unbroken", fork_from=parent, fork_step=9)
    for step in (9, 13):  # before it has a checkpoint of its own, and after
        with pytest.raises(Crash):
            child(hooks=[CrashAt(step)]).fit(run_dir, fork_from=parent, fork_step=9)
        shutil.rmtree(parent, ignore_errors=True)
        with pytest.raises(UsageError, match=r"lr was 0\.02 and is now 0\.5"):
            child(0.5).fit(run_dir, fork_from=parent, fork_step=9)
    child().fit(run_dir, fork_from=parent, fork_step=9)
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert info(run_dir)["forked_from"] == info(tmp_path / "unbroken")["forked_from"]
    child().fit(tmp_path / "grandchild", fork_from=run_dir, fork_step=12)
    assert_same_run(run_dir, tmp_path / "grandchild")


def test_a_best_that_the_parent_has_deleted_is_replayed_only_for_a_back_off(tmp_path):
    """At step 4 the best is that of step 2, which the run returns to at step 5, and later deletes."""
    for name, hooks in (("plain", list), ("backing", lambda: [onward.BackOff(3, 0.5, times=1)])):

        def job(hooks=hooks):
            return scripted([5, 3, 6, 6, 6, 4, 2, 1, 7, 7], hooks=hooks(), keep=Keep(every="4 steps"), save_every=1)

        job().fit(tmp_path / name)
        assert checkpoint_steps(tmp_path / name) == [0, 4, 8, 9, 10]
        job().fit(tmp_path / f"{name}-fork", fork_from=tmp_path / name, fork_step=4)
        assert_same_run(tmp_path / name, tmp_path / f"{name}-fork")
    result = scripted([5, 3, 6, 6, 8, 7], test=[torch.ones(1)]).fit(fork_from=tmp_path / "plain", fork_step=4)
    assert result.best.step == 6


def test_trackers_learn_of_the_parent_and_each_fork_has_its_own_id(tmp_path, parent):
    class Tracker(onward.Writer):
        def onward_describe(self, run):
            runs.append(run)

        def write(self, record):
            pass

    runs = []
    walker("2 steps").fit(parent, writers=[Tracker()])
    for name in "ab":
        walker("4 steps").fit(tmp_path / name, fork_from=parent, writers=[Tracker()])
    assert len({run["id"] for run in runs}) == 3
    assert runs[-1]["parent"] == {"id": runs[0]["id"], "name": "parent", "step": 2}


def test_an_inherited_best_is_tested_as_the_parent_annealed_it(parent):
    def job(until):
        trainer = scripted([5, 1, 6, 7], until, test=Validate([torch.ones(1)]))
        review, trainer.model.heat = trainer.objectives[""].review, 1.0
        trainer.objectives[""].review = lambda model, *rest: onward.Review(
            review(model, *rest).loss, scalars={"heat": model.heat}
        )
        trainer.hooks = [onward.Anneal("model.heat", Linear())]
        return trainer

    assert job("4 steps").fit(parent).test["heat"] == 0.5
    assert job("8 steps").fit(fork_from=parent).test["heat"] == 0.5


def test_a_changed_fork_goes_on_where_a_rule_stopped_its_parent(parent):
    def job(lr):
        trainer = scripted([1], "6 steps", lr=lr)
        trainer.hooks = [crashing.At(lambda: trainer.stop("enough"), 3)]
        return trainer

    job(1.0).fit(parent)
    assert job(1.0).fit(fork_from=parent).reason == "enough"
    assert job(0.5).fit(fork_from=parent).step == 6


def test_a_running_parent_is_forked(tmp_path, parent):
    def fork():
        shutil.copytree(parent, tmp_path / "before")
        assert processes.run(_fork, parent, tmp_path / "fork") == 0
        assert folder_content(parent) == folder_content(tmp_path / "before")

    trainer = classifier()
    trainer.hooks = [crashing.At(lambda: (trainer.weights("last"), fork()), 9)]
    trainer.fit(parent)
    assert_same_run(parent, tmp_path / "fork")


def _fork(parent, run_dir, step=6):
    classifier().fit(run_dir, fork_from=parent, fork_step=step, progress=False)


def _fork_and_die(parent, run_dir, renames):
    seen = []

    def audit(event, arguments):
        if event == "os.rename":
            seen.append(arguments)
            if len(seen) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    _fork(parent, run_dir, 12)


def test_a_kill_while_the_folder_is_filled_does_no_harm(tmp_path, parent):
    classifier().fit(parent)
    for renames in (1, 2, 3, 5):
        run_dir = tmp_path / str(renames)
        assert processes.run(_fork_and_die, parent, run_dir, renames) == -signal.SIGKILL
        if renames == 3:
            with pytest.raises(UsageError, match="holds a fork that never began"):
                classifier().fit(run_dir)
        _fork(parent, run_dir, 12)
        assert_same_run(parent, run_dir)


def _sharded(run_dir, options):
    trainer = crashing.composed({"EMA", "accumulation"}, shard=True)
    trainer.until, trainer.keep = "3 epochs", Keep(every="2 steps")
    trainer.fit(run_dir, progress=False, **options)


def test_a_sharded_run_forks_at_its_checkpoints(parent, run_dir):
    assert processes.run_ranks(2, _sharded, parent, {}) == [0, 0]
    assert processes.run_ranks(2, _sharded, run_dir, {"fork_from": parent, "fork_step": 2}) == [0, 0]
    assert_same_run(parent, run_dir)
    with pytest.raises(UsageError, match=r"at step 1: it ran on 2 processes.*would do: 0, 2"):
        crashing.composed().fit(fork_from=parent, fork_step=1)


def halved(model, batch, ctx):
    return onward.Review(crashing.classify(model, batch, ctx).loss / 2)


@pytest.mark.parametrize(
    ("options", "step", "reason"),
    [
        ({"data": DataLoader(Noisy(), 4)}, 7, "train.batch_size was 8 and is now 4"),
        ({"review": halved}, 7, "a replay differs from its log: at step 6, the train loss was"),
        ({"data": iter([])}, 7, "would spend the training data"),
        ({}, 16, "it ended at step 15"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_steps_that_would_do(parent, run_dir, options, step, reason):
    classifier(keep=Keep(every="1 epoch")).fit(parent)
    trainer = classifier(**options)
    with pytest.raises(UsageError, match=f"cannot be forked at step {step}: .*{reason}.*would do: 0, 5, 10, 15"):
        trainer.fit(run_dir, fork_from=parent, fork_step=step)
    assert not run_dir.exists()
    assert_same_weights(trainer.model.state_dict(), classifier().model.state_dict())


def test_other_mistakes(parent, run_dir):
    with pytest.raises(onward.StoreError, match="there is no run in"):
        classifier().fit(run_dir, fork_from=parent)
    with pytest.raises(Crash):
        classifier(hooks=[CrashAt(7)]).fit(parent)
    for options, message in [
        ({"fork_step": 3}, "needs fork_from"),
        ({"fork_from": run_dir}, "a folder of its own"),
        ({"fork_from": parent, "start_from": parent}, "from fork_from alone"),
        ({"fork_from": parent, "fork_step": -1}, "the step to fork at"),
        ({"fork_from": parent, "fork_step": 9}, "no further than step 6"),
    ]:
        with pytest.raises(UsageError, match=message):
            classifier().fit(run_dir, **options)
    assert not run_dir.exists()


@pytest.mark.parametrize("step", [None, 5])
def test_a_run_of_the_first_release_forks(run_dir, step):
    history = test_formats.trainer().fit(run_dir, fork_from=test_formats.FIXTURES / "format-1", fork_step=step).history
    assert history == [pytest.approx(line, abs=1e-9) for line in test_formats.trainer().fit().history]


def test_the_command_replays_with_the_parents_own_recipe(cli):
    assert cli("train", named(small), "--run-dir", "parent").status == 0
    command = ["fork", "parent", "--step", 7, "--run-dir", "child", "--batch-size", 4, "--epochs", 3]
    assert "forking" in cli(*command).err
    assert "batch_size was 8 and is now 4" in info("child")["forked_from"]["changes"]
    assert_same_weights(load_weights("child", 7), onward.replay("parent", 8).weights)
    assert cli("fork", "parent", "--step", 7, "--run-dir", "same").status == 0
    assert_same_run("parent", "same")
    shutil.rmtree("parent")
    assert "is finished" in cli(*command).err
    cli("fork", "child").refused("--run-dir")


def test_each_built_in_schedule_comes_back_from_its_record():
    schedule = (
        Warmup("2.5 %", 1e-5)
        * Cosine("3 epochs", 0.1, start="1 step", restarts=True, stretch=2)
        * onward.Milestones(["5 steps", "2 h"], 0.3)
        * onward.Piecewise({"9 steps": 0.5})
    )
    parsed = read_schedule(repr(schedule))
    clocks = [Clock(step, step / 4, horizon=duration("200 steps")) for step in range(30)]
    assert list(map(parsed, clocks)) == list(map(schedule, clocks))
    for text in (repr(schedule * math.sqrt), "a function", "StepLR every 1 step", "Clock(step=1)", "Cosine"):
        assert read_schedule(text) is None
