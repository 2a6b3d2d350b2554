"""What a trainer trains: its steps, validator and hooks, built for one `fit`, as the core's workload."""

import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.clock import Tally
from onward.base.review import ReviewFunction
from onward.base.stateful import Group, Part
from onward.capture.capture import Capture
from onward.checkpoints.checkpointer import NonFiniteScan
from onward.checkpoints.frozen import frozen_names
from onward.checkpoints.saver import has_room
from onward.compute.graphs import GraphsFactory
from onward.compute.optimizers import is_stock
from onward.compute.tensors import count_non_zero, is_dense
from onward.compute.weights import weights_of
from onward.core.core import Core
from onward.core.parts import ModelWeights, ScoredWeights, TrainingFlags
from onward.core.sketches import joined
from onward.core.workload import Workload
from onward.data.feed import Feed
from onward.data.stream import Stream
from onward.evaluation.evaluator import Evaluator
from onward.evaluation.validate import Validate
from onward.loop.experiment import Experiment, plan_for
from onward.loop.hook import Hooks, offered
from onward.loop.readings import can_be_read_aside, put_back, read_at_rest, shows_a_move
from onward.loop.undeclared import UndoingValidator
from onward.metrics.timer import Timer, timer_for
from onward.metrics.training_log import TrainingLog
from onward.runs.layout import AVERAGE, HOOKS, MODEL, OPTIMIZERS, SCORED
from onward.runs.records import EVENT, ParameterCounts, Reading
from onward.step.gradient_sync import GradientSync
from onward.step.interface import StepCallbacks
from onward.step.manual import ManualStep
from onward.step.optimizer import Optimizers, all_parameters
from onward.step.optimizer_modes import OptimizerModes
from onward.step.recovery import Recovery, Skip
from onward.step.train_step import TrainStep

_IN_TRAINING = " (as in training)"


@dataclass(frozen=True)
class Overrides:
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


class _AveragedWeights(Part):
    """Saves an average as a whole state dict. What it takes from the model is taken as validation saw it."""

    holds_weights = derived = True

    def __init__(self, overrides: Callable[[], dict[str, Any] | None], model: nn.Module, scored: ScoredWeights) -> None:
        self._overrides, self._model, self._scored = overrides, model, scored

    def state_dict(self) -> dict[str, Any] | None:
        if (overrides := self._overrides()) is None:
            return None
        return (self._scored.weights or weights_of(self._model)) | overrides


