"""Follows the user's loops: knows the place in them, and on resuming leads them to the checkpoint's.

Loops are numbered as they begin: those in the `with` block, and those within each epoch. Only the outermost `steps` or
`batches` takes steps. One within a step is part of that step, and is merely passed through.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from typing import Any

from onward.base.durations import Duration, Epochs, Steps
from onward.base.errors import OnwardError, UsageError
from onward.base.seeding import derive, reseed
from onward.own_loop.frames import asking_loop, is_unwinding
from onward.own_loop.session import Paused, Place, Session

_TOP = -1  # the slot of a loader that is read outside any epoch
_END = sys.maxsize  # a turn beyond the last


class _Owed(Enum):
    """What is still to be counted of a loop that `break` has ended, beside a step that is under way."""

    NOTHING = auto()
    EPOCH = auto()
    STEP_AND_EPOCH = auto()  # of an epoch that had no loop of the run's in it


class Loops:
    """The generators behind `run.epochs`, `run.steps` and `run.batches`.

    Args:
        open_session: Is given the limit of the first loop.
        most_steps: Cuts each pass short, for a rehearsal.

    Attributes:
        stopped: What has ended the run from within a loop. It is raised again if the user's code swallows it.
        failed: Whether any other exception has ended a loop, and no loop of the run's has gone on since.
    """

    def __init__(self, open_session: Callable[[Duration], Session], most_steps: int = _END) -> None:
        self._open_session, self._most_steps = open_session, most_steps
        self.session: Session | None = None
        self.stopped: BaseException | None = None
        self.closed = self.failed = False
        self._outermost = 0  # loops begun in the `with` block
        self._epoch: Place | None = None  # the one that is under way
        self._in_epoch = 0  # loops begun in that
        self._epochs_left: int | None = None  # until the progress bar has its length
        self._stepping: Place | None = None  # the loop that is taking steps
        self._left_at: Place | None = None
        self._owed = _Owed.NOTHING
        self._open_ended = False  # the first loop is over batches, and so names no limit

    def started(self, limit: Duration) -> Session:
        if self.session is None:
            self.session = self._open_session(limit)
        return self.session

    def guarded(self, turns: Iterator[Any]) -> Iterator[Any]:
        asking = asking_loop()
        try:
            self._check_open()
            yield from turns
        except (Paused, OnwardError) as error:
            self.stopped = self.stopped or error
            raise
        except BaseException as error:
            if self._stepping is None:  # a loop within a step is that step's own affair
                self.failed |= not isinstance(error, GeneratorExit) or is_unwinding(asking)
            raise

    def _check_open(self) -> None:
        if self.stopped is not None:
            raise self.stopped
        if self.closed:
            raise outside_the_block("a loop over the run's batches, steps or epochs")

    def _number_loop(self, session: Session) -> Place:
        self._count_broken_step(session)
        if self._epoch is not None:
            self._in_epoch, session.undecided = self._in_epoch + 1, False
            return (*self._epoch, self._in_epoch - 1)
        self._outermost, self._left_at, session.undecided = self._outermost + 1, None, False
        return (self._outermost - 1,)

    def _count_broken_step(self, session: Session) -> None:
        """Makes up for what `break` has skipped."""
        owed, self._owed, self._stepping, self.failed = self._owed, _Owed.NOTHING, None, False
        if owed is _Owed.STEP_AND_EPOCH and session.target is None:
            session.begin_step(1.0)
        if session.after is not None:
            session.end_step(can_repeat=False)
        if session.passes.current is not None:
            session.end_pass()
        if owed is not _Owed.NOTHING:
            session.end_epoch()

    def _first_turn(self, session: Session, loop: Place) -> int | None:
        """Gives None for a loop that was over at the checkpoint."""
        target = session.target
        if target is None or target <= loop:
            return 0
        return target[len(loop)] if target[: len(loop)] == loop else None

    def _seed(self, session: Session, loop: Place, purpose: str = "turn") -> int:
        return derive(session.run.seed, purpose, loop)

    # Epochs.

    def epochs(self, numbers: range) -> Iterator[int]:
        if self._epoch is not None or self._stepping is not None:
            yield from numbers
            return
        session = self.started(Epochs(len(numbers)))
        loop = self._number_loop(session)
        if (turn := self._first_turn(session, loop)) is None:
            yield from self._passed(session, loop, ())
            return
        self._in_epoch = 0
        while turn < len(numbers):
            may_be_step = not self._in_epoch
            self._begin_epoch(session, (*loop, turn), left=len(numbers) - turn)
            try:
                yield numbers[turn]
            except GeneratorExit:
                if not self.closed:
                    self._epoch, self._stepping, self._left_at = None, None, (*loop, turn + 1)
                    self._owed = (
                        _Owed.EPOCH if self._in_epoch else _Owed.STEP_AND_EPOCH if may_be_step else _Owed.NOTHING
                    )
                raise
            turn += self._end_epoch(session)
        if session.target is None:
            session.course.is_steady = turn > 1 and self._in_epoch > 0
        self._end_loop(session, (*loop, turn))

    def _begin_epoch(self, session: Session, place: Place, left: int) -> None:
        """An epoch is saved at its first batch. Only one without a loop of the run's in it is saved at its start."""
        if session.target is not None and session.target <= place:
            session.arrive(place)
        if session.target is not None:
            session.run_again()
        elif not (self._in_epoch or session.is_extended):
            session.before_step(place)
        if self._epochs_left != 0:
            self._epochs_left = left
        self._epoch, self._in_epoch, session.undecided = place, 0, True
        reseed(self._seed(session, place[:1]) + place[1])

    def _end_epoch(self, session: Session) -> bool:
        """Gives False if the epoch is to be taken once more."""
        self._check_open()
        self._count_broken_step(session)
        session.end_extension()
        self._epoch, session.undecided = None, False
        if not self._in_epoch and session.target is None:  # it is one step
            session.begin_step(1.0)
            if not session.end_step():
                return False
        session.end_epoch()
        return True

    def _end_loop(self, session: Session, place: Place) -> None:
        session.end_loop(place)
        self._epochs_left = None
        reseed(self._seed(session, place[:1], "after"))

    def _passed(self, session: Session, loop: Place, items: Iterable[Any]) -> Iterator[Any]:
        """Stands in for a loop that was over at the checkpoint.

        It takes one turn, which is undone, as the code that follows may use a variable of the loop's body.
        """
        session.run_again()
        if not session.course.between:
            self._stepping = loop
            try:
                yield from islice(items, 1)
            finally:
                self._leave(session, loop)
        reseed(self._seed(session, loop, "after"))

    # Steps.

    def steps(self, numbers: range) -> Iterator[int]:
        if self._stepping is not None:
            yield from self._within_step(numbers)
            return
        session = self.started(Steps(len(numbers)))
        loop = self._number_loop(session)
        outermost = self._epoch is None
        if (turn := self._first_turn(session, loop)) is None:
            yield from self._passed(session, loop, () if outermost else numbers)
            return
        length = len(numbers) if outermost else min(len(numbers), self._most_steps)
        seed = self._begin_steps(session, loop, turn, length, arrives=turn < length)
        try:
            while turn < length:
                session.before_step((*loop, turn))
                session.begin_step(None if outermost else (turn + 1) / length)
                reseed(seed + turn)
                yield numbers[turn]
                turn += self._end_step(session, loop)
        except BaseException:
            if self._leave(session, loop) and outermost:
                self._left_at = (*loop, turn + 1)
            raise
        self._end_steps(session, loop)
        if outermost:
            self._end_loop(session, (*loop, turn))

    def batches(self, loader: Any) -> Iterator[Any]:
        if self._stepping is not None:
            yield from self._within_step(loader)
            return
        self._open_ended |= self.session is None
        session = self.started(Epochs(1))
        loop = self._number_loop(session)
        if (turn := self._first_turn(session, loop)) is None:
            yield from self._passed(session, loop, loader)
            return
        resumes = session.target == (*loop, turn) and not session.course.between
        outermost = self._epoch is None
        seed = self._begin_steps(session, loop, turn, None if outermost else _length_of(loader), arrives=True)
        opening = _TOP if outermost else loop[-1], loader, self._seed(session, loop, "data")
        try:
            data = session.open_pass(*opening, resumes=resumes)
            while not data.ended and turn < self._most_steps:
                session.before_step((*loop, turn))
                batch = [session.begin_step()]
                reseed(seed + turn)
                yield batch.pop()  # so that the loop alone decides how long it is in memory
                if self._end_step(session, loop):
                    turn += 1
                else:
                    data = session.open_pass(*opening, resumes=True)
        except BaseException:
            if self._leave(session, loop) and outermost:
                self._owed = _Owed.EPOCH
            raise
        self._end_steps(session, loop)
        if outermost:
            session.end_epoch()

    def _begin_steps(self, session: Session, loop: Place, turn: int, length: int | None, *, arrives: bool) -> int:
        """Restores a run that has come to its place, and shows the bar. Gives the seed of the loop's turn 0."""
        if session.target is not None and arrives:
            session.arrive((*loop, turn))
        if not turn:
            session.course.offsets = None
        session.core.timer.lap("validation" if session.running else "other")
        if self._epochs_left != 0 and arrives:
            turns = None if length is None else length * (self._epochs_left or 1) - turn
            session.start_bar(None if turns is None else session.core.clock.step + max(turns, 0))
            self._epochs_left = 0
        self._stepping = loop
        return self._seed(session, loop)

    def _end_step(self, session: Session, loop: Place) -> bool:
        if self._stepping is not loop or self.stopped is not None:
            self._check_open()
            raise UsageError(
                "an iterator over run.batches or run.steps was read on after its epoch had ended; begin one in each"
            )
        return session.end_step()

    def _end_steps(self, session: Session, loop: Place) -> None:
        self._stepping = None
        session.end_pass()
        reseed(self._seed(session, loop, "after"))

    def _leave(self, session: Session, loop: Place) -> bool:
        """Notes a `break` or an exception. Gives False if that only discards an iterator of an earlier epoch."""
        if self._stepping is not loop or self.closed:
            return False
        self._stepping = None
        session.leave_body()
        return True

    def _within_step(self, items: Iterable[Any]) -> Iterator[Any]:
        session = self.session
        assert session is not None
        step = session.after
        for item in items:
            yield item
            if session.after is not step:
                raise UsageError(
                    "an iterator over run.batches was begun within one step and is read on in another, where no "
                    "checkpoint has its position. Let one run.batches give all that a step needs, as in "
                    "run.batches(zip(first, second)), and count with run.step in place of run.steps"
                )

    # The end of the `with` block.

    def finish(self) -> None:
        self._check_open()
        session = self.session
        assert session is not None
        if self.failed and not session.pausing:
            session.give_up()
            return
        self._epoch = None
        self._count_broken_step(session)
        if session.pausing:
            raise Paused
        session.finish((self._outermost,), self._left_at, open_ended=self._open_ended)


def _length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def outside_the_block(what: str) -> UsageError:
    return UsageError(f"{what} belongs inside the block `with onward.Run(...) as run:`, which saves and closes the run")
