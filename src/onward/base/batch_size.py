"""Works out how many samples a batch holds, and refuses to guess.

The first array's leading size is the answer for most batches. But a list of arrays may be several fields, each with a
row for every sample, or one array for each sample, as clips of unequal length are. The other fields then decide.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onward.base.errors import UsageError
from onward.base.nested import children, is_array, is_opaque, is_record, leaves

_MOST_FIELDS = 3  # a longer list of arrays that are alike is hardly a list of fields


@dataclass(frozen=True)
class Size:
    """The size of one batch.

    Attributes:
        count: What the batch weighs in a mean, unless its review says.
        by_list: The count is the length of a list with an item for each sample.
        or_else: The length of a list that was taken for fields, but might as well hold the samples.
        doubt: Why the count is a guess.
        rivals: What it may then be instead.
    """

    count: int
    by_list: bool = False
    or_else: int | None = None
    doubt: str | None = None
    rivals: tuple[int, ...] = ()


def batch_size(batch: Any) -> int:
    """Gives the number of samples, as `size_of` counts them. The usual batches take no walk."""
    kind = type(batch)
    first = batch
    if kind is dict:
        first = next(iter(batch.values()), None)
    elif (kind is tuple or kind is list) and batch:
        first = batch[0]
    if type(first) is not Tensor or first.is_nested or not first.ndim:
        return _stated_size(batch, first) or _leading_rows(batch) or size_of(batch).count
    size = first.shape[0]
    if kind is list:
        last = batch[-1]  # a list of samples has one dtype
        if type(last) is Tensor and last.dtype is first.dtype and any(_rows(item) != size for item in batch[1:]):
            return size_of(batch).count
    return size


def _stated_size(batch: Any, first: Any = None) -> int | None:
    """Gives the `len` of a dataclass that leads the batch, as of graphs that have a row for each node.

    The arrays beside it overrule that, unless they have as many rows.
    """
    if first is None or first is batch:
        first = batch if is_record(batch) else next(iter((children(batch) or {}).values()), None)
    if not (is_record(first) and isinstance(first, Sized)) or isinstance(first, Mapping):
        return None
    if first is batch:  # its `len` may also be that of a tuple of its fields
        return len(batch) if len(batch) != len(children(batch) or ()) else None
    beside = {_first_rows(field) for field in (children(batch) or {}).values() if field is not first} - {None}
    return len(first) if beside <= {len(first)} else None


def _leading_rows(batch: Any) -> int | None:
    """Gives the rows of the first array, unless it may stand in a list of samples or in a PackedSequence."""
    if isinstance(batch, PackedSequence):
        return None
    if isinstance(batch, list) and (not batch or is_array(batch[0]) == is_array(batch[-1])):
        return None
    for field in (children(batch) or {}).values():
        if is_array(field):
            return _rows(field)
        if not _is_list(field):
            return _leading_rows(field)
        if set(map(type, field)) != {str}:  # as ids are
            return None
    return None


def _rows(part: Any) -> int | None:
    """Gives the leading size of an array."""
    if not is_array(part) or not part.ndim:
        return None
    return int(part.size(0) if isinstance(part, Tensor) else len(part))  # a nested tensor has no shape


def _first_rows(part: Any) -> int | None:
    return next((rows for rows in map(_rows, leaves(part)) if rows is not None), None)


def _is_list(part: Any) -> bool:
    return isinstance(part, list | tuple) and not hasattr(part, "_fields")


def _outline(item: Any) -> Any:
    """Gives what the items of a list of samples have in common."""
    if is_array(item):
        return item.ndim, item.dtype
    if isinstance(item, dict):
        return {key: _outline(value) for key, value in item.items() if is_array(value)}
    return [_outline(value) for value in item if is_array(value)] if isinstance(item, tuple) else type(item)


def _are_alike(items: Any) -> bool:
    return all(_outline(item) == _outline(items[0]) for item in items)


def _are_unequal(items: Any) -> bool:
    return len(set(map(_first_rows, items))) > 1


def _is_waveform(item: Any) -> bool:
    """Tensors of doubles are not: the default collate function makes a list of those from lists of Python floats."""
    if not is_array(item) or item.ndim != 1:
        return False
    if isinstance(item, np.ndarray):
        return bool(item.dtype.kind == "f")
    return bool(item.is_floating_point() and item.itemsize < 8)


def _has_label(item: Any) -> bool:
    """Whether it has a single number or text in a field, which a batch would have a list or a vector of."""
    values = (children(item) or {}).values()
    return any(
        isinstance(value, int | float | str | np.generic) or (is_array(value) and not value.ndim) for value in values
    )


def _fields(part: Any, *, is_batch: bool = False) -> Iterator[Any]:
    """Yields the arrays, the packed sequences, and the lists whose items are alike."""
    if is_array(part) or isinstance(part, PackedSequence) or (_is_list(part) and not is_batch and _are_alike(part)):
        yield part
    else:
        for item in (children(part) or {}).values():
            yield from _fields(item)


def _possible_sizes(field: Any) -> set[int | None]:
    if isinstance(field, PackedSequence):
        return {len(field.data), int(field.batch_sizes[0])}
    if is_array(field):
        return {_rows(field)}
    return {len(field)} if _are_unequal(field) else {len(field), _first_rows(field)}


def size_of(batch: Any) -> Size:
    """Works out a batch's size from all its fields, and says where that is a guess."""
    if stated := _stated_size(batch):
        return Size(stated)
    rows = _first_rows(batch)
    if rows is None:
        return _size_without_arrays(batch)
    could_hold_samples = isinstance(batch, list) and _are_alike(batch)
    if could_hold_samples and _is_list_of_samples(batch):
        return Size(len(batch), by_list=True)
    fields = list(_fields(batch, is_batch=True))
    first = fields.pop(next(index for index, field in enumerate(fields) if _first_rows(field) is not None))
    others = [_possible_sizes(field) for field in fields]
    if isinstance(first, PackedSequence):  # its tokens, unless the targets are for whole sequences
        sequences = int(first.batch_sizes[0])
        by_token = any(rows in sizes for sizes in others) or not any(sequences in sizes for sizes in others)
        return Size(rows if by_token else sequences)
    if not is_array(first):
        return _size_of_list(first, rows, others)
    differing = [size for size in map(_rows, fields) if size is not None]
    if differing and not any(rows in sizes for sizes in others):
        return Size(
            rows, doubt=f"its first array has {rows} rows and the next has {differing[0]}", rivals=(*differing,)
        )
    return Size(rows, or_else=len(batch) if could_hold_samples and rows != len(batch) else None)


