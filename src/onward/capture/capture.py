"""What the graphs of one run share: the device, the messages, and the count of replayed steps."""

from collections.abc import Callable

from onward.capture.graphed import Graphed, Target
from onward.compute.compute import Runtime


class Capture:
    """Makes a run's graphed functions, if its runtime captures.

    Attributes:
        obstacles: Why steps have run eagerly, as far as that was told.
        steps: How many steps this start has taken.
        replayed: In how many of them every forward and backward pass was a replay.
    """

    def __init__(self, runtime: Runtime, inform: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._runtime, self._inform, self._warn = runtime, inform, warn
        self.obstacles: list[str] = []
        self.steps = self.replayed = 0
        self._step, self._step_was_replayed = -1, False
        self._reported = (0, 0)
        self._functions: list[Graphed] = []

    def graphed(self, what: str, target: Target, *, vital: bool) -> Graphed:
        """Makes a graphed function that messages call `what`. A `vital` one gets a warning if it stays eager."""
        obstacles, say = self.obstacles, self._warn if vital else self._inform

        def tell(obstacle: str) -> None:
            if (text := f"{what} runs eagerly, not as a CUDA graph: {obstacle}") not in obstacles:
                obstacles.append(text)
                say(text)

        runtime = self._runtime
        assert runtime.graphs is not None
        graphs = runtime.graphs(runtime.device)
        function = Graphed(
            target,
            graphs,
            runtime.device,
            runtime.generators,
            tell=tell,
            not_exact=runtime.not_exact,
            after_failure=self._give_up,
        )
        self._functions.append(function)
        return function

    def _give_up(self) -> None:
        for function in self._functions:
            function.give_up()

    def announce(self) -> None:
        """Says so if `capture=True` does nothing here."""
        runtime = self._runtime
        if runtime.compute.capture and runtime.graphs is None:
            reason = "on several processes" if runtime.world.size > 1 else "without CUDA"
            self._inform(f"capture=True does nothing {reason}, so the steps run eagerly")

    def count(self, step: int, *, replayed: bool) -> None:
        """Counts one forward and backward pass."""
        if step != self._step:
            self._step, self._step_was_replayed = step, True
            self.steps += 1
            self.replayed += 1
        if self._step_was_replayed and not replayed:
            self._step_was_replayed = False
            self.replayed -= 1

    def report(self) -> dict[str, float]:
        """Gives the share of the steps since the last report that were replayed."""
        (steps, replayed), self._reported = self._reported, (self.steps, self.replayed)
        return {"replayed": round((self.replayed - replayed) / (self.steps - steps), 4)} if self.steps > steps else {}

    def make_room(self) -> bool:
        """Gives up all graphs, after memory ran out. Gives whether there were any."""
        holding = [function for function in self._functions if function.holds_graphs]
        for function in holding:
            function.give_up("memory ran out beside its graphs")
        return bool(holding)

    def close(self) -> None:
        if self.steps:
            share = f"{100 * self.replayed / self.steps:.0f} %"
            self._inform(f"{self.replayed:,} of {self.steps:,} steps ({share}) were replayed as CUDA graphs")
        while self._functions:
            self._functions.pop().close()
