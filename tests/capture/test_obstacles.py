"""What a graph would get wrong runs eagerly, and is named."""

import itertools
import os
import random
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import onward
from onward import Review
from onward.capture.guard import Guard
from onward.capture.probe import Probe
from onward.capture.tensors import Backup
from onward.compute.graphs import BY_DEVICE
from onward.compute.torch_internals import Private
from tests.support import assert_same_weights, classifier, classify, crashing
from tests.support.graphs import linear, replayed_steps, scaled_by, standing_in

SETTINGS = SimpleNamespace(factor=1.0)


def warnings_of(trainer, run_dir=None):
    with warnings.catch_warnings(record=True, action="always") as said:
        trainer.fit(run_dir, progress=False)
    return [str(each.message) for each in said if each.category is onward.OnwardWarning]


def counting():
    def factor(x, ctx):
        nonlocal calls
        calls += 1
        return 1 + (calls > 15)

    calls = 0
    return factor


def with_own(source, draw):
    return lambda x, ctx: draw(source)


FACTORS = {
    "it reads ctx.step at .*test_obstacles.py:": lambda: lambda x, ctx: 1 + (ctx.step > 15),
    "it waits for a value on the device at .*test_obstacles.py:": lambda: lambda x, ctx: x.mean().item(),
    "waits for a value .* boolean mask": lambda: lambda x, ctx: x[x > 0].sum(),
    "(tolist.. waits|it copies between the host)": lambda: lambda x, ctx: x.tolist()[0][0],
    "it draws from Python's random": lambda: lambda x, ctx: 1 + (random.random() > 0.9),
    "it draws from NumPy's generator": lambda: lambda x, ctx: 1 + (np.random.rand() > 0.9),
    "calls keeps changing": counting,
    "source keeps changing": lambda: with_own(np.random.default_rng(0), lambda own: 1 + (own.random() > 0.9)),
    "it can reach an iterator, source": lambda: with_own(itertools.count(), lambda own: 1 + (next(own) > 15)),
}


@pytest.mark.parametrize("reason", FACTORS)
@pytest.mark.filterwarnings("ignore:.*is an iterator, whose place no checkpoint can hold")
def test_the_run_is_the_eager_one_and_says_why_once(reason, capturing, run_dir):
    trainer = linear(scaled_by(FACTORS[reason]()), compute=capturing())
    with pytest.warns(onward.OnwardWarning, match=reason) as said:
        trainer.fit(run_dir, progress=False)
    of_graphs = [warning for warning in said if "a resumed run" not in str(warning.message)]  # as of an iterator
    assert [warning.category for warning in of_graphs].count(onward.OnwardWarning) == 1
    assert replayed_steps(run_dir) == 0
    (plain := linear(scaled_by(FACTORS[reason]()), compute=capturing(capture=False))).fit()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-5)


def test_a_value_that_no_guard_sees_fails_the_first_comparison(capturing, run_dir):
    trainer = linear(scaled_by(lambda x, ctx: 1 + time.perf_counter() % 1), compute=capturing())
    (said,) = warnings_of(trainer, run_dir)
    assert "a replay gave other numbers" in said and replayed_steps(run_dir) == 0


@pytest.mark.filterwarnings("ignore:.*not exact")
@pytest.mark.parametrize(
    ("deterministic", "change", "found"), [(None, 1.01, True), (False, 1.01, False), (False, 1.05, True)]
)
def test_a_comparison_is_exact_by_default_and_by_norms_to_two_percent(
    deterministic, change, found, capturing, run_dir, monkeypatch
):
    monkeypatch.setattr("onward.capture.graphed.FIRST_CHECK", 4)
    monkeypatch.setenv("FACTOR", "1")
    review = scaled_by(lambda x, ctx: float(os.getenv("FACTOR")))
    hook = crashing.At(lambda: os.environ.update(FACTOR=str(change)), 4)
    said = warnings_of(
        linear(review, "10 steps", hooks=[hook], compute=capturing(deterministic=deterministic)), run_dir
    )
    assert any("may have used a value that had changed" in text for text in said) == found
    assert replayed_steps(run_dir) == (4 if found else 7)


@pytest.mark.parametrize("holds", [True, False])
def test_an_output_that_the_script_holds_is_named_where_torch_cannot_capture_beside_it(
    holds, capturing, run_dir, monkeypatch
):
    monkeypatch.setattr("onward.compute.graphs.OVERRIDES_STALE_STREAMS", Private("torch:_before_2_13"))
    model = nn.Linear(4, 2, device="cuda")
    output = model(torch.ones(4, device="cuda"))
    if not holds:
        output = output.detach()
    said = warnings_of(linear(classify, model=model, compute=capturing()), run_dir)
    assert ["delete or detach it" in text for text in said] == [True] * holds
    assert replayed_steps(run_dir) == (0 if holds else 18)


