"""The values in which a walk ends: plain ones, and random generators, whose state is out of Python's sight."""

import pickle
import random
from collections.abc import Hashable
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

PLAIN = (int, float, complex, str, bytes, type(None), Enum, PurePath, np.generic, torch.dtype, torch.device)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif not isinstance(generator, random.Random):
        getattr(generator, "bit_generator", generator).state = state
    elif state is not None:
        generator.setstate(state)


def comparable_state(generator: Any) -> Hashable:
    """Returns a generator's state in a form that `==` can compare."""
    state = generator_state(generator)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return pickle.dumps(state) if isinstance(state, dict) else state  # NumPy's may hold arrays
