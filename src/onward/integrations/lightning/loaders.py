"""A module's loaders and its batch-transfer methods, with Lightning's meaning for several loaders."""

import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, cast

from torch.utils.data import DataLoader, IterableDataset

from onward.api import limited
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.methods import is_a, lightning_part


class Numbered(NamedTuple):
    """A batch of one of several evaluation loaders."""

    batch: Any
    batch_idx: int
    dataloader_idx: int


class _InTurn:
    """Several loaders as one set, since a module's epoch-end method is to follow all of them."""

    def __init__(self, loaders: list[Any]) -> None:
        self.loaders = loaders

    def _map_loaders(self, change: Callable[[Any], Any]) -> "_InTurn":
        """Lets evaluation reach the loaders, to read the batches that they would drop."""
        changed = list(map(change, self.loaders))
        return self if list(map(id, changed)) == list(map(id, self.loaders)) else _InTurn(changed)

    def __iter__(self) -> Iterator[Numbered]:
        for dataloader_idx, loader in enumerate(self.loaders):
            for batch_idx, batch in enumerate(loader):
                yield Numbered(batch, batch_idx, dataloader_idx)


class _Together:
    """The batches of a `CombinedLoader`, without its counters."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)


class _SizedTogether(_Together):
    def __len__(self) -> int:
        return int((min if self.combined._mode == "min_size" else max)(map(len, self.combined.flattened)))


def _together(combined: Any) -> _Together:
    sized = all(length(loader) < math.inf for loader in combined.flattened)
    return (_SizedTogether if sized else _Together)(combined)


def _holds_loaders(data: Any) -> bool:
    """Tells whether it is a collection of loaders. Any other list is one of batches, as everywhere in onward."""
    parts = list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else ()
    return bool(parts) and all(isinstance(part, DataLoader | IterableDataset) or _holds_loaders(part) for part in parts)


def _combined(module: Any, data: Any, mode: str) -> Any:
    if isinstance(data, Mapping) or _holds_loaders(data):
        return lightning_part(module, "utilities").CombinedLoader(data, mode)
    return data


def training_data(module: Any, data: Any) -> Any:
    data = _combined(module, data, "max_size_cycle")
    return _together(data) if is_a(data, "CombinedLoader") else data


def evaluation_data(module: Any, data: Any) -> Any:
    data = _combined(module, data, "sequential")
    if not is_a(data, "CombinedLoader"):
        return data
    if data._mode != "sequential":
        return _together(data)
    return data.flattened[0] if len(data.flattened) == 1 else _InTurn(data.flattened)


def length(data: Any) -> float:
    if type(data) is type(limited([], 1)) and data.chunking is None:  # as `limited` and `per_process` wrap it
        return min(length(data.data), cast(float, data.limit or math.inf))
    try:
        return len(data) if isinstance(data, Sized) else math.inf
    except TypeError:  # a DataLoader over a dataset without one
        return math.inf


def lengths(data: Any) -> list[float]:
    """Gives the length of each loader in what `evaluation_data` has returned."""
    return list(map(length, data.loaders if isinstance(data, _InTurn) else [data]))


class Transfer:
    """Brings a batch to the device through the user's methods.

    Attributes:
        moves: Whether one of them must see the batch before onward has moved it.
    """

    def __init__(self, trainer: TrainerFacade) -> None:
        self._module = trainer.lightning_module
        self._before = trainer.data_hook("on_before_batch_transfer")
        self._move = trainer.data_hook("transfer_batch_to_device")
        self._after = trainer.data_hook("on_after_batch_transfer")
        self.moves = bool(self._before or self._move)

    def __call__(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if self._before:
            batch = self._before(batch, dataloader_idx)
        if self.moves:
            batch = (self._move or self._module.transfer_batch_to_device)(batch, self._module.device, dataloader_idx)
        return self._after(batch, dataloader_idx) if self._after else batch


def left_in_place(batch: Any, device: Any) -> Any:
    """Returns the batch unmoved: a `Compute(move=...)` that leaves the moving to `Transfer`."""
    return batch
