"""The proof at each start: what the run has noted after its checkpoint is computed again, and must come out the same.

A checkpoint's witness is a reading of the step that follows it, or, where none follows, of a batch at its weights.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from onward.core.opening import Opened
from onward.core.settings import ChangedSettingsError
from onward.runs.compare import Likeness, compare_readings, repeats_itself
from onward.runs.events import Finding, RestartChecked
from onward.runs.records import Change, CheckpointInfo, Reading, Witness

_UNREPEATABLE = "it does not repeat itself, as with an unseeded augmentation or a shuffle by the clock"
# Values of a reading in training mode.
STAGE = TRAINED, RESTING = "number of trained tensors", "number of modules in eval mode"

ReadAtRest = Callable[[Collection[str]], Mapping[str, Reading]]


class Again(BaseException):
    """Asks the way in to start once more, so that a step which differs from its witness is computed a second time.

    It is no Exception, so that nothing takes it for a failure.
    """

    def __init__(self, reading: Reading | None = None) -> None:
        self.reading = reading


class Proof:
    """Holds a start against the witness of its checkpoint, and notes a witness for each new checkpoint.

    Attributes:
        due: Whether the next step is the first after a checkpoint, so that `take_step` wants its reading.
        accepted: The changes of this start that the user has consented to.
        result: How the proof has come out; None while there is none.
    """

    def __init__(self, run: Opened, conditions: dict[str, Any], until: str) -> None:
        self._run, self._conditions = run, conditions
        self._other_limit = run.before is not None and run.before.until != until
        self.due = False
        self.accepted: list[Change] = []
        self.result: RestartChecked | None = None
        self._witness: Witness | None = None  # of the newest checkpoint
        self._expected: Witness | None = None  # of the one that the run has resumed from, until its first step
        self._other_modules: list[Change] = []
        self._can_repeat = True

    def require_consent(self, changes: list[Change]) -> None:
        """Refuses the start for these changes, unless the user accepts changes."""
        if changes and not self._run.accepts_changes:
            can_fork = not (self._run.before and self._run.before.is_own_loop)
            raise ChangedSettingsError(self._run.folder.name, changes, seed=self._run.unset_seed, can_fork=can_fork)
        if changes:
            self.accepted += changes
            self.result = None
            self.annul()

    # Noting.

    def follow(self, step: int, about: CheckpointInfo) -> None:
        """Begins the witness of this checkpoint."""
        self._witness = Witness(step=step, saved_at=about.seconds, conditions=self._conditions)
        self.due = self._run.on_disk

    def annul(self) -> None:
        """Voids what was noted for the checkpoint before a change was accepted."""
        self._note()

    def note_at_rest(self, readings: Mapping[str, Reading]) -> None:
        if readings:
            self._note(at_rest=dict(readings))

    def take_step(self, found: Reading, *, whole: bool = True) -> None:
        """Notes the reading of the step after a checkpoint, once it has held that against the one that was noted.

        Args:
            whole: False if this is the step so far, and a reading with its later stages is to follow.
        """
        self.due, expected, self._expected = not whole, self._expected, None
        if expected is not None and expected.next_step is not None:
            again = partial(self._step_again, found)
            self._judge(expected, expected.next_step, found, again, f"step {expected.step + 1}", by="step")
            verified = self.result is not None and self.result.outcome is Finding.VERIFIED
            if verified and not whole and expected.next_step.moves.keys() - found.moves.keys():
                self._expected = expected
        self._note(next_step=found)

    def _note(self, **readings: Any) -> None:
        if self._witness is not None:
            self._run.logger.witness(replace(self._witness, **readings))

    # Proving.

    @property
    def waits_for_step(self) -> bool:
        return self._expected is not None

    def expect_step(self, witness: Witness, other_modules: list[Change], *, can_repeat: bool) -> None:
        """Has the first step prove the start.

        Args:
            other_modules: How the model's structure differs. That decides where the numbers cannot.
            can_repeat: Whether the step's data can be read a second time.
        """
        self._expected, self._other_modules, self._can_repeat = witness, other_modules, can_repeat

    def prove_at_rest(
        self, witness: Witness | None, other_modules: list[Change], read: ReadAtRest, *, steered: bool, blind: bool
    ) -> None:
        """Proves the start now, by the batches that were read at the checkpoint's weights, if there are any.

        Args:
            steered: Whether unedited code runs between the steps, which may set up the data or the model's hooks anew.
            blind: Whether code that only a step calls may have been edited, so that the start cannot be verified.
        """
        self._other_modules, broadcast = other_modules, self._run.world.broadcast

        def again(split: str) -> Reading | None:
            return broadcast(read([split])).get(split)

        for split, found in broadcast(read(witness.at_rest) if witness and witness.at_rest else {}).items():
            if witness is not None and not self.accepted:
                noted = witness.at_rest[split]
                # A script may train in stages, each with a higher limit and other layers frozen.
                staged = self._other_limit and any(noted.values.get(key) != found.values.get(key) for key in STAGE)
                set_up = (noted.batches, noted.module_hooks) == (found.batches, found.module_hooks)
                if staged or (steered and not set_up):
                    self.result = None
                    break
                what = f"a batch of the {split} data"
                self._judge(witness, noted, found, partial(again, split), what, by="weights")
        if self.result is None:
            self._go_by_structure()
        elif blind and self.result.outcome is Finding.VERIFIED:
            self.result = None

    def _step_again(self, found: Reading) -> Reading | None:
        """Gives the step's reading in the start before this one, or else asks for another start."""
        if self._run.options.first_reading is None and self._can_repeat:
            raise Again(found)
        return self._run.options.first_reading

    def _judge(
        self, witness: Witness, noted: Reading, found: Reading, again: Callable[[], Reading | None], what: str, by: str
    ) -> None:
        likeness, text = compare_readings(noted, found, witness.conditions, self._conditions)
        lost = [reason for reasons in self._run.world.all_gather(self._run.lost) for reason in reasons]
        reason = lost[0] if lost else None if likeness is Likeness.SAME else f"{what} {text}"
        if likeness is Likeness.DIFFERENT and not lost:
            if repeats_itself(noted, found, again()):
                self.require_consent([*self._other_modules, Change("code", f"{what} {text}")])
                return
            reason = _UNREPEATABLE
        if likeness in (Likeness.DIFFERENT, Likeness.INCOMPARABLE):
            self._go_by_structure()
        if reason is not None:
            self._run.inexact.append(reason)
            self.result = RestartChecked(step=witness.step, outcome=Finding.DIFFERS, by=by, reason=reason)
        elif self.result is None:
            self.result = RestartChecked(step=witness.step, outcome=Finding.VERIFIED, by=by)

    def _go_by_structure(self) -> None:
        changes, self._other_modules = self._other_modules, []
        self.require_consent(changes)
