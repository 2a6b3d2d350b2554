"""A thread that notices when a run makes no progress: it warns, or saves what it can and ends the process."""

import multiprocessing
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from torch import nn
from torch.nn.parameter import is_lazy

from onward.base import heartbeat
from onward.base.heartbeat import Phase
from onward.base.streams import flush_streams, reserve_standard_descriptors
from onward.compute import stacks
from onward.compute.distributed.launch import abandon_group_at_exit
from onward.compute.distributed.world import World
from onward.compute.signals import TRY_AGAIN, Signals, interactive
from onward.resilience import phases
from onward.resilience.attempt import Deserted, Hang, report_hang
from onward.resilience.interrupter import Interrupter
from onward.resilience.ranks import Peers, RankState, show_ranks, who_hangs
from onward.resilience.sentinel import Sentinel
from onward.resilience.stall_log import StallLog
from onward.runs.folder import RunFolder

TICK = 0.25  # seconds
_BETWEEN_ASKING = 5.0  # seconds; each question whether a rank has ended is a message to it
_TO_UNWIND = 4.0  # seconds that the main thread gets in each phase on its way out, but for saving and closing


@dataclass(frozen=True)
class Watched:
    """What the watchdog needs of a run that has begun.

    Attributes:
        step: Gives the number of completed steps.
        wait_for_save: Returns once no checkpoint is being written.
        can_save: Whether a hang in loading or in validation leaves the run fit to be saved.
    """

    signals: Signals
    step: Callable[[], int]
    wait_for_save: Callable[[], None]
    can_save: bool


