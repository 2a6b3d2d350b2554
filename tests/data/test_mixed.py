import itertools
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import onward
from onward import UsageError, mixed
from tests.support import assert_resumes_exactly, walker


class Named:
    """Its samples say where they are from."""

    def __init__(self, name, length):
        self.name, self.length = name, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int and 0 <= index < self.length
        return self.name, index


def sources_of(**lengths):
    return {name: Named(name, length) for name, length in lengths.items()}


def everything(mix, start=0, stop=None):
    return mix.__getitems__(range(start, len(mix) if stop is None else stop))


def random_case(seed):
    draw = random.Random(seed)
    names = [f"s{number}" for number in range(draw.choice([1, 2, 3, 5, 12, 60]))]
    sources = {name: Named(name, draw.choice([1, 2, 3, 17, 64, 1000, 10**10])) for name in names}
    weights = {name: draw.choice([draw.random(), draw.random() ** 8, draw.randint(0, 9)]) for name in names}
    weights[names[0]] += 0.01
    return draw, sources, weights


@pytest.mark.parametrize("seed", range(20))
def test_every_beginning_and_every_stretch_has_the_shares(seed):
    _, sources, weights = random_case(seed)
    names = np.array([name for name, _ in everything(mixed(sources, weights, size=5000, seed=seed))])
    for name, weight in weights.items():
        share, counts = weight / sum(weights.values()), np.cumsum(names == name)
        assert np.abs(counts - share * np.arange(1, 5001)).max() < 2
        assert np.abs((counts[1000:] - counts[:-1000]) / 1000 - share).max() < 0.004
        assert weight or not counts[-1]


@pytest.mark.parametrize("seed", range(10))
def test_whole_shares_are_met_exactly_even_over_a_trillion(seed):
    draw = random.Random(seed)
    weights = {f"s{number}": draw.randint(1, 999) for number in range(draw.randint(2, 9))}
    total = sum(weights.values())
    small = mixed(sources_of(**dict.fromkeys(weights, 7)), weights, size=total)
    assert Counter(name for name, _ in everything(small)) == weights
    # A source whose length is its share gives each sample once between two multiples of the total, however late.
    late = 10**12 // total * total
    mix = mixed(sources_of(**weights), weights, size=late + total)
    assert sorted(everything(mix, late)) == [(name, index) for name in weights for index in range(weights[name])]


@pytest.mark.parametrize("seed", range(20))
def test_a_source_gives_all_before_it_repeats_also_across_changes_of_weights(seed):
    draw, sources, weights = random_case(seed)
    later = {name: draw.random() for name in sources}
    change = draw.randrange(1, 3000)
    samples = everything(mixed(sources, [(0, weights), (change, later), (3000, weights)], size=4000, seed=seed))
    assert samples[:change] == everything(
        mixed(sources, weights, size=draw.randrange(change, 10**12), seed=seed), 0, change
    )
    for name, source in sources.items():
        given = [index for own, index in samples if own == name]
        passes = [tuple(given[start : start + len(source)]) for start in range(0, len(given), len(source))]
        assert all(len(set(each)) == len(each) for each in passes)
        assert len(source) < 17 or len(set(passes)) == len(passes)
        in_between = sum(own == name for own, _ in samples[change:3000])
        assert abs(in_between - (3000 - change) * later[name] / sum(later.values())) < 2


@pytest.mark.parametrize("seed", range(10))
def test_a_sample_depends_on_its_position_alone(seed):
    draw, sources, weights = random_case(seed)
    start = draw.choice([0, 16_300, 10**12, 2**62])
    plan = [(0, weights), (start + 100, dict.fromkeys(sources, 1))]
    mix = mixed(sources, plan, size=start + 20_000, seed=seed)
    turned = mixed(dict(reversed(sources.items())), plan, size=start + 200, seed=seed)
    singly = [turned[position] for position in range(start, start + 200)]
    assert everything(mix, start, start + 200) == singly
    order = draw.sample(range(200), 50)
    assert mix.__getitems__([start + each for each in order]) == [singly[each] for each in order]
    assert everything(mix, start + 16_380, start + 16_390) == [mix[start + each] for each in range(16_380, 16_390)]
    assert turned[-1] == turned[np.int64(start + 199)] == singly[-1]
    with pytest.raises(IndexError):
        turned.__getitems__([start + 199, start + 200])


