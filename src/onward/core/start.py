"""Brings a run to its first step. Nothing is written until the run has proved to be the stored one."""

import uuid
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onward.base.describe import to_yaml
from onward.base.durations import Duration, duration
from onward.base.errors import Cause
from onward.base.stateful import ResumeInfo
from onward.checkpoints.tensor_files import read_part
from onward.compute.tensors import same_tensors
from onward.compute.weights import strip_compile_prefix
from onward.core.core import Core
from onward.core.environment import computes_alike, differences, environment
from onward.core.identity import (
    Identity,
    as_built,
    command,
    is_edited,
    other_data,
    other_fixed_tensors,
    other_modules,
    users_code,
)
from onward.core.saving import earlier_best, steps_to_first_early_save
from onward.core.settings import differing, needing_consent, values_of
from onward.resilience.attempt import supervised
from onward.runs.checkpoint import Checkpoint, Snapshot
from onward.runs.events import Finding, Resumed, Started, now
from onward.runs.layout import AVERAGE, CONFIG, LOOP, MODEL, SCORED
from onward.runs.records import Change, ParameterCounts, RunInfo, State, Witness, config_in

_ACCEPTED = "changes were accepted"


@dataclass(frozen=True)
class Restored:
    """A start whose state is in place. `resumed` is what the parts were told as they were loaded; None if it is new."""

    identity: Identity
    resumed: ResumeInfo | None = None


def restore(core: Core, identity: Identity) -> Restored:
    """Loads the checkpoint, if there is one and all that can be told without a step shows that this is the same run."""
    run, saved, before = core.run, core.run.checkpoint, core.run.before
    core.settings.values = values_of(identity.settings)
    if run.on_disk:
        identity = replace(identity, built=as_built(core.workload.model))
    if saved is None or before is None:
        return Restored(identity)
    core.proof.follow(saved.step, saved.about)
    core.proof.require_consent(_changes(core, identity, saved, before))
    resumed = _load(core, saved)
    _forget_lost_checkpoints(core, saved)
    if run.forking and (limit := duration(before.until)) != core.intervals.until:
        core.proof.accepted.append(Change("until", f"until was '{limit}' and is now '{core.intervals.until}'"))
    origin = before.forked_from
    if origin is not None and (origin.changes or (run.forking and core.proof.accepted)) and origin.step == saved.step:
        core.consensus.reason = None  # what stopped the parent does not hold for other settings
    core.saves.resume_from(saved, complete=core.workload.completion is None and not resumed.changed)
    return Restored(identity, resumed)


def _old_limit(core: Core, before: RunInfo) -> Duration:
    return duration(before.until or core.intervals.until)


def _changes(core: Core, identity: Identity, saved: Checkpoint, before: RunInfo) -> list[Change]:
    run, world, processes = core.run, core.world, saved.about.processes
    changes = needing_consent(before.settings, identity.settings, _old_limit(core, before)) + identity.changes
    # Where each process has data of its own, the record is of the first one's share.
    if before.processes in (None, world.size) or not core.feeder.has_own_data:
        of_data, rounded = other_data(before, identity, may_round=not computes_alike(before, core.runtime))
        run.inexact += [f"its {split} data is rounded otherwise than before" for split in rounded]
        changes += of_data if run.on_disk else []  # a second fit in memory may well go on with other data
    changes = world.broadcast(changes + other_fixed_tensors(before, identity, run.torch_seed))
    if processes != world.size:
        position = core.checkpointer.read(saved, LOOP)["stream"]
        if tie := core.feeder.tied_to_processes(position, processes):
            text = f"the number of processes was {processes} and is now {world.size}, and each had {tie}"
            changes.append(Change("processes", text))
    if run.options.current and run.on_disk and not run.forking and _has_unsaved_weights(core, saved):
        text = f"the weights were edited after the last fit, and resuming would put back those of step {saved.step}"
        changes.append(Change("weights", text))
    return changes


def _has_unsaved_weights(core: Core, saved: Checkpoint) -> bool:
    """Tells whether the live weights are none of those that the checkpoint or the best ones hold."""
    live = {strip_compile_prefix(name): weight for name, weight in core.workload.model.named_parameters()}
    kept = set(core.folder.checkpoints.steps())
    for checkpoint in (saved, *(core.folder.checkpoints.open(step) for step in saved.about.needs if step in kept)):
        for part in [part for part in checkpoint.trees if part in (MODEL, SCORED) or part.startswith(AVERAGE)]:
            stored = read_part(checkpoint, part, core.checkpointer.placements.weights)
            if all(core.world.all_gather(same_tensors({name: live[name] for name in live if name in stored}, stored))):
                return False
    return True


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
    core.checkpointer.load(saved, resumed)
    core.clock = saved.clock(core.clock.horizon)
    return resumed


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


