"""What a profile found, in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PHASES = {
    "loading": "waiting for a batch",
    "transfer": "bringing it to the device",
    "forward": "the review function",
    "backward": "gradients",
    "update": "clipping and the optimizer",
    "other": "hooks, logging and the loop",
}
_NOTABLE = 0.2  # the share from which a phase is worth a change
_SMALL_OPERATOR = 10e-6  # seconds; below this mean, calling operators costs about as much as their arithmetic
_SHOWN = 5


@dataclass(frozen=True)
class Operator:
    """Its own time in a step, without the operators that it calls, and its calls in a step."""

    name: str
    seconds: float
    calls: float


@dataclass(frozen=True)
class Setup:
    """What is in use already, and so is not to be advised. `workers` is None without a DataLoader."""

    device: str
    workers: int | None
    cores: int
    tuned: bool
    compiled: bool
    mixed: bool
    hooks: list[str]


@dataclass(frozen=True)
class Profile:
    """Print it. `phases` holds the seconds a step, over `timed` steps without the profiler."""

    timed: int
    phases: dict[str, float]
    operators: list[Operator]
    setup: Setup
    trace: Path
    traced: int
    capture: str = ""

    def share(self, *phases: str) -> float:
        return sum(self.phases.get(phase, 0.0) for phase in phases) / (sum(self.phases.values()) or 1.0)

    def advice(self) -> list[str]:
        """Lists what to try, for the largest share of the time first."""
        candidates = [
            (self.share("loading"), "loading takes", self._for_loading()),
            (self.share("transfer"), "transfer takes", self._for_transfer()),
            (self.share("update"), "the update takes", self._for_update()),
            (self.share("other"), "hooks, logging and the loop take", self._for_the_rest()),
            (self.share("forward", "backward"), "forward and backward take", self._for_the_model()),
        ]
        return [
            f"{subject} {100 * share:.0f} % of a step: {', or '.join(remedies)}"
            for share, subject, remedies in sorted(candidates, key=lambda candidate: -candidate[0])
            if share >= _NOTABLE
        ]

    def _for_loading(self) -> Iterator[str]:
        workers, cores = self.setup.workers, self.setup.cores
        if workers is None:
            yield "load in the workers of a DataLoader"
        elif workers < cores - 1:  # one core trains
            yield f"raise num_workers (now {workers}, on {cores} cores)"
        else:
            yield f"find more cores (num_workers is {workers}, on {cores})"
        yield "prepare the samples once, ahead of training"
        if workers is not None:
            yield "keep them in a TensorDataset, which is indexed by whole batches"

    def _for_transfer(self) -> Iterator[str]:
        yield "send fewer and smaller tensors and convert them on the device"
        yield "keep the data there"

    def _for_update(self) -> Iterator[str]:
        if not self.setup.tuned:
            yield "set Compute(tune=True) for a fused optimizer"
        yield "update less often, with larger batches or accumulate"

    def _for_the_rest(self) -> Iterator[str]:
        if self.setup.hooks:
            yield f"let the hooks ({', '.join(self.setup.hooks)}) act less often"
        yield "raise log_every"
        yield "use larger batches"

    def _for_the_model(self) -> Iterator[str]:
        setup = self.setup
        calls = sum(operator.calls for operator in self.operators)
        if sum(operator.seconds for operator in self.operators) < _SMALL_OPERATOR * calls:
            yield f"use larger batches, as a step is {calls:.0f} small operators"
        if not setup.tuned and (
            setup.device == "cuda" or any("conv" in operator.name for operator in self.operators[:_SHOWN])
        ):
            yield "set Compute(tune=True)"
        if setup.device == "cuda" and not setup.mixed:
            yield 'set Compute(precision="bf16")'
        if setup.device == "cuda" and not setup.compiled:
            yield "try Compute(compile=True)"
        if setup.device == "cpu":
            yield "train on an accelerator"
        yield "make the costliest operators cheaper"

    def __str__(self) -> str:
        total = sum(operator.seconds for operator in self.operators) or 1.0
        step = 1e3 * sum(self.phases.values())
        lines = [f"a step takes {step:.2f} ms on {self.setup.device} (timed steps: {self.timed})"]
        lines += [
            f"  {100 * self.share(phase):3.0f} %  {1e3 * self.phases.get(phase, 0.0):9.2f} ms  {phase:<10}{meaning}"
            for phase, meaning in _PHASES.items()
        ]
        lines += [
            "",
            f"the costliest operators: share of all operators' time, calls a step (traced steps: {self.traced})",
        ]
        lines += [
            f"  {100 * operator.seconds / total:3.0f} %  {operator.calls:9.5g} x   {operator.name[:90]}"
            for operator in self.operators[:_SHOWN]
        ]
        lines += ["", "what to try", *(f"  {sentence}" for sentence in self.advice())]
        lines += ["", "CUDA graphs", f"  {self.capture}"] if self.capture else []
        return "\n".join([*lines, "", f"the trace is in {self.trace}; open it in Perfetto or chrome://tracing"])
