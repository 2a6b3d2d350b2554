"""A run that is started again with other settings."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import EMA, Compute, UsageError, Validate
from tests.support import (
    Noisy,
    classifier,
    column,
    folder_content,
    network,
    walker,
)

ONE = [torch.ones(1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, r"optimizer\.lr was 0\.01 and is now 0\.02"),
        ({"accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"objective": {"clip": 1}}, "clip was None and is now 1"),
        ({"objective": {"schedule": onward.Cosine(final=0.5)}}, "schedule was None and is now 'Cosine"),
        ({"data": DataLoader(Noisy(), 4)}, "batch_size was 8 and is now 4"),
        ({"hooks": [EMA(0.5)]}, r"ema\.decay was None and is now 0\.5"),
        ({"validate": Validate(DataLoader(Noisy(12), 5), monitor="accuracy")}, "monitor was 'loss'"),
        ({"compute": Compute("cpu", "bf16")}, "precision was None"),
        ({"recover": "rollback"}, "recover was None"),
    ],
)
def test_a_changed_setting_is_refused_with_both_values_until_it_is_accepted(change, message, run_dir):
    classifier("7 steps").fit(run_dir)
    before = folder_content(run_dir)
    with pytest.raises(UsageError, match=message):
        classifier(**change).fit(run_dir)
    assert folder_content(run_dir) == before
    classifier("2 epochs", **change).fit(run_dir, accept_changes=True)
    assert classifier(**change).fit(run_dir).epoch == 3


def test_an_accepted_rate_is_applied_even_after_a_crash(run_dir):
    walker("2 steps").fit(run_dir)

    class Fail(onward.Hook):
        def before_step(self, trainer):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        walker("4 steps", lr=0.5, hooks=[Fail()]).fit(run_dir, accept_changes=True)
    assert column(walker("4 steps", lr=0.5).fit(run_dir), "lr") == [1, 1, 0.5, 0.5]


def test_a_config_may_change_its_limit_and_nothing_else(run_dir):
    walker("2 epochs").fit(run_dir, config={"epochs": 2, "depth": 2, "workers": 0})
    assert walker("3 epochs").fit(run_dir, config={"epochs": 3, "depth": 2, "workers": 4}).epoch == 3
    with pytest.raises(UsageError, match="depth was 2 and is now 4"):
        walker("4 epochs").fit(run_dir, config={"epochs": 4, "depth": 4, "workers": 4})


def test_another_model_is_refused(run_dir):
    classifier("1 step").fit(run_dir)
    model = network()
    model[4] = nn.Linear(8, 3)
    with pytest.raises(UsageError, match=r"4\.weight is \(2, 8\) there and \(3, 8\) in the model"):
        classifier(model=model).fit(run_dir)


def test_a_setting_that_equals_the_limit_by_chance_is_not_taken_for_it(run_dir):
    walker("2 epochs").fit(run_dir, config={"epochs": 2, "depth": 2})
    with pytest.raises(UsageError, match="settings: depth was 2 and is now 4\\. "):
        walker("4 epochs").fit(run_dir, config={"epochs": 4, "depth": 4})


def test_a_finished_run_takes_a_test_that_it_did_not_have(run_dir):
    walker("2 steps").fit(run_dir)
    assert walker("2 steps", test=ONE).fit(run_dir).test == {"loss": -2}
