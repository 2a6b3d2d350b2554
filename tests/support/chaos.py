"""Injects faults into a run under `onward train --restarts`, and plays the scheduler after each pause."""

import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import onward
from onward import Compute, Trainer
from onward.runs.log import read_lines
from tests.support import (
    Noisy,
    buckets,
    checkpoint_steps,
    classifier,
    classify,
    outcome,
    own_loops,
    processes,
    supervised,
)

PAUSES = ("SIGTERM", "SIGHUP", "SIGTERM to a rank")
HANGS = ("SIGSTOP", "hung worker")
WHILE_DOWN = ("damaged checkpoint", "damaged log")
FAULTS = (
    "SIGKILL",
    "SIGKILL to all",
    "SIGKILL in start-up",
    "killed worker",
    "full disk",
    *HANGS,
    *PAUSES,
    *WHILE_DOWN,
)
_LOG_EVERY = 3
_PATIENCE = 180  # seconds without progress, after which a run counts as stuck


class Flawed(Noisy):
    def __getitem__(self, index):
        if index == 17:
            raise OSError("a corrupt file")
        return super().__getitem__(index)


def _as_arrays(samples):
    """Tensors would travel in shared memory, which a limit on file sizes refuses too."""
    return [np.stack(column) for column in zip(*samples, strict=True)]


def recipe(steps: int = 200, pace: float = 0.01) -> Trainer:
    """Loader workers, a bad sample, accumulation, dropout, BatchNorm, an average, validation and a test."""

    def review(model, batch, ctx):
        time.sleep(pace)
        return classify(model, batch, ctx)

    data = DataLoader(Flawed(96), 4, shuffle=True, num_workers=1, persistent_workers=True, collate_fn=_as_arrays)
    options = {"hooks": [onward.EMA(0.9)], "accumulate": 2, "test": DataLoader(Noisy(12), 5), "compute": Compute("cpu")}
    return classifier(
        f"{steps} steps", data=onward.tolerant(data, 1), review=review, save_every=10, log_every=_LOG_EVERY, **options
    )


def own_loop(folder: str, steps: int = 200, pace: float = 0.01, patience: float = 2) -> Trainer:
    """A loop under `onward.Run`, with its own DDP. It poses as a recipe to get the supervisor, and exits at its end."""

    class Paced(own_loops.Script):
        def backward(self, loss):
            time.sleep(pace)
            loss.backward()

    options = {"save_every": 10, "log_every": _LOG_EVERY, "compute": Compute(timeout=f"{patience} s")}
    script = Paced(folder, length=math.ceil(steps / math.ceil(15 / Compute().processes)), **options)
    own_loops.data_parallel(script, num_workers=1, persistent_workers=True, collate_fn=_as_arrays)
    sys.exit(0)


def _forked(arguments, environment):
    os.environ.update(environment)
    supervised.command_line(arguments)


class _Real(subprocess.Popen):
    """With the methods of `processes.Job` that are needed here."""

    def __init__(self, arguments, environment, output):
        with open(output, "ab") as file:
            command = [sys.executable, "-m", "onward", *map(str, arguments)]
            super().__init__(
                command, stdout=file, stderr=file, cwd=Path(__file__).parents[2], env=os.environ | environment
            )

    def wait(self, timeout=None):
        with suppress(subprocess.TimeoutExpired):
            return super().wait(timeout)


