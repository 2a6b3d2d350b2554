"""`onward status`, on real runs and real processes."""

import errno
import fcntl
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import onward
from onward import Validate
from onward.runs.locate import numbers_by_value
from onward.tools import status
from tests.support import Crash, CrashAt, Weight, folder_content, processes, walker
from tests.support.cli import cli  # noqa: F401

# ruff: noqa: F811


def validated(until="10 steps", **options):
    """The validation loss after step n is -n."""
    return walker(until, validate=Validate([torch.ones(1)]), **options)


class WaitAt(onward.Hook):
    def __init__(self, step, ready):
        self.step, self.ready = step, ready

    def before_step(self, trainer):
        if trainer.step == self.step:
            self.ready.touch()
            time.sleep(100)


def waiting(run_dir, ready):
    validated(hooks=[WaitAt(5, ready)]).fit(run_dir, progress=False)


class PauseAt(onward.Hook):
    def after_step(self, trainer):
        if trainer.step == 3:
            signal.raise_signal(signal.SIGTERM)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def left_running(run_dir):
    with pytest.raises(Crash):
        validated(hooks=[CrashAt(5)]).fit(run_dir, progress=False)
    file = Path(run_dir, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "running", "reason": None}))


def test_a_run_is_running_until_its_process_is_killed(cli, tmp_path):
    run = tmp_path / "run"
    with processes.Job(waiting, run, tmp_path / "ready") as job:
        processes.wait_until(lambda: (tmp_path / "ready").exists() and (run / "checkpoints/step-00000004").exists())
        (alive,) = cli("status", "run", "--json").json()
        job.kill()
    before = folder_content(run), stamps(run)
    (dead,) = cli("status", "--json", "run").json()
    assert (folder_content(run), stamps(run)) == before
    assert json.loads((run / "run.json").read_text())["status"] == "running"
    assert (alive["state"], alive["reason"]) == ("running", None)
    assert (dead["state"], dead["reason"]) == ("interrupted", "its process is gone")
    for row in alive, dead:
        assert (row["step"], row["epoch"], row["progress"], row["checkpoint"]) == (5, 2, 0.5, 4)
        assert (row["monitor"], row["best"]) == ("loss", {"step": 4, "epoch": 2, "score": -4})

    (run / ".lock").unlink()  # as in a copy made by `cp run/*`
    assert cli("status", "run", "--json").json()[0]["state"] == "interrupted"
    assert not (run / ".lock").exists()


def test_a_trainer_that_starts_during_the_look_at_the_lock_goes_on(tmp_path, monkeypatch):
    left_running(tmp_path)
    flock, looking, refused = fcntl.flock, threading.Event(), threading.Event()

    def lingering(file, operation):
        try:
            flock(file, operation)
        except BlockingIOError:
            refused.set()
            raise
        if operation & fcntl.LOCK_SH and not looking.is_set():
            looking.set()
            refused.wait(60)

    monkeypatch.setattr(fcntl, "flock", lingering)
    reader = threading.Thread(target=status.statuses, args=[[str(tmp_path)]])
    reader.start()
    assert looking.wait(60)
    assert status.statuses([str(tmp_path)])[0].state == "interrupted"  # one reader is no trainer to another
    assert validated().fit(tmp_path, progress=False).step == 10
    reader.join()
    assert refused.is_set()


def test_a_run_that_finishes_during_the_look_is_not_called_interrupted(tmp_path, monkeypatch):
    left_running(tmp_path)
    monkeypatch.setattr("onward.runs.storage.is_locked", lambda _: not validated().fit(tmp_path, progress=False))
    assert status.statuses([str(tmp_path)])[0].state == "finished"


