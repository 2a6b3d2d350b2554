"""One call of `fit`, from taking the folder to recording how it ended."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch

from onward.compute.compute import Runtime
from onward.compute.world import current_world
from onward.core.durations import duration
from onward.core.errors import NonFiniteError, OnwardError, StoreError, UsageError
from onward.core.ranking import Best
from onward.core.seeding import derive, preserved_randomness, reseed
from onward.loop import opening, settings
from onward.loop.ending import Result, close_records, final_test, summary
from onward.loop.evaluator import Evaluator
from onward.loop.failing import add_replay_command, keep_evidence
from onward.loop.hook import Hook, Method
from onward.loop.processes import batches_per_step
from onward.loop.run import Run
from onward.loop.signals import Interrupted, Signals, interactive
from onward.loop.tuning import tune
from onward.store.environment import environment
from onward.store.folder import Folder, MemoryFolder, RunFolder
from onward.store.shelf import Saved
from onward.writers.journal import METRICS, Journal, now
from onward.writers.lines import parse_lines
from onward.writers.writer import Writer

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


class ChangedSettingsError(UsageError):
    """A resumed run's settings differ from those that it ran with."""

    def __init__(self, folder: str, changes: list[str], consent: str = "accept_changes=True") -> None:
        self.folder, self.changes = folder, changes
        more = f"; and {len(changes) - 8} more" if len(changes) > 8 else ""
        super().__init__(
            f"the run in {folder} has other settings: {'; '.join(changes[:8])}{more}. "
            f"Use another folder, or pass {consent} to go on with the new values"
        )


