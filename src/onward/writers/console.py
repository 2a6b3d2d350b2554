"""What a person sees: a bar on a terminal or in a notebook, plain lines in a log file."""

import re
import sys
import textwrap
import time
from collections.abc import Mapping
from typing import Any

from onward.base.clock import Clock
from onward.base.durations import Count, Steps
from onward.base.secrets import masked
from onward.base.streams import ignoring_console_errors
from onward.compute.signals import in_notebook
from onward.runs.records import Record, is_training

_QUIET_SECONDS = 10  # the least gap between two training lines where there is no bar
_GROUPS_RATE = re.compile(r"((?:.*/)?lr(?:-[^/]+)?)/[^/]+")  # as "critic/lr/3", or "lr-AdamW/pg3" from Lightning
_MOST_RATES = 3


def show_values(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values.items()
    )


def show_record(record: Record) -> str:
    return f"step {record.step}  epoch {record.epoch}  {record.split}: {show_values(_with_few_rates(record.values))}"


def _with_few_rates(values: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the range of an optimizer's rates in place of each group's, where there are many."""
    owners = {
        name: match[1]
        for name, value in values.items()
        if isinstance(value, int | float) and (match := _GROUPS_RATE.fullmatch(name))
    }
    shown = {}
    for name, value in values.items():
        rates = [values[other] for other in owners if owners[other] == owners.get(name)]
        if len(rates) > _MOST_RATES:
            low, high = f"{min(rates):.4g}", f"{max(rates):.4g}"
            shown[f"{owners[name]}/*"] = low if low == high else f"{low} to {high}"
        else:
            shown[name] = value
    return shown


def show_text(text: str) -> str:
    """Indents a text, and escapes all that a terminal would act on."""
    shown = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text[:2000])
    return textwrap.indent(shown, "    ")


class Console:
    """Writes to standard error, or nothing at all if it is not `enabled`. A lost console is no error."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: Any = None
        self._count: Count | None = None
        self._last_training_line = -float("inf")

    def start_bar(self, clock: Clock, limit: Steps | Count | None) -> None:
        """Shows a progress bar, which counts in the unit of the limit."""
        self._count = count = limit if isinstance(limit, Count) else None
        with ignoring_console_errors():
            if self._enabled and (in_notebook() or (sys.stderr is not None and sys.stderr.isatty())):
                from tqdm.auto import tqdm

                self._bar = tqdm(
                    initial=self._done(clock),
                    total=None if limit is None else limit.amount,
                    unit="step" if count is None else " " + count.unit,
                    unit_scale=count is not None,
                    dynamic_ncols=True,
                    smoothing=0.05,
                )

    def _done(self, clock: Clock) -> float:
        """Gives the bar's count, at most the limit: a last step may go beyond it, where tqdm would drop the bar."""
        return clock.step if self._count is None else min(self._count.elapsed(clock), self._count.amount)

    def advance(self, clock: Clock) -> None:
        if self._bar is not None:
            try:
                self._bar.update(self._done(clock) - self._bar.n)
            except (OSError, ValueError):
                self.close_bar()

    def say(self, text: str) -> None:
        if not self._enabled or sys.stderr is None:  # print would take standard output instead
            return
        text = masked(text)
        with ignoring_console_errors():
            if self._bar is not None:
                self._bar.write(text, file=sys.stderr)
            else:
                print(text, file=sys.stderr, flush=True)

    def write(self, record: Record) -> None:
        if not is_training(record.split):
            self.say(show_record(record))
        elif self._bar is not None:
            losses = {name: value for name, value in record.values.items() if name.rpartition("/")[2] == "loss"}
            self._bar.set_postfix_str(show_values(losses), refresh=False)
        elif self._enabled and time.monotonic() - self._last_training_line >= _QUIET_SECONDS:
            self._last_training_line = time.monotonic()
            self.say(show_record(record))

    def close_bar(self) -> None:
        bar, self._bar = self._bar, None
        with ignoring_console_errors():
            if bar is not None:
                bar.close()
