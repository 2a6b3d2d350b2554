"""What `check` and `profile` say of capturing."""

from onward import Compute
from onward.tools.profile import profile
from tests.support import assert_same_weights, classifier, classify
from tests.support.graphs import linear, scaled_by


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
