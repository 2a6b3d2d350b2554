"""Rules that stop a run by its scores."""

import pytest

import onward
from onward import EarlyStop, UsageError, load_weights
from tests.support import (
    column,
    fit_with_crashes,
    scripted,
    walker,
)

NAN = float("nan")


def test_nan_is_a_miss(run_dir):
    result = scripted([NAN, 0.9, 0.5, NAN, 0.7, 0.1], hooks=[EarlyStop(2)]).fit(run_dir)
    assert (result.step, result.best) == (5, onward.Best(3, 1, 0.5))
    assert load_weights(run_dir)["w"] == -3


def test_a_rule_that_needs_a_score_is_refused_without_one():
    with pytest.raises(UsageError, match="EarlyStop follows a monitored score"):
        walker("1 step", hooks=[EarlyStop(1)]).fit()


def test_a_run_that_stopped_early_stays_stopped_until_its_rule_changes(run_dir, capsys):
    scripted([1], "9 steps", hooks=[EarlyStop(2)]).fit(run_dir, progress=False)
    assert scripted([1], "99 steps", hooks=[EarlyStop(2)]).fit(run_dir).step == 3
    assert "finished: early stop" in capsys.readouterr().err
    assert scripted([1], "99 steps", hooks=[EarlyStop(5)]).fit(run_dir, accept_changes=True).step == 6


def test_a_stop_rule_outranks_the_limit():
    assert scripted([3, 2, 1], hooks=[onward.Target(1)]).fit().reason == "reached the target score 1"


def test_gains_within_min_delta_are_misses_but_still_the_best():
    result = scripted([1 - 1e-6 * n for n in range(9)], hooks=[onward.EarlyStop(3, min_delta=1e-3)]).fit()
    assert (result.step, result.best.step) == (4, 4)


def test_small_gains_add_up_to_an_improvement_also_across_a_restart(run_dir):
    scores = [1, 0.94, 0.88, 0.85, 0.84, 0.83, 0.5]
    trainer = fit_with_crashes(lambda: scripted(scores, hooks=[onward.EarlyStop(3, min_delta=0.1)]), run_dir, [2, 5])
    assert trainer.step == 6


def test_a_back_off_by_min_delta_starts_the_count_of_every_rule_again():
    hooks = [onward.BackOff(2, times=1, min_delta=0.1), onward.EarlyStop(3, min_delta=0.05)]
    result = scripted([1 - 0.001 * n for n in range(9)], hooks=hooks).fit()
    assert (column(result, "step", "event"), result.step) == ([3], 6)
