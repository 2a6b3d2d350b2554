"""The hook protocol, and the list of a trainer's hooks.

An adapter to another library is a `Hook` like a user's, and may have these attributes too:

- `_sets_modes`: true if its library leaves `train()` and `eval()` to the user.
- `_before_start(state)`: is shown the hook's stored state before any hook starts.
- `_load_earlier_state()`: runs once all else is restored, for what its earlier versions have stored.
- `_before_pass(trainer)`: runs before the first batch of a pass over the training data is read.
- `_scored_model()`: gives the copy of the model whose weights it puts in for each validation, or None.
- `_at_checkpoint(state, weights=, for_good=)`: a context in which a checkpoint is scored.
- `_after_test()`: follows `close`, and gives the log's last lines as dicts. A finished run's next start drops those.
- `_user_objects`: more of the user's objects to save, as pairs of a name and something with a `state_dict`.
- `_driven`: pairs of an object and an attribute that it restores itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, cast

from torch import Tensor

from onward.base.clock import Clock
from onward.base.errors import UsageError, not_among
from onward.base.review import Review
from onward.base.stateful import Part, ResumeInfo
from onward.compute.training_mode import ModeKeeper
from onward.compute.weights import weights_of
from onward.step.objective import Objective, optimizers_of

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer

EVENTS = ("start", "before_step", "after_batch", "before_update", "after_step", "after_validation", "close")


class Hook:
    """A hook is a callback, which the trainer calls at seven points of a run.

    Subclass it, override the methods that you need, and pass it in `Trainer(hooks=[...])`. Its attributes are saved by
    themselves; only what cannot be stored, such as an iterator, needs a `state_dict`.

    Attributes:
        priority: Hooks run from the highest to the lowest, and in the order of the list where equal.

    Example:
        >>> class Unfreeze(onward.Hook):
        ...     def before_step(self, trainer):
        ...         trainer.model.bias.requires_grad_(trainer.epoch >= 1)
        >>> trainer.hooks = [Unfreeze()]
        >>> result = trainer.fit()
    """

    priority = 0

    @property
    def name(self) -> str:
        """The hook's state is saved under this name, by default that of its class in snake case. It can be assigned."""
        return vars(self).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def start(self, trainer: Trainer) -> None:
        """Runs at each start and restart, after the model and the clock are restored and before `load_state_dict`."""

    def before_step(self, trainer: Trainer) -> None:
        """Runs once the step's learning rates are set, before its first forward pass."""

    def after_batch(self, trainer: Trainer, batch: Any, review: Review, split: str) -> None:
        """Runs after each batch's review, in evaluation too. `split` is the name that the batch is logged under."""

    def before_update(self, trainer: Trainer, objective: Objective) -> None:
        """Runs before the optimizer step, when the objective's gradients are complete and unscaled, but not clipped."""

    def after_step(self, trainer: Trainer) -> None:
        """Runs once the step is counted, before validation, logging and saving."""

    def after_validation(self, trainer: Trainer, scores: Mapping[str, Mapping[str, float]]) -> None:
        """Runs with each validation set's metrics, once they are ranked. A run's closing validation is left out."""

    def close(self, trainer: Trainer) -> None:
        """Runs when `fit` is over, however it ended. Nothing is saved after this."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save in each checkpoint: tensors, arrays, numbers, text, and containers of these."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned, when the run resumes."""

    def settings(self) -> dict[str, Any]:
        """Returns the values that a resumed run must share with its first start, unless changes are accepted."""
        return {}


class BuiltinHook(Hook):
    """A built-in hook. These also tell the loop what it needs to know to combine them.

    Attributes:
        rewinds: Its state belongs with the weights, and returns with them in a back-off or rollback.
        steers: It changes training according to the monitored score.
        needs_monitor: It reads that score.
        only_stops: It ends or pauses the run, and changes nothing else.
        shardable: It works on a sharded model.
        added_settings: The defaults of arguments that older runs have no record of. At those, they are left out.
    """

    rewinds = False
    steers = False
    needs_monitor = False
    only_stops = False
    shardable = True
    added_settings: ClassVar[Mapping[str, Any]] = {}

    def bind(self, trainer: Trainer) -> None:
        """Finds what it acts on, while that is still as the user made it. It may be called outside `fit`."""

    def settings(self) -> dict[str, Any]:
        """Gives its public attributes. The argument `start` is kept as `begin`, since that is the name of an event."""
        public = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "name"}
        given = {key: value for key, value in public.items() if (key, value) not in self.added_settings.items()}
        return {"start" if key == "begin" else key: value for key, value in given.items()}

    def settled(self) -> bool:
        """Tells whether the weights are fit to be ranked."""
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
        """Does what `seek` does for a while, in or outside `fit`."""
        yield


