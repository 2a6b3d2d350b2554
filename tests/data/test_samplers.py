import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from onward import StratifiedBatches, UsageError
from tests.support import Noisy, assert_resumes_exactly, classifier


def test_every_sample_comes_once_and_every_batch_keeps_the_shares():
    draw = random.Random(0)
    for _ in range(200):
        labels = [name for name in "abcde"[: draw.randint(1, 5)] for _ in range(draw.choice([1, 2, 7, 30, 61]))]
        draw.shuffle(labels)
        size = draw.randint(1, 40)
        sampler = StratifiedBatches(labels, size)
        batches = list(sampler)
        assert sorted(index for batch in batches for index in batch) == list(range(len(labels)))
        assert len(batches) == len(sampler) == math.ceil(len(labels) / size)
        assert max(map(len, batches)) <= min(size, min(map(len, batches)) + 1)
        for batch in batches:
            found = Counter(labels[index] for index in batch)
            assert all(abs(found[name] - total / len(batches)) < 1 for name, total in Counter(labels).items())


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.array,
        torch.tensor,
        lambda y: list(torch.tensor(y)),
        lambda y: torch.eye(2)[y],
        lambda y: [{i} for i in y],
    ],
)
def test_ninety_to_ten_gives_nine_to_one_whatever_the_form_of_the_labels(form):
    labels = [0] * 90 + [1] * 10
    assert [sum(labels[index] for index in batch) for batch in StratifiedBatches(form(labels), 10)] == [1] * 10


def test_the_global_generator_decides_who_meets_whom_and_where():
    sampler = StratifiedBatches([0, 1] * 50, 10)
    first, second = list(sampler), list(sampler)
    torch.manual_seed(0)
    assert list(sampler) == first
    assert not {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}
    assert len({tuple(index % 2 for index in batch) for batch in first}) > 2


def test_a_stratified_run_resumes_exactly(tmp_path):
    def make():
        return classifier(data=DataLoader(Noisy(), batch_sampler=StratifiedBatches(Noisy().y, 8)))

    assert_resumes_exactly(make, tmp_path, [5, 12])


@pytest.mark.parametrize(
    ("labels", "size", "words"),
    [([], 2, "no labels"), ([0], 0, "batch_size"), ([math.nan], 1, "cannot take nan"), (3, 1, "for each sample")],
)
def test_mistakes(labels, size, words):
    with pytest.raises(UsageError, match=words):
        StratifiedBatches(labels, size)
