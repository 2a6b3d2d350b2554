"""Keeps across a restart what hooks have written into `objective.weights`."""

from collections.abc import Mapping
from typing import Any

from onward.base.stateful import Part, ResumeInfo
from onward.step.objective import Objective


class LossWeights(Part):
    """Saves the weights, and restores them once the hooks have started, which thus always see the declared ones."""

    def __init__(self, prefix: str, objective: Objective) -> None:
        self._prefix, self._objective = prefix, objective
        self._stored: dict[str, Any] = {}

    def start(self) -> None:
        stored, self._stored = self._stored, {}
        set_loss_weights(self._objective, stored)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._objective.weights or {})

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        if not resume.in_memory:
            self._stored = {name: value for name, value in state.items() if not self._is_overruled(name, resume)}

    def _is_overruled(self, name: str, resume: ResumeInfo) -> bool:
        """Tells whether the user has changed the weight that is declared, or how it is annealed."""
        setting = self._prefix + "weights"
        if setting in resume.changed:
            before, now = resume.changed[setting] or {}, resume.settings[setting] or {}
            if before.get(name) != now.get(name):
                return True
        annealing = (f"hooks.anneal:weights.{name}.", f"hooks.anneal:{self._prefix}weights.{name}.")
        return any(changed.startswith(annealing) for changed in resume.changed)


def set_loss_weights(objective: Objective, weights: Mapping[str, Any]) -> None:
    """Sets the objective's weights in place, since the step holds that dict."""
    if objective.weights is not None:
        objective.weights.update({name: value for name, value in weights.items() if name in objective.weights})
