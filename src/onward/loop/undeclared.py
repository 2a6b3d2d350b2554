"""Names a trainer's roots for the state that nobody has declared, and gives that state to a checkpoint's scoring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.base.clock import Clock
from onward.base.nested import is_stateful
from onward.checkpoints.checkpointer import read_own
from onward.checkpoints.codec import Placement
from onward.compute.distributed.world import current_world
from onward.compute.dtensor import mesh_of
from onward.core.core import Core
from onward.core.rereading import RereadingFeeder
from onward.core.undeclared import UNDECLARED, UndeclaredState, from_stored, with_optimizers
from onward.data.reader import Reader
from onward.data.source import parts_of
from onward.evaluation.validator import Validated, Validation, Validator
from onward.loop.experiment import Experiment
from onward.loop.hook import BuiltinHook, Hooks, offered
from onward.objects.baseline import Scope
from onward.objects.changes import Tracker, leave_trail, trail_of
from onward.objects.user_code import UserCode
from onward.objects.watched import WHOLE, Container, Root, Watched
from onward.runs.checkpoint import Checkpoint
from onward.runs.layout import LOOP


def scope_of(experiment: Experiment, readers: Sequence[Reader] = ()) -> Scope:
    """Says where the search for undeclared state begins, and what it leaves out because it is saved otherwise."""
    objectives, hooks = experiment.objectives, experiment.hooks
    code = UserCode([*(objective.review for objective in objectives.values()), *hooks])
    scoring: list[tuple[str, Any]] = [
        (f"{name}.review".lstrip("."), objective.review) for name, objective in objectives.items()
    ]
    declared: list[Any] = [review for _, review in scoring if is_stateful(review)]
    scoring += [("validate.review", validate.review) for validate in experiment.validations]
    others: list[tuple[str, Any]] = [
        (f"hooks.{hook.name}", hook) for hook in hooks if not isinstance(hook, BuiltinHook)
    ]
    others += chain(*offered(hooks, "_user_objects"))
    declared += [value for _, value in others]
    declared += [part for reader in readers for part in _saved_parts(reader)]
    closed: list[tuple[str, Any]] = [("trainer", experiment)]
    optimizers: dict[str, Optimizer] = {}
    for name, objective in objectives.items():
        closed.append((f"{name}.weights", objective.weights))
        optimizers |= {f"{name}.optimizer.{key}": optimizer for key, optimizer in objective.optimizers.items()}
        closed += [(f"{name}.scheduler {number}", it) for number, it in enumerate(_schedulers(objective.schedule))]
    annealed = list(_annealed(experiment))
    closed += [(f"annealed {number}", value) for number, (_, _, value) in enumerate(annealed) if value is not None]
    scope = Scope(
        experiment.model,
        code,
        scoring,
        others,
        [(f"data.{reader.name}", reader.source.data) for reader in readers],
        declared,
        closed,
        [*((holder, name) for holder, name, _ in annealed), *chain(*offered(hooks, "_driven"))],
    )
    return with_optimizers(scope, optimizers)


def _saved_parts(reader: Reader) -> Iterable[Any]:
    return () if reader.source.repeatable else filter(is_stateful, parts_of(reader.source.data, into_mixes=False))


def _schedulers(schedule: Any) -> Iterator[Any]:
    if isinstance(schedule, Mapping):
        for inner in schedule.values():
            yield from _schedulers(inner)
    elif isinstance(scheduler := getattr(schedule, "scheduler", schedule), LRScheduler) or is_stateful(scheduler):
        yield scheduler
        for inner in getattr(scheduler, "_schedulers", ()):
            yield from _schedulers(inner)


def _annealed(experiment: Experiment) -> Iterator[tuple[Any, str, Any]]:
    """Yields the last attribute on the way to each annealed value of the model, and what is written in place."""
    for hook in experiment.hooks:
        target = getattr(hook, "target", "") if isinstance(hook, BuiltinHook) else ""
        if isinstance(target, str) and target.startswith("model."):
            holder: Any = experiment.model
            with suppress(AttributeError):
                for name in target.split(".")[1:]:
                    value = getattr(holder, name)
                    if isinstance(value, int | float | Tensor | tuple | list | dict):
                        yield holder, name, value if isinstance(value, Tensor | list | dict) else None
                        break
                    holder = value


def track(
    experiment: Experiment, core: Core, feeder: RereadingFeeder, validator: "UndoingValidator"
) -> UndeclaredState:
    """Begins to watch the user's objects, which no checkpoint has touched yet."""
    scope = scope_of(experiment, [*feeder.stream.readers, *validator.readers()])
    undeclared = UndeclaredState(scope, core.world.rank, core.run.lost, core.logger.warn, trail_of(experiment))
    feeder.follow(undeclared)
    validator.undeclared = undeclared
    leave_trail(experiment, trail := undeclared.trail())
    core.run.closing.callback(trail.end)
    return undeclared


