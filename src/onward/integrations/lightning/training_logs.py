"""Where the values go that are logged in training: to onward's line, to `callback_metrics`, and to the loggers."""

from typing import Any

from torch import Tensor

from onward.api import Last
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.logs import Totals, logged_name, step_value
from onward.integrations.lightning.strategy import gathered


class TrainingLogs:
    """Takes the calls of `self.log`, and reduces them over the epoch."""

    def __init__(self, facade: TrainerFacade) -> None:
        self._facade, self._results = facade, facade._results
        self._totals = Totals(facade.lightning_module)
        self._step_metrics = Totals(facade.lightning_module)  # never computed, but reset with the others
        # The names in this epoch's rows for the loggers, in the order in which they came.
        self._of_step: dict[str, None] = {}
        self._of_epoch: dict[str, None] = {}
        self._closing: list[tuple[str, Any]] = []

    def take(self, batch: Any) -> dict[str, Any]:
        """Returns the values of this step, and adds to those of the epoch. `batch` is None outside a step."""
        latest, values = self._facade.callback_metrics, {}
        for call in self._results.calls:
            on_step = batch is not None if call.on_step is None else call.on_step
            on_epoch = batch is None if call.on_epoch is None else call.on_epoch
            both = on_step and on_epoch
            if on_epoch:
                name = f"{call.name}_epoch" if both else call.name
                self._totals.add([(name, self._totals.entry(call, batch))])
                if call.to_loggers:
                    self._of_epoch[name] = None
            elif not isinstance(call.value, Tensor):
                self._step_metrics.add([(call.name, self._step_metrics.entry(call, batch))])
            if on_step and (value := step_value(call)) is not None:
                name = f"{call.name}_step" if both else call.name
                latest[call.name] = latest[name] = values[logged_name(name, "train")] = value
                if call.to_loggers:
                    self._of_step[name] = None
        values |= {logged_name(name, "train"): item for name, item in self._results.media.items()}
        self._results.clear()
        return values

    def write(self, batch: Any = None) -> None:
        """Logs what `take` gives, where there is no review to return the values in."""
        if self._results.calls or self._results.media:
            for name, value in self.take(batch).items():
                self._log(name, value)

    def _log(self, name: str, value: Any) -> None:
        if self._facade.run is None:
            self._closing.append((name, value))
        else:
            self._facade.run.log(name, value)

    def closing_lines(self) -> list[dict[str, Any]]:
        """Takes what has been logged after the last step. A name that comes again begins another line."""
        items, self._closing = self._closing, []
        items += [(logged_name(name, "train"), value) for name, value in self._results.take()]
        lines: list[dict[str, Any]] = []
        for name, value in items:
            if not lines or name in lines[-1]:
                lines.append({})
            lines[-1][name] = value
        return lines

    def send_step(self) -> None:
        facade = self._facade
        if self._of_step and facade.has_loggers and facade._logger_connector.should_update_logs:
            facade.send({name: facade.callback_metrics[name] for name in self._of_step})

    def _joined(self) -> Totals:
        """Joins the totals of all processes, so that all take the same decisions."""
        joined = Totals(self._facade.lightning_module)
        own = {name: (kind, _on_cpu(total), samples) for name, (kind, total, samples) in self._totals.entries.items()}
        for entries in gathered(own, self._facade.world_size):
            joined.add(entries.items())
        return joined

    def value_of(self, name: str) -> Tensor | None:
        """Gives what has been logged under a name so far in this epoch, or None."""
        joined = self._joined()
        if entry := joined.entries.get(name) or joined.entries.get(f"{name}_epoch"):
            joined.entries = {name: entry}
            return joined.values()[name]
        return self._facade.callback_metrics.get(name) if name in self._of_step else None

    def compute_epoch(self) -> dict[str, Tensor]:
        self.write()
        latest, values = self._facade.callback_metrics, self._joined().values()
        for name, value in values.items():
            latest[name] = value
            if name.removesuffix("_epoch") + "_step" in latest:
                latest[name.removesuffix("_epoch")] = value
        return values

    def end_epoch(self, step: int) -> None:
        facade, values = self._facade, self.compute_epoch()
        for name, value in values.items():
            self._log(logged_name(name, "train"), Last(value))
        facade.epoch_loop._batches_that_stepped = step  # Lightning, too, sets it back for this row
        facade.send({name: values[name] for name in self._of_epoch})
        facade.epoch_loop._batches_that_stepped = step + 1
        self._totals.reset()
        self._step_metrics.reset()
        self._of_step, self._of_epoch = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": self._totals.entries,
            "step_metrics": self._step_metrics.entries,
            "latest": {name: value.detach() for name, value in self._facade.callback_metrics.items()},
            "names": [list(self._of_step), list(self._of_epoch)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals.entries, self._step_metrics.entries = dict(state["totals"]), dict(state["step_metrics"])
        self._facade.callback_metrics = dict(state["latest"])
        self._of_step, self._of_epoch = map(dict.fromkeys, state.get("names", ((), ())))


def _on_cpu(total: Any) -> Any:
    return total.cpu() if isinstance(total, Tensor) else total
