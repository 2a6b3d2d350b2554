"""The real library, offline. Each start writes a folder of its own, and the tests merge these."""

import json
import os
import signal
import subprocess
import sys
import threading
import wave
from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import PollExitResponse

import onward
from onward.integrations.trackers.to_wandb import Journal, report_uploads, uploads
from tests.integrations.tracked import OFFLINE, KillAt, job, offline, recorded, records  # noqa: F401
from tests.support import classifier, crashing, folder_content, lines, processes, supervised, walker
from tests.support.cli import cli  # noqa: F401


def of_type(starts, kind):
    return [record[kind] for start in starts for record in start if record["type"] == kind]


def rows(starts):
    return [each["item"] for each in of_type(starts, "history")]


def points(starts):
    return Counter(
        (name, row["step"], None if value == "NaN" else value)
        for row in rows(starts)
        for name, value in row.items()
        if name.startswith(("train/", "val/", "test/")) and "." not in name and not isinstance(value, dict)
    )


def merged(updates):
    return {name: value for each in updates for name, value in each.get("update", {}).items()}


def killed_in_a_long_log(folder):
    os.environ.update(OFFLINE)

    def ready():
        def journal_has_it():
            return any(b'"of": 88,' in each.read_bytes() for each in folder.glob("run/trackers/*/sent.jsonl"))

        processes.wait_until(journal_has_it)
        processes.wait_until(lambda: next(folder.glob("wandb/offline*/*.wandb")).stat().st_size > 30_000)

    trainer = job("20 epochs", hooks=[KillAt(91, ready)])
    trainer.fit(folder / "run", writers=[onward.WandB("p", dir=folder)], progress=False, config={"net": {"width": 8}})


@pytest.fixture(scope="module")
def killed_and_moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    assert processes.run(killed_in_a_long_log, folder) == -signal.SIGKILL
    (folder / "run").rename(folder / "moved")
    for _ in range(2):  # the second time it is finished already
        job("20 epochs").fit(folder / "moved", writers=[onward.WandB("p", dir=folder)], progress=False)
    return folder, records(folder)


def test_a_killed_and_moved_run_is_one_run_with_each_step_once(killed_and_moved):
    folder, starts = killed_and_moved
    assert len(starts) == 2
    assert rows(starts[:1])  # its file has some of the rows up to step 88, and the kill took the rest from its buffer
    assert {run["run_id"] for run in of_type(starts, "run")} == {
        json.loads((folder / "moved/run.json").read_text())["id"]
    }
    assert points(starts) == recorded(folder / "moved")
    assert [row["_step"] for row in rows(starts)] == sorted({line["step"] for line in lines(folder / "moved")})
    assert [row["step"] for row in rows(starts) if "timings/samples_per_second" in row] == list(range(2, 101, 2))


def test_config_and_status(killed_and_moved):
    _, starts = killed_and_moved
    config, summary = merged(of_type(starts, "config")), merged(of_type(starts, "summary"))
    assert (config["net.width"], config["trainer"]["optimizer.lr"]) == (8, 0.01)
    assert (summary["status"], summary["reason"]) == ("finished", "reached 20 epochs")
    assert [each.get("exit_code", 0) for each in of_type(starts, "exit")] == [0]


def test_media(killed_and_moved):
    folder, starts = killed_and_moved
    shown = [row for row in rows(starts) if "val/map.path" in row]
    assert [row["step"] for row in shown] == list(range(5, 101, 5))
    row, files = shown[-1], max(folder.glob("wandb/offline-run-*")) / "files"
    assert np.array(PIL.Image.open(files / row["val/map.path"])).tolist() == [[0, 255], [127, 255]]
    with wave.open(str(files / row["val/sound.path"])) as sound:
        assert np.frombuffer(sound.readframes(9), np.int16).tolist() == [0, 32767, -16383]
    assert "&lt;b&gt;plain&lt;/b&gt;" in (files / row["val/note.path"]).read_text()
    assert json.loads((files / row["val/rows.path"]).read_text())["data"] == [["a", 1], ["b", ""]]
    counts, edges = row["val/spread/histogram.values"], row["val/spread/histogram.bins"]
    assert (sum(counts), edges[0], edges[-1], len(edges)) == (3, -1, 3, len(counts) + 1)
    assert list(folder.glob("moved/trackers/*/media/*")) == []