def test_the_table_has_each_way_to_end(cli):
    validated(test=[torch.ones(1)]).fit("runs/done", progress=False)
    validated("20 epochs or 5 h", hooks=[onward.Target(-4)]).fit("runs/early", progress=False)
    with pytest.raises(Crash):
        walker("10 epochs", hooks=[CrashAt(4)]).fit("runs/failed", progress=False)
    with pytest.raises(SystemExit):
        walker("5 epochs", hooks=[PauseAt()], log_every=50).fit("runs/paused", progress=False)
    rows = cli("status", "runs", "--json").json()
    assert [(row["run"], row["state"], row["step"], row["progress"]) for row in rows] == [
        ("runs/done", "finished", 10, 1),
        ("runs/early", "finished", 4, 0.1),
        ("runs/failed", "failed", 4, 0.2),
        ("runs/paused", "interrupted", 3, 0.3),
    ]
    assert [row["test"] for row in rows] == [{"loss": -10}, None, None, None]
    header, *lines = cli("status", "runs").out.splitlines()
    assert [line[header.index("REASON") :] for line in lines] == [row["reason"].strip() for row in rows]
    assert (rows[0]["reason"], rows[3]["reason"]) == ("reached 10 steps", "SIGTERM")
    assert lines[0][header.index("BEST") :].startswith("loss -10 at step 10  ")
    assert lines[3][header.index("PROGRESS") :].startswith("30 % of 5 epochs  ")


@pytest.mark.parametrize("width", [20, 50, 80, 200])
def test_the_table_fits_the_terminal_and_loses_nothing(cli, monkeypatch, width):
    for until in ("2 steps", "4 steps"):
        validated(until).fit("runs/" + "日本語" * 4, progress=False)
    left_running("runs/killed")
    wide = cli("status", "runs").out.splitlines()
    monkeypatch.setenv("COLUMNS", str(width))
    narrow = cli("status", "runs").out.splitlines()
    assert max(len(line) + sum(map(line.count, "日本語")) for line in narrow) <= width
    cells = {cell.strip() for line in wide[1:] for cell in line.split("  ")} - {"-", "reached 4 steps"}
    assert [cell for cell in cells if cell.replace(" ", "") not in "".join("".join(narrow).split())] == []
    assert (narrow == wide) == (width == 200) and ("STATE" in narrow[0]) == (width > 20)


@pytest.mark.parametrize(
    ("how", "shown"), [("next", "100 % of 5 steps"), ("for", "100 % of 5 steps"), ("steps", "5 % of 100 steps")]
)
def test_a_loop_that_is_left_has_come_to_its_end_unless_it_named_a_limit(cli, how, shown):
    with onward.Run("run", {"model": Weight()}, progress=False) as run:
        turns = run.steps(100) if how == "steps" else run.batches(range(1000))
        turns = iter(turns) if how == "next" else turns  # then no `break` closes it
        for turn in turns:
            if turn == 4:
                break
    assert f"  finished  5     {shown}  " in cli("status", "run").out  # with no column of tokens, which it cannot count


def test_a_folder_stands_for_its_runs_and_a_bad_one_hides_no_other(cli):
    validated().fit("sweep/trial-2", progress=False)
    for name in "trial-10/seed-0", "trial-3", "trial-4", ".partial-5", "trial-6":
        shutil.copytree("sweep/trial-2", f"sweep/{name}")
    Path("sweep/trial-3/run.json").write_text("{")
    Path("sweep/trial-4/run.json").write_text('{"format": 1, "status": "finished"}')
    Path("sweep/trial-6/run.json").unlink()
    Path("sweep/latest").symlink_to("trial-2")
    Path("sweep/loop").symlink_to(".")
    Path("sweep/results.csv").touch()
    Path("sweep/plots").mkdir()
    Path("empty").mkdir()
    outcome = cli("status", "nowhere", "sweep", "--json", "./sweep/trial-2/", "empty", "sweep/results.csv", "")
    rows = json.loads(outcome.out)
    assert outcome.status == 1
    assert [row["run"] for row in rows if row["state"] == "finished"] == ["sweep/trial-2", "sweep/trial-10/seed-0"]
    reasons = [row["reason"] for row in rows if row["state"] == "unreadable"]
    words = ["no such folder", "not valid JSON", "not as onward", "no run.json", "no run in empty", "a file", "empty"]
    assert [word in reason for word, reason in zip(words, reasons, strict=True)] == [True] * 7
    cli("status").refused("name a run folder")


