"""The three ways in which a start ends: finished, paused or failed."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onward.base.errors import Cause, OnwardError
from onward.compute.distributed.world import PeerError, is_from_peer
from onward.compute.weights import weights_of
from onward.core.core import Core
from onward.core.failure import write_failure
from onward.core.proof import Again
from onward.core.settings import ChangedSettingsError
from onward.resilience.attempt import Hang, ending_of, supervised
from onward.resilience.watchdog import Watched
from onward.runs.events import Ended, Failed, Paused
from onward.runs.layout import failure_folder
from onward.runs.records import Outcome, State


@contextmanager
def guarded(core: Core, *, loader_workers: bool) -> Iterator[None]:
    """Surrounds the steps: watches them for hangs, and after an exception saves what it can and records the failure.

    An exception that only follows from a signal is swallowed, since the run is then to pause.
    """
    watchdog = core.run.watchdog
    watchdog.begin(Watched(core.signals, lambda: core.clock.step, core.checkpointer.wait, _saves_on_failure(core)))
    if loader_workers:
        watchdog.interrupter.defer_worker_deaths()
    if (link := supervised()) is not None:
        core.slot, link.slot.step = link.slot, core.clock.step
    try:
        yield
    except (Again, ChangedSettingsError):  # the proof's, which leave the folder as it was
        raise
    except BaseException as error:
        with suppress(Exception):
            core.take_folder()
        if (hang := _save_finished_steps(core, error)) is not None:
            watchdog.log.ended(hang, core.clock.step, saved=core.saves.saved)
            raise hang from None
        if not _follows_from_signal(core, error):
            _fail(core, error)
            raise
        core.logger.inform(f"{core.signals.reason} was followed by {type(error).__name__}: {error}")


def finish(core: Core, outcome: Outcome) -> str:
    """Records the end of the run, and gives the reason for it."""
    core.note_inexact()
    figures = core.timer.report()
    core.logger.time(Ended(step=core.clock.step, seconds=figures.pop("seconds"), figures=figures))
    core.logger.sync()
    reason = core.consensus.reason or f"reached {core.intervals.until}"
    core.folder.update_info(status=State.FINISHED, reason=reason, result=outcome)
    core.logger.inform(f"finished at step {outcome.step}: {reason}")
    return reason


def pause(core: Core) -> None:
    """Records a pause. The process exits once the run is closed."""
    logger, step, reason, code = core.logger, core.clock.step, str(core.signals.reason), core.signals.code
    logger.console.close_bar()
    core.take_folder()
    core.checkpointer.wait()
    core.folder.update_info(status=State.INTERRUPTED, reason=reason)
    cause = signal.Signals(code - 128).name if code > 128 else Cause.TIME_LIMIT
    figures = core.timer.report()
    logger.time(Paused(step=step, reason=reason, cause=cause, seconds=figures.pop("seconds"), figures=figures))
    where = f"saved at step {step}" if core.saves.saved else "the last checkpoint stands"
    going_on = f": {where}; start it again to go on" if core.run.on_disk else f" at step {step}"
    logger.inform(f"paused by {reason}{going_on}")


def give_up(core: Core, reason: str) -> None:
    """Records a failure whose exception is no longer at hand."""
    core.logger.console.close_bar()
    core.take_folder()
    core.checkpointer.wait()
    core.folder.update_info(status=State.FAILED, reason=reason)
    core.logger.time(Failed(step=core.clock.step, cause=Cause.FAILURE))


def _saves_on_failure(core: Core) -> bool:
    return core.world.size == 1 or core.feeder.loads_together


def _save_finished_steps(core: Core, error: BaseException) -> Hang | None:
    """Saves as for a pause, if the failure has left the run between two steps, as one in loading does.

    Gives the hang that is behind the error, on this process or on another.
    """
    watchdog, signals, saves = core.run.watchdog, core.signals, core.saves
    watchdog.interrupter.disarm()
    hang = error if isinstance(error, Hang) else watchdog.hang
    if error is signals.abandoned:
        signals.abandoned = None
    intact = (core.feeder.intact or saves.failed_between_steps) and signals.abandoned is None
    if not (_saves_on_failure(core) and isinstance(error, Exception | Hang)):
        return hang
    saved_before = saves.saved
    try:
        if is_from_peer(error):
            together = isinstance(error, PeerError) and error.saves
        else:
            together = intact and core.world.ask_to_save(error)
        if not together:
            return hang
        states = core.world.all_gather((intact, hang and (hang.reason, hang.status, hang.seconds)))
        hang = hang or next((Hang(*theirs) for _, theirs in states if theirs), None)
        if all(theirs for theirs, _ in states) and not saves.saved:
            core.timer.restart(core.timer.seconds() - (hang.seconds if hang else 0))  # a hang is no training time
            core.save()
            core.checkpointer.wait()
            if hang is None and saves.saved and core.run.on_disk:
                core.logger.inform(f"the finished steps are saved, up to step {core.clock.step}")
    except Exception as failure:  # the first error is the one that the caller needs
        saves.saved = saved_before
        with suppress(Exception):
            core.logger.note(f"the finished steps could not be saved: {failure}")
    return hang


def _follows_from_signal(core: Core, error: BaseException) -> bool:
    """A signal to the whole job may have killed the workers of a loader that onward cannot shield."""
    foreign = isinstance(error, Exception) and not isinstance(error, OnwardError)
    return foreign and core.signals.urgent() and core.world.size == 1


def _fail(core: Core, error: BaseException) -> None:
    """Records a failure as far as it can: the disk may be the very trouble, and the error must reach the caller."""
    step, folder = core.clock.step, core.run.options.folder
    status = State.FAILED if isinstance(error, Exception) else State.INTERRUPTED
    reason = "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    with suppress(Exception):
        core.folder.update_info(status=status, reason=reason)
        core.logger.note(f"{status} at step {step}: {reason}")
    with suppress(Exception):
        cause = ending_of(error).cause
        core.logger.time(Failed(step=step, cause=Cause.FAILURE if cause is Cause.REFUSAL else cause))
    if isinstance(error, Exception) and folder.path is not None and not is_from_peer(error):
        with suppress(Exception):
            folder.check_owner()
            evidence, model = core.workload.evidence(), core.workload.model
            if evidence or not isinstance(error, OnwardError):  # what onward finds between batches explains itself
                evidence["weights"] = weights_of(model)
                evidence["gradients"] = {name: weight.grad for name, weight in model.named_parameters()}
            write_failure(folder.path / failure_folder(core.world.rank), error, evidence)
