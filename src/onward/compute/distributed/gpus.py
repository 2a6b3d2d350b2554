"""What differs where each of several processes has a GPU."""

import socket
from typing import Any

import torch
import torch.distributed as dist

from onward.base.errors import UsageError
from onward.base.nested import map_tensors, tensors_in
from onward.compute.distributed.world import World, on_host

_NEVER_SENT = 1  # a tag that no message has


def refuse_shared_gpu(device: torch.device, world: World) -> None:
    """Raises if two processes share a GPU, for which NCCL would fail later and less clearly.

    The index alone tells nothing: under SLURM, each task's may be 0.
    """
    if "nccl" not in dist.get_backend_config():  # gloo lets processes share one
        return
    gpus = world.all_gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    for host, _ in gpus:
        used = [gpu for other, gpu in gpus if other == host]
        if len(set(used)) < len(used):
            raise UsageError(
                f"the {len(used)} processes on {host} are on {len(set(used))} of its GPUs, and each needs its "
                "own; start one process for each GPU, and name no GPU by its number in Compute(device=...)"
            )


def lost_ranks(world: World) -> list[int]:
    """Lists the processes that have ended. It waits for none, and any thread may call it, during any exchange.

    gloo raises at once when a peer is gone. Under NCCL, the survivors wait in a kernel until the group's timeout, so a
    process that has stalled must ask.
    """
    lost = []
    for rank in set(range(world.size)) - {world.rank}:
        try:
            world.background.group.recv([torch.empty(1, device="cpu")], rank, _NEVER_SENT)
        except RuntimeError:  # its socket has been closed
            lost.append(rank)
    return sorted(lost)


class Parcel:
    """Tensors on their way to other processes, by way of the host."""

    def __init__(self, value: Any) -> None:
        self._value, self._from_host = on_host(value), [tensor.is_cpu for tensor in tensors_in(value)]

    def unpack(self, device: torch.device) -> Any:
        """Gives the value, with the tensors that came from the sender's device on this one."""
        from_host = iter(self._from_host)
        return map_tensors(lambda tensor: tensor if next(from_host) else tensor.to(device), self._value)
