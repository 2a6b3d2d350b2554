"""Drives any number by a schedule."""

import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.clock import Clock
from onward.base.errors import UsageError, not_among
from onward.base.media import Last
from onward.base.schedules import Curve, Schedule
from onward.compute.compilation import is_compiled
from onward.loop.handle import RunHandle
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of
from onward.step.objective import optimizers_of

Slot = tuple[Callable[[], Any], Callable[[float], None]]  # how to read a number, and how to write it


class Anneal(BuiltinHook):
    """Schedules a hyperparameter other than the learning rate, such as a loss weight, dropout or momentum.

    It sets `value = base * schedule`, where the base is the value that the run began with.

    Args:
        target: "weights.NAME" for a loss weight, "model.PATH" for a dotted attribute of the model, or
            "optimizer.KEY" for a setting of every parameter group, as in "optimizer.betas.0".
        schedule: A schedule, or any function of the clock.
        objective: Whose weights or optimizers are meant. By default, all that have the target.
        base: In place of the starting value; 1 makes the schedule give the value itself.

    Example:
        >>> trainer.hooks = [onward.Anneal("optimizer.momentum", onward.Linear(final=0.5))]
        >>> result = trainer.fit()
    """

    priority = 10

    def __init__(
        self, target: str, schedule: Schedule | Curve, *, objective: str | None = None, base: float | None = None
    ) -> None:
        kind, _, path = target.partition(".")
        if kind not in ("weights", "model", "optimizer") or not path:
            raise UsageError(f"Anneal's target is {target!r}; write 'weights.NAME', 'model.PATH' or 'optimizer.KEY'")
        if target == "optimizer.lr":
            raise UsageError("the learning rate is driven by Objective(schedule=...), not by Anneal")
        if not callable(schedule):
            raise UsageError(f"Anneal's schedule must be a function of the clock, not {schedule!r}")
        self.target, self.schedule, self.objective, self.base = target, schedule, objective, base
        self.name = f"anneal:{objective + '/' if objective else ''}{target}"
        self._slots: list[Slot] = []
        self._bases: list[float] = []
        self._boxed: tuple[nn.Module, str] | None = None
        self._written: list[float] = []

    def bind(self, trainer: Trainer) -> None:
        kind, *path = self.target.split(".")
        self._slots = self._find(trainer, kind, path)
        found = []
        for read, _ in self._slots:
            value = read()
            if isinstance(value, bool) or not (
                isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
            ):
                raise UsageError(f"Anneal's target {self.target!r} is {value!r}, not a single number")
            found.append(float(value.detach() if isinstance(value, Tensor) else value))
        # A value that this very hook wrote in an earlier fit is no base.
        if not self._bases or found != self._written:
            self._bases = found if self.base is None else [self.base] * len(found)
        self._written = found

    def settings(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "base": self._bases}

    def _find(self, trainer: Trainer, kind: str, path: list[str]) -> list[Slot]:
        if kind == "model":
            return [_slot(trainer.model, path, self.target)]
        if self.objective is not None and self.objective not in trainer.objectives:
            raise not_among("objective", self.objective, "the objectives", filter(None, trainer.objectives))
        chosen = {name: objective for name, objective in trainer.objectives.items() if self.objective in (None, name)}
        if kind == "weights":
            holders: list[Any] = [objective.weights for objective in chosen.values() if objective.weights]
            path = [".".join(path)]
        else:
            holders = [group for optimizer in optimizers_of(chosen) for group in optimizer.param_groups]
        if not any(path[0] in holder for holder in holders):
            where = "the objective's weights" if kind == "weights" else "the optimizer's settings"
            raise not_among("Anneal's target", path[0], where, dict.fromkeys(chain(*holders)))
        return [_slot(holder, path, self.target) for holder in holders if path[0] in holder]

    def seek(self, trainer: Trainer, clock: Clock) -> None:
        factor, self._written = float(self.schedule(clock)), []
        for (read, write), base in zip(self._slots, self._bases, strict=True):
            write(base * factor)
            self._written.append(_as_stored(read(), base * factor))

    @contextmanager
    def held_at(self, trainer: Trainer, clock: Clock) -> Iterator[None]:
        twin = copy.copy(self)
        twin.bind(trainer)
        found = twin._written
        try:
            twin.seek(trainer, clock)
            yield
        finally:
            for (_, write), value in zip(twin._slots, found, strict=True):
                write(value)

    def start(self, trainer: Trainer) -> None:
        self.seek(trainer, trainer.clock)
        kind, *path = self.target.split(".")
        if handle_of(trainer).sets_out:
            self._refuse_traps(trainer, kind)
        holder = _read(trainer.model, path[:-1], self.target) if kind == "model" else None
        compiled = trainer.compute.compile or any(map(is_compiled, trainer.model.modules()))
        runtime = handle_of(trainer).runtime
        # torch's own layers would read the tensor back from the device.
        captured = runtime.graphs is not None and not type(holder).__module__.startswith("torch.")
        self._boxed = None
        value = getattr(holder, path[-1], None)
        if (compiled or captured) and isinstance(holder, nn.Module) and isinstance(value, float):
            # torch.compile and a CUDA graph take a number for a constant.
            self._boxed, device = (holder, path[-1]), runtime.device if captured else None
            setattr(*self._boxed, torch.tensor(value, dtype=torch.float64, device=device))

    def _refuse_traps(self, trainer: Trainer, kind: str) -> None:
        run = handle_of(trainer)
        if self.base is None and not any(self._bases):
            raise UsageError(
                f"Anneal's target {self.target!r} starts at 0, which no factor can change; give the value that the "
                "schedule is to multiply, as in Anneal(..., base=1.0)"
            )
        totals = ["loss", *(f"{name}/loss" for name in trainer.objectives if self.objective in (None, name))]
        in_monitor = run.monitor is not None and run.monitor.metric in totals and not trainer.validations[0].review
        if kind == "weights" and in_monitor and any(self._bases) and self._moves_between_validations(run):
            raise UsageError(
                f"the monitored loss holds the annealed {self.target!r}, so its validations cannot be compared; "
                "monitor one term or a metric, as in Validate(..., monitor='loss/NAME'), or give monitor=None"
            )

    def _moves_between_validations(self, run: RunHandle) -> bool:
        clocks = run.validation_clocks()
        return clocks is None or len({float(self.schedule(clock)) for clock in clocks}) > 1

    def close(self, trainer: Trainer) -> None:
        if self._boxed is not None:
            setattr(*self._boxed, float(getattr(*self._boxed)))

    def before_step(self, trainer: Trainer) -> None:
        self.seek(trainer, trainer.clock)  # a back-off may have restored an older value with the buffers
        if not self.target.startswith("weights."):  # those are logged anyway
            name = (self.objective + "/" if self.objective else "") + self.target
            handle_of(trainer).log(name, Last(self._written[0]))

    def after_step(self, trainer: Trainer) -> None:
        self.seek(trainer, trainer.clock)  # so that a validation sees the same value with or without a restart


