"""Optimizers with a `train` and an `eval` of their own."""

import copy
from functools import partial

import pytest
import pytorch_optimizer
import schedulefree
import torch

import onward
from tests.support import assert_same_weights, classifier, column, lines, processes
from tests.support.readme_loops import assert_survives_kills, batches, loss_of, mlp, regress, regressor


def adamw(parameters):
    return schedulefree.AdamWScheduleFree(parameters, 0.1, warmup_steps=2)


def switched_on(parameters):
    optimizer = adamw(parameters)
    optimizer.train()
    return optimizer


def wrapper(parameters):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.8))


def other_wrapper(parameters):
    return pytorch_optimizer.ScheduleFreeWrapper(torch.optim.RMSprop(parameters, 0.02))


def splus(parameters):
    return pytorch_optimizer.SPlus(parameters, 0.1)


KINDS = [adamw, switched_on, wrapper, other_wrapper, splus]


def by_hand(make, steps):
    """The weights after `steps` and `optimizer.eval()`."""
    model = mlp()
    optimizer = make(model.parameters())
    optimizer.train()
    for batch in (batches() * 9)[:steps]:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    optimizer.eval()
    return model


@pytest.mark.parametrize("make", KINDS)
def test_scores_and_weights_are_those_after_eval(make, run_dir):
    held_out = batches(1, seed=2)
    trainer = regressor(make, test=held_out)
    result = trainer.fit(run_dir, progress=False)
    expected = [loss_of(by_hand(make, steps), held_out[0]).item() for steps in (6, 12, 18)]
    assert column(result, "loss", "val") == expected
    assert result.test["loss"] == result.best.score == min(expected)
    assert_same_weights(onward.load_weights(run_dir), by_hand(make, result.best.step).state_dict())
    assert_same_weights(trainer.model.state_dict(), by_hand(make, 18).state_dict())

    again = regressor(make, test=held_out)
    again.fit(run_dir, progress=False)
    assert_same_weights(again.model.state_dict(), trainer.model.state_dict())


def with_everything(make):
    """The highest loss counts as the best, so that back-offs are certain."""
    hooks = [onward.EMA(0.5), onward.Prune(0.3, end="4 steps"), onward.BackOff(1, 0.5)]
    return regressor(make, hooks=hooks, validate=onward.Validate(batches(1, seed=2), every="1 step", mode="max"))


@pytest.mark.parametrize("make", KINDS)
def test_it_resumes_exactly(make, tmp_path):
    assert_survives_kills(partial(with_everything, make), tmp_path)
    assert any(line["event"] == "back_off" for line in lines(tmp_path / "killed", "event"))
    weights = onward.load_weights(tmp_path / "killed", "last", average=False)
    assert sum(int((each == 0).sum()) for each in weights.values()) == round(0.3 * 96)


@pytest.mark.parametrize("make", [adamw, wrapper])
def test_the_check_finds_no_fault(make):
    assert regressor(make).check().findings == ()


def test_an_average_is_of_the_weights_after_eval(run_dir):
    regressor(adamw, "2 steps", hooks=[onward.SWA(every="1 step")]).fit(run_dir, progress=False)
    first, second = by_hand(adamw, 1).state_dict(), by_hand(adamw, 2).state_dict()
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(onward.load_weights(run_dir, "last", average=True), mean)


def test_hooks_see_what_is_scored_and_looking_changes_nothing():
    class Looks(onward.Hook):
        def after_step(self, trainer):
            self.score = trainer.evaluate()["loss"]

        def after_validation(self, trainer, scores):
            assert scores["val"]["loss"] == self.score
            self.validated = copy.deepcopy(trainer.model.state_dict())

        def close(self, trainer):
            self.closed = copy.deepcopy(trainer.model.state_dict())

    hook = Looks()
    regressor(adamw, hooks=[hook]).fit(progress=False)
    for seen in (hook.validated, hook.closed):
        assert_same_weights(seen, by_hand(adamw, 18).state_dict())


def test_a_hook_that_edits_the_weights_after_a_validation_is_not_undone():
    class Shrinks(onward.Hook):
        def after_validation(self, trainer, scores):
            if trainer.step == 6:
                trainer.model[0].weight.data.mul_(0.5)

    trainer = regressor(adamw, "2 epochs", hooks=[Shrinks()])
    trainer.fit(progress=False)
    model = mlp()
    optimizer = adamw(model.parameters())
    for epoch in range(2):
        optimizer.train()
        for batch in batches():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        optimizer.eval()
        if epoch == 0:
            model[0].weight.data.mul_(0.5)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_a_back_off_also_returns_the_counters_that_it_keeps_among_its_settings():
    def review(model, batch, ctx):
        return regress(model, batch, ctx) if ctx.training else onward.Review(loss=torch.tensor(float(ctx.step)))

    trainer = regressor(adamw, "2 epochs", review=review, hooks=[onward.BackOff(1, 0.5)])
    trainer.fit(progress=False)
    assert trainer.objectives[""].optimizer.param_groups[0]["k"] == 6
    assert_same_weights(trainer.model.state_dict(), by_hand(adamw, 6).state_dict())


def test_a_replay_confirms_the_run(run_dir):
    regressor(adamw, keep="all", save_every=4).fit(run_dir, progress=False)
    assert onward.replay(run_dir, 10, trainer=regressor(adamw, keep="all", save_every=4)).confirmed


def test_batch_norm_gets_a_notice_with_the_way_out(run_dir):
    trainer = classifier("1 step")
    trainer.objectives[""].optimizer = adamw(trainer.model.parameters())
    trainer.fit(run_dir, progress=False)
    assert "EMA(0, refresh_batch_norm=True)" in (run_dir / "log.txt").read_text()


def _on_ranks(run_dir, shard):
    for until in ("2 steps", "4 steps"):
        regressor(adamw, until, compute=onward.Compute("cpu", shard=shard)).fit(run_dir, progress=False)


@pytest.mark.parametrize("shard", [False, True])
def test_three_processes_give_the_weights_of_one(shard, tmp_path):
    assert processes.run_ranks(3, _on_ranks, tmp_path / "three", shard) == [0] * 3
    regressor(adamw, "4 steps", accumulate=3).fit(tmp_path / "one", progress=False)
    three, one = (onward.load_weights(tmp_path / name, "last") for name in ("three", "one"))
    torch.testing.assert_close(three, one, atol=1e-5, rtol=1e-4)
