"""A sweep's folder, which its workers share.

Every lock becomes free when its process dies, and every change is one line of Optuna's journal or
one atomic file. A trial that has not ended, and whose lock is free, is there for any worker to take.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from onward.base.errors import StoreError, UsageError
from onward.base.secrets import MASK, masked_settings
from onward.runs.atomic import write_text, writing
from onward.runs.folder import RunFolder
from onward.runs.formats import upgraded_sweep_plan, without_own_modules
from onward.runs.layout import INFO
from onward.runs.locate import open_run
from onward.runs.lock import Lock
from onward.runs.log_file import drop_torn_line
from onward.runs.outputs import refuse_checkpoint
from onward.runs.storage import Disk
from onward.tools.results import csv_lines
from onward.tools.sweep.results import Outcome, Trial, by_combination, of_finished_run, rows_of, trial_name
from onward.tools.sweep.search import Axes, is_below_median, propose, split_axes
from onward.writers.tables import write_csv

_JOURNAL, RESULTS, FAILURES = "optuna.log", "results.csv", "failures"
_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


def _as_now(values: Mapping[str, Any]) -> Any:
    return without_own_modules(masked_settings(values))


def _upgraded(stored: FrozenTrial) -> FrozenTrial:
    """Copies a trial, with onward's own classes named and secrets masked as a space now does it."""
    record = copy(stored)
    record.params, record.user_attrs = _as_now(stored.params), _as_now(stored.user_attrs)
    record.distributions = {
        name: CategoricalDistribution(_as_now({name: list(axis.choices)})[name])
        if isinstance(axis, CategoricalDistribution)
        else axis
        for name, axis in stored.distributions.items()
    }
    return record


