import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import onward
from onward import UsageError, mixed, packed
from tests.support import walker

datasets = pytest.importorskip("datasets")


def by_hand(documents, length, separator=None):
    """Each window as a list of (token, position)."""
    tail = [] if separator is None else [separator]
    tokens = [(int(token), place == 0) for each in documents for place, token in enumerate([*each, *tail])]
    windows = []
    for start in range(0, len(tokens) - length + 1, length):
        window = []
        for token, begins in tokens[start : start + length]:
            window.append((token, 0 if begins or not window else window[-1][1] + 1))
        windows.append(window)
    return windows


def listed(windows):
    assert all(field.dtype == torch.int64 for field in windows[0].values())
    return [list(zip(each["input_ids"].tolist(), each["position_ids"].tolist(), strict=True)) for each in windows]


def random_documents(draw, count=30):
    lengths = [draw.choice([0, 0, 1, 2, 7, 8, 9, 40]) for _ in range(count)]
    return [[draw.randrange(1, 60_000) for _ in range(length)] for length in [*lengths[:-1], 0, 20, 0]]


def arrow(documents, kind=None):
    features = kind and datasets.Features({"input_ids": kind})
    return datasets.Dataset.from_dict({"input_ids": documents}, features)


def on_disk(dataset, folder):
    dataset.save_to_disk(str(folder / "arrow"), num_shards=3)
    return datasets.load_from_disk(str(folder / "arrow"))


def memory_map(tokens, path):
    np.asarray(tokens, np.uint16).tofile(path)
    return np.memmap(path, np.uint16, "r", shape=np.shape(tokens))


@pytest.mark.parametrize("seed", range(30))
def test_windows_are_those_of_a_hand_written_loop(seed):
    draw = random.Random(seed)
    documents, length, separator = random_documents(draw), draw.choice([1, 2, 8, 19]), draw.choice([None, 0, 70_000])
    assert listed(packed(documents, length, separator=separator)) == by_hand(documents, length, separator)


KINDS = {
    "tensors": lambda documents, _: [torch.tensor(each) for each in documents],
    "dicts": lambda documents, _: [{"id": "x", "input_ids": np.array(each, ">u2")} for each in documents],
    "objects": lambda documents, _: np.array([np.array(each) for each in documents], object),
    "arrow": lambda documents, _: arrow(documents).add_column("id", range(len(documents))).with_format("torch"),
    "another name": lambda documents, _: arrow(documents).rename_column("input_ids", "tokens"),
    "large lists": lambda documents, _: arrow(documents, datasets.LargeList(datasets.Value("uint16"))),
    "files": lambda documents, folder: on_disk(arrow(documents), folder),
    "a slice": lambda documents, _: arrow([[5], *documents, None]).select(range(1, len(documents) + 1)),
    "selected": lambda documents, _: arrow([None, *documents[::-1]]).select(range(len(documents), 0, -1)),
    "transformed": lambda documents, _: arrow([[0, *each] for each in documents]).with_transform(
        lambda rows: {"input_ids": [each[1:] for each in rows["input_ids"]]}
    ),
    "a column": lambda documents, _: arrow(documents)["input_ids"],
    "subset": lambda documents, _: Subset(arrow(documents[::-1]), range(-1, -len(documents) - 1, -1)),
    "concatenated": lambda documents, _: ConcatDataset([arrow(documents[:9]), [], documents[9:]]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_documents(kind, tmp_path):
    documents = random_documents(random.Random(kind))
    assert listed(packed(KINDS[kind](documents, tmp_path), 8, separator=0)) == by_hand(documents, 8, 0)


def test_documents_of_one_length(tmp_path):
    rows = np.arange(1, 61).reshape(10, 6).tolist()
    fixed = arrow([[0] * 6, *rows], datasets.List(datasets.Value("int32"), 6)).select(range(1, 11))
    for documents in (memory_map(rows, tmp_path / "rows"), torch.tensor(rows), fixed):
        assert listed(packed(documents, 8, separator=0)) == by_hand(rows, 8, 0)
    assert listed(packed([b"ab", b"", b"cde"], 2)) == by_hand([b"ab", b"cde"], 2)


@pytest.mark.parametrize("seed", range(5))
def test_a_flat_memory_map_is_joined_already(seed, tmp_path):
    documents = random_documents(random.Random(seed))
    flat = memory_map([token for each in documents for token in [*each, 0]], tmp_path / "train.bin")
    assert listed(packed(flat, 8, separator=0)) == by_hand(documents, 8, 0)
    assert listed(packed(flat, 8)) == by_hand([flat], 8)


def test_lengths_are_found_without_the_tokens(tmp_path, monkeypatch):
    table = arrow(random_documents(random.Random(0))).shuffle(seed=0)
    expected = by_hand(table["input_ids"], 8)
    monkeypatch.delattr(datasets.Dataset, "_getitem")
    assert listed(packed(table, 8)) == expected
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**40)
    assert len(packed(np.memmap(tmp_path / "sparse", np.uint16, "r"), 1024, separator=0)) == 2**29


def test_a_spawned_worker_gets_neither_the_index_nor_the_tokens_by_value(tmp_path):
    windows = packed(on_disk(arrow([[number, 1, 2] for number in range(20_000)]), tmp_path), 8)
    sent = ForkingPickler.dumps(windows)
    assert len(sent) < 10_000
    for each in (windows, pickle.loads(sent)):
        assert each[-1]["input_ids"].tolist() == [1, 2, 19_998, 1, 2, 19_999, 1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_it_nests_with_a_mix_both_ways(seed):
    draw = random.Random(seed)
    first, second = random_documents(draw), random_documents(draw)
    weights = [(0, {"a": 1, "b": 2}), (30, {"a": 1, "b": 0})]
    expected = by_hand(mixed({"a": first, "b": second}, weights, size=99, seed=seed), 8, 0)
    inner = mixed({"a": arrow(first), "b": second}, weights, size=99, seed=seed)
    assert listed(packed(inner, 8, separator=0)) == expected
    outer = mixed({"inner": inner}, {"inner": 1}, size=50)
    assert listed(packed(outer, 8)) == by_hand([each["input_ids"] if type(each) is dict else each for each in outer], 8)
    windows = mixed({"a": packed(first, 8), "b": packed(second, 8)}, weights, size=99, seed=seed)
    assert listed(windows) == list(
        mixed({"a": by_hand(first, 8), "b": by_hand(second, 8)}, weights, size=99, seed=seed)
    )


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (list, "dataset of documents is empty"),
        (lambda: [[], [1]], "1 tokens in all, too few for one window of 2"),
        (lambda: [[1, 2], "some text"], "document 1 is text; tokenize it first"),
        (lambda: [1, 2, 3], "document 0 is of type int"),
        (lambda: [[0.5, 1.5]], "document 0 is made of values such as 0.5"),
        (lambda: np.ones(9), "integer tokens"),
        (lambda: [torch.ones(1, 5).long()], r"an array of the shape \(1, 5\)"),
        (lambda: [{"a": [1], "b": [2]}], r"the fields \(a, b\); name the one with the tokens 'input_ids'"),
        (lambda: datasets.Dataset.from_dict({"text": ["a"]}), "column 'text' is of type .*string; tokenize it first"),
        (lambda: arrow([[1, 2], None]), "document 1 is None"),
        (lambda: datasets.DatasetDict(train=arrow([[1, 2]])), r"choose one of its parts \(train\)"),
        (lambda: arrow([[1, 2]]).to_iterable_dataset(), "must be a map-style dataset"),
        (lambda: mixed({"a": [[1, 2]]}, {"a": 1}, size=1e12), "pack each source, and mix the packed ones"),
    ],
)
def test_bad_documents(documents, message):
    with pytest.raises(UsageError, match=message):
        packed(documents(), 2)


