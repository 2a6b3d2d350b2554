"""Precision, deterministic kernels and compiling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer
from tests.support import (
    column,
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


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is compiled, by a backend that needs no C++ compiler."""
    compiled, real = [], torch.compile

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, mode, **options: real(function, backend=backend, **options))
    return compiled


class Tempered(nn.Linear):
    temperature = 2.0

    def forward(self, x):
        return F.softmax(super().forward(x) / self.temperature, 1)


@pytest.mark.parametrize("target", ["model.part.0.temperature", "model.part.1.p"])
def test_annealed_values_cause_no_recompiling(target, graphs, tmp_path):
    counts = []

    class Count(onward.Hook):
        def after_step(self, trainer):
            counts.append(len(graphs))

    def make(compile):
        torch.manual_seed(0)
        model = nn.ModuleDict({"part": nn.Sequential(Tempered(3, 3), nn.Dropout(0.5))})
        objective = Objective(
            lambda m, x, _: Review(losses={"a": m["part"](x)[:, 0].mean()}),
            torch.optim.Adam(model.parameters(), 0.1),
            weights={"a": 1},
            schedule=onward.Cosine(),
        )
        hooks = [onward.Anneal(name, onward.Linear(final=0.5)) for name in (target, "weights.a")]
        options = {"until": "6 steps", "log_every": 1, "compute": Compute("cpu", compile=compile)}
        return Trainer(model, objective, [torch.eye(3)], hooks=[*hooks, *[Count()] * compile], **options)

    compiled = make(True)
    losses = column(compiled.fit(), "loss")
    assert counts[0] > 0 and set(counts) == {counts[0]}
    assert losses == pytest.approx(column(make(False).fit(), "loss"), abs=1e-6)
    part = compiled.model["part"]
    assert (part._compiled_call_impl, type(part[0].temperature), type(part[1].p)) == (None, float, float)


def test_an_unknown_mode_is_named():
    with pytest.raises(onward.UsageError, match="did you mean 'max-autotune'"):
        Compute(compile="max-autotun")
