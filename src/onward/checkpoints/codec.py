"""Turns nested state into JSON and named dense tensors, and back, without pickle."""

import base64
import copyreg
import io
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.base.errors import StoreError, UsageError
from onward.base.nested import children, is_record
from onward.checkpoints import classes
from onward.compute.dtensor import from_rows, is_sharded, local, own_shard, row_placements, rows_of
from onward.compute.tensors import attributes_of, is_dense, kind_of, put_together, take_apart
from onward.runs.layout import SHARD
from onward.runs.log_file import LogCopy

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)


def _refusal(part: str, path: str, what: str, way_out: str) -> UsageError:
    return UsageError(f"the state '{part}/{path}' is {what}, which a checkpoint cannot hold; {way_out}")


def _is_raw(dtype: torch.dtype) -> bool:
    """Tells whether safetensors cannot read this dtype back, so that its bits are stored as integers."""
    known = ("float64", "float32", "float16", "bfloat16", "bool", "float8_e4m3", "float8_e5m2")
    name = str(dtype).removeprefix("torch.")
    return not (name.startswith(known) or name.removeprefix("u") in ("int8", "int16", "int32", "int64"))


class _Encoder:
    """Encodes the parts of one checkpoint. A tensor that appears twice, as tied weights do, is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, dict[str, Tensor]] = {}
        self._seen: dict[object, list[str]] = {}

    def encode(self, part: str, value: Any, path: str = "") -> Any:
        """Encodes a value. Plain values and lists stand for themselves; all else is a dict with its kind first."""

        def inner(key: object, item: Any) -> Any:
            return self.encode(part, item, f"{path}/{key}" if path else str(key))

        kind = type(value)
        if isinstance(value, Tensor):
            tensor = self._tensor(part, value, path)
            if kind is nn.Parameter and "_extra_state" in path:  # any other is copied into the one that the model has
                return {"parameter": tensor, "requires_grad": value.requires_grad}
            return tensor
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in (list, LogCopy):  # the latter is a `Result`'s history before it is read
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
        if isinstance(value, Enum) and value.name in kind.__members__:
            return {"enum": value.name, "type": classes.full_name(kind)}
        if is_record(value) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            held = children(value) or {}
            if is_record(value):  # with what __post_init__ has set beside the fields
                held |= attributes_of(value)
            fields = {name: inner(name, item) for name, item in held.items() if name != "__orig_class__"}
            return {"record": fields, "type": classes.full_name(kind), "tuple": isinstance(value, tuple)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.fields:
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": self._raw(part, value.tobytes(), path), "dtype": value.dtype.str, "shape": shape}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is bytearray:
            return {"bytearray": self._raw(part, value, path)}
        if kind is io.BytesIO and not value.closed:
            return {"BytesIO": self._raw(part, value.getvalue(), path), "position": value.tell()}
        if kind in (torch.UntypedStorage, torch.TypedStorage):
            dtype = value.dtype if kind is torch.TypedStorage else torch.uint8
            content = torch.empty(0, dtype=dtype, device=value.device).set_(value)
            return {"storage": self._tensor(part, content, path), "typed": kind is torch.TypedStorage}
        if kind is complex or isinstance(value, (PurePath, torch.device, *_CONSTANTS)):
            return {"path" if isinstance(value, PurePath) else kind.__name__: str(value)}
        return self._safe_object(part, value, path)

    def _safe_object(self, part: str, value: Any, path: str) -> dict[str, Any]:
        """Encodes what `torch.load(weights_only=True)` reads because it was given to `add_safe_globals`."""
        if (name := classes.safe_name(value)) is not None:
            return {"global": name}
        if classes.safe_name(type(value)) is not None:
            reduced: list[Any] = [*value.__reduce_ex__(2), None, None, None]
            maker, arguments, state, *items = reduced[:5]
            is_new = maker is copyreg.__newobj__  # type: ignore[attr-defined]
            if is_new:
                maker, *arguments = arguments
            if (name := classes.safe_name(maker)) is not None and items == [None, None]:
                return {
                    "object": name,
                    "new": is_new,
                    "arguments": self.encode(part, list(arguments), path),
                    "state": self.encode(part, state, path),
                }
        raise _refusal(
            part,
            path,
            f"of type {type(value).__name__}",
            "a state_dict may hold tensors, arrays, numbers, text, enums, an io.BytesIO, and lists, tuples, dicts and "
            "dataclasses of these. For a class of your own, call torch.serialization.add_safe_globals([...])",
        )

    def _raw(self, part: str, content: bytes | bytearray, path: str) -> dict[str, Any]:
        return self._tensor(part, torch.from_numpy(np.frombuffer(content, np.uint8).copy()), path)

    def _tensor(self, part: str, tensor: Tensor, path: str) -> dict[str, Any]:
        if not is_dense(tensor):
            return self._composite(part, tensor, path)
        tensor = tensor.detach()
        if is_sharded(tensor):
            return self._sharded(part, tensor, path)
        if tensor.is_meta:
            raise _refusal(part, path, "a tensor on the meta device", "give it values, with to_empty and its init")
        if tensor.layout != torch.strided:
            raise _refusal(part, path, f"a tensor of the layout {tensor.layout}", "store to_dense() of it")
        if tensor.is_complex():
            return {"complex_tensor": self._tensor(part, torch.view_as_real(tensor.resolve_conj()), path)}
        if _is_raw(tensor.dtype):
            integers = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
            return {"bits": self._tensor(part, integers, path), "dtype": str(tensor.dtype)}
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg())
        has_memory = tensor.numel() > 0 and tensor.data_ptr() != 0  # or else it cannot be recognised by that
        if identity not in self._seen or not has_memory:
            self._seen[identity] = [part, self._add(part, tensor, path)]
        encoded: dict[str, Any] = {"tensor": self._seen[identity]}
        if not tensor.is_contiguous():  # kernels round differently on another layout
            encoded["stride"] = torch.empty_like(tensor, device="meta").stride()
        if tensor.device.type != "cpu":
            encoded["device"] = str(tensor.device)
        return encoded

    def _add(self, file: str, tensor: Tensor, path: str) -> str:
        tensors = self.tensors.setdefault(file, {})
        while path in tensors or not path:
            path += "'"
        tensors[path] = tensor
        return path

    def _composite(self, part: str, tensor: Tensor, path: str) -> dict[str, Any]:
        """Encodes a sparse, nested or quantised tensor, or one of a subclass."""
        kind = kind_of(tensor)
        if kind == "quantized" and tensor.dtype in (torch.quint4x2, torch.quint2x4):
            raise _refusal(part, path, f"a tensor of {tensor.dtype}", "store its int_repr() and its scales")
        pieces = take_apart(tensor)
        if kind == "coo":
            pair = self.encode(part, [pieces["indices"], pieces["values"]], path)
            return {"sparse": pair, "shape": list(tensor.shape), "coalesced": pieces["coalesced"]}
        encoded: dict[str, Any] = {"composite": kind}
        if "class" in pieces:
            if not _may_be_filled(pieces["class"]):
                way_out = "give the class to torch.serialization.add_safe_globals"
                raise _refusal(part, path, f"a {type(tensor).__name__} with a __del__ method", way_out)
            encoded["class"] = classes.full_name(pieces.pop("class"))
            encoded["attributes"] = self.encode(part, pieces.pop("attributes"), path)
        for name, piece in pieces.items():  # a plain subclass's values stand under the tensor's own name
            encoded[name] = self.encode(part, piece, path if name == "data" else f"{path}/{name}")
        return encoded

    def _sharded(self, part: str, tensor: Any, path: str) -> dict[str, Any]:
        if tuple(tensor.placements) != row_placements(tensor.device_mesh):
            raise UsageError(
                f"the state '{part}/{path}' is distributed, but not by rows, so a checkpoint cannot hold it"
            )
        if not is_dense(rows := local(tensor)):
            raise _refusal(part, path, f"a sharded {type(rows).__name__}", "train without shard, or with plain tensors")
        # Its name must be the same on every rank, so it is not looked up by its memory, which some may lack.
        shard, shards = own_shard(tensor.device_mesh)
        name = self._add(f"{part}{SHARD}{shard}", rows, path)
        return {"sharded": [part, name], "shape": list(tensor.shape), "ranks": shards}


def _may_be_filled(kind: type) -> bool:
    """Tells whether an instance can be given stored values without running code, as a finaliser would be."""
    return not hasattr(kind, "__del__") or classes.safe_name(kind) is not None


def encoded(parts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Gives each part as JSON, and its tensors by their path in it, not copied. Refuses what cannot be stored."""
    encoder = _Encoder()
    return {part: encoder.encode(part, state) for part, state in parts.items()}, encoder.tensors


