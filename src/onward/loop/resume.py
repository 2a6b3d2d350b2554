"""Puts a run back where its checkpoint left it, once it is sure that this is the same run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onward.core import settings
from onward.core.durations import duration
from onward.core.errors import UsageError
from onward.loop.checkpointer import own_states
from onward.loop.loop import Run
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.run_info import RunInfo


class ChangedSettingsError(UsageError):
    """A resumed run's settings differ from those that it ran with."""

    def __init__(self, folder: str, changes: list[str], consent: str = "accept_changes=True") -> None:
        self.folder, self.changes = folder, changes
        more = f"; and {len(changes) - 8} more" if len(changes) > 8 else ""
        super().__init__(
            f"the run in {folder} has other settings: {'; '.join(changes[:8])}{more}. "
            f"Use another folder, or pass {consent} to go on with the new values"
        )


@dataclass
class Handover:
    """What a run takes over from a checkpoint beside the state of the loop.

    Attributes:
        hook_states: By name, to be loaded once the hooks have started.
        accepted: Each change that needed the user's consent, in words.
        overruled: The checkpoint's value of each setting that now has another.
    """

    hook_states: dict[str, Any] = field(default_factory=dict)
    accepted: list[str] = field(default_factory=list)
    overruled: dict[str, Any] = field(default_factory=dict)


def resume(run: Run, saved: AnyCheckpoint, info: RunInfo, *, accept_changes: bool, current: bool) -> Handover:
    """A `current` model goes on in memory as it stands. A folder's run must not depend on a script's past."""
    world, before, now = run.world, info.before, run.state.settings
    changes = world.broadcast(
        settings.needing_consent(before["settings"], now, duration(before["until"]), run.trainer.until)
    )
    loop, own_hooks = own_states(saved, world, run.state.placement)
    hook_states = run.state.read(saved, "hooks") | own_hooks
    processes = saved.about["processes"]
    if processes != world.size and (tie := run.stream.tied_to_processes(loop["stream"], processes)):
        changes.append(f"the number of processes was {processes} and is now {world.size}, and each had {tie}")
    if changes and not accept_changes:
        raise ChangedSettingsError(info.name, changes)
    overruled = settings.changes(loop["settings"], now)
    live = current and isinstance(saved, MemoryCheckpoint)
    if current and not live and run.state.edited_since(saved):
        run.logger.warn(
            f"the model's weights were changed after the last fit, and are replaced by those of step {saved.step}; to "
            "train on from the changed ones, fit in a new folder"
        )
    run.state.restore(saved, loop, overruled, live=live)
    run.state.switches.load_state_dict(loop.get("switches", {}), live=current)
    needed = [step for step in saved.about["needs"] if step != saved.step]
    if lost := world.broadcast(run.folder.checkpoints.unsound(needed) if world.is_main else []):
        run.state.forget_damaged(lost)
        run.logger.warn(
            f"the checkpoint of step {lost[0]} is gone or damaged, so it no longer counts as a best or an anchor"
        )
    _compare_data(run, before["data"], info.data)
    for hook, state in hook_states.items():
        if state and hook not in run.hooks.named and not changes:
            run.logger.warn(f"the checkpoint has the state of a hook {hook!r}, which this trainer lacks")
    return Handover(hook_states, changes, overruled)


def batches_per_step(run: Run, stored: Mapping[str, Any], accept_changes: bool) -> int:
    """As the run began, unless its user has changed `accumulate`. Each process then takes its share of them."""
    processes, natural = run.world.size, run.stream.batches
    if stored.get("accumulate") != run.trainer.accumulate or not run.stream.deals_batches:
        return natural
    batches: int = stored["batches_per_step"]
    if batches % processes == 0:
        return batches
    if accept_changes:
        return natural
    fitting = ", ".join(str(number) for number in range(1, batches + 1) if batches % number == 0)
    raise UsageError(
        f"this run takes {batches} batches a step, which {processes} processes cannot share equally. Use one of "
        f"these numbers of processes: {fitting}; or accept the change, and go on with {natural} a step"
    )


def _compare_data(run: Run, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, marks in now.items():
        differing = [key for key, mark in marks.items() if before.get(name, {}).get(key, mark) != mark]
        if differing:
            kind, _, what = differing[0].partition(" ")
            run.logger.warn(
                f"the {name} data is not the data that this run began with ({kind.partition('#')[0]} differs in "
                f"its {what}). An unseeded split is the usual cause, and mixes validation samples into training"
            )