class Chaos:
    """One run, from its first start to its end.

    Args:
        url: Where the run is kept, if not in `run_dir`, to which it is then downloaded at the end. Each new job may
            be on a machine with an empty disk.
        loop: Whether the job is a loop under `onward.Run`, in place of a trainer.

    Attributes:
        injected: The faults so far.
        recoveries: For each hang, the seconds until training went on.
        start_up: The seconds from the first command to the first step.
    """

    def __init__(self, run_dir, *, size=1, steps=200, pace=0.01, timeout=2, forked=True, seed=0, url=None, loop=False):
        self.run_dir, self._output = Path(run_dir), Path(f"{run_dir}.txt")
        job = ["own_loop", "--folder", url or run_dir, "--patience", timeout] if loop else ["recipe"]
        self._arguments = ["train", f"{__name__}:{job[0]}", *job[1:], "--run-dir", url or run_dir, "--steps", steps]
        self._arguments += ["--processes", size, "--restarts", 1000, "--timeout", f"{timeout} s", "--pace", pace]
        self._forked, self._draw, self._steps = forked, random.Random(seed), steps
        self._seen, self._url, self._cache = set(), url, Path(f"{run_dir}-cache")
        self.injected, self.recoveries = [], []

    def run(self, faults):
        """Takes the next fault each time that the run has come further than ever, until it ends."""
        began = time.monotonic()
        self._start()
        try:
            self._wait(self._last_start)
            self.start_up = time.monotonic() - began
            for fault in faults:
                if not self._wait_for_progress():
                    break
                time.sleep(self._draw.uniform(0, 0.1))
                self._inject(fault)
            while self._wait_for_progress():
                pass
            self._wait(lambda: False)
            self._assert_all_gone()
        finally:
            self._job.kill()
            self._job.wait()
        if self._url:
            buckets.download(self._url, self.run_dir)
            shutil.rmtree(self._cache)
        return self

    @property
    def _live(self):
        """The folder that the trainer writes to."""
        return next(self._cache.glob("*/run"), self.run_dir) if self._url else self.run_dir

    def _start(self):
        environment = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "no_proxy"))}
        environment["ONWARD_CACHE"] = str(self._cache)
        if self._forked:
            self._job = processes.Job(_forked, self._arguments, environment, output=self._output)
        else:
            self._job = _Real(self._arguments, environment, self._output)

    def _timings(self):
        with suppress(FileNotFoundError), (self._live / "timings.jsonl").open("rb") as file:
            return list(read_lines(file))
        return []

    def _last_start(self):
        return max((line["time"] for line in self._timings() if line.get("event") in ("start", "resume")), default="")

    def hangs(self):
        return sum(line.get("event") == "hang" for line in self._timings())

    def _furthest(self):
        return max((line["step"] for line in self._timings()), default=0)

    def _wait(self, condition):
        """False if the run has finished first. Any other end is that of a run that is lost."""
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if (status := self._job.wait(0.02)) is not None:
                assert status == 0, f"lost with exit status {status} after {self.injected}; see {self._output}"
                return False
            assert time.monotonic() < deadline, f"stuck after {self.injected}; see {self._output}"
        return True

    def _wait_for_progress(self):
        """Two like faults at one step would rightly be taken for a bug."""
        goal = self._furthest() + 2 * _LOG_EVERY
        return self._wait(lambda: self._furthest() >= goal) and goal < self._steps - 15

    def _signal(self, pids, number):
        with suppress(ProcessLookupError, IndexError):  # the run has just ended
            os.kill(self._draw.choice(pids), number)

    def _inject(self, fault):
        supervisor, start, began = self._job.pid, self._last_start(), time.monotonic()
        ranks = supervised.children(supervisor)
        self._seen.update(supervised.descendants(supervisor))
        workers = [each for rank in ranks for each in supervised.children(rank) if not _is_sentinel(each)]
        self.injected.append(fault)
        if fault == "full disk":
            self._fill_disk([supervisor, *ranks], seconds=self._draw.uniform(0.5, 2))
            return
        if fault in PAUSES:
            number = signal.Signals[fault.split()[0]]
            self._signal(ranks if "rank" in fault else [supervisor], number)
            self._start_again_after(128 + number)
        elif fault in ("SIGKILL to all", *WHILE_DOWN):
            self._signal([supervisor], signal.SIGKILL)
            self._start_again_after(-signal.SIGKILL, damage=fault)
        else:
            number = signal.SIGSTOP if fault in HANGS else signal.SIGKILL
            self._signal(workers if "worker" in fault else ranks, number)
        if fault == "SIGKILL in start-up" and self._wait(lambda: set(supervised.children(supervisor)) - set(ranks)):
            self._signal(supervised.children(supervisor), signal.SIGKILL)
        if self._wait(lambda: self._last_start() > start) and fault in HANGS:
            self.recoveries.append(time.monotonic() - began)

    def _start_again_after(self, expected, damage=None):
        status = self._job.wait(_PATIENCE)
        assert status in (expected, 0), f"exit status {status} after {self.injected}; see {self._output}"
        self._assert_all_gone()
        if self._url and self._draw.random() < 0.5:
            shutil.rmtree(self._cache)
            self._damage_bucket(damage)
        else:
            self._damage_folder(damage)
        self._start()

    def _damage_folder(self, damage):
        steps, path = checkpoint_steps(self._live), self._live / "metrics.jsonl"
        if damage == "damaged checkpoint" and len(steps) > 1:
            path = self._draw.choice(sorted((self._live / "checkpoints" / f"step-{steps[-1]:08d}").iterdir()))
        elif damage != "damaged log":
            return
        path.write_bytes(self._damaged(path.read_bytes()))

    def _damage_bucket(self, damage):
        (file_system, root, keys), key = buckets.keys_at(self._url), "metrics.jsonl"
        if damage == "damaged checkpoint" and len(steps := buckets.steps_at(self._url)) > 1:
            key = buckets.files_at(self._url)[f"checkpoints/step-{steps[-1]:08d}/model.safetensors"]
        elif damage != "damaged log" or key not in keys:
            return
        file_system.pipe_file(f"{root}/{key}", self._damaged(file_system.cat_file(f"{root}/{key}")))

    def _assert_all_gone(self):
        processes.wait_until(lambda: not supervised.alive(self._seen), timeout=20)
        self._seen.clear()

    def _damaged(self, content):
        """Cut short, or overwritten in one place."""
        place = self._draw.randrange(len(content) or 1)
        return content[:place] + self._draw.choice([b"", b"\1" * 64 + content[place + 64 :]])

    def _fill_disk(self, pids, seconds):
        """A small file system is really filled. On any other, a limit on file sizes fails the same writes."""
        if shutil.disk_usage(self.run_dir.parent).total < 2**28:
            ballast = Path(f"{self.run_dir}.ballast")
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                with suppress(OSError), ballast.open("ab", buffering=0) as file:
                    file.write(bytes(2**20))
            ballast.unlink(missing_ok=True)
            return
        for size in (64, resource.RLIM_INFINITY):
            for pid in pids if size == 64 else [pids[0], *supervised.descendants(pids[0])]:
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            time.sleep(seconds if size == 64 else 0)

    def differences(self, unbroken):
        """Where the log was damaged, its sound lines must be lines of the unbroken run, in their order."""
        expected, found = outcome(unbroken), outcome(self.run_dir)
        if "damaged log" in self.injected:
            lines = iter(map(json.loads, expected.pop("metrics.jsonl").splitlines()))
            del found["metrics.jsonl"]
            with (self.run_dir / "metrics.jsonl").open("rb") as file:
                if not all(line in lines for line in read_lines(file)):
                    return ["metrics.jsonl"]
        return [name for name in expected | found if found.get(name) != expected.get(name)]


def _is_sentinel(pid):
    with suppress(OSError):
        return b"sentinel" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return True
