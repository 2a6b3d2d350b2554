"""A run whose run.json is damaged or gone opens and resumes from its checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import onward
from onward import OnwardWarning, StoreError, UsageError
from tests.support import Crash, CrashAt, assert_same_run, assert_same_weights, classifier, folder_content
from tests.support.cli import cli, named, small  # noqa: F401
from tests.support.released import FIXTURES
from tests.support.released import trainer as format_1_trainer


def edited(change):
    return lambda file: file.write_text(json.dumps(change(json.loads(file.read_text()))))


DAMAGE = {
    "deleted": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:200]),
    "zeros": lambda file: file.write_bytes(bytes(512) + file.read_bytes()[512:]),
    "a list": edited(list),
    "a key lost": edited(lambda info: {key: value for key, value in info.items() if key != "settings"}),
    "a wrong type": edited(lambda info: info | {"horizon": None}),
}


def trainer(until="3 epochs", **options):
    """Unseeded, and with a schedule over the horizon: both are kept in run.json."""
    return classifier(until, seed=None, objective={"schedule": onward.Cosine(final=0.1)}, **options)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_it_resumes_exactly_and_the_file_is_written_anew(damage, run_dir, tmp_path):
    for folder in (run_dir, tmp_path / "sound"):
        with pytest.raises(Crash):
            trainer(hooks=[CrashAt(12)], save_every="5 steps").fit(folder)
    trainer("4 epochs").fit(tmp_path / "sound")
    damage(run_dir / "run.json")
    resumed = trainer("4 epochs")
    torch.seed()
    with pytest.warns(OnwardWarning, match=r"run\.json.*going by the checkpoint of step 10"):
        resumed.fit(run_dir)
    assert_same_run(tmp_path / "sound", run_dir)
    assert "going by the checkpoint" in (run_dir / "log.txt").read_text()
    assert trainer("4 epochs").fit(run_dir).step == 20


def test_weights_load_and_changed_settings_are_still_refused(run_dir):
    result = trainer().fit(run_dir)
    expected = {which: onward.load_weights(run_dir, which) for which in ("best", "last", 0)}
    DAMAGE["cut"](run_dir / "run.json")
    before = folder_content(run_dir)
    for which, weights in expected.items():
        with pytest.warns(OnwardWarning, match="not valid JSON"):
            assert_same_weights(onward.load_weights(run_dir, which), weights)
    with pytest.warns(OnwardWarning), pytest.raises(UsageError, match=r"lr.* was 0\.01 and is now 0\.5"):
        trainer(lr=0.5).fit(run_dir)
    assert folder_content(run_dir) == before
    with pytest.warns(OnwardWarning, match="not valid JSON"):
        assert trainer().fit(run_dir) == result


def test_a_run_of_the_first_release_resumes_with_a_word_on_its_horizon(tmp_path):
    sound, damaged = (shutil.copytree(FIXTURES / "format-1", tmp_path / name) for name in ("sound", "damaged"))
    format_1_trainer().fit(sound)
    (damaged / "run.json").unlink()
    with pytest.warns(OnwardWarning, match="lacks the limit that the run first started with"):
        assert onward.replay(damaged, 13, trainer=format_1_trainer()).step == 13
    with pytest.warns(OnwardWarning, match="lacks the limit that the run first started with"):
        format_1_trainer().fit(damaged)
    assert_same_run(sound, damaged)


@pytest.mark.filterwarnings("ignore:.*going by the checkpoint:onward.OnwardWarning")
def test_the_commands_work_or_say_how_to_go_on(cli):  # noqa: F811
    assert cli("train", named(small), "--run-dir", "run").status == 0
    scores = cli("test", "run").out
    DAMAGE["zeros"](Path("run/run.json"))
    assert cli("test", "run").out == scores
    assert "start the run again, which rebuilds that file" in cli("status", "run").out
    assert cli("resume", "run").status == 0
    assert cli("status", "run", "--json").json()[0]["state"] == "finished"


def test_checkpoints_of_another_program_do_not_make_a_folder_a_run(tmp_path):
    (tmp_path / "checkpoints/step-00000005").mkdir(parents=True)
    (tmp_path / "checkpoints/step-00000005/manifest.json").write_text("{}")
    before = folder_content(tmp_path)
    with pytest.raises(StoreError):
        trainer().fit(tmp_path)
    assert folder_content(tmp_path) == before
