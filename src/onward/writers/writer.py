"""The protocol for trackers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """One line of the run's history.

    Attributes:
        step: Completed steps.
        epoch: Completed epochs.
        split: "train", a set's name, "test", a set's name with an average's ("val/ema"), or "event".
        values: Numbers by name. An event's also hold text.
        media: By name: an `Image`, `Audio`, text, a matplotlib figure, or a histogram's `counts`.
    """

    step: int
    epoch: int
    split: str
    values: Mapping[str, Any]
    media: Mapping[str, Any] = field(default_factory=dict)


class Writer:
    """Sends a run's records elsewhere: pass it as `fit(writers=[...])`. Only `write` is required.

    Only the main process calls a writer. The methods that begin with `onward_` do so to stay clear of a subclass's own.
    """

    def onward_describe(self, run: Mapping[str, Any]) -> None:
        """Called first, also if the run is finished already.

        Args:
            run: Its `id`, which stays the same across restarts and moves; its `name`; its `folder`, a `Path` or None;
                its `status`; the user's `config` and the trainer's `settings`, both with dotted names; a fork's
                `parent`, with `id`, `name` and `step`, or None; and under `info` the rest of run.json.
        """

    def start(self, step: int) -> None:
        """Records from `step` on are about to be written; any that an earlier attempt sent are void."""

    def write(self, record: Record) -> None:
        raise NotImplementedError

    def onward_timings(self, line: Mapping[str, Any]) -> None:
        """Called with each line of timings.jsonl: a log window's speed, or an `event` such as "resume" or "energy"."""

    def onward_outcome(self, outcome: Mapping[str, Any]) -> None:
        """Called before `close`, with the `status` ("finished", "interrupted" or "failed"), `reason` and `result`."""

    def close(self) -> None:
        """`fit` is over, however it ended."""
