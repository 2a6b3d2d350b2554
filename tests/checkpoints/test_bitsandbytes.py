"""Adapters on a base in bitsandbytes' 4 or 8 bits."""

import pytest
import torch
from torch import nn

import onward
from onward import Objective, Review, Trainer, Validate
from onward.compute.weights import load_into, load_what_fits, weights_of
from tests.support import CPU, assert_same_run, fit_with_crashes, lines

bnb = pytest.importorskip("bitsandbytes")

pytestmark = [
    pytest.mark.filterwarnings("ignore:MatMul8bitLt"),
    pytest.mark.parametrize("kind", ["nf4", "nested fp4", "int8"]),
]
DATA = list(torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0)))


class Adapted(nn.Module):
    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        if kind == "int8":
            self.base = bnb.nn.Linear8bitLt(64, 128, bias=False, has_fp16_weights=False)
        else:
            self.base = bnb.nn.Linear4bit(64, 128, False, compress_statistics="nested" in kind, quant_type=kind[-3:])
        self.adapter = nn.Linear(64, 128)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def review(model, x, ctx):
    loss = model(x).square().mean()
    return Review(loss if ctx.training else -loss)  # so that validation gets worse, and the run backs off


def trainer_for(kind, **options):
    model = Adapted(kind).to("cpu")
    objective = Objective(review, torch.optim.Adam(model.adapter.parameters(), 1e-3))
    return Trainer(model, objective, DATA, until="8 steps", log_every=1, compute=CPU, **options)


def test_a_run_is_resumed_backed_off_and_tested(kind, tmp_path):
    def make():
        hooks = [onward.EMA(0.5), onward.BackOff(1, 0.5, times=1)]
        return trainer_for(kind, validate=Validate(DATA), test=DATA, hooks=hooks)

    result = make().fit(tmp_path / "whole", progress=False)
    fit_with_crashes(make, tmp_path / "broken", [1, 3])
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert lines(tmp_path / "whole", "train")[-1]["lr"] == 5e-4
    assert result.test["loss"] == result.best.score


def test_validation_leaves_the_training_of_a_hand_written_loop(kind):
    trainer = trainer_for(kind, validate=Validate(DATA))
    trainer.fit(progress=False)
    model = Adapted(kind).to("cpu")
    optimizer = torch.optim.Adam(model.adapter.parameters(), 1e-3)
    for x in DATA * 4:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("load", [load_into, load_what_fits])
@pytest.mark.parametrize("used", [False, True])
def test_the_scales_are_loaded_with_the_codes(kind, load, used):
    source, target = Adapted(kind).to("cpu"), Adapted(kind, seed=1)
    if used or load is load_what_fits:
        target.to("cpu")
    if used:
        target(DATA[0])
    assert not load(target, weights_of(source), "the source")
    assert torch.equal(target(DATA[0]), source(DATA[0]))


def test_floats_are_not_taken_for_codes(kind):
    model = Adapted(kind).to("cpu")
    before = model.base(DATA[0])
    left_out = load_what_fits(model, weights_of(Adapted(kind, seed=1)), "the source")
    assert any(text.startswith("base.weight is") for text in left_out)
    assert torch.equal(model.base(DATA[0]), before)
