"""Does the core's work for a loop of the user's own, at each place that the loop comes to."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from onward.base.clock import Clock
from onward.base.digest import digest
from onward.base.durations import Duration, Steps
from onward.base.errors import listed
from onward.base.keep import Keep
from onward.base.meters import MOST_PENDING
from onward.base.ranking import Best
from onward.base.seeding import seeding_apart
from onward.base.stateful import Part, ResumeInfo
from onward.compute.compute import Compute, Runtime
from onward.compute.signals import interactive
from onward.core import ending, start
from onward.core.core import Core
from onward.core.declared import declared_for
from onward.core.environment import computes_alike
from onward.core.identity import Identity, is_edited, structure_of
from onward.core.opening import Opened
from onward.core.proof import Again
from onward.core.settings import ChangedSettingsError, Setting, config_settings
from onward.core.undeclared import UndeclaredState
from onward.metrics.timer import Timer
from onward.metrics.training_log import TrainingLog
from onward.metrics.window import Window
from onward.objects.changes import Changes
from onward.own_loop import variables
from onward.own_loop.entries import Entries
from onward.own_loop.logbook import Line, Logbook, Monitor, line_of
from onward.own_loop.passes import Data, Passes
from onward.own_loop.reading import StepReader, have_other_rates, shows_nothing
from onward.own_loop.state import State
from onward.own_loop.updates import Updates
from onward.runs.checkpoint import Checkpoint
from onward.runs.records import LOOP_SETTING, Change, Reading, Record

# The number of a loop in the `with` block and its turn; within an epoch, then the same of the loop inside it.
Place = tuple[int, ...]

_TRAIN = "train"
_TIMINGS_EVERY = 0.2  # seconds at least, or writing them would slow a tiny model
_IDLE_TIMINGS_EVERY = 10  # the same, for a line with no values


class Paused(BaseException):
    """Leaves the user's loop. It is no Exception, so that no `except Exception` holds it up."""


@dataclass
class Plan:
    """`Run`'s arguments, as far as they are not the core's `Options`. `until` is the limit of the first loop."""

    entries: Entries
    monitor: Monitor
    compute: Compute
    log_every: Duration
    save_every: Duration | None
    keep: Keep
    until: Duration


class Course(Part):
    """Where the loop stands.

    Attributes:
        between: Whether that is after the end of a loop, so that anything may come next.
        left_at: The turn that would have followed in an outermost loop which `break` has ended.
        is_steady: Whether the loop that has ended had several epochs, which show if it keeps to the same data.
        epochs: How many are complete, over all loops.
        marks: The digests of the loop's variables that the loaded checkpoint has.
        recounted: The variables that had counted the steps up to some restart, and began anew there.
        offsets: How far each `enumerate` around the innermost loop is from that loop's turn, once that is known.
    """

    def __init__(self) -> None:
        self.place: Place = (0,)
        self.between = self.is_steady = False
        self.left_at: Place | None = None
        self.epochs = 0
        self.offsets: list[int] | None = None
        self.marks: dict[str, str] = {}
        self.recounted: list[str] = []

    def find_offsets(self) -> list[int]:
        if self.offsets is None:
            self.offsets = [count - self.place[-1] for count in variables.counts()]
        return self.offsets

    def state_dict(self) -> dict[str, Any]:
        within = not self.between and len(self.place) > 1 and self.place[-1] > 0
        marks = {} if self.between else variables.loop_variables()
        return vars(self) | {"offsets": self.find_offsets() if within else None, "marks": marks}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        vars(self).update(state)


class _Core(Core):
    """Only the loop knows when it is over. It may ask for a batch in inference mode, whose tensors cannot be reused."""

    over = False
    saved_step = 0  # the latest that this start has saved

    @property
    def ended(self) -> bool:
        return self.over

    def save(self, *, complete: bool = False) -> None:
        with torch.inference_mode(False):
            super().save(complete=complete)
        self.saved_step = self.clock.step


