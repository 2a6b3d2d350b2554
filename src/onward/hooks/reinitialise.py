"""Starts parts of the model afresh, again and again."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from onward.base.durations import Duration, interval
from onward.base.errors import UsageError, not_among
from onward.compute.optimizers import check_resettable, reset_state
from onward.compute.weights import by_plain_name
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of


def _reset_of(module: nn.Module) -> Callable[[], None] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


@torch.no_grad()
def _reset(module: nn.Module) -> None:
    if reset := _reset_of(module):
        reset()


class Reinitialise(BuiltinHook):
    """Resets the weights of the named modules at an interval, and clears their optimizer state.

    It calls `reset_parameters` on them and on all modules within them. It acts before the step that follows each
    interval, so validations and checkpoints see the trained weights.
    """

    shardable = False

    def __init__(self, modules: str | Sequence[str], every: str | Duration) -> None:
        self.modules = [modules] if isinstance(modules, str) else list(modules)
        self.every = interval(every, "Reinitialise's every")
        self.name = "reinitialise:" + ",".join(map(str, self.modules))

    def bind(self, trainer: Trainer) -> None:
        named = by_plain_name(trainer.model.named_modules())
        self._chosen = []
        for name in self.modules:
            if name not in named:
                raise not_among("module", name, "the model's modules", filter(None, named))
            for path, module in named[name].named_modules(prefix=name):
                if not _reset_of(module) and list(module.parameters(recurse=False)):
                    raise UsageError(f"the module {path!r} has parameters but no reset_parameters method; give it one")
            self._chosen.append(named[name])

    def start(self, trainer: Trainer) -> None:
        for state in handle_of(trainer).optimizers:
            check_resettable(state.optimizer, "Reinitialise")

    def before_step(self, trainer: Trainer) -> None:
        if not self.every.due(trainer.clock):
            return
        for chosen in self._chosen:
            chosen.apply(_reset)
        run = handle_of(trainer)
        run.enforce()
        for state in run.optimizers:
            reset_state(state.optimizer, [parameter for chosen in self._chosen for parameter in chosen.parameters()])
        trainer.event("reinitialise", modules=self.modules)
