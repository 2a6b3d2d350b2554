"""What a run ran on."""

import os
import platform
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.base.version import __version__
from onward.runs.records import RunInfo


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError, UnicodeError):
        return None
    return done.stdout.strip()


class Environment(NamedTuple):
    versions: dict[str, Any]
    hardware: dict[str, Any]
    git: dict[str, Any] | None


def environment(device: torch.device, processes: int) -> Environment:
    versions = {
        "onward": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cuda": torch.version.cuda,
    }
    hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "processes": processes,
        "threads": torch.get_num_threads(),
    }
    if not (commit := _git("rev-parse", "HEAD")):
        return Environment(versions, hardware, None)
    changes = _git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return Environment(versions, hardware, {"commit": commit, "modified": bool(changes)})


def differences(before: RunInfo, versions: Mapping[str, Any], hardware: Mapping[str, Any]) -> list[str]:
    """Says how the versions and the hardware differ from those of a stored run."""
    return [
        f"{key} was {old} and is now {now[key]}"
        for then, now in ((before.versions, versions), (before.hardware, hardware))
        for key, old in then.items()
        if now.get(key, old) != old
    ]