def test_other_bad_input():
    with pytest.raises(UsageError, match="length must be a whole number of at least 1"):
        packed([[1]], 0)
    with pytest.raises(UsageError, match="separator must be a whole number"):
        packed([[1]], 1, separator="<eos>")
    documents = [[1, 2], [3, 4]]
    windows = packed(documents, 2)
    documents[1].append(5)
    with pytest.raises(UsageError, match="document 1 had 2 tokens and now has 3"):
        windows[1]


def test_a_resume_notices_other_documents_and_other_windows(run_dir):
    def fit(steps, documents, length=2, weight=1):
        windows = packed(mixed({"a": documents, "b": [[9]]}, {"a": weight, "b": 1}, size=20), length)
        loader = DataLoader(windows, collate_fn=lambda batch: batch[0]["input_ids"])
        walker(f"{steps} steps", loader, seed=0).fit(run_dir, progress=False)

    fit(1, [[1, 2], [3]])
    fit(2, arrow([[1, 2], [3]]))
    with pytest.raises(UsageError, match=r"train\.packed\.window was 2 and is now 3"):
        fit(3, [[1, 2], [3]], length=3)
    with pytest.raises(UsageError, match=r"train\.packed\.mixed\.weights was"):
        fit(3, [[1, 2], [3]], weight=2)
    with pytest.raises(onward.UsageError, match="Packed differs in its fingerprint"):
        fit(3, [[1, 2], [4]])


def test_a_resume_notices_other_rows_in_an_arrow_source(run_dir):
    def fit(steps, values):
        mix = mixed({"a": datasets.Dataset.from_dict({"x": values})}, {"a": 1}, size=9)
        walker(f"{steps} steps", DataLoader(mix, collate_fn=lambda rows: torch.tensor(rows[0]["x"]))).fit(run_dir)

    fit(1, [1, 2])
    fit(2, [1, 2])
    with pytest.raises(onward.UsageError, match="differs in its source 'a'"):
        fit(3, [1, 3])
