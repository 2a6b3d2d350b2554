"""Log-mel features, their cache, the windows cut from them, and the CNN."""

import os
import random
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from torch import nn
from transformers.audio_utils import mel_filter_bank

from onward import OnwardWarning, StoreError
from onward.recipes.audio import audio
from onward.recipes.audio import cache as cache_module
from onward.recipes.audio.cache import FeatureCache
from onward.recipes.audio.features import SILENCE, log_mel
from onward.recipes.audio.model import ResidualCNN
from tests.support import folder_content
from tests.support.recordings import datasets, record, three_classes, tone, user_cache  # noqa: F401


@pytest.fixture
def decoded(monkeypatch):
    """The paths that are decoded from now on."""
    paths, decode = [], cache_module.decode
    monkeypatch.setattr(cache_module, "decode", lambda path: (paths.append(path), decode(path))[1])
    return paths


def test_features_equal_torch_stft_with_the_mel_bank_of_transformers():
    samples = tone(440, 1500, seconds=17).astype(np.float32)  # longer than one block
    window = torch.hann_window(256)
    scaled = torch.from_numpy(samples / np.abs(samples).max())
    power = (
        torch.stft(scaled, 256, 128, window=window / window.sum(), pad_mode="constant", return_complex=True).abs() ** 2
    )
    expected = np.log(power.T.numpy() @ mel_filter_bank(129, 32, 0, 4000, 8000, mel_scale="htk") + 1e-10)
    np.testing.assert_allclose(log_mel(samples, 8000, 8000, 32), expected, atol=0.02)


@pytest.mark.parametrize(("rate", "channels", "suffix"), [(16000, 2, "wav"), (22050, 1, "flac"), (44100, 2, "flac")])
def test_one_sound_gives_one_picture_at_any_rate(tmp_path, rate, channels, suffix):
    def features(rate, channels, suffix):
        time = np.arange(rate) / rate
        sweep = 0.5 * np.sin(2 * np.pi * (300 * time + 1500 * time**2)) * np.sin(np.pi * time)
        soundfile.write(tmp_path / f"{rate}.{suffix}", np.tile(sweep[:, None], channels), rate)
        return FeatureCache(None, 8000, 32).load(str(tmp_path / f"{rate}.{suffix}"))[0]

    expected, found = features(8000, 1, "wav"), features(rate, channels, suffix)
    assert found.shape == expected.shape == (63, 32)
    np.testing.assert_allclose(found.clip(-12), expected.clip(-12), atol=0.5)  # of a range of 11


