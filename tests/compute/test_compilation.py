"""`Compute(compile=...)` changes rounding and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer
from tests.support import assert_resumes_exactly, assert_same_weights, classifier, column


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


def test_a_sequential_of_stock_layers_is_compiled(graphs):
    classifier("2 steps", validate=None, compute=Compute("cpu", compile=True)).fit()
    assert any(node.target is F.batch_norm for graph in graphs for node in graph.graph.nodes)


def many_shapes(shapes):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(2, 1)), [torch.randn(2 + size, 2) for size in range(shapes)]
    objective = Objective(lambda m, x, _: Review(m(x).square().mean()), torch.optim.SGD(model.parameters(), 0.1))
    return Trainer(model, objective, data, until="1 epoch", compute=Compute("cpu", compile=True))


def test_twelve_shapes_are_all_compiled_wherever_the_run_restarts(monkeypatch, tmp_path):
    def backend(graph, inputs):  # as a real compiler, it gives other numbers than the plain model
        return lambda *tensors: [each * 1.001 for each in graph(*tensors)]

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, mode, **options: real(function, backend=backend, **options))
    assert_resumes_exactly(lambda: torch.compiler.reset() or many_shapes(12), tmp_path, [5])
    assert torch._dynamo.config.recompile_limit == 8


def test_shapes_beyond_the_limit_get_a_warning(graphs, monkeypatch):
    monkeypatch.setattr("onward.compute.compilation.MOST_SHAPES", 9)
    many_shapes(9).fit()
    with pytest.warns(onward.OnwardWarning, match="compiled for 9 shapes"):
        many_shapes(10).fit()
    assert len(graphs) == 18  # each run has the whole allowance


def test_a_term_that_the_first_batch_lacks_can_be_accumulated(monkeypatch):
    def review(model, x, ctx):
        y = model(x)
        return Review(losses={"a": y.square().mean(), "b": y.abs().mean()}, count={"a": 2, "b": int(x[0, 0] > 0)})

    def weights(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        objective, compute = Objective(review, torch.optim.SGD(model.parameters(), 0.1)), Compute("cpu", None, compile)
        data = [-torch.ones(2, 2), torch.ones(2, 2)]
        Trainer(model, objective, data, until="2 steps", accumulate=2, compute=compute).fit()
        return model.state_dict()

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, mode, **options: real(call, backend="aot_eager", **options))
    torch.testing.assert_close(weights(True), weights(False))


def test_under_torchs_own_graphs_each_review_is_one_iteration_and_gradients_outlast_it(graphs, monkeypatch):
    def overwrite():  # as a new iteration of CUDA graphs does to what the last one gave
        for gradient in produced:
            gradient.fill_(torch.nan)
        marks.append(len(produced))
        produced.clear()

    produced, marks = [], []
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", overwrite)
    trainer = classifier("2 steps", accumulate=2, validate=None, compute=Compute("cpu", compile="reduce-overhead"))
    trainer.model[0].weight.register_post_accumulate_grad_hook(lambda weight: produced.append(weight.grad))
    trainer.fit()
    (plain := classifier("2 steps", accumulate=2, validate=None)).fit()
    assert marks == [0, 1, 1, 1]
    assert_same_weights(trainer.model.state_dict(), plain.model.state_dict())
