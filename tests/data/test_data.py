"""All the data that people bring resumes exactly."""

import random
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data as stock
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import onward
from onward import Compute, Review, UsageError, Validate
from onward.data.move import move
from tests.support import (
    Noisy,
    Notes,
    assert_resumes_exactly,
    assert_same_run,
    classifier,
    column,
    fit_with_crashes,
    walker,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


class Buckets:
    """Shuffles its own list, counts its epochs, draws as it goes, and reuses the list that it yields."""

    def __init__(self):
        self.indices, self.epoch, self.own = list(range(40)), 0, np.random.default_rng(0)

    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.indices)
        rest, batch = self.indices[self.epoch :], []
        while len(rest) > 12:
            size = int(np.random.randint(4, 6) + self.own.integers(3))
            batch[:], rest = rest[:size], rest[size:]
            yield batch


class Endless(stock.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(40).tolist()


class Bulk(Noisy):
    def __getitems__(self, indices):
        return [(self.x[index] * torch.rand(()), self.y[index]) for index in indices]

    def __getitem__(self, index):
        raise NotImplementedError


class Curriculum(Noisy):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.x[index] + self.epoch, self.y[index]


class Reshuffled(Noisy):
    def set_epoch(self, epoch):
        self.order = torch.randperm(40)

    def __getitem__(self, index):
        return super().__getitem__(self.order[index])


class Counted(Noisy):
    """It has a state of its own, and a config object that raises KeyError for unknown attributes."""

    served = 0

    def __init__(self):
        super().__init__()
        self.config = type("Config", (dict,), {"__getattr__": dict.__getitem__})()

    def __getitem__(self, index):
        self.served += 1
        return self.x[index] + self.served / 100, self.y[index]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Flow(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch + random.random()

    def __iter__(self):
        info, samples = stock.get_worker_info(), Noisy()
        share = list(range(40))[slice(info.id, None, info.num_workers) if info else slice(None)]
        random.shuffle(share)
        return ((samples[index][0] + self.epoch, samples.y[index]) for index in share)


class SizedFlow(Flow):
    def __len__(self):
        return 40


class Cursor:
    """A loader that can seek, and that draws from a generator of its own."""

    def __init__(self):
        self.position, self.generator = 0, torch.Generator().manual_seed(1)

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield torch.randn(8, 4, generator=self.generator), torch.arange(8) % 2
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.generator.set_state(state["generator"])


class Wrapped(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def noisy_collate(samples):
    x, y = stock.default_collate(samples)
    return x * np.random.rand(), y


def forever():
    while True:
        yield torch.randn(8, 4), torch.arange(8) % 2


KINDS = {
    "workers": lambda: DataLoader(Noisy(), 8, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(Curriculum(), 8, True, num_workers=2, persistent_workers=True),
    "shuffled by set_epoch": lambda: DataLoader(Reshuffled(), 8, num_workers=2),
    "dataset with a state_dict": lambda: DataLoader(Counted(), 8),
    "a loader's iterator": lambda: onward.limited(iter(DataLoader(Noisy(200), 8)), 4),
    "own generator": lambda: DataLoader(Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Noisy(), 8, sampler=stock.WeightedRandomSampler(range(1, 41), 40)),
    "bucketed": lambda: DataLoader(Noisy(), batch_sampler=Buckets()),
    "bucketed in workers": lambda: DataLoader(Noisy(), batch_sampler=Buckets(), num_workers=1),
    "endless sampler": lambda: DataLoader(Noisy(), 8, sampler=Endless()),
    "distributed sampler": lambda: DataLoader(Noisy(), 8, sampler=stock.DistributedSampler(Noisy(), 1, 0)),
    "collate": lambda: DataLoader(Noisy(), 8, shuffle=True, collate_fn=noisy_collate),
    "getitems": lambda: DataLoader(Bulk(), 8, shuffle=True),
    "set_epoch within a subset": lambda: DataLoader(stock.Subset(Curriculum(), range(32)), 8),
    "unbatched": lambda: DataLoader(list(DataLoader(Noisy(), 8, generator=torch.manual_seed(0))), None, True),
    "limited": lambda: onward.limited(DataLoader(Noisy(), 8, shuffle=True), 3),
    "iterable": lambda: DataLoader(Flow(), 8),
    "iterable with workers": lambda: DataLoader(SizedFlow(), 10, num_workers=2, persistent_workers=True),
    "subclass": lambda: Wrapped(Noisy(), 8, shuffle=True),
    "generator": lambda: onward.limited(forever(), 4),
    "generator function": lambda: onward.limited(forever, 4),
    "state_dict": Cursor,
    "state_dict, limited": lambda: onward.limited(Cursor(), 3),
    "state_dict, limited to its length": lambda: onward.limited(Cursor(), 5),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_is_exact(kind, tmp_path):
    assert_resumes_exactly(lambda: classifier("13 steps", data=KINDS[kind]), tmp_path, [2, 5, 8, 12])


def seen_by(data, until, run_dir=None, **options):
    batches = Notes()

    def review(model, batch, ctx):
        batches.append(batch)
        return Review(model.w + 0)

    walker(until, data, review=review, **options).fit(run_dir)
    return list(batches)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("generator", "unbatched")])
def test_no_batch_repeats_another(kind):
    assert len({batch[0].numpy().tobytes() for batch in seen_by(KINDS[kind], "12 steps")}) == 12


def test_each_epoch_is_a_new_order_of_all_samples():
    def orders(seed):
        return torch.cat(seen_by(DataLoader(range(30), 7, shuffle=True), "2 epochs", seed=seed)).view(2, 30).tolist()

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert orders(0) == [first, second] != orders(1)


def test_a_dataset_that_shuffles_itself_does_so_alike_in_every_worker():
    alone, shared = (seen_by(DataLoader(Reshuffled(), 8, num_workers=number), "1 epoch") for number in (0, 2))
    torch.testing.assert_close(alone, shared, rtol=0, atol=0)


def test_a_new_batch_size_goes_on_at_the_same_sample(run_dir):
    seen_by(DataLoader(range(32), 8), "3 steps", run_dir)
    batches = []
    trainer = walker("1 epoch", DataLoader(range(32), 2), review=lambda m, x, _: batches.append(x) or Review(m.w + 0))
    trainer.fit(run_dir, accept_changes=True)
    assert torch.cat(batches).tolist() == list(range(24, 32))


def test_persistent_workers_are_told_each_epoch():
    batches = seen_by(KINDS["persistent workers"], "3 epochs")
    means = torch.cat([x for x, _ in batches]).view(3, -1).mean(1) - Noisy().x.mean()
    assert means.tolist() == pytest.approx([0, 1, 2], abs=1e-5)


def test_the_number_of_workers_may_change(tmp_path):
    workers = iter([0, 2, 1, 0])

    def make():
        return classifier(data=DataLoader(Noisy(), 8, shuffle=True, num_workers=next(workers)))

    assert_resumes_exactly(make, tmp_path, [3, 9])


def test_workers_see_the_users_dataset_and_init_function():
    def tag(worker):
        stock.get_worker_info().dataset.x += 100

    assert seen_by(DataLoader(Noisy(), 40, num_workers=1, worker_init_fn=tag), "1 step")[0][0].min() > 90


def test_skipped_batches_are_not_loaded(run_dir):
    loaded = Notes()

    class Counting(Noisy):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    for until in ("8 steps", "2 epochs"):
        loaded.clear()
        classifier(until, data=DataLoader(Counting(), 8), validate=None).fit(run_dir)
    assert loaded == list(range(24, 40))


@pytest.mark.parametrize(("kind", "replayed"), [("iterable", True), ("state_dict", False), ("workers", False)])
def test_a_replay_is_announced(kind, replayed, run_dir):
    fit_with_crashes(lambda: classifier("1 epoch", data=KINDS[kind]), run_dir, [3])
    assert ("cannot seek: replaying 3 batches" in (run_dir / "log.txt").read_text()) == replayed


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.randn(9, 3, 2, 2).contiguous(memory_format=torch.channels_last), torch.arange(9)),
        stock.Subset(stock.Subset(TensorDataset(torch.randn(9, 2)), [8, 6, 4, 2, 0]), range(1, 5)),
        [(torch.randn(2), torch.tensor(index)) for index in range(5)],
        stock.Subset(TensorDataset(torch.randn(9, 2)), np.arange(5, dtype=np.uint8)),
        stock.Subset(TensorDataset(torch.randn(9, 2)), [-1, 3, -9]),
        stock.Subset(TensorDataset(torch.randn(2, 9).t()), torch.tensor([4, 0, 4])),
        [(torch.randn(2), index) for index in range(5)],
    ],
)
def test_the_fast_paths_give_the_batches_of_the_loader(dataset):
    loader = DataLoader(dataset, 4)
    for found, expected in zip(seen_by(loader, "1 epoch"), loader, strict=True):
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


