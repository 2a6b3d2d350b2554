"""Finds the line of the user's code that an obstacle comes from."""

import sys
import traceback
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from types import FrameType

from onward.objects.user_code import is_installed_file, is_users_file

_STEP = str(Path(__file__).parents[1] / "step")


def at_current_line() -> str:
    """Returns " at train.py:12", or nothing. It looks no further out than the training step."""
    frames = traceback.walk_stack(sys._getframe())
    return _at(takewhile(lambda pair: not pair[0].f_code.co_filename.startswith(_STEP), frames))


def at_line_of(error: BaseException) -> str:
    return _at(reversed(list(traceback.walk_tb(error.__traceback__))))


def _at(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """Names the user's innermost line, or failing that one in a library such as transformers."""
    lines = [(frame.f_code.co_filename, line) for frame, line in innermost_first]
    own = [(file, line) for file, line in lines if is_users_file(file)]
    library = [(file, line) for file, line in lines if "-packages" in file and is_installed_file(file)]
    return next((f" at {file}:{line}" for file, line in own + library), "")
