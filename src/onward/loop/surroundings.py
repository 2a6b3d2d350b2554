"""What a score depends on beside the model's weights: annealed values, a loss's parameters, a review's state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from onward.compute.optimizers import load_outside, outside
from onward.core.clock import Clock
from onward.core.nested import is_stateful
from onward.loop.hook import Hooks
from onward.loop.updater import labelled
from onward.store.codec import Placement
from onward.store.shelf import Saved

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer


@contextmanager
def surroundings_of(saved: Saved, trainer: Trainer, clock: Clock) -> Iterator[None]:
    """For a while, they are as they were at that checkpoint, whose time is `clock`."""
    with ExitStack() as stack:
        for hook in Hooks(trainer.hooks).methods:
            stack.enter_context(hook.held_at(trainer, clock))
        for load, own, stored in _states(saved, trainer):
            stack.callback(load, own)
            load(stored)
        yield


def adopt_surroundings(saved: Saved, trainer: Trainer, clock: Clock) -> None:
    """The same for good, in a trainer that has just been built."""
    methods = Hooks(trainer.hooks).methods
    for hook in methods:
        hook.bind(trainer)
    for hook in methods:
        hook.seek(trainer, clock)
    for load, _, stored in _states(saved, trainer):
        load(stored)


def _states(saved: Saved, trainer: Trainer) -> list[tuple[Callable[[Any], object], Any, Any]]:
    """For each holder of such state: how to load it, a copy of what it has, and what the checkpoint has."""
    device = next((each.device for each in trainer.model.parameters()), "cpu")
    read = cache(lambda part: saved.read(part, Placement(lambda _: device if part == "loop" else "cpu")))
    states: list[tuple[Callable[[Any], object], Any, Any]] = []
    for name, objective in trainer.objectives.items():
        review: Any = objective.review
        if is_stateful(review) and (stored := read("loop")["objectives"].get(name, {}).get("review")) is not None:
            states.append((review.load_state_dict, copy.deepcopy(review.state_dict()), stored))
        for key, optimizer in objective.optimizers.items():
            if own := [each.detach().clone() for each in outside(optimizer, trainer.model)]:
                stored = read("optimizers").get(labelled(name, "optimizer", key), {}).get("outside", [])
                states.append((partial(load_outside, optimizer, trainer.model), own, stored))
    return states
