"""The protocol for trackers."""

from collections.abc import Mapping
from typing import Any

from onward.runs.records import Record


class Writer:
    """A writer is a logger, which sends a run's metrics to an experiment tracker or anywhere else.

    Subclass it and pass it in `fit(writers=[...])`. Only `write` is required. Only the main process calls a writer. The
    methods that begin with `onward_` do so to stay clear of a subclass's own.

    Example:
        >>> class Printer(onward.Writer):
        ...     def write(self, record):
        ...         if record.split == "val":
        ...             print(record.step, sorted(record.values))
        >>> result = trainer.fit(writers=[Printer()])
        5 ['accuracy', 'loss']
        10 ['accuracy', 'loss']
    """

    def onward_describe(self, run: Mapping[str, Any]) -> None:
        """Receives the description of the run. It is called first, also if the run is finished already.

        Args:
            run: Its `id`, which stays the same across restarts and moves; its `name`; its `folder`, a `Path` or None;
                its `status`; the user's `config` and the trainer's `settings`, both with dotted names; a fork's
                `parent`, with `id`, `name` and `step`, or None; and under `info` the rest of run.json.
        """

    def start(self, step: int) -> None:
        """Announces that records from `step` on will follow. Any of those that an earlier attempt sent are void."""

    def write(self, record: Record) -> None:
        """Receives each line of the log, as a `Record`."""
        raise NotImplementedError

    def onward_timings(self, line: Mapping[str, Any]) -> None:
        """Receives each line of timings.jsonl: the throughput, or an `event` such as "resume" or "energy"."""

    def onward_outcome(self, outcome: Mapping[str, Any]) -> None:
        """Receives the `status` ("finished", "interrupted" or "failed"), `reason` and `result`, before `close`."""

    def close(self) -> None:
        """Runs when `fit` is over, however it ended."""
