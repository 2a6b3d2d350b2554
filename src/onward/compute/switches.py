"""Process-wide switches, each set for a while and then put back."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_in_use: list[object] = []  # an entry for each runtime that is applied


@contextmanager
def assigned(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


@contextmanager
def forks_keeping_garbage() -> Iterator[None]:
    """Keeps a forked worker from collecting its parent's cycles: one that holds anything of CUDA's aborts it."""
    _in_use.append(None)
    try:
        yield
    finally:
        _in_use.pop()


def _freeze_inherited_objects() -> None:
    if _in_use:
        gc.freeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_freeze_inherited_objects)


def matmul_precision() -> str:
    """Gives the precision of float32 matrix products on CUDA: "tf32", "ieee", or "none" where nobody has chosen."""
    return str(torch.backends.cuda.matmul.fp32_precision)


@contextmanager
def tf32_unless_chosen() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    if matmul_precision() != "none":
        yield
        return
    matmul.allow_tf32 = True  # the older switch sets both; after the newer alone, reading the older raises
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"
