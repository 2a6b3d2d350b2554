"""Gives frozen tensors files of their own, which a checkpoint shares with the one before as long as they are the same.

That a tensor is frozen decides only where it is stored. Whether a file is shared is decided by its bytes alone, since
neither `requires_grad` nor a tensor's version tells of a write through `.data`.
"""

import ctypes
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.compute.tensors import dense_parts
from onward.compute.weights import strip_compile_prefix
from onward.runs.layout import FROZEN

LARGE = 2**20  # bytes
_PIECE = 2**23  # bytes that one thread compares at a time


def frozen_names(modules: Iterable[nn.Module], trained: Iterable[Tensor]) -> set[str]:
    """Names the parameters that no optimizer updates, and large buffers, such as the codes of quantised weights."""
    updated = {id(parameter) for parameter in trained if parameter.requires_grad}
    names = []
    for module in modules:
        names += [name for name, weight in module.named_parameters(remove_duplicate=False) if id(weight) not in updated]
        names += [name for name, buffer in module.named_buffers() if not is_lazy(buffer) and _size(buffer) >= LARGE]
    return set(map(strip_compile_prefix, names))


def _size(tensor: Tensor) -> int:
    return sum(part.numel() * part.itemsize for part in dense_parts(tensor))


def frozen_name_in(path: str, frozen: Collection[str]) -> str | None:
    """Finds a frozen name in a path. Hooks and optimizers use a parameter's name, as in "ema/averages/0.weight"."""
    return next((name for name in path.split("/") if name in frozen), None)


def part_of_file(stem: str) -> str:
    return stem.partition(FROZEN)[0]


def set_apart(parts: Mapping[str, dict[str, Tensor]], frozen: Collection[str]) -> dict[str, dict[str, Tensor]]:
    """Divides the tensors among files. A large frozen tensor gets one, and the small ones of a submodule share one.

    So a teacher that does change leaves the files of the base beside it alone.
    """
    files: dict[str, dict[str, Tensor]] = {}
    for part, tensors in parts.items():
        names = {path: name for path in tensors if (name := frozen_name_in(path, frozen))}
        if sum(tensors[path].nbytes for path in names) < LARGE:
            names = {}
        files[part] = {path: tensor for path, tensor in tensors.items() if path not in names}
        first_of_submodule: dict[str, int] = {}
        for number, (path, tensor) in enumerate(tensors.items()):
            if path in names:
                if tensor.nbytes < LARGE:
                    number = first_of_submodule.setdefault(names[path].partition(".")[0], number)
                files.setdefault(f"{part}{FROZEN}{number}", {})[path] = tensor
    return files


def same_bytes(pairs: Sequence[tuple[Tensor, Tensor]], threads: int = 1) -> list[bool]:
    """Tells for each pair whether it is known to be alike, bit for bit. That is quicker than a copy or `equal`."""
    same = [_is_flat(a) and _is_flat(b) and (a.dtype, a.shape) == (b.dtype, b.shape) for a, b in pairs]
    pieces = [
        (index, first.data_ptr() + start, second.data_ptr() + start, min(_PIECE, first.nbytes - start))
        for index, (first, second) in enumerate(pairs)
        for start in range(0, first.nbytes if same[index] else 0, _PIECE)
    ]
    remaining = iter(pieces)

    def compare() -> None:
        for index, first, second, size in remaining:
            if same[index] and _memcmp()(first, second, size):
                same[index] = False

    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(compare) for _ in range(min(threads, len(pieces)) - 1)]
        compare()
    for helper in helpers:
        helper.result()
    return same


def _is_flat(tensor: Tensor) -> bool:
    """Tells whether the tensor's values are the `nbytes` bytes at its address."""
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    return plain and (tensor.data_ptr() != 0 or tensor.numel() == 0)


@cache
def _memcmp() -> Any:
    function = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    return function
