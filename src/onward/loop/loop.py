"""The loop."""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from onward.compute.compute import Runtime
from onward.compute.distributed.ddp import Reducer
from onward.compute.signals import Interrupted, Signals
from onward.compute.weights import eval_mode
from onward.core.clock import Clock
from onward.core.durations import Duration
from onward.core.meters import MOST_PENDING
from onward.core.nested import batch_size
from onward.core.seeding import derive, reseed
from onward.data.feed import named_feeds
from onward.data.reader import MicroBatch
from onward.data.source import Notices
from onward.data.stream import Stream
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.validate import Validate
from onward.evaluation.validator import Validation, Validator
from onward.loop.checkpointer import State
from onward.loop.hook import Hooks
from onward.metrics.scorer import check_name
from onward.metrics.timer import CudaTimer, Timer
from onward.metrics.window import Window
from onward.step.forward import module_prefixes
from onward.step.gradient_sync import SharedLearner
from onward.step.optimizer import OptimizerState
from onward.step.recovery import Recovery
from onward.step.train_step import Learner
from onward.store.folder import Folder
from onward.writers.logger import RunLogger
from onward.writers.writer import Record

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer

T = TypeVar("T")


class Run:
    """One call of `fit`: the parts of a run, and the order in which they act.

    Attributes:
        settled: Whether all of the current step is done. Only a cut validation leaves it False in a checkpoint.
        reason: Why a stop rule has ended the run.
        updated: Whether the last step changed the weights.
    """

    def __init__(
        self,
        trainer: Trainer,
        runtime: Runtime,
        folder: Folder,
        logger: RunLogger,
        signals: Signals,
        seed: int,
        horizon: Duration,
    ) -> None:
        self.trainer, self.model, self.runtime, self.seed = trainer, trainer.model, runtime, seed
        self.folder, self.logger, self.signals = folder, logger, signals
        self.world, self.reducer = runtime.world, Reducer()
        self.notices = Notices(logger.inform, logger.warn)
        self.clock = Clock(horizon=horizon)
        self.settled, self.updated = False, False
        self.reason: str | None = None
        self._stop: str | None = None
        self._put_in_eval_by: str | None = None
        self._agreed_seconds: float | None = None
        self.timer = CudaTimer(runtime.device) if runtime.device.type == "cuda" else Timer()
        self.windows: defaultdict[str, Window] = defaultdict(Window)
        self.hooks = Hooks(trainer.hooks)
        for hook in self.hooks.methods:
            hook.bind(trainer)
        feeds = named_feeds(trainer.data, "train")
        if list(feeds) != ["train"]:
            feeds = {f"train/{name}": feed for name, feed in feeds.items()}
        self.stream = Stream(feeds, seed, trainer.accumulate, self.notices, self.world)
        self.recovery = Recovery(self)
        learner = Learner if self.world.size == 1 else SharedLearner
        self.learners = [learner(self, name, objective) for name, objective in trainer.objectives.items()]
        self.updaters: list[OptimizerState] = [updater for learner in self.learners for updater in learner.updaters]
        self.rates = [updater.rates for updater in self.updaters]
        self.validator = Validator(self)
        self.state = State(self)
        self._hook_seeds = {event: derive(seed, event) for event in ("before_step", "after_step", "after_validation")}
        # Without clipping, a norm is taken at a window's last step, if that can be foreseen for each set.
        self._always_measures = trainer.log_every.timed or len(feeds) > 1
        self._reporting = {
            module: prefix for module, prefix in module_prefixes(self.model).items() if hasattr(module, "onward_log")
        }

    def train(self) -> None:
        """Goes on until the run ends or is asked to pause. Either way its last step is then saved."""
        if not self.settled:
            self.boundary()
        first = self.clock.step + 1
        while not self.ended and self.signals.reason is None:
            self.step()
            if self.clock.step == first:
                self.state.after_first_step()
            self.boundary()
        if not self.state.saved or (self.ended and self.settled and not self.state.complete):
            self._commit(scored=self.ended and self.settled)
        self.state.saver.wait()

    def step(self) -> None:
        """One round of updates: each objective that is due learns from the same batches."""
        trainer, timer = self.trainer, self.timer
        timer.lap("other")
        group, after = self.take()
        timer.lap("loading")
        self.state.saved, self.state.complete, self.state.scored = False, False, None
        for rates in self.rates:
            rates.set(self.clock)
        if self.hooks.before_step:
            self._call_hooks("before_step")

        window = self.windows[self.stream.split]
        measure = self._always_measures or trainer.log_every.due(after) or trainer.until.reached(after)
        self.updated = False
        for learner in self.learners:
            if learner.every is None or learner.every.due(after):
                self.updated |= learner.update(group, window, measure)
                for enforce in self.hooks.enforce:
                    enforce()
            else:
                learner.reviewer.carry = None  # it has not seen this chunk, so its state leads nowhere
        if self._put_in_eval_by and not self.model.training:
            self.logger.warn(f"a hook's {self._put_in_eval_by} has left the model to train in eval mode; call train()")
        window.fresh = False
        for microbatch in group:
            timer.samples += batch_size(microbatch.batch)

        after.seconds = self._seconds()
        self.clock, self.settled = after, False
        for rates in self.rates:
            if rates.stock_every is not None and rates.stock_every.due(after):
                rates.step_stock()
        if self.hooks.after_step:
            self._call_hooks("after_step")
        if self.world.size > 1 and self.hooks.all:
            self.agree(None)
        if window.media:  # written at once, so that no picture has to wait in memory or in a checkpoint
            media, window.media = window.media, {}
            self.logger.write(Record(after.step, after.epoch, self.stream.split, {}, media))
        if len(window.meters.pending) > MOST_PENDING:
            self.recovery.drain()
        self.logger.console.advance()

    def boundary(self) -> None:
        """The one save point: the finiteness check, validation, stop rules, logs, and then the commit."""
        trainer, clock, state = self.trainer, self.clock, self.state
        due = [validation for validation in self.validator.validations if validation.due(clock)]
        log = trainer.log_every.due(clock)
        ended = self.ended
        anchor = self.recovery.check(reading=log, scoring=bool(due) or ended)
        try:
            ranked = self.validate(due) if due else False
        except Interrupted:
            return
        if log:
            self.flush()
        self.settled = True
        scored = ranked or ended or self.reason is not None or self._permanent()
        if (scored or anchor or trainer.save_every.due(clock)) and (due or not state.saved):
            self._commit(scored=scored)
        state.saver.poll()

    def take(self) -> tuple[list[MicroBatch], Clock]:
        """The next step's batches, and the clock as it will stand after them."""
        group, now = self.stream.take(), self.clock
        return group, Clock(now.step + 1, self.stream.epochs, now.seconds, now.epochs, now.seconds, now.horizon)

    def _commit(self, *, scored: bool) -> None:
        try:
            self.state.commit(permanent=self._permanent(), scored=scored)
        except Interrupted:  # while its averages were being made ready; a pause must not wait for that
            self.state.commit(permanent=self._permanent(), scored=False)

    def _permanent(self) -> bool:
        every = self.trainer.keep.every
        return every is not None and every.due(self.clock)

    def validate(self, due: list[Validation]) -> bool:
        """Validates, ranks and lets hooks act. Gives whether this step is now among the best."""
        validator = self.validator
        self.timer.lap("other")
        scores = validator.validate(due)
        self.timer.lap("validation")
        if (entry := validator.entry()) is not None:
            validator.ranking.add(entry)
            for rates in self.rates:
                if rates.follows_score:
                    rates.step_stock(entry.score)
        guard = entry in validator.ranking.top and self.hooks.may_change_scored_weights
        if guard:
            self.state.guard_scored_weights()
        self._call_hooks("after_validation", scores)
        self.agree(None)
        if guard:
            self.state.drop_scored_weights_if_unchanged()
        return entry in validator.ranking.top

    def _call_hooks(self, event: str, *arguments: Any) -> None:
        reseed(self._hook_seeds[event] + self.clock.step, self.runtime.generators)
        training = self.model.training
        for hook in getattr(self.hooks, event):
            hook(self.trainer, *arguments)
        if training and not self.model.training:
            self._put_in_eval_by = event

    def flush(self) -> None:
        """Ends the log window."""
        clock = self.clock
        metrics = {name: metric for learner in self.learners for name, metric in learner.metrics.items()}
        windows = {split: window for split, window in self.windows.items() if not window.fresh}
        if windows and (self._reporting or metrics):
            reseed(derive(self.seed, "flush", clock.step), self.runtime.generators)
        for split, window in windows.items():
            for module, prefix in self._reporting.items():
                for name, value in module.onward_log().items():  # type: ignore[operator]
                    check_name(prefix + name)
                    window.add(prefix + name, value, 1)
            with eval_mode(self.model, flags_only=True) if metrics else nullcontext():  # logs may fall at any step
                values, media = window.joined(self.world).summary(metrics)
            self.logger.write(Record(clock.step, clock.epoch, split, values, media))
            del self.windows[split]
        if windows:
            self.timer.samples = sum(self.world.all_gather(self.timer.samples))
            self.logger.time(clock.step, self.timer.report())

    def event(self, name: str, values: dict[str, Any], step: int | None = None) -> None:
        self.logger.write(Record(step or self.clock.step, self.clock.epoch, "event", {"event": name, **values}))

    def parameters(self) -> list[Tensor]:
        """Those that the optimizers hold, in the model or outside it."""
        return [parameter for learner in self.learners for parameter in learner.parameters()]

    def evaluator(self, validate: Validate, single: str) -> Evaluator:
        return Evaluator(validate, single, self.model, self.trainer.objectives, self.runtime, self.seed, self.notices)

    @property
    def ended(self) -> bool:
        return self.reason is not None or self.trainer.until.reached(self.clock)

    def stop(self, reason: str) -> None:
        self._stop = self._stop or reason
        if self.world.size == 1:
            self.reason = self.reason or reason

    def agree(self, value: T) -> list[T]:
        """Gathers a value. With it go all that one process may know and all must act on: time, signals and stops."""
        news = self.world.all_gather((value, self.timer.seconds(), self.signals.heard, self._stop, self.stream.epochs))
        values, seconds, heard, stops, epochs = zip(*news, strict=True)
        self._agreed_seconds = seconds[0]
        self.signals.adopt(heard)
        self.reason = self.reason or next(filter(None, stops), None)
        self.stream.reader.check_alike(list(epochs))
        return list(values)

    def _seconds(self) -> float:
        if self.world.size == 1:
            return self.timer.seconds()
        if self._agreed_seconds is None:  # no objective took part in this step
            self.agree(None)
        seconds, self._agreed_seconds = self._agreed_seconds, None
        return seconds or 0.0

    def close(self) -> None:
        self.stream.close()
        for validation in self.validator.validations:
            validation.evaluator.close()
        for rates in self.rates:
            rates.release()
        self.reducer.watch([])
        self.state.saver.close()
