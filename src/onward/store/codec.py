"""Turns nested state into JSON and named tensors, and back, without pickling or running anything."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.compute.dtensor import from_rows, is_sharded, local, rows_of
from onward.core.errors import UsageError
from onward.core.nested import children, is_record

SHARD = ".shard-"  # "model.shard-1" holds rank 1's rows of the sharded tensors of the part "model"

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class _Encoder:
    """Encodes the parts of one checkpoint. A tensor that appears twice, as tied weights do, is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, dict[str, Tensor]] = {}
        self._seen: dict[object, list[str]] = {}

    def encode(self, part: str, value: Any, path: str = "") -> Any:
        """Plain values and lists stand for themselves; all else is a dict whose first key is its kind."""

        def inner(key: object, item: Any) -> Any:
            return self.encode(part, item, f"{path}/{key}" if path else str(key))

        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(part, value, path)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return [inner(index, item) for index, item in enumerate(value)]
        if _SEQUENCES.get(kind.__name__) is kind:
            return {kind.__name__: self.encode(part, list(value), path)}
        if kind is deque:
            return {"deque": self.encode(part, list(value), path), "maxlen": value.maxlen}
        if isinstance(value, Mapping):
            factory = getattr(value.default_factory, "__name__", None) if isinstance(value, defaultdict) else None
            pairs = [[inner("key", key), inner(key, item)] for key, item in value.items()]
            if factory is not None and factory not in _FACTORIES:
                raise UsageError(f"the state '{part}/{path}' is a defaultdict of a function; store dict(...) of it")
            if factory in _FACTORIES:
                return {"dict": pairs, "default": factory}
            return {"dict": pairs, "type": kind.__name__} if kind.__name__ in _MAPPINGS else {"dict": pairs}
        if is_record(value) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            fields = {name: inner(name, item) for name, item in (children(value) or {}).items()}
            return {"record": fields, "type": _full_name(kind), "tuple": isinstance(value, tuple)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.fields:
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": self._tensor(part, raw, path), "dtype": value.dtype.str, "shape": shape}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is complex or isinstance(value, PurePath | torch.device | torch.dtype):
            return {"path" if isinstance(value, PurePath) else kind.__name__: str(value)}
        raise UsageError(
            f"the state '{part}/{path}' is of type {kind.__name__}, which a checkpoint cannot hold; a state_dict "
            "may hold tensors, arrays, numbers, text, and lists, tuples, dicts and dataclasses of these"
        )

    def _tensor(self, part: str, tensor: Tensor, path: str) -> dict[str, Any]:
        tensor = tensor.detach()
        if is_sharded(tensor):
            return self._sharded(part, tensor, path)
        if tensor.layout == torch.sparse_coo:
            pair = self.encode(part, [tensor._indices(), tensor._values()], path)
            return {"sparse": pair, "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise UsageError(f"the state '{part}/{path}' is a kind of tensor that a checkpoint cannot hold")
        if tensor.is_complex():
            return {"complex_tensor": self._tensor(part, torch.view_as_real(tensor.resolve_conj()), path)}
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg())
        # An empty tensor, or a subclass that wraps others, has no memory of its own to be recognised by.
        has_memory = tensor.numel() > 0 and tensor.data_ptr() != 0
        if identity not in self._seen or not has_memory:
            tensors = self.tensors.setdefault(part, {})
            while path in tensors or not path:
                path += "'"
            tensors[path] = tensor
            self._seen[identity] = [part, path]
        encoded: dict[str, Any] = {"tensor": self._seen[identity]}
        if not tensor.is_contiguous():  # kernels round differently on another layout
            encoded["stride"] = torch.empty_like(tensor, device="meta").stride()
        if tensor.device.type != "cpu":
            encoded["device"] = str(tensor.device)
        return encoded

    def _sharded(self, part: str, tensor: Any, path: str) -> dict[str, Any]:
        if [placement.is_shard(0) for placement in tensor.placements] != [True]:
            raise UsageError(
                f"the state '{part}/{path}' is distributed, but not by rows, so a checkpoint cannot hold it"
            )
        # Its name must be the same on every rank, so it is not looked up by its memory, which some may lack.
        mesh = tensor.device_mesh
        tensors = self.tensors.setdefault(f"{part}{SHARD}{mesh.get_rank()}", {})
        while path in tensors or not path:
            path += "'"
        tensors[path] = local(tensor)
        return {"sharded": [part, path], "shape": list(tensor.shape), "ranks": mesh.size()}


def encoded(parts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Each part as JSON, and each part's tensors by their path in it, not copied. Refuses what cannot be stored."""
    encoder = _Encoder()
    return {part: encoder.encode(part, state) for part, state in parts.items()}, encoder.tensors


@dataclass(frozen=True)
class Placement:
    """Where decoded tensors go.

    Attributes:
        device: From the device that a tensor was on, to its new one.
        mesh: The processes to shard over what was sharded. Without one, such a tensor comes back whole.
    """

    device: Callable[[str], torch.device | str] = lambda _: "cpu"
    mesh: Any = None


ON_CPU = Placement()


def _joined(tree: dict[str, Any], fetch: Callable[[str, str], Tensor], mesh: Any) -> Tensor:
    """Reads only the shards that hold wanted rows, however many processes wrote them."""
    (part, name), shape = tree["sharded"], torch.Size(tree["shape"])
    wanted = range(shape[0]) if mesh is None else rows_of(shape[0], mesh.get_rank(), mesh.size())
    held = {rank: rows_of(shape[0], rank, tree["ranks"]) for rank in range(tree["ranks"])}
    ranks = [rank for rank, rows in held.items() if rows.start < wanted.stop and wanted.start < rows.stop]
    pieces = [
        fetch(f"{part}{SHARD}{rank}", name)[
            max(wanted.start - held[rank].start, 0) : max(wanted.stop - held[rank].start, 0)
        ]
        for rank in ranks or [min(mesh.get_rank() if mesh else 0, tree["ranks"] - 1)]
    ]
    rows = torch.cat(pieces)[: len(wanted)]
    return rows if mesh is None else from_rows(rows, shape, mesh)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _record(name: str, is_tuple: bool, fields: dict[str, Any]) -> Any:
    """Rebuilds a named tuple or dataclass if its class is loaded already. Nothing is imported or called."""
    queue, seen = [tuple if is_tuple else object], set()
    found: Any = None
    while queue:
        for kind in type.__subclasses__(queue.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                queue.append(kind)
                declared = hasattr(kind, "_fields" if is_tuple else "__dataclass_fields__")
                found = kind if declared and _full_name(kind) == name else found
    if is_tuple:
        return tuple.__new__(found or namedtuple("Record", fields), fields.values())
    if found is None:
        return SimpleNamespace(**fields)
    record = object.__new__(found)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record


def decode(tree: Any, fetch: Callable[[str, str], Tensor], place: Placement) -> Any:
    """Rebuilds state in memory of its own."""

    def inner(item: Any) -> Any:
        return decode(item, fetch, place)

    if isinstance(tree, list):
        return [inner(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind, content = next(iter(tree.items()))
    match kind:
        case "tensor":
            stored = fetch(*content)
            device = place.device(tree["device"]) if "device" in tree else "cpu"
            stride = tree.get("stride", stored.stride())
            return torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device=device).copy_(stored)
        case "sharded":
            return _joined(tree, fetch, place.mesh)
        case "dict":
            items = {inner(key): inner(value) for key, value in content}
            if "default" in tree:
                return defaultdict(_FACTORIES[tree["default"]], items)
            return _MAPPINGS[tree["type"]](items) if "type" in tree else items
        case "record":
            return _record(tree["type"], tree["tuple"], {name: inner(item) for name, item in content.items()})
        case "numpy":
            array = np.frombuffer(inner(content).numpy().tobytes(), tree["dtype"])
            return array[0] if tree["shape"] is None else array.reshape(tree["shape"]).copy()
        case "sparse":
            indices, values = inner(content)
            return torch.sparse_coo_tensor(
                indices, values, tree["shape"], is_coalesced=tree["coalesced"], check_invariants=True
            )
        case "deque":
            return deque(inner(content), tree["maxlen"])
    return {**_SEQUENCES, **_SIMPLE}[kind](inner(content))


_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "complex_tensor": torch.view_as_complex,
    "bytes": base64.b64decode,
    "path": Path,
    "device": torch.device,
    "dtype": lambda name: vars(torch)[name.removeprefix("torch.")],
}
