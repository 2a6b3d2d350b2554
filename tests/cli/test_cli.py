"""Training, resuming, testing and loading through the command line."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import onward
from onward.cli.main import COMMANDS, main
from onward.cli.parser import CommandParser
from onward.config.names import RESERVED
from tests.support import assert_same_run, assert_same_weights, folder_content, lines
from tests.support.cli import Net, cli, derives, named, nested, received, small  # noqa: F401
from tests.support.processes import run

# ruff: noqa: F811

SMALL = named(small)
FILE_RECIPE = """
import torch
from pathlib import Path
from tests.support import classifier

DRAWN = torch.rand(1).item()

def job(epochs: int = 1, data: Path = Path("data.txt")):
    return classifier(f"{epochs} epochs", lr=float(data.read_text()) * DRAWN)
"""


def stored(run_dir):
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text(encoding="utf-8"))


def result(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())["result"]


def test_help_and_version_do_not_import_torch():
    script = (
        "import sys\nfrom onward.cli.main import main\n"
        "for words in ('--version', '--help', 'train --help', 'resume --help', 'test --help'):\n"
        "    assert main(words.split()) == 0\n"
        "assert not {'torch', 'jsonargparse'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"onward {onward.__version__}\n")
    assert all(f"  {name} " in done.stdout for name in COMMANDS)


def test_python_m_onward_gives_the_exit_status():
    done = subprocess.run([sys.executable, "-m", "onward", "trian"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean 'train'?" in done.stderr


def test_help_shows_the_recipes_own_settings(cli):
    text = " ".join(cli("train", SMALL, "--help").out.split())
    assert "--lr FLOAT How far to go: 100 % of it. (default: 0.05)" in text
    assert "--batch-size INT (default: 8)" in text
    assert "--seed INT" in text
    text = " ".join(cli("train", named(nested), "--help").out.split())
    assert "--model CLASS (required)" in text
    assert "(default: torch.optim.Adam)" in text


def test_the_options_of_the_commands_that_run_a_recipe_are_reserved(cli, monkeypatch):
    """Those of sweep, replay and export are not, or no recipe could have a `step` or `gpus`; there the option wins."""
    options = set()
    split = CommandParser.split

    def noting(parser, arguments):
        options.update(name[2:].replace("-", "_") for name in parser._option_string_actions if name[:2] == "--")
        return split(parser, arguments)

    monkeypatch.setattr(CommandParser, "split", noting)
    for command in COMMANDS.keys() - {"sweep", "fork", "replay", "samples", "export", "status", "report"}:
        assert cli(command, "--help").status == 0
    assert {"run_dir", "checkpoint"} <= options - {"data"} <= RESERVED  # predict's --data is meant to replace it


def test_a_run_stores_every_setting_and_its_config_repeats_it(cli):
    assert cli("train", SMALL, "--lr", "1e-2", "--batch_size", "4").status == 0
    assert stored("runs/small") == {
        "recipe": SMALL,
        "epochs": 2,
        "lr": 0.01,
        "batch_size": 4,
        "monitor": "loss",
        "every": "1 epoch",
        "size": 12,
        "seed": 0,
    }
    assert result("runs/small")["step"] == 20
    again = cli("train", "--config", "runs/small/config.yaml", "--run-dir", "é t é/a run", "--quiet")
    assert (again.status, again.out, again.err) == (0, "", "")
    assert_same_run("runs/small", "é t é/a run")


def test_print_config_makes_nothing(cli, tmp_path):
    Path("c.json").write_text('{"epochs": 5, "batch-size": 2}')
    config = cli("train", "--epochs=7", SMALL, "--config", "c.json", "--print-config").yaml()
    assert (config["epochs"], config["batch_size"], config["lr"]) == (7, 2, 0.05)
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


def test_it_seeds_before_the_recipe_is_built_and_again_on_resuming(cli):
    expected = (
        torch.rand(1, generator=torch.Generator().manual_seed(7)).item(),
        np.random.RandomState(7).rand(),
        random.Random(7).random(),
    )
    cli("train", SMALL, "--seed", 7, "--epochs", 1)
    assert received.pop("draws") == expected
    assert json.loads(Path("runs/small/run.json").read_text())["seed"] == 7
    cli("resume", "runs/small")
    assert received.pop("draws") == expected


def test_a_finished_run_stays_as_it_is_and_a_higher_limit_extends_it(cli):
    cli("train", SMALL, "--epochs", 1)
    before = folder_content("runs/small")
    for again in (cli("train", SMALL, "--epochs", 1), cli("resume", "runs/small")):
        assert (again.status, "is finished" in again.err) == (0, True)
    assert folder_content("runs/small") == before
    assert cli("resume", "runs/small", "--epochs", 3).status == 0
    cli("train", SMALL, "--epochs", 3, "--run-dir", "long")
    assert_same_run("long", "runs/small")
    assert stored("runs/small") == stored("long")


def test_a_changed_setting_needs_consent(cli):
    cli("train", SMALL, "--epochs", 1)
    before = folder_content("runs/small")
    cli("resume", "runs/small", "--epochs", 2, "--lr", 0.25).refused("lr was 0.05 and is now 0.25", "--accept-changes")
    cli("train", SMALL, "--seed", 1).refused("seed was 0 and is now 1")
    assert folder_content("runs/small") == before
    assert cli("resume", "runs/small", "--epochs", 2, "--lr", 0.25, "--accept-changes").status == 0
    assert lines("runs/small", "train")[-1]["lr"] == stored("runs/small")["lr"] == 0.25


def test_a_file_recipe_resumes_from_any_directory(cli, tmp_path, monkeypatch):
    project = tmp_path / "mön projet"
    project.mkdir()
    (project / "my job.py").write_text(FILE_RECIPE)
    (project / "data.txt").write_text("0.01")
    monkeypatch.chdir(project)
    assert cli("train", "my job.py:job").status == 0
    assert cli("train", "my job.py:job", "--epochs", 2, "--run-dir", "long").status == 0
    assert stored("runs/job")["recipe"] == f"{project / 'my job.py'}:job"
    monkeypatch.chdir(tmp_path)
    del sys.modules["my_job"]  # as in a new process
    assert cli("resume", project / "runs/job", "--epochs", 2).status == 0
    assert_same_run(project / "long", project / "runs/job")


def test_files_of_one_name_are_different_recipes_and_hide_no_module(cli):
    for folder, value in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        for name in ("job", "json"):
            Path(folder, f"{name}.py").write_text(f"def f(x: int = {value}): ...")
            assert cli("train", f"{folder}/{name}.py:f", "--print-config").yaml()["x"] == value
    assert sys.modules["json"] is json


def test_objects_are_chosen_by_class_path_and_stored_with_their_defaults(cli, tmp_path):
    Path("c.yaml").write_text(
        """
        model: {class_path: tests.support.cli.Net, init_args: {width: 3, label: 1.10, table: t.csv}}
        optimizer: {class_path: torch.optim.SGD, init_args: {lr: 1e-2}}
        schedule: {class_path: onward.Cosine, init_args: {end: 10 steps}}
        hooks:
          - {class_path: onward.EMA, init_args: {decay: 0.9}}
        """
    )
    flags = ["--config", "c.yaml", "--optimizer.momentum", 0.5, "--hooks+", "EarlyStop", "--hooks.patience", 9]
    assert cli("train", named(nested), *flags).status == 0
    model, optimizer = received["model"], received["objective"].optimizer
    assert (model.layers[0].out_features, model.label, model.table) == (3, "1.10", tmp_path / "t.csv")
    assert (type(optimizer), optimizer.defaults["lr"], optimizer.defaults["momentum"]) == (torch.optim.SGD, 0.01, 0.5)
    assert [type(hook) for hook in received["hooks"]] == [onward.EMA, onward.EarlyStop]
    config = stored("runs/nested")
    assert config["optimizer"]["init_args"]["nesterov"] is False
    assert [hook["class_path"] for hook in config["hooks"]] == ["onward.EMA", "onward.EarlyStop"]
    assert cli("resume", "runs/nested", "--epochs", 2).status == 0
    assert cli("train", named(nested), *flags, "--epochs", 2, "--run-dir", "long").status == 0
    assert_same_run("long", "runs/nested")
    cli("resume", "runs/nested", "--optimizer.momentum", 0.6).refused("momentum was 0.5 and is now 0.6")


def test_a_default_class_is_stored_with_its_defaults(cli):
    assert cli("train", named(nested), "--model", "tests.support.cli.Net").status == 0
    assert stored("runs/nested")["optimizer"]["init_args"]["betas"] == [0.9, 0.999]
    assert cli("resume", "runs/nested", "--epochs", 2).status == 0


USERS_RECIPE = """
from __future__ import annotations