def test_a_torch_without_dispatch_modes_trains_eagerly(capturing, run_dir, monkeypatch):
    monkeypatch.setattr("onward.capture.probe.intercepting_operators", lambda _: Private("torch:_gone").get())
    (said,) = warnings_of(linear(classify, compute=capturing()), run_dir)
    assert "torch:_gone" in said and replayed_steps(run_dir) == 0


def test_a_value_that_changes_later_fails_a_later_comparison(capturing, run_dir, monkeypatch):
    monkeypatch.setattr("onward.capture.graphed.FIRST_CHECK", 4)
    monkeypatch.setenv("FACTOR", "1")
    review = scaled_by(lambda x, ctx: float(os.getenv("FACTOR")))
    hook = crashing.At(lambda: os.environ.update(FACTOR="2"), 10)
    (said,) = warnings_of(linear(review, "30 steps", hooks=[hook], compute=capturing()), run_dir)
    assert "up to 8 replays before step 16 may have used a value that had changed" in said
    assert replayed_steps(run_dir) == 12


def test_a_global_and_the_epoch_are_followed(capturing, run_dir, monkeypatch):
    def make():
        monkeypatch.setattr(SETTINGS, "factor", 1.0)
        hook = crashing.At(lambda: setattr(SETTINGS, "factor", 3.0), 80)
        data = [(torch.ones(2, 4), torch.arange(2))] * 40
        review = scaled_by(lambda x, ctx: SETTINGS.factor * (1 + ctx.epoch))
        return linear(review, "100 steps", data=data, hooks=[hook], compute=capturing())

    (ours := make()).fit(run_dir)
    with standing_in():
        (eager := make()).fit()
    assert_same_weights(ours.model.state_dict(), eager.model.state_dict())
    assert replayed_steps(run_dir) == 100 - 3 * 2


def test_a_recurrent_layer_with_dropout(capturing):
    model = nn.GRU(4, 2, 2, dropout=0.5)
    trainer = linear(lambda model, batch, ctx: Review(model(batch[0])[0].sum()), model=model, compute=capturing())
    assert ["dropout of a recurrent layer" in each for each in warnings_of(trainer)] == [True]


def test_a_dict_of_counts(capturing):
    def review(model, batch, ctx):
        return Review(losses={"a": model(batch[0]).sum(), "b": model.bias.sum()}, count={"a": 8, "b": 1})

    ours, plain = (linear(review, accumulate=2, compute=capturing(capture=each)) for each in (True, False))
    assert ["a dict of counts" in each for each in warnings_of(ours)] == [True]
    plain.fit()
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-5)


def test_batches_of_an_unknown_class(capturing):
    class Batch:
        def __init__(self, x):
            self.x = x

        def __len__(self):
            return 2

        def to(self, device):
            return Batch(self.x.to(device))

    data = [Batch(torch.ones(2, 4))] * 5
    trainer = linear(lambda model, batch, ctx: Review(model(batch.x).sum()), data=data, compute=capturing())
    assert ["an object of the class Batch" in each for each in warnings_of(trainer)] == [True]


@pytest.mark.real_gpu(needs="sparse tensors")
def test_sparse_gradients(capturing):
    model = nn.Embedding(2, 3, sparse=True)
    trainer = linear(classify, model=model, accumulate=2, compute=capturing())
    optimizer = torch.optim.SparseAdam(model.parameters())
    trainer.objective = onward.Objective(lambda model, batch, ctx: Review(model(batch[1]).sum()), optimizer)
    assert ["sparse" in each for each in warnings_of(trainer)] == [True]


def test_shapes_beyond_the_limit(capturing, run_dir):
    data = [(torch.randn(size, 4), torch.ones(size).long()) for size in range(2, 12)]
    (said,) = warnings_of(linear(classify, "4 epochs", data=data, compute=capturing()), run_dir)
    assert "graphs for 8 shapes at most" in said and replayed_steps(run_dir) == 2 * 8