class Files(stock.Dataset):
    def __init__(self, folder, names):
        self.paths = [f"{folder}/{name}.wav" for name in names]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.ones(())


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(stock.random_split(TensorDataset(torch.arange(40.0)), [30, 10])[0], 8, collate_fn=len),
        lambda: DataLoader(Files("data", torch.randperm(40)[:30].tolist()), 8),
        lambda: [torch.randn(3) for _ in range(4)],
    ],
)
def test_an_unseeded_split_is_refused_on_resuming(build, run_dir):
    seen_by(build(), "1 step", run_dir)
    with pytest.raises(onward.UsageError, match="not the data that it began with"):
        seen_by(build(), "2 steps", run_dir)


def holding(**columns):
    dataset = Files("data", range(40))
    vars(dataset).update(columns)
    return DataLoader(dataset, 8)


def test_no_kind_of_column_fails_a_run(run_dir):
    linked = {}
    linked["parent"] = linked
    loader = holding(
        masked=np.ma.masked_greater(np.arange(40.0), 4),
        ragged=pd.Series([[[1, 2], [3]]] * 40),
        nested=torch.nested.nested_tensor(list(torch.ones(40, 1))),
        linked=[linked] * 40,
    )
    assert len(seen_by(loader, "1 step", run_dir)) == 1


