"""Which sets are validated, when, and under which names."""

import pytest
import torch

from onward import (
    EarlyStop,
    UsageError,
    Validate,
)
from tests.support import (
    column,
    walker,
)

ONE = [torch.ones(1)]


@pytest.mark.parametrize(("monitor", "step"), [("loss", 4), ("up/loss", 0)])
def test_named_sets_and_validation_before_the_first_step(monitor, step, run_dir):
    sets = {"down": ONE, "up": lambda: [-ONE[0]]}
    trainer = walker("4 steps", validate=Validate(sets, monitor=monitor, before_training=True), test=sets)
    result = trainer.fit(run_dir)
    assert (column(result, "loss", "down"), column(result, "loss", "up")) == ([0, -2, -4], [0, 2, 4])
    assert (result.best.step, result.test) == (step, {"down/loss": -step, "up/loss": step})
    assert trainer.evaluate() == {"down/loss": -4, "up/loss": 4}


def test_sets_at_their_own_intervals_take_no_part_in_selection():
    validate = [Validate([-ONE[0]], every="3 steps"), Validate({"test": ONE}, every="1 epoch")]
    result = walker("99 steps", validate=validate, hooks=[EarlyStop(2)]).fit()
    assert (result.best.step, result.step) == (3, 9)
    assert column(result, "step", "test") == [2, 4, 6, 8, 9]


@pytest.mark.parametrize("name", ["train", "event", "test", "a/b"])
def test_reserved_set_names_are_refused(name):
    with pytest.raises(UsageError, match=name):
        walker("1 step", validate=Validate({name: ONE}), test=ONE).fit()


def test_evaluate_scores_every_validation():
    validate = [Validate([torch.ones(1)]), Validate({"watch": [torch.full((1,), 3.0)]}, every="5 epochs")]
    trainer = walker("2 steps", validate=validate)
    trainer.fit(progress=False)
    assert trainer.evaluate() == {"loss": -2, "watch/loss": -6}
