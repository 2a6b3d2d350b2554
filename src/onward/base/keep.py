"""The retention rule."""

from numbers import Integral

from onward.base.durations import Duration, interval
from onward.base.errors import UsageError, whole_number


class Keep:
    """Says which checkpoints are kept. Give it as `Trainer(keep=...)`.

    Step 0, the newest checkpoint, one fallback, and whatever those two refer to are always kept.

    Args:
        best: How many of the checkpoints with the best validation scores to keep (the top k).
        every: Also save at this interval, and keep those for good. "all" keeps every checkpoint that is made.

    Example:
        >>> trainer.keep = onward.Keep(best=3, every="1000 steps")
    """

    def __init__(self, best: int = 1, every: str | Duration | None = None) -> None:
        self.best = whole_number("the number of best checkpoints to keep", best)
        self.all = every == "all"
        self.every = None if every is None or self.all else interval(every, "Keep's every")


class _AsBefore(Keep):
    """Stands for a `keep` that was left out."""


_DEFAULTS = vars(Keep())


def on_resuming(given: Keep, before: Keep) -> Keep:
    """Gives the rule for a run that has kept by `before` so far, so that a default deletes nothing."""
    return before if isinstance(given, _AsBefore) and vars(given) == _DEFAULTS else given


def as_keep(keep: object) -> Keep:
    if keep is None:
        return _AsBefore()
    if isinstance(keep, Keep):
        return keep
    if keep == "all":
        return Keep(every="all")
    if isinstance(keep, Integral):
        return Keep(keep)  # type: ignore[arg-type]
    raise UsageError(f"keep must be a number of best checkpoints, 'all' or Keep(best, every), not {keep!r}")
