"""A trainer's arguments and attributes, and fitting one trainer several times."""

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import (
    Review,
    UsageError,
)
from tests.support import (
    Noisy,
    classifier,
    classify,
    walker,
)
from tests.support.crashing import At, Curriculum

ONE = [torch.ones(1)]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: walker("1 step", review=onward.MultiClass), "is a class"),
        (lambda: walker("1 step", review=lambda model, batch: None), r"function of \(model, batch, ctx\)"),
        (lambda: walker("1 step", objective={"schedule": onward.Cosine}), "a schedule is a function"),
        (lambda: walker("1 step", objective={"weights": [1, 2]}), "weights must be a dict"),
        (lambda: walker("1 step").fit(writers=onward.Writer()), "writers as a list"),
        (
            lambda: walker("1 step", hooks=[type("Mine", (onward.Hook,), {"after_epoch": print})()]),
            "'after_epoch' is not",
        ),
        (lambda: walker("9 steps", review=lambda m, *_: Review(m.w + 0, carry=object())).fit(), "'carry/state' is of"),
    ],
)
def test_common_slips_are_named(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_a_fit_in_memory_after_one_in_a_folder_starts_from_the_model_as_it_stands(run_dir):
    trainer = walker("2 steps")
    for folder in (None, run_dir, None):
        trainer.fit(folder)
    assert trainer.model.w == -6


def test_weights_that_a_second_fit_in_the_folder_would_replace_need_consent(tmp_path):
    trainer = walker("1 step")
    for until in ("1 step", "2 steps"):
        trainer.until = until
        trainer.fit(tmp_path, progress=False)
    trainer.model.w.data.fill_(5)
    trainer.until = "3 steps"
    with pytest.raises(UsageError, match="would put back those of step 2"):
        trainer.fit(tmp_path, progress=False)
    assert trainer.model.w == 5
    trainer.fit(tmp_path, progress=False, accept_changes=True)
    assert trainer.model.w == -3


@pytest.mark.parametrize(
    "assign",
    [
        lambda trainer: setattr(trainer, "data", []),
        lambda trainer: setattr(trainer, "accumulate", 2),
        lambda trainer: setattr(trainer, "objective", None),
        lambda trainer: setattr(trainer.objectives[""], "clip", 1),
        lambda trainer: setattr(trainer.objectives[""], "review", classify),
    ],
)
def test_an_assignment_that_would_do_nothing_is_refused(assign):
    trainer = walker("2 steps", hooks=[At(lambda: assign(trainer), 1)])
    with pytest.raises(UsageError, match="cannot be replaced"):
        trainer.fit(progress=False)


def test_what_the_user_sets_between_two_fits_holds(tmp_path):
    sampler = Curriculum()
    trainer = classifier("2 steps", data=DataLoader(Noisy(), 8, sampler=sampler))
    trainer.fit(progress=False)
    sampler.level, trainer.until = 30, "2 epochs"
    trainer.fit(progress=False)
    assert (sampler.level, sampler.epochs) == (30, 2)

    trainer = classifier("2 steps", hooks=[At(lambda: trainer.model[0].requires_grad_(False), 1)])
    trainer.fit(tmp_path, progress=False)
    trainer.model.requires_grad_(True)
    trainer.until = "3 steps"
    trainer.fit(tmp_path, progress=False)
    assert trainer.model[0].weight.requires_grad


def test_a_fit_with_wrong_arguments_leaves_the_trainer_with_its_last_run(run_dir):
    trainer = classifier("1 step")
    trainer.fit()
    with pytest.raises(onward.UsageError, match="fork_step needs fork_from"):
        trainer.fit(run_dir, fork_step=1)
    assert trainer.weights("last").keys() == trainer.model.state_dict().keys()
