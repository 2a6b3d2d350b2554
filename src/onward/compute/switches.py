"""torch's process-wide switches, each set for a while and then put back."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
def deterministic_kernels() -> Iterator[None]:
    if torch.__version__ < "2.10":  # later versions need no such variable, and it slows each matrix product
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(True)
        undo.enter_context(assigned(torch.backends.cudnn, "benchmark", False))
        # Filling costs a kernel for each allocation, and matters only to code that reads what it never wrote.
        undo.enter_context(assigned(torch.utils.deterministic, "fill_uninitialized_memory", False))
        yield


@contextmanager
def forks_keeping_garbage() -> Iterator[None]:
    """A forked loader worker aborts if it collects a cycle of its parent's that holds anything of CUDA's."""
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
    """Of float32 matrix products on CUDA: "tf32", "ieee", or "none" where nobody has chosen."""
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
