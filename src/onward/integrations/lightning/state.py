"""What a checkpoint holds of a module and its callbacks, beside the weights."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from functools import reduce
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from onward.integrations.lightning.callbacks import Callbacks, of_kind
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.methods import is_a, is_lightnings, lightning_part, overrides
from onward.integrations.lightning.outputs import Outputs
from onward.objects.baseline import Scope, remember
from onward.objects.tables import attribute_tables, items_of, refill, set_attribute
from onward.objects.user_code import UserCode
from onward.objects.values import PLAIN
from onward.objects.watched import Root

# A DataLoader's arguments that change no batch, and so may differ on the next machine.
_SPEED_ALONE = frozenset({"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"})
_STARTS = ("on_fit_start", "on_train_start")
_WITHOUT_WEIGHTS = ("Checkpoint", "EarlyStopping", "Timer", "BaseFinetuning")
_FOR_RESUMING = ("callbacks", "optimizer_states", "lr_schedulers", "loops")


class ModuleState:
    """What `on_save_checkpoint` adds, and the states of the data module and the callbacks.

    The run itself saves plain attributes. `on_fit_start` and `on_train_start` run at each restart, as in Lightning,
    since they may build what no checkpoint holds. What they do to the weights and the rates is then undone: the
    checkpoint has it already.

    Attributes:
        settings: What a resumed run must share with its first start.
        validated_buffers: What the validation in progress has left in the module's buffers, by name.
        stored: The adapter's state in the checkpoint that the run is about to go on from.
        started_early: Whether the module's `on_fit_start` has been called ahead of its loaders.
    """

    def __init__(self, facade: TrainerFacade, callbacks: Callbacks, outputs: Outputs) -> None:
        self._facade, self._module = facade, facade.lightning_module
        self._callbacks, self._outputs = callbacks, outputs
        self._earlier_attributes: dict[str, Any] = {}
        hparams = {"hparams": self._module.hparams, "datamodule": getattr(facade.datamodule, "hparams", {})}
        self.settings = callbacks.settings() | {
            f"{owner}.{name}": value
            for owner, values in hparams.items()
            for name, value in values.items()
            if name not in _SPEED_ALONE
        }
        if facade.plans_ahead:  # a schedule that was made for one limit is not that of another
            self.settings["planned_until"] = str(facade.until)
        self.validated_buffers: dict[str, torch.Tensor] = {}
        self.stored: dict[str, Any] | None = None
        self._has_started = self.started_early = False
        self._before_start: tuple[dict[str, Any], list[Any]] | None = None
        self._as_built: dict[str, bytes | None] | None = None
        self._renew_savers: Callable[[], None] = lambda: None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._facade.optimizers for group in optimizer.param_groups]

    def start_fit(self) -> None:
        """Calls `on_fit_start`, once the weights are in place and before any step. A second call does nothing."""
        facade, module = self._facade, self._module
        if self._has_started:
            return
        self._has_started, stored, self.stored = True, self.stored, None
        module._device = next((parameter.device for parameter in module.parameters()), module.device)
        if module.device.type == "cuda":
            facade.strategy.accelerator = lightning_part(module, "accelerators").CUDAAccelerator()
        self._outputs.connect(stored and stored.get("outputs"))
        if stored is not None:
            savers = self._callbacks.savers
            self._load_callbacks(stored, [callback for callback in facade.callbacks if callback not in savers])
            self._outputs.load_savers(stored["module"].get("callbacks", {}))
            if self._starters() or any(overrides(module, hook) for hook in _STARTS):
                weights = {name: tensor.clone() for name, tensor in module.state_dict().items() if _has_values(tensor)}
                self._before_start = weights, [group.get("lr") for group in self._groups()]
        facade.call_callbacks(facade, "on_fit_start")
        if not self.started_early:
            facade.call_module(facade, "on_fit_start")

    def _starters(self) -> list[Any]:
        """Lists the callbacks with a method for the start that may overwrite what they have loaded."""
        theirs = [callback for callback in self._callbacks.having(*_STARTS) if not is_lightnings(type(callback))]
        return [
            callback for callback in theirs if not (callback in self._callbacks.savers or is_a(callback, "ProgressBar"))
        ]

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts the plain attributes of the module and the callbacks back as they are now."""
        closed = [(f"optimizer {number}", optimizer) for number, optimizer in enumerate(self._facade.optimizers)]
        others, driven = self._callbacks.watched(), self._callbacks.unwatched
        scope = Scope(self._module, UserCode([self._module]), others=others, closed=closed, driven=driven)
        return remember(scope, [Root.MODEL, Root.OTHER], own_only=True)

    def note_savers(self) -> None:
        """Notes the savers as they have started. A fork puts that back: their stored state names its parent's files."""
        if (savers := self._callbacks.savers) and self._outputs.is_new:
            holders = list(enumerate([self._module, self._facade.datamodule, *self._facade.callbacks]))
            watched = [(str(number), holder) for number, holder in holders if holder in savers]
            closed = [(str(number), holder) for number, holder in holders if holder not in savers]
            scope = Scope(self._module, UserCode(savers), others=watched, closed=closed)
            self._renew_savers = remember(scope, [Root.OTHER], own_only=True)

    def after_undeclared(self) -> None:
        """Finishes a resume, once the run itself has restored the plain attributes."""
        renew, self._renew_savers = self._renew_savers, lambda: None
        renew()
        self._load_earlier_attributes()

    def keep_validated_buffers(self) -> None:
        """Writes what a validation has left in buffers. onward has undone that, and Lightning would not."""
        buffers, self.validated_buffers = self.validated_buffers, {}
        for name, values in buffers.items():
            path, _, attribute = name.rpartition(".")
            setattr(self._module.get_submodule(path), attribute, values)

    def end_fit(self) -> None:
        self._has_started, self._before_start, self.stored = False, None, None

    # The dict that Lightning saves.

    def _checkpoint(self, callbacks: dict[str, Any]) -> dict[str, Any]:
        """Builds Lightning's dict as the first `on_save_checkpoint` finds it."""
        facade = self._facade
        entries = {
            "epoch": facade.current_epoch,
            "global_step": facade.global_step,
            "pytorch-lightning_version": lightning_part(self._module, "core.module").pl.__version__,
            "state_dict": self._module.state_dict(),
            "loops": facade._checkpoint_connector._get_loops_state_dict(),
            "callbacks": dict(callbacks),
            "optimizer_states": [optimizer.state_dict() for optimizer in facade.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in facade.lr_scheduler_configs],
        }
        for holder in (self._module, facade.datamodule):
            if holder is not None and holder.hparams:
                hparams = holder.hparams
                entries[holder.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(holder, "_hparams_name", None)
                entries[holder.CHECKPOINT_HYPER_PARAMS_KEY] = (
                    dict(hparams) if isinstance(hparams, dict) else copy(hparams)
                )
                if not isinstance(hparams, dict):  # a config of OmegaConf's
                    entries[holder.CHECKPOINT_HYPER_PARAMS_TYPE] = type(hparams)
        return entries

    def _added(self, callbacks: dict[str, Any]) -> dict[str, Any]:
        """Calls each `on_save_checkpoint`, and gives the entries that they have made."""
        facade = self._facade
        if not self._callbacks.is_heard("on_save_checkpoint"):
            return {}
        checkpoint = self._checkpoint(callbacks)
        given, weights = dict(checkpoint), dict(checkpoint["state_dict"])
        facade.call_callbacks(facade, "on_save_checkpoint", checkpoint)
        more = {name: value for name, value in checkpoint["state_dict"].items() if value is not weights.get(name)}
        facade.call_module(facade, "on_save_checkpoint", checkpoint)
        # Keys that they remove stay, since a checkpoint has all weights.
        more |= {name: value for name, value in checkpoint.get("state_dict", {}).items() if name not in weights}
        kept_anyway = ("epoch", "global_step", "state_dict", *_FOR_RESUMING)
        added = {
            name: value
            for name, value in checkpoint.items()
            if name not in kept_anyway and not (name in given and value is given[name])
        }
        return added | ({"state_dict": more} if more else {})

    def _constants(self, added: dict[str, Any]) -> list[str]:
        """Names the entries with objects, such as a fitted scaler, that are as the script has built them."""
        digests = {name: _digest(value, self._module) for name, value in added.items() if _has_objects(value)}
        if self._as_built is None:
            self._as_built = digests
        return [name for name, digest in digests.items() if digest and digest == self._as_built.get(name)]

    def _rebuilt(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Gives the dict again from the adapter's stored state, around the weights that the module has."""
        state, (epoch, global_step, *_) = stored["module"], stored["place"]
        checkpoint, added = self._checkpoint(state.get("callbacks", {})), dict(state["added"])
        checkpoint["state_dict"].update(added.pop("state_dict", {}))
        if state.get("constants"):
            restore = self.remember()
            self._constants(fresh := self._added(self._callbacks.state_dict()))
            restore()
            added |= {name: fresh[name] for name in state["constants"] if name in fresh}
        return checkpoint | added | {"epoch": epoch, "global_step": global_step}

    def as_ckpt(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Builds what Lightning saves with `save_weights_only`. What the module has added is taken from `stored`."""
        state, (epoch, global_step, *_) = stored["module"], stored["place"]
        checkpoint = self._checkpoint({}) | {"epoch": epoch, "global_step": global_step}
        weights = set(checkpoint["state_dict"])
        if state["datamodule"]:
            checkpoint[type(self._facade.datamodule).__qualname__] = state["datamodule"]
        restore = self.remember()
        try:
            self._module.on_save_checkpoint(checkpoint)
        finally:
            restore()
        added = dict(state["added"])
        more = {name: value for name, value in added.pop("state_dict", {}).items() if name not in weights}
        checkpoint.get("state_dict", {}).update(more)
        return {name: value for name, value in (checkpoint | added).items() if name not in _FOR_RESUMING}

    # The adapter's part of a checkpoint.

    def _entries(self, among: list[Any] | None = None) -> dict[str, Any]:
        """Gives the states of these callbacks, or of all, and what each `on_save_checkpoint` adds."""
        callbacks = self._callbacks.state_dict(among)
        constants = self._constants(added := self._added(callbacks))
        changing = {name: value for name, value in added.items() if name not in constants}
        return {"added": changing, "constants": constants, "callbacks": callbacks}

    def state_dict(self) -> dict[str, Any]:
        datamodule = self._facade.datamodule
        # Formats 1 and 2 have the plain attributes under "attributes".
        return {
            "attributes": {},
            **self._entries(),
            "datamodule": None if datamodule is None else datamodule.state_dict(),
        }

    def _load_callbacks(self, stored: dict[str, Any], among: list[Any]) -> None:
        if loading := [callback for callback in among if overrides(callback, "on_load_checkpoint")]:
            checkpoint = self._rebuilt(stored)
            for callback in loading:
                callback.on_load_checkpoint(self._facade, self._module, checkpoint)
        self._callbacks.load_state_dict(stored["module"].get("callbacks", {}), among)

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Loads the module after `on_train_start`. The callbacks were loaded before that too, as in Lightning."""
        module, datamodule, state = self._module, self._facade.datamodule, stored["module"]
        if self._before_start is not None:
            (weights, rates), self._before_start = self._before_start, None
            _put_into(module, weights)
            for group, rate in zip(self._groups(), rates, strict=False):
                group["lr"] = rate
        self._earlier_attributes = state["attributes"]
        if self._as_built is None and not state.get("constants"):
            self._as_built = {}
        if overrides(module, "on_load_checkpoint") or state.get("constants"):
            module.on_load_checkpoint(self._rebuilt(stored))
        if datamodule is not None and state["datamodule"]:
            datamodule.load_state_dict(state["datamodule"])
        self._load_callbacks(stored, self._starters())

    def with_weights(self) -> list[Any]:
        """Lists the callbacks whose state may bear on a score, as an average of the weights does."""
        stateful = self._callbacks.having("state_dict", "on_save_checkpoint")
        return [callback for callback in stateful if not is_a(callback, *_WITHOUT_WEIGHTS)]

    def averaged_model(self) -> torch.nn.Module | None:
        """Gives the copy whose weights a `WeightAveraging` swaps in for each validation, or None without one."""
        averagers = of_kind(self._facade.callbacks, "WeightAveraging")
        return averagers[-1]._average_model.module if averagers else None

    @contextmanager
    def at_checkpoint(self, stored: dict[str, Any], *, weights: bool, for_good: bool) -> Iterator[None]:
        """Gives the callbacks their state of a checkpoint, and the module the `weights` that they have put there."""
        present = deepcopy(self._entries(among := self.with_weights()))
        self._load_callbacks(stored, among)
        if weights:
            _put_into(self._module, stored["module"]["added"].get("state_dict", {}))
        try:
            yield
        finally:
            if not for_good:
                self._load_callbacks({"module": present, "place": stored["place"]}, among)

    def _load_earlier_attributes(self) -> None:
        """Sets the attributes that onward 0.2 has stored here, by keys such as "encoder.0:calls"."""
        facade, stored, self._earlier_attributes = self._facade, self._earlier_attributes, {}
        data = {"<datamodule>": facade.datamodule, "<dataset>": getattr(facade.train_dataloader, "dataset", None)}
        for key, entry in stored.items():
            path, _, name = key.rpartition(":")
            steps = filter(None, path.split("."))
            holder = (
                data[path] if path in data else reduce(lambda it, step: getattr(it, step, None), steps, self._module)
            )
            value = _placed(entry["value"], self._module.device if entry["on_device"] else "cpu")
            present = getattr(holder, name, None)
            if any(isinstance(present, kind) and isinstance(value, kind) for kind in (list, dict)):
                refill(present, items_of(value))  # others may refer to it, and it may have a default
            elif attribute_tables(holder):
                set_attribute(holder, name, value)


def _placed(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple):
        return tuple(_placed(item, device) for item in value)
    if isinstance(value, list | deque | dict):
        refill(value, [_placed(item, device) for item in items_of(value)])
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _has_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


@torch.no_grad()
def _put_into(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    for name, tensor in module.state_dict().items():
        if name in weights and _has_values(tensor):
            tensor.copy_(weights[name])


def _has_objects(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple | set | deque):
        return any(map(_has_objects, value.values() if isinstance(value, Mapping) else value))
    return value.dtype.hasobject if isinstance(value, np.ndarray) else not isinstance(value, (*PLAIN, torch.Tensor))


def _digest(value: Any, module: torch.nn.Module) -> bytes | None:
    """Hashes a value, but for the module's own parts in it, such as its loss, whose state the run saves anyway."""
    paths = {id(part): path for path, part in module.named_modules()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return paths.get(id(obj))

    with suppress(Exception):  # what cannot be pickled is for the checkpoint to store, or to refuse
        Pickler(content := io.BytesIO()).dump(value)
        return sha256(content.getbuffer()).digest()
    return None
