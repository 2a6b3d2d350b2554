"""What `run.log` gathers: the window of training values, the lines of other splits, and the best scores."""

import math
from collections.abc import Mapping
from typing import Any

from onward.base.clock import Clock
from onward.base.errors import UsageError, not_among
from onward.base.ranking import Best, Ranking, direction
from onward.base.stateful import Group, Part, ResumeInfo
from onward.metrics.window import Scores, Window
from onward.runs.records import EVENT, TESTED_STEP, Outcome, is_training

Line = tuple[str, Scores]

_RESERVED = frozenset({"step", "epoch", EVENT, TESTED_STEP})


def check_line(split: object, values: Mapping[str, Any]) -> None:
    if type(split) is not str or not split or split == EVENT:
        raise UsageError(f'run.log takes the name of a split, such as "val", and values by keyword; not {split!r}')
    if not _RESERVED.isdisjoint(values):
        raise UsageError(f"run.log cannot take {min(_RESERVED.intersection(values))!r}, which onward logs itself")


def line_of(split: str, values: Mapping[str, Any]) -> Line:
    window = Window()
    for name, value in values.items():
        window.add(name, value, 1)
    return split, window.summary()


class Monitor:
    """The score that ranks the checkpoints. Without a split in its name, it is that of any but training and test."""

    def __init__(self, name: str | None, mode: str | None) -> None:
        if not isinstance(name, str | None):
            raise UsageError(f'monitor must name a logged value, such as "accuracy" or "val/loss", not {name!r}')
        if mode not in (None, "min", "max"):
            raise not_among("mode", mode, "the modes", ("min", "max"))
        self.name, self.is_given = name or "loss", name is not None
        self.mode = mode or direction(self.name)

    def score_in(self, split: str, values: Mapping[str, float]) -> float | None:
        if self.name.startswith(f"{split}/"):
            return values.get(self.name.removeprefix(f"{split}/"))
        return None if is_training(split) or split.partition("/")[0] == "test" else values.get(self.name)


class Logbook(Part):
    """Holds lines until they can be written, and a score until its checkpoint can be made.

    Attributes:
        waiting: The lines whose step is not known yet, or which may have to be dropped.
        score: The best monitored one since the last place at which the run could be saved.
        tested: The last step that has had lines of the split "test", and their values.
        parts: Under the names by which a stored run is read.
    """

    def __init__(self, monitor: Monitor, keep: int) -> None:
        self.monitor, self.ranking = monitor, Ranking(monitor.mode, keep)
        self.waiting: list[Line] = []
        self.score: float | None = None
        self.tested: tuple[int, dict[str, float]] = 0, {}
        self._split: str | None = None  # the first that has had the score; others' are no match for its
        self.parts: dict[str, Part] = {"validator": Group({"ranking": self})}

    def takes_score(self, line: Line) -> bool:
        """Tells whether the line has a score that is now the one to rank."""
        split, (values, _) = line
        if (score := self.monitor.score_in(split, values)) is None or self._split not in (None, split):
            return False
        self._split = split
        if self.score is not None and math.isfinite(self.score) and not self.ranking.better(score, self.score):
            return False
        self.score = score
        return True

    def note_test(self, step: int, values: Mapping[str, float]) -> None:
        self.tested = step, (self.tested[1] if self.tested[0] == step else {}) | dict(values)

    def outcome(self, clock: Clock) -> Outcome:
        """Counts what was logged after the last checkpoint too, which a higher limit drops."""
        best, (tested_at, values) = self.ranking.best, self.tested
        if self.score is not None and self.ranking.place(self.score) == 0:
            best = Best(clock.step, clock.epoch, self.score)
        test = {name: value if math.isfinite(value) else None for name, value in values.items()}
        return Outcome(clock.step, clock.epoch, best, test if test and tested_at == clock.step else None, [])

    @property
    def is_among_best(self) -> bool:
        return self.score is not None and self.ranking.place(self.score) is not None

    @property
    def has_scored(self) -> bool:
        return self._split is not None

    def state_dict(self) -> dict[str, Any]:
        return self.ranking.state_dict() | {"split": self._split, "tested": self.tested}

    def load_state_dict(self, state: dict[str, Any], resume: ResumeInfo) -> None:
        self.ranking.load_state_dict(state)
        self._split, self.tested, self.score = state["split"], state["tested"], None
        if not {"validate.monitor", "validate.mode"}.isdisjoint(resume.changed):  # the old scores are of another kind
            self.ranking.clear()
            self._split = None
