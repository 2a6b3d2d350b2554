"""Optimizers that wrap another one, or that need a closure."""

from functools import partial

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import onward
from onward import UsageError
from tests.support import assert_same_weights, column, processes
from tests.support.readme_loops import assert_survives_kills, batches, loss_of, mlp, regressor


def sam(parameters):
    return pytorch_optimizer.SAM(parameters, torch.optim.AdamW, lr=0.05, rho=0.2)


class StrictSAM(pytorch_optimizer.SAM):
    def step(self, closure):
        return super().step(closure)


def strict_sam(parameters):
    return StrictSAM(parameters, torch.optim.AdamW, lr=0.05, rho=0.2)


class Ascending(torch.optim.Optimizer):
    """A SAM as people write their own: the moments are in an inner optimizer, which its state dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = torch.optim.Adam(self.param_groups)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "this needs a closure"
        shifts = {each: 0.1 * each.grad for group in self.param_groups for each in group["params"]}
        torch._foreach_add_(list(shifts), list(shifts.values()))
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(list(shifts), list(shifts.values()))
        self.inner.step()


def lookahead(parameters, k=3):
    return pytorch_optimizer.Lookahead(torch.optim.Adam(parameters, 0.05), k=k)


def closure_only(parameters):
    return schedulefree.AdamWScheduleFreeClosure(parameters, 0.05)


def by_hand(make, steps, *, accumulate=1, backward_first=True, closure=True, model=None):
    """The model, and each step's first loss."""
    model, data, losses = model or mlp(), batches() * 9, []
    optimizer = make(model.parameters())

    def backward(group):
        optimizer.zero_grad()
        parts = [loss_of(model, batch) / accumulate for batch in group]
        for part in parts:
            part.backward()
        return sum(parts)

    for step in range(steps):
        again = partial(backward, data[step * accumulate : (step + 1) * accumulate])
        if backward_first:
            losses.append(again().item())
        optimizer.step(*[again] if closure else [])
    return model, losses


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("make", [sam, strict_sam, Ascending])
def test_sam_gets_a_backward_pass_and_then_a_closure(make, accumulate):
    trainer = regressor(make, "8 steps", accumulate=accumulate, log_every=1)
    result = trainer.fit(progress=False)
    model, losses = by_hand(make, 8, accumulate=accumulate)
    assert_same_weights(trainer.model.state_dict(), model.state_dict())
    assert column(result, "loss") == pytest.approx(losses)


def test_an_optimizer_that_calls_its_closure_first_gets_no_other_pass():
    def model():
        return nn.Sequential(mlp(), nn.BatchNorm1d(2))

    trainer = regressor(closure_only, "8 steps", model=model())
    trainer.fit(progress=False)
    expected, _ = by_hand(closure_only, 8, backward_first=False, model=model())
    assert_same_weights(trainer.model.state_dict(), expected.state_dict())


def test_lookahead_trains_as_by_hand():
    trainer = regressor(lookahead, "8 steps")
    trainer.fit(progress=False)
    assert_same_weights(trainer.model.state_dict(), by_hand(lookahead, 8, closure=False)[0].state_dict())


def steered(make):
    validate = onward.Validate(batches(1, seed=2), every="1 step")
    objective = {"schedule": onward.Cosine(final=0.5), "clip": 1}
    return regressor(make, objective=objective, validate=validate, hooks=[onward.BackOff(1, 0.9), onward.EMA(0.5)])


@pytest.mark.parametrize("make", [sam, strict_sam, Ascending, lookahead, closure_only])
def test_it_resumes_exactly_and_the_check_finds_no_fault(make, tmp_path):
    assert_survives_kills(partial(steered, make), tmp_path)
    assert regressor(make).check().findings == ()


def test_changed_settings_of_a_wrapper_are_refused_or_taken(run_dir):
    regressor(lookahead, "2 steps").fit(run_dir, progress=False)
    with pytest.raises(UsageError, match="lookahead_k was 3 and is now 4"):
        regressor(partial(lookahead, k=4), "4 steps").fit(run_dir, progress=False)
    trainer = regressor(lookahead, "4 steps")
    trainer.objectives[""].optimizer.param_groups[0]["lr"] = 0.01
    assert column(trainer.fit(run_dir, progress=False, accept_changes=True), "lr") == [0.05, 0.01]


def test_state_that_goes_by_order_is_not_given_to_other_parameters(run_dir):
    regressor(lookahead, "2 steps").fit(run_dir, progress=False)
    with pytest.raises(UsageError, match="in another order"):
        regressor(lambda parameters: lookahead(list(parameters)[::-1]), "4 steps").fit(run_dir, progress=False)


@pytest.mark.parametrize("hook", [onward.Reinitialise("0", "2 steps"), onward.BackOff(1, reset_optimizer=True)])
def test_state_that_cannot_be_reset_is_refused_at_the_start(hook):
    with pytest.raises(UsageError, match="cannot reset the state of Lookahead"):
        regressor(lookahead, hooks=[hook]).fit(progress=False)


def test_sam_is_refused_beside_skipping_before_it_has_changed_a_weight():
    trainer = regressor(sam, recover="skip")
    with pytest.raises(UsageError, match="needs a closure"):
        trainer.fit(progress=False)
    assert_same_weights(trainer.model.state_dict(), mlp().state_dict())


def test_another_error_of_an_optimizer_is_not_taken_for_a_wish_for_a_closure():
    class Broken(torch.optim.SGD):
        def step(self, closure=None):
            assert closure is None
            raise ValueError("no good")

    with pytest.raises(ValueError, match="no good"):
        regressor(Broken).fit(progress=False)


def _sam_on_ranks(run_dir):
    regressor(sam, "4 steps").fit(run_dir, progress=False)


def test_sam_on_three_processes_is_sam_on_all_their_batches(run_dir):
    assert processes.run_ranks(3, _sam_on_ranks, run_dir) == [0] * 3
    expected, _ = by_hand(sam, 4, accumulate=3)
    torch.testing.assert_close(onward.load_weights(run_dir, "last"), dict(expected.state_dict()), atol=1e-5, rtol=1e-4)
