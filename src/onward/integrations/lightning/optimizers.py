"""Steps a module's learning-rate schedulers when Lightning would."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from onward.api import UsageError
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.strategy import gathered


class LightningSchedulers(LRScheduler):
    """All schedulers of one optimizer, as one that onward saves, and steps after each step.

    Attributes:
        _schedulers: Under torch's name for the parts of a scheduler, whose settings a resume compares.
    """

    def __init__(self, trainer: TrainerFacade, optimizer: Any, count_step: Callable[[], None]) -> None:
        self.optimizer, self._trainer, self._count_step = optimizer, trainer, count_step
        self._configs = [config for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]
        self._schedulers = [config.scheduler for config in self._configs]

    def step(self, epoch: int | None = None) -> None:
        self._count_step()
        self.step_those_of("step", on_plateau=False)
        if self._trainer.is_last_batch:
            self.step_those_of("epoch", on_plateau=False)

    def step_those_of(self, interval: str, *, on_plateau: bool) -> None:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization:
            return
        batches = trainer.batches_done
        if trainer.world_size > 1:  # one that was left without a batch must keep to the others' rate
            batches = trainer.steps_in_epoch * trainer.accumulate_grad_batches
        done = batches if interval == "step" else trainer.current_epoch + 1
        for config in self._configs:
            if (config.interval, config.reduce_on_plateau) != (interval, on_plateau) or done % config.frequency:
                continue
            score = None
            if on_plateau:
                score = trainer.callback_metrics.get(config.monitor)
                score = gathered(None if score is None else score.cpu(), trainer.world_size)[0]
                may_come = trainer.run is not None and trainer.run.validations and not trainer.has_validated
                if score is None and config.strict and not may_come:
                    known = ", ".join(trainer.callback_metrics) or "there are none"
                    raise UsageError(
                        f"the scheduler's monitor {config.monitor!r} is not among the logged names ({known})"
                    )
                if score is None:
                    continue
            trainer.lightning_module.lr_scheduler_step(config.scheduler, score)

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["schedulers"], strict=False):
            scheduler.load_state_dict(state)
