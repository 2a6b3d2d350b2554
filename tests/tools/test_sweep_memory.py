"""A sweep's process holds one trial at a time."""

import gc
import weakref

import pytest
import torch

import onward
from tests.support import walker

built = []  # weak references to the weights and the data of each trial
alive_at_start = []


class Keeper(onward.Hook):
    """It keeps its trainer, as many hooks do, which makes a cycle."""

    def __init__(self, fails):
        self.fails = fails

    def start(self, trainer):
        self._trainer = trainer

    def after_step(self, trainer):
        if self.fails:
            raise RuntimeError("out of luck")


def cyclic(lr: float = 0.1) -> onward.Trainer:
    alive_at_start.append(sum(each() is not None for each in built))
    data = [torch.ones(1)]
    trainer = walker("2 steps", data, lr=lr, hooks=[Keeper(fails=lr == 0.2)])
    built.extend([weakref.ref(trainer.model.w), weakref.ref(data[0])])
    return trainer


@pytest.fixture
def no_collector():
    """Python's own collector counts objects, not bytes, so a sweep cannot wait for it."""
    gc.disable()
    yield
    gc.enable()


def test_a_trial_is_freed_before_the_next_is_built(tmp_path, no_collector):
    rows = onward.sweep(cyclic, tmp_path / "sweep", {"lr": [0.1, 0.2, 0.3, 0.4]}, parallel=0, progress=False)
    assert sorted(row["state"] for row in rows) == ["failed", "finished", "finished", "finished"]
    assert alive_at_start == [0, 0, 0, 0]
