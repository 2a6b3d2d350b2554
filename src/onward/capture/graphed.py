"""Runs a function eagerly or as a graph, with the same result.

For each shape of its inputs, the first call is a warm-up. The second is watched for what a graph would freeze. The
third is probed, captured and compared with an eager call. Later calls are replays, for as long as nothing changes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.base.nested import map_tensors
from onward.base.review import Context
from onward.base.seeding import remember_randomness
from onward.capture.guard import Guard
from onward.capture.probe import Probe
from onward.capture.source import at_line_of
from onward.capture.tensors import Backup, Digest, Unfit, fits_graph, layout_of, with_tensors
from onward.capture.watch import Supplied, Watch, doing
from onward.compute.graphs import Graphs, Replay

MOST_GRAPHS = 8
FIRST_CHECK, RAREST_CHECK = 200, 10_000  # replays before a graph is compared again; the interval doubles
_MOST_SHAPES = 1024  # that are counted, in the hope that they return
_WORTH_CAPTURING = 30  # calls without a change; after fewer, the warm-up doubles


@dataclass(frozen=True)
class Target:
    """What is to be captured.

    Attributes:
        function: Called as `function(inputs, context)`. All its effects are to be on tensors.
        roots: Gives, by name, the objects that it depends on.
        buffers: Gives tensors that it may write unseen, through kernels that are not torch's.
        parameters: Gives the tensors that its backward pass may reach.
        is_exact: Tells whether its kernels are deterministic, which is known only once they have run.
    """

    function: Callable[[Any, Context], Any]
    roots: Callable[[], Mapping[str, object]]
    buffers: Callable[[], Iterable[Tensor]] = tuple
    parameters: Callable[[], Iterable[Tensor]] = tuple
    is_exact: Callable[[], bool] = lambda: True


class _Call(NamedTuple):
    """One call of the function. `tensors` are those of the inputs, followed by those of the draws."""

    inputs: Any
    context: Context
    tensors: list[Tensor]
    draw_sizes: Sequence[int] = ()

    def copied(self) -> "_Call":
        return self._replace(tensors=[tensor.clone() for tensor in self.tensors])


class _Graph(NamedTuple):
    replay: Replay
    inputs: list[Tensor]
    result: Any
    written: list[Tensor]
    used: object  # keeps the memory that it reads from being freed

    def run(self, call: _Call) -> Any:
        if self.inputs:
            torch._foreach_copy_(self.inputs, call.tensors)
        self.replay()
        return self.result


@dataclass
class _Shape:
    warm_ups: int = 0
    watch: Watch | None = None
    graph: _Graph | None = None
    eager: bool = False


class Graphed:
    """Calls its target eagerly or by a replay. A result lasts only until the next call.

    Args:
        tell: Is told why calls stay eager.
        not_exact: Is told if replays were wrong.
        after_failure: Is called when a capture has failed, which may have spoilt every graph on the device.

    Attributes:
        replayed: Whether the last call was a replay.
    """

    def __init__(
        self,
        target: Target,
        graphs: Graphs,
        device: torch.device,
        generators: Sequence[torch.Generator],
        *,
        tell: Callable[[str], None],
        not_exact: Callable[[str], None],
        after_failure: Callable[[], None],
    ) -> None:
        self._target, self._graphs, self._device, self._generators = target, graphs, device, generators
        self._tell, self._not_exact, self._after_failure = tell, not_exact, after_failure
        self._shapes: dict[Hashable, _Shape] = {}
        self._last_shape = _Shape()
        self._guard: Guard | None = None
        self._warm_ups, self._steady_calls = 1, 0
        self._check_every, self._unchecked = FIRST_CHECK, 0
        self.replayed = self._given_up = False

    def __call__(self, inputs: Any, context: Context, variant: Hashable = None) -> Any:
        """Calls the function. `variant` stands for all else that its course depends on."""
        self.replayed = False
        call = _Call(inputs, context, [])
        try:
            key = (layout_of(inputs, call.tensors), variant)
        except Unfit as unfit:
            self._tell(f"a batch or the carried state holds {unfit}")
            with doing(Supplied()):
                return self._target.function(inputs, context)
        if self._given_up:
            return self._eagerly(call)
        shape = self._last_shape = self._shape(key, context)
        if shape.eager or (context.snapshot and shape.watch is not None and shape.watch.reads_snapshot):
            return self._eagerly(call)
        if shape.watch is None:
            shape.warm_ups += 1
            return self._eagerly(call) if shape.warm_ups <= self._warm_ups else self._watched(shape, call)
        if draws := [draw() for draw in shape.watch.draws]:
            call = _Call(inputs, context, [*call.tensors, *chain(*draws)], [*map(len, draws)])
        if shape.graph is None:
            return self._captured(shape, call)
        self._unchecked += 1
        if self._unchecked >= self._check_every:
            return self._checked(shape, call)
        self.replayed = True
        return shape.graph.run(call)

    @property
    def holds_graphs(self) -> bool:
        return any(shape.graph is not None for shape in self._shapes.values())

    def give_up(self, reason: str | None = None) -> None:
        """Frees the graphs, and makes no more."""
        self._given_up = True
        self._forget()
        if reason is not None:
            self._tell(reason)

    def keep_eager(self, reason: str | None) -> None:
        """Makes no graph for calls of the last one's shape."""
        self._last_shape.eager = True
        if reason is not None:
            self._tell(reason)

    def close(self) -> None:
        """Frees the graphs and lets go of the target, which as a rule holds it in turn."""
        self.give_up()
        del self._target

    def _forget(self) -> None:
        held = self.holds_graphs
        self._shapes, self._last_shape, self._guard = {}, _Shape(), None
        if held:
            self._graphs.free_memory()

    def _shape(self, key: Hashable, context: Context) -> _Shape:
        if self._guard is not None:
            watch = self._shapes[key].watch if key in self._shapes else None
            self._steady_calls += 1
            if change := self._guard.changed() or (watch and watch.changed(context)):
                self._start_again(change)
        if (shape := self._shapes.get(key)) is None:
            shape = _Shape()
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes[key] = shape
            if len(self._shapes) > MOST_GRAPHS:
                self._tell(
                    f"there are graphs for {MOST_GRAPHS} shapes at most, and the batches have more; "
                    "pad them, and leave out text and Python numbers that vary"
                )
        return shape

    def _start_again(self, change: str) -> None:
        self._forget()
        self._warm_ups = 1 if self._steady_calls >= _WORTH_CAPTURING else min(2 * self._warm_ups, 1024)
        self._steady_calls = 0
        if self._warm_ups >= 8:
            self._tell(f"{change} keeps changing, and a graph would freeze it")

    def _call(self, call: _Call, context: Context | None = None) -> Any:
        tensors = [tensor.detach() for tensor in call.tensors]  # a review may ask for the gradient of its inputs
        drawn = iter(tensors[len(tensors) - sum(call.draw_sizes) :])
        with doing(Supplied([tuple(next(drawn) for _ in range(size)) for size in call.draw_sizes])):
            return self._target.function(with_tensors(call.inputs, tensors), context or call.context)

    def _eagerly(self, call: _Call) -> Any:
        """Makes the call on copies, as a graph does: where a tensor starts in memory can decide the kernel."""
        return self._call(call.copied())

    def _watched(self, shape: _Shape, call: _Call) -> Any:
        """Makes the call once and watches it, since Python's effects cannot be undone. Without any, trials follow."""
        guard = self._guard = self._guard or Guard(self._target.roots())
        watch = Watch(call.context, self._device)
        with doing(watch):
            result = self._target.function(map_tensors(Tensor.clone, call.inputs), watch.context)
        watch.finish()
        if call.context.snapshot and watch.reads_snapshot:
            return result  # not the usual course
        if obstacle := watch.obstacle or guard.unwatchable:
            self.keep_eager(obstacle)
        elif change := guard.changed():
            self._start_again(change)
        else:
            shape.watch = watch
        return result

    def _captured(self, shape: _Shape, call: _Call) -> Any:
        if sum(known.graph is not None for known in self._shapes.values()) >= MOST_GRAPHS:
            shape.eager = True
            return self._eagerly(call)
        backup = Backup(filter(fits_graph, self._target.buffers()))
        restore_randomness = remember_randomness(self._generators)

        def undo() -> None:
            backup.restore()
            restore_randomness()

        try:
            outcome = self._try_to_capture(call, backup, undo)
        except Unfit as unfit:
            outcome = f"it gives {unfit}"
        except Exception as error:  # if it is the user's own, the eager call raises it again
            outcome = f"a trial failed{at_line_of(error)}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(outcome, _Graph):
            shape.graph, self.replayed = outcome, True
            return outcome.result
        undo()
        shape.eager = True
        result = self._eagerly(call)
        if outcome is not None:
            self._tell(outcome)
        return result

    def _try_to_capture(self, call: _Call, backup: Backup, undo: Callable[[], None]) -> _Graph | str | None:
        """Gives a graph that has taken this call, or else the obstacle. None where the device makes no graphs."""
        if elsewhere := [tensor.device for tensor in call.tensors if tensor.device != self._device]:
            return f"a batch has a tensor on {elsewhere[0]}"
        trial = call.copied()
        # A failed capture harms the process, so all that would make it fail is looked for first.
        probe = Probe(self._device, trial.tensors, backup)
        with torch.compiler.set_stance("force_eager"), probe.following():
            self._call(trial)
        if probe.obstacle is not None:
            return probe.obstacle
        undo()
        with self._graphs.raising_on_waits():
            result = self._eagerly(call)
        expected = Digest(result, backup.tensors)
        del result
        if obstacle := self._graphs.obstacle_to_backward(self._target.parameters()):
            return obstacle
        static = call.copied()
        try:
            captured = self._graphs.capture(lambda: self._call(static))
        except Exception:
            self._after_failure()
            raise
        if captured is None:
            return None
        undo()
        graph = _Graph(captured[0], static.tensors, captured[1], backup.tensors, probe.used)
        if not Digest(graph.run(call), graph.written).agrees_with(expected, exactly=self._target.is_exact()):
            return "a replay gave other numbers than an eager step, so it depends on something outside its tensors"
        return graph

    def _checked(self, shape: _Shape, call: _Call) -> Any:
        """Compares a replay with an eager call. The graphs are dropped first, so that memory holds only one of them."""
        assert shape.graph is not None
        backup, restore_randomness = Backup(shape.graph.written), remember_randomness(self._generators)
        replayed = Digest(shape.graph.run(call), backup.tensors)
        backup.restore()
        restore_randomness()
        for known in self._shapes.values():
            known.graph = None
        self._graphs.free_memory()
        result = self._eagerly(call)
        if not Digest(result, backup.tensors).agrees_with(replayed, exactly=self._target.is_exact()):
            self.give_up()
            self._not_exact(
                f"a graph no longer gives what an eager step gives, so up to {self._unchecked} replays before step "
                f"{call.context.step + 1} may have used a value that had changed. Steps run eagerly from here on"
            )
        self._check_every, self._unchecked = min(2 * self._check_every, RAREST_CHECK), 0
        return result
