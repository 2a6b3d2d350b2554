"""`setup` and `teardown`, and a random split that each stage's `setup` would draw anew."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset

from onward.api import UsageError
from onward.integrations.lightning.loaders import length
from onward.integrations.lightning.methods import lightning_part, reads_argument


class Stages:
    """Calls `setup` and `teardown` of the data module, the callbacks and the module, once for each stage.

    A later stage gets the random numbers of "fit" where it would otherwise test on training samples. It does not
    always get them, since data that is drawn for the test alone would then be the training data.
    """

    def __init__(self, holders: list[Any]) -> None:
        self._holders, self._seeding = holders, lightning_part(holders[-1], "utilities.seed")
        self._open: set[str] = set()
        self._as_for_fit: list[Any] = []  # the generators' states before each holder's first `setup`

    def set_up(self, stage: str, *, as_for_fit: bool = False) -> None:
        if stage in self._open and not as_for_fit:
            return
        self._open.add(stage)
        for number, holder in enumerate(self._holders):
            if number == len(self._as_for_fit):
                self._as_for_fit.append(self._seeding._collect_rng_states(include_cuda=False))
            elif as_for_fit or not reads_argument(holder.setup, "stage"):
                with self._seeding.isolate_rng(include_cuda=False):
                    self._seeding._set_rng_states(self._as_for_fit[number])
                    holder.setup(stage=stage)
                continue
            holder.setup(stage=stage)

    def test_data(self, build: Callable[[], Any], train: Any, *, is_given: bool) -> Any:
        """Sets the test up and builds its data, and refuses training samples in it.

        Args:
            is_given: Whether the user has handed over this very loader, which may then be a part of the training data.
        """
        self.set_up("test")
        if self._shared_samples(train, test := build()):
            self.set_up("test", as_for_fit=True)
            if shared := self._shared_samples(train, test := build()):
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

    def _shared_samples(self, *loaders: Any) -> int:
        """Counts the samples that two loaders share, if both read subsets of the same data, as of `random_split`."""
        first, second = (getattr(loader, "dataset", None) for loader in loaders)
        if not (isinstance(first, Subset) and isinstance(second, Subset)):
            return 0
        shared = set(map(int, first.indices)) & set(map(int, second.indices))
        if not shared or first.dataset is second.dataset:
            return len(shared)
        samples = []
        for subset in (first, second):
            with self._seeding.isolate_rng(include_cuda=False):  # so that both get the same augmentation
                samples.append(subset.dataset[min(shared)])
        try:
            torch.testing.assert_close(*samples, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            return 0
        except TypeError:  # as for text. A repr leaves out most of a large tensor, so the sets' sizes must agree too
            sizes = {length(subset.dataset) for subset in (first, second)}
            return len(shared) if len(sizes) == 1 and repr(samples[0]) == repr(samples[1]) else 0
        return len(shared)