def is_finished(core: Core) -> bool:
    """Tells whether the folder holds a finished run to which this start would add no step."""
    saved, outcome = core.run.checkpoint, core.run.before and core.run.before.outcome
    return bool(saved and outcome and outcome.step == saved.step and core.ended and not core.proof.accepted)


def prove(core: Core, restored: Restored) -> None:
    """Holds the restored state against the checkpoint's witness, or has the first step do that."""
    saved, before = core.run.checkpoint, core.run.before
    if saved is None or before is None or not core.run.on_disk:
        return
    witnesses: list[Witness] = core.world.broadcast(core.folder.witnesses(saved))
    modules = other_modules(before.structure, restored.identity.structure)
    of_step = next((witness for witness in witnesses if witness.next_step), None)
    if of_step is not None and not core.ended:
        core.proof.expect_step(of_step, modules, can_repeat=core.feeder.can_repeat)
        return
    with core.workload.as_saved():
        at_rest = next((witness for witness in witnesses if witness.at_rest), None)
        workload, edited = core.workload, core.world.broadcast(is_edited(before))
        steered, blind = workload.is_steered and not edited, workload.has_code_for_steps and edited
        if steered and any(core.world.all_gather(core.undeclared.has_losses)):
            at_rest = None
        core.proof.prove_at_rest(at_rest, modules, core.read_at_rest, steered=steered, blind=blind)


def begin(
    core: Core,
    restored: Restored,
    *,
    parameters: ParameterCounts,
    tuning: dict[str, Any] | None = None,
    unrepeatable: str | None = None,
) -> None:
    """Proves the start, starts the timers, and takes the folder; which waits for the first step if that is the proof.

    Args:
        unrepeatable: Why the workload need not repeat what the attempt before did beyond the checkpoint, if so.
    """
    run, saved, proof = core.run, core.run.checkpoint, core.proof
    if saved is None:
        core.checkpointer.refuse_unstorable()
        core.workload.non_finite.allow_present()
    restarted = saved if run.on_disk and not run.forking else None  # the tools resume in memory, and compare too
    unproved = restarted and (_why_not_comparable(core, restored, restarted) or unrepeatable)
    if restarted is not None and not unproved:
        prove(core, restored)
    core.world.barrier()  # whatever any process refuses is refused before this
    core.timer.restart(saved.about.seconds if saved else 0.0)
    core.throughput.restart(core.clock)
    if restarted is not None:
        _plan_early_saves(core, restarted)
    info = _running_info(core, restored, parameters, tuning)
    run.hold_new()
    _announce(core, info)
    core.take_folder = partial(_take_folder, core, info, restarted, unproved or None)
    if not proof.waits_for_step:
        core.take_folder()
        core.note_inexact()  # also a barrier: the others write into the folder only once it is tidy


def _running_info(
    core: Core, restored: Restored, parameters: ParameterCounts, tuning: dict[str, Any] | None
) -> RunInfo:
    """Gives run.json with the facts of this start. An earlier end no longer stands."""
    run, settings, identity = core.run, core.settings.values, restored.identity
    before, origin = run.before, run.before.forked_from if run.before else None
    first = None if run.forking else before  # what holds from the first start on
    if before is not None and not config_in(settings):  # a start that is given no config leaves the stored one
        settings = config_in(before.settings) | settings
    if origin is not None and run.forking:
        origin = replace(origin, changes=[change.text for change in core.proof.accepted])
    versions, hardware, git = environment(core.runtime.device, core.world.size)
    return RunInfo(
        status=State.RUNNING,
        reason=None,
        result=None,
        forked_from=origin,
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
        data=identity.data,
        contents=identity.contents,
        structure=identity.structure,
        code=users_code() if run.on_disk else {},
        command=command(),
        built=first.built if first and first.built and not core.proof.accepted else identity.built,
        torch_seed=before.torch_seed if before and run.torch_seed is None else run.torch_seed,
        started_from=identity.started_from,
        earlier_best=earlier_best(run.folder, first),
        id=run.earlier_id or uuid.uuid4().hex,
    )


