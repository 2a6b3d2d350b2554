"""The user's objects as the script has built them. Whatever differs from that later is state."""

import array
import io
import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from itertools import islice
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, Sampler

from onward.compute.dtensor import local
from onward.compute.tensors import is_dense
from onward.compute.weights import strip_compile_prefix
from onward.objects.clues import Clues, declared_attributes
from onward.objects.tables import (
    ABSENT,
    RECORDS,
    Attributes,
    Closure,
    Elements,
    Globals,
    Items,
    Links,
    Members,
    Registered,
    Table,
    names_in,
    tables_of,
)
from onward.objects.user_code import UserCode
from onward.objects.values import DATA, GENERATORS, INFERRED, PLAIN, is_environment, is_handle, is_writable
from onward.objects.walker import Slot, Walker
from onward.objects.watched import (
    Array,
    Buffers,
    Container,
    Place,
    RandomGenerator,
    Root,
    Variables,
    Watched,
    attributes_by_getstate,
    withheld_by_getstate,
)

Named = Sequence[tuple[str, Any]]

_BREADTH, _DATA_BREADTH = 4096, 64  # items of each container that are looked into
_MOST_OBJECTS, _MOST_OF_DATA = 50_000, 5_000
_MOST_SUMMED = 2**28  # bytes, of all arrays that are read whole at each look
_CONTAINERS = (dict, list, tuple, deque, set, bytearray, array.array)
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn")
_FORMAT = {"_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"}  # which set_transform sets
_ONWARD_WRAPPERS = ("onward.data.", "onward.tasks.", "onward.recipes.", "onward.integrations.lightning.loaders")
_SEEDED = (torch.default_generator, random._inst, np.random.mtrand._rand)
# What torch, Lightning and transformers keep on a module for themselves.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    *("_compiled_call_impl", "_initialize_hook", "_load_hook", "_flat_weights", "_flat_weight_refs"),
    *("_trainer", "_device", "_dtype", "_current_fx_name", "_hparams_initial", "_param_requires_grad_state"),
    *("_require_grads_hook", "_require_grads_hooks"),
}


@dataclass(frozen=True)
class Followed:
    """Marks an object whose attributes are state although a library has written it, apart from the `ignored` ones."""

    value: object
    ignored: Collection[str] = ()


@dataclass(frozen=True)
class Scope:
    """Says where to look for state, and what is saved by other means.

    Attributes:
        model: Its parameters, buffers and modes are saved.
        scoring: What a score depends on beside the model, by path.
        others: Whatever else takes part in training.
        declared: Objects whose `state_dict` is saved. What that leaves out still counts.
        closed: Objects that are not looked into: they are saved whole, as optimizers are, or belong to the run.
        driven: Pairs of an object and the name or key of a value in it that the run sets by itself.
        followed: Objects all of whose attributes are state, whoever has written them.
    """

    model: nn.Module
    code: UserCode
    scoring: Named = ()
    others: Named = ()
    data: Named = ()
    declared: Sequence[object] = ()
    closed: Named = ()
    driven: Sequence[tuple[object, str]] = ()
    followed: Sequence[object] = ()

    def weights(self) -> dict[str, Tensor]:
        """Names the tensors that are saved as weights, or by an optimizer."""
        modules = [("model", self.model), *(pair for pair in self.scoring if self.saves_weights_of(pair[1]))]
        found: dict[str, Tensor] = {}
        for root, module in modules:
            for path, part in module.named_modules(prefix=root):
                transient = getattr(part, "_non_persistent_buffers_set", ())
                for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                    if tensor is not None and name not in transient:
                        found[strip_compile_prefix(f"{path}.{name}")] = tensor
        for path, optimizer in (*self.closed, *self.others):
            if isinstance(optimizer, torch.optim.Optimizer):
                held = (parameter for group in optimizer.param_groups for parameter in group["params"])
                found |= {f"{path}[{number}]": parameter for number, parameter in enumerate(held)}
        return found

    def saves_weights_of(self, value: object) -> bool:
        return isinstance(value, nn.Module) and any(value is declared for declared in self.declared)


