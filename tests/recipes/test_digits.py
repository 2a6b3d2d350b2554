"""The digits recipe, which is also the demo."""

import json
import os
import pty
import re
import select
import signal
import sys
import termios
from pathlib import Path

import pytest
import torch

import onward
from onward.cli.main import main
from onward.recipes.digits import splits
from tests.support import assert_same_run
from tests.support.cli import cli  # noqa: F401
from tests.support.processes import Job

# ruff: noqa: F811


def test_the_split_is_stratified_and_shares_no_image():
    parts = splits()
    assert [len(part) for part in parts] == [1078, 364, 355]
    images = torch.cat([part.tensors[0] for part in parts])
    assert (len(images.unique(dim=0)), images.min(), images.max()) == (1797, 0, 1)
    counts = torch.stack([part.tensors[1].bincount() for part in parts])
    assert counts.sum(0).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]  # as the UCI set lists them
    assert (counts[1:] - counts.sum(0) / 5).abs().max() < 1


def test_it_reads_at_least_97_percent_of_the_test_digits(cli):
    assert cli("train", "digits").status == 0
    images, labels = splits()[2].tensors
    accuracy = (onward.load("runs/digits")(images).argmax(1) == labels).double().mean().item()
    recorded = json.loads(Path("runs/digits/run.json").read_text())["result"]["test"]
    assert accuracy >= 0.97
    assert recorded["accuracy"] == pytest.approx(accuracy)
    assert cli("test", "runs/digits").json()["scores"] == recorded


def test_raising_the_epochs_gives_one_long_run(cli):
    for flags in (["--epochs", 1], ["--epochs", 3], ["--epochs", 3, "--run-dir", "long"]):
        assert cli("train", "digits", *flags).status == 0
    assert_same_run("long", "runs/digits")


@pytest.mark.parametrize("flags", ["--epochs 0", "--lr -1", "--lr nan", "--batch-size 0", "--device tpu"])
def test_senseless_settings_are_refused(cli, flags):
    cli("train", "digits", *flags.split()).refused(flags.split()[1])
    assert not Path("runs").exists()


def _train(run_dir):
    sys.exit(main(["train", "digits", "--epochs", "12", "--run-dir", run_dir]))


def _shown(terminal, pattern):
    text = ""
    while not re.search(pattern, text):
        assert select.select([terminal], [], [], 120)[0], text
        text += os.read(terminal, 4096).decode(errors="replace")
    return text


def test_on_a_terminal_it_shows_a_bar_and_goes_on_after_ctrl_c(cli, tmp_path, run_dir):
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 100))
    try:
        with Job(_train, str(run_dir), output=os.ttyname(device)) as job:
            _shown(terminal, r"\| *[1-9]\d*/408 \[")
            job.signal(signal.SIGINT)
            assert "Traceback" not in _shown(terminal, "start it again")
            assert job.wait() == 130
    finally:
        os.close(terminal)
        os.close(device)
    assert re.search(r"resuming .* from step [1-9]", cli("train", "digits", "--epochs", 12, "--run-dir", run_dir).err)
    cli("train", "digits", "--epochs", 12)
    assert_same_run("runs/digits", run_dir)
