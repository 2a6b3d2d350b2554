"""What a checkpoint holds of a module beside its weights."""

import warnings
from typing import Any

import torch

from onward.api import OnwardWarning
from onward.integrations.lightning.attributes import Attributes
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.methods import overrides

# A DataLoader's arguments that change no batch, and so may differ on the next machine.
_SPEED_ALONE = frozenset({"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"})


class ModuleState:
    """A module's attributes, what `on_save_checkpoint` adds, and the state of the data module.

    `on_fit_start` and `on_train_start` run at each restart, as in Lightning, since they may build what no checkpoint
    holds. What they do to the weights and the rates is then undone: the checkpoint has it already.

    Attributes:
        settings: What a resumed run must share with its first start.
    """

    def __init__(self, facade: TrainerFacade) -> None:
        self._facade, self._module = facade, facade.lightning_module
        data = {"datamodule": facade.datamodule, "dataset": getattr(facade.train_dataloader, "dataset", None)}
        self.attributes = Attributes(
            self._module, {name: holder for name, holder in data.items() if holder is not None}
        )
        hparams = {"hparams": self._module.hparams, "datamodule": getattr(facade.datamodule, "hparams", {})}
        self.settings = {
            f"{owner}.{name}": value
            for owner, values in hparams.items()
            for name, value in values.items()
            if name not in _SPEED_ALONE
        }
        if facade.plans_ahead:  # a schedule that was made for one limit is not that of another
            self.settings["planned_until"] = str(facade.until)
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
        self.attributes.mark_start()
        if overrides(module, "on_fit_start") or overrides(module, "on_train_start"):
            weights = {name: tensor.clone() for name, tensor in module.state_dict().items() if _has_values(tensor)}
            self._before_start = weights, [group.get("lr") for group in self._groups()]
        module.on_fit_start()

    def let_go_of_weights(self) -> None:
        self._before_start = None

    def end_fit(self) -> None:
        self._has_started, self._before_start = False, None

    def _checkpoint(self) -> dict[str, Any]:
        facade = self._facade
        return {
            "epoch": facade.current_epoch,
            "global_step": facade.global_step,
            "state_dict": self._module.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        datamodule, added = self._facade.datamodule, {}
        if overrides(self._module, "on_save_checkpoint"):
            checkpoint = self._checkpoint()
            given, keys = set(checkpoint), set(checkpoint["state_dict"])
            self._module.on_save_checkpoint(checkpoint)
            added = {name: value for name, value in checkpoint.items() if name not in given}
            if set(checkpoint.get("state_dict", ())) != keys:
                message = "on_save_checkpoint's changes to the state_dict are not kept: a checkpoint has all weights"
                warnings.warn(message, OnwardWarning, stacklevel=2)
        return {
            "attributes": self.attributes.state_dict(),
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
        self.attributes.load_state_dict(state["attributes"], module.device)
        if overrides(module, "on_load_checkpoint"):
            module.on_load_checkpoint(self._checkpoint() | state["added"])
        if datamodule is not None and state["datamodule"]:
            datamodule.load_state_dict(state["datamodule"])


def _has_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
