"""What a run ran on."""

import os
import platform
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from onward.base.version import __version__
from onward.compute.compute import Runtime
from onward.runs.layout import INFO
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


def _versions() -> dict[str, Any]:
    return {
        "onward": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cuda": torch.version.cuda,
    }


def _hardware(device: torch.device, processes: int) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "processes": processes,
        "threads": torch.get_num_threads(),
    }


def environment(device: torch.device, processes: int) -> Environment:
    versions, hardware = _versions(), _hardware(device, processes)
    # A run folder may have come with a repository, whose config can name commands for git to run.
    if os.path.exists(INFO) or not (commit := _git("rev-parse", "HEAD")):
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


def conditions(runtime: Runtime, model: nn.Module) -> dict[str, Any]:
    """Gives all that may change how a step rounds, or which random numbers it draws, and is free to change."""
    known = _versions() | _hardware(runtime.device, runtime.world.size)
    in_half = any(weight.is_floating_point() and weight.itemsize < 4 for weight in model.parameters())
    return {
        **{key: value for key, value in known.items() if key not in ("onward", "python", "cores")},
        **{name: getattr(runtime.compute, name) for name in ("compile", "tune", "shard", "capture", "deterministic")},
        "precision": runtime.compute.precision or ("half" if in_half else None),
    }


def computes_alike(before: RunInfo, runtime: Runtime) -> bool:
    """Tells whether the versions and the hardware are those of the run's last start."""
    return not differences(before, _versions(), _hardware(runtime.device, runtime.world.size))