def _is_list_of_samples(batch: list[Any]) -> bool:
    """Tells whether a list of items that are alike holds samples, or fields as the default collate function gives."""
    if _has_label(batch[0]) and not isinstance(batch[0], list):
        return True
    if isinstance(batch[0], list) or not _are_unequal(batch):
        return False
    return _is_waveform(batch[0]) or len(batch) > (_MOST_FIELDS if is_array(batch[0]) else 2)


def _size_of_list(items: Any, rows: int, others: list[set[int | None]]) -> Size:
    """Gives the size of a batch whose first arrays stand in a list. `rows` is the leading size of the first."""
    length = len(items)
    for_length = sum(length in sizes and rows not in sizes for sizes in others)
    for_rows = sum(rows in sizes and length not in sizes for sizes in others)
    if rows == length:  # the count is the same either way
        return Size(length, by_list=_are_unequal(items))
    if for_length != for_rows:
        return Size(length, by_list=True) if for_length > for_rows else Size(rows)
    if _are_unequal(items) or _is_waveform(items[0]) or _has_label(items[0]):
        sizes = [size for sizes in others for size in sizes if size is not None]
        if sizes and length not in sizes:
            doubt = f"it has a list of {length} arrays beside a field of {sizes[0]}"
            return Size(length, by_list=True, doubt=doubt, rivals=(*sizes,))
        return Size(length, by_list=True)
    is_usual = 1 < length <= _MOST_FIELDS  # as the views of one picture are
    return Size(rows, or_else=length) if is_usual else Size(rows, doubt=_either(length), rivals=(length,))


def _either(length: int) -> str:
    return f"its list of {length} may hold one array for each sample, or fields that have a row for each"


