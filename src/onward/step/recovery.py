"""What to do about a bad step: raise, skip it, or roll back."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.base.clock import Clock
from onward.base.durations import Duration, Steps, interval
from onward.base.errors import NonFiniteError, UsageError, not_among, number_between, whole_number
from onward.base.meters import PART, Meters, Row, read
from onward.base.stateful import Part, ResumeInfo
from onward.compute.compute import Runtime
from onward.compute.distributed.world import World
from onward.compute.weights import SavedBuffers
from onward.metrics.window import Window
from onward.step.optimizer import OptimizerState

_REFERENCE_CHECKS = 10  # a spike is judged against this many of the checks before it
_LEAST_LOSS_SCALE = 2.0**-24  # the smallest number of fp16


class Skip:
    """Skips an update whose loss, gradient or buffers hold NaN or infinity. Give it as `Trainer(recover=...)`.

    It costs one read from the device in each step.

    Args:
        times: How many updates in a row may be skipped before the run fails.
    """

    def __init__(self, times: int = 10) -> None:
        self.times = whole_number("Skip's times", times)

    def __repr__(self) -> str:
        return "Skip"


class Rollback:
    """Rolls back to an earlier checkpoint after NaN, infinity or a loss spike, and goes on with new batches.

    Give it as `Trainer(recover=...)`. The checkpoints that it saves to return to are called anchors.

    Args:
        every: The steps between anchors.
        times: How many rollbacks a run may take before it fails.
        spike: Roll back when the mean loss since the last check is this many times that of the ten checks
            before it. By default only non-finite values count.
        check: The steps between checks. Each costs one device read.

    Example:
        >>> trainer.recover = onward.Rollback(every="500 steps", spike=3.0)
    """

    def __init__(
        self,
        every: str | Duration = "500 steps",
        times: int = 3,
        *,
        spike: float | None = None,
        check: str | Duration = "10 steps",
    ) -> None:
        self.every, self.check = interval(every, "Rollback's every"), interval(check, "Rollback's check")
        if not isinstance(self.every, Steps) or not isinstance(self.check, Steps):
            raise UsageError("Rollback's every and check must be numbers of steps, such as '500 steps'")
        self.times = whole_number("Rollback's times", times)
        self.spike = None if spike is None else number_between("Rollback's spike", spike, 1, math.inf)

    def __repr__(self) -> str:
        return f"Rollback(every={self.every}, spike={self.spike}, check={self.check})"


def as_recovery(recover: object) -> Skip | Rollback | None:
    if recover is None or isinstance(recover, Skip | Rollback):
        return recover
    choices: dict[str, Skip | Rollback | None] = {"raise": None, "skip": Skip(), "rollback": Rollback()}
    if not isinstance(recover, str) or recover not in choices:
        raise not_among("recover", recover, "the ways to recover", choices)
    return choices[recover]


class FiniteCheck:
    """Decides before an update whether to leave it out: under fp16's loss scaling, and under `Skip`.

    That costs one read from the device in each step, so other runs check only now and then.

    Attributes:
        scaler: Under fp16.
        skips: Whether a step that is not finite is undone.
        is_on: Whether either is the case.
    """

    def __init__(self, optimizers: Sequence[OptimizerState], runtime: Runtime, *, skips: bool) -> None:
        self._optimizers, self._runtime = optimizers, runtime
        self.scaler, self.skips = runtime.scaler(), skips
        self.is_on = skips or self.scaler is not None

    def unscale(self) -> None:
        if self.scaler is not None:
            self.scaler.scale(torch.zeros((), device=self._runtime.device))  # an idle process has not used it yet
            for state in self._with_gradients():
                self.scaler.unscale_(state.optimizer)

    def first_bad(
        self, rows: Sequence[Row], buffers: SavedBuffers | None, norms: Sequence[Tensor | None]
    ) -> str | None:
        """Names a loss or a buffer that is not finite on some process, or else gives "gradient", or None."""
        checked = [(row.name, row.value) for row in rows if row.step is not None]
        checked += buffers.damage() if buffers else ()
        checked += [("gradient", norm) for norm in norms if norm is not None]
        numbers = read(value for _, value in checked)
        bad = next((name for (name, _), value in zip(checked, numbers, strict=True) if not math.isfinite(value)), None)
        # One process's bad loss is a bad gradient on the others.
        bad = min(filter(None, self._runtime.world.all_gather(bad)), key=lambda name: name == "gradient", default=None)
        if self.scaler is not None and self._with_gradients():
            self.scaler.update()
        return bad

    def _with_gradients(self) -> list[OptimizerState]:
        return [state for state in self._optimizers if any(weight.grad is not None for weight in state.parameters())]


def check_loss_scale(scale: float, step: int) -> None:
    """Refuses a gradient that no scale makes finite. Halving on would skip every update, or round it to nothing."""
    if scale < _LEAST_LOSS_SCALE:
        raise NonFiniteError(
            f"the gradient is not finite at step {step}, although fp16's loss scale has fallen to {scale:.1g}",
            step,
            "look for a NaN in the backward pass, as from the square root of 0, or train in bf16",
        )


class Retreat(NamedTuple):
    """A rollback that the loop is to carry out."""

    to_step: int
    reason: str
    number: int


class Verdict(NamedTuple):
    """Whether to roll back, and whether the step is then to be saved as an anchor."""

    retreat: Retreat | None = None
    is_anchor: bool = False


_GO_ON = Verdict()


class Recovery(Part):
    """Checks between steps that the run is finite, and decides when to roll back.

    Under `Rollback` it acts at fixed steps only. A timed save that comes upon trouble is passed over instead,
    so the course of the run does not depend on when such saves fall.

    Args:
        windows: The open log windows, which hold the losses.
        non_finite: Gives the names of the weights and moments that are not finite.

    Attributes:
        anchor: The step that a rollback returns to.
    """

    def __init__(
        self,
        rule: Skip | Rollback | None,
        windows: Mapping[str, Window],
        non_finite: Callable[[], list[str]],
        world: World,
    ) -> None:
        self._rule, self._windows, self._non_finite, self._world = rule, windows, non_finite, world
        self.rollback = rule if isinstance(rule, Rollback) else None
        self.anchor: int | None = None
        self._skipped: dict[str, int] = {}  # for each objective, the updates skipped in a row
        self._rollbacks = 0
        self._recent = Meters()
        self._reference: dict[str, list[float]] = {}

    def count_skip(self, objective: str, bad: str, step: int) -> None:
        self._skipped[objective] = count = self._skipped.get(objective, 0) + 1
        if self._rule is not None and count > self._rule.times:
            raise NonFiniteError(
                f"{bad} is not finite at step {step}, after {count - 1} skipped updates in a row", step
            )

    def count_update(self, objective: str) -> None:
        self._skipped.pop(objective, None)

    def drain(self) -> None:
        """Reads the values that wait on the device."""
        for window in self._windows.values():
            if self.rollback is not None and self.rollback.spike:
                self._recent.pending += [row for row in window.meters.pending if _is_total(row.name)]
            window.drain()
        self._recent.drain()

    def _bad_loss(self) -> tuple[int, str] | None:
        self.drain()
        bad = min(filter(None, (window.meters.first_bad for window in self._windows.values())), default=None)
        return min(filter(None, self._world.all_gather(bad)), default=None)

    def check(self, clock: Clock, *, logging: bool, scoring: bool) -> Verdict:
        """Says whether to roll back, and raises if the run cannot go on.

        Args:
            clock: After the step.
            logging: The windows are about to be logged.
            scoring: The weights are about to be validated, or the run to end.
        """
        rule = self.rollback
        if rule is None:
            if logging or scoring:
                self.fit_to_save()
            return _GO_ON
        anchoring = rule.every.due(clock)
        judging = anchoring or rule.check.due(clock)
        if not (logging or scoring or judging):
            return _GO_ON
        retreat = None
        if bad := self._bad_loss():
            retreat = self._retreat(rule, f"non-finite {bad[1]} at step {bad[0]}", clock, bad[0])
        elif (anchoring or scoring) and (tensors := self._non_finite()):
            retreat = self._retreat(rule, f"non-finite {tensors[0]}", clock)
        elif judging and rule.spike and (spike := self._spike(rule.spike)):
            retreat = self._retreat(rule, spike, clock)
        if anchoring:
            self.anchor = clock.step
        return Verdict(retreat, anchoring)

    def fit_to_save(self) -> bool:
        bad = self._bad_loss()
        if self.rollback is not None:
            return not bad and not self._non_finite()
        if bad:
            raise NonFiniteError(
                f"{bad[1]} is not finite at step {bad[0]}",
                bad[0],
                "no checkpoint holds that step. Lower the learning rate, or give the Trainer recover='skip' or "
                "recover='rollback'",
            )
        return True

    def _spike(self, factor: float) -> str | None:
        joined = Meters()
        for sums in self._world.all_gather(self._recent.sums):
            joined.merge(sums)
        means, self._recent = joined.means(), Meters()
        for name, mean in means.items():
            if before := self._reference.get(name):
                usual = sum(before) / len(before)
                if mean > usual + (factor - 1) * abs(usual):
                    return f"{name} spiked from {usual:.4g} to {mean:.4g}"
        for name, mean in means.items():
            self._reference[name] = [*self._reference.get(name, []), mean][-_REFERENCE_CHECKS:]
        return None

    def _retreat(self, rule: Rollback, reason: str, clock: Clock, since: int | None = None) -> Retreat:
        if self._rollbacks >= rule.times or self.anchor is None:
            raise NonFiniteError(
                f"{reason} (seen at step {clock.step}), after {self._rollbacks} rollbacks", since or clock.step
            )
        self._rollbacks += 1
        # The anchor's losses may be well above those of the last checks, which would look like a spike.
        self._recent, self._reference = Meters(), {}
        return Retreat(self.anchor, reason, self._rollbacks)

    def state_dict(self) -> dict[str, Any]:
        return {
            "anchor": self.anchor,
            "skipped": self._skipped,
            "rollbacks": self._rollbacks,
            "recent": self._recent.sums,
            "reference": self._reference,
        }

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        self.anchor = state["anchor"] if self.rollback else None
        self._skipped, self._rollbacks = state["skipped"], state["rollbacks"]
        self._reference = state["reference"]

    def merge(self, state: dict[str, Any]) -> None:
        self._recent.merge(state["recent"])


def _is_total(name: str) -> bool:
    return name.partition(PART)[0].rpartition("/")[2] == "loss"
