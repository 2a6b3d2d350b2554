"""One call of `fit`, and the three ways in which it ends: finished, paused or failed."""

from __future__ import annotations

import signal
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch

from onward.compute.signals import Interrupted, interactive
from onward.core.errors import NonFiniteError, OnwardError
from onward.core.ranking import Best
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.scoring import plan_for
from onward.loop.checks import planned_steps
from onward.loop.ending import Result, close_records, final_test, summary
from onward.loop.failing import add_replay_command, keep_evidence
from onward.loop.loop import Run
from onward.loop.start import Opening, Request, opened
from onward.store.run_info import RunInfo

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


def fit(trainer: Trainer, request: Request) -> Result:
    with opened(trainer, request) as opening:
        result = _recall(opening) if opening.finished else _train(opening, request)
    signals = opening.run.signals
    signals.adopt([signals.heard] if signals.reason is None else [])
    if signals.reason is None or (signals.code == 128 + signal.SIGINT and interactive()):
        return result
    if opening.info.now["status"] == "finished" and signals.code < 128:
        return result  # a job's time limit that came with the end of the run
    raise SystemExit(signals.code)  # the rest of the script must not run on a half-trained model


def _train(opening: Opening, request: Request) -> Result:
    run, info, trainer = opening.run, opening.info, opening.run.trainer
    test = None if trainer.test is None else run.evaluator(plan_for(trainer, trainer.test), "test")
    opening.begin()
    try:
        if opening.saved is None:
            run.state.commit()
        run.logger.console.start_bar(run.clock.step, planned_steps(run))
        with torch.enable_grad():
            run.train()
        run.logger.console.close_bar()
        run.stream.close()
        if run.ended and run.settled and run.state.complete:
            with suppress(Interrupted):
                return _finish(run, info, test)
    except BaseException as error:
        if not _follows_from_signal(run, error):
            _fail(run, info, test, request, error)
            raise
        run.logger.inform(f"{run.signals.reason} was followed by {type(error).__name__}: {error}")
    return _pause(run, info)


def _follows_from_signal(run: Run, error: BaseException) -> bool:
    """A signal to the whole job may have killed the workers of a loader that onward cannot shield."""
    foreign = isinstance(error, Exception) and not isinstance(error, OnwardError)
    return foreign and run.signals.urgent() and run.world.size == 1


def _finish(run: Run, info: RunInfo, test: Evaluator | None) -> Result:
    run.state.saver.close()
    best = close_records(run)
    scores, tables = (None, []) if test is None else final_test(run, test, best)
    run.logger.time(run.clock.step, {"event": "end", **run.timer.report()})
    run.logger.sync()
    outcome = {"step": run.clock.step, "epoch": run.clock.epoch, "best": best and asdict(best), "test": scores}
    info.record("finished", run.reason or f"reached {run.trainer.until}", result=outcome | {"tables": tables})
    result = _result(run, info)
    logged = (name for line in result.history if line["split"].startswith("train") for name in line)
    if result.step and not any(name.rpartition("/")[2] == "loss" for name in logged):
        run.logger.warn("no batch gave a loss to learn from: each had a count of 0, or was skipped")
    run.logger.inform(f"finished at step {result.step}: {result.reason}")
    run.logger.inform(summary(run, result, tables))
    return result


def _recall(opening: Opening) -> Result:
    """A finished run that is started again changes nothing."""
    run, info = opening.run, opening.info
    opening.leave_hooks_as_they_ended()
    result = _result(run, info)
    run.logger.console.say(f"the run in {info.name} is finished: {result.reason}")
    run.logger.console.say(summary(run, result, info.now["result"].get("tables", [])))
    return result


def _result(run: Run, info: RunInfo) -> Result:
    outcome = info.now["result"]
    best = outcome["best"] and Best(**outcome["best"])
    test = outcome["test"] and {name: float("nan") if v is None else v for name, v in outcome["test"].items()}
    history = run.world.broadcast(run.logger.history())
    return Result(outcome["step"], outcome["epoch"], info.now["reason"], best, test, history)


def _pause(run: Run, info: RunInfo) -> Result:
    reason = run.signals.reason
    run.logger.console.close_bar()
    run.state.saver.wait()
    info.record("interrupted", reason)
    run.logger.time(run.clock.step, {"event": "pause", "reason": reason, **run.timer.report()})
    where = f"saved at step {run.clock.step}" if run.state.saved else "the last checkpoint stands"
    run.logger.inform(f"paused by {reason}: {where}; start it again to go on")
    history = run.logger.history() if interactive() else []
    return Result(run.clock.step, run.clock.epoch, "interrupted", run.validator.ranking.best, None, history)


def _fail(run: Run, info: RunInfo, test: Evaluator | None, request: Request, error: BaseException) -> None:
    """Best effort: the disk may be the very trouble, and the error must reach the caller."""
    folder = request.folder.path
    if isinstance(error, NonFiniteError) and error.step and folder is not None and run.world.size == 1:
        add_replay_command(error, info.name, request.config)
    status, reason = "failed" if isinstance(error, Exception) else "interrupted", f"{type(error).__name__}: {error}"
    with suppress(Exception):
        info.record(status, reason)
        run.logger.note(f"{status} at step {run.clock.step}: {reason}")
    if isinstance(error, Exception) and folder is not None:
        with suppress(Exception):
            keep_evidence(run, test, error, folder)
