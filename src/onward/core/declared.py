"""Remembers settings as the script gave them, for a second start on objects that the first has changed."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from onward.core.settings import Setting


class _AsGiven:
    """Keeps values as the user gave them. What a `fit` has done to them, as a scheduler does, is no change."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._left: dict[str, Any] = {}

    def read(self, now: Mapping[str, Setting]) -> dict[str, Setting]:
        """Puts the declared value in place of each that stands as the last `fit` left it."""
        values = {name: setting.value for name, setting in now.items()}
        untouched = {name for name in values.keys() & self._left.keys() if values[name] == self._left[name]}
        self._values = values | {name: self._values[name] for name in untouched & self._values.keys()}
        return {name: setting._replace(value=self._values[name]) for name, setting in now.items()}

    def note_left(self, settings: Mapping[str, Setting]) -> None:
        self._left = {name: setting.value for name, setting in settings.items()}


class Declared(_AsGiven):
    """Does that for a trainer's settings, and in `data` for the marks of its data."""

    def __init__(self) -> None:
        super().__init__()
        self.data = _AsGiven()


# By optimizer, since a notebook's cell makes a new trainer around the one that the last fit has worked on.
_declared: WeakKeyDictionary[object, Declared] = WeakKeyDictionary()


def declared_for(optimizer: object) -> Declared:
    return _declared.setdefault(optimizer, Declared())
