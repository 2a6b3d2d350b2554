"""Saves and loads named parts, and knows nothing of what is in them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from onward.base.heartbeat import Phase, during
from onward.base.stateful import Part, ResumeInfo
from onward.checkpoints.codec import Placement, decode, encoded
from onward.checkpoints.saver import Cost, Saver, by_name, has_room, non_finite, size_of
from onward.checkpoints.tensor_files import read_part
from onward.compute.compute import Runtime
from onward.compute.distributed.world import World
from onward.compute.dtensor import is_sharded, mesh_of
from onward.runs.checkpoint import Checkpoint
from onward.runs.folder import RunFolder
from onward.runs.layout import MODEL, rank_part
from onward.runs.records import CheckpointInfo


def read_own(saved: Checkpoint, name: str, world: World, place: Placement) -> Any:
    """Reads this process's state of a `per_process` part. On another number of processes, all get that of the first."""
    state = read_part(saved, name, place)
    if world.is_main or saved.about.processes != world.size:
        return state
    return state | read_part(saved, rank_part(world.rank), place)[name]


class TriedPart(Part):
    """A part whose state is the user's to save and to load, and so may not come back."""

    def try_loading(self, read_back: Callable[[Any], Any]) -> None:
        """Refuses a state that could not be loaded. `read_back` gives a value as it would come out of a checkpoint."""
        raise NotImplementedError


class NonFiniteScan(Part):
    """Looks for NaN and infinity in the live state of some parts. Its own state is where those are meant to be."""

    def __init__(self, parts: Mapping[str, Part], world: World) -> None:
        self._parts, self._world = parts, world
        self._allowed: list[str] = []

    def find(self) -> list[str]:
        """Gives the tensors' names, as "part/name", from all processes."""
        _, tensors = encoded({name: part.state_dict() for name, part in self._parts.items()})
        found = non_finite(pair for pair in by_name(tensors, self._parts) if pair[0] not in self._allowed)
        return list(dict.fromkeys(name for names in self._world.all_gather(found) for name in names))

    def allow_present(self) -> None:
        """Allows what a new run begins with, since that is meant, as a mask of -inf is."""
        self._allowed = self.find()

    def allowed_in(self, parts: Collection[str]) -> set[str]:
        """A tensor may stand in several parts, as a buffer does in each average."""
        return {f"{part}/{name.partition('/')[2]}" for part in parts for name in self._allowed}

    def state_dict(self) -> list[str]:
        return self._allowed

    def load_state_dict(self, state: list[str], resume: ResumeInfo) -> None:
        self._allowed = state


@dataclass(frozen=True)
class Placements:
    """Where tensors go when they are read: the model's, those of other parts that hold weights, and all others."""

    model: Placement
    weights: Placement
    others: Placement


def placements_for(model: nn.Module, runtime: Runtime) -> Placements:
    """Weights are read on the host. Any other tensor returns to its device if the run uses that, or to the run's."""
    in_use = {str(each.device) for each in runtime.generators}
    weights = replace(weights_placement(model), passing=runtime.device.type != "cpu")
    # These are copied into the model, so a copy of its own would only double the memory that a start needs.
    large = frozenset(weight.shape for weight in model.parameters() if not is_lazy(weight) and weight.numel() >= 2**16)
    own = replace(weights, copied=large)
    return Placements(own, weights, Placement(lambda name: name if name in in_use else runtime.device, weights.mesh))


def weights_placement(model: nn.Module) -> Placement:
    """A sharded model's process reads only its own rows, also from a checkpoint that is not sharded."""
    shapes = frozenset(each.shape for each in model.parameters() if is_sharded(each) and each.ndim > 1)
    return Placement(mesh=mesh_of(model), mapped=shapes)


