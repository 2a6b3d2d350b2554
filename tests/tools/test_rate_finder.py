import random

import numpy as np
import PIL.Image
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import onward
from onward import Objective, RateCurve, Review, Trainer, UsageError, find_rate
from tests.support import CPU, Weight, assert_same_run, classifier, slope, walker


def bowl(model, batch, ctx):
    """Under SGD, a step multiplies the distance from 1 by 1 - rate."""
    return Review(loss=(model.w - 1) ** 2 / 2, count=1)


@pytest.mark.parametrize("schedule", [None, onward.Cosine("10 steps"), "stock"])
def test_the_curve_is_that_of_a_hand_written_loop_whatever_the_schedule(schedule):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    if schedule == "stock":
        schedule = onward.Stepped(LambdaLR(optimizer, lambda step: step / 10))
    trainer = Trainer(
        model, Objective(bowl, optimizer, schedule=schedule), [torch.ones(1)], until="2 steps", compute=CPU
    )
    curve = find_rate(trainer, low=1e-4, high=100, steps=60)
    rates = 1e-4 * 1e6 ** (np.arange(60) / 59)
    losses = np.cumprod([1, *(1 - rates)]) ** 2 / 2
    taken = len(curve.rates)
    assert 2 < curve.rates[-1] < 100
    assert curve.rates == pytest.approx(rates[:taken]) and curve.losses == pytest.approx(losses[:taken], rel=1e-5)
    assert 0.05 < curve.suggestion < 0.3  # the loss falls until the rate is 2


def test_groups_keep_their_ratios():
    model = nn.ModuleList([Weight(), Weight()])
    optimizer = torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1].parameters()}], 2)
    objective = Objective(lambda model, batch, ctx: slope(model[0], batch, ctx), optimizer)
    curve = find_rate(Trainer(model, objective, [torch.ones(1)], until="1 step", compute=CPU), steps=10)
    assert -np.diff(curve.losses) == pytest.approx(np.array(curve.rates[:-1]) / 4)


def test_it_leaves_no_trace(tmp_path):
    def make():
        return classifier(hooks=[onward.EMA(0.5)], recover="skip", objective={"schedule": onward.Cosine("10 steps")})

    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    make().fit(tmp_path / "plain", progress=False)
    trainer = make()
    before = generators()
    assert find_rate(trainer, steps=30).losses == find_rate(trainer, steps=30).losses
    assert generators() == before and trainer.step == 0
    trainer.fit(tmp_path / "looked", progress=False)
    assert_same_run(tmp_path / "plain", tmp_path / "looked")


def test_noise_gives_no_suggestion():
    rates = np.geomspace(1e-6, 1, 100).tolist()
    noise = np.random.default_rng(0).normal(2, 0.1, (50, 100))
    assert sum(RateCurve(rates, losses.tolist()).suggestion is None for losses in noise) >= 48


def test_a_fall_is_seen_through_the_noise_of_small_batches():
    rates = np.geomspace(1e-6, 1, 100).tolist()
    trend = np.concatenate([np.ones(60), np.geomspace(1, 0.05, 40)])
    for noise in np.random.default_rng(0).chisquare(8, (20, 100)):  # the squared errors of batches of 8
        assert 0.01 < RateCurve(rates, (trend * noise).tolist()).suggestion <= 0.1


def test_the_plot_shows_the_suggestion(tmp_path):
    curve = find_rate(walker("1 step", review=bowl))
    curve.plot(tmp_path / "plots" / "rate.png")
    pixels = np.asarray(PIL.Image.open(tmp_path / "plots" / "rate.png").convert("RGB"))
    assert (pixels == (214, 39, 40)).all(2).sum(0).max() > 200  # an upright red line
    with pytest.raises(UsageError, match=r"\.png"):
        curve.plot(tmp_path / "rate.txt")


def test_what_it_cannot_do_is_refused():
    with pytest.raises(UsageError, match="high must be a number above 1"):
        find_rate(walker("1 step"), low=1, high=0.1)
    with pytest.raises(UsageError, match="would use up"):
        find_rate(walker("1 step", (torch.ones(1) for _ in range(500))))
    with pytest.raises(UsageError, match="not finite before"):
        find_rate(walker("1 step", [torch.tensor([float("nan")])]))
    with pytest.raises(UsageError, match="above 0"):
        find_rate(walker("1 step", lr=0.0))
