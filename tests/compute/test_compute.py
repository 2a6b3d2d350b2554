"""Precision, deterministic kernels and compiling."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onward import Compute, Objective, Review, Trainer
from onward.compute.host_buffers import buffer_for, pin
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_gives_the_weights_of_a_hand_written_loop_with_a_scaler(device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
        return model, torch.optim.Adam(model.parameters(), 0.01)

    def loss_of(model, x):
        return 40 * F.cross_entropy(model(x), (x[:, 0] > 0).long())  # so large that the first steps overflow

    data = list(torch.randn(20, 8, 4))
    (theirs, optimizer), scaler = build(), torch.amp.GradScaler(device)
    for x in data:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(theirs, x.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    ours, optimizer = build()
    objective = Objective(lambda model, x, ctx: Review(loss_of(model, x)), optimizer)
    result = Trainer(ours, objective, data, until="1 epoch", compute=Compute(device, "fp16")).fit()
    assert 0 < sum(line["split"] == "event" for line in result.history) < 10
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_pinned_memory_has_the_size_of_the_tensor_and_is_given_back(monkeypatch):
    registered = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: registered.update({address: size}) or 0,
        cudaHostUnregister=registered.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", nullcontext)
    tensor = torch.rand(600, 600).T
    copy = buffer_for(tensor).copy_(tensor)
    pin(copy.view(-1), copy.device, None)
    assert registered == {copy.data_ptr(): 1_440_000} and torch.equal(copy, tensor)
    del copy
    assert registered == {}
