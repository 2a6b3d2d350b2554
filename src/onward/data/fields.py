"""The fields of a batch: picks one by its position or name, and passes those of a dict to a model.

The ready reviews and prediction share these rules.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from onward.base.errors import UsageError
from onward.base.nested import children, is_array, leaves

ID_FIELDS = ("id", "ids")

Field = str | int | Callable[[Any], Any]


def field_of(batch: Any, field: Field, what: str) -> Any:
    """Picks a field of the batch. `what` is the name of the option that chooses it."""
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


class _Parameters(NamedTuple):
    names: tuple[str, ...]
    takes_any: bool


def _parameters_of(function: Callable[..., Any], skipped: int = 0) -> _Parameters:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
    except ValueError:  # a built-in, such as the forward of a traced module
        return _Parameters((), True)
    names = tuple(
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    )
    return _Parameters(names, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters))


_parameters_of_method = cache(_parameters_of)


def _parameters(model: Any) -> _Parameters:
    forward = getattr(model, "forward", model)
    return _parameters_of_method(forward.__func__, 1) if inspect.ismethod(forward) else _parameters_of(forward)


def input_fields(model: Any, batch: Mapping[Any, Any], without: Collection[Any] = ()) -> dict[Any, Any]:
    """Gives all fields but the ids and `without`. One with no arrays, as of paths, stays if the model takes it."""
    names, takes_any = _parameters(model)
    return {
        key: value
        for key, value in batch.items()
        if key not in ID_FIELDS and key not in without and (takes_any or key in names or _has_arrays(value))
    }


def _has_arrays(value: Any) -> bool:
    return is_array(value) or any(map(is_array, leaves(value)))


def names_the_keys(model: Any, inputs: Any) -> bool:
    """Whether `inputs` is a dict of the model's several arguments, rather than its one argument."""
    if not isinstance(inputs, Mapping):
        return False
    names, takes_any = _parameters(model)
    return len(names) > 1 and names[0] in inputs and (takes_any or all(key in names for key in inputs))


def call_with_fields(model: Any, fields: Mapping[Any, Any], cure: str) -> Any:
    """Calls `model(**fields)`. A single field that the model has another name for is passed by position."""
    names, takes_any = _parameters(model)
    unknown = [key for key in fields if key not in names]
    if len(fields) == 1 and unknown and not takes_any:
        return model(*fields.values())
    if not fields or (unknown and not takes_any):
        raise UsageError(
            f"the inputs of a batch are the fields ({', '.join(map(repr, fields))}), but the model's forward takes "
            f"({', '.join(names)}); rename the fields, or {cure}"
        )
    return model(**fields)
