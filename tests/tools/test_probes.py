import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import onward
from onward import Latency, ReceptiveField, UsageError, latency, receptive_field
from onward.tools import probes
from tests.support import assert_same_run, assert_same_weights, classifier, lines, network, tensorboard_events

STEPS = np.array([1, 2, 3, 2, 1])


def of_ones(kind=nn.Conv2d, channels=1):
    model = nn.Sequential(kind(channels, 1, 3, padding=1, bias=False), kind(1, 1, 3, padding=1, bias=False))
    for layer in model:
        nn.init.ones_(layer.weight)
    return model


def test_two_convolutions_of_ones(tmp_path):
    field = receptive_field(of_ones(), torch.randn(4, 1, 7, 7), "1", picture=tmp_path / "new" / "field.png")
    expected = np.pad(np.outer(STEPS, STEPS), 1)
    np.testing.assert_array_equal(field, expected)
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "new" / "field.png")), np.round(expected / 9 * 255))


def test_a_chosen_layer_of_a_frozen_or_compiled_model():
    model, inputs, expected = of_ones().requires_grad_(False), torch.randn(1, 1, 5, 5), np.pad(np.ones((3, 3)), 1)
    np.testing.assert_array_equal(receptive_field(model, inputs, model[0]), expected)
    compiled = torch.compile(model, backend="eager")
    compiled(inputs)
    with torch.inference_mode():
        np.testing.assert_array_equal(receptive_field(compiled, inputs, "0"), expected)


def test_lines_volumes_and_other_layouts(tmp_path):
    line, picture = of_ones(nn.Conv1d, 2), tmp_path / "field.png"
    np.testing.assert_array_equal(receptive_field(line, torch.randn(3, 2, 5), picture=picture), STEPS)
    found = receptive_field(of_ones(nn.Conv1d), torch.randn(3, 5), "1", call=lambda model, x: model(x[:, None]))
    np.testing.assert_array_equal(found, STEPS)
    volume = receptive_field(of_ones(nn.Conv3d), torch.randn(1, 1, 5, 5, 5), picture=picture)
    np.testing.assert_array_equal(volume, np.einsum("i,j,k->ijk", STEPS, STEPS, STEPS))
    assert Image.open(picture).size == (5, 5)
    causal = receptive_field(nn.GRU(2, 3, batch_first=True), torch.randn(3, 7, 2), channel_dim=-1)
    assert (causal > 0).tolist() == [True] * 4 + [False] * 3


def test_gradients_of_opposite_sign_do_not_cancel():
    class Absolute(nn.Module):
        def forward(self, x):
            return x.abs()

    inputs = torch.tensor([[[1.0, 1, 1]], [[-1, -1, -1]]])
    assert receptive_field(nn.Sequential(Absolute(), nn.ReLU(inplace=True)), inputs, "0").tolist() == [0, 1, 0]


