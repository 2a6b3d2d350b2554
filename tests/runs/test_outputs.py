import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

import onward
from onward import UsageError
from onward.runs.locate import open_run
from onward.runs.outputs import Output
from tests.support import (
    Crash,
    CrashAt,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    folder_content,
    scripted,
    walker,
)
from tests.support.cli import cli, derives, named, small  # noqa: F401
from tests.support.hidden_state import AfterStep


@pytest.fixture(scope="module")
def _two_runs(tmp_path_factory):
    from onward.cli.main import main

    folder = tmp_path_factory.mktemp("outputs")
    for lr, name in ((0.1, "mine"), (0.2, "other")):
        assert main(["train", named(small), "--epochs=1", f"--lr={lr}", f"--run-dir={folder / name}", "--quiet"]) == 0
    return folder


@pytest.fixture
def runs(cli, _two_runs):  # noqa: F811
    shutil.copytree(_two_runs, ".", dirs_exist_ok=True)
    return cli


@pytest.mark.parametrize(
    ("command", "out", "file"),
    [
        (["export"], "a.safetensors", "a.safetensors"),
        (["predict"], "a.csv", "a.csv"),
        (["report"], "a.html", "a.html"),
        (["test"], "a", "a/logits.csv"),
        (["replay", "--step", 2], "a", "a/batches.pt"),
    ],
)
def test_a_tool_replaces_only_what_it_wrote_for_the_same_run(runs, command, out, file):
    def write(run, *more, to=out):
        return runs(*command, run, "--out", to, *more)

    assert write("mine").status == write("mine").status == 0
    before = folder_content(".")
    write("other").refused("for another run", "--overwrite")
    write("mine", "--overwrite", to=f"other/checkpoints/step-00000005/{out}").refused("checkpoints")
    assert folder_content(".") == before
    for more in (["--overwrite"], []):
        assert (done := write("other", *more)).status == 0, done.err
    Path(file).write_text("corrected by hand")
    write("other").refused("changed since", "--overwrite")
    assert Path(file).read_text() == "corrected by hand"


@pytest.mark.parametrize(
    ("command", "out"), [("export", "a.safetensors"), ("predict", "a.csv"), ("report", "a.html"), ("test", "a")]
)
def test_a_copy_of_a_run_is_another_run(runs, command, out):
    assert runs(command, "mine", "--out", out).status == 0
    shutil.copytree("mine", "copy")
    Path("link").symlink_to("mine")
    assert runs("resume", "copy", "--epochs", 2).status == 0
    before = folder_content(".")
    runs(command, "copy", "--out", out).refused("for another run", "--overwrite")
    assert folder_content(".") == before
    assert runs(command, "link", "--out", out).status == 0
    assert runs(command, "copy", "--out", out, "--overwrite").status == runs(command, "copy", "--out", out).status == 0
    runs(command, "mine", "--out", out).refused("for another run")


def test_a_copy_of_a_whole_project_replaces_its_own_outputs(runs):
    shutil.copytree("mine", "project/run")
    onward.export("project/run", "project/out/a.safetensors")
    assert str(Path.cwd()) not in Path("project/out/.onward-outputs").read_text() + Path("mine/run.json").read_text()
    shutil.copytree("project", "second")
    assert onward.export("second/run", "second/out/a.safetensors", checkpoint=0).step == 0


def test_a_run_in_a_buckets_layout_may_be_moved_and_linked_as_any_folder(tmp_path):
    classifier("2 steps").fit(f"file://{tmp_path}/run", progress=False)
    onward.export(tmp_path / "run", out := tmp_path / "a.safetensors")
    (tmp_path / "link").symlink_to((tmp_path / "run").rename(tmp_path / "moved"))
    assert onward.export(tmp_path / "moved", out).step == onward.export(tmp_path / "link", out).step == 2
    with pytest.raises(UsageError, match="for another run"):
        onward.export(shutil.copytree(tmp_path / "moved", tmp_path / "copy"), out)


