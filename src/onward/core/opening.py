"""Opens a run: holds the signals, the watchdog and the folder, and finds where the run goes on."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.base.describe import described
from onward.base.errors import OnwardWarning, StoreError, UsageError
from onward.base.secrets import note_secrets
from onward.base.seeding import owning_generators
from onward.compute.distributed.world import current_world
from onward.compute.signals import Signals, interactive
from onward.core.identity import is_started_alike
from onward.core.rescue import rescue
from onward.data.persistent import seeding_persistent_workers
from onward.resilience.attempt import Hang, ask_for_requeue
from onward.resilience.watchdog import Watchdog
from onward.runs.checkpoint import Checkpoint
from onward.runs.folder import RunFolder
from onward.runs.layout import INFO
from onward.runs.outputs import refuse_checkpoint
from onward.runs.records import Reading, RunInfo
from onward.writers.logger import RunLogger
from onward.writers.writer import Writer

_UNSET = 2**32  # torch draws a seed far above this for itself, and a user hardly ever sets one
_DRAWN = 10**6  # people type smaller seeds


@dataclass(frozen=True)
class Options:
    """What a user may say of any run. `Trainer.fit` documents them.

    Attributes:
        current: The live weights are those of the folder's last checkpoint, or edited since.
        fork: Reads another run's state, and returns what writes that into a new run's folder.
        again: This start follows one that has raised `Again`.
        first_reading: What the first step gave in that one.
        rehearsal: A tool pauses this run in memory, and goes on with it in the same process.
    """

    folder: RunFolder
    writers: Sequence[Writer] = ()
    progress: bool = False
    accept_changes: bool = False
    config: Mapping[str, Any] | None = None
    current: bool = False
    fork: Callable[[], Callable[[RunFolder], None]] | None = None
    again: bool = False
    first_reading: Reading | None = None
    rehearsal: bool = False


class Opened:
    """A run's folder, and what stood in it. Unless it is a fork's, nothing has been written yet.

    Attributes:
        folder: On any process but the main one, only the checkpoints are the real ones.
        closing: Is unwound when the run is over, while the folder is still held.
        before: The run.json that the run goes on from; None for a new run.
        checkpoint: The one that it goes on from; None for a new run.
        earlier_id: That of an attempt which was killed before its first checkpoint, and may be known to a tracker.
        forking: Whether this start has just filled the folder from another run.
        torch_seed: The seed that the script has given torch, if the run is to take its seed from there.
        lost: What this start could not restore. A step that differs from its witness is then no sign of a change.
        inexact: The other reasons that it has met why the run does not equal an unbroken one.
    """

    before: RunInfo | None
    checkpoint: Checkpoint | None
    earlier_id: str | None
    seed: int
    torch_seed: int | None

    def __init__(
        self, options: Options, watchdog: Watchdog, lock: ExitStack, closing: ExitStack, inexact: list[str]
    ) -> None:
        self.options, self.watchdog, self._lock, self.closing = options, watchdog, lock, closing
        self.world, self.signals = current_world(), Signals()
        self.folder = options.folder if self.world.is_main else options.folder.for_other_rank()
        self.logger = RunLogger(self.folder, options.writers, options.progress, silent=not self.world.is_main)
        self.forking = self._held = False
        self.lost: list[str] = []
        self.inexact = inexact

    @property
    def on_disk(self) -> bool:
        return self.options.folder.path is not None

    @property
    def accepts_changes(self) -> bool:
        return self.options.accept_changes or self.forking

    @property
    def unset_seed(self) -> int | None:
        """Gives the run's seed if that is the one which torch had drawn for itself."""
        return self.seed if self.seed >= _UNSET else None

    def not_exact(self, reason: str) -> None:
        """Records in run.json why the run cannot be repeated bit for bit, and says so once."""
        if (info := self.folder.written) is not None and reason not in info.inexact:
            self.folder.update_info(inexact=[*info.inexact, reason])
            with suppress(OnwardWarning):  # a filter that makes errors of warnings must not end a sound run
                self.logger.warn(f"this run is not exact: {reason}")

    def hold_existing(self) -> None:
        """Locks the folder if there is a run in it. A new one is not made yet, so a refused start leaves nothing."""
        if self.folder.mirror is not None or self.folder.info() is not None:
            self._hold()
        if self.options.folder.mirror is not None and self.world.size > 1:
            self.options.folder.mirror.require_shared(self.world)

    def hold_new(self) -> None:
        """Makes and locks the folder, unless it is held already."""
        if not self._held:
            if self.folder.path is not None:
                refuse_checkpoint(self.folder.path)
            self._hold()
            if self.folder.read(INFO):  # anything else there is from this run's own hooks
                raise UsageError(f"another trainer has just begun a run in {self.folder.name}")

    def _hold(self) -> None:
        self._lock.enter_context(self.folder.held())
        self._held = True

    def find(self, seed: int | None) -> None:
        """Finds the main process's run.json, newest checkpoint and seed, alike on all processes."""
        folder = self.folder
        info = folder.info()
        saved = folder.checkpoints.newest() if info else None
        if info and saved is None and not info.is_unbegun_fork and any(record.step for record in folder.records()):
            raise StoreError(f"the run in {folder.name} has lost its checkpoints; put them back, or use another folder")
        given = torch.initial_seed() if seed is None and not self.options.current else None
        given = given if given is not None and given < _UNSET else None
        if seed is None:  # a run that never saved has only its seed to stay true to
            seed = torch.initial_seed() if info is None or _is_reseeded(info, given) else info.seed
        info, step, self.seed, self.torch_seed = self.world.broadcast(
            (info, saved.step if saved else None, seed, given)
        )
        self.checkpoint = None if step is None else saved or folder.checkpoints.open(step)
        self.before = info if step is not None or (info and info.is_unbegun_fork) else None
        self.earlier_id = info.id if info else None

    def fork_if_asked(self, seed: int | None) -> None:
        """Fills a folder that has no run yet from the parent. One that was killed meanwhile is filled anew."""
        read_parent, unbegun = self.options.fork, self.before is not None and self.before.is_unbegun_fork
        if not unbegun and (read_parent is None or self.checkpoint is not None):
            return
        if read_parent is None:
            raise UsageError(f"{self.folder.name} holds a fork that never began; fork again, or delete it")
        if self.world.is_main:
            fill = read_parent()
            self.hold_new()
            fill(self.folder)
        self.forking = True
        self.find(seed)


