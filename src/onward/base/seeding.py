"""Randomness as a function of the place in the run, so that none of it has to be saved."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from onward.base.heartbeat import beat

_MASK = 0xFFFF_FFFF  # torch's CPU generator keeps 32 bits of a seed
_NUMPY_OFFSET = 0x9E37_79B9  # torch and NumPy share an algorithm: equal seeds would correlate their draws
_seed_cpu = torch.default_generator.manual_seed  # torch.manual_seed costs a hundred times as much


def derive(*parts: object) -> int:
    """A seed for one purpose. Add a counter to it for a series: a hash for each would collide."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def reseed(seed: int, generators: Sequence[torch.Generator] = ()) -> None:
    """Seeds torch, NumPy, `random` and the given device generators."""
    beat()  # each batch is seeded before it is read, learnt from or scored, so this is progress
    seed &= _MASK
    _seed_cpu(seed)
    np.random.seed(seed ^ _NUMPY_OFFSET)
    random.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)


def remember_randomness(generators: Sequence[torch.Generator] = ()) -> Callable[[], None]:
    """Gives a function that returns the generators to where they are now."""
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
    numpy_state, python_state = np.random.get_state(), random.getstate()

    def restore() -> None:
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
