"""Trains a module of `lightning_modules` under onward, or under the real Lightning."""

import warnings

from lightning.pytorch.callbacks import Checkpoint

import onward
from tests.support import CPU
from tests.support import lightning_modules as modules


def with_onward(module, until="4 epochs", **options):
    return onward.from_lightning(
        module, **module.data() | {"until": until, "compute": CPU, "seed": 0} | module.options | options
    )


def with_lightning(module, ckpt_path=None, **options):
    package = modules.pytorch_lightning if isinstance(module, modules.Tutorial) else modules.lightning
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = any(isinstance(one, Checkpoint) for one in options.get("callbacks", ()))
    options = {"max_epochs": 4, "num_sanity_val_steps": 0} | quiet | module.lightning_options | options
    trainer, data = package.Trainer(accelerator="cpu", **options), module.data()
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, data.get("train"), data.get("val"), data.get("datamodule"), ckpt_path)
    return trainer


def subclass(base=modules.Base, **methods):
    return type("Mine", (base,), methods)()
