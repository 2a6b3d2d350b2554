"""Short stand-ins for values, so that two rehearsals can be compared without keeping their tensors."""

import zlib
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.base.nested import children
from onward.compute.tensors import is_dense, take_apart
from onward.objects.experiment import ExperimentObjects, is_constant
from onward.objects.values import GENERATORS, INFERRED, PLAIN, comparable_state

Digests = dict[str, str]
_LARGE = 2**18  # elements


def _of_tensor(tensor: Tensor) -> str:
    if is_lazy(tensor) or tensor.is_meta:
        return "a tensor"
    if not is_dense(tensor):
        return f"#{zlib.crc32(repr(digests_of(take_apart(tensor))).encode()):08x}"
    tensor = tensor.detach().to_dense()
    if tensor.numel() == 1:
        return repr(tensor.item())
    raw = tensor.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    if tensor.numel() > _LARGE and len(raw) % 8 == 0:  # summed where it lies
        checksum = int(raw.view(torch.int64).sum()) % 0xFFFF_FFFB
    else:
        checksum = zlib.crc32(raw.cpu().numpy().data)
    return f"#{checksum:08x}"


def digest(value: Any) -> str:
    """Returns a number or text as it is written, and a checksum after "#" for all that is larger."""
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"#{zlib.crc32(value.tobytes()):08x}"
    if isinstance(value, PLAIN) or is_constant(value):
        text = repr(value)
    elif isinstance(value, GENERATORS):
        return f"#{zlib.crc32(repr(comparable_state(value)).encode()):08x}"
    else:
        return f"a {type(value).__name__}"
    return text if len(text) < 40 else f"#{zlib.crc32(text.encode(errors='replace')):08x}"


def digests_of(tree: Any, path: str = "") -> Digests:
    """Returns the digest of each leaf, by its path."""
    items = None if isinstance(tree, Tensor) else children(list(tree) if isinstance(tree, deque) else tree)
    if items is None:
        return {path: digest(tree)}
    return {name: text for key, item in items.items() for name, text in digests_of(item, f"{path}/{key}").items()}


def digests_of_objects(objects: ExperimentObjects) -> tuple[Digests, Digests]:
    """Digests what the user's objects hold, in a `state_dict` or not: those outside the data, and those within."""
    both: tuple[Digests, Digests] = {}, {}
    for slot in objects.walk(empty=False):
        if not (slot.own or isinstance(slot.value, (*GENERATORS, nn.Parameter))):
            continue
        path, value, digests = slot.path, slot.value, both[slot.in_data]
        if (isinstance(slot.key, str) and slot.key in INFERRED) or is_constant(slot.table.holder):
            continue
        if isinstance(value, nn.Parameter):
            digests[path + ".requires_grad"] = digest(value.requires_grad)
        elif isinstance(value, list | dict | set | deque):
            digests[path] = f"{len(value)} long"
        elif isinstance(value, Tensor | np.ndarray):
            if value.size <= _LARGE if isinstance(value, np.ndarray) else (is_lazy(value) or value.numel() <= _LARGE):
                digests[path] = digest(value)
        elif isinstance(value, (*PLAIN, *GENERATORS)) or is_constant(value):
            digests[path] = digest(value)
    return both


def differing(first: Digests, second: Digests) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def outermost(paths: list[str]) -> list[str]:
    """Names each container once, in place of its items."""
    return list(dict.fromkeys(path.partition("[")[0] for path in paths))
