"""Gives a new run's folder the state of another run at one step."""

import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from onward.base.durations import Duration, duration
from onward.compute.distributed.world import SOLO
from onward.store import codec
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.folder import Folder
from onward.store.jsonl import METRICS
from onward.store.rebuilt_info import FORKED_FROM
from onward.store.run_info import run_id

_INHERITED = ("seed", "until", "data", "parameters", "tuning", "versions", "hardware")


@dataclass(frozen=True)
class ForkPoint:
    """All that a fork takes from its parent.

    Attributes:
        parent: Its absolute path or URL.
        info: Its run.json.
        checkpoints: That of `step`, and as far as they still exist, the best ones and the anchor of that time.
        log: Its metrics.jsonl up to there.
        config: Its config.yaml, which may be empty.
    """

    parent: str
    step: int
    info: Mapping[str, Any]
    checkpoints: Mapping[int, MemoryCheckpoint]
    log: bytes
    config: bytes


def has_not_begun(info: Mapping[str, Any]) -> bool:
    """Whether it is a fork's folder, perhaps half filled, that no trainer has gone on from yet."""
    return FORKED_FROM in info and "changes" not in info[FORKED_FROM]


def fill(folder: Folder, point: ForkPoint, until: Duration) -> None:
    """Afterwards the folder can be resumed. run.json comes first, so that a kill leaves a fork that has not begun."""
    info, saved = point.info, point.checkpoints[point.step]
    folder.write_info(
        {
            "status": "interrupted",
            "reason": "the fork has not begun",
            "result": None,
            "id": uuid.uuid4().hex,
            **{key: info[key] for key in _INHERITED if key in info},
            "horizon": info["horizon"] if until == duration(info["until"]) else str(until),
            "settings": codec.plain_entry(saved.trees["loop"], "settings"),
            FORKED_FROM: {"run": point.parent, "step": point.step, "id": run_id(info)},
        }
    )
    if folder.path is not None:
        shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
    folder.write(METRICS, point.log)
    if point.config:
        folder.write("config.yaml", point.config)
    for step, snapshot in sorted(point.checkpoints.items()):
        about = {"horizon": info["horizon"], **snapshot.about, **_ranked_among(snapshot, point.checkpoints)}
        folder.checkpoints.add(replace(snapshot, about=about | {"permanent": step == point.step}), SOLO)


def _ranked_among(saved: MemoryCheckpoint, present: Mapping[int, object]) -> dict[str, Any]:
    """The parent may have deleted checkpoints that were among the best at that time."""
    top = codec.plain_entry(saved.trees["loop"], "validator", "ranking", "top")
    return {
        "best": next((entry for entry in top if entry["step"] in present), None),
        "needs": [step for step in saved.about["needs"] if step in present],
    }