def _size_without_arrays(batch: Any) -> Size:
    """Gives the length of the first list, or else that of an object of the user's."""
    for item in [*(children(batch) or {}).values(), batch]:
        if isinstance(item, list):
            return Size(len(item))
    objects = list(filter(is_opaque, leaves(batch)))
    for holder in objects:
        with suppress(TypeError, IndexError):
            return Size(int(holder.shape[0]) if hasattr(type(holder), "shape") else len(holder))
    if not objects:
        return Size(1)
    held = getattr(objects[0], "__dict__", {}).values()
    rivals = [len(value) if isinstance(value, list) else _rows(value) for value in held]
    doubt = f"nothing tells how many samples a {type(objects[0]).__name__} holds, as a __len__ would"
    return Size(1, doubt=doubt, rivals=tuple(filter(None, rivals)))


def _rows_are_tokens(batch: Any) -> bool | None:
    """Says yes for one flat sequence of ids, and None where a flat field may hold one target token for each row."""
    arrays = [leaf for leaf in leaves(batch) if is_array(leaf)]
    flat = [array.ndim <= 1 for array in arrays]
    if not any(flat):
        return False
    first = arrays[0]
    are_ids = not first.is_floating_point() if isinstance(first, Tensor) else first.dtype.kind in "iu"
    return True if are_ids and all(flat) and batch_size(batch) == _rows(first) else None


class SizeWatch:
    """Counts the batches of one review, and refuses a guess that would weigh them wrongly.

    A guess does no harm while all its rivals stay in proportion to it. No count depends on earlier batches.

    Args:
        stated: The numbers of samples that the loader is known to put into its batches.
        scores: The counts decide a score, so a batch is also looked into if any field has a new size.

    Attributes:
        counts_tokens: Whether the first batch's size is its number of tokens; None if it may be.
    """

    def __init__(self, stated: frozenset[int] = frozenset(), *, scores: bool = False) -> None:
        self._stated, self._scores, self._by_list, self._confirmed = stated, scores, False, False
        self.counts_tokens: bool | None = None
        self._doubt: str | None = None
        self._checked: set[tuple[Any, ...]] = set()
        self._list_lengths: set[int] = set()
        self._proportions: set[tuple[Fraction, ...]] = set()

    def count(self, batch: Any) -> int:
        count = batch_size(batch)
        form: tuple[Any, ...] = count, len(batch) if type(batch) is list else 0
        if self._scores and type(batch) in (list, tuple, dict):
            fields = batch.values() if type(batch) is dict else batch
            form += tuple([field.size(0) for field in fields if type(field) is Tensor and field.ndim])
        if form not in self._checked or self._doubt:
            if not self._checked:
                self.counts_tokens = _rows_are_tokens(batch)
            self._checked.add(form)
            self._check(size_of(batch))
        return count

    def refuse_guess(self, batches: Iterable[Any] | None) -> None:
        """Refuses a guess before it can do harm, unless all `batches` are known and show that it does none."""
        if self._doubt and batches is None:
            raise _unclear(self._doubt)
        for batch in batches if self._doubt and batches else ():
            self._check(size_of(batch))

    def _check(self, size: Size) -> None:
        if size.doubt and self._stated.intersection((size.count, *size.rivals)) == {size.count}:
            self._doubt, self._confirmed = None, True  # the other fields have rows of their own, such as boxes
        if self._confirmed:
            return
        self._by_list |= size.by_list
        if size.or_else is not None:
            self._list_lengths.add(size.or_else)
        # A batch's fields stay the same in number, and no other batch has samples in their place.
        if len(self._list_lengths) + self._by_list > 1:
            raise _unclear(_either(min(self._list_lengths)))
        self._doubt = self._doubt or size.doubt
        if size.count:
            self._proportions.add(tuple(Fraction(rival, size.count) for rival in size.rivals))
        if self._doubt and (len(self._proportions) > 1 or (self._scores and size.doubt and not size.rivals)):
            raise _unclear(self._doubt)


def _unclear(doubt: str) -> UsageError:
    return UsageError(
        f"the size of a batch is unclear: {doubt}. A guess would give it the wrong weight in means and accumulated "
        "gradients; return Review(loss, count=...) with the number of samples that the loss averages over"
    )
