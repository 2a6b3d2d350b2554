"""Loaders with persistent workers that the user's code iterates itself."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import onward
from tests.support import assert_same_run, walker

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Drawing(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(1) + random.random() + np.random.rand() + self.generator.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(1) for _ in range(4))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def persistent(dataset):
    return DataLoader(dataset, 2, num_workers=1, persistent_workers=True)


def validating(run_dir, epochs, kind):
    loader, notes = persistent(kind()), {"scores": []}
    with onward.Run(run_dir, {"notes": notes}, seed=0, progress=False) as run:
        for _ in run.epochs(epochs):
            list(run.steps(1))
            notes["scores"].append(float(sum(loader).sum() + torch.rand(())))
    return notes["scores"]


@pytest.mark.parametrize("kind", [Drawing, Stream])
def test_a_validation_in_a_loop_draws_anew_in_each_pass_and_alike_after_a_restart(kind, tmp_path):
    expected = validating(tmp_path / "unbroken", 3, kind)
    validating(tmp_path / "resumed", 1, kind)
    assert validating(tmp_path / "resumed", 3, kind) == expected and len(set(expected)) == 3


def test_a_trainer_resumes_on_a_wrapper_around_one(tmp_path):
    for name, limits in {"unbroken": [3], "resumed": [1, 3]}.items():
        for epochs in limits:
            walker(f"{epochs} epochs", Wrapper(persistent(Drawing())), seed=0, log_every=1).fit(tmp_path / name)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


class Processes(Drawing):
    def __getitem__(self, index):
        return index, os.getpid()


def test_the_batches_are_the_loaders_and_the_workers_last_as_long_as_the_run(run_dir):
    loader, stock, passes = persistent(Processes()), DataLoader.__iter__, []
    with onward.Run(run_dir, {"notes": {}}, progress=False) as run:
        for _ in run.epochs(2):
            assert len(iter(loader)) == 2
            passes.append([[column.tolist() for column in batch] for batch in loader])
    worker = passes[0][0][1][0]
    assert passes == 2 * [[[[0, 1], [worker] * 2], [[2, 3], [worker] * 2]]]
    assert worker not in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    assert DataLoader.__iter__ is stock


def test_a_pass_that_is_begun_in_a_run_can_be_read_on_after_it(run_dir):
    with onward.Run(run_dir, {"notes": {}}, progress=False) as run:
        for _ in run.epochs(1):
            batches = iter(DataLoader(range(9), num_workers=1, persistent_workers=True))
    assert list(map(int, batches)) == list(range(9))
