"""The global random generators, inside a run and around it."""

import random

import numpy as np
import torch

from onward import Review
from tests.support import (
    classifier,
    walker,
)


def test_the_callers_generators_are_left_as_they_were():
    trainer = classifier()
    draws = []
    for call in (lambda: None, trainer.fit, trainer.evaluate):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        call()
        draws.append((torch.rand(()).item(), np.random.rand(), random.random(), torch.initial_seed()))
    assert len(set(draws)) == 1


def test_the_three_generators_are_not_correlated_and_no_step_repeats_another():
    draws = []

    def review(model, batch, ctx):
        draws.extend([int(torch.randint(2**24, ())), np.random.randint(2**24), random.getrandbits(24)])
        return Review(model.w + 0)

    walker("20 epochs", review=review).fit()
    assert len(set(draws)) == 120
