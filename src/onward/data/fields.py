"""Picks a part of a batch by its position or name."""

from collections.abc import Callable, Mapping
from typing import Any

from onward.base.errors import UsageError
from onward.base.nested import children

Field = str | int | Callable[[Any], Any]


def field_of(batch: Any, field: Field, what: str) -> Any:
    """`what` is the name of the option that chooses the field."""
    if callable(field):
        return field(batch)
    if isinstance(batch, list | tuple) and isinstance(field, int) and -len(batch) <= field < len(batch):
        return batch[field]
    if isinstance(batch, Mapping) and field in batch:
        return batch[field]
    fields = children(batch)
    if fields is None:
        raise UsageError(f"a batch is a {type(batch).__name__}, which has no field {field!r} to take the {what} from")
    if field in fields:
        return fields[field]
    raise UsageError(
        f"a batch has no field {field!r} to take the {what} from; its fields are ({', '.join(map(repr, fields))}); "
        f"choose one with {what}=..."
    )