@pytest.mark.parametrize("probe", [receptive_field, latency])
def test_a_probe_leaves_no_trace(probe):
    model, inputs = network(), torch.randn(5, 4)
    model[3].eval()
    model.register_forward_pre_hook(lambda _, given: (given[0].add_(torch.rand(1)),))
    weights, randomness, given = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
        inputs + 0,
    )
    probe(model, given)
    assert_same_weights(weights, model.state_dict())
    assert torch.equal(randomness, torch.get_rng_state())
    assert torch.equal(given, inputs)
    assert [layer.training for layer in model] == [True, True, True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model._forward_hooks


class Slow(nn.Module):
    """Each call takes the next of `costs`, on a clock of its own."""

    def __init__(self, monkeypatch, costs):
        super().__init__()
        self.costs, self.now, self.calls = iter(costs), 0.0, []
        monkeypatch.setattr(probes, "perf_counter", lambda: self.now)

    def forward(self, inputs, *state):
        assert not (self.training or torch.is_grad_enabled())
        self.now += next(self.costs)
        self.calls.append((inputs.tolist(), *state, torch.is_autocast_enabled("cpu")))
        return inputs, len(self.calls)


def test_latency_leaves_out_the_warm_up(monkeypatch):
    model = Slow(monkeypatch, [9, 9, 0.001, 0.002, 0.009])
    timing = latency(model, torch.zeros(8), warmup=2, repeats=3, precision="bf16")
    assert (timing.median_ms, timing.p95_ms, timing.frames_per_second) == pytest.approx((2, 8.3, 2000))
    assert model.calls == [([0] * 8, True)] * 5


def test_streaming_goes_frame_by_frame_with_the_state(monkeypatch):
    model = Slow(monkeypatch, [0.01] * 5)
    timing = latency(model, torch.tensor([[5, 6, 7]]), streaming=True, warmup=1, repeats=4)
    assert [call[:2] for call in model.calls] == [([[5]], None), ([[6]], 1), ([[7]], 2), ([[5]], None), ([[6]], 4)]
    assert timing.frames_per_second == pytest.approx(100)


@pytest.mark.gpu
@pytest.mark.real_gpu(needs="kernels that run while the host goes on")
def test_latency_waits_for_the_device():
    busy = []

    def call(model, inputs):
        busy.append(not torch.cuda.current_stream().query())
        torch.cuda._sleep(10_000_000)

    latency(nn.Linear(1, 1).cuda(), [], warmup=0, repeats=3, call=call)
    assert busy == [False] * 3
    field = receptive_field(nn.GRU(2, 3, batch_first=True).cuda(), torch.randn(3, 7, 2), channel_dim=-1)
    assert (field > 0).tolist() == [True] * 4 + [False] * 3


def test_logged_probes_change_nothing_in_the_run(tmp_path):
    inputs = torch.randn(6, 4)
    classifier().fit(tmp_path / "plain", progress=False)
    hooks = [ReceptiveField(inputs, "2"), Latency(lambda: torch.randn(1, 4), every="2 epochs", repeats=3)]
    trainer = classifier(hooks=hooks)
    trainer.fit(run := tmp_path / "probed", progress=False)
    assert_same_run(tmp_path / "plain", run)
    timed = [line for line in lines(run, name="timings.jsonl") if "latency/median_ms" in line]
    assert [line["step"] for line in timed] == [0, 10]
    assert timed[0]["latency/frames_per_second"] > 0
    np.testing.assert_array_equal(np.load(run / "receptive_field/2.npy"), receptive_field(trainer.model, inputs, "2"))
    assert Image.open(run / "receptive_field/2.png").size == (4, 16)
    events = tensorboard_events(run)
    (tag,) = [tag for tag in events.Tags()["tensors"] if "receptive_field" in tag]
    assert [event.step for event in events.Tensors(tag)] == [5, 10, 15]


def test_a_wrong_layer_is_refused_before_the_first_step():
    trainer = classifier(hooks=[ReceptiveField(torch.randn(2, 4), "conv")])
    with pytest.raises(UsageError, match=r"layer 'conv' is not among the model's modules \(0, 1"):
        trainer.fit(progress=False)
    assert trainer.step == 0


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: receptive_field(of_ones(), torch.ones(1, 1, 3, 3).long()), "floating-point"),
        (lambda: receptive_field(of_ones(), torch.ones(1, 1, 3, 3), nn.ReLU()), "was not called"),
        (lambda: receptive_field(of_ones(), torch.ones(1, 1, 3, 3), call=lambda m, x: m(x.detach())), "no gradient"),
        (lambda: receptive_field(of_ones(), torch.ones(1, 1, 3, 3), picture="field.jpg"), r"end in \.png"),
        (lambda: latency(nn.Identity(), torch.ones(2, 2), streaming=True, call=lambda m, x, s: x), "outputs, state"),
        (lambda: latency(nn.Identity(), torch.ones(2), streaming=True), "time_dim"),
        (lambda: latency(nn.Identity(), torch.ones(2), repeats=0), "repeats"),
        (lambda: onward.Latency(torch.ones(2), every="often"), "Latency's every"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake()
