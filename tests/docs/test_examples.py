"""The examples at a small size, through the command line, judged by what they log."""

import io
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from onward import Trainer
from onward.cli.main import main
from tests.support import lines, tensorboard_events

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def clips(tmp_path):
    """Short hums with a few harmonics."""
    folder, rng = tmp_path / "clips", np.random.default_rng(0)
    folder.mkdir()
    for number in range(36):
        time = np.arange(rng.integers(2000, 5000)) / 4000
        hum = sum(np.sin(2 * np.pi * harmonic * rng.uniform(100, 140) * time) / harmonic for harmonic in (1, 2, 3))
        soundfile.write(folder / f"{number}.wav", 0.3 * hum * np.hanning(len(time)), 4000)
    return folder


def test_gan(run_dir):
    assert main(["train", f"{EXAMPLES}/gan.py:gan", "--run-dir", str(run_dir), "--epochs", "30", "--width", "64"]) == 0
    assert {"discriminator/loss/real", "discriminator/accuracy", "generator/loss"} <= lines(run_dir, "train")[0].keys()
    distances = [line["distance"] for line in lines(run_dir, "val/ema")]
    assert len(distances) == 3
    assert distances[-1] < min(0.8 * distances[0], 0.5)
    events = tensorboard_events(run_dir)
    pictures = events.Tensors("val/ema/samples")
    assert [each.step for each in pictures] == [230, 460, 690]
    assert Image.open(io.BytesIO(pictures[-1].tensor_proto.string_val[2])).size == (320, 320)
    names = " ".join(node.name for node in events.Graph().node)
    assert "[generator]" in names
    assert "[discriminator]" in names


def test_denoiser(run_dir, clips):
    flags = [
        "--quiet",
        "--run-dir",
        str(run_dir),
        "--folder",
        str(clips),
        "--epochs",
        "26",
        "--width",
        "16",
        "--lr",
        "0.01",
    ]
    assert main(["train", f"{EXAMPLES}/denoiser.py:denoiser", *flags]) == 0
    gains = [line["snr_gain"] for line in lines(run_dir, "val")]
    assert gains[-1] > max(3, gains[0] + 1)  # seeds 0 to 2 end between 4 and 8 dB
    last = lines(run_dir, "train")[-1]
    assert (last["weight/waveform"], last["weight/spectrum"]) == pytest.approx((0.1, 0.2))
    assert last["loss"] == pytest.approx(0.1 * last["loss/waveform"] + 0.2 * last["loss/spectrum"])
    events = tensorboard_events(run_dir)
    sound, rate = soundfile.read(io.BytesIO(events.Tensors("val/audio/denoised")[-1].tensor_proto.string_val[0]))
    assert (len(sound), rate) == (4000, 4000)
    picture = events.Tensors("val/spectrograms")[-1].tensor_proto.string_val[2]
    assert Image.open(io.BytesIO(picture)).size == (3 * 63, 129)


def test_both_pass_the_check(clips, capsys):
    assert main(["check", f"{EXAMPLES}/gan.py:gan"]) == 0
    assert main(["check", f"{EXAMPLES}/denoiser.py:denoiser", "--folder", str(clips), "--width", "8"]) == 0
    assert capsys.readouterr().out.count("no faults, no warnings") == 2


@pytest.mark.parametrize("name", ["gan", "denoiser"])
def test_as_a_script(name, clips, tmp_path, monkeypatch):
    fit = Trainer.fit

    def briefly(trainer, run_dir):
        trainer.until = "2 steps"
        return fit(trainer, run_dir)

    monkeypatch.setattr(Trainer, "fit", briefly)
    monkeypatch.setattr("sys.argv", [f"{name}.py", str(clips)])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
    assert lines(tmp_path / "runs" / name, "val")[-1]["step"] == 2


def test_denoiser_refuses_a_folder_without_sound(tmp_path, capsys):
    assert main(["check", f"{EXAMPLES}/denoiser.py:denoiser", "--folder", str(tmp_path)]) == 2
    assert "holds 0 WAV files" in capsys.readouterr().err


def test_pretraining_with_a_cool_down_forked_from_it(tmp_path, capsys):
    root, long, cooled = EXAMPLES.parent, tmp_path / "long", tmp_path / "cooled"
    sources = json.dumps({"prose": str(root / "docs" / "training.md"), "code": str(EXAMPLES / "gan.py")})
    small = ["--sources", sources, "--width", "32", "--layers", "1", "--context", "32", "--lr", "0.01"]
    recipe = [f"{EXAMPLES}/pretrain.py:pretrain", *small, "--until", "40k tokens", "--every", "10k tokens"]
    assert main(["check", *recipe]) == 0
    assert main(["train", *recipe, "--run-dir", str(long)]) == 0
    scores = lines(long, "prose")
    assert len(scores) == 4 and scores[-1]["loss"] < min(scores[0]["loss"], 3.2)
    step = scores[2]["step"]
    flags = ["--cool-down", "30k tokens", "--until", "35k tokens"]
    assert main(["fork", str(long), "--step", str(step), "--run-dir", str(cooled), *flags]) == 0
    rates = {line["step"]: line["lr"] for line in lines(cooled, "train")}
    assert lines(long, "train")[-1]["lr"] == 0.01 and 0 < rates[max(rates)] < 0.0011
    capsys.readouterr()
    assert main(["samples", str(cooled), "--step", str(step + 1), "--show"]) == 0
    assert "8 of code" in capsys.readouterr().out
