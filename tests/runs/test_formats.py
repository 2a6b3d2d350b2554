"""A run folder of each released format must open, whole, and resume. The fixtures are never rewritten."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import onward
from onward import Objective, Review, Trainer, Validate
from onward.config.recipe import Recipe
from onward.tools.status import statuses
from tests.support import CPU, checkpoint_steps, folder_content, lines, tensorboard_events

FIXTURES = Path(__file__).parents[1] / "fixtures"


def trainer(until="4 epochs", hooks=()):
    """Free of random numbers, which differ between versions of torch. Every part of the format is in use."""

    def review(model, batch, ctx):
        output = model["layer"](batch) + (0 if ctx.carry is None else ctx.carry["level"])
        loss = (output - 1).square().mean() + (not ctx.training and ctx.epoch == 2) * 9
        return Review(loss, scalars={"output": output}, carry={"level": output.mean() / 4})

    model = nn.ModuleDict({"layer": nn.Linear(2, 2, dtype=torch.float64)})
    model["layer"].load_state_dict({"weight": torch.tensor([[0.5, -0.25], [0.125, 1]]), "bias": torch.zeros(2)})
    data = onward.chunked(list(torch.linspace(-1, 1, 24, dtype=torch.float64).view(2, 1, 6, 2)), 3)
    objective = Objective(review, torch.optim.Adam(model.parameters(), 0.1), clip=1, schedule=onward.Cosine(final=0.5))
    hooks = [onward.EMA(0.5), onward.Prune(0.25, end="2 steps"), onward.BackOff(1, 0.5, times=1), *hooks]
    options = {"validate": Validate(data), "test": data, "log_every": 3, "seed": 0, "compute": CPU}
    return Trainer(model, objective, data, until=until, hooks=hooks, **options)


@pytest.fixture
def paused(tmp_path):
    """Paused at step 13 of 16: in a sequence, in a log window, and after a back-off."""
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "paused")


def test_format_1_opens(paused):
    assert checkpoint_steps(paused) == [0, 12, 13]
    assert onward.load_weights(paused, 0)["layer.weight"].tolist() == [[0.5, -0.25], [0.125, 1]]
    for average, split in ((False, "val"), (True, "val/ema")):
        fresh = trainer()
        fresh.model.load_state_dict(onward.load_weights(paused, 12, average=average))
        assert fresh.evaluate()["loss"] == pytest.approx(lines(paused, split)[-1]["loss"], abs=1e-12)


@pytest.mark.parametrize(
    "change",
    [
        lambda made: setattr(made, "until", "1k tokens"),
        lambda made: setattr(made, "save_every", "9 samples"),
        lambda made: setattr(made.objectives[""], "schedule", onward.Cosine() * onward.Warmup("9 tokens")),
        lambda made: made.hooks.append(onward.SWA("9 tokens")),
    ],
)
def test_format_1_has_no_counts_and_refuses_durations_in_them(change, paused):
    before, changed = folder_content(paused), trainer()
    change(changed)
    with pytest.raises(onward.UsageError, match=r"do not say how many (tokens|samples) it has seen"):
        changed.fit(paused, accept_changes=True)
    assert {name: content for name, content in folder_content(paused).items() if name in before} == before
    trainer().fit(paused)
    assert statuses([str(paused)])[0].tokens is None
    with pytest.raises(onward.UsageError, match="do not say how many tokens"):
        trainer("1k tokens").fit(paused)


def test_format_1_resumes_as_an_unbroken_run_would(paused):
    resumed, unbroken = trainer(), trainer()
    history = resumed.fit(paused).history
    assert history == [pytest.approx(line, abs=1e-9) for line in unbroken.fit().history]
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=1e-9)
    assert [line["step"] for line in lines(paused, name="timings.jsonl") if line.get("event") == "resume"] == [13]
    assert [event.step for event in tensorboard_events(paused).Tensors("val/loss")] == [4, 8, 12, 16]


def test_a_finished_run_of_format_1_gives_its_result_and_can_be_extended(tmp_path):
    finished = shutil.copytree(FIXTURES / "format-1-finished", tmp_path / "finished")
    found, expected = trainer().fit(finished), trainer().fit()
    assert (found.step, found.reason, found.best.step) == (16, "reached 4 epochs", expected.best.step)
    assert found.test == pytest.approx(expected.test, abs=1e-9)
    assert trainer("5 epochs").fit(finished).step == 20


def with_a_frozen_bias():
    frozen = trainer()
    frozen.model["layer"].bias.requires_grad_(False).fill_(0.25)
    return frozen


def test_format_2_opens_and_resumes(tmp_path):
    """It was written with a lower threshold for a file of frozen tensors, and crashed after step 13."""
    crashed = shutil.copytree(FIXTURES / "format-2", tmp_path / "crashed")
    assert (crashed / "checkpoints" / "step-00000013" / "model.frozen-1.safetensors").exists()
    assert onward.load_weights(crashed, 13, average=True)["layer.bias"].tolist() == [0.25, 0.25]
    history = with_a_frozen_bias().fit(crashed).history
    assert history == [pytest.approx(line, abs=1e-9) for line in with_a_frozen_bias().fit().history]


def with_every_setting():
    model, data = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), [(torch.ones(4, 2), torch.ones(4, 2))]
    curves = onward.Warmup("1 step") * onward.Linear() * onward.Cosine() * onward.Milestones(["1 step"])
    tasks = [onward.MultiClass(mixup=onward.Mixup()), onward.Binary(), onward.MultiLabel(), onward.Regression()]
    objectives = {
        type(task).__name__: Objective(task, torch.optim.SGD(model.parameters()), schedule=curves) for task in tasks
    }
    hooks = [
        *(onward.EMA(), onward.SWA(), onward.Prune(0.5), onward.BackOff(1), onward.Reinitialise("0", "9 steps")),
        *(onward.EarlyStop(1), onward.Target(0), onward.GiveUp(0, "9 steps"), onward.NoImprovement("9 steps")),
        *(onward.MinRate(1e-9), onward.TimeLimit("1 h"), onward.Anneal("model.1.p", onward.Piecewise({"1 step": 0}))),
    ]
    validate = Validate(data, monitor="Binary/loss")
    options = {"hooks": hooks, "validate": validate, "recover": "rollback", "seed": 0, "compute": CPU}
    return Trainer(model, objectives, onward.chunked(data, None), until="1 step", **options)


def test_the_settings_of_format_1_keep_their_names_and_spelling(tmp_path):
    """One that is added, renamed or spelled otherwise would make every older run look changed, and be refused."""
    with_every_setting().fit(tmp_path, progress=False)
    found = json.loads((tmp_path / "run.json").read_text())["settings"]
    ours = {name: value for name, value in found.items() if not re.search(r"optimizer\.(?!schedule|clip|param)", name)}
    assert ours == json.loads((FIXTURES / "format-1-settings.json").read_text())


@pytest.mark.parametrize("recipe", ["digits", "text", "audio"])
def test_the_recipes_of_format_1_keep_their_settings_and_defaults(recipe):
    """A new default changes `onward train`. A new setting must be null, which is what an older run has for it."""
    flags = [] if recipe == "digits" else [("data", "/data")]
    found = Recipe(recipe).resolve({}, "", flags)
    assert found == dict.fromkeys(found) | json.loads((FIXTURES / "format-1-recipes.json").read_text())[recipe]
