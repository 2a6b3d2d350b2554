"""Hangs, in real processes. The waits that are not the user's to set are cut short."""

import ctypes
import gc
import json
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import Compute, OnwardWarning, UsageError, Validate
from onward.base.errors import Cause
from onward.base.heartbeat import Phase
from onward.compute import stacks
from onward.loop.loop import Loop
from onward.resilience import phases, ranks, watchdog
from onward.resilience.attempt import ending_of
from onward.tools.status import statuses
from onward.writers.logger import RunLogger
from tests.support import Noisy, assert_same_run, checkpoint_steps, classifier, classify, lines, processes, walker


def wait_for_ever():
    time.sleep(300)


class Stuck(Noisy):
    def __init__(self, size, index=None, wait=wait_for_ever):
        super().__init__(size)
        self.index, self.wait = index, wait

    def __getitem__(self, index):
        if index == self.index:
            self.wait()
        return super().__getitem__(index)


def swallowing():
    with suppress(BaseException):
        wait_for_ever()


def uninterruptible():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    wait_for_ever()


def deadlock_with_the_gil():
    time.sleep(1)  # the sentinel has the first step's longer limit until the watchdog's next tick
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def beside_an_evaluation():
    def evaluate():
        while True:
            other.evaluate([torch.ones(1)])
            time.sleep(0.2)

    other = walker("1 step")
    threading.Thread(target=evaluate, daemon=True).start()
    wait_for_ever()


