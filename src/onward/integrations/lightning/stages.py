"""`setup` and `teardown`, and a random split that each stage's `setup` would draw anew."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from onward.api import UsageError
from onward.integrations.lightning.loaders import length
from onward.integrations.lightning.methods import reads_argument


class Stages:
    """Calls `setup` and `teardown` of the data module, the callbacks and the module, once for each stage.

    A later stage gets the random numbers of "fit" where it would otherwise test on training samples. It does not
    always get them, since data that is drawn for the test alone would then be the training data.
    """

    def __init__(self, holders: list[Any]) -> None:
        self._holders = holders
        self._open: set[str] = set()
        self._as_for_fit: list[Callable[[], None]] = []

    def set_up(self, stage: str, *, as_for_fit: bool = False) -> None:
        if stage in self._open and not as_for_fit:
            return
        self._open.add(stage)
        for number, holder in enumerate(self._holders):
            if number == len(self._as_for_fit):
                self._as_for_fit.append(_random_state())
                holder.setup(stage=stage)
            elif as_for_fit or not reads_argument(holder.setup, "stage"):
                go_on = _random_state()
                self._as_for_fit[number]()
                holder.setup(stage=stage)
                go_on()
            else:
                holder.setup(stage=stage)

    def test_data(self, build: Callable[[], Any], train: Any, *, is_given: bool) -> Any:
        """Sets the test up and builds its data, and refuses training samples in it.

        Args:
            is_given: Whether the user has handed over this very loader, which may then be a part of the training data.
        """
        self.set_up("test")
        if _shared_samples(train, test := build()):
            self.set_up("test", as_for_fit=True)
            if shared := _shared_samples(train, test := build()):
                size = len(set(map(int, test.dataset.indices)))
                if shared < size or not is_given:  # a small set that is drawn anew often lies wholly within
                    cure = ". To score training data on purpose, give its loader as test=" if shared == size else ""
                    raise UsageError(
                        f"{shared} of the {size} test samples are training samples; split the data once, or with a "
                        f"fixed seed{cure}"
                    )
        return test

    def tear_down(self, *stages: str) -> None:
        for stage in [name for name in stages if name in self._open]:
            self._open.remove(stage)
            for holder in self._holders:
                holder.teardown(stage=stage)


def _random_state() -> Callable[[], None]:
    """Returns a function that puts the global generators back as they are now."""
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def restore() -> None:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)

    return restore


def _shared_samples(*loaders: Any) -> int:
    """Counts the samples that two loaders share, if both read subsets of the same data, as `random_split` makes."""
    first, second = (getattr(loader, "dataset", None) for loader in loaders)
    if not (isinstance(first, Subset) and isinstance(second, Subset)):
        return 0
    shared = set(map(int, first.indices)) & set(map(int, second.indices))
    if not shared or first.dataset is second.dataset:
        return len(shared)
    samples, restore = [], _random_state()
    for subset in (first, second):  # with the same augmentation
        samples.append(subset.dataset[min(shared)])
        restore()
    try:
        torch.testing.assert_close(*samples, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return 0
    except TypeError:  # as for text. A repr leaves out most of a large tensor, so the sets' sizes must agree too
        sizes = {length(subset.dataset) for subset in (first, second)}
        return len(shared) if len(sizes) == 1 and repr(samples[0]) == repr(samples[1]) else 0
    return len(shared)