def _as_stored(holder: Any, value: float) -> float:
    """Gives what reading the value back would give, without asking the device."""
    return torch.tensor(value, dtype=holder.dtype).item() if isinstance(holder, Tensor) else value


def _get(holder: Any, key: str, target: str) -> Any:
    if isinstance(holder, MutableMapping) and key in holder:
        return holder[key]
    if isinstance(holder, Sequence) and key.isdecimal() and int(key) < len(holder):
        return holder[int(key)]
    if hasattr(holder, key):
        return getattr(holder, key)
    names = [name for name in dir(holder) if name[0] != "_" and not hasattr(nn.Module, name)]
    raise not_among(f"in Anneal's target {target!r}, the part", key, f"those of {type(holder).__name__}", names)


def _read(root: Any, path: list[str], target: str) -> Any:
    for key in path:
        root = _get(root, key, target)
    return root


def _write(root: Any, path: list[str], target: str, value: Any) -> None:
    holder, key = _read(root, path[:-1], target), path[-1]
    current = _get(holder, key, target)
    if isinstance(current, Tensor):
        with torch.no_grad():
            current.fill_(value)
    elif isinstance(holder, tuple):
        _write(root, path[:-1], target, (*holder[: int(key)], value, *holder[int(key) + 1 :]))
    elif isinstance(holder, MutableMapping | list):
        holder[int(key) if isinstance(holder, list) else key] = value  # type: ignore[index]
    else:
        setattr(holder, key, value)


def _slot(root: Any, path: list[str], target: str) -> Slot:
    return partial(_read, root, path, target), partial(_write, root, path, target)