def test_numbers_in_names_sort_by_value():
    names = ["lr-10", "lr-0.1", "lr-2", "lr-0.05"]
    assert sorted(names, key=numbers_by_value) == ["lr-0.05", "lr-0.1", "lr-2", "lr-10"]


def test_no_value_in_run_json_can_bring_the_commands_down(cli):
    validated(test=[torch.ones(1)]).fit("runs/good", progress=False)
    shutil.copytree("runs/good", "runs/odd")
    info = json.loads(Path("runs/good/run.json").read_text())
    changes = [
        {key: value} for key in ("status", "reason", "result", "until", "settings", "data") for value in (3, [1])
    ]
    changes += [{"result": info["result"] | {key: value}} for key in info["result"] for value in ("x", math.inf)]
    for change in changes:
        Path("runs/odd/run.json").write_text(json.dumps(info | change))
        assert [row["run"] for row in json.loads(cli("status", "runs", "--json").out)] == ["runs/good", "runs/odd"]
        assert "wrote page.html" in cli("report", "runs", "--out", "page.html").err


def test_a_lock_that_cannot_be_tested_is_not_taken_for_a_trainer(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    left_running(tmp_path)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    (row,) = status.statuses([str(tmp_path)])
    assert row.state == "running" and "may have been killed" in row.reason


def test_a_torn_line_and_a_damaged_checkpoint_are_passed_over(cli):
    left_running("run")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": "6", "epoch": 3}\n{"step": 1e999, "epoch": 3}\n{"step": 6, "epoch": 3, "spl')
    Path("run/checkpoints/step-00000004/manifest.json").write_text("")
    (row,) = cli("status", "run", "--json").json()
    assert (row["step"], row["checkpoint"], row["best"]["score"]) == (5, 2, -2)


def test_names_cannot_steer_the_terminal(cli):
    class Stop(onward.Hook):
        def after_step(self, trainer):
            trainer.stop("\x1b]0;title\x07\x9b2J\u202e\nsecond line")

    name = "a\x1b[31m\nb"
    walker("1 step", hooks=[Stop()]).fit(name, progress=False)
    walker("1 step").fit("日本語", progress=False)
    header, first, second = cli("status", name, "日本語").out.splitlines()
    assert first.startswith(r"a\x1b[31m\nb  finished")
    assert first.endswith(r"\x1b]0;title\x07\x9b2J\u202e")
    assert second.index("finished") == header.index("STATE") - 3  # each of those takes two cells
    outcome = cli("status", name, "--json")
    assert outcome.out.replace("\n", "").isprintable()
    assert outcome.json()[0]["run"] == name


def test_reading_runs_imports_no_torch(tmp_path):
    run, page = str(Path(__file__).parents[1] / "fixtures/format-1"), str(tmp_path / "page.html")
    code = (
        "import sys, onward; from onward.cli.main import main; sys.modules['torch'] = None; "
        f"print('step', onward.results({run!r})[0]['step']); main(['status', {run!r}, '--csv']); "
        f"sys.exit(main(['status', {run!r}]) or main(['report', {run!r}, '--out', {page!r}]))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "81 % of 4 epochs" in done.stdout  # step 13 of 16
    assert done.stdout.startswith("step 13\nrun,")


def test_a_closed_pipe_or_a_narrow_encoding_gives_no_traceback(tmp_path):
    walker("1 step").fit(tmp_path / "\u65e5\u672c", progress=False)
    command = [sys.executable, "-m", "onward", "status", tmp_path]
    narrow = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (narrow.returncode, narrow.stderr) == (0, b"") and rb"\u65e5\u672c" in narrow.stdout
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")
