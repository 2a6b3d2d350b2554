"""What a checkpoint is made of: named parts, each of which saves and loads itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ResumeInfo:
    """How the run that loads a checkpoint differs from the one that saved it.

    Attributes:
        settings: Those of the run that loads it.
        changed: The checkpoint's value of each setting that now has another.
        same_processes: Whether it has as many processes.
        current: The model and the optimizers are those that the checkpoint was made from, perhaps edited since.
        in_memory: They are current and the run has no folder, so they go on as they stand.
    """

    settings: Mapping[str, Any]
    changed: Mapping[str, Any]
    same_processes: bool
    current: bool
    in_memory: bool


class Part:
    """One named piece of a checkpoint.

    Attributes:
        holds_weights: Its tensors must be finite. They are read on the host, to be copied into tensors that exist.
        derived: It is stored for those who read the checkpoint, and a resumed run does not load it.
        per_process: Each process has a state of its own.
        rewinds: It returns to an earlier checkpoint in a back-off or a rollback.
    """

    holds_weights = False
    derived = False
    per_process = False
    rewinds = False

    def state_dict(self) -> Any:
        raise NotImplementedError

    def load_state_dict(self, state: Any, resume: ResumeInfo) -> None:
        raise NotImplementedError

    def own(self, state: Any) -> Any:
        """Selects the entries of a `per_process` part's state that may differ between the processes."""
        return state

    def merge(self, state: Any) -> None:
        """After loading, takes over one process's sums. On a new number of processes, the first takes those of all."""

    def rewind(self, state: Any) -> None:
        raise NotImplementedError


class Group(Part):
    """Parts that are stored as one dict. A part that a checkpoint lacks stays as it is."""

    def __init__(self, parts: Mapping[str, Part], *, per_process: bool = False) -> None:
        self._parts, self.per_process = parts, per_process

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name], resume)

    def merge(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in state:
                part.merge(state[name])
