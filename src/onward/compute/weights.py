"""Reads and writes a model's weights under plain keys, and looks at a model without changing it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.compute.dtensor import placed_like
from onward.core.errors import UsageError
from onward.core.nested import map_tensors


def strip_compile_prefix(name: str) -> str:
    """A key as it would be without `torch.compile`."""
    return name.replace("_orig_mod.", "").removesuffix("_orig_mod").removesuffix(".")


def module_prefixes(model: nn.Module) -> dict[nn.Module, str]:
    """What goes before the names that each module logs, as in "encoder.0/"."""
    names = {module: strip_compile_prefix(name) for name, module in model.named_modules()}
    return {module: name + "/" if name else "" for module, name in names.items()}


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {strip_compile_prefix(key): value for key, value in model.state_dict().items()}


def copy_of_weights(model: nn.Module) -> dict[str, Any]:
    copied: dict[str, Any] = map_tensors(torch.clone, weights_of(model))
    return copied


def load_into(model: nn.Module, weights: Mapping[str, Any], source: str = "the checkpoint") -> None:
    """Loads strictly. If the weights do not fit, it says how, and changes nothing."""
    current = model.state_dict(keep_vars=True)
    keys = {strip_compile_prefix(key): key for key in current}
    given = {strip_compile_prefix(key): value for key, value in weights.items()}
    problems = [f"the model's {key} is missing" for key in keys if key not in given]
    problems += [f"the model has no {key}" for key in given if key not in keys]
    for key, value in given.items():
        own = current.get(keys.get(key, ""))
        if isinstance(own, nn.Parameter) and not is_lazy(own) and own.shape != value.shape:
            problems.append(f"{key} is {tuple(value.shape)} there and {tuple(own.shape)} in the model")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UsageError(f"{source} does not fit the model: {'; '.join(problems[:5])}{more}")
    renamed = OrderedDict((keys[key], placed_like(value, current[keys[key]])) for key, value in given.items())
    renamed._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
    for key, _ in model.named_buffers(remove_duplicate=False):  # one may grow, as a memory bank does
        if key in renamed and not is_lazy(current[key]) and current[key].shape != renamed[key].shape:
            current[key].data = torch.empty_like(renamed[key], device=current[key].device)
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise UsageError(f"{source} does not fit the model: {error}") from None


@contextmanager
def swapped(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    """The model with other weights, for a while."""
    own = copy_of_weights(model)
    try:
        load_into(model, weights)
        yield
    finally:
        load_into(model, own)


def wholly_in_eval(model: nn.Module) -> bool:
    return not any(module.training for module in model.modules())


@contextmanager
def as_in_training(model: nn.Module) -> Iterator[None]:
    """The state in which checkpoints are taken, and so must be loaded: a layer may merge weights in `eval`."""
    resting = wholly_in_eval(model)
    if resting:
        model.train()
    try:
        yield
    finally:
        if resting:
            model.eval()


def state_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The buffers that a state dict holds, each with its module and name. The others are caches."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            cache = name in getattr(module, "_non_persistent_buffers_set", ())
            if buffer is not None and not cache and not is_lazy(buffer):
                yield module, name, buffer


class SavedBuffers:
    """A copy of the buffers that belong to the model's state, to be put back later."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [(module, name, each, each.detach().clone()) for module, name, each in state_buffers(model)]

    def damage(self) -> Iterator[tuple[str, Tensor]]:
        """For each buffer, a number that is not finite if the buffer has ceased to be."""
        for module, name, _, values in self._saved:
            if values.is_floating_point() and (buffer := module._buffers[name]) is not None:
                yield f"buffer {name}", buffer.detach().sum().where(values.sum().isfinite(), 0)

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            if buffer.shape != values.shape:
                buffer.resize_(values.shape)
            module._buffers[name] = buffer.copy_(values)


@contextmanager
def eval_mode(model: nn.Module, *, flags_only: bool = False) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each submodule has its own mode and buffers again.

    An overridden `train` may do more than set flags, such as merge weights and so round them. With `flags_only` it is
    not called.
    """
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]  # unless frozen
    buffers = SavedBuffers(model)
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module, _ in modes
        if type(module).set_extra_state is not nn.Module.set_extra_state
        and not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        for module, _ in modes if flags_only else ():
            module.training = False
        if not flags_only:
            model.eval()
        with torch.no_grad():  # a cache that was filled in inference mode would break training
            yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            error.add_note("onward evaluates under no_grad; enter torch.enable_grad() where gradients are needed")
        raise
    finally:
        if not flags_only:
            for module, mode in modes:
                if module is model or module.training != mode:
                    module.train(mode)
        for module, mode in modes:
            module.training = mode
        buffers.restore()
        for module, extra in extras:
            module.set_extra_state(extra)
