"""Exports a checkpoint's weights: as safetensors, as Lightning's .ckpt, or as a folder for `from_pretrained`."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import OnwardWarning, UsageError, not_among
from onward.base.seeding import preserved_randomness
from onward.checkpoints.codec import Placement
from onward.checkpoints.find import Found
from onward.checkpoints.tensor_files import read_part
from onward.checkpoints.weights import found_weights, part_of
from onward.checkpoints.weights_file import as_dense, write_file
from onward.compute.quantised import quantised_layers
from onward.compute.weights import as_in_training, by_plain_name, swapped
from onward.extras import bars_only_on_a_terminal
from onward.loop.load import at_checkpoint
from onward.loop.trainer import Trainer
from onward.runs.layout import HOOKS
from onward.runs.outputs import Output

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A processor comes before its parts, so that a part which the model holds beside it has the last word.
_PREPROCESSORS = (
    "processing_class",
    "processor",
    "feature_extractor",
    "image_processor",
    "video_processor",
    "tokenizer",
)


def export_weights(
    found: Found, output: Output, average: bool | str | None, submodule: str | None, half: bool | str
) -> None:
    precision = _half_precision(half)
    weights = part_of(found_weights(found, average), submodule)
    if precision:
        weights = {key: _narrowed(key, value, precision) for key, value in weights.items()}
    with output.staged() as partial:
        write_file(weights, partial, step=",".join(map(str, found.steps)))


def export_ckpt(trainer: Trainer, found: Found, output: Output, average: bool | str | None) -> None:
    """Writes what the adapter's hook makes of the weights and of its own stored state. The trainer stays as it was."""
    hook = next((hook for hook in trainer.hooks if hasattr(hook, "_as_ckpt")), None)
    if hook is None or hook.name not in found.saved.hooks_with_state:
        raise UsageError("a .ckpt is for a run of from_lightning, and this is none; export to a .safetensors file")
    stored = read_part(found.saved, HOOKS, Placement())[hook.name]
    with at_checkpoint(trainer, found, average), output.staged() as partial:
        torch.save(hook._as_ckpt(stored), partial)


def _half_precision(half: bool | str) -> str:
    """Names the half precision; the name is empty for full precision."""
    precision = "fp16" if half is True else half or ""
    if precision and precision not in _HALVES:
        raise not_among("half", precision, "the half precisions", _HALVES)
    return precision


def _narrowed(key: str, value: Any, precision: str) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    value = as_dense(key, value)
    narrow = value.to(_HALVES[precision])
    if (lost := narrow.isinf() & value.isfinite()).any():
        wider = "bf16, or in full precision" if precision == "fp16" else "full precision"
        raise UsageError(f"{key} holds {value[lost][0]:.4g}, which is too large for {precision}; export it in {wider}")
    return narrow


def export_pretrained(
    trainer: Any,
    found: Found,
    output: Output,
    average: bool | str | None,
    submodule: str | None,
    *,
    half: bool | str,
    merge: bool,
    disposable: bool,
) -> None:
    """Writes a Hugging Face folder. The trainer stays as it was, unless it is `disposable`, which spares copies.

    The trainer is onward's, or one of transformers, which holds the tokenizer itself.
    """
    path, precision, model = output.path, _half_precision(half), _pretrained_part(trainer, submodule)
    if merge and not hasattr(model, "merge_and_unload"):
        raise UsageError("this model has no adapter to merge; without merge, it is written whole")
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file; name a folder to export to")
    if (origin := getattr(model, "name_or_path", "")) and Path(origin).resolve() == path:
        raise UsageError(f"{path} holds the model that this run began from; export to another folder")
    preprocessors = _preprocessors(model, trainer.model, trainer)
    with _at_checkpoint(trainer, found, average, for_good=disposable), output.staged() as partial:
        if (merge or precision) and not disposable:
            model = copy.deepcopy(model)
        if merge:  # in 16 bits, the sum would round much of the adapter away
            _untie_adapted(model)
            model = _dequantised(model).float().merge_and_unload(safe_merge=True)
        for name, parameter in model.named_parameters() if precision else ():
            parameter.data = _narrowed(name, parameter.data, precision)
        with bars_only_on_a_terminal():
            model.save_pretrained(partial)
        if hasattr(model, "merge_and_unload") and (generation := getattr(model, "generation_config", None)):
            generation.to_json_file(partial / "generation_config.json")  # peft leaves out the stop tokens
        for preprocessor in preprocessors:
            preprocessor.save_pretrained(partial)


@contextmanager
def _at_checkpoint(trainer: Any, found: Found, average: bool | str | None, *, for_good: bool) -> Iterator[None]:
    if isinstance(trainer, Trainer):
        with at_checkpoint(trainer, found, average, for_good=for_good):
            yield
    else:
        with as_in_training(trainer.model), swapped(trainer.model, found_weights(found, average)):
            yield


def _preprocessors(*holders: object) -> list[Any]:
    """Finds what prepares the model's inputs. Of each kind, that of the first holder counts."""
    found = []
    for name in _PREPROCESSORS:
        held = (getattr(holder, name, None) for holder in holders)
        # A `feature_extractor` may be layers, whose own save_pretrained would replace the weights.
        preprocessor = next((item for item in held if not isinstance(item, torch.nn.Module | None)), None)
        if hasattr(preprocessor, "save_pretrained"):
            found.append(preprocessor)
        elif preprocessor is not None:
            message = f"the model's {name} has no save_pretrained, so the folder goes without it"
            warnings.warn(message, OnwardWarning, stacklevel=1)
    return found


def _dequantised(model: Any) -> Any:
    """Puts the adapter on a quantised base's weights as floats. peft would round the sum to the base's few bits."""
    if not (quantised_layers(model) and getattr(model, "hf_quantizer", None)):
        return model
    import peft
    from transformers.pytorch_utils import Conv1D

    config, name = model.active_peft_config, model.active_adapter
    adapter = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    base = model.unload()
    transposed = [path for path, layer in base.named_modules() if getattr(layer, "source_cls", None) is Conv1D]
    base = base.dequantize(torch.float32)
    with preserved_randomness():
        for path in transposed:  # GPT-2's layers come back as linear ones, which its `from_pretrained` cannot read
            linear = base.get_submodule(path)
            layer = Conv1D(linear.out_features, linear.in_features)
            layer.weight.data, layer.bias = linear.weight.data.T.contiguous(), linear.bias
            base.set_submodule(path, layer)
        config.fan_in_fan_out = bool(transposed)
        model = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(model, adapter)
    return model


def _untie_adapted(model: Any) -> None:
    """Gives the head its own weights if it or the embedding has an adapter, whose merging would change them both."""
    if not hasattr(model, "get_output_embeddings") or (head := model.get_output_embeddings()) is None:
        return
    embedding = model.get_input_embeddings()
    adapted = any(hasattr(layer, "base_layer") for layer in (head, embedding))
    head, embedding = (getattr(layer, "base_layer", layer) for layer in (head, embedding))
    if adapted and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _pretrained_part(trainer: Trainer, submodule: str | None) -> Any:
    modules = by_plain_name(trainer.model.named_modules())
    able = [name for name, module in modules.items() if hasattr(module, "save_pretrained")]
    if (submodule or "") in able:
        return modules[submodule or ""]
    if not able:
        raise UsageError("the format pretrained is for a model of transformers or peft, and this run's is neither")
    if submodule:
        raise not_among("submodule", submodule, "the submodules with save_pretrained", filter(None, able))
    raise UsageError(f"the model itself has no save_pretrained; name a part that has as the submodule, as {able[0]}")
