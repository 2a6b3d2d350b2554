"""One optimizer at work: its settings and its state."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

from onward.compute.optimizers import (
    load_exactly,
    load_non_model_parameters,
    non_model_parameters,
    parameters_of,
    take_over_shards,
)
from onward.compute.weights import strip_compile_prefix
from onward.core.errors import UsageError
from onward.core.schedules import Schedule
from onward.step.learning_rate import LearningRates
from onward.step.objective import Objective

_HOW_NOT_WHAT = {"params", "param_names", "foreach", "fused", "capturable"}


def labelled(objective: str, word: str, optimizer: str) -> str:
    """As in "critic/lr/encoder". An objective or optimizer that is the only one has no name."""
    return "/".join(filter(None, (objective, word, optimizer)))


class OptimizerState:
    """Saves and restores an optimizer, and tells which of its settings the user has changed.

    Attributes:
        label: Tells its settings and its state from those of other optimizers.
    """

    def __init__(self, objective: Objective, objective_name: str, name: str, model: nn.Module) -> None:
        self.optimizer = optimizer = objective.optimizers[name]
        self.clip = objective.clips[name]
        self.label = labelled(objective_name, "optimizer", name)
        self.norm_name = labelled(objective_name, "grad_norm", name)
        self.rates = LearningRates(optimizer, objective.schedules[name], labelled(objective_name, "lr", name))
        self._model = model
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._plain_zero = getattr(type(optimizer), "zero_grad", None) is Optimizer.zero_grad
        take_over_shards(optimizer)
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Gives the moments the device and the memory layout that their parameters have now."""
        if any(state for state in self.optimizer.state.values()):
            load_exactly(self.optimizer, self.optimizer.state_dict())

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def zero_grad(self) -> None:
        if not self._plain_zero:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:  # what zero_grad does, without its 20 us of wrappers
            for parameter in group["params"]:
                parameter.grad = None

    def _hyperparameters(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Each setting that a checkpoint would overwrite: its name, and where it lives."""
        groups = self.optimizer.param_groups
        for index, group in enumerate(groups):
            prefix = f"{self.label}.{index}" if len(groups) > 1 else self.label
            for key in group:
                if key not in _HOW_NOT_WHAT:
                    yield f"{prefix}.{key}", group, key
        schedulers = [("schedule", self.rates.scheduler)] if self.rates.scheduler else []
        for name, scheduler in schedulers:
            schedulers += [(f"{name}.{n}", inner) for n, inner in enumerate(getattr(scheduler, "_schedulers", ()))]
            for key in vars(scheduler):
                if key in ("_milestones", "_schedule_phases") or not key.startswith(("_", "optimizer")):
                    yield f"{self.label}.{name}.{key}", vars(scheduler), key

    def settings(self) -> dict[str, Any]:
        schedule: object = self.rates.schedule if isinstance(self.rates.schedule, Schedule | None) else "a function"
        if self.rates.scheduler is not None:
            schedule = f"{type(self.rates.scheduler).__name__} every {self.rates.scheduler_every or 'validation'}"
        return {
            self.label: type(self.optimizer).__name__,
            f"{self.label}.parameters": [len(group["params"]) for group in self.optimizer.param_groups],
            f"{self.label}.clip": self.clip,
            f"{self.label}.schedule": schedule,
            **{name: holder[key] for name, holder, key in self._hyperparameters() if not callable(holder[key])},
        }

    def names_and_dtypes(self) -> list[list[str]]:
        """The name and dtype of each parameter, in the optimizer's order."""
        names = {id(parameter): strip_compile_prefix(name) for name, parameter in self._model.named_parameters()}
        names |= {
            id(parameter): f"#{index}"
            for index, parameter in enumerate(non_model_parameters(self.optimizer, self._model))
        }
        return [[names[id(parameter)], str(parameter.dtype)] for parameter in self.parameters()]

    def state_dict(self) -> dict[str, Any]:
        with self.rates.released():
            state = self.optimizer.state_dict()
            groups = [{key: _copied(value) for key, value in group.items()} for group in state["param_groups"]]
        return {
            "optimizer": state | {"param_groups": groups},
            "parameters": self.names_and_dtypes(),
            "outside": non_model_parameters(self.optimizer, self._model),
            "scale": self.rates.scale,
            "scheduler": self.rates.scheduler and self.rates.scheduler.state_dict(),
            "factor": self.rates.factor,
        }

    def load_state_dict(self, state: dict[str, Any], changed: Mapping[str, Any]) -> None:
        """Settings in `changed`, which gives their old values, keep their new ones."""
        self.rates.release()
        self.rates.factor = state["factor"]
        if self.label in changed or f"{self.label}.parameters" in changed:
            load_non_model_parameters(self.optimizer, self._model, state["outside"])  # another optimizer starts afresh
            return
        self._add_later_groups(state)
        wanted = {name: _copied(holder[key]) for name, holder, key in self._hyperparameters() if name in changed}
        if f"{self.label}.schedule" in changed:
            self.rewind(state)
            return
        self._load(state, state["optimizer"]["param_groups"])
        if self.rates.scheduler is not None:
            self.rates.scheduler.load_state_dict(state["scheduler"])
        self._overrule(wanted, changed)
        if state["scale"] != 1:
            self.rates.rescale(state["scale"])

    def _overrule(self, wanted: Mapping[str, Any], old: Mapping[str, Any]) -> None:
        """Under a torch scheduler a new rate is a new base, from which the scheduler has come some way."""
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
            for group, rate in zip(
                self.optimizer.param_groups, self.rates.scheduler._get_closed_form_lr(), strict=True
            ):
                group["lr"] = rate

    def _add_later_groups(self, state: dict[str, Any]) -> None:
        """A hook may have added groups on the way, as gradual unfreezing does."""
        named = {strip_compile_prefix(name): parameter for name, parameter in self._model.named_parameters()}
        for group in state["optimizer"]["param_groups"][len(self.optimizer.param_groups) :]:
            names = [state["parameters"][index][0] for index in group["params"]]
            if not named.keys() >= set(names):
                raise UsageError(
                    f"the {self.label} was given parameters from outside the model in mid-run; give them at the start"
                )
            self.optimizer.add_param_group({"params": [named[name] for name in names]})

    def rewind(self, state: dict[str, Any]) -> None:
        """Takes the moments of an earlier state. The rates and other settings stay as they are."""
        self._load(state, self.optimizer.state_dict()["param_groups"])

    def _load(self, state: dict[str, Any], groups: list[dict[str, Any]]) -> None:
        own_groups = list(self.optimizer.param_groups)
        kept = [{key: group[key] for key in _HOW_NOT_WHAT - {"params"} if key in group} for group in own_groups]
        merged = [group | how for group, how in zip(groups, kept, strict=True)]
        # By name, since an optimizer that was made from a set lists its parameters in a new order each time.
        now = self.names_and_dtypes()
        places = {name: index for index, (name, _) in enumerate(now)}
        moved = {index: places.get(name) for index, (name, _) in enumerate(state["parameters"])}
        moments = {moved.get(index, index): saved for index, saved in state["optimizer"]["state"].items()}
        moments.pop(None, None)
        same_dtypes = all(now[places[name]][1] == dtype for name, dtype in state["parameters"] if name in places)
        load_exactly(
            self.optimizer, state["optimizer"] | {"state": moments, "param_groups": merged}, keep_dtypes=same_dtypes
        )
        load_non_model_parameters(self.optimizer, self._model, state["outside"])


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