class Checkpointer:
    """Saves, loads and rewinds one run's parts.

    Args:
        parts: In the order in which they are stored and loaded. One whose state is None is left out.
        before_commit: Runs in the background first; it puts the logs that the checkpoint counts on the disk.
    """

    def __init__(
        self,
        parts: Mapping[str, Part],
        folder: RunFolder,
        world: World,
        placements: Placements,
        scan: NonFiniteScan,
        before_commit: Callable[[], None],
    ) -> None:
        self._parts, self._folder, self._world, self._scan = parts, folder, world, scan
        self.placements = placements
        self._saver = Saver(folder, world, before_commit)

    def state(self) -> dict[str, Any]:
        """Gives what a checkpoint would hold now."""
        states = {name: state for name, part in self._parts.items() if (state := part.state_dict()) is not None}
        if self._world.is_main:
            return states
        own = {name: part.own(states[name]) for name, part in self._parts.items() if part.per_process}
        # First, so that it refers to no tensor of the other parts, which only the main process writes.
        return {rank_part(self._world.rank): own} | states

    def refuse_unstorable(self) -> None:
        """Refuses state that a checkpoint could not hold, or that could not be loaded from one."""
        encoded(self.state())
        for part in self._parts.values():
            if isinstance(part, TriedPart):
                part.try_loading(self._read_back)

    def _read_back(self, value: Any) -> Any:
        trees, tensors = encoded({"": value})
        return decode(trees[""], lambda file, name: tensors[file][name], self.placements.weights)

    def reserve(self, frozen: Collection[str]) -> None:
        """Makes room in the buffer for the weights and moments, ahead of the next save."""
        large = {name: part for name, part in self._parts.items() if part.holds_weights and not part.derived}
        with during(Phase.SAVING):
            states = {name: state for name, part in large.items() if (state := part.state_dict()) is not None}
            self._saver.reserve(states, frozen)

    def save(self, step: int, about: CheckpointInfo, frozen: Collection[str] = ()) -> None:
        """Copies the state, and writes it in the background. Of `frozen` tensors, only what has changed is written.

        Step 0 is waited for, so that a folder with logged steps and no checkpoint is never a new run. It needs no
        copy then, and only a step shows how much memory is left for one.
        """
        states = self.state()
        scanned = [name for name, part in self._parts.items() if part.holds_weights and name in states]
        allowed = self._scan.allowed_in(scanned)
        self._saver.save(step, states, about, scan=scanned, allow=allowed, frozen=frozen, directly=step == 0)
        if step == 0:
            self.wait()

    def cost(self) -> Cost | None:
        """Gives what the last save has cost, or None while it is being written."""
        return None if self._saver.is_busy else self._saver.cost

    def has_room_for_snapshot(self) -> bool:
        """Tells whether all processes can spare the memory for a copy of their state."""
        self._saver.wait()
        return has_room(self._world, size_of(encoded(self.state())[1]))

    def snapshot(self, about: CheckpointInfo) -> Checkpoint:
        """Copies the state into a checkpoint in memory, which is no part of the run's."""
        folder = RunFolder()
        with closing(Saver(folder, self._world, lambda: None)) as saver:
            saver.save(about.clock.step, self.state(), about)
            saver.wait()
        return folder.checkpoints.open(about.clock.step)

    def read(self, saved: Checkpoint, name: str) -> Any:
        """Reads this process's state of one part."""
        part = self._parts[name]
        place = self.placements.weights if part.holds_weights else self.placements.others
        place = self.placements.model if name == MODEL else place
        return read_own(saved, name, self._world, place) if part.per_process else read_part(saved, name, place)

    def load(self, saved: Checkpoint, resume: ResumeInfo) -> None:
        """Loads one part at a time, so that no more than one is in memory twice."""
        for name, part in self._parts.items():
            if name in saved.trees and not part.derived:
                self._load(saved, name, part, resume)

    def _load(self, saved: Checkpoint, name: str, part: Part, resume: ResumeInfo) -> None:
        state = self.read(saved, name)
        part.load_state_dict(state, resume)
        if not part.per_process or not (resume.same_processes or self._world.is_main):
            return
        part.merge(state)
        if not resume.same_processes:
            for rank in range(1, saved.about.processes):
                part.merge(read_part(saved, rank_part(rank), self.placements.others)[name])

    def rewind(self, step: int, *, prefer: Mapping[str, str]) -> None:
        """Returns the parts that rewind to `step`. `prefer` names for some another part to take, if it is stored."""
        self._saver.free_buffer()  # its room is needed for what is read
        saved = self._folder.checkpoints.open(step)
        for name, part in self._parts.items():
            if part.rewinds:
                stored = prefer[name] if prefer.get(name) in saved.trees else name
                part.rewind(self.read(saved, stored) if stored in saved.trees else None)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        self._saver.poll()

    def wait(self) -> None:
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()
