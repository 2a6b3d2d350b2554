"""The order in which a DataLoader's sampler gives indices, from any batch of any epoch on.

A hook may change the sampler or the dataset in the middle of an epoch. That epoch goes on as it began, so a checkpoint
keeps what it began with.
"""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as stock

from onward.base.nested import equal, is_plain, is_stateful
from onward.base.seeding import preserved_randomness, reseed
from onward.data.source import ABSENT, PLAIN_STATE, Source, has_plain_state, parts_of

# These draw all their randomness at the first index, and remember nothing between epochs. Each has what it draws from.
_BASES = {
    stock.SequentialSampler: ("data_source",),
    stock.RandomSampler: ("data_source",),
    stock.DistributedSampler: ("dataset",),
    stock.SubsetRandomSampler: ("indices",),
    stock.WeightedRandomSampler: ("weights", "num_samples"),
    list: (),
    range: (),
}
_DATASETS = ("data_source", "dataset")  # of which only the length counts
_INDEX = int | np.integer | torch.Tensor
_MOST_AHEAD = 4096  # batches that workers may have asked for, over all processes


class Order(ABC):
    remembers = False  # whether an epoch may depend on those before it

    def __init__(self, source: Source, sampler: Any) -> None:
        self._source, self._sampler = source, sampler

    @abstractmethod
    def batches(self) -> int: ...

    @abstractmethod
    def indices(self, epoch: int, start: int) -> Iterator[Any]:
        """Opens a pass: the epoch's batches of indices, from batch number `start` on."""

    @abstractmethod
    def close(self) -> None:
        """Ends the pass."""

    @abstractmethod
    def state_dict(self, start: int) -> dict[str, Any] | None:
        """Gives what is needed to go on from batch `start`, to which the run has come."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], *, alike: bool, live: bool) -> None:
        """See `Source.load_state_dict`."""

    def prepare(self, epoch: int, start: int) -> None:  # noqa: B027
        """See `Source.prepare`."""

    def first(self, epoch: int) -> Any:
        """Gives the indices that an epoch will begin with, if they can be had without opening it; or else ABSENT."""
        return ABSENT


def index_sampler(loader: stock.DataLoader[Any]) -> Any:
    """Gives the sampler that has one item for each of the loader's batches."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def order_of(source: Source) -> Order:
    sampler = index_sampler(source.data)
    return (_Drawn if type(_innermost(sampler)) in _BASES else _Replayed)(source, sampler)


def _innermost(sampler: Any) -> Any:
    return _innermost(sampler.sampler) if type(sampler) is stock.BatchSampler else sampler


class _Drawn(Order):
    """A stock sampler. A twin of it draws from the seeded global generator, and from a copy of its basis."""

    _began_with: dict[str, Any] | None = None

    def _basis(self) -> dict[str, Any]:
        """Gives what the sampler draws from, as it stands and not yet copied."""
        inner = _innermost(self._sampler)
        if type(inner) is stock.SubsetRandomSampler:  # its indices may be in any container, such as a table's index
            if not isinstance(next(iter(inner.indices), None), _INDEX):
                return {}  # keys that are no numbers stay the sampler's
            if type(inner.indices) in (list, tuple, range) and isinstance(inner.indices[0], int):
                return {"indices": inner.indices}  # an array of them would take as long to make as the shuffle
            indices = np.asarray(inner.indices)
            return {"indices": indices} if indices.ndim == 1 else {}
        values = {name: getattr(inner, name) for name in _BASES[type(inner)]}
        return {name: len(value) if name in _DATASETS else value for name, value in values.items()}

    def _twin(self, sampler: Any) -> Any:
        if type(sampler) is stock.BatchSampler:
            return stock.BatchSampler(self._twin(sampler.sampler), sampler.batch_size, sampler.drop_last)
        basis = self._began_with or self._basis()
        basis = {name: range(value) if name in _DATASETS else value for name, value in basis.items()}
        if type(sampler) is stock.DistributedSampler and not self._source.as_given:
            # All samples, where the stream deals them out. A share is neither padded nor cut.
            samples = basis["dataset"]
            size, rank = (sampler.num_replicas, sampler.rank) if self._source.per_process else (1, 0)
            twin: Any = stock.DistributedSampler(samples, size, rank, sampler.shuffle, sampler.seed)
            twin.total_size, twin.num_samples = len(samples), len(samples[rank::size])
            twin.set_epoch(sampler.epoch)
            return twin
        if type(sampler) in (list, range):
            return sampler
        twin = copy.copy(sampler)
        vars(twin).update(basis, generator=None)
        return twin

    def batches(self) -> int:
        return len(self._twin(self._sampler))

    def indices(self, epoch: int, start: int) -> Iterator[Any]:
        source = self._source
        source.set_epoch(epoch)
        reseed(source.order_seed(epoch))
        self._began_with = self._began_with or {name: _copied(value) for name, value in self._basis().items()}
        sampler = self._twin(self._sampler)
        if _is_sequential(sampler):  # the loader makes no batches
            return iter(range(start, source.length() or 0))
        batched = type(sampler) is stock.BatchSampler
        if not batched or (order := _plain_order(sampler.sampler, drawn="indices" in self._began_with)) is None:
            if isinstance(chosen := self._began_with.get("indices"), np.ndarray):
                _innermost(sampler).indices = chosen.tolist()
            return islice(sampler, start, source.limit)
        size = sampler.batch_size
        return (order(slice(number * size, (number + 1) * size)) for number in range(start, source.length() or 0))

    def first(self, epoch: int) -> Any:
        if any(hasattr(part, "set_epoch") for part in parts_of(self._source.data)):
            return ABSENT
        with preserved_randomness():
            try:
                return next(self.indices(epoch, 0), ABSENT)
            finally:
                self.close()

    def close(self) -> None:
        self._began_with = None

    def state_dict(self, start: int) -> dict[str, Any] | None:
        began_with, now = self._began_with, self._basis()
        if not began_with or (began_with.keys() == now.keys() and all(map(_same, began_with.values(), now.values()))):
            return None
        return {
            "basis": {name: np.asarray(value) if name == "indices" else value for name, value in began_with.items()}
        }

    def load_state_dict(self, state: dict[str, Any], *, alike: bool, live: bool) -> None:
        if state.get("basis", {}).keys() == self._basis().keys():
            self._began_with = state["basis"]

    def prepare(self, epoch: int, start: int) -> None:
        lengths = [value for name, value in (self._began_with or {}).items() if name in _DATASETS]
        if lengths and lengths[0] > len(self._source.data.dataset):  # the user has brought less data
            self._began_with = None