class Training(Workload):
    """Builds the parts that learn and score, and hands each what it needs. `Loop` puts their work in order."""

    def __init__(
        self, experiment: Experiment, core: Core, stream: Stream, hooks: Hooks, overrides: Overrides, *, tests: bool
    ) -> None:
        self.experiment, self.model, self.stream, self.hooks = experiment, experiment.model, stream, hooks
        self.runtime, self.overrides, self._seed = core.runtime, overrides, core.run.seed
        self._left_out = core.feeder.left_out
        self._core: Core = weakref.proxy(core)  # a cycle would keep the model alive after the fit
        self._evaluators: list[Evaluator] = []

        late_hooks = bool(hooks.users_events & {"after_batch", "before_update"})
        self._sync = GradientSync(self.model, self.runtime, core.consensus.gather, stream, late_hooks=late_hooks)
        self.callbacks = StepCallbacks(
            after_batch=list(hooks.calls["after_batch"]),
            before_update=list(hooks.calls["before_update"]),
            may_keep_gradients=hooks.follow_backward,
        )
        self.capture = Capture(self.runtime, core.logger.inform, core.logger.warn)
        self.train_steps = [self._train_step(name, core) for name in experiment.objectives]
        self.optimizers = [optimizer for step in self.train_steps for optimizer in step.optimizers]
        self.rates = [optimizer.rates for optimizer in self.optimizers]
        self.modes = OptimizerModes(self.optimizers, hooks.enforce)
        metrics = {name: metric for step in self.train_steps for name, metric in step.metrics.items()}
        self.log = TrainingLog(self.model, metrics, self.runtime, self._seed)

        self.validator = self._validator(core)
        for reader in self.validator.readers():
            reader.source.follow_epochs_of([training.source for training in stream.readers])
        self.test = None
        if tests and experiment.test is not None:
            self.test = self.evaluator(plan_for(experiment, experiment.test), "test")
        self.splits = [*self.feeds(), stream.readers[0].name + _IN_TRAINING]
        self.ranking = self.validator.ranking
        # An adapter puts its own average in for each validation, so the plain scores are that one's.
        offers = {hook.name: give() for hook in hooks.all for give in offered([hook], "_scored_model")}
        self.swapped_in = {name: model for name, model in offers.items() if model is not None}
        monitored = self.validator.monitor.average if self.validator.monitor else None
        self.monitored_average = monitored or next(iter(self.swapped_in), None)
        self.completion = hooks.refresh_averages if hooks.averages else None

        weights = {MODEL: ModelWeights(self.model), OPTIMIZERS: Optimizers(self.optimizers)}
        self.non_finite = NonFiniteScan(weights, core.world)
        self.recovery = Recovery(experiment.recover, self.log.windows, self.non_finite.find, core.world)
        self.scored = ScoredWeights(self.model, core.world)
        self.flags = TrainingFlags(self.model)
        self.parts = weights | self._other_parts()
        self.loop_parts = {
            "windows": self.log,
            "objectives": Group({step.name: step for step in self.train_steps}),
            "validator": self.validator,
            "recovery": self.recovery,
            "switches": self.flags,
        }

    def _train_step(self, name: str, core: Core) -> TrainStep:
        objectives = self.experiment.objectives
        kind = ManualStep if objectives[name].manual else TrainStep
        return kind(
            name,
            objectives[name],
            self.model,
            self.runtime,
            sync=self._sync,
            callbacks=self.callbacks,
            capture=self.capture,
            timer=core.timer,
            seed=self._seed,
            skips=isinstance(self.experiment.recover, Skip),
            tally=core.consensus.tally if name == next(iter(objectives)) else Tally(),
        )

    def _validator(self, core: Core) -> UndoingValidator:
        experiment = self.experiment
        return UndoingValidator(
            [self.evaluator(validate, "val") for validate in experiment.validations],
            self.model,
            {name: partial(self.hooks.weights_to_score, name) for name in self.hooks.averages},
            keep=experiment.keep.best,
            reserved=["train", EVENT] if experiment.test is None else ["train", EVENT, "test"],
            watch=self.hooks.show_batch,
            timer=core.timer,
            signals=core.signals,
        )

    def _other_parts(self) -> dict[str, Part]:
        overrides: dict[str, Any] = {name: partial(self.hooks.overrides_of, name) for name in self.hooks.averages}
        overrides |= {name: partial(weights_of, model) for name, model in self.swapped_in.items()}
        averages = {AVERAGE + name: _AveragedWeights(give, self.model, self.scored) for name, give in overrides.items()}
        return {"training_weights": self.modes, SCORED: self.scored, **averages, HOOKS: self.hooks}

    def evaluator(self, validate: Validate, single: str) -> Evaluator:
        """Builds what scores the data of `validate`. One set on its own is called `single`."""
        objectives, notices, left_out = self.experiment.objectives, self.stream.notices, self._left_out
        evaluator = Evaluator(validate, single, self.model, objectives, self.runtime, self._seed, notices)
        evaluator.left_out = lambda split, sample: left_out.append((split, sample))
        self._evaluators.append(evaluator)
        return evaluator

    def feeds(self) -> dict[str, Feed]:
        """Gives all the data by split."""
        return {split: feed for split, (feed, _) in self._sets().items()}

    def _sets(self) -> dict[str, tuple[Feed, list[ReviewFunction]]]:
        """Gives each split's data, and the reviews that can read it without training."""
        usual = [objective.review for objective in self.experiment.objectives.values() if not objective.manual]
        sets = {
            reader.name: (reader.feed, usual if can_be_read_aside(reader.feed) else [])
            for reader in self.stream.readers
        }
        for evaluator in (validation.evaluator for validation in self.validator.validations):
            sets |= {name: (reader.feed, evaluator.reviews) for name, reader in evaluator.readers.items()}
        if self.test is not None:
            for name, reader in self.test.readers.items():
                sets[name if name == "test" else f"test/{name}"] = reader.feed, self.test.reviews
        return sets

    def parameters(self) -> list[Tensor]:
        """Lists the parameters that the optimizers hold, in the model or outside it."""
        return all_parameters(self.optimizers)

    def parameter_counts(self) -> ParameterCounts:
        trained = {id(parameter) for parameter in self.parameters()}
        weights = list(self.model.parameters())
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad and id(weight) in trained)
        frozen = sum(weight.numel() for weight in weights) - trainable
        return ParameterCounts(trainable, frozen, sum(map(count_non_zero, weights)))

    def close(self) -> None:
        self.validator.close()
        for rates in self.rates:
            rates.release()
        for step in self.train_steps:
            step.close()
        self.capture.close()
        self._sync.close()

    # What the core asks.

    def fit_to_save(self) -> bool:
        return self.recovery.fit_to_save()

    def as_saved(self) -> AbstractContextManager[None]:
        return self.modes.evaluating()

    def frozen(self) -> set[str]:
        """Names what training leaves alone, in the model and in reviews that hold a teacher."""
        return frozen_names(self._modules(), self.parameters())

    def needs(self) -> list[int]:
        return super().needs() + ([] if self.recovery.anchor is None else [self.recovery.anchor])

    def forget(self, steps: list[int]) -> None:
        super().forget(steps)
        if self.recovery.anchor in steps:
            self.recovery.anchor = None

    def read_at_rest(self, splits: Collection[str] | None) -> dict[str, Reading]:
        """Reads a batch of each split. Without `splits`, as in mid-run, only of the first validation set."""
        chosen = [reader.name for reader in self.validator.readers()[:1]] if splits is None else splits
        readings: dict[str, Reading] = {}
        for split, (feed, reviews) in self._sets().items():
            if split in chosen and reviews:
                with self.undone():
                    reading = read_at_rest(self.model, reviews, split, feed, self.runtime, self._seed, self._core.clock)
                readings |= {split: reading} if reading else {}
            if split + _IN_TRAINING in chosen and reviews and (reading := self._read_in_training(split, feed, reviews)):
                readings[split + _IN_TRAINING] = reading
        return readings

    def _read_in_training(self, split: str, feed: Feed, reviews: list[ReviewFunction]) -> Reading | None:
        """Shows what acts only in training, such as mixup or a frozen layer, where no step is left to do that."""
        core, groups = self._core, [group for state in self.optimizers for group in state.optimizer.param_groups]
        trained = [[weight for weight in group["params"] if weight.requires_grad] for group in groups]
        self._make_room_for_gradients()
        moves, traces = core.moves(), core.moves()
        with self.undone(), self.hooks.held_at(core.clock):
            reading = read_at_rest(self.model, reviews, split, feed, self.runtime, self._seed, core.clock, trained)
            moves.end_stage("its passes do")
        traces.end_stage("it has left done")
        if any(core.world.all_gather(shows_a_move(traces.sketches.values()))):
            core.checkpointer.wait()  # the review has changed trained weights, as one that normalises them does
            self.parts[MODEL].rewind(core.checkpointer.read(core.folder.checkpoints.open(core.clock.step), MODEL))
        return reading and replace(reading, moves=joined(core.world.all_gather(moves.sketches)))

    def _make_room_for_gradients(self) -> None:
        """Clears the last step's gradients if memory is short: the C heap keeps much of what a second set takes."""
        if any(objective.manual for objective in self.experiment.objectives.values()):
            return  # its gradients are state
        gradients: list[Any] = [weight.grad for weight in self.parameters() if is_dense(weight.grad)]
        if not has_room(self._core.world, sum(gradient.nbytes for gradient in gradients if gradient.is_cpu)):
            for optimizer in self.optimizers:
                optimizer.zero_grad()

    def undone(self) -> AbstractContextManager[None]:
        """Surrounds a pass that is made for the proof alone."""
        return put_back(self._modules(), self._core.undeclared.remember())

    def _modules(self) -> list[nn.Module]:
        reviews = [objective.review for objective in self.experiment.objectives.values()]
        return [module for module in (self.model, *reviews) if isinstance(module, nn.Module)]

    @property
    def is_steered(self) -> bool:
        return not {"before_step", "after_step", "after_validation"}.isdisjoint(self.hooks.users_events)

    @property
    def has_stock_optimizers(self) -> bool:
        return all(is_stock(state.optimizer) for state in self.optimizers)

    @property
    def has_code_for_steps(self) -> bool:
        return bool(self.hooks.users_events - {"start", "close"}) or not self.has_stock_optimizers

    def evidence(self) -> dict[str, Any]:
        holders = [step.evidence for step in self.train_steps] + [evaluator.evidence for evaluator in self._evaluators]
        return {name: value for held in holders for name, value in held.items()}
