"""Gives a new run's folder the state of another run at one step."""

import json
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onward.base.durations import Duration, duration
from onward.base.secrets import masked, masked_settings, masked_values
from onward.runs.checkpoint import Ranks, Snapshot
from onward.runs.folder import RunFolder
from onward.runs.formats import with_plain_entry
from onward.runs.layout import CHECKPOINTS, CONFIG, LOOP, METRICS, TENSORBOARD
from onward.runs.log import parse_line
from onward.runs.records import Origin, RunInfo, State


@dataclass(frozen=True)
class ForkPoint:
    """All that a fork takes from its parent.

    Attributes:
        parent: Its absolute path or URL.
        checkpoints: That of `step`, and as far as they still exist, the best ones and the anchor of that time.
        log: Its metrics.jsonl up to there.
        config: Its config.yaml, which may be empty.
    """

    parent: str
    step: int
    info: RunInfo
    checkpoints: Mapping[int, Snapshot]
    log: bytes
    config: bytes


def _without_secrets(saved: Snapshot) -> Snapshot:
    """Masks the settings of a checkpoint from a version that stored them in the clear."""
    if (settings := masked_settings(saved.settings)) == saved.settings:
        return saved
    return replace(saved, trees=saved.trees | {LOOP: with_plain_entry(saved.trees[LOOP], "settings", settings)})


def _log_without_secrets(log: bytes) -> bytes:
    """Masks the events in a log from such a version. All other lines keep their bytes."""
    lines = log.split(b"\n")
    for number, text in enumerate(lines):
        if b'"event"' in text and (line := parse_line(text)) and (hidden := masked_values(line)) != line:
            lines[number] = json.dumps(hidden).encode()
    return b"\n".join(lines)


def fill(folder: RunFolder, point: ForkPoint, until: Duration, alone: Ranks) -> None:
    """Makes the folder one that can be resumed. run.json comes first, so a kill leaves a fork that has not begun."""
    parent, present = point.info, point.checkpoints
    folder.write_info(
        replace(
            parent,
            status=State.INTERRUPTED,
            reason="the fork has not begun",
            result=None,
            forked_from=Origin(point.parent, point.step, parent.id),
            started=None,
            torch_seed=None,
            horizon=parent.horizon if until == duration(parent.until) else str(until),
            settings=present[point.step].settings,
            id=uuid.uuid4().hex,
        )
    )
    if folder.path is not None:
        for name in (CHECKPOINTS, TENSORBOARD):
            shutil.rmtree(folder.path / name, ignore_errors=True)
    folder.write(METRICS, log := _log_without_secrets(point.log))
    if point.config:
        folder.write(CONFIG, masked(point.config.decode(errors="replace")))
    for step, saved in sorted(present.items()):
        size = saved.about.metrics_bytes
        # The parent may have deleted checkpoints that were among the best at that time.
        inherited = _without_secrets(saved).with_facts(
            horizon=saved.about.horizon or parent.horizon,
            best=next((entry for entry in saved.ranked if entry.step in present), None),
            needs=[needed for needed in saved.about.needs if needed in present],
            metrics_bytes=size if log == point.log else len(_log_without_secrets(point.log[:size])),
            permanent=step == point.step,
        )
        folder.add_checkpoint(inherited, alone)
