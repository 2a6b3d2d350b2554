"""What a module logs in training: the values of a step, and those of an epoch."""

from typing import Any

from torch import Tensor

from onward.api import Last
from onward.integrations.lightning.facade import TrainerFacade, gathered
from onward.integrations.lightning.logs import Totals, logged_name


class TrainingLogs:
    """Takes the facade's calls of `self.log` into onward's training line, and keeps `callback_metrics` up to date."""

    def __init__(self, facade: TrainerFacade) -> None:
        self._facade = facade
        self._totals = Totals(facade.lightning_module)
        self._step_metrics = Totals(facade.lightning_module)  # never computed, but reset with the others

    def take(self, batch: Any) -> dict[str, Any]:
        """Returns the values of this step, and adds to those of the epoch. `batch` is None outside a step."""
        facade, values = self._facade, {}
        for call in facade.log_calls:
            on_step = batch is not None if call.on_step is None else call.on_step
            on_epoch = batch is None if call.on_epoch is None else call.on_epoch
            both = on_step and on_epoch
            if on_epoch:
                self._totals.add([(f"{call.name}_epoch" if both else call.name, self._totals.entry(call, batch))])
            elif not isinstance(call.value, Tensor):
                self._step_metrics.add([(call.name, self._step_metrics.entry(call, batch))])
            value = call.value if isinstance(call.value, Tensor) else call.value._forward_cache
            if on_step and value is not None:
                name = f"{call.name}_step" if both else call.name
                facade.callback_metrics[call.name] = facade.callback_metrics[name] = value
                values[logged_name(name, "train")] = value
        values |= {logged_name(name, "train"): item for name, item in facade.media.items()}
        facade.log_calls.clear()
        facade.media.clear()
        return values

    def write(self, batch: Any = None) -> None:
        """As `take`, where there is no review to return the values in."""
        facade = self._facade
        if facade.log_calls or facade.media:
            for name, value in self.take(batch).items():
                if facade.run is not None:
                    facade.run.log(name, value)

    def compute_epoch(self) -> dict[str, Tensor]:
        """Over all processes, so that all take the same decisions."""
        facade, joined = self._facade, Totals(self._facade.lightning_module)
        own = {name: (kind, _on_cpu(total), samples) for name, (kind, total, samples) in self._totals.entries.items()}
        for entries in gathered(own, facade.world_size):
            joined.add(entries.items())
        values = joined.values()
        for name, value in values.items():
            facade.callback_metrics[name] = value
            if name.removesuffix("_epoch") + "_step" in facade.callback_metrics:
                facade.callback_metrics[name.removesuffix("_epoch")] = value
        return values

    def end_epoch(self) -> None:
        self.write()
        for name, value in self.compute_epoch().items():
            if self._facade.run is not None:
                self._facade.run.log(logged_name(name, "train"), Last(value))
        self._totals.reset()
        self._step_metrics.reset()

    def state_dict(self) -> dict[str, Any]:
        latest = {name: value.detach() for name, value in self._facade.callback_metrics.items()}
        return {"totals": self._totals.entries, "step_metrics": self._step_metrics.entries, "latest": latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals.entries, self._step_metrics.entries = dict(state["totals"]), dict(state["step_metrics"])
        self._facade.callback_metrics = dict(state["latest"])


def _on_cpu(total: Any) -> Any:
    return total.cpu() if isinstance(total, Tensor) else total
