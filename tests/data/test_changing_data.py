"""Samplers and datasets that change within a run, or between two starts."""

import json
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, WeightedRandomSampler

import onward
from onward import OnwardWarning, Review, UsageError
from tests.support import (
    Noisy,
    Notes,
    assert_resumes_exactly,
    classifier,
    lines,
    walker,
)
from tests.support.crashing import At, Curriculum

EVERY_STEP = range(1, 15)


def steered(loader, *hooks):
    """The rate follows the share of the epoch, which depends on the epoch's length."""
    return classifier("3 epochs", data=loader, hooks=hooks, objective={"schedule": onward.Linear()})


def test_new_weights_of_a_sampler_count_from_the_next_epoch(tmp_path):
    class Mining(At):
        def __init__(self, sampler):
            super().__init__(lambda: sampler.weights.copy_(torch.rand(40)), 2, 5, 8)
            self.sampler = sampler

        def state_dict(self):
            return {"weights": self.sampler.weights}

        def load_state_dict(self, state):
            self.sampler.weights = state["weights"]

    def make():
        sampler = WeightedRandomSampler(torch.ones(40), 40)
        return steered(DataLoader(Noisy(), 8, sampler=sampler), Mining(sampler))

    assert_resumes_exactly(make, tmp_path, EVERY_STEP)
    assert make().check().ok


class Pool(Noisy):
    size = 24

    def __len__(self):
        return self.size

    def grow(self):
        self.size += 8

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_grows_within_an_epoch(tmp_path, shuffle):
    def make():
        pool = Pool()
        return steered(DataLoader(pool, 8, shuffle=shuffle), At(pool.grow, 1, 5))

    assert_resumes_exactly(make, tmp_path, range(1, 12))
    assert make().fit(progress=False).step == 3 + 4 + 5


@pytest.mark.parametrize(("workers", "stops"), [(0, EVERY_STEP), (1, [2, 4, 5, 8])])
def test_a_samplers_own_state(tmp_path, workers, stops):
    def make():
        sampler = Curriculum()
        return steered(DataLoader(Noisy(), 8, sampler=sampler, num_workers=workers), At(sampler.harder, 2, 5, 7, 13))

    assert_resumes_exactly(make, tmp_path, stops)
    assert make().check().ok


def test_another_split_by_sampler_is_refused(tmp_path):
    def make(until, indices):
        return classifier(until, data=DataLoader(Noisy(), 8, sampler=SubsetRandomSampler(indices)))

    make("2 steps", range(32)).fit(tmp_path, progress=False)
    with pytest.raises(onward.UsageError, match="SubsetRandomSampler differs in its indices"):
        make("4 steps", range(8, 40)).fit(tmp_path, progress=False)


def seen(loader, run_dir, until, **options):
    """The samples that this start trains on."""
    samples = Notes()

    def review(model, batch, ctx):
        samples.extend(batch.tolist())
        return Review(model.w * 1)

    walker(until, loader, review=review, seed=0).fit(run_dir, progress=False, **options)
    return list(samples)


class Placed:
    """It goes on from a place that it is given, as torchdata's samplers do."""

    def __init__(self, size):
        self.size, self.given, self.next = size, 0, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.given, self.next = self.next, 0
        while self.given < self.size:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.next = state["given"]


@pytest.mark.parametrize(
    ("stop", "size", "batch_size", "rest"),
    [("1 epoch", 48, 8, range(48)), ("2 steps", 40, 4, [*range(16, 40), *range(40)])],
)
def test_a_samplers_place_is_not_loaded_among_other_batches(tmp_path, stop, size, batch_size, rest):
    seen(DataLoader(range(40), 8, sampler=Placed(40)), tmp_path, stop)
    loader = DataLoader(range(size), batch_size, sampler=Placed(size))
    with pytest.warns(OnwardWarning) as caught:
        assert seen(loader, tmp_path, "2 epochs", accept_changes=True) == list(rest)
    assert any("saved state is not loaded" in str(each.message) for each in caught)


