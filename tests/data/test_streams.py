"""Iterables resume exactly, or say that they do not."""

import itertools
import random
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import onward
from onward import OnwardWarning, Review
from onward.base.digest import digest, digest_of_indices
from onward.base.errors import IncompleteStateWarning
from onward.data.feed import as_feed
from onward.data.reader import Reader
from onward.data.source import QUIET, DataPosition
from tests.support import walker

datasets = pytest.importorskip("datasets")
lazy_dataset = pytest.importorskip("lazy_dataset")


def seen(make, stops, run_dir=None):
    """The values of the batches of a run that is built anew, and taken on to each of these steps."""
    values = []

    def review(model, batch, ctx):
        values.append(torch.as_tensor(batch["x"] if isinstance(batch, dict) else batch).tolist())
        return Review(model.w + 0, count=1)

    for stop in stops:
        walker(f"{stop} steps", make(), review=review, seed=0, log_every=1000).fit(run_dir, progress=False)
    return values


def replays(run_dir):
    return (run_dir / "log.txt").read_text().count("replaying")


def hub_stream(samples=400, buffer=None):
    stream = datasets.Dataset.from_dict({"x": range(samples)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream


def test_a_shuffled_stream_loses_no_sample(run_dir):
    def make():
        return StatefulDataLoader(hub_stream(4000, buffer=200), 8)

    with pytest.warns(IncompleteStateWarning, match="shuffle buffer"):
        values = seen(make, [130, 260, 500, 530], run_dir)
    assert sorted(itertools.chain(*values[:500])) == list(range(4000))
    assert values == seen(make, [530])


def test_the_check_finds_a_state_that_loses_samples():
    def report(buffer):
        data = StatefulDataLoader(hub_stream(1000, buffer), 8)
        return walker(
            "99 steps", data, review=lambda model, batch, ctx: Review((model.w - batch["x"]).abs().mean())
        ).check()

    assert not report(None).findings
    assert [(each.kind, each.fault) for each in report(200).findings] == [("resume", True)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("loader", "buffer"), [(StatefulDataLoader, None), (DataLoader, None), (DataLoader, 20)])
def test_a_stream_of_the_datasets_library_seeks_if_it_can(loader, buffer, workers, run_dir):
    def make():
        return loader(hub_stream(100, buffer), 10, num_workers=workers)

    assert seen(make, [3, 14, 19], run_dir) == seen(make, [19])
    assert replays(run_dir) == (2 if buffer else 0)


class Rows(IterableDataset):
    """`pick` chooses from 24 numbers, and is told the worker."""

    def __init__(self, pick):
        self.pick = pick

    def __iter__(self):
        return iter(self.pick(list(range(24)), get_worker_info().id))


class StatefulRows(Rows):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("loader", "kind", "pick", "steps"),
    [
        (DataLoader, Rows, lambda rows, worker: rows, 0),
        (DataLoader, StatefulRows, lambda rows, worker: rows, 0),
        (StatefulDataLoader, Rows, lambda rows, worker: rows, 0),
        (DataLoader, Rows, lambda rows, worker: random.sample(rows, 24), 11),
    ],
)
def test_workers_that_each_give_the_whole_stream_are_refused(loader, kind, pick, steps):
    trainer = walker("1 epoch", loader(kind(pick), 4, num_workers=2))
    with pytest.raises(onward.UsageError, match=r"every sample comes 2 times.*get_worker_info"):
        trainer.fit(progress=False)
    assert trainer.step == steps


LABELS = random.Random(0).choices(range(2), k=64)


def augmented(labels):
    return [(torch.randn(3), label) for label in labels]


def test_workers_that_each_augment_the_whole_stream_are_refused():
    loader = DataLoader(Rows(lambda rows, worker: augmented(LABELS)), 64, num_workers=2)
    trainer = walker("1 epoch", loader, review=lambda model, batch, ctx: onward.Review(model.w + 0))
    with pytest.raises(onward.UsageError, match="every sample comes 2 times"):
        trainer.fit(progress=False)
    assert trainer.step == 0


@pytest.mark.parametrize(
    "pick",
    [
        lambda rows, worker: augmented(number // 3 % 5 for number in range(128)),
        lambda rows, worker: augmented(np.repeat(2 * LABELS, 2)[worker :: get_worker_info().num_workers]),
    ],
    ids=["made up class by class", "shares of two views each"],
)
def test_workers_with_the_same_labels_for_samples_of_their_own_are_not_refused(pick):
    loader = DataLoader(Rows(pick), 64, num_workers=2)
    assert walker("1 epoch", loader, review=lambda model, batch, ctx: onward.Review(model.w + 0)).fit().step == 4


@pytest.mark.parametrize(
    ("pick", "steps"),
    [
        (lambda rows, worker: rows[worker::2], 6),
        (lambda rows, worker: [0, *rows[1 + 12 * worker : 12 + 12 * worker]], 6),
        (lambda rows, worker: random.choices(rows, k=24), 12),
        (lambda rows, worker: [1] * 24, 12),
        (lambda rows, worker: sorted(2 * rows)[worker :: get_worker_info().num_workers], 12),
        (lambda rows, worker: random.sample(rows, 48 // get_worker_info().num_workers), 12),
    ],
    ids=["shares", "a header in each", "drawn", "constant", "each sample twice", "a pass each"],
)
def test_workers_with_samples_of_their_own_are_not_refused(pick, steps):
    assert walker("1 epoch", DataLoader(Rows(pick), 4, num_workers=2)).fit(progress=False).step == steps


class Counting(IterableDataset):
    """Noisy numbers; each worker has its own, and fewer than the one before. It notes each read in a file."""

    def __init__(self, length=23, reads=None):
        self.length, self.reads, self.place = length, reads, 0

    def numbers(self, start):
        worker = info.id if (info := get_worker_info()) else 0
        for place in range(start, self.length - 9 * worker):
            if self.reads:
                with open(self.reads, "a") as file:
                    file.write(".")
            self.place = place + 1
            yield 1000 * worker + place + (random.random() + np.random.rand() + torch.rand(()).item()) / 3

    def state_dict(self):
        return {"place": self.place}


class GoesOn(Counting):
    """It goes on where it stands, and counts its epochs."""

    epochs = 0

    def __iter__(self):
        yield from (100 * self.epochs + number for number in self.numbers(self.place))
        self.place, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"place": self.place, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


class StartsAgain(Counting):
    """A loaded state holds for the next pass alone."""

    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        return self.numbers(start)

    def load_state_dict(self, state):
        self.start = self.place = state["place"]


class KeepsItsStart(StartsAgain):
    def __iter__(self):
        return self.numbers(self.start)


class NoSeeking:
    """Hides a loader, so that it is iterated as by hand."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", [GoesOn, StartsAgain, KeepsItsStart])
def test_a_dataset_with_a_state_seeks_in_a_plain_loader(kind, limit, run_dir):
    def make(wrap=lambda loader: loader):
        loader = wrap(DataLoader(kind(23 if limit is None else 99), 4))
        return onward.limited(loader, limit) if limit else loader

    assert seen(make, [1, 2, 5, 6, 9, 14, 20], run_dir) == seen(lambda: make(NoSeeking), [20])
    assert replays(run_dir) == 0


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 5, "drop_last": True}, {"batch_size": None}])
def test_it_seeks_in_workers_of_unequal_length(options, run_dir):
    def make():
        return DataLoader(GoesOn(), num_workers=3, **options)

    assert seen(make, [1, 5, 10, 16], run_dir) == seen(lambda: NoSeeking(make()), [16])
    log = (run_dir / "log.txt").read_text()
    assert replays(run_dir) == log.count("replaying 1 batches")  # after one batch, no worker has given a state


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_reads_little_more_than_it_trains_on(workers, run_dir, tmp_path):
    seen(lambda: DataLoader(GoesOn(9999), 4, num_workers=workers), [200], run_dir)
    seen(lambda: DataLoader(GoesOn(9999, tmp_path / "reads"), 4, num_workers=workers), [210], run_dir)
    assert 40 <= len((tmp_path / "reads").read_text()) <= 44 + 16 * workers


class Unstorable(StartsAgain):
    def state_dict(self):
        return {"place": self.place, "generator": random.Random()}


class Unwilling(StartsAgain):
    def state_dict(self):
        raise NotImplementedError


class Forgetful(GoesOn):
    def __iter__(self):
        order = torch.randperm(self.length)  # which the state lacks
        yield from (order[int(number)] for number in self.numbers(self.place % self.length))


@pytest.mark.parametrize("kind", [Unstorable, Unwilling, Forgetful])
def test_a_dataset_whose_state_is_of_no_use_is_replayed(kind, run_dir):
    assert seen(lambda: DataLoader(kind(), 4), [3, 9, 14], run_dir) == seen(lambda: DataLoader(kind(), 4), [14])
    assert replays(run_dir) == 2


def test_another_number_of_workers_is_told(run_dir):
    seen(lambda: DataLoader(GoesOn(), 4, num_workers=1), [3], run_dir)
    with pytest.warns(OnwardWarning, match="does not begin this epoch as it did|was to go on with"):
        seen(lambda: DataLoader(GoesOn(), 4, num_workers=2), [5], run_dir)


class Buffered(IterableDataset):
    """Its state holds its shuffle buffer."""

    asked = 0

    def __init__(self):
        self.place, self.buffer = 2000, np.arange(2000).repeat(128).reshape(2000, 128)

    def __iter__(self):
        while True:
            slot, self.place = random.randrange(2000), self.place + 1
            row, self.buffer[slot] = self.buffer[slot].copy(), self.place
            yield torch.tensor(row[:1])

    def state_dict(self):
        Buffered.asked += 1
        return {"place": self.place, "buffer": self.buffer}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("wrap", [lambda data: data, DataLoader])
def test_a_large_state_is_seldom_copied(wrap, run_dir, monkeypatch):
    monkeypatch.setattr(Buffered, "asked", 0)
    unbroken = seen(lambda: wrap(Buffered()), [300])
    assert Buffered.asked <= 8
    assert seen(lambda: wrap(Buffered()), [150, 300], run_dir) == unbroken
    assert replays(run_dir) == 0


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, None)])
def test_a_position_in_the_first_releases_form_opens(wrap):
    """It had the loader's state after the last batch; or, for a plain DataLoader, a digest of the first batch."""

    def rest(position):
        reader = Reader("train", as_feed(wrap(GoesOn())), 0, QUIET, repeatable=False)
        return [batch for batch, _, _ in reader.source.read(position)]

    whole = rest(DataPosition())
    mark = digest(whole[0]) if isinstance(wrap(GoesOn()), DataLoader) else {"place": 7, "epochs": 0}
    assert rest(DataPosition.from_state_dict({"epoch": 0, "batch": 7, "earlier": 0, "mark": mark})) == whole[7:]


def test_a_loader_that_cannot_repeat_itself_still_seeks(run_dir):
    class Stamped(GoesOn):
        def __iter__(self):
            return (torch.tensor([int(number), time.time_ns()]) for number in super().__iter__())

    with pytest.warns(OnwardWarning, match="the data was to go on with"):
        assert [place for place, _ in seen(Stamped, [3, 6], run_dir)] == list(range(6))
    assert replays(run_dir) == 0


@pytest.mark.parametrize("epochs", [1, 2])
def test_data_that_reshuffles_itself_is_told_at_an_epochs_end(epochs, run_dir, tmp_path):
    def reshuffled():
        return lazy_dataset.new(list(range(20))).shuffle(reshuffle=True).batch(5)

    def cured():
        yield from reshuffled()

    with pytest.warns(OnwardWarning, match="remembers of earlier epochs.*give a generator function"):
        seen(reshuffled, [4 * epochs, 12], run_dir)
    assert seen(lambda: cured, [4 * epochs, 12], tmp_path / "cured") == seen(lambda: cured, [12])


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("batch_size", [7, None])
def test_a_subset_sampler_gives_the_order_that_torch_draws(kind, batch_size):
    class Torchs(SubsetRandomSampler):
        """As a class of the user's, it is iterated itself."""

    def make(sampler):
        return DataLoader(range(999), batch_size, sampler=sampler(kind(range(0, 999, 3))))

    assert seen(lambda: make(SubsetRandomSampler), [60]) == seen(lambda: make(Torchs), [60])
    assert digest_of_indices(kind(range(0, 999, 3))) == digest(np.arange(0, 999, 3))


def test_a_large_subset_sampler_is_not_listed_again(run_dir):
    loader = DataLoader(range(10**6), 4, sampler=SubsetRandomSampler(list(range(10**6))))
    seen(lambda: DataLoader(range(9)), [1])  # for the imports
    tracemalloc.start()
    try:
        seen(lambda: loader, [2, 4], run_dir)
        assert tracemalloc.get_traced_memory()[1] < 24 * 10**6  # a list of new integers takes 40 bytes for each
    finally:
        tracemalloc.stop()
