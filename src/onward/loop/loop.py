"""The loop: the order of steps, validations, logs and checkpoints."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict
from enum import Enum, auto
from typing import Any

from onward.base.batch_size import batch_size
from onward.base.clock import Clock
from onward.base.meters import MOST_PENDING
from onward.base.ranking import Best
from onward.base.seeding import derive, reseed
from onward.compute.signals import Interrupted
from onward.data.reader import MicroBatch
from onward.evaluation.validator import Validated, Validation
from onward.loop.checks import check_gradients, check_token_counts
from onward.loop.run import Run
from onward.resilience.early_saves import EarlySaves
from onward.step.interface import StepInput, StepResult
from onward.step.recovery import Retreat
from onward.step.train_step import TrainStep
from onward.writers.writer import Record

# These come after the step's exchange, and a user's hook may stop or save the run there on one process alone.
_AFTER_EXCHANGE = frozenset({"after_batch", "before_update", "after_step"})


class StepStage(Enum):
    """How far a step has come."""

    STARTING = auto()  # nothing of it has happened
    READY = auto()  # its batches are taken, its rates are set, and `before_step` has run
    UPDATED = auto()  # it is counted, and `after_step` has run
    COMPLETE = auto()  # it is validated, logged and saved, as far as those are due


class Loop:
    """Takes a run from step to step. `fit` goes through all its `steps`; a tool may stop, or look in between.

    Attributes:
        microbatches: This process's, from READY until the step is counted.
        updated: Whether the last step changed the weights.
        score: The monitored score of the last validation, or None if that was not ranked.
        saved: Whether the newest checkpoint holds the run as it stands.
        complete: Whether that checkpoint's averages are also ready to be scored.
        validation_failed: Whether an exception has cut a validation short, and left all else as it was.
        kept_step: The last step that was saved for good, as on a hook's request. It may be saved again.
    """

    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock = run, clock
        self.microbatches: list[MicroBatch] = []
        self.updated = self.saved = self.complete = self.validation_failed = False
        self.early_saves = EarlySaves()
        self.score: float | None = None
        self.kept_step: int | None = None
        self._put_in_eval_by: str | None = None
        self._seeds = {event: derive(run.seed, event) for event in ("before_step", "after_step", "after_validation")}
        # Without clipping, a norm is taken at a window's last step, if that can be foreseen for each set.
        self._always_measures = run.experiment.log_every.timed or len(run.stream.readers) > 1
        self._always_measures |= clock.horizon is not None and clock.horizon.counted  # for logs at shares of it

    @property
    def ended(self) -> bool:
        return self.run.consensus.reason is not None or self.run.experiment.until.reached(self.clock)

    def steps(self) -> Iterator[Clock]:
        """The clock after each completed step, until the run ends or is asked to pause."""
        return (self.clock for stage in self.stages() if stage is StepStage.COMPLETE)

    def stages(self) -> Iterator[StepStage]:
        """As `steps`, with a halt at each stage of each step."""
        run, first = self.run, True
        if not run.settled.value:
            self._settle()
        if not self.ended and run.signals.reason is None:
            self._catch_up()
        while not self.ended and run.signals.reason is None:
            yield StepStage.STARTING
            after = self._begin_step()
            yield StepStage.READY
            self._train(after)
            self._count_step(after)
            yield StepStage.UPDATED
            if first:  # some state exists only now
                first = False
                run.check_first_batch(self.clock.step)
                run.prepare_to_save()
                check_gradients(run)
                check_token_counts(run, self.clock)
            self._settle()
            yield StepStage.COMPLETE

    def _catch_up(self) -> None:
        """Data that cannot seek is replayed up to its position, which a signal cuts short."""
        run = self.run
        run.timer.lap("other")
        with suppress(Interrupted):
            run.stream.catch_up(run.signals.urgent)
        run.timer.lap("loading")
        with suppress(Interrupted):
            run.signals.interrupt()  # the other processes may not have had the signal

    def _begin_step(self) -> Clock:
        """Gives the clock as it will stand after the step, but with the last step's time, tokens and samples."""
        run, now = self.run, self.clock
        run.timer.lap("other")
        self.microbatches = run.stream.take()
        run.timer.lap("loading")
        self._count_samples()
        if run.stream.left_out:
            run.left_out += [(run.stream.split, each) for each in run.stream.left_out]
            self.log_left_out(now.step + 1)
        self.saved = self.complete = False
        run.scored.weights = None
        for rates in run.rates:
            rates.set(now)
        if run.hooks.calls["before_step"]:
            self._call_hooks("before_step")
        step, steps_in_epoch = now.step + 1, run.options.steps_in_epoch
        return Clock(
            step,
            epochs=step / steps_in_epoch if steps_in_epoch else run.stream.epochs,
            seconds=now.seconds,
            previous_epochs=now.epochs,
            previous_seconds=now.previous_seconds,
            horizon=now.horizon,
            tokens=now.tokens,
            samples=now.samples,
            previous_tokens=now.previous_tokens,
            previous_samples=now.previous_samples,
        )

    def _count_samples(self) -> None:
        samples = 0
        for microbatch in self.microbatches:
            size = batch_size(microbatch.batch)
            self.run.timer.samples += size
            samples += size if microbatch.samples is None else microbatch.samples
        self.run.consensus.begin_step(samples)

    def _train(self, after: Clock) -> None:
        """Each objective that is due learns from the same batches."""
        run, experiment, stream = self.run, self.run.experiment, self.run.stream
        until, log_every = experiment.until, experiment.log_every
        unforeseeable = self._always_measures or until.counted or log_every.counted
        measure = unforeseeable or log_every.due(after) or until.reached(after)
        window = run.log.windows[stream.split]
        step = StepInput(self.microbatches, stream.rounds, self.clock, stream.split, window, measure)
        self.updated = False
        for train_step in run.train_steps:
            if train_step.every is None or train_step.every.due(after):
                self._take_result(train_step, train_step.run(step))
                run.hooks.enforce()
            else:
                train_step.forward.carry = None  # it has not seen this chunk, so its state leads nowhere
        window.fresh = False
        if self._put_in_eval_by and not run.model.training:
            run.logger.warn(f"a hook's {self._put_in_eval_by} has left the model to train in eval mode; call train()")

    def _take_result(self, train_step: TrainStep, result: StepResult) -> None:
        run, step = self.run, self.clock.step + 1
        for limit in result.memory_limits:
            self.event("out_of_memory", {"samples": limit}, step)
            run.logger.warn(
                f"out of memory: batches are now reviewed {limit} samples at a time. The update is the same unless "
                "samples affect each other, as in BatchNorm; but the run can no longer be repeated byte for byte"
            )
        if result.updated:
            self.updated = True
            run.recovery.count_update(train_step.name)
            return
        which = {"objective": train_step.name} if train_step.name else {}
        if result.loss_scale is not None:
            self.event("skip", {**which, "reason": "fp16 overflow", "scale": result.loss_scale}, step)
        elif result.skipped is not None:
            self.event("skip", {**which, "reason": f"non-finite {result.skipped}"}, step)
            run.recovery.count_skip(train_step.name, result.skipped, step)

    def _count_step(self, after: Clock) -> None:
        run = self.run
        window = run.log.windows[run.stream.split]
        self.microbatches = []
        total = run.consensus.total()
        (total if run.options.paced is None else run.options.paced(total)).add_to(after)
        after.previous_seconds, after.seconds = after.seconds, run.consensus.seconds()
        self.clock, run.settled.value = after, False
        for rates in run.rates:
            if rates.scheduler_every is not None and rates.scheduler_every.due(after):
                rates.step_scheduler()
        if run.hooks.calls["after_step"]:
            self._call_hooks("after_step")
        if not _AFTER_EXCHANGE.isdisjoint(run.hooks.users_events):
            run.consensus.agree()
        if window.media:  # written at once, so that no picture has to wait in memory or in a checkpoint
            media, window.media = window.media, {}
            run.logger.write(Record(after.step, after.epoch, run.stream.split, {}, media))
        if len(window.meters.pending) > MOST_PENDING:
            run.recovery.drain()
        run.logger.console.advance(after)

    def _settle(self) -> None:
        """The one save point: the finiteness check, validation, stop rules, logs, and then the checkpoint."""
        run, clock = self.run, self.clock
        due, logging, ended = run.validator.due(clock), run.experiment.log_every.due(clock), self.ended
        retreat, is_anchor = run.recovery.check(clock, logging=logging, scoring=bool(due) or ended)
        if retreat is not None:
            self._roll_back(retreat)
        try:
            among_best = bool(due) and self._validate_and_rank(due)
        except Interrupted:
            return
        if logging:
            self.flush()
        run.settled.value = True
        scored = among_best or ended or run.consensus.reason is not None or self._kept_for_good()
        regular, early = run.experiment.save_every.due(clock), clock.step >= self.early_saves.due
        if regular:
            self.early_saves = EarlySaves()
        elif early:
            self.early_saves.advance(clock.step)
        if (scored or is_anchor or regular or early) and (due or not self.saved):
            self.save(scored=scored)
        run.checkpointer.poll()

    def _call_hooks(self, event: str, *arguments: Any) -> None:
        run = self.run
        reseed(self._seeds[event] + self.clock.step, run.runtime.generators)
        training = run.model.training
        for hook in run.hooks.calls[event]:
            hook(*arguments)
        if event in run.hooks.users_events:  # one may have loaded other weights
            run.hooks.enforce()
        if training and not run.model.training:
            self._put_in_eval_by = event

    def validate(self, due: list[Validation]) -> Validated:
        """Scores and logs."""
        run, clock = self.run, self.clock
        run.timer.lap("other")
        with run.modes.evaluating():
            try:
                validated = run.validator.validate(due, clock, ranks=run.hooks.settled())
            except BaseException as error:
                uncounted = all(each.step != clock.step for each in due)
                self.validation_failed = uncounted and not (run.runtime.sharded or isinstance(error, Interrupted))
                raise
        self.log_left_out()
        for split, (values, media) in validated.splits.items():
            run.logger.write(Record(clock.step, clock.epoch, split, values, media))
        run.timer.lap("validation")
        return validated

    def _validate_and_rank(self, due: list[Validation]) -> bool:
        """Lets the hooks act on it too. Gives whether this step is then among the best."""
        run, ranking = self.run, self.run.validator.ranking
        splits, self.score = self.validate(due)
        entry = None if self.score is None else Best(self.clock.step, self.clock.epoch, self.score)
        if entry is not None:
            ranking.add(entry)
            for rates in run.rates:
                if rates.follows_score:
                    rates.step_scheduler(entry.score)
        may_edit = "after_validation" in run.hooks.users_events
        guard = entry in ranking.top and may_edit
        with run.modes.evaluating(keep_edits=True) if may_edit else nullcontext():  # they see what was scored
            if guard:
                run.scored.copy()
            self._call_hooks("after_validation", {split: values for split, (values, _) in splits.items()})
            run.consensus.agree()
            if guard:
                run.scored.drop_if_unchanged()
        return entry in ranking.top

    def flush(self) -> None:
        """Ends the log window."""
        run, clock = self.run, self.clock
        splits = run.log.flush(clock.step)
        for split, (values, media) in splits.items():
            run.logger.write(Record(clock.step, clock.epoch, split, values, media))
        if splits:
            run.timer.samples = sum(run.world.all_gather(run.timer.samples))
            counted = {"tokens": clock.tokens, "samples": clock.samples}
            timings = run.timer.report() | run.throughput.report(clock, run.timer.training_seconds)
            run.logger.time(clock.step, timings | run.capture.report() | counted)

    def event(self, name: str, values: dict[str, Any], step: int | None = None) -> None:
        self.run.logger.write(Record(step or self.clock.step, self.clock.epoch, "event", {"event": name, **values}))

    def log_left_out(self, step: int | None = None) -> None:
        for split, each in self.run.left_out:
            self.event("unreadable_sample", {"data": split, "index": each.sample, "error": each.error}, step)
        self.run.left_out.clear()

    def _kept_for_good(self) -> bool:
        every = self.run.experiment.keep.every
        return self.run.consensus.wants_save or (every is not None and every.due(self.clock))

    def save(self, *, scored: bool = False) -> None:
        """Saves in the background. With `scored`, the averages are first made fit to be scored or shipped."""
        run, clock = self.run, self.clock
        if run.signals.abandoned is not None:  # the user's code has swallowed it
            raise run.signals.abandoned
        if not run.recovery.fit_to_save():
            return
        run.timer.lap("other")
        if scored:
            try:
                run.hooks.refresh_averages()
            except Interrupted:  # a pause must not wait for that
                scored = False
        if self._kept_for_good():
            self.kept_step, run.consensus.wants_save = clock.step, False
        ranking, monitor, anchor = run.validator.ranking, run.validator.monitor, run.recovery.anchor
        about = {
            "clock": {name: getattr(clock, name) for name in Clock.__slots__ if name != "horizon"},
            "seconds": run.timer.seconds(),
            "processes": run.world.size,
            "metrics_bytes": run.logger.size,
            "best": ranking.best and asdict(ranking.best),
            "monitored_average": monitor and monitor.average,
            "needs": [entry.step for entry in ranking.top] + ([] if anchor is None else [anchor]),
            "permanent": clock.step in (0, self.kept_step) or run.experiment.keep.all,
            "keep_best": ranking.size,
        }
        if self.early_saves.active:
            about["early"] = True
        with run.modes.evaluating():
            run.checkpointer.save(clock.step, about, run.frozen())
        if clock.step == 0:
            run.checkpointer.wait()  # so that a folder with logged steps and no checkpoint is never a new run
        self.saved, self.complete = True, scored or not run.hooks.averages
        run.timer.lap("saving")

    def save_last(self) -> None:
        """Once the run has ended or is to pause."""
        finished = self.ended and self.run.settled.value
        if not self.saved or (finished and not self.complete):
            self.save(scored=finished)
        self.run.checkpointer.wait()

    def rewind(self, step: int, *, as_scored: bool = False) -> None:
        """Returns the weights, buffers, optimizer state and averages to `step`. All else goes on."""
        for each in self.run.optimizers:
            each.zero_grad()  # they belong to other weights, and take room
        with self.run.modes.evaluating():
            self.run.checkpointer.rewind(step, prefer={"model": "scored"} if as_scored else {})
        self.run.validator.ranking.forget([self.clock.step])

    def _roll_back(self, retreat: Retreat) -> None:
        run = self.run
        self.rewind(retreat.to_step)
        run.log.windows.clear()
        for each in run.train_steps:
            each.forward.carry = None
        if self.ended:
            run.logger.warn(
                f"the run ends with the weights of step {retreat.to_step}, after a rollback for {retreat.reason}"
            )
        self.event("rollback", retreat._asdict())
