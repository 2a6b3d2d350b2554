"""Reads a folder of Hugging Face's `save_pretrained`, whole or sharded, a tensor at a time. It runs no stored code."""

import importlib
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from onward.base.errors import OnwardWarning, StoreError
from onward.base.seeding import preserved_randomness
from onward.checkpoints.weights_file import read_file
from onward.compute.dtensor import from_rows, is_sharded, own_shard, rows_of
from onward.compute.weights import by_plain_name, strip_compile_prefix
from onward.runs.layout import CHECKPOINTS, INFO, MANIFEST, STATE

# In the order of preference: those of transformers, diffusers and peft.
_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_CACHES = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.masked_bias$")  # older versions saved these buffers


def main_file(names: Collection[str]) -> str | None:
    """Picks the file of weights, or their index, from a folder's names. Gives None for a run or any other folder."""
    if INFO in names or CHECKPOINTS in names or (STATE in names and MANIFEST in names):
        return None
    if "config.json" not in names and "adapter_config.json" not in names:
        return next((name + _INDEX for name in _FILES if name + _INDEX in names), None)
    return next((file for name in _FILES for file in (name, name + _INDEX) if file in names), None)


def is_pretrained_folder(path: Path) -> bool:
    return main_file([file.name for file in path.glob("*")]) is not None


def is_one_shard(path: Path) -> bool:
    return re.search(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|bin)$", path.name) is not None


class PretrainedFolder(Mapping[str, Tensor]):
    """The folder's tensors under the names in its files. Each is read when it is asked for, and none is kept.

    >>> folder = PretrainedFolder(Path("distilgpt2"))
    >>> for key, name in folder.names_for(model).items():
    ...     rows = folder.rows(name, range(0, 8))
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        name = main_file([file.name for file in path.glob("*")])
        if name is None:
            raise StoreError(f"{path} is not a folder of save_pretrained, as it has no {_FILES[0]}")
        self._pickled = lru_cache(maxsize=1)(lambda file: read_file(file, None, mapped=True))
        if name.endswith(_INDEX):
            self._files = _shards_in(path / name)
        elif name.endswith(".bin"):
            self._files = dict.fromkeys(self._pickled(path / name), path / name)
        else:
            with _opened(path / name) as file:
                self._files = dict.fromkeys(file.keys(), path / name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, lambda tensor: tensor[...])

    def rows(self, name: str, rows: range) -> Tensor:
        """Reads only these rows, as a process does for its shard."""
        return self._read(name, lambda tensor: tensor[rows.start : rows.stop] if rows else tensor[:1][:0])

    def shape(self, name: str) -> tuple[int, ...]:
        if self._files[name].suffix == ".bin":
            return tuple(self._pickled(self._files[name])[name].shape)
        with _opened(self._files[name]) as file:
            return tuple(file.get_slice(name).get_shape())

    def _read(self, name: str, pick: Callable[[Any], Tensor]) -> Tensor:
        path = self._files[name]
        if path.suffix == ".bin":
            return pick(self._pickled(path)[name]).clone()
        with _opened(path) as file:
            return pick(file.get_slice(name)).clone()  # or it would change with the file

    def names_for(self, model: nn.Module) -> dict[str, str]:
        """Maps each key that is to be loaded to its name in the files.

        Tied weights are saved under one of their names, and a base model without the prefix that it has under a head.
        A name that the model has no use for stands for itself, so that a strict load lists it.
        """
        state = by_plain_name(model.state_dict(keep_vars=True).items())
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        names = {}
        for key in state:
            base = key.removeprefix("base_model.model.").replace(".base_layer.", ".")  # as without peft around it
            spellings = (key, base, base.removeprefix(prefix), prefix + base, _without_adapter_name(key))
            if name := next((spelling for spelling in spellings if spelling in self), None):
                names[key] = name
        tied = {id(state[key]): name for key, name in names.items() if isinstance(state[key], Tensor)}
        names = {key: name for key, value in state.items() if (name := names.get(key) or tied.get(id(value)))}
        ignored = [*_CACHES, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        used = set(names.values())
        others = [
            name for name in self if name not in used and not any(re.search(pattern, name) for pattern in ignored)
        ]
        return names | {name: name for name in others}


def _without_adapter_name(key: str) -> str:
    return re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", key)


def _shards_in(index: Path) -> dict[str, Path]:
    try:
        files = {key: index.with_name(name) for key, name in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StoreError(f"could not read the list of shards in {index}: {error}") from None
    if missing := sorted(file.name for file in set(files.values()) if not file.is_file()):
        raise StoreError(f"{index.parent} is incomplete: it lacks {', '.join(missing[:3])}")
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StoreError(f"{path} is a damaged safetensors file: {error}") from None


def read_pretrained(path: Path, model: nn.Module | None = None) -> dict[str, Any]:
    """Reads the whole state dict under the keys of `model`, by default of the architecture in config.json."""
    folder = PretrainedFolder(path)
    model = _skeleton(path) if model is None else model
    if model is None:
        if (config := _config(path)).get("tie_word_embeddings", "model_type" in config):
            warnings.warn(
                f"transformers is not installed or lacks the architecture of {path}, so weights that are tied may "
                "have only one of their names; fit(start_from=...) finds the others from the model",
                OnwardWarning,
                stacklevel=1,
            )
        return dict(folder)
    names, keys = folder.names_for(model), set(map(strip_compile_prefix, model.state_dict()))
    if keys - names.keys() and names.keys() - keys and (converted := _converted(folder, model)) is not None:
        return converted
    state = by_plain_name(model.state_dict(keep_vars=True).items())
    targets = {name: state.get(key) for key, name in names.items()}
    tensors = {name: _own_share(folder, name, target) for name, target in targets.items()}
    return {key: tensors[name] for key, name in names.items()}


def _own_share(folder: PretrainedFolder, name: str, target: Any) -> Tensor:
    """Reads a tensor; of a sharded parameter, only this process's rows."""
    if not is_sharded(target) or folder.shape(name) != target.shape:
        return folder[name]
    mesh = target.device_mesh
    return from_rows(folder.rows(name, rows_of(len(target), *own_shard(mesh))), target.shape, mesh)


def _config(path: Path) -> dict[str, Any]:
    """Reads the config of transformers, which an adapter's folder lacks."""
    file = path / "config.json"
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StoreError(f"could not read {file}: {error}") from None


def _skeleton(path: Path) -> nn.Module | None:
    """Builds the model without weights, if transformers is installed and has it. Only that knows what is tied."""
    try:
        name = _config(path)["architectures"][0]
        transformers = importlib.import_module("transformers")
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        config = kind.config_class.from_json_file(path / "config.json")  # which spells infinity in its own way
        config._attn_implementation = "eager"  # a config may name a kernel to download
        with torch.device("meta"), preserved_randomness():
            model: nn.Module = kind(config)
    except (ImportError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return model


def _converted(folder: PretrainedFolder, model: Any) -> dict[str, Any] | None:
    """Has transformers load the weights where it renames or joins tensors, as for a mixture's experts."""
    path = folder.path
    if (
        not type(model).__module__.startswith("transformers.")
        or _config(path).get("model_type") != model.config.model_type
    ):
        return None
    with preserved_randomness():
        loaded, report = type(model).from_pretrained(
            path, local_files_only=True, attn_implementation="eager", output_loading_info=True
        )
    weights = {key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]}
    return weights | {name: folder[name] for name in report["unexpected_keys"] if name in folder}
