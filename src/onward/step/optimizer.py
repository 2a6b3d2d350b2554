"""One optimizer at work: its settings and its state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from onward.base.errors import UsageError
from onward.base.nested import map_tensors
from onward.base.schedules import Schedule
from onward.base.stateful import Part, ResumeInfo
from onward.compute.optimizers import (
    has_torch_layout,
    load_exactly,
    load_non_model_parameters,
    non_model_parameters,
    parameters_of,
    take_over_shards,
    unsaved_inner_optimizers,
)
from onward.compute.torch_internals import CLOSED_FORM_COSINE, scheduler_settings
from onward.compute.weights import by_plain_name, strip_compile_prefix
from onward.step.accumulation import gradient_norm
from onward.step.learning_rate import LearningRates
from onward.step.objective import Objective
from onward.step.optimizer_step import OptimizerStep
from onward.step.scheduler_state import SchedulerState, is_scheduled, named_schedulers, state_of

_HOW_NOT_WHAT = {"params", "param_names", "foreach", "fused", "capturable"}  # in a group, but no hyperparameter


def labelled(objective: str, word: str, optimizer: str) -> str:
    """Joins a name such as "critic/lr/encoder". An objective or optimizer that is the only one has no name."""
    return "/".join(filter(None, (objective, word, optimizer)))


class OptimizerState:
    """Saves and restores an optimizer, and tells which of its settings the user has changed.

    Attributes:
        label: Tells its settings and its state from those of other optimizers.
        step: Calls the optimizer's `step`.
    """

    def __init__(self, objective: Objective, objective_name: str, name: str, model: nn.Module) -> None:
        self.optimizer = optimizer = objective.optimizers[name]
        self.clip = objective.clips[name]
        self.label = labelled(objective_name, "optimizer", name)
        self.norm_name = labelled(objective_name, "grad_norm", name)
        self.rates = LearningRates(optimizer, objective.schedules[name], labelled(objective_name, "lr", name))
        self._scheduler = self.rates.scheduler and SchedulerState(self.rates.scheduler, f"{self.label}.schedule")
        self._model = model
        self.step = OptimizerStep(optimizer)
        self._plain_zero = getattr(type(optimizer), "zero_grad", None) is Optimizer.zero_grad
        take_over_shards(optimizer)
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Gives the moments the device and the memory layout that their parameters have now."""
        for optimizer in (self.optimizer, *unsaved_inner_optimizers(self.optimizer).values()):
            if any(state for state in optimizer.state.values()):
                load_exactly(optimizer, optimizer.state_dict())

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def zero_grad(self) -> None:
        if not self._plain_zero:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:  # what zero_grad does, without its 20 us of wrappers
            for parameter in group["params"]:
                parameter.grad = None

    def clip_gradients(self, measure: bool) -> Tensor | None:
        """Clips the gradients. Gives their norm from before, if it has clipped or was to `measure`."""
        if not (measure or self.clip):
            return None
        parameters = self.parameters()
        norm = gradient_norm(parameters)
        if self.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
        return norm

    def _hyperparameters(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yields each setting that a checkpoint would overwrite: its name, and where it lives."""
        groups = self.optimizer.param_groups
        for index, group in enumerate(groups):
            prefix = f"{self.label}.{index}" if len(groups) > 1 else self.label
            for key in group:
                if key not in _HOW_NOT_WHAT and key != "name":  # a group keeps the name that its run has logged it by
                    yield f"{prefix}.{key}", group, key
        for name, scheduler in named_schedulers(self.rates.scheduler, "schedule") if self.rates.scheduler else ():
            for key in scheduler_settings(scheduler):
                if not isinstance(vars(scheduler)[key], LRScheduler):  # whose settings are in the state
                    yield f"{self.label}.{name}.{key}", vars(scheduler), key

    def settings(self) -> dict[str, Any]:
        schedule: object = self.rates.schedule if isinstance(self.rates.schedule, Schedule | None) else "a function"
        if self.rates.scheduler is not None:
            schedule = f"{type(self.rates.scheduler).__name__} every {self.rates.scheduler_every or 'validation'}"
        in_groups = self.optimizer.param_groups[0]
        defaults = getattr(self.optimizer, "defaults", {})  # a wrapper's own settings are in no group
        settings = {
            **{f"{self.label}.{key}": value for key, value in defaults.items() if key not in in_groups},
            self.label: type(self.optimizer).__name__,
            f"{self.label}.parameters": [len(group["params"]) for group in self.optimizer.param_groups],
            f"{self.label}.clip": self.clip,
            f"{self.label}.schedule": schedule,
            **{name: holder[key] for name, holder, key in self._hyperparameters() if not callable(holder[key])},
        }
        # Those above come first, and stand where the scheduler's state has the same name.
        return settings | (self._scheduler.settings() if self._scheduler else {}) | settings

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Lists the parameters in the optimizer's order. One outside the model has a number."""
        names = {id(parameter): strip_compile_prefix(name) for name, parameter in self._model.named_parameters()}
        names |= {
            id(parameter): f"#{index}"
            for index, parameter in enumerate(non_model_parameters(self.optimizer, self._model))
        }
        return [(names[id(parameter)], parameter) for parameter in self.parameters()]

    def names_and_dtypes(self) -> list[list[str]]:
        return [[name, str(parameter.dtype)] for name, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Any]:
        with self.rates.released():
            state = _with_own_rates(self.optimizer.state_dict())
        inner = {name: part.state_dict()["state"] for name, part in unsaved_inner_optimizers(self.optimizer).items()}
        sizes = None if has_torch_layout(state) else [len(group["params"]) for group in self.optimizer.param_groups]
        unusual = {"inner": inner, "group_sizes": sizes, "counters": sorted(self.step.counters)}
        return {key: value for key, value in unusual.items() if value} | {
            "optimizer": state,
            "parameters": self.names_and_dtypes(),
            "outside": non_model_parameters(self.optimizer, self._model),
            "scale": self.rates.scale,
            "scheduler": self.rates.scheduler and state_of(self.rates.scheduler),
            "factor": self.rates.factor,
        }

    def starts_afresh(self, changed: Mapping[str, Any]) -> bool:
        """Tells whether the user has put another optimizer in its place."""
        return self.label in changed or f"{self.label}.parameters" in changed

    def load_state_dict(self, state: dict[str, Any], changed: Mapping[str, Any]) -> None:
        """Loads the state. Settings in `changed`, which gives their old values, keep their new ones."""
        self.rates.release()
        self.rates.factor = state["factor"]
        if self.starts_afresh(changed):
            load_non_model_parameters(self.optimizer, self._model, state["outside"])
            return
        self.step.counters = set(state.get("counters", ()))
        self._add_later_groups(state)
        wanted = {name: _copied(holder[key]) for name, holder, key in self._hyperparameters() if name in changed}
        if f"{self.label}.schedule" in changed:
            self.rewind(state)
            return
        if self._scheduler and self._scheduler.catch_up(state["scheduler"], changed):
            kept = _HOW_NOT_WHAT | {key for name, _, key in self._hyperparameters() if name in changed}
            self._load(state, keeps=lambda key: key in kept or is_scheduled(key))
        else:
            self._load(state, keeps=lambda key: key in _HOW_NOT_WHAT)
            if self._scheduler:
                self._scheduler.load(state["scheduler"], changed)
            self._overrule(wanted, changed)
        if state["scale"] != 1:
            self.rates.rescale(state["scale"])

    def _overrule(self, wanted: Mapping[str, Any], old: Mapping[str, Any]) -> None:
        """Puts the changed settings back. Under a torch scheduler, a new rate is a new base for its progress."""
        rescheduled = any(".schedule." in name and not name.endswith("base_lrs") for name in wanted)
        for name, holder, key in list(self._hyperparameters()):
            if name not in wanted:
                continue
            is_base = key == "initial_lr" or (key == "lr" and "initial_lr" not in holder)
            if self.rates.scheduler is not None and is_base and old[name]:
                holder["lr"] = holder["lr"] * (wanted[name] / old[name])
            derived = rescheduled or is_base or f"{name.removesuffix('lr')}initial_lr" in wanted
            if key != "lr" or self.rates.scheduler is None or not derived:
                holder[key] = wanted[name]
        # It works each rate out from the last, so one that has reached 0 would stay there.
        if rescheduled and isinstance(self.rates.scheduler, CosineAnnealingLR):
            rates = CLOSED_FORM_COSINE.get()(self.rates.scheduler)
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def _add_later_groups(self, state: dict[str, Any]) -> None:
        """Adds the groups that a hook had added on the way, as gradual unfreezing does."""
        named = by_plain_name(self._model.named_parameters())
        for names in _names_by_group(state)[len(self.optimizer.param_groups) :]:
            if not named.keys() >= set(names):
                raise UsageError(
                    f"the {self.label} was given parameters from outside the model in mid-run; give them at the start"
                )
            self.optimizer.add_param_group({"params": [named[name] for name in names]})

    def rewind(self, state: dict[str, Any]) -> None:
        """Takes the moments of an earlier state. The rates and other settings stay as they are."""
        orders = [list(group) for group in self.optimizer.param_groups]
        for group, key in product(self.optimizer.param_groups, self.step.counters):
            group.pop(key, None)  # it may not have existed then
        self._load(state, keeps=lambda key: key not in self.step.counters)
        for group, order in zip(self.optimizer.param_groups, orders, strict=True):  # as a resumed run has them
            group.update({key: group.pop(key) for key in dict.fromkeys([*order, *group]) if key in group})

    def _load(self, state: dict[str, Any], keeps: Callable[[str], bool]) -> None:
        """Loads the moments and the groups, except for the entries of groups that `keeps` names."""
        if has_torch_layout(state["optimizer"]):
            self._load_by_name(self.optimizer, state["optimizer"], state["parameters"], keeps)
        else:
            if [name for name, _ in state["parameters"]] != [name for name, _ in self.named_parameters()]:
                raise UsageError(
                    f"the {self.label} has other parameters than at the checkpoint, or has them in another order, and "
                    f"the state of a {type(self.optimizer).__name__} goes by their order; give it a list, not a set"
                )
            kept = [{key: group[key] for key in group if keeps(key)} for group in self.optimizer.param_groups]
            load_exactly(self.optimizer, state["optimizer"])
            for group, own in zip(self.optimizer.param_groups, kept, strict=True):
                group.update(own)
        for name, inner in unsaved_inner_optimizers(self.optimizer).items():
            if name in state.get("inner", {}):
                saved = inner.state_dict() | {"state": state["inner"][name]}
                self._load_by_name(inner, saved, state["parameters"], keeps=lambda key: True)
        load_non_model_parameters(self.optimizer, self._model, state["outside"])

    def _load_by_name(
        self, optimizer: Optimizer, saved: dict[str, Any], parameters: list[list[str]], keeps: Callable[[str], bool]
    ) -> None:
        """Matches moments to parameters by name, since a set of parameters has a new order in each process."""
        groups, first = [], 0
        for number, group in enumerate(optimizer.param_groups):
            stored = saved["param_groups"][number] if number < len(saved["param_groups"]) else group
            taken = {key: value for key, value in stored.items() if not keeps(key)}
            own = {key: value for key, value in group.items() if keeps(key)}
            groups.append(taken | own | {"params": list(range(first, first + len(group["params"])))})
            first += len(group["params"])
        now = self.names_and_dtypes()
        places = {name: index for index, (name, _) in enumerate(now)}
        moved = {index: places.get(name) for index, (name, _) in enumerate(parameters)}
        moments = {moved.get(index, index): entries for index, entries in saved["state"].items()}
        moments.pop(None, None)
        same_dtypes = all(now[places[name]][1] == dtype for name, dtype in parameters if name in places)
        load_exactly(optimizer, saved | {"state": moments, "param_groups": groups}, keep_dtypes=same_dtypes)


class Optimizers(Part):
    """Saves all of a trainer's optimizers, each under its label."""

    holds_weights = rewinds = True

    def __init__(self, optimizers: Sequence[OptimizerState]) -> None:
        self._optimizers = optimizers

    def state_dict(self) -> dict[str, Any]:
        return {optimizer.label: optimizer.state_dict() for optimizer in self._optimizers}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        for optimizer in self._optimizers:
            if resume.in_memory:
                optimizer.rates.factor = state.get(optimizer.label, {}).get("factor", 1.0)
            elif optimizer.label in state:
                optimizer.load_state_dict(state.pop(optimizer.label), resume.changed)

    def rewind(self, state: dict[str, Any]) -> None:
        for optimizer in self._optimizers:
            if optimizer.label in state:
                optimizer.rewind(state.pop(optimizer.label))


def all_parameters(optimizers: Iterable[OptimizerState]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for parameter in optimizer.parameters()]


def _names_by_group(state: dict[str, Any]) -> list[list[str]]:
    names = [name for name, _ in state["parameters"]]
    if "group_sizes" in state:
        remaining = iter(names)
        return [list(islice(remaining, size)) for size in state["group_sizes"]]
    return [[names[index] for index in group["params"]] for group in state["optimizer"]["param_groups"]]


def _with_own_rates(state: dict[str, Any]) -> dict[str, Any]:
    """Copies the rates that are tensors, which are about to be scaled in place again."""
    if has_torch_layout(state):
        groups = [{key: _copied(value) for key, value in group.items()} for group in state["param_groups"]]
        return state | {"param_groups": groups}
    return dict(map_tensors(lambda tensor: tensor if tensor.ndim else tensor.clone(), state))


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
