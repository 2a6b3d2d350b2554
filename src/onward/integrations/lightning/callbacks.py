"""Lightning's callbacks: which of its own are refused, and what a run has to know of the others."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

from onward.api import Compute, UsageError
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.methods import assigned_by_lightning, is_a, is_lightnings, overrides
from onward.objects.user_code import UserCode

# They run loops of their own, or change what a resumed run must find as it was.
_INSTEAD_OF = {
    "StochasticWeightAveraging": "give hooks=[onward.SWA(...)], or use Lightning's WeightAveraging",
    "GradientAccumulationScheduler": "give accumulate=, and begin each later stage with fit(start_from=...)",
    "ModelPruning": "give hooks=[onward.Prune(...)]",
    "LearningRateFinder": "call onward.find_rate(trainer) before fit",
    "BatchSizeFinder": "give the loader a batch size",
    "SpikeDetection": "a resumed run would meet the same spike again; give recover=",
}
_OF_THIS_PROCESS = ("ProgressBar", "ThroughputMonitor")  # with clocks and handles, and no bearing on the run
_WITH_ATTRIBUTES = ("EarlyStopping", "LearningRateMonitor", "LambdaCallback")  # the others declare all their state
_SETTINGS = {"EarlyStopping": ("monitor", "mode", "patience", "min_delta"), "Timer": ("_duration",)}
_OF_MODEL_CHECKPOINT = (
    *("current_score", "_defer_save_until_validation"),
    *("_last_global_step_saved", "_last_checkpoint_saved"),
)


def of_kind(callbacks: Iterable[Any], *kinds: str) -> list[Any]:
    return [callback for callback in callbacks if is_a(callback, *kinds)]


def _within(callback: Any) -> list[Any]:
    """Finds the ModelCheckpoints to which a `Checkpoint` passes its calls on, as to keep the best by each metric."""
    found = []
    for value in vars(callback).values() if is_a(callback, "Checkpoint") else ():
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        found += of_kind(items, "ModelCheckpoint")
    return found


def _keyed(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields each callback with the key of its state, and then the ModelCheckpoints within it."""
    for callback in callbacks:
        yield callback.state_key, callback
        yield from ((f"{callback.state_key}.{number}", inner) for number, inner in enumerate(_within(callback)))


def unwrapped(callbacks: Iterable[Any], *kinds: str) -> list[Any]:
    """Selects as `of_kind` does, and also from the ModelCheckpoints within others."""
    return of_kind((callback for _, callback in _keyed(callbacks)), *kinds)


class Callbacks:
    """The callbacks of a trainer. As the module does, it has a `setup` and a `teardown` for each stage.

    Attributes:
        savers: Each ModelCheckpoint, and each callback that works through some.
    """

    def __init__(self, facade: TrainerFacade, compute: Compute) -> None:
        self._facade, self._were_set_up = facade, False
        for kind, cure in _INSTEAD_OF.items():
            for callback in of_kind(facade.callbacks, kind):
                raise UsageError(f"from_lightning cannot honour {type(callback).__name__}; {cure}")
        for callback in of_kind(facade.callbacks, "Checkpoint") if compute.shard else ():
            raise UsageError(f"{type(callback).__name__} cannot save a sharded model; export a .ckpt from the run")
        self.savers = [saver for saver in facade.callbacks if is_a(saver, "ModelCheckpoint") or _within(saver)]
        self._dirpaths = [(saver, saver.dirpath) for saver in unwrapped(self.savers, "ModelCheckpoint")]

    def setup(self, stage: str) -> None:
        """Sets up all but the savers. `BaseFinetuning` is set up only once, or it would freeze what it has thawed."""
        for callback in self._facade.callbacks:
            if not (callback in self.savers or (self._were_set_up and is_a(callback, "BaseFinetuning"))):
                callback.setup(self._facade, self._facade.lightning_module, stage=stage)
        self._were_set_up = True

    def set_up_savers(self) -> None:
        """Has each ModelCheckpoint choose its folder, which follows from the run's and from the logger's version."""
        for saver, dirpath in self._dirpaths:
            saver.dirpath = dirpath
        for saver in self.savers:
            saver.setup(self._facade, self._facade.lightning_module, stage="fit")

    def teardown(self, stage: str) -> None:
        for callback in self._facade.callbacks:
            callback.teardown(self._facade, self._facade.lightning_module, stage=stage)

    def having(self, *hooks: str) -> list[Any]:
        return [callback for callback in self._facade.callbacks if any(overrides(callback, hook) for hook in hooks)]

    def is_heard(self, hook: str) -> bool:
        """Tells whether the module or any callback has this hook."""
        return overrides(self._facade.lightning_module, hook) or bool(self.having(hook))

    def _named(self) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        named = {}
        for callback in self._facade.callbacks:
            counts[kind := type(callback).__name__] += 1
            named[kind + f"_{counts[kind]}" * (counts[kind] > 1)] = callback
        return named

    def watched(self) -> list[tuple[str, Any]]:
        """Names the callbacks in which the run looks for undeclared state.

        A library's is put into a tuple, since the run would otherwise trust its `state_dict` to be complete.
        """
        return [
            (f"callbacks.{name}", callback if UserCode().owns(callback) else (callback,))
            for name, callback in self._named().items()
            if not is_a(callback, *_OF_THIS_PROCESS)
            and (not is_lightnings(type(callback)) or is_a(callback, *_WITH_ATTRIBUTES))
        ]

    @cached_property
    def unwatched(self) -> list[tuple[Any, str]]:
        """Names Lightning's own attributes of savers and timers. They are declared, or are clocks and paths."""
        callbacks = unwrapped(self._facade.callbacks, "ModelCheckpoint", "Timer")
        return [(callback, name) for callback in callbacks for name in assigned_by_lightning(callback)]

    def settings(self) -> dict[str, Any]:
        settings = {}
        for name, callback in self._named().items():
            if overrides(callback, "state_dict") and not is_a(callback, "Checkpoint"):
                names = [key for kind, keys in _SETTINGS.items() if is_a(callback, kind) for key in keys]
                settings[f"callbacks.{name}"] = {key.lstrip("_"): getattr(callback, key) for key in names}
        return settings

    def state_dict(self, among: Iterable[Any] | None = None) -> dict[str, Any]:
        states = {}
        for key, callback in _keyed(self._facade.callbacks if among is None else among):
            if state := callback.state_dict():
                if is_a(callback, "ModelCheckpoint"):
                    state = state | {name: getattr(callback, name) for name in _OF_MODEL_CHECKPOINT}
                states[key] = state
        return states

    def load_state_dict(self, states: dict[str, Any], among: Iterable[Any]) -> None:
        for key, callback in _keyed(among):
            if not (state := deepcopy(states.get(key))):
                continue
            if is_a(callback, "EarlyStopping"):  # a setting, whose change the user has accepted
                state["patience"] = callback.patience
            callback.load_state_dict(state)
            if is_a(callback, "ModelCheckpoint") and callback.dirpath == state.get("dirpath"):
                vars(callback).update({name: state[name] for name in _OF_MODEL_CHECKPOINT})
            if is_a(callback, "BaseFinetuning"):  # the run has put the groups back, and with their present rates
                callback._restarting = False
