"""Refuses a higher limit whose added steps would all be taken at a learning rate of 0, or outlast the scheduler."""

import json
import math
import shlex
from contextlib import suppress
from dataclasses import replace

from torch.optim.lr_scheduler import OneCycleLR

from onward.base.clock import Clock
from onward.base.durations import Steps
from onward.base.errors import UsageError
from onward.base.seeding import preserved_randomness
from onward.core.core import Core
from onward.loop.checks import is_recipe, planned_steps
from onward.loop.training import Training
from onward.runs.records import CONFIG_PREFIX, config_in
from onward.step.learning_rate import LearningRates
from onward.step.scheduler_state import stays_at_zero

_PLACES = 32  # at which a schedule is tried
_MOST_STEPS = 10_000  # for which a torch scheduler is tried


def check_extension(training: Training, core: Core) -> None:
    """Refuses added steps at a rate of 0. A run that has had its limit from the start may well end at that rate."""
    until, clock = training.experiment.until, core.clock
    is_longer_fork = core.run.forking and any(change.setting == "until" for change in core.proof.accepted)
    if core.ended or not training.overrides.stop_rules or (until == clock.horizon and not is_longer_fork):
        return
    ahead = _added_places(training, clock)
    if not (ahead and all(_is_spent(rates, clock, ahead) for rates in training.rates)):
        return
    stretched = [replace(place, horizon=until) for place in ahead]
    if any(not _is_spent(rates, clock, stretched) for rates in training.rates):
        cure = f"its schedule ends with the limit that it began with, {clock.horizon}. {_how_to_stretch(core)}"
    else:
        consent = "--accept-changes" if is_recipe(core) else "accept_changes=True"
        cure = "its schedule ends before that. Give it one that lasts as long"
        cure += "" if core.run.forking else f", and pass {consent}"
    raise UsageError(f"the run would go on to {until} at a learning rate of 0, as {cure}")


def check_cycles(training: Training, clock: Clock) -> None:
    """Refuses a limit beyond the end of a OneCycleLR, which would raise there, and again after each restart."""
    may_stop = any(getattr(hook, "only_stops", True) for hook in training.hooks.all)  # as any of the user's may
    until, steps = training.experiment.until, planned_steps(training)
    if steps is None or may_stop or not training.overrides.stop_rules or any(span.timed for span in until.spans()):
        return
    for rates in training.rates:
        if type(cycle := rates.scheduler) is not OneCycleLR or rates.scheduler_every != Steps(1):
            continue
        if (needed := cycle.last_epoch + steps - clock.step) > cycle.total_steps:
            raise UsageError(
                f"the OneCycleLR ends after {cycle.total_steps} steps, before the run reaches {until}; make it with "
                f"total_steps={needed}"
            )


def _added_places(training: Training, clock: Clock) -> list[Clock]:
    """Forecasts clocks from the old limit, or from now, to the new limit, at the pace that the run has had so far."""
    until = training.experiment.until
    if not clock.step:
        clock = Clock(1, epochs=1 / (training.stream.steps_in(1) or math.inf), horizon=clock.horizon)
    if not clock.fraction:
        return []
    first = 1.0 if until == clock.horizon else max(1.0, 1 / clock.fraction)
    last = 1 / progress if (progress := until.progress(clock)) else 2 * first
    if (last - first) * clock.step < 0.5:
        return []
    return [_scaled(clock, first + (last - first) * (place + 0.5) / _PLACES) for place in range(_PLACES)]


def _scaled(clock: Clock, factor: float) -> Clock:
    return Clock(
        int(clock.step * factor),
        clock.epochs * factor,
        clock.seconds * factor,
        horizon=clock.horizon,
        tokens=clock.tokens and clock.tokens * factor,
        samples=clock.samples and int(clock.samples * factor),
    )


def _is_spent(rates: LearningRates, clock: Clock, places: list[Clock]) -> bool:
    if rates.scheduler is not None:
        every = rates.scheduler_every or Steps(1)
        taken, last = int(every.progress(clock)), int(every.progress(places[-1]))
        with rates.released():  # before its first step, a rate of 0 is the start of a warm-up
            return taken > 0 and stays_at_zero(rates.scheduler, min(last - taken, _MOST_STEPS))
    with preserved_randomness(), suppress(Exception):  # it may not be made for such clocks; the real call will tell
        return rates.schedule is not None and all(rates.schedule(place) <= 0 for place in places)
    return False


def _how_to_stretch(core: Core) -> str:
    """Gives the fork whose schedule is stretched to the new limit."""
    if not core.run.on_disk or core.run.before is None:
        return "Make a new Trainer with the new limit, around the model as it stands"
    old = core.folder.name.rstrip("/")
    new, stored = f"{old}-longer", core.run.before.settings
    fork = f"trainer.fit({new!r}, fork_from={old!r})"
    if is_recipe(core):
        command = ["onward", "fork", old, "--run-dir", new]
        for name, value in config_in(core.settings.values).items():
            if value != stored.get(name):
                command += ["--" + name.removeprefix(CONFIG_PREFIX).replace("_", "-"), _as_typed(value)]
        fork = shlex.join(command)
    return f"To go on with the schedule stretched to the new limit: {fork}"


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
