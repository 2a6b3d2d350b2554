"""A table of positions that the model regrows, with its length in an attribute."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Objective, Review, Trainer, UsageError, Validate
from tests.support import CPU, assert_same_run, column, processes
from tests.support.unusual_state import KillAt


def table(length):
    return torch.arange(length).float().sin()[:, None]


class Positions(nn.Module):
    """Its width is by chance the length that the table grows to, and must stay what it is."""

    def __init__(self, length=4):
        super().__init__()
        self.width, self.length = 9, length
        self.layer = nn.Linear(1, self.width)
        self.register_buffer("positions", table(length) if length else None)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.positions = table(self.length)
        return self.layer(x + self.positions[: x.shape[1]]).sum(2) / self.width


class InParent(nn.Module):
    def __init__(self, length=4):
        super().__init__()
        self.inner, self.longest = Positions(length), length
        self.inner.length = 99

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.longest = x.shape[1]
            self.inner.positions = table(self.longest)
        return self.inner(x)


MODELS = {
    "own length": Positions,
    "none at first": lambda: Positions(0),
    "length in the parent": InParent,
    "none at first, in the parent": lambda: InParent(0),
}


def sequences(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(3, length, 1, generator=generator) for length in lengths]


def loss_of(model, x):
    return F.mse_loss(model(x), x[..., 0])


def trainer_for(name, lengths=(4,) * 6, review=lambda model, x, ctx: Review(loss=loss_of(model, x)), **options):
    torch.manual_seed(0)
    model = MODELS[name]()
    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.5))
    options = {"validate": Validate(sequences(12), every="2 steps"), "save_every": "3 steps"} | options
    return Trainer(model, objective, sequences(*lengths), until="6 steps", seed=0, compute=CPU, **options)


def killed(name, run_dir):
    trainer_for(name, hooks=[KillAt(4)]).fit(run_dir, progress=False)


@pytest.mark.parametrize("name", MODELS)
def test_longer_validation_gives_the_scores_of_a_hand_written_loop_also_after_a_kill(name, tmp_path):
    model, expected = trainer_for(name).model, []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step, x in enumerate(sequences(*[4] * 6), 1):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
        if step % 2 == 0:
            expected.append(loss_of(model, sequences(12)[0]).item())

    result = trainer_for(name).fit(tmp_path / "unbroken", progress=False)
    assert column(result, "loss", "val") == pytest.approx(expected)
    assert processes.run(killed, name, tmp_path / "killed") == -9
    trainer_for(name).fit(tmp_path / "killed", progress=False)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert trainer_for(name, hooks=[onward.EMA(0.5)]).check().ok


@pytest.mark.parametrize("name", ["own length", "none at first"])
def test_the_length_follows_when_a_rollback_brings_back_a_shorter_table(name):
    def review(model, x, ctx):
        return Review(loss=loss_of(model, x) * (torch.nan if ctx.training and ctx.step == 2 else 1))

    trainer = trainer_for(name, (4, 9, 9, 4, 7, 4), review, recover=onward.Rollback("6 steps", check="1 step"))
    trainer.fit(progress=False)
    assert (trainer.model.length, len(trainer.model.positions), trainer.model.width) == (7, 7, 9)


def test_statistics_are_not_loaded_into_a_norm_layer_that_keeps_none():
    model = nn.BatchNorm1d(1, track_running_stats=False)
    objective = Objective(lambda model, x, ctx: Review(model(x).mean()), torch.optim.SGD(model.parameters()))
    with pytest.raises(UsageError, match="the model has no running_mean"):
        Trainer(model, objective, [torch.randn(3, 1)], until="1 step").fit(start_from=nn.BatchNorm1d(1).state_dict())
