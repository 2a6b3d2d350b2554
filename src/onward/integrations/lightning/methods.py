"""Which of Lightning's methods a module overrides, and which of those onward cannot honour."""

import dis
import importlib
import inspect
import warnings
from itertools import pairwise
from typing import Any

from onward.api import OnwardWarning, UsageError
from onward.objects.tables import code_parts, names_in

_EVENTS = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
_HONOURED = {
    *(f"on_{stage}_{event}" for stage in ("train", "validation", "test", "predict") for event in _EVENTS),
    *(f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("prepare_data", "setup", "configure_model", "on_fit_start", "on_fit_end", "teardown"),
    *("on_save_checkpoint", "on_load_checkpoint", "on_validation_model_zero_grad", "on_predict_model_eval"),
    *(f"on_{stage}_model_{mode}" for stage in ("validation", "test") for mode in ("eval", "train")),
}
# Of Lightning 1. Lightning 2 raises for the first, and never calls the others.
_REMOVED = tuple(f"{stage}_epoch_end" for stage in ("training", "validation", "test"))
_IGNORED = (
    *(f"{stage}_step_end" for stage in ("training", "validation", "test")),
    *("on_epoch_start", "on_epoch_end", "on_batch_start", "on_batch_end", "tbptt_split_batch"),
)


def is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("lightning", "pytorch_lightning", "lightning_fabric", "torch")


def is_a(holder: object, *names: str) -> bool:
    """Tells whether a value is an instance of any of Lightning's classes of these names."""
    return any(kind.__name__ in names and is_lightnings(kind) for kind in type(holder).__mro__)


def lightning_part(holder: object, name: str) -> Any:
    """Imports a part, such as "core.hooks", of the Lightning that a module or a logger comes from."""
    is_older = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(holder).__mro__)
    return importlib.import_module(f"{'pytorch_lightning' if is_older else 'lightning.pytorch'}.{name}")


def overrides(holder: object, name: str) -> bool:
    """Tells whether the user has defined this method, in a class or on the instance."""
    if name in getattr(holder, "__dict__", ()):
        return True
    owner = next((kind for kind in type(holder).__mro__ if name in vars(kind)), None)
    if owner is None:
        return False
    return not (is_lightnings(owner) and (".core." in owner.__module__ or owner.__name__ == "Callback"))


def takes_batch_idx(step: Any) -> bool:
    """Tells whether a step takes `batch_idx`, which Lightning lets it leave out."""
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 1 or any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def refuse_what_is_not_honoured(module: Any, datamodule: Any) -> None:
    """Refuses the hooks that onward would not call. Lightning lists them, so a later version's are refused too."""
    if not is_a(module, "LightningModule"):
        raise UsageError(f"from_lightning takes an instance of a LightningModule, not {module!r:.80}")
    if datamodule is not None and not is_a(datamodule, "LightningDataModule"):
        raise UsageError(f"datamodule must be an instance of a LightningDataModule, not {datamodule!r:.80}")
    title, hooks = type(module).__name__, lightning_part(module, "core.hooks")
    for name in ("training_step", "configure_optimizers"):
        if not overrides(module, name):
            raise UsageError(f"{title} has no {name}")
    names = [name for kind in (hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks) for name in vars(kind)]
    names = [name for name in names if name[0] != "_" and name not in _HONOURED] + [*_REMOVED]
    refused = [name for name in names if overrides(module, name)]
    for stage in ("training", "validation", "test", "predict"):
        parameters = inspect.signature(getattr(module, f"{stage}_step")).parameters
        refused += [f"{stage}_step's {name}" for name in ("dataloader_iter", "optimizer_idx") if name in parameters]
    if refused:
        raise UsageError(f"from_lightning cannot honour {title}'s {', '.join(refused)}")
    for name in _IGNORED:
        if overrides(module, name) and name not in attributes_in(module):  # or it is a helper of the module's own
            message = f"{title}'s {name} is a hook of Lightning 1, which is never called, here as in Lightning 2"
            warnings.warn(message, OnwardWarning, stacklevel=4)


def reads_argument(method: Any, name: str) -> bool:
    """Tells whether a method may look at the argument of that name."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or name not in code.co_varnames[: code.co_argcount] or name in code.co_cellvars:
        return True
    loaded = [step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname]
    return any(name in (names if isinstance(names, tuple) else (names,)) for names in loaded)


def attributes_in(holder: object, of: str | None = None, *, assigned: bool = False) -> set[str]:
    """Finds the attributes that the user's methods read, or else assign, whether or not they will get there.

    Args:
        of: The name that must stand before the dot, such as "trainer", or the package "wandb".
    """
    uses = ("STORE_ATTR",) if assigned else ("LOAD_ATTR", "LOAD_METHOD")
    owners = ["LOAD_ATTR", "LOAD_FAST"] if is_a(holder, "Callback") else ["LOAD_ATTR"]  # it is given the trainer
    owners += ["LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF"] if of == "wandb" else []
    functions = [member for kind in type(holder).__mro__ if not is_lightnings(kind) for member in vars(kind).values()]
    functions = [inspect.unwrap(getattr(member, "fget", None) or member) for member in functions]
    return {
        second.argval
        for function in functions
        if inspect.isfunction(function)
        for code in code_parts(function.__code__)
        if of is None or of in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars)
        for first, second in pairwise(dis.get_instructions(code))
        if second.opname in uses and (of is None or (first.opname in owners and first.argval == of))
    }


def assigned_by_lightning(holder: object) -> set[str]:
    """Finds the attributes that Lightning's own bases of an object's class assign."""
    members = [member for base in type(holder).__mro__ if is_lightnings(base) for member in vars(base).values()]
    return {name for member in filter(inspect.isfunction, members) for name in names_in(member.__code__)[2]}
