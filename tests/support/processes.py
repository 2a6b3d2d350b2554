"""Real processes that start in milliseconds: each is forked from a server that has imported torch already."""

import gc
import multiprocessing
import os
import signal
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "filelock",
    "multiprocessing.popen_fork",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    "numpy.ctypeslib",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "onward.api",
    "onward.writers.tensorboard",
    "pytest",
    "pytorch_optimizer",
    "tqdm.auto",
]
_CONTEXT.set_forkserver_preload(PRELOADED)


def _main(function, arguments, output):
    import torch

    gc.freeze()  # a collection would copy every page of the server
    os.fsync = lambda _: None  # as in conftest.py
    os.setsid()  # a group of its own, with its loader workers, as a job has
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a job starts the same if the tests run under nohup,
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or in a shell's background
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if output is not None:
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    function(*arguments)


class Job:
    """Runs a module-level function in another process. `output` is a file for all that it prints.

    With `inherit` it is forked from the test's own process, so that it need not import transformers and the like again.
    """

    def __init__(self, function, *arguments, output=None, inherit=False):
        context = multiprocessing.get_context("fork") if inherit else _CONTEXT
        self._process = context.Process(target=_main, args=(function, arguments, output))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def wait(self, timeout=120):
        """The exit code, negative for a signal; None if it is still running."""
        self._process.join(timeout)
        return self._process.exitcode

    def signal(self, number, *, group=False):
        (os.killpg if group else os.kill)(self.pid, number)

    def kill(self):
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()

    def survivors(self):
        """The live processes of its group."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return found


def run(function, *arguments, **options):
    with Job(function, *arguments, **options) as job:
        return job.wait()


def folder_left_by(function):
    """A fixture for all tests of a file: the folder that `function` was given, in another process."""

    @pytest.fixture(scope="module")
    def left(tmp_path_factory):
        folder = tmp_path_factory.mktemp(function.__name__)
        with Job(function, folder) as job:
            assert job.wait(600) == 0
        return folder

    return left


def wait_until(condition, timeout=120):
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        assert waited < timeout, "waited in vain"
        time.sleep(min(0.002 + waited / 100, 0.02))


def _as_rank(rank, size, port, function, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    function(*arguments)


@contextmanager
def ranks(size, function, *arguments, output=None, **options):
    """A job for each rank, on loopback. `output` is a folder for what each prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Job(
                    _as_rank, rank, size, port, function, arguments, output=output and output / f"{rank}.txt", **options
                )
            )
            for rank in range(size)
        ]


def run_ranks(size, function, *arguments, **options):
    with ranks(size, function, *arguments, **options) as jobs:
        return [job.wait() for job in jobs]
