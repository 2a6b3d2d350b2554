"""What a user does first, on a CUDA device and with default settings: the README, the recipes, and a kill."""

import pytest
import torch

import onward
from onward.cli.main import main
from tests.support import assert_same_run, crashing, lines
from tests.support.crashing import train as train_job
from tests.support.graphs import replayed_steps
from tests.support.pages import PAGES, run
from tests.support.recordings import three_classes, user_cache  # noqa: F401

pytestmark = pytest.mark.gpu


def test_the_readme_example_learns_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = run(PAGES[0], monkeypatch)
    assert script.model.weight.is_cuda and script.result.best.score > 0.9
    assert run(PAGES[0], monkeypatch).result == script.result


def recipe_flags(recipe, folder):
    if recipe == "text":
        (folder / "text.txt").write_text("to be, or not to be\n" * 80)
        return ["--data", folder / "text.txt", "--width", 8, "--batch-size", 4, "--epochs", 1]
    if recipe == "audio":
        three_classes(folder / "clips")
        return ["--data", folder / "clips", "--width", 4, "--mixup", 0.2, "--swa", "--epochs", 5]
    if recipe == "finetune":
        from tests.support.language_models import save_gpt2, shouts, write_rows

        model, data = save_gpt2(folder / "gpt2"), write_rows(folder / "rows.jsonl", shouts())
        return ["--model", model, "--data", data, "--lora", 2, "--batch-size", 2, "--epochs", 2]
    return ["--epochs", 1]


def train_recipe(recipe, run_dir, *flags):
    assert main(list(map(str, ["train", recipe, "--device", "cuda", "--run-dir", run_dir, *flags]))) == 0


@pytest.mark.parametrize("recipe", ["digits", "text", "audio", "finetune"])
def test_a_recipe_trains_on_the_gpu_and_repeats_itself(recipe, tmp_path):
    flags = recipe_flags(recipe, tmp_path)
    for name in ("first", "second"):
        train_recipe(recipe, tmp_path / name, *flags)
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert "cuda:0" in (tmp_path / "first" / "log.txt").read_text()


@pytest.mark.parametrize("recipe", ["digits", "text", "audio"])
def test_a_recipe_is_replayed(recipe, tmp_path, run_dir):
    train_recipe(recipe, run_dir, "--capture", *recipe_flags(recipe, tmp_path))
    assert replayed_steps(run_dir) >= lines(run_dir)[-1]["step"] - 6 > 0
    assert "eagerly" not in (run_dir / "log.txt").read_text()


def train_on_gpu(job, *arguments):
    """Runs in the child, in place of the harness's own function: all training methods at once."""

    def build():
        trainer = crashing.composed()
        trainer.compute = onward.Compute("cuda", "bf16", capture=job == "captured")
        return trainer

    crashing.JOBS[job] = build
    torch.cuda.synchronize()  # starts CUDA, in which most timed kills would otherwise fall
    train_job(job, *arguments)
    assert torch.cuda.max_memory_allocated() > 0


@pytest.mark.parametrize("job", ["eager", "captured"])
def test_kills_at_random_moments(job, tmp_path, monkeypatch):
    monkeypatch.setattr(crashing, "train", train_on_gpu)
    seconds, _ = crashing.unbroken(job, tmp_path / "unbroken")
    assert crashing.kill_until_done(job, tmp_path / "killed", seconds, seed=0) > 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert (replayed_steps(tmp_path / "unbroken") > 0) == (job == "captured")
