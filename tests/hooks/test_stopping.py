"""Rules that stop a run by its scores."""

import pytest

import onward
from onward import EarlyStop, UsageError, load_weights
from tests.support import (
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
