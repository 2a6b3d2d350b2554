"""Optional dependencies, and what else recipes and integrations need beside the public API. Any package may use it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from onward.base.errors import UsageError
from onward.base.warned import keeps_warnings as keeps_warnings


def require(what: str, *modules: str, extra: str) -> None:
    """Raises an error with the command that installs `extra`, unless all `modules` are there. It imports nothing.

    Example:
        require("a plot", "matplotlib", extra="plots")
    """
    if missing := [name for name in modules if not _is_installed(name)]:
        raise UsageError(f"{what} needs {' and '.join(missing)}: pip install '.[{extra}]' in a clone of onward")


def cache_folder() -> Path:
    """Gives the folder for what onward can make again, such as tokens and the local copy of a run in a bucket."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onward")
    return Path(os.path.expanduser(os.environ.get("ONWARD_CACHE") or usual)).absolute()


@contextmanager
def bars_only_on_a_terminal() -> Iterator[None]:
    """transformers draws its progress bars into a log file too. Does nothing unless it has been imported."""
    logging = sys.modules.get("transformers.utils.logging")
    if logging is None or os.isatty(2) or not logging.is_progress_bar_enabled():
        yield
        return
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.enable_progress_bar()


def _is_installed(module: str) -> bool:
    """A plain folder of that name, such as W&B's own ./wandb, can be imported too. It has no origin."""
    spec = find_spec(module)
    return spec is not None and spec.origin is not None
