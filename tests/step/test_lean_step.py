"""Leaving out an optimizer's wrappers changes no bit, and no hook misses a step."""

import sys

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from onward.compute.torch_internals import Private
from onward.step.lean_step import LeanStep
from tests.support import walker


def lean(optimizer):
    return LeanStep(optimizer).take


@pytest.fixture
def torchs_steps(monkeypatch):
    """Has an entry for each group that torch's own Adam has updated."""
    module, calls = sys.modules["torch.optim.adam"], []
    own = module.adam
    monkeypatch.setattr(module, "adam", lambda *args, **options: calls.append(options) or own(*args, **options))
    return calls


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

    torch.testing.assert_close(train(lean), train(lambda optimizer: optimizer.step), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "decay"), [("Adam", 0), ("Adam", 0.01), ("AdamW", 0.01)])
@torch.no_grad()
def test_a_small_adam_keeps_torchs_bits_over_a_long_schedule_after_one_proof(kind, decay, dtype, torchs_steps):
    def train(step_of):
        torch.manual_seed(0)
        weights = [torch.randn(()), torch.randn(67), torch.randn(9, 33).t(), torch.randn(0)]
        parameters = [nn.Parameter(each.to(dtype)) for each in weights]
        optimizer = getattr(torch.optim, kind)(parameters, weight_decay=decay)
        step = step_of(optimizer)
        for number in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            for each in parameters:
                each.grad = torch.randn_like(each) * 10.0 ** (number % 9 - 6)
            step()
        return parameters, optimizer.state_dict()["state"]

    ours = train(lean)
    assert len(torchs_steps) == 2  # one makes the state, and one is the proof
    torch.testing.assert_close(ours, train(lambda optimizer: optimizer.step), rtol=0, atol=0)


def train_adam(step_of, before_step=lambda optimizer, number: None, **options):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(5))
    optimizer = torch.optim.Adam([weight], 0.1, **options)
    step = step_of(optimizer)
    for number in range(8):
        weight.grad = torch.randn(5)
        before_step(optimizer, number)
        step()
    return weight


@pytest.mark.parametrize(
    ("change", "by_torch"),
    [
        (lambda optimizer, _: optimizer.param_groups[0].update(name="head"), 2),
        (lambda optimizer, _: optimizer.param_groups[0].update(cautious=True), 8),
        (lambda optimizer, number: number == 5 and optimizer.param_groups[0].update(cautious=True), 2 + 3),
        (lambda optimizer, _: [state.update(mask=None) for state in optimizer.state.values()], 8),
        (lambda optimizer, number: number == 5 and optimizer.param_groups[0].update(weight_decay=0.1), 2 + 1),
        (lambda optimizer, number: optimizer.param_groups[0].update(lr=0.1 * (number > 3)), 2 + 1),
        (lambda optimizer, number: number < 4 and optimizer.param_groups[0]["params"][0].grad.zero_(), 5),
    ],
    ids=["a label", "an option", "a later option", "a state", "a later decay", "a rate of 0", "gradients of 0"],
)
def test_torch_takes_each_step_that_is_not_known_and_proven(change, by_torch, torchs_steps):
    train_adam(lean, change)
    assert len(torchs_steps) == by_torch


@pytest.mark.parametrize("fused", [None, True])
def test_a_torch_with_other_arithmetic_keeps_its_own_step(fused, monkeypatch):
    module = sys.modules["torch.optim.adam"]
    own = module.adam
    monkeypatch.setattr(module, "adam", lambda *args, eps, **options: own(*args, eps=eps + 1e-3, **options))
    assert torch.equal(train_adam(lean, fused=fused), train_adam(lambda optimizer: optimizer.step, fused=fused))


def test_a_torch_without_the_fused_kernel_keeps_its_own_step(monkeypatch, torchs_steps):
    monkeypatch.setattr("onward.step.lean_step.FUSED_ADAM", Private("torch:_gone"))
    train_adam(lean, fused=True)
    assert len(torchs_steps) == 8


def test_a_torch_that_keeps_its_hooks_elsewhere_gets_its_whole_step(monkeypatch):
    monkeypatch.setattr("onward.compute.torch_internals.GLOBAL_POST_STEP_HOOKS", Private("torch:_gone"))
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        walker("3 steps").fit(progress=False)
    assert calls == ["global"] * 3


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

    assert torch.equal(train(lean), train(lambda optimizer: optimizer.step))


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
