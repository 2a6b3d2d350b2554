"""What run.json, a checkpoint's manifest and a line of metrics.jsonl hold, as types.

A field's name is its stored key, so a new stored field is a new field here, with a default for the runs that lack it. A
field that has a default is stored only while it has another value. `formats` does the converting.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from onward.base.clock import Clock
from onward.base.ranking import Best
from onward.base.secrets import masked, masked_settings, masked_values

CONFIG_PREFIX = "config."  # of the settings that come from the user's config
ARGUMENT_PREFIX = "argument "  # of those of an object in the config, of which only the type is stored
LOOP_SETTING = "loop"  # what the outermost loop of a user's own counts


class State(StrEnum):
    RUNNING = "running"  # or killed, which leaves no word
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclass(frozen=True)
class Change:
    """A setting that has another value than before, by its dotted name, and the sentence that tells both values."""

    setting: str
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", masked(self.text))


@dataclass(frozen=True)
class Outcome:
    """How a finished run has come out. A score that is not finite is None, and `tables` are paths in the folder.

    Attributes:
        open_ended: Whether it was a loop of the user's own that named no limit, so that the stored one means nothing.
    """

    step: int
    epoch: int
    best: Best | None
    test: dict[str, float | None] | None
    tables: list[str]
    open_ended: bool = False


@dataclass(frozen=True)
class Origin:
    """Where a fork comes from: its parent's address, id and step. `changes` is None until the fork has begun."""

    run: str
    step: int
    id: str
    changes: list[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "changes", self.changes and list(map(masked, self.changes)))


@dataclass(frozen=True)
class StartedFrom:
    """The name and a digest of the weights that `start_from` gave. Both are empty for a run that began without."""

    name: str
    digest: str


@dataclass(frozen=True)
class ParameterCounts:
    trainable: int
    frozen: int
    non_zero: int


@dataclass(frozen=True)
class Sketch:
    """A few projections of many numbers, which are about as far from another sketch's as those numbers are.

    Attributes:
        rounding: How far they move if each of the numbers is off by its last bit.
    """

    projections: list[float]
    rounding: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The content of run.json.

    Attributes:
        reason: Why the run has ended or paused. One that is running has a reason only while it has stalled.
        until: The limit of the last start. Empty if run.json was rebuilt from a checkpoint of format 1.
        horizon: The limit of the first start, which schedules keep. Empty likewise.
        tuning: What `Compute(tune=True)` has chosen, so that a resumed run chooses the same.
        heartbeat: Whether the trainer renews the lock file's time.
        inexact: The reasons why the run cannot be repeated bit for bit, from all its starts.
        settings: What a resumed run is compared by, under dotted names.
        data: The fingerprints of the data, by split: lengths, and digests of a few rows.
        contents: The marks of all that the data has in memory, by split.
        structure: The kinds of the model's modules, by path.
        code: A checksum of each of the user's modules at the last start.
        command: A checksum of that start's command line.
        built: Sketches of the "trained" and the "fixed" tensors as that start's script had made them.
        torch_seed: The seed that the script had given torch, where the run's seed is that one.
        started_from: None where that is not known.
        earlier_best: The steps that were the best when the run had finished, before it was extended. They are kept.
        id: Names the run wherever it is moved.
        address: Where it was read or written, which tells it from a copy. It is not stored.
    """

    status: State
    reason: str | None
    result: Outcome | None
    forked_from: Origin | None = None
    started: str | None
    seed: int
    until: str
    horizon: str
    parameters: ParameterCounts | None
    tuning: dict[str, Any] | None
    heartbeat: bool = False
    inexact: list[str] = field(default_factory=list)
    versions: dict[str, Any]
    hardware: dict[str, Any]
    git: dict[str, Any] | None
    settings: dict[str, Any]
    data: dict[str, dict[str, Any]]
    contents: dict[str, dict[str, Any]] = field(default_factory=dict)
    structure: dict[str, list[str]] = field(default_factory=dict)
    code: dict[str, int] = field(default_factory=dict)
    command: int | None = None
    built: dict[str, Sketch] = field(default_factory=dict)
    torch_seed: int | None = None
    started_from: StartedFrom | None = None
    earlier_best: list[int] = field(default_factory=list)
    id: str
    address: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        """Masks secrets, both on their way to the file and on their way out of one that an older version wrote."""
        object.__setattr__(self, "reason", self.reason and masked(self.reason))
        object.__setattr__(self, "settings", masked_settings(self.settings))

    @property
    def is_own_loop(self) -> bool:
        """Tells whether the run is that of a loop under `Run`, for which no `Trainer` exists."""
        return LOOP_SETTING in self.settings

    @property
    def is_unbegun_fork(self) -> bool:
        """Tells whether this is a fork's folder, perhaps half filled, that no trainer has gone on from yet."""
        return self.forked_from is not None and self.forked_from.changes is None

    @property
    def outcome(self) -> Outcome | None:
        """Gives the result if the run is finished."""
        return self.result if self.status is State.FINISHED else None

    @property
    def processes(self) -> int | None:
        return self.hardware.get("processes")

    @property
    def monitor(self) -> str | None:
        """Names the score that ranks the checkpoints."""
        return self.settings.get("validate.monitor")

    @property
    def mode(self) -> str:
        """Tells whether that score is best at its "min" or its "max"."""
        return str(self.settings.get("validate.mode", "min"))


