"""Tuning, compiling, and running out of memory. Timings are in benchmarks/."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer, Validate, load_weights
from onward.metrics.timer import CudaTimer
from tests.support import assert_resumes_exactly, column, fit_with_crashes, lines, walker


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(3, 4, 2), nn.Conv2d(4, 4, 2), nn.Linear(16, 1)
        self.flatten = flatten

    def forward(self, x):
        return self.head(getattr(self.second(self.first(x).relu()), self.flatten)(len(x), -1))


def convolutions(tune, until="6 steps", optimizer=torch.optim.Adam, flatten="reshape", **options):
    torch.manual_seed(0)
    model = Convolutional(flatten).double()
    objective = Objective(lambda m, x, _: Review(m(x).square().mean()), optimizer(model.parameters(), lr=0.01))
    data = list(torch.randn(3, 2, 3, 4, 4, dtype=torch.float64))
    options = {"hooks": [onward.EMA(0.5), onward.Prune(0.5, end="3 steps")], "validate": Validate(data)} | options
    return Trainer(model, objective, data, until=until, compute=Compute("cpu", tune=tune), **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "tuned: channels-last convolutions, fused Adam\n"),
        ({"optimizer": torch.optim.RMSprop}, "tuned: channels-last convolutions, foreach RMSprop\n"),
        ({"optimizer": lambda *p, lr: torch.optim.SGD(*p, lr, foreach=False), "flatten": "view"}, "nothing applies"),
    ],
)
def test_tuning_says_what_it_did_changes_only_rounding_and_resumes_exactly(options, said, tmp_path):
    assert_resumes_exactly(lambda: convolutions(True, **options), tmp_path, [0, 2, 4])
    assert said in (tmp_path / "broken" / "log.txt").read_text()
    convolutions(False, **options).fit(tmp_path / "plain")
    tuned, plain = (load_weights(tmp_path / name, "last") for name in ("broken", "plain"))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=1e-9, check_stride=True)


def test_tuning_can_be_switched_on_and_off_in_mid_run(tmp_path):
    for until, tune in (("2 steps", False), ("4 steps", True), ("6 steps", False)):
        (switched := convolutions(tune, until)).fit(tmp_path)
    (plain := convolutions(False)).fit()
    torch.testing.assert_close(switched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-9)


def test_a_resumed_run_takes_its_stored_choices(run_dir):
    convolutions(True, "2 steps").fit(run_dir)
    info = json.loads((run_dir / "run.json").read_text())
    info["tuning"] |= {"optimizers": {"optimizer": "foreach"}, "channels_last": False}  # as another version chose
    (run_dir / "run.json").write_text(json.dumps(info))
    (trainer := convolutions(True)).fit(run_dir)
    group = trainer.objectives[""].optimizer.param_groups[0]
    assert (group["foreach"], group["fused"], trainer.model.second.weight.is_contiguous()) == (True, None, True)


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


def cramped(most, sizes, where="forward"):
    def review(model, batch, ctx):
        def use_memory(_=None):
            if len(batch["x"]) > most:
                raise torch.OutOfMemoryError("out of memory")

        sizes.append((ctx.training, len(batch["names"])))
        loss = F.cross_entropy(model(batch["x"]), batch["y"])
        if where == "backward" and ctx.training:
            loss.register_hook(use_memory)
        else:
            use_memory()
        return Review(loss, count=(batch["y"] >= 0).sum(), output=batch["y"])

    torch.manual_seed(0)
    model = nn.Linear(3, 2).double()
    targets = torch.tensor([0, 1, -100, -100, 1, -100, 0, 0])
    data = [{"x": torch.randn(size, 3).double(), "y": targets[:size], "names": ["a"] * size} for size in (2, 8)]
    objective = Objective(review, torch.optim.Adam(model.parameters(), 0.1), clip=1)
    validate = Validate(data, metrics={"order": lambda y: (y[y >= 0] * torch.arange(7)).sum()})
    options = {"until": "3 steps", "accumulate": 2, "log_every": 1, "compute": Compute("cpu")}
    return Trainer(model, objective, data, validate=validate, **options)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_that_does_not_fit_is_split_with_the_same_update_and_that_is_remembered(where, run_dir):
    sizes = []
    with pytest.warns(onward.OnwardWarning, match="out of memory.*byte for byte"):
        split = fit_with_crashes(lambda: cramped(2, sizes, where), run_dir, [2])
    history = (whole := cramped(8, [])).fit().history
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-10)
    assert [(line["step"], line["samples"]) for line in lines(run_dir, "event")] == [(1, 4), (1, 2)]
    assert lines(run_dir)[2:] == [pytest.approx(line, abs=1e-10) for line in history]
    assert [size for training, size in sizes if training and size > 2] == [8, 4]


@pytest.mark.parametrize(
    "data",
    [
        [torch.ones(1)],
        [(torch.ones(4), torch.ones(2, 9))],
        [(torch.ones(4), object())],
        onward.chunked([torch.ones(4, 4)], 2),
    ],
    ids=["one sample", "a graph", "an object", "a chunk"],
)
def test_what_cannot_be_split_raises_the_error_itself(data):
    def review(model, batch, ctx):
        raise torch.OutOfMemoryError("mine")

    with pytest.raises(torch.OutOfMemoryError, match="mine"):
        walker("1 step", data, review=review).fit()


def test_device_timings_follow_the_events_and_wait_only_at_a_report(monkeypatch):
    class Event:
        now, waits = 0, 0

        def __init__(self, enable_timing):
            self.time = Event.now

        record = query = lambda *_: True

        def synchronize(self):
            Event.waits += 1

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    stopwatch = CudaTimer(torch.device("cuda"))
    for phase, milliseconds in [("forward", 1), ("backward", 3)] * 1000:
        Event.now += milliseconds
        stopwatch.lap(phase)
    stopwatch.samples, waits = 8, Event.waits
    report = stopwatch.report()
    assert (waits, report["forward"], report["backward"], report["samples_per_second"]) == (0, 0.25, 0.75, 2)
