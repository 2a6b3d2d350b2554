"""What a trainer's run is compared by when it resumes: its settings and its data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler

from onward.base.describe import described
from onward.compute.weights import strip_compile_prefix
from onward.core.feeding import StreamFeeder, is_of_a_training_set
from onward.core.settings import Setting, config_settings
from onward.data.feed import Feed
from onward.data.fingerprint import contents, fingerprint
from onward.loop.training import Training


def settings_of(
    training: Training, feeder: StreamFeeder, seed: int, config: Mapping[str, Any] | None
) -> dict[str, Setting]:
    experiment = training.experiment
    compared: dict[str, Any] = {
        "sync_batch_norm": experiment.compute.sync_batch_norm,
        "precision": experiment.compute.precision,
        "recover": experiment.recover and repr(experiment.recover),
        **training.validator.settings(),
        **training.hooks.settings(),
    }
    for train_step in training.train_steps:
        compared |= train_step.settings()
    compared |= feeder.data_settings()
    for name, module in training.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            compared[f"model.{strip_compile_prefix(name)}.p"] = module.p
    return {
        **config_settings(config, experiment.until, experiment.free),
        "seed": Setting(seed),
        **feeder.step_settings(),
        **{name: Setting(described(value)) for name, value in compared.items()},
    }


def data_marks(feeds: Mapping[str, Feed]) -> dict[str, Setting]:
    """Gives the sampled and the whole marks of each set, as settings so that `Declared` can keep them."""
    return {
        split: Setting((fingerprint(feed.data) | _dropped(split, feed), contents(feed.data)))
        for split, feed in feeds.items()
    }


def _dropped(split: str, feed: Feed) -> dict[str, bool]:
    """Notes whether training leaves out a short last batch, which shows in no step before the end of an epoch."""
    batcher: Any = feed.batcher
    with suppress(TypeError, NotImplementedError):  # it has no length
        if type(batcher) is BatchSampler and is_of_a_training_set(f"{split}."):
            sampler: Any = batcher.sampler
            return {"DataLoader drop_last": bool(batcher.drop_last)} if len(sampler) % batcher.batch_size else {}
    return {}
