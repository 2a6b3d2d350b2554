"""Checks that a resumed run repeats the lines that the attempt before it had logged beyond the checkpoint."""

from collections.abc import Callable, Iterable, Iterator

from onward.runs.compare import first_difference
from onward.runs.events import Finding, RestartChecked
from onward.runs.records import END, Incident, Record, event_name, is_from_test
from onward.writers.logger import RunLogger
from onward.writers.writer import Writer


class RestartCheck(Writer):
    """Compares the lines that are logged again, and the first batch, with those of the attempt before.

    This finds what shows only some steps after the proof. By then the run has gone on, so a difference makes it not
    exact. Only the first is told, since all later ones follow from it. Each finding is a line of timings.jsonl.
    """

    def __init__(self, logger: RunLogger, not_exact: Callable[[str], None]) -> None:
        self._logger, self._not_exact = logger, not_exact
        self._active = self._lines_agree = False
        self._resumed_at = 0
        self._earlier: Iterator[Record] = iter(())
        self._next_earlier: Record | None = None
        # By split: an earlier line, and its predecessor's step.
        self._at_step: dict[str, tuple[Record, int | None]] = {}
        self._previous: dict[str, int] = {}  # by split: the step of this attempt's last line
        self._rollbacks: set[int] = set()  # the steps of those that only one of the attempts has

    def begin(self, step: int, dropped: Iterable[Record]) -> None:
        """Starts to compare with `dropped`, the lines that the log had beyond the checkpoint of `step`."""
        self._active, self._resumed_at = True, step
        self._earlier = (record for record in dropped if not is_from_test(record) and record.split != END)
        self._next_earlier = next(self._earlier, None)
        if self._next_earlier is not None:
            self._logger.writers.append(self)

    def skip(self, step: int, reason: str) -> None:
        """Records a restart after which differences are expected."""
        self._logger.time(RestartChecked(step=step, outcome=Finding.SKIPPED, reason=reason))

    def compare_batches(self, step: int, digests: list[tuple[str, str] | None]) -> None:
        """Compares, for each process that can tell, the digests of its next batch before and after the restart."""
        known = {rank: pair for rank, pair in enumerate(digests) if pair is not None}
        if not self._active or not known:
            return
        for rank, (before, now) in known.items():
            if before != now:
                where = f" on rank {rank}" if len(digests) > 1 else ""
                what = f"the data{where} was to go on with the batch {before} and goes on with {now}"
                self._differs(step, "data", what)
                return

    def write(self, record: Record) -> None:
        if not self._active or not record.values:
            return
        if event_name(record):  # a user's events may well tell of the restart itself
            self._take_event(record)
            return
        self._read_earlier_up_to(record.step)
        previous, self._previous[record.split] = self._previous.get(record.split), record.step
        earlier, its_previous = self._at_step.get(record.split, (None, None))
        if self._rollbacks:  # they fall at log steps, so another `log_every` takes the run another way
            self._active = False
        # A training line holds the means since the one before. At the checkpoint's own step, lines are provisional.
        if self._active and earlier and earlier.step == record.step != self._resumed_at and its_previous == previous:
            self._compare(earlier, record)

    def _read_earlier_up_to(self, step: int) -> None:
        while (record := self._next_earlier) is not None and record.step <= step:
            if event_name(record):
                self._take_event(record)
            else:
                before, _ = self._at_step.get(record.split, (None, None))
                self._at_step[record.split] = record, before.step if before else None
            self._next_earlier = next(self._earlier, None)

    def _take_event(self, record: Record) -> None:
        if event_name(record) == Incident.ROLLBACK:
            self._rollbacks ^= {record.step}
        elif event_name(record) == Incident.OUT_OF_MEMORY:  # split batches round otherwise, and the run has said so
            self._active = False

    def _compare(self, earlier: Record, record: Record) -> None:
        if difference := first_difference(earlier, record):
            self._differs(record.step, "lines", difference.text)
        elif not self._lines_agree:
            self._lines_agree = True
            self._logger.time(RestartChecked(step=record.step, outcome=Finding.VERIFIED, by="lines"))

    def _differs(self, step: int, by: str, what: str) -> None:
        self._active = False
        self._logger.time(RestartChecked(step=step, outcome=Finding.DIFFERS, by=by, reason=what))
        self._not_exact(f"it differs from the attempt before it, as at step {step} {what}")
