"""The working directory is searched for code that the user has named, and for nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import onward
from tests.support.cli import cli  # noqa: F401

# ruff: noqa: F811

SCRIPT = [sys.executable, "-P", "-c", "from onward.cli.main import main; raise SystemExit(main())"]
MODULE = [sys.executable, "-m", "onward"]


@pytest.mark.parametrize(
    ("command", "more", "planted"),
    [(SCRIPT, ["--processes", "2"], ["tensorboard", "onward"]), (MODULE, [], ["tensorboard", "torch"])],
    ids=["onward", "python -m onward"],
)
def test_a_built_in_recipe_imports_nothing_from_a_received_run_folder(cli, tmp_path, command, more, planted):
    assert cli("train", "digits", "--run-dir", "received", "--epochs", 1, "--batch-size", 512).status == 0
    for name in planted:
        Path("received", name).mkdir(exist_ok=True)
        Path("received", name, "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    flags = ["--start-from", ".", "--run-dir", tmp_path / "new", "--epochs", "1", "--batch-size", "512", *more]
    environment = os.environ | {"PYTHONPATH": str(Path(onward.__file__).parents[1])}
    done = subprocess.run(
        [*command, "train", "digits", *flags], cwd="received", env=environment, capture_output=True, text=True
    )
    assert not Path("imported").exists()
    assert "finished at step" in done.stderr


def test_a_model_of_the_users_for_a_built_in_recipe_is_found_in_the_working_directory(cli, monkeypatch, tmp_path):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("nets_of_mine.py").write_text("width = 3")
    cli("train", "audio", "--data", ".", "--model", "nets_of_mine:width").refused("is not a class or a function")
