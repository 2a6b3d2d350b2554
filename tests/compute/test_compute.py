"""Precision, deterministic kernels and compiling."""

import torch
from torch import nn

from onward import Compute, Objective, Review, Trainer
from tests.support import (
    walker,
)


def test_deterministic_kernels_are_set_for_the_run_alone():
    seen = []

    def review(model, batch, ctx):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return Review(model.w + 0)

    walker("1 step", review=review, compute=Compute("cpu", deterministic=True)).fit()
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ([True], False)


def test_bf16_serves_fresh_weights_in_training_and_evaluation():
    seen = []

    def review(model, batch, ctx):
        output = model(batch)
        seen.append((output.dtype, output.item()))
        return Review(output.float().sum())

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    objective, data = Objective(review, torch.optim.SGD(model.parameters(), 1)), [torch.ones(1, 1)]
    Trainer(model, objective, data, until="2 steps", test=data, compute=Compute("cpu", "bf16")).fit()
    assert seen == [(torch.bfloat16, value) for value in (0, -1, -2)]
