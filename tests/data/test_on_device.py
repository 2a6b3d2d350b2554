"""Data that lies on a GPU, or draws its random numbers there."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, TensorDataset

import onward
from onward import Compute, Validate
from onward.base.seeding import preserved_randomness, reseed
from tests.support import Noisy, assert_resumes_exactly, classifier

pytestmark = pytest.mark.gpu


class Augmented(Noisy):
    def __getitem__(self, index):
        return self.x[index].cuda() + torch.randn(4, device="cuda"), self.y[index]


class Cut(IterableDataset):
    def __iter__(self):
        rows = torch.randn(64, 4, device="cuda")
        for _ in range(5):
            batch = rows[torch.randint(64, (8,), device="cuda")]
            yield batch, (batch[:, 0] > 0).long()


class Shuffled(Sampler):
    def __iter__(self):
        return iter(torch.randperm(40, device="cuda").tolist())


class Redrawn(Noisy):
    def set_epoch(self, epoch):
        self.x = torch.randn(40, 4, device="cuda").cpu()


DATA = {
    "dataset": lambda: DataLoader(Augmented(), 8),
    "iterable": Cut,
    "iterable dataset": lambda: DataLoader(Cut(), None),
    "sampler": lambda: DataLoader(Noisy(), 8, sampler=Shuffled()),
    "set_epoch": lambda: DataLoader(Redrawn(), 8),
    "forked workers": lambda: DataLoader(Noisy(), 8, num_workers=1),
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_data_that_draws_on_the_device_resumes_exactly(data, tmp_path):
    def make():
        return classifier("12 steps", data=data(), validate=Validate(data()), compute=Compute())

    assert_resumes_exactly(make, tmp_path, [3, 5])


def test_the_check_finds_no_fault_in_it_and_leaves_the_generator_alone():
    trainer = classifier("8 steps", data=DATA["dataset"](), compute=Compute())
    torch.rand(1, device="cuda")
    state = torch.cuda.get_rng_state()
    assert [finding for finding in trainer.check().findings if finding.fault] == []
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_outside_a_run_as_in_listing_samples_the_device_is_seeded_too():
    def sample():
        reseed(3)
        return Augmented()[0][0]

    state = torch.cuda.get_rng_state()
    with preserved_randomness():
        assert torch.equal(sample(), sample())
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_batches_are_cut_from_tensors_on_the_device_without_a_wait():
    class ForbidWaits(onward.Hook):
        def after_step(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if 1 < trainer.step < 4 else "default")

        def after_batch(self, trainer, batch, review, split):
            seen.append(batch[0])

    seen, data = [], Noisy()
    loader = DataLoader(Subset(TensorDataset(data.x.cuda(), data.y.cuda()), range(-1, -41, -1)), 8)
    options = {"validate": None, "log_every": 50, "hooks": [ForbidWaits()], "compute": Compute()}
    try:
        classifier("5 steps", data=loader, **options).fit(progress=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(torch.cat(seen).cpu(), data.x.flip(0))
