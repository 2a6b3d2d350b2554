"""A run folder of each released format must open, whole, and resume. The fixtures are never rewritten."""

import functools
import json
import re

import pytest
import torch
from torch import nn

import onward
from onward import Objective, Trainer, Validate
from onward.cli.main import main
from onward.config.recipe import Recipe
from onward.runs.events import Finding, RestartChecked
from onward.runs.locate import open_run
from onward.tools.report import write_report
from onward.tools.report.history import History
from onward.tools.status import statuses
from tests.support import (
    CPU,
    assert_same_run,
    checkpoint_steps,
    folder_content,
    lines,
    released,
    tensorboard_events,
    walker,
)
from tests.support.buckets import download, keys_at, stray_keys
from tests.support.released import FIXTURES, SAFE_GLOBALS, fixture_run, trainer

TRAINERS = {
    "format-1": trainer,
    "format-2": released.with_a_frozen_bias,
    "format-2-bucket": released.with_a_frozen_table,
    "format-3": released.with_undeclared_state,
    "format-3-bucket": released.with_a_frozen_table,
}
UNFINISHED = TRAINERS | {"format-3-loop": released.OwnLoop}


@pytest.fixture(autouse=True)
def _ready_for_the_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    with torch.serialization.safe_globals(SAFE_GLOBALS):
        yield


def on_disk(run, scratch):
    return download(run, scratch) if isinstance(run, str) else run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Gives the folder of a fixture's run as this version trains it in one go."""

    @functools.cache
    def trained(name):
        UNFINISHED[name]().fit(folder := tmp_path_factory.mktemp(name), progress=False)
        return folder

    return trained


def is_written_alike(name, run, unbroken):
    """Tells whether torch and the processor are of the kind that wrote the fixture, so that every bit must agree.

    The fixture of format 1 has another last bit in a gradient's norm, at step 9 already.
    """
    then, now = (open_run(folder).info() for folder in (run, unbroken))
    alike = all(then.hardware[key] == now.hardware[key] for key in ("system", "cpu"))
    return alike and then.versions["torch"] == now.versions["torch"] and name != "format-1"