def _take_folder(core: Core, info: RunInfo, restarted: Checkpoint | None, unproved: str | None) -> None:
    """Makes the first writes. It makes no exchange, since one process may come here alone after a failure."""
    run, folder, logger, proof = core.run, core.folder, core.logger, core.proof
    core.take_folder = lambda: None
    folder.write_info(info)
    if run.before is not None and run.before.result is not None:
        folder.remove_tables(run.before.result.tables)
    if run.options.config is not None:
        # `onward resume` reads a recipe's secret from this file, if an older version or the user has put it there.
        is_read = "recipe" in run.options.config and not run.forking
        spared = folder.read(CONFIG).decode(errors="replace") if is_read else ""
        folder.write(CONFIG, to_yaml(run.options.config, spared=spared))
    dropped = logger.open(run.checkpoint, info)
    run.watchdog.log.open(logger)
    if core.world.is_main:
        for note in folder.tidy():
            logger.warn(f"{note}, and the run goes on from step {core.clock.step}")
    for change in proof.accepted:
        logger.inform(f"{'the fork has' if run.forking else 'accepted'} a change: {change.text}")
    if proof.accepted:
        core.saves.complete = False  # so that a run which has ended gets a new witness
    if restarted is None:
        return
    if reason := _ACCEPTED if proof.accepted else unproved:
        core.restart_check.skip(restarted.step, reason)
        return
    if proof.result is not None:
        logger.time(proof.result)
    alike = run.before is not None and restarted.about.processes == run.before.processes == core.world.size
    if proof.result is None and not alike:
        core.restart_check.skip(restarted.step, "the number of processes has changed")
    elif alike and (proof.result is None or proof.result.outcome is Finding.VERIFIED):
        core.restart_check.begin(restarted.step, dropped)


def _plan_early_saves(core: Core, saved: Checkpoint) -> None:
    first = core.world.broadcast(steps_to_first_early_save(core.folder, saved))
    if first is not None and not core.ended:
        core.saves.save_early(saved.step, first)
        sooner = f"so this one saves sooner, first at step {saved.step + first}"
        if (every := core.intervals.save_every) is None:
            core.logger.inform(f"the last start was cut off before a regular save, {sooner}")
        else:
            core.logger.warn(
                f"the last start was cut off before save_every ({every}) came round, {sooner}; lower save_every or "
                "leave it out if jobs are often that short"
            )


def _announce(core: Core, info: RunInfo) -> None:
    run, saved, logger, link = core.run, core.run.checkpoint, core.logger, supervised()
    kind = Resumed if saved and not run.forking else Started
    logger.time(
        kind(
            step=core.clock.step,
            time=now("milliseconds"),  # `status` adds up the times between starts
            seconds=round(core.timer.seconds(), 3),
            processes=core.world.size,
            after=Cause(link.after) if link and link.after else None,
            changes=core.proof.accepted,  # the line is written with the folder, and so has what the proof adds
        )
    )
    if saved is None or run.before is None:
        _announce_new_run(core, info)
        return
    going_on = f"forking {info.forked_from.run}" if run.forking and info.forked_from else f"resuming {run.folder.name}"
    logger.inform(f"{going_on} from step {saved.step}, until {info.until}")
    for difference in differences(run.before, info.versions, info.hardware):
        logger.inform(f"{difference}, which may change rounding")


def _announce_new_run(core: Core, info: RunInfo) -> None:
    logger = core.logger
    if counts := info.parameters:
        logger.inform(
            f"training on {core.runtime.device} until {info.until}; parameters: "
            f"{counts.trainable:,} trainable, {counts.frozen:,} frozen, {counts.non_zero:,} non-zero"
        )
    if resting := sum(not module.training for module in core.workload.model.modules()):
        logger.inform(f"{resting} of the model's modules are in eval mode, and stay so in training")


def _why_not_comparable(core: Core, restored: Restored, saved: Checkpoint) -> str | None:
    """Says why this start need not repeat what the one before did beyond the checkpoint. None if it must."""
    before = core.run.before
    if before is None or saved.about.run is None:
        return "the checkpoint is from onward 0.1"
    # The start before may have accepted a change, and been killed before it saved.
    if core.proof.accepted or needing_consent(saved.settings, restored.identity.settings, _old_limit(core, before)):
        return _ACCEPTED
    return None
