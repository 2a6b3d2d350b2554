"""Pinned host memory of the size that is asked for, which is given back when it is dropped.

torch's own is rounded up to a power of two, and stays in its cache.
"""

import mmap
import weakref

import torch
from torch import Tensor

_SMALL = 1 << 20  # bytes; torch's own will do
_PORTABLE = 1  # pinned for every device


def pinned_like(tensor: Tensor) -> Tensor:
    """Contiguous, for copies from this tensor on CUDA."""
    if tensor.nbytes < _SMALL:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    pages = mmap.mmap(-1, tensor.nbytes)  # whole ones, since none can be registered twice
    flat = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(tensor.device):
        failed = int(torch.cuda.cudart().cudaHostRegister(flat.data_ptr(), tensor.nbytes, _PORTABLE))
    if not failed:  # otherwise copies are only slower
        weakref.finalize(flat.untyped_storage(), _unpin, flat.data_ptr(), tensor.device, pages).atexit = False
    return flat.view(tensor.dtype).view(tensor.shape)


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """It holds the pages, so that they are still there."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
