"""The recipes under `--capture`, and what `check` and `profile` say of capturing."""

import pytest

from onward import Compute
from onward.cli.main import main
from onward.tools.profile import profile
from tests.capture.test_obstacles import linear, scaled_by
from tests.support import assert_same_weights, classifier, classify, lines
from tests.support.graphs import replayed_steps
from tests.support.recordings import three_classes, user_cache  # noqa: F401


@pytest.mark.parametrize("recipe", ["digits", "text", "audio"])
def test_the_recipes_are_replayed(recipe, capturing, tmp_path, run_dir):
    (tmp_path / "text.txt").write_text("to be, or not to be\n" * 80)
    three_classes(tmp_path / "clips")
    flags = {
        "digits": ["--epochs", 1],
        "text": ["--data", tmp_path / "text.txt", "--width", 8, "--batch-size", 4, "--epochs", 1],
        "audio": ["--data", tmp_path / "clips", "--width", 4, "--mixup", 0.2, "--swa", "--epochs", 5],
    }
    command = ["train", recipe, "--capture", "--device", capturing().device, "--run-dir", run_dir, *flags[recipe]]
    assert main(list(map(str, command))) == 0
    assert replayed_steps(run_dir) >= lines(run_dir)[-1]["step"] - 6 > 0
    assert "eagerly" not in (run_dir / "log.txt").read_text()


def test_a_check_without_a_gpu_finds_the_obstacle_and_changes_nothing():
    trainer = linear(scaled_by(lambda x, ctx: x.abs().max().item()), compute=Compute("cpu", capture=True))
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    report = trainer.check()
    (finding,) = report.findings
    assert (report.ok, finding.kind) == (True, "capture") and "test_tools.py:" in finding.problem
    assert report.scope.endswith("capture=True would not work") and trainer.compute.capture
    assert_same_weights(trainer.model.state_dict(), before)


def test_a_check_of_a_sound_run_says_what_it_can_know():
    report = classifier(compute=Compute("cpu", capture=True)).check()
    assert report.findings == () and "only a GPU can tell" in report.scope
    assert "capture" not in classifier().check().scope


def test_a_profile_times_replays_against_ordinary_steps(capturing, tmp_path):
    text = str(profile(linear(classify, compute=capturing(capture=False)), tmp_path / "trace.json", steps=2))
    assert "CUDA graphs\n  capture=True would " in text and "replayed steps ran" in text
    text = str(
        profile(linear(scaled_by(lambda x, ctx: ctx.step), compute=capturing(capture=False)), tmp_path / "t.json")
    )
    assert "capture=True would not work; the step runs eagerly, not as a CUDA graph: it reads ctx.step" in text
