"""What a run ran on."""

import os
import platform
import subprocess
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onward.base.version import __version__


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError, UnicodeError):
        return None
    return done.stdout.strip()


def environment(device: torch.device, processes: int) -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return {
        "versions": {
            "onward": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "cuda": torch.version.cuda,
        },
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "cores": os.cpu_count(),
            "processes": processes,
            "threads": torch.get_num_threads(),
        },
        "git": commit and {"commit": commit, "modified": bool(changes)},
    }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How the versions and the hardware of two environments differ."""
    return [
        f"{key} was {old} and is now {now[group][key]}"
        for group in ("versions", "hardware")
        for key, old in before[group].items()
        if now[group].get(key, old) != old
    ]
