"""Small jobs and readers that many tests share."""

import json
import random
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import onward
from onward import Compute, Objective, Review, Trainer, Validate

CPU = Compute("cpu")


class Noisy(Dataset):
    """Two classes, augmented from all three global generators."""

    def __init__(self, size=40):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.y = (self.x[:, 0] > 0).long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(4) + np.random.rand() + random.random()), self.y[index]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))


def classify(model, batch, ctx):
    x, y = batch
    logits = model(x)
    return Review(loss=F.cross_entropy(logits, y), scalars={"accuracy": logits.argmax(1) == y})


def classifier(until="3 epochs", *, data=None, model=None, review=classify, lr=0.01, objective=None, **options):
    """5 steps an epoch, with shuffling, augmentation, dropout and BatchNorm. `objective` holds its keywords."""
    model = network() if model is None else model
    data = DataLoader(Noisy(), 8, shuffle=True) if data is None else data
    defaults = {"validate": Validate(DataLoader(Noisy(12), 5)), "log_every": 3, "seed": 0, "compute": CPU}
    objective = Objective(review, torch.optim.Adam(model.parameters(), lr), **(objective or {}))
    return Trainer(model, objective, data, until=until, **defaults | options)


class Weight(nn.Module):
    def __init__(self, value=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(value, dtype=torch.float64))


def slope(model, batch, ctx):
    """A loss whose gradient is the batch's mean."""
    return Review(loss=(model.w * batch).mean())


def walker(until, data=None, *, lr=1.0, review=slope, objective=None, **options):
    """One weight under SGD. On the default data it falls by the rate at each step, 2 steps an epoch."""
    model = Weight()
    objective = Objective(review, torch.optim.SGD(model.parameters(), lr), **(objective or {}))
    data = [torch.ones(1)] * 2 if data is None else data
    return Trainer(model, objective, data, until=until, **{"log_every": 1, "compute": CPU} | options)


def scripted(scores, until=None, **options):
    """A walker that is validated after each step, with the given scores and then always 9."""

    def review(model, batch, ctx):
        score = scores[ctx.step - 1] if 0 < ctx.step <= len(scores) else 9
        return Review(loss=model.w + 0 if ctx.training else torch.tensor(float(score)), scalars={"w": model.w})

    options.setdefault("validate", Validate([torch.ones(1)], every="1 step"))
    return walker(until or f"{len(scores)} steps", review=review, **options)


class Notes(UserList):
    """A list in which a test notes what its runs do. It is no state of theirs, so resuming leaves it alone."""

    def __getstate__(self):
        return {}


class Crash(Exception):
    pass


class CrashAt(onward.Hook):
    """Fails when `step` steps are complete, before the next."""

    def __init__(self, step):
        self.step = step

    def before_step(self, trainer):
        if trainer.step == self.step:
            raise Crash


def fit_with_crashes(make, run_dir, steps):
    """Builds a trainer anew after a crash at each of `steps`; each is saved just before. Gives the last one."""
    for step in steps:
        trainer = make()
        trainer.hooks.append(CrashAt(step))
        trainer.save_every = onward.Steps(max(step, 1))
        with pytest.raises(Crash):
            trainer.fit(run_dir, progress=False)
    trainer = make()
    trainer.fit(run_dir, progress=False)
    return trainer


def assert_resumes_exactly(make, tmp_path, steps):
    make().fit(tmp_path / "unbroken", progress=False)
    fit_with_crashes(make, tmp_path / "broken", steps)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def checkpoint_steps(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir, "checkpoints").glob("step-*"))


def outcome(run_dir):
    """The bytes of the metrics, and of the last weights, optimizer state and averages."""
    last = Path(run_dir, "checkpoints", f"step-{checkpoint_steps(run_dir)[-1]:08d}")
    files = [Path(run_dir, "metrics.jsonl"), *last.glob("*.safetensors")]
    trees = json.loads((last / "state.json").read_text())
    result = json.loads(Path(run_dir, "run.json").read_text())["result"]
    return {file.name: file.read_bytes() for file in files if not file.name.startswith(("loop", "rank-"))} | {
        "optimizer settings": trees["optimizers"],
        "result": result,
    }


def assert_same_run(first, second):
    expected, found = outcome(first), outcome(second)
    assert found["metrics.jsonl"].decode().splitlines() == expected["metrics.jsonl"].decode().splitlines()
    assert [name for name in expected | found if found.get(name) != expected.get(name)] == []


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def lines(run_dir, split=None, name="metrics.jsonl"):
    parsed = [json.loads(line) for line in Path(run_dir, name).read_text(encoding="utf-8").splitlines()]
    return [line for line in parsed if split in (None, line.get("split"))]


def column(result, name, split="train"):
    return [line[name] for line in result.history if line["split"] == split and name in line]


def folder_content(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def tensorboard_events(run_dir):
    """The reader of TensorBoard's own server."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(Path(run_dir, "tensorboard")), size_guidance={"tensors": 0}).Reload()
