"""Tells the user's code from that of libraries, and finds the line that an obstacle comes from."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType

import torch

_ONWARD, _TORCH = (str(Path(file).parent) + os.sep for file in (Path(__file__).parent, torch.__file__))
_STEP = str(Path(_ONWARD, "step"))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@cache
def is_users_file(file: str) -> bool:
    return not file.startswith((_ONWARD, _TORCH, "<frozen", *_INSTALLED))


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (isinstance(file, str) and is_users_file(file))


def at_current_line() -> str:
    """As in " at train.py:12", or nothing. It looks no further out than the training step."""
    frames = traceback.walk_stack(sys._getframe())
    return _at(takewhile(lambda pair: not pair[0].f_code.co_filename.startswith(_STEP), frames))


def at_line_of(error: BaseException) -> str:
    return _at(reversed(list(traceback.walk_tb(error.__traceback__))))


def _at(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """The user's innermost line, or failing that one in a library such as transformers."""
    lines = [(frame.f_code.co_filename, line) for frame, line in innermost_first]
    own = [(file, line) for file, line in lines if is_users_file(file)]
    library = [(file, line) for file, line in lines if "-packages" in file and not file.startswith((_ONWARD, _TORCH))]
    return next((f" at {file}:{line}" for file, line in own + library), "")