class Baseline:
    """Walks a scope once, and watches each object in it that can change. A later look needs no walk.

    Args:
        copied: Arrays of up to this many bytes are copied, so that writes to them can be undone.
        room: For all those copies, in bytes.
        declared: Whether to watch declared attributes too, and to disregard `__getstate__`.
        roots: Which of the scope's roots to walk.
        reads_arrays: With False, arrays are found and not read, which would wait for their device. Whether they
            differ is then not to be asked.

    Attributes:
        objects: Everything that was met, by its path.
        paths: The same paths, by the object's id.
        unwatched: The objects whose state is out of sight, each with its place and why.
    """

    def __init__(
        self,
        scope: Scope,
        *,
        copied: int = 2**14,
        room: int = 2**23,
        declared: bool = False,
        roots: Collection[Root] = tuple(Root),
        reads_arrays: bool = True,
    ) -> None:
        self.scope, self.clues, self._reads_arrays = scope, Clues(), reads_arrays
        self.watched: dict[str, Watched] = {}
        self.objects: dict[str, Any] = {path: value for path, value in scope.closed if value is not None}
        self.paths = {id(value): path for path, value in self.objects.items()}
        self.unwatched: list[tuple[Place, str]] = []
        self._copied, self._room, self._summed, self._with_declared = copied, room, _MOST_SUMMED, declared
        self._closed = {*self.paths, *map(id, _SEEDED)}
        self._declared = {id(value) for value in scope.declared}
        self._followed = {id(value) for value in scope.followed}
        self._ignored: dict[int, Collection[str]] = {}
        self._withheld: dict[int, Collection[str]] = {}
        self._treatments: dict[type, str] = {}
        self._deferred: list[tuple[str, Any]] = []
        self._places: dict[Slot, Place] = {}
        self._shared: set[int] = set()
        self._root, self._left, self._breadth = Root.MODEL, 0, 0  # of the walk that is under way
        this = weakref.proxy(self)  # a cycle would keep the model in memory
        self._walker = Walker(lambda slot: this._enter(slot), lambda slot: this._passes_over(slot))
        self.note_weights()
        starts = {Root.MODEL: [("model", scope.model)], Root.SCORING: scope.scoring, Root.OTHER: scope.others}
        for root, named in starts.items():
            if root in roots:
                self.extend(named, root)
        if Root.DATA in roots:
            self.extend([*scope.data, *self._deferred], Root.DATA)

    def note_weights(self) -> None:
        """Notes which tensors and modules are the model's now."""
        weights = list(self.scope.weights().values())
        self._weights = {id(weight) for weight in weights}
        weights = [weight for weight in weights if not is_lazy(weight)]
        self._memory = {address for weight in weights if is_dense(weight) and (address := address_of(local(weight)))}
        self._in_model = set(map(id, self.scope.model.modules()))
        saved = [module for _, module in self.scope.scoring if self.scope.saves_weights_of(module)]
        self._weights_saved = self._in_model | {id(part) for module in saved for part in module.modules()}

    def extend(self, named: Named, root: Root) -> list[Watched]:
        """Watches these objects too, and what they reach. Returns what is new."""
        self._root, self._left = root, _MOST_OF_DATA if root is Root.DATA else _MOST_OBJECTS
        self._breadth, count = _DATA_BREADTH if root is Root.DATA else _BREADTH, len(self.watched)
        for slot in self._walker.walk(named, breadth=self._breadth):
            if slot.is_alias:
                self._shared.add(id(slot.value))
            else:
                self._watch(slot)
        self._places.clear()
        new = list(islice(self.watched.values(), count, None))
        for watched in new:  # only now are the clues complete
            if isinstance(watched, Array) and self._reads_arrays:
                self._arm(watched)
        return new

    def extend_to_hooks(self) -> None:
        """Watches what the hooks reach that have been registered on the model since."""
        modules = self.scope.model.named_modules(prefix="model")
        hooks = [(strip_compile_prefix(path), _registered_hooks(module)) for path, module in modules]
        self.extend([(path + label, hook) for path, named in hooks for label, hook in named], Root.MODEL)

    def _arm(self, watched: Array) -> None:
        """Notes an array's first values, as closely as the remaining budgets allow."""
        watched.copied = watched.size <= min(self._copied, self._room)
        watched.thorough = watched.place.name in self.clues.indexed and watched.size <= self._summed
        self._room -= watched.size * watched.copied
        self._summed -= watched.size * watched.thorough
        watched.note()

    # Where the walk goes.

    def _passes_over(self, slot: Slot) -> bool:
        value, table = slot.value, slot.table
        if type(table) is Attributes and slot.key in self._ignored[id(table.holder)]:
            return True
        if type(table) is Attributes and slot.key in self._withheld.get(id(table.holder), ()):
            return True
        if isinstance(value, PLAIN) or value is ABSENT or id(value) in self._closed or isinstance(table.holder, set):
            return True
        if isinstance(value, Tensor):
            if id(value) in self._weights or is_lazy(value) or value.is_meta:
                return True
            return is_dense(value) and ((address := address_of(local(value))) is None or address in self._memory)
        if self._root is not Root.DATA and isinstance(value, DATA):
            self._deferred.append((self._place(slot).path, value))
            return True
        return False

    def _enter(self, slot: Slot) -> list[Table]:
        value, code = slot.value, self.scope.code
        self._left -= 1
        if self._left < 0 or isinstance(value, (*GENERATORS, np.ndarray)):
            return []
        if isinstance(value, GeneratorType):
            return _of_generator(value, code)
        if isinstance(value, BuiltinMethodType | MethodType):
            if isinstance(value.__self__, (*GENERATORS, *_CONTAINERS)) and not code.owns(value.__self__):
                return [Links([("", value.__self__)])]
            if isinstance(value, BuiltinMethodType) or self._treatment(value.__self__) == "shut":
                return []
        treatment = self._treatment(value)
        if treatment == "shut" and not isinstance(value, _CONTAINERS):
            return []
        tables = tables_of(value, code, attributes=treatment != "shut")
        if any(type(table) is Attributes for table in tables):
            self._ignored[id(value)] = self._ignored_in(value, treatment)
        if isinstance(value, nn.Module) and (registered := _registered_hooks(value)):
            tables.append(Links(registered))
        if id(value) in self._weights_saved:
            return [table for table in tables if table.holder is not value._parameters]
        return tables

    def _treatment(self, value: Any) -> str:
        if (kind := type(value)) not in self._treatments:
            self._treatments[kind] = _treatment(value, self.scope.code)
        treatment = self._treatments[kind]
        return "all" if treatment != "own" and id(value) in self._followed else treatment

    def _ignored_in(self, value: Any, treatment: str) -> Collection[str]:
        """Names the attributes that are neither watched nor looked into."""
        kind, attributes = type(value), vars(value)
        ignored = {name for holder, name in self.scope.driven if holder is value}
        if isinstance(value, nn.Module):
            ignored |= _BOOKKEEPING | ({"training"} if id(value) in self._in_model else set())
            # Weight and spectral norm work out such an attribute in each forward pass.
            derived = (name for name, _ in value._parameters.items() if name.endswith(("_g", "_orig")))
            ignored.update(name.rpartition("_")[0] for name in derived)
            if kind.__module__.startswith("torch.") or isinstance(value, nn.modules.lazy.LazyModuleMixin):
                ignored.update(INFERRED)
        if isinstance(value, DataLoader):
            ignored |= {"_iterator", "generator", "_DataLoader__initialized"}
        if treatment == "own":
            saves_itself = id(value) in self._declared or id(value) in self._weights_saved
            if saves_itself and not self._with_declared:
                ignored |= declared_attributes(value, self.scope.code)
            if not (self._with_declared or isinstance(value, type)) and own_getstate(kind, self.scope.code):
                self._withheld[id(value)] = withheld_by_getstate(value)
        elif isinstance(value, DataLoader) or (id(value) in self._declared and not isinstance(value, nn.Module)):
            ignored |= attributes.keys() - {*_LOADER_PARTS, "criterion"}
        elif _is_arrow_dataset(kind):
            ignored |= attributes.keys() - _FORMAT
        elif treatment == "public":
            return _Private(ignored | {"epoch", "generator"} if isinstance(value, Sampler) else ignored)
        return ignored

    # What is watched.

    def _place(self, slot: Slot) -> Place:
        label, value = slot.table.label(slot.key, slot.index), slot.value
        if slot.parent is None:
            return Place(label, label, value, "", self._root)
        outer = self._places[slot.parent]
        path = label if slot.table.starts_path else outer.path + label
        name = slot.key if isinstance(slot.key, str) else outer.name
        if isinstance(slot.table, Globals):
            return Place(path, _globals_path(slot.table), slot.table.holder, name, self._root)
        cut = outer.cut or (type(slot.table) in (Items, Elements) and len(slot.table.holder) > self._breadth)
        return Place(path, outer.owner, outer.holder, name, self._root, outer.own, outer.watched, cut)

    def _watch(self, slot: Slot) -> None:
        value, place, code = slot.value, self._place(slot), self.scope.code
        self._places[slot] = place
        if slot.key == "_orig_mod" and slot.parent is not None:  # so that torch.compile changes no path
            place.path = self._places[slot.parent].path
        else:
            base, number = place.path, 1
            while place.path in self.objects:
                number += 1
                place.path = f"{base}#{number}"
        self.objects[place.path] = value
        if not isinstance(value, tuple | MethodType):
            self.paths[id(value)] = place.path
        if self._left == -1 and self._root is not Root.DATA:
            self.unwatched.append((place, "lies among too many objects to look through"))
        if isinstance(value, GENERATORS):
            self._add(RandomGenerator(value, replace(place, owner=place.path, cut=False)))
        elif isinstance(value, Tensor | np.ndarray):
            if place.watched and (isinstance(value, Tensor) or (is_writable(value) and not value.dtype.hasobject)):
                self._add(Array(value, place))
        elif is_running_iterator(value, code) and place.watched and self._root is not Root.DATA:
            self.unwatched.append((place, "is an iterator, whose place no checkpoint can hold"))
        elif isinstance(value, array.array) and place.watched:
            self._add(Container(value, place))
        elif slot.tables:
            if any(not isinstance(table, Links) and type(table) not in (Items, Elements) for table in slot.tables):
                place.own = code.owns(value) or isinstance(value, RECORDS)
                place.watched = place.own or (self._treatment(value) in ("all", "public") and not _is_ours(value))
                place.owner, place.holder = place.path, value
            elif type(value) is list and isinstance(slot.table.holder, DataLoader) and slot.key != "dataset":
                place.owner, place.watched = place.path, True  # a list as the sampler, which training may reorder
            if isinstance(value, FunctionType) and place.own:
                self.clues.read(value)
            for table in slot.tables if place.watched else ():
                self._watch_table(table, value, place)

    def _watch_table(self, table: Table, value: Any, place: Place) -> None:
        if table.is_fixed:
            return
        if isinstance(table, Globals):
            path = _globals_path(table)
            for name in table.names():
                variable = Place(f"the global {name} of {path}", path, table.holder, name, place.root)
                self._add(Variables(Globals(table.holder, [name]), variable))
        elif type(table) is Registered:
            self._watch_registry(table, value, place)
        elif isinstance(table, Items | Elements):
            self._add(Container(value, place, ":items" if place.holder is value else ""))
        elif type(table) is not Attributes:
            self._add(Variables(table, place, ":slots" if isinstance(table, Members) else ":variables"))
        elif not self._with_declared and own_getstate(type(value), self.scope.code):
            self._add(attributes_by_getstate(value, place, self._ignored[id(value)]))
        else:
            self._add(Variables(table, place, ignored=self._ignored[id(value)]))

    def _watch_registry(self, table: Table, module: nn.Module, place: Place) -> None:
        if not table.holder and type(module).__module__.startswith("torch.nn."):
            return
        ignored = self._ignored[id(module)]
        if table.holder is not module._buffers:
            self._add(Variables(table, place, ":modules" if table.holder is module._modules else ":parameters"))
        elif id(module) in self._weights_saved:
            self._add(Buffers(module, place, ignored))
        else:
            self._add(Variables(table, place, ":buffers", ignored))

    def _add(self, watched: Watched) -> None:
        self.watched[watched.key] = watched

    # What it has found.

    @cached_property
    def generators(self) -> dict[str, Any]:
        return {key: watched.value for key, watched in self.watched.items() if isinstance(watched, RandomGenerator)}

    def is_log(self, watched: Watched) -> bool:
        """Tells whether this is a list that only a closure reaches, and only to append to it."""
        place = watched.place
        enclosed = type(watched.value) is list and place.path.endswith(f"'s variable {place.name}")
        return enclosed and place.name not in self.clues.consulted and id(watched.value) not in self._shared

    def reached_from(self, data: Any) -> list[Watched]:
        """Lists what of the watched can be reached from some data, and so may change as that is read."""
        other = Baseline(replace(self.scope, data=[("data", data)]), room=0, roots=[Root.DATA])
        reached = {identity for watched in other.watched.values() for identity in _identities(watched)}
        return [watched for watched in self.watched.values() if not reached.isdisjoint(_identities(watched))]


