"""File systems that refuse something, or are full."""

import errno
import os
import sys

import pytest

from tests.support import checkpoint_steps, processes, walker


def train_without_chmod(run_dir, code):
    def refuse(event, arguments):
        if event == "os.chmod":
            raise OSError(code, os.strerror(code))

    sys.addaudithook(refuse)
    walker("2 steps").fit(run_dir, progress=False)


@pytest.mark.parametrize("code", [errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS], ids=errno.errorcode.get)
def test_it_trains_where_chmod_is_refused(code, run_dir):
    assert processes.run(train_without_chmod, run_dir, code) == 0
    assert checkpoint_steps(run_dir) == [0, 2]


def resume_without_room(run_dir, leftovers):
    """No file can be opened for writing as long as one of the leftovers is there. The lock file needs no room."""

    def refuse(event, arguments):
        creates = event == "open" and arguments[2] & os.O_CREAT and not str(arguments[0]).endswith(".lock")
        if creates and any(map(os.path.exists, leftovers)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(refuse)
    walker("4 steps").fit(run_dir, progress=False)


def test_a_disk_that_is_full_of_the_runs_own_leftovers_is_cleared_first(run_dir):
    walker("2 steps").fit(run_dir)
    names = ["checkpoints/.partial-step-00000003/model", "checkpoints/.partial-old-7-step-00000001/model", ".partial-x"]
    leftovers = [run_dir / name for name in names]
    prediction = [run_dir / ".partial-out.csv", run_dir / ".partial-out.csv.lock"]
    for file in leftovers + prediction:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert processes.run(resume_without_room, run_dir, leftovers) == 0
    assert checkpoint_steps(run_dir)[-1] == 4
    assert sorted(run_dir.rglob(".partial-*")) == prediction
