"""Proves that a trainer which a recipe has built anew has the model that the run has trained."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onward.base.clock import Clock
from onward.base.errors import StoreError, UsageError, listed
from onward.base.review import ReviewFunction
from onward.base.seeding import preserved_randomness
from onward.checkpoints.find import Found
from onward.compute.compute import Runtime, activated
from onward.core.environment import conditions
from onward.core.identity import Identity, is_edited, other_data, other_modules, structure_of
from onward.data.feed import Feed, is_builder, named_feeds, training_feeds
from onward.data.fingerprint import contents, fingerprint
from onward.loop.experiment import plan_for
from onward.loop.load import at_checkpoint
from onward.loop.readings import can_be_read_aside, read_at_rest
from onward.loop.trainer import Trainer
from onward.runs.checkpoint import Checkpoint
from onward.runs.compare import Likeness, compare_readings, repeats_itself
from onward.runs.events import Started
from onward.runs.records import Reading, RunInfo, Witness
from onward.runs.stored_run import StoredRun


class OtherModelError(UsageError):
    """The recipe no longer builds what the run was trained and tested with."""

    def __init__(self, run: str, differences: list[str]) -> None:
        super().__init__(
            f"the recipe no longer builds the run in {run}: {listed(differences, 4, '; ')}. Put back the code or the "
            "data of that run, or pass --accept-changes (accept_changes=True) to use its weights all the same"
        )


@dataclass
class RebuiltProof:
    """Holds a rebuilt trainer against a run's records, by what it computes where it can, and else by its structure.

    Args:
        overridden: The user has changed settings, and so means whatever follows from those.
        scores: The loss and the test data matter too, and not only the model's outputs.
    """

    run: StoredRun
    info: RunInfo
    trainer: Trainer
    overridden: bool = False
    scores: bool = False

    def require(self, step: int) -> None:
        """Refuses a trainer that differs. `step` is that of the checkpoint which is to be used."""
        self._edited = is_edited(self.info)
        if self.overridden and not self._edited:
            return
        with preserved_randomness():
            differences = self._by_numbers(*witnessed) if (witnessed := self._witness(step)) else None
        modules = [change.text for change in other_modules(self.info.structure, structure_of(self.trainer.model))]
        if differences or (differences is None and modules and not self.overridden):
            raise OtherModelError(self.run.name, modules + (differences or []))

    def _witness(self, step: int) -> tuple[Checkpoint, Witness] | None:
        """Finds a witness from since the last accepted change: the newest for scores, or else that of `step`."""
        starts = [event for event in self.run.events() if isinstance(event, Started)]
        since = max((start.step for start in starts if start.changes), default=0)
        kept = [kept for kept in reversed(self.run.checkpoints.steps()) if kept >= since]
        for candidate in kept if self.scores else sorted(kept, key=lambda other: other != step):
            with suppress(StoreError):  # damaged, or just deleted by the trainer
                saved = self.run.checkpoints.open(candidate)
                if witness := next((witness for witness in self.run.witnesses(saved) if witness.at_rest), None):
                    return saved, witness
        return None

    def _by_numbers(self, saved: Checkpoint, witness: Witness) -> list[str] | None:
        """Gives the differences, which may be none; or None if no data at hand can tell."""
        for split, feed, reviews in self._sets():
            tested = self.scores and not self.overridden and split.partition("/")[0] == "test"
            now = Identity({}, {split: fingerprint(feed.data)}, {split: contents(feed.data)})
            if changes := other_data(self.info, now, may_round=True)[0]:
                if tested:
                    return [change.text for change in changes]
            elif (noted := witness.at_rest.get(split)) is not None:
                differences = self._compare(saved, witness, noted, partial(self._read, split, feed, reviews), split)
                if differences is not None:
                    return differences
        return None

    def _compare(
        self, saved: Checkpoint, witness: Witness, noted: Reading, read: Callable[..., Reading | None], split: str
    ) -> list[str] | None:
        """Takes a noted reading again. Gives the differences, which may be none; or None if it cannot tell."""
        if not self.scores and "output norm" in noted.values:
            noted = replace(noted, values={"output norm": noted.values["output norm"]})
        model, compute = self.trainer.model, replace(self.trainer.compute, compile=False, capture=False, shard=False)
        if not self.scores:  # it stays where the recipe has put it
            compute = replace(compute, device="cpu" if all(weight.is_cpu for weight in model.parameters()) else None)
        with (
            at_checkpoint(self.trainer, Found(saved, False, self.info), False) as clock,
            activated(compute, model) as runtime,
        ):
            if (found := read(runtime, clock)) is None:
                return None
            likeness, text = compare_readings(noted, found, witness.conditions, conditions(runtime, model))
            if likeness in (Likeness.SAME, Likeness.ROUNDING):
                return []
            # Other batches may follow from the user's flags, or from an epoch that the data was told of in the run.
            excused = found.batches != noted.batches and (self.overridden or not self._edited)
            if likeness is Likeness.INCOMPARABLE or excused or not repeats_itself(noted, found, read(runtime, clock)):
                return None
        return [f"at step {saved.step}, a batch of the {split} data {text}"]

    def _read(
        self, split: str, feed: Feed, reviews: list[ReviewFunction], runtime: Runtime, clock: Clock
    ) -> Reading | None:
        runtime.bring(reviews, [])
        return read_at_rest(self.trainer.model, reviews, split, feed, runtime, self.info.seed, clock)

    def _sets(self) -> Iterator[tuple[str, Feed, list[ReviewFunction]]]:
        """Yields the data that is at hand. It builds data only to be tested, or where the code has been edited."""
        trainer = self.trainer
        usual = [objective.review for objective in trainer.objectives.values()]
        plans = [(plan, "val") for plan in trainer.validations]
        if trainer.test is not None:
            plans.insert(0 if self.scores else len(plans), (plan_for(trainer, trainer.test), "test"))
        for plan, single in plans:
            for name, feed in self._built(plan.data, partial(named_feeds, single=single), self.scores).items():
                split = f"test/{name}" if single == "test" != name else name
                yield split, feed, usual if plan.review is None else [plan.review]
        automatic = [objective.review for objective in trainer.objectives.values() if not objective.manual]
        for split, feed in self._built(trainer.data, training_feeds, needed=False).items():
            if can_be_read_aside(feed):
                yield split, feed, automatic

    def _built(self, data: Any, build: Callable[[Any], dict[str, Feed]], needed: bool) -> dict[str, Feed]:
        if _is_lazy(data) and not (needed or self._edited):
            return {}
        try:
            return build(data)
        except Exception:  # the data need not be on the machine where the model is used
            return {}


def _is_lazy(data: Any) -> bool:
    if isinstance(data, Mapping):
        return any(map(_is_lazy, data.values()))
    return is_builder(data.data if isinstance(data, Feed) else data)
