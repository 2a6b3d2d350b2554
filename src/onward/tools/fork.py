"""Reads a fork's state from its parent, which may be running, and so may delete a checkpoint at any moment."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from onward.base.describe import described
from onward.base.errors import OnwardError, StoreError, UsageError, whole_number
from onward.checkpoints.tensor_files import load_whole
from onward.compute.distributed.world import SOLO, current_world
from onward.compute.weights import strip_compile_prefix
from onward.core.settings import config_settings, needing_consent
from onward.hooks.backoff import BackOff
from onward.loop.trainer import Trainer
from onward.runs.checkpoint import Checkpoint, Snapshot
from onward.runs.folder import RunFolder
from onward.runs.fork import ForkPoint, fill
from onward.runs.formats import read_schedule
from onward.runs.layout import CONFIG, METRICS, TENSORBOARD
from onward.runs.locate import open_run
from onward.runs.log import end_of_step, is_as_saved, read_records, with_lines_of_step
from onward.runs.records import CONFIG_PREFIX, Incident, RunInfo, config_in, event_name
from onward.runs.route import OutOfReachError, Planner, Route
from onward.runs.stored_run import StoredRun
from onward.step.objective import Objective
from onward.step.optimizer import labelled
from onward.step.recovery import Rollback
from onward.tools.check.stage import given_sets
from onward.tools.replay.walking import MismatchError, on_route
from onward.writers.console import Console


def fork_into(
    trainer: Trainer,
    parent: str | os.PathLike[str],
    step: int | None,
    config: Mapping[str, Any] | None,
    progress: bool,
) -> Callable[[RunFolder], None]:
    """Reads the parent's state at `step`, or refuses. Returns what writes that state into the fork's folder."""
    step = None if step is None else whole_number("the step to fork at", step, 0)
    run = open_run(parent)
    trainer.remembered.recall_from(run)
    point = _Parent(run, run.require_info(), trainer, config or {}, Console(progress).say).point_at(step)

    def write(folder: RunFolder) -> None:
        fill(folder, point, trainer.until, SOLO)
        trainer.remembered.store(folder)
        _write_curves(folder, point.log)

    return write


@dataclass
class _Parent:
    """A run as seen by the trainer that is to go on from it."""

    run: StoredRun
    info: RunInfo
    trainer: Trainer
    config: Mapping[str, Any]
    say: Callable[[str], None]

    def point_at(self, step: int | None) -> ForkPoint:
        run = self.run
        if not self.info.horizon:
            raise StoreError(f"{run.name} cannot be forked until it has been started again, to rebuild its run.json")
        step, checkpoints = self._newest() if step is None else (step, self._stored(step))
        if checkpoints:
            log, size = run.read(METRICS), checkpoints[step].about.metrics_bytes
            log = log[: size if is_as_saved(io.BytesIO(log), step, size) else end_of_step(io.BytesIO(log), step)]
            checkpoints[step] = checkpoints[step].with_facts(metrics_bytes=len(log))
        else:
            checkpoints, log = self._replayed(step)
        return ForkPoint(run.address or run.name, step, self.info, checkpoints, log, run.read(CONFIG))

    def _newest(self) -> tuple[int, dict[int, Snapshot]]:
        for _ in range(3):
            for step in reversed(self.run.checkpoints.steps()):
                if checkpoints := self._stored(step):
                    return step, checkpoints
        raise StoreError(f"{self.run.name} has no sound checkpoint to fork from")

    def _stored(self, step: int) -> dict[int, Snapshot]:
        """Loads a checkpoint and those that it needs. Gives none if it, or one that the fork may return to, is gone."""
        if (saved := load_whole(self.run, step)) is None:
            return {}
        found = self._with_needed(saved, {step: saved})
        return found if self._returns_to(saved) <= found.keys() else {}

    def _with_needed(self, saved: Checkpoint, known: Mapping[int, Snapshot]) -> dict[int, Snapshot]:
        found = {step: known.get(step) or load_whole(self.run, step) for step in {saved.step, *saved.about.needs}}
        return {step: snapshot for step, snapshot in found.items() if snapshot is not None}

    def _returns_to(self, saved: Checkpoint) -> set[int]:
        """Gives the checkpoints that a back-off or a rollback of the fork's would load, after this one."""
        steps = set()
        if saved.about.best and any(isinstance(hook, BackOff) for hook in self.trainer.hooks):
            steps.add(saved.about.best.step)
        if isinstance(self.trainer.recover, Rollback):
            steps.update(saved.about.needs[-1:])
        return steps

    def _complete_steps(self) -> list[int]:
        complete = []
        for step in (steps := self.run.checkpoints.steps()):
            with suppress(StoreError):
                if self._returns_to(self.run.checkpoints.open(step)) <= set(steps):
                    complete.append(step)
        return complete

    def _replayed(self, step: int) -> tuple[dict[int, Snapshot], bytes]:
        try:
            made, log = self._replay(self._route_to(step))
        except (OutOfReachError, MismatchError) as error:
            reason = f"a replay differs from its log: {error}" if isinstance(error, MismatchError) else error
            nearest = sorted(sorted(self._complete_steps(), key=lambda kept: abs(kept - step))[:10])
            raise UsageError(
                f"{self.run.name} cannot be forked at step {step}: {reason}. These steps have a checkpoint that "
                f"would do: {', '.join(map(str, nearest)) or 'none'}"
            ) from None
        found = self._with_needed(made[step], made).items()
        return {at: saved.with_facts(metrics_bytes=end_of_step(io.BytesIO(log), at)) for at, saved in found}, log

    def _route_to(self, step: int) -> Route:
        if not (starts := [start for start in self._complete_steps() if start < step]):
            raise OutOfReachError("it has no checkpoint before that step to replay from")
        if current_world().size > 1:
            raise OutOfReachError("that step would have to be replayed, which takes a fork that begins on one process")
        return Planner(self.run, step).route(partial(load_whole, self.run), through=True, latest_start=max(starts))

    def _replay(self, route: Route) -> tuple[dict[int, Snapshot], bytes]:
        """Replays the parent under its own settings. Returns the checkpoints at the step, and the log up to there."""
        trainer, name = self.trainer, self.run.name
        self.say(f"replaying {name} from step {route.start} to step {route.step}")
        if any(isinstance(data, Iterator) for data in given_sets(trainer.data)):
            raise OutOfReachError("a replay would spend the training data, which is an iterator")
        config = config_settings(self.config, trainer.until, trainer.free)
        other_config = needing_consent(config_in(route.settings), config, trainer.until)
        if other_config and (rebuilt := self._from_its_recipe(route)):
            trainer, other_config = rebuilt, []
        if any(validate.timed for validate in trainer.validations):
            raise OutOfReachError("its validations fell by wall time")
        with on_route(trainer, self.info, route, prepare=lambda: _put_back(trainer, route.settings)) as walker:
            core = walker.loop.core
            core.settings.values = route.settings  # with its config, which the replay is not given
            walker.approach()
            lines = walker.complete_step()
            core.save_last()
            made = {step: saved for step in core.folder.checkpoints.steps() if (saved := load_whole(core.folder, step))}
            if route.step not in made:
                raise OutOfReachError(_not_finite(route))
            for _ in range(route.step, route.end):  # up to the first line that can confirm the step
                walker.complete_step()
        if not any(step >= route.step for step in walker.result.confirmed):
            if other_config:
                raise OutOfReachError(f"{other_config[0].text}, and it has no line yet that could confirm a replay")
            self.say(f"{name} has no line from step {route.step} on that could confirm the replay")
        # Any further lines of the step were logged as the next one began.
        return made, with_lines_of_step(self.run.read(METRICS), route.step, len(lines))

    def _from_its_recipe(self, route: Route) -> Trainer | None:
        """Rebuilds the parent's own trainer. Only the recipe that the user has named for the fork is imported."""
        if "recipe" in self.config and self.config["recipe"] == route.settings.get(CONFIG_PREFIX + "recipe"):
            from onward.tools.restore import rebuilt  # jsonargparse is of no use to a training script

            with suppress(OnwardError, OSError):  # its data may have moved; the log will tell if the fork's own does
                return rebuilt(self.run.name)[0]
        return None