def test_the_shuffle_is_even():
    """By the chi-square test, each bound being far in the tail: of whole orders, of places, and of neighbours."""

    def chi_square(counts, cells):
        expected = sum(counts.values()) / cells
        return sum((count - expected) ** 2 for count in counts.values()) / expected + (cells - len(counts)) * expected

    def orders(length, passes):
        return np.array(everything(mixed({"a": range(length)}, {"a": 1}, size=length * passes))).reshape(passes, -1)

    assert chi_square(Counter(map(tuple, orders(4, 2400))), 24) < 60
    thirty = orders(30, 3000)
    assert chi_square(Counter(zip(itertools.cycle(range(30)), thirty.flat)), 900) < 1050
    assert chi_square(Counter(zip(thirty[:, :-1].flat, thirty[:, 1:].flat, strict=True)), 870) < 1050
    large = np.array(everything(mixed({"a": range(10**9)}, {"a": 1}, size=50_000)))
    for digits in (large // 10**8, large % 10):
        assert chi_square(Counter(itertools.pairwise(digits)), 100) < 160


def test_the_order_is_fixed_by_the_seed_and_the_shares_for_good():
    """Runs on disk depend on these very numbers."""
    sources = sources_of(a=1000, b=1000, c=10**10)
    mix = mixed(sources, {"a": 0.1, "b": 0.2, "c": 0.3}, size=1e12)
    assert everything(mix, 10**11, 10**11 + 4) == [("b", 765), ("c", 1093491332), ("b", 712), ("c", 163059970)]
    same = mixed(sources, {"a": 1, "b": np.float32(2), "c": Fraction(3)}, size=600)
    assert everything(same) == everything(mix, 0, 600)
    assert len(set(everything(same)) & set(everything(mixed(sources, {"a": 1, "b": 2, "c": 3}, size=600, seed=1)))) < 99


def test_sources_that_fetch_batches_are_asked_for_batches():
    datasets = pytest.importorskip("datasets")
    sources = {"arrow": datasets.Dataset.from_dict({"x": range(9)}), "list": [{"x": -1}, {"x": -2}]}
    inner = mixed(sources, {"arrow": 2, "list": 1}, size=30)
    mix = mixed({"inner": inner, "other": [{"x": 99}]}, {"inner": 3, "other": 1}, size=40)
    assert torch.cat([batch["x"] for batch in DataLoader(mix, 7)]).tolist() == [sample["x"] for sample in mix]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sources": {"a": [1], "b": []}}, "source 'b' is empty"),
        ({"sources": {"a": [1], "b": Stream()}}, "source 'b' is of type Stream, but it must be a map-style"),
        ({"sources": {"a": [1], "b": DataLoader([1])}}, "source 'b' is of type DataLoader"),
        ({"sources": {"a": [1], "b": "data.txt"}}, "source 'b' is of type str"),
        ({"sources": {"a": [1], "b": {"train": [1]}}}, r"choose one of its parts \(train\)"),
        ({"sources": [[1], [2]]}, "as a dict"),
        ({"weights": {"a": 1, "b": -1}}, "weight of 'b' must be a number of at least 0, not -1"),
        ({"weights": {"a": 1, "b": float("nan")}}, "weight of 'b'"),
        ({"weights": {"a": 1, "b": "1"}}, "weight of 'b'"),
        ({"weights": {"a": 0, "b": 0}}, "are all 0"),
        ({"weights": {"a": 1}}, "source 'b' has no weight"),
        ({"weights": {"a": 1, "bb": 1}}, "'bb' is not among its sources .* did you mean 'b'"),
        ({"weights": [0.5, 0.5]}, "must be a dict"),
        ({"weights": [(5, {"a": 1, "b": 1})]}, r"begin the list with \(0, weights\)"),
        ({"weights": [(0, {"a": 1, "b": 1})] * 2}, "position 0 after 0"),
        ({"weights": [(0, {"a": 1, "b": 1}), (5, {"a": 1})]}, "'b' has no weight from position 5"),
        ({"size": 0}, "size must be a whole number"),
        ({"size": 2.5}, "size must be a whole number"),
        ({"size": 1e30}, "no dataset can be longer"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(UsageError, match=message):
        mixed(**{"sources": {"a": [1], "b": [2]}, "weights": {"a": 1, "b": 1}, "size": 4} | changes)


def on_mix(until="4 steps", *, b=(1.0, 2.0, 3.0), weights=None, size=10**12, seed=0, loader=None):
    sources = {"a": torch.arange(50.0), "b": torch.tensor(b)}
    mix = mixed(sources, weights or {"a": 1, "b": 1}, size=size, seed=seed)
    return walker(until, loader(mix) if loader else DataLoader(mix, 4), seed=0)


@pytest.mark.parametrize(
    "loader",
    [
        lambda mix: DataLoader(mix, 4),
        lambda mix: DataLoader(mix, None, collate_fn=torch.as_tensor),
        lambda mix: DataLoader(mix, 4, sampler=DistributedSampler(mix, 1, 0, shuffle=False)),
    ],
)
def test_a_run_on_a_trillion_samples_resumes(loader, tmp_path):
    assert_resumes_exactly(lambda: on_mix(loader=loader), tmp_path, [1, 3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"a": 3, "b": 1}}, "train.mixed.weights was {'a': '1/2', 'b': '1/2'} and is now {'a': '3/4'"),
        ({"weights": [(0, {"a": 1, "b": 1}), (99, {"a": 1, "b": 0})]}, "weights from 99 was None"),
        ({"b": (1.0, 2.0)}, "train.mixed.b.length was 3 and is now 2"),
        ({"seed": 1}, "train.mixed.seed"),
        ({"size": 99}, "train.mixed.size"),
    ],
)
def test_a_resume_refuses_another_mix(changes, message, run_dir):
    on_mix().fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=message):
        on_mix("6 steps", **changes).fit(run_dir, progress=False)


