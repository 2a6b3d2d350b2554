"""Nothing that happens to standard output or error ends or spoils a run."""

import os
import sys
import warnings
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import onward
from onward.cli.main import main
from tests.support import Noisy, classifier, lines, processes, walker


def talkative() -> onward.Trainer:
    """It earns a warning, and forks a loader worker afterwards."""
    data = DataLoader(Noisy(), 8, num_workers=1)
    return classifier("2 steps", data=data, objective={"schedule": onward.Linear("1 h")})


def break_pipe(descriptor):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, descriptor)


def fill_disk(descriptor):
    os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)


def close_stream(descriptor):
    {1: sys.stdout, 2: sys.stderr}[descriptor].close()


def start_without(descriptor):
    """As Python finds it after `>&-`."""
    os.close(descriptor)
    setattr(sys, {1: "stdout", 2: "stderr"}[descriptor], None)


def train_after(trouble, descriptor, command_line, run_dir):
    warnings.simplefilter("default")
    sys.stdout, sys.stderr = (os.fdopen(number, "w", closefd=False) for number in (1, 2))
    print("still in the buffer")
    trouble(descriptor)
    if command_line:
        assert main(["train", f"{__name__}:talkative", "--run-dir", str(run_dir)]) == 0
    else:
        talkative().fit(run_dir)
    for stream in (sys.stdout, sys.stderr):  # Python's own last flush, whose failure is the exit status 120
        if stream is not None and not stream.closed:
            stream.flush()


@pytest.mark.parametrize("command_line", [False, True], ids=["script", "command line"])
@pytest.mark.parametrize("descriptor", [1, 2], ids=["stdout", "stderr"])
@pytest.mark.parametrize("trouble", [break_pipe, fill_disk, close_stream, start_without])
def test_a_run_goes_on_without_its_console(trouble, descriptor, command_line, run_dir, tmp_path):
    assert processes.run(train_after, trouble, descriptor, command_line, run_dir, output=tmp_path / "output") == 0
    assert lines(run_dir)[-1]["step"] == 2
    assert "warning: this run is not exact" in (run_dir / "log.txt").read_text()


def train_with_a_library_that_prints(run_dir):
    class Library(onward.Hook):
        def after_step(self, trainer):
            for descriptor in (1, 2):
                os.write(descriptor, b"a C library says this\n")

    for descriptor in (0, 1, 2):
        os.close(descriptor)
    walker("2 steps", hooks=[Library()]).fit(run_dir, progress=False)


def test_no_file_of_the_run_takes_the_place_of_a_closed_descriptor(run_dir):
    assert processes.run(train_with_a_library_that_prints, run_dir) == 0
    assert not [file for file in run_dir.rglob("*") if file.is_file() and b"a C library" in file.read_bytes()]


def train_onto_a_full_disk(run_dir):
    sys.stderr = os.fdopen(2, "w", closefd=False)
    fill_disk(2)
    walker("2 steps").fit(run_dir)
    sys.stderr.flush()
    assert Path("/proc/self/fd/2").readlink() == Path("/dev/full")


def test_a_console_on_a_full_disk_is_kept_for_when_there_is_room_again(run_dir):
    assert processes.run(train_onto_a_full_disk, run_dir) == 0