def remember(scope: Scope, roots: Collection[Root] = tuple(Root), *, own_only: bool = False) -> Callable[[], None]:
    """Returns a function that puts the user's objects back as they stand now, in place, as often as it is called.

    The weights are left out. So are writes in place to arrays beyond 16 MB each and 64 MB in all.

    Args:
        own_only: Whether to leave closures, classes and globals alone, and restore only what objects hold.
    """
    baseline = Baseline(scope, copied=2**24, room=2**26, declared=True, roots=roots)

    def restore() -> None:
        for watched in baseline.watched.values():
            if not (own_only and isinstance(watched.place.holder, dict | type | FunctionType)):
                watched.reset(watched.differing())

    return restore


def is_running_iterator(value: object, code: UserCode) -> bool:
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase) or code.owns(value):
        return False
    return getattr(value, "gi_frame", True) is not None and (isinstance(value, GeneratorType) or not is_handle(value))


def own_getstate(kind: type, code: UserCode) -> bool:
    """Tells whether the user has written the class's `__getstate__`."""
    return code.owns(next(base for base in kind.__mro__ if "__getstate__" in vars(base)))


class _Private(set[str]):
    """These names, and all private ones."""

    def __contains__(self, name: object) -> bool:
        return str(name).startswith("_") or super().__contains__(name)


