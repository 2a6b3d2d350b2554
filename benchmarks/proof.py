"""What the proof of a restart adds to a start, to a pause and to a save, in CPU time of the training thread.

    python benchmarks/proof.py

Each job is paused and resumed. An ordinary step only asks whether a reading is due.
"""

import os
import signal
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, suppress

import torch
from undeclared_state import JOBS, job, timed

import onward
from onward.core import start as core_start
from onward.core.core import Core
from onward.loop import start
from onward.loop.loop import Loop
from onward.loop.readings import StepReader

CALLS = {
    "start": [(start, "data_marks"), (start, "structure_of"), (core_start, "prove"), (core_start, "users_code")],
    "pause": [(Loop, "leave_witness")],
    "note": [(StepReader, "__init__"), (StepReader, "note")],
    "reading": [(StepReader, "reading")],
    "witness": [(Core, "prove_step")],
    "save": [(Core, "save")],
    "step": [(Loop, "_train")],
}


class Pause(onward.Hook):
    def after_step(self, trainer):
        if trainer.step == 10:
            os.kill(os.getpid(), signal.SIGTERM)


def attempt(model, held, folder):
    times, trainer = defaultdict(list), job(model, held, "30 steps", save_every=4)
    trainer.hooks.append(Pause())
    with ExitStack() as patches, suppress(SystemExit):
        for name, calls in CALLS.items():
            for holder, method in calls:
                patches.enter_context(timed(holder, method, times[name]))
        trainer.fit(folder, progress=False)
    return times


def describe(model, held):
    with tempfile.TemporaryDirectory() as folder:
        paused, resumed = attempt(model, held, folder), attempt(model, held, folder)
    step, save = statistics.median(resumed["step"]), statistics.median(resumed["save"])
    reading = sum(sum(resumed[name]) for name in ("note", "reading", "witness")) / len(resumed["reading"])
    return (
        f"step {step * 1e3:6.2f} ms   start +{sum(resumed['start']) * 1e3:6.1f} ms   "
        f"pause +{sum(paused['pause']) * 1e3:6.2f} ms   save {save * 1e3:6.2f} ms, its reading +{reading * 1e3:5.2f} ms"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in JOBS.items():
        print(f"{name:24} {describe(*build())}")