import torch
from torch import nn

import onward
from tests.support import classifier

print("imported")

class Own(nn.Sequential):
    def __init__(self, width, squash=lambda x: x, norm: nn.Module = nn.LayerNorm(4), dtype=torch.float32):
        super().__init__(nn.Linear(4, width, dtype=dtype), nn.Linear(width, 2))

def base(lr=0.01, until: str | onward.Duration = "1 epoch"):
    return {"lr": lr, "until": until}

def job(
    model: nn.Module = Own(width=3),
    hooks: list[onward.Hook] = [onward.EMA(0.9)],
    compute: onward.Compute = onward.Compute("cpu"),
    dtype: torch.dtype = torch.float32,
    **more,
):
    print("built with", model[0].out_features, len(hooks), dtype, compute.precision)
    settings = base(**more)
    test = [(torch.ones(2, 4), torch.arange(2))]
    return classifier(model=model, hooks=hooks, compute=compute, test=test, **settings)
"""


def test_untyped_arguments_and_defaults_that_cannot_be_stored(cli):
    Path("own.py").write_text(USERS_RECIPE)
    assert cli("train", "own.py:job", "--print-config").yaml()["model"]["init_args"]["width"] == 3
    flags = "--model own.Own --model.width 5 --lr 1e-3 --dtype torch.float16 --compute.precision bf16"
    built = "built with 5 1 torch.float16 bf16\n"
    assert cli("train", "own.py:job", *flags.split()).out == built
    assert cli("resume", "runs/job", "--until", "2 epochs").out == built
    assert cli("test", "runs/job").json()["scores"] == result("runs/job")["test"]
    assert result("runs/job")["epoch"] == 2
    cli("train", "own.py:job", "--hooks+", "onward.EMA").refused("hooks", "whole value")


def test_help_on_a_class_lists_its_arguments(cli, capsys):
    with pytest.raises(SystemExit) as ending:
        cli("train", named(nested), "--optimizer.help", "torch.optim.SGD")
    assert (ending.value.code, "momentum" in capsys.readouterr().out) == (0, True)


def test_a_warm_start_begins_with_the_other_runs_best_weights(cli):
    cli("train", SMALL)
    assert cli("train", SMALL, "--run-dir", "tuned", "--start-from", "runs/small", "--seed", 1).status == 0
    assert_same_weights(onward.load_weights("tuned", 0), onward.load_weights("runs/small"))


@pytest.fixture
def trained(cli):
    """Its best checkpoint is not its last."""
    assert cli("train", SMALL, "--run-dir", "run", "--seed", 3, "--epochs", 5, "--lr", 0.3).status == 0
    assert result("run")["best"]["step"] < result("run")["step"]
    return "run"


def test_test_repeats_the_recorded_scores_exactly(cli, trained):
    before = folder_content(trained)
    report = cli("test", trained, "--out", "out/new").json()
    assert report["scores"] == result(trained)["test"]
    assert report["checkpoint"] == report["scores"]["seen_step"] == result(trained)["best"]["step"]
    assert json.loads(Path("out/new/scores.json").read_text()) == report
    for table in ("logits.csv", "ema/logits.csv"):
        assert Path("out/new", table).read_bytes() == before[f"test/{table}"]
    assert folder_content(trained) == before


def test_test_takes_a_checkpoint_an_average_and_other_data(cli, trained):
    before, recorded = folder_content(trained), result(trained)["test"]
    assert cli("test", trained, "--checkpoint", "last").json()["checkpoint"] == 25
    assert cli("test", trained, "--checkpoint", 0).json()["scores"]["seen_step"] == 0
    averaged = {name: value for name, value in recorded.items() if name.startswith("ema/")}
    assert cli("test", trained, "--average").json()["scores"] == averaged
    assert cli("test", trained, "--average", "ema").json()["scores"] == averaged
    other = cli("test", trained, "--size", 7).json()
    assert (other["config"]["size"], other["scores"]["loss"] != recorded["loss"]) == (7, True)
    cli("test", trained, "--average", "swa").refused("'swa'", "ema")
    cli("test", trained, "--checkpoint", 3).refused("no checkpoint of step 3")
    cli("test", trained, "--checkpoint", "first").refused("'first'")
    cli("test", trained, "--out", "run/more").refused("inside the run folder")
    cli("test", trained, "--out", "scores.json").refused("name a folder")
    assert folder_content(trained) == before


def test_load_gives_the_model_as_it_was_at_the_checkpoint(trained):
    torch.manual_seed(11)
    generator = torch.get_rng_state()
    model = onward.load(trained)
    assert torch.equal(torch.get_rng_state(), generator)
    assert type(model) is Net
    assert not any(module.training for module in model.modules())
    assert_same_weights(model.state_dict(), onward.load_weights(trained))
    assert model.temperature == pytest.approx(1 + 4 * result(trained)["best"]["step"] / 20)
    last = onward.load(Path(trained), "last", average=True)
    assert_same_weights(last.state_dict(), onward.load_weights(trained, "last", average="ema"))
    assert last.temperature == 5


@pytest.mark.filterwarnings("default::onward.OnwardWarning")
def test_without_a_best_the_default_is_the_last_and_says_so(cli):
    cli("train", SMALL, "--monitor", "null")
    with pytest.warns(onward.OnwardWarning, match="last weights"):
        assert_same_weights(onward.load("runs/small").state_dict(), onward.load_weights("runs/small", "last"))
    with pytest.raises(onward.StoreError, match="no best checkpoint"):
        onward.load("runs/small", "best")
    tested = cli("test", "runs/small")
    assert tested.json()["scores"] == result("runs/small")["test"]
    assert tested.err == "onward: warning: no validation of runs/small was ranked, so its last weights are used\n"


@pytest.mark.filterwarnings("default::onward.OnwardWarning")
def test_derived_settings_rebuild_the_model_without_the_training_data(cli):
    classes = ["{", "007", "NA", "1e3", "null", "no", "", " ", "a: b\n", "#", "é\x85😀", "}"]
    Path("train.json").write_text(json.dumps(classes))
    Path("other.json").write_text("[1, 2, 3]")
    assert cli("train", named(derives), "--data", "train.json", "--run-dir", "run").status == 0
    assert cli("resume", "run").status == cli("train", named(derives), "--data=train.json", "--run-dir=run").status == 0
    fallback = cli("test", "run")
    assert (fallback.json()["split"], fallback.json()["scores"]["loss"]) == ("val", result("run")["best"]["score"])
    assert "validation data is scored" in fallback.err
    Path("train.json").unlink()
    assert onward.load("run").out_features == len(classes)
    assert (received["classes"], received["letters"]) == (classes, "".join(classes))
    for flag in ("--test-data", "--data"):
        assert cli("test", "run", flag, "other.json").json()["scores"]["rows"] == 3


def test_an_exception_in_the_users_code_keeps_its_traceback(cli):
    Path("faulty.py").write_text("def job(n: int = 0):\n    return 1 / n")
    Path("needy.py").write_text("import a_module_that_is_absent")
    with pytest.raises(ZeroDivisionError):
        cli("train", "faulty.py:job")
    for name in ("needy:job", "needy.py:job"):
        with pytest.raises(ModuleNotFoundError, match="a_module_that_is_absent"):
            cli("train", name)
    assert not Path("runs").exists()


def interrupted_while_building():
    signal.raise_signal(signal.SIGINT)


def _command(*arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(arguments))


def test_ctrl_c_before_training_exits_with_130(tmp_path, run_dir):
    arguments = ["train", f"{__name__}:interrupted_while_building", "--run-dir", str(run_dir)]
    assert run(_command, *arguments, output=tmp_path / "output") == 130
    assert (tmp_path / "output").read_text() == "onward: interrupted\n"
    assert not run_dir.exists()
