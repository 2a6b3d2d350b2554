"""The mean of several checkpoints, and the checkpoints that hooks ask for."""

import pytest
import torch

import onward
from onward import StoreError, UsageError, Validate, load_weights
from tests.support import (
    assert_same_weights,
    checkpoint_steps,
    classifier,
    fit_with_crashes,
    processes,
    scripted,
    walker,
)
from tests.support.cli import cli  # noqa: F401


def test_the_mean_of_steps_is_the_plain_mean_with_the_latest_counters(run_dir, cli):  # noqa: F811
    trainer = classifier(keep="all", save_every=5, hooks=[onward.EMA(0.5)])
    trainer.fit(run_dir, progress=False)
    for average in (False, True):
        each = [load_weights(run_dir, step, average=average) for step in (5, 10, 15)]
        expected = {key: torch.stack([one[key] for one in each]).double().mean(0).float() for key in each[0]}
        expected["1.num_batches_tracked"] = torch.tensor(15)
        assert_same_weights(load_weights(run_dir, [10, 15, 5], average=average), expected)
    assert_same_weights(trainer.weights((5, 10, 15), average=True), expected)
    exported = cli("export", run_dir, "--checkpoint", "5,10,15", "--average", "--out", "mean.safetensors")
    assert "the mean of the weights of steps 5, 10, 15" in exported.out
    assert_same_weights(load_weights("mean.safetensors"), expected)
    with pytest.raises(StoreError, match="no checkpoint of step 7; the steps kept are: 0, 5, 10, 15"):
        load_weights(run_dir, [5, 7])
    with pytest.raises(UsageError, match="checkpoint must be"):
        load_weights(run_dir, [])


def test_the_mean_of_the_best(run_dir):
    """After step n the weight is -n."""
    scripted([5, 1, 6, 2, 7, 8, 3, 9], keep=3).fit(run_dir)
    assert load_weights(run_dir, "best-k")["w"] == pytest.approx(-(2 + 4 + 7) / 3)
    assert load_weights(run_dir, "best-2")["w"] == -3
    with pytest.raises(UsageError, match="keeps its 3 best checkpoints, not 4"):
        load_weights(run_dir, "best-4")


@pytest.mark.parametrize(("keep", "mean"), [(2, -4.5), (3, -11 / 3)])
def test_a_closing_validation_that_is_the_best_counts(run_dir, keep, mean):
    walker("5 steps", validate=Validate([torch.ones(1)], every="2 steps"), keep=keep).fit(run_dir)
    assert load_weights(run_dir, "best-k")["w"] == pytest.approx(mean)


class Saves(onward.Hook):
    def __init__(self, active=True):
        self.active = active

    def before_step(self, trainer):
        if self.active and trainer.step == 1:
            trainer.save()

    def after_step(self, trainer):
        if self.active and trainer.step == 4:
            trainer.save()

    def after_validation(self, trainer, scores):
        if self.active and trainer.step == 7:
            trainer.save()


def test_a_hook_saves_its_step_for_good(run_dir):
    fit_with_crashes(lambda: scripted([0], "14 steps", hooks=[Saves()], save_every=3), run_dir, [4, 8])
    assert checkpoint_steps(run_dir) == [0, 1, 2, 4, 7, 12, 14]
    assert load_weights(run_dir, 7)["w"] == -7
    with pytest.raises(UsageError, match="only during fit"):
        walker("1 step").save()


def _save_on_one_rank(run_dir):
    from onward.compute.distributed.world import current_world

    hooks = [Saves(active=current_world().rank == 1)]
    scripted([0], "10 steps", hooks=hooks, save_every=9).fit(run_dir, progress=False)


def test_one_process_may_ask_for_all(run_dir):
    assert processes.run_ranks(2, _save_on_one_rank, run_dir) == [0, 0]
    assert checkpoint_steps(run_dir) == [0, 1, 2, 4, 7, 9, 10]