def _is_reseeded(before: RunInfo, seed: int | None) -> bool:
    """Tells whether the user has chosen another seed. A script may also draw one, or take it from the clock."""
    if seed is None or before.torch_seed is None or seed == before.torch_seed:
        return False
    return min(seed, before.torch_seed) < _DRAWN or not is_started_alike(before)


@contextmanager
def opened(
    options: Options, model: nn.Module, seed: int | None, *, timeout: float | None = None, attended: bool = True
) -> Iterator[Opened]:
    """Opens a run, and closes it afterwards. If it has paused, the process then exits.

    Args:
        seed: None takes the stored one, or torch's for a new run.
        attended: False for a tool that takes a few steps: no watchdog runs, and the process goes on after a pause.
    """
    note_secrets(described(options.config))  # which also refuses one that is too deep to store
    watchdog = Watchdog(timeout, model, options.folder)
    try:
        with owning_generators() as inexact, watchdog.running() if attended else nullcontext():
            if attended:
                watchdog.share_with(current_world())
            lock, closing = ExitStack(), ExitStack()
            run = Opened(options, watchdog, lock, closing, inexact)
            with run.signals.installed(), seeding_persistent_workers(), lock, closing, run.world.failing_together():
                run.signals.share_with(run.world)
                _open(run, seed)
                try:
                    yield run
                finally:
                    watchdog.closing()
                if options.folder.mirror is not None:
                    options.folder.mirror.wait()
                    run.world.barrier()  # a launcher would end the main process soon after any other
    except Hang as hang:
        if options.folder.path is None and current_world().size == 1:
            rescue(options.folder, current_world())
        ask_for_requeue(hang.status)
        raise
    if attended:
        _exit_if_paused(run)


def _open(run: Opened, seed: int | None) -> None:
    run.closing.callback(run.logger.close)
    run.hold_existing()
    run.find(seed)
    run.fork_if_asked(seed)
    if run.folder.mirror is not None:
        run.folder.mirror.report_to(run.logger.warn, run.logger.inform)
    if run.before is not None and run.folder.damage:
        run.logger.warn(run.folder.damage)


def _exit_if_paused(run: Opened) -> None:
    """The rest of the script must not run on a half-trained model."""
    signals, info = run.signals, run.folder.written or run.before
    if signals.reason is None:
        signals.adopt([signals.heard])
    if signals.reason is None or (signals.code == 128 + signal.SIGINT and interactive()):
        return
    if info is not None and info.outcome and signals.code < 128:
        return  # a job's time limit that came with the end of the run
    if not (run.on_disk or run.options.rehearsal):
        rescue(run.options.folder, run.world)
    ask_for_requeue(signals.code)
    raise SystemExit(signals.code)
