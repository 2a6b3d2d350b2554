"""`test`, `predict`, `export` and `load` refuse a recipe that no longer builds the run."""

import sys
from pathlib import Path

import pytest

import onward
from tests.support.cli import cli  # noqa: F401

# ruff: noqa: F811

RECIPE = """
import torch
from torch import nn
import onward

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(2, 8), nn.ReLU()), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x * 1.0))

def job(batch_size: int = 4) -> onward.Trainer:
    def batches(seed):
        print("building", seed, file=open("built.txt", "a"))
        x = torch.randn(16, 2, generator=torch.Generator().manual_seed(seed))
        return list(zip(x.split(batch_size), (x[:, 0] > 0).long().split(batch_size)))

    model = Net()
    task = onward.MultiClass(nn.CrossEntropyLoss(label_smoothing=0.0))
    objective = onward.Objective(task, torch.optim.Adam(model.parameters(), 0.03))
    validate, test = onward.Validate(lambda: batches(1)), lambda: batches(2)
    return onward.Trainer(model, objective, lambda: batches(0), until="2 epochs", validate=validate, test=test)
"""
COMMANDS = {"test": [], "predict": [], "export": ["--out", "model.pt2"]}


@pytest.fixture
def edit(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert old in RECIPE
        Path("edited_job.py").write_text(RECIPE.replace(old, new))
        sys.modules.pop("edited_job", None)

    write()
    assert cli("train", "edited_job.py:job", "--run-dir", "run").status == 0
    yield write
    sys.modules.pop("edited_job", None)


@pytest.mark.parametrize("change", [("nn.ReLU()", "nn.Sigmoid()"), ("x * 1.0", "x * 2.0")], ids=["a module", "forward"])
def test_another_model_is_refused_until_that_is_accepted(change, edit, cli):
    edit(*change)
    for command, options in COMMANDS.items():
        cli(command, "run", *options).refused("no longer builds the run", "--accept-changes")
    with pytest.raises(onward.UsageError, match="output norm"):
        onward.load("run")
    assert onward.load("run", accept_changes=True) is not None
    assert cli("test", "run", "--accept-changes").status == 0


@pytest.mark.parametrize("change", [("label_smoothing=0.0", "label_smoothing=0.2"), ("batches(2)", "batches(3)")])
def test_another_loss_or_test_set_matters_to_the_test_alone(change, edit, cli):
    edit(*change)
    cli("test", "run").refused("no longer builds the run")
    assert cli("predict", "run").status == 0


@pytest.mark.parametrize("change", [("class Net", "# A remark.\nclass Net"), ("Net", "Network")])
def test_an_edit_that_changes_no_number_passes_with_and_without_flags(change, edit, cli):
    scores = cli("test", "run").json()["scores"]
    edit(*change)
    assert cli("test", "run").json()["scores"] == scores
    assert cli("predict", "run", "--batch-size", 2).status == 0


def test_no_data_is_built_to_load_unedited_code_and_none_is_needed(edit):
    Path("built.txt").unlink()
    onward.load("run")
    assert not Path("built.txt").exists()
    edit('print("building"', 'open("gone"); print("building"')
    assert onward.load("run") is not None


def test_without_data_the_structure_tells(edit):
    edit("nn.ReLU()), nn", "nn.Tanh()), nn")
    Path("run/witnesses.jsonl").unlink()
    with pytest.raises(onward.UsageError, match=r"had Linear, ReLU .* now has Linear, Tanh"):
        onward.load("run")
