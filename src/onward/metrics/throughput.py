"""Tokens a second, peak memory and model FLOPs utilisation (MFU), for each log window."""

import re
import sys

import torch
from torch import nn

from onward.base.clock import Clock
from onward.compute.blocks import blocks_of
from onward.compute.distributed.world import World

# In bf16 without sparsity, as the makers state them. The first match counts.
_PEAK_TERAFLOPS = {
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "A40": 150,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}


def peak_flops(device: torch.device) -> float | None:
    """Gives the device's peak FLOP/s, or None where that is not known, as for a slice of a GPU."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    matches = (peak * 1e12 for pattern, peak in _PEAK_TERAFLOPS.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else next(matches, None)


def peak_memory(device: torch.device) -> int | None:
    """Gives the most bytes that this process has held so far.

    torch's statistics are not reset, as a script may read them.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flops_per_token(model: nn.Module, length: float) -> float | None:
    """Gives the usual estimate for a language model: 6 for each weight, and 12 x blocks x width x length for attention.

    A frozen weight takes 4, and an embedding none unless it is also the head. Recomputation does not count. None for a
    model without an embedding, or with experts, of which a token meets only some.
    """
    modules = list(model.modules())
    embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
    if not embeddings or any("expert" in name for name, _ in model.named_parameters()):
        return None
    weights = [weight for module in modules if module not in embeddings for weight in module.parameters(recurse=False)]
    flops = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
    if not any("Attention" in type(module).__name__ for module in modules):
        return flops
    return flops + 12 * len(blocks_of(model)) * max(embedding.embedding_dim for embedding in embeddings) * length


class Throughput:
    """Measures the rates of all processes together, and the memory of the fullest."""

    def __init__(self, model: nn.Module, device: torch.device, world: World) -> None:
        self._model, self._device, self._world = model, device, world
        self._peak_flops = peak_flops(device)
        self._tokens = self._samples = 0.0

    def restart(self, clock: Clock) -> None:
        self._tokens, self._samples = clock.tokens or 0, clock.samples or 0

    def report(self, clock: Clock, seconds: float) -> dict[str, float]:
        """Gives the figures since the last report, of which time `seconds` went into training.

        Every process must call it.
        """
        tokens, samples = (clock.tokens or 0) - self._tokens, (clock.samples or 0) - self._samples
        self.restart(clock)
        figures = {}
        if tokens and samples and tokens != samples:  # a review without a count counts its samples
            figures["tokens_per_second"] = round(tokens / seconds, 1)
            if self._peak_flops and (flops := flops_per_token(self._model, tokens / samples)):
                figures["mfu"] = round(flops * tokens / seconds / (self._peak_flops * self._world.size), 4)
        if memory := max(self._world.all_gather(peak_memory(self._device) or 0)):
            figures["peak_memory_gib"] = round(memory / 2**30, 3)
        return figures
