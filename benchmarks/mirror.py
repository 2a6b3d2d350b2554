"""The time per step of a run in a bucket over that of a local run: between saves, and while a checkpoint goes up.

    python benchmarks/mirror.py [--megabytes 200] [--width 512] [--rounds 5] [--url URL]

Local and mirrored runs take turns, with one thread for torch. The steps are an MLP's, and a hook adds the state that
makes a checkpoint large. Without `--url` the bucket is SeaweedFS on loopback, whose `weed` must be on the PATH; the
server then takes a core of its own, so it needs three to leave the trainer and its upload alone.
"""

import argparse
import os
import secrets
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from onward import Compute, Hook, Objective, Review, Trainer

sys.path.insert(0, str(Path(__file__).parents[1]))

QUIET = 2.0  # seconds of steps with nothing in the background


class Phases(Hook):
    """Times steps in quiet, asks for a save, and times them while it is written and while it is uploaded."""

    def __init__(self, megabytes, seconds):
        self.ballast, self.seconds = torch.rand(megabytes * 10**6 // 4), seconds
        self.began = self.saved = None

    def state_dict(self):
        return {"ballast": self.ballast}

    def load_state_dict(self, state):
        self.ballast = state["ballast"]

    def start(self, trainer):
        self.folder = trainer._fit_state.folder

    def phase(self):
        if self.saved is not None and not (self.folder.path / "checkpoints" / f"step-{self.saved:08d}").exists():
            return "writing"
        mirror = self.folder.mirror and self.folder.mirror._thread
        return "uploading" if mirror and mirror._done < mirror._requested else "quiet"

    def before_step(self, trainer):
        self.mark = time.perf_counter()

    def after_step(self, trainer):
        now, phase = time.perf_counter(), self.phase()
        self.seconds[phase].append(now - self.mark)
        if phase != "quiet" or self.began is None:
            self.began = now
        elif now - self.began > QUIET:
            if self.saved is not None:
                self.ballast = self.ballast[:0]  # the last checkpoint is not measured
                trainer.stop("measured")
            self.saved = trainer.step
            trainer.save()


def run(run_dir, options, seconds):
    width = options.width
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    objective = Objective(lambda model, x, ctx: Review(model(x).square().mean()), torch.optim.SGD(model.parameters()))
    settings = {"until": "1 h", "save_every": "1 h", "hooks": [Phases(options.megabytes, seconds)]}
    Trainer(model, objective, [torch.randn(64, width)], compute=Compute("cpu"), **settings).fit(run_dir, progress=False)


def main():
    from tests.support.s3 import S3Server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--url", help="a place of your own for the runs, which are left there")
    options = parser.parse_args()
    torch.set_num_threads(1)
    local, mirrored = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["ONWARD_CACHE"] = str(folder / "cache")
        if options.url is None:
            server = stack.enter_context(S3Server(folder / "server"))
            os.environ.update(server.environment)
            options.url = server.url()
        for number in range(options.rounds):
            run(folder / f"local-{number}", options, local)
            run(f"{options.url}/{secrets.token_hex(4)}", options, mirrored)
    usual = statistics.mean(local["quiet"])
    print(f"a local step with nothing in the background: {usual * 1e3:.2f} ms")
    for name, phases in (("local", local), ("mirrored", mirrored)):
        for phase, seconds in phases.items():
            print(
                f"{name}, {phase}: mean {statistics.mean(seconds) / usual:.3f}x, median "
                f"{statistics.median(seconds) / statistics.median(local['quiet']):.3f}x, for {sum(seconds):.1f} s"
            )
    lost = sum(sum(each) - len(each) * usual for phase, each in mirrored.items() if phase == "uploading")
    print(f"each upload of {options.megabytes} MB costs training {lost / (2 * options.rounds):.2f} s")


if __name__ == "__main__":
    main()
