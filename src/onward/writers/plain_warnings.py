"""Prints onward's warnings as single lines, for the command line and the workers of a sweep."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onward.base.errors import OnwardWarning
from onward.base.streams import ignoring_console_errors
from onward.base.warned import keeping


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints onward's warnings without a place in the source, as they are about the run, and keeps them for its log."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, OnwardWarning):
            if sys.stderr is not None:
                with ignoring_console_errors():
                    print(f"onward: warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *where, **more)

    warnings.showwarning = show
    try:
        with keeping():
            yield
    finally:
        warnings.showwarning = usual
