"""`Result.history` costs nothing until it is read, and is a plain list then."""

import copy
import dataclasses
import errno
import gc
import json
import os
import pickle
import shutil
import tempfile
import tracemalloc

import pytest

from onward import Hook, Result
from tests.support import lines, processes, walker


def lengthen(run_dir, count):
    """Finishes a run, and gives it as many more lines as a long one has."""
    walker("2 steps").fit(run_dir)
    line = json.dumps({"step": 2, "epoch": 1, "split": "train", "loss": 0.123456789, "lr": 0.001, "grad_norm": 0.5})
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.write(f"{line}\n" * count)


def test_a_long_log_is_not_loaded_until_it_is_read(run_dir):
    lengthen(run_dir, 200_000)
    size = (run_dir / "metrics.jsonl").stat().st_size
    tracemalloc.start()
    try:
        result = walker("2 steps").fit(run_dir)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4
    shutil.rmtree(run_dir)
    assert len(result.history) == 200_002


@pytest.mark.parametrize("count", [0, 20_000])
def test_it_stays_as_it_was_when_the_run_goes_on(count, run_dir):
    lengthen(run_dir, count)
    expected, result = lines(run_dir), walker("2 steps").fit(run_dir)
    walker("4 steps").fit(run_dir)
    assert result.history == expected != lines(run_dir)


@pytest.mark.parametrize(
    "through",
    [
        lambda result: result,
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda result: pickle.loads(pickle.dumps(result)),
    ],
)
def test_an_unread_result_can_be_copied_and_pickled(through, run_dir):
    lengthen(run_dir, 20_000)
    result = through(walker("2 steps").fit(run_dir))
    assert result == Result(2, 1, "reached 2 steps", None, None)
    assert result.history == lines(run_dir) and result.history is result.history


@pytest.mark.parametrize("count", [0, 20_000])
def test_a_hook_can_keep_an_unread_result_in_its_state(count, run_dir, tmp_path):
    class Keeper(Hook):
        def __init__(self, result=None):
            self.result = result

        def state_dict(self):
            return {"result": self.result}

        def load_state_dict(self, state):
            self.result = state["result"]

    lengthen(run_dir, count)
    earlier, resumed = walker("2 steps").fit(run_dir), Keeper()
    walker("1 step", hooks=[Keeper(earlier)]).fit(tmp_path / "later")
    walker("2 steps", hooks=[resumed]).fit(tmp_path / "later")
    assert resumed.result == earlier and resumed.result.history == lines(run_dir)


def test_no_file_stays_open_once_it_is_read_or_dropped(run_dir):
    lengthen(run_dir, 20_000)
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    read, dropped = (walker("2 steps").fit(run_dir) for _ in range(2))
    short = [walker("1 step").fit() for _ in range(3)]
    assert len(read.history) == 20_002
    del dropped
    assert len(os.listdir("/dev/fd")) == before
    assert [len(each.history) for each in short] == [1, 1, 1]


@pytest.mark.parametrize("room", [None, 1_500_000], ids=["no file", "it fills up"])
def test_without_room_for_a_temporary_file_it_stays_in_memory(room, run_dir, monkeypatch):
    class Cramped:
        def __init__(self, **options):
            if room is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.file = (run_dir.parent / "cramped").open("w+b", **options)

        def write(self, content):
            return self.file.write(content[: room - self.file.tell()])

        def __getattr__(self, name):
            return getattr(self.file, name)

    lengthen(run_dir, 40_000)
    monkeypatch.setattr(tempfile, "TemporaryFile", Cramped)
    assert walker("2 steps").fit(run_dir).history == lines(run_dir)


def read_on_each_process(run_dir):
    assert walker("2 steps").fit(run_dir).history == lines(run_dir)


def test_each_process_has_all_of_a_long_log(run_dir):
    assert processes.run_ranks(2, read_on_each_process, run_dir) == [0, 0]
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "epoch": 2, "split": "train", "loss": 0.5}\n' * 40_000)
    assert processes.run_ranks(2, read_on_each_process, run_dir) == [0, 0]
