"""Gradual magnitude pruning."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import (
    Objective,
    Prune,
    Review,
    Trainer,
    UsageError,
    Validate,
    load_weights,
)
from tests.support import (
    CPU,
    Noisy,
    assert_resumes_exactly,
    classifier,
    classify,
    column,
    lines,
    network,
)

ONE = [torch.ones(1)]


def still(weights, prune, until="1 step", **options):
    """A model with these weights, which training does not move."""
    model = nn.ParameterDict(weights)
    objective = Objective(lambda m, *_: Review(0 * sum(p.sum() for p in m.values())), torch.optim.SGD(model.values()))
    return Trainer(model, objective, ONE, until=until, hooks=[prune], log_every=1, compute=CPU, **options)


def pruned(weights, *arguments, **options):
    trainer = still(weights, Prune(*arguments, **options))
    trainer.fit()
    return {name: weight.flatten().tolist() for name, weight in trainer.model.items()}


def test_global_and_per_layer():
    def weights():
        return {
            "a": torch.arange(1.0, 7).view(2, 3),
            "b": -torch.arange(10.0, 70, 10).view(3, 2),
            "bias": torch.ones(2),
        }

    assert pruned(weights(), 0.5) == {"a": [0] * 6, "b": [-10, -20, -30, -40, -50, -60], "bias": [1, 1]}
    layered = {"a": [0, 0, 0, 4, 5, 6], "b": [0, 0, 0, -40, -50, -60], "bias": [1, 1]}
    assert pruned(weights(), 0.5, per_layer=True) == layered
    assert pruned(weights(), 0.5, parameters=["b*"]) == layered | {"a": [1, 2, 3, 4, 5, 6]}
    with pytest.raises(UsageError, match="'bias' is not among those with two or more dimensions"):
        pruned(weights(), 0.5, parameters=["bias"])


@pytest.mark.parametrize(("sparsity", "zeros"), [(0, 0), (0.3, 4), (0.5, 6), (1, 12)])
def test_ties_do_not_change_the_count(sparsity, zeros):
    left = pruned({"a": torch.ones(2, 3), "b": torch.ones(3, 2)}, sparsity)
    assert (left["a"] + left["b"]).count(0) == zeros


@pytest.mark.parametrize("per_layer", [False, True])
def test_a_target_number_of_parameters(per_layer):
    def weights():
        return {"a": torch.randn(3, 3), "b": torch.randn(9, 9), "c": torch.randn(27, 3), "d": torch.randn(27, 27)}

    trainer = still(weights() | {"bias": torch.ones(100)}, Prune(remaining=550, per_layer=per_layer))
    (line,) = trainer.fit().history
    assert (line["sparsity"], line["remaining_parameters"]) == (0.5, 550)
    assert sum(each.count_nonzero() for each in trainer.model.values()) == 550
    with pytest.raises(UsageError, match="cannot leave 99 parameters"):
        pruned(weights() | {"bias": torch.ones(100)}, remaining=99)


@pytest.mark.parametrize(
    ("ramp", "levels"),
    [("linear", [0, 0.2, 0.5, 1]), ("cubic", [0, 0.488, 0.875, 1]), ("exponential", [0.3679, 0.5993, 0.8825, 1])],
)
def test_ramps(ramp, levels):
    trainer = still({"a": torch.randn(100, 100)}, Prune(1, "2 steps", "12 steps", ramp=ramp), "13 steps")
    logged = column(trainer.fit(), "sparsity")
    assert [logged[step - 1] for step in (1, 2, 4, 7, 12, 13)] == [0, *levels, 1]


def test_with_swa_a_back_off_and_a_resume_everything_has_the_target_sparsity(tmp_path):
    def make():
        hooks = [onward.SWA(every="1 step"), onward.BackOff(1, 0.5), Prune(0.75, "2 steps", "8 steps")]
        validate = Validate(DataLoader(Noisy(12), 5), every="2 steps", mode="max")
        return classifier("20 steps", hooks=hooks, validate=validate, lr=0.1)

    assert_resumes_exactly(make, tmp_path, [3, 9, 13])
    run_dir = tmp_path / "broken"
    assert min(min(line["step"] - 1, line["to_step"]) for line in lines(run_dir, "event")) >= 8
    for which in ("best", "last"):
        for average in (False, True):
            model = network()
            model.load_state_dict(load_weights(run_dir, which, average=average), strict=True)
            assert (model[0].weight == 0).sum() + (model[4].weight == 0).sum() == 36


def test_an_end_during_the_ramp_has_no_best(run_dir):
    trainer = classifier("1 epoch", hooks=[Prune(0.5, end="2 epochs")], test=DataLoader(Noisy(), 8))
    assert trainer.fit(run_dir).best is None
    assert lines(run_dir, "test")[0]["checkpoint"] == 5


def test_removed_weights_are_zero_in_every_forward_pass():
    seen = []
    trainer = classifier(hooks=[onward.Reinitialise("0", "2 steps"), Prune(0.5, end="1 step", per_layer=True)])
    trainer.model[0].register_forward_pre_hook(lambda layer, _: seen.append(int((layer.weight == 0).sum())))
    trainer.fit()
    assert set(seen[2:]) == {16}


def test_pruning_a_frozen_part_has_to_be_asked_for():
    def fit(**options):
        model = network()
        model[0].requires_grad_(False)
        classifier(model=model, hooks=[onward.Prune(0.5, per_layer=True, **options)]).fit(progress=False)
        return [int((model[layer].weight == 0).sum()) for layer in (0, 4)]

    assert (fit(), fit(parameters="*")) == ([0, 8], [16, 8])


def test_a_layer_that_is_thawed_during_the_ramp_is_pruned_too(tmp_path):
    class Thaw(onward.Hook):
        def before_step(self, trainer):
            trainer.model[0].requires_grad_(trainer.step >= 4)

    def make():
        return classifier(hooks=[Thaw(), Prune(0.5, end="10 steps")])

    assert_resumes_exactly(make, tmp_path, [2, 7])
    weights = load_weights(tmp_path / "broken", "last")
    assert sum(int((weights[name] == 0).sum()) for name in ("0.weight", "4.weight")) == 24


def test_pruning_that_is_added_later_is_not_beaten_by_a_dense_best(run_dir):
    classifier("1 epoch").fit(run_dir)
    classifier(hooks=[onward.Prune(1, "1 epoch", "2 epochs")]).fit(run_dir, accept_changes=True)
    assert not load_weights(run_dir)["0.weight"].any()


@pytest.mark.parametrize("event", ["before_step", "after_step", "after_validation"])
def test_the_masks_hold_when_a_hook_loads_the_first_weights_again(event, run_dir):
    first, zeros = network().state_dict(), []

    def count(weights):
        return sum(int((each == 0).sum()) for each in weights.values() if each.ndim > 1)

    def rewind(self, trainer, *_):
        if trainer.step == 5:
            trainer.model.load_state_dict(first)

    def review(model, batch, ctx):
        if ctx.step >= 2:
            zeros.append(count(model.state_dict()))
        return classify(model, batch, ctx)

    hooks = [onward.Prune(0.5, end="2 steps"), type("Rewind", (onward.Hook,), {event: rewind})()]
    classifier("7 steps", review=review, hooks=hooks, save_every=5, keep="all").fit(run_dir)
    assert set(zeros) == {count(onward.load_weights(run_dir, 5))} == {24}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normalise", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
def test_the_gains_of_weight_normalisation_are_not_pruned(normalise):
    model = network()
    gain, direction = list(normalise(model[4]).parameters())[-2:]
    gain.data.fill_(1e-4)
    classifier("1 step", model=model, lr=1e-6, hooks=[onward.Prune(0.25, end="1 step")]).fit()
    assert gain.all() and (direction == 0).sum() + (model[0].weight == 0).sum() == 12
