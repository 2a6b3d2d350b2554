"""What a run is: its settings, its model's structure, its data and its origin; and how two runs differ in these."""

import math
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from onward.base.secrets import masked
from onward.compute.weights import strip_compile_prefix
from onward.core.settings import Setting
from onward.core.sketches import Sample, sample, saved_tensors, sketch
from onward.data.fingerprint import differ_by_rounding
from onward.objects.user_code import is_users_file
from onward.runs.records import Change, RunInfo, Sketch, StartedFrom

_loaded: dict[str, tuple[object, int | None]] = {}  # each module's spec, and the checksum if it is the user's


@dataclass(frozen=True)
class Identity:
    """What a start is compared with the stored run by. `RunInfo` describes the fields that it shares.

    Attributes:
        changes: Those that the way in has found itself, such as another origin.
    """

    settings: Mapping[str, Setting]
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    contents: dict[str, dict[str, Any]] = field(default_factory=dict)
    structure: dict[str, list[str]] = field(default_factory=dict)
    built: dict[str, Sketch] = field(default_factory=dict)
    started_from: StartedFrom | None = None
    changes: list[Change] = field(default_factory=list)


def structure_of(model: nn.Module) -> dict[str, list[str]]:
    """Names the kinds of torch's own modules at each path, with `*` for numbers. The user's classes may be renamed."""
    kinds: dict[str, dict[str, None]] = {}
    for path, module in model.named_modules():
        stock = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules."))
        if stock is not nn.Module and not stock.__name__.startswith(("Lazy", "_")):
            kinds.setdefault(re.sub(r"\b\d+\b", "*", strip_compile_prefix(path)), {})[stock.__name__] = None
    return {path: list(names) for path, names in kinds.items()}


def other_modules(before: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> list[Change]:
    return [
        Change("model", f"the model had {', '.join(before[path])} at '{path}', and now has {', '.join(names)}")
        for path, names in now.items()
        if before.get(path, names) != names
    ]


def as_built(model: nn.Module) -> dict[str, Sketch]:
    """Sketches the "trained" and the "fixed" tensors. Gives nothing if the former are all constants, as zeros are."""
    sampled = sample(dict(saved_tensors(model)))
    keys = [id(weight) for weight in model.parameters() if weight.requires_grad]
    trained: Sample = {key: sampled.pop(key) for key in keys if key in sampled}
    varied = any(tensor.values.min() < tensor.values.max() for tensor in trained.values())
    return {"trained": sketch(trained), "fixed": sketch(sampled)} if varied else {}


def other_fixed_tensors(before: RunInfo, now: Identity, torch_seed: int | None) -> list[Change]:
    """Finds a swapped backbone or other class weights, which the checkpoint would overrule in silence.

    Weights may also differ by chance. That is ruled out as far as it can be: the script is seeded, it makes the very
    same trained weights, and it has been started otherwise.
    """
    old, new = before.built, now.built
    if not (old and new and old["trained"] == new["trained"]) or None in (torch_seed, before.torch_seed):
        return []
    gap = math.dist(old["fixed"].projections, new["fixed"].projections)
    if gap <= 8 * old["fixed"].rounding or is_started_alike(before):
        return []
    return [Change("model", "the script now makes other frozen weights or buffers, which the stored ones replace")]


def other_data(before: RunInfo, now: Identity, *, may_round: bool) -> tuple[list[Change], list[str]]:
    """Gives the changes of the data, and the splits whose floats differ only as other hardware may round them."""
    changes, rounded = [], []
    for split, sampled in now.data.items():
        whole, whole_before = now.contents.get(split, {}), before.contents.get(split, {})
        marks = {key: (before.data.get(split, {}).get(key, mark), mark) for key, mark in sampled.items()}
        marks |= {key: (whole_before[key], mark) for key, mark in whole.items() if key in whole_before}
        differing = {
            key: pair for key, pair in marks.items() if pair[0] != pair[1] and "cache" not in key.rpartition(" ")[2]
        }
        if keys := [key for key, pair in differing.items() if not (may_round and differ_by_rounding(*pair))]:
            kind, _, what = keys[0].partition(" ")
            where = f"{kind.partition('#')[0]} differs in its {what.partition('#')[0]}"
            changes.append(Change(f"{split}.data", f"the {split} data is not the data that it began with ({where})"))
        elif differing:
            rounded.append(split)
    return changes, rounded


def users_code() -> dict[str, int]:
    """Gives a checksum of the source of each module of the user's. That is read once for each time it is loaded."""
    checksums = {}
    for name, module in sys.modules.copy().items():
        attributes = getattr(module, "__dict__", {})
        spec, file = attributes.get("__spec__"), attributes.get("__file__")
        if spec is None or _loaded.get(name, (None,))[0] is not spec:
            _loaded[name] = spec, _checksum(file)
        if (checksum := _loaded[name][1]) is not None:
            checksums[Path(str(file)).name if name == "__main__" else name] = checksum
    return checksums


def _checksum(file: object) -> int | None:
    if isinstance(file, str) and file.endswith(".py") and is_users_file(file):
        with suppress(OSError), open(file, "rb", buffering=0) as source:
            return zlib.crc32(source.read())
    return None


def is_edited(before: RunInfo) -> bool:
    """Tells whether a file of the user's code is not as it was at the run's last start."""
    return any(before.code.get(name, checksum) != checksum for name, checksum in users_code().items())


def command() -> int:
    """Gives a checksum of this process's arguments, without the secrets, which may be rotated."""
    return _checksum_of_command(masked)


def _checksum_of_command(mask: Callable[[str], str]) -> int:
    return zlib.crc32(ascii(mask(shlex.join(sys.argv[1:]))).encode())


def is_started_alike(before: RunInfo) -> bool:
    """Tells whether the code and the command line are those of the last start, so that nobody has meant a change."""
    unmasked = _checksum_of_command(str)  # an earlier version may not have known a secret for one
    return before.command in (None, command(), unmasked) and not is_edited(before)
