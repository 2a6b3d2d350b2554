"""Proves that a script with a `Run` resumes exactly, by running it twice for a few steps."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.base.errors import UsageError, listed
from onward.base.nested import equal
from onward.checkpoints.codec import ON_CPU
from onward.checkpoints.tensor_files import read_part
from onward.own_loop import rehearsal, variables
from onward.runs.checkpoint import Checkpoint
from onward.runs.compare import first_difference
from onward.runs.layout import LOOP, MODEL, OPTIMIZERS
from onward.runs.locate import open_run
from onward.runs.records import Record
from onward.runs.storage import Disk

_LAST_LINES = 25  # of a script that has failed
_PARTS = {MODEL: "the model", "modules": "the other modules", OPTIMIZERS: "the optimizer and its schedule"}


@dataclass(frozen=True)
class Verdict:
    """How a run that was resumed at `resumed_at` compares with the unbroken one at `step`.

    Attributes:
        state: What differs of all that is trained.
        lines: The first difference of each split's log.
        suspects: The loop's variables that had other values on resuming.
        failure: What the resumed script printed last, if it failed.
    """

    resumed_at: int
    step: int
    state: list[str]
    lines: list[str]
    suspects: list[str]
    failure: str | None = None

    @property
    def is_exact(self) -> bool:
        return not (self.state or self.lines or self.failure)

    def __str__(self) -> str:
        resumed = f"resumed at step {self.resumed_at}, the script"
        if self.is_exact:
            verdict = f"exact: {resumed} has the same state and the same log at step {self.step}, bit for bit"
            reset = (
                f"\nbut a restart resets {listed(self.suspects, 8)}. If that decides anything later, such as whether "
                "the script writes its best model, keep it in a dict that is in the Run's state"
            )
            return verdict + reset if self.suspects else verdict
        if self.failure:
            found = [f"not exact: {resumed} fails:", self.failure]
        elif self.state:
            found = [f"not exact: {resumed} differs at step {self.step} in {listed(self.state)}", *self.lines]
        else:
            found = [f"not exact: {resumed} learns the same up to step {self.step}, but logs otherwise", *self.lines]
        cause = "the cause may be an object that is not in the Run's state, or a random generator without a seed"
        return "\n".join([*found, variables.advice(self.suspects) if self.suspects else cause])


def rehearse(command: Sequence[str]) -> Verdict:
    """Runs the command, deletes its later checkpoints, runs it again, and compares the two ends."""
    with tempfile.TemporaryDirectory(prefix="onward-rehearsal-") as temporary:
        folder = Path(temporary)
        if failure := _run(command, folder):
            raise UsageError(f"`{shlex.join(command)}` has failed:\n{failure}")
        if not (folder / rehearsal.RUN).exists():
            raise UsageError(f"`{shlex.join(command)}` has ended without an onward.Run; the script has run in full")
        run, storage = open_run(folder / rehearsal.RUN), Disk(folder / rehearsal.RUN)
        *earlier, last = run.checkpoints.steps()
        if not earlier:
            raise UsageError("the script's loop has taken no step")
        resumed_at = next((step for step in earlier if step >= rehearsal.SAVED_STEP), earlier[-1])
        state, lines = _state_in(run.checkpoints.open(last)), list(run.records())
        for step in (*earlier, last):
            if step > resumed_at:
                storage.delete(step)

        failure = _run(command, folder)
        named = folder / rehearsal.SUSPECTS
        suspects = named.read_text("utf-8").split() if named.exists() else []
        if failure:
            return Verdict(resumed_at, last, [], [], suspects, failure)
        found = _state_in(run.checkpoints.open(run.checkpoints.steps()[-1]))
        differing = [name for name, value in state.items() if not equal(value, found.get(name))]
        return Verdict(resumed_at, last, differing, _first_differences(lines, list(run.records())), suspects)


def _run(command: Sequence[str], folder: Path) -> str | None:
    """Gives the last lines that the command has printed, if it has failed."""
    try:
        done = subprocess.run(
            command,
            env=os.environ | {rehearsal.VARIABLE: str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise UsageError(f"{error}; give the whole command, as in `onward rehearse python train.py`") from None
    if not done.returncode:
        return None
    return "\n".join(done.stdout.splitlines()[-_LAST_LINES:]) or f"its exit status is {done.returncode}"


def _state_in(saved: Checkpoint) -> dict[str, Any]:
    """Gives a digest of each part. The weights go by their files' checksums, so that none is read."""
    files = saved.manifest.files  # type: ignore[attr-defined]
    state: dict[str, Any] = {
        name: [saved.trees[part], {file: checksum for file, checksum in files.items() if file.startswith(f"{part}.")}]
        for part, name in _PARTS.items()
        if part in saved.trees
    }
    return state | {repr(path): value for path, value in read_part(saved, LOOP, ON_CPU)["state"].items()}


def _first_differences(unbroken: list[Record], resumed: list[Record]) -> list[str]:
    found: dict[str, str] = {}
    for earlier, now in zip(unbroken, resumed, strict=False):
        if (earlier.step, earlier.split) != (now.step, now.split):
            break
        if difference := first_difference(earlier, now):
            found.setdefault(now.split, f"  at step {now.step}, {difference.text}")
    if [(line.step, line.split) for line in unbroken] != [(line.step, line.split) for line in resumed]:
        found[""] = "  it logs at other steps"
    return list(found.values())
