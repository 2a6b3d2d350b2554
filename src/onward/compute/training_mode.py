"""Which modules are in training mode. A part with nothing trained keeps the mode that the user gave it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from onward.compute.blocks import outermost_callable
from onward.compute.optimizers import trained_parameters
from onward.compute.weights import wholly_in_eval

_mode_of = attrgetter("training")


def put_in_training_mode(
    model: nn.Module,
    optimizers: Iterable[Optimizer],
    beside: Callable[[], Iterable[object]],
    inform: Callable[[str], None],
) -> None:
    """Switches what is trained of a model that is wholly in eval mode, or that `from_pretrained` has left so.

    Args:
        beside: Lists what the reviews can reach, where a reference model may be.
    """
    trained = set(map(id, trained_parameters(optimizers)))
    if wholly_in_eval(model) and _is_trained(model, trained):
        if _has_reference(model, trained, beside()):
            inform("the model stays in eval mode, as its untrained twin is compared with it; call train() for dropout")
            return
        if not _is_pretrained(model):
            _train_but(model, list(_untrained_parts(model, trained)))
            inform("the model was wholly in eval mode; what is trained in it is switched to training")
    for module in model.modules():
        if _is_pretrained(module) and not module.training and _is_trained(module, trained):
            _train_but(module, [part for part in _untrained_parts(module, trained) if not part.training])
            inform(f"{type(module).__name__} is switched to training, as from_pretrained leaves it in eval mode")


def _train_but(module: nn.Module, resting: Iterable[nn.Module]) -> None:
    module.train()
    for part in resting:
        part.eval()


def _is_trained(module: nn.Module, trained: set[int]) -> bool:
    return not trained.isdisjoint(map(id, module.parameters()))


def _untrained_parts(module: nn.Module, trained: set[int]) -> Iterator[nn.Module]:
    """Yields the outermost parts that have parameters, and no trained one. A layer without any goes with its parent.

    Within a pretrained model only a whole one counts, such as a frozen encoder: a layer trains with its adapter.
    """
    if _is_pretrained(module):
        yield from (part for part in module.modules() if _is_pretrained(part) and not _is_trained(part, trained))
        return
    for child in module.children():
        if _is_trained(child, trained):
            yield from _untrained_parts(child, trained)
        elif any(True for _ in child.parameters()):
            yield child


def _has_reference(model: nn.Module, trained: set[int], beside: Iterable[object]) -> bool:
    """Tells whether all that is trained has an untrained twin. Their outputs are compared, so the mode is meant."""

    def form(module: nn.Module) -> tuple[Any, ...]:
        return type(module), *((name, is_lazy(weight) or weight.shape) for name, weight in module.named_parameters())

    others = [other for other in beside if type(other) is type(model) and isinstance(other, nn.Module)]
    if any(not _is_trained(other, trained) and form(other) == form(model) for other in others):
        return True
    if isinstance(model, nn.Sequential) or _is_pretrained(model):  # its like blocks follow each other
        return False
    parts = [part for part in model.children() if _is_trained(part, trained)]
    twins = {form(part) for part in model.children() if part not in parts and any(True for _ in part.children())}
    return bool(parts) and all(form(part) in twins for part in parts)


def _is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of Hugging Face's libraries, none of which is imported for the question."""
    return any(base.__name__ in ("PreTrainedModel", "ModelMixin") for base in type(module).__mro__)


class ModeKeeper:
    """Undoes what a hook leaves behind when it looks at the model, with `eval()` and perhaps `train()` after it.

    The mode that a hook gives to a single layer, or to a part that is not trained, is meant, and stays.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], inform: Callable[[str], None]) -> None:
        self._model, self._optimizers, self._inform = model, list(optimizers), cache(inform)  # each text once
        self._modules = [module for module in model.modules() if hasattr(module, "training")]  # unless frozen

    def call(self, method: Callable[..., None], *arguments: Any) -> None:
        before = list(map(_mode_of, self._modules))
        method(*arguments)
        if list(map(_mode_of, self._modules)) != before:
            self._undo(dict(zip(self._modules, before, strict=True)))

    def _undo(self, before: dict[nn.Module, bool]) -> None:
        model, trained = self._model, set(map(id, trained_parameters(self._optimizers)))
        wholes = [part for part in (model, *outermost_callable(model)) if _is_trained(part, trained)]
        undone = [part for part in wholes if before.get(part) and not part.training]
        if all(map(_mode_of, self._modules)):
            undone = list(_untrained_parts(model, trained))
        for module in (module for part in undone for module in part.modules() if module in before):
            if module.training != before[module]:
                module.train(before[module])  # which may be overridden to merge weights
                self._inform("a hook has left the model in another mode, which is undone; one that `start` sets stays")
