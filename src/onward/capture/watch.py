"""Watches an eager call for what it takes from the host: the place in the run, and random numbers."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.base.host_work import Draw, HostWork, Question, host_work
from onward.base.review import Context
from onward.capture.source import at_current_line


@contextmanager
def doing(work: HostWork) -> Iterator[None]:
    token = host_work.set(work)
    try:
        yield
    finally:
        host_work.reset(token)


class Supplied:
    """Host work whose draws were made beforehand. Without any, it makes them when they are asked for."""

    def __init__(self, draws: Sequence[tuple[Tensor, ...]] = ()) -> None:
        self._draws = iter(draws)

    def drawn(self, draw: Draw) -> tuple[Tensor, ...]:
        return next(self._draws, None) or draw()

    def decided(self, question: Question, context: Context) -> bool:
        return question(context)


class Watch:
    """The host work of one call, which is given `context` in place of the plain one.

    Attributes:
        draws: To be made again before each replay.
        obstacle: What the call did that no replay can do, once it is finished.
    """

    def __init__(self, context: Context, device: torch.device) -> None:
        self._plain, self._device = context, device
        self._read: dict[str, str] = {}
        self.context = _NotingContext(context, self._read)
        self._answers: list[tuple[Question, bool]] = []
        self._randomness = self._host_randomness()
        self.draws: list[Draw] = []
        self.obstacle: str | None = None

    def drawn(self, draw: Draw) -> tuple[Tensor, ...]:
        self._check_randomness()
        self.draws.append(draw)
        tensors = draw()
        self._randomness = self._host_randomness()
        return tensors

    def decided(self, question: Question, context: Context) -> bool:
        if context is not self.context:
            return question(context)
        self._answers.append((question, question(self._plain)))
        return self._answers[-1][1]

    def finish(self) -> None:
        self._check_randomness()
        if "step" in self._read:
            self.obstacle = f"it reads ctx.step{self._read['step']}, which a graph would freeze"

    @property
    def reads_snapshot(self) -> bool:
        return "snapshot" in self._read

    def changed(self, context: Context) -> str | None:
        """Names what would now be other than in the watched call."""
        if "epoch" in self._read and context.epoch != self._plain.epoch:
            return "ctx.epoch"
        for question, answer in self._answers:
            if question(context) != answer:
                return "the review's phase"
        return None

    def _check_randomness(self) -> None:
        for name, state in self._host_randomness().items():
            if state != self._randomness[name]:
                self.obstacle = f"it draws from {name}, which a replay would not do; draw on the device"

    def _host_randomness(self) -> dict[str, Any]:
        _, key, *place = np.random.get_state()
        states: dict[str, Any] = {"Python's random": random.getstate()}
        states["NumPy's generator"] = (np.asarray(key).tobytes(), place)
        if self._device.type != "cpu":
            states["torch's CPU generator"] = torch.get_rng_state().numpy().tobytes()
        return states


class _NotingContext(Context):
    """Notes where each of the fields that change from step to step is first read."""

    __slots__ = ("_read",)

    def __init__(self, plain: Context, read: dict[str, str]) -> None:
        super().__init__(**{field.name: getattr(plain, field.name) for field in fields(plain)})
        self._read = read

    def __getattribute__(self, name: str) -> Any:
        if name in ("step", "epoch", "snapshot") and name not in self._read:
            self._read[name] = at_current_line()
        return super().__getattribute__(name)
