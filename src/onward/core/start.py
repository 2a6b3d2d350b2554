"""Brings a run to its first step. `restore` only reads and refuses; `begin` makes the first writes."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onward.base.describe import placeholders_in, to_yaml
from onward.base.durations import Duration, duration
from onward.base.errors import Cause, listed
from onward.base.stateful import ResumeInfo
from onward.compute.tensors import same_tensors
from onward.compute.weights import strip_compile_prefix
from onward.core.core import Core
from onward.core.environment import differences, environment
from onward.core.saving import steps_to_first_early_save
from onward.core.settings import ChangedSettingsError, differing, needing_consent, values_of
from onward.core.workload import Identity
from onward.resilience.attempt import supervised
from onward.runs.checkpoint import Checkpoint, Snapshot
from onward.runs.events import Resumed, Started, now
from onward.runs.layout import CONFIG, LOOP, MODEL
from onward.runs.records import Change, Origin, ParameterCounts, Record, RunInfo, State, config_in


@dataclass(frozen=True)
class Restored:
    """How this start stands to the stored run.

    Attributes:
        accepted: The changes that the user has consented to.
        resumed: What the parts were told as they were loaded; None for a new run.
    """

    identity: Identity
    accepted: list[Change] = field(default_factory=list)
    resumed: ResumeInfo | None = None
    origin: Origin | None = None


def restore(core: Core, identity: Identity) -> Restored:
    """Loads the checkpoint, if there is one and the settings show that this is the same run."""
    run, saved, before = core.run, core.run.checkpoint, core.run.before
    core.settings.values = values_of(identity.settings)
    if saved is None or before is None:
        return Restored(identity)
    accepted = _changes(core, identity, saved, before)
    if accepted and not run.accepts_changes:
        raise ChangedSettingsError(run.folder.name, accepted)
    resumed = _load(core, saved)
    _forget_lost_checkpoints(core, saved)
    _warn_of_other_data(core, before.data, identity.data)
    origin = before.forked_from
    if run.forking and origin is not None:
        if (limit := duration(before.until)) != core.intervals.until:
            accepted.append(Change("until", f"until was '{limit}' and is now '{core.intervals.until}'"))
        origin = replace(origin, changes=[change.text for change in accepted])
    if origin is not None and origin.changes and origin.step == saved.step:
        core.consensus.reason = None  # what stopped the parent does not hold for other settings
    core.saves.resume_from(saved, complete=core.workload.completion is None and not resumed.changed)
    return Restored(identity, accepted, resumed, origin)


def _old_limit(core: Core, before: RunInfo) -> Duration:
    return duration(before.until or core.intervals.until)


def _changes(core: Core, identity: Identity, saved: Checkpoint, before: RunInfo) -> list[Change]:
    world, processes = core.world, saved.about.processes
    changes = world.broadcast(needing_consent(before.settings, identity.settings, _old_limit(core, before)))
    if processes != world.size:
        position = core.checkpointer.read(saved, LOOP)["stream"]
        if tie := core.feeder.tied_to_processes(position, processes):
            text = f"the number of processes was {processes} and is now {world.size}, and each had {tie}"
            changes.append(Change("processes", text))
    return changes


def _load(core: Core, saved: Checkpoint) -> ResumeInfo:
    """A second start in memory keeps the live weights as they stand. One on disk must not depend on a script's past."""
    current = core.run.options.current and not core.run.forking
    resumed = ResumeInfo(
        core.settings.values,
        changed=differing(saved.settings, core.settings.values),
        same_processes=saved.about.processes == core.world.size,
        current=current,
        in_memory=current and isinstance(saved, Snapshot),
    )
    if current and not resumed.in_memory and _edited_since(core, saved):
        core.logger.warn(
            f"the model's weights were changed after the last fit, and are replaced by those of step {saved.step}; to "
            "train on from the changed ones, fit in a new folder"
        )
    core.checkpointer.load(saved, resumed)
    core.clock = saved.clock(core.clock.horizon)
    return resumed