WAITS = {
    "thread": beside_an_evaluation,
    "step": wait_for_ever,
    "deaf": uninterruptible,
    "gil": deadlock_with_the_gil,
    "pool": lambda: ThreadPoolExecutor().submit(wait_for_ever).result(),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def hanging(run_dir, where, timeout, size=1):
    """10 steps an epoch. It hangs after step 7, or in the first validation; of several ranks, rank 1 does."""
    phases.AFTER_SIGNAL, ranks.SILENT, watchdog._TO_UNWIND = 1.5, 1.0, 2.0
    here = int(os.environ.get("RANK", 1)) == 1

    def review(model, batch, ctx):
        if where in WAITS and ctx.step == 7 and here:
            WAITS[where]()
        return classify(model, batch, ctx)

    index = 4 * (7 * size + size // 2) if where in ("worker", "spawned", "swallowed") else None
    dataset = Stuck(40 * size, index, swallowing if where == "swallowed" else wait_for_ever)
    workers = {"worker": {"num_workers": 2}, "spawned": {"num_workers": 1, "multiprocessing_context": "forkserver"}}
    validate = Validate(DataLoader(Stuck(12, 11 if where == "validation" else None), 5))
    data, compute = DataLoader(dataset, 4, **workers.get(where, {})), Compute("cpu", timeout=timeout)
    classifier("2 epochs", data=data, validate=validate, review=review, compute=compute).fit(run_dir, progress=False)


CASES = {
    "worker": (75, 7, "rank 0 in loading data"),
    "validation": (75, 10, "rank 0 in loading data"),
    "step": (75, 0, "rank 0 in the training step"),
    "thread": (75, 0, "rank 0 in the training step"),
    "deaf": (75, 0, "rank 0 in the training step"),
    "pool": (75, 0, "rank 0 in the training step"),
    "swallowed": (75, 0, "rank 0 in loading data"),
    "gil": (-signal.SIGKILL, 0, "holds the GIL"),
    "spawned": (75, 7, "rank 0 in loading data"),
}


def test_a_timeout_names_the_hang_saves_what_is_safe_and_exits(tmp_path):
    """They mostly sleep, so all run at once."""
    with ExitStack() as stack:
        jobs = {
            where: stack.enter_context(
                processes.Job(hanging, tmp_path / where, where, "2 s", output=tmp_path / f"{where}.txt")
            )
            for where in CASES
        }
        assert processes.run(hanging, tmp_path / "unbroken", None, None) == 0
        for where, job in jobs.items():
            assert_ended_and_goes_on(job, where, tmp_path)


def assert_ended_and_goes_on(job, where, folder):
    (status, saved, said), run_dir = CASES[where], folder / where
    assert job.wait() == status, where
    processes.wait_until(lambda: not job.survivors(), timeout=20)
    output, stalls = (folder / f"{where}.txt").read_text(), (run_dir / "stalls.txt").read_text()
    assert said in output and "Traceback" not in output, where
    of_workers = stalls.partition("Worker process")[2]
    culprit = "in deadlock_with_the_gil" if where == "gil" else "in wait_for_ever"
    assert culprit in (of_workers if where in ("worker", "spawned") else stalls), where
    assert (checkpoint_steps(run_dir)[-1], statuses([str(run_dir)])[0].state) == (saved, "interrupted"), where

    assert processes.run(hanging, run_dir, None, None) == 0
    assert_same_run(folder / "unbroken", run_dir)
    assert (run_dir / "stalls.txt").read_text() == stalls
    assert statuses([str(run_dir)])[0].causes == {"hang": 1}


def logged_step(run_dir, step):
    path = run_dir / "metrics.jsonl"
    processes.wait_until(lambda: path.exists() and f'"step": {step},' in path.read_text())
    time.sleep(0.5)


def test_without_a_timeout_a_signal_is_answered_although_a_worker_hangs(run_dir, tmp_path):
    with processes.Job(hanging, run_dir, "worker", None, output=tmp_path / "output") as job:
        logged_step(run_dir, 6)
        assert job.wait(2) is None
        job.signal(signal.SIGTERM, group=True)
        assert job.wait() == 143
        assert job.survivors() == []
    assert checkpoint_steps(run_dir) == [0, 7]


def test_a_hung_worker_of_one_rank_is_named_and_all_save_the_finished_steps(run_dir, tmp_path):
    assert processes.run_ranks(3, hanging, run_dir, "worker", "3 s", 3, output=tmp_path) == [75] * 3
    assert "after step 7: rank 1 in loading data" in (tmp_path / "0.txt").read_text()
    assert "in wait_for_ever" in (run_dir / "stalls-rank-1.txt").read_text()
    assert checkpoint_steps(run_dir) == [0, 7]
    for folder in (run_dir, tmp_path / "unbroken"):
        assert processes.run_ranks(3, hanging, folder, None, None, 3) == [0] * 3
    assert_same_run(tmp_path / "unbroken", run_dir)


@pytest.mark.parametrize(("seconds", "blamed"), [(0.01, False), (ranks.SILENT, True)])
@pytest.mark.parametrize("is_gone", [False, True], ids=["slow", "gone"])
def test_the_store_is_blamed_only_once_it_has_kept_a_watchdog_waiting(seconds, blamed, is_gone, monkeypatch):
    clock, verdicts = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(ranks, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def publish(*_):
        clock.now += seconds / 2 if is_gone else seconds
        verdicts.append(not peers.store_answers)
        if is_gone:
            raise RuntimeError("connection reset")

    group = SimpleNamespace(get_group_store=lambda: SimpleNamespace(set=publish))
    peers = ranks.Peers(SimpleNamespace(group=group, rank=1, size=2))
    for _ in range(2):
        peers.exchange(ranks.RankState(), listen=False)
    assert verdicts[-1] == blamed
    assert peers.store_answers == (not (blamed and is_gone))


def test_a_signal_is_answered_although_a_rank_is_stopped(run_dir, tmp_path):
    with processes.ranks(3, hanging, run_dir, "stopped", None, 3, output=tmp_path) as jobs:
        logged_step(run_dir, 6)
        jobs[0].signal(signal.SIGTERM)
        assert jobs[0].wait() == 143
        assert jobs[2].wait() is not None
    assert "no answer from rank 1" in (tmp_path / "0.txt").read_text()
    assert "no answer from rank 1" in json.loads((run_dir / "run.json").read_text())["reason"]


def deserted(run_dir, dying, wait):
    """One rank dies after step 7, and the others wait without noticing, as they do in a kernel of NCCL's."""
    ranks.SILENT, watchdog._TO_UNWIND = 1.0, 2.0

    def review(model, batch, ctx):
        if ctx.step == 7:
            time.sleep(0.5)  # until all have left the last exchange
            os._exit(9) if int(os.environ["RANK"]) == dying else wait()
        return classify(model, batch, ctx)

    try:
        classifier("10 steps", data=DataLoader(Noisy(120), 4), review=review).fit(run_dir, progress=False)
    except SystemExit as error:
        assert ending_of(error).cause is Cause.LOST_PROCESS
        raise


@pytest.mark.parametrize(("dying", "wait"), [(1, uninterruptible), (0, uninterruptible), (2, wait_for_ever)])
@pytest.mark.long
def test_a_rank_that_waits_for_a_dead_one_ends_without_a_timeout(dying, wait, run_dir, tmp_path):
    with processes.ranks(3, deserted, run_dir, dying, wait, output=tmp_path) as jobs:
        assert [job.wait(40) for job in jobs] == [9 if rank == dying else 1 for rank in range(3)]
    for rank in {0, 1, 2} - {dying}:
        output = (tmp_path / f"{rank}.txt").read_text()
        assert "onward: lost rank" in output and "Traceback" not in output
    if dying:
        assert lines(run_dir, name="timings.jsonl")[-1]["cause"] == Cause.LOST_PROCESS


def lingering(run_dir, slow, where):
    """One rank stalls after the last exchange, and so outlives the other. Or it is silent in mid-run, but lives."""
    ranks.SILENT, watchdog._BETWEEN_ASKING = 0.5, 0.25
    here, inform = int(os.environ["RANK"]) == slow, RunLogger.inform

    def linger():
        processes.wait_until((run_dir.parent / "gone").exists)
        time.sleep(3.5)  # a verdict would take 2 s

    def slowly(logger, text):
        if where == "finish" and sys._getframe(1).f_globals["__name__"].endswith("loop.ending"):
            linger()
        inform(logger, text)

    class Disturb(onward.Hook):
        def after_step(self, trainer):
            if here and trainer.step == 2 and where != "finish":
                os.kill(os.getpid(), signal.SIGUSR1 if where == "pause" else signal.SIGSTOP)

    if here:
        RunLogger.inform, leave_witness = slowly, Loop.leave_witness
        Loop.leave_witness = lambda loop: (leave_witness(loop), linger())  # a pause's last exchange
    walker("9 steps", hooks=[Disturb()]).fit(run_dir, progress=False)


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.parametrize(("where", "status"), [("finish", 0), ("pause", 128 + signal.SIGUSR1)])
@pytest.mark.long
def test_a_rank_may_outlive_the_others_at_the_end(slow, where, status, run_dir, tmp_path):
    with processes.ranks(2, lingering, run_dir, slow, where) as jobs:
        assert (jobs[1 - slow].wait(), jobs[slow].wait(0)) == (status, None)
        (tmp_path / "gone").touch()
        assert jobs[slow].wait() == status


def test_a_rank_that_is_only_stopped_is_not_lost(run_dir):
    with processes.ranks(2, lingering, run_dir, 1, "stopped") as jobs:
        processes.wait_until(lambda: ") T " in open(f"/proc/{jobs[1].pid}/stat").read())  # noqa: SIM115
        time.sleep(3)
        jobs[1].signal(signal.SIGCONT)
        assert [job.wait() for job in jobs] == [0, 0]


def test_without_a_timeout_a_stall_gets_one_warning_and_shows_in_the_status(run_dir, monkeypatch):
    monkeypatch.setattr(phases, "BEFORE_WARNING", 0.5)
    states = []

    class Stall(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 3:
                processes.wait_until(lambda: (run_dir / "stalls.txt").exists() and "stall" in log.read_text())
                time.sleep(0.6)
            if trainer.step == 4:
                processes.wait_until(lambda: statuses([str(run_dir)])[0].state == "running")
            if trainer.step in (3, 4):
                states.extend((each.state, bool(each.reason)) for each in statuses([str(run_dir)]))

    log = run_dir / "log.txt"
    with pytest.warns(OnwardWarning, match="stalled, with no progress .* after step 3: rank 0 in a hook") as warned:
        assert walker("5 steps", hooks=[Stall()]).fit(run_dir).step == 5
    assert len(warned) == 1 and states == [("stalled", True), ("running", False)]
    assert "in after_step" in (run_dir / "stalls.txt").read_text()


def slow_but_sound(run_dir):
    def review(model, batch, ctx):
        time.sleep(2.5 if (ctx.step, ctx.training) == (0, True) else 0.25 if ctx.step and not ctx.training else 0)
        return classify(model, batch, ctx)

    class Suspend(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 3:
                os.killpg(0, signal.SIGSTOP)

    validate, compute = Validate(DataLoader(Noisy(12), 1)), Compute("cpu", timeout="2 s")
    classifier("1 epoch", review=review, validate=validate, compute=compute, hooks=[Suspend()]).fit(run_dir)


def test_a_slow_first_step_a_long_validation_and_a_suspended_job_are_no_hangs(run_dir, tmp_path):
    with processes.Job(slow_but_sound, run_dir, output=tmp_path / "output") as job:
        processes.wait_until(lambda: ") T " in open(f"/proc/{job.pid}/stat").read())  # noqa: SIM115
        time.sleep(2.5)
        job.signal(signal.SIGCONT, group=True)
        assert job.wait() == 0
    assert [line for line in lines(run_dir, name="timings.jsonl") if line.get("event") == "hang"] == []


def test_compiling_is_told_from_a_step():
    seen, thread = [], threading.get_ident()

    def backend(graph, inputs):
        seen.append(phases.activity_of(thread).phase)
        return graph

    def review(model, batch, ctx):
        seen.append(phases.activity_of(thread).phase)
        return onward.Review(model.w * compiled(batch).sum())

    compiled = torch.compile(lambda batch: batch + 1, backend=backend)
    walker("1 step", review=review).fit()
    assert seen == [Phase.STEP, Phase.COMPILING]


def looked_at_while_the_stack_shrinks():
    main, end = threading.get_ident(), time.monotonic() + 0.5

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.003 * (threading.get_ident() != main))

    def descend(depth):
        if depth:
            descend(depth - 1)
        else:
            Garbage()
            time.sleep(0.001)

    def keep_looking():
        while time.monotonic() < end:
            phases.activity_of(main)
            time.sleep(0.0002)

    gc.set_threshold(300)
    (looking := threading.Thread(target=keep_looking)).start()
    while looking.is_alive():
        descend(800)
        time.sleep(0.005)
    assert gc.isenabled()


def test_a_look_at_a_thread_that_goes_on_meanwhile_does_not_crash():
    assert processes.run(looked_at_while_the_stack_shrinks) == 0


def test_a_look_at_a_stalled_run_keeps_nothing_of_it_alive():
    def review(model, batch, ctx):
        for look in (phases.activity_of, stacks.all_stacks):
            looking = threading.Thread(target=look, args=[threading.get_ident()])
            looking.start()
            looking.join()
        return onward.Review(model.w * 1)

    walker("1 step")  # a first optimizer imports torch._dynamo, which leaves its callers' frames in a cycle
    gc.disable()
    try:
        trainer = walker("1 step", review=review)
        trainer.fit()
        model = weakref.ref(trainer.model)
        del trainer
        assert model() is None
    finally:
        gc.enable()


def test_what_each_phase_may_take():
    due = phases.Limits(100, state_bytes=10**9)
    assert [due.hang(phase, first_step=False) for phase in (Phase.STEP, Phase.SAVING, Phase.COMPILING)] == [
        100,
        5 * 100 + 100,
        100 + 3600,
    ]
    for phase in (Phase.STEP, Phase.LOADING):
        due.learn(phase, 40)
    assert due.warning(Phase.STEP, first_step=False) == 400
    assert [due.after_signal(phase, can_save=True) for phase in (Phase.STEP, Phase.LOADING)] == [80, 10]


@pytest.mark.parametrize("timeout", [900, "3 epochs", "0 s", "soon"])
def test_a_timeout_is_a_wall_time(timeout):
    with pytest.raises(UsageError, match="timeout"):
        Compute(timeout=timeout)
