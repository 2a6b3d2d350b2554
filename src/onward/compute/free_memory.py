"""How much more host memory this process may take before the system, a cgroup or `ulimit` ends it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from onward.compute.cores import cgroups

# By the version of cgroups: the files of the limit and the usage, and the prefix in memory.stat.
_FILES = {1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), 2: ("memory.max", "memory.current", "")}
_ULIMITS = {"Max address space": "VmSize:", "Max data size": "VmData:"}


def free_memory(root: Path = Path("/")) -> float:
    """Gives the bytes that are free even when this process is at its peak again, as it is in the midst of a step.

    Only Linux tells. macOS and Windows swap rather than kill, so there it is infinite.
    """
    if not (root / "proc/meminfo").exists():
        return math.inf
    own = _figures(root / "proc/self/status")
    system = _figures(root / "proc/meminfo").get("MemAvailable:", math.inf)
    below_peak = max(0.0, own.get("VmHWM:", 0) - own.get("VmRSS:", 0))
    return min([system, *_left_in_cgroups(root), *_left_by_ulimits(root, own)]) - below_peak


def _figures(file: Path) -> dict[str, float]:
    """Reads lines such as "inactive_file 4096" and "VmRSS: 4 kB", in bytes."""
    rows = (line.split() for line in file.read_text(errors="replace").splitlines())
    return {row[0]: int(row[1]) * (1024 if row[2:] == ["kB"] else 1) for row in rows if row[1:] and row[1].isdigit()}


def _left_in_cgroups(root: Path) -> Iterator[float]:
    for group, version in cgroups("memory", root):
        limit, usage, prefix = _FILES[version]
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
