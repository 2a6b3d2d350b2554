"""The state that a dataset has of its own where no checkpoint reaches it, as in a loader's worker."""

from typing import Any

from torch import nn

from onward.base.seeding import derive
from onward.objects.baseline import Scope
from onward.objects.changes import Tracker
from onward.objects.user_code import UserCode
from onward.objects.values import seed_generator
from onward.objects.watched import Root


class OwnState:
    """Seeds a dataset's generators for each batch, as the global ones are, and notices the numbers that it counts."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        scope = Scope(nn.Module(), UserCode(), data=[("dataset", dataset), ("collate_fn", collate)])
        self._tracker = Tracker(scope, roots=[Root.DATA])
        self._generators = self._tracker.baseline.generators
        self._batches = 0
        self._numbers: dict[str, Any] = {}

    def seed(self, seed: int) -> None:
        for path, generator in self._generators.items():
            seed_generator(generator, derive(path, seed))

    def counter(self) -> str | None:
        """Names a number that has changed twice. Call it after each batch; it looks at each power of two."""
        self._batches += 1
        if self._batches & (self._batches - 1):
            return None
        before, self._numbers = self._numbers, self._tracker.changed_numbers()
        return next((path for path, number in self._numbers.items() if before.get(path, number) != number), None)
