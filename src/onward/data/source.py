"""What the stream needs from any kind of data."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from onward.base.errors import OnwardWarning
from onward.base.nested import is_plain
from onward.base.seeding import derive, reseed
from onward.data.bookmark import Bookmark
from onward.data.corpus.mixed import Mixed
from onward.data.unreadable import LeftOut


@dataclass(slots=True)
class DataPosition:
    """Where a source stands.

    Attributes:
        epoch: Its own completed passes.
        batch: Batches consumed in this pass.
        batches_before: Batches consumed in earlier passes; it numbers the seeds.
        loader_state: Whatever else this kind of source needs to go on from here.
    """

    epoch: int = 0
    batch: int = 0
    batches_before: int = 0
    loader_state: Any = None

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "batch": self.batch, "earlier": self.batches_before}
        if isinstance(self.loader_state, Bookmark):
            return place | {"bookmark": self.loader_state.state_dict()}
        return place | {"mark": self.loader_state}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "DataPosition":
        mark = Bookmark.from_state_dict(state["bookmark"]) if "bookmark" in state else state["mark"]
        return cls(state["epoch"], state["batch"], state["earlier"], mark)


ABSENT: Any = object()  # stands for a batch that another process takes, or of which no sample can be read

PLAIN_STATE = "let it give tensors and plain values, such as a generator's get_state()"

Reading = Generator[tuple[Any, bool, Any], None, None]


@dataclass(frozen=True)
class Notices:
    """Where a source says what the user should know.

    Attributes:
        inexact: Takes a reason why the run does not equal an unbroken one. By default that is a warning.
        lost: Takes such a reason where state could not be restored, so that other batches are no sign of a change.
    """

    inform: Callable[[str], None]
    warn: Callable[[str | OnwardWarning], None]
    inexact: Callable[[str], None] | None = None
    lost: Callable[[str], None] | None = None

    def not_exact(self, reason: str, *, lost: bool = False) -> None:
        ((self.lost if lost else self.inexact) or self.warn)(reason)


# Outside a run there is no log to inform, and warnings go straight to the caller.
QUIET = Notices(lambda _: None, lambda text: warnings.warn(text, OnwardWarning, stacklevel=2))


class Follower:
    """Is told how a source reads, in order to keep other state in step with it. This one keeps none.

    Attributes:
        opens_first_pass: Whether a resumed run is to leave the first `set_epoch` to the pass itself.
    """

    opens_first_pass = False

    def reading(self, items: Iterator[Any], first: int) -> Iterator[Any]:
        """Passes on the batches from number `first` on, or their indices."""
        return items

    def trial(self) -> AbstractContextManager[None]:
        """Surrounds the beginning of a pass that is only tried, and is to leave no trace."""
        return nullcontext()


class Source(ABC):
    """One set's batches. Their order and randomness depend on the seed and the position alone.

    A `repeatable` source gives the same pass each time and leaves the data's own state alone, as evaluation
    needs.

    Attributes:
        ahead: What is known of the batches that are read but not yet consumed, by number: each, or its indices.
        known_to_differ: The user has been warned that the data is not as it was before the restart.
        built_anew: The run has resumed, with other objects for its data than it had read before.
        as_given: The user's own loop calls `set_epoch`, and has a DistributedSampler give this process's share.
        per_process: Nothing deals the batches out, so a DistributedSampler gives this process's share too.
        left_out: The unreadable samples of the batches that were given since this list was last emptied.
        unsaved: Says of each `state_dict` in the data that no checkpoint holds, why that is so.
    """

    finds_any_batch = False  # whether its length is true, and a pass can begin at any batch without a state

    def __init__(self, data: Any, name: str, seed: int, limit: int | None, repeatable: bool, notices: Notices) -> None:
        self.data, self.name, self.seed, self.limit = data, name, seed, limit
        self.repeatable, self.notices = repeatable, notices
        self.ahead: dict[int, Any] = {}
        self.follower = Follower()
        self.known_to_differ = self.built_anew = False
        self.may_keep_workers = True
        self.as_given = self.per_process = False
        self.left_out: list[LeftOut] = []
        self.unsaved: list[str] = []

    def cannot_save(self, reason: str, cure: str) -> None:
        self.unsaved.append(reason)
        self.notices.warn(f"{reason}, so a resumed run will not be exact; {cure}")

    def dealt(self, position: DataPosition, mine: Callable[[int, Any], bool]) -> Reading:
        """Reads, with ABSENT for each batch that is not `mine`, which gets its number and what is known of it."""
        with closing(self.read(position)) as batches:
            for number, (batch, last, loader_state) in enumerate(batches, position.batch):
                yield batch if mine(number, batch) else ABSENT, last, loader_state

    @abstractmethod
    def read(self, position: DataPosition) -> Reading:
        """Gives the rest of the pass: each batch, whether it is the last, and the loader's state after it."""

    def noting(self, items: Iterator[Any], first: int) -> Iterator[Any]:
        """Passes on the batches from number `first` on, or their indices, and puts each into `ahead`."""
        self.ahead.clear()
        for number, item in enumerate(self.follower.reading(items, first), first):
            self.ahead[number] = item
            yield item

    def upcoming(self, epoch: int, number: int) -> Any:
        """Gives what can be known of a batch that is not yet consumed, without reading further; or else ABSENT."""
        return self.ahead.get(number, ABSENT)

    def close(self) -> None:  # noqa: B027
        """Ends any workers that were kept between passes."""

    def survives_failure(self, position: DataPosition) -> bool:
        """Whether a checkpoint at this position is still exact, now that reading on from it has failed."""
        return True

    def stateful_datasets(self) -> dict[str, Any]:
        """Gives the datasets whose `state_dict` belongs with the position, each by the key that it is stored under."""
        return {}

    def state_dict(self, position: DataPosition) -> Any:
        """Gives what it needs beside the position to go on with the pass, or None."""
        return None

    def stored_position(self, position: DataPosition) -> DataPosition:
        """Gives the position, without what a checkpoint cannot hold of it."""
        return position

    def load_state_dict(self, state: Any, *, alike: bool, live: bool) -> None:  # noqa: B027
        """Takes what `state_dict` gave, if that was not None.

        Args:
            alike: The batches and the processes are as they were.
            live: The data's objects are those of that time, as the user has left them since.
        """

    def prepare(self, position: DataPosition) -> None:  # noqa: B027
        """Gets ready after a restart, once the hooks have done to the data what they had done before."""

    def catch_up(self, position: DataPosition, stop: Callable[[], bool]) -> None:  # noqa: B027
        """Does any long reading on the way to the first step. Raises `Interrupted` once `stop` says so."""

    def batches(self) -> int:
        return len(self.data)

    def length(self) -> int | None:
        try:
            return min(self.batches(), self.limit or sys.maxsize)
        except (TypeError, NotImplementedError):
            return None

    def order_seed(self, epoch: int) -> int:
        return derive(self.seed, "order", epoch)

    def first_batch_seed(self, position: DataPosition) -> int:
        return derive(self.seed, "load") + position.batches_before

    def follow_epochs_of(self, others: "list[Source]") -> None:
        """Gives up persistent workers if the others call `set_epoch` on a part of this data, which those would miss."""
        theirs = {id(part) for other in others for part in parts_of(other.data) if hasattr(part, "set_epoch")}
        self.may_keep_workers = theirs.isdisjoint(map(id, parts_of(self.data)))

    def set_epoch(self, epoch: int) -> None:
        if not (self.repeatable or self.as_given):
            set_epoch(self.data, epoch, self.seed)


