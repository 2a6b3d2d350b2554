"""Randomness as a function of the place in the run, so that none of it has to be saved."""

import hashlib
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import numpy as np
import torch

from onward.base.errors import UsageError
from onward.base.heartbeat import beat

_MASK = 0xFFFF_FFFF  # torch's CPU generator keeps 32 bits of a seed
_NUMPY_OFFSET = 0x9E37_79B9  # torch and NumPy share an algorithm: equal seeds would correlate their draws
_seed_cpu = torch.default_generator.manual_seed  # torch.manual_seed costs a hundred times as much
_devices: list[tuple[torch.Generator, ...]] = []  # for each run that is under way, the generators of its accelerator
_shifts = [(0, 0, 0, 0)]  # what is mixed into the seeds of torch, NumPy, `random` and the accelerator

if hasattr(os, "register_at_fork"):  # a forked loader worker must not touch the accelerator
    os.register_at_fork(after_in_child=lambda: _devices.append(()) if _devices else None)


@dataclass(eq=False)
class _Owner:
    """A run that is open."""

    process: int = field(default_factory=os.getpid)
    thread: int = field(default_factory=get_ident)
    inexact: list[str] = field(default_factory=list)


_owners: list[_Owner] = []
_borrowers: list[int] = []  # the threads that evaluate, predict or export
_BORROWED = "another thread evaluated or predicted meanwhile, and may have drawn from its random generators"


def _owner_in_other_thread() -> _Owner | None:
    owner = next((owner for owner in tuple(_owners) if owner.process == os.getpid()), None)
    return owner if owner and owner.thread != get_ident() else None


@contextmanager
def owning_generators() -> Iterator[list[str]]:
    """Gives the generators to a run, and gives a list that gains a reason if another thread borrows them.

    A run beside one in another thread is refused. A run inside another, as in a hook, takes turns with it.
    """
    _owners.append(owner := _Owner())  # first, so that exactly one of two that begin at once is refused
    try:
        if _owner_in_other_thread():
            raise UsageError(
                "another run is training in another thread of this process, and the two would draw from the same "
                "random generators; train them one after the other, or in a process each (with Optuna, n_jobs=1)"
            )
        yield owner.inexact
    finally:
        _owners.remove(owner)


@contextmanager
def borrowing_generators() -> Iterator[None]:
    """Keeps this thread from seeding or restoring the generators while a run in another thread has them."""
    _borrowers.append(thread := get_ident())
    try:
        yield
    finally:
        _borrowers.remove(thread)


def _are_anothers() -> bool:
    """Tells whether the generators are to be left alone. No draw can be seen, so their run counts as not exact."""
    if get_ident() not in _borrowers or (owner := _owner_in_other_thread()) is None:
        return False
    if _BORROWED not in owner.inexact:
        owner.inexact.append(_BORROWED)
    return True


@contextmanager
def seeding_devices(generators: Iterable[torch.Generator]) -> Iterator[None]:
    """Makes the functions here seed and preserve these generators too, so that no caller has to name them."""
    own = _devices[-1] if _devices and _are_anothers() else tuple(generators)
    _devices.append(own)
    try:
        yield
    finally:
        _devices.pop()


@contextmanager
def seeding_apart(rank: int, all_gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Has `reseed` keep the generators of several processes as the script has them: each alike on all, or not.

    A script may count on either, as when all draw one permutation, or each draws its own batches.
    """
    torch_seed, device_seeds = torch.initial_seed(), {generator.initial_seed() for generator in _device_generators()}
    own = torch_seed, derive(np.random.bytes(8)), derive(random.random()), sorted(device_seeds | {torch_seed})
    columns = zip(*all_gather(own), strict=True)
    cpu, numpy, python, device = (0 if seeds.count(seeds[0]) == len(seeds) else derive(rank) for seeds in columns)
    _shifts.append((cpu, numpy, python, device))
    try:
        yield
    finally:
        _shifts.pop()


def _device_generators() -> tuple[torch.Generator, ...]:
    """Gives those of the run; outside one, those of the accelerator, if it has been started."""
    if _devices:
        return _devices[-1]
    accelerator = torch.accelerator.current_accelerator()
    backend: Any = accelerator and torch.get_device_module(accelerator)
    return (
        tuple(backend.default_generators) if hasattr(backend, "default_generators") and backend.is_initialized() else ()
    )


def derive(*parts: object) -> int:
    """Gives a seed for one purpose. Add a counter to it for a series: a hash for each would collide."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def reseed(seed: int, generators: Sequence[torch.Generator] = ()) -> None:
    """Seeds torch, NumPy, `random`, the run's accelerator and the given generators. Outside a run, all devices."""
    beat()  # each batch is seeded before it is read, learnt from or scored, so this is progress
    if _borrowers and _are_anothers():
        return
    seed &= _MASK
    cpu, numpy, python, device = _shifts[-1]
    _seed_cpu(seed ^ cpu)
    np.random.seed(seed ^ numpy ^ _NUMPY_OFFSET)
    random.seed(seed ^ python)
    generators = _device_generators() or generators
    for generator in generators:
        generator.manual_seed(seed ^ device)
    if not (_devices or generators) and torch.accelerator.current_accelerator() is not None:
        torch.manual_seed(seed)  # which an accelerator takes up once it is started


def has_drawn() -> bool:
    """Tells whether anything has drawn from torch's generators since they were seeded."""
    drawn = False
    for generator in (torch.default_generator, *_device_generators()):
        state = generator.get_state()
        drawn |= not torch.equal(state, generator.manual_seed(generator.initial_seed()).get_state())
        generator.set_state(state)
    return drawn


def remember_randomness(generators: Sequence[torch.Generator] = ()) -> Callable[[], None]:
    """Gives a function that returns the generators to where they are now."""
    generators = (torch.default_generator, *(_device_generators() or generators))
    states = [(generator, generator.get_state()) for generator in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()

    def restore() -> None:
        if _are_anothers():
            return
        for generator, state in states:
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

    return restore


@contextmanager
def preserved_randomness(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Leaves the caller's generators as it found them."""
    restore = remember_randomness(generators)
    try:
        yield
    finally:
        restore()