@dataclass
class Fitting:
    """The arguments of `fit`. Nothing is written until everything has been checked."""

    trainer: Trainer
    folder: Folder
    writers: Sequence[Writer] = ()
    progress: bool = False
    start_from: opening.Start | None = None
    accept_changes: bool = False
    config: Mapping[str, Any] | None = None
    keep_weights: bool = False

    def fit(self) -> Result:
        signals = Signals()
        self._world = world = current_world()
        self._path = self.folder.path
        if not world.leads and isinstance(self.folder, RunFolder):
            self.folder = MemoryFolder(self.folder.shelf)
        with signals.installed(), ExitStack() as self._stack, world.failing_together():
            signals.share_with(world)
            result = self._fit(signals)
        signals.adopt([signals.heard] if signals.reason is None else [])
        if signals.reason is None or (signals.code == 128 + signal.SIGINT and interactive()):
            return result
        if self._info["status"] == "finished" and signals.code < 128:
            return result  # a job's time limit that came with the end of the run
        raise SystemExit(signals.code)  # the rest of the script must not run on a half-trained model

    def _fit(self, signals: Signals) -> Result:
        run, saved = self._open(signals)
        if saved is not None and self._is_finished(run, saved):
            self._leave_hooks_as_they_ended(run)
            result = self._result(run)
            run.journal.console.say(f"the run in {self.folder.name} is finished: {result.reason}")
            run.journal.console.say(summary(run, result))
            return result
        self._test = None if self.trainer.test is None else run.evaluator(self.trainer._plan(self.trainer.test), "test")
        self._start_hooks(run, saved)
        if saved is None:
            run.state.begin()
        opening.claim_iterators(run)
        self._take_folder(run, saved)
        try:
            if saved is None:
                run.state.commit()
            run.journal.console.start_bar(run.clock.step, opening.planned_steps(run))
            with torch.enable_grad():
                run.train()
            run.journal.console.close_bar()
            run.stream.close()
            if run.ended and run.settled and run.state.complete:
                with suppress(Interrupted):
                    return self._finish(run)
        except BaseException as error:
            # A signal to the whole job may have killed the workers of a loader that onward cannot shield.
            if (
                not signals.urgent()
                or self._world.size > 1
                or isinstance(error, OnwardError)
                or not isinstance(error, Exception)
            ):
                if isinstance(error, NonFiniteError) and error.step and self._path and self._world.size == 1:
                    add_replay_command(error, self.folder.name, self.config)
                self._record_failure(run, error)
                raise
            run.journal.inform(f"{signals.reason} was followed by {type(error).__name__}: {error}")
        return self._pause(run)

    def _open(self, signals: Signals) -> tuple[Run, Saved | None]:
        trainer, folder, stack = self.trainer, self.folder, self._stack
        self._locked = folder.read_info() is not None
        if self._locked:
            stack.enter_context(folder.locked())
        info = folder.read_info()
        saved = folder.shelf.newest() if info else None
        if info and saved is None and any(line["step"] for line in parse_lines(folder.read(METRICS))):
            raise StoreError(f"the run in {folder.name} has lost its checkpoints; put them back, or use another folder")
        seed = trainer.seed if trainer.seed is not None else (info or {}).get("seed", torch.initial_seed())
        info, step, seed = self._world.leaders((info, saved.step if saved else None, seed))
        saved = saved if self._world.leads or step is None else folder.shelf.open(step)
        self._info: dict[str, Any] = info or {}
        stored = self._info if saved else {}  # a run that never saved has nothing to stay true to
        runtime = Runtime(trainer.compute, trainer.model)
        stack.enter_context(runtime.applied())
        stack.enter_context(preserved_randomness(runtime.generators))
        reseed(derive(seed, "start"), runtime.generators)
        journal = Journal(folder, self.writers, self.progress, silent=not self._world.leads)
        stack.callback(journal.close)
        if not any(module.training for module in trainer.model.modules()):
            trainer.model.train()
        horizon = duration(stored.get("horizon", trainer.until))
        run = Run(trainer, runtime, folder, journal, signals, seed, horizon)
        run.stream.batches = batches_per_step(run, stored.get("settings", {}), self.accept_changes)
        self._settings = run.state.settings = trainer._declared.read(settings.settings_of(run, self.config))
        trainer._run, trainer._last_seed = run, seed
        stack.callback(self._let_go, run)
        opening.check_plan(run)
        self._data = opening.data_fingerprints(run)
        self._changes: list[str] = []
        self._changed: dict[str, Any] = {}
        self._hook_states: dict[str, Any] = {}
        if saved is not None:
            self._resume(run, saved)
        elif self.start_from is not None:
            self._hook_states = opening.warm_start(run, self.start_from)
        opening.materialise(run)
        return run, saved

    def _let_go(self, run: Run) -> None:
        trainer = self.trainer
        trainer._run, trainer._clock = None, run.clock
        run.close()
        trainer._declared.left = settings.settings_of(run, self.config)

    def _resume(self, run: Run, saved: Saved) -> None:
        info = self._info
        changes = settings.needing_consent(
            info["settings"], self._settings, duration(info["until"]), self.trainer.until
        )
        self._changes = self._world.leaders(changes)
        loop, hook_states = run.state.own_states(saved)
        processes = saved.about["processes"]
        if processes != self._world.size and (tie := run.stream.tied_to_processes(loop["stream"], processes)):
            self._changes.append(
                f"the number of processes was {processes} and is now {self._world.size}, and each had {tie}"
            )
        if self._changes and not self.accept_changes:
            raise ChangedSettingsError(self.folder.name, self._changes)
        changed = settings.changes(loop["settings"], self._settings)
        run.state.restore(saved, loop, changed, live=self.keep_weights)
        needed = [step for step in saved.about["needs"] if step != saved.step]
        if lost := self._world.leaders(self.folder.shelf.unsound(needed) if self._world.leads else []):
            run.state.forget_damaged(lost)
            run.journal.warn(
                f"the checkpoint of step {lost[0]} is gone or damaged, so it no longer counts as a best or an anchor"
            )
        self._changed = changed
        self._hook_states = hook_states
        opening.compare_data(run, info["data"], self._data)
        for name, state in self._hook_states.items():
            if state and name not in run.hooks.named and not self._changes:
                run.journal.warn(f"the checkpoint has the state of a hook {name!r}, which this trainer lacks")

    def _is_finished(self, run: Run, saved: Saved) -> bool:
        info = self._info
        finished = info["status"] == "finished" and info["result"]["step"] == saved.step
        untested = finished and self.trainer.test is not None and info["result"]["test"] is None
        return bool(finished and run.ended and not self._changes and not untested)

    def _leave_hooks_as_they_ended(self, run: Run) -> None:
        """The rest of the script must find what it found the first time: annealed values, and its hooks' states."""
        for method in run.hooks.methods:
            method.seek(self.trainer, run.clock)
        own = {name: hook for name, hook in run.hooks.named.items() if not isinstance(hook, Method)}
        stateful = {name: hook for name, hook in own.items() if name in self._hook_states}
        self._start(stateful.values())
        run.hooks.load_state_dict({name: self._hook_states[name] for name in stateful})

    def _start(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            getattr(hook, "start", lambda _: None)(self.trainer)
            self._stack.callback(getattr(hook, "close", lambda _: None), self.trainer)

    def _start_hooks(self, run: Run, saved: Saved | None) -> None:
        self._tuning = tune(run, self._info.get("tuning") if saved else None) if self.trainer.compute.tune else None
        if saved is None or self._changes:
            run.validator.rehearse()
        reseed(derive(run.seed, "start"), run.runtime.generators)
        if run.recovery.rollback and run.recovery.anchor is None:
            run.recovery.anchor = run.clock.step
        self._start(run.hooks.all)
        run.hooks.load_state_dict(self._hook_states)
        self._hook_states = {}
        if any(name.startswith("hooks.") for name in self._changed) and not all(h.settled() for h in run.hooks.methods):
            run.validator.ranking.top, run.validator.ranking.misses = [], 0  # a dense best must not beat a new ramp

    def _take_folder(self, run: Run, saved: Saved | None) -> None:
        """The first writes."""
        folder, journal, trainer = self.folder, run.journal, self.trainer
        self._world.gather(None)  # whatever any process refuses is refused before this
        if not self._locked:
            # Beneath all else on the stack, as for a folder that existed: the last to be let go.
            rest = self._stack.pop_all()
            try:
                self._stack.enter_context(folder.locked())
            finally:
                self._stack.push(rest)
            if folder.read("run.json"):  # anything else there is from this run's own hooks
                raise UsageError(f"another trainer has just begun a run in {folder.name}")
        before = self._info if saved else {}
        counts = before.get("parameters") or opening.parameter_counts(run)
        self._info = {
            "status": "running",
            "reason": None,
            "result": None,
            "started": before.get("started", now()),
            "seed": run.seed,
            "until": str(trainer.until),
            "horizon": str(run.clock.horizon),
            "parameters": counts,
            "tuning": self._tuning,
            **environment(run.runtime.device, self._world.size),
            "settings": {
                k: v for k, v in before.get("settings", {}).items() if k.startswith("config.") and not self.config
            }
            | self._settings,
            "data": before.get("data", self._data),
        }
        folder.write_info(self._info)
        if folder.path is not None:
            shutil.rmtree(folder.path / "test", ignore_errors=True)  # the tables of an end that no longer stands
        if self.config is not None:
            folder.write(
                "config.yaml",
                settings.to_yaml(self.config),
            )
        journal.open(saved.step if saved else None, saved.about["metrics_bytes"] if saved else 0)
        if self._world.leads:
            for note in folder.shelf.tidy():
                journal.warn(f"{note}, and the run goes on from step {run.clock.step}")
            folder.shelf.prune()
        self._world.gather(None)  # the others write into the folder only once it is tidy
        opening.check_rates(run)
        run.stopwatch.restart(saved.about["seconds"] if saved else 0.0)
        began = {"event": "resume" if saved else "start", "processes": self._world.size}
        began = {**began, "seconds": round(run.stopwatch.seconds(), 3)}
        journal.time(run.clock.step, began | ({"changes": self._changes} if self._changes else {}))
        if saved is None:
            journal.inform(
                f"training on {run.runtime.device} until {trainer.until}; parameters: "
                f"{counts['trainable']:,} trainable, {counts['frozen']:,} frozen, {counts['non_zero']:,} non-zero"
            )
            if resting := sum(not module.training for module in run.model.modules()):
                journal.inform(f"{resting} of the model's modules are in eval mode, and stay so in training")
            return
        journal.inform(f"resuming {folder.name} from step {saved.step}, until {trainer.until}")
        for change in self._changes:
            journal.inform(f"accepted a change: {change}")
        for group in ("versions", "hardware"):
            for key, old in before[group].items():
                if self._info[group].get(key, old) != old:
                    journal.inform(f"{key} was {old} and is now {self._info[group][key]}, which may change rounding")

    def _finish(self, run: Run) -> Result:
        run.state.saver.close()
        best = close_records(run)
        test: Evaluator | None = self._test
        scores = None if test is None else final_test(run, test, best)
        run.journal.time(run.clock.step, {"event": "end", **run.stopwatch.report()})
        run.journal.sync()
        outcome = {
            "step": run.clock.step,
            "epoch": run.clock.epoch,
            "best": best and asdict(best),
            "test": scores,
        }
        self._record("finished", run.reason or f"reached {self.trainer.until}", result=outcome)
        result = self._result(run)
        run.journal.inform(f"finished at step {result.step}: {result.reason}")
        run.journal.inform(summary(run, result))
        return result

    def _result(self, run: Run) -> Result:
        outcome = self._info["result"]
        best = outcome["best"] and Best(**outcome["best"])
        test = outcome["test"] and {k: float("nan") if v is None else v for k, v in outcome["test"].items()}
        history = self._world.leaders(run.journal.history())
        return Result(outcome["step"], outcome["epoch"], self._info["reason"], best, test, history)

    def _pause(self, run: Run) -> Result:
        run.journal.console.close_bar()
        run.state.saver.wait()
        self._record("interrupted", run.signals.reason)
        run.journal.time(run.clock.step, {"event": "pause", "reason": run.signals.reason, **run.stopwatch.report()})
        where = f"saved at step {run.clock.step}" if run.state.saved else "the last checkpoint stands"
        run.journal.inform(f"paused by {run.signals.reason}: {where}; start it again to go on")
        history = run.journal.history() if interactive() else []
        return Result(run.clock.step, run.clock.epoch, "interrupted", run.validator.ranking.best, None, history)

    def _record(self, status: str, reason: str | None, **more: Any) -> None:
        self._info |= {"status": status, "reason": reason, **more}
        self.folder.write_info(self._info)

    def _record_failure(self, run: Run, error: BaseException) -> None:
        """Best effort: the disk may be the very trouble, and the error must reach the caller unchanged."""
        failed = isinstance(error, Exception)
        reason = f"{type(error).__name__}: {error}"
        with suppress(Exception):
            self._record("failed" if failed else "interrupted", reason)
            run.journal.note(f"{'failed' if failed else 'interrupted'} at step {run.clock.step}: {reason}")
        if isinstance(error, Exception) and self._path is not None:
            with suppress(Exception):
                keep_evidence(run, self._test, error, self._path)
