"""What an export gives."""

from dataclasses import dataclass
from pathlib import Path

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Export:
    """`export` returns this description of what it wrote. Print it for a summary.

    Attributes:
        path: The file.
        step: The checkpoint's step.
        difference: Of a model: the largest absolute difference of an output from the original's.
        shapes: Of a model: the shape of each input tensor, with None for a size that is free.
        mean_of: The steps of the checkpoints, if the weights are the mean of several.
    """

    path: Path
    step: int
    difference: float | None = None
    shapes: tuple[Shape, ...] = ()
    mean_of: tuple[int, ...] = ()

    def __str__(self) -> str:
        text = f"wrote {self.path}, with the weights of step {self.step}"
        if self.mean_of:
            text = f"wrote {self.path}, with the mean of the weights of steps {', '.join(map(str, self.mean_of))}"
        if self.difference is None:
            return text
        return f"{text}; it takes {in_words(self.shapes)}; its outputs are within {self.difference:.2g} of the model's"


def in_words(shapes: tuple[Shape, ...]) -> str:
    return ", ".join(str(list(shape)).replace("None", "any") for shape in shapes) or "no tensors"