def assert_as_unbroken(run, unbroken, tmp_path, *, exactly):
    found = on_disk(run, tmp_path / "found")
    assert lines(found) == [pytest.approx(line, abs=1e-9) for line in lines(unbroken)]
    weights = [onward.load_weights(folder, "last") for folder in (found, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
    if exactly:
        assert_same_run(unbroken, found)


@pytest.mark.parametrize("name", [*UNFINISHED, "format-1-finished"])
def test_every_fixture_opens(name, tmp_path):
    run = fixture_run(name, tmp_path / "run")
    before, finished = folder_content(tmp_path / "run"), name.endswith("finished")
    logged = lines(tmp_path / "run", "val")
    best = min(logged, key=lambda line: line["loss"])
    (status,) = statuses([str(run)])
    assert (status.checkpoint, status.until, status.restarts) == (16 if finished else 13, "4 epochs", 0)
    assert (status.best.step, status.best.score) == (best["step"], best["loss"])
    assert not History(status).damaged
    assert write_report([str(run)], tmp_path / "report.html") == []
    assert name == "format-3-loop" or "back-off" in (tmp_path / "report.html").read_text("utf-8")
    fresh = UNFINISHED.get(name, trainer)()
    fresh.model.load_state_dict(onward.load_weights(run))
    assert fresh.evaluate()["loss"] == pytest.approx(best["loss"], abs=1e-12)
    assert folder_content(tmp_path / "run") == before


@pytest.mark.parametrize("name", UNFINISHED)
def test_every_fixture_resumes_as_an_unbroken_run_would(name, unbroken, tmp_path):
    run = fixture_run(name, tmp_path / "run")
    alike = is_written_alike(name, run, unbroken(name))
    UNFINISHED[name]().fit(run, progress=False)
    assert [attempt.step for attempt in open_run(run).attempts()] == [0, 13]
    assert_as_unbroken(run, unbroken(name), tmp_path, exactly=alike)
    if alike and name.startswith("format-3"):
        checks = [event for event in open_run(run).events() if isinstance(event, RestartChecked)]
        assert (checks[0].by, checks[0].outcome) == ("step", Finding.VERIFIED)


@pytest.mark.parametrize("step", [None, 12, 6], ids=["newest", "stored", "replayed"])
@pytest.mark.parametrize("name", TRAINERS)
def test_every_fixture_forks_as_an_unbroken_run_would(name, step, unbroken, tmp_path):
    run = fixture_run(name, tmp_path / "run")
    before, alike = folder_content(tmp_path / "run"), is_written_alike(name, run, unbroken(name))
    if step == 6 and name.startswith("format-3") and not alike:
        pytest.skip("a replay must give the bits of the log, and this run's depend on the processor")
    UNFINISHED[name]().fit(tmp_path / "fork", fork_from=run, fork_step=step, progress=False)
    assert open_run(tmp_path / "fork").info().forked_from.step == (step or 13)
    assert folder_content(tmp_path / "run") == before
    assert_as_unbroken(tmp_path / "fork", unbroken(name), tmp_path, exactly=alike)


@pytest.mark.parametrize("name", ["format-2-bucket", "format-3-bucket"])
def test_a_bucket_goes_on_sharing_its_frozen_weights_and_gives_back_onwards_own_objects(name, tmp_path):
    url, resumed = fixture_run(name, tmp_path / "run"), UNFINISHED[name]()
    resumed.fit(url, progress=False)
    assert [key[:15] for key in keys_at(url)[2] if re.search("frozen|shared", key)] == ["shared/a970785f"]
    assert stray_keys(url) == set()
    assert onward.load_weights(url, "last", average=True)["table"].sum() == 7
    state = resumed.hooks[-1].state
    assert (type(state["best"]), type(state["keep"]), state["schedule"]) == (onward.Best, onward.Keep, onward.Cosine)
    assert (state["best"].step, state["keep"].best) == (4, 3)


def scheduled(schedule: onward.Schedule | None = None, keep: onward.Keep | None = None, steps: int = 2) -> Trainer:
    return walker(f"{steps} steps", keep=keep or 1, objective={"schedule": schedule})


def as_an_earlier_version_named_classes(folder):
    """Checkpoints are left out, since they have checksums."""
    for file in (file for file in folder.rglob("*") if file.name in ("config.yaml", "run.json", "optuna.log")):
        text = re.sub(r"onward\.(Cosine|Linear)", r"onward.core.schedules.\1", file.read_text())
        file.write_text(text.replace("onward.Keep", "onward.store.keep.Keep"))


def test_a_sweep_and_its_trials_go_on_although_they_name_classes_by_modules_that_have_moved(tmp_path):
    def sweep(seeds):
        space, keep = {"schedule": [onward.Cosine, onward.Linear]}, {"class_path": "onward.Keep"}
        options = {"search": "random", "trials": 2, "seeds": seeds, "parallel": 0, "progress": False}
        return onward.sweep(scheduled, tmp_path / "sweep", space, settings={"keep": keep}, **options)

    sweep(1)
    as_an_earlier_version_named_classes(tmp_path / "sweep")
    assert "onward.core.schedules." in (tmp_path / "sweep/trial-0000/config.yaml").read_text()
    found = sorted((row["schedule"], row["state"]) for row in sweep(2))
    assert found == [("onward.Cosine", "finished")] * 2 + [("onward.Linear", "finished")] * 2
    trial, longer = str(tmp_path / "sweep/trial-0000"), str(tmp_path / "longer")
    assert main(["resume", trial, "--quiet"]) == 0
    assert main(["fork", trial, "--run-dir", longer, "--steps", "3", "--quiet"]) == 0
    assert checkpoint_steps(longer)[-1] == 3


@pytest.fixture
def paused(tmp_path):
    """Paused at step 13 of 16: in a sequence, in a log window, and after a back-off."""
    return fixture_run("format-1", tmp_path / "paused")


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


def test_format_1_goes_on_with_its_curves(paused):
    trainer().fit(paused)
    assert [event.step for event in tensorboard_events(paused).Tensors("val/loss")] == [4, 8, 12, 16]


def test_a_finished_run_of_format_1_gives_its_result_and_can_be_extended(tmp_path):
    finished = fixture_run("format-1-finished", tmp_path / "finished")
    found, expected = trainer().fit(finished), trainer().fit()
    assert (found.step, found.reason, found.best.step) == (16, "reached 4 epochs", expected.best.step)
    assert found.test == pytest.approx(expected.test, abs=1e-9)
    assert trainer("5 epochs").fit(finished).step == 20


def test_format_2_has_frozen_tensors_in_files_of_their_own(tmp_path):
    crashed = fixture_run("format-2", tmp_path / "crashed")
    assert (crashed / "checkpoints" / "step-00000013" / "model.frozen-1.safetensors").exists()
    assert onward.load_weights(crashed, 13, average=True)["layer.bias"].tolist() == [0.25, 0.25]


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
    """A new default changes `onward train`, unless no result depends on it, as on `save_every`.

    A new setting must be null, which is what an older run has for it.
    """
    flags = [] if recipe == "digits" else [("data", "/data")]
    found = Recipe(recipe).resolve({}, "", flags)
    released = json.loads((FIXTURES / "format-1-recipes.json").read_text())[recipe]
    assert found == dict.fromkeys(found) | {name: value for name, value in released.items() if name != "save_every"}