def test_the_cache_is_used_and_renewed(tmp_path, decoded):
    path = record(tmp_path / "a.wav", 300)
    first = FeatureCache(None, 8000, 32).load(str(path))[0]
    assert np.array_equal(FeatureCache(None, 8000, 32).load(str(path))[0], first)
    assert len(decoded) == 1
    assert FeatureCache(None, 8000, 16).load(str(path))[0].shape == (13, 16)
    assert not np.array_equal(FeatureCache(None, 4000, 32).load(str(path))[0], first)

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the same size and time, as a copying tool may leave it
        os.utime(record(path, 2000), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert FeatureCache(None, 8000, 32).load(str(path))[0][6].argmax() > first[6].argmax() + 10


@pytest.mark.parametrize("kept", [0, 2, 4, 8, 72, 500, "zeros"])
def test_an_entry_that_a_kill_or_a_power_cut_left_unfinished_is_made_again(tmp_path, kept):
    path, cache = str(record(tmp_path / "a.wav", 300)), FeatureCache(tmp_path / "cache", 8000, 32)
    expected = cache.load(path)[0]
    ((name, whole),) = folder_content(tmp_path / "cache").items()
    (tmp_path / "cache" / name).write_bytes(whole[:100].ljust(len(whole), b"\0") if kept == "zeros" else whole[:kept])
    assert np.array_equal(cache.load(path)[0], expected)
    assert folder_content(tmp_path / "cache") == {name: whole}


def test_features_go_to_the_user_cache_and_not_beside_the_data(tmp_path, decoded):
    three_classes(tmp_path / "data")
    before = folder_content(tmp_path / "data")
    assert audio(tmp_path / "data").derived == audio(tmp_path / "data").derived
    assert len(decoded) == len(folder_content(tmp_path / "user-cache" / "onward")) == 18
    assert folder_content(tmp_path / "data") == before
    with pytest.raises(StoreError, match="set cache to another folder"):
        audio(tmp_path / "data", cache=tmp_path / "data" / "NA" / "0.wav")


def test_without_a_home_that_can_be_written_features_go_to_a_temporary_folder(tmp_path, monkeypatch, decoded):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = str(record(tmp_path / "a.wav", 300))
    for _ in range(2):
        FeatureCache(None, 8000, 32).load(path)
    assert len(decoded) == len(folder_content(tmp_path / f"onward-{os.getuid()}")) == 1
    monkeypatch.setattr(os, "getuid", lambda: 4242)
    with pytest.raises(StoreError, match="is another user's; set cache"):
        FeatureCache(None, 8000, 32)


def test_memory_does_not_hold_the_set(tmp_path):
    for number in range(120):
        record(tmp_path / "data" / "ab"[number % 2] / f"{number}.wav", 500, seconds=2, seed=number)
    audio(tmp_path / "data", mels=8)  # pays for lazy imports
    tracemalloc.start()
    try:
        for _ in audio(tmp_path / "data", mels=128, batch_size=1).data():
            pass
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 120 * 126 * 128 * 2 / 2  # half of the cached features


def test_settings_come_from_the_training_clips(tmp_path):
    for label in "ab":
        for split, rate, seconds in [("train", 48000, 0.4), ("val", 22050, 3), ("test", 44100, 3)]:
            record(tmp_path / "data" / split / label / "0.flac", 500, rate=rate, seconds=seconds)
    trainer = audio(tmp_path / "data", shift=0)
    assert [trainer.derived[name] for name in ("rate", "mels", "seconds", "batch_size")] == [22050, 64, 0.416, 4]
    windows = next(iter(trainer.data()))["windows"]
    assert (float(windows.mean()), float(windows.std())) == pytest.approx((0, 1), abs=0.002)
    with pytest.warns(OnwardWarning, match="sampled below 32000 Hz.*val/a/0.flac, val/b/0.flac"):
        audio(tmp_path / "data", rate=32000)


def test_windows_cover_a_long_clip_and_shifts_stay_in_range(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        record(tmp_path / "data" / split / "long" / "0.wav", 500, seconds=1.19, seed=seed)  # 75 frames
        record(tmp_path / "data" / split / "short" / "0.wav", 500, seconds=0.15, seed=seed)  # 10 frames
    sets = datasets(audio(tmp_path / "data", seconds=0.48, shift=0.048, mean=0, std=1))  # 30 frames, and 3
    whole = torch.tensor(FeatureCache(None, 8000, 32).load(sets["val"].clips[0].path)[0].T).float()
    assert torch.equal(sets["val"][0]["windows"][:, 0], torch.stack([whole[:, at : at + 30] for at in (0, 22, 45)]))

    def sounding(sample):
        return (sample["windows"][0, 0] > SILENCE + 0.01).any(0).nonzero().flatten().tolist()

    assert sounding(sets["val"][1]) == list(range(10, 20))
    random.seed(0)
    assert {sounding(sets["train"][1])[0] for _ in range(100)} == set(range(7, 14))


@pytest.mark.parametrize(("limit", "expected"), [(5, 5), (14, 13), (31, 31), (67, 67), (100, 99)])
def test_the_receptive_field_is_what_the_gradient_reaches(limit, expected):
    model = ResidualCNN(2, width=2, receptive_field=limit).eval()
    layers = [nn.AvgPool2d(2) if isinstance(layer, nn.MaxPool2d) else layer for layer in model.features]
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    inputs = torch.ones(1, 1, 16, 256, requires_grad=True)
    maps = nn.Sequential(*layers)(inputs)
    maps[0, 0, 0, maps.shape[3] // 2].backward()
    assert int(inputs.grad[0, 0].any(0).sum()) == model.receptive_field == expected
