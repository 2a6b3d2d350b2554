"""Host memory of the size that is asked for, which goes back to the system when it is dropped.

torch's pinned memory is rounded up to a power of two and stays in its cache, and malloc may keep what it gave a thread.
"""

import mmap
import weakref

import torch
from torch import Tensor

_SMALL = 1 << 20  # bytes; torch's own will do
_PORTABLE = 1  # pinned for every device


def buffer_for(tensor: Tensor) -> Tensor:
    """Contiguous, for many copies of this tensor. It is pinned if that is on CUDA."""
    if tensor.nbytes < _SMALL:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # A fork would have to copy pinned pages at once, unless they are shared.
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_WRITE if tensor.is_cuda else mmap.ACCESS_COPY)
    flat = torch.frombuffer(pages, dtype=torch.uint8)
    if tensor.is_cuda:
        pin(flat, tensor.device, pages)
    return flat.view(tensor.dtype).view(tensor.shape)


def pin(flat: Tensor, device: torch.device, pages: object) -> None:
    """Until the tensor's memory is dropped. Where CUDA refuses, copies are only slower."""
    with torch.cuda.device(device):
        failed = int(torch.cuda.cudart().cudaHostRegister(flat.data_ptr(), flat.nbytes, _PORTABLE))
    if not failed:
        weakref.finalize(flat.untyped_storage(), _unpin, flat.data_ptr(), device, pages).atexit = False


def _unpin(address: int, device: torch.device, pages: object) -> None:
    """It holds the pages, so that they are still there."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
