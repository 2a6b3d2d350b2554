"""A higher limit whose steps would be taken at a learning rate of 0."""

import shlex

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR

from onward import Cosine, Linear, Piecewise, Stepped, TimeLimit, UsageError
from tests.support import Crash, CrashAt, column, folder_content, lines, walker
from tests.support.cli import cli  # noqa: F401


def scheduled(until, schedule, **options):
    return walker(until, objective={"schedule": schedule}, **options)


@pytest.mark.parametrize("killed_at", [None, 0, 2])
def test_it_is_refused_with_the_fork_that_stretches_the_schedule(killed_at, tmp_path):
    run_dir, trainer = tmp_path / "run", scheduled("4 epochs", Linear())
    if killed_at is None:
        scheduled("2 epochs", Linear()).fit(run_dir)
    else:
        with pytest.raises(Crash):
            scheduled("2 epochs", Linear(), hooks=[CrashAt(killed_at)], save_every=2).fit(run_dir)
    before = folder_content(run_dir)
    with pytest.raises(UsageError, match="go on to 4 epochs at a learning rate of 0") as refusal:
        trainer.fit(run_dir)
    assert folder_content(run_dir) == before
    result = eval(str(refusal.value).rpartition(": ")[2])
    assert column(result, "lr")[4:] == [4 / 8, 3 / 8, 2 / 8, 1 / 8]


def recipe(max_epochs: int = 1):
    return scheduled(f"{max_epochs} epochs", Linear())


def test_a_recipe_gets_the_command(cli, run_dir):  # noqa: F811
    train = ["train", f"{__name__}:recipe", "--run-dir", run_dir, "--quiet"]
    assert cli(*train).status == 0
    refused = cli(*train, "--max-epochs", "2")
    assert refused.status == 2
    assert cli(*shlex.split(refused.err.rpartition(": onward ")[2])).status == 0
    assert [line["lr"] for line in lines(f"{run_dir}-longer")] == [1, 0.5, 0.5, 0.25]


def test_a_schedule_with_an_end_of_its_own_is_to_be_replaced(run_dir):
    scheduled("2 steps", Linear("2 steps")).fit(run_dir)
    with pytest.raises(UsageError, match="one that lasts as long, and pass accept_changes=True"):
        scheduled("3 steps", Linear("2 steps")).fit(run_dir)
    with pytest.raises(UsageError, match=r"one that lasts as long$"):
        scheduled("3 steps", Linear("2 steps")).fit(fork_from=run_dir)
    assert column(scheduled("3 steps", Linear("4 steps")).fit(run_dir, accept_changes=True), "lr") == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    "schedule", [Linear(final=0.1), Cosine(restarts=True), Piecewise({"2 steps": 0, "6 steps": 1}), None]
)
def test_a_schedule_that_has_more_to_give_goes_on(schedule, run_dir):
    scheduled("2 steps", schedule).fit(run_dir)
    assert column(scheduled("4 steps", schedule).fit(run_dir), "lr")[-1] > 0


def test_a_run_that_was_planned_to_end_at_zero_resumes(run_dir):
    with pytest.raises(Crash):
        scheduled("6 steps", Linear("2 steps"), hooks=[CrashAt(4)], save_every=2).fit(run_dir)
    assert scheduled("6 steps", Linear("2 steps")).fit(run_dir).step == 6


def make(until, build, **options):
    trainer = walker(until, **options)
    trainer.objective.schedule = Stepped(build(trainer.objective.optimizer))
    return trainer


def test_a_torch_scheduler_is_tried_ahead(tmp_path):
    def decay(optimizer):
        return LambdaLR(optimizer, lambda step: max(0, 1 - step / 2))

    def wave(optimizer):
        return CosineAnnealingLR(optimizer, 2)

    def late(optimizer):
        return LambdaLR(optimizer, lambda step: step >= 8)

    for build in (decay, wave, late):
        make("2 steps", build).fit(tmp_path / build.__name__)
    with pytest.raises(UsageError, match="at a learning rate of 0"):
        make("4 steps", decay).fit(tmp_path / "decay")
    with pytest.raises(UsageError, match="at a learning rate of 0"):
        make("3 steps", wave).fit(tmp_path / "wave")
    assert column(make("9 steps", late).fit(tmp_path / "late"), "lr") == [0] * 8 + [1]
    assert column(make("4 steps", wave).fit(tmp_path / "wave"), "lr") == pytest.approx([1, 0.5, 0, 0.5])


def test_a_limit_may_rise_within_a_first_epoch_that_warms_up_from_zero(run_dir):
    for steps in (1, 2):
        trainer = walker(f"{steps} steps")
        trainer.objective.schedule = Stepped(LambdaLR(trainer.objective.optimizer, lambda epoch: epoch), "1 epoch")
        assert trainer.fit(run_dir).step == steps


def test_a_cycle_that_ends_before_the_run_is_refused_before_it_fails(run_dir):
    def cycle(optimizer):
        return OneCycleLR(optimizer, 1, total_steps=4)

    assert make("1 epoch", cycle).fit(run_dir).step == 2
    for folder in (None, run_dir):
        with pytest.raises(UsageError, match=r"ends after 4 steps.*total_steps=6"):
            make("3 epochs", cycle).fit(folder)
    assert make("2 epochs", cycle).fit(run_dir).step == 4
    assert make("3 epochs", cycle, hooks=[TimeLimit("0.000001 s")]).fit().step <= 1
