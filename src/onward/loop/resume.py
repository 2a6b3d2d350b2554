"""Puts a run back where its checkpoint left it, once its settings show that this is the same run."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.base.clock import Clock
from onward.base.describe import described, flat
from onward.base.durations import duration
from onward.base.errors import UsageError, listed
from onward.base.settings import changes, needing_consent
from onward.base.stateful import ResumeInfo
from onward.compute.weights import strip_compile_prefix
from onward.data.corpus_checks import corpus_settings
from onward.data.feed import Feed
from onward.data.fingerprint import fingerprint
from onward.loop.checks import wall_time_causes
from onward.loop.parts import same_tensors
from onward.loop.run import Run
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.run_info import RunInfo


class ChangedSettingsError(UsageError):
    """A resumed run's settings differ from those that it ran with."""

    def __init__(self, folder: str, changes: list[str], consent: str = "accept_changes=True") -> None:
        self.folder, self.changes = folder, changes
        super().__init__(
            f"the run in {folder} has other settings: {listed(changes, 8, '; ')}. "
            f"Use another folder, or pass {consent} to go on with the new values"
        )


def resume(
    run: Run, saved: AnyCheckpoint, info: RunInfo, *, accept_changes: bool, current: bool
) -> tuple[list[str], ResumeInfo]:
    """Loads the checkpoint, and gives each change that needed the user's consent, in words.

    A second `fit` in memory keeps a `current` model's weights as they stand. A run on disk always takes the
    checkpoint's, as it must not depend on a script's past.
    """
    world, settings, before = run.world, run.settings.values, info.before
    old_limit = duration(before.get("until", run.experiment.until))
    accepted = world.broadcast(needing_consent(before["settings"], settings, old_limit, run.experiment.until))
    stored, processes = run.checkpointer.read(saved, "loop"), saved.about["processes"]
    if processes != world.size and (tie := run.stream.tied_to_processes(stored["stream"], processes)):
        accepted.append(f"the number of processes was {processes} and is now {world.size}, and each had {tie}")
    if accepted and not accept_changes:
        raise ChangedSettingsError(info.name, accepted)
    resumed = ResumeInfo(
        settings,
        changed=changes(stored["settings"], settings),
        same_processes=processes == world.size,
        current=current,
        in_memory=current and isinstance(saved, MemoryCheckpoint),
    )
    if current and not resumed.in_memory and _edited_since(run, saved):
        run.logger.warn(
            f"the model's weights were changed after the last fit, and are replaced by those of step {saved.step}; to "
            "train on from the changed ones, fit in a new folder"
        )
    run.checkpointer.load(saved, resumed)
    if not run.settled.value and run.hooks.calls["after_validation"]:  # which is yet to come, and may steer the data
        for reader in run.stream.readers:
            reader.expected = None
    ranking = run.validator.ranking  # a fork lacks those that its parent had deleted
    ranking.forget([entry.step for entry in ranking.top if entry.step not in saved.about["needs"]])
    _forget_damaged(run, [step for step in saved.about["needs"] if step != saved.step])
    for hook, state in run.hooks.stored.items():
        if state and hook not in run.hooks.named and not accepted:
            run.logger.warn(f"the checkpoint has the state of a hook {hook!r}, which this trainer lacks")
    return accepted, resumed


def _edited_since(run: Run, saved: AnyCheckpoint) -> bool:
    stored = run.checkpointer.read(saved, "model")
    own = {strip_compile_prefix(name): each for name, each in run.model.named_parameters()}
    return not same_tensors({name: each for name, each in own.items() if name in stored}, stored, run.world)


def _forget_damaged(run: Run, needed: list[int]) -> None:
    """The run goes on without them, rather than fail when it comes to need one."""
    if lost := run.world.broadcast(run.folder.checkpoints.unsound(needed) if run.world.is_main else []):
        run.validator.ranking.forget(lost)
        if run.recovery.anchor in lost:
            run.recovery.anchor = None
        run.logger.warn(
            f"the checkpoint of step {lost[0]} is gone or damaged, so it no longer counts as a best or an anchor"
        )


