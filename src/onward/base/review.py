"""What a review function is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor


@dataclass(slots=True)
class Review:
    """A review function (your training step) returns this for each batch: the loss, and the values to log.

    Attributes:
        loss: A single number: the mean over the batch.
        losses: Named terms in place of `loss`, added up with the objective's weights.
        scalars: Values to average and log. One with dimensions is a value per element; a single number is
            weighted by `count`; `Last(value)` is logged without averaging.
        count: The number of samples or tokens that the loss averages over, or a dict with one per term. Batches are
            weighted by it in gradient accumulation, across processes and in the logs. By default it is the first
            tensor's leading size, times the chunk's length under `chunked`; or the `len` of a batch of your own class.
            A batch with a count of 0 is left out.
        carry: The hidden state for the next chunk, which finds it, detached, in `ctx.carry`.
        output: What whole-set metrics and hooks receive, such as `(predictions, targets)`.
        media: Histograms, images, audio, text and figures by name.

    Example:
        >>> def review(model, batch, ctx):
        ...     inputs, targets = batch
        ...     logits = model(inputs)
        ...     loss = torch.nn.functional.cross_entropy(logits, targets)
        ...     return onward.Review(loss, scalars={"accuracy": logits.argmax(1) == targets})
        >>> objective.review = review
        >>> sorted(trainer.evaluate())
        ['accuracy', 'loss']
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
    """A review function gets this as its third argument, `ctx`. It says where in the run the batch stands.

    Attributes:
        training: False in validation, tests and prediction.
        step: Completed steps.
        epoch: Completed epochs.
        carry: The hidden state that the previous chunk gave as `Review.carry`, or None at the start of a sequence.
        snapshot: True for the first batch of each logging interval and validation: the time to build costly media.
        split: The name that this batch is logged under, such as "train" or "val".
    """

    training: bool = False
    step: int = 0
    epoch: int = 0
    carry: Any = None
    snapshot: bool = False
    split: str = "val"


ReviewFunction = Callable[[Any, Any, Context], Review]
