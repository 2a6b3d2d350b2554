"""One call of `fit`, and the three ways in which it ends: finished, paused or failed."""

import shlex
import signal
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from onward.base.errors import Cause, NonFiniteError, OnwardError
from onward.base.ranking import Best
from onward.compute.compute import timeout_seconds
from onward.compute.distributed.world import PeerError, current_world, is_from_peer
from onward.compute.signals import Interrupted, interactive
from onward.compute.weights import weights_of
from onward.evaluation.evaluator import Evaluator
from onward.loop.checks import planned_length
from onward.loop.ending import Result, close_records, final_test, summary
from onward.loop.experiment import Experiment, plan_for
from onward.loop.loop import Loop
from onward.loop.run import Run
from onward.loop.start import FitOptions, Startup, opened
from onward.loop.state import TrainerState
from onward.resilience.attempt import Hang, ask_for_requeue, ending_of, supervised
from onward.resilience.watchdog import Watchdog, Watched
from onward.store.failure import write_failure
from onward.store.remote.folder import MirroredFolder
from onward.store.restarts import FAILURE
from onward.store.run_info import RunInfo


def _take_all_steps(loop: Loop) -> None:
    if (link := supervised()) is None:
        deque(loop.stages(), maxlen=0)
        return
    link.slot.step = loop.clock.step
    for clock in loop.steps():
        link.slot.step = clock.step


def fit(
    experiment: Experiment, state: TrainerState, options: FitOptions, drive: Callable[[Loop], None] = _take_all_steps
) -> Result:
    """`drive` takes the steps."""
    timeout = timeout_seconds(experiment.compute.timeout)
    watchdog = Watchdog(timeout, experiment.model, options.folder)
    try:
        with watchdog.running():
            watchdog.share_with(current_world())
            with opened(experiment, state, options) as startup:
                try:
                    result = _recall(startup) if startup.finished else _train(startup, options, drive, watchdog)
                finally:
                    watchdog.closing()
                if isinstance(options.folder, MirroredFolder):
                    options.folder.wait_for_upload()
                    startup.loop.run.world.barrier()  # a launcher would end the main process soon after any other
    except Hang as hang:
        ask_for_requeue(hang.status)
        raise
    signals = startup.loop.run.signals
    if signals.reason is None:
        signals.adopt([signals.heard])
    if signals.reason is None or (signals.code == 128 + signal.SIGINT and interactive()):
        return result
    if startup.info.now["status"] == "finished" and signals.code < 128:
        return result  # a job's time limit that came with the end of the run
    ask_for_requeue(signals.code)
    raise SystemExit(signals.code)  # the rest of the script must not run on a half-trained model


def _train(startup: Startup, options: FitOptions, drive: Callable[[Loop], None], watchdog: Watchdog) -> Result:
    loop, run, info = startup.loop, startup.loop.run, startup.info
    test_data = run.experiment.test
    test = None if test_data is None else run.evaluator(plan_for(run.experiment, test_data), "test")
    startup.begin()
    _watch(loop, info, watchdog)
    try:
        startup.save_first()
        run.logger.console.start_bar(loop.clock, planned_length(run))
        with torch.enable_grad():
            drive(loop)
            loop.save_last()
        run.logger.console.close_bar()
        run.stream.close()
        if loop.ended and run.settled.value and loop.complete:
            with suppress(Interrupted):
                return _finish(loop, info, test)
    except BaseException as error:
        if (hang := _save_finished_steps(loop, watchdog, error)) is not None:
            watchdog.log.ended(hang, loop.clock.step, saved=loop.saved)
            raise hang from None
        if not _follows_from_signal(run, error):
            _fail(loop, info, test, options, error)
            raise
        run.logger.inform(f"{run.signals.reason} was followed by {type(error).__name__}: {error}")
    return _pause(loop, info)


def _watch(loop: Loop, info: RunInfo, watchdog: Watchdog) -> None:
    run = loop.run
    watchdog.log.open(run.logger, info)
    watchdog.begin(Watched(run.signals, lambda: loop.clock.step, run.checkpointer.wait, _saves_on_failure(run)))
    if any(getattr(reader.feed.data, "num_workers", 0) for reader in (*run.stream.readers, *run.validator.readers())):
        watchdog.interrupter.defer_worker_deaths()


def _saves_on_failure(run: Run) -> bool:
    return run.world.size == 1 or run.stream.loads_together


def _save_finished_steps(loop: Loop, watchdog: Watchdog, error: BaseException) -> Hang | None:
    """A failure in loading or in validation leaves the run between two steps, where it is saved as for a pause.

    Gives the hang that is behind the error, on this process or on another.
    """
    run = loop.run
    watchdog.interrupter.disarm()
    hang = error if isinstance(error, Hang) else watchdog.hang
    if error is run.signals.abandoned:
        run.signals.abandoned = None
    intact = (run.stream.intact or loop.validation_failed) and run.signals.abandoned is None
    if not (_saves_on_failure(run) and isinstance(error, Exception | Hang)):
        return hang
    saved_before = loop.saved
    try:
        if is_from_peer(error):
            together = isinstance(error, PeerError) and error.saves
        else:
            together = intact and run.world.ask_to_save(error)
        if not together:
            return hang
        states = run.world.all_gather((intact, hang and (hang.reason, hang.status, hang.seconds)))
        hang = hang or next((Hang(*theirs) for _, theirs in states if theirs), None)
        if all(each for each, _ in states) and not loop.saved:
            run.timer.restart(run.timer.seconds() - (hang.seconds if hang else 0))  # a hang is no training time
            loop.save()
            run.checkpointer.wait()
            if hang is None and loop.saved:
                run.logger.inform(f"the finished steps are saved, up to step {loop.clock.step}")
    except Exception as failure:  # the first error is the one that the caller needs
        loop.saved = saved_before
        with suppress(Exception):
            run.logger.note(f"the finished steps could not be saved: {failure}")
    return hang


