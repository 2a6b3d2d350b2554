"""Data that is empty, endless, or can be read only once."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import onward
from onward import (
    UsageError,
    Validate,
)
from onward.base import heartbeat
from onward.data import iterated
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    checkpoint_steps,
    classifier,
    column,
    processes,
    walker,
)

ONE = [torch.ones(1)]


def test_an_empty_loader_is_an_error():
    with pytest.raises(UsageError, match="train data is empty"):
        walker("5 steps", []).fit()
    with pytest.raises(UsageError, match="drop_last"):
        walker("5 steps", DataLoader(torch.ones(3), 4, drop_last=True)).fit()
    with pytest.raises(UsageError, match="val data is empty"):
        walker("5 steps", validate=Validate([])).fit()


def test_a_spent_generator_is_an_error():
    with pytest.raises(UsageError, match="no batch in epoch 2: a generator is spent"):
        walker("5 steps", (torch.ones(1) for _ in range(2))).fit()
    with pytest.raises(UsageError, match="val data is a generator"):
        walker("5 steps", validate=Validate(torch.ones(1) for _ in range(2))).fit()


def test_a_function_that_gives_an_iterator_is_called_for_each_pass(tmp_path):
    def make():
        first, second = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))

        def pairs():
            return (
                [torch.cat(fields) for fields in zip(*pair, strict=True)] for pair in zip(first, second, strict=True)
            )

        return classifier("2 epochs", data=pairs, validate=Validate(pairs))

    assert_resumes_exactly(make, tmp_path, [4, 13])
    assert make().fit(progress=False).step == 20


def test_a_limited_iterator_goes_on_from_epoch_to_epoch():
    data = onward.limited(lambda: map(torch.tensor, itertools.count(1.0)), 2)
    trainer = walker("2 epochs", data)
    trainer.fit(progress=False)
    assert trainer.model.w == -(1 + 2 + 3 + 4)


def test_the_smaller_of_two_limits_holds():
    assert len(list(onward.limited(onward.limited(ONE * 9, 2), 5))) == 2


def test_a_distributed_sampler_with_drop_last_loses_no_validation_sample():
    values = torch.arange(5.0)
    loader = DataLoader(values, 2, sampler=DistributedSampler(values, 2, 0, shuffle=False, drop_last=True))
    assert column(walker("1 step", validate=Validate(loader)).fit(progress=False), "loss", "val") == [-2]


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize(
    "make",
    [
        lambda: OwnLoader(ONE * 2, num_workers=1, persistent_workers=True),
        lambda: Wrapper(DataLoader(ONE * 2, num_workers=1, persistent_workers=True)),
        lambda: onward.limited(iter(DataLoader(ONE * 4, num_workers=1)), 2),
    ],
    ids=["subclass", "wrapper", "iterator"],
)
def test_workers_that_serve_several_epochs_are_there_for_the_second(make):
    assert walker("2 epochs", make()).fit(progress=False).step == 4


def test_endless_data_under_validation_by_epoch_is_pointed_out(capsys):
    walker("4 steps", lambda: itertools.repeat(torch.ones(1)), validate=Validate([torch.ones(1)])).fit()
    assert "if it never ends, give Validate an interval in steps" in capsys.readouterr().err


def test_a_limited_function_that_gives_an_iterator_validates():
    validate = Validate(onward.limited(lambda: map(torch.tensor, itertools.count(1.0)), 3))
    assert column(walker("2 epochs", validate=validate).fit(progress=False), "loss", "val") == [-4, -8]


def test_a_generator_that_is_under_way_is_not_replayed():
    trainer = walker("2 steps", (ONE[0] for _ in range(9)))
    trainer.fit()
    trainer.until = "4 steps"
    with pytest.raises(UsageError, match="an earlier fit has read from"):
        trainer.fit()


def slow_to_replay(folder, step):
    def batches():
        for number in itertools.count():
            if number == 3 and step > 900:  # beyond what the start's proof reads
                Path(folder, f"replaying-{os.environ.get('RANK', 0)}").touch()
            time.sleep(1 if number >= 3 and step > 900 else 0)
            yield torch.ones(1)

    iterated._REPORT_EVERY = 0
    walker(f"{step} steps", batches, log_every=1000).fit(folder / "run", progress=False)


@pytest.mark.parametrize("size", [1, 3])
def test_a_signal_ends_a_replay_at_once(size, tmp_path):
    assert processes.run_ranks(size, slow_to_replay, tmp_path, 100) == [0] * size
    with processes.ranks(size, slow_to_replay, tmp_path, 999) as jobs:
        processes.wait_until(lambda: len(list(tmp_path.glob("replaying-*"))) == size)
        for job in jobs:
            job.signal(signal.SIGTERM)
        assert [job.wait(60) for job in jobs] == [128 + signal.SIGTERM] * size
    log = (tmp_path / "run" / "log.txt").read_text()
    assert f"replayed 1 of {100 * size} batches" in log and "paused by SIGTERM: saved at step 100" in log
    assert checkpoint_steps(tmp_path / "run")[-1] == 100


def test_a_replay_is_progress_to_the_watchdog(run_dir):
    beats = []

    def batches():
        while True:
            beats.append(heartbeat.beats_of(threading.get_ident()))
            yield torch.ones(1)

    for until in ("5 steps", "6 steps"):
        beats.clear()
        walker(until, batches).fit(run_dir, progress=False)
    assert len(beats) == len(set(beats)) == 7
