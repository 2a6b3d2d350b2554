"""Limits and triggers."""

import math
import random
import time
from datetime import timedelta

import numpy as np
import pytest
import torch

import onward
from onward import Epochs, Seconds, Steps, UsageError, Validate
from onward.base.durations import duration
from tests.support import column, fit_with_crashes, lines, walker

ONE = [torch.ones(1)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("1 step", Steps(1)),
        (" 1e3 Steps ", Steps(1000)),
        ("10_000 steps", Steps(10_000)),
        ("2 epoch", Epochs(2)),
        ("0.5epochs", Epochs(0.5)),
        ("10 min", Seconds(600)),
        ("24 h", Seconds(86400)),
        (timedelta(minutes=1.5), Seconds(90)),
        ("1 epoch or 2 steps and not 3 s", Epochs(1) | Steps(2) & ~Seconds(3)),
        ("(1 epoch or 2 steps) and not (1 s or 1 h)", (Epochs(1) | "2 steps") & ~(Seconds(1) | "1 h")),
    ],
)
def test_durations_as_people_write_them(written, meant):
    assert duration(written) == meant == duration(str(meant))


@pytest.mark.parametrize(
    "written", [20, "20", "", "epochs", "1.5 steps", "-1 epochs", "3 epocs", "1 step or", "nan s", "(" * 9999, None]
)
def test_a_bad_duration_is_named(written):
    with pytest.raises(UsageError, match=r"until is .* not a duration"):
        walker(written)


def test_an_interval_cannot_be_zero():
    with pytest.raises(UsageError, match="longer than zero"):
        walker("1 step", log_every="0 steps")


def test_a_number_of_numpys_is_a_bare_number():
    trainer = walker("1 step", log_every=np.int64(3), keep=np.int64(2))
    assert (trainer.log_every, trainer.keep.best) == (Steps(3), 2)


def test_units_do_not_compare_equal():
    assert Steps(1) != Epochs(1)


@pytest.mark.parametrize(
    ("every", "steps"),
    [("2 epochs", [6]), (Epochs(2) | Steps(4), [4, 6, 8]), (Epochs(1) & Steps(2), [6]), ("50 %", [5])],
)
@pytest.mark.parametrize("crashes", [[], range(9)])
def test_triggers_fire_at_the_same_steps_across_any_resume(every, steps, crashes, run_dir):
    fit_with_crashes(lambda: walker("9 steps", ONE * 3, validate=Validate(ONE, every=every)), run_dir, crashes)
    assert [line["step"] for line in lines(run_dir, "val")] == [*steps, 9]  # the last one closes the run


@pytest.mark.parametrize("seed", range(25))
def test_any_plan_stopped_anywhere_agrees_with_plain_arithmetic(seed, run_dir):
    draw = random.Random(seed)
    batches, accumulate, epochs = draw.randint(1, 7), draw.randint(1, 4), draw.randint(1, 4)
    steps_apart, epochs_apart, log_every = draw.randint(1, 5), draw.randint(1, 3), draw.randint(1, 4)
    either = draw.random() < 0.5
    data = [torch.full((draw.randint(1, 3),), float(number)) for number in range(batches)]
    per_epoch = math.ceil(batches / accumulate)
    total = per_epoch * epochs

    def make():
        every = f"{steps_apart} steps {'or' if either else 'and'} {epochs_apart} epochs"
        return walker(
            f"{epochs} epochs", data, accumulate=accumulate, validate=Validate(ONE, every=every), log_every=log_every
        )

    trainer = fit_with_crashes(make, run_dir, sorted(draw.sample(range(total), min(total, 3))))
    fires = any if either else all
    validated = [s for s in range(1, total) if fires([s % steps_apart == 0, s % (epochs_apart * per_epoch) == 0])]
    assert [line["step"] for line in lines(run_dir, "val")] == [*validated, total]
    assert [line["step"] for line in lines(run_dir, "train")] == [*range(log_every, total, log_every), total]
    moved = sum(torch.cat(data[first : first + accumulate]).double().mean() for first in range(0, batches, accumulate))
    assert trainer.model.w.item() == pytest.approx(-epochs * moved.item(), abs=1e-6)


