"""The shares of a step's phases, on a CUDA device that is faked."""

import pytest
import torch

from onward.metrics.timer import CudaTimer


class Device:
    """Its events happen `lag` milliseconds of work after the host has recorded them, unless the host waits."""

    def __init__(self, lag):
        self.lag, self.queued, self.done, self.waits, self.reads = lag, 0, -lag, 0, 0
        self.events = self.awaited = 0

    def work(self, milliseconds):
        self.queued += milliseconds
        self.done = max(self.done, self.queued - self.lag)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self, stream):
        self.device.events += 1
        self.time, self.number = self.device.queued, self.device.events

    def query(self):
        return self.time < self.device.done or self.number <= self.device.awaited

    def synchronize(self):
        self.device.waits += 1
        self.device.awaited = self.number
        self.device.done = max(self.device.done, self.time)

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        self.device.reads += 1
        return later.time - self.time


@pytest.mark.parametrize(("lag", "any_done"), [(0, True), (9000, True), (30000, False)])
def test_device_timings_follow_a_sample_of_events_and_wait_only_at_a_report(monkeypatch, lag, any_done):
    device = Device(lag)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr("onward.metrics.timer.perf_counter", lambda: max(device.done, 0) / 1000)  # the host only waits
    timer = CudaTimer(torch.device("cuda"))
    for phase, milliseconds in [("loading", 0), ("forward", 1), ("backward", 3)] * 5000:
        device.work(milliseconds)
        timer.lap(phase)
    assert device.waits == 0
    assert device.events < 5000 / 3
    assert (device.reads > 0) == any_done  # events that have happened do not pile up until the report
    timer.samples = 40
    report = timer.report()
    assert (device.waits, report["forward"], report["backward"], report["samples_per_second"]) == (1, 0.25, 0.75, 2)


@pytest.mark.parametrize("steps", [17, 18, 34])
def test_a_report_inside_a_sampled_step_reads_only_events_that_have_passed(monkeypatch, steps):
    device = Device(lag=9000)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    timer = CudaTimer(torch.device("cuda"))
    for phase, milliseconds in [("loading", 0), ("forward", 1), ("backward", 3)] * steps:
        device.work(milliseconds)
        timer.lap(phase)
    report = timer.report()
    assert (device.waits, report["backward"] / report["forward"]) == (1, pytest.approx(3, rel=0.01))