def _follows_from_signal(run: Run, error: BaseException) -> bool:
    """A signal to the whole job may have killed the workers of a loader that onward cannot shield."""
    foreign = isinstance(error, Exception) and not isinstance(error, OnwardError)
    return foreign and run.signals.urgent() and run.world.size == 1


def _finish(loop: Loop, info: RunInfo, test: Evaluator | None) -> Result:
    run, clock = loop.run, loop.clock
    run.checkpointer.close()
    best = close_records(loop)
    scores, tables = (None, []) if test is None else final_test(loop, test, best)
    run.logger.time(clock.step, {"event": "end", **run.timer.report()})
    run.logger.sync()
    outcome = {"step": clock.step, "epoch": clock.epoch, "best": best and asdict(best), "test": scores}
    reason = run.consensus.reason or f"reached {run.experiment.until}"
    info.record("finished", reason, result=outcome | {"tables": tables})
    history = run.logger.history(run.world)
    result = _result(info, history)
    logged = (name for line in history if str(line.get("split")).startswith("train") for name in line)
    manual = any(each.manual for each in run.experiment.objectives.values())
    if result.step and not manual and not any(name.rpartition("/")[2] == "loss" for name in logged):
        run.logger.warn("no batch gave a loss to learn from: each had a count of 0, or was skipped")
    run.logger.inform(f"finished at step {result.step}: {result.reason}")
    run.logger.inform(summary(result, run.validator.monitor, run.folder.name, tables))
    return result


def _recall(startup: Startup) -> Result:
    """A finished run that is started again changes nothing."""
    run, info = startup.loop.run, startup.info
    run.logger.describe(info)
    startup.leave_hooks_as_they_ended()
    result, tables = _result(info, run.logger.history(run.world)), info.now["result"].get("tables", [])
    run.logger.console.say(f"the run in {info.name} is finished: {result.reason}")
    run.logger.console.say(summary(result, run.validator.monitor, run.folder.name, tables))
    return result


def _result(info: RunInfo, history: Any) -> Result:
    """`Result` turns the copy of the log into a list."""
    outcome = info.now["result"]
    best = outcome["best"] and Best(**outcome["best"])
    test = outcome["test"] and {name: float("nan") if v is None else v for name, v in outcome["test"].items()}
    return Result(outcome["step"], outcome["epoch"], info.now["reason"], best, test, history)


def _pause(loop: Loop, info: RunInfo) -> Result:
    run, clock = loop.run, loop.clock
    reason = run.signals.reason
    run.logger.console.close_bar()
    run.checkpointer.wait()
    info.record("interrupted", reason)
    run.logger.time(clock.step, {"event": "pause", "reason": reason, **run.timer.report()})
    where = f"saved at step {clock.step}" if loop.saved else "the last checkpoint stands"
    run.logger.inform(f"paused by {reason}: {where}; start it again to go on")
    history: Any = run.logger.history() if interactive() else []
    return Result(clock.step, clock.epoch, "interrupted", run.validator.ranking.best, None, history)


def _fail(loop: Loop, info: RunInfo, test: Evaluator | None, options: FitOptions, error: BaseException) -> None:
    """Best effort: the disk may be the very trouble, and the error must reach the caller."""
    run, folder = loop.run, options.folder.path
    if isinstance(error, NonFiniteError) and error.step and folder is not None and run.world.size == 1:
        _add_replay_command(error, info.name, options.config)
    status = "failed" if isinstance(error, Exception) else "interrupted"
    reason = "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    with suppress(Exception):
        info.record(status, reason)
        run.logger.note(f"{status} at step {loop.clock.step}: {reason}")
    with suppress(Exception):
        cause = ending_of(error).cause
        run.logger.time(loop.clock.step, {"event": FAILURE, "cause": FAILURE if cause is Cause.REFUSAL else cause})
    if isinstance(error, Exception) and folder is not None and not is_from_peer(error):
        with suppress(Exception):
            options.folder.check_owner()
            _keep_evidence(run, test, error, folder)


def _add_replay_command(error: NonFiniteError, folder: str, config: Mapping[str, Any] | None) -> None:
    if config and "recipe" in config:
        command = f"onward replay {shlex.quote(folder)} --step {error.step} --out replay-{error.step} --debug"
    else:
        command = f"print(onward.replay({folder!r}, {error.step}, trainer=trainer, debug=True))"
    error.args = (f"{error}. To find the cause: {command}",)


def _keep_evidence(run: Run, test: Evaluator | None, error: Exception, folder: Path) -> None:
    """The traceback; and unless onward has found the fault itself, between batches, the weights and gradients."""
    evaluators = [each.evaluator for each in run.validator.validations] + ([test] if test else [])
    evidence: dict[str, Any] = {}
    for some in (*(each.evidence for each in run.train_steps), *(each.evidence for each in evaluators)):
        evidence |= some
    if evidence or not isinstance(error, OnwardError):
        evidence["weights"] = weights_of(run.model)
        evidence["gradients"] = {name: each.grad for name, each in run.model.named_parameters()}
    write_failure(folder / ("failure" if run.world.is_main else f"failure-rank-{run.world.rank}"), error, evidence)
