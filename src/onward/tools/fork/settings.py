"""Gives a fork's trainer the settings that its parent had, as far as a run's record of them allows."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.base.describe import described
from onward.compute.weights import strip_compile_prefix
from onward.loop.trainer import Trainer
from onward.runs.formats import read_schedule
from onward.step.objective import Objective
from onward.step.optimizer import labelled


def put_back(trainer: Trainer, settings: Mapping[str, Any]) -> None:
    """Edits a sandboxed trainer. What it cannot put back, such as a batch size, is refused as the replay starts."""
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
        objective.schedules[key] = read_schedule(stored) or objective.schedules[key]
    groups = objective.optimizers[key].param_groups
    for index, group in enumerate(groups):
        prefix = f"{label}.{index}" if len(groups) > 1 else label
        for name, value in group.items():
            stored = settings.get(f"{prefix}.{name}", value)
            if isinstance(value, int | float | tuple) and stored != described(value):
                group[name] = tuple(stored) if isinstance(stored, list) else stored