def _treatment(value: Any, code: UserCode) -> str:
    """Says which attributes of such an object are state: the user's "own", "all", the "public" ones, or none.

    Through one with none, the walk may still go, to find generators and objects of the user's. Else it is "shut".
    """
    kind = type(value)
    module = str(kind.__module__)
    if isinstance(value, type) or code.owns(kind):
        return "own"
    if isinstance(value, nn.Module):
        return "public" if module.startswith("torch.") else "all"
    if _is_ours(value):
        return "through" if module.startswith(_ONWARD_WRAPPERS) else "shut"
    if isinstance(value, (Dataset, Sampler)):
        return "public"
    if isinstance(value, RECORDS) or module == "collections" or is_environment(value) or hasattr(kind, "partial_fit"):
        return "all"
    if is_handle(value):
        return "shut"
    if hasattr(kind, "state_dict") or _holds_settings(kind) or _is_arrow_dataset(kind):
        return "all"
    return "through" if callable(value) or isinstance(value, Iterable) else "shut"


def _holds_settings(kind: type) -> bool:
    """Tells whether it is one of Hugging Face's configs, collators or their like, which callbacks adjust."""
    is_theirs = str(kind.__module__).partition(".")[0] in ("transformers", "trl", "sentence_transformers")
    return is_theirs and (is_dataclass(kind) or kind.__name__.endswith("Config") or "Collator" in kind.__name__)


