"""Optimizers, their rates and whatever else is trained come back from a checkpoint as they were."""

import signal
from functools import partial

import pytest
import torch
from torch import nn

import onward
from onward import Objective, Review, Trainer, UsageError, Validate
from tests.support import CPU, Weight, assert_resumes_exactly, assert_same_run, column, slope, walker

ONE = [torch.ones(1)]


def regression(build, dtype=torch.float32, review=lambda model, x, _: Review(model(x).square().mean()), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(dtype)
    options = {"until": "12 steps", "log_every": 1, "compute": CPU} | options
    return Trainer(
        model, Objective(review, build(list(model.parameters()))), list(torch.randn(4, 5, 3).to(dtype)), **options
    )


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(
                self.state[parameter].setdefault("master", parameter.float()).sub_(parameter.grad, alpha=1e-2)
            )


@pytest.mark.parametrize(
    ("build", "dtype"),
    [(MasterWeights, torch.bfloat16), (torch.optim.NAdam, torch.float64), (torch.optim.ASGD, torch.bfloat16)],
)
def test_state_in_another_dtype_than_its_parameter(build, dtype, tmp_path):
    assert_resumes_exactly(lambda: regression(build, dtype), tmp_path, [2, 7])


def test_moments_follow_their_parameters_into_another_order(run_dir):
    regression(torch.optim.Adam, until="3 steps").fit(run_dir)
    (resumed := regression(lambda parameters: torch.optim.Adam(parameters[::-1]))).fit(run_dir)
    (unbroken := regression(torch.optim.Adam)).fit()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_review_with_a_state_dict(tmp_path):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, model, x, ctx):
            self.centre.lerp_((output := model(x)).detach().mean(0), 0.5)
            return Review((output - self.centre).square().mean())

    assert_resumes_exactly(lambda: regression(torch.optim.Adam, review=Centred()), tmp_path, [5])


def test_a_parameter_outside_the_model_is_tested_as_it_was_at_the_best_and_outlives_its_optimizer(run_dir):
    def fit(optimizer, until):
        model, outside = nn.Linear(1, 1), nn.Parameter(torch.zeros(()))
        objective = Objective(lambda _, x, ctx: Review(outside * x[0]), optimizer([*model.parameters(), outside], 1))
        trainer = Trainer(model, objective, ONE, until=until, validate=Validate([-ONE[0]]), test=[-ONE[0]], compute=CPU)
        return trainer.fit(run_dir, accept_changes=True).test, outside.item()

    assert fit(torch.optim.SGD, "3 steps") == ({"loss": 1}, -3)
    assert fit(torch.optim.Adam, "4 steps") == ({"loss": 1}, pytest.approx(-4))


@pytest.mark.parametrize("rate", [0.007, 0.013, 0.057])
def test_a_rate_that_a_hook_sets_does_not_depend_on_saves_or_a_cut_validation(rate, tmp_path):
    class Set(onward.Hook):
        def after_validation(self, trainer, scores):
            if trainer.step == 4:
                trainer.objectives[""].optimizer.param_groups[0]["lr"] = rate

    class Cut(onward.Hook):
        def after_batch(self, trainer, batch, review, split):
            if (trainer.step, split) == (4, "val"):
                signal.raise_signal(signal.SIGTERM)

    def make(*hooks, **options):
        objective = {"schedule": onward.Milestones(["1 step"])}
        return walker("8 steps", objective=objective, validate=Validate([-ONE[0]]), hooks=[Set(), *hooks], **options)

    assert column(make().fit(tmp_path / "unbroken"), "lr")[4:] == pytest.approx([rate] * 4)
    with pytest.raises(SystemExit):
        make(Cut()).fit(tmp_path / "cut")
    make(save_every="1 step").fit(tmp_path / "cut")
    assert_same_run(tmp_path / "unbroken", tmp_path / "cut")


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_between_fits_in_memory_the_users_changes_stand(rate):
    trainer = walker("2 steps")
    optimizer = trainer.objectives[""].optimizer
    trainer.objectives[""].schedules[""] = onward.Stepped(torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]))
    trainer.fit()
    trainer.model.w.data.fill_(7)
    optimizer.param_groups[0]["lr"], trainer.until, trainer.accumulate = rate, "3 steps", 2
    with pytest.raises(UsageError, match="accumulate was 1"):
        trainer.fit()
    trainer.fit(accept_changes=True)
    assert trainer.model.w.item() == 7 - rate


@pytest.mark.parametrize("replaced", [[2], [0, 2]], ids=["a new head", "a new model"])
def test_an_optimizer_of_replaced_weights_is_refused_and_the_mended_script_goes_on(replaced, run_dir):
    trainer = regression(torch.optim.Adam)
    for layer in replaced:
        trainer.model[layer] = nn.Linear(3, 3)
    with pytest.raises(UsageError, match=rf"no optimizer holds {replaced[0]}\.weight.*no longer in the model"):
        trainer.fit(run_dir)
    assert trainer.step == 0
    assert regression(torch.optim.Adam).fit(run_dir).step == 12


