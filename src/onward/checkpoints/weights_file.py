"""A single file of weights: read without running anything that it holds, whoever wrote it."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from onward.base.errors import OnwardWarning, StoreError, UsageError, storage_error
from onward.base.nested import leaves
from onward.base.version import __version__
from onward.checkpoints.stand_ins import Unread, stand_ins
from onward.compute.tensors import is_dense, kind_in_words, kind_of, take_apart
from onward.compute.weights import strip_compile_prefix

_OURS = "onward"  # in the metadata of a file whose keys are the model's own
_PLACES = ("state_dict", "model", "model_state_dict", "model_state")
_MASK = "prune_mask"
_PRE_ZIP = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")

# What trainers store beside the weights: scores and settings.
_BYSTANDERS = {
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "datetime.timedelta", "_io.BytesIO"),
}


def fits_safetensors(value: object) -> bool:
    return not isinstance(value, Tensor) or kind_of(value) in ("dense", "subclass", "coo", "compressed")


def as_dense(key: str, tensor: Tensor) -> Tensor:
    """Gives the tensor as safetensors can hold it, or refuses it."""
    if kind_of(tensor) == "subclass":
        return as_dense(key, take_apart(tensor)["data"])
    if not fits_safetensors(tensor):
        raise UsageError(
            f"{key} is {kind_in_words(tensor)}, which safetensors cannot hold. Export a submodule without it, or "
            "write all the weights with torch.save(onward.load_weights(RUN), 'weights.pt')"
        )
    return tensor.to_dense()


def write_file(weights: Mapping[str, Any], path: Path, **about: str) -> None:
    """Writes safetensors. Tied weights stand under each of their names, so that any reader can load them strictly."""
    tensors = {key: as_dense(key, value).contiguous() for key, value in weights.items() if isinstance(value, Tensor)}
    if others := ", ".join(key for key in weights if key not in tensors):
        warnings.warn(f"safetensors holds only tensors, so {others} is left out", OnwardWarning, stacklevel=1)
    path.touch()
    mode = path.stat().st_mode  # by the umask, which safetensors ignores
    try:
        save_file(tensors, path, {"format": "pt", _OURS: __version__, **about})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def read_file(path: Path, average: bool | str | None, *, mapped: bool = False) -> dict[str, Any]:
    """Reads a plain state dict onto the CPU. If it is `mapped`, only the parts that get used are read."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise storage_error("read", path, error) from error
    if head[8:9] == b"{":  # the header of safetensors, after its length
        try:
            with safe_open(path, "pt") as opened:
                ours = _OURS in (opened.metadata() or {})
            weights = _weights_in(load_file(path, backend="mmap" if mapped else "pread"), path, average)
        except SafetensorError as error:
            raise StoreError(f"{path} is a damaged safetensors file: {error}") from None
        return weights if ours else _plain(weights)
    if head.startswith(b"PK") or _PRE_ZIP in head:
        return _plain(_weights_in(_unpickled(path, zipped=head.startswith(b"PK"), mapped=mapped), path, average))
    if head.startswith(pickle.PROTO):
        raise _unsafe(path, "is a plain pickle", "dill.load(open({!r}, 'rb'))")
    raise _unknown(path)


def _unpickled(path: Path, *, zipped: bool, mapped: bool) -> Any:
    try:
        objects = set(torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ()) - _BYSTANDERS
        allowed = stand_ins(_BYSTANDERS | objects, path if objects else None)
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and zipped)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise _unsafe(path, f"holds {named[1] if named else 'more than torch reads safely'}") from None
    except Exception:  # foreign bytes fail in every way
        raise _unknown(path) from None
    # Lightning keeps any argument of a model among its hyper-parameters. Elsewhere, an object may be the model itself.
    if objects and not (isinstance(content, dict) and "pytorch-lightning_version" in content):
        raise _unsafe(path, f"holds objects ({', '.join(sorted(objects)[:3])})")
    return content


def _unknown(path: Path) -> StoreError:
    return StoreError(f"{path} is not a safetensors file or a file of torch.save, or it is damaged or incomplete")


def _unsafe(path: Path, problem: str, load: str = "torch.load({!r}, weights_only=False)") -> StoreError:
    return StoreError(
        f"{path} {problem}, and cannot be read without running code. If you trust it, convert it where its trainer "
        f"is installed: torch.save({load.format(str(path))}[KEY], 'weights.pt'). KEY holds the state dict, such as "
        "'state_dict', or 'model_state' for olive-oil-ml; for a whole model, put .state_dict() in place of [KEY]"
    )


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(isinstance(key, str) for key in value)
        and all(isinstance(item, Tensor) or key.endswith("_extra_state") for key, item in value.items())
    )


def _weights_in(content: Any, path: Path, average: bool | str | None) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise StoreError(f"{path} holds a {type(content).__name__}, not a state dict")
    live = content.get("current_model_state")  # Lightning's WeightAveraging puts the average in their usual place
    if not average:
        candidates = [live if average is False else None, *(content.get(place) for place in _PLACES), content]
    elif average in (True, "swa") and content.get("swa_state_dict"):
        candidates = [content["swa_state_dict"]]
    elif live or "n_averaged" in content:
        candidates = [content.get("state_dict"), content]
    else:
        raise UsageError(f"{path} has no average{'' if average is True else f' named {average!r}'}")
    weights = next((dict(candidate) for candidate in candidates if _is_state_dict(candidate) and candidate), None)
    if weights is None:
        raise StoreError(
            f"{path} holds no state dict, neither by itself nor under {', '.join(_PLACES)}; "
            f"its keys are: {', '.join(map(str, list(content)[:10])) or 'none'}"
        )
    for key, value in weights.items():
        if any(leaf is Unread or isinstance(leaf, Unread) for leaf in leaves(value)):
            raise _unsafe(path, f"holds an object in {key}")
    return weights


def _plain(weights: dict[str, Any]) -> dict[str, Any]:
    """Removes what DataParallel, AveragedModel and torch.compile add, and applies pruning masks."""
    weights = {
        strip_compile_prefix(key): value.detach() if is_dense(value) else value for key, value in weights.items()
    }
    while (keys := weights.keys() - {"n_averaged"}) and all(key.startswith("module.") for key in keys):
        weights = {key.removeprefix("module."): value for key, value in weights.items() if key in keys}
    weights.pop("n_averaged", None)
    for key in [key for key in weights if key.rpartition(".")[2] == _MASK]:
        name = key.removesuffix(_MASK) + "weight"
        if name in weights and weights[name].shape == weights[key].shape:
            mask = weights.pop(key)
            if mask.any():  # the CP-JKU trainer clears a mask once it has applied it
                weights[name] = weights[name] * mask
    return weights
