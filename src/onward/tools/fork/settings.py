"""Gives a fork's trainer the settings that its parent had, as far as a run's record of them allows."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.base import schedules
from onward.base.describe import described
from onward.base.durations import duration
from onward.base.schedules import Schedule
from onward.compute.weights import strip_compile_prefix
from onward.loop.trainer import Trainer
from onward.step.objective import Objective
from onward.step.optimizer import labelled

_DURATION = re.compile(r"\d[\w.+-]* [a-z%]+")


def put_back(trainer: Trainer, settings: Mapping[str, Any]) -> None:
    """Call it in a sandbox. What it cannot put back, such as another batch size, is refused as the replay starts."""
    trainer.seed, trainer.accumulate = settings["seed"], settings["accumulate"]
    for name, objective in trainer.objectives.items():
        objective.weights = settings.get(labelled(name, "weights", ""), objective.weights)
        for key in objective.optimizers:
            _put_back_optimizer(objective, key, labelled(name, "optimizer", key), settings)
    for name, module in trainer.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = settings.get(f"model.{strip_compile_prefix(name)}.p", module.p)


def _put_back_optimizer(objective: Objective, key: str, label: str, settings: Mapping[str, Any]) -> None:
    objective.clips[key] = settings.get(f"{label}.clip")
    stored = settings.get(f"{label}.schedule")
    if stored is None:
        objective.schedules[key] = None
    elif stored != described(objective.schedules[key]):
        objective.schedules[key] = parse_schedule(stored) or objective.schedules[key]
    groups = objective.optimizers[key].param_groups
    for index, group in enumerate(groups):
        prefix = f"{label}.{index}" if len(groups) > 1 else label
        for name, value in group.items():
            stored = settings.get(f"{prefix}.{name}", value)
            if isinstance(value, int | float | tuple) and stored != described(value):
                group[name] = tuple(stored) if isinstance(stored, list) else stored


def parse_schedule(text: str) -> Schedule | None:
    """The inverse of `repr` for the built-in schedules. None for a function, a torch scheduler or a user's class."""
    try:
        schedule = _value(ast.parse(_DURATION.sub(r"'\g<0>'", text), mode="eval").body)
    except (SyntaxError, ValueError):
        return None
    return schedule if isinstance(schedule, Schedule) and repr(schedule) == text else None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), [], keywords):
            kind = getattr(schedules, name, None)
            if not (isinstance(kind, type) and issubclass(kind, Schedule)):
                raise ValueError(name)
            schedule = object.__new__(kind)
            vars(schedule).update({str(each.arg): _value(each.value) for each in keywords})
            return schedule
        case ast.List(items):
            return [_value(item) for item in items]
        case ast.Constant(str(text)):
            return duration(text)
    return ast.literal_eval(node)
