"""Keeps what a tool writes out of the run folder that it reads."""

from pathlib import Path

from onward.base.errors import UsageError
from onward.runs.url import refuse_url


def output_path(given: str, run: str) -> Path:
    refuse_url(given)
    path = Path(given).expanduser().resolve()
    if path.is_relative_to(Path(run.removeprefix("file://")).expanduser().resolve()):
        raise UsageError(f"--out {given} is inside the run folder, which holds the run's own records only")
    return path
