"""`self.log`: what a module logs, reduced as Lightning reduces it."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.api import UsageError

_RESERVED = {"step", "epoch", "split", "event", "checkpoint", "loss", "lr", "grad_norm"}
_JOINED_BY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": operator.add,
    "sum": operator.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Call(NamedTuple):
    """One call of `self.log`. `value` is a tensor without dimensions, or a metric."""

    name: str
    value: Any
    on_step: bool | None
    on_epoch: bool | None
    reduction: str
    batch_size: int | None
    add_dataloader_idx: bool
    sync_dist: bool
    to_loggers: bool


class Results:
    """Takes the place of Lightning's collection of results, to which `self.log` hands each value once it is checked.

    Attributes:
        calls: The calls that nobody has taken yet.
        media: The default logger's media that nobody has taken yet.
        in_bar: The names that are meant for a progress bar.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.media: dict[str, Any] = {}
        self.in_bar: set[str] = set()

    def log(
        self,
        hook: str,
        name: str,
        value: Any,
        *,
        prog_bar: bool = False,
        logger: bool = True,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        sync_dist: bool = False,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        reduction = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
        if reduction not in _JOINED_BY:
            raise UsageError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}; give mean, sum, max or min")
        if isinstance(value, Tensor) and value.dtype is not torch.float32:
            value = value.to(torch.promote_types(value.dtype, torch.float32))
        if prog_bar:
            self.in_bar.update((f"{name}_step", f"{name}_epoch") if on_step and on_epoch else (name,))
        self.calls.append(
            Call(name, value, on_step, on_epoch, reduction, batch_size, add_dataloader_idx, sync_dist, logger)
        )

    def reset(self, **_: Any) -> None:
        """Does nothing: `Totals` are reset by whoever keeps them."""

    def clear(self) -> None:
        self.calls.clear()
        self.media.clear()

    def take(self) -> list[tuple[str, Any]]:
        """Empties it where only the default logger can have been called, and gives the names with their values."""
        items = [*((call.name, call.value) for call in self.calls), *self.media.items()]
        self.clear()
        return items

    def set_aside(self) -> Callable[[], None]:
        """Empties it for a pass. Returns a function that drops what the pass has left, and puts the rest back."""
        waiting = {"calls": self.calls, "media": self.media}
        self.calls, self.media = [], {}
        return lambda: vars(self).update(waiting)


class AnyMetric:
    """Stands for the table in which `self.log` looks up a metric by its id, and which would be saved as state."""

    def get(self, identity: int, default: None = None) -> str:
        return "metric"  # `Totals` finds its path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module is Lightning's again


def step_value(call: Call) -> Tensor | None:
    """Gives the value of a single step. A metric has one only if it was called, and not merely updated."""
    if isinstance(call.value, Tensor):
        return call.value
    value = call.value._forward_cache
    return value.detach() if isinstance(value, Tensor) else None


def is_metric(value: object) -> bool:
    """Tells whether it is a metric of torchmetrics."""
    return isinstance(value, torch.nn.Module) and "_forward_cache" in vars(value)


def logged_name(name: str, split: str) -> str:
    """Returns the name in a line of the log: "acc" for "val/acc", and with a prefix if onward logs it too."""
    short = name.removeprefix(split + "/")
    return f"logged_{short}" if short in _RESERVED and (short != "loss" or split == "train") else short


def samples_in(batch: Any) -> int | None:
    """Counts a batch's samples as Lightning does: by the length of its first tensor."""
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else 1
    parts = batch if isinstance(batch, list | tuple) else batch.values() if isinstance(batch, Mapping) else None
    if parts is None:  # of an object, only its own tensors: it may refer to anything, itself included
        parts = [field for field in getattr(batch, "__dict__", {}).values() if isinstance(field, Tensor)]
    for part in parts:
        if (samples := samples_in(part)) is not None:
            return samples
    return None


class Totals:
    """The values of one epoch. All of it is plain, so that it can be saved and sent to another process.

    Attributes:
        entries: By name: the reduction, the total and the samples; or "metric", its path in the module, and 0.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self._paths: dict[int, str] = {}
        self.entries: dict[str, tuple[str, Any, int]] = {}

    def entry(self, call: Call, batch: Any) -> tuple[str, Any, int]:
        """Returns how a call is reduced, its value, and its weight. `batch` is None outside a step."""
        if not isinstance(call.value, Tensor):
            return "metric", self._path_of(call), 0
        if call.reduction != "mean":
            return call.reduction, call.value, 0
        samples = call.batch_size or (1 if batch is None else samples_in(batch))
        if samples is None:
            raise UsageError(f"the batch holds no tensor to tell its size; give self.log({call.name!r}) a batch_size")
        return "mean", call.value * samples, samples

    def _path_of(self, call: Call) -> str:
        if id(call.value) not in self._paths:
            self._paths = {id(submodule): path for path, submodule in self._module.named_modules()}
        if id(call.value) not in self._paths:
            raise UsageError(f"the metric of self.log({call.name!r}) must be an attribute of the module")
        return self._paths[id(call.value)]

    def add(self, entries: Iterable[tuple[str, tuple[str, Any, int]]]) -> None:
        for name, (reduction, value, samples) in entries:
            if name in self.entries and reduction != "metric":
                _, total, counted = self.entries[name]
                value, samples = _JOINED_BY[reduction](*_on_one_device(total, value)), counted + samples
            self.entries[name] = reduction, value, samples

    def values(self) -> dict[str, Tensor]:
        values = {}
        for name, (reduction, value, samples) in self.entries.items():
            if reduction == "metric":
                value = self._module.get_submodule(value).compute()
                if not isinstance(value, Tensor) or value.numel() != 1:
                    raise UsageError(f"the metric of self.log({name!r}) must compute a single number")
                value = value.detach()
            values[name] = value / samples if reduction == "mean" else value
        return values

    def reset(self) -> None:
        for reduction, path, _ in self.entries.values():
            if reduction == "metric":
                self._module.get_submodule(path).reset()
        self.entries = {}


def across_processes(calls: list[tuple[Call, int]]) -> Call:
    """Joins the processes' calls of one name at the end of a pass, each with the samples that its process has seen.

    A value that all agree on is that of the whole set already, unless `sync_dist` asks for its sum.
    """
    first = calls[0][0]
    values = torch.stack([call.value for call, _ in calls])
    if (values == first.value).all() and not (first.sync_dist and first.reduction == "sum"):
        return first
    if first.reduction != "mean":
        return first._replace(value=getattr(values, first.reduction)())
    weights = torch.tensor([call.batch_size or samples for call, samples in calls])
    return first._replace(value=(values * weights)[weights > 0].sum() / weights.sum())


def _on_one_device(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Puts two totals on one device; one from a checkpoint or another process is on the CPU."""
    device = second.device if first.is_cpu else first.device
    return first.to(device), second.to(device)
