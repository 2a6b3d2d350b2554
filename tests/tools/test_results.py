"""`onward.results` and `onward status --csv`. The walker's loss after step n is -n times its rate."""

import io
import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import onward
from onward import Validate
from tests.support import Crash, CrashAt, Weight, walker
from tests.support.cli import cli, named, small  # noqa: F401
from tests.support.released import fixture_run

# ruff: noqa: F811


def job(until="4 steps", **options):
    return walker(until, validate=Validate([torch.ones(1)]), test=[torch.ones(1)], **options)


def test_every_kind_of_run_is_a_row_and_the_csv_is_the_same_table(cli):
    for seed in (1, 2):
        job(lr=seed, seed=seed).fit(f"runs/a{seed}", progress=False, config={"net": {"sizes": [1, 2]}, "seed": seed})
    job("6 steps").fit("runs/b", fork_from="runs/a1", progress=False, config={"net": {"sizes": [3]}})
    assert cli("train", named(small), "--run-dir", "runs/c", "--epochs", 1, "--lr", 0.25).status == 0
    with onward.Run("runs/d", {"model": Weight()}, config={"lr": 0.5}, progress=False) as run:
        for step in run.steps(2):
            run.log("val", loss=3 + step)
        run.log("test", loss=7)
    rows = onward.results(Path("runs"))
    assert all(row.keys() == rows[0].keys() and row["state"] == "finished" for row in rows)
    names = "run", "net.sizes", "lr", "score", "best_step", "test/loss", "forked_at"
    assert [tuple(row[name] for name in names) for row in (*rows[:3], rows[4])] == [
        ("runs/a1", "[1, 2]", None, -4, 4, -4, None),
        ("runs/a2", "[1, 2]", None, -8, 4, -8, None),
        ("runs/b", "[3]", None, -6, 6, -6, 4),
        ("runs/d", None, 0.5, 3, 1, 7, None),
    ]
    assert [(row["seed"], row["trainer.optimizer.lr"]) for row in rows[:2]] == [(1, 1), (2, 2)]
    assert (rows[3]["lr"], rows[3]["recipe"]) == (0.25, named(small)) and "setting.seed" not in rows[0]
    for table in (pd.DataFrame(rows), pd.read_csv(io.StringIO(cli("status", "runs", "--csv").out))):
        assert list(table) == list(rows[0])
        assert table.groupby("net.sizes")["test/loss"].mean().to_dict() == {"[1, 2]": -6, "[3]": -6}
    (row,) = cli("status", "runs/a2", "--json").json()
    assert (row["seed"], row["config"]["net.sizes"], row["settings"]["optimizer.lr"]) == (2, [1, 2], 2)
    cli("status", "runs", "--json", "--csv").refused("either")


def test_only_a_finished_run_has_scores(cli):
    for name in ("done", "extended", "unreadable"):
        job().fit(f"runs/{name}", progress=False, config={"state": "finished"})
    for name in ("extended", "failed"):
        with pytest.raises(Crash):
            job("9 steps", hooks=[CrashAt(7)]).fit(f"runs/{name}", progress=False, config={"state": "finished"})
    Path("runs/unreadable/run.json").write_text("{")
    names = "state", "score", "test/loss", "score_so_far"
    assert [tuple(row[name] for name in names) for row in onward.results("runs")] == [
        ("finished", -4, -4, None),
        ("failed", None, None, -6),
        ("failed", None, None, -6),
        ("unreadable", None, None, None),
    ]
    assert cli("status", "runs", "--csv").status == 1
    with pytest.raises(onward.StoreError, match="no such folder"):
        onward.results("nowhere")


def test_a_setting_takes_no_other_column():
    names = ["score", "setting.score", "test/loss", "test/f1", "run", "seed", "trainer.optimizer.lr"]
    job(seed=0).fit("run", progress=False, config={name: number + 10 for number, name in enumerate(names)})
    (row,) = onward.results("run")
    assert [row.get(name) for name in names] == [-4, 11, -4, None, "run", 0, 1]
    assert [row[f"setting.{name}"] for name in ["setting.score", *names[2:]]] == [10, 12, 13, 14, 15, 16]


def test_text_stays_text_and_secrets_stay_masked(cli, monkeypatch):
    config = {"=name": "=1+1", "sum": "-2+3", "shift": -1e-9, "lines": "a\r=b", "title": "\x1b]0;x\x07"}
    job().fit("@run", progress=False, config=config)
    stored = json.loads((file := Path("@run/run.json")).read_text())
    stored["settings"] |= {"config.api_key": "hunter2hunter2", "config.db": "sql://me:hunter3@host"}  # as 0.2 left them
    file.write_text(json.dumps(stored))
    printed = cli("status", "@run", "--csv").out
    (row,) = pd.read_csv(io.StringIO(printed)).to_dict("records")
    names = "run", "'=name", "sum", "shift", "lines", "score", "api_key"
    assert [row[name] for name in names] == ["'@run", "'=1+1", "'-2+3", -1e-9, "a\r=b", -4, "<masked>"]
    assert "hunter" not in printed + cli("status", "@run", "--json").out + repr(onward.results("@run"))
    assert onward.results("@run")[0]["=name"] == "=1+1"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert r"\x1b]0;x\x07" in cli("status", "@run", "--csv").out


@pytest.mark.parametrize("name", ["format-1", "format-1-finished", "format-2", "format-2-bucket"])
def test_runs_of_earlier_formats_are_rows(name, tmp_path):
    (row,) = onward.results(fixture_run(name, tmp_path / "run"))
    assert (row["trainer.optimizer.lr"], row["monitor"], row["until"]) == (0.1, "loss", "4 epochs")
    expected = (0.19596083564794756, 0.21647070673897142) if name.endswith("finished") else (None, None)
    assert (row["score"], row.get("test/ema/loss")) == expected


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
