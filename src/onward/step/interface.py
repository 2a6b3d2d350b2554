"""What a training step is given, what it returns, and where others look on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onward.base.clock import Clock
from onward.base.review import Review
from onward.data.reader import MicroBatch
from onward.metrics.window import Window
from onward.step.losses import Term
from onward.step.objective import Objective


@dataclass(slots=True)
class StepInput:
    """What a step learns from.

    Attributes:
        microbatches: This process's.
        rounds: The most micro-batches that any process has.
        clock: Before the step.
        split: The name of the training set.
        window: Takes the values to log.
        measure: Whether to take gradient norms even without clipping.
    """

    microbatches: list[MicroBatch]
    rounds: int
    clock: Clock
    split: str
    window: Window
    measure: bool = False


@dataclass(slots=True)
class StepResult:
    """What came of a step.

    Attributes:
        updated: Whether the weights were changed.
        skipped: What was not finite, if the step was undone for that.
        loss_scale: The new scale, if the gradients overflowed in fp16.
        memory_limits: Each number of samples that the batches were cut to when memory ran out.
    """

    updated: bool = False
    skipped: str | None = None
    loss_scale: float | None = None
    memory_limits: tuple[int, ...] = ()


@dataclass
class StepCallbacks:
    """Where others look on. The lists may grow while the run goes on.

    Attributes:
        may_keep_gradients: Whether any of the user's code runs while the parameters have gradients.
    """

    after_forward: list[Callable[[Review, MicroBatch, list[Term]], None]] = field(default_factory=list)
    after_batch: list[Callable[[Any, Review, str], None]] = field(default_factory=list)
    before_update: list[Callable[[Objective], None]] = field(default_factory=list)
    may_keep_gradients: bool = False
