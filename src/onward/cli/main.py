"""The `onward` command. A subcommand takes the arguments and gives the exit status, and is imported when it is run."""

import io
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stderr, suppress
from functools import partial
from typing import Any, NamedTuple

from onward.base.errors import OnwardError, UsageError, not_among
from onward.base.imports import import_for_good
from onward.base.secrets import masked
from onward.base.streams import reserve_standard_descriptors
from onward.base.version import __version__
from onward.writers.plain_warnings import plain_warnings

_BROKEN_PIPE = 128 + 13  # as a shell reports SIGPIPE, which Windows lacks


class Command(NamedTuple):
    function: str  # as "module:name", within this package
    summary: str


COMMANDS = {
    "train": Command("train:train", "Train a recipe; the same command again resumes the run."),
    "resume": Command("train:resume", "Resume a run from its newest checkpoint, with the settings that it has stored."),
    "fork": Command("train:fork", "Branch a new run off any step of another, as for a learning rate cool-down."),
    "test": Command("test:main", "Evaluate a run's checkpoint on its test data, or on other data."),
    "predict": Command("predict:main", "Run inference on new data, and write the predictions."),
    "export": Command(
        "export:main", "Export a checkpoint as safetensors, ONNX, torch.export or a Hugging Face folder."
    ),
    "status": Command("run_tools:status", "Show the state and progress of runs."),
    "report": Command("run_tools:report", "Write one HTML page with the curves and settings of runs."),
    "sweep": Command(
        "recipe_tools:sweep", "Search hyperparameters by grid, at random or by TPE, with a run for each trial."
    ),
    "check": Command(
        "recipe_tools:check", "Make a dry run of a few seconds, and report what would spoil the real run."
    ),
    "rehearse": Command(
        "recipe_tools:rehearse", "Prove in seconds that a script with a loop of its own resumes exactly."
    ),
    "profile": Command(
        "recipe_tools:profile", "Take a few steps of a recipe, and say where the time goes and what to try."
    ),
    "samples": Command("run_tools:samples", "List the samples that a step saw, by source and index."),
    "replay": Command(
        "run_tools:replay",
        "Rebuild the weights, optimizer state and batches before a step, to debug a NaN or a loss spike.",
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status. Only an exception from the user's own code leaves with its traceback."""
    reserve_standard_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):
        with suppress(OSError, ValueError):  # a run's name need not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with plain_warnings(), _reporting():
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        if not _reader_is_gone():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return _BROKEN_PIPE
    except OnwardError as error:
        print(f"onward: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("onward: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:
        sys.excepthook = partial(_print_masked, sys.excepthook)
        raise


def _print_masked(hook: Callable[..., object], *exception: Any) -> None:
    """Prints the traceback that `hook` would, without its secrets."""
    with redirect_stderr(io.StringIO()) as text:
        hook(*exception)
    print(masked(text.getvalue()), end="", file=sys.stderr)


def _reporting() -> AbstractContextManager[None]:
    """Tells the supervisor how this process has ended, if it is a child of `--restarts` or `--processes`."""
    if "ONWARD_ATTEMPT" not in os.environ:
        return nullcontext()
    import_for_good("onward.api")
    from onward.resilience.processes import reporting_to_supervisor  # it imports torch

    return reporting_to_supervisor()


def _reader_is_gone() -> bool:
    """Tells whether the broken pipe is standard output, as under `| head`, rather than one of the user's."""
    if not hasattr(select, "poll") or not isinstance(sys.stdout, io.TextIOWrapper):
        return False
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def _dispatch(arguments: list[str]) -> int:
    if not arguments:
        print(_help(), file=sys.stderr)
        return 2
    name, *rest = arguments
    if name in ("-h", "--help", "--version"):
        print(f"onward {__version__}" if name == "--version" else _help())
        return 0
    if name not in COMMANDS:
        raise not_among("command", name, "onward's commands", COMMANDS)
    status: int = pkgutil.resolve_name(f"onward.cli.{COMMANDS[name].function}")(rest)
    return status


def _help() -> str:
    rows = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: onward COMMAND ...\n       onward --version\n\n"
        f"commands:\n{rows}\n\n"
        "`onward COMMAND --help` lists a command's options. For a first run: onward train digits"
    )
