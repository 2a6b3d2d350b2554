"""Where the wall time goes."""

from collections import deque
from time import perf_counter
from typing import Any

import torch

PHASES = ("loading", "transfer", "forward", "backward", "update", "validation", "saving", "other")
_MOST_EVENTS = 1024


class Timer:
    """Times the host."""

    def __init__(self) -> None:
        self.samples = 0
        self._origin = self._mark = perf_counter()
        self._spent = dict.fromkeys(PHASES, 0.0)

    def restart(self, seconds: float) -> None:
        """Goes on from a reading of `seconds`."""
        self._mark = perf_counter()
        self._origin = self._mark - seconds

    def seconds(self) -> float:
        return perf_counter() - self._origin

    def lap(self, phase: str) -> None:
        """The time since the last lap went to `phase`."""
        now = perf_counter()
        self._spent[phase] += now - self._mark
        self._mark = now

    def _settle(self) -> None:
        self.lap("other")

    def report(self) -> dict[str, float]:
        """The shares of the phases since the last report."""
        self._settle()
        total = sum(self._spent.values()) or 1e-9
        training = sum(spent for phase, spent in self._spent.items() if phase not in ("validation", "saving")) or 1e-9
        report = {"seconds": round(self.seconds(), 3), "samples_per_second": round(self.samples / training, 1)}
        report |= {phase: round(spent / total, 4) for phase, spent in self._spent.items()}
        self._spent, self.samples = dict.fromkeys(PHASES, 0.0), 0
        return report


class CudaTimer(Timer):
    """Times CUDA's own stream, by events that are read only once they have passed, or at a report.

    The host runs ahead of the device, so its clock would charge all the device's work to whichever phase waits.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._events: deque[tuple[str, Any]] = deque()
        self.lap("other")

    def lap(self, phase: str) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._events.append((phase, event))
        if len(self._events) > _MOST_EVENTS and self._events[1][1].query():
            self._count_oldest()

    def _count_oldest(self) -> None:
        (_, before), (phase, event) = self._events.popleft(), self._events[0]
        self._spent[phase] += before.elapsed_time(event) / 1000

    def _settle(self) -> None:
        self.lap("other")
        self._events[-1][1].synchronize()
        while len(self._events) > 1:
            self._count_oldest()


def timer_for(device: torch.device) -> Timer:
    return CudaTimer(device) if device.type == "cuda" else Timer()
