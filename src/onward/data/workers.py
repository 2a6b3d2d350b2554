"""Loader workers that outlast a signal to the whole job, and never outlast the run."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from onward.base.nested import is_stateful
from onward.base.seeding import preserved_randomness
from onward.base.streams import flush_streams
from onward.child import end_with_parent, pause_signals_blocked, shield
from onward.compute import stacks
from onward.compute.switches import assigned

_HOW_IT_LOADS = (
    "dataset",
    "collate_fn",
    "worker_init_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
)
_fork_servers: dict[int, Any] = {}  # by process, since a forked one cannot use that of its parent


def start(data: Any) -> Iterator[Any]:
    """Returns `iter(data)`. A DataLoader's workers are born with the pause signals blocked, so none can hit early."""
    if not (isinstance(data, DataLoader) and data.num_workers):
        return iter(data)  # type: ignore[no-any-return]
    flush_streams()  # multiprocessing flushes them before it forks, and would raise on a broken pipe
    method = (data.multiprocessing_context or multiprocessing.get_context()).get_start_method()
    if method != "fork" and os.name == "posix":
        with pause_signals_blocked():  # apart from the workers, since it unblocks SIGINT and SIGTERM
            resource_tracker.ensure_running()
    with pause_signals_blocked(), _from_own_fork_server() if method == "forkserver" else nullcontext():
        return iter(data)


def _from_own_fork_server() -> AbstractContextManager[None]:
    """Has workers forked by a server that serves nothing else, and so can keep the pause signals blocked.

    A worker quits when its server dies. The script's own server would pass the mask on to all that the script starts.
    """
    from multiprocessing import forkserver  # Windows has none

    server = _fork_servers.setdefault(os.getpid(), forkserver.ForkServer())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return assigned(forkserver, "connect_to_new_process", server.connect_to_new_process)


def stop(iterator: object) -> None:
    """Ends a DataLoader iterator's workers now: a traceback could keep it from being collected."""
    workers: list[multiprocessing.Process] = getattr(iterator, "_workers", [])
    if workers and hasattr(iterator, "_shutdown_workers"):
        # torch would wait 10 s for each one that hangs, and after a failure a checkpoint is waiting too.
        failing = not isinstance(sys.exception(), GeneratorExit | None)
        deadline = threading.Timer(0.5 if failing else 5, _kill, [workers])
        with suppress(RuntimeError):  # no thread starts while Python exits
            deadline.start()
        with suppress(RuntimeError):  # it reports workers that are dead already
            iterator._shutdown_workers()
        deadline.cancel()
        _kill(workers)
        for worker in workers:
            worker.join()


def end_pass(data: Any, iterator: object) -> None:
    """Ends the workers that `start(data)` has given, unless the data's next pass would find them dead."""
    if getattr(iterator, "_persistent_workers", False):
        if not (isinstance(data, DataLoader) and data._iterator is iterator):  # their loader is out of reach
            return
        if not is_stateful(data):  # which needs its iterator to tell its state, and drops it on loading one
            data._iterator = None
    if iterator is not data:
        stop(iterator)


def _kill(workers: list[multiprocessing.Process]) -> None:
    for worker in workers:
        worker.kill()  # one that is stuck does not hear the loader's SIGTERM


class Shielded:
    """A `worker_init_fn` that leaves pause signals to the trainer, tells it the stacks, and calls the user's."""

    def __init__(self, initialise: Callable[[int], None] | None) -> None:
        self.initialise, self.stacks = initialise, stacks.channel()

    def __call__(self, worker: int) -> None:
        # torch's own watch misses a kill that comes while the worker starts, which would keep the run's sockets open.
        if (parent := multiprocessing.parent_process()) is not None:
            end_with_parent(parent.join)
        stacks.answer_into(self.stacks)
        shield(lambda *_: None)  # unlike SIG_IGN, programs that it starts do not inherit this
        if self.initialise is not None:
            self.initialise(worker)


def unchanged(item: Any) -> Any:
    return item


@dataclass
class ShowDataset:
    """A `worker_init_fn` that has `get_worker_info()` give the user's dataset, not onward's, and calls theirs."""

    initialise: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.initialise is not None:
            self.initialise(worker)


class _Observed(Shielded):
    """A `Shielded` that notes whether anything in the worker reads `get_worker_info().num_workers`."""

    has_asked = False

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()

        def attribute(_: object, name: str) -> Any:
            _Observed.has_asked |= name == "num_workers"
            return object.__getattribute__(info, name)

        observed = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": attribute})
        object.__setattr__(info, "__class__", observed)
        super().__call__(worker)


def _has_asked(sample: Any) -> bool:
    return _Observed.has_asked


def takes_shares(loader: DataLoader[Any]) -> bool:
    """Tells whether a stream asks how many workers share it. That starts workers, to read a first sample."""
    trial = rebuild_loader(
        loader, batch_size=None, collate_fn=_has_asked, worker_init_fn=_Observed(loader.worker_init_fn)
    )
    with preserved_randomness():
        iterator = start(trial)
    try:
        return bool(next(iterator, False))
    finally:
        stop(iterator)


def is_ordinary_loader(data: Any) -> bool:
    """Whether it iterates as torch's own DataLoader does, and so can be rebuilt."""
    methods = ("__iter__", "_get_iterator")
    return isinstance(data, DataLoader) and all(getattr(type(data), m) is getattr(DataLoader, m) for m in methods)


def rebuild_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Builds a DataLoader that loads as the user's does, but for `changes` to its arguments.

    The caller says which samples make a batch. Neither the user's samplers nor their generator or persistent workers
    are taken over, as each carries state from one epoch to the next.
    """
    arguments = {name: getattr(loader, name) for name in _HOW_IT_LOADS}
    return DataLoader(**(arguments | changes))