class Average(BuiltinHook):
    """A built-in hook with weights of its own, which are validated, saved and tested beside the live ones."""

    rewinds = True

    def overrides(self, trainer: Trainer) -> dict[str, Any] | None:
        """Gives the entries of the model's state dict in which the average differs, or None before there is one."""
        raise NotImplementedError

    def outside(self) -> dict[Tensor, Tensor]:
        """Gives the average of each trained parameter that is not the model's, such as a loss's."""
        return {}

    def refresh(self, trainer: Trainer) -> None:
        """Makes it fit to be scored, which may take a pass over the data."""

    def weights(self, trainer: Trainer, *, scored: bool) -> dict[str, Any] | None:
        """Gives a whole state dict, refreshed if it is to be `scored`."""
        if scored:
            self.refresh(trainer)
        overrides = self.overrides(trainer)
        return None if overrides is None else weights_of(trainer.model) | overrides


def _override(hook: Hook, method: str) -> Callable[..., Any] | None:
    """Gives the hook's method, unless that is `Hook`'s own, which does nothing."""
    bound: Callable[..., Any] | None = getattr(hook, method)
    return None if getattr(bound, "__func__", bound) is getattr(Hook, method) else bound


def offered(hooks: Iterable[Hook], attribute: str) -> list[Any]:
    """Lists what the adapters among the hooks have under one of the names at the top of this file."""
    return [value for hook in hooks if (value := getattr(hook, attribute, None))]


def _by_priority(hooks: Sequence[Hook]) -> list[Hook]:
    return sorted(hooks, key=lambda hook: -hook.priority)


def _check_hook(hook: Any) -> None:
    kind = type(hook).__name__
    if isinstance(hook, type):
        raise UsageError(f"the hook {hook.__name__} is a class; pass an instance, {hook.__name__}(...)")
    if not isinstance(hook, Hook):
        raise UsageError(f"{hook!r} is not a hook; subclass onward.Hook")
    for event in EVENTS:
        if (method := getattr(hook, event)) is not None and not callable(method):
            raise UsageError(f"{kind}'s attribute {event!r} hides that event of a hook; rename it")
    strays = [name for name in dir(type(hook)) if name.startswith(("on_", "before_", "after_")) and name not in EVENTS]
    if strays and not any(_override(hook, event) for event in EVENTS):
        raise not_among(f"{kind}'s method", strays[0], "the events of a hook", EVENTS)


