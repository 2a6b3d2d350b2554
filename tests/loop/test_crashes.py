"""Kill it at any moment, run the same command, and get the same bytes."""

import itertools
import os
import re
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    checkpoint_steps,
    classifier,
    crashing,
    lines,
    outcome,
    processes,
    tensorboard_events,
)


def steps_in_tensorboard(run_dir):
    events = tensorboard_events(run_dir)
    return {tag: [event.step for event in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


@pytest.mark.parametrize("job", [job for job in crashing.JOBS if job != "sharded"])
@pytest.mark.long
def test_kills_at_random_moments(job, tmp_path):
    seconds, _ = crashing.unbroken(job, tmp_path / "unbroken")
    assert crashing.kill_until_done(job, tmp_path / "killed", seconds, seed=0) > 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    expected, found = (steps_in_tensorboard(tmp_path / name) for name in ("unbroken", "killed"))
    scalars = [tag for tag in expected if not tag.endswith("/histogram")]
    assert {tag: found[tag] for tag in scalars} == {tag: expected[tag] for tag in scalars}


def test_the_jobs_do_what_they_are_there_for(tmp_path):
    events = {}
    for job in ("steered", "rolling_back", "composed"):
        crashing.JOBS[job]().fit(tmp_path / job)
        events[job] = [line["event"] for line in lines(tmp_path / job, "event")]
    assert set(events["steered"]) == {"skip", "back_off", "reinitialise"}
    assert (events["rolling_back"], events["composed"]) == (["rollback"] * 2, ["back_off"])


@pytest.mark.long
def test_a_kill_at_every_stage_of_the_start_a_commit_a_deletion_and_the_end(tmp_path):
    _, operations = crashing.unbroken("plain", tmp_path / "unbroken")
    # One of each kind: the last, when there is most to lose; and every stage before the first checkpoint exists.
    stages = {re.sub(r"\d+", "", operation): number for number, operation in enumerate(operations, 1)}
    first_commit = next(n for n, each in enumerate(operations, 1) if each.startswith("os.rename /checkpoints"))
    assert {"os.rename /checkpoints/.partial-step-", "os.rename /checkpoints/step-"} <= stages.keys()
    for number in sorted({*stages.values(), *range(1, first_commit + 1, 2)}):
        killed = tmp_path / f"killed-{number}"
        assert processes.run(crashing.train, "plain", killed, None, number) == -signal.SIGKILL
        assert processes.run(crashing.train, "plain", killed) == 0
        assert_same_run(tmp_path / "unbroken", killed)
        crashing.assert_restarts_agree(killed)
        assert checkpoint_steps(killed) == checkpoint_steps(tmp_path / "unbroken"), operations[number - 1]
        assert not list(killed.rglob(".partial-*"))


@pytest.mark.parametrize("methods", list(itertools.combinations(crashing.METHODS, 2)), ids=" + ".join)
@pytest.mark.long
def test_every_pair_of_methods_resumes_exactly_in_any_order(methods, tmp_path):
    orders = itertools.cycle([1, -1])
    assert_resumes_exactly(lambda: crashing.composed(methods, next(orders)), tmp_path, [5])
    run_dir = tmp_path / "broken"

    averages = [name.lower() for name in ("EMA", "SWA") if name in methods]
    assert {line["split"] for line in lines(run_dir)} >= {f"test/{name}" for name in averages}
    assert bool(lines(run_dir, "event")) == ("back-off" in methods)
    for checkpoint, average in itertools.product(["best", "last"], [False, *averages]):
        weights = onward.load_weights(run_dir, checkpoint, average=average)
        prunable = torch.cat([each.flatten() for each in weights.values() if each.ndim > 1])
        assert (prunable == 0).sum() == (round(len(prunable) / 2) if "pruning" in methods else 0)
    trainer = crashing.composed(methods)
    trainer.model.load_state_dict(onward.load_weights(run_dir))
    assert trainer.evaluate()["main/loss"] == outcome(run_dir)["result"]["best"]["score"]


def _kill_the_trainer(worker):
    trainer = os.getppid()
    os.kill(trainer, signal.SIGKILL)
    processes.wait_until(lambda: os.getppid() != trainer)


def _killed_while_a_worker_starts():
    classifier(data=DataLoader(Noisy(), 8, num_workers=1, worker_init_fn=_kill_the_trainer)).fit(progress=False)


def test_a_worker_that_is_still_starting_does_not_outlive_a_kill():
    """It would hold the trainer's sockets open, and the other processes would wait on them for ever."""
    with processes.Job(_killed_while_a_worker_starts) as job:
        assert job.wait() == -signal.SIGKILL
        processes.wait_until(lambda: not job.survivors(), timeout=20)
