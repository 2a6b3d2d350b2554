"""Which parameters are frozen and which modules are in eval mode, as far as the run itself has changed that."""

from typing import Any

from torch import nn

from onward.compute.weights import strip_compile_prefix


class TrainingFlags:
    """A state dict holds neither. A hook that has thawed the backbone once and for all would not do it again."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_start: dict[str, bool] = {}
        self._changed: dict[str, bool] = {}

    def _places(self) -> dict[str, tuple[Any, str]]:
        places: dict[str, tuple[Any, str]] = {}
        for flag, named in (
            ("training", self._model.named_modules()),
            ("requires_grad", self._model.named_parameters()),
        ):
            places |= {f"{strip_compile_prefix(name)}:{flag}": (holder, flag) for name, holder in named}
        return places

    def start(self) -> list[str]:
        """Once the hooks have started. Puts back what was loaded, and tells what that has changed."""
        places, changes = self._places(), []
        for key, value in self._changed.items():
            holder, flag = places.get(key, (None, ""))
            if holder is not None and getattr(holder, flag) != value:
                setattr(holder, flag, value)
                changes.append(f"{key.replace(':', '.').lstrip('.')} = {value}")
        self._at_start = {key: getattr(*place) for key, place in places.items()}
        return changes

    def state_dict(self) -> dict[str, bool]:
        now = {key: getattr(*place) for key, place in self._places().items()}
        return {
            key: value for key, value in now.items() if key in self._changed or self._at_start.get(key, value) != value
        }

    def load_state_dict(self, state: dict[str, bool], *, live: bool) -> None:
        """A `live` model keeps what it has."""
        self._changed = state
        if live:
            self._changed = self.state_dict()
