"""The order of a loader's indices, from any batch of any epoch on, without a trainer around it."""

import random
from contextlib import closing
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from onward import OnwardWarning
from onward.base.seeding import reseed
from onward.data.indexed import IndexedSource
from onward.data.source import QUIET
from tests.support.crashing import Curriculum

TEN = range(10)


def order_of(loader, *, seed=0, limit=None, repeatable=False):
    return IndexedSource(loader, "train", seed, limit, repeatable, QUIET).order


def epoch_of(order, epoch, start=0):
    with closing(order):
        return list(order.indices(epoch, start))


def restarted(order, loader, epoch, start, *, alike=True):
    """A new order over `loader`, which takes over from `order` at this place."""
    successor = order_of(loader)
    successor.load_state_dict(order.state_dict(start), alike=alike, live=False)
    successor.prepare(epoch, start)
    return successor


class Reshuffled:
    """It shuffles its own list, so each epoch depends on all before it."""

    def __init__(self):
        self.indices = list(TEN)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Lazy:
    """It draws each batch only when that is asked for, into the same list."""

    def __len__(self):
        return 4

    def __iter__(self):
        batch = []
        for _ in range(4):
            batch[:] = torch.randint(10, (3,)).tolist()
            yield batch


LOADERS = {
    "sequential": lambda: DataLoader(TEN, 3),
    "shuffled": lambda: DataLoader(TEN, 3, shuffle=True),
    "shuffled, without the short batch": lambda: DataLoader(TEN, 3, shuffle=True, drop_last=True),
    "shuffled, without batches": lambda: DataLoader(TEN, None, shuffle=True),
    "with replacement": lambda: DataLoader(TEN, 3, sampler=RandomSampler(TEN, True, 14)),
    "subset": lambda: DataLoader(TEN, 2, sampler=SubsetRandomSampler([1, 3, 5, 7, 9])),
    "weighted": lambda: DataLoader(TEN, 3, sampler=WeightedRandomSampler(torch.arange(10.0), 11)),
    "distributed": lambda: DataLoader(TEN, 3, sampler=DistributedSampler(TEN, 1, 0)),
    "list": lambda: DataLoader(TEN, 2, sampler=[4, 2, 9]),
    "reshuffled": lambda: DataLoader(TEN, 3, sampler=Reshuffled()),
    "lazy": lambda: DataLoader(TEN, batch_sampler=Lazy()),
}
RANDOM = [kind for kind in LOADERS if kind not in ("sequential", "list")]


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_new_order_finds_any_batch_of_any_epoch(kind, limit):
    unbroken = order_of(LOADERS[kind](), limit=limit)
    assert unbroken.batches() == len(LOADERS[kind]())
    for epoch in range(3):
        batches = epoch_of(unbroken, epoch)
        assert len(batches) == (limit or unbroken.batches())
        for start in range(len(batches) + 1):
            assert epoch_of(order_of(LOADERS[kind](), limit=limit), epoch, start) == batches[start:]


@pytest.mark.parametrize(
    ("kind", "batches"), [("sequential", [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]), ("list", [[4, 2], [9]])]
)
def test_a_fixed_order_stays_as_it_is(kind, batches):
    assert epoch_of(order_of(LOADERS[kind]()), 1) == batches


@pytest.mark.parametrize(
    ("kind", "samples"), [("shuffled", TEN), ("distributed", TEN), ("reshuffled", TEN), ("subset", range(1, 10, 2))]
)
def test_a_shuffled_epoch_has_each_sample_once(kind, samples):
    assert sorted(chain.from_iterable(epoch_of(order_of(LOADERS[kind]()), 1))) == list(samples)


@pytest.mark.parametrize("kind", RANDOM)
def test_each_epoch_and_each_seed_has_an_order_of_its_own(kind):
    seeds = [0] if kind == "distributed" else [0, 1]  # that sampler has a seed of its own
    orders = [str(epoch_of(order_of(LOADERS[kind](), seed=seed), epoch)) for seed in seeds for epoch in (0, 1)]
    assert len(set(orders)) == len(orders)


