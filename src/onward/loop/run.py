"""Builds the parts of one run, and hands each of them what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from onward.base.clock import Tally
from onward.base.stateful import Group, Part
from onward.capture.capture import Capture
from onward.compute.compute import Runtime
from onward.compute.extra_state import extra_state_parts
from onward.compute.graphs import GraphsFactory
from onward.compute.signals import Signals
from onward.compute.tensors import count_non_zero
from onward.data.feed import training_feeds
from onward.data.source import Notices
from onward.data.stream import Stream
from onward.data.unreadable import LeftOut
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.validate import Validate
from onward.evaluation.validator import Validator
from onward.loop import parts
from onward.loop.consensus import Consensus
from onward.loop.experiment import Experiment
from onward.loop.hook import Hooks
from onward.metrics.throughput import Throughput
from onward.metrics.timer import Timer, timer_for
from onward.metrics.training_log import TrainingLog
from onward.step.gradient_sync import GradientSync
from onward.step.interface import StepCallbacks
from onward.step.manual import ManualStep
from onward.step.optimizer_modes import OptimizerModes
from onward.step.recovery import Recovery, Skip
from onward.step.train_step import TrainStep
from onward.store.checkpointer import Checkpointer, NonFiniteScan, placements_for
from onward.store.codec import encoded
from onward.store.folder import Folder
from onward.store.frozen import frozen_names
from onward.store.weights import AVERAGE
from onward.writers.logger import RunLogger
from onward.writers.restart_check import RestartCheck


@dataclass(frozen=True)
class RunOptions:
    """How a tool's run differs from a real one.

    Attributes:
        timer: Makes the run's timer for its device.
        stop_rules: Whether hooks may end or pause it.
        most_batches: After this many, a training set begins its next pass.
        steps_in_epoch: The clock counts epochs by this many steps, rather than by the data.
        paced: Gives the tokens and samples that the clock counts for a step, from those that it had.
        graphs: In place of the device's own, under `capture`.
    """

    timer: Callable[[torch.device], Timer] = timer_for
    stop_rules: bool = True
    most_batches: int | None = None
    steps_in_epoch: int | None = None
    paced: Callable[[Tally], Tally] | None = None
    graphs: GraphsFactory | None = None


class Run:
    """The parts of one call of `fit`. None of them knows this object, and it takes no step itself: `Loop` does."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        folder: Folder,
        logger: RunLogger,
        signals: Signals,
        seed: int,
        options: RunOptions,
    ) -> None:
        self.experiment, self.model, self.seed, self.options = experiment, experiment.model, seed, options
        self.runtime, self.world = runtime, runtime.world
        self.folder, self.logger, self.signals = folder, logger, signals
        self.notices = Notices(logger.inform, logger.warn)
        self.restart_check = RestartCheck(logger)
        self.left_out: list[tuple[str, LeftOut]] = []  # of evaluations, by split, until their scores are logged
        self.timer = options.timer(runtime.device)
        self.throughput = Throughput(self.model, runtime.device, self.world)
        self.hooks = Hooks(experiment.hooks, experiment)
        self.hooks.bind()
        self.stream = self._stream()
        tolerant = any(reader.feed.most_unreadable is not None for reader in self.stream.readers)
        self.stream.loads_together = self.world.size > 1 and (tolerant or experiment.compute.timeout is not None)
        self.consensus = Consensus(self.world, signals, self.timer, self.stream, stop_rules=options.stop_rules)

        late_hooks = bool(self.hooks.users_events & {"after_batch", "before_update"})
        self.sync = GradientSync(self.model, runtime, self.consensus.gather, self.stream, late_hooks=late_hooks)
        self.callbacks = StepCallbacks(
            after_batch=list(self.hooks.calls["after_batch"]),
            before_update=list(self.hooks.calls["before_update"]),
            may_keep_gradients=not self.hooks.users_events.isdisjoint(("after_batch", "before_update", "after_step")),
        )
        self.capture = Capture(runtime, logger.inform, logger.warn)
        self.train_steps = [self._train_step(name) for name in experiment.objectives]
        self.optimizers = [optimizer for each in self.train_steps for optimizer in each.optimizers]
        self.rates = [each.rates for each in self.optimizers]
        self.modes = OptimizerModes(self.optimizers, self.hooks.enforce)
        metrics = {name: metric for each in self.train_steps for name, metric in each.metrics.items()}
        self.log = TrainingLog(self.model, metrics, runtime, seed)
        self.validator = self._validator()
        for reader in self.validator.readers():
            reader.source.follow_epochs_of([each.source for each in self.stream.readers])

        weights = {"model": parts.ModelWeights(self.model), "optimizers": parts.Optimizers(self.optimizers)}
        self.non_finite = NonFiniteScan(weights, self.world)
        self.recovery = Recovery(experiment.recover, self.log.windows, self.non_finite.find, self.world)
        self.scored = parts.ScoredWeights(self.model, self.world)
        self.flags = parts.TrainingFlags(self.model)
        self.settled, self.settings = parts.Settled(), parts.StoredSettings({})
        self.checkpointer = Checkpointer(
            weights | self._other_parts() | extra_state_parts(self.model, self.world),
            folder.checkpoints,
            self.world,
            placements_for(self.model, runtime),
            self.non_finite,
            before_commit=logger.sync,
        )

    def _stream(self) -> Stream:
        feeds = training_feeds(self.experiment.data)
        stream = Stream(feeds, self.seed, self.experiment.accumulate, self.notices, self.world)
        if most := self.options.most_batches:
            for reader in stream.readers:
                reader.source.limit = min(reader.source.limit or most, most)
        return stream

    def _train_step(self, name: str) -> TrainStep:
        kind = ManualStep if self.experiment.objectives[name].manual else TrainStep
        return kind(
            name,
            self.experiment.objectives[name],
            self.model,
            self.runtime,
            sync=self.sync,
            callbacks=self.callbacks,
            capture=self.capture,
            timer=self.timer,
            seed=self.seed,
            skips=isinstance(self.experiment.recover, Skip),
            tally=self.consensus.tally if name == next(iter(self.experiment.objectives)) else Tally(),
        )

    def _validator(self) -> Validator:
        experiment = self.experiment
        return Validator(
            [self.evaluator(validate, "val") for validate in experiment.validations],
            self.model,
            {name: partial(self.hooks.weights_to_score, name) for name in self.hooks.averages},
            keep=experiment.keep.best,
            reserved=["train", "event"] if experiment.test is None else ["train", "event", "test"],
            watch=self.hooks.show_batch,
            timer=self.timer,
            signals=self.signals,
        )

    def _other_parts(self) -> dict[str, Part]:
        """The names are those of the stored format."""
        averages = {
            AVERAGE + name: parts.AveragedWeights(partial(self.hooks.overrides_of, name), self.model, self.scored)
            for name in self.hooks.averages
        }
        loop: dict[str, Part] = {
            "settled": self.settled,
            "reason": self.consensus,
            "stream": parts.StreamPosition(self.stream),
            "windows": self.log,
            "objectives": Group({each.name: each for each in self.train_steps}),
            "validator": self.validator,
            "recovery": self.recovery,
            "switches": self.flags,
            "settings": self.settings,
            "non_finite_from_start": self.non_finite,
        }
        return {
            "training_weights": self.modes,
            "scored": self.scored,
            **averages,
            "hooks": self.hooks,
            "loop": Group(loop, per_process=True),
        }

    def evaluator(self, validate: Validate, single: str) -> Evaluator:
        objectives = self.experiment.objectives
        evaluator = Evaluator(validate, single, self.model, objectives, self.runtime, self.seed, self.notices)
        left_out = self.left_out
        evaluator.left_out = lambda split, each: left_out.append((split, each))
        return evaluator

    def parameters(self) -> list[Tensor]:
        """Those that the optimizers hold, in the model or outside it."""
        return [parameter for each in self.optimizers for parameter in each.parameters()]

    def frozen(self) -> set[str]:
        """The names of what training leaves alone, in the model and in reviews that hold a teacher."""
        reviews = [each.review for each in self.experiment.objectives.values() if isinstance(each.review, nn.Module)]
        return frozen_names([self.model, *reviews], self.parameters())

    def parameter_counts(self) -> dict[str, int]:
        trained = {id(parameter) for parameter in self.parameters()}
        parameters = list(self.model.parameters())
        trainable = sum(each.numel() for each in parameters if each.requires_grad and id(each) in trained)
        return {
            "trainable": trainable,
            "frozen": sum(each.numel() for each in parameters) - trainable,
            "non_zero": sum(map(count_non_zero, parameters)),
        }

    def check_first_batch(self, step: int) -> None:
        """After the first step: whether the data went on as it would have without the restart."""
        reader = self.stream.reader
        digests = self.world.all_gather(reader.compared)
        self.restart_check.compare_batches(step, digests, warn=not reader.source.known_to_differ)

    def prepare_to_save(self) -> None:
        """After the first step: refuses a carry or an output that cannot be stored, and makes room for the moments."""
        carry = {each.name or "state": each.forward.carry for each in self.train_steps}
        encoded({"carry": carry, "output": {split: window.outputs for split, window in self.log.windows.items()}})
        with self.modes.evaluating():
            self.checkpointer.reserve()

    def close(self) -> None:
        self.stream.close()
        self.validator.close()
        for rates in self.rates:
            rates.release()
        for each in self.train_steps:
            each.close()
        self.capture.close()
        self.sync.close()
        self.checkpointer.close()
