"""How an exported file arrives, and what is said of it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onward.store.files import PARTIAL, sync, writing

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Export:
    """What was written. Print it.

    Attributes:
        path: The file.
        step: The checkpoint's step.
        difference: Of a model: the largest absolute difference of an output from the original's.
        shapes: Of a model: the shape of each input tensor, with None for a size that is free.
    """

    path: Path
    step: int
    difference: float | None = None
    shapes: tuple[Shape, ...] = ()

    def __str__(self) -> str:
        text = f"wrote {self.path}, with the weights of step {self.step}"
        if self.difference is None:
            return text
        return f"{text}; it takes {in_words(self.shapes)}; its outputs are within {self.difference:.2g} of the model's"


def in_words(shapes: tuple[Shape, ...]) -> str:
    return ", ".join(str(list(shape)).replace("None", "any") for shape in shapes) or "no tensors"


@contextmanager
def delivered(path: Path) -> Iterator[Path]:
    """As `atomically`, but under the file's own name: ONNX puts large weights into a second file, named after it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch:
            yield Path(scratch, path.name)
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                sync(file)
                file.replace(path.with_name(file.name))
        sync(path.parent)
