"""Models and scripts of every kind resume exactly."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import EMA, Objective, Review, Trainer, Validate, load_weights
from tests.support import (
    CPU,
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    classifier,
    network,
    walker,
)

ONE = [torch.ones(1)]


def test_a_crash_before_any_step_changes_nothing(tmp_path):
    assert_resumes_exactly(lambda: classifier(accumulate=2, test=DataLoader(Noisy(), 8)), tmp_path, range(9))


def test_a_script_without_a_seed_resumes_exactly(tmp_path):
    def make(seed, until):
        trainer = classifier(until, seed=None)
        torch.manual_seed(seed) if seed else torch.seed()
        trainer.model[0].reset_parameters()
        return trainer

    make(1, "3 epochs").fit(tmp_path / "unbroken")
    make(1, "4 steps").fit(tmp_path / "broken")
    make(None, "3 epochs").fit(tmp_path / "broken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_looking_changes_nothing():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.seen = 0

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

        def forward(self, x):
            self.calls += 1
            self.seen += 1
            return x + torch.rand(()) * self.calls

    def weights(**options):
        trainer = classifier(model=network().append(Counting()), **options)
        trainer.fit()
        return trainer.model.state_dict()

    watched = weights(validate=Validate(DataLoader(Noisy(), 9, True), every="1 step"), log_every=1, save_every="1 step")
    assert_same_weights(watched, weights(validate=None, log_every=50))


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("validate", [None, Validate(DataLoader(Noisy(), 8))])
def test_lazy_modules(validate, tmp_path):
    def make():
        return classifier(
            model=nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)), validate=validate
        )

    assert_resumes_exactly(make, tmp_path, [0, 3])


def test_a_compiled_model_or_child_saves_plain_keys_and_resumes_either_way(tmp_path):
    def child_compiled():
        model = network()
        model[0] = torch.compile(model[0], backend="eager")
        return model

    models = iter([network(), torch.compile(network(), backend="eager"), network(), child_compiled()])
    assert_resumes_exactly(lambda: classifier(model=next(models), hooks=[EMA(), onward.Prune(0.5)]), tmp_path, [3, 7])
    assert load_weights(tmp_path / "broken", average=True).keys() == network().state_dict().keys()


def test_channels_last_weights_under_a_fused_optimizer(tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        objective = Objective(lambda m, x, _: Review(m(x).square().mean()), optimizer)
        return Trainer(model, objective, [torch.randn(2, 3, 4, 4)], until="4 steps", compute=CPU)

    assert_resumes_exactly(make, tmp_path, [2])


def test_a_buffer_that_grows(tmp_path):
    def review(model, batch, ctx):
        model.bank = torch.cat([model.bank, model.w.detach()[None]])
        return Review(model.w * model.bank.mean().cos() * batch[0])

    def make():
        trainer = walker("6 steps", review=review, validate=Validate([-ONE[0]]), test=ONE, hooks=[onward.BackOff(1)])
        trainer.model.register_buffer("bank", torch.zeros(0))
        return trainer

    assert_resumes_exactly(make, tmp_path, [3, 5])
