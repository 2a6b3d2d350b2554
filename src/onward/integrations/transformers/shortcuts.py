"""Does what the trainer does at each step with less Python, and with the same bits. A subclass's own way is kept."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from torch import Tensor, nn

from onward.integrations.transformers.patching import assigned, overrides


class Shortcuts:
    """Spares the trainer's three walks of the model a step: to count operations, to clip, and to clear gradients."""

    def __init__(self, trainer: Any, model: nn.Module) -> None:
        self._trainer, self._model = trainer, model
        self._flos: dict[int, float] = {}
        self._has_own_flos = overrides(trainer, "floating_point_ops")
        self._has_own_clipping = overrides(trainer, "_clip_grad_norm") or overrides(trainer, "_get_grad_norm")
        self._has_own_clearing = getattr(model.zero_grad, "__func__", None) is not nn.Module.zero_grad

    def flos_of(self, inputs: Any) -> float:
        trainer = self._trainer
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if self._has_own_flos or name not in inputs or not isinstance(inputs[name], Tensor):
            return float(trainer.floating_point_ops(inputs))
        if (size := inputs[name].numel()) not in self._flos:
            self._flos[size] = float(trainer.floating_point_ops(inputs))
        return self._flos[size]

    def clip(self) -> Any:
        """Clips the gradients, and gives their norm from before."""
        trainer, model, most = self._trainer, self._model, self._trainer.args.max_grad_norm
        if self._has_own_clipping:
            return trainer._get_grad_norm(model, grad_norm=trainer._clip_grad_norm(model) if most > 0 else None)
        trainer.accelerator.unscale_gradients()
        parameters = _with_gradients(model, {}).values()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if most > 0:
            nn.utils.clip_grads_with_norm_(parameters, most, norm)
        return norm

    def zero_grad(self) -> None:
        if self._has_own_clearing:
            self._model.zero_grad()
            return
        for parameter in _with_gradients(self._model, {}).values():
            parameter.grad = None


def _with_gradients(module: nn.Module, found: dict[int, Tensor]) -> dict[int, Tensor]:
    """Finds the parameters with gradients, in the order of `parameters()`, which spends its time on their names."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.grad is not None:
            found[id(parameter)] = parameter
    for child in module._modules.values():
        if child is not None:
            _with_gradients(child, found)
    return found


def one_search_for_lomo() -> AbstractContextManager[None]:
    """Caches the search for the package lomo, for which Accelerate's optimizer goes to the disk twice a step."""
    from accelerate import optimizer

    search = getattr(optimizer, "is_lomo_available", None)
    return nullcontext() if search is None else assigned(optimizer, is_lomo_available=cache(search))
