"""What to evaluate, how often, and what decides the best checkpoint."""

from collections.abc import Mapping
from typing import Any

from onward.base.durations import Duration, interval
from onward.base.errors import UsageError, not_among, number_between
from onward.base.ranking import direction
from onward.base.review import ReviewFunction
from onward.data.feed import Data
from onward.metrics.scorer import as_metrics


class Validate:
    """Says what to validate on during training, how often, and which metric selects the best checkpoint.

    In a list of these, each runs at its own interval, and the first alone selects the best checkpoint.

    Args:
        data: One set, logged as `val`, or a dict of named sets. Any of them may be a function that builds it.
        every: When to validate.
        monitor: The metric that ranks checkpoints: "wer", "dev/wer" for a named set (by default the first),
            or "ema/wer" and "dev/ema/wer" for an average. None ranks nothing.
        mode: "min" or "max". By default it follows from whole words of the name; an unclear name is refused.
        metrics: Metrics over the whole set, by name. A function gets the joined `Review.output`s; an object
            with `update`, `compute` and `reset` gets each batch's. A tuple is passed as positional arguments,
            and a dict as keywords. The entries of a dict that it gives are logged as NAME/KEY, or as KEY alone if
            its name is "".
        before_training: Also validate before the first step.
        budget: The largest share of the wall time to spend on it. `every` is then the least gap.
        review: A review function in place of the objectives' own. Its named losses all have the weight 1.

    Example:
        >>> validate = onward.Validate(batches, every="5 steps", monitor="accuracy")
        >>> result = onward.Trainer(model, objective, batches, until="10 steps", validate=validate).fit()
        >>> [line["step"] for line in result.history if line["split"] == "val"]
        [5, 10]
    """

    def __init__(
        self,
        data: Data | Mapping[str, Data],
        *,
        every: str | Duration = "1 epoch",
        monitor: str | None = "loss",
        mode: str | None = None,
        metrics: Mapping[str, Any] | None = None,
        before_training: bool = False,
        budget: float | None = None,
        review: ReviewFunction | None = None,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise not_among("mode", mode, "the directions", ["min", "max"])
        if not isinstance(monitor, str | None):
            raise UsageError(f"monitor must be the name of a metric, not {monitor!r}")
        self.data = data
        self.every = interval(every, "Validate's every")
        self.monitor = monitor
        self.mode = mode or (direction(monitor) if monitor else "min")
        self.metrics = as_metrics(metrics)
        self.before_training = before_training
        self.budget = None if budget is None else number_between("Validate's budget", budget, 0, 1)
        self.review = review

    @property
    def timed(self) -> bool:
        """This is true if wall time decides when to validate."""
        return self.budget is not None or self.every.timed
