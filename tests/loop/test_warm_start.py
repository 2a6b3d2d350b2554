"""A run that starts from the weights of another."""

import torch

import onward
from onward import EMA, Validate, load_weights
from tests.support import (
    column,
    walker,
)

ONE = [torch.ones(1)]


def test_a_warm_start_applies_to_a_fresh_run_only(run_dir):
    for until, start in (("2 steps", 10.0), ("4 steps", 99.0)):
        trainer = walker(until)
        trainer.fit(run_dir, start_from={"w": torch.tensor(start)})
    assert (load_weights(run_dir, 0)["w"], trainer.model.w) == (10, 6)


def test_a_warm_start_from_another_run_brings_its_averages(tmp_path):
    walker("4 steps", hooks=[EMA(0.5)], validate=Validate([-ONE[0]])).fit(tmp_path / "source")
    for number, (start, live, average) in enumerate([("", -3, -2.25), ("checkpoints/step-00000004", -5, -4.0625)]):
        result = walker("1 step", hooks=[EMA(0.5)], test=ONE).fit(
            tmp_path / str(number), start_from=tmp_path / "source" / start
        )
        assert (result.step, result.test) == (1, {"loss": live, "ema/loss": average})


def test_an_inherited_average_waits_for_its_start(tmp_path):
    walker("2 epochs", hooks=[onward.SWA()]).fit(tmp_path / "source")
    result = walker("3 epochs", hooks=[onward.SWA("2 epochs")], validate=Validate(ONE)).fit(
        start_from=tmp_path / "source"
    )
    assert column(result, "step", "val/swa") == [4, 6]
