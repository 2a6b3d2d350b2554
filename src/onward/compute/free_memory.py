"""How much more host memory this process may take before the system, a cgroup or `ulimit` ends it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For cgroups v2 and v1: where they are mounted, the files of the limit and the usage, and the prefix in memory.stat.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_ULIMITS = {"Max address space": "VmSize:", "Max data size": "VmData:"}


def free_memory(root: Path = Path("/")) -> float:
    """Gives the bytes that are free even when this process is at its peak again, as it is in the midst of a step.

    Only Linux tells. macOS and Windows swap rather than kill, so there it is infinite.
    """
    if not (root / "proc/meminfo").exists():
        return math.inf
    own = _figures(root / "proc/self/status")
    system = _figures(root / "proc/meminfo").get("MemAvailable:", math.inf)
    return min(system, *_left_in_cgroups(root), *_left_by_ulimits(root, own), math.inf) - _below_peak(own)


def _below_peak(own: dict[str, float]) -> float:
    return max(0.0, own.get("VmHWM:", 0) - own.get("VmRSS:", 0))


def _figures(file: Path) -> dict[str, float]:
    """Reads lines such as "inactive_file 4096" and "VmRSS: 4 kB", in bytes."""
    rows = (line.split() for line in file.read_text(errors="replace").splitlines())
    return {row[0]: int(row[1]) * (1024 if row[2:] == ["kB"] else 1) for row in rows if row[1:] and row[1].isdigit()}


def _left_in_cgroups(root: Path) -> Iterator[float]:
    """Yields the room in each group up to the top, since SLURM limits the job, and a container is the top."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit, usage, prefix = _V1 if controllers else _V2
            own = Path(path.lstrip("/"))
            for group in (root / mount / folder for folder in (own, *own.parents)):
                with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                    left = int((group / limit).read_text()) - int((group / usage).read_text())
                    stat = group / "memory.stat"  # cached files count as used, but give way
                    held = _figures(stat) if stat.exists() else {}
                    yield left + held.get(f"{prefix}inactive_file", 0) + held.get(f"{prefix}active_file", 0)


def _left_by_ulimits(root: Path, own: dict[str, float]) -> Iterator[float]:
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/limits").read_text().splitlines():
            for name, used in _ULIMITS.items():
                if line.startswith(name) and (limit := line.removeprefix(name).split()[0]).isdigit():
                    yield int(limit) - own.get(used, 0)
