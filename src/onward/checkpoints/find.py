"""Finds a checkpoint by the name that users give it: "best", "last", a step, several steps, or its own folder."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from onward.base.errors import OnwardWarning, StoreError, UsageError
from onward.runs.checkpoint import Checkpoint, CheckpointFolder
from onward.runs.locate import is_checkpoint, open_run, run_around, run_of_checkpoint
from onward.runs.records import RunInfo
from onward.runs.storage import Disk
from onward.runs.stored_run import StoredRun

Which = str | int | Sequence[int]


class Found(NamedTuple):
    """A checkpoint, and its run.

    Attributes:
        as_scored: It was chosen as the best, so the weights that are meant are those that validation saw.
        info: The run's run.json; None for a checkpoint that was copied out of its run.
        others: Further checkpoints, if the mean of their weights is meant. All but the weights is that of `saved`.
    """

    saved: Checkpoint
    as_scored: bool
    info: RunInfo | None
    others: tuple[Checkpoint, ...] = ()

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(sorted(saved.step for saved in (self.saved, *self.others)))

    def seed(self, otherwise: int = 0) -> int:
        return self.info.seed if self.info else otherwise


def find_checkpoint(run: str | os.PathLike[str] | StoredRun, which: Which | None = None) -> Found:
    """Finds a checkpoint; without `which`, the best, or else the last, as in the run's own test.

    `run` may also be the folder of one checkpoint, which is then its own best and last.
    """
    if not isinstance(run, StoredRun) and is_checkpoint(run):
        return _on_its_own(run, which)
    folder = run if isinstance(run, StoredRun) else open_run(run)
    in_memory = folder.address is None
    if (info := folder.info() if in_memory else folder.require_info()) is None:
        raise UsageError(
            "this trainer has no checkpoints, as it has not been fitted; name a run's folder to use those of a run"
        )
    if steps := _steps_in(which):
        latest, *earlier = (_at_step(folder, step) for step in sorted(steps, reverse=True))
        return Found(latest, False, info, tuple(earlier))
    several = re.fullmatch(r"best-(k|[1-9]\d*)", which) if isinstance(which, str) else None
    if not several and which not in ("best", "last", None):
        raise UsageError(
            f"checkpoint must be 'best', 'last' or a step, or for a mean several steps or 'best-k', not {which!r}"
        )
    newest = folder.checkpoints.newest(verify=which == "last")
    if newest is None:
        raise StoreError(f"{folder.name} has no checkpoint yet")
    # The closing validation of a finished run is ranked in run.json alone, since raising the limit drops it.
    # An end before the newest checkpoint is that of an older run.json, which someone has copied over the run.
    best = info.result.best if info.result and info.result.step >= newest.step else newest.about.best
    if which is None and best is None:
        return find_checkpoint(run, "last")
    for reason in folder.checkpoints.damaged.values():
        warnings.warn(f"{reason}; going by step {newest.step}", OnwardWarning, stacklevel=3)
    if which == "last":
        return Found(newest, False, info)
    if best is None:
        raise (UsageError if in_memory else StoreError)(
            f"{folder.name} has no best checkpoint, as no validation has been ranked with a finite score; "
            "ask for the checkpoint 'last'"
        )
    others = _runners_up(newest, best.step, several[1]) if several else []
    return Found(folder.checkpoints.open(best.step), True, info, tuple(map(folder.checkpoints.open, others)))


def _steps_in(which: object) -> set[int]:
    """Reads a step, a list of steps, or text such as "10,20". Anything else gives none."""
    items = which if isinstance(which, list | tuple | range) else str(which).strip("[]").split(",")
    texts = [str(item).strip() for item in items]
    return set(map(int, texts)) if all(text.isdecimal() for text in texts) else set()


def _runners_up(newest: Checkpoint, best: int, count: str) -> list[int]:
    """Gives the steps that follow the best in the ranking. The closing validation is in it only if it is the best."""
    others = [entry.step for entry in newest.ranked if entry.step != best]
    others = others[: newest.keep.best - 1]
    if count != "k" and int(count) > 1 + len(others):
        raise UsageError(f"the run keeps its {1 + len(others)} best checkpoints, not {count}; train with keep={count}")
    return others if count == "k" else others[: int(count) - 1]


def find_or_warn(run: str | os.PathLike[str], which: Which | None) -> Found:
    """Finds a checkpoint, and warns a user who may take the last weights for the best."""
    found = find_checkpoint(run, which)
    if which is None and not found.as_scored:
        warnings.warn(f"no validation of {run} was ranked, so its last weights are used", OnwardWarning, stacklevel=3)
    return found


def _on_its_own(path: str | os.PathLike[str], which: Which | None) -> Found:
    if which not in ("best", "last", None):
        raise UsageError(f"{path} is one checkpoint already; name its run folder to choose {which!r}")
    if in_bucket := run_of_checkpoint(path):
        return find_checkpoint(*in_bucket)._replace(as_scored=which != "last")
    folder = Disk(path).path
    around = run_around(folder)
    return Found(CheckpointFolder(folder), which != "last", around.require_info() if around else None)


def _at_step(run: StoredRun, step: int) -> Checkpoint:
    if run.address is None and step not in run.checkpoints.steps():
        raise UsageError(f"a run in memory has the checkpoints 'best' and 'last', and not {step}")
    return run.checkpoints.open(step)
