"""The processes of a run, and how they agree. One process is a world of one."""

import atexit
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.base.errors import Cause, OnwardError, cause_of
from onward.base.nested import map_tensors
from onward.compute.distributed.launch import abandon_group_at_exit, join_group, naming_the_interface
from onward.compute.tensors import map_dense

T = TypeVar("T")

_FIRST_MESSAGE = 256  # bytes; what a step exchanges fits, and so takes a single round
_PATIENCE = timedelta(hours=12)  # one process may be busy for long; a dead one closes its sockets
_LAST_WORDS = timedelta(seconds=3)


class PeerError(OnwardError):
    """Another process has failed. If it `saves`, it waits for the others to save their finished steps with it."""

    saves = False
    cause = Cause.LOST_PROCESS


@dataclass(frozen=True)
class _Failure:
    message: str
    cause: Cause
    saves: bool = False


def _all_save(values: list[Any]) -> bool:
    return all(value.saves for value in values if isinstance(value, _Failure))


def is_from_peer(error: BaseException) -> bool:
    lost = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return lost or isinstance(error, PeerError)


@cache
def _giving_up_after(timeout: timedelta) -> Any:
    """Gives an all-gather's options. A timeout of its wait alone would leave it pending, and block the exit."""
    options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
    options.timeout = timeout
    return options


class World:
    """Exchanges Python values over gloo, on the host, so that agreeing never waits for an accelerator.

    Every process must make the same calls in the same order.

    Attributes:
        is_main: Whether this is the process that writes the records.
        background: The same processes, for the thread that writes checkpoints.
    """

    def __init__(self, group: Any = None, background: "World | None" = None) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())
        self.is_main = self.rank == 0
        self.background = background or self
        self._unfinished = 0
        self._received = bytearray(_FIRST_MESSAGE * self.size)
        self._inbox = list(torch.frombuffer(self._received, dtype=torch.uint8).chunk(self.size))

    def all_gather(self, value: T, timeout: timedelta = _PATIENCE) -> list[T]:
        """Every process's value, by rank. Tensors must be on the CPU: see `on_host`."""
        if self.size == 1:
            return [value]
        message = pickle.dumps(value)
        first = (len(message).to_bytes(8, "little") + message[: _FIRST_MESSAGE - 8]).ljust(_FIRST_MESSAGE)
        self._received[self.rank * _FIRST_MESSAGE : (self.rank + 1) * _FIRST_MESSAGE] = first
        self._send_to_each(timeout)
        firsts = [self._received[start : start + _FIRST_MESSAGE] for start in range(0, len(self._received), len(first))]
        longest = max(int.from_bytes(received[:8], "little") for received in firsts)
        if longest <= _FIRST_MESSAGE - 8:
            values = [pickle.loads(received[8:]) for received in firsts]
        else:
            own = torch.frombuffer(bytearray(message.ljust(longest)), dtype=torch.uint8)
            wholes = [torch.empty_like(own) for _ in range(self.size)]
            self._exchange(wholes, own, timeout)
            values = [pickle.loads(whole.numpy().data) for whole in wholes]
        for theirs in values:
            if isinstance(theirs, _Failure) and not isinstance(value, _Failure):
                error = PeerError(theirs.message)
                error.saves = _all_save(values)
                if theirs.cause is Cause.STORAGE:  # the storage is this process's too
                    error.cause = theirs.cause
                raise error
        return values

    def _send_to_each(self, timeout: timedelta) -> None:
        """Exchanges the first messages. gloo's all-gather takes five times as long, as it goes by way of a thread."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        pending = [self.group.recv([self._inbox[rank]], rank, 0) for rank in others]
        pending += [self.group.send([self._inbox[self.rank]], rank, 0) for rank in others]
        for transfer in pending:
            transfer.wait(timeout)

    def _exchange(self, inbox: list[torch.Tensor], outbox: torch.Tensor, timeout: timedelta) -> None:
        self._unfinished += 1
        self.group.allgather([inbox], [outbox], _giving_up_after(timeout)).wait()
        self._unfinished -= 1

    def close(self) -> None:
        """Ends the group's threads before Python does.

        Such a thread needs the GIL to let go of an exchange's tensors. If it asks once the interpreter is shutting
        down, the process aborts with 134. The group joins its threads when its last reference goes, and so would
        wait for an exchange that has not finished.
        """
        if not self._unfinished:
            group, self.group = self.group, None
            with suppress(ValueError):  # it has been destroyed with the default group
                if group is not None and dist.is_initialized():
                    dist.destroy_process_group(group)

    def ask_to_save(self, error: BaseException) -> bool:
        """Asks the others to save, in place of this process's next exchange. Tells whether all that failed can."""
        return _all_save(self.all_gather(self._failure(error, saves=True)))

    def _failure(self, error: BaseException, *, saves: bool = False) -> _Failure:
        return _Failure(f"rank {self.rank} failed: {type(error).__name__}: {error}", cause_of(error), saves)

    def barrier(self) -> None:
        self.all_gather(None)

    def broadcast(self, value: T) -> T:
        """The main process's value."""
        return self.all_gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Ends the other processes too on an exception, by sending it in place of this one's next exchange."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            abandon_group_at_exit()
            if not is_from_peer(error):
                with suppress(RuntimeError):  # those that wait for its gradients learn of it when it exits
                    self.all_gather(self._failure(error), _LAST_WORDS)
                raise
            time.sleep(0.5)  # a launcher reports the first process that ends, which should be the one at fault
            if isinstance(error, PeerError):
                raise
            raise PeerError(f"rank {self.rank} has lost contact with another process, which tells why") from None


SOLO = World()


def on_host(value: T) -> T:
    copied: T = map_tensors(partial(map_dense, lambda part: part.detach().to("cpu", copy=True)), value)
    return copied


@lru_cache(maxsize=1)
def _world_of(default_group: object) -> World:
    """Makes onward's own groups, once for each default group."""
    with naming_the_interface():
        background, main = (dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    world = World(main, World(background))
    for closable in (world, world.background):
        atexit.register(closable.close)
    return world


def current_world() -> World:
    return _world_of(dist.group.WORLD) if join_group() else SOLO
