"""Gives an experiment the state of a checkpoint: to be scored, or for good."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from onward.base.clock import Clock
from onward.base.durations import duration
from onward.base.errors import OnwardWarning
from onward.base.nested import is_stateful, map_tensors
from onward.checkpoints.checkpointer import read_own, weights_placement
from onward.checkpoints.codec import Placement
from onward.checkpoints.find import Found
from onward.checkpoints.tensor_files import read_part
from onward.checkpoints.weights import average_meant, found_weights, mean_of
from onward.compute.distributed.world import current_world
from onward.compute.dtensor import mesh_of, whole
from onward.compute.master_weights import widen_as_stored, widen_trained
from onward.compute.meta_model import allocate, initialise, waits_for_values
from onward.compute.optimizers import assign, non_model_parameters, outside_parameters, with_values
from onward.compute.tensors import contiguous, exact_copy, map_dense
from onward.compute.weights import as_in_training, load_into, swapped
from onward.loop.experiment import Experiment
from onward.loop.hook import BuiltinHook, Hooks
from onward.loop.undeclared import undeclared_at
from onward.runs.checkpoint import Checkpoint, CheckpointFolder
from onward.runs.layout import HOOKS, LOOP, OPTIMIZERS
from onward.step.loss_weights import set_loss_weights
from onward.step.objective import optimizers_of
from onward.step.optimizer import labelled


@contextmanager
def at_checkpoint(
    experiment: Experiment, found: Found, average: bool | str | None, *, for_good: bool = False
) -> Iterator[Clock]:
    """Puts the weights, and all else that a score depends on, as they were at a checkpoint. Gives its clock.

    `average` is as in `load_weights`. "" means what a plain validation scores: the live weights, or an adapter's own.
    """
    model, saved = experiment.model, found.saved
    experiment.remembered.shape_model_for(saved)
    horizon = saved.about.horizon or (found.info and found.info.horizon)  # a fork's may be its parent's
    clock = saved.clock(duration(horizon or experiment.until))
    hooks = Hooks([hook for hook in experiment.hooks if isinstance(hook, BuiltinHook)], experiment)
    allocate(model, "cpu")
    with as_in_training(model), ExitStack() as undo:
        if for_good:
            hooks.bind()
            hooks.seek(clock)
        else:
            undo.enter_context(hooks.held_at(clock))  # first, while all is as the user left it
        for load, own, stored in _auxiliary_states(experiment, saved, for_good=for_good):
            if not for_good:
                undo.callback(load, own)
            load(stored)
        weights = found_weights(found, average, weights_placement(model))
        if experiment.compute.precision and mesh_of(model) is None:
            widen_trained(model, optimizers := optimizers_of(experiment.objectives))
            widen_as_stored(model, optimizers, weights)
        if for_good:
            assign(_outside_values(experiment, found, average))
        else:
            undo.enter_context(with_values(_outside_values(experiment, found, average)))
        # A lazy model, or one from the meta device, has no weights of its own to get back.
        if for_good or waits_for_values(model) or any(map(is_lazy, model.state_dict(keep_vars=True).values())):
            load_into(model, weights)
            initialise(model, found.seed())
        else:
            undo.enter_context(swapped(model, weights))
        undo.enter_context(undeclared_at(experiment, saved, for_good=for_good))
        for hook in experiment.hooks:  # an adapter's, whose callbacks may hold weights
            if (held := getattr(hook, "_at_checkpoint", None)) and hook.name in saved.hooks_with_state:
                stored = read_own(saved, HOOKS, current_world(), Placement())[hook.name]
                theirs = average is not False and average_meant(saved, average, scored=False) in ("", hook.name)
                undo.enter_context(held(stored, weights=theirs, for_good=for_good))
                if found.others or not theirs:  # a callback may have loaded weights of its own choice
                    load_into(model, found_weights(found, average, weights_placement(model)))
        yield clock


def whole_weights(experiment: Experiment, found: Found, average: bool | str | None) -> dict[str, Any]:
    """Reads a state dict on the CPU. Of a sharded run in memory, each process has only its own rows."""
    mesh = None if isinstance(found.saved, CheckpointFolder) else mesh_of(experiment.model)
    weights = found_weights(found, average, Placement(mesh=mesh))
    return dict(map_tensors(lambda weight: contiguous(map_dense(lambda part: whole(part).cpu(), weight)), weights))


class _AuxiliaryState(NamedTuple):
    """How to load it, a copy of what its holder has, and what the checkpoint has."""

    load: Callable[[Any], object]
    own: Any
    stored: Any


def _auxiliary_states(experiment: Experiment, saved: Checkpoint, *, for_good: bool) -> list[_AuxiliaryState]:
    """Lists the reviews' states and the weights of the losses."""
    model = experiment.model
    device = next((parameter.device for parameter in model.parameters()), "cpu")
    mesh = mesh_of(model)
    loop = cache(lambda: read_own(saved, LOOP, current_world(), Placement(lambda _: device, mesh)))
    states = []
    for name, objective in experiment.objectives.items():
        review: Any = objective.review
        if is_stateful(review) and (stored := loop()["objectives"].get(name, {}).get("review")) is not None:
            own = exact_copy(review.state_dict())
            states.append(_AuxiliaryState(partial(_load_review, review), own, stored))
        if objective.weights is not None:
            stored = loop()["objectives"].get(name, {}).get("weights", {})
            if for_good:  # those that no hook has touched are the user's to choose
                declared = saved.settings.get(labelled(name, "weights", "")) or {}
                stored = {term: weight for term, weight in stored.items() if weight != declared.get(term)}
            states.append(_AuxiliaryState(partial(set_loss_weights, objective), dict(objective.weights), stored))
    return states


def _outside_values(experiment: Experiment, found: Found, average: bool | str | None) -> dict[Tensor, Tensor]:
    """Reads the trained parameters that are not the model's, such as a loss's, averaged as the weights are."""
    model, placement = experiment.model, Placement(mesh=mesh_of(experiment.model))
    if not (outside := outside_parameters(optimizers_of(experiment.objectives), model)):
        return {}

    def read(saved: Checkpoint) -> dict[str, Tensor]:
        states = read_part(saved, OPTIMIZERS, placement)
        live: dict[Tensor, Tensor] = {}
        for name, objective in experiment.objectives.items():
            for key, optimizer in objective.optimizers.items():
                own = non_model_parameters(optimizer, model)
                stored = states.get(labelled(name, "optimizer", key), {}).get("outside", [])
                if [weight.shape for weight in own] == [values.shape for values in stored]:
                    live |= zip(own, stored, strict=True)
        hook = average_meant(saved, average, scored=found.as_scored)
        averages = read_part(saved, HOOKS, placement)[hook].get("averages", {}) if hook else {}
        return {name: averages.get(name, live[weight]) for name, weight in outside.items() if weight in live}

    return {outside[name]: values for name, values in mean_of(map(read, (found.saved, *found.others))).items()}


def _load_review(review: Any, state: Any) -> None:
    """Loads a review's state if it fits. A run's weights may serve a trainer with another review, as for predicting."""
    try:
        review.load_state_dict(state)
    except (RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        warnings.warn(f"the checkpoint's review state does not fit this review: {reason}", OnwardWarning, stacklevel=1)
