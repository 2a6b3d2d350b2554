"""Brings each of onward's warnings to the log of its run, wherever it is raised and whatever Python's filters say."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

P = ParamSpec("P")
T = TypeVar("T")


class _Listener(NamedTuple):
    hear: Callable[[str], None]
    kept: list[str]  # for a run that is yet to open its log
    process: int  # a forked loader worker must not write into its parent's log


_listeners: list[_Listener] = []
_of_builds: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()


def tell(text: str) -> None:
    """Gives a warning to the innermost listener."""
    for listener in _listeners[-1:]:
        if listener.process == os.getpid():
            listener.hear(text)


@contextmanager
def _innermost(hear: Callable[[str], None], kept: list[str]) -> Iterator[None]:
    _listeners.append(listener := _Listener(hear, kept, os.getpid()))
    try:
        yield
    finally:
        _listeners[:] = [other for other in _listeners if other is not listener]


@contextmanager
def listening(hear: Callable[[str], None]) -> Iterator[None]:
    """Gives `hear` the warnings that are being kept, and those that are raised meanwhile."""
    for text in [text for listener in _listeners for text in listener.kept]:
        hear(text)
    with _innermost(hear, []):
        yield


@contextmanager
def keeping(earlier: Iterable[str] = ()) -> Iterator[list[str]]:
    """Keeps the warnings that are raised meanwhile, for the log of a run that is started meanwhile."""
    kept = list(earlier)
    with _innermost(kept.append, kept):
        yield kept


def keeps_warnings(build: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that builds a trainer, so that its warnings reach the log when that trainer is fitted."""

    @functools.wraps(build)
    def built(*arguments: P.args, **keywords: P.kwargs) -> T:
        with keeping() as kept:
            trainer = build(*arguments, **keywords)
        keep_with(trainer, kept)
        return trainer

    return built


def keep_with(trainer: object, texts: list[str]) -> None:
    if texts:
        _of_builds.setdefault(trainer, []).extend(texts)


def kept_with(trainer: object) -> list[str]:
    return _of_builds.get(trainer, [])
