"""When a run saves by default, and that no number depends on when or how."""

import threading
from itertools import pairwise

import pytest
import torch
from torch import nn

import onward
from onward.checkpoints import saver
from onward.core import saving
from onward.metrics import timer
from onward.runs.folder import RunFolder
from tests.support import Weight, assert_same_run, crashing, folder_content, processes, slope, walker

MB = 10**6


class Time:
    """A run's time, in which a step takes 5 s, and the n-th save stalls it by `stalls[n]`, or by the last of those."""

    def __init__(self, patch, stalls=(0,), background=False):
        self.now, self.saved, save = 0.0, [], saver.Saver.save

        def timed(this, step, *arguments, **options):
            save(this, step, *arguments, **options)
            if not background:
                this.wait()
            self.now += stalls[min(len(self.saved) - 1, len(stalls) - 1)] if step else 0
            self.saved.append(step)

        def reserved(this, *arguments, reserve=saver.Saver.reserve):
            reserve(this, *arguments)
            this.wait()

        patch.setattr(saver.Saver, "reserve", reserved)
        patch.setattr(timer, "perf_counter", lambda: self.now)
        patch.setattr(saver.time, "thread_time", lambda: 0.0)
        patch.setattr(saver.Saver, "save", timed)

    def __getstate__(self):
        return {}

    def review(self, model, batch, ctx):
        self.now = 5.0 * ctx.step + 5 + self.now % 5  # stalls add up, but for whole steps
        return slope(model, batch, ctx)


def gaps(steps):
    return [5 * (later - earlier) for earlier, later in pairwise(steps[:-1])]


@pytest.mark.parametrize(
    ("stalls", "options", "expected"),
    [
        ([0], {}, [15] * 5),
        ([0.26], {}, [15, 55, 55]),  # twice the stall is 1 % of 52 s
        ([2], {}, [15, 300]),
        ([0, 0, 2, 0], {}, [15] * 5),
        ([0], {"keep": "all"}, [300]),
        ([0], {"save_every": "100 s"}, [100] * 3),
        ([2], {"save_every": 1}, [5] * 5),
    ],
    ids=["cheap", "1 %", "dear", "a hiccup", "all are kept", "a given time", "given steps"],
)
def test_the_interval_follows_from_the_time_that_a_save_takes(stalls, options, expected, run_dir, monkeypatch):
    time = Time(monkeypatch, stalls)
    until = onward.Steps(sum(expected) // 5 + 1)
    walker(until, review=time.review, log_every=100, **options).fit(run_dir, progress=False)
    assert gaps(time.saved) == expected


@pytest.mark.parametrize(("trained", "frozen", "expected"), [(0.1, 0, 15), (2.1, 0, 45), (0.1, 4, 15), (16, 0, 300)])
def test_the_interval_follows_from_the_bytes_that_change(trained, frozen, expected, run_dir, monkeypatch):
    monkeypatch.setattr(saving, "_BYTES_PER_SECOND", 0.05 * MB)
    time, model = Time(monkeypatch), Weight()
    model.trained = nn.Parameter(torch.zeros(int(trained * MB) // 4))
    model.frozen = nn.Parameter(torch.zeros(frozen * MB // 4), requires_grad=False)

    def review(model, batch, ctx):
        return onward.Review(time.review(model, batch, ctx).loss + model.trained[0])

    objective = onward.Objective(review, torch.optim.SGD([model.w, model.trained], 1.0))
    trainer = onward.Trainer(model, objective, [torch.ones(1)], until=f"{2 * expected // 5 + 1} steps")
    trainer.fit(run_dir, progress=False)
    assert gaps(time.saved) == [expected] * 2


def test_a_save_that_outlasts_the_interval_is_followed_by_a_whole_one_of_training(run_dir, monkeypatch):
    time = Time(monkeypatch, [400])

    def review(model, batch, ctx):
        time.now += 5 * ctx.training
        return slope(model, batch, ctx)

    walker("64 steps", review=review, log_every=100).fit(run_dir, progress=False)
    assert time.saved == [0, 3, 63, 64]


def test_in_a_bucket_the_logs_count_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(saving, "_BYTES_PER_SECOND", 1e4)

    class Talks(onward.Hook):
        def after_step(self, trainer):
            trainer.log("x" * 200_000, 0)

    time = Time(monkeypatch)
    walker("4 steps", review=time.review, hooks=[Talks()]).fit(tmp_path / "local", progress=False)
    assert time.saved == [0, 3, 4]
    time.now, time.saved = 0.0, []
    walker("4 steps", review=time.review, hooks=[Talks()]).fit((tmp_path / "bucket").as_uri(), progress=False)
    assert time.saved == [0, 4]


def test_training_does_not_wait_for_a_slow_disk(run_dir, monkeypatch):
    time, commit, go_on = Time(monkeypatch, background=True), RunFolder.commit, threading.Event()

    class Release(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 10:
                go_on.set()
                trainer.weights("last")  # waits for the save

    def slow(folder, snapshot, ranks):
        assert snapshot.step == 0 or go_on.wait(20)
        commit(folder, snapshot, ranks)

    monkeypatch.setattr(RunFolder, "commit", slow)
    walker("11 steps", review=time.review, hooks=[Release()]).fit(run_dir, progress=False)
    assert time.saved == [0, 3, 10, 11]


def test_a_loop_of_the_users_own_saves_as_often(run_dir, monkeypatch):
    time, model = Time(monkeypatch), Weight()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with onward.Run(run_dir, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.steps(10):
            model.w.backward()
            optimizer.step()
            time.now += 5
    assert time.saved == [0, 3, 6, 9, 10]


def one_is_slow_to_save(run_dir):
    time = Time(pytest.MonkeyPatch(), [0.26 * (torch.distributed.get_rank() == 1)])
    walker("15 steps", review=time.review).fit(run_dir, progress=False)
    assert time.saved == [0, 3, 14, 15]


def with_a_group(function, *arguments):
    torch.distributed.init_process_group("gloo")
    function(*arguments)


def test_processes_save_together_at_the_pace_of_the_slowest(run_dir):
    assert processes.run_ranks(3, with_a_group, one_is_slow_to_save, run_dir) == [0] * 3


@pytest.mark.parametrize("job", ["steered", "rolling_back", "composed", "frozen_base", "schedule_free"])
def test_nothing_depends_on_when_a_run_saves_or_whether_from_a_copy(job, tmp_path, monkeypatch):
    def fit(name, save_every):
        trainer = crashing.JOBS[job]()
        trainer.save_every = save_every
        trainer.fit(tmp_path / name, progress=False)
        last = max((tmp_path / name / "checkpoints").iterdir())
        return {file: content for file, content in folder_content(last).items() if "loop" not in str(file)}

    rarely = fit("rarely", "1000 steps")
    monkeypatch.setattr(saver, "_SMALL", 0)
    monkeypatch.setattr(saver, "free_memory", lambda: 0)
    monkeypatch.setattr(saver, "buffer_for", None)
    always = fit("always", 1)
    assert_same_run(tmp_path / "rarely", tmp_path / "always")
    files = [file for file in rarely if str(file).endswith(".safetensors")]
    assert files and [always[file] for file in files] == [rarely[file] for file in files]