def test_after_a_signal_to_the_whole_job_and_without_a_home_it_gets_the_end_of_the_run(tmp_path, monkeypatch):
    def preempt():
        processes.wait_until(lambda: any(b'"of": 8,' in file.read_bytes() for file in tmp_path.rglob("sent.jsonl")))
        (sender,) = set(supervised.children(os.getpid())) - others
        for pid in (os.getpid(), sender, *supervised.descendants(sender)):
            os.kill(pid, signal.SIGTERM)

    monkeypatch.setenv("HOME", os.devnull)
    others = set(supervised.children(os.getpid()))
    with pytest.raises(SystemExit, match="143"):
        job(hooks=[crashing.At(preempt, 13)]).fit(tmp_path / "run", writers=[onward.WandB("p", dir=tmp_path)])
    starts = records(tmp_path)
    assert points(starts) == recorded(tmp_path / "run")
    assert [row["step"] for row in rows(starts) if "val/rows.path" in row] == [5, 10]
    assert merged(of_type(starts[-1:], "summary"))["status"] == "interrupted"


def test_a_finished_run_at_a_url_is_sent_once_from_however_many_machines(tmp_path, monkeypatch):
    for machine, writers in enumerate([[], *([onward.WandB("p", dir=tmp_path)] for _ in range(2))]):
        monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / f"cache-{machine}"))
        walker("2 steps").fit(f"file://{tmp_path}/bucket/run", writers=writers)
    (start,) = records(tmp_path)
    assert [row["step"] for row in rows([start])] == [1, 2]


def test_an_outage_is_told_once_and_only_an_upload_that_moves_is_progress():
    def said(states, finishing):
        texts, event = [], threading.Event()
        if finishing:
            event.set()
        report_uploads(states, event, texts.append)
        return texts

    def state(progress, error=""):
        upload = {"desc": "uploading a.png", "progress": progress, "error_status": error}
        return PollExitResponse(operation_stats={"operations": [{"desc": "finishing", "subtasks": [upload]}]})

    moving = [state(f"{sent}MB/9MB") for sent in (1, 2, 2, 2, 3)]
    assert (said(moving, False), said(moving, True)) == ([], [""] * 3)
    retries = [state(f"{attempt % 2}MB/9MB", "retrying HTTP 503") for attempt in range(30)]
    assert said(retries[:5] + moving + retries[:5], False) == []
    (warning,) = said(retries, True)
    assert warning.startswith("could not send (retrying HTTP 503)")


def test_the_service_says_what_it_is_uploading(tmp_path):
    try:
        with wandb.init(dir=tmp_path, settings={"console": "off"}) as run:
            assert next(uploads(run)).HasField("operation_stats")
    finally:
        wandb.teardown()


def test_a_journal_follows_what_a_server_says_it_has(tmp_path):
    journal = Journal(tmp_path / "sent.jsonl")
    journal.add("open", 0, file=None)
    for step in (2, 4, 6):
        journal.add("row", step, of=step, values={"loss": 1})
    journal.add("open", 5, file=None)
    assert [step for step in range(12) if Journal(tmp_path / "sent.jsonl").sent("loss", step)] == [2, 4]
    journal.add("open", 9, file=None)  # the folder is an older copy
    assert [step for step in range(12) if journal.sent("loss", step)] == [2, 4, 5, 6, 7, 8]


def plain(epochs: int = 1) -> onward.Trainer:
    return classifier(f"{epochs} epochs")


def with_its_own_track(track: str = "a") -> onward.Trainer:
    return walker("1 step")


def test_track_follows_the_environment(cli, monkeypatch):  # noqa: F811
    monkeypatch.setenv("WANDB_PROJECT", "named-outside")
    assert cli("train", f"{__name__}:plain", "--track", "wandb", "--epochs", 2).status == 0
    starts = records(".")
    assert [(run["project"], run["display_name"]) for run in of_type(starts, "run")[:1]] == [("named-outside", "plain")]
    assert merged(of_type(starts, "config"))["epochs"] == 2
    assert points(starts) == recorded("runs/plain")


def test_track_refusals_and_a_recipe_that_has_that_setting(cli, monkeypatch):  # noqa: F811
    assert "--track NAME" in cli("train", f"{__name__}:plain", "--help").out
    cli("train", f"{__name__}:plain", "--track", "wanbd").refused("did you mean 'wandb'")
    cli("train", f"{__name__}:with_its_own_track").refused("the setting 'track'", "rename it")
    monkeypatch.setitem(sys.modules, "wandb", None)
    cli("train", f"{__name__}:plain", "--track", "wandb").refused("WandB needs wandb: pip install '.[wandb]'")
    assert not Path("runs").exists()


def test_no_secret_of_the_config_or_the_git_remote_is_sent(offline, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GIT_DIR")
    author = ["-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *author, "commit", "-q", "--allow-empty", "-m", "First"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "https://MADEUP:x-oauth-basic@git.invalid/a.git"], check=True)
    walker("2 steps").fit("run", writers=[onward.WandB()], config={"hf_token": "MADEUP-1"}, progress=False)
    (sent,) = Path().rglob("*.wandb")
    assert b"hf_token" in sent.read_bytes()
    assert [name for name, content in folder_content(".").items() if b"MADEUP" in content] == [".git/config"]
