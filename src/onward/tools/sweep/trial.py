"""Trains the trials of a sweep, in a worker process or in this one."""

import gc
import json
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from onward.base.errors import Cause, UsageError
from onward.child import Child, Ending, Parent
from onward.compute.signals import TRY_AGAIN, Signals
from onward.config.recipe import Recipe
from onward.config.trust import trust
from onward.hooks.stopping import TimeLimit
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of
from onward.tools.results import PRUNED
from onward.tools.sweep.results import as_cost, trial_name
from onward.tools.sweep.store import SweepStore
from onward.writers.plain_warnings import plain_warnings

FINISHED = Ending(Cause.FINISHED, status=0)  # also a trial that was pruned


@dataclass
class Job:
    """A trial to train. `began` is when this start of the sweep did, by `time.time`."""

    number: int
    config: dict[str, Any]
    prune: bool
    needs_score: bool
    progress: bool
    began: float


def _paused(status: int) -> Ending:
    return Ending(Cause.PAUSE, status=status)


def failure_text(ending: Ending) -> str | None:
    """Returns what is stored of a trial that has failed: a line with the reason, and the traceback."""
    return None if ending.cause in (Cause.FINISHED, Cause.PAUSE) else f"{ending.detail}\n\n{ending.trace}"


class TrialRunner:
    """Trains one trial after another in this process."""

    def __init__(self, recipe: Recipe, store: SweepStore) -> None:
        self._recipe, self._store = recipe, store
        self._trained: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def train(self, job: Job, signals: Signals) -> Ending:
        gc.collect()  # a recipe's own cycles may hold the last trial's model and data
        try:
            trust(self._recipe.name, job.config)
            trainer, config = self._recipe.build(job.config)
            self._admit(trainer, job)
            if signals.reason is not None:
                return _paused(signals.code)
            trainer.hooks.append(_TrialPruner(self._store, job, signals))
            result = trainer.fit(self._store.path / trial_name(job.number), progress=job.progress, config=config)
        except SystemExit as exit:
            if isinstance(exit.code, int) and (exit.code == TRY_AGAIN or 128 < exit.code < 128 + signal.NSIG):
                return _paused(exit.code)
            return Ending.of_error(exit)
        except Exception as error:
            return Ending.of_error(error) if signals.reason is None else _paused(signals.code)
        return _paused(128 + signal.SIGINT) if result.reason == "interrupted" else FINISHED

    def _admit(self, trainer: Trainer, job: Job) -> None:
        if job.needs_score and not (trainer.validations and trainer.validations[0].monitor):
            raise UsageError("TPE and pruning follow a monitored score; give the trainer validate=Validate(...)")
        weights = {id(weight): weight for weight in trainer.model.parameters() if weight.requires_grad}
        if any(key in self._trained for key in weights):
            raise UsageError("an earlier trial has trained these weights; build the model inside the recipe's function")
        self._trained.update(weights)


class _TrialPruner(BuiltinHook):
    """Stops a weak trial. Having neither state nor settings, it is not missed by `onward resume`."""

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
        self._child: Child | None = None

    def train(self, job: Job, signals: Signals) -> Ending:
        """Trains a trial. A process that dies is replaced once: the second time, the trial is taken for the cause."""
        has_died = False
        while signals.reason is None:
            if answer := self._ask(job):
                ending = Ending.from_json(answer)
                if failure_text(ending):  # after an error on a GPU, a process is of no further use
                    self.close()
                return ending
            death = self.close()
            if has_died and signals.reason is None:
                how = "with" if death.orderly else "of"
                return death._replace(cause=Cause.FAILURE, detail=f"its process died twice, last {how} {death.kind}")
            has_died = True
        return _paused(signals.code)

    def _ask(self, job: Job) -> bytes:
        """Returns the worker's answer, or nothing if it has died."""
        with suppress(BrokenPipeError):
            if self._child is None:
                self._child = Child.calling(
                    f"{__name__}:serve",
                    flags=["-u", "-X", "faulthandler"],
                    env=self._environment,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # or it would hear a Ctrl-C twice, and leave without saving
                )
                self._child.send([self._folder, sys.argv])
            self._child.send(asdict(job))
            if (answers := self._child.process.stdout) is not None:
                return bytes(answers.readline())
        return b""

    def pause(self) -> None:
        if (child := self._child) is not None:
            child.process.terminate()

    def close(self) -> Ending:
        """Lets the process leave in good order, and waits for that."""
        child, self._child = self._child, None
        if child is None:
            return FINISHED
        with suppress(BrokenPipeError):
            child.send(None)
        child.process.wait()
        return child.close()


def serve(parent: Parent) -> None:
    """Runs in a worker: trains each job that the sweep sends, and answers with its ending."""
    folder, sys.argv[:] = parent.receive()
    signals, runner = Signals(), None
    with signals.installed(), plain_warnings():
        for fields in iter(parent.receive, None):
            job = Job(**fields)
            runner = runner or TrialRunner(Recipe(job.config["recipe"]), SweepStore(folder))
            parent.answer(json.dumps(runner.train(job, signals)))