def test_fractions_of_an_epoch():
    result = walker("1.5 epochs", ONE * 10, validate=Validate(ONE, every="0.3 epochs")).fit()
    assert column(result, "step", "val") == [3, 6, 9, 12, 15]
    assert column(result, "epoch", "val") == [0, 0, 0, 1, 1]


def test_a_fraction_of_an_epoch_of_unknown_length_is_refused():
    with pytest.raises(onward.UsageError, match=r"no length, so nothing tells when '0\.5 epochs'"):
        walker("0.5 epochs", (batch for batch in ONE * 4)).fit()
    assert walker("1 epoch", (batch for batch in ONE * 4)).fit().step == 4


@pytest.fixture
def ticking(monkeypatch):
    """A hook that makes each step take ten seconds of a clock that otherwise stands still."""

    class Tick(onward.Hook):
        now = 0.0

        def before_step(self, trainer):
            Tick.now += 10

    monkeypatch.setattr("onward.metrics.timer.perf_counter", lambda: Tick.now)
    monkeypatch.setattr(time, "monotonic", lambda: Tick.now)
    return Tick


def test_wall_time_is_summed_over_restarts(ticking, run_dir):
    def make():
        ticking.now += 1000  # the wait in a queue
        return walker("1 min", hooks=[ticking()], log_every="20 s")

    assert fit_with_crashes(make, run_dir, [1, 3]).step == 6
    assert [line["step"] for line in lines(run_dir)] == [2, 4, 6]


def test_a_time_limit_ends_the_run_and_the_test_still_runs(ticking, run_dir):
    def make():
        return walker("99 steps", hooks=[ticking(), onward.TimeLimit("45 s")], test=ONE)

    fit_with_crashes(make, run_dir, [2])
    result = make().fit(run_dir)
    assert (result.step, result.reason, result.test) == (5, "reached the time limit of 45 s", {"loss": -5})


def test_a_limit_per_job_only_pauses(ticking, run_dir):
    def fit():
        hooks = [ticking(), onward.TimeLimit("30 s", per_job=True)]
        return walker("9 steps", hooks=hooks, test=ONE, log_every=50).fit(run_dir)

    for _ in range(2):
        with pytest.raises(SystemExit) as exit_:
            fit()
        assert (exit_.value.code, lines(run_dir)) == (75, [])
    assert fit().test == {"loss": -9}


def test_no_improvement_for_a_time(ticking):
    rising = Validate([-ONE[0]], every="1 step")
    result = walker("99 steps", validate=rising, hooks=[ticking(), onward.NoImprovement("35 s")]).fit()
    assert (result.step, result.reason) == (5, "no improvement for 35 s")


@pytest.mark.parametrize(("threshold", "step"), [(-4, 3), (-3, 9)])
def test_giving_up_on_a_score_that_is_still_short(ticking, threshold, step):
    hooks = [ticking(), onward.GiveUp(threshold, after="30 s")]
    assert walker("9 steps", validate=Validate(ONE, every="1 step"), hooks=hooks).fit().step == step


@pytest.mark.parametrize(("gap", "steps"), [("1 s", [1, 8, 16, 20]), ("100 s", [10, 20])])
def test_validation_on_a_budget(ticking, gap, steps):
    class SlowValidation(ticking):
        def after_batch(self, trainer, batch, review, split):
            ticking.now += 20 * (split == "val")

    result = walker("20 steps", validate=Validate(ONE, every=gap, budget=0.2), hooks=[SlowValidation()]).fit()
    # After a validation of 20 s, a fifth of the time is reached again with 80 s of training.
    assert column(result, "step", "val") == steps


def test_steering_by_timed_validations_gets_a_warning():
    with pytest.warns(onward.OnwardWarning, match="BackOff acts on validations that fall by wall time"):
        walker("1 step", validate=Validate(ONE, every="1 min"), hooks=[onward.BackOff(1)]).fit()
