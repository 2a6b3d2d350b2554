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
    slope,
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
    with pytest.raises(UsageError, match="this one: depth was 2 and is now 4\\. "):
        walker("4 epochs").fit(run_dir, config={"epochs": 4, "depth": 4})


def test_a_finished_run_takes_a_test_that_it_did_not_have(run_dir):
    walker("2 steps").fit(run_dir)
    assert walker("2 steps", test=ONE).fit(run_dir).test == {"loss": -2}


def resumes(run_dir, before, after, until=("2 epochs", "4 epochs"), free=()):
    walker(until[0]).fit(run_dir, config=before, progress=False)
    trainer = walker(until[1])
    trainer.free = free
    try:
        trainer.fit(run_dir, config=after, progress=False)
    except UsageError:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "values", "until", "is_the_limit"),
    [
        *((name, (2, 4), ("2 epochs", "4 epochs"), True) for name in ("epochs", "num_train_epochs", "maxEpochs")),
        *((name, (2, 4), ("2 steps", "4 steps"), True) for name in ("max_iters", "total_steps")),
        ("until", ("2 epochs", "4 epochs"), ("2 epochs", "4 epochs"), True),
        ("hours", (1, 2), ("2 steps or 1 h", "4 steps or 2 h"), True),
        *((name, (2, 4), ("2 epochs", "4 epochs"), False) for name in ("crop", "warmup_epochs", "steps", "n")),
        ("warmup", ("2 epochs", "4 epochs"), ("2 epochs", "4 epochs"), False),
        ("epochs", (3, 4), ("2 epochs", "4 epochs"), False),
    ],
)
def test_the_limit_is_known_by_its_name_and_its_value(name, values, until, is_the_limit, run_dir):
    assert resumes(run_dir, *({"trainer": {name: value}} for value in values), until) == is_the_limit


@pytest.mark.parametrize(
    ("name", "values", "is_free"),
    [
        ("keep", (1, 3), True),
        ("data.loader.num_workers", (0, 4), True),
        ("trainer.compute.device", ("cpu", "cuda"), True),
        ("compute.deterministic", (False, None), True),
        ("keep", (0.9, 0.5), False),
        ("augment.keep", (1, 2), False),
        ("data.device", ("phone", "studio"), False),
    ],
)
def test_a_word_with_other_meanings_is_free_only_in_its_place(name, values, is_free, run_dir):
    assert resumes(run_dir, *({name: value} for value in values)) == is_free


def test_a_trainer_may_declare_settings_and_sections_free(tmp_path):
    before, after = ({"rounds": number, "logging": {"project": str(number)}} for number in (1, 2))
    assert resumes(tmp_path / "both", before, after, free=["rounds", "logging"])
    assert not resumes(tmp_path / "one", before, after, free=["rounds", "log"])


@pytest.mark.parametrize("kind", [onward.Trainer, type("Mine", (onward.Trainer,), {})])
def test_an_assigned_objective_trains_and_reads_back(kind):
    first = walker("2 steps")
    trainer = kind(first.model, first.objective, first.data, until="2 steps")
    trainer.objective = objective = onward.Objective(slope, torch.optim.SGD(first.model.parameters(), 0.25))
    trainer.fit(progress=False)
    assert (trainer.objective, first.model.w.item()) == (objective, -0.5)
