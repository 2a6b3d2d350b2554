"""Loads a pretrained model and its tokenizer, checks that it can be trained as asked, and has it saved whole."""

import importlib
import json
import logging
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward import OnwardWarning, UsageError
from onward.extras import bars_only_on_a_terminal, require

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def model_source(model: str | os.PathLike[str]) -> str:
    """Gives a folder's absolute path, so that the run resumes from any directory; or a name on the Hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
            raise UsageError(f"{model} has no config.json; give a folder that save_pretrained has written")
        return os.path.abspath(folder)
    if not isinstance(model, str) or folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise UsageError(f"the model {os.fspath(model)!r} is neither a folder nor a name on the Hugging Face Hub")
    return model


@contextmanager
def loading(what: str, source: str) -> Iterator[None]:
    try:
        with bars_only_on_a_terminal():
            yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load {what} from {source}: {reason}") from None


def _file_in(source: str, name: str) -> str | None:
    from transformers.utils import cached_file

    with suppress(OSError):  # loading the model tells of a source that cannot be reached
        found: str | None = cached_file(source, name)
        return found
    return None


def adapter_config(source: str) -> dict[str, Any] | None:
    """Reads the settings of an adapter. Gives None for a whole model."""
    if (file := _file_in(source, "adapter_config.json")) is None:
        return None
    with loading("an adapter", source):
        config: dict[str, Any] = json.loads(Path(file).read_bytes())
    if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
        raise UsageError(f"{source} is no LoRA adapter that names its base; merge it, and give the whole model")
    return config


def base_of(source: str) -> str:
    """Gives the model that an adapter was trained on, or else `source` itself."""
    if (adapter := adapter_config(source)) is None:
        return source
    try:
        return model_source(adapter["base_model_name_or_path"])
    except UsageError as error:
        raise UsageError(f"{error}; it is the base_model_name_or_path in {source}/adapter_config.json") from None


def _config_of(base: str) -> Any:
    from transformers import AutoConfig

    with loading("a model", base):
        return AutoConfig.from_pretrained(base, trust_remote_code=False)


def load_tokenizer(source: str) -> tuple[Any, int | None, int | None]:
    """Gives the tokenizer, the most positions that the model has, and the number of its token embeddings."""
    from transformers import AutoTokenizer

    base = base_of(source)
    config = _config_of(base).get_text_config()
    source = source if source == base or _file_in(source, "tokenizer_config.json") else base
    with loading("a tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes an empty one where files are missing
        raise UsageError(f"{source} has no tokenizer; save the model's own there with save_pretrained")
    if tokenizer.eos_token_id is None:
        raise UsageError(f"the tokenizer of {source} has no end-of-text token; finetune needs a causal language model")
    limit = getattr(config, "max_position_embeddings", None)
    return tokenizer, limit if limit and limit > 0 else None, getattr(config, "vocab_size", None)


def stop_tokens_of(source: str) -> list[int]:
    """Lists the tokens at which the model's own generation ends, without loading its weights."""
    from transformers import GenerationConfig

    try:
        config = GenerationConfig.from_pretrained(source)
    except OSError:
        if (base := base_of(source)) != source:
            return stop_tokens_of(base)
        config = GenerationConfig.from_model_config(_config_of(source))
    stops = config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def load_model(source: str, precision: str | None = None, *, frozen: bool = False, in_4_bits: bool = False) -> Any:
    """Loads a model, or an adapter's base, in eval mode on the CPU.

    Trained weights are in float32. Frozen ones are in `precision`, and without one stay in bf16 if they were saved so.
    """
    import transformers

    source = base_of(source)
    config = _config_of(source)
    stays_bf16 = frozen and precision is None and config.dtype is torch.bfloat16
    dtype = torch.bfloat16 if stays_bf16 else _PRECISIONS[precision] if frozen and precision else torch.float32
    has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    # Some models, such as Mistral 3, come only with their vision tower.
    needs_tower = has_tower and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForImageTextToText if needs_tower else transformers.AutoModelForCausalLM
    quantisation = _quantisation(source, config, dtype, frozen=frozen, in_4_bits=in_4_bits)
    model, missing = _pretrained(kind, source, dtype=dtype, **quantisation)
    _refuse_missing_weights(model, source, missing, frozen=frozen)
    if has_tower:
        model.save_pretrained = partial(_save_with_tower, model, source)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # in eval mode it would round its scales for good
            layer.support_avx512bf16_for_cpu = False
    _refuse_looking_ahead(model, source)
    return model


