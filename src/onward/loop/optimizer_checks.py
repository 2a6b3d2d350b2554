"""Refuses optimizers and schedulers that are not wired to the run as their author must have meant."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

from torch.optim import Optimizer

from onward.base.errors import UsageError, listed
from onward.compute.optimizers import non_model_parameters
from onward.compute.weights import by_plain_name
from onward.loop.experiment import Experiment
from onward.loop.training import Training
from onward.loop.undeclared import scope_of
from onward.objects.baseline import Baseline
from onward.objects.watched import Root
from onward.step.train_step import TrainStep

_scheduled: WeakSet[Optimizer] = WeakSet()  # a later phase of training may go on without the scheduler


def in_reach(experiment: Experiment, roots: Sequence[Root] = (Root.MODEL, Root.SCORING, Root.OTHER)) -> list[object]:
    """Lists what the model, the reviews and the hooks can reach, and so may use at any time."""
    scope = replace(scope_of(experiment), closed=())
    return list(Baseline(scope, roots=list(roots), reads_arrays=False).objects.values())


def note_schedulers(training: Training) -> None:
    _scheduled.update(rates.optimizer for rates in training.rates if rates.scheduler)


def check_schedulers(training: Training) -> None:
    for rates in training.rates:
        if rates.guessed_interval:
            raise UsageError(
                f"the {type(rates.scheduler).__name__} may count steps or epochs; say which, with "
                "schedule=Stepped(scheduler, every='1 step') or schedule=Stepped(scheduler, every='1 epoch')"
            )
        if _has_idle_scheduler(rates.optimizer, training):
            raise UsageError(
                f"a scheduler was made for the {type(rates.optimizer).__name__}, but nothing steps it; give the "
                "Objective schedule=Stepped(scheduler, every='1 epoch') or every='1 step', or do not make it"
            )


def _has_idle_scheduler(optimizer: Optimizer, training: Training) -> bool:
    """Tells whether it has a scheduler that nothing can step. Each leaves a wrapper around `optimizer.step`."""
    if not hasattr(optimizer.step, "_wrapped_by_lr_sched") or optimizer in _scheduled:
        return False
    if getattr(optimizer, "_opt_called", False):  # by an earlier phase
        return False
    steppers = [value for value in in_reach(training.experiment) if hasattr(type(value), "step")]
    return not any(getattr(value, "__dict__", {}).get("optimizer") is optimizer for value in steppers)


def check_gradients(training: Training, train_step: TrainStep) -> None:
    """Finds, after an objective's first update, weights that were replaced: their successors got the gradient.

    Weights in no optimizer are no fault by themselves, as a probe's backbone shows; nor are those outside the model.
    """
    held, named = set(map(id, training.parameters())), by_plain_name(training.model.named_parameters())
    missed = [name for name, parameter in named.items() if parameter.grad is not None and id(parameter) not in held]
    if not missed:
        return
    outside = [
        parameter
        for state in train_step.optimizers
        for parameter in non_model_parameters(state.optimizer, training.model)
    ]
    idle = {id(parameter) for parameter in outside if parameter.requires_grad and parameter.grad is None}
    if idle and idle - set(map(id, in_reach(training.experiment))):
        fault = "one holds weights that are no longer in the model"
    elif _trains_nothing(training, train_step):
        fault = "nothing that one holds is trained"
    else:
        return
    raise UsageError(
        f"no optimizer holds {listed(missed, 5)}, while {fault}. Make the optimizer after the model's last change, "
        "and call requires_grad_(False) on what is not to be trained"
    )


def _trains_nothing(training: Training, train_step: TrainStep) -> bool:
    """Tells whether all that the optimizers hold is frozen, or lies outside the model and has got no gradient."""
    if len(training.train_steps) > 1 or train_step.objective.manual or not training.has_stock_optimizers:
        return False  # another objective may give the gradients, or the user's code may have cleared them
    own = set(map(id, training.model.parameters()))
    return not any(
        weight.grad is not None or (weight.requires_grad and id(weight) in own) for weight in training.parameters()
    )
