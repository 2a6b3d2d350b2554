"""`LearningRates` alone: base x schedule x back-off factor."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

from onward import Clock, Stepped, UsageError
from onward.step.learning_rate import LearningRates


def optimizer(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates])


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_product_never_compounds_and_the_bases_come_back(kind):
    rates = LearningRates(optimizer(kind(1.0), kind(4.0)), lambda clock: [0.5, 0.0, 0.25][clock.step], "lr")
    rates.factor = 0.5
    seen = []
    for step in (0, 0, 1, 2):
        rates.set(Clock(step))
        seen.append(list(rates.logged().values()))
    assert seen == [[0.25, 1], [0.25, 1], [0, 0], [0.125, 0.5]]
    rates.release()
    assert rates.logged() == {"lr/0": 1, "lr/1": 4}


def test_a_rate_that_the_user_writes_is_the_rate_in_force():
    rates = LearningRates(optimizer(1.0), lambda clock: 0.5**clock.step, "lr")
    rates.set(Clock(1))
    rates.optimizer.param_groups[0]["lr"] = 8.0
    rates.set(Clock(2))
    assert (rates.logged(), rates.highest_base()) == ({"lr": 4}, 16)


def test_a_torch_scheduler_sees_the_bases():
    sgd = optimizer(1.0)
    scheduler = ExponentialLR(sgd, 0.5)
    rates = LearningRates(sgd, Stepped(scheduler), "lr")
    rates.factor = 0.25
    rates.set(Clock())
    sgd.step()
    rates.step_scheduler()
    assert (scheduler.get_last_lr(), rates.logged()) == ([0.5], {"lr": 0.125})


@pytest.mark.parametrize("factor", [-1, float("nan"), float("inf")])
def test_a_factor_that_is_no_rate_is_refused(factor):
    with pytest.raises(UsageError, match="must be 0 or more"):
        LearningRates(optimizer(1.0), lambda clock: factor, "lr").set(Clock())
