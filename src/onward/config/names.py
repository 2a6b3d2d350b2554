"""How users name things: a setting by a flag such as `--batch-size 32`, and a recipe by its module or file."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.base.errors import UsageError, not_among

Flags = Sequence[tuple[str, str | None]]  # each setting's name, with underscores, and its text; None if it had none

# The options of all the commands that take settings, and the config key that names the recipe.
RESERVED = frozenset(
    {"recipe", "help", "version", "quiet", "config", "print_config", "run_dir", "accept_changes", "start_from"}
    | {"checkpoint", "average", "ignore_findings", "output", "out", "probabilities", "processes", "timed_steps"}
    | {"track", "restarts", "timeout", "trust_code", "overwrite"}
)
BUILT_IN = ("digits", "audio", "text", "finetune")
FORMS = f"{', '.join(BUILT_IN)}, module:function or file.py:function"

# Flags of transformers' Trainer and of TRL's commands, by the setting or option that stands for them here.
_ELSEWHERE = {
    "model": "model_name_or_path",
    "data": "dataset_name train_file",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "steps": "max_steps",
    "batch_size": "per_device_train_batch_size per_device_eval_batch_size",
    "accumulate": "gradient_accumulation_steps",
    "schedule": "lr_scheduler_type",
    "warmup": "warmup_steps warmup_ratio",
    "clip": "max_grad_norm",
    "length": "max_length max_seq_length",
    "pack": "packing",
    "precision": "bf16 fp16 dtype torch_dtype",
    "recompute": "gradient_checkpointing activation_checkpointing",
    "shard": "fsdp deepspeed",
    "lora": "use_peft lora_r",
    "lora_targets": "lora_target_modules lora_target_parameters",
    "qlora": "load_in_4bit",
    "router_loss": "router_aux_loss_coef",
    "chat_template": "chat_template_path",
    "validate_every": "eval_steps eval_strategy",
    "save_every": "save_steps save_strategy",
    "new_tokens": "max_new_tokens",
    "device": "use_cpu",
    "run_dir": "output_dir resume_from_checkpoint",
    "track": "report_to",
    "processes": "num_processes",
}


def unknown_setting(name: str, recipe: str, settings: Collection[str]) -> UsageError:
    """Builds the error for a setting that the recipe lacks. One of another library's gets its name here."""
    for ours, theirs in _ELSEWHERE.items():
        if name in theirs.split() and (ours in settings or ours in RESERVED):
            return UsageError(
                f"{recipe} has no setting {name!r}; did you mean {ours!r}? --help describes {option(ours)}"
            )
    return not_among("setting", name, f"those of {recipe}", settings)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def stored_name(recipe: str) -> str:
    """Gives the name under which a run stores a recipe: that of a file is absolute."""
    place, _, attribute = recipe.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{attribute}" if place.endswith(".py") else recipe


def import_recipe(name: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        built_in: Callable[..., Any] = getattr(importlib.import_module(f"onward.recipes.{name}"), name)
        return built_in
    place, _, attribute = stored_name(name).rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"name the recipe's function too, as in {name}:FUNCTION")
    if not place:
        wrong = not_among("recipe", name, "the built-in ones", BUILT_IN)
        raise UsageError(f"{str(wrong).removesuffix('?')}; write your own as module:function or file.py:function")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise not_among("function", attribute, f"those of {place}", [key for key in own if key[0] != "_"])
    return function


def search_working_directory() -> None:
    """Lets imports search the working directory. Do so only for code that the user has named.

    The directory may be a received run folder, with any module in it.
    """
    if not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module's name nor a file that ends in .py")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # an import in the user's own code
        raise UsageError(
            f"the recipe's module {name!r} is not found; install it, put it on PYTHONPATH, or work in its directory"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Imports it under its own name where that is free, so that class paths and spawned workers find it."""
    if not path.is_file():
        raise UsageError(f"the recipe's file {path} does not exist")
    name = re.sub(r"\W|^(?=\d)", "_", path.stem)
    while (holder := sys.modules.get(name)) is not None:
        if getattr(holder, "__file__", None) == str(path):
            return holder
        if getattr(holder, "__onward_recipe__", False):
            break  # another run's recipe of the same name
        name += "_"
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as `python file.py` does, for the modules beside it
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__onward_recipe__"] = True
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
