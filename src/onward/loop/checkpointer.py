"""What a run puts into a checkpoint, and takes out of one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from onward.compute.distributed.world import World
from onward.compute.dtensor import local, mesh_of
from onward.compute.weights import copy_of_weights, load_into, strip_compile_prefix, weights_of
from onward.core.clock import Clock
from onward.core.durations import Duration
from onward.loop.parts import TrainingFlags
from onward.store.checkpoint_store import AnyCheckpoint
from onward.store.codec import Placement, encoded
from onward.store.saver import Saver, by_name, non_finite, own_part
from onward.store.weights import AVERAGE, weights_in

if TYPE_CHECKING:
    from onward.loop.loop import Run


def clock_of(saved: AnyCheckpoint, horizon: Duration | None) -> Clock:
    return Clock(**saved.about["clock"], horizon=horizon)


def own_states(saved: AnyCheckpoint, world: World, place: Placement) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's state of the loop and of users' hooks. On another number of processes, all get rank 0's."""
    if world.is_main or saved.about["processes"] != world.size:
        return saved.read("loop", place), {}
    own = saved.read(own_part(world.rank), place)
    return own["loop"], own["hooks"]


class State:
    """Saves and restores a run.

    Attributes:
        saved: Whether the newest checkpoint holds the run as it stands.
        complete: Whether that checkpoint's averages are also ready to be scored.
        scored: The weights that this step's validation saw, if a hook has changed them since.
        staging: For weights and moments, which are copied into tensors that are on their devices already.
        placement: For all other state.
        settings: Stored with each checkpoint, to tell on resuming which of its values are overruled.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.saver = Saver(run.folder.checkpoints, run.world, run.logger.sync)
        self.saved = self.complete = False
        self.scored: dict[str, Any] | None = None
        self.staging = Placement(mesh=mesh_of(run.model))
        self.placement = Placement(self._place, self.staging.mesh)
        self.switches = TrainingFlags(run.model)
        self.settings: dict[str, Any] = {}
        self._non_finite_from_start: list[str] = []

    def _weights_and_optimizers(self) -> dict[str, Any]:
        model = self._run.model
        optimizers = {updater.label: updater.state_dict(model) for updater in self._run.updaters}
        return {"model": weights_of(model), "optimizers": optimizers}

    def parts(self, *, scored: bool = False) -> dict[str, Any]:
        run = self._run
        parts = self._weights_and_optimizers()
        if self.scored is not None:
            parts["scored"] = self.scored
        for hook in run.hooks.averages:
            if (weights := hook.weights(run.trainer, scored=scored)) is not None:
                parts[AVERAGE + hook.name] = self._as_scored(weights, parts["model"])
        parts["hooks"] = run.hooks.state_dict()
        parts["loop"] = {
            "settled": run.settled,
            "reason": run.reason,
            "stream": run.stream.state_dict(),
            "windows": {split: window.state_dict() for split, window in run.windows.items()},
            "objectives": {learner.name: learner.state_dict() for learner in run.learners},
            "validator": run.validator.state_dict(),
            "recovery": run.recovery.state_dict(),
            "switches": self.switches.state_dict(),
            "settings": self.settings,
            "non_finite_from_start": self._non_finite_from_start,
        }
        if run.world.is_main:
            return parts
        # First, so that it refers to no tensor of the other parts, which only the main process writes.
        own = {"loop": parts["loop"], "hooks": run.hooks.state_dict(only_users=True)}
        return {own_part(run.world.rank): own} | parts

    def _as_scored(self, average: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
        """What an average takes from the live model is taken from before a hook changed that."""
        if self.scored is None:
            return average
        tensors = {key: each for key, each in average.items() if isinstance(each, Tensor)}
        taken = [key for key, each in tensors.items() if local(each).data_ptr() == local(live[key]).data_ptr()]
        return average | {key: self.scored[key] for key in taken}

    def after_first_step(self) -> None:
        """Some state exists only now: it is refused if it cannot be stored, and given its room in the buffer."""
        run = self._run
        carry = {each.name or "state": each.reviewer.carry for each in run.learners}
        encoded({"carry": carry, "output": {split: window.outputs for split, window in run.windows.items()}})
        self.saver.reserve(self._weights_and_optimizers())

    def non_finite(self) -> list[str]:
        named = by_name(encoded(self._weights_and_optimizers())[1], ("model", "optimizers"))
        found = non_finite(pair for pair in named if pair[0] not in self._non_finite_from_start)
        return list(dict.fromkeys(name for names in self._run.world.all_gather(found) for name in names))

    def begin(self) -> None:
        """Before a new run writes anything: refuses state that cannot be stored, and notes masks of -inf."""
        encoded(self.parts())
        self._non_finite_from_start = self.non_finite()

    def commit(self, *, permanent: bool = False, scored: bool = False) -> None:
        """`scored` says that its averages may be scored or shipped, and are worth their finishing touches."""
        run = self._run
        if not run.recovery.fit_to_save():
            return
        run.timer.lap("other")
        clock, ranking, monitor = run.clock, run.validator.ranking, run.validator.monitor
        parts = self.parts(scored=scored)
        anchors = [] if run.recovery.anchor is None else [run.recovery.anchor]
        about = {
            "clock": {name: getattr(clock, name) for name in Clock.__slots__ if name != "horizon"},
            "seconds": run.timer.seconds(),
            "processes": run.world.size,
            "metrics_bytes": run.logger.size,
            "best": ranking.best and asdict(ranking.best),
            "monitored_average": monitor and monitor.average,
            "needs": [entry.step for entry in ranking.top] + anchors,
            "permanent": permanent or clock.step == 0 or run.trainer.keep.all,
        }
        scan = [part for part in parts if part not in ("hooks", "loop", own_part(run.world.rank))]
        names = [name.partition("/")[2] for name in self._non_finite_from_start]
        allow = {f"{part}/{name}" for part in scan for name in names}
        self.saver.save(clock.step, parts, about, scan=scan, allow=allow)
        if clock.step == 0:
            self.saver.wait()  # so that a folder with logged steps and no checkpoint is never a new run
        self.saved, self.complete = True, scored or not run.hooks.averages
        run.timer.lap("saving")

    def _place(self, device: str) -> torch.device | str:
        """A tensor returns to its device if the run still uses that one, or else to the run's own."""
        run = self._run
        return device if device in {str(each.device) for each in run.runtime.generators} else run.runtime.device

    def restore(self, saved: AnyCheckpoint, loop: dict[str, Any], changed: Mapping[str, Any], *, live: bool) -> None:
        """All but the hooks.

        Args:
            saved: The checkpoint.
            loop: This process's state of the loop, from `own_states`.
            changed: The old values of the settings that the user has overruled.
            live: The model and the optimizers are those of that checkpoint, as the user has left them since.
        """
        run, same_processes = self._run, saved.about["processes"] == self._run.world.size
        if not live:
            load_into(run.model, saved.read("model", self.staging))
        optimizers = saved.read("optimizers", self.staging)
        for updater in run.updaters:
            if live:
                updater.rates.factor = optimizers.get(updater.label, {}).get("factor", 1.0)
            elif updater.label in optimizers:
                updater.load_state_dict(optimizers.pop(updater.label), run.model, changed)
        run.clock = clock_of(saved, run.clock.horizon)
        run.settled, run.reason = loop["settled"], loop["reason"]
        if any(name.startswith("hooks.") for name in changed):
            run.reason = None  # the rule that stopped it may be gone or laxer
        run.stream.load_state_dict(loop["stream"], changed, same_processes=same_processes, live=live)
        for reader in run.stream.readers:  # the place is one among the samples
            old, new = changed.get(f"{reader.name}.batch_size"), self.settings.get(f"{reader.name}.batch_size")
            if isinstance(old, int) and isinstance(new, int):
                reader.position.batch = reader.position.batch * old // new
        for learner in run.learners:
            if learner.name in loop["objectives"]:
                learner.load_state_dict(loop["objectives"][learner.name])
                learner.reviewer.carry = learner.reviewer.carry if same_processes else None
        self._restore_sums(saved, loop, same_processes)
        run.validator.load_state_dict(loop["validator"])
        metric = run.validator.monitor.metric if run.validator.monitor else ""
        weights = [metric.removesuffix("loss") + "weights"] * metric.endswith("loss")
        if {"validate.monitor", "validate.mode", *weights} & changed.keys():  # the old scores measured something else
            run.validator.ranking.clear()
        run.recovery.load_state_dict(loop["recovery"])
        self._non_finite_from_start = loop["non_finite_from_start"]
        self.scored = saved.read("scored", self.staging) if "scored" in saved.trees else None
        self.saved, self.complete = True, not run.hooks.averages and not changed

    def edited_since(self, saved: AnyCheckpoint) -> bool:
        stored = saved.read("model", self.staging)
        own = {
            strip_compile_prefix(name): each
            for name, each in self._run.model.named_parameters()
            if strip_compile_prefix(name) in stored
        }
        return not self._same(own, stored)

    def _same(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
        """Whether each tensor of the first has its like in the second, on every process."""
        pairs = [(value, second.get(key)) for key, value in first.items() if isinstance(value, Tensor)]
        same = all(isinstance(b, Tensor) and torch.equal(local(a), local(b).to(local(a).device)) for a, b in pairs)
        return all(self._run.world.all_gather(same))

    def _restore_sums(self, saved: AnyCheckpoint, loop: dict[str, Any], same_processes: bool) -> None:
        """The open log windows. On another number of processes, the main process takes over the sums of all."""
        run = self._run
        sums = [loop] if same_processes or run.world.is_main else []
        if not same_processes and run.world.is_main:
            sums += [self.read(saved, own_part(rank))["loop"] for rank in range(1, saved.about["processes"])]
        for split, state in loop["windows"].items():
            run.windows[split].go_on_from(state)
        for each in sums:
            run.recovery.merge(each["recovery"])
            for split, state in each["windows"].items():
                run.windows[split].merge(state)

    def read(self, saved: AnyCheckpoint, part: str) -> Any:
        return saved.read(part, self.placement)

    def rewind(self, step: int, *, as_scored: bool = False) -> None:
        """Returns the weights, buffers, optimizer state and averages to `step`. All else goes on."""
        run = self._run
        self.saver.wait()
        saved = run.folder.checkpoints.open(step)
        load_into(run.model, weights_in(saved, False, scored=as_scored, place=self.staging))
        optimizers = saved.read("optimizers", self.staging)
        for updater in self._run.updaters:
            if updater.label in optimizers:
                updater.rewind(optimizers.pop(updater.label), run.model)
        run.hooks.load_state_dict(self.read(saved, "hooks"), rewinding=True)
        ranking = run.validator.ranking
        ranking.top = [entry for entry in ranking.top if entry.step != run.clock.step]

    def forget_damaged(self, steps: Collection[int]) -> None:
        """The run goes on without them, rather than fail when it comes to need one."""
        run = self._run
        run.validator.ranking.top = [entry for entry in run.validator.ranking.top if entry.step not in steps]
        if run.recovery.anchor in steps:
            run.recovery.anchor = None

    def guard_scored_weights(self) -> None:
        self.scored = copy_of_weights(self._run.model)

    def drop_scored_weights_if_unchanged(self) -> None:
        if self._same(self.scored or {}, weights_of(self._run.model)):
            self.scored = None
