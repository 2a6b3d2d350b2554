"""Going back to the best checkpoint with a lower rate."""

import json

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import BackOff, EarlyStop, Review, Validate
from tests.support import (
    Noisy,
    classifier,
    column,
    fit_with_crashes,
    lines,
    scripted,
)

ONE = [torch.ones(1)]


@pytest.mark.parametrize("crashes", [[], range(9)])
@pytest.mark.parametrize("order", [1, -1])
def test_back_off_twice_and_then_stop(crashes, order, run_dir):
    def make():
        return scripted([3, 2, 4, 4], "99 steps", hooks=[BackOff(2, 0.5, times=2), EarlyStop(3)][::order], test=ONE)

    result = fit_with_crashes(make, run_dir, crashes).fit(run_dir)
    assert [(line["step"], line["to_step"]) for line in lines(run_dir, "event")] == [(4, 2), (6, 2)]
    assert column(result, "lr") == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25]
    assert column(result, "w", "val") == [-1, -2, -3, -4, -2.5, -3, -2.25, -2.5, -2.75]
    assert (result.step, result.reason) == (9, "early stop: no improvement in 3 validations")
    assert result.test == {"loss": 2, "w": -2}


def test_a_back_off_restores_buffers_moments_and_averages(run_dir):
    def review(model, batch, ctx):
        loss = model(batch[0]).square().mean()
        return Review(loss if ctx.training else loss * 0 + ctx.step)

    validate = Validate(DataLoader(Noisy(), 40), every="2 steps")
    hooks = [BackOff(1), onward.EMA(0.5)]
    classifier("4 steps", review=review, validate=validate, hooks=hooks, keep=2).fit(run_dir)
    best, last = (run_dir / "checkpoints" / f"step-0000000{step}" for step in (2, 4))
    for part in ("model", "optimizers", "average-ema"):
        assert (best / f"{part}.safetensors").read_bytes() == (last / f"{part}.safetensors").read_bytes()
    assert json.loads((last / "manifest.json").read_text())["about"]["needs"] == [2]  # step 4 is not ranked


def test_back_off_without_restoring_down_to_a_floor():
    trainer = scripted([1], "6 steps", hooks=[BackOff(1, 0.1, restore=False, floor=0.01)])
    assert column(trainer.fit(), "lr") == pytest.approx([1, 1, 0.1, 0.01, 0.01, 0.01])
    assert trainer.model.w.item() == pytest.approx(-2.13)


@pytest.mark.parametrize(("reset", "end"), [(False, -2.5), (True, -2)])
def test_back_off_can_reset_the_moments(reset, end):
    trainer = scripted([1, 2, 0], hooks=[BackOff(1, 1, reset_optimizer=reset)])
    trainer.objectives[""].optimizer.param_groups[0]["momentum"] = 0.5
    trainer.fit()
    assert trainer.model.w.item() == end
