"""Finds this process's place from what torchrun or SLURM's srun has put in the environment."""

import atexit
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from onward.base.errors import OnwardError, UsageError

_WITHOUT_NVLS = "^NVLS"  # as torch sets it for a group that is made in the deterministic mode
_provisional: set[str] = set()  # variables that were set before any run had said what it wants


def _first_host(nodes: str) -> str:
    """Gives the first name in a SLURM node list, such as "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _in_interactive_shell(environ: Mapping[str, str]) -> bool:
    """Tells whether this process was started from srun's interactive shell.

    Under `srun -n 8 --pty bash`, the first task is a shell that waits for commands, and the other seven are gone.

    An srun that is typed into that shell inherits its variables, but gives its own tasks something to run.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        words = Path("/proc", environ["SLURM_TASK_PID"], "cmdline").read_bytes().split(b"\0")[:-1]
    except (KeyError, OSError):
        return True
    return environ["SLURM_TASK_PID"] != str(os.getpid()) and all(word.startswith(b"-") for word in words[1:])


def from_slurm(environ: Mapping[str, str]) -> dict[str, str]:
    """Gives torchrun's variables for one of several tasks of an srun step, and nothing for any other process."""
    # A batch script has SLURM_NTASKS too, but it is one process; only srun sets the step's number.
    if "RANK" in environ or int(environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or _in_interactive_shell(environ):
        return {}
    port = 15000 + (int(environ["SLURM_JOB_ID"]) * 16 + int(environ["SLURM_STEP_ID"])) % 15000
    one_node = environ.get("SLURM_STEP_NUM_NODES") == "1"
    address = "127.0.0.1" if one_node else _first_host(environ["SLURM_STEP_NODELIST"])
    return {
        "RANK": environ["SLURM_PROCID"],
        "LOCAL_RANK": environ["SLURM_LOCALID"],
        "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": environ.get("MASTER_ADDR", address),
        "MASTER_PORT": environ.get("MASTER_PORT", str(port)),
    }


def join_group() -> bool:
    """Joins the job's process group, unless the user has made one. Tells whether this process is one of several."""
    if not dist.is_available():
        return False
    if not dist.is_initialized():
        os.environ.update(from_slurm(os.environ))
        if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
            return False
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise UsageError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not; start with torchrun or srun")
        if torch.cuda.is_available():
            with suppress(UsageError):  # a run on the CPU may have more processes than there are GPUs
                torch.cuda.set_device(local_gpu())
            if "NCCL_ALGO" not in os.environ:  # now, since the script may use the group before any run does
                os.environ["NCCL_ALGO"] = _WITHOUT_NVLS
                _provisional.add("NCCL_ALGO")
        store, rank, size = next(rendezvous("env://"))
        # torchrun keeps its store when it restarts the workers, with the addresses of the dead ones in it.
        store = dist.PrefixStore(f"onward-{_attempt(store, rank, size)}", store)  # type: ignore[attr-defined]
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        with naming_the_interface():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        atexit.register(_leave_group)
    return dist.get_world_size() > 1


def reduces_in_switch(device: torch.device, *, wanted: bool) -> bool:
    """Tells whether NCCL may reduce with NVLS, which is faster and not deterministic. Call it before any collective.

    NCCL reads its variables at the first one, so only the first run in a process can still have NVLS if it is `wanted`.
    """
    if wanted and _provisional:
        os.environ.pop("NCCL_ALGO", None)
    _provisional.clear()
    if "nccl" not in dist.get_backend_config() or torch.cuda.get_device_properties(device).major < 9:  # before Hopper
        return False
    algorithms = os.environ.get("NCCL_ALGO", "nvls").lower()
    return os.environ.get("NCCL_NVLS_ENABLE") != "0" and ("nvls" in algorithms) != ("^" in algorithms)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def abandon_group_at_exit() -> None:
    """Aborts the group at exit, after a failure. An orderly end would wait for peers that wait in a collective."""
    atexit.unregister(_leave_group)
    if "nccl" in dist.get_backend_config():
        atexit.register(lambda: dist.is_initialized() and dist.distributed_c10d._abort_process_group())


@contextmanager
def naming_the_interface() -> Iterator[None]:
    """Surrounds the making of a gloo group, which offers the others whatever address its host's name resolves to."""
    try:
        yield
    except RuntimeError as error:
        if "connectFullMesh" not in str(error):
            raise
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        cause = f"GLOO_SOCKET_IFNAME is {chosen}" if chosen else "a host's name may resolve to a loopback address"
        raise OnwardError(
            f"the processes could not connect to each other. Unless one has just died, the cause is that {cause}: set "
            f"GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0 or ib0 ({error})"
        ) from error


def _attempt(store: Any, rank: int, size: int) -> str:
    """Gives a name that all ranks of this start share, and no earlier start had.

    torchrun's own count of restarts will not do: it differs between nodes. Each rank asks with a new random
    question, which only a living rank 0 answers.
    """
    if rank:
        question = os.urandom(8).hex()
        store.set(f"onward/ask/{rank}", question)
        answer: str = store.get(f"onward/answer/{question}").decode()
        store.add(f"onward/heard/{answer}", 1)
        return answer
    answer, deadline = os.urandom(8).hex(), time.monotonic() + store.timeout.total_seconds()
    while store.add(f"onward/heard/{answer}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise UsageError(f"not all of the {size} processes have started within {store.timeout}")
        for other in range(1, size):
            store.set(f"onward/answer/{store.get(f'onward/ask/{other}').decode()}", answer)
        time.sleep(0.02)
    return answer


def local_gpu() -> int:
    """Gives the index of this process's GPU. A task that SLURM has bound to one GPU sees only that one."""
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if index >= count > 1:
        raise UsageError(f"this node has {count} GPUs, too few for its process number {index}; start fewer")
    return index % count
