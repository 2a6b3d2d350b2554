"""What a loop of the user's own saves, as the core's workload."""

import copy
import zlib
from collections.abc import Mapping
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from onward.base.describe import described
from onward.base.nested import is_stateful
from onward.base.stateful import Group, Part, ResumeInfo
from onward.checkpoints.checkpointer import NonFiniteScan
from onward.checkpoints.frozen import frozen_names
from onward.compute.distributed.world import World, on_host
from onward.compute.dtensor import is_sharded, placed_like
from onward.compute.optimizers import is_stock
from onward.compute.tensors import count_non_zero, dense_parts, exact_copy, same_tensors
from onward.compute.torch_internals import bucket_layout, rebuild_buckets
from onward.compute.weights import by_plain_name, strip_compile_prefix, weights_of
from onward.core.parts import ModelWeights, ScoredWeights, TrainingFlags
from onward.core.undeclared import with_optimizers
from onward.core.workload import Workload
from onward.objects.baseline import Scope
from onward.objects.user_code import UserCode
from onward.own_loop.entries import Entries, Values
from onward.own_loop.logbook import Logbook
from onward.own_loop.variables import instances_of
from onward.runs.layout import MODEL, OPTIMIZERS, SCORED
from onward.runs.records import ParameterCounts
from onward.step.objective import Objective
from onward.step.optimizer import Optimizers, OptimizerState
from onward.step.scheduler_state import named_schedulers


class State(Workload):
    """The parts of a checkpoint.

    Args:
        loop_parts: Those of the loop itself, such as its place.
    """

    def __init__(self, entries: Entries, logbook: Logbook, world: World, loop_parts: Mapping[str, Part]) -> None:
        self.entries, self.model, self.ranking = entries, entries.together, logbook.ranking
        self.optimizers = [_optimizer_state(entries, path) for path in entries.optimizers]
        self.sharded = any(map(is_sharded, self.model.parameters()))
        others = {path: ModelWeights(module) for path, module in entries.modules.items() if path != MODEL}
        weights: dict[str, Part] = {MODEL: ModelWeights(entries.model), OPTIMIZERS: Optimizers(self.optimizers)}
        if others and entries.model is not entries.together:
            weights["modules"] = _Modules(others)
        self.non_finite = NonFiniteScan(weights, world)
        self.scored, self.flags = ScoredWeights(entries.model, world), TrainingFlags(self.model)
        self.parts = weights | {SCORED: self.scored}
        if world.size > 1:  # before the gradients, which it overwrites
            self.parts["buckets"] = _Buckets(self.model)
        self.parts["gradients"] = _Gradients(self, world)
        self._world = world
        self._scored_copy: dict[str, Any] | None = None
        # These share the memory of the live shards, which one process can so copy without a word to the others.
        self._shards = weights_of(entries.model) if self.sharded else {}
        self._groups = [
            [_without_parameters(group) for group in state.optimizer.param_groups] for state in self.optimizers
        ]
        self._schedules = {
            path: copy.deepcopy(scheduler.state_dict()) for path, scheduler in entries.schedulers.items()
        }
        self.loop_parts = {"state": Values(entries), "switches": self.flags, **logbook.parts, **loop_parts}

    def scope(self) -> Scope:
        """Says where to look for what training changes beside all that."""
        entries = self.entries
        closed: list[tuple[str, Any]] = []
        for path, scheduler in entries.schedulers.items():
            closed += named_schedulers(scheduler, f"{path}.schedule")
        declared = {path: value for path, value in entries.values.items() if is_stateful(value)}
        closed += [(path, value) for path, value in entries.values.items() if path not in declared]
        plain = entries.plain.values()
        scope = Scope(
            self.model,
            UserCode(),
            others=[*declared.items(), *((path, entry.value) for path, entry in entries.plain.items())],
            declared=list(declared.values()),
            closed=closed,
            driven=[(entry.value, name) for entry in plain for name in entry.ignored],
            followed=[entry.value for entry in plain],
        )
        return with_optimizers(scope, entries.optimizers)

    def settings(self) -> dict[str, Any]:
        compared = {name: value for optimizer in self.optimizers for name, value in optimizer.settings().items()}
        return {name: described(value) for name, value in compared.items()}

    def leaves(self) -> dict[str, Tensor]:
        """Names all that may get a gradient, and so be updated."""
        named: dict[str, Tensor] = dict(by_plain_name(self.model.named_parameters()))
        named |= {f"#{path}": value for path, value in self.entries.values.items() if _is_leaf(value)}
        known = set(map(id, named.values()))
        outside = [parameter for parameter in self.entries.trained() if id(parameter) not in known]
        return named | {f"#{number}": parameter for number, parameter in enumerate(outside)}

    def drop_moments(self) -> None:
        """Frees the state of torch's optimizers, which is about to be loaded again and would be held twice."""
        for state in self.optimizers:
            optimizer = getattr(state.optimizer, "optimizer", state.optimizer)  # within Accelerate's
            if is_stock(optimizer):
                optimizer.state.clear()

    def drop_later_groups(self) -> None:
        """Takes from the optimizers the groups that the loop has added, since it may be about to add one again."""
        for state, groups in zip(self.optimizers, self._groups, strict=True):
            del state.optimizer.param_groups[len(groups) :]

    def return_to_built_settings(self) -> None:
        """Lets a second loading find the rates and schedules of the script, which overrule the stored ones."""
        for state, groups in zip(self.optimizers, self._groups, strict=True):
            for group, built in zip(state.optimizer.param_groups, groups, strict=False):
                group.update(copy.deepcopy(built))
        for path, schedule in self._schedules.items():
            self.entries.schedulers[path].load_state_dict(copy.deepcopy(schedule))

    def copy_scored(self) -> None:
        """Keeps the weights that have just been scored, as the loop may change them before it can be saved."""
        if self.sharded:
            self._scored_copy = exact_copy(self._shards)
        elif self._world.is_main:
            self._scored_copy = on_host(weights_of(self.entries.model))

    def keep_scored(self, *, among_best: bool) -> None:
        """Has the next checkpoint hold that copy, if it differs from the weights. All processes must call it."""
        weights, self._scored_copy = self._scored_copy, None
        if among_best:
            changed = weights is not None and not _same_weights(weights, weights_of(self.entries.model))
            if self.sharded:
                present, changes = zip(*self._world.all_gather((weights is not None, changed)), strict=True)
                changed = all(present) and any(changes)
            self.scored.weights = weights if changed else None

    def fit_to_save(self) -> bool:
        self.reshard()
        return True

    def reshard(self) -> None:
        """Under FSDP2, a forward pass that no backward pass has followed leaves whole parameters in the model."""
        for module in self.model.modules() if self.sharded else ():
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()

    def parameter_counts(self) -> ParameterCounts:
        weights = list(self.leaves().values())
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
        frozen = sum(weight.numel() for weight in weights) - trainable
        return ParameterCounts(trainable, frozen, sum(map(count_non_zero, weights)))

    def frozen(self) -> set[str]:
        return frozen_names([self.entries.model], self.entries.trained()) if self.optimizers else set()