def batches_per_step(run: Run, stored: Mapping[str, Any], accept_changes: bool) -> int:
    """As the run began, unless its user has changed `accumulate`. Each process then takes its share of them."""
    processes, natural = run.world.size, run.stream.batches
    if stored.get("accumulate") != run.experiment.accumulate or not run.stream.deals_batches:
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


def warn_of_other_data(run: Run, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, marks in now.items():
        differing = [key for key, mark in marks.items() if before.get(name, {}).get(key, mark) != mark]
        if differing:
            kind, _, what = differing[0].partition(" ")
            run.logger.warn(
                f"the {name} data is not the data that this run began with ({kind.partition('#')[0]} differs in "
                f"its {what.partition('#')[0]}). An unseeded split is the usual cause, and mixes validation "
                "samples into training"
            )
            for reader in run.stream.readers:
                reader.source.known_to_differ |= reader.name == name


def why_not_comparable(run: Run, saved: AnyCheckpoint, info: RunInfo, resumed: ResumeInfo, clock: Clock) -> str | None:
    """Why this start need not repeat what the one before did beyond the checkpoint; None if it must."""
    if "run" not in saved.about:
        return "the checkpoint is from onward 0.1"
    if not resumed.same_processes or info.before["hardware"].get("processes", run.world.size) != run.world.size:
        return "the number of processes has changed"
    # The start before may have accepted a change, and been killed before it saved.
    limits = duration(info.before["until"]), run.experiment.until
    for settings in (info.before["settings"], {**resumed.settings, **resumed.changed}):
        if needing_consent(settings, resumed.settings, *limits):
            return "changes were accepted"
    return next(wall_time_causes(run, clock, run.experiment.log_every), None)


def settings_of(run: Run, config: Mapping[str, Any] | None) -> dict[str, Any]:
    experiment = run.experiment
    settings: dict[str, Any] = {
        **flat("config.", described(config or {})),
        "seed": run.seed,
        "accumulate": experiment.accumulate,
        "batches_per_step": run.stream.batches,
        "sync_batch_norm": experiment.compute.sync_batch_norm,
        "precision": experiment.compute.precision,
        "recover": experiment.recover and repr(experiment.recover),
        **run.validator.settings(),
        **run.hooks.settings(),
    }
    for train_step in run.train_steps:
        settings |= train_step.settings()
    for reader in run.stream.readers:
        settings |= data_settings(reader.name, reader.feed)
    for name, module in run.model.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            settings[f"model.{strip_compile_prefix(name)}.p"] = module.p
    return {name: described(value) for name, value in settings.items()}


def data_settings(split: str, feed: Feed) -> dict[str, Any]:
    """Those of one training set."""
    settings: dict[str, Any] = {}
    settings[f"{split}.batch_size"] = getattr(feed.batcher, "batch_size", None)
    settings |= {f"{split}.sampler.{name}": number for name, number in _sampler_numbers(feed.data).items()}
    settings[f"{split}.batches"] = feed.limit
    settings[f"{split}.epochs_between"] = feed.period
    settings[f"{split}.chunks"] = feed.chunking and vars(feed.chunking)
    settings |= corpus_settings(feed.data, split)
    return settings


def _sampler_numbers(data: Any) -> dict[str, Any]:
    """The arguments that a batch sampler of the user's has in place of a `batch_size`, such as a number of tokens."""
    sampler = getattr(data, "batch_sampler", None)
    constructor = getattr(type(sampler), "__init__", None)
    if hasattr(sampler, "batch_size") or not inspect.isfunction(constructor):
        return {}
    names = [name for name in inspect.signature(constructor).parameters if not re.search("epoch|step|iter|rank", name)]
    return {name: value for name in names if isinstance(value := getattr(sampler, name, None), int | float)}


def fingerprints(run: Run) -> dict[str, Any]:
    return {reader.name: fingerprint(reader.feed.data) for reader in (*run.stream.readers, *run.validator.readers())}