@dataclass(frozen=True)
class Placement:
    """Where decoded tensors go.

    Attributes:
        device: From the device that a tensor was on, to its new one.
        mesh: The processes to shard over what was sharded. Without one, such a tensor comes back whole.
        mapped: A whole tensor of one of these shapes stays mapped from its file, for the caller to copy rows out of.
        copied: So does a contiguous one of these shapes, which the caller will copy.
        passing: Whether a contiguous one that was on an accelerator does too, for the caller to move there again.
    """

    device: Callable[[str], torch.device | str] = lambda _: "cpu"
    mesh: Any = None
    mapped: frozenset[torch.Size] = frozenset()
    copied: frozenset[torch.Size] = frozenset()
    passing: bool = False


ON_CPU = Placement()


def _joined(tree: dict[str, Any], fetch: Callable[[str, str], Tensor], mesh: Any) -> Tensor:
    """Reads only the shards that hold wanted rows, however many processes wrote them."""
    (part, name), shape = tree["sharded"], torch.Size(tree["shape"])
    shards = range(tree["ranks"])
    if mesh is None:
        return torch.cat([fetch(f"{part}{SHARD}{shard}", name) for shard in shards])
    own, count = own_shard(mesh)
    wanted, pieces = rows_of(shape[0], own, count), []
    for shard in shards:
        held = rows_of(shape[0], shard, len(shards))
        first, last = max(wanted.start, held.start), min(wanted.stop, held.stop)
        if first < last:
            pieces.append(fetch(f"{part}{SHARD}{shard}", name)[first - held.start : last - held.start])
    if not pieces:  # a process without rows still needs their dtype
        pieces.append(fetch(f"{part}{SHARD}{min(own, shards[-1])}", name)[:0])
    return from_rows(torch.cat(pieces), shape, mesh)


