"""The core serves a loop that has no objective, validation or hook."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward.base.ranking import Ranking
from onward.base.seeding import reseed
from onward.base.stateful import Part
from onward.checkpoints.checkpointer import NonFiniteScan
from onward.compute.compute import Runtime
from onward.core import ending, start
from onward.core.core import Core
from onward.core.feeding import Feeder, StreamFeeder
from onward.core.identity import Identity
from onward.core.opening import Options, opened
from onward.core.undeclared import UndeclaredState
from onward.core.workload import Workload
from onward.data.feed import training_feeds
from onward.metrics.timer import Timer
from onward.objects.baseline import Scope
from onward.objects.user_code import UserCode
from onward.runs.locate import folder_to_train_in
from onward.runs.records import Outcome, ParameterCounts, Reading
from onward.tools.status import statuses
from tests.support import CPU, Noisy, assert_same_weights, classify, lines, network, processes


class Holder(Part):
    holds_weights = True

    def __init__(self, holder):
        self.state_dict, self._holder = holder.state_dict, holder

    def load_state_dict(self, state, resume):
        self._holder.load_state_dict(state)


class Mine(Workload):
    until, save_every, keep = onward.Steps(12), onward.Steps(5), onward.Keep()

    def __init__(self, model, optimizer, world):
        self.model, self.parts = model, {"model": Holder(model), "optimizers": Holder(optimizer)}
        self.non_finite, self.ranking = NonFiniteScan(self.parts, world), Ranking("min", 1)


def train(run_dir, own_batches, stop=None, number=None):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with opened(Options(folder_to_train_in(run_dir)), model, seed=0) as run:
        feeds = training_feeds(DataLoader(Noisy(), 8, shuffle=True))
        feeder = Feeder() if own_batches else StreamFeeder(run, feeds, 1, watched=False)
        workload = Mine(model, optimizer, run.world)
        core = Core(run, model, Runtime(CPU, model), workload, feeder, Timer())
        core.attach(workload, UndeclaredState(Scope(model, UserCode([model])), 0, run.lost, run.logger.warn))
        restored = start.restore(core, Identity({}))
        core.undeclared.restore()
        start.begin(core, restored, parameters=ParameterCounts(1, 0, 1))
        with ending.guarded(core, loader_workers=False):
            core.save_first()
            while core.goes_on:
                batches = core.take_batches()
                reseed(core.clock.step)
                batch = (torch.randn(8, 4), torch.randint(2, (8,))) if own_batches else batches[0].batch
                optimizer.zero_grad()
                (loss := classify(model, batch, None).loss).backward()
                optimizer.step()
                if core.proof.due:
                    core.prove_step(Reading([], {"loss": loss.item()}, False))
                core.count_step(core.next_clock(feeder.epochs))
                core.log("train", {"loss": loss.item()})
                core.settle()
                if core.clock.step == stop:
                    core.checkpointer.wait()
                    os.kill(os.getpid(), number)
            if core.save_last():
                ending.finish(core, Outcome(core.clock.step, core.clock.epoch, None, None, []))
                return
        ending.pause(core)


@pytest.mark.parametrize("own_batches", [False, True])
def test_it_resumes_exactly_after_a_kill_and_a_pause(own_batches, run_dir, tmp_path):
    train(tmp_path / "unbroken", own_batches)
    assert processes.run(train, run_dir, own_batches, 7, signal.SIGKILL) == -signal.SIGKILL
    with pytest.raises(SystemExit):
        train(run_dir, own_batches, 9, signal.SIGTERM)
    train(run_dir, own_batches)
    assert lines(run_dir) == lines(tmp_path / "unbroken") and len(lines(run_dir)) == 12
    assert_same_weights(*(onward.load_weights(folder, "last") for folder in (run_dir, tmp_path / "unbroken")))
    (row,) = statuses([str(run_dir)])
    assert (row.state, row.step, row.causes, row.verified) == ("finished", 12, {"kill": 1, "SIGTERM": 1}, 1)
