"""How many samples fit the device at once, as far as running out of memory has shown."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from onward.base.batch_size import batch_size
from onward.data.microbatch import is_out_of_memory, smaller_limit, split_batch
from onward.data.reader import MicroBatch

T = TypeVar("T")


class MemoryLimit:
    """Halves the batches whenever memory runs out, and keeps to that size.

    Args:
        adapts: False where processes wait for each other within a pass, so that one cannot start it again.

    Attributes:
        samples: The limit, or None while there is none.
    """

    def __init__(self, *, adapts: bool) -> None:
        self.adapts = adapts
        self.samples: int | None = None

    def split(self, microbatches: list[MicroBatch]) -> list[MicroBatch]:
        if self.samples is None:
            return microbatches
        return [part for microbatch in microbatches for part in split_batch(microbatch, self.samples)]

    def lower(self, error: Exception, microbatches: list[MicroBatch]) -> bool:
        """Lowers the limit after a lack of memory. Gives whether these batches can now be tried in smaller parts."""
        if not self.adapts or not is_out_of_memory(error):
            return False
        largest = max(microbatches, key=lambda microbatch: batch_size(microbatch.batch))
        limit = smaller_limit(largest, self.samples)
        self.samples = limit or self.samples
        return limit is not None

    def each(self, microbatch: MicroBatch, call: Callable[[MicroBatch], T]) -> Iterator[tuple[MicroBatch, T]]:
        """Makes the call on the micro-batch, or else on parts of it that fit."""
        waiting = self.split([microbatch])
        while waiting:
            try:
                yield waiting[0], call(waiting[0])
                del waiting[0]
            except RuntimeError as error:
                if not self.lower(error, waiting[:1]):
                    raise
                waiting = self.split(waiting)
