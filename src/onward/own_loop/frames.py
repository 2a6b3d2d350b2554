"""Tells `break` from an exception. Python closes the generator of a `for` loop in the same way for both."""

import dis
import inspect
import sys
from types import CodeType, FrameType

# The instructions with which a function lets go of an iterator of its own accord.
_LETTING_GO = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_", "STORE_FAST", "STORE_NAME", "DELETE_")


def asking_loop() -> CodeType | None:
    """Gives the function whose `for` loop is asking the calling generator for an item; None for a mere `next`."""
    frame = _consumer()
    return frame.f_code if frame is not None and _instruction(frame) == "FOR_ITER" else None


def is_unwinding(loop: CodeType | None) -> bool:
    """Tells whether the calling generator is being closed because an exception leaves that function's loop."""
    frame = _consumer()
    return frame is not None and frame.f_code is loop and not _instruction(frame).startswith(_LETTING_GO)


def _consumer() -> FrameType | None:
    """Finds the nearest caller that is no generator, since a progress bar may stand in between."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[at]] == "CACHE":  # during a call, Python 3.12 points at the end of the instruction
        at -= 2
    return dis.opname[code[at]]