def _is_sequential(sampler: Any) -> bool:
    kind = type(sampler)
    is_whole = kind is stock.DistributedSampler and sampler.num_replicas == 1
    return kind is stock.SequentialSampler or (is_whole and not sampler.shuffle)


def _copied(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, tuple) else copy.deepcopy(value)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):  # a checkpoint has indices as an array
        return np.array_equal(first, second)
    return bool(first == second) if type(first) in (list, tuple, range) else equal(first, second)


def _plain_order(sampler: Any, *, drawn: bool) -> Callable[[slice], list[int]] | None:
    """Gives any part of a shuffled or sequential epoch at once; None for other samplers.

    `drawn` says that a SubsetRandomSampler's indices are numbers.
    """
    if _is_sequential(sampler):
        everything = range(len(sampler))
        return lambda part: list(everything[part])
    if type(sampler) is stock.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        shuffled = torch.randperm(len(sampler), device="cpu").numpy()
        return lambda part: shuffled[part].tolist()
    if type(sampler) is stock.SubsetRandomSampler and drawn:
        places = torch.randperm(len(sampler), device="cpu").numpy()
        return lambda part: [int(sampler.indices[place]) for place in places[part].tolist()]
    return None


class _Replayed(Order):
    """A user's sampler. It may remember earlier epochs, as one that shuffles its own list does, so those are replayed.

    Its `state_dict` may hold its position, which loading would count twice, or what a hook has set. So an epoch is
    replayed from the state that it began with, and then only what the replay does not bring about is loaded.
    """

    remembers = True

    def __init__(self, source: Source, sampler: Any) -> None:
        super().__init__(source, sampler)
        if source.repeatable:
            self._sampler = self._copy()
        self._stateful = [] if source.repeatable else list(filter(self._can_be_saved, parts_of(sampler)))
        self._epochs_sampled = 0
        self._pass: _Pass | None = None
        self._saved: dict[str, Any] | None = None

    def _can_be_saved(self, part: Any) -> bool:
        if not is_stateful(part):
            return False
        if has_plain_state(part):
            return True
        reason = f"the state_dict of the {self._source.name} data's {type(part).__name__} cannot be taken or stored"
        self._source.cannot_save(reason, PLAIN_STATE)
        return False

    def _copy(self) -> Any:
        dataset = self._source.data.dataset
        try:
            return copy.deepcopy(self._sampler, {id(dataset): dataset})
        except TypeError:  # it holds something that cannot be copied, such as an open file
            return self._sampler

    def batches(self) -> int:
        if self._pass is None:
            return len(self._sampler)
        self._pass.length = self._pass.length or len(self._sampler)
        return self._pass.length

    def indices(self, epoch: int, start: int) -> Iterator[Any]:
        if self._pass is not None:  # `prepare` has opened it
            return chain(self._pass.ahead_of(start), self._pass)
        self._catch_up(epoch)
        self._pass = _Pass(self._states(), self._sampled(epoch))
        return islice(self._pass, start, None)

    def _sampled(self, epoch: int) -> Iterator[Any]:
        source, self._epochs_sampled = self._source, epoch + 1
        source.set_epoch(epoch)
        return _seeded(self._copy() if source.repeatable else self._sampler, source.order_seed(epoch), source.limit)

    def _catch_up(self, epoch: int) -> None:
        if self._epochs_sampled < epoch:
            self._source.notices.inform(f"replaying the {self._source.name} sampler's indices up to epoch {epoch}")
        for earlier in range(self._epochs_sampled, epoch):
            deque(self._sampled(earlier), maxlen=0)

    def close(self) -> None:
        self._pass = None

    def _states(self) -> list[Any]:
        return [copy.deepcopy(part.state_dict()) for part in self._stateful]

    def _load(self, states: list[Any]) -> None:
        for part, state in zip(self._stateful, states, strict=True):
            if not equal(state, part.state_dict()):
                part.load_state_dict(copy.deepcopy(state))

    def state_dict(self, start: int) -> dict[str, Any] | None:
        if not self._stateful:
            return None
        open_pass = self._pass and self._pass.state_dict(start)
        return self._saved or {"of": self._setting(), "now": self._states(), "pass": open_pass}

    def _setting(self) -> list[Any]:
        dataset = self._source.data.dataset
        return [len(dataset) if isinstance(dataset, Sized) else None, *(type(part).__name__ for part in self._stateful)]

    def load_state_dict(self, state: dict[str, Any], *, alike: bool, live: bool) -> None:
        if "now" in state:
            self._saved = state | ({"now": self._states()} if live else {}) | ({} if alike else {"of": None})

    def prepare(self, epoch: int, start: int) -> None:
        saved, self._saved = self._saved, None
        self._catch_up(epoch)  # now, so that the state which is restored next is not moved on again
        if saved is None:
            return
        if saved["of"] != self._setting():  # a position in it would be one among other batches
            self._source.notices.not_exact(
                f"the {self._source.name} sampler's saved state is not loaded, as the data, its batches or the number "
                "of processes have changed; its indices are replayed from how the script made it",
                lost=True,
            )
            return
        if saved["pass"] is None:
            self._load(saved["now"])
            return
        self._load(began_with := saved["pass"]["began_with"])
        self._pass = _Pass(began_with, self._sampled(epoch))
        self._pass.replay(saved["pass"])
        self._load(list(map(_with_outside_changes, began_with, self._states(), saved["now"])))