def _without_parameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params" and not callable(value)}


def _same_weights(copied: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    """Brings one tensor at a time to the host."""
    return copied.keys() == live.keys() and all(
        same_tensors({key: copied[key]}, {key: value if is_sharded(value) else on_host(value)})
        for key, value in live.items()
    )


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.requires_grad


def _optimizer_state(entries: Entries, path: str) -> OptimizerState:
    name = path if len(entries.optimizers) > 1 else ""
    schedule = {name: entries.schedulers.get(path)}
    objective = Objective(_reviewed_by_the_loop, {name: entries.optimizers[path]}, schedule=schedule, manual=True)
    return OptimizerState(objective, "", name, entries.together)


def _reviewed_by_the_loop(model: nn.Module, batch: Any, ctx: Any) -> NoReturn:
    raise AssertionError("the loop takes its own steps")


class _Modules(Group):
    holds_weights = True


class _Gradients(Part):
    """The gradients, and each process's own buffers.

    Nothing tells whether the loop will clear a gradient or add to it. Of several processes, each but the main one
    stores only what differs from the main one's.
    """

    per_process = True

    def __init__(self, state: State, world: World) -> None:
        self._leaves, self._model, self._world = state.leaves, state.model, world

    def _buffers(self) -> dict[str, Tensor]:
        return by_plain_name(self._model.named_buffers())

    def state_dict(self) -> dict[str, Any]:
        gradients = {name: leaf.grad for name, leaf in self._leaves().items()}
        shared = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        if self._world.size == 1:
            return {"shared": shared, "own": {}}
        tensors = {name: value for name, value in (gradients | self._buffers()).items() if not is_sharded(value)}
        checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
        of_main = self._world.broadcast(checksums)
        return {"shared": shared, "own": {name: tensors[name] for name in tensors if checksums[name] != of_main[name]}}

    def own(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"own": state["own"]}

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        stored = state["shared"] | state["own"]
        for name, leaf in self._leaves().items():
            gradient = placed_like(stored.get(name), leaf)
            leaf.grad = None if gradient is None else gradient.to(leaf.device, leaf.dtype)
        for name, buffer in self._buffers().items():
            if name in stored and stored[name].shape == buffer.shape:
                buffer.detach().copy_(stored[name])


def _checksum(tensor: Tensor | None) -> list[int] | None:
    if tensor is None:
        return None
    return [zlib.crc32(part.detach().cpu().reshape(-1).view(torch.uint8).numpy().data) for part in dense_parts(tensor)]


class _Buckets(Part):
    """How the user's DistributedDataParallel groups the gradients, which decides how their sums round.

    It regroups them after its first backward pass, so the first step after a restart would round otherwise. With
    `static_graph` it does, since that takes its first pass for the pattern of all, and so must not be shown another.
    """

    def __init__(self, model: nn.Module) -> None:
        names = {id(module): name for name, module in model.named_modules()}
        wrappers = [ddp for ddp in instances_of(DistributedDataParallel) if hasattr(ddp, "reducer")]
        wrapped = {id(ddp.module._modules.get("_orig_mod", ddp.module)): ddp for ddp in wrappers}
        found = {strip_compile_prefix(names[inner]): ddp for inner, ddp in wrapped.items() if inner in names}
        self._wrappers = dict(sorted(found.items()))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"layout": bucket_layout(ddp), "sends_buffers": ddp.require_forward_param_sync}
            for name, ddp in self._wrappers.items()
        }

    def load_state_dict(self, state: Mapping[str, Any], resume: ResumeInfo) -> None:
        for name, ddp in self._wrappers.items():
            if name in state:
                stored, now = state[name]["layout"], bucket_layout(ddp)
                if stored != now and not ddp.static_graph and set(chain(*stored)) == set(chain(*now)):
                    rebuild_buckets(ddp, stored)
                ddp.require_forward_param_sync = state[name]["sends_buffers"]
