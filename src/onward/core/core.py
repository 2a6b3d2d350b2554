"""`Core`: a run's clock, batches, logs and checkpoints, from one step to the next."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from onward.base.batch_size import batch_size
from onward.base.clock import Clock, Tally
from onward.base.durations import duration
from onward.base.heartbeat import Phase, during, enter
from onward.base.stateful import Part, ResumeInfo
from onward.checkpoints.checkpointer import Checkpointer, placements_for
from onward.compute.compute import Runtime
from onward.compute.extra_state import extra_state_parts
from onward.compute.signals import Interrupted
from onward.core.consensus import Consensus
from onward.core.environment import conditions
from onward.core.feeding import Feeder
from onward.core.opening import Opened
from onward.core.proof import Proof
from onward.core.restart_check import RestartCheck
from onward.core.saving import Pace, SavePolicy
from onward.core.sketches import Moves
from onward.core.undeclared import LoopParts, UndeclaredState
from onward.core.workload import Intervals, Workload
from onward.data.reader import MicroBatch
from onward.metrics.throughput import Throughput
from onward.metrics.timer import Timer
from onward.resilience.attempt import Slot
from onward.runs.events import Window
from onward.runs.layout import LOOP
from onward.runs.records import CheckpointInfo, Reading, Record, event_record

_LOADING, _STEP = Phase.LOADING, Phase.STEP  # an enum's attributes are slow to look up at every step


@dataclass
class _Settled(Part):
    """Whether all of the current step is done. A checkpoint has False if a pause has cut that short."""

    value: bool = False

    def state_dict(self) -> bool:
        return self.value

    def load_state_dict(self, state: bool, resume: ResumeInfo) -> None:
        self.value = state


@dataclass
class _StoredSettings(Part):
    """The settings that a checkpoint was made with, to tell on resuming which of its values are overruled."""

    values: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        """Does nothing: a resumed run keeps its current settings."""


class Core:
    """Does all that a step needs beside learning. Its `workload` is built with its parts, and attached afterwards.

    Args:
        stop_rules: Whether the workload may end or pause the run.

    Attributes:
        run: The opened folder, with the signals and the seed.
        take_folder: Makes the first writes of this start, unless they are made. They wait for the proof.
        slot: Where a supervisor reads how far the run has come.
    """

    workload: Workload
    undeclared: UndeclaredState
    checkpointer: Checkpointer

    def __init__(
        self,
        run: Opened,
        model: nn.Module,
        runtime: Runtime,
        intervals: Intervals,
        feeder: Feeder,
        timer: Timer,
        *,
        stop_rules: bool = True,
    ) -> None:
        self.run, self.runtime, self.intervals, self.feeder, self.timer = run, runtime, intervals, feeder, timer
        self.world, self.signals, self.folder, self.logger = run.world, run.signals, run.folder, run.logger
        self.clock = Clock(horizon=duration((run.before and run.before.horizon) or intervals.until))
        self.throughput = Throughput(model, runtime.device, self.world)
        self.consensus = Consensus(self.world, self.signals, timer, feeder, stop_rules=stop_rules)
        self.pace = Pace(run, runtime.device, timer)
        self.saves = SavePolicy(intervals, self.consensus, run.checkpoint, self.pace)
        self.proof = Proof(run, conditions(runtime, model), str(intervals.until))
        self.restart_check = RestartCheck(self.logger, self.run.not_exact)
        self.take_folder: Callable[[], None] = lambda: None
        self.settings, self._settled = _StoredSettings({}), _Settled()
        self.slot: Slot | None = None

    def attach(self, workload: Workload, undeclared: UndeclaredState) -> None:
        """Takes over the saving of the workload's state, with that of the core. The names are stored."""
        own = {"settled": self._settled, "reason": self.consensus, "stream": self.feeder, **workload.loop_parts}
        own |= {"settings": self.settings, "non_finite_from_start": workload.non_finite}
        parts = {**workload.parts, LOOP: LoopParts(own, undeclared), **extra_state_parts(workload.model, self.world)}
        placements = placements_for(workload.model, self.runtime)
        self.workload, self.undeclared = workload, undeclared
        workload.ranking.size = self.saves.keep.best
        self.checkpointer = Checkpointer(
            parts, self.folder, self.world, placements, workload.non_finite, self.logger.sync
        )
        self.pace.cost = self.checkpointer.cost
        self.run.closing.callback(self.checkpointer.close)
        self.run.closing.callback(self.feeder.close)

    # How the run stands.

    @property
    def ended(self) -> bool:
        return self.consensus.reason is not None or self.intervals.until.reached(self.clock)

    @property
    def goes_on(self) -> bool:
        """Tells whether to take another step: the run has neither ended nor been asked to pause."""
        return self.signals.reason is None and not self.ended

    @property
    def settled(self) -> bool:
        """Tells whether `settle` has been called for the current step, by this start or an earlier one."""
        return self._settled.value

    # A step, in this order.

    def catch_up(self) -> None:
        """Brings the data to its place, once before the first step."""
        self.timer.lap("other")
        with during(Phase.LOADING):
            self.feeder.catch_up(self.signals)
        self.timer.lap("loading")
        with suppress(Interrupted):
            self.signals.interrupt()  # the other processes may not have had the signal

    def take_batches(self) -> list[MicroBatch]:
        """Begins a step, and gives this process's micro-batches."""
        timer = self.timer
        timer.lap("other")
        enter(_LOADING)
        microbatches = self.feeder.take()
        enter(_STEP)
        timer.lap("loading")
        samples = 0
        for microbatch in microbatches:
            size = batch_size(microbatch.batch)
            timer.samples += size
            samples += size if microbatch.samples is None else microbatch.samples
        self.consensus.begin_step(samples)
        if self.feeder.left_out:
            self.log_left_out(self.clock.step + 1)
        self.saves.begin_step()
        return microbatches

    def next_clock(self, epochs: float) -> Clock:
        """Gives the clock as it will stand after this step, but with the last step's time, tokens and samples."""
        now = self.clock
        return Clock(
            now.step + 1,
            epochs=epochs,
            seconds=now.seconds,
            previous_epochs=now.epochs,
            previous_seconds=now.previous_seconds,
            horizon=now.horizon,
            tokens=now.tokens,
            samples=now.samples,
            previous_tokens=now.previous_tokens,
            previous_samples=now.previous_samples,
        )

    def prove_step(self, reading: Reading, *, whole: bool = True) -> None:
        """Takes the reading of a step for which `proof.due` holds. It may refuse the run, or raise `Again`."""
        self.proof.take_step(reading, whole=whole)
        if not self.proof.waits_for_step:
            self.take_folder()

    def moves(self, trained: Collection[Tensor] = ()) -> Moves:
        """Begins to follow the weights and buffers through a step that is to be read."""
        return Moves(self.workload.model, trained, self.undeclared.tracker.baseline.objects, main=self.world.is_main)

    def count_step(self, after: Clock, paced: Callable[[Tally], Tally] | None = None) -> None:
        """Completes the clock that `next_clock` gave, and makes it the run's. `paced` overrules the step's counts."""
        total = self.consensus.total()
        (total if paced is None else paced(total)).add_to(after)
        after.previous_seconds, after.seconds = after.seconds, self.consensus.seconds()
        self.clock, self._settled.value = after, False
        self.logger.console.advance(after)

    def check_first_step(self) -> None:
        """Checks that the data went on as it would have without the restart, and makes room for the saves to come."""
        digests = self.world.all_gather(self.feeder.first_batch())
        if self.proof.result is None:
            self.restart_check.compare_batches(self.clock.step, digests)
        self.note_inexact()
        self.undeclared.name_losses()
        with self.workload.as_saved():
            self.checkpointer.reserve(self.workload.frozen())

    def settle(self, *, scored: bool = False, among_best: bool = False, needed: bool = False) -> None:
        """Ends a step at the one save point, and saves if that is due.

        Args:
            scored: The step has been scored, which has changed the state even if it was saved already.
            among_best: That score is among those whose checkpoints are kept.
            needed: The workload may come back to this step.
        """
        saves, clock = self.saves, self.clock
        self._settled.value = True
        final = among_best or self.ended or saves.is_wanted_for_good(clock)
        if (saves.is_due(clock) or final or needed) and (scored or not saves.saved):
            self.save(complete=final)
        self.checkpointer.poll()
        if self.slot is not None:
            self.slot.step = clock.step

    # Saving.

    def save(self, *, complete: bool = False) -> None:
        """Saves in the background. With `complete`, the state is first made fit to be scored or shipped."""
        workload, clock = self.workload, self.clock
        if self.signals.abandoned is not None:  # the user's code has swallowed it
            raise self.signals.abandoned
        with during(Phase.SAVING):
            if not workload.fit_to_save():
                return
            self.timer.lap("other")
            if complete and workload.completion is not None:
                try:
                    with during(Phase.HOOK):
                        workload.completion()
                except Interrupted:  # a pause must not wait for that
                    complete = False
            self.take_folder()
            self.note_inexact()
            about = self._facts()
            self.checkpointer.wait()
            with workload.as_saved():
                with self.pace.timing(clock.step):
                    self.checkpointer.save(clock.step, about, workload.frozen())
                self.proof.follow(clock.step, about)
                if complete and self.run.on_disk:
                    self.proof.note_at_rest(self.read_at_rest(workload.splits if self.ended else None))
        self.saves.note_save(complete=complete or workload.completion is None)
        self.timer.lap("saving")

    def read_at_rest(self, splits: Collection[str] | None) -> dict[str, Reading]:
        with during(Phase.EVALUATION):
            return self.workload.read_at_rest(splits)

    def _facts(self) -> CheckpointInfo:
        keep, info = self.saves.keep, self.folder.written
        return CheckpointInfo(
            clock=self.clock,
            seconds=self.timer.seconds(),
            processes=self.world.size,
            metrics_bytes=self.logger.size,
            best=self.workload.ranking.best,
            monitored_average=self.workload.monitored_average,
            needs=[*(info.earlier_best if info else ()), *self.workload.needs()],
            permanent=self.saves.makes_permanent(self.clock),
            keep_best=self.workload.ranking.size,
            keep_every="all" if keep.all else str(keep.every) if keep.every else None,
            early=self.saves.saves_early,
        )

    def save_first(self) -> None:
        """Gives a new run its checkpoint of step 0."""
        if self.run.checkpoint is None:
            self.save()

    def save_last(self) -> bool:
        """Saves a run that has ended or is to pause, and waits for that. Tells whether it is ready to be finished."""
        finished = self.ended and self.settled
        if not self.saves.saved or (finished and not self.saves.complete):
            self.save(complete=finished)
        self.checkpointer.wait()
        return finished and self.saves.complete

    # Logging.

    def log(self, split: str, values: Mapping[str, Any], media: Mapping[str, Any] | None = None) -> None:
        self.logger.write(Record(self.clock.step, self.clock.epoch, split, values, media or {}))

    def event(self, name: str, values: Mapping[str, Any], step: int | None = None) -> None:
        self.logger.write(event_record(step or self.clock.step, self.clock.epoch, name, values))

    def log_left_out(self, step: int | None = None) -> None:
        for split, left_out in self.feeder.left_out:
            self.event("unreadable_sample", {"data": split, **left_out.logged()}, step)
        self.feeder.left_out.clear()

    def log_throughput(self, more: Mapping[str, Any] | None = None) -> None:
        """Ends a log window in timings.jsonl, with any `more` figures."""
        clock, timer = self.clock, self.timer
        timer.samples = sum(self.world.all_gather(timer.samples))
        figures = {**timer.report(), **self.throughput.report(clock, timer.training_seconds), **(more or {})}
        seconds = figures.pop("seconds")
        self.logger.time(
            Window(step=clock.step, seconds=seconds, figures=figures, tokens=clock.tokens, samples=clock.samples)
        )

    def note_inexact(self) -> None:
        """Records what any process has met that cannot be repeated bit for bit, and names each reason once."""
        own = [*self.runtime.inexact, *self.run.lost, *self.run.inexact]
        for reason in dict.fromkeys(reason for reasons in self.world.all_gather(own) for reason in reasons):
            self.run.not_exact(reason)
