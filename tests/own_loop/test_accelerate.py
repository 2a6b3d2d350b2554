"""A loop that uses Accelerate, as transformers' `no_trainer` examples do."""

import gc

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import onward
from tests.support import assert_same_run, assert_same_weights
from tests.support.own_loops import Killed, Script


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    gc.collect()


def train(run_dir, *, declared=True, seedable=True, **options):
    """Its order depends on the loader's own count of epochs, and its last update on the loader's last batch."""
    script = Script(run_dir, noisy=False, **options)
    loader = DataLoader(script.dataset(28), 4, shuffle=True)
    config = DataLoaderConfiguration(use_seedable_sampler=seedable, data_seed=3)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=config)
    script.optimizer, loader = accelerator.prepare(script.optimizer, loader)
    if not seedable:  # as `prepare` does on several processes
        loader.synchronized_generator = loader.batch_sampler.sampler.generator = torch.Generator()
    with script.run(**{"accelerator": accelerator} if declared else {}) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                with accelerator.accumulate(script.model):
                    script.backward(script.loss(batch))
                    script.optimizer.step()
                    script.optimizer.zero_grad()
    return script.model.state_dict()


def test_it_ends_as_without_onward_however_often_it_is_killed(run_dir, tmp_path):
    for stop in (5, 4, 3, 7):
        with pytest.raises(Killed):
            train(run_dir, stop=stop)
    assert_same_weights(train(run_dir), train(None))
    train(tmp_path / "unbroken")
    assert_same_run(run_dir, tmp_path / "unbroken")


def test_a_loader_that_shuffles_by_its_own_generator_resumes_exactly(run_dir, tmp_path):
    with pytest.raises(Killed):
        train(run_dir, seedable=False, stop=10)
    assert_same_weights(train(run_dir, seedable=False), train(tmp_path / "unbroken", seedable=False))


def test_an_accelerator_that_accumulates_must_be_in_the_state(run_dir):
    with pytest.raises(onward.UsageError, match="the loop's Accelerator is not in the Run's state"):
        train(run_dir, declared=False)
