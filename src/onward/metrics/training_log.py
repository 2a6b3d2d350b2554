"""The open log window of each training set."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import nn

from onward.base.seeding import derive, reseed
from onward.base.stateful import Part, ResumeInfo
from onward.compute.compute import Runtime
from onward.compute.weights import eval_mode, module_prefixes
from onward.metrics.scorer import Costly, check_name
from onward.metrics.window import Scores, Window


class TrainingLog(Part):
    """Gathers the values of the steps between two log lines.

    Attributes:
        windows: By split. One opens when it is first asked for.
    """

    def __init__(self, model: nn.Module, metrics: Mapping[str, Costly], runtime: Runtime, seed: int) -> None:
        self.windows: defaultdict[str, Window] = defaultdict(Window)
        self._model, self._metrics, self._runtime, self._seed = model, metrics, runtime, seed
        self._logging_modules: dict[Any, str] = {
            module: prefix for module, prefix in module_prefixes(model).items() if hasattr(module, "onward_log")
        }

    def flush(self, step: int) -> dict[str, Scores]:
        """Closes each window that has seen a batch, and gives its values over all processes."""
        splits = [split for split, window in self.windows.items() if not window.fresh]
        if splits and (self._logging_modules or self._metrics):
            reseed(derive(self._seed, "flush", step), self._runtime.generators)
        return {split: self._summary(self.windows.pop(split)) for split in splits}

    def discard(self, split: str) -> dict[str, float]:
        """Closes a window that is not to be logged, and gives its means."""
        return self.windows.pop(split).summary()[0]

    def _summary(self, window: Window) -> Scores:
        for module, prefix in self._logging_modules.items():
            for name, value in module.onward_log().items():
                check_name(prefix + name)
                window.add(prefix + name, value, 1)
        with eval_mode(self._model, flags_only=True) if self._metrics else nullcontext():  # logs may fall at any step
            return window.joined(self._runtime.world).summary(self._metrics)

    def state_dict(self) -> dict[str, Any]:
        return {split: window.state_dict() for split, window in self.windows.items()}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        for split, saved in state.items():
            self.windows[split].go_on_from(saved)

    def merge(self, state: dict[str, Any]) -> None:
        for split, saved in state.items():
            self.windows[split].merge(saved)
