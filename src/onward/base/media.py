"""What can be logged beside averaged numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import UsageError, whole_number
from onward.base.nested import as_tensor


@dataclass(slots=True)
class Last:
    """Marks a scalar that is logged as it last stood, rather than averaged."""

    value: float | Tensor


@dataclass(slots=True)
class Histogram:
    """Logs a histogram of the values. The batches of a logging interval or validation add up, in constant memory."""

    values: Any


@dataclass(slots=True)
class Image:
    """Logs a picture of the shape (H, W) or (1, 3 or 4, H, W), given as bytes or as floats from 0 to 1.

    With `normalize`, the lowest value becomes black and the highest white, as a spectrogram needs.
    """

    pixels: Any
    normalize: bool = False

    def __post_init__(self) -> None:
        pixels = as_tensor(self.pixels).detach()
        if pixels.ndim != 2 and (pixels.ndim != 3 or len(pixels) not in (1, 3, 4)):
            raise UsageError(
                f"an Image has the shape (H, W) or (1, 3 or 4, H, W), not {tuple(pixels.shape)}; "
                "pick one sample, with its channels first"
            )
        self.pixels = pixels

    def scaled(self) -> Tensor:
        """Returns the picture as it is shown: bytes on the CPU, of the shape (1, 3 or 4, H, W)."""
        pixels: Tensor = self.pixels.cpu().reshape(-1, *self.pixels.shape[-2:])
        if pixels.dtype == torch.uint8 and not self.normalize:
            return pixels
        pixels = pixels.float()
        finite = pixels[pixels.isfinite()]
        if self.normalize and len(finite):
            pixels = (pixels - finite.min()) / (finite.max() - finite.min()).clamp(min=1e-30)
        return (pixels.nan_to_num(0, 1, 0) * 255).clamp(0, 255).to(torch.uint8)


@dataclass(slots=True)
class Audio:
    """Logs one channel of sound with the sample rate `rate`. Sound that passes 1 is scaled down, not clipped."""

    samples: Any
    rate: int

    def __post_init__(self) -> None:
        self.rate = whole_number("the sample rate of Audio", self.rate)
        self.samples = as_tensor(self.samples).detach().squeeze()
        if self.samples.ndim != 1:
            raise UsageError(f"Audio takes one channel, not the shape {tuple(self.samples.shape)}")

    def scaled(self) -> Tensor:
        """Returns the sound as it is played: finite floats on the CPU, from -1 to 1."""
        samples: Tensor = self.samples.cpu().float().nan_to_num(0, 0, 0)
        return samples / samples.abs().max().clamp(min=1)


@dataclass(slots=True)
class Table:
    """Logs rows of text and numbers, such as a confusion matrix.

    TensorBoard shows the first rows. The tables of the final test are also saved as CSV.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]


def is_figure(value: object) -> bool:
    return hasattr(value, "savefig")


def is_media(value: object) -> bool:
    """Tells whether the value is logged as media. Text is a plain string, and a figure is matplotlib's."""
    return isinstance(value, Histogram | Image | Audio | Table | str) or is_figure(value)


# Buckets grow by a tenth from 1e-12 to 1e20, on both sides of zero, as TensorBoard's own do.
_GROWTH, _SMALLEST, _SIDE = 1.1, 1e-12, 774


class Buckets:
    """The counts behind a histogram. They stay on the device of the values; non-finite ones are left out."""

    def __init__(self) -> None:
        self.counts: Tensor | None = None
        self.moments = torch.zeros(0)  # lowest, highest, sum, sum of squares

    @staticmethod
    def edges() -> list[float]:
        """Gives the upper edge of each bucket."""
        positive = [_SMALLEST * _GROWTH**power for power in range(_SIDE + 1)]
        return [-edge for edge in reversed(positive[:-1])] + positive

    def add(self, values: Any) -> None:
        values = as_tensor(values).detach().flatten().float()
        if not len(values):
            return
        finite = values.isfinite()
        clean = values.where(finite, 0)
        size = ((clean.abs().log() - torch.tensor(_SMALLEST).log()) / torch.tensor(_GROWTH).log()).ceil()
        index = (size.clamp(0, _SIDE) * clean.sign()).long() + _SIDE
        counts = index.new_zeros(2 * _SIDE + 1).scatter_add_(0, index, finite.long())
        lowest, highest = values.where(finite, torch.inf).min(), values.where(finite, -torch.inf).max()
        self.merge(counts, torch.stack([lowest, highest, clean.sum(), clean.square().sum()]))

    def merge(self, counts: Tensor, moments: Tensor) -> None:
        if self.counts is not None:
            counts, old = counts + self.counts.to(counts.device), self.moments.to(moments.device)
            moments = torch.cat([old[:1].minimum(moments[:1]), old[1:2].maximum(moments[1:2]), old[2:] + moments[2:]])
        self.counts, self.moments = counts, moments
