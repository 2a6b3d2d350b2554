"""Recipes that the command line's tests name, and how those tests call it."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Objective, Review, Trainer, Validate
from onward.cli.main import main
from tests.support import CPU, Noisy, classify, walker

received = {}  # the arguments of the last call of a recipe that notes them


def named(recipe):
    return f"{__name__}:{recipe.__name__}"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *words):
        assert self.status in (1, 2)
        assert self.err.startswith("onward: error: ")
        assert self.err.count("\n") == 1
        assert [word for word in words if word not in self.err] == [], self.err

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def yaml(self):
        assert self.status == 0, self.err
        return yaml.safe_load(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Calls `onward` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the command adds to the path is undone

    def call(*arguments):
        capsys.readouterr()
        status = main([str(each) for each in arguments])
        return Outcome(status, *capsys.readouterr())

    return call


class Net(nn.Module):
    def __init__(self, width: int = 4, label: str = "net", table: Path | None = None):
        super().__init__()
        self.label, self.table, self.temperature = label, table, 1.0
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x) / self.temperature


def logits_table(logits):
    return onward.Table(["first", "second"], logits.tolist())


def small(
    epochs: int = 2,
    lr: float = 0.05,
    batch_size: int = 8,
    monitor: str | None = "loss",
    every: str = "1 epoch",
    size: int = 12,
) -> Trainer:
    """It has no seed, and nothing in it is seeded.

    Args:
        lr: How far to go: 100 % of it.
    """
    received.update(draws=(torch.rand(1).item(), np.random.rand(), random.random()))
    model = Net()

    def review(model, batch, ctx):
        found = classify(model, batch, ctx)
        scalars = {**found.scalars, "seen_step": ctx.step, "seen_epoch": ctx.epoch}
        return Review(loss=found.loss, scalars=scalars, output=model(batch[0]).detach())

    return Trainer(
        model,
        Objective(review, torch.optim.Adam(model.parameters(), lr)),
        DataLoader(Noisy(), batch_size, shuffle=True),
        until=f"{epochs} epochs",
        validate=Validate(DataLoader(Noisy(16), 5), monitor=monitor, every=every),
        test=Validate(DataLoader(Noisy(size), 5), metrics={"logits": logits_table}),
        hooks=[onward.EMA(0.5), onward.Anneal("model.temperature", onward.Linear("20 steps", 5.0))],
        keep="all",
        compute=CPU,
    )


class Colour(Enum):
    red = 1
    blue = 2


@dataclass
class Augment:
    noise: float = 0.1
    kind: str = "plain"


def kinds(
    lr: float = 0.1,
    count: int = 1,
    name: str = "a",
    note: str | None = None,
    flip: bool = False,
    data: Path | None = None,
    names: list[str] | None = None,
    betas: tuple[float, float] = (0.9, 0.99),
    extra: dict[str, Any] | None = None,
    size: Literal["1", "big"] = "big",
    colour: Colour = Colour.red,
    augment: Augment = Augment(),  # noqa: B008
    scale: Callable[[float], float] = lambda x: 2 * x,
    seed: int = 0,
) -> Trainer:
    received.clear()
    received.update(locals())
    return walker("1 step")


def nested(
    model: nn.Module,
    optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.Adam,
    schedule: onward.Schedule | None = None,
    hooks: Sequence[onward.Hook] = (),
    epochs: int = 1,
) -> Trainer:
    objective = Objective(classify, optimizer(model.parameters()), schedule=schedule)
    received.update(model=model, objective=objective, hooks=hooks)
    data = DataLoader(Noisy(), 8, shuffle=True)
    return Trainer(model, objective, data, until=f"{epochs} epochs", validate=Validate(data), hooks=hooks, compute=CPU)


def derives(data: Path, test_data: Path | None = None, classes: list[str] | None = None, letters: str | None = None):
    """The files hold a JSON list of class names."""
    if classes is None:
        classes = json.loads(data.read_text())
        letters = "".join(classes)
    received.update(classes=classes, letters=letters)
    model = nn.Linear(1, len(classes))

    def batches(path):
        return lambda: [torch.ones(len(json.loads(path.read_text())), 1)]

    def review(model, batch, ctx):
        return Review(loss=model(batch).square().mean(), scalars={"rows": len(batch)})

    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.1))
    trainer = Trainer(
        model,
        objective,
        batches(data),
        until="1 step",
        validate=Validate(batches(data)),
        test=test_data and batches(test_data),
        compute=CPU,
    )
    trainer.derived = {"classes": classes, "letters": letters}
    return trainer
