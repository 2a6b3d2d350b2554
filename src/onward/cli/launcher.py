"""`--processes`, `--restarts` and `--timeout`: the same command again, in child processes under a supervisor."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from onward.base.errors import UsageError, whole_number
from onward.cli.parser import CommandParser
from onward.config.flags import Flags, option

# A recipe's own setting of such a name wins, so these are taken from its flags rather than by the parser.
_OPTIONS = {
    "restarts": ("N", "start again after a hang, a crash or a kill, up to N times"),
    "timeout": ("TIME", "the longest time without progress, such as '15 min' (default: the recipe's Compute)"),
}


def show_supervision_options(parser: CommandParser, has_setting: Callable[[str], bool] = lambda name: False) -> None:
    for name, (placeholder, description) in _OPTIONS.items():
        if not has_setting(name):
            parser.add_argument(option(name), metavar=placeholder, help=description)


@dataclass(frozen=True)
class Supervision:
    processes: int
    restarts: int
    timeout: str | None

    def is_needed(self) -> bool:
        """False in the processes that the supervisor starts."""
        from onward.compute.distributed.launch import from_slurm
        from onward.resilience.attempt import supervised

        if supervised() is not None or (self.processes == 1 and not self.restarts):
            return False
        several = bool(from_slurm(os.environ)) or int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self.processes > 1 and (several or "RANK" in os.environ):
            raise UsageError("torchrun or srun has started several processes already; leave out --processes")
        if several:
            raise UsageError(
                "--restarts cannot start again the processes that torchrun or srun has started; use it with "
                "--processes on one node, or leave the restarts to torchrun --max-restarts or to SLURM's requeueing"
            )
        if os.name != "posix":
            raise UsageError("--processes and --restarts need Linux or macOS; start the processes with torchrun")
        return True

    def launch(self, arguments: list[str]) -> int:
        """Gives the exit status that one process would have had."""
        from onward.compute.compute import timeout_seconds
        from onward.resilience.supervisor import supervise

        python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
        if not {"", os.getcwd()} & set(sys.path):
            python.append("-P")  # the children search the working directory only if this process does
        command = [*python, "-m", "onward", *arguments]
        timeout = timeout_seconds(self.timeout)
        return supervise(command, processes=self.processes, restarts=self.restarts, timeout=timeout)


def split_supervision(
    processes: int | None, flags: Flags, has_setting: Callable[[str], bool]
) -> tuple[Supervision, Flags]:
    """Gives also the flags that are left for the recipe."""
    from onward.compute.compute import timeout_seconds

    given = {name: text for name, text in flags if name in _OPTIONS and not has_setting(name)}
    for name, text in given.items():
        if text is None:
            raise UsageError(f"{option(name)} needs a value")
    restarts = given.get("restarts") or "0"
    timeout_seconds(given.get("timeout"), "--timeout")
    supervision = Supervision(
        whole_number("--processes", 1 if processes is None else processes),
        whole_number("--restarts", int(restarts) if restarts.isdecimal() else restarts, least=0),
        given.get("timeout"),
    )
    return supervision, [(name, text) for name, text in flags if name not in given]