@pytest.mark.parametrize("holds", ["a frozen base", "the teacher"])
def test_an_optimizer_that_trains_nothing_is_refused(holds):
    teacher = nn.Linear(3, 3)

    def build(parameters):
        held = teacher.parameters() if holds == "the teacher" else [parameters[0].requires_grad_(False)]
        return torch.optim.Adam(held)

    trainer = regression(build, review=lambda model, x, _: Review((model(x) - teacher(x).detach()).square().mean()))
    with pytest.raises(UsageError, match=r"no optimizer holds .*2\.weight.*nothing that one holds is trained"):
        trainer.fit()
    assert trainer.step == 0


def test_a_layer_that_the_first_batch_passes_over_is_trained_later():
    def review(model, x, ctx):
        return Review((model if ctx.step else model[0])(x).square().mean())

    trainer = regression(lambda parameters: torch.optim.Adam(parameters[2:]), review=review)
    trainer.fit()
    assert trainer.objective.optimizer.state[trainer.model[2].weight]["step"] == 11


def test_a_probe_outside_the_model_and_a_parameter_that_is_used_later_are_not_stale():
    probe, late = nn.Linear(3, 1), nn.Parameter(torch.ones(()))

    def review(model, x, ctx):
        return Review(probe(model(x)).square().mean() * (late if ctx.step > 5 else 1))

    trainer = regression(lambda _: torch.optim.SGD([*probe.parameters(), late], 0.1), review=review)
    assert trainer.fit().step == 12
    assert late < 1


def test_a_plateau_rule_that_seeks_the_other_direction_is_refused():
    trainer = walker("1 step", validate=Validate(ONE, mode="max"))
    trainer.objectives[""].schedules[""] = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.objectives[""].optimizer)
    with pytest.raises(UsageError, match="mode='min', but the monitor is best at its max"):
        trainer.fit()


@pytest.mark.parametrize(
    ("until", "options"),
    [
        ("1 step", {"objective": {"schedule": onward.Warmup("2 steps") * onward.Cosine("1 h")}}),
        ("0.01 s", {"objective": {"schedule": onward.Linear()}}),
        ("1 step", {"hooks": [onward.EMA(every="1 s")]}),
    ],
)
def test_training_by_wall_time_gets_a_warning(until, options):
    with pytest.warns(onward.OnwardWarning, match="changes training by wall time"):
        walker(until, **options).fit()


def test_a_group_that_a_hook_adds_is_averaged_resumed_and_backed_off(tmp_path):
    class Unfreeze(onward.Hook):
        def before_step(self, trainer):
            if trainer.step == 3:
                trainer.objectives[""].optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.1})

    def make():
        validate = Validate(
            [torch.ones(1, 3)], every="2 steps", review=lambda model, x, ctx: Review(torch.tensor(ctx.step))
        )
        hooks = [Unfreeze(), onward.EMA(0.5), onward.BackOff(2, 0.5, times=1)]
        return regression(lambda parameters: torch.optim.Adam(parameters[2:]), hooks=hooks, validate=validate)

    assert_resumes_exactly(make, tmp_path, [3, 4, 6, 9])
    live, average = (onward.load_weights(tmp_path / "broken", "last", average=each) for each in (False, True))
    assert not torch.equal(live["0.weight"], average["0.weight"])
    assert column(make().fit(), "lr/1") == [0.1] * 3 + [0.05] * 6


def scheduled(build, lr):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return model, Objective(slope, optimizer, schedule=onward.Stepped(build(optimizer)))


def rates_after(run_dir, model, objective, until, **options):
    return column(Trainer(model, objective, ONE, until=until, log_every=1, compute=CPU).fit(run_dir, **options), "lr")


def test_a_new_rate_under_a_warm_up_from_zero_applies_at_once(run_dir):
    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))

    rates_after(run_dir, *scheduled(warm_up, 1.0), "3 steps")
    assert rates_after(run_dir, *scheduled(warm_up, 0.01), "5 steps", accept_changes=True) == [0, 0.5, 1, 0.01, 0.01]


def test_a_longer_stock_cosine_rises_from_zero_again(run_dir):
    for steps in (2, 4):
        cosine = scheduled(partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=steps), 1.0)
        rates = rates_after(run_dir, *cosine, f"{steps} steps", accept_changes=True)
    assert rates == pytest.approx([1, 0.5, 0.5, 0.146447], abs=1e-6)


def test_a_new_trainer_around_a_used_scheduler_is_no_change(run_dir):
    same = scheduled(partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5), 1.0)
    rates_after(run_dir, *same, "2 steps")
    assert rates_after(run_dir, *same, "4 steps") == [1, 0.5, 0.25, 0.125]
