"""What `configure_optimizers` returns, and when its schedulers are stepped."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from onward.api import UsageError
from onward.integrations.lightning.facade import TrainerFacade, gathered
from onward.integrations.lightning.methods import lightning_part, overrides


@dataclass
class SchedulerConfig:
    """The keys of an "lr_scheduler" dict."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def _is_optimizer(value: Any) -> bool:
    return isinstance(getattr(value, "param_groups", None), list)


def _refuse_other_keys(given: Mapping[str, Any], known: set[str]) -> None:
    if others := sorted(given.keys() - known):
        raise UsageError(
            f"configure_optimizers gave the key {others[0]!r}, which is not among {', '.join(sorted(known))}"
        )


def _scheduler_config(given: Any, monitor: str | None = None) -> SchedulerConfig:
    given = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _refuse_other_keys(given, {field.name for field in fields(SchedulerConfig)})
    if not hasattr(given.get("scheduler"), "state_dict"):
        raise UsageError(
            f"configure_optimizers gave {given.get('scheduler')!r} as a scheduler, which has no state_dict"
        )
    on_plateau = isinstance(given["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"reduce_on_plateau": on_plateau, "monitor": monitor, **given})
    if config.interval not in ("step", "epoch"):
        raise UsageError(f"a scheduler's interval is 'step' or 'epoch', not {config.interval!r}")
    return config


def _parsed(given: Any) -> tuple[list[Any], list[SchedulerConfig]]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    if items and all(map(_is_optimizer, items)):
        return items, []
    if len(items) == 2 and isinstance(items[0], list) and items[0] and all(map(_is_optimizer, items[0])):
        return items[0], [_scheduler_config(entry) for entry in (items[1] if isinstance(items[1], list) else items[1:])]
    if items and all(isinstance(item, Mapping) and _is_optimizer(item.get("optimizer")) for item in items):
        for item in items:
            _refuse_other_keys(item, {"optimizer", "lr_scheduler", "monitor"})
        scheduled = [item for item in items if "lr_scheduler" in item]
        configs = [_scheduler_config(item["lr_scheduler"], item.get("monitor")) for item in scheduled]
        return [item["optimizer"] for item in items], configs
    raise UsageError(f"configure_optimizers gave {given!r:.80}; from_lightning needs an optimizer in one of its forms")


def configure(trainer: TrainerFacade) -> None:
    """Calls `configure_optimizers`, and leaves the optimizers and schedulers where a module looks for them."""
    module = trainer.lightning_module
    trainer.optimizers[:], trainer.lr_scheduler_configs[:] = optimizers, configs = _parsed(
        module.configure_optimizers()
    )
    if module.automatic_optimization and len(optimizers) > 1:
        raise UsageError("several optimizers need self.automatic_optimization = False, as in Lightning")
    for config in configs:
        kind = type(config.scheduler).__name__
        if not any(config.scheduler.optimizer is optimizer for optimizer in optimizers):
            raise UsageError(f"the {kind} was made for an optimizer that configure_optimizers does not return")
        if module.automatic_optimization and config.reduce_on_plateau and config.monitor is None:
            raise UsageError(f"the {kind} needs a 'monitor' in what configure_optimizers returns")
        stepped_by_user = overrides(module, "lr_scheduler_step") or not module.automatic_optimization
        if not isinstance(config.scheduler, LRScheduler) and not stepped_by_user:
            raise UsageError(f"the {kind} is not one of torch's schedulers, so the module needs an lr_scheduler_step")
    for optimizer in optimizers:
        wrapped = lightning_part(module, "core.optimizer").LightningOptimizer(optimizer)
        wrapped._strategy = trainer.strategy
        trainer.strategy._lightning_optimizers.append(wrapped)


class LightningSchedulers(LRScheduler):
    """All schedulers of one optimizer, as one that onward saves, and steps after each step.

    Attributes:
        _schedulers: Under torch's name for the parts of a scheduler, whose settings a resume compares.
    """

    def __init__(self, trainer: TrainerFacade, optimizer: Any) -> None:
        self.optimizer, self._trainer = optimizer, trainer
        self._configs = [config for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]
        self._schedulers = [config.scheduler for config in self._configs]

    def step(self, epoch: int | None = None) -> None:
        self._trainer.count_step()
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
