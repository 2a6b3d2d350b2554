"""Tells from a thread's stack what a run is doing. It is asked only during a stall, so a step pays nothing for it."""

import sys
import traceback
from types import FrameType
from typing import NamedTuple

STARTING, LOADING, STEP, VALIDATION = "start-up", "loading data", "the training step", "evaluation"
HOOK, LOGGING, SAVING, COMPILING, CLOSING = "a hook", "logging", "checkpointing", "compiling", "closing"

# The innermost frame whose module and function begin with one of these decides.
_PHASES = (
    ("onward.data.", LOADING),
    ("onward.store.", SAVING),
    ("onward.writers.", LOGGING),
    ("onward.evaluation.", VALIDATION),
    ("onward.step.train_step.", STEP),
    ("onward.hooks.", HOOK),
    ("onward.loop.loop._call_hooks", HOOK),
    ("onward.loop.loop.save", SAVING),
    ("onward.loop.load.", SAVING),
    ("onward.loop.loop.", STEP),
)
_COMPILERS = ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx.")
_EXCHANGES = ("onward.compute.distributed.", "torch.distributed.distributed_c10d.")


class Activity(NamedTuple):
    """A phase, and whether the process is waiting for the other ranks in it."""

    phase: str
    waiting: bool = False


def _calls(frame: FrameType | None) -> list[str]:
    """From the innermost outwards."""
    frames = traceback.walk_stack(frame) if frame else ()
    return [f"{each.f_globals.get('__name__')}.{each.f_code.co_name}" for each, _ in frames]


def _in_exchange(calls: list[str]) -> bool:
    return bool(calls) and calls[0].startswith(_EXCHANGES)


def is_waiting(frame: FrameType | None) -> bool:
    return _in_exchange(_calls(frame))


def activity_of(thread: int) -> Activity:
    # No frame is kept in a variable: this one would then refer to itself, and hold the others with their tensors.
    stacks = {identifier: _calls(frame) for identifier, frame in sys._current_frames().items()}
    # A backward pass is compiled in autograd's own thread.
    if any(call.startswith(_COMPILERS) for calls in stacks.values() for call in calls):
        return Activity(COMPILING)
    calls = stacks.get(thread, [])
    waiting = _in_exchange(calls)
    for call in calls:
        for beginning, phase in _PHASES:
            if call.startswith(beginning):
                return Activity(phase, waiting)
    return Activity(STEP, waiting)
