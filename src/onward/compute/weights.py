"""Reads and writes a model's weights under plain keys, and looks at a model without changing it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from onward.base.errors import UsageError, listed
from onward.compute.dtensor import placed_like
from onward.compute.quantised import SCALES, load_scales, quantise, quantised_layers, scales_of
from onward.compute.resized_buffers import SavedAttributes, buffer_slots, make_room, may_be_none, note_sizes, shape_of
from onward.compute.tensors import dense_parts, exact_copy, is_dense, load_tensor, overwrite

T = TypeVar("T")


def strip_compile_prefix(name: str) -> str:
    """Gives a key as it would be without `torch.compile`."""
    return name.replace("_orig_mod.", "").removesuffix("_orig_mod").removesuffix(".")


def by_plain_name(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Names modules or tensors as without `torch.compile`. Of a compiled module and its wrapper, the inner stays."""
    return {strip_compile_prefix(name): value for name, value in named}


def module_prefixes(model: nn.Module) -> dict[nn.Module, str]:
    """Gives what goes before the names that each module logs, as in "encoder.0/"."""
    names = {module: strip_compile_prefix(name) for name, module in model.named_modules()}
    return {module: name + "/" if name else "" for module, name in names.items()}


def weights_of(model: nn.Module) -> dict[str, Any]:
    note_sizes(model)  # these weights may be loaded again once a buffer has grown
    return by_plain_name(model.state_dict().items())


def copy_of_weights(model: nn.Module) -> dict[str, Any]:
    copied: dict[str, Any] = exact_copy(weights_of(model))
    return copied


