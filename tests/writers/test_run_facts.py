"""What any writer can get beside the records: the run's description, its timings and its outcome."""

import json
import os
import shutil
import signal

import pytest

import onward
from onward.loop.trainer import handle_of
from onward.runs.events import EnergyUsed
from tests.support import Crash, CrashAt, lines, processes, tensorboard_events, walker
from tests.support.crashing import At


class Listener(onward.Writer):
    def __init__(self):
        self.calls, self.timings = [], []

    def onward_describe(self, run):
        self.run = run
        self.calls.append("describe")

    def start(self, step):
        self.calls.append("start")

    def write(self, record):
        pass

    def onward_timings(self, line):
        self.timings.append(line)

    def onward_outcome(self, outcome):
        self.outcome = outcome
        self.calls.append("outcome")

    def close(self):
        self.calls.append("close")


def listen(trainer, run_dir, **options):
    trainer.fit(run_dir, writers=[listener := Listener()], progress=False, **options)
    return listener


def test_description_timings_and_outcome(run_dir):
    heard = listen(walker("2 steps"), run_dir, config={"net": {"width": 3}})
    assert heard.calls == ["describe", "start", "outcome", "close"]
    assert (heard.run["name"], heard.run["folder"], heard.run["config"]) == ("run", run_dir, {"net.width": 3})
    assert (heard.run["settings"]["optimizer.lr"], heard.run["settings"]["until"]) == (1.0, "2 steps")
    assert heard.timings == lines(run_dir, name="timings.jsonl")
    assert (heard.outcome["status"], heard.outcome["result"]["step"]) == ("finished", 2)
    again = listen(walker("2 steps"), run_dir)
    assert (again.calls, again.outcome) == (["describe", "outcome"], heard.outcome)


def test_a_failure_is_an_outcome(run_dir):
    with pytest.raises(Crash):
        walker("2 steps", hooks=[CrashAt(1)]).fit(run_dir, writers=[heard := Listener()], progress=False)
    assert heard.outcome == {"status": "failed", "reason": "Crash: ", "result": None}


def test_the_id_is_the_runs_own_wherever_it_goes(tmp_path):
    first, other = (listen(walker("1 step"), tmp_path / name).run["id"] for name in "ab")
    shutil.rmtree(tmp_path / "b/checkpoints")  # as if it had been killed before its first save
    (tmp_path / "b/metrics.jsonl").unlink()
    assert listen(walker("1 step"), tmp_path / "b").run["id"] == other != first
    (tmp_path / "a").rename(tmp_path / "moved")
    (tmp_path / "moved/run.json").write_text("damaged")
    with pytest.warns(onward.OnwardWarning, match="run.json"):
        assert listen(walker("2 steps"), tmp_path / "moved").run["id"] == first


def test_a_run_without_a_stored_id_keeps_the_one_that_it_gets(run_dir):
    walker("1 step").fit(run_dir, progress=False)
    info = json.loads((run_dir / "run.json").read_text())
    del info["id"]
    (run_dir / "run.json").write_text(json.dumps(info))
    assert len({listen(walker(f"{steps} steps"), run_dir).run["id"] for steps in (1, 2, 3)}) == 1


def pauses_on_each_rank(folder):
    trainer, heard = walker("9 steps", hooks=[At(lambda: os.kill(os.getpid(), signal.SIGTERM), 2)]), Listener()
    try:
        trainer.fit(folder / "run", writers=[heard], progress=False)
    finally:
        (folder / os.environ["RANK"]).write_text(heard.outcome["status"] if heard.calls else "nothing")


def test_only_rank_0_hears_of_a_pause(tmp_path):
    processes.run_ranks(2, pauses_on_each_rank, tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["interrupted", "nothing"]


def test_tensorboard_shows_the_timings_and_the_energy(run_dir):
    trainer = walker("3 steps")
    trainer.hooks = [At(lambda: handle_of(trainer).write_timing(EnergyUsed(step=2, kwh=0.25, kg_co2=0.1)), 2)]
    trainer.fit(run_dir, progress=False)
    events = tensorboard_events(run_dir)

    def shown(tag):
        return [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(tag)]

    windows = [line for line in lines(run_dir, name="timings.jsonl") if "event" not in line]
    assert shown("timings/samples_per_second") == [
        (each["step"], pytest.approx(each["samples_per_second"])) for each in windows
    ]
    assert shown("energy/kwh") == [(2, 0.25)]
