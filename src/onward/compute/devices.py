"""Finds the devices that torch has, of whichever make, and their random generators."""

from collections.abc import Iterable

import torch
from torch import Tensor

from onward.base.errors import UsageError


def available() -> list[str]:
    """Lists the devices by name, the best first."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    if accelerator.type == "mps":
        return ["mps", "cpu"]
    return [*(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())), "cpu"]


def resolve(wanted: str | torch.device) -> torch.device:
    """Gives the device with its index, as tensors report it."""
    names = available()
    name = {"cpu:0": "cpu", "mps:0": "mps"}.get(str(wanted), str(wanted))
    if f"{name}:0" in names:
        name = f"{name}:{torch.get_device_module(name).current_device()}"
    if name not in names:
        reason = "; this build of torch has no CUDA" if "cuda" in name and not torch.version.cuda else ""
        raise UsageError(f"device '{wanted}' is not available{reason}; choose among {', '.join(names)}")
    return torch.device("mps:0" if name == "mps" else name)


def generators_of(kind: str) -> list[torch.Generator]:
    """Gives the default generators of all devices of this type, by index. A backend may offer none."""
    if kind == "mps":
        return [torch.mps._get_default_mps_generator()]
    backend = getattr(torch, kind, None)
    if backend is None or not hasattr(backend, "default_generators"):
        return []
    backend.init()  # which fills them in
    return list(backend.default_generators)


def refuse_float64(tensors: Iterable[Tensor], device: torch.device, what: str) -> None:
    """Raises if the device is Apple's MPS, which has no double precision, and one of the tensors needs that."""
    if device.type == "mps" and any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
        raise UsageError(
            f"{what} has a tensor of float64, NumPy's default, which Apple's MPS lacks; convert it to float32, or "
            'train with Compute("cpu")'
        )
