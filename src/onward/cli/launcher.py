"""`--processes`, `--restarts` and `--timeout`: the same command again, in child processes under a supervisor."""

import argparse
import os
import sys
from dataclasses import dataclass

from onward.base.errors import UsageError, whole_number


@dataclass(frozen=True)
class Supervision:
    processes: int
    restarts: int
    timeout: str | None

    def is_needed(self) -> bool:
        """Tells whether this process is to become a supervisor, which those that one has started are not."""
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
        """Runs the command under a supervisor, and gives the exit status that one process would have had."""
        from onward.compute.compute import timeout_seconds
        from onward.resilience.supervisor import supervise

        python = [sys.executable, "-u"]
        if not {"", os.getcwd()} & set(sys.path):
            python.append("-P")  # the children search the working directory only if this process does
        command = [*python, "-m", "onward", *arguments]
        timeout = timeout_seconds(self.timeout)
        return supervise(command, processes=self.processes, restarts=self.restarts, timeout=timeout)


def supervision_of(options: argparse.Namespace) -> Supervision:
    from onward.compute.compute import timeout_seconds

    timeout_seconds(options.timeout, "--timeout")
    processes, restarts = (
        whole_number("--processes", options.processes),
        whole_number("--restarts", options.restarts, 0),
    )
    return Supervision(processes, restarts, options.timeout)