class Session:
    """One start of a run, from its first loop on.

    A resumed run is loaded at once, for the code that runs again on the way to the checkpoint's place, and once more
    at that place, which undoes that code. Only then is the start proved, and anything written.

    Args:
        guard: Surrounds the user's code, and is given the core's guard once the run begins.

    Attributes:
        target: The checkpoint's place, until the loop has come to it.
        pausing: Whether the pause is recorded, and the loop only takes one more step for the next start's proof.
        wants_save: Whether this process has asked for a checkpoint, and the others do not know yet.
        suspects: The loop's variables that are not as they were at the checkpoint.
        is_extended: Whether this is the first epoch that a higher limit adds, whose loaders are to be the old ones.
        undecided: Whether an epoch has begun no loop yet, and so may turn out to be a step itself.
        after: The clock as it will stand after the step that is under way, or None between steps.
    """

    def __init__(self, run: Opened, plan: Plan, guard: ExitStack) -> None:
        self.run, self.plan, self._guard = run, plan, guard
        model, closing = plan.entries.together, run.closing
        runtime = Runtime(plan.compute, model, placed=plan.entries.tensors())
        closing.enter_context(runtime.applied())
        closing.enter_context(seeding_apart(run.world.rank, run.world.all_gather))
        self.course, self.logbook = Course(), Logbook(plan.monitor, plan.keep.best)
        self._log = TrainingLog(model, {}, runtime, run.seed)
        self.state = State(plan.entries, self.logbook, run.world, {"course": self.course, "windows": self._log})
        scope = self.state.scope()
        self.passes = Passes(run, scope)
        self.core = core = _Core(run, model, runtime, plan, self.passes, Timer())
        core.attach(self.state, UndeclaredState(scope, run.world.rank, run.lost, run.logger.warn))
        self._updates = Updates(plan.entries)
        closing.enter_context(self._updates.watching())

        self.target: Place | None = None
        self.after: Clock | None = None
        self.pausing = self.running = self.wants_save = False
        self.undecided = self.is_extended = False
        self._is_loaded = self._has_stepped = self._is_shared = self._is_due = False
        self._window: Window | None = None
        self._weight, self._timed_at = 1, -math.inf
        self._reader: StepReader | None = None
        self._stands: Checkpoint | None = run.checkpoint  # what the step that proves this start begins from
        self._can_go_back = True  # to that
        self._arrived_at: Place | None = None
        self._undeclared = Changes()
        self.suspects: list[str] = []
        self._counters: dict[str, int] = {}  # what may have counted the steps, as it stands before the first one
        self._load()

    @property
    def step(self) -> int:
        return self.core.clock.step + (self.after is not None and self._window is None)

    # Coming to the checkpoint's place.

    def _settings(self) -> dict[str, Setting]:
        plan = self.plan
        compared = {"validate.monitor": plan.monitor.name, "validate.mode": plan.monitor.mode, **self.state.settings()}
        compared |= {LOOP_SETTING: type(plan.until).__name__.lower(), "state": plan.entries.names}
        return {
            **config_settings(self.run.options.config, plan.until),
            "seed": Setting(self.run.seed),
            **{name: Setting(value) for name, value in compared.items()},
        }

    def _load(self) -> None:
        core, state, before = self.core, self.state, self.run.before
        declared = declared_for(next(iter(self.plan.entries.optimizers.values()), state.model))
        identity = Identity(declared.read(self._settings()), structure=structure_of(state.model))
        self.run.closing.callback(lambda: declared.note_left(self._settings()))
        if (saved := self.run.checkpoint) is not None and saved.about.processes != core.world.size:
            text = f"the number of processes was {saved.about.processes} and is now {core.world.size}"
            identity.changes.append(Change("processes", text))
        with torch.inference_mode(False):
            self._restored = start.restore(core, identity)
        state.flags.start()
        core.undeclared.restore()
        if self._restored.resumed is None or before is None:
            return
        self._undeclared = core.undeclared.tracker.take(copies=True)
        self.target, self._is_loaded = self.course.place, True
        if self.course.left_at is not None:
            if self.run.accepts_changes and is_edited(before):
                core.proof.require_consent([Change("code", "the script was edited after a break had ended its loop")])
            if core.proof.accepted:  # which may have been a limit that only the loop knows
                self.target = self.course.left_at

    def run_again(self) -> None:
        """Notes that some of the user's code is to run before the checkpoint's place."""
        if self._is_loaded and not self.course.between:
            self.state.drop_later_groups()
        self._is_loaded = False

    def _put_back(self, saved: Checkpoint) -> None:
        core, resumed = self.core, self._restored.resumed
        assert resumed is not None
        self._log.windows.clear()
        self.state.scored.weights = self._reader = self._updates.listener = None
        self.state.reshard()
        if resumed.changed:
            self.state.return_to_built_settings()
        elif not core.proof.accepted:
            self.state.drop_moments()
        if saved is not self.run.checkpoint:
            resumed = replace(resumed, changed={}, same_processes=True)
        with torch.inference_mode(False):
            core.checkpointer.load(saved, resumed)
        self.state.flags.start()
        core.undeclared.tracker.return_to(self._undeclared)
        core.clock = saved.clock(core.clock.horizon)

    def arrive(self, place: Place, *, may_differ: bool = False) -> None:
        """Restores the run, now that the loop has come to the checkpoint's place, or has passed it."""
        assert self.run.checkpoint is not None
        if not self._is_loaded:
            self._put_back(self.run.checkpoint)
        target, self.target = self.target, None
        self.logbook.waiting.clear()
        self._is_shared, self.wants_save = True, False
        if place != target and not (self.course.between or may_differ):
            text = "the loop has taken another way, and has not come to the place of its checkpoint"
            self.core.proof.require_consent([Change("code", text)])
        self._arrived_at = place
        self.is_extended = place == target and self.course.between and self.course.is_steady and not may_differ
        if place == target and self.course.offsets:
            variables.set_counts([offset + place[-1] for offset in self.course.offsets])
        if self.core.clock.step:
            self.suspects = variables.not_restored(self.course.marks)
            self._counters = variables.step_counters(self.course.marks, self.core.clock.step)

    def open_pass(self, slot: int, loader: Any, seed: int, *, resumes: bool) -> Data:
        if not (resumes or self.is_extended):
            return self.passes.open(slot, loader, seed)[0]
        before = self.run.before
        may_round = before is not None and not computes_alike(before, self.core.runtime)
        if resumes:
            data, changes = self.passes.reopen(slot, loader, may_round=may_round)
        else:
            data, changes = self.passes.open(slot, loader, seed, may_round=may_round)
        if not self.running:
            by_rank = self.core.world.all_gather(changes)
            self.core.proof.require_consent(list(dict.fromkeys(change for some in by_rank for change in some)))
        self.core.catch_up()
        return data

    def end_extension(self) -> None:
        if self.is_extended and not self.running:  # the epoch had no step of its own to begin the run
            self._begin()
        self.is_extended = False

    def _begin(self) -> None:
        core = self.core
        start.begin(core, self._restored, parameters=self.state.parameter_counts())
        self.running = True
        if self.suspects:
            core.logger.inform(f"no checkpoint holds these variables, which begin anew: {listed(self.suspects, 8)}")
        self._guard.enter_context(ending.guarded(core, loader_workers=True))
        if self.run.checkpoint is None:
            self._share()
            self._rank()
            self._write_waiting()
        if not core.over:
            core.consensus.reason = None
        core.save_first()

    # Between steps.

    def before_step(self, place: Place) -> None:
        """Is the save point. It is never at the end of a pass, so a resumed loop's body runs before what follows it."""
        core, course = self.core, self.course
        course.place, course.between, course.left_at = place, False, None
        if not self.running:
            self._begin()
        if not self.pausing:
            self._settle()
            if core.signals.reason is not None and self._can_save():
                self._pause()
        if core.proof.due:
            self._begin_reading(place)

    def _can_save(self) -> bool:
        """While FSDP2 accumulates without syncing, it keeps the gradients where no checkpoint reaches them."""
        hidden = self.state.sharded and self.state.optimizers and self._updates.last != self.core.clock.step
        return not hidden or self.core.saves.saved

    def _settle(self, *, needed: bool = False) -> None:
        core = self.core
        if not self._is_shared:
            self._share()
        self._is_shared = False
        if self.logbook.waiting:
            self._write_waiting()
        if self.state.sharded and not needed and not self._can_save():
            self._is_due |= core.saves.is_due(core.clock)
            core.consensus.wants_save |= core.saves.is_wanted_for_good(core.clock)
            return
        among_best = self.logbook.score is not None and self._rank()
        needed, self._is_due = needed or self._is_due, False
        core.settle(scored=among_best, among_best=among_best, needed=needed)

    def _share(self) -> None:
        """Gives all processes the main one's score, and each other's signals and wishes for a checkpoint."""
        scores, wishes = zip(*self.core.consensus.gather((self.logbook.score, self.wants_save)), strict=True)
        self.logbook.score, self.wants_save, self._is_shared = scores[0], False, True
        self._is_due |= any(wishes)

    def _rank(self) -> bool:
        """Gives the score that is waiting to this step. Tells whether that is then among the best."""
        clock, ranking = self.core.clock, self.logbook.ranking
        score, self.logbook.score, among_best = self.logbook.score, None, False
        earlier = [entry.score for entry in ranking.top if entry.step == clock.step]
        if score is not None and all(ranking.better(score, than) for than in earlier):
            ranking.forget([clock.step])
            ranking.add(entry := Best(clock.step, clock.epoch, score))
            among_best = entry in ranking.top
        self.state.keep_scored(among_best=among_best)
        return among_best

    def _pause(self) -> None:
        core = self.core
        core.save_last()
        ending.pause(core)
        self.pausing = True
        if not (core.proof.due and self._has_stepped) or interactive():
            raise Paused

    def allow_pause(self) -> None:
        """Gives up the latest step for a signal. Several processes would have to agree, and may not all come here."""
        core, resumed = self.core, self.run.checkpoint
        if not (self.running and core.signals.urgent() and core.world.size == 1):
            return
        if not self.pausing:
            if self.step > max(core.saved_step, resumed.step if resumed else 0) + 1:
                return
            ending.pause(core)
            self.pausing = True
        raise Paused

    def end_pass(self) -> None:
        self.passes.leave()
        self.core.timer.lap("other")
        self._is_shared = False

    def end_epoch(self) -> None:
        self.course.epochs += 1
        self._is_shared = False
        if self.target is None and (clock := self.core.clock).epochs < self.course.epochs:  # `break` has cut it short
            clock.epochs = float(self.course.epochs)
            if self.plan.log_every.due(clock) and not self.pausing:
                self._flush()

    def end_loop(self, place: Place) -> None:
        """Saves after the last turn of an outermost loop. With a higher limit, the run goes on from here."""
        if self.target is not None:
            self.arrive(place, may_differ=True)
            self.course.between = True
            return
        self.course.place, self.course.between = place, True
        if self.running and not self.pausing:
            self._settle(needed=True)
            self.core.checkpointer.wait()

    # A step.

    def begin_step(self, share: float | None = None) -> Any:
        """Takes the batch, if there is a loader. Any other loop within an epoch tells what `share` of it is done."""
        core, data = self.core, self.passes.current
        try:
            microbatches, batch = core.take_batches(), None
        except BaseException:
            self.course.find_offsets()  # for the save that follows, by when the `enumerate` is gone
            raise
        if data is not None:
            share, batch = data.share, data.as_given(microbatches)
            if self._reader is not None:
                self._reader.batches = [digest(batch)]
        epochs = core.clock.epochs
        self.after = core.next_clock(epochs if share is None else max(epochs, self.course.epochs + share))
        self._updates.step, self._weight = self.after.step, core.consensus.tally.samples or 1
        self.state.scored.weights = None
        self._window = self._log.windows[_TRAIN]
        return batch

    def leave_body(self) -> None:
        """Notes a `break`. Its step is counted later, since an exception looks the same, and may be one process's."""
        self._window = None

    def end_step(self, *, can_repeat: bool = True) -> bool:
        """Counts the step. Gives False if the run has gone back instead, and the step is to be taken once more."""
        core, after, window = self.core, self.after, self._log.windows[_TRAIN]
        assert after is not None
        self.after = self._window = None
        if self._reader is not None and not self._prove(self._reader.reading(), can_repeat=can_repeat):
            return False
        if self.pausing:
            raise Paused
        self._share()
        core.count_step(after)
        window.fresh = False
        if self.logbook.waiting:
            self._write_waiting()
        if window.media:  # written at once, so that no picture has to wait in memory or in a checkpoint
            media, window.media = window.media, {}
            core.log(_TRAIN, {}, media)
        if not self._has_stepped:
            self._has_stepped = True
            self.course.recounted += variables.raised_by_one(self._counters)
            self.state.reshard()
            with torch.inference_mode(False):
                core.check_first_step()
        if self.plan.log_every.due(after):
            self._flush()
        elif len(window.meters.pending) > MOST_PENDING:
            window.drain()
        return True

    # The proof.

    def _begin_reading(self, place: Place) -> None:
        core = self.core
        if core.proof.waits_for_step:
            self.course.find_offsets()
            if place != self._arrived_at:  # an epoch has begun since, for good
                self._can_go_back = core.checkpointer.has_room_for_snapshot()
                if self._can_go_back:
                    self._stands, self._arrived_at = self._snapshot(), place
        self._reader = StepReader(core, self.state)
        self._updates.listener = self._reader.note_update

    def _snapshot(self) -> Checkpoint:
        assert self._stands is not None
        self._undeclared = self.core.undeclared.tracker.take(copies=True)
        with torch.inference_mode(False):
            return self.core.checkpointer.snapshot(replace(self._stands.about, clock=self.core.clock))

    def _prove(self, reading: Reading, *, can_repeat: bool) -> bool:
        core, options = self.core, self.run.options
        self._reader = self._updates.listener = None
        if not core.proof.waits_for_step:
            if not shows_nothing(reading):  # which would agree with any code
                core.prove_step(reading)
            core.proof.due = False
            return True
        if not (can_repeat and self._can_go_back):
            self.passes.is_past_step = True
            start.prove(core, self._restored)
        # A rate that moves from one try to the next follows a variable which has been reset, and is no chance.
        if options.first_reading is not None and have_other_rates(options.first_reading, reading):
            self.run.options = replace(options, first_reading=reading)
        try:
            core.prove_step(reading)
        except Again as again:
            self._go_back(again.reading)
            return False
        except ChangedSettingsError as error:
            if self.suspects:
                error.args = (f"{error}. If nothing was changed, {variables.advice(self.suspects)}",)
            raise
        if options.first_reading is not None and not core.proof.accepted and self.suspects:
            core.logger.warn(
                f"step {core.clock.step + 1} is not as before the restart; {variables.advice(self.suspects)}"
            )
        self._stands, self._undeclared = None, Changes()
        return True

    def _go_back(self, first_reading: Reading | None) -> None:
        assert self._stands is not None
        offsets, place = self.course.find_offsets(), self.course.place
        self.run.options = replace(self.run.options, first_reading=first_reading)
        self._put_back(self._stands)
        self.logbook.waiting.clear()
        self.course.offsets, self._counters = offsets, variables.whole_numbers(self._counters)
        variables.set_counts([offset + place[-1] for offset in offsets])
        self.core.saves.saved = self._is_shared = self.core.proof.due = True
        start.prove(self.core, self._restored)

    # Logging.

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        if split == _TRAIN and (window := self._window) is not None:
            for name, value in values.items():
                # On the host a number is cheaper than a copy of the tensor, which also slows the allocator.
                is_number = type(value) is torch.Tensor and value.is_cpu and not value.ndim
                window.add(name, value.item() if is_number else value, self._weight)
        else:
            self.add_line(line_of(split, values))

    def add_line(self, line: Line) -> None:
        if self.target is not None or self.pausing:
            return
        logbook = self.logbook
        logbook.waiting.append(line)
        # Each process holds its shards of the weights, and cannot know the main one's score yet.
        if logbook.takes_score(line) and (self.state.sharded or logbook.is_among_best):
            self.state.copy_scored()
        if self.running and not (self.core.proof.waits_for_step or self.undecided):
            self._write_waiting()

    def _write_waiting(self) -> None:
        clock, (lines, self.logbook.waiting) = self.after or self.core.clock, (self.logbook.waiting, [])
        for split, (values, media) in lines:
            self.core.logger.write(Record(clock.step, clock.epoch, split, values, media))
            if split == "test":
                self.logbook.note_test(clock.step, values)

    def _flush(self) -> None:
        core = self.core
        for split, (values, media) in self._log.flush(core.clock.step).items():
            core.log(split, values, media)
            if core.over or core.clock.seconds >= self._timed_at + (_TIMINGS_EVERY if values else _IDLE_TIMINGS_EVERY):
                self._timed_at = core.clock.seconds
                core.log_throughput()

    def start_bar(self, steps: int | None) -> None:
        console = self.core.logger.console
        console.close_bar()
        console.start_bar(self.core.clock, None if steps is None else Steps(steps))

    # The end.

    def finish(self, place: Place, left_at: Place | None, *, open_ended: bool = False) -> None:
        """Records the end, now that the `with` block is through."""
        core, course = self.core, self.course
        if self.target is not None:
            self.arrive(place)
        core.over = True
        if not self.running:
            start.prove(core, self._restored)
        if not self.running and start.is_finished(core) and (info := self.run.before) is not None:
            core.logger.describe(info)
            core.logger.console.say(f"the run in {core.folder.name} is finished: {info.reason}")
            return
        if not self.running:
            self._begin()
        core.take_folder()
        if not course.between:
            if course.recounted:
                self.run.inexact.append(
                    f"a restart has reset the counter {listed(sorted(set(course.recounted)), 8)}, so the loop may "
                    "have been left too late; count with run.step"
                )
            course.place, course.between, course.left_at = place, True, left_at
            core.consensus.reason = "the loop was left" if left_at else "the loop has ended"
            core.saves.saved = self._is_shared = False
            self._settle(needed=True)
        else:
            core.settle()
        core.save_last()
        self._write_waiting()
        self._flush()
        core.logger.console.close_bar()
        if (monitor := self.plan.monitor).is_given and not self.logbook.has_scored:
            core.logger.warn(f"no checkpoint is the best, as run.log never gave a validation's {monitor.name!r}")
        ending.finish(core, replace(self.logbook.outcome(core.clock), open_ended=open_ended))

    def give_up(self) -> None:
        """Saves nothing and finishes nothing, as the exception that the script has caught may have torn a step."""
        if self.running:
            self.fail()
            ending.give_up(self.core, "the script has caught an exception that ended its loop")
        self.core.logger.warn(
            "an exception has ended the loop, so the run is not finished, and the next start goes on from its last "
            "checkpoint. To finish a run early, leave the loop with `break` or `return`"
        )

    def fail(self) -> None:
        """Writes what the step had logged before its exception."""
        if self.running and not self.core.proof.waits_for_step:
            self._write_waiting()
