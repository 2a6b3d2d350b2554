"""Where a model's passes communicate, every process must run as many of them as any other."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from onward.base.heartbeat import Phase, during
from onward.compute.compute import Runtime
from onward.compute.distributed.world import World, on_host
from onward.data.reader import MicroBatch


def padding_batch(own: MicroBatch | None, world: World) -> MicroBatch | None:
    """Gives another process's micro-batch for one that has none, if any has one."""
    present = world.all_gather(own is not None)
    if all(present) or not any(present):
        return None
    lender = present.index(True)
    microbatch = world.all_gather(on_host(own) if world.rank == lender else None)[lender]
    return microbatch and replace(microbatch, starts_sequence=True)


def padded_batches(
    microbatches: Iterator[MicroBatch], runtime: Runtime, cut: Callable[[], bool] = lambda: False
) -> Iterator[tuple[MicroBatch, bool]]:
    """Yields this process's micro-batches until they end or are `cut`, each with whether it is its own and counts.

    Each is read before `cut` is asked, since the processes compare their data as they read the first.
    """
    while True:
        with during(Phase.LOADING):
            own = next(microbatches, None)
        if any(runtime.world.all_gather(cut())) if runtime.sharded else cut():
            return
        spare = padding_batch(own, runtime.world) if runtime.sharded else None
        if (microbatch := own or spare) is None:
            return
        yield microbatch, own is not None