def _seeded(sampler: Any, seed: int, limit: int | None) -> Iterator[Any]:
    reseed(seed)
    for number, indices in enumerate(islice(sampler, limit), 1):
        yield copy.copy(indices)  # a sampler may reuse its list
        reseed(seed + number)


class _Pass:
    """An epoch of a user's sampler, which the loader reads ahead of the run."""

    def __init__(self, began_with: list[Any], batches: Iterator[Any]) -> None:
        self.length: int | None = None
        self._began_with, self._batches = began_with, batches
        self._recent: deque[Any] = deque(maxlen=_MOST_AHEAD if began_with else 0)
        self._read, self._ended = 0, False

    def __iter__(self) -> Iterator[Any]:
        for indices in self._batches:
            self._read += 1
            self._recent.append(indices)
            yield indices
        self._ended = True

    def ahead_of(self, start: int) -> list[Any]:
        return list(self._recent)[max(0, len(self._recent) - (self._read - start)) :]

    def state_dict(self, start: int) -> dict[str, Any]:
        ahead = self.ahead_of(start)
        read = {"read": start + len(ahead), "ahead": ahead if is_plain(ahead) else [], "ended": self._ended}
        return {"began_with": self._began_with, "length": self.length, **read}

    def replay(self, state: dict[str, Any]) -> None:
        """Takes the sampler as far as it had come. What was read ahead is kept, as a hook may have acted since."""
        deque(islice(self, None if state["ended"] else state["read"]), maxlen=0)
        self._recent.extend(state["ahead"])
        self._read, self.length = state["read"], state["length"]


def _with_outside_changes(began_with: Any, replayed: Any, saved: Any) -> Any:
    """Gives the replayed state, with the saved value of each entry that sampling leaves alone."""
    if equal(began_with, replayed):
        return saved
    if not all(isinstance(state, Mapping) for state in (began_with, replayed, saved)):
        return replayed
    return {
        key: _with_outside_changes(began_with.get(key), value, saved.get(key, value)) for key, value in replayed.items()
    }