def restore_undeclared(core: Core, hooks: Hooks, *, started: bool = True) -> None:
    """Undoes what the hooks' starts have done again. An adapter may then load what its earlier versions stored."""
    core.undeclared.restore(started=started)
    for load_earlier in offered(hooks.all, "_load_earlier_state"):
        load_earlier()


class UndoingValidator(Validator):
    """Leaves nothing in the user's objects of a validation that is cut short, since a resumed run does it again."""

    undeclared: UndeclaredState

    def validate(self, due: list[Validation], clock: Clock, *, ranks: bool) -> Validated:
        with self.undeclared.undone_on_failure():
            return super().validate(due, clock, ranks=ranks)


@contextmanager
def undeclared_at(experiment: Experiment, saved: Checkpoint, *, for_good: bool) -> Iterator[None]:
    """Gives the model its undeclared state of a checkpoint, and the reviews their numbers and tensors."""
    stored, trail = _stored_in(saved, experiment.model), trail_of(experiment)
    if stored is None and not any(watched.place.root <= Root.SCORING for watched, _, _ in trail.changes()):
        yield
        return
    tracker, changes = Tracker(scope_of(experiment), trail, (Root.MODEL, Root.SCORING)), from_stored(stored)
    slots = [
        (tracker.watched[key], slot) for key, slot in {*changes.slots(), *tracker.inherited} if key in tracker.watched
    ]
    chosen = {(watched, slot): watched.get(slot) for watched, slot in slots if _bears_on_outputs(watched, slot)}
    tracker.return_to(changes, wanted=lambda watched, slot: (watched, slot) in chosen, in_place=False)
    lengths = {watched: len(watched.value) for watched, slot in chosen if _is_whole_list(watched, slot)}
    try:
        yield
    finally:
        for (watched, slot), value in () if for_good else chosen.items():
            collected = watched.value[lengths[watched] :] if watched in lengths else None  # such as a test's outputs
            watched.put({slot: value + collected if collected else value})


def _stored_in(saved: Checkpoint, model: nn.Module) -> Mapping[str, Any] | None:
    world = current_world()
    if UNDECLARED not in saved.loop_parts and world.is_main:
        return None
    device = next((parameter.device for parameter in model.parameters()), "cpu")
    stored = read_own(saved, LOOP, world, Placement(lambda _: device, mesh_of(model))).get(UNDECLARED)
    return stored if stored and (stored["rank"] == world.rank or saved.about.processes != world.size) else None


def _is_whole_list(watched: Watched, slot: Any) -> bool:
    return slot is WHOLE and isinstance(watched.value, list)


def _bears_on_outputs(watched: Watched, slot: Any) -> bool:
    """Tells whether a score may depend on this value. A list or a dict that a review fills is taken for a record."""
    place = watched.place
    is_record = isinstance(watched, Container) and slot is WHOLE and not isinstance(place.holder, nn.Module)
    return place.root is Root.MODEL or not is_record