class SweepStore:
    """The trials of a sweep. All but the constructor, `failure` and `is_weak` are for use within `locked`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Disk(path)
        self.name, self.path = self._folder.name, self._folder.path
        refuse_checkpoint(path)
        with writing(self.name):
            self.path.mkdir(parents=True, exist_ok=True)
            foreign = [name for name in (INFO, RESULTS, trial_name(0)) if (self.path / name).exists()]
            if foreign and not (self.path / _JOURNAL).exists():
                raise StoreError(f"{self.name} holds {foreign[0]} but no sweep; choose a new or empty folder")
            for name in (".locks", FAILURES):
                (self.path / name).mkdir(exist_ok=True)
        self._lock = Lock(self.path / ".locks" / "sweep")
        self._claims: dict[int, Lock] = {}
        with self.locked():
            # Optuna's own lock is a file that outlives a kill.
            backend = JournalFileBackend(str(self.path / _JOURNAL), cast(Any, self._lock))
            try:
                self._storage = JournalStorage(backend)
            except (ValueError, KeyError, RecursionError) as error:
                raise StoreError(f"{self.path / _JOURNAL} is damaged ({error}); its trials are still runs") from None
            opening = optuna.load_study if self._storage.get_all_studies() else optuna.create_study
            self._study: optuna.Study = opening(storage=self._storage, study_name="sweep")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self.name), self._lock.held():
            with self._folder.open_log(_JOURNAL) as journal:
                drop_torn_line(journal)
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            try:
                yield
            finally:
                optuna.logging.set_verbosity(verbosity)

    def agree(self, plan: Mapping[str, Any]) -> None:
        """Stores what defines the sweep, or refuses what differs from that."""
        before = self._study.user_attrs.get("plan")
        if before is None:
            self._study.set_user_attr("plan", plan)
            return
        before = upgraded_sweep_plan(masked_settings(before), plan)
        pairs = {name: (before.get(name), plan.get(name)) for name in {**before, **plan}}
        if changed := [name for name, (old, new) in pairs.items() if old != new and MASK not in (old, new)]:
            told = [
                f"{name} was {before.get(name, 'unset')!s:.100} and is now {plan.get(name, 'unset')!s:.100}"
                for name in changed[:4]
            ]
            raise UsageError(
                f"the sweep in {self.name} has other settings: {'; '.join(told)}. Its trials would not be "
                "comparable; use another folder"
            )

    def _records(self) -> list[FrozenTrial]:
        return list(map(_upgraded, self._study.get_trials(deepcopy=False)))

    def failure(self, number: int) -> Path:
        """Gives the file that keeps a failed trial from being tried again. Its first line is the reason."""
        return self.path / FAILURES / f"{trial_name(number)}.txt"

    def trials(self) -> list[Trial]:
        """Lists the trials, and tells the study of those that have ended since it last heard, whoever ran them.

        A failed one stays open, since it may be tried again.
        """
        trials = []
        for record in self._records():
            notes, outcome = record.user_attrs, self._outcome(record)
            if record.state == TrialState.RUNNING and outcome.state in _STATES:
                self._storage.set_trial_user_attr(record._trial_id, "outcome", asdict(outcome))
                value = outcome.cost if outcome.state == "finished" else None
                self._study.tell(record.number, value, _STATES[outcome.state])
            combination, fold = (
                {name: record.params[name] for name in names} for names in split_axes(record.distributions)
            )
            trials.append(Trial(record.number, notes["seed"], combination, fold, notes["values"], outcome))
        return trials

    def _outcome(self, record: FrozenTrial) -> Outcome:
        if "outcome" in record.user_attrs:  # it stands even if the folder is deleted, or the run extended
            return Outcome(**record.user_attrs["outcome"])
        try:
            info = open_run(self.path / trial_name(record.number)).info()
        except StoreError:  # its own `fit` will say so, and the others go on
            info = None
        if info and info.outcome:
            return of_finished_run(info, info.outcome)
        try:
            told = self.failure(record.number).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return Outcome("unfinished")
        return Outcome("failed", told.partition("\n")[0])

    def take(
        self,
        search: str,
        axes: Axes,
        combinations: int,
        seeds: Sequence[int],
        values_of: Callable[[dict[str, Any], int], dict[str, Any]],
    ) -> Trial | None:
        """Claims an unfinished trial that nobody runs, or else a new one. None if there is neither."""
        trials = self.trials()
        for trial in trials:
            if trial.outcome.state == "unfinished" and self._claim(trial.number):
                return trial
        if (wanted := next(self._missing(trials, search, axes, combinations, seeds), None)) is None:
            return None
        params, seed = wanted
        notes = {"seed": seed, "values": values_of(params, seed)}
        record = create_trial(state=TrialState.RUNNING, params=params, distributions=dict(axes), user_attrs=notes)
        self._study.add_trial(record)
        return self.take(search, axes, combinations, seeds, values_of)

    def _missing(
        self, trials: Sequence[Trial], search: str, axes: Axes, combinations: int, seeds: Sequence[int]
    ) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields the parameters and the seed of each trial that has not begun, up to those of one new combination."""
        (searched, folds), groups = split_axes(axes), by_combination(trials)
        for group in [*groups, []][:combinations]:
            if group:
                combination = group[0].combination
            else:
                records = self._records()
                earlier = [[records[trial.number] for trial in begun] for begun in groups]
                combination = propose(search, searched, seeds[0], earlier)
            for *values, seed in itertools.product(*folds.values(), seeds):
                fold = dict(zip(folds, values, strict=True))
                if not any((trial.fold, trial.seed) == (fold, seed) for trial in group):
                    yield combination | fold, seed

    def _claim(self, number: int) -> bool:
        if number in self._claims:
            return False
        claim = Lock(self.path / ".locks" / trial_name(number), thread_local=False)
        try:
            claim.acquire(timeout=0)
            if (path := self.path / trial_name(number)).is_dir():
                with RunFolder(Disk(path)).held():  # `onward resume` may be at work in it
                    pass
        except (TimeoutError, StoreError):
            claim.release()
            return False
        self._claims[number] = claim
        return True

    def release(self, number: int, failure: str | None) -> None:
        try:
            if failure is not None:
                write_text(self.failure(number), failure)
        finally:
            self._claims.pop(number).release()

    def publish(self) -> list[dict[str, Any]]:
        """Writes results.csv, and gives its rows."""
        if rows := rows_of(self.trials()):
            write_csv(self.path / RESULTS, csv_lines(rows))
        return rows

    def is_weak(self, number: int, validation: int, cost: float) -> bool:
        """Notes a trial's score at its n-th validation, and judges it by the median rule."""
        with self.locked():
            record = (records := self._records())[number]
            self._storage.set_trial_intermediate_value(record._trial_id, validation, cost)
            # A resumed trial may have got further before it was killed.
            earlier = {at: value for at, value in record.intermediate_values.items() if at < validation}
            record.intermediate_values = earlier | {validation: cost}
            return is_below_median(record, records)