def parts_of(data: Any, *, into_mixes: bool = True) -> Iterator[Any]:
    """Yields the data and what it is built from: a loader's samplers and dataset, and the datasets within that."""
    yield data
    if isinstance(data, ConcatDataset):
        inner: list[Any] = data.datasets
    elif isinstance(data, Subset):
        inner = [data.dataset]
    elif isinstance(data, Mixed):
        inner = list(data.sources.values()) if into_mixes else []
    else:
        inner = [getattr(data, name, None) for name in ("batch_sampler", "sampler")]
        inner += [data.dataset] if hasattr(data, "collate_fn") and hasattr(data, "dataset") else []
    for part in inner:
        if part is not None:
            yield from parts_of(part, into_mixes=into_mixes)


def has_plain_state(part: Any) -> bool:
    with suppress(Exception):  # it may have a state only while it is being read
        return is_plain(part.state_dict())
    return False


def set_epoch(data: Any, epoch: int, seed: int) -> None:
    """Tells the data its epoch, under a seed, so that it shuffles itself alike in every worker and after a restart."""
    for part in {id(part): part for part in parts_of(data)}.values():
        if callable(getattr(part, "set_epoch", None)):
            reseed(derive(seed, "set_epoch", epoch))
            part.set_epoch(epoch)


def with_last(items: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Yields each item, and whether it is the last. It reads one ahead, since a length may be absent or wrong."""
    for current in items:
        for following in items:
            yield current, False
            current = following
        yield current, True
