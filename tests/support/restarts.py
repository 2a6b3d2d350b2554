"""Ways to stop a run part of the way, and what its next start has found."""

import os
import signal

import pytest

import onward
from tests.support import Crash, CrashAt, lines, processes


class SignalAt(onward.Hook):
    """The signal comes once `step` is counted. A kill waits until the last checkpoint is on the disk."""

    def __init__(self, step, number, run_dir):
        self.step, self.number, self.run_dir = step, number, run_dir

    def after_step(self, trainer):
        if trainer.step == self.step:
            if self.number == signal.SIGKILL:
                processes.wait_until((self.run_dir / f"checkpoints/step-{(self.step - 1) // 10 * 10:08d}").exists)
            os.kill(os.getpid(), self.number)


def attempt(make, run_dir, step=None, number=signal.SIGKILL, **options):
    trainer = make()
    trainer.hooks.append(SignalAt(step, number, run_dir))
    trainer.fit(run_dir, progress=False, **options)


def kill(make, run_dir, step):
    assert processes.run(attempt, make, run_dir, step) == -signal.SIGKILL


def pause(make, run_dir, step):
    with pytest.raises(SystemExit):
        attempt(make, run_dir, step, signal.SIGTERM)


def crash(trainer, run_dir, step, **options):
    trainer.hooks.append(CrashAt(step))
    with pytest.raises(Crash):
        trainer.fit(run_dir, progress=False, **options)


def checks(run_dir):
    found = [line for line in lines(run_dir, name="timings.jsonl") if line.get("event") == "restart_check"]
    return [(line["step"], line["outcome"], line.get("by") or line["reason"]) for line in found]