class _ExactLoading(TorchFunctionMode):
    """Takes over the `copy_` in `load_state_dict` for tensors that are not dense. The model's own hooks still run."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.copy_ and len(args) == 2 and isinstance(args[1], Tensor) and not is_dense(args[0]):
            load_tensor(*args)
            return args[0]
        return function(*args, **(kwargs or {}))


def _hint_at_submodule(own: Collection[str], given: Collection[str]) -> str:
    """Gives a hint if the model's keys stand under a prefix, as another trainer's module often has them."""
    first = next(iter(own), "")
    for prefix in (key.removesuffix(first) for key in given if key.endswith("." + first)):
        if all(prefix + key in given for key in own):
            return f". A submodule there has the model's keys: pass load_weights(..., submodule={prefix[:-1]!r})"
    return ""


def load_what_fits(model: nn.Module, weights: Mapping[str, Any], source: str) -> list[str]:
    """Loads the keys that the model has, in the shape that it has. Returns what is left out, in words."""
    own = by_plain_name(model.state_dict(keep_vars=True).items())
    given = by_plain_name(weights.items())
    misshapen = {
        key: f"{key} is {shape_of(given[key])} there and {shape_of(value)} in the model"
        for key, value in own.items()
        if key in given and isinstance(value, Tensor) and not is_lazy(value) and shape_of(value) != shape_of(given[key])
    }
    for prefix, layer in quantised_layers(model).items():  # codes mean nothing without their scales
        keys = [strip_compile_prefix(prefix + key) for key in ("weight", *scales_of(layer))]
        if any(key not in given for key in keys) or keys[0] in misshapen:
            misshapen = {key: f"{key} is not quantised as in the model" for key in keys if key in given} | misshapen
        else:  # their shapes follow from the block size, and from the length of a text of settings
            misshapen = {key: text for key, text in misshapen.items() if key not in keys}
    fitting = {key: value for key, value in given.items() if key in own and key not in misshapen}
    if not fitting:
        raise UsageError(f"no key of {source} fits the model{_hint_at_submodule(own, given)}")
    by_tensor = {id(own[key]): value for key, value in fitting.items() if isinstance(value, Tensor)}
    fitting = {key: by_tensor[id(value)] for key, value in own.items() if id(value) in by_tensor} | fitting  # tied ones
    load_into(model, own | fitting, source)
    missing = [f"the model's {key} is missing" for key in own if key not in given and key not in fitting]
    return [*missing, *(f"the model has no {key}" for key in given if key not in own), *misshapen.values()]


def load_into(model: nn.Module, weights: Mapping[str, Any], source: str = "the checkpoint") -> None:
    """Loads strictly. If the weights do not fit, it says how, and changes nothing."""
    note_sizes(model)
    given, layers = by_plain_name(weights.items()), quantised_layers(model)
    for prefix, layer in layers.items():
        if any(strip_compile_prefix(prefix + key) in given for key in SCALES):
            quantise(layer)
    current = model.state_dict(keep_vars=True)
    buffers = {key: (module, name) for key, module, name in buffer_slots(model)}
    optional = [key for key, slot in buffers.items() if may_be_none(*slot)]
    keys = {strip_compile_prefix(key): key for key in [*current, *optional]}
    problems = [f"the model's {key} is missing" for key in keys if key not in given and keys[key] not in optional]
    problems += [f"the model has no {key}" for key in given if key not in keys]
    for key, value in given.items():
        own = current.get(keys.get(key, ""))
        if isinstance(own, nn.Parameter) and not is_lazy(own) and shape_of(own) != shape_of(value):
            problems.append(f"{key} is {shape_of(value)} there and {shape_of(own)} in the model")
    if problems:
        hint = _hint_at_submodule([strip_compile_prefix(key) for key in current], given)
        raise UsageError(f"{source} does not fit the model: {listed(problems, 5, '; ')}{hint}")

    renamed = OrderedDict((keys[key], placed_like(value, current.get(keys[key]))) for key, value in given.items())
    renamed._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
    for key in renamed:
        if key.endswith("_extra_state"):  # the module may keep it, change it or read it to its end
            renamed[key] = exact_copy(renamed[key])
    device = next(model.parameters(), torch.empty(0)).device
    for key, (module, name) in buffers.items():
        if key in renamed or key in optional:
            make_room(module, name, renamed.get(key), device)
    # torch cannot load a nested tensor, for want of a shape to compare. `make_room` has put those in place.
    nested = [key for key in buffers if key in renamed and renamed[key].is_nested]
    for key in nested:
        del renamed[key]
    scales = {prefix: {key: renamed.pop(prefix + key) for key in scales_of(layer)} for prefix, layer in layers.items()}
    all_dense = all(is_dense(value) for value in current.values() if isinstance(value, Tensor))
    try:
        with nullcontext() if all_dense else _ExactLoading():
            model.load_state_dict(renamed, **({"strict": False} if nested else {}))
    except RuntimeError as error:
        raise UsageError(f"{source} does not fit the model: {error}") from None
    for prefix, layer in layers.items():
        load_scales(layer, scales[prefix])


@contextmanager
def swapped(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    """Gives the model other weights for a while."""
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
    """Enters the mode in which checkpoints are taken, and so must be loaded: a layer may merge weights in `eval`."""
    resting = wholly_in_eval(model)
    if resting:
        model.train()
    try:
        yield
    finally:
        if resting:
            model.eval()


def holders_of_extra_state(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [
        module
        for module in modules
        if type(module).set_extra_state is not nn.Module.set_extra_state
        and type(module).get_extra_state is not nn.Module.get_extra_state
        and not isinstance(module, torch.jit.ScriptModule)
    ]


def state_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yields the buffers that a state dict holds, each with its module and name. The others are caches."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            cache = name in getattr(module, "_non_persistent_buffers_set", ())
            if buffer is not None and not cache and not is_lazy(buffer):
                yield module, name, buffer


def _total(tensor: Tensor) -> Tensor | None:
    """Gives the sum of its floats, which is finite only if they all are. torch cannot add up those of 8 bits."""
    sums = [part.detach().sum() for part in dense_parts(tensor) if part.is_floating_point() and part.itemsize > 1]
    return sum(sums[1:], sums[0]) if sums else None


class SavedBuffers:
    """A copy of the buffers that belong to the model's state, and of its extra state, to be put back later."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._saved = [
            (module, name, buffer, exact_copy(buffer))
            for module in modules
            for name, buffer in module._buffers.items()
            if name not in getattr(module, "_non_persistent_buffers_set", ())
            and (buffer is None or not is_lazy(buffer))
        ]
        self._attributes = SavedAttributes(modules) if self._saved else None
        self._extra_states = [(part, exact_copy(part.get_extra_state())) for part in holders_of_extra_state(modules)]

    def damage(self) -> Iterator[tuple[str, Tensor]]:
        """Gives for each buffer a number that is not finite if the buffer has ceased to be."""
        for module, name, _, values in self._saved:
            buffer = module._buffers[name]
            if buffer is not None and (total := _total(buffer)) is not None:
                before = None if values is None else _total(values)
                yield f"buffer {name}", total if before is None else total.where(before.isfinite(), 0)

    @torch.no_grad()
    def restore(self) -> None:
        shapes = [
            (module, shape_of(values), shape_of(module._buffers[name])) for module, name, _, values in self._saved
        ]
        for module, before, now in shapes:
            if before != now and self._attributes is not None:
                self._attributes.restore(module, before, now)
        for module, name, buffer, values in self._saved:
            if buffer is None:
                module._buffers[name] = None
            elif is_dense(buffer):
                if buffer.shape != values.shape:
                    buffer.resize_(values.shape)
                module._buffers[name] = buffer.copy_(values)
            else:
                module._buffers[name] = buffer if overwrite(buffer, values) else exact_copy(values)
        for module, state in self._extra_states:
            module.set_extra_state(exact_copy(state))


@contextmanager
def eval_mode(model: nn.Module, *, flags_only: bool = False) -> Iterator[None]:
    """Enters eval mode without gradients. Afterwards each submodule has its own mode and buffers again.

    An overridden `train` may do more than set flags, such as merge weights and so round them. With `flags_only` it is
    not called.
    """
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]  # unless frozen
    buffers = SavedBuffers(model)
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
