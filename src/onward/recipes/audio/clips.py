"""A recording as the user listed it, and the list of what is wrong with such lists."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.recipes.checks import problems_in

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
BY_EXPOSURE = ("train", "val", "test")  # from the split that a model sees most of to the one that it sees least of


@dataclass(slots=True)
class Clip:
    """One row of a manifest, or one file of a folder.

    Attributes:
        name: Its path as listed, with forward slashes.
        path: Where it is.
        labels: As typed. A clip of a single-label task has one.
        split: "train", "val" or "test"; empty if the data does not say.
        row: Its line in the manifest; 0 for a file of a folder.
        table: The name of its manifest, if that is not the one that the user gave.
        columns: The manifest's other cells, by heading.
        checksum: Of its features, once they are made.
        sound: A digest of them, long enough to tell it from a million others.
        audible: Whether they are made and are more than silence, so that another clip with that sound is a copy.
    """

    name: str
    path: str
    labels: tuple[str, ...] = ()
    split: str = ""
    row: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    checksum: int = 0
    sound: int = 0
    audible: bool = False
    table: str | None = None

    def __str__(self) -> str:
        place = f"row {self.row} of {self.table}" if self.table else f"row {self.row}"
        return f"{place} ({self.name})" if self.row else self.name


def label_of(typed: str) -> str:
    """A label stays as typed, but for differences that nobody can see."""
    return unicodedata.normalize("NFC", typed).replace("\N{NO-BREAK SPACE}", " ")


def some(clips: Sequence[Clip], most: int = 3) -> str:
    return ", ".join(map(str, clips[:most])) + (f" and {len(clips) - most} more" if len(clips) > most else "")


class Problems:
    """Gathers what is wrong with the data, so that the user can mend all of it in one go."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._found: list[tuple[str, int, str]] = []

    def add(self, text: str, clip: Clip | None = None) -> None:
        self._found.append(("", 0, text) if clip is None else (clip.table or "", clip.row, f"{clip}: {text}"))

    def raise_if_any(self) -> None:
        if self._found:
            raise problems_in(self._source, (text for *_, text in sorted(self._found)), len(self._found))
