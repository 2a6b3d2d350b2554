"""What a checkpoint holds of a module beside its weights."""

from collections import deque
from collections.abc import Callable
from copy import copy
from functools import reduce
from typing import Any

import torch

from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.methods import lightning_part, overrides
from onward.objects.baseline import Scope, remember
from onward.objects.tables import attribute_tables, set_attribute
from onward.objects.user_code import UserCode
from onward.objects.watched import Root, items_of, refill

# A DataLoader's arguments that change no batch, and so may differ on the next machine.
_SPEED_ALONE = frozenset({"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"})


class ModuleState:
    """What `on_save_checkpoint` adds, and the state of the data module. The run itself saves plain attributes.

    `on_fit_start` and `on_train_start` run at each restart, as in Lightning, since they may build what no checkpoint
    holds. What they do to the weights and the rates is then undone: the checkpoint has it already.

    Attributes:
        settings: What a resumed run must share with its first start.
        validated_buffers: What the validation in progress has left in the module's buffers, by name.
    """

    def __init__(self, facade: TrainerFacade) -> None:
        self._facade, self._module = facade, facade.lightning_module
        self._earlier_attributes: dict[str, Any] = {}
        hparams = {"hparams": self._module.hparams, "datamodule": getattr(facade.datamodule, "hparams", {})}
        self.settings = {
            f"{owner}.{name}": value
            for owner, values in hparams.items()
            for name, value in values.items()
            if name not in _SPEED_ALONE
        }
        if facade.plans_ahead:  # a schedule that was made for one limit is not that of another
            self.settings["planned_until"] = str(facade.until)
        self.validated_buffers: dict[str, torch.Tensor] = {}
        self._has_started = False
        self._before_start: tuple[dict[str, Any], list[Any]] | None = None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._facade.optimizers for group in optimizer.param_groups]

    def start_fit(self) -> None:
        """Calls `on_fit_start`, once the weights are in place and before any step. A second call does nothing."""
        module = self._module
        if self._has_started:
            return
        self._has_started = True
        module._device = next((parameter.device for parameter in module.parameters()), module.device)
        if overrides(module, "on_fit_start") or overrides(module, "on_train_start"):
            weights = {name: tensor.clone() for name, tensor in module.state_dict().items() if _has_values(tensor)}
            self._before_start = weights, [group.get("lr") for group in self._groups()]
        module.on_fit_start()

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts the module's plain attributes back as they are now."""
        closed = [(f"optimizer {number}", optimizer) for number, optimizer in enumerate(self._facade.optimizers)]
        return remember(Scope(self._module, UserCode([self._module]), closed=closed), [Root.MODEL], own_only=True)

    def let_go_of_weights(self) -> None:
        self._before_start = None

    def keep_validated_buffers(self) -> None:
        """Writes what a validation has left in buffers. onward has undone that, and Lightning would not."""
        buffers, self.validated_buffers = self.validated_buffers, {}
        for name, values in buffers.items():
            path, _, attribute = name.rpartition(".")
            setattr(self._module.get_submodule(path), attribute, values)

    def end_fit(self) -> None:
        self._has_started, self._before_start = False, None

    def _checkpoint(self) -> dict[str, Any]:
        facade = self._facade
        return {
            "epoch": facade.current_epoch,
            "global_step": facade.global_step,
            "state_dict": self._module.state_dict(),
        }

    def _description(self) -> dict[str, Any]:
        """Gives the entries from which Lightning builds the module and the data module again."""
        entries = {"pytorch-lightning_version": lightning_part(self._module, "core.module").pl.__version__}
        for holder in (self._module, self._facade.datamodule):
            if holder is not None and holder.hparams:
                hparams = holder.hparams
                entries[holder.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(holder, "_hparams_name", None)
                entries[holder.CHECKPOINT_HYPER_PARAMS_KEY] = (
                    dict(hparams) if isinstance(hparams, dict) else copy(hparams)
                )
                if not isinstance(hparams, dict):  # a config of OmegaConf's
                    entries[holder.CHECKPOINT_HYPER_PARAMS_TYPE] = type(hparams)
        return entries

    def as_ckpt(self, state: dict[str, Any], epoch: int, global_step: int) -> dict[str, Any]:
        """Builds what Lightning saves with `save_weights_only`. What the module has added is taken from `state`."""
        checkpoint = self._description() | self._checkpoint()
        checkpoint.update(epoch=epoch, global_step=global_step)
        if state["datamodule"]:
            checkpoint[type(self._facade.datamodule).__qualname__] = state["datamodule"]
        restore = self.remember()
        try:
            self._module.on_save_checkpoint(checkpoint)
        finally:
            restore()
        added = dict(state["added"])
        checkpoint.get("state_dict", {}).update(added.pop("state_dict", {}))
        return checkpoint | added

    def state_dict(self) -> dict[str, Any]:
        datamodule, added = self._facade.datamodule, {}
        if overrides(self._module, "on_save_checkpoint"):
            own, described = self._checkpoint(), self._description()
            checkpoint, keys = described | own, set(own["state_dict"])
            self._module.on_save_checkpoint(checkpoint)
            added = {
                name: value
                for name, value in checkpoint.items()
                if name not in own and not (name in described and value is described[name])
            }
            # Keys that it removes stay, since a checkpoint has all weights.
            if more := {name: value for name, value in checkpoint.get("state_dict", {}).items() if name not in keys}:
                added["state_dict"] = more
        return {
            "attributes": {},  # formats 1 and 2 have the plain attributes here
            "added": added,
            "datamodule": None if datamodule is None else datamodule.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module, datamodule = self._module, self._facade.datamodule
        if self._before_start is not None:
            (weights, rates), self._before_start = self._before_start, None
            with torch.no_grad():
                for name, tensor in module.state_dict().items():
                    if name in weights:
                        tensor.copy_(weights[name])
            for group, rate in zip(self._groups(), rates, strict=False):
                group["lr"] = rate
        self._earlier_attributes = state["attributes"]
        if overrides(module, "on_load_checkpoint"):
            checkpoint = self._checkpoint()
            checkpoint["state_dict"].update(state["added"].get("state_dict", {}))
            module.on_load_checkpoint(self._description() | state["added"] | checkpoint)
        if datamodule is not None and state["datamodule"]:
            datamodule.load_state_dict(state["datamodule"])

    def load_earlier_attributes(self) -> None:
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
