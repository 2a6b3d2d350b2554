"""A run that starts from the weights of another."""

import pytest
import torch

import onward
from onward import EMA, Validate, load_weights
from tests.support import (
    assert_same_weights,
    classifier,
    column,
    network,
    walker,
)

ONE = [torch.ones(1)]


def test_a_warm_start_applies_to_a_fresh_run_only(run_dir):
    for until in ("2 steps", "4 steps"):
        trainer = walker(until)
        trainer.fit(run_dir, start_from={"w": torch.tensor(10.0)})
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


def test_strict_false_takes_what_fits_and_lists_the_rest(tmp_path):
    classifier("1 epoch", hooks=[EMA(0.5)]).fit(tmp_path / "source")
    source, model = load_weights(tmp_path / "source"), network()
    model[4], model[2] = torch.nn.Linear(8, 3), torch.nn.PReLU()
    own = {key: each.clone() for key, each in model.state_dict().items() if key[0] in "24"}
    trainer = classifier("1 step", model=model, hooks=[EMA(0.5)])
    trainer.fit(tmp_path / "run", start_from=tmp_path / "source", strict=False)
    assert_same_weights(load_weights(tmp_path / "run", 0), source | own)
    log = (tmp_path / "run" / "log.txt").read_text()
    assert "the model's 2.weight is missing" in log
    assert "4.weight is (2, 8) there and (3, 8) in the model" in log


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_within_another_trainers_module_is_pointed_out(strict):
    wrapped = torch.nn.ModuleDict({"net": network(), "loss": torch.nn.PReLU()}).state_dict()
    with pytest.raises(onward.UsageError, match=r"load_weights\(\.\.\., submodule='net'\)"):
        classifier().fit(start_from=wrapped, strict=strict)
