"""The hook protocol."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onward.core.clock import Clock
from onward.core.errors import UsageError, not_among
from onward.core.review import Review
from onward.step.objective import Objective

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer

EVENTS = ("start", "before_step", "after_batch", "before_update", "after_step", "after_validation", "close")


class Hook:
    """Acts at seven points of a run. Override what you need, and keep all mutable state in `state_dict`.

    Attributes:
        priority: Hooks run from the highest to the lowest, and in the order of the list where equal.
    """

    priority = 0

    @property
    def name(self) -> str:
        """Names its state in a checkpoint; by default the class name in snake case. It can be assigned."""
        return vars(self).get("name") or default_name(self)

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def start(self, trainer: Trainer) -> None:
        """At each start and restart: after the model and the clock are restored, before `load_state_dict`."""

    def before_step(self, trainer: Trainer) -> None:
        """The step's rates are set; its batches are not reviewed yet."""

    def after_batch(self, trainer: Trainer, batch: Any, review: Review, split: str) -> None:
        """After each review, in evaluation too. `split` is the name that the batch is logged under."""

    def before_update(self, trainer: Trainer, objective: Objective) -> None:
        """The objective's gradients are complete and unscaled, and not clipped yet."""

    def after_step(self, trainer: Trainer) -> None:
        """The step is counted. Validation, logging and saving follow."""

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        """With the scores of each set, once they are ranked. The closing validation of a run is not shown."""

    def close(self, trainer: Trainer) -> None:
        """`fit` is over, however it ended. Nothing is saved after this."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on resuming, with what `state_dict` gave."""

    def settings(self) -> dict[str, Any]:
        """Values that a resumed run must share with its first start, unless changes are accepted."""
        return {}


class BuiltinHook(Hook):
    """A built-in hook. These also tell the loop what it needs to know to combine them.

    Attributes:
        rewinds: Its state belongs with the weights, and returns with them in a back-off or rollback.
        steers: It changes training according to the monitored score.
        needs_monitor: It reads that score.
        only_stops: It ends or pauses the run, and changes nothing else.
        shardable: It works on a sharded model.
    """

    rewinds = False
    steers = False
    needs_monitor = False
    only_stops = False
    shardable = True

    def bind(self, trainer: Trainer) -> None:
        """Finds what it acts on, while that is still as the user made it. It may be called outside `fit`."""

    def settings(self) -> dict[str, Any]:
        """Its public attributes. The argument `start` is kept as `begin`, since that is the name of an event."""
        public = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "name"}
        return {"start" if name == "begin" else name: value for name, value in public.items()}

    def settled(self) -> bool:
        """Whether the weights are fit to be ranked."""
        return True

    def enforce(self) -> None:
        """Holds the live weights to a constraint, right after each objective's update."""

    def constrain(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Makes averaged weights obey what this hook holds the live ones to."""
        return weights

    def seek(self, trainer: Trainer, clock: Clock) -> None:
        """Sets what it drives to its value at `clock`, so that a checkpoint is scored as it was then."""

    @contextmanager
    def held_at(self, trainer: Trainer, clock: Clock) -> Iterator[None]:
        """As `seek`, for a while, in or outside `fit`."""
        yield


class Average(BuiltinHook):
    """A built-in hook with weights of its own, which are validated, saved and tested beside the live ones."""

    rewinds = True

    def weights(self, trainer: Trainer, *, scored: bool) -> dict[str, Any] | None:
        """A whole state dict, or None before there is one. Only a `scored` one is worth a pass over the data."""
        raise NotImplementedError


def default_name(hook: object) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(hook).__name__).lower()


def _override(hook: object, method: str) -> Callable[..., Any] | None:
    bound = getattr(hook, method, None)
    return None if getattr(bound, "__func__", bound) is getattr(Hook, method) else bound


def _by_priority(hooks: Sequence[Hook]) -> list[Hook]:
    return sorted(hooks, key=lambda hook: -getattr(hook, "priority", 0))


def builtin_hooks(hooks: Sequence[Hook]) -> list[BuiltinHook]:
    return [hook for hook in _by_priority(hooks) if isinstance(hook, BuiltinHook)]


class Hooks:
    """A trainer's hooks in their order. Each event's list holds only the methods that do something."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            if isinstance(hook, type):
                raise UsageError(f"the hook {hook.__name__} is a class; pass an instance, {hook.__name__}(...)")
            if not isinstance(hook, Hook) and not any(hasattr(hook, method) for method in EVENTS):
                raise UsageError(f"{hook!r} is not a hook; subclass onward.Hook")
            for event in EVENTS:
                if (method := getattr(hook, event, None)) is not None and not callable(method):
                    raise UsageError(
                        f"{type(hook).__name__}'s attribute {event!r} hides that event of a hook; rename it"
                    )
            strays = [
                name for name in dir(type(hook)) if name.startswith(("on_", "before_", "after_")) and name not in EVENTS
            ]
            if strays and not any(_override(hook, event) for event in EVENTS):
                raise not_among(f"{type(hook).__name__}'s method", strays[0], "the events of a hook", EVENTS)
        self.all = _by_priority(hooks)
        self.before_step, self.after_batch, self.before_update, self.after_step, self.after_validation = (
            [method for hook in self.all if (method := _override(hook, event))] for event in EVENTS[1:-1]
        )
        self.methods = builtin_hooks(hooks)
        self.enforce = [hook.enforce for hook in self.methods if type(hook).enforce is not BuiltinHook.enforce]
        self.averages = [hook for hook in self.methods if isinstance(hook, Average)]
        self.may_change_scored_weights = any(
            _override(hook, "after_validation") for hook in self.all if not isinstance(hook, BuiltinHook)
        )
        self.named: dict[str, Hook] = {}
        for hook in self.all:
            name = getattr(hook, "name", None) or default_name(hook)
            if _override(hook, "state_dict") and not _override(hook, "load_state_dict"):
                raise UsageError(f"the hook {name!r} has a state_dict but no load_state_dict, so it cannot resume")
            if _override(hook, "state_dict") or _override(hook, "settings"):
                if name in self.named:
                    raise UsageError(
                        f"two hooks are named {name!r}; give each its own `name`, to keep their states apart"
                    )
                self.named[name] = hook
        for hook in self.averages:
            if not re.fullmatch(r"\w[\w.-]*", hook.name):
                raise UsageError(
                    f"the name of an average may hold letters, digits, '.', '_' and '-', unlike {hook.name!r}"
                )

    def settings(self) -> dict[str, Any]:
        return {
            f"hooks.{name}.{key}": value
            for name, hook in self.named.items()
            for key, value in (_override(hook, "settings") or dict)().items()
        }

    def state_dict(self, *, only_users: bool = False) -> dict[str, Any]:
        """A user's hook may have another state on each process; a built-in one has the same on all."""
        named = {name: hook for name, hook in self.named.items() if not (only_users and isinstance(hook, BuiltinHook))}
        return {name: method() for name, hook in named.items() if (method := _override(hook, "state_dict"))}

    def load_state_dict(self, states: Mapping[str, Any], *, rewinding: bool = False) -> None:
        for name, hook in self.named.items():
            wanted = not rewinding or (isinstance(hook, BuiltinHook) and hook.rewinds)
            if wanted and name in states and (load := _override(hook, "load_state_dict")):
                load(states[name])
