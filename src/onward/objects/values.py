"""The values in which a walk ends: plain ones, handles, and random generators, whose state is out of Python's sight."""

import pickle
import random
from collections.abc import Hashable
from enum import Enum
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

PLAIN = (int, float, complex, str, bytes, type(None), Enum, PurePath, np.generic, torch.dtype, torch.device)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
DATA = (Dataset, DataLoader)  # walked last, and less far
INFERRED = ("num_features", "in_features", "in_channels")  # a lazy module sets these from a batch, but not on loading

# The packages whose objects stand for something outside the process, or only show something.
_OF_HANDLES = frozenset(
    {
        *("logging", "threading", "_thread", "multiprocessing", "concurrent", "queue", "_queue", "weakref", "_csv"),
        *("csv", "tempfile", "ctypes", "matplotlib", "rich", "loguru", "h5py", "zarr", "pyarrow", "fsspec", "botocore"),
        *("wandb", "mlflow", "tensorboard"),
    }
)


def is_plain(value: object) -> bool:
    """Goes by the type alone, and so takes any value, readable or not."""
    return issubclass(type(value), PLAIN)


def is_environment(value: object) -> bool:
    """Tells whether it is an environment for reinforcement learning or a space of one, whose attributes are state."""
    kind = type(value)
    return (hasattr(kind, "step") and hasattr(kind, "reset")) or (hasattr(kind, "sample") and hasattr(kind, "seed"))


def is_handle(value: object) -> bool:
    """Tells whether a library's object is a file, a connection, a thread, a logger, a progress bar or their like."""
    kind = type(value)
    if isinstance(value, np.memmap | ModuleType) or str(kind.__module__).partition(".")[0] in _OF_HANDLES:
        return True
    return hasattr(kind, "close") and not is_environment(value)


def is_writable(array: np.ndarray[Any, Any]) -> bool:
    """Tells whether an array can change in place, and is not a file's."""
    return array.flags.writeable and not isinstance(array, np.memmap)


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


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state


def comparable_state(generator: Any) -> Hashable:
    """Returns a generator's state in a form that `==` can compare."""
    state = generator_state(generator)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return pickle.dumps(state) if isinstance(state, dict) else state  # NumPy's may hold arrays
