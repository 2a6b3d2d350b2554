"""Checks that a resumed run repeats what the attempt before it had done beyond the checkpoint."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from onward.store.files import strict
from onward.store.jsonl import Line
from onward.store.restarts import DIFFERS, EVENT, SKIPPED, VERIFIED
from onward.writers.logger import RunLogger
from onward.writers.resumed_log import is_from_test
from onward.writers.writer import Record, Writer

# Names under which users log what the machine did. Such values never repeat, and the training does not depend on them.
_MEASURES_THE_MACHINE = re.compile(
    r"(?<![a-z])(time|timestamp|runtime|wall|walltime|clock|elapsed|duration|eta|hours|minutes|seconds?|secs?|ms|ns"
    r"|per.s|speed|throughput|latency|[fist]ps|t?flops|mfu|gpu|cpu|mem|memory|v?ram|rss|[mg]i?b|kwh)(?![a-z])|/s$",
    re.IGNORECASE,
)


class RestartCheck(Writer):
    """Compares the lines that are logged again, and the first batch, with those of the attempt before.

    It warns of the first difference only, since all later ones follow from it. Each finding is a line of timings.jsonl.
    """

    def __init__(self, logger: RunLogger) -> None:
        self._logger = logger
        self._active = self._lines_agree = False
        self._resumed_at = 0
        self._earlier: Iterator[Line] = iter(())
        self._next_earlier: Line | None = None
        self._at_step: dict[str, tuple[Line, int | None]] = {}  # by split: the earlier line, and its predecessor's step
        self._previous: dict[str, int] = {}  # by split: the step of this attempt's last line
        self._rollbacks: set[int] = set()  # the steps of those that only one of the attempts has

    def begin(self, step: int, dropped: Iterable[Line]) -> None:
        """`dropped` are the lines that the log had beyond the checkpoint of `step`."""
        self._active, self._resumed_at = True, step
        self._earlier = (line for line in dropped if isinstance(line.get("split"), str) and not is_from_test(line))
        self._next_earlier = next(self._earlier, None)
        if self._next_earlier is not None:
            self._logger.writers.append(self)

    def skip(self, step: int, reason: str) -> None:
        """For a restart after which differences are expected."""
        self._logger.time(step, {"event": EVENT, "outcome": SKIPPED, "reason": reason})

    def compare_batches(self, step: int, digests: list[tuple[str, str] | None], *, warn: bool) -> None:
        """`digests` has, for each process that can tell, those of its next batch before and after the restart."""
        known = {rank: pair for rank, pair in enumerate(digests) if pair is not None}
        if not self._active or not known:
            return
        for rank, (before, now) in known.items():
            if before != now:
                where = f" on rank {rank}" if len(digests) > 1 else ""
                what = f"the data{where} was to go on with the batch {before} and goes on with {now}"
                self._differs(step, "data", what, warn=warn)
                return
        self._logger.time(step, {"event": EVENT, "outcome": VERIFIED, "by": "data"})

    def write(self, record: Record) -> None:
        if not self._active or not record.values:
            return
        if record.split == "event":  # a user's events may well tell of the restart itself
            self._take_event(record.step, record.values.get("event"))
            return
        self._read_earlier_up_to(record.step)
        previous, self._previous[record.split] = self._previous.get(record.split), record.step
        line, its_previous = self._at_step.get(record.split, ({}, None))
        if self._rollbacks:  # they fall at log steps, so another `log_every` takes the run another way
            self._active = False
        # A training line holds the means since the one before. At the checkpoint's own step, lines are provisional.
        if self._active and line.get("step") == record.step != self._resumed_at and its_previous == previous:
            self._compare(record, line)

    def _read_earlier_up_to(self, step: int) -> None:
        while (line := self._next_earlier) is not None and line["step"] <= step:
            if line["split"] == "event":
                self._take_event(line["step"], line.get("event"))
            else:
                before, _ = self._at_step.get(line["split"], ({}, None))
                self._at_step[line["split"]] = line, before.get("step")
            self._next_earlier = next(self._earlier, None)

    def _take_event(self, step: int, name: Any) -> None:
        if name == "rollback":
            self._rollbacks ^= {step}
        elif name == "out_of_memory":  # split batches round otherwise, and the run has said so
            self._active = False

    def _compare(self, record: Record, earlier: Line) -> None:
        for name, now in strict(dict(record.values)).items():
            if earlier.get(name, now) != now and ("loss" in name or not _MEASURES_THE_MACHINE.search(name)):
                what = f"the {record.split} {name} was {_shown(earlier[name])} and is now {_shown(now)}"
                self._differs(record.step, "lines", what, warn=True)
                return
        if not self._lines_agree:
            self._lines_agree = True
            self._logger.time(record.step, {"event": EVENT, "outcome": VERIFIED, "by": "lines"})

    def _differs(self, step: int, by: str, what: str, *, warn: bool) -> None:
        self._active = False
        self._logger.time(step, {"event": EVENT, "outcome": DIFFERS, "by": by, "reason": what})
        if warn:
            self._logger.warn(
                f"the resumed run differs from the attempt before it: at step {step}, {what}. Likely causes are state "
                "outside a state_dict (trainer.check() finds it), kernels that are not deterministic (pass "
                "Compute(deterministic=True)), other hardware, or changed code"
            )


def _shown(value: Any) -> str:
    return "not finite" if value is None else repr(value)
