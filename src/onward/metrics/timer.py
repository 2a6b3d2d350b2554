"""Where the wall time goes."""

from collections import deque
from time import perf_counter
from typing import Any

import torch

from onward.metrics.names import PHASES

_TRAINING = tuple(phase for phase in PHASES if phase not in ("validation", "saving"))
_SAMPLE_EVERY = 17  # steps; a prime, so as not to fall in with an interval of the run
_MOST_SPANS = 256


class Timer:
    """Divides the wall time among the phases, by the host's clock."""

    def __init__(self) -> None:
        self.samples = 0
        self.training_seconds = 0.0  # of the time that the last report covered
        self._origin = self._mark = perf_counter()
        self._spent = dict.fromkeys(PHASES, 0.0)

    def restart(self, seconds: float) -> None:
        """Goes on from a reading of `seconds`."""
        self._mark = perf_counter()
        self._origin = self._mark - seconds

    def seconds(self) -> float:
        return perf_counter() - self._origin

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to `phase`."""
        now = perf_counter()
        self._spent[phase] += now - self._mark
        self._mark = now

    def _settle(self) -> None:
        self.lap("other")

    def report(self) -> dict[str, float]:
        """Gives the shares of the phases since the last report."""
        self._settle()
        total = sum(self._spent.values()) or 1e-9
        self.training_seconds = training = sum(self._spent[phase] for phase in _TRAINING) or 1e-9
        report = {"seconds": round(self.seconds(), 3), "samples_per_second": round(self.samples / training, 1)}
        report |= {phase: round(spent / total, 4) for phase, spent in self._spent.items()}
        self._spent, self.samples = dict.fromkeys(PHASES, 0.0), 0
        return report


class CudaTimer(Timer):
    """Divides the training time among the phases as CUDA's own stream spent it in a sample of the steps.

    The host runs ahead of the device, so its clock would charge all the device's work to whichever phase waits.
    Events in every step would slow a small model by a sixth. They are read once they have passed, or at a report.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._steps = 0
        self._last_event: Any = None  # None outside a sampled step
        self._spans: deque[tuple[str, Any, Any]] = deque()
        self._sampled = dict.fromkeys(_TRAINING, 0.0)

    def lap(self, phase: str) -> None:
        super().lap(phase)
        if self._last_event is not None:
            before, self._last_event = self._last_event, self._event()
            if phase in _TRAINING:
                self._spans.append((phase, before, self._last_event))
        if phase == "loading":  # a sample reaches from the end of one step's loading to that of the next
            self._steps += 1
            self._last_event = self._event() if self._steps % _SAMPLE_EVERY == 0 else None
            while len(self._spans) > _MOST_SPANS and self._spans[0][2].query():
                self._count_oldest()

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _count_oldest(self) -> None:
        phase, before, after = self._spans.popleft()
        self._sampled[phase] += before.elapsed_time(after)

    def _settle(self) -> None:
        self._event().synchronize()
        super().lap("other")  # on the host alone: a further event would not have passed yet
        while self._spans:
            self._count_oldest()
        training, sampled = sum(self._spent[phase] for phase in _TRAINING), sum(self._sampled.values())
        if self._sampled["backward"]:  # otherwise the host's clock stands
            self._spent |= {phase: training * spent / sampled for phase, spent in self._sampled.items()}
            self._sampled = dict.fromkeys(_TRAINING, 0.0)


def timer_for(device: torch.device) -> Timer:
    return CudaTimer(device) if device.type == "cuda" else Timer()
