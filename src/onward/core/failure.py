"""Keeps what is needed to debug an exception, in files that `torch.load` reads without running code."""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.nested import children
from onward.base.secrets import MASK, is_secret, masked
from onward.compute.dtensor import local
from onward.compute.tensors import is_wrapper, take_apart
from onward.runs.layout import EVIDENCE, TRACEBACK


def storable(value: Any, depth: int = 0) -> Any:
    """Reduces a value to tensors, numbers and text, in lists and dicts. Anything else becomes its repr."""
    try:
        if isinstance(value, Tensor) and is_wrapper(value):
            return storable(take_apart(value)["attributes"], depth + 1)
        if isinstance(value, Tensor):
            return local(value).detach().as_subclass(Tensor).cpu().clone()
        if isinstance(value, np.ndarray | np.generic):
            return torch.tensor(value)
        if type(value) is str:
            return masked(value)
        if value is None or type(value) in (bool, int, float):
            return value
        if depth < 16 and (items := children(value)) is not None:
            stored = {
                key if type(key) in (int, str) else repr(key): MASK
                if is_secret(str(key), item)
                else storable(item, depth + 1)
                for key, item in items.items()
            }
            return list(stored.values()) if type(value) in (list, tuple) else stored
    except Exception:  # a broken device or object must not hide the error that is being recorded
        pass
    with suppress(Exception):
        return masked(repr(value))
    return f"<{type(value).__name__}>"


def write_failure(folder: Path, error: BaseException, evidence: Mapping[str, Any]) -> None:
    """Writes the traceback, and a `NAME.pt` for each piece of evidence, in place of those of an earlier failure."""
    folder.mkdir(exist_ok=True)
    for name in EVIDENCE:
        (folder / f"{name}.pt").unlink(missing_ok=True)
    text = masked("".join(traceback.format_exception(error)))
    (folder / TRACEBACK).write_text(text, encoding="utf-8", errors="backslashreplace")
    for name, value in evidence.items():
        torch.save(storable(value), folder / f"{name}.pt")
