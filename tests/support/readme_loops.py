"""A small job without randomness, so that a trainer can be held against the loop in another package's README."""

import signal

import torch
import torch.nn.functional as F
from torch import nn

import onward
from tests.support import CPU, assert_same_run, processes


def batches(count=6, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, 4, generator=generator)
    return [(x, x[:, :2].sin() + 0.3 * torch.randn(8, 2, generator=generator)) for x in inputs]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def regress(model, batch, ctx):
    return onward.Review(loss=loss_of(model, batch))


def regressor(make_optimizer, until="3 epochs", *, model=None, review=regress, objective=None, **options):
    """6 steps an epoch."""
    model = mlp() if model is None else model
    objective = onward.Objective(review, make_optimizer(model.parameters()), **(objective or {}))
    defaults = {"validate": onward.Validate(batches(1, seed=2)), "seed": 0, "compute": CPU, "log_every": 2}
    return onward.Trainer(model, objective, batches(), until=until, **defaults | options)


class KillAt(onward.Hook):
    def __init__(self, step):
        self.step = step

    def before_step(self, trainer):
        if trainer.step == self.step:
            trainer.weights("last")  # waits for the save
            signal.raise_signal(signal.SIGKILL)


def _fit(make, run_dir, kill_at):
    trainer = make()
    trainer.hooks.append(KillAt(kill_at))
    trainer.save_every = 4
    trainer.fit(run_dir, progress=False)


def assert_survives_kills(make, tmp_path, steps=(5, 14)):
    """`make` must be picklable. Each killed process has gone on beyond its checkpoint, unless 4 divides the step."""
    for step in steps:
        assert processes.run(_fit, make, tmp_path / "killed", step) == -signal.SIGKILL
    for name in ("killed", "unbroken"):
        _fit(make, tmp_path / name, None)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
