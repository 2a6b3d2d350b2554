"""The processes of one attempt: starts them, passes signals on, and sees that none is left."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from onward.base.errors import Cause
from onward.compute.distributed.launch import usable_cores
from onward.compute.signals import PAUSE_SIGNALS
from onward.resilience.attempt import REQUEUE_FILE, VARIABLE, Ending, Slot, ending_of, supervised

POLL = 0.05  # seconds
_TO_FOLLOW = 3.0  # seconds for the others to notice that one process has ended, and to leave their evidence
_TO_EXPLAIN = 30.0
_TO_FINISH = 600.0  # for those that are ending in good order; the first may have a checkpoint to upload
# A later one may follow from an earlier.
_BY_WEIGHT = (Cause.PAUSE, Cause.REFUSAL, Cause.STORAGE, Cause.FAILURE, Cause.HANG, Cause.KILL, Cause.LOST_PROCESS)


class Outcome(NamedTuple):
    """How an attempt has ended. `status` is what a single process would exit with, and `step` None in start-up."""

    status: int
    ending: Ending
    step: int | None


class Child:
    """One rank. It has a session of its own, so that it hears Ctrl-C once, and one call ends all that it started."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], descriptor: int, slot: Slot) -> None:
        self.slot = slot
        self._process = subprocess.Popen(command, env=environment, pass_fds=[descriptor], start_new_session=True)
        self.status: int | None = None
        self.stopped = 0.0  # seconds
        self._is_stopped = False

    def poll(self) -> None:
        """Only this waits for the process, so its number is no other's while `status` is None."""
        if self.status is not None:
            return
        found, how = os.waitpid(self._process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if found and (os.WIFEXITED(how) or os.WIFSIGNALED(how)):
            self.signal_group(signal.SIGKILL)  # loader workers, and whatever else it has left
            self.status = self._process.returncode = os.waitstatus_to_exitcode(how)
        if found:
            self._is_stopped = os.WIFSTOPPED(how)
        self.stopped = self.stopped + POLL if self._is_stopped else 0.0

    def signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self._process.pid, number)

    def signal_group(self, number: int) -> None:
        if self.status is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        while self.status is None:
            time.sleep(0.01)
            self.poll()

    def outcome(self) -> Outcome:
        status, ending = self.status or 0, self.slot.ending
        if status < 0:
            name, status = signal.strsignal(-status) or "a signal", 128 - status
            cause = (
                Cause.PAUSE
                if status - 128 in PAUSE_SIGNALS
                else Cause.KILL
                if status - 128 == signal.SIGKILL
                else Cause.FAILURE
            )
            ending = ending or Ending(cause, f"signal {status - 128}: {name}", orderly=False)
        return Outcome(status, ending or Ending(Cause.FAILURE, f"exit status {status}"), self.slot.step)


class Ranks:
    """Runs a command as one process, or as several on this machine.

    Args:
        descriptor: Of a file that has room for a `Slot` for each.
    """

    def __init__(self, command: Sequence[str], size: int, descriptor: int) -> None:
        self._command, self._size, self._descriptor = command, size, descriptor
        self._slots = [Slot(descriptor, rank) for rank in range(size)]
        self._began = time.monotonic()
        self.children: list[Child] = []

    @contextmanager
    def started(self, after: str | None) -> Iterator[None]:
        """`after` is why the attempt before has ended."""
        with ExitStack() as stack:
            common = {name: value for name, value in os.environ.items() if name != REQUEUE_FILE}
            if self._size > 1:
                common = _defaults(self._size) | common | stack.enter_context(_rendezvous(self._size))
            self.children = []
            for rank, slot in enumerate(self._slots):
                slot.clear()
                link = [os.getpid(), self._descriptor, rank, after, self._began]
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if self._size > 1 else {}
                child = Child(self._command, common | place | {VARIABLE: json.dumps(link)}, self._descriptor, slot)
                stack.callback(child.kill)
                self.children.append(child)
            yield

    def wait(self, most_stopped: float) -> Outcome:
        """Returns once all have ended, or those that are left can no longer be expected to."""
        failed_at: float | None = None
        while True:
            time.sleep(POLL)
            for child in self.children:
                child.poll()
            running = [child for child in self.children if child.status is None]
            failed = [child.outcome() for child in self.children if child.status]
            if stuck := next((child for child in running if child.stopped > most_stopped), None):
                detail = f"rank {self.children.index(stuck)} has been stopped for {most_stopped:g} s"
                failed.append(Outcome(128 + signal.SIGKILL, Ending(Cause.HANG, detail), stuck.slot.step))
            if not failed:
                if not running:
                    return Outcome(0, Ending(Cause.PAUSE, ""), None)
                continue
            failed_at = failed_at or time.monotonic()
            outcome = min(failed, key=lambda each: _BY_WEIGHT.index(each.ending.cause))
            awake = [child for child in running if not child.stopped]
            if stuck or not awake or time.monotonic() - failed_at > _patience(outcome):
                return outcome


def _patience(outcome: Outcome) -> float:
    """The seconds for which the other ranks are waited for, once one has ended in this way."""
    if outcome.ending.cause == Cause.LOST_PROCESS:  # the one at fault has yet to tell its error
        return _TO_EXPLAIN
    together = outcome.ending.orderly and outcome.step is not None and outcome.ending.cause in (Cause.PAUSE, Cause.HANG)
    return _TO_FINISH if together else _TO_FOLLOW


def _defaults(size: int) -> dict[str, str]:
    """The user's own values stand."""
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // size)), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if os.path.exists("/sys/class/net/lo"):  # all are on this machine, whose name need not even resolve
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return defaults


@contextmanager
def _rendezvous(size: int) -> Iterator[dict[str, str]]:
    """Holds a new store on loopback, as torchrun's agent would, and gives the variables that lead to it."""
    from torch import distributed

    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GROUP_RANK": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


@contextmanager
def reporting_to_supervisor() -> Iterator[None]:
    """Surrounds all that a child does."""
    if (link := supervised()) is None:
        yield
        return
    threading.Thread(target=_follow, args=[link.supervisor], name="onward-watchdog", daemon=True).start()
    try:
        yield
    except BaseException as error:
        link.slot.ending = ending_of(error)
        raise


def _follow(supervisor: int) -> None:
    """If the supervisor is killed, its child must not live on and hold the folder."""
    while os.getppid() == supervisor:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
