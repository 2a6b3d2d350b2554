"""Lets any submodule log a value from inside its forward pass."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

# Each trainer puts its own list here for the length of a review; threads do not share it.
inbox: ContextVar[list[tuple[nn.Module, str, Any]] | None] = ContextVar("inbox", default=None)


def log(module: nn.Module, name: str, value: Any) -> None:
    """Logs a scalar or media from inside a module, as `path.of.module/name`, as if the review had returned it.

    Outside a trainer's review it does nothing, so the model runs unchanged anywhere else.

    Example:
        >>> class Head(torch.nn.Linear):
        ...     def forward(self, inputs):
        ...         onward.log(self, "input_norm", inputs.norm())
        ...         return super().forward(inputs)
        >>> trainer.model = torch.nn.Sequential(Head(4, 3))
        >>> sorted(trainer.evaluate())
        ['0/input_norm', 'accuracy', 'loss']
    """
    reports = inbox.get()
    if reports is not None:
        reports.append((module, name, value.detach() if isinstance(value, Tensor) else value))
