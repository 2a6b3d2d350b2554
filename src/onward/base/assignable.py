"""Settings that are converted and checked whenever they are assigned, in a constructor or later."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from onward.base.errors import UsageError

T = TypeVar("T")


class Assignable:
    """A holder of `Setting`s."""

    _fitting = False


@contextmanager
def fitting(*holders: Assignable) -> Iterator[None]:
    """Has the holders refuse, meanwhile, a new value for each setting that a run reads only at its start."""
    before = [holder._fitting for holder in holders]
    for holder in holders:
        holder._fitting = True
    try:
        yield
    finally:
        for holder, was_fitting in zip(holders, before, strict=True):
            holder._fitting = was_fitting


class Setting(Generic[T]):
    """One attribute. It has no `__get__`, so reading it costs what reading any attribute does.

    Args:
        convert: Gives the value to keep, or raises a `UsageError`.
        derive: Given all attributes with the new value among them, gives those that follow from it.
        during_fit: Whether a run follows a new value.
    """

    def __init__(
        self,
        convert: Callable[[Any], T] = lambda value: value,
        *,
        derive: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {},
        during_fit: bool = False,
    ) -> None:
        self._convert, self._derive, self._during_fit = convert, derive, during_fit

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: Assignable, value: Any) -> None:
        if holder._fitting and not self._during_fit:
            raise UsageError(
                f"the {type(holder).__name__}'s {self._name.lstrip('_')} cannot be replaced during fit; let the data "
                "follow set_epoch, let the review follow ctx, or use Anneal"
            )
        new = {self._name: self._convert(value)}
        vars(holder).update(new | self._derive(vars(holder) | new))

    if TYPE_CHECKING:

        def __get__(self, holder: object, owner: type | None = None) -> T: ...
