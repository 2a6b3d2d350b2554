"""Turns what a rehearsal raises or warns of into findings."""

import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from onward.base.errors import IncompleteStateWarning, MonitorError, NonFiniteError, OnwardError, OnwardWarning
from onward.data.feed import Feed
from onward.data.reader import Reader
from onward.data.source import Source
from onward.data.stream import Stream
from onward.loop.hook import EVENTS
from onward.loop.trainer import Trainer
from onward.step.accumulation import Accumulation
from onward.step.forward import ForwardPass
from onward.step.losses import LossReader
from onward.tools.check.rehearsal import Notes
from onward.tools.check.report import Finding

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))  # torch, and onward
# An error is laid to the review or to the data if it has come through a method of one of these.
_OF_THE_REVIEW = (ForwardPass, LossReader, Accumulation)
_OF_THE_DATA = (Stream, Reader, Source, Feed)
_ADVICE = {
    "review": "A review returns onward.Review(loss=...), whose loss is one number computed from the model's output.",
    "monitor": "Name a scalar of the review, or one of Validate's metrics, as the monitor.",
    "data": "Fetch a batch by hand, with next(iter(loader)), to see it fail on its own.",
    "hook": "Mend the hook: the real run would fail at the same place.",
    "setup": "Mend this first: the real run would fail at the same place.",
}


def _receiver(frame: FrameType) -> object:
    """Gives the frame's first argument, which in a method is `self`."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def failure(error: Exception, trainer: Trainer, notes: Notes, *, resumed: bool = False) -> Finding:
    """Says whose fault an exception is, and in which step and at which line of the user's it came."""
    frames = list(traceback.walk_tb(error.__traceback__))
    receivers = {type(_receiver(frame)) for frame, _ in frames}
    hooks = [
        f"{type(hook).__name__}.{frame.f_code.co_name}"
        for frame, _ in frames
        for hook in trainer.hooks
        if frame.f_code.co_name in (*EVENTS, "state_dict", "load_state_dict") and _receiver(frame) is hook
    ]
    if hooks:
        kind, who = "hook", f"the hook {hooks[0]}"
    elif isinstance(error, MonitorError):
        kind, who = "monitor", "validation"
    elif any(issubclass(receiver, _OF_THE_REVIEW) for receiver in receivers):
        kind, who = "review", "the review"
    elif any(issubclass(receiver, _OF_THE_DATA) for receiver in receivers):
        kind, who = "data", "the data"
    else:
        kind, who = "setup", "the run"
    advice = _ADVICE[kind]
    if kind == "review" and not isinstance(error, OnwardError):
        advice = _ADVICE["setup"]
    if isinstance(error, NonFiniteError):
        kind = "loss"
        advice = "Look for a log or a division of zero and for NaN in the data, or lower the learning rate."
    if resumed:
        kind, who = "resume", f"after a save and resume, {who}"
        advice = "It does not fail when it goes straight on. Keep what it lacks in a state_dict, or make it in start."
    when = f"in step {notes.step}" if notes.steps else "before the first step"
    what = f": {error}" if isinstance(error, OnwardError) else f" with {type(error).__name__}: {error}"
    places = [f"{f.f_code.co_filename}:{line}" for f, line in frames if not f.f_code.co_filename.startswith(_LIBRARIES)]
    where = f" (at {places[-1]})" if places else ""
    # A table with an entry for each epoch, or a warm-up, is let down by the rehearsal's leaps alone.
    by_number = isinstance(error, KeyError) and any(isinstance(key, int) for key in error.args)
    doubtful = notes.skipped and not resumed and (by_number or isinstance(error, IndexError | NonFiniteError))
    if doubtful:
        advice = "The rehearsal leaps over most steps, which may be the cause. If not, the real run fails there too."
    return Finding(kind, f"{who} fails {when}{what}{where}", advice, fault=not doubtful)


def warned(caught: list[warnings.WarningMessage]) -> Iterator[Finding]:
    for warning in caught:
        if issubclass(warning.category, IncompleteStateWarning):
            advice = (
                "Late in a long epoch, that takes long. onward.mixed shuffles without a buffer, and resumes at once."
            )
            yield Finding("resume", str(warning.message), advice)
        elif issubclass(warning.category, OnwardWarning):
            yield Finding(
                "setup", str(warning.message), "The run can go on, but perhaps not as you meant.", fault=False
            )
    if broadcast := next(
        (warning for warning in caught if str(warning.message).startswith("Using a target size")), None
    ):
        yield Finding(
            "review",
            f"the loss broadcasts its target, at {broadcast.filename}:{broadcast.lineno}",
            "It compares every output with every target. Give both the same shape.",
        )
