"""Host memory of the size that is asked for, which goes back to the system when it is dropped.

torch's pinned memory is rounded up to a power of two and stays in its cache, and malloc may keep what it gave a thread.
"""

import mmap
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

_SMALL = 1 << 20  # bytes; torch's own will do
_PORTABLE = 1  # pinned for every device
_refused = threading.Event()  # some systems, such as WSL2, pin little. Copies are then slower, and no more is asked for


def buffer_for(tensor: Tensor) -> Tensor:
    """Allocates a contiguous buffer for many copies of this tensor, pinned if that is on CUDA."""
    if tensor.nbytes < _SMALL:
        allocate = partial(torch.empty, tensor.shape, dtype=tensor.dtype, device="cpu")
        pinned = _from_torchs_pinned_memory(allocate) if tensor.is_cuda else None
        return allocate() if pinned is None else pinned
    # A fork would have to copy pinned pages at once, unless they are shared.
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_WRITE if tensor.is_cuda else mmap.ACCESS_COPY)
    flat = torch.frombuffer(pages, dtype=torch.uint8)
    if tensor.is_cuda:
        pin(flat, tensor.device, pages)
    return flat.view(tensor.dtype).view(tensor.shape)


def pinned_copy(tensor: Tensor) -> Tensor:
    """Gives a host tensor's values in pinned memory, or the tensor itself if there is none to be had."""
    pinned = None if tensor.is_pinned() else _from_torchs_pinned_memory(partial(torch.empty_like, tensor))
    return tensor if pinned is None else pinned.copy_(tensor)


def _from_torchs_pinned_memory(allocate: Callable[..., Tensor]) -> Tensor | None:
    if not _refused.is_set():
        try:
            return allocate(pin_memory=True)
        except RuntimeError:
            _refused.set()
    return None


def pin(flat: Tensor, device: torch.device, pages: object) -> None:
    """Pins the tensor's memory until it is dropped, if CUDA allows."""
    if _refused.is_set():
        return
    # A refusal stays behind as its thread's last error, which the next kernel launched there would raise.
    with ThreadPoolExecutor(1, "onward-pin") as thread:
        failed = thread.submit(_register, flat.data_ptr(), flat.nbytes, device).result()
    if failed:
        _refused.set()
    else:
        weakref.finalize(flat.untyped_storage(), _unregister, flat.data_ptr(), device, pages).atexit = False


def _register(address: int, size: int, device: torch.device) -> int:
    torch.cuda.set_device(device)  # a guard would go back to the first GPU afterwards
    return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))


def _unregister(address: int, device: torch.device, pages: object) -> None:
    """Unpins the memory. `pages` is held so that it is still mapped."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