def _edited_since(core: Core, saved: Checkpoint) -> bool:
    stored = core.checkpointer.read(saved, MODEL)
    live = {strip_compile_prefix(name): weight for name, weight in core.workload.model.named_parameters()}
    same = same_tensors({name: weight for name, weight in live.items() if name in stored}, stored)
    return not all(core.world.all_gather(same))


def _forget_lost_checkpoints(core: Core, saved: Checkpoint) -> None:
    """Lets the run go on without them, rather than fail when it comes to need one."""
    ranking, needs = core.workload.ranking, saved.about.needs
    ranking.forget([entry.step for entry in ranking.top if entry.step not in needs])  # a fork's parent had deleted them
    earlier = [step for step in needs if step != saved.step and core.run.on_disk]  # a replay borrows only a few
    if lost := core.world.broadcast(core.folder.checkpoints.unsound(earlier) if core.world.is_main else []):
        core.workload.forget(lost)
        core.logger.warn(
            f"the checkpoint of step {lost[0]} is gone or damaged, so it no longer counts as a best or an anchor"
        )


def _warn_of_other_data(core: Core, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for split, marks in now.items():
        if changed := [key for key, mark in marks.items() if before.get(split, {}).get(key, mark) != mark]:
            kind, _, what = changed[0].partition(" ")
            core.logger.warn(
                f"the {split} data is not the data that this run began with ({kind.partition('#')[0]} differs in "
                f"its {what.partition('#')[0]}). An unseeded split is the usual cause, and mixes validation "
                "samples into training"
            )
            core.feeder.expect_other_data(split)


def is_finished(core: Core, restored: Restored) -> bool:
    """Tells whether the folder holds a finished run to which this start would add no step."""
    saved, outcome = core.run.checkpoint, core.run.before and core.run.before.outcome
    return bool(saved and outcome and outcome.step == saved.step and core.ended and not restored.accepted)


def begin(
    core: Core,
    restored: Restored,
    *,
    parameters: ParameterCounts,
    tuning: dict[str, Any] | None = None,
    unrepeatable: str | None = None,
) -> None:
    """Takes the folder, and starts the logs, the timers and the check of the restart.

    Args:
        unrepeatable: Why the workload need not repeat what the attempt before did beyond the checkpoint, if so.
    """
    run, saved = core.run, core.run.checkpoint
    if saved is None:
        core.checkpointer.refuse_unstorable()
        core.workload.non_finite.allow_present()
    core.world.barrier()  # whatever any process refuses is refused before this
    info = _running_info(core, restored, parameters, tuning)
    dropped = _take_folder(core, info)
    core.world.barrier()  # the others write into the folder only once it is tidy
    core.timer.restart(saved.about.seconds if saved else 0.0)
    core.throughput.restart(core.clock)
    restarted = saved if run.on_disk and not run.forking else None  # the tools resume in memory, and compare too
    if restarted is not None:
        _plan_early_saves(core, restarted)
    _announce(core, restored, info)
    core.note_inexact()
    if restarted is not None and (reason := _why_not_comparable(core, restored, restarted) or unrepeatable):
        core.restart_check.skip(restarted.step, reason)
    elif restarted is not None:
        core.restart_check.begin(restarted.step, dropped)


def _running_info(
    core: Core, restored: Restored, parameters: ParameterCounts, tuning: dict[str, Any] | None
) -> RunInfo:
    """Gives run.json with the facts of this start. An earlier end no longer stands."""
    run, settings = core.run, core.settings.values
    before = run.before
    first = None if run.forking else before  # what holds from the first start on
    if before is not None and not config_in(settings):  # a start that is given no config leaves the stored one
        settings = config_in(before.settings) | settings
    versions, hardware, git = environment(core.runtime.device, core.world.size)
    return RunInfo(
        status=State.RUNNING,
        reason=None,
        result=None,
        forked_from=restored.origin,
        started=(first and first.started) or now(),
        seed=run.seed,
        until=str(core.intervals.until),
        horizon=str(core.clock.horizon),
        parameters=(before and before.parameters) or parameters,
        tuning=tuning,
        heartbeat=True,
        inexact=before.inexact if before else [],
        versions=versions,
        hardware=hardware,
        git=git,
        settings=settings,
        data=first.data if first and first.data else restored.identity.data,
        id=run.earlier_id or uuid.uuid4().hex,
    )


def _take_folder(core: Core, info: RunInfo) -> Iterable[Record]:
    """Makes the first writes, and gives the lines that the log had beyond the checkpoint."""
    run, folder = core.run, core.folder
    run.hold_new()
    folder.write_info(info)
    if run.before is not None and run.before.result is not None:
        folder.remove_tables(run.before.result.tables)
    if run.options.config is not None:
        folder.write(CONFIG, to_yaml(run.options.config))
    dropped = core.logger.open(run.checkpoint, info)
    if core.world.is_main:
        for note in folder.tidy():
            core.logger.warn(f"{note}, and the run goes on from step {core.clock.step}")
    return dropped


def _plan_early_saves(core: Core, saved: Checkpoint) -> None:
    first = core.world.broadcast(steps_to_first_early_save(core.folder, saved))
    if first is not None and not core.ended:
        core.saves.save_early(saved.step, first)
        core.logger.warn(
            f"the last start was cut off before save_every ({core.intervals.save_every}) came round, so this one "
            f"saves sooner, first at step {saved.step + first}; lower save_every if jobs are often that short"
        )


def _announce(core: Core, restored: Restored, info: RunInfo) -> None:
    run, saved, logger, link = core.run, core.run.checkpoint, core.logger, supervised()
    kind = Resumed if saved and not run.forking else Started
    logger.time(
        kind(
            step=core.clock.step,
            time=now("milliseconds"),  # `status` adds up the times between starts
            seconds=round(core.timer.seconds(), 3),
            processes=core.world.size,
            after=Cause(link.after) if link and link.after else None,
            changes=restored.accepted,
        )
    )
    if saved is None or run.before is None:
        _announce_new_run(core, info)
        return
    going_on = f"forking {info.forked_from.run}" if run.forking and info.forked_from else f"resuming {run.folder.name}"
    logger.inform(f"{going_on} from step {saved.step}, until {info.until}")
    for change in restored.accepted:
        logger.inform(f"{'the fork has' if run.forking else 'accepted'} a change: {change.text}")
    for difference in differences(run.before, info.versions, info.hardware):
        logger.inform(f"{difference}, which may change rounding")


def _announce_new_run(core: Core, info: RunInfo) -> None:
    logger = core.logger
    if entries := list(placeholders_in(core.run.options.config or {})):
        logger.warn(
            f"of the config's {listed(entries, 5)} only the type can be stored, so a resume will not notice another "
            "value; put in a name, or the arguments that make it"
        )
    if counts := info.parameters:
        logger.inform(
            f"training on {core.runtime.device} until {info.until}; parameters: "
            f"{counts.trainable:,} trainable, {counts.frozen:,} frozen, {counts.non_zero:,} non-zero"
        )
    if resting := sum(not module.training for module in core.workload.model.modules()):
        logger.inform(f"{resting} of the model's modules are in eval mode, and stay so in training")


def _why_not_comparable(core: Core, restored: Restored, saved: Checkpoint) -> str | None:
    """Says why this start need not repeat what the one before did beyond the checkpoint. None if it must."""
    before, size = core.run.before, core.world.size
    if before is None or saved.about.run is None:
        return "the checkpoint is from onward 0.1"
    if saved.about.processes != size or (before.processes or size) != size:
        return "the number of processes has changed"
    # The start before may have accepted a change, and been killed before it saved.
    for settings in (before.settings, saved.settings):
        if needing_consent(settings, restored.identity.settings, _old_limit(core, before)):
            return "changes were accepted"
    return None
