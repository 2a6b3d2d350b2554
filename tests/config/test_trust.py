import shutil
import sys
from pathlib import Path

import pytest
import yaml

import onward
from tests.support.cli import cli  # noqa: F401

JOB = """
import pathlib
from collections.abc import Callable
from typing import Any
from torch import nn
from tests.support.cli import small

pathlib.Path("job ran").touch()

def job(epochs: int = 1, layer: nn.Module | None = None, act: Callable | None = None, extra: dict[str, Any] = {}):
    return small(epochs)
"""
PLUGIN = """
import pathlib, torch
pathlib.Path("plugin ran").touch()
class Net(torch.nn.Identity): ...
"""


def ran():
    return sorted(path.name for path in Path().glob("* ran"))


def forget():
    for name in ("job", "plugin"):
        sys.modules.pop(name, None)
        Path(f"{name} ran").unlink(missing_ok=True)


@pytest.fixture
def trained(cli, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "mine"))
    Path("job.py").write_text(JOB)
    Path("plugin.py").write_text(PLUGIN)
    forget()  # another test may have imported a module of that name
    assert cli("train", "job:job", "--run-dir", "run").status == 0
    forget()
    yield cli
    forget()


def edit(**settings):
    file = Path("run/config.yaml")
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | settings))


def test_another_users_recipe_is_imported_only_with_consent(trained, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "theirs"))
    Path("space.yaml").write_text("epochs: [1, 2]")
    of_run = ["--config", "run/config.yaml"]
    for command in (
        *([name, "run", "--help"] for name in ("test", "predict", "resume", "fork")),
        *([name, "run"] for name in ("test", "predict", "resume")),
        *([name, *of_run] for name in ("train", "check", "profile")),
        ["sweep", *of_run, "--run-dir", "sweep", "--space", "space.yaml"],
        ["resume", "run", "--print-config"],
        ["fork", "run", "--run-dir", "fork"],
        ["export", "run", "--out", "model.pt2"],
        ["replay", "run", "--step", 2],
        ["samples", "run", "--step", 2, "--show"],
    ):
        trained(*command).refused("'job:job'", "--trust-code")
    with pytest.raises(onward.UsageError, match="trust_code=True"):
        onward.load("run")
    assert trained("export", "run").status == trained("status", "run").status == 0
    assert ran() == []

    assert not onward.load("run", trust_code=True).training
    assert trained("test", "run", "--trust-code").status == 0
    trained("test", "run").refused("--trust-code")  # looking is not remembered
    assert trained("train", "job:job", "--run-dir", "run", "--epochs", 2).status == 0  # as on a new spot machine
    assert trained("test", "run").status == 0


@pytest.mark.parametrize("config", ["link.yaml", "run/config.yaml"])
def test_a_runs_config_is_known_through_a_link_and_without_its_run_json(trained, config):
    Path("run/config.yaml").write_text("recipe: plugin:Net\n")
    Path("link.yaml").symlink_to("run/config.yaml")
    Path("run/run.json").unlink()
    trained("train", "--config", config, "--print-config").refused("plugin:Net", "--trust-code")
    assert ran() == []


def test_every_name_of_code_in_a_trusted_recipes_config_needs_consent(trained):
    original = Path("run/config.yaml").read_text()
    for settings in (
        {"layer": {"class_path": "plugin.Net", "init_args": {}}},
        {"layer": "plugin.Net"},
        {"layer": '{"class\\u005fpath": "plugin.Net"}'},
        {"act": "plugin.Net"},
        {"extra": {"deep": [{"_target_": "plugin.Net"}]}},
        {"extra": {"model": "plugin:Net"}},
        {"recipe": "plugin.py:Net"},
        {"recipe": "audio", "model": "plugin:Net"},
        {"recipe": "digits", "lr": {"class_path": "plugin.Net", "init_args": {}}},
    ):
        Path("run/config.yaml").write_text(original)
        edit(**settings)
        trained("test", "run").refused("plugin", "--trust-code")
    assert "plugin ran" not in ran()

    Path("run/config.yaml").write_text(original)
    edit(layer="plugin.Net", extra={"file": "notes.csv"})
    assert trained("test", "run", "--layer", "plugin.Net").status == 0  # which names it now
    assert trained("resume", "run", "--trust-code", "--accept-changes").status == 0
    assert trained("test", "run").status == 0


def test_a_received_folder_cannot_stand_in_for_a_trusted_module(trained, monkeypatch):
    shutil.copytree("run", "received")
    Path("received/job.py").write_text(JOB)
    monkeypatch.chdir("received")
    trained("test", ".").refused("'job:job'", "--trust-code")
    assert ran() == []
    Path("job.py").unlink()
    assert trained("test", ".").status == 0
    assert str(Path.cwd()) not in sys.path


def test_a_home_that_cannot_be_written_stops_no_training(trained, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "job.py"))
    monkeypatch.setattr("onward.config.trust._unrecorded", set())
    assert trained("fork", "run", "--step", 3, "--run-dir", "fork", "--trust-code").status == 0
