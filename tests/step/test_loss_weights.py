"""What hooks write into `objective.weights` is state."""

import pytest
import torch

import onward
from tests.support import column
from tests.support.readme_loops import assert_survives_kills, batches, loss_of, regressor


def two_terms(model, batch, ctx):
    return onward.Review(losses={"fit": loss_of(model, batch), "size": model[0].weight.square().mean()})


class Raises(onward.Hook):
    def start(self, trainer):
        self.declared = trainer.objectives[""].weights["size"]

    def after_step(self, trainer):
        if trainer.step in (2, 7):
            trainer.objectives[""].weights["size"] += self.declared


def job(until="3 epochs", size=1.0, fit=1.0, **options):
    objective = {"weights": {"fit": fit, "size": size}}
    return regressor(_sgd, until, review=two_terms, objective=objective, hooks=[Raises()], log_every=1, **options)


def _sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


def test_a_weight_that_a_hook_has_set_survives_a_kill(tmp_path):
    assert_survives_kills(job, tmp_path)
    trainer = job()
    assert column(trainer.fit(tmp_path / "killed", progress=False), "weight/size") == [1] * 2 + [2] * 5 + [3] * 11
    assert trainer.objectives[""].weights["size"] == 3


@pytest.mark.parametrize(("changes", "size"), [({"size": 5.0}, 5), ({"fit": 2.0}, 2)])
def test_only_a_weight_that_the_user_has_changed_is_overruled(changes, size, run_dir):
    job("3 steps").fit(run_dir, progress=False)
    result = job("4 steps", **changes).fit(run_dir, progress=False, accept_changes=True)
    assert column(result, "weight/size")[-1] == size


def test_the_final_test_weighs_as_the_best_checkpoint_did():
    held_out = batches(1, seed=2)
    trainer = job("8 steps", test=held_out, validate=onward.Validate(held_out, every="6 steps"))
    result = trainer.fit(progress=False)
    assert (result.best.step, result.test["loss"]) == (6, result.best.score)
    assert trainer.objectives[""].weights["size"] == 3
