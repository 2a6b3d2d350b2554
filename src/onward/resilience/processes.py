"""The processes of one attempt: starts them, passes signals on, and sees that none is left."""

import json
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from onward.base.errors import Cause
from onward.child import Child, Ending, Parent
from onward.compute.cores import usable_cores
from onward.resilience.attempt import REQUEUE_FILE, VARIABLE, Slot, ending_of, supervised

POLL = 0.05  # seconds
_TO_FOLLOW = 3.0  # seconds for the others to notice that one process has ended, and to leave their evidence
_TO_EXPLAIN = 30.0
_TO_FINISH = 600.0  # for those that are ending in good order; the first may have a checkpoint to upload
# Of the ranks' causes, the first in this order counts, since a later one may follow from an earlier.
_BY_WEIGHT = (Cause.PAUSE, Cause.REFUSAL, Cause.STORAGE, Cause.FAILURE, Cause.HANG, Cause.KILL, Cause.LOST_PROCESS)


class Outcome(NamedTuple):
    """How an attempt has ended, and after which step; that is None in start-up."""

    ending: Ending
    step: int | None


class Rank(Child):
    """One training process. In a session of its own, it hears Ctrl-C once, and one call ends all that it started.

    Attributes:
        stopped: The seconds for which it has been stopped.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], descriptor: int, slot: Slot) -> None:
        super().__init__(command, env=environment, pass_fds=[descriptor], shares_input=True, start_new_session=True)
        self.slot = slot
        self.stopped = 0.0
        self._is_stopped = False

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    def poll(self) -> None:
        """Notes an end or a stop. Only this waits for the process, so its number is no other's while `running`."""
        if not self.running:
            return
        found, how = os.waitpid(self.process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if found and (os.WIFEXITED(how) or os.WIFSIGNALED(how)):
            self.signal_group(signal.SIGKILL)  # loader workers, and whatever else it has left
            self.process.returncode = os.waitstatus_to_exitcode(how)
        if found:
            self._is_stopped = os.WIFSTOPPED(how)
        self.stopped = self.stopped + POLL if self._is_stopped else 0.0

    def signal(self, number: int) -> None:
        if self.running:
            os.kill(self.process.pid, number)

    def signal_group(self, number: int) -> None:
        if self.running:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self.process.pid, number)

    def close(self) -> Ending:
        self.signal_group(signal.SIGKILL)
        while self.running:
            time.sleep(0.01)
            self.poll()
        return super().close()

    def outcome(self) -> Outcome:
        """Prefers the process's own word on the cause to what its exit status suggests."""
        exited = Ending.of_exit(self.process.returncode)
        return Outcome((self.slot.ending or exited)._replace(status=exited.status), self.slot.step)


class Ranks:
    """Runs a command as one process, or as several on this machine.

    Args:
        descriptor: Of a file that has room for a `Slot` for each.
    """

    def __init__(self, command: Sequence[str], size: int, descriptor: int) -> None:
        self._command, self._size, self._descriptor = command, size, descriptor
        self._slots = [Slot(descriptor, rank) for rank in range(size)]
        self._began = time.monotonic()
        self.children: list[Rank] = []

    @contextmanager
    def started(self, after: str | None) -> Iterator[None]:
        """Starts the ranks, and ends those that are left at the exit. `after` is why the last attempt has ended."""
        with ExitStack() as stack:
            common = {name: value for name, value in os.environ.items() if name != REQUEUE_FILE}
            if self._size > 1:
                common = _defaults(self._size) | common | stack.enter_context(_rendezvous(self._size))
            self.children = []
            for rank, slot in enumerate(self._slots):
                slot.clear()
                link = [self._descriptor, rank, after, self._began]
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if self._size > 1 else {}
                child = Rank(self._command, common | place | {VARIABLE: json.dumps(link)}, self._descriptor, slot)
                stack.callback(child.close)
                self.children.append(child)
            yield

    def wait(self, most_stopped: float) -> Outcome:
        """Returns once all have ended, or those that are left can no longer be expected to."""
        failed_at: float | None = None
        while True:
            time.sleep(POLL)
            for child in self.children:
                child.poll()
            running = [child for child in self.children if child.running]
            failed = [child.outcome() for child in self.children if child.process.returncode]
            if stuck := next((child for child in running if child.stopped > most_stopped), None):
                detail = f"rank {self.children.index(stuck)} has been stopped for {most_stopped:g} s"
                failed.append(Outcome(Ending(Cause.HANG, detail, 128 + signal.SIGKILL), stuck.slot.step))
            if not failed:
                if not running:
                    return Outcome(Ending.of_exit(0), None)
                continue
            failed_at = failed_at or time.monotonic()
            outcome = min(failed, key=lambda outcome: _BY_WEIGHT.index(outcome.ending.cause))
            awake = [child for child in running if not child.stopped]
            if stuck or not awake or time.monotonic() - failed_at > _patience(outcome):
                return outcome


def _patience(outcome: Outcome) -> float:
    """Gives the seconds for which the other ranks are waited for, once one has ended in this way."""
    if outcome.ending.cause == Cause.LOST_PROCESS:  # the one at fault has yet to tell its error
        return _TO_EXPLAIN
    together = outcome.ending.orderly and outcome.step is not None and outcome.ending.cause in (Cause.PAUSE, Cause.HANG)
    return _TO_FINISH if together else _TO_FOLLOW


def _defaults(size: int) -> dict[str, str]:
    """Returns the variables that the ranks get unless the user has set them."""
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
    """Surrounds all that a rank does: ties it to its supervisor, and tells that of the exception that ends it."""
    if (link := supervised()) is None:
        yield
        return
    Parent(with_group=True)  # or it would live on after a kill of the supervisor, and hold the folder
    try:
        yield
    except BaseException as error:
        link.slot.ending = ending_of(error)
        raise