def test_a_resume_names_the_source_with_other_content(run_dir):
    on_mix().fit(run_dir, progress=False)
    on_mix("5 steps", weights={"a": 5, "b": 5}).fit(run_dir, progress=False)
    with pytest.raises(onward.UsageError, match=r"differs in its source 'b'\)"):
        on_mix("6 steps", b=(1.0, 2.0, 4.0)).fit(run_dir, progress=False)


def test_a_source_that_is_added_on_the_way_gives_the_run_that_was_planned_so(run_dir):
    def planned(until):
        sources = {"0": [-7.0], "a": torch.arange(50.0), "b": torch.tensor([1.0, 2.0, 3.0])}
        plan = [(0, {"0": 0, "a": 1, "b": 1}), (18, {"0": 1, "a": 1, "b": 1})]
        return walker(until, DataLoader(mixed(sources, plan, size=10**12), 4, collate_fn=torch.tensor), seed=0)

    on_mix(loader=lambda mix: DataLoader(mix, 4, collate_fn=torch.tensor)).fit(run_dir, progress=False)
    changed = planned("8 steps").fit(run_dir, accept_changes=True, progress=False)
    assert changed.history == planned("8 steps").fit(progress=False).history


def test_a_loader_that_shuffles_a_mix_is_refused_where_that_does_harm():
    def shuffling(mix):
        return DataLoader(mix, 4, shuffle=True, collate_fn=torch.tensor)

    on_mix(size=99, loader=shuffling).fit(progress=False)
    with pytest.raises(UsageError, match="leave out shuffle=True"):
        on_mix(loader=shuffling).fit(progress=False)
    with pytest.raises(UsageError, match="weights would not change at their positions"):
        on_mix(size=99, weights=[(0, {"a": 1, "b": 1}), (9, {"a": 1, "b": 0})], loader=shuffling).fit(progress=False)


def test_a_source_is_told_the_epoch():
    class ByEpoch(list):
        def set_epoch(self, epoch):
            self[0] = float(epoch)

    result = walker("3 epochs", DataLoader(onward.mixed({"a": ByEpoch([9.0])}, {"a": 1}, size=1)))
    result.fit(progress=False)
    assert result.model.w.item() == -3
