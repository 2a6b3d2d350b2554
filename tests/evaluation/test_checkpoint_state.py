"""A checkpoint is scored and used with all the state that belonged to it."""

import json

import pytest
import torch

import onward
from onward import Compute, Objective, OnwardWarning, Review, Trainer, UsageError, Validate
from tests.support import CPU, assert_same_weights, classifier
from tests.support.cli import cli  # noqa: F401
from tests.support.processes import run_ranks


class Drifting:
    """A review with a parameter outside the model, and with a state. Both move by 1 at each step."""

    def __init__(self):
        self.offset, self.seen = torch.nn.Parameter(torch.zeros(())), 0

    def __call__(self, model, batch, ctx):
        self.seen += ctx.training
        scalars = {"offset": self.offset, "seen": self.seen, "error": abs(ctx.step - 2)}
        return Review(0 * model(batch).sum() - self.offset, scalars=scalars)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def drifting() -> Trainer:
    model, review, data = torch.nn.Linear(1, 1), Drifting(), [torch.ones(1, 1)]
    return Trainer(
        model,
        Objective(review, torch.optim.SGD([*model.parameters(), review.offset], 1)),
        data,
        until="5 steps",
        validate=Validate(data, monitor="error"),
        test=data,
        predict=lambda model, batch, ctx: torch.tensor([[review.offset.item(), review.seen]]),
        compute=CPU,
    )


AT_THE_BEST = {"loss": -2, "offset": 2, "seen": 2, "error": 0}


def test_the_test_and_predictions_use_the_checkpoints_loss_parameters_and_review_state():
    trainer = drifting()
    assert trainer.fit(progress=False).test == AT_THE_BEST
    assert trainer.predict([torch.ones(1, 1)], checkpoint="best").outputs.tolist() == [[2, 2]]
    review = trainer.objectives[""].review
    assert (review.offset.item(), review.seen) == (5, 5)


def test_the_command_line_does_so_too(cli):  # noqa: F811
    cli("train", f"{__name__}:drifting", "--run-dir", "run")
    assert json.loads(cli("test", "run").out)["scores"] == AT_THE_BEST


@pytest.mark.parametrize("choice", [{}, {"checkpoint": "last"}, {"average": True}])
def test_a_run_in_memory_gives_the_weights_that_a_folder_would(tmp_path, choice):
    in_memory, on_disk = (classifier("4 epochs", lr=0.9, hooks=[onward.EMA(0.5)]) for _ in range(2))
    with pytest.raises(UsageError, match="has not been fitted"):
        in_memory.weights()
    result = in_memory.fit(progress=False)
    on_disk.fit(tmp_path, progress=False)
    assert result.best.step < result.step
    assert_same_weights(in_memory.weights(**choice), onward.load_weights(tmp_path, **choice))
    assert_same_weights(on_disk.weights(**choice), onward.load_weights(tmp_path, **choice))


class Holding(torch.nn.Module):
    """A review that holds the model, and the sum of its process's own batches."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("total", torch.zeros(()))

    def forward(self, model, batch, ctx):
        loss = model(batch).square().mean()
        self.total += batch.sum() * ctx.training
        return Review(loss, scalars={"total": self.total})


def on_two_processes(folder):
    data = [torch.full((1, 2), value) for value in (0.5, 1.0)]
    for shard in (False, True):
        found = []
        for run_dir in (None, folder / str(shard)):
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 4)
            objective = Objective(Holding(model), torch.optim.SGD(model.parameters(), 0.1))
            trainer = Trainer(model, objective, data, until="2 steps", test=data, compute=Compute("cpu", shard=shard))
            assert trainer.fit(run_dir, progress=False).test["total"] == (2 + 4) / 2
            found.append(trainer.weights("last"))
        assert_same_weights(*found)


def test_each_process_is_tested_with_its_own_review_state_and_gets_whole_weights(tmp_path):
    assert run_ranks(2, on_two_processes, tmp_path) == [0, 0]


def test_the_weights_serve_a_trainer_whose_review_has_another_state(tmp_path):
    drifting().fit(tmp_path, progress=False)
    model = torch.nn.Linear(1, 1)
    other = Trainer(model, Objective(Holding(model), torch.optim.SGD(model.parameters())), [], until="1 step")
    with pytest.warns(OnwardWarning, match="review state does not fit"):
        outputs = other.predict([torch.zeros(1, 1)], run_dir=tmp_path).outputs
    assert outputs.item() == onward.load_weights(tmp_path)["bias"].item()
