"""The runs in tests/fixtures, which releases wrote, and the trainers and the loop that they were written with."""

import shutil
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Objective, Review, Trainer, Validate

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAFE_GLOBALS = [onward.Keep, onward.Cosine]  # which `Remembers` needs


def fixture_run(name, folder):
    """Copies a run into `folder`, and gives its path; or for a bucket, its URL."""
    if (FIXTURES / name).is_dir():
        return shutil.copytree(FIXTURES / name, folder)
    shutil.unpack_archive(FIXTURES / f"{name}.zip", folder)
    return f"file://{folder}"


def trainer(until="4 epochs", hooks=()):
    """Uses every part of the format, and no random numbers, which differ between versions of torch."""

    def review(model, batch, ctx):
        output = model["layer"](batch) + (0 if ctx.carry is None else ctx.carry["level"])
        loss = (output - 1).square().mean() + (not ctx.training and ctx.epoch == 2) * 9
        return Review(loss, scalars={"output": output}, carry={"level": output.mean() / 4})

    model = nn.ModuleDict({"layer": nn.Linear(2, 2, dtype=torch.float64)})
    model["layer"].load_state_dict({"weight": torch.tensor([[0.5, -0.25], [0.125, 1]]), "bias": torch.zeros(2)})
    data = onward.chunked(list(torch.linspace(-1, 1, 24, dtype=torch.float64).view(2, 1, 6, 2)), 3)
    objective = Objective(review, torch.optim.Adam(model.parameters(), 0.1), clip=1, schedule=onward.Cosine(final=0.5))
    hooks = [onward.EMA(0.5), onward.Prune(0.25, end="2 steps"), onward.BackOff(1, 0.5, times=1), *hooks]
    options = {"validate": Validate(data), "test": data, "log_every": 3, "seed": 0, "compute": onward.Compute("cpu")}
    return Trainer(model, objective, data, until=until, hooks=hooks, **options)


def with_a_frozen_bias():
    """Wrote format-2, with a lower threshold for a file of frozen tensors, and crashed after step 13."""
    frozen = trainer()
    frozen.model["layer"].bias.requires_grad_(False).fill_(0.25)
    return frozen


class Remembers(onward.Hook):
    """Has objects of onward's own classes in its state. A checkpoint names those by their modules."""

    def __init__(self):
        self.state = {}

    def after_step(self, trainer):
        if trainer.step == 5:
            self.state = {"best": trainer.best, "keep": onward.Keep(3), "schedule": onward.Cosine}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def with_a_frozen_table():
    """Wrote format-2-bucket, and was paused by SIGTERM after step 13. Its checkpoints share the table's keys."""
    frozen = trainer(hooks=[Remembers()])
    frozen.model.table = nn.Parameter(torch.zeros(2**17, dtype=torch.float64), requires_grad=False)  # 1 MiB
    frozen.model.table[-1] = 7
    return frozen


class Fades(onward.Hook):
    """Shrinks the bias by less at each step. It has no `state_dict`, so its count is state that onward has to find."""

    def __init__(self):
        self.seen = {"steps": 0}

    def after_step(self, trainer):
        self.seen["steps"] += 1
        trainer.model["layer"].bias.data.mul_(1 - 0.5 / self.seen["steps"])


def with_undeclared_state():
    """Wrote format-3, and was paused by SIGTERM after step 13. `with_a_frozen_table` wrote format-3-bucket so."""
    return trainer(hooks=[Remembers(), Fades()])


class OwnLoop:
    """Wrote format-3-loop, and was paused by SIGTERM after step 13. It has what the tests use of a trainer."""

    def __init__(self):
        self.model = trainer().model
        self.rows = torch.linspace(-1, 1, 24, dtype=torch.float64).view(12, 2)

    def loss(self, rows):
        return (self.model["layer"](rows) - 1).square().mean()

    def evaluate(self):
        return {"loss": self.loss(self.rows).item()}

    def fit(self, run_dir, *, progress, pause_at=None):
        optimizer, tally = torch.optim.Adam(self.model.parameters(), 0.1), {"rows": 0}
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        state = {"model": self.model, "optimizer": optimizer, "scheduler": scheduler, "tally": tally}
        with onward.Run(run_dir, state, config={"lr": 0.1}, seed=0, log_every=3, progress=progress) as run:
            for _ in run.epochs(4):
                for rows in run.batches(DataLoader(self.rows, 3)):
                    optimizer.zero_grad()
                    (loss := self.loss(rows)).backward()
                    optimizer.step()
                    tally["rows"] += len(rows)
                    run.log(loss=loss, rows=tally["rows"])
                    if run.step + 1 == pause_at:
                        signal.raise_signal(signal.SIGTERM)
                scheduler.step()
                run.log("val", **self.evaluate())