def test_an_output_that_was_noted_without_its_runs_place_is_replaced(runs):
    onward.export("mine", "a.safetensors")
    (notes := Path(".onward-outputs")).write_text(json.dumps(json.loads(notes.read_text())[:3]) + "\n")
    assert onward.export("mine", "a.safetensors", checkpoint=0).step == 0


def test_a_scripts_predictions_replace_its_own_runs_at_each_start(cli):  # noqa: F811
    def script(run, **options):
        trainer = classifier("2 steps")
        trainer.fit(run, progress=False, config={"labels": "labels.csv"})
        for out in ("guesses.csv", "first/guesses.csv"):
            trainer.predict([torch.ones(2, 4)], out, **options)
        return trainer

    Path("labels.csv").write_text("precious")
    script("first")
    script("first")
    with pytest.raises(UsageError, match="for another run"):
        script("second")
    shutil.copytree("first", "copy")
    with pytest.raises(UsageError, match="for another run"):
        script("copy")
    with pytest.raises(UsageError, match="reads as labels"):
        script("second", overwrite=True).predict([torch.ones(2, 4)], "labels.csv", overwrite=True)
    assert Path("labels.csv").read_text() == "precious"


def test_an_output_is_known_on_another_machine_and_through_a_link(runs):
    onward.export("mine", "out/a.safetensors")
    shutil.copytree("out", "mounted")
    shutil.move("mine", "moved")
    assert onward.export("moved", "mounted/a.safetensors", checkpoint=0).step == 0
    Path("link.safetensors").symlink_to("other/checkpoints/step-00000005/model.safetensors")
    with pytest.raises(UsageError, match="checkpoints"):
        onward.export("moved", "link.safetensors", overwrite=True)
    with pytest.raises(UsageError, match="checkpoints"):
        walker("1 step").fit("other/checkpoints/step-00000005/run")


@pytest.mark.parametrize("place", ["labels.csv", "clips/a.csv", "clips", "run/metrics.jsonl", "run"])
def test_not_even_overwrite_replaces_what_a_run_reads_or_records(cli, place):  # noqa: F811
    Path("clips").mkdir()
    for name in ("labels.csv", "clips/a.csv", "guesses.csv"):
        Path(name).write_text("precious")
    config = {"data": {"train": ["labels.csv"], "audio": "clips"}, "root": ".", "output": "guesses.csv"}
    walker("1 step").fit("run", config=config, progress=False)
    options = {"runs": [open_run("run").info()], "overwrite": True, "beside_records": True}
    with pytest.raises(UsageError, match=r"the run reads as data|its own records"):
        Output(place, **options)
    Output("guesses.csv", **options).write_text("guessed")
    assert Path("guesses.csv").read_text() == "guessed"


def test_nothing_takes_the_place_of_a_recipes_data_that_is_away(cli):  # noqa: F811
    Path("labels.csv").write_text('["a", "b"]')
    assert cli("train", named(derives), "--data", "labels.csv", "--run-dir", "run").status == 0
    Path("labels.csv").unlink()
    cli("predict", "run", "--out", "labels.csv").refused("the run reads as data")


