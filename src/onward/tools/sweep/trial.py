"""Trains the trials of a sweep, in a worker process or in this one."""

import gc
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from onward.base.errors import UsageError
from onward.compute.signals import TRY_AGAIN, Signals
from onward.config.recipe import Recipe
from onward.hooks.stopping import TimeLimit
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of
from onward.tools.sweep.results import PRUNED, as_cost, trial_name
from onward.tools.sweep.store import SweepStore
from onward.writers.plain_warnings import plain_warnings

# The worker's output is the user's, so its answers leave by a copy that is made before anything can print.
_WORKER = (
    "import json, os, sys; answers = os.dup(1); os.dup2(2, 1); sys.path[:], sys.argv[:] = json.loads(sys.argv[1]); "
    "from onward.tools.sweep.trial import serve; serve(answers)"
)


@dataclass
class Job:
    """`began` is when this start of the sweep did, by `time.time`."""

    number: int
    config: dict[str, Any]
    prune: bool
    needs_score: bool
    progress: bool
    began: float


@dataclass
class Ending:
    """Neither is set for a trial that finished or was pruned. `pause` is the status to exit with."""

    failure: str | None = None
    pause: int | None = None


def failed(error: BaseException) -> Ending:
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return Ending(f"{reason}\n\n{''.join(traceback.format_exception(error))}")


class TrialRunner:
    """Trains one trial after another in this process."""

    def __init__(self, recipe: Recipe, store: SweepStore) -> None:
        self._recipe, self._store = recipe, store
        self._trained: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def train(self, job: Job, signals: Signals) -> Ending:
        gc.collect()  # a recipe's own cycles may hold the last trial's model and data
        try:
            trainer, config = self._recipe.build(job.config)
            self._admit(trainer, job)
            if signals.reason is not None:
                return Ending(pause=signals.code)
            trainer.hooks.append(_TrialPruner(self._store, job, signals))
            result = trainer.fit(self._store.path / trial_name(job.number), progress=job.progress, config=config)
        except SystemExit as exit:
            if isinstance(exit.code, int) and (exit.code == TRY_AGAIN or 128 < exit.code < 128 + signal.NSIG):
                return Ending(pause=exit.code)
            return failed(exit)
        except Exception as error:
            return failed(error) if signals.reason is None else Ending(pause=signals.code)
        return Ending(pause=128 + signal.SIGINT if result.reason == "interrupted" else None)

    def _admit(self, trainer: Trainer, job: Job) -> None:
        if job.needs_score and not (trainer.validations and trainer.validations[0].monitor):
            raise UsageError("TPE and pruning follow a monitored score; give the trainer validate=Validate(...)")
        weights = {id(each): each for each in trainer.model.parameters() if each.requires_grad}
        if any(key in self._trained for key in weights):
            raise UsageError("an earlier trial has trained these weights; build the model inside the recipe's function")
        self._trained.update(weights)


class _TrialPruner(BuiltinHook):
    """It has neither state nor settings, so the run is the same to `onward resume`, which goes without it."""

    priority = TimeLimit.priority - 1

    def __init__(self, store: SweepStore, job: Job, signals: Signals) -> None:
        self._store, self._job, self._signals = store, job, signals

    def start(self, trainer: Trainer) -> None:
        if self._signals.heard is not None:  # just before `fit` began to listen
            handle_of(trainer).pause(*self._signals.heard)
        for hook in trainer.hooks:
            if isinstance(hook, TimeLimit):  # the job is the sweep, not the trial
                hook._deadline -= time.time() - self._job.began

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        run = handle_of(trainer)
        if self._job.prune and run.score is not None:
            cost = as_cost(run.score, run.ranking.mode)
            if self._store.is_weak(self._job.number, run.validations, cost) and not run.ended:
                trainer.stop(PRUNED)


class Worker:
    """A `TrialRunner` in another process, which a trial may crash. It starts on demand, and dies with this one."""

    def __init__(self, store: SweepStore, environment: Mapping[str, str]) -> None:
        self._folder, self._environment = str(store.path), environment
        self._process: subprocess.Popen[str] | None = None

    def train(self, job: Job, signals: Signals) -> Ending:
        """A process that dies is replaced once: the second time, the trial is taken for the cause."""
        deaths: list[int] = []
        while signals.reason is None:
            if len(deaths) == 2:
                how = f"of signal {-deaths[-1]}" if deaths[-1] < 0 else f"with status {deaths[-1]}"
                return Ending(f"its process died twice, last {how}\n")
            if answer := self._ask(json.dumps([self._folder, asdict(job)])):
                ending = Ending(**json.loads(answer))
                if ending.failure is not None:  # after an error on a GPU, a process is of no further use
                    self.close()
                return ending
            deaths.append(self.close())
        return Ending(pause=signals.code)

    def _ask(self, line: str) -> str:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-uP", "-X", "faulthandler", "-c", _WORKER, json.dumps([sys.path, sys.argv], default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment,
            start_new_session=True,  # or it would hear a Ctrl-C twice, and leave without saving
        )
        with suppress(BrokenPipeError):
            print(line, file=process.stdin, flush=True)
        return process.stdout.readline() if process.stdout else ""

    def pause(self) -> None:
        if (process := self._process) is not None:
            process.terminate()

    def close(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(BrokenPipeError), process:
            print(file=process.stdin, flush=True)
            process.wait()
        return process.wait()


def serve(answers: int) -> None:
    """A worker's life: a job on each line of its input, until an empty line."""
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    orders = os.dup(0)  # a thread that waits on sys.stdin would hang the loader workers that are forked meanwhile
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        with open(orders) as lines:
            for line in lines:
                jobs.put(line.strip())
                if not line.strip():
                    return
        os._exit(1)  # the sweep was killed; as with any kill, the last checkpoint stands

    threading.Thread(target=listen, daemon=True).start()
    signals, runner = Signals(), None
    with signals.installed(), plain_warnings(), open(answers, "w") as out:
        for line in iter(jobs.get, ""):
            folder, fields = json.loads(line)
            job = Job(**fields)
            runner = runner or TrialRunner(Recipe(job.config["recipe"]), SweepStore(folder))
            print(json.dumps(asdict(runner.train(job, signals))), file=out, flush=True)