class Watchdog:
    """Watches the run on the thread that makes it. The run tells its progress and phase through `base.heartbeat`.

    A stall is timed by the watchdog's own ticks, so the time for which a whole job is suspended does not count. Of
    several processes, all must have stalled: one may wait for another.

    Attributes:
        hang: The verdict, once there is one.
        log: Where it leaves word.
    """

    def __init__(self, timeout: float | None, model: nn.Module, folder: RunFolder) -> None:
        self._thread, self._timeout = threading.get_ident(), timeout
        self.hang: Hang | None = None
        self.log = StallLog(folder, self._thread)
        self.interrupter = Interrupter()
        weights = sum(weight.numel() for weight in model.parameters() if not is_lazy(weight))
        self._limits = phases.Limits(timeout, state_bytes=16 * weights)  # with Adam's moments and an average
        self._run: Watched | None = None
        self._peers: Peers | None = None
        self._sentinel: Sentinel | None = None
        self._state = RankState(tick=time.time_ns())
        self._beats = self._step = self._first_step = 0
        self._stalled: defaultdict[Phase, float] = defaultdict(float)  # the seconds of this stall, by phase
        self._signal: int | None = None
        self._since_signal = self._ask_after = 0.0
        self._warned = self._closing = False
        self._done = threading.Event()
        self._other_children = set(multiprocessing.active_children())

    @contextmanager
    def running(self) -> Iterator["Watchdog"]:
        reserve_standard_descriptors()  # before it opens any
        with ExitStack() as stack:
            stack.enter_context(self.interrupter.installed())
            stack.enter_context(stacks.answering())
            if self._timeout is not None and stacks.REQUEST is not None and not interactive():
                self._sentinel = Sentinel(stacks.answers().fileno())
                stack.callback(self._sentinel.close)
            threads = [_started(self._watch), _started(self._show_life)]
            try:
                yield self
            finally:
                self._done.set()
                for thread in threads:
                    thread.join(2)
                self.log.close()
                self._run = self._peers = None
                if self.hang is not None and not interactive():
                    _leave_if_shutdown_hangs(self.hang.status)

    def share_with(self, world: World) -> None:
        self.log.rank = world.rank
        if world.size > 1:
            self._peers = Peers(world)

    def begin(self, run: Watched) -> None:
        self._step = self._first_step = run.step()
        self._run = run

    def closing(self) -> None:
        """Notes that the steps are over, so hooks and writers may take their time to finish."""
        self._closing = True

    def _show_life(self) -> None:
        """Gives signs of life, on a thread of its own: the store and the file system must not hold up `_watch`."""
        for tick in count():
            if self._done.wait(TICK):
                return
            if (peers := self._peers) is not None:
                peers.exchange(self._state, listen=bool(self._stalled))
            if tick % 20 == 19:
                self.log.show_life()

    def _ticks(self) -> Iterator[float]:
        """Yields the seconds since the last tick, until the run is over."""
        before = time.monotonic()
        while not self._done.wait(TICK):
            now = time.monotonic()
            yield min(now - before, 4 * TICK)
            before = now

    def _watch(self) -> None:
        for seconds in self._ticks():
            self._observe(seconds)
            if not self._stalled:
                continue
            if self._state.phase is Phase.LOADING and (death := self.interrupter.worker_death):
                self.interrupter.worker_death = None
                self.interrupter.interrupt(death)
            elif hang := self._desertion() or self._hang():
                self._give_up(hang)
                return
            elif not self._warned and self._state.unusual and all(state.unusual for state in self._others().values()):
                self._warned = True
                _within(5, self.log.stalled, self._describe(), self._step, self._timeout)

    def _observe(self, seconds: float) -> None:
        """Brings `_state` up to date, and tells the sentinel."""
        run, beats = self._run, heartbeat.beats_of(self._thread)
        step = run.step() if run else 0
        moved, self._beats, self._step = (beats, step) != (self._beats, self._step), beats, step
        if moved:
            self._end_stall()
        activity = phases.Activity(Phase.STEP) if moved else phases.activity_of(self._thread)
        phase = activity.phase
        if phase not in (Phase.SAVING, Phase.COMPILING):
            phase = Phase.CLOSING if self._closing else phase if run else Phase.STARTING
        if not moved:
            self._stalled[phase] += seconds
        if self._peers is not None:
            self._peers.count_silence(seconds, stalled=not moved)
        self._listen(seconds, moved=moved)

        stalled, first_step = self._stalled.get(phase, 0.0), step == self._first_step
        limit = self._limits.hang(phase, first_step=first_step)
        grace = self._limits.after_signal(phase, can_save=bool(run and run.can_save))
        self._state = RankState(
            self._state.tick + 1,
            phase,
            activity.waiting,
            limit,
            unusual=stalled >= self._limits.warning(phase, first_step=first_step),
            overdue=self.hang is not None or stalled >= limit or min(stalled, self._since_signal) >= grace,
            signal=self._signal,
        )
        if self._sentinel is not None:
            self._sentinel.tell(limit, step, self.log.rank, self.log.prepared)

    def _end_stall(self) -> None:
        for phase, seconds in self._stalled.items():
            self._limits.learn(phase, seconds)
        self._stalled.clear()
        if self._warned:
            self._warned = False
            _within(5, self.log.moving_again)

    def _listen(self, seconds: float, *, moved: bool) -> None:
        heard = self._run.signals.heard if self._run else None
        if heard is not None and heard[1] != TRY_AGAIN:
            self._signal = heard[1] - 128
        elif moved and self._run:  # the main thread has run its handlers, and none has asked for a pause
            self._signal = None
        theirs = (state.signal for state in self._others().values() if not moved)
        self._signal = self.interrupter.heard() or self._signal or next(filter(None, theirs), None)
        patient = self._signal is None or (self._signal == signal.SIGINT and interactive())
        self._since_signal = 0.0 if patient else self._since_signal + seconds

    def _missing(self) -> list[int]:
        return self._peers.missing() if self._peers else []

    def _others(self) -> dict[int, RankState]:
        """Gives the ranks that are not missing. One that has not been heard yet counts as making progress."""
        if self._peers is None:
            return {}
        states, missing = self._peers.states, self._missing()
        return {rank: states.get(rank, RankState()) for rank in self._peers.silent if rank not in missing}

    def _desertion(self) -> Deserted | None:
        """Gives a verdict if a rank has ended in mid-run. Under NCCL, nothing else tells this one before a timeout."""
        if self._peers is None or not self._missing() or time.monotonic() < self._ask_after:
            return None
        self._ask_after = time.monotonic() + _BETWEEN_ASKING
        _within(1, self._peers.find_lost)
        # Once all have agreed to pause or to finish, the others may leave while this one is still at work.
        pausing = self._run is not None and self._run.signals.reason is not None
        if not self._peers.lost or pausing or self._closing or not self.log.running:
            return None
        abandon_group_at_exit()
        reason = f"lost {show_ranks(self._peers.lost)} after step {self._step}, during {self._state.phase}"
        return Deserted(reason, 1, sum(self._stalled.values()))

    def _hang(self) -> Hang | None:
        if not self._is_hung():
            return None
        number = self._signal
        reason = self._describe() + (f" (on {signal.Signals(number).name})" if number else "")
        return Hang(reason, 128 + number if number else TRY_AGAIN, sum(self._stalled.values()))

    def _is_hung(self) -> bool:
        if self._peers is None or not (missing := self._missing()):
            return self._state.overdue and all(state.overdue for state in self._others().values())
        states, silent = self._peers.states, self._peers.silent
        return any(
            silent[rank] >= states.get(rank, self._state).limit
            or min(silent[rank], self._since_signal) >= phases.AFTER_SIGNAL
            for rank in missing
        )

    def _describe(self) -> str:
        if self._peers is None or not (missing := self._missing()):
            who = who_hangs(self._others() | {self.log.rank: self._state})
        elif self._peers.store_answers:
            who = f"no answer from {show_ranks(missing)} during {self._state.phase}"
        else:
            who = f"no answer from rank 0, or the launcher beside it, during {self._state.phase}"
        return f"no progress for {sum(self._stalled.values()):.0f} s after step {self._step}: {who}"

    def _give_up(self, hang: Hang) -> None:
        """Asks the main thread to leave, and ends the process if it does not."""
        self.hang, missing, stuck_in = hang, self._missing(), self._state.phase
        self._state = replace(self._state, overdue=True)
        _within(5, self.log.found, hang)
        if self._peers is not None and self._done.wait(4 * TICK):  # the others are to reach their verdict too
            return
        self.interrupter.interrupt(hang, on_raise=self._abandon)
        step = self._step
        self._stalled.clear()
        for seconds in self._ticks():
            self._observe(seconds)
            phase = self._state.phase
            has_its_due = phase in (Phase.SAVING, Phase.CLOSING) and phase != stuck_in and not missing
            limit = self._limits.after_signal(phase, can_save=False) if has_its_due else _TO_UNWIND
            # If it trains on, then the user's code has swallowed the exception.
            lost = self._step != step or (missing and self._state.waiting) or self._stalled.get(phase, 0) >= limit
            if lost and not interactive():
                self._exit(hang, step, wait_for_save=not missing and Phase.SAVING not in (phase, stuck_in))

    def _abandon(self) -> None:
        if self._run is not None:
            self._run.signals.abandoned = self.hang

    def _exit(self, hang: Hang, step: int, *, wait_for_save: bool) -> None:
        """Ends the process without unwinding. As with any kill, the last checkpoint stands."""
        if self._sentinel is not None:
            self._sentinel.close()
        if wait_for_save and self._run is not None:
            _within(2 + self._limits.to_write, self._run.wait_for_save)
        _within(1, report_hang, hang)
        _within(1, partial(self.log.ended, hang, step, saved=False))
        _within(1, flush_streams)
        for child in set(multiprocessing.active_children()) - self._other_children:
            child.kill()
        os._exit(hang.status)


def _started(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="onward-watchdog", daemon=True)
    thread.start()
    return thread


def _within(seconds: float, function: Callable[..., object], *arguments: object) -> None:
    """Makes a call, but waits only so long and ignores its errors: what has stalled the run may hit it too."""

    def call() -> None:
        with suppress(Exception):
            function(*arguments)

    _started(call).join(seconds)


def _leave_if_shutdown_hangs(status: int) -> None:
    """Ends the process if its exit hangs. Python waits for the threads of a pool, and one may be what hangs."""
    exiting = threading.Event()

    def leave() -> None:
        exiting.wait()
        time.sleep(_TO_UNWIND)
        if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
            os._exit(status)

    _started(leave)
    with suppress(RuntimeError):  # it is exiting already
        threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