def _constant(name: str) -> Any:
    found = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(found, _CONSTANTS):
        raise StoreError(f"the checkpoint holds {name}, which is no dtype or layout of this version of torch")
    return found


def _composite(kind: str, pieces: dict[str, Any]) -> Tensor:
    if "class" not in pieces:
        return put_together(kind, pieces)
    if (found := classes.find_class(pieces["class"], Tensor, _may_be_filled)) is not None:
        return put_together(kind, pieces | {"class": found})
    if kind == "wrapper":
        raise classes.not_loaded(pieces["class"])
    values: Tensor = pieces["data"]  # these mean the same without their class
    return values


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
            passes = stored.shape in place.copied or (place.passing and "device" in tree)
            if stored.shape in place.mapped or (passes and "stride" not in tree):
                return stored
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
            fields = {name: inner(item) for name, item in content.items()}
            return classes.rebuild_record(tree["type"], tree["tuple"], fields)
        case "enum":
            if (
                found := classes.find_class(tree["type"], Enum, lambda kind: content in vars(kind)["_member_map_"])
            ) is None:
                raise classes.not_loaded(f"{tree['type']}.{content}")
            return vars(found)["_member_map_"][content]
        case "object":
            maker, arguments = classes.safe_global(content), inner(tree["arguments"])
            instance = maker.__new__(maker, *arguments) if tree["new"] else maker(*arguments)
            if tree["state"] is not None:
                classes.set_state(instance, inner(tree["state"]))
            return instance
        case "composite":
            pieces = {name: inner(item) for name, item in tree.items() if name != "composite"}
            return _composite(content, pieces)
        case "bits":
            return inner(content).view(_constant(tree["dtype"]))
        case "parameter":
            return nn.Parameter(inner(content), tree["requires_grad"])
        case "storage":
            return inner(content).storage() if tree["typed"] else inner(content).untyped_storage()
        case "BytesIO":
            stream = io.BytesIO(inner(content).numpy().tobytes())
            stream.seek(tree["position"])
            return stream
        case "numpy":
            array = np.frombuffer(inner(content).numpy().tobytes(), tree["dtype"])
            return array[0] if tree["shape"] is None else array.reshape(tree["shape"]).copy()
        case "sparse":
            indices, values = inner(content)
            return put_together("coo", tree | {"indices": indices, "values": values})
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
    "bytearray": lambda content: bytearray(content.numpy().tobytes()),
    "global": classes.safe_global,
    **{kind.__name__: _constant for kind in _CONSTANTS},
}
