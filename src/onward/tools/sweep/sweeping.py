"""One start of a sweep: checks everything, and then takes trials until none is left."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from optuna.distributions import CategoricalDistribution

from onward.base.errors import Cause, OnwardError, UsageError, not_among, whole_number
from onward.child import Ending
from onward.compute.cores import usable_cores
from onward.compute.distributed.launch import from_slurm
from onward.compute.signals import Signals, interactive
from onward.tools.sweep.results import summary
from onward.tools.sweep.search import size, split_axes
from onward.tools.sweep.space import Space
from onward.tools.sweep.store import FAILURES, RESULTS, SweepStore
from onward.tools.sweep.trial import FINISHED, Job, TrialRunner, Worker, failure_text
from onward.writers.console import Console, show_values

_SEARCHES = ("grid", "random", "tpe")


@dataclass
class Sweeping:
    """Carries out `sweep`. Nothing is written until all of its arguments have been checked."""

    space: Space
    search: str
    trials: int | None
    seeds: int
    prune_trials: bool
    parallel: int | None
    gpus: Sequence[int | str]
    progress: bool

    def run(self, run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
        if from_slurm(os.environ) or ("RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1):
            raise UsageError("each trial is one process; start a sweep's workers as a job array, not as ranks")
        self._combinations, self._seeds = self._count(), self._seed_list()
        environments = self._environments()
        self._store = store = SweepStore(run_dir)
        self._console, self._signals = Console(self.progress), Signals()
        self._began, self._trial_progress = time.time(), self.progress and len(environments) <= 1
        with self._signals.installed():
            with store.locked():
                store.agree({"the search": self.search, "pruning": self.prune_trials, **self.space.plan()})
            if environments:
                self._oversee([Worker(store, environment) for environment in environments])
            else:
                self._work(TrialRunner(self.space.recipe, store).train)
            with store.locked():
                rows, trials = store.publish(), store.trials()
        if self._signals.reason is not None:
            self._console.say(f"the sweep in {store.name} is paused; start it again to go on")
            if self._signals.code != 128 + signal.SIGINT or not interactive():
                raise SystemExit(self._signals.code)
            return rows
        self._sum_up(rows, summary(trials))
        return rows

    def _count(self) -> int:
        """Gives the number of combinations to try."""
        if self.search not in _SEARCHES:
            raise not_among("search", self.search, "the kinds of search", _SEARCHES)
        axes = split_axes(self.space.axes)[0]
        if self.search != "grid":
            if self.trials is None:
                raise UsageError(f"a {self.search} search needs the number of combinations to try, as in --trials 20")
            return int(min(whole_number("trials", self.trials), size(axes)))
        if ranges := [name for name, axis in axes.items() if not isinstance(axis, CategoricalDistribution)]:
            raise UsageError(
                f"a grid cannot cover the range of {ranges[0]}; list values, or use --search random or tpe"
            )
        if self.trials is not None:
            raise UsageError("a grid tries every combination; leave out --trials, or use --search random or tpe")
        return int(size(axes))

    def _seed_list(self) -> list[int]:
        if whole_number("seeds", self.seeds) > 1 and self.space.seeds:
            raise UsageError("the space lists seeds already; leave out either those or --seeds")
        first = self.space.first.get("seed") or 0
        return self.space.seeds or list(range(first, first + self.seeds))

    def _environments(self) -> list[dict[str, str]]:
        """Returns the environment of each worker; none if this process is to train."""
        in_notebook = self.space.recipe.name.startswith("__main__:")
        devices = [{"CUDA_VISIBLE_DEVICES": name} for name in _visible_gpus(self.gpus)]
        usual = len(devices) or (0 if in_notebook else 1)
        count = usual if self.parallel is None else whole_number("parallel", self.parallel, least=0)
        if count and in_notebook:
            raise UsageError("other processes cannot import a recipe from a notebook; put it in a file")
        if count < len(devices):
            raise UsageError(f"{count} worker processes cannot use {len(devices)} GPUs; raise --parallel")
        cores = usable_cores()
        common = ({"OMP_NUM_THREADS": str(max(1, cores // count))} if count > 1 else {}) | dict(os.environ)
        return [common | (devices[index % len(devices)] if devices else {}) for index in range(count)]

    def _oversee(self, workers: list[Worker]) -> None:
        def attend(worker: Worker) -> None:
            with closing(worker):
                self._work(worker.train)

        with ThreadPoolExecutor(len(workers)) as pool:
            shifts = [pool.submit(attend, worker) for worker in workers]
            while wait(shifts, timeout=0.1).not_done:
                if any(shift.done() and shift.exception() for shift in shifts):
                    self._signals.request("an error")
                for worker in workers if self._signals.reason is not None else ():
                    worker.pause()
        for shift in shifts:
            shift.result()

    def _work(self, train: Callable[[Job, Signals], Ending]) -> None:
        store, signals, space = self._store, self._signals, self.space
        needs_score = self.prune_trials or self.search == "tpe"
        while signals.reason is None:
            ending, config = FINISHED, None
            with store.locked():  # which also keeps threads from sharing the recipe's parser
                trial = store.take(self.search, space.axes, self._combinations, self._seeds, space.values)
                if trial is None:
                    return
                try:
                    config = space.config(trial.combination | trial.fold, trial.seed)
                except UsageError as error:
                    ending = Ending.of_error(error)
            try:
                with store.locked():
                    store.publish()
                self._console.say(f"{trial.name}: {show_values(trial.values | {'seed': trial.seed})}")
                if config is not None:
                    job = Job(trial.number, config, self.prune_trials, needs_score, self._trial_progress, self._began)
                    ending = train(job, signals)
            finally:
                with store.locked():
                    store.release(trial.number, failure_text(ending))
            with store.locked():
                row = next(row for row in store.publish() if row["trial"] == trial.name)
            if ending.cause is Cause.PAUSE:
                signals.request("a pause", ending.status)
            elif row["state"] == "failed":
                Console(True).say(f"{trial.name} failed: {row['reason']} (see {store.failure(trial.number)})")
            else:
                score = "" if row["score"] is None else f": {row['monitor']} {row['score']:.4g}"
                self._console.say(f"{trial.name} {row['state']}{score}")

    def _sum_up(self, rows: list[dict[str, Any]], best: list[str]) -> None:
        name, states = self._store.name, [row["state"] for row in rows]
        if set(states) == {"failed"}:
            raise OnwardError(
                f"every trial failed, the first with {rows[0]['reason']}. To try them again, delete "
                + os.path.join(name, FAILURES)
            )
        words = {"unfinished": "with other workers"}
        counts = ", ".join(f"{states.count(state)} {words.get(state, state)}" for state in sorted(set(states)))
        self._console.say(f"trials: {counts}; results in {os.path.join(name, RESULTS)}")
        if best:
            self._console.say("\n".join(best))
        elif any(row["state"] == "finished" and row["monitor"] is None for row in rows):
            self._console.say("the trials have no score to rank them by; give the trainer validate=Validate(...)")


def _visible_gpus(gpus: Sequence[int | str]) -> list[str]:
    """Names the GPUs. Their numbers count among those that this process sees: under SLURM, the job's own."""
    if isinstance(gpus, str) or not isinstance(gpus, Sequence):
        raise UsageError(f"gpus must be a list of numbers, as in [0, 1], not {gpus!r}")
    count = torch.cuda.device_count() if gpus else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = {str(index): listed.split(",")[index].strip() if listed else str(index) for index in range(count)}
    for gpu in gpus:
        if str(gpu) not in names:
            raise not_among("the GPU", gpu, "those that this process sees", names)
    return [names[str(gpu)] for gpu in gpus]
