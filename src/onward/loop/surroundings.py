"""What a score depends on beside the model's weights: annealed values, a loss's parameters, a review's state."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from onward.compute.distributed.world import current_world
from onward.compute.dtensor import mesh_of
from onward.compute.optimizers import load_non_model_parameters, non_model_parameters
from onward.core.clock import Clock
from onward.core.errors import OnwardWarning
from onward.core.nested import is_stateful, map_leaves
from onward.loop.checkpointer import own_states
from onward.loop.hook import builtin_hooks
from onward.step.optimizer import labelled
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.codec import Placement

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


@contextmanager
def surroundings_of(saved: AnyCheckpoint, trainer: Trainer, clock: Clock) -> Iterator[None]:
    """For a while, they are as they were at that checkpoint, whose time is `clock`."""
    with ExitStack() as stack:
        for hook in builtin_hooks(trainer.hooks):
            stack.enter_context(hook.held_at(trainer, clock))
        for load, own, stored in _states(saved, trainer):
            stack.callback(load, own)
            load(stored)
        yield


def adopt_surroundings(saved: AnyCheckpoint, trainer: Trainer, clock: Clock) -> None:
    """The same for good, in a trainer that has just been built."""
    methods = builtin_hooks(trainer.hooks)
    for hook in methods:
        hook.bind(trainer)
    for hook in methods:
        hook.seek(trainer, clock)
    for load, _, stored in _states(saved, trainer):
        load(stored)


def _states(saved: AnyCheckpoint, trainer: Trainer) -> list[tuple[Callable[[Any], object], Any, Any]]:
    """For each holder of such state: how to load it, a copy of what it has, and what the checkpoint has."""
    device = next((each.device for each in trainer.model.parameters()), "cpu")
    mesh = mesh_of(trainer.model)
    loop = cache(lambda: own_states(saved, current_world(), Placement(lambda _: device, mesh))[0])
    optimizers = cache(lambda: saved.read("optimizers", Placement(mesh=mesh)))
    states: list[tuple[Callable[[Any], object], Any, Any]] = []
    for name, objective in trainer.objectives.items():
        review: Any = objective.review
        if is_stateful(review) and (stored := loop()["objectives"].get(name, {}).get("review")) is not None:
            states.append((partial(_load_review, review), map_leaves(_copied, review.state_dict()), stored))
        for key, optimizer in objective.optimizers.items():
            if own := [each.detach().clone() for each in non_model_parameters(optimizer, trainer.model)]:
                stored = optimizers().get(labelled(name, "optimizer", key), {}).get("outside", [])
                states.append((partial(load_non_model_parameters, optimizer, trainer.model), own, stored))
    return states


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf if is_lazy(leaf) else leaf.detach().clone()
    return copy.deepcopy(leaf)


def _load_review(review: Any, state: Any) -> None:
    """The weights of a run may serve a trainer with another review, as for predicting."""
    try:
        review.load_state_dict(state)
    except (RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        warnings.warn(f"the checkpoint's review state does not fit this review: {reason}", OnwardWarning, stacklevel=1)
