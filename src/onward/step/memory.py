"""How many samples fit the device at once, as far as running out of memory has shown."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from onward.base.batch_size import batch_size
from onward.base.errors import UsageError
from onward.base.review import Context
from onward.data.microbatch import is_out_of_memory, smaller_limit, split_batch
from onward.data.reader import MicroBatch
from onward.step.additivity import parts_add_up
from onward.step.forward import ForwardPass, can_be_called_aside

T = TypeVar("T")


class MemoryLimit:
    """Halves the batches whenever memory runs out, and keeps to that size, if that changes nothing or is asked for.

    Args:
        adapts: False where processes wait for each other within a pass, so that one cannot start it again.

    Attributes:
        samples: The limit, or None while there is none.
    """

    def __init__(self, forward: ForwardPass, *, adapts: bool) -> None:
        asked = forward.runtime.compute.split_batches
        self._forward, self._may_split = forward, bool(asked)
        self.adapts = adapts and asked is not False
        self.samples: int | None = None

    def split(self, microbatches: list[MicroBatch]) -> list[MicroBatch]:
        if self.samples is None:
            return microbatches
        return [part for microbatch in microbatches for part in split_batch(microbatch, self.samples)]

    def lower(self, error: Exception, microbatches: list[MicroBatch]) -> bool:
        """Lowers the limit after a lack of memory. Gives whether these batches can now be tried in smaller parts."""
        if not self.adapts or not is_out_of_memory(error):
            return False
        limit = smaller_limit(_largest(microbatches), self.samples)
        self.samples = limit or self.samples
        return limit is not None

    def justify(self, microbatches: list[MicroBatch], context: Context) -> None:
        """Refuses a new limit unless a trial shows that it changes nothing. Call it once the error's memory is free."""
        if self._may_split or self.samples is None:
            return
        largest = _largest(microbatches)
        verdict = self._trial(largest, max(self.samples, 2), context)
        if not verdict:
            self.samples = None
            why = "no trial could show that its parts give the same result"
            if verdict is False:
                why = "its parts would give another result, as under BatchNorm, mixup or a contrastive loss"
            raise UsageError(
                f"out of memory on a {context.split} batch of {batch_size(largest.batch)} samples, and {why}. Use "
                "smaller batches or Compute(recompute=True), or split it all the same with Compute(split_batches=True)"
            )
        self._may_split = True

    def _trial(self, microbatch: MicroBatch, size: int, context: Context) -> bool | None:
        if not can_be_called_aside(self._forward.review):
            return None
        try:
            verdicts = (parts_add_up(self._forward, part, context) for part in split_batch(microbatch, size))
            return next((verdict for verdict in verdicts if verdict is not None), None)
        except Exception as error:  # a review need not take every size
            if not is_out_of_memory(error) or size <= 2:
                return None
        return self._trial(microbatch, max(size // 2, 2), context)

    def each(
        self, microbatch: MicroBatch, context: Context, call: Callable[[MicroBatch], T]
    ) -> Iterator[tuple[MicroBatch, T]]:
        """Makes the call on the micro-batch, or else on parts of it that fit."""
        waiting = self.split([microbatch])
        while waiting:
            try:
                yield waiting[0], call(waiting[0])
                del waiting[0]
                continue
            except RuntimeError as error:
                if not self.lower(error, waiting[:1]):
                    raise
            self.justify(waiting[:1], context)
            waiting = self.split(waiting)


def _largest(microbatches: list[MicroBatch]) -> MicroBatch:
    return max(microbatches, key=lambda microbatch: batch_size(microbatch.batch))