def config_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the settings that come from the user's config. They keep their prefix."""
    return {name: value for name, value in settings.items() if name.startswith(CONFIG_PREFIX)}


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """The facts in a checkpoint's manifest, which can be read without its tensors.

    Attributes:
        clock: Without its horizon.
        seconds: The run's timer at the save, which is later than the clock's reading at the end of the step.
        metrics_bytes: The length of metrics.jsonl at that moment.
        monitored_average: The average whose score ranks the checkpoints, if it is not the live weights'.
        needs: The steps that it refers to: the best ones, also of earlier ends, and last the anchor of a rollback.
        permanent: Whether it is never deleted.
        keep_best: How many of the best are kept. Format 1 does not tell.
        keep_every: The interval of those that are kept for good, or "all".
        early: Whether it was saved ahead of the interval, since jobs were being killed before that came round.
        horizon: In a fork, that of the parent which made this checkpoint.
        run: What run.json held from the start, to rebuild that file from. Format 1 has none.
    """

    clock: Clock
    seconds: float
    processes: int
    metrics_bytes: int
    best: Best | None
    monitored_average: str | None
    needs: list[int]
    permanent: bool
    keep_best: int | None
    keep_every: str | None = None
    early: bool = False
    horizon: str | None = None
    run: RunInfo | None = None


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. `files` has each file's checksum, and `sha256` is that of the manifest itself."""

    step: int
    about: CheckpointInfo
    files: dict[str, str]
    sha256: str


@dataclass(frozen=True)
class Reading:
    """What a computation gave.

    Attributes:
        batches: A digest of each batch that went in.
        values: Such as the loss and the gradient's norm. One that is not finite is None.
        portable: Whether another device or number of processes should give the same, but for rounding.
        gradients: Those of each parameter group.
        moves: What each stage of a step has done to the weights and buffers, in order.
        module_hooks: How many forward hooks the model had. No checkpoint holds them.
    """

    batches: list[str]
    values: dict[str, float | None]
    portable: bool
    gradients: dict[str, Sketch] = field(default_factory=dict)
    moves: dict[str, Sketch] = field(default_factory=dict)
    module_hooks: int = 0


@dataclass(frozen=True, kw_only=True)
class Witness:
    """A line of witnesses.jsonl: what a later start must compute from a checkpoint.

    One without a reading annuls the earlier witnesses of that checkpoint.

    Attributes:
        saved_at: The `seconds` of that checkpoint, since a step may be saved more than once.
        conditions: What rounding and random draws depend on, such as the device.
        next_step: The reading of the step after it.
        at_rest: That of the first batch of some splits, at its weights and in eval mode.
    """

    step: int
    saved_at: float
    conditions: dict[str, Any]
    next_step: Reading | None = None
    at_rest: dict[str, Reading] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Record:
    """A `Writer` gets one of these for each line of the run's log.

    Attributes:
        step: Completed steps.
        epoch: Completed epochs.
        split: "train", a set's name, "test", a set's name with an average's ("val/ema"), or "event".
        values: Numbers by name. An event's also hold text.
        media: By name: an `Image`, `Audio`, text, a matplotlib figure, or a histogram's `counts`.
    """

    step: int
    epoch: int
    split: str
    values: Mapping[str, Any]
    media: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Masks secrets in the only lines that hold text."""
        if self.split == EVENT:
            object.__setattr__(self, "values", masked_values(self.values))
        if self.media and (texts := {name: masked(item) for name, item in self.media.items() if isinstance(item, str)}):
            object.__setattr__(self, "media", {**self.media, **texts})


EVENT = "event"  # the split of an event in metrics.jsonl, and the key of its name
END = "end"  # the split of what an adapter's last hooks log
TESTED_STEP = "checkpoint"  # the key that only the lines of a final test have
RETURNED_TO = "to_step"  # in a back-off or a rollback


class Incident(StrEnum):
    """The events in metrics.jsonl that are onward's own and tell of the course of training."""

    SKIP = "skip"
    ROLLBACK = "rollback"
    BACK_OFF = "back_off"
    OUT_OF_MEMORY = "out_of_memory"


def event_record(step: int, epoch: int, name: str, values: Mapping[str, Any]) -> Record:
    return Record(step, epoch, EVENT, {EVENT: str(name), **values})


def event_name(record: Record) -> str | None:
    return str(record.values.get(EVENT)) if record.split == EVENT else None


def is_training(split: str) -> bool:
    return split.partition("/")[0] == "train"


def is_from_test(record: Record) -> bool:
    return TESTED_STEP in record.values and record.split != EVENT


def returned_to(record: Record) -> int | None:
    """Gives the step whose checkpoint a back-off or a rollback has loaded."""
    return record.values.get(RETURNED_TO) if event_name(record) in (Incident.BACK_OFF, Incident.ROLLBACK) else None
