"""Finds the blocks that a large model repeats. They are the units of sharding and of activation checkpointing."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_STACKS = (nn.Sequential, nn.TransformerEncoder, nn.TransformerDecoder)  # these always run all their layers, in order


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Finds the items with parameters of the outermost ModuleLists and Sequentials, and a ModuleDict's numbered ones.

    A ModuleDict's other items, and the lists within a block, may hold task heads or experts that not every batch uses.
    """
    return [block for block in dict.fromkeys(_outermost_items(model)) if any(True for _ in block.parameters())]


def has_forward(module: nn.Module) -> bool:
    """Whether it can be called, unlike a module that only holds others."""
    return type(module).forward is not nn.Module.forward


def outermost_callable(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the model, or its parts if it only holds them, as a GAN's does."""
    if has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_callable(child)


def _outermost_items(module: nn.Module) -> Iterator[nn.Module]:
    is_list, is_dict = isinstance(module, nn.ModuleList | nn.Sequential), isinstance(module, nn.ModuleDict)
    for name, child in module.named_children():
        is_item = is_list or (is_dict and any(map(str.isdigit, name)))
        if is_item and has_forward(child) and not _holds_blocks(child):
            yield child
        else:
            yield from _outermost_items(child)


def _holds_blocks(module: nn.Module) -> bool:
    """Whether an item is itself a whole Hugging Face model, or a stack of like layers."""
    if hasattr(module, "_no_split_modules"):
        return True
    if not isinstance(module, _STACKS):
        return False
    layers = (module if isinstance(module, nn.Sequential) else module.layers).children()
    kinds = Counter(type(layer) for layer in layers if any(True for _ in layer.children()))
    return max(kinds.values(), default=0) > 1