def without_peft(model: Any) -> Any:
    """Gives the model of transformers within peft's wrapper, if there is one. Its adapters stay in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _pretrained(kind: Any, source: str, **options: Any) -> tuple[Any, list[str]]:
    """Gives a model, and the names of the weights that its files lack."""
    # On a GPU, transformers would otherwise download kernels from the Hub and run them, even for a local model.
    # A model's config may name such a kernel for its attention, too.
    options |= {"trust_remote_code": False, "use_kernels": False, "attn_implementation": None}
    with loading("a causal language model", source):
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    return model, sorted(report["missing_keys"])


def _save_with_tower(model: Any, source: str, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """Saves a model with all that its base needs for images. Of some, such as Qwen3.5, only the text part is loaded."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

    if not isinstance(model, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(_config_of(source))]):
        whole, missing = _pretrained(AutoModelForImageTextToText, source, dtype=model.dtype)
        if not missing:  # or else the base has no tower either
            whole = whole.dequantize(model.dtype) if getattr(whole, "is_quantized", False) else whole
            text_part = next(name for name, part in whole.named_modules() if type(part) is type(model.model))
            whole.set_submodule(text_part, model.model)
            whole.set_output_embeddings(model.get_output_embeddings())
            for config in (whole.config, whole.config.get_text_config()):  # merging an adapter may have untied them
                config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
            whole.generation_config, model = model.generation_config, whole
    type(model).save_pretrained(model, save_directory, **options)
    for name in _PROCESSOR_FILES:
        if file := _file_in(source, name):
            shutil.copyfile(file, Path(save_directory, name))


def _quantisation(source: str, config: Any, dtype: torch.dtype, *, frozen: bool, in_4_bits: bool) -> dict[str, Any]:
    """Gives the arguments of `from_pretrained` for a base in bitsandbytes' layers. One saved so stays as it is."""
    from transformers import BitsAndBytesConfig

    saved_so = (getattr(config, "quantization_config", None) or {}).get("quant_method") == "bitsandbytes"
    if not (in_4_bits or saved_so):
        return {}
    if not frozen:
        raise UsageError(f"the quantised weights of {source} cannot be trained; set lora to a rank, such as 8")
    require("a quantised base", "bitsandbytes", extra="qlora")
    with off_the_hub():
        importlib.import_module("bitsandbytes")
    options: dict[str, Any] = {"device_map": "cpu"}  # or every process would load it onto the first GPU
    if not saved_so:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return options


def _refuse_missing_weights(model: Any, source: str, missing: list[str], *, frozen: bool) -> None:
    if not missing:
        return
    lack = f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}"
    head = model.get_output_embeddings()
    only_head = all(model.get_submodule(name.rpartition(".")[0]) is head for name in missing)
    if frozen or not only_head:
        cure = "train it without lora" if only_head else "fetch or save the whole model again"
        raise UsageError(f"{lack}, which would {'stay' if frozen else 'be'} random; {cure}")
    warnings.warn(f"{lack}, so its head is trained from the start", OnwardWarning, stacklevel=3)


@torch.no_grad()
def _refuse_looking_ahead(model: Any, source: str) -> None:
    """Refuses a model whose first logits change with later tokens. Such a leak would only lower the loss."""
    logits = model(input_ids=torch.tensor([[1, 2, 3, 4], [1, 2, 4, 3], [4, 3, 3, 4]]), use_cache=False).logits.float()
    rounding = 0.05 * (logits[0, 2:] - logits[2, 2:]).abs().max()  # a share of what the earlier tokens rightly change
    if (logits[0, :2] - logits[1, :2]).abs().max() > rounding:
        raise UsageError(f"in {source} a token sees those after it, as in BERT; finetune needs a causal language model")


@torch.enable_grad()
def require_packing(model: Any, source: str) -> None:
    """Refuses a model in which a packed row reaches the next, as through a convolution or a recurrent layer.

    However faint such a path is at first, training can widen it. Without one, the gradient is exactly 0.
    """
    embedded: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    inputs = {"input_ids": torch.tensor([[1, 2, 3, 4]]), "position_ids": torch.tensor([[0, 1, 0, 1]])}
    # A model that takes no positions raises.
    with model.get_input_embeddings().register_forward_hook(watch), suppress(TypeError, ValueError):
        second_row = model(**inputs, use_cache=False).logits[0, 2:]
        if not torch.autograd.grad(second_row.float().logsumexp(1).sum(), embedded[0])[0][0, :2].any():
            return
    raise UsageError(f"{source} cannot keep packed examples from seeing each other; train it without pack")


def widen_with_checkpoint(model: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Has `load_state_dict` convert a bf16 base to float32 if that is how the run has it, as those of 0.2 do."""
    table = model.get_input_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is table)
    if table.dtype is torch.bfloat16 and getattr(state.get(prefix + name), "dtype", None) is torch.float32:
        model.float()
        for module in model.modules():
            if module._non_persistent_buffers_set:  # constants, such as Gemma's scale of the embeddings, were rounded
                model._init_weights(module)


@contextmanager
def off_the_hub() -> Iterator[None]:
    """Keeps the Hub offline. On some CPUs, importing bitsandbytes, as peft does, would fetch a kernel and run it."""
    from huggingface_hub import constants

    offline, muted = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(max(muted, logging.WARNING))  # two libraries would complain of that kernel's absence
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = offline
        logging.disable(muted)
