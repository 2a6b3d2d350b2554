"""Whether a checkpoint could be loaded again is found out before the first step, and leaves no trace."""

import random
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.profiler import profile

from onward import Objective, Review, Trainer, UsageError
from onward.core.loadable import refuse_unloadable
from tests.support import CPU


def trainer_for(layer):
    model = nn.Sequential(layer)
    objective = Objective(lambda model, x, ctx: Review(model(x).sum()), torch.optim.SGD(model.parameters(), 0.1))
    return Trainer(model, objective, [torch.ones(1, 2)], until="2 steps", compute=CPU)


class AddsAKey(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = torch.ones(1)


class OnlyGets(nn.Linear):
    def get_extra_state(self):
        return 1


class OnlySets(nn.Linear):
    def set_extra_state(self, state):
        pass


class Options(UserDict):
    def width(self):
        return self["width"]


class WantsItsClassBack(nn.Linear):
    def get_extra_state(self):
        return Options(width=2)

    def set_extra_state(self, state):
        state.width()


def hooked(edit):
    def build(*sizes):
        layer = nn.Linear(*sizes)
        layer.register_state_dict_post_hook(lambda module, state, prefix, _: edit(state))
        return layer

    return build


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (AddsAKey, r'Unexpected key.*"0\.scale".*register what you add as a buffer'),
        (OnlyGets, r'"0\._extra_state".*OnlyGets lacks set_extra_state'),
        (OnlySets, r'"0\._extra_state".*OnlySets lacks get_extra_state'),
        (WantsItsClassBack, "'dict' object has no attribute 'width'"),
        (hooked(lambda state: state.__delitem__("0.bias")), r'Missing key.*"0\.bias"'),
        (hooked(lambda state: state.update({"0.weight": state["0.weight"].T})), r"size mismatch for 0\.weight"),
    ],
)
def test_a_model_that_rejects_its_own_state_is_refused(build, message, run_dir):
    trainer = trainer_for(build(2, 1))
    with pytest.raises(UsageError, match=f"could not be loaded: .*{message}"):
        trainer.fit(run_dir, progress=False)
    assert trainer.step == 0 and not run_dir.exists()


class Meddles(nn.Linear):
    """Loads its own state, but not without effects."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.loads, self.table = [], torch.ones(2)

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.loads.append(random.random() + torch.rand(1).item())
        self.table[0] = 5
        self.table *= 2
        self.weight.data.view(-1).mul_(2)
        nn.init.normal_(self.weight)
        self.weight.requires_grad = False
        self.bias.data = torch.zeros_like(self.bias)
        self.bias = nn.Parameter(self.bias.data + 1)


def test_the_trial_leaves_no_trace_and_copies_no_weight():
    model = Meddles(1000, 1000)
    bias, before = model.bias, {key: value.clone() for key, value in model.state_dict().items()}
    generators = random.getstate(), torch.get_rng_state().tolist()
    with profile(profile_memory=True) as profiled:
        refuse_unloadable(model, lambda value: value)
    assert 0 < sum(max(event.self_cpu_memory_usage, 0) for event in profiled.events()) < model.weight.nbytes / 10
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.bias is bias and model.weight.requires_grad
    assert (model.loads, model.table.tolist()) == ([], [1, 1])
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators
