"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Counts the cores of the job rather than of the node: SLURM gives an affinity mask, and Kubernetes a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _quotas())])


def _quotas() -> Iterator[float]:
    """Yields the limits, in cores, of this process's cgroup and those above it. A container may see only the top."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
            own = PurePath(group.lstrip("/"))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # version 2 has "max" for no limit, and version 1 has -1
                    text = " ".join((_CGROUPS / controllers / level / name).read_text() for name in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period
