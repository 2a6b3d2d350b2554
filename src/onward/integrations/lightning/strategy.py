"""The strategy under which Lightning's own code runs here: onward places the model, and joins the processes."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from onward.api import UsageError


class FailedElsewhereError(RuntimeError):
    """Another process has failed. It sends this in place of its value, so that nobody waits for it."""


def gathered(value: Any, processes: int) -> list[Any]:
    """Gathers the value of each process."""
    values = [value] * processes
    if processes > 1:
        dist.all_gather_object(values, value)
    if not isinstance(value, FailedElsewhereError):
        for failure in (other for other in values if isinstance(other, FailedElsewhereError)):
            raise failure
    return values


class Strategy:
    """Is mixed into Lightning's `SingleDeviceStrategy`.

    Attributes:
        files: Is told of each .ckpt that is written or removed.
        in_step: Whether a training step is in progress.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    global_rank: int
    world_size: int
    files: Any = None
    in_step = False

    root_device = property(lambda self: self.lightning_module.device if self.lightning_module else self._root_device)
    is_global_zero = property(lambda self: self.global_rank == 0)
    is_distributed = property(lambda self: self.world_size > 1)

    def backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> Any:
        """Leaves the autocast of onward's review, unless the module's own step has asked for the pass."""
        stays = torch.is_autocast_enabled(loss.device.type) and not self.lightning_module.automatic_optimization
        with torch.autocast(loss.device.type, torch.get_autocast_dtype(loss.device.type), stays, cache_enabled=False):
            return super().backward(loss, *arguments, **keywords)  # type: ignore[misc]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        if sync_grads or self.in_step:  # in an epoch's last step, some process may have no batch
            raise UsageError("from_lightning offers all_gather only at the end of an epoch, a validation or a test")
        return torch.stack(gathered(tensor.cpu(), self.world_size)).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        values = self.all_gather(tensor)
        if name in ("mean", "avg"):
            return values.sum(0) / self.world_size
        return getattr(values, {"max": "amax", "min": "amin", "product": "prod"}.get(name, name))(0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        agreed = sum(gathered(bool(decision), self.world_size))
        return agreed == self.world_size if all else agreed > 0

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return gathered(obj if self.global_rank == src else None, self.world_size)[src]

    def barrier(self, name: str | None = None) -> None:
        gathered(None, self.world_size)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero and self.files.will_write(str(filepath)):
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.files.remove(str(filepath))