@pytest.mark.parametrize("kind", RANDOM)
def test_what_a_step_draws_between_two_batches_does_not_change_the_order(kind):
    found = []
    for batch in order_of(LOADERS[kind]()).indices(0, 0):
        found.append(batch)
        reseed(1)
    assert found == epoch_of(order_of(LOADERS[kind]()), 0)


def test_a_loaders_own_generator_is_neither_used_nor_advanced():
    generator = torch.Generator().manual_seed(5)
    before = generator.get_state()
    own, plain = (DataLoader(TEN, 3, sampler=RandomSampler(TEN, True, generator=each)) for each in (generator, None))
    assert epoch_of(order_of(own), 0) == epoch_of(order_of(plain), 0)
    assert torch.equal(generator.get_state(), before)


def test_a_distributed_sampler_gives_all_samples_in_torchs_order_without_padding():
    whole = DistributedSampler(TEN, 1, 0, seed=7)
    whole.set_epoch(2)
    order = order_of(DataLoader(TEN, None, sampler=DistributedSampler(TEN, 3, 1, seed=7)))
    assert epoch_of(order, 2) == list(whole)


def test_an_epoch_keeps_the_weights_that_it_began_with_across_a_restart():
    sampler = WeightedRandomSampler([1, 0], 6)
    loader = DataLoader(range(2), 2, sampler=sampler)
    order = order_of(loader)
    batches = order.indices(0, 0)
    assert (next(batches), order.state_dict(1)) == ([0, 0], None)
    sampler.weights.copy_(torch.tensor([0, 1]))
    successor = restarted(order, loader, 0, 1)
    assert list(batches) == epoch_of(successor, 0, 1) == [[0, 0]] * 2
    assert epoch_of(successor, 1) == [[1, 1]] * 3


@pytest.mark.parametrize(("size", "rest"), [(6, [[2, 3]]), (3, [[2]])], ids=["as it grew", "with less data"])
def test_an_epoch_keeps_the_length_that_it_began_with_unless_the_data_is_gone(size, rest):
    samples = [0, 1, 2, 3]
    order = order_of(DataLoader(samples, 2))
    next(order.indices(0, 0))
    samples += [4, 5]
    assert epoch_of(restarted(order, DataLoader(range(size), 2), 0, 1), 0, 1) == rest


def test_a_repeatable_order_leaves_the_users_sampler_alone():
    sampler = Reshuffled()
    order = order_of(DataLoader(TEN, 3, sampler=sampler), repeatable=True)
    assert epoch_of(order, 0) == epoch_of(order, 0)
    assert sampler.indices == list(TEN)


def curriculum():
    return DataLoader(range(40), 8, sampler=Curriculum())


@pytest.mark.parametrize("ahead", [0, 2, 4])
def test_a_restart_keeps_what_a_hook_has_set_and_the_batches_that_workers_had_asked_for(ahead):
    """The run has trained on two batches of the second epoch's five when the level rises."""
    loader = curriculum()
    order = order_of(loader)
    epoch_of(order, 0)
    batches = order.indices(1, 0)
    first = next(batches)
    loader.sampler.harder()
    asked = [first, *islice(batches, 1 + ahead)]
    loader.sampler.harder()
    successor = restarted(order, new := curriculum(), 1, 2)
    assert epoch_of(successor, 1, 2) == [*asked[2:], *batches]
    order.close()
    assert epoch_of(successor, 2) == epoch_of(order, 2)
    assert vars(new.sampler) == {"level": 20, "place": 0, "epochs": 3}


def test_a_samplers_state_is_not_loaded_among_other_batches():
    loader = curriculum()
    loader.sampler.harder()
    with pytest.warns(OnwardWarning, match="saved state is not loaded"):
        restarted(order_of(loader), new := curriculum(), 0, 0, alike=False)
    assert new.sampler.level == 10
