"""A loop that uses Accelerate, as transformers' `no_trainer` examples do."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DataLoader

import onward
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    classifier,
)
from tests.support.accelerate_state import no_accelerator_is_left  # noqa: F401
from tests.support.own_loops import Killed, Script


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


def test_a_prepared_loader_resumes_exactly_under_a_trainer(tmp_path):
    def make():
        loaders = Accelerator(cpu=True).prepare(DataLoader(Noisy(), 8, shuffle=True), DataLoader(Noisy(12), 5))
        return classifier(data=loaders[0], validate=onward.Validate(loaders[1]))

    assert_resumes_exactly(make, tmp_path, [3, 5, 9])


def in_lists(run_dir, weight=1.0, **options):
    """Its sampler counts on by itself at the end of each pass."""
    script = Script(run_dir, noisy=False, **options)
    sampler = SeedableRandomSampler(dataset := script.dataset(20), data_seed=3)
    loader = DataLoader(dataset, 4, sampler=sampler)
    with script.run() as run:
        for epoch in run.epochs(script.length):
            sampler.set_epoch(epoch)
            if run_dir is None:
                batches = list(loader)
            for group in run.batches(loader, accumulate=3) if run_dir else (batches[:3], batches[3:]):
                script.backward(weight * sum(map(script.loss, group)))
                script.optimizer.step()
                script.optimizer.zero_grad()
    return script.model.state_dict()


def test_accumulated_batches_resume_and_extend_under_a_sampler_that_counts_its_passes(run_dir):
    with pytest.raises(SystemExit):
        in_lists(run_dir, length=2, stop=3, pause=True)
    with pytest.raises(onward.UsageError, match="differs from this one"):
        in_lists(run_dir, 2.0, length=2)
    in_lists(run_dir, length=2)
    assert_same_weights(in_lists(run_dir), in_lists(None))
    assert checkpoint_steps(run_dir)[-1] == 6
