"""What the tests of both trackers share."""

import json
import math
import os
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch

import onward
from onward import Review
from tests.support import classifier, classify, lines

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(scope="module", autouse=True)
def offline():
    """No setting of the developer's own may send these runs anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def with_media(model, batch, ctx):
    review = classify(model, batch, ctx)
    media = {}
    if ctx.snapshot and not ctx.training:
        media = {
            "map": onward.Image(torch.tensor([[0.0, 1.0], [0.5, 2.0]])),
            "sound": onward.Audio(torch.tensor([0.0, 2.0, -1.0]), 8000),
            "note": "<b>plain</b>",
            "rows": onward.Table(["word", "count"], [["a", 1], ["b"]]),
            "spread": onward.Histogram(torch.tensor([-1.0, 0.5, 3.0])),
        }
    return Review(review.loss, scalars={"top@1": review.scalars["accuracy"], "gap": math.nan}, media=media)


def job(until="4 epochs", **options):
    return classifier(until, review=with_media, save_every="4 steps", log_every=2, **options)


class KillAt(onward.Hook):
    """Kills the trainer and all that it has started, as a lost machine does, once `ready()` has returned."""

    def __init__(self, step, ready=lambda: None):
        self.step, self.ready = step, ready

    def before_step(self, trainer):
        if trainer.step == self.step:
            self.ready()
            os.killpg(0, signal.SIGKILL)


def recorded(run_dir):
    """Each point of metrics.jsonl once, as (name, step, value). None stands for NaN."""
    return Counter(
        (f"{line['split']}/{name}", line["step"], value)
        for line in lines(run_dir)
        for name, value in line.items()
        if name not in ("step", "epoch", "split")
    )


def records(folder):
    """Those of each start of an offline run, as W&B's own reader gives them."""
    from wandb.util import get_core_path

    command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
    files = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))
    outputs = [
        subprocess.run([*command, "--run-file", file, file.parent], capture_output=True).stdout for file in files
    ]
    return [[json.loads(line) for line in output.splitlines()] for output in outputs]