@pytest.mark.parametrize(
    "column",
    [
        lambda labels: pd.DataFrame({"name": "a", "label": labels}),
        lambda labels: pd.DataFrame({"name": "a", "label": labels}).to_records(),
        lambda labels: torch.tensor(labels, dtype=torch.uint16),
    ],
    ids=["table", "records", "uint16"],
)
def test_one_changed_label_is_refused_on_resuming(column, run_dir):
    seen_by(holding(labels=column([0] * 40)), "1 step", run_dir)
    with pytest.raises(onward.UsageError, match="not the data that it began with"):
        seen_by(holding(labels=column([0, 1] + [0] * 38)), "2 steps", run_dir)


def test_a_stream_of_16_bit_tokens_is_read():
    tokens = torch.arange(6).view(2, 3).to(torch.uint16)[:, 1:]
    assert seen_by(lambda: iter([tokens]), "1 step")[0].tolist() == [[1, 2], [4, 5]]


@pytest.mark.parametrize("other", [torch.arange(1.0, 9), torch.arange(2.0)], ids=["other", "shorter"])
def test_a_stream_that_has_changed_is_refused(other, run_dir):
    def stream(values):
        return lambda: iter(values.split(4))

    walker("1 step", stream(torch.arange(8.0))).fit(run_dir)
    with pytest.raises(onward.UsageError, match="differs from this one"):
        walker("2 steps", stream(other)).fit(run_dir)
    assert walker("2 steps", stream(torch.arange(8.0))).fit(run_dir).inexact == []