def _not_finite(route: Route) -> str:
    """Says why a step between a NaN and its rollback has no state to go on from."""
    later = (line.step for line in route.records if line.step > route.step and event_name(line) == Incident.ROLLBACK)
    back = next(later, None)
    cure = "" if back is None else f", and was rolled back at step {back}; fork there, or before the first NaN"
    return f"it was not finite by then{cure}"


def _write_curves(folder: RunFolder, log: bytes) -> None:
    """Makes the fork's curves in TensorBoard begin at step 0. Pictures and sounds stay with the parent."""
    if folder.path is None:
        return
    from onward.writers.tensorboard import TensorBoard  # it takes a fifth of a second to import

    with closing(TensorBoard(folder.path / TENSORBOARD, lambda _: None)) as board:  # the run's own start will warn
        board.start(0)
        for record in read_records(io.BytesIO(log)):
            board.write(record)


def _put_back(trainer: Trainer, settings: Mapping[str, Any]) -> None:
    """Gives a sandboxed trainer the parent's settings. The replay refuses the others, such as a batch size."""
    trainer.seed, trainer.accumulate = settings["seed"], settings["accumulate"]
    for name, objective in trainer.objectives.items():
        objective.weights = settings.get(labelled(name, "weights", ""), objective.weights)
        for key in objective.optimizers:
            _put_back_optimizer(objective, key, labelled(name, "optimizer", key), settings)
    for name, module in trainer.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = settings.get(f"model.{strip_compile_prefix(name)}.p", module.p)


def _put_back_optimizer(objective: Objective, key: str, label: str, settings: Mapping[str, Any]) -> None:
    objective.clips[key] = settings.get(f"{label}.clip")
    stored = settings.get(f"{label}.schedule")
    if stored is None:
        objective.schedules[key] = None
    elif stored != described(objective.schedules[key]):
        objective.schedules[key] = read_schedule(stored) or objective.schedules[key]
    groups = objective.optimizers[key].param_groups
    for index, group in enumerate(groups):
        prefix = f"{label}.{index}" if len(groups) > 1 else label
        for name, value in group.items():
            stored = settings.get(f"{prefix}.{name}", value)
            if isinstance(value, int | float | tuple) and stored != described(value):
                group[name] = tuple(stored) if isinstance(stored, list) else stored
