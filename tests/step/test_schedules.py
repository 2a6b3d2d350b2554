"""Rates and annealed values."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import (
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)
from torch.utils.data import DataLoader

import onward
from onward import (
    Anneal,
    Clock,
    Cosine,
    Linear,
    Objective,
    Piecewise,
    Review,
    Trainer,
    UsageError,
    Validate,
    Warmup,
)
from tests.support import (
    CPU,
    Noisy,
    Weight,
    assert_resumes_exactly,
    classifier,
    classify,
    column,
    fit_with_crashes,
    lines,
    network,
    slope,
    walker,
)

ONE = [torch.ones(1)]

TENT = Piecewise({"0 steps": 0, "5 steps": 1, "10 steps": 0})

TENT_VALUES = [0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.08, 0.06, 0.04, 0.02, 0, 0]


def rates(schedule, steps, lr=1.0, data=None, **options):
    trainer = walker(f"{steps} steps", data, lr=lr, objective={"schedule": schedule}, **options)
    logged = column(trainer.fit(), "lr")
    assert trainer.model.w.item() == pytest.approx(-sum(logged))  # what is logged is what was used
    return logged


def test_one_schedule_drives_a_rate_a_loss_weight_and_an_attribute(run_dir):
    seen = {}

    def review(model, batch, ctx):
        seen[ctx.step] = model.inner[0].temperature
        return Review(losses={"a": model.w, "b": 2 * model.w})

    def make():
        hooks = [Anneal("weights.b", TENT), Anneal("model.inner.0.temperature", TENT)]
        objective = {"schedule": TENT, "weights": {"a": 1, "b": 0.1}}
        trainer = walker("12 steps", lr=0.1, review=review, objective=objective, hooks=hooks)
        trainer.model.inner = nn.Sequential(nn.Identity())
        trainer.model.inner[0].temperature = 0.1
        return trainer

    trainer = fit_with_crashes(make, run_dir, [3, 7])
    for name in ("lr", "weight/b", "model.inner.0.temperature"):
        assert [line[name] for line in lines(run_dir)] == pytest.approx(TENT_VALUES)
    assert list(seen.values()) == pytest.approx(TENT_VALUES)
    assert trainer.model.w.item() == pytest.approx(-sum(value * (1 + 2 * value) for value in TENT_VALUES))


def test_a_resumed_schedule_does_not_anneal_the_annealed_value(run_dir):
    fit_with_crashes(
        lambda: walker("8 steps", lr=0.1, objective={"schedule": Piecewise({"10 steps": 0})}), run_dir, [5]
    )
    assert [line["lr"] for line in lines(run_dir)][5:] == pytest.approx([0.05, 0.04, 0.03])


def test_a_second_fit_does_not_anneal_the_annealed_value():
    hooks = [Anneal("optimizer.momentum", Linear("10 steps"), base=0.5), Anneal("model.scale", Linear("10 steps"))]
    trainer = walker("2 steps", lr=0.1, objective={"schedule": Linear("10 steps")}, hooks=hooks)
    trainer.model.register_buffer("scale", torch.tensor(0.1))
    trainer.fit()
    trainer.until = "4 steps"
    result = trainer.fit()
    assert column(result, "lr") == pytest.approx([0.1, 0.09, 0.08, 0.07])
    assert column(result, "model.scale") == pytest.approx([0.1, 0.09, 0.08, 0.07])
    assert column(result, "optimizer.momentum") == pytest.approx([0.5, 0.45, 0.4, 0.35])


def test_annealing_a_beta(tmp_path):
    seen = []

    def make():
        trainer = classifier("4 steps", hooks=[Anneal("optimizer.betas.0", Linear("9 steps"))])
        optimizer = trainer.objectives[""].optimizer
        optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["betas"]))
        return trainer

    assert_resumes_exactly(make, tmp_path, [2])
    assert seen == [pytest.approx((beta, 0.999)) for beta in (0.9, 0.8, 0.7, 0.6)] * 2


def test_the_best_checkpoint_is_tested_with_the_annealed_values_of_its_time():
    def review(model, batch, ctx):
        return Review(loss=model.w * 0 + model.level)

    hooks = [Anneal("model.level", lambda clock: 1 + clock.step)]
    trainer = walker("4 steps", review=review, validate=Validate(ONE), test=ONE, hooks=hooks)
    trainer.model.level = 1.0
    result = trainer.fit()
    assert (result.best.score, result.test, trainer.model.level) == (3, {"loss": 3}, 5)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("model.tempo", "'tempo' is not among"),
        ("model.training", "not a single number"),
        ("weights.a", "'a' is not among the objective's weights"),
        ("optimizer.momentom", "did you mean 'momentum'"),
        ("optimizer.lr", "schedule="),
        ("momentum", "write 'weights.NAME'"),
    ],
)
def test_a_wrong_target_is_named(target, message):
    with pytest.raises(UsageError, match=message):
        walker("1 step", hooks=[Anneal(target, TENT)]).fit()


def test_a_function_of_the_fractional_epoch():
    assert rates(lambda clock: 1 - clock.epochs / 10, 4) == pytest.approx([1, 0.95, 0.9, 0.85])


def test_cosine():
    logged = rates(Cosine("100 steps", 0.01), 120, lr=0.1)
    assert [logged[step] for step in (25, 50, 100, 119)] == pytest.approx([0.085502, 0.0505, 0.001, 0.001], abs=1e-6)


@pytest.mark.parametrize("stretch", [1, 2])
def test_cosine_restarts_agree_with_torch(stretch):
    optimizer = torch.optim.SGD(Weight().parameters(), 1)
    stock = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5, stretch)
    for step in range(40):
        assert Cosine("5 steps", restarts=True, stretch=stretch)(Clock(step)) == pytest.approx(stock.get_last_lr()[0])
        optimizer.step()
        stock.step()


def test_warm_up_hold_and_decay():
    schedule = Warmup("2 steps", 0.01) * Linear("8 steps", start="4 steps")
    assert rates(schedule, 8) == pytest.approx([0.01, 0.505, 1, 1, 1, 0.75, 0.5, 0.25])


def test_places_may_have_different_units():
    assert rates(Linear("100 %", start="2 epochs"), 8) == pytest.approx([1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert rates(Piecewise({"2 steps": 1, "3 epochs": 0}), 6) == pytest.approx([1, 1, 1, 0.75, 0.5, 0.25])


def test_shares_of_the_run():
    logged = rates(Linear("90 %", 0.1, start="50 %"), 20, lr=0.1)
    assert [logged[step] for step in (10, 14, 18, 19)] == pytest.approx([0.1, 0.055, 0.01, 0.01])


def test_a_share_of_the_run_keeps_the_horizon_of_the_first_start(run_dir):
    for until in ("4 steps or 1 h", "6 steps"):
        result = walker(until, objective={"schedule": Linear(final=0.2)}).fit(run_dir)
    assert column(result, "lr") == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_milestones_times_a_function():
    schedule = (lambda clock: 2) * onward.Milestones(["1 epoch", "3 steps"], 0.5)
    assert rates(schedule, 4) == [2, 2, 1, 0.5]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_schedule_counts_steps_not_batches(accumulate):
    logged = rates(Linear("10 steps"), 10, data=ONE * 8, accumulate=accumulate)
    assert logged == pytest.approx([1 - step / 10 for step in range(10)])


def test_each_group_keeps_its_base_through_a_back_off_and_a_resume(run_dir):
    def make():
        model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
        optimizer = torch.optim.SGD([{"params": [model[0]]}, {"params": [model[1]], "lr": 10, "name": "head"}], 1)
        objective = Objective(lambda m, *_: Review(0 * (m[0] + m[1])), optimizer, schedule=Linear("10 steps"))
        validate, hooks = Validate(ONE, every="1 step"), [onward.BackOff(1, 0.1, times=1)]
        return Trainer(model, objective, ONE, until="5 steps", validate=validate, hooks=hooks, log_every=1, compute=CPU)

    trainer = fit_with_crashes(make, run_dir, [1, 2, 3])
    assert [line["lr/0"] for line in lines(run_dir, "train")] == pytest.approx([1, 0.9, 0.08, 0.07, 0.06])
    assert [line["lr/head"] for line in lines(run_dir, "train")] == pytest.approx([10, 9, 0.8, 0.7, 0.6])
    assert [group["lr"] for group in trainer.objectives[""].optimizer.param_groups] == [1, 10]


STOCK = {
    "step": (lambda optimizer: StepLR(optimizer, 2, 0.5), 2),
    "milestones": (lambda optimizer: MultiStepLR(optimizer, [1, 4]), 1),
    "one cycle": (lambda optimizer: OneCycleLR(optimizer, 1, total_steps=12), 1),
    "sequence": (lambda opt: SequentialLR(opt, [LinearLR(opt, total_iters=3), StepLR(opt, 2)], [3]), 1),
    "plateau": (lambda optimizer: ReduceLROnPlateau(optimizer, "max", patience=1), 2),
}


@pytest.mark.parametrize("kind", STOCK)
def test_a_stock_scheduler_gives_the_rates_of_a_hand_written_loop(kind, run_dir):
    build, interval = STOCK[kind]

    def make():
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
        scheduler = build(optimizer)
        schedule = scheduler if kind == "plateau" else onward.Stepped(scheduler, f"{interval} steps")
        objective = Objective(slope, optimizer, schedule=schedule)
        return Trainer(
            model, objective, ONE * 2, until="12 steps", validate=Validate(ONE, mode="max"), log_every=1, compute=CPU
        )

    trainer = fit_with_crashes(make, run_dir, [1, 4, 5, 8])
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
    scheduler, expected = build(optimizer), []
    for step in range(1, 13):
        expected.append(optimizer.param_groups[0]["lr"])
        model.w.grad = torch.ones_like(model.w)
        optimizer.step()
        if step % interval == 0:
            scheduler.step(*[model.w.item()] * (kind == "plateau"))
    assert [line["lr"] for line in lines(run_dir, "train")] == expected
    assert len(set(expected)) > 2
    assert trainer.model.w.item() == model.w.item()


def stepped(lr=1.0, gamma=0.5, until="6 steps", **options):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    objective = Objective(slope, optimizer, schedule=onward.Stepped(StepLR(optimizer, 1, gamma)))
    return Trainer(model, objective, ONE, until=until, log_every=1, compute=CPU, **options)


def test_a_back_off_is_applied_outside_a_stock_scheduler_and_does_not_rewind_it(run_dir):
    def make():
        return stepped(validate=Validate([-ONE[0]]), hooks=[onward.BackOff(2, 0.1, times=1)])

    fit_with_crashes(make, run_dir, [3, 4])
    expected = [0.5**step * (0.1 if step >= 3 else 1) for step in range(6)]
    assert [line["lr"] for line in lines(run_dir, "train")] == pytest.approx(expected)


def test_accepted_changes_reach_a_stock_scheduler(run_dir):
    stepped(until="2 steps").fit(run_dir)
    with pytest.raises(UsageError, match=r"gamma was 0\.5 and is now 0\.1"):
        stepped(2.0, 0.1, "4 steps").fit(run_dir)
    result = stepped(2.0, 0.1, "4 steps").fit(run_dir, accept_changes=True)
    assert column(result, "lr") == pytest.approx([1, 0.5, 0.5, 0.05])


def test_a_bare_scheduler_of_unclear_interval_is_refused_unless_its_run_has_begun(run_dir):
    def make(until, wrap=lambda scheduler: scheduler):
        trainer = walker(until)
        trainer.objective.schedule = wrap(StepLR(trainer.objective.optimizer, 1))
        return trainer

    with pytest.raises(UsageError, match=r"StepLR may count steps or epochs.*Stepped\(scheduler, every="):
        make("1 step").fit(run_dir)
    assert not run_dir.exists()
    make("1 step", onward.Stepped).fit(run_dir)  # which stores what a bare one did
    assert column(make("2 steps").fit(run_dir), "lr") == [1, 0.1]


def test_a_scheduler_of_transformers_counts_steps():
    from transformers import get_linear_schedule_with_warmup

    trainer = walker("4 steps")
    trainer.objective.schedule = get_linear_schedule_with_warmup(trainer.objective.optimizer, 2, 4)
    assert column(trainer.fit(), "lr") == [0, 0.5, 1, 0.5]


def test_a_rate_that_a_hook_sets_holds_and_resumes(run_dir):
    class Halve(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 2:
                trainer.objectives[""].optimizer.param_groups[0]["lr"] /= 2

    fit_with_crashes(
        lambda: walker("5 steps", hooks=[Halve()], objective={"schedule": Linear("10 steps")}), run_dir, [3]
    )
    assert [line["lr"] for line in lines(run_dir)] == pytest.approx([1, 0.9, 0.4, 0.35, 0.3])


def test_the_minimum_rate_ignores_a_warm_up(run_dir):
    trainer = fit_with_crashes(
        lambda: walker("12 steps", lr=0.1, objective={"schedule": TENT}, hooks=[onward.MinRate(0.06)]), run_dir, [1, 7]
    )
    assert trainer.step == 8
    assert trainer.fit(run_dir).reason == "the rate has fallen to 0.04, below 0.06"


def annealed(anneal, **validate):
    options = {"review": lambda model, *_: Review(losses={"a": model.w + 0}), "objective": {"weights": {"a": 1}}}
    return walker("3 epochs", hooks=[anneal], validate=Validate(ONE, **validate), **options)


def test_annealing_from_zero_needs_a_base():
    with pytest.raises(UsageError, match=r"starts at 0.*base="):
        annealed(Anneal("optimizer.momentum", Linear())).fit()
    for base in (0, 0.5):
        assert (
            column(annealed(Anneal("optimizer.momentum", Linear(), base=base)).fit(), "optimizer.momentum")[0] == base
        )


def test_a_monitor_may_not_hold_a_weight_that_moves_between_validations():
    with pytest.raises(UsageError, match="cannot be compared"):
        annealed(Anneal("weights.a", onward.Warmup("3 steps"))).fit()
    assert annealed(Anneal("weights.a", onward.Warmup("2 steps"))).fit().best.step == 6
    assert annealed(Anneal("weights.a", onward.Warmup("100 %")), monitor="loss/a").fit().best.step == 6


@pytest.mark.parametrize("hooks", [[], [onward.Hook()]])
def test_a_scheduler_that_nothing_steps_is_refused(hooks):
    trainer = walker("2 steps", hooks=hooks)
    LambdaLR(trainer.objective.optimizer, lambda step: step / 100)
    with pytest.raises(UsageError, match="a scheduler was made for the SGD, but nothing steps it"):
        trainer.fit(progress=False)


def test_a_hook_may_step_a_scheduler():
    class Step(onward.Hook):
        def after_step(self, trainer):
            if trainer.epoch_ended:
                scheduler.step()

    trainer = walker("2 epochs", hooks=[Step()])
    scheduler = StepLR(trainer.objective.optimizer, 1)
    assert column(trainer.fit(), "lr") == [1, 1, 0.1, 0.1]


def test_a_later_phase_may_go_on_without_the_scheduler():
    model, data = network(), DataLoader(Noisy(), 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for schedule in (onward.Stepped(LambdaLR(optimizer, lambda step: min(1, step / 2))), None):
        trainer = Trainer(model, Objective(classify, optimizer, schedule=schedule), data, until="3 steps", compute=CPU)
        assert column(trainer.fit(progress=False), "lr") == [0.5]


def test_a_changed_warm_up_is_not_taken_for_a_changed_rate(tmp_path):
    def make(length):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        schedule = onward.Stepped(LambdaLR(optimizer, lambda step: min(1, (step + 1) / length)))
        objective = Objective(classify, optimizer, schedule=schedule)
        return Trainer(model, objective, DataLoader(Noisy(), 8), until="2 steps", compute=CPU)

    make(10).fit(tmp_path, progress=False)
    with pytest.raises(UsageError, match=r"lr at the start of its schedule was 0\.05 and is now 0\.025"):
        make(20).fit(tmp_path, progress=False)


def test_a_schedule_of_ones_own_that_holds_an_object_resumes(tmp_path):
    class Own(onward.Schedule):
        def __init__(self):
            self.helper = object()

        def __call__(self, clock):
            return 0.5

    first, second = Own(), Own()
    walker("1 step", objective={"schedule": first}).fit(tmp_path, progress=False)
    assert walker("2 steps", objective={"schedule": second}).fit(tmp_path, progress=False).step == 2


def unsized():
    yield from [torch.ones(1)] * 4


@pytest.mark.parametrize("schedule", [onward.Warmup("5 %") * onward.Cosine(), lambda clock: 1 - clock.fraction])
def test_a_schedule_that_could_never_move_is_refused(schedule, run_dir):
    with pytest.raises(
        onward.UsageError, match=r"no length, so the schedule of the learning rate would stay.*in steps"
    ):
        walker("1 epoch", unsized, objective={"schedule": schedule}).fit(run_dir)
    assert not run_dir.exists()
    for trainer in (
        walker("1 epoch", list(unsized()), objective={"schedule": schedule}),
        walker("4 steps", unsized, objective={"schedule": schedule}),
    ):
        assert len(set(column(trainer.fit(), "lr"))) == 4


def test_a_schedule_may_move_only_at_the_ends_of_epochs_unless_it_wastes_the_first():
    with pytest.raises(UsageError, match="would stay at 0 for the whole first epoch"):
        walker("2 epochs", unsized, objective={"schedule": onward.Warmup("5 %")}).fit()
    assert column(walker("2 epochs", unsized, objective={"schedule": Linear()}).fit(), "lr") == [1] * 4 + [0.5] * 4


def test_a_function_of_the_seconds_gets_the_warning():
    with pytest.warns(onward.OnwardWarning, match="changes training by wall time"):
        walker("1 step", objective={"schedule": lambda clock: 1 / (1 + clock.seconds)}).fit()