def test_other_programs_files_of_the_same_names_make_no_run_or_checkpoint(tmp_path):
    for name in ("run.json", "mirror.json", "manifest.json", "state.json", "checkpoints/step-1/state.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    Output(tmp_path / "checkpoints/a.csv").write_text("new")
    assert (tmp_path / "checkpoints/a.csv").read_text() == "new"


def test_a_folder_never_loses_files_that_its_replacement_lacks(runs):
    Path("notes").mkdir()
    Path("notes/thesis.tex").write_text("precious")
    runs("replay", "mine", "--step", 2, "--out", "notes", "--overwrite").refused("thesis.tex")
    assert os.listdir("notes") == ["thesis.tex"]


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(UsageError, match="exists"), Output(tmp_path / "a.csv").staged() as partial:
        partial.write_text("new")
        (tmp_path / "a.csv").write_text("precious")
    assert (tmp_path / "a.csv").read_text() == "precious"


def test_extending_a_run_keeps_the_best_that_it_had_finished_with(run_dir):
    def make(steps, *hooks):
        validate = onward.Validate([torch.ones(1)], every="2 steps")  # so step 3 is scored only as the run ends
        return scripted([5, 5, 1, 4, 4, 3, 3, 2], f"{steps} steps", hooks=hooks, save_every=1, validate=validate)

    assert make(3).fit(run_dir, progress=False).best.step == 3
    with pytest.raises(Crash):  # before any checkpoint knows of that end
        make(6, CrashAt(3)).fit(run_dir, progress=False)
    make(6).fit(run_dir, progress=False)
    assert make(12).fit(run_dir, progress=False).best.step == 8
    assert checkpoint_steps(run_dir) == [0, 3, 6, 8, 11, 12]
    assert onward.load_weights(run_dir, 3)["w"] == -3


@pytest.mark.parametrize(
    ("first", "then", "kept"),
    [
        (3, None, [0, 1, 2, 3, 7, 8]),
        (3, 1, [0, 1, 7, 8]),
        ("all", None, list(range(9))),
        (onward.Keep(2, "3 steps"), None, [0, 1, 2, 3, 6, 7, 8]),
    ],
)
def test_a_resume_without_keep_keeps_what_the_run_kept(first, then, kept, run_dir):
    for steps, keep in ((4, first), (8, then)):
        scripted([1, 2, 3, 4], f"{steps} steps", keep=keep, save_every=1).fit(run_dir, progress=False)
    assert checkpoint_steps(run_dir) == kept


def keeping(steps: int = 4, keep: int = 1):
    return scripted([1, 2, 3, 4], f"{steps} steps", keep=keep, save_every=1)


def test_a_recipes_default_for_keep_deletes_nothing(cli):  # noqa: F811
    for flags in (["--keep", 3], ["--steps", 8]):
        assert cli("train", f"{__name__}:keeping", "--run-dir", "run", *flags).status == 0
    assert checkpoint_steps("run") == [0, 1, 2, 3, 7, 8]


def test_a_paused_fit_without_a_folder_is_saved_and_goes_on(cli, capsys):  # noqa: F811
    def make(pause_at=None):
        return classifier(hooks=[AfterStep(lambda t: t.step == pause_at and os.kill(os.getpid(), signal.SIGTERM))])

    with pytest.raises(SystemExit, match="143"):
        make(7).fit(progress=False)
    (folder,) = Path("runs").absolute().iterdir()
    assert f"step 7 is saved in {folder}" in capsys.readouterr().err
    resumed, unbroken = make(), make()
    assert resumed.fit(folder, progress=False).history == unbroken.fit(progress=False).history
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
    assert open_run(folder).attempts()[-1].step == 7


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
@pytest.mark.parametrize(
    "name", ["run.json", "timings.jsonl", "config.yaml", "mirror.json", "checkpoints/step-00000005/manifest.json"]
)
def test_an_odd_file_gets_words_and_hides_no_other_run(runs, name):
    file, sound = Path("mine", name), Path("mine/run.json").read_text()
    nested = sound.replace('"settings": {', f'"settings": {{"config.a": {"[" * 600 + "]" * 600},')
    for text in ("[" * 5000, nested if name == "run.json" else "a: " + "[" * 600 + "]" * 600, None):
        file.write_text(text) if text else file.unlink()
        assert re.search(r"other +finished", runs("status", ".").out)
        assert "wrote a.html" in runs("report", ".", "--out", "a.html").err
        assert runs("resume", "mine", "--print-config").status in (0, 1, 2)
    if name == "timings.jsonl":
        assert re.search(r"mine +finished", runs("status", ".").out)


def test_a_config_that_cannot_be_walked_is_refused(run_dir):
    deep, shared, words = {}, {}, [str(number) for number in range(1000)]
    for _ in range(5000):
        deep = {"a": [deep]}
    for _ in range(30):
        shared = {"a": shared, "b": shared}
    for config, words_of_error in ((deep, "levels deep"), (shared, "expand to more than")):
        with pytest.raises(UsageError, match=words_of_error):
            walker("1 step").fit(run_dir, config=config)
    assert not run_dir.exists()
    walker("1 step").fit(config={"source": words, "target": words}, progress=False)