def _is_arrow_dataset(kind: type) -> bool:
    return kind.__module__ == "datasets.arrow_dataset" and kind.__name__ == "Dataset"


def _is_ours(value: object) -> bool:
    return str(type(value).__module__).startswith("onward.")


def address_of(tensor: Tensor) -> int | None:
    """Gives the address of a tensor's memory. One that is sparse, or has escaped from `vmap` or a graph, has none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):
        return None


def _globals_path(table: Globals) -> str:
    """Names a module by its file, which is the same whether it is run or imported."""
    file = table.holder.get("__file__")
    return file.replace("\\", "/").rpartition("/")[2] if isinstance(file, str) else str(table.holder.get("__name__"))


def _registered_hooks(module: nn.Module) -> list[tuple[str, Any]]:
    """Names a module's forward and backward hooks by their functions, since their numbers differ between processes."""
    tables = (vars(module).get(name) for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"))
    hooks = [hook for table in tables if isinstance(table, dict) for hook in table.values()]
    return [(f"'s hook {getattr(hook, '__name__', type(hook).__name__)}", hook) for hook in hooks]


def _of_generator(generator: Any, code: UserCode) -> list[Table]:
    if (frame := generator.gi_frame) is None or not code.owns_namespace(frame.f_globals):
        return []
    variables = Links((f"'s variable {name}", value) for name, value in frame.f_locals.items())
    return [variables, Globals(frame.f_globals, names_in(frame.f_code)[0])]


def _identities(watched: Watched) -> list[object]:
    table = watched.table if isinstance(watched, Variables) else None
    if isinstance(table, Closure):
        return list(map(id, table.cells))
    return [watched.key if isinstance(table, Globals) else id(watched.value)]
