"""The 4-bit and 8-bit layers of bitsandbytes, which save the scales of their weights but cannot load them.

The 4-bit layer rejects those keys, and the 8-bit one does so from its first forward pass on.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onward.compute.switches import assigned
from onward.compute.tensors import same_tensors

SCALES = ("weight.absmax", "SCB")  # the keys that show a 4-bit and an 8-bit layer to be quantised
_FAST_ON_CPU = "support_avx512bf16_for_cpu"


def quantised_layers(model: nn.Module) -> dict[str, Any]:
    """Gives the layers by what their keys begin with, as in "encoder.0."."""
    if (library := sys.modules.get("bitsandbytes.nn")) is None:
        return {}
    kinds, named = (library.Linear4bit, library.Linear8bitLt), model.named_modules(remove_duplicate=False)
    return {name and name + ".": module for name, module in named if isinstance(module, kinds)}


def scales_of(layer: Any) -> dict[str, Tensor]:
    """Gives what a layer saves beside its parameters, by its own keys and not copied."""
    state: dict[str, Tensor] = {}
    layer._save_to_state_dict(state, "", keep_vars=True)
    return {key: value for key, value in state.items() if key not in layer._parameters and key not in layer._buffers}


def quantise(layer: Any) -> None:
    """Makes a layer that still holds floats ready for quantised weights. It does that when it is first moved."""
    if not scales_of(layer):
        layer.to(layer.weight.device)


@torch.no_grad()
def load_scales(layer: Any, scales: Mapping[str, Tensor]) -> None:
    own = scales_of(layer)
    if same_tensors(own, scales):  # as a frozen base's are; a CUDA graph may hold their addresses
        return
    if "SCB" in own:
        own["SCB"].copy_(scales["SCB"])
        return
    weight = layer.weight
    copies = {key.removeprefix("weight."): value.clone() for key, value in scales.items()}
    layer.quant_state = weight.quant_state = type(weight.quant_state).from_dict(copies, weight.device)
    weight.blocksize = weight.quant_state.blocksize


@contextmanager
def without_repacking(model: nn.Module) -> Iterator[None]:
    """Keeps 4-bit layers from converting their weights for good in eval mode, as they do on a CPU with AVX-512.

    That rounds the scales, so a validation would change the model that is trained, and a resumed run would differ.
    """
    with ExitStack() as undo:
        for layer in quantised_layers(model).values():
            if hasattr(layer, _FAST_ON_CPU):
                undo.enter_context(assigned(layer, _FAST_ON_CPU, False))
        yield