def check_hooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Refuses a faulty hook. Gives the hooks that have a state or settings, by name."""
    for hook in hooks:
        _check_hook(hook)
    named: dict[str, Hook] = {}
    for hook in _by_priority(hooks):
        name = hook.name
        if _override(hook, "state_dict") and not _override(hook, "load_state_dict"):
            raise UsageError(f"the hook {name!r} has a state_dict but no load_state_dict, so it cannot resume")
        if isinstance(hook, Average) and not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"the name of an average may hold letters, digits, '.', '_' and '-', unlike {name!r}")
        if _override(hook, "state_dict") or _override(hook, "settings"):
            if name in named:
                raise UsageError(f"two hooks are named {name!r}; give each its own `name`, to keep their states apart")
            named[name] = hook
    return named


class Hooks(Part):
    """A trainer's hooks in their order, each called with that trainer.

    Attributes:
        calls: For each event, the methods that do something.
        users_events: The events at which a hook of the user's runs, which may do anything.
        follow_backward: Whether one runs in the rest of a step, after its backward pass and its exchange.
        stored: The states from a checkpoint, by name. They are loaded once the hooks have started.
    """

    per_process = rewinds = True

    def __init__(self, hooks: Sequence[Hook], trainer: object, inform: Callable[[str], None] = lambda _: None) -> None:
        self._trainer = cast("Trainer", trainer)
        self.named, self.all = check_hooks(hooks), _by_priority(hooks)
        self.builtin = [hook for hook in self.all if isinstance(hook, BuiltinHook)]
        self.calls: dict[str, list[Callable[..., None]]] = {event: [] for event in EVENTS}
        modes = ModeKeeper(self._trainer.model, optimizers_of(self._trainer.objectives), inform)
        for hook, event in product(self.all, EVENTS):
            if method := _override(hook, event):
                call = partial(method, trainer)
                unguarded = isinstance(hook, BuiltinHook) or offered([hook], "_sets_modes")
                self.calls[event].append(call if unguarded else partial(modes.call, call))
        self.calls["before_pass"] = [partial(method, trainer) for method in offered(self.all, "_before_pass")]
        self._constraints = [hook for hook in self.builtin if type(hook).enforce is not BuiltinHook.enforce]
        self.averages = {hook.name: hook for hook in self.builtin if isinstance(hook, Average)}
        users = [hook for hook in self.all if not isinstance(hook, BuiltinHook)]
        self.users_events = {event for event in EVENTS if any(_override(hook, event) for hook in users)}
        self.follow_backward = not self.users_events.isdisjoint(("after_batch", "before_update", "after_step"))
        self.stored: dict[str, Any] = {}

    def bind(self) -> None:
        for hook in self.builtin:
            hook.bind(self._trainer)

    def start(self, closing: ExitStack, only: Iterable[Hook] | None = None) -> None:
        """Starts the hooks, and then gives them their stored states. They are closed with the stack."""
        chosen = self.all if only is None else list(only)
        for hook in chosen:
            if start := _override(hook, "start"):
                start(self._trainer)
            if close := _override(hook, "close"):
                closing.callback(close, self._trainer)
        stored, self.stored = self.stored, {}  # an average's is as large as the model
        self._load(stored, lambda hook: id(hook) in map(id, chosen))

    def seek(self, clock: Clock) -> None:
        for hook in self.builtin:
            hook.seek(self._trainer, clock)

    @contextmanager
    def held_at(self, clock: Clock) -> Iterator[None]:
        with ExitStack() as stack:
            for hook in self.builtin:
                stack.enter_context(hook.held_at(self._trainer, clock))
            yield

    def enforce(self) -> None:
        for hook in self._constraints:
            hook.enforce()

    def settled(self) -> bool:
        return all(hook.settled() for hook in self.builtin)

    def show_batch(self, batch: Any, review: Review, split: str) -> None:
        for after_batch in self.calls["after_batch"]:
            after_batch(batch, review, split)

    def refresh_averages(self) -> None:
        for hook in self.averages.values():
            hook.refresh(self._trainer)

    def overrides_of(self, average: str) -> dict[str, Any] | None:
        return self.averages[average].overrides(self._trainer)

    def weights_to_score(self, average: str) -> tuple[dict[str, Any], dict[Tensor, Tensor]] | None:
        hook = self.averages[average]
        weights = hook.weights(self._trainer, scored=True)
        return None if weights is None else (weights, hook.outside())

    def settings(self) -> dict[str, Any]:
        return {
            f"hooks.{name}.{key}": value for name, hook in self.named.items() for key, value in hook.settings().items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: method() for name, hook in self.named.items() if (method := _override(hook, "state_dict"))}

    def own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Selects the user's hooks, whose states may differ between the processes."""
        return {name: own for name, own in state.items() if not isinstance(self.named[name], BuiltinHook)}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        self.stored = state
        for name, hook in self.named.items():
            if name in state and (show := getattr(hook, "_before_start", None)):
                show(state[name])

    def rewind(self, state: dict[str, Any]) -> None:
        self._load(state, lambda hook: isinstance(hook, BuiltinHook) and hook.rewinds)

    def _load(self, states: Mapping[str, Any], wanted: Callable[[Hook], bool]) -> None:
        for name, hook in self.named.items():
            if name in states and wanted(hook) and (load := _override(hook, "load_state_dict")):
                load(states[name])
