"""What a review function is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor


@dataclass(slots=True)
class Review:
    """The verdict on one batch.

    Attributes:
        loss: A single number: the mean over the batch.
        losses: Named terms in place of `loss`, added up with the objective's weights.
        scalars: Values to average and log. One with dimensions is a value per element; a single number is
            weighted by `count`; `Last(value)` is logged without averaging.
        count: The number of samples or tokens that the loss averages over, or a dict with one per term. By
            default it is the first tensor's leading size, times the chunk's length under `chunked`; or the
            `len` of a batch of your own class. A batch with a count of 0 is left out.
        carry: State for the next chunk, which finds it, detached, in `ctx.carry`.
        output: What whole-set metrics and hooks receive, such as `(predictions, targets)`.
        media: Histograms, images, audio, text and figures by name.
    """

    loss: Tensor | None = None
    _: KW_ONLY
    losses: Mapping[str, Tensor] | None = None
    scalars: Mapping[str, Any] | None = None
    count: float | Tensor | Mapping[str, float | Tensor] | None = None
    carry: Any = None
    output: Any = None
    media: Mapping[str, Any] | None = None


@dataclass(slots=True)
class Context:
    """Where in the run a batch is reviewed.

    Attributes:
        training: False in validation, tests and prediction.
        step: Completed steps.
        epoch: Completed epochs.
        carry: The previous chunk's `Review.carry`, or None at the start of a sequence.
        snapshot: True for the first batch of each log window and validation: the time to build costly media.
        split: The name that this batch is logged under, such as "train" or "val".
    """

    training: bool = False
    step: int = 0
    epoch: int = 0
    carry: Any = None
    snapshot: bool = False
    split: str = "val"


ReviewFunction = Callable[[Any, Any, Context], Review]
