"""What a way in gives the core."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import nn

from onward.base.durations import Duration
from onward.base.keep import Keep
from onward.base.ranking import Ranking
from onward.base.stateful import Part
from onward.checkpoints.checkpointer import NonFiniteScan
from onward.runs.records import Reading


class Intervals(Protocol):
    """When a run ends, saves and keeps. The core reads these at every step, so they may change meanwhile."""

    @property
    def until(self) -> Duration: ...

    @property
    def save_every(self) -> Duration | None: ...

    @property
    def keep(self) -> Keep: ...


class Workload:
    """What is trained, as far as saving and restoring must know it. A subclass overrides what applies to it.

    Attributes:
        parts: The state that gets files of its own, in the order in which it is loaded.
        loop_parts: Small state that may differ between processes. It is stored beside the core's own.
        non_finite: Scans the parts that hold weights.
        ranking: The best scores so far, whose checkpoints are kept.
        monitored_average: The average whose score is ranked, if it is not that of the live weights.
        splits: The names of all its data.
        completion: Makes the state fit to be scored or shipped, where that takes work which a mere pause may skip.
    """

    model: nn.Module
    parts: Mapping[str, Part]
    loop_parts: Mapping[str, Part] = {}
    non_finite: NonFiniteScan
    ranking: Ranking
    monitored_average: str | None = None
    splits: Collection[str] = ()
    completion: Callable[[], None] | None = None

    @property
    def is_steered(self) -> bool:
        """Whether the user's code runs between steps, and may set up there what a mere start does not."""
        return False

    @property
    def has_code_for_steps(self) -> bool:
        """Whether some of the user's code runs only in a real step, where `read_at_rest` does not reach."""
        return False

    def fit_to_save(self) -> bool:
        """Tells whether the state is sound. It may raise instead."""
        return True

    def as_saved(self) -> AbstractContextManager[None]:
        """Puts the weights in the form in which they are saved, for a while."""
        return nullcontext()

    def frozen(self) -> set[str]:
        """Names the tensors that have probably not changed since the last save."""
        return set()

    def needs(self) -> list[int]:
        """Lists the steps whose checkpoints the run may come back to."""
        return [entry.step for entry in self.ranking.top]

    def forget(self, steps: list[int]) -> None:
        """Goes on without the checkpoints of these steps, which are gone."""
        self.ranking.forget(steps)

    def read_at_rest(self, splits: Collection[str] | None) -> dict[str, Reading]:
        """Computes something from the weights as they stand and a batch of each of these splits, and leaves no trace.

        None asks for what is cheap enough in mid-run. A split that cannot be read so is left out.
        """
        return {}

    def evidence(self) -> dict[str, Any]:
        """Gives what was in hand when an exception came, such as the batch, to be stored with its traceback."""
        return {}
