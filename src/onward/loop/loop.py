"""The loop: the order of steps, validations, logs and checkpoints."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from enum import Enum, auto
from typing import Any

import torch

from onward.base.clock import Clock
from onward.base.heartbeat import Phase, during, enter
from onward.base.meters import MOST_PENDING
from onward.base.ranking import Best
from onward.base.seeding import derive, reseed
from onward.checkpoints.codec import encoded
from onward.compute.master_weights import has_narrow_weights, widen_trained
from onward.compute.signals import Interrupted
from onward.core.core import Core
from onward.data.reader import MicroBatch
from onward.evaluation.validator import Validated, Validation
from onward.loop.checks import check_counts, check_learning
from onward.loop.optimizer_checks import check_gradients
from onward.loop.readings import StepReader, shows_a_move
from onward.loop.training import Training
from onward.runs.layout import MODEL, SCORED
from onward.runs.records import Incident
from onward.step.interface import StepInput, StepResult
from onward.step.objective import Objective, optimizers_of
from onward.step.recovery import Retreat, check_loss_scale
from onward.step.train_step import TrainStep


class _BeforeUpdate(BaseException):
    """Leaves a step that is taken only to be read."""


class StepStage(Enum):
    """How far a step has come."""

    STARTING = auto()  # nothing of it has happened
    READY = auto()  # its batches are taken, its rates are set, and `before_step` has run
    UPDATED = auto()  # it is counted, and `after_step` has run
    COMPLETE = auto()  # it is validated, logged and saved, as far as those are due


class Loop:
    """Takes a run from step to step. `fit` goes through all its `stages`; a tool may stop, or look in between.

    Attributes:
        microbatches: This process's, from READY until the step is counted.
        updated: Whether the last step changed the weights.
        score: The monitored score of the last validation, or None if that was not ranked.
        closing: Closes the hooks and the training, and takes a last look at the data.
        applied: Takes back what `Compute` has done to the model and to torch.
    """

    def __init__(self, core: Core, training: Training, applied: ExitStack) -> None:
        self.core, self.training = core, training
        self.closing, self.applied = ExitStack(), applied
        self._experiment, self._stream, self._hooks = training.experiment, training.stream, training.hooks
        self._validator, self._recovery, self._log = training.validator, training.recovery, training.log
        self.microbatches: list[MicroBatch] = []
        self.updated = self._has_stepped = self._hooks_move_weights = False
        self.score: float | None = None
        self._unchecked = set(training.train_steps)  # until their first update
        self._widens = bool(self._hooks.users_events and core.runtime.dtype) and has_narrow_weights(training.model)
        self._seeds = {
            event: derive(core.run.seed, event) for event in ("before_step", "after_step", "after_validation")
        }
        self._seeds["before_pass"] = self._seeds["before_step"]
        # Without clipping, a norm is taken at a window's last step, if that can be foreseen for each set.
        self._always_measures = self._experiment.log_every.timed or len(self._stream.readers) > 1
        horizon = core.clock.horizon
        self._always_measures |= horizon is not None and horizon.counted  # for logs at shares of it

    @property
    def clock(self) -> Clock:
        return self.core.clock

    def steps(self) -> Iterator[Clock]:
        """Yields the clock after each completed step, until the run ends or is asked to pause."""
        return (self.clock for stage in self.stages() if stage is StepStage.COMPLETE)

    def stages(self) -> Iterator[StepStage]:
        """Takes the steps, with a halt at each stage of each."""
        core = self.core
        starting, ready, updated, complete = StepStage  # an enum's attributes are slow to look up at every step
        if not core.settled:
            self._settle()
        if core.goes_on:
            core.catch_up()
        while core.goes_on:
            yield starting
            after = self._begin_step()
            yield ready
            if core.proof.due:
                self._read_step(after)
            else:
                self._train(after)
                self._count_step(after)
            yield updated
            if not self._has_stepped:
                self._has_stepped = True
                self._check_first_step()
            if core.clock.tokens == 0 and len(self._unchecked) == len(self.training.train_steps):
                check_learning(self.training, core.clock, ended=core.ended)
            self._settle()
            yield complete

    def _begin_step(self) -> Clock:
        """Takes the batches and sets the rates. Gives the clock as it will stand after the step."""
        core, training = self.core, self.training
        if self._hooks.calls["before_pass"] and not self._stream.next_reader.position.batch:
            self._call_hooks("before_pass")
        self.microbatches = core.take_batches()
        training.scored.weights = None
        for rates in training.rates:
            rates.set(core.clock)
        if self._hooks.calls["before_step"]:
            self._call_hooks("before_step")
        if self._widens:  # a hook may have thawed a layer
            widen_trained(training.model, optimizers_of(self._experiment.objectives))
        steps_in_epoch = training.overrides.steps_in_epoch
        return core.next_clock((core.clock.step + 1) / steps_in_epoch if steps_in_epoch else self._stream.epochs)

    def _train(self, after: Clock) -> None:
        """Has each objective that is due learn from the same batches."""
        until, log_every, stream = self._experiment.until, self._experiment.log_every, self._stream
        unforeseeable = self._always_measures or until.counted or log_every.counted
        measure = unforeseeable or log_every.due(after) or until.reached(after)
        window = self._log.windows[stream.split]
        step = StepInput(self.microbatches, stream.rounds, self.core.clock, stream.split, window, measure)
        self.updated = False
        for train_step in self.training.train_steps:
            if train_step.every is None or train_step.every.due(after):
                self._take_result(train_step, train_step.run(step))
                self._hooks.enforce()
            else:
                train_step.forward.carry = None  # it has not seen this chunk, so its state leads nowhere
        window.fresh = False

    def _read_step(self, after: Clock, *, last: StepStage = StepStage.COMPLETE) -> None:
        """Takes and counts the step as any other, and hands its numbers to the proof on the way.

        Args:
            last: READY leaves it before the update, and UPDATED before it is counted.
        """
        core, training = self.core, self.training
        steps, callbacks = training.train_steps, training.callbacks.before_update
        meters = self._log.windows[self._stream.split].meters
        reader = StepReader(self.microbatches, meters, core.runtime, core.moves(training.parameters()))

        def note(objective: Objective) -> None:
            reader.note(next(step for step in steps if step.objective is objective))
            if last is StepStage.READY:
                raise _BeforeUpdate

        callbacks.append(note)
        try:
            with suppress(_BeforeUpdate):
                self._train(after)
        finally:
            callbacks.remove(note)
        reading = reader.reading(steps, updated=last is not StepStage.READY)
        if not self._hooks.calls["after_step"]:
            core.prove_step(reader.after_hooks(reading, idle=True))
        else:
            core.prove_step(reading, whole=last is not StepStage.COMPLETE)  # a hook may be the end of this process
        if last is StepStage.COMPLETE:
            self._count_step(after)
            if core.proof.due:
                core.prove_step(whole := reader.after_hooks(reading, idle=False))
                of_hooks = [moved for name, moved in whole.moves.items() if name not in reading.moves]
                self._hooks_move_weights |= shows_a_move(of_hooks)

    def leave_witness(self) -> None:
        """Reads the step after a pause's checkpoint, for the next start's proof. The model stays as it was saved."""
        core, training, clock = self.core, self.training, self.core.clock
        if core.ended or not (core.proof.due and core.saves.saved and self._has_stepped):
            return
        if not core.settled:  # the validation that is still to come may change what the step gives
            with training.as_saved():
                core.proof.note_at_rest(core.read_at_rest(None))
            return
        self.updated, last = False, self._end_of_trial()
        with training.undone():
            try:
                with core.logger.muted(), torch.enable_grad():
                    self._read_step(self._begin_step(), last=last)
            finally:
                core.clock = clock
                if self.updated or last is StepStage.COMPLETE:
                    with training.as_saved():
                        core.checkpointer.rewind(clock.step, prefer={})

    def _end_of_trial(self) -> StepStage:
        """Chooses how far a witness's step goes: no further than the user's code needs, since it has to be undone."""
        if self._hooks_move_weights and "after_step" in self._hooks.users_events:
            return StepStage.COMPLETE
        plain = self.training.has_stock_optimizers and len(self.training.train_steps) == 1
        return StepStage.READY if plain else StepStage.UPDATED

    def _take_result(self, train_step: TrainStep, result: StepResult) -> None:
        core, step = self.core, self.core.clock.step + 1
        for limit in result.memory_limits:
            core.event(Incident.OUT_OF_MEMORY, {"samples": limit}, step)
            core.logger.inform(f"out of memory: batches are now reviewed {limit} samples at a time")
            core.runtime.not_exact("it ran out of memory, and split its batches")
        if result.updated:
            self.updated = True
            self._recovery.count_update(train_step.name)
            if train_step in self._unchecked:
                self._unchecked.remove(train_step)
                check_gradients(self.training, train_step)
            return
        which = {"objective": train_step.name} if train_step.name else {}
        if result.loss_scale is not None:
            core.event(Incident.SKIP, {**which, "reason": "fp16 overflow", "scale": result.loss_scale}, step)
            check_loss_scale(result.loss_scale, step)
        elif result.skipped is not None:
            core.event(Incident.SKIP, {**which, "reason": f"non-finite {result.skipped}"}, step)
            self._recovery.count_skip(train_step.name, result.skipped, step)

    def _count_step(self, after: Clock) -> None:
        core, window = self.core, self._log.windows[self._stream.split]
        self.microbatches = []
        core.count_step(after, self.training.overrides.paced)
        for rates in self.training.rates:
            if rates.scheduler_every is not None and rates.scheduler_every.due(after):
                rates.step_scheduler()
        if self._hooks.calls["after_step"]:
            self._call_hooks("after_step")
        if self._hooks.follow_backward:  # one may have stopped or saved the run on its own process alone
            core.consensus.agree()
        if window.media:  # written at once, so that no picture has to wait in memory or in a checkpoint
            media, window.media = window.media, {}
            core.log(self._stream.split, {}, media)
        if len(window.meters.pending) > MOST_PENDING:
            self._recovery.drain()

    def _check_first_step(self) -> None:
        """Checks the state that exists only now. A carry or an output that cannot be stored is refused."""
        core, training = self.core, self.training
        carry = {step.name or "state": step.forward.carry for step in training.train_steps}
        encoded({"carry": carry, "output": {split: window.outputs for split, window in self._log.windows.items()}})
        core.check_first_step()
        check_counts(training, core.clock, core.run)

    def _settle(self) -> None:
        """Leads to the one save point: the finiteness check, validation, stop rules, logs, and then the checkpoint."""
        core, clock = self.core, self.core.clock
        due, logging = self._validator.due(clock), self._experiment.log_every.due(clock)
        retreat, is_anchor = self._recovery.check(clock, logging=logging, scoring=bool(due) or core.ended)
        if retreat is not None:
            self._roll_back(retreat)
        try:
            among_best = bool(due) and self._validate_and_rank(due)
        except Interrupted:
            return
        if logging:
            self.flush()
        core.settle(scored=bool(due), among_best=among_best, needed=is_anchor)

    def _call_hooks(self, event: str, *arguments: Any) -> None:
        reseed(self._seeds[event] + self.core.clock.step, self.core.runtime.generators)
        enter(Phase.HOOK)
        for hook in self._hooks.calls[event]:
            hook(*arguments)
        enter(Phase.STEP)
        if event in self._hooks.users_events:  # one may have loaded other weights
            self._hooks.enforce()

    def validate(self, due: list[Validation]) -> Validated:
        """Scores these validation sets, and logs their scores."""
        core = self.core
        core.timer.lap("other")
        with during(Phase.EVALUATION), self.training.modes.evaluating():
            try:
                validated = self._validator.validate(due, core.clock, ranks=self._hooks.settled())
            except BaseException as error:
                uncounted = all(validation.step != core.clock.step for validation in due)
                core.saves.failed_between_steps = uncounted and not (
                    core.runtime.sharded or isinstance(error, Interrupted)
                )
                raise
        core.log_left_out()
        for split, (values, media) in validated.splits.items():
            core.log(split, values, media)
        core.timer.lap("validation")
        return validated

    def _validate_and_rank(self, due: list[Validation]) -> bool:
        """Validates, ranks the score, and lets the hooks act on it. Tells whether this step is then among the best."""
        training, ranking = self.training, self.training.ranking
        splits, self.score = self.validate(due)
        entry = None if self.score is None else Best(self.clock.step, self.clock.epoch, self.score)
        if entry is not None:
            ranking.add(entry)
            for rates in training.rates:
                if rates.follows_score:
                    rates.step_scheduler(entry.score)
        may_edit = "after_validation" in self._hooks.users_events
        guard = entry in ranking.top and may_edit
        with training.modes.evaluating(keep_edits=True) if may_edit else nullcontext():  # they see what was scored
            if guard:
                training.scored.copy()
            self._call_hooks("after_validation", {split: values for split, (values, _) in splits.items()})
            self.core.consensus.agree()
            if guard:
                training.scored.drop_if_unchanged()
        return entry in ranking.top

    def flush(self) -> None:
        """Ends the log window."""
        splits = self._log.flush(self.clock.step)
        for split, (values, media) in splits.items():
            self.core.log(split, values, media)
        if splits:
            self.core.log_throughput(self.training.capture.report())

    def rewind(self, step: int, *, as_scored: bool = False) -> None:
        """Returns the weights, buffers, optimizer state and averages to `step`. All else goes on."""
        for optimizer in self.training.optimizers:
            optimizer.zero_grad()  # they belong to other weights, and take room
        with during(Phase.SAVING), self.training.modes.evaluating():
            self.core.checkpointer.rewind(step, prefer={MODEL: SCORED} if as_scored else {})
        self.training.ranking.forget([self.clock.step])

    def _roll_back(self, retreat: Retreat) -> None:
        self.rewind(retreat.to_step)
        self._log.windows.clear()
        for train_step in self.training.train_steps:
            train_step.forward.carry = None
        if self.core.ended:
            self.core.logger.warn(
                f"the run ends with the weights of step {retreat.to_step}, after a rollback for {retreat.reason}"
            )
        self.core.event(Incident.ROLLBACK, retreat._asdict())