def inexact(run_dir):
    return json.loads((run_dir / "run.json").read_text()).get("inexact", [])


class Tally(Dataset):
    """Gives how many samples it has given before."""

    def __init__(self):
        self.given = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.given.append(index)
        return len(self.given)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(8))], ids=["plain", "subset"])
def test_a_datasets_state_is_saved_and_in_workers_makes_a_resumed_run_not_exact(wrap, tmp_path):
    parts = [seen(DataLoader(wrap(Tally()), 2), tmp_path / "own", end) for end in ("2 steps", "1 epoch")]
    assert (parts, inexact(tmp_path / "own")) == ([[1, 2, 3, 4], [5, 6, 7, 8]], [])
    for end, reasons in [("2 steps", []), ("1 epoch", [True])]:
        with pytest.warns(OnwardWarning, match="cannot be saved from loader workers"):
            seen(DataLoader(wrap(Tally()), 2, num_workers=1), tmp_path / "workers", end)
        assert ["from loader workers" in reason for reason in inexact(tmp_path / "workers")] == reasons


def test_a_sampler_whose_state_cannot_be_stored_is_replayed(tmp_path):
    class Opaque(Placed):
        def state_dict(self):
            return {"generator": torch.Generator()}

    with pytest.warns(OnwardWarning, match="Opaque cannot be taken or stored"):
        parts = [seen(DataLoader(range(40), 8, sampler=Opaque(40)), tmp_path, end) for end in ("2 steps", "1 epoch")]
    assert ["Opaque cannot be taken or stored" in reason for reason in inexact(tmp_path)] == [True]
    assert parts[0] + parts[1] == list(range(40))


@pytest.mark.parametrize("indices", [range(8, 40), torch.arange(8, 40), Subset(range(40), range(8, 40))])
def test_a_subset_samplers_indices_may_come_in_any_container(tmp_path, indices):
    loader = DataLoader(range(40), 8, sampler=SubsetRandomSampler(indices))
    assert sorted(seen(loader, tmp_path, "2 steps") + seen(loader, tmp_path, "1 epoch")) == list(range(8, 40))


class Buckets:
    def __init__(self, tokens, epoch=0):
        self.tokens, self.epoch, self.made = tokens, epoch, time.time()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.arange(40).view(-1, self.tokens).tolist())


def test_a_changed_batch_sampler_is_refused_on_resuming(tmp_path):
    def make(until, tokens):
        return classifier(until, data=DataLoader(Noisy(), batch_sampler=Buckets(tokens)))

    first = make("7 steps", 10)
    first.fit(tmp_path, progress=False)
    first.until = "8 steps"  # what the run has done to the sampler is no change
    first.fit(tmp_path, progress=False)
    with pytest.raises(UsageError, match=r"train\.sampler\.tokens was 10 and is now 4\. "):
        make("9 steps", 4).fit(tmp_path, progress=False)
    assert make("9 steps", 10).fit(tmp_path, progress=False).step == 9
    assert classifier("10 steps", data=first.data).fit(tmp_path, progress=False).step == 10


class ByEpoch(torch.utils.data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(1.0 + self.epoch)


def test_persistent_validation_workers_follow_a_dataset_that_training_tells_its_epoch(tmp_path):
    def make():
        shared = ByEpoch()
        held_out = DataLoader(torch.utils.data.Subset(shared, [0]), num_workers=1, persistent_workers=True)

        def review(model, batch, ctx):
            return onward.Review(loss=model.w * batch.mean(), scalars={"seen": batch.mean()})

        return walker("3 epochs", DataLoader(shared), review=review, validate=onward.Validate(held_out), seed=0)

    assert_resumes_exactly(make, tmp_path, [3])
    assert [line["seen"] for line in lines(tmp_path / "broken", "val")] == [1, 2, 3]
