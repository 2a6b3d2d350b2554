"""Data, with directions for reading it: how much, how often, and in what chunks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from onward.base.durations import Epochs, duration
from onward.base.errors import UsageError, whole_number
from onward.data.chunks import Chunking
from onward.data.indexed import is_indexed_loader, readable_batches

Data = Iterable[Any] | Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Feed:
    """What `chunked`, `limited`, `occasional`, `per_process` and `tolerant` return. They nest in any order."""

    data: Data
    limit: int | None = None
    period: int = 1
    chunking: Chunking | None = None
    per_process: bool = False
    most_unreadable: int | None = None

    def built(self, name: str, *, training: bool = False) -> "Feed":
        """Gives this feed around data that is ready to iterate: a function that builds it is called now."""
        data: Any = self.data
        if inspect.isgeneratorfunction(data):
            return replace(self, data=_CalledForEachPass(data))
        if is_builder(data):
            goes_on = training and self.limit is not None  # an iterator then serves many epochs
            inner = as_feed(data() if goes_on else _build(data)).built(name, training=training)
            limits = [limit for limit in (self.limit, inner.limit) if limit is not None]
            period = max(self.period, inner.period)
            chunking, own = self.chunking or inner.chunking, self.per_process or inner.per_process
            most = inner.most_unreadable if self.most_unreadable is None else self.most_unreadable
            return Feed(inner.data, min(limits, default=None), period, chunking, own, most)
        if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
            raise UsageError(f"the {name} data is a Dataset of single samples; wrap it in a DataLoader")
        if isinstance(data, str | bytes | Tensor | np.ndarray | Mapping) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            raise UsageError(
                f"the {name} data is of type {type(data).__name__}; "
                "give a DataLoader, a list of batches, or a function that returns one"
            )
        if self.most_unreadable is not None and not is_indexed_loader(data):
            raise UsageError(
                f"tolerant needs a plain DataLoader over a map-style dataset, which the {name} data is not: an "
                "iterable cannot go on after an error, so catch the error inside it"
            )
        return self

    @property
    def batcher(self) -> Any:
        """Gives the object that knows the `batch_size` and `drop_last`, if any does."""
        sampler = getattr(self.data, "batch_sampler", None)
        return self.data if sampler is None else sampler

    def __iter__(self) -> Iterator[Any]:
        feed = self.built("given")
        data: Any = feed.data if feed.most_unreadable is None else readable_batches(feed.data, feed.most_unreadable)
        for batch in islice(data, feed.limit):
            if feed.chunking is None:
                yield batch
            else:
                yield from (chunk for chunk, *_ in feed.chunking.split(batch))


@dataclass(frozen=True)
class _CalledForEachPass:
    function: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.function()


def is_builder(data: object) -> bool:
    return callable(data) and not isinstance(data, Iterable) and not inspect.isgeneratorfunction(data)


def is_of_accelerate(data: object) -> bool:
    """Tells whether `Accelerator.prepare` has made this loader. It has a `state_dict`, which mostly raises."""
    return hasattr(type(data), "end_of_dataloader")


def is_one_shot(data: object) -> bool:
    """Tells whether the data can be read only once.

    A user's class may be its own iterator and still start again; Python's and torch's iterators never do.
    """
    return isinstance(data, Iterator) and type(data).__module__.partition(".")[0] in ("builtins", "itertools", "torch")


def _build(builder: Callable[[], Any]) -> Any:
    """Calls the builder. One that gives an iterator, as `lambda: zip(a, b)` does, is called again for each pass."""
    data = builder()
    return _CalledForEachPass(builder) if is_one_shot(data) else data


def as_feed(data: Data) -> Feed:
    return data if isinstance(data, Feed) else Feed(data)


def named_feeds(data: Any, single: str) -> dict[str, Feed]:
    """Gives each set, built, by its name. One set on its own is called `single`."""
    training = single == "train"
    if is_builder(data):
        data = _build(data)
    if not isinstance(data, Mapping):
        return {single: as_feed(data).built(single, training=training)}
    if not data:
        raise UsageError(f"the dict of {single} sets is empty")
    for name in data:
        if not isinstance(name, str) or not name or "/" in name:
            raise UsageError(f"a set's name must be text without a slash, not {name!r}")
    return {name: as_feed(item).built(name, training=training) for name, item in data.items()}


def training_feeds(data: Any) -> dict[str, Feed]:
    """Gives each training set, built, by the name that it is logged under."""
    feeds = named_feeds(data, "train")
    return feeds if list(feeds) == ["train"] else {f"train/{name}": feed for name, feed in feeds.items()}


def chunked(
    data: Data,
    size: int | None,
    dim: int = 1,
    *,
    contiguous: bool = False,
    fields: Sequence[str | int] | None = None,
) -> Feed:
    """Splits each batch into chunks along time, for truncated backpropagation through time (TBPTT).

    Gradients flow within one chunk. The review passes the hidden state on to the next as `Review.carry`.

    Args:
        data: Batches of whole sequences.
        size: The length of a chunk; the last may be shorter. None leaves each batch whole.
        dim: The time axis.
        contiguous: Each batch continues the one before, so the carried state lasts for the whole epoch.
        fields: The keys or positions in the batch that hold sequences. By default, every array that is as
            long along `dim` as the first one. All else passes through to each chunk.

    Example:
        >>> rnn = torch.nn.GRU(1, 1, batch_first=True)
        >>> def review(model, chunk, ctx):
        ...     outputs, hidden = model(chunk, ctx.carry)
        ...     return onward.Review((outputs - chunk).square().mean(), carry=hidden)
        >>> objective = onward.Objective(review, torch.optim.Adam(rnn.parameters()))
        >>> data = onward.chunked([torch.randn(8, 100, 1)], 25)
        >>> onward.Trainer(rnn, objective, data, until="1 epoch").fit().step
        4
    """
    size = None if size is None else whole_number("the size of a chunk", size)
    chunking = Chunking(size, dim, contiguous, None if fields is None else tuple(fields))
    return replace(as_feed(data), chunking=chunking)


def limited(data: Data, batches: int) -> Feed:
    """Limits the data to at most this many batches in each epoch or evaluation.

    Example:
        >>> onward.Trainer(model, objective, onward.limited(batches, 2), until="3 epochs").fit().step
        6
    """
    feed, limit = as_feed(data), whole_number("the limit on batches", batches)
    return replace(feed, limit=min(limit, feed.limit or limit))


def per_process(data: Data) -> Feed:
    """Marks data that is already sharded for distributed training.

    Each process then reads all of its own data, however long that of the others is.
    """
    return replace(as_feed(data), per_process=True)


def tolerant(loader: Data, most: int) -> Feed:
    """Skips samples that cannot be read, so that one corrupt file does not end the run.

    A batch goes on without such a sample, and metrics.jsonl gets an `unreadable_sample` event with its index and the
    error.

    Args:
        loader: A DataLoader over a map-style dataset.
        most: How many distinct samples may be left out. One more fails the run, with the list.

    Example:
        >>> dataset = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randint(3, (40,)))
        >>> trainer.data = onward.tolerant(torch.utils.data.DataLoader(dataset, 8), most=10)
    """
    return replace(as_feed(loader), most_unreadable=whole_number("tolerant's most", most, least=0))


def occasional(data: Data, every: str | Epochs) -> Feed:
    """Makes one of several training sets take part in every n-th epoch only, as with `every="3 epochs"`."""
    period = duration(every, "occasional's every")
    if not isinstance(period, Epochs) or period.amount < 1 or period.amount % 1:
        raise UsageError(f"occasional's every is '{period}', but it must be a whole number of epochs")
    return replace(as_feed(data), period=int(period.amount))
