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
