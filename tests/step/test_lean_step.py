"""Leaving out an optimizer's wrappers changes no bit, and no hook misses a step."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from onward.step.lean_adam import step_adam
from onward.step.lean_step import LeanStep
from tests.support import walker


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {}),
        ("Adam", {"maximize": True}),
        ("Adam", {"betas": (torch.tensor(0.5), torch.tensor(0.6))}),
        ("AdamW", {"betas": (0.3, 0.6), "eps": 0.1}),
        ("AdamW", {"foreach": True}),
        ("Adam", {"fused": True, "maximize": True}),
        ("Adam", {"fused": True, "amsgrad": True}),
        ("AdamW", {"fused": True, "betas": (0.5, 0.6), "eps": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {}),
    ],
)
@pytest.mark.parametrize("second_dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_it_gives_the_bits_of_the_optimizers_own_step(kind, options, second_dtype):
    def train(step_of):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(5, dtype=dtype)) for dtype in (torch.float32, second_dtype) * 2]
        groups = [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.3}]
        optimizer = getattr(torch.optim, kind)(groups, lr=0.1, weight_decay=0.2, **options)
        step = step_of(optimizer)
        for number in range(8):
            for index, each in enumerate(parameters):  # some come late, and some miss a step
                each.grad = torch.randn_like(each) if number >= index and (number, index) != (5, 1) else None
            step()
        return parameters, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(LeanStep), train(lambda optimizer: optimizer.step), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "decay"), [("Adam", 0), ("Adam", 0.01), ("AdamW", 0.01)])
@torch.no_grad()
def test_a_small_adam_keeps_torchs_bits_over_a_long_schedule_without_calling_its_step(kind, decay, dtype):
    def train(step):
        torch.manual_seed(0)
        weights = [torch.randn(()), torch.randn(67), torch.randn(9, 33).t(), torch.randn(0)]
        parameters = [nn.Parameter(each.to(dtype)) for each in weights]
        optimizer = getattr(torch.optim, kind)(parameters, weight_decay=decay)
        for number in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            for each in parameters:
                each.grad = torch.randn_like(each) * 10.0 ** (number % 9 - 6)
            if number:
                step(optimizer)
            else:
                optimizer.step()  # which makes the state
        return parameters, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(step_adam), train(lambda optimizer: optimizer.step()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("twin", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
def test_weights_that_stand_twice_in_a_group_get_one_update_after_the_other(twin):
    def train(step_of):
        weight = nn.Parameter(torch.ones(3))
        parameters = [weight, twin(weight)]
        step = step_of(torch.optim.AdamW(parameters, lr=0.1, weight_decay=0.5))
        for number in range(3):
            for each in parameters:
                each.grad = torch.arange(3.0) - number
            step()
        return weight

    assert torch.equal(train(LeanStep), train(lambda optimizer: optimizer.step))


def test_hooks_a_patched_step_and_the_profiler_see_every_step(monkeypatch):
    def fit(prepare):
        trainer = walker("3 steps")
        prepare(trainer.objectives[""].optimizer)
        trainer.fit(progress=False)

    calls, own_step = [], torch.optim.SGD.step
    fit(lambda optimizer: optimizer.register_step_pre_hook(lambda *_: calls.append("own")))
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        fit(id)
    with torch.profiler.profile() as profile:
        fit(id)
    fit(lambda _: monkeypatch.setattr(torch.optim.SGD, "step", lambda self: calls.append("patch") or own_step(self)))
    assert calls == ["own"] * 3 + ["global"] * 3 + ["patch"] * 3
    assert [each.count for each in profile.key_averages() if each.key.startswith("Optimizer.step")] == [3]
