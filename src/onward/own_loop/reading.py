"""Reads a step of the user's loop for the proof: its gradients and rates at each update, and how the weights move."""

import math
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from onward.base.seeding import has_drawn
from onward.compute.dtensor import local
from onward.core.core import Core
from onward.core.sketches import joined, norm, sample, sketch, sum_of_squares
from onward.own_loop.state import State
from onward.runs.records import Reading, Sketch


class StepReader:
    """Logged values take no part, since a loop may log no loss, or come to log it in another way."""

    def __init__(self, core: Core, state: State) -> None:
        self._state, self._world = state, core.world
        state.reshard()
        self._moves = core.moves(list(state.leaves().values()))
        self._squares: dict[str, float] = {}
        self._rates: dict[str, float] = {}
        self._sketches: dict[str, Sketch] = {}
        self._updates = 0
        self.batches: list[str] = []

    def note_update(self, optimizer: Optimizer) -> None:
        """Reads an optimizer just before its step. Of one that steps more than once, the first counts."""
        if not self._updates:
            self._moves.end_stage("its passes do")
        self._updates += 1
        for state in self._state.optimizers:
            # A wrapper, such as Accelerate's, shares the groups of the optimizer that it steps.
            is_stepped = state.optimizer.param_groups is optimizer.param_groups
            if is_stepped and f"{state.label}'s gradient norm" not in self._squares:
                self._rates |= state.rates.logged()
                self._note_gradients(state.label, state.parameters())

    def _note_gradients(self, owner: str, parameters: Iterable[Tensor]) -> None:
        gradients = {id(parameter): parameter.grad for parameter in parameters if parameter.grad is not None}
        self._squares[f"{owner}'s gradient norm"] = sum_of_squares([norm(local(value)) for value in gradients.values()])
        self._sketches[f"the gradients of the {owner}"] = sketch(sample(gradients))

    def reading(self) -> Reading:
        """Joins what all processes have read."""
        self._state.reshard()
        if not self._updates:  # it accumulates, or updates the weights by hand
            self._note_gradients("model", self._state.leaves().values())
        self._moves.end_stage("its update does")
        own = self.batches, self._squares, has_drawn(), self._sketches, self._moves.sketches
        batches, squares, drew, gradients, moves = zip(*self._world.all_gather(own), strict=True)
        sizes = {name: math.sqrt(sum(theirs.get(name, 0.0) for theirs in squares)) for name in squares[0]}
        values: dict[str, float | None] = {"number of updates": self._updates, **self._rates}
        values |= {name: size if math.isfinite(size) else None for name, size in sizes.items()}
        portable = not any(drew) and self._world.size == 1
        return Reading(
            [batch for some in batches for batch in some], values, portable, joined(gradients), joined(moves)
        )


def shows_nothing(reading: Reading) -> bool:
    """Tells whether the step has made no gradient and moved no weight, as one of a validation does."""
    return not any(any(found.projections) for found in (reading.gradients | reading.moves).values())


def have_other_rates(first: Reading, second: Reading) -> bool:
    return any("lr" in name.split("/") and second.values.get(name, rate) != rate for name, rate in first.values.items())
