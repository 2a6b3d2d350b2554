"""Gives a model LoRA's adapters: new ones, or those of an earlier run."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from onward import UsageError
from onward.recipes.finetune.model import loading, off_the_hub

_ALL_LINEAR = "all-linear"


def rank_of(adapter: dict[str, Any] | None, rank: int, alpha: float | None, targets: list[str] | str | None) -> int:
    """Gives the rank that is trained. A saved `adapter` has its own, and refuses settings that it cannot follow."""
    if adapter is None:
        return rank
    own = adapter["r"], adapter["lora_alpha"]
    if targets or (rank or own[0], alpha or own[1]) != own:
        raise UsageError(
            f"the adapter keeps its layers, its rank of {own[0]} and its alpha of {own[1]}; leave out lora, lora_alpha "
            "and lora_targets, or tune the model that `onward export --merge` writes"
        )
    return int(own[0])


def with_lora(model: Any, rank: int, alpha: float | None, dropout: float, targets: list[str] | str | None) -> Any:
    """Adds new adapters. They are in float32, whatever the frozen weights are in."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha or 2 * rank, **_targets(model, targets))
    with _adding_adapters():
        try:
            return _with_dropout(get_peft_model(model, config), dropout)
        except ValueError as error:
            raise UsageError(f"peft cannot add LoRA to this model: {' '.join(str(error).split()):.400}") from None


def with_adapter(model: Any, source: str, dropout: float) -> Any:
    """Adds the adapter that is saved in `source`, to be trained further. Without `dropout`, it keeps its own."""
    from peft import PeftModel

    with _adding_adapters(), loading("an adapter", source):
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(model, source, is_trainable=True, torch_device="cpu")
        except (RuntimeError, UserWarning) as error:
            raise UsageError(f"{source} does not fit its base: {' '.join(str(error).split()):.300}") from None
    return _with_dropout(adapted, dropout)


def add_stored_adapters(model: Any, optimizer: torch.optim.Optimizer, dropout: float, stored: list[str]) -> None:
    """Adds the adapters that are among a run's `stored` weights, and that the default targets leave out."""
    from peft import LoraConfig
    from peft.functional import cast_adapter_dtype

    name, config = model.active_adapter, model.active_peft_config
    adapted = {key.removeprefix("base_model.model.").rpartition(".lora_A.")[0] for key in stored}
    if not (missing := adapted.intersection(config.exclude_modules or ())):
        return
    model.peft_config[name] = LoraConfig(r=config.r, lora_alpha=config.lora_alpha, target_modules=list(missing))
    with _adding_adapters(), torch.random.fork_rng([]):
        model.base_model.inject_adapter(model.get_base_model(), name)
    cast_adapter_dtype(model, name)
    config.target_modules, config.exclude_modules = config.target_modules | missing, config.exclude_modules - missing
    model.peft_config[name] = config
    _with_dropout(model, dropout)
    optimizer.param_groups[0]["params"] = [weight for weight in model.parameters() if weight.requires_grad]


@contextmanager
def _adding_adapters() -> Iterator[None]:
    with warnings.catch_warnings(), off_the_hub():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set")  # peft mends that itself, for GPT-2's layers
        yield


def _targets(model: Any, targets: list[str] | str | None) -> dict[str, Any]:
    """Gives the arguments of `LoraConfig` that say where adapters go."""
    names = targets.replace(",", " ").split() if isinstance(targets, str) else targets
    if not names:
        return {"target_modules": _ALL_LINEAR, "exclude_modules": _unfit_layers(model) or None}
    if names == [_ALL_LINEAR]:
        return {"target_modules": _ALL_LINEAR}
    modules = [f".{name}" for name, _ in model.named_modules()]
    stacks = [f".{name}" for name, weight in model.named_parameters() if weight.ndim == 3]  # of experts' matrices
    layers = [name for name in names if any(path.endswith(f".{name}") for path in modules)]
    experts = [name for name in names if name not in layers and any(path.endswith(f".{name}") for path in stacks)]
    if unknown := [name for name in names if name not in layers + experts]:
        paths = (name.removesuffix(".weight") for name, weight in model.named_parameters() if weight.ndim > 1)
        known = ", ".join(sorted({path.rpartition(".")[2] for path in paths}))
        raise UsageError(f"lora_targets names {unknown[0]!r}, but the model's layers are {known}")
    return {"target_modules": layers, "target_parameters": experts or None}


@torch.no_grad()
def _unfit_layers(model: Any) -> list[str]:
    """Names the linear layers on which an adapter would not work.

    Text does not call a vision tower's, a kernel may take a layer's weight, and a router may give more than its logits.
    """
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    kind = partial(re.sub, r"\d+", "*")  # four tokens do not reach every expert in a list
    called: set[str] = set()

    def note(name: str, _: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            called.add(kind(name))

    with ExitStack() as hooks:
        for name, layer in linear.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False)
    for name, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "D"):  # Mamba's fused scan includes its last projection
            called.discard(kind(f"{name}.out_proj"))
    return [name for name in linear if kind(name) not in called]


def _with_dropout(model: Any, dropout: float) -> Any:
    """Sets the dropout wherever there can be one. An adapter on stacked experts joins their weights, and has none."""
    from peft.tuners.lora.layer import LoraLayer, ParamWrapper

    if dropout:
        layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
        plain = [layer for layer in layers if not isinstance(layer, ParamWrapper)]
        for layer in plain:
            layer.lora_dropout[model.active_adapter] = nn.Dropout(dropout)
        if plain == layers:  # otherwise peft would refuse to load the export
            model.active_peft_config.lora_dropout = dropout
    return model