def test_graphs_give_way_when_memory_runs_out(capturing, run_dir):
    def review(model, batch, ctx):
        if len(batch[0]) == 6 and not marker.exists():  # a file, since a guard would notice a variable
            marker.touch()
            raise torch.OutOfMemoryError
        return classify(model, batch, ctx)

    marker = run_dir.with_name("ran-out")
    data = [(torch.randn(size, 4), torch.ones(size).long()) for size in (4, 4, 4, 4, 6, 4)]
    (said,) = warnings_of(linear(review, "1 epoch", data=data, compute=capturing()), run_dir)
    assert "memory ran out beside its graphs" in said and replayed_steps(run_dir) == 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_is_repeated_for_lack_of_memory_counts_once(accumulate, capturing, run_dir):
    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        if len(batch[0]) == 6 and not marker.exists():
            marker.touch()
            raise torch.OutOfMemoryError
        return result

    def make():
        options = {"accumulate": accumulate, "validate": None, "compute": capturing()}
        return classifier("1 epoch", data=data, review=review, **options)

    marker = run_dir.with_name("ran-out")
    data = [(torch.randn(size, 4), torch.ones(size).long()) for size in (4, 4, 4, 4, 4, 4, 4, 6, 4, 4)]
    (said,) = warnings_of(ours := make(), run_dir)
    assert "memory ran out beside its graphs" in said
    assert ours.model[1].num_batches_tracked == len(data)
    (undisturbed := make()).fit(progress=False)
    assert_same_weights(ours.model.state_dict(), undisturbed.model.state_dict())


def test_a_failed_capture_ends_all_graphs_and_loses_nothing(capturing, run_dir, monkeypatch):
    def make():
        data = [(torch.ones(size, 4), torch.ones(size).long()) for size in (4, 4, 4, 4, 6, 6, 6, 4, 4)]
        return classifier("1 epoch", data=data, validate=None, log_every=50, compute=capturing())

    def capture(self, function):
        captures.append(function)
        if len(captures) == 3:  # after the first shape's pass and update
            raise RuntimeError("operation not permitted")
        return own(self, function)

    backend, captures = BY_DEVICE[capturing().device], []
    own = backend.capture
    monkeypatch.setattr(backend, "capture", capture)
    (said,) = warnings_of(ours := make(), run_dir)
    with standing_in():
        (eager := make()).fit()
    assert_same_weights(ours.model.state_dict(), eager.model.state_dict())
    assert "operation not permitted" in said and replayed_steps(run_dir) == 2


def test_an_error_of_the_review_comes_through(capturing):
    data = [(torch.ones(2, 4), torch.ones(2).long())] * 4 + [(torch.ones(2, 5), torch.ones(2).long())]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(classify, data=data, compute=capturing()).fit()


class Slotted:
    __slots__ = ("value",)
    shared = 1


CHANGES = {
    "root.model.0.p": lambda root: setattr(root.model[0], "p", 0.25),
    "root.model.1.weight": lambda root: root.model[1].weight.requires_grad_(False),
    "root.model.1.bias": lambda root: setattr(root.model[1].bias, "data", torch.zeros(2)),
    "root.model._forward_hooks": lambda root: root.model.register_forward_hook(print),
    "root.table['a'][0][1]": lambda root: root.table["a"][0].__setitem__(1, 5),
    "root.slotted.value": lambda root: setattr(root.slotted, "value", 1),
    "Slotted.shared": lambda root: setattr(Slotted, "shared", Slotted.shared + 1),
    "root.array": lambda root: root.array.fill(2),
    "root.generator": lambda root: torch.rand(1, generator=root.generator),
    "root.words": lambda root: root.words.append("more"),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_guard_names_what_has_changed(path):
    root = SimpleNamespace(
        model=nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 2)),
        table={"a": ([1, 2],)},
        slotted=Slotted(),
        array=np.ones(3),
        generator=torch.Generator(),
        words=["word"] * 1000,
    )
    guard = Guard({"root": root})
    root.model[0].p = float("0.5")  # another object of the same value
    root.model.eval().train()
    root.model[1].weight.data.zero_()
    assert guard.changed() is None
    CHANGES[path](root)
    assert guard.changed() == path


LIVES_ON_HOST = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x * torch.tensor(4.0).sqrt() + torch.ones(2).sum().item(), None),
        (lambda x: x * LIVES_ON_HOST, "it uses a tensor that lives on cpu at"),
        (lambda x: x + torch.arange(2).to("meta"), "it copies between the host and the device at"),
        (lambda x: x[torch.tensor([0])], "it copies between the host and the device at"),
    ],
)
def test_the_probe_tells_the_host_from_the_device(function, obstacle):
    x = torch.ones(2, device="meta")
    probe = Probe(x.device, [x], Backup())
    with probe.following():
        function(x)
    assert probe.obstacle is None if obstacle is None else probe.obstacle.startswith(obstacle)
