"""Loads a pretrained model and its tokenizer, and gives it LoRA's adapters."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward import OnwardWarning, UsageError
from onward.extras import bars_only_on_a_terminal


def model_source(model: str | os.PathLike[str]) -> str:
    """A folder's absolute path, so that the run resumes from any directory; or a name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if (folder / "adapter_config.json").exists():
            raise UsageError(f"{model} holds an adapter; give a whole model, as `onward export --merge` writes one")
        if not (folder / "config.json").exists():
            raise UsageError(f"{model} has no config.json; give a folder that save_pretrained has written")
        return os.path.abspath(folder)
    if not isinstance(model, str) or folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise UsageError(f"the model {os.fspath(model)!r} is neither a folder nor a name on the Hugging Face Hub")
    return model


@contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    try:
        with bars_only_on_a_terminal():
            yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load {what} from {source}: {reason}") from None


def load_tokenizer(source: str) -> tuple[Any, int | None, int | None]:
    """Gives the tokenizer, the most positions that the model has, and the number of its token embeddings."""
    from transformers import AutoConfig, AutoTokenizer

    with _loading("a model", source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
    with _loading("a tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes an empty one where files are missing
        raise UsageError(f"{source} has no tokenizer; save the model's own there with save_pretrained")
    if tokenizer.eos_token_id is None:
        raise UsageError(f"the tokenizer of {source} has no end-of-text token; finetune needs a causal language model")
    limit = getattr(config, "max_position_embeddings", None)
    return tokenizer, limit if limit and limit > 0 else None, getattr(config, "vocab_size", None)


def stop_tokens_of(source: str) -> list[int]:
    """Lists the tokens at which the model's own generation ends, without loading its weights."""
    from transformers import AutoConfig, GenerationConfig

    try:
        config = GenerationConfig.from_pretrained(source)
    except OSError:
        config = GenerationConfig.from_model_config(AutoConfig.from_pretrained(source, trust_remote_code=False))
    stops = config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def load_model(source: str, dtype: torch.dtype, *, pack: bool, frozen: bool = False) -> Any:
    from transformers import AutoModelForCausalLM

    with _loading("a causal language model", source):
        # On a GPU, transformers would otherwise download kernels from the Hub and run them, even for a local model.
        # A model's config may name such a kernel for its attention, too.
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,
            attn_implementation=None,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        lack = f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        head = model.get_output_embeddings()
        only_head = all(model.get_submodule(name.rpartition(".")[0]) is head for name in missing)
        if frozen or not only_head:
            cure = "train it without lora" if only_head else "fetch or save the whole model again"
            raise UsageError(f"{lack}, which would {'stay' if frozen else 'be'} random; {cure}")
        warnings.warn(f"{lack}, so its head is trained from the start", OnwardWarning, stacklevel=2)
    _refuse_leaks(model, source, pack=pack)
    return model


@torch.no_grad()
def _refuse_leaks(model: Any, source: str, *, pack: bool) -> None:
    """Changes half of four tokens, and looks at the logits of the other half. A leak would only lower the loss."""
    tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 4, 3], [4, 3, 3, 4]])

    def logits(**inputs: Tensor) -> Any:
        return model(input_ids=tokens, use_cache=False, **inputs).logits.float()

    plain = logits()
    rounding = 0.05 * (plain[0, 2:] - plain[2, 2:]).abs().max()  # a share of what the earlier tokens rightly change
    if (plain[0, :2] - plain[1, :2]).abs().max() > rounding:
        raise UsageError(f"in {source} a token sees those after it, as in BERT; finetune needs a causal language model")
    if pack:
        try:
            apart = logits(position_ids=torch.tensor([0, 1, 0, 1]).expand_as(tokens))
        except (TypeError, ValueError):  # it takes no positions
            apart = plain
        if (apart[0, 2:] - apart[2, 2:]).abs().max() > rounding:
            raise UsageError(f"{source} cannot keep packed examples from seeing each other; train it without pack")


@contextmanager
def _off_the_hub() -> Iterator[None]:
    """peft imports bitsandbytes if it is installed, which on some CPUs would download a kernel and run it."""
    from huggingface_hub import constants

    offline, muted = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(max(muted, logging.WARNING))  # two libraries would complain of that kernel's absence
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = offline
        logging.disable(muted)


def with_lora(model: Any, rank: int, alpha: float | None, dropout: float, targets: list[str] | None) -> Any:
    """The adapters are in float32, whatever the frozen weights are in."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=targets or "all-linear",
    )
    names = [f".{name}" for name, _ in model.named_modules()]
    if unknown := [target for target in targets or () if not any(name.endswith(f".{target}") for name in names)]:
        layers = {
            name.rpartition(".")[0].rpartition(".")[2] for name, each in model.named_parameters() if each.ndim == 2
        }
        raise UsageError(f"lora_targets names {unknown[0]!r}, but the model's layers are {', '.join(sorted(layers))}")
    with warnings.catch_warnings(), _off_the_hub():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set")  # peft mends that itself, for GPT-2's layers
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"peft cannot add LoRA to this model: {' '.join(str(error).split()):.400}") from None
