"""The settings that a resumed run must share with its first start."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from onward.compute.weights import strip_compile_prefix
from onward.core.describe import described, flat

if TYPE_CHECKING:
    from onward.loop.loop import Run


def settings_of(run: Run, config: Mapping[str, Any] | None) -> dict[str, Any]:
    trainer = run.trainer
    settings: dict[str, Any] = {
        **flat("config.", config or {}),
        "seed": run.seed,
        "accumulate": trainer.accumulate,
        "batches_per_step": run.stream.batches,
        "sync_batch_norm": trainer.compute.sync_batch_norm,
        "precision": trainer.compute.precision,
        "recover": trainer.recover and repr(trainer.recover),
        **run.validator.settings(),
        **run.hooks.settings(),
    }
    for learner in run.learners:
        settings |= learner.settings()
    for reader in run.stream.readers:
        feed = reader.feed
        settings[f"{reader.name}.batch_size"] = getattr(feed.batcher, "batch_size", None)
        settings |= {f"{reader.name}.sampler.{name}": number for name, number in _sampler_numbers(feed.data).items()}
        settings[f"{reader.name}.batches"] = feed.limit
        settings[f"{reader.name}.epochs_between"] = feed.period
        settings[f"{reader.name}.chunks"] = feed.chunking and vars(feed.chunking)
    for name, module in run.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            settings[f"model.{strip_compile_prefix(name)}.p"] = module.p
    return {name: described(value) for name, value in settings.items()}


def _sampler_numbers(data: Any) -> dict[str, Any]:
    """The arguments that a batch sampler of the user's has in place of a `batch_size`, such as a number of tokens."""
    sampler = getattr(data, "batch_sampler", None)
    constructor = getattr(type(sampler), "__init__", None)
    if hasattr(sampler, "batch_size") or not inspect.isfunction(constructor):
        return {}
    names = [name for name in inspect.signature(constructor).parameters if not re.search("epoch|step|iter|rank", name)]
    return {name: value for name in names if isinstance(value := getattr(sampler, name, None), int | float)}
