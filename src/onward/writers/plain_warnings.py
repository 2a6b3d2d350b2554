"""Prints onward's warnings, and what else it says outside a run's console, as single lines on standard error."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onward.base.errors import OnwardWarning
from onward.base.streams import ignoring_console_errors
from onward.base.warned import keeping


def say(text: str) -> None:
    if sys.stderr is not None:  # print would take standard output instead
        with ignoring_console_errors():
            print(f"onward: {text}", file=sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints onward's warnings without a place in the source, as they are about the run, and keeps them for its log."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, OnwardWarning):
            say(f"warning: {message}")
        else:
            usual(message, category, *where, **more)

    warnings.showwarning = show
    try:
        with keeping():
            yield
    finally:
        warnings.showwarning = usual
