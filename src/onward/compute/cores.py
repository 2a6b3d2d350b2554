"""How many cores this process may keep busy, and the cgroups that limit it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_QUOTA_FILES = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}  # by the version of cgroups


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores of the job rather than of the node: SLURM gives an affinity mask, and Kubernetes a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group, version in cgroups("cpu", root):
        with suppress(OSError, ValueError):  # version 2 has "max" for no limit, and version 1 has -1
            quota, period = map(int, " ".join((group / name).read_text() for name in _QUOTA_FILES[version]).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cgroups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Yields the folder and version of this process's cgroup and of each above it. A container may see only the top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for level in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / level, 1 if controllers else 2
