"""The shares of a step's phases, on a device that is faked."""

import torch

from onward.metrics.timer import CudaTimer


def test_device_timings_follow_the_events_and_wait_only_at_a_report(monkeypatch):
    class Event:
        now, waits = 0, 0

        def __init__(self, enable_timing):
            self.time = Event.now

        record = query = lambda *_: True

        def synchronize(self):
            Event.waits += 1

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    stopwatch = CudaTimer(torch.device("cuda"))
    for phase, milliseconds in [("forward", 1), ("backward", 3)] * 1000:
        Event.now += milliseconds
        stopwatch.lap(phase)
    stopwatch.samples, waits = 8, Event.waits
    report = stopwatch.report()
    assert (waits, report["forward"], report["backward"], report["samples_per_second"]) == (0, 0.25, 0.75, 2)
