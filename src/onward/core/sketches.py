"""Boils tensors down to a few numbers, from which a later start can tell how far its own are from them.

A sketch is a random projection of a sample of each tensor. It shows signs and single layers, which a norm does not,
and it depends neither on the tensors' names nor on their order.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.base.meters import read
from onward.compute.dtensor import is_sharded, local
from onward.compute.tensors import is_dense
from onward.runs.records import Sketch

_VALUES, _PROJECTIONS = 128, 6  # of each tensor; of each sketch


class _Sampled(NamedTuple):
    values: NDArray[np.float64]
    epsilon: float  # of the tensor's type


Sample = dict[object, _Sampled]
_Views = dict[object, tuple[Tensor, Tensor]]  # a tensor, and the view of its sampled values


def sample(tensors: Mapping[Any, Tensor], *, shards_only: bool = False, views: _Views | None = None) -> Sample:
    """Copies some values of each float tensor to the host. Of whole tensors, one process's copy is enough.

    Args:
        views: Is filled, and saves most of the time of a later call on the same tensors.
    """
    pieces: defaultdict[tuple[torch.device, torch.dtype], dict[object, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        known = views.get(key) if views else None
        if known is not None and known[0] is tensor and known[1].data_ptr() == tensor.data_ptr():
            piece = known[1]
        elif _is_readable(tensor) and (is_sharded(tensor) or not shards_only) and (size := local(tensor).numel()):
            piece = local(tensor).detach().reshape(-1)[:: math.ceil(size / _VALUES) | 1]
            if views is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous():
                views[key] = tensor, piece
        else:
            continue
        pieces[piece.device, piece.dtype][key] = piece
    sampled: Sample = {}
    for (_, dtype), alike in pieces.items():
        values = torch.cat(list(alike.values())).cpu().double().nan_to_num_(0, 0, 0).numpy()
        start, epsilon = 0, torch.finfo(dtype).eps
        for key, piece in alike.items():
            sampled[key] = _Sampled(values[start : (start := start + piece.numel())], epsilon)
    return sampled


def _is_readable(tensor: Tensor) -> bool:
    plain = not is_lazy(tensor) and is_dense(tensor) and tensor.layout is torch.strided and not tensor.is_meta
    return plain and tensor.is_floating_point() and tensor.itemsize > 1


def sketch(sampled: Sample, since: Sample | None = None) -> Sketch:
    """Sketches these values, or how they have changed since an earlier sample."""
    keys = list(sampled) if since is None else _changed(sampled, since)
    now = [sampled[key] for key in keys]
    if not now:
        return Sketch([0.0] * _PROJECTIONS)
    lengths = np.array([len(tensor.values) for tensor in now])
    starts = lengths.cumsum() - lengths
    values = np.concatenate([tensor.values for tensor in now])
    rounding = float(np.linalg.norm(values * np.repeat([tensor.epsilon for tensor in now], lengths)))
    if since is not None:
        values = values - np.concatenate([since[key].values for key in keys])
    places = np.arange(len(values)) - np.repeat(starts, lengths)
    by_tensor = np.add.reduceat(_directions()[:, places] * values, starts, axis=1)
    return Sketch([math.fsum(row) for row in by_tensor.tolist()], rounding)


def _changed(now: Sample, before: Sample) -> list[object]:
    pairs = ((key, tensor.values, before[key].values) for key, tensor in now.items() if key in before)
    return [key for key, new, old in pairs if len(new) == len(old) and new.tobytes() != old.tobytes()]


@cache
def _directions() -> NDArray[np.float64]:
    """Runs have stored sketches, so these must not change. `RandomState` promises that."""
    return np.random.RandomState(0).uniform(-1, 1, (_PROJECTIONS, _VALUES)) * math.sqrt(3 / _PROJECTIONS)


def norm(tensor: Tensor) -> Tensor:
    values = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_sparse().coalesce().values()
    length: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return length


def sum_of_squares(norms: Sequence[Tensor]) -> float:
    """Sums in sorted order, so that the order of the parameters does not matter."""
    return sum(sorted(length * length for length in read(norms)))


def joined(by_process: Sequence[Mapping[str, Sketch]]) -> dict[str, Sketch]:
    """Adds up the processes' sketches, under the first one's names."""
    total = {}
    for name in by_process[0]:
        parts = [sketches[name] for sketches in by_process if name in sketches]
        columns = zip(*(part.projections for part in parts), strict=True)
        total[name] = Sketch(list(map(math.fsum, columns)), math.hypot(*(part.rounding for part in parts)))
    return total


class Moves:
    """Follows the weights and buffers through a step, and sketches what each stage of it does to them.

    Args:
        trained: Parameters that count as the model's.
        objects: The user's objects by path. Any other module among them, such as a teacher, gets its own sketches.

    Attributes:
        sketches: This process's, in the order of the stages.
    """

    def __init__(
        self, model: nn.Module, trained: Collection[Tensor], objects: Mapping[str, Any], *, main: bool
    ) -> None:
        self._modules, self._trained, self._main = {"the model": model}, trained, main
        seen = set(model.modules())
        for path, value in objects.items():
            if issubclass(type(value), nn.Module) and value not in seen:  # a proxy only passes for one
                self._modules[path] = value
                seen.update(value.modules())
        self._views: _Views = {}
        self._samples = self._sample()
        self.sketches: dict[str, Sketch] = {}

    def _sample(self) -> dict[str, Sample]:
        held = {name: dict(saved_tensors(module)) for name, module in self._modules.items()}
        held["the model"] |= {id(parameter): parameter for parameter in self._trained}
        return {name: sample(tensors, shards_only=not self._main, views=self._views) for name, tensors in held.items()}

    def end_stage(self, stage: str, *, idle: bool = False) -> None:
        """Sketches what has changed since the last stage. An `idle` one is known to have changed nothing."""
        before, self._samples = self._samples, self._samples if idle else self._sample()
        for name, sampled in self._samples.items():
            self.sketches[f"what {stage} to {name}"] = sketch({} if idle else sampled, before[name])


def saved_tensors(root: nn.Module) -> Iterable[tuple[object, Tensor]]:
    """A buffer goes by its place, since a module may assign a new one at each step."""
    for module in root.modules():
        for weight in module._parameters.values():
            if weight is not None:
                yield id(weight), weight
        transient = getattr(module, "_non_persistent_buffers_set", ())
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in transient:
                yield (id(module), name), buffer
