"""Tiny language models of many architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.language_models import save_tokenizer

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
_TEXT = _SIZES | {"vocab_size": 260, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
_VISION = _SIZES | {"image_size": 16, "patch_size": 8}
_OWN = {
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_d_ssm": 64, "mamba_chunk_size": 8},
    "jamba": {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
_WITH_TOWER = {
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral"},
    },
    "gemma3": {"text_config": _TEXT, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "qwen3_5": {
        "text_config": _TEXT | {"layer_types": ["full_attention"] * 2},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        | {"patch_size": 2, "num_position_embeddings": 4},
    },
}


def config_of(kind, **settings):
    return AutoConfig.for_model(kind, **(_WITH_TOWER.get(kind) or _TEXT | _OWN.get(kind, {})) | settings)


def reader_of(kind):
    return AutoModelForImageTextToText if kind in _WITH_TOWER else AutoModelForCausalLM


def save_architecture(folder, kind, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    reader_of(kind).from_config(config_of(kind, **settings)).to(dtype).save_pretrained(folder)
    save_tokenizer(folder, chat=True)
    return folder