def test_a_generator_that_cannot_be_read_again_and_has_changed_is_not_exact(run_dir):
    seen_by(iter([torch.ones(1)] * 3), "1 step", run_dir)
    with pytest.warns(onward.OnwardWarning, match="does not begin this epoch as it did"):
        seen_by(iter([torch.zeros(1)] * 3), "2 steps", run_dir)


def test_data_that_has_only_moved_gets_no_warning(run_dir):
    seen_by(DataLoader(Files("old", range(30)), 8), "1 step", run_dir)
    assert len(seen_by(DataLoader(Files("new/place", range(30)), 8), "2 steps", run_dir)) == 1


def test_data_that_now_ends_before_the_saved_place(run_dir):
    seen_by([torch.ones(1)] * 5, "4 steps", run_dir)
    with pytest.raises(onward.UsageError, match="differs in its length"):
        seen_by([torch.ones(1)] * 2, "2 epochs", run_dir)
    with pytest.warns(onward.OnwardWarning, match="ends before the place"):
        assert walker("2 epochs", [torch.ones(1)] * 2).fit(run_dir, accept_changes=True).step == 6


@pytest.mark.parametrize("kind", ["state_dict", "bucketed"])
def test_a_validation_loader_with_a_memory_gives_the_same_pass_each_time(kind):
    often, once = (
        column(classifier("3 steps", validate=Validate(KINDS[kind], every=every)).fit(), "loss", "val")
        for every in ("1 step", "9 steps")
    )
    assert once == often[-1:]


def test_data_is_built_only_when_it_is_needed():
    def missing():
        raise FileNotFoundError

    assert walker("1 step", missing).evaluate(lambda: [torch.ones(1)]) == {"loss": 0}


@pytest.mark.parametrize(
    ("data", "message"),
    [(Noisy(), "wrap it in a DataLoader"), ("train.csv", "of type str"), (np.ones(3), "of type ndarray")],
)
def test_what_is_not_data_is_named(data, message):
    with pytest.raises(UsageError, match=message):
        walker("1 step", data).fit()


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    signal: object
    name: str


def test_nested_batches_reach_the_device_with_their_types():
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    batch = {
        "pair": Pair(torch.ones(1), [np.ones(2)[::-1], (frozen, np.ones(1, ">f4"))]),
        "record": Sample(defaultdict(list, a=torch.ones(1)), "name"),
        "custom": UserDict(a=torch.ones(1)),
        "packed": pack_sequence([torch.ones(2)]),
        "text": np.array(["a"]),
    }
    moved = move(batch, torch.device("meta"))
    assert {key: type(value) for key, value in moved.items()} == {key: type(value) for key, value in batch.items()}
    pair, record = moved["pair"], moved["record"]
    assert (type(pair.y), type(pair.y[1]), type(record.signal), record.name) == (list, tuple, defaultdict, "name")
    tensors = [pair.x, pair.y[0], *pair.y[1], record.signal["a"], moved["custom"]["a"], moved["packed"].data]
    assert all(tensor.is_meta for tensor in tensors)
    assert moved["packed"].batch_sizes.is_cpu and batch["custom"]["a"].is_cpu and batch["record"].signal["a"].is_cpu


def test_the_move_can_be_replaced():
    compute = Compute("cpu", move=lambda batch, device: (batch, str(device)))
    assert seen_by([[1, 2]], "1 step", compute=compute) == [([1, 2], "cpu")]


@pytest.mark.parametrize("device", ["cuda:99", "gpu", *["mps"] * (not torch.backends.mps.is_available())])
def test_an_absent_device_is_named(device, run_dir):
    with pytest.raises(UsageError, match=f"device '{device}' is not available.*cpu"):
        walker("1 step", compute=Compute(device)).fit(run_dir)
    assert not run_dir.exists()


def test_a_moved_or_copied_folder_resumes(tmp_path):
    classifier().fit(tmp_path / "unbroken")
    classifier("7 steps").fit(tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "déjà vu [1]")
    classifier().fit(moved)
    assert_same_run(tmp_path / "unbroken", moved)
    assert not any(path.is_symlink() for path in moved.rglob("*"))
