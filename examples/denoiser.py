"""A speech denoiser that masks the spectrogram: two weighted losses, one of them annealed, and sound to listen to.

It needs the extra `audio`, and a folder of WAV files of one rate, such as the Free Spoken Digit Dataset.

onward train examples/denoiser.py:denoiser --folder recordings      # or: python examples/denoiser.py recordings
tensorboard --logdir runs/denoiser
"""

import sys
from functools import partial
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from onward import Anneal, Audio, Cosine, Histogram, Image, Linear, Objective, Review, Trainer, UsageError, Validate

WINDOW = 256


class NoisySpeech(Dataset):
    """A second of each file, with and without noise. onward seeds the draws: anew in training, alike in validation."""

    def __init__(self, paths, rate):
        self.paths, self.rate = paths, rate

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        samples, rate = soundfile.read(self.paths[index], frames=self.rate, dtype="float32", always_2d=True)
        if rate != self.rate:
            raise UsageError(f"{self.paths[index]} has {rate} samples a second, and others {self.rate}; resample it")
        clean = F.pad(torch.from_numpy(samples).mean(1), (0, self.rate - len(samples)))
        clean = 0.05 * clean / clean.std().clamp(min=1e-6)
        decibels = 10 * torch.rand(())
        return clean + 0.05 * 10 ** (-decibels / 20) * torch.randn_like(clean), clean


def spectrum(sound):
    return torch.stft(sound, WINDOW, window=torch.hann_window(WINDOW, device=sound.device), return_complex=True)


def level(sound):
    return (spectrum(sound).abs() + 0.01).log()


def snr(sound, clean):
    return 10 * ((clean.square().sum(1) + 1e-8) / ((sound - clean).square().sum(1) + 1e-8)).log10()


class Masker(nn.Module):
    def __init__(self, width):
        super().__init__()
        bins = WINDOW // 2 + 1
        self.layers = nn.Sequential(
            nn.BatchNorm1d(bins),
            nn.Conv1d(bins, width, 5, padding=2),
            nn.ReLU(),
            nn.Conv1d(width, width, 5, padding=4, dilation=2),
            nn.ReLU(),
            nn.Conv1d(width, bins, 1),
            nn.Sigmoid(),
        )

    def forward(self, noisy):
        mask = self.layers(level(noisy))
        window = torch.hann_window(WINDOW, device=noisy.device)
        return torch.istft(mask * spectrum(noisy), WINDOW, window=window, length=noisy.shape[1]), mask


def review(model, batch, ctx, rate):
    noisy, clean = batch
    denoised, mask = model(noisy)
    before, after = snr(noisy, clean), snr(denoised, clean)
    media = {}
    if ctx.snapshot and not ctx.training:
        sounds = {"noisy": noisy[0], "denoised": denoised[0], "clean": clean[0]}
        media = {f"audio/{name}": Audio(sound, rate) for name, sound in sounds.items()}
        # Side by side, so that they share one grey scale; low frequencies at the bottom.
        media["spectrograms"] = Image(torch.cat([level(each) for each in sounds.values()], 1).flip(0), normalize=True)
        media["caption"] = f"noisy ({before[0]:.1f} dB) | denoised ({after[0]:.1f} dB) | clean"
        media["mask"] = Histogram(mask)
    return Review(
        losses={"waveform": -after.mean(), "spectrum": F.l1_loss(level(denoised), level(clean))},
        scalars={"snr_gain": after - before},
        media=media,
    )


def denoiser(folder: Path, epochs: int = 10, lr: float = 2e-3, width: int = 128, seed: int = 0) -> Trainer:
    """Removes white noise from speech.

    Args:
        folder: Holds the WAV files, at any depth. Every tenth is kept for validation.
        epochs: Passes over the others.
        lr: Adam's rate at the start.
        width: Channels of the hidden layers.
        seed: Of the first weights, the data order and the noise.
    """
    paths = sorted(path for path in Path(folder).rglob("[!.]*") if path.suffix.lower() == ".wav")
    if len(paths) < 2:
        raise UsageError(f"{folder} holds {len(paths)} WAV files; name a folder with at least two")
    rate = soundfile.info(paths[0]).samplerate
    torch.manual_seed(seed)
    model = Masker(width)
    return Trainer(
        model,
        Objective(
            partial(review, rate=rate),
            torch.optim.Adam(model.parameters(), lr),
            weights={"waveform": 0.1, "spectrum": 2.0},
            schedule=Cosine(final=0.05),
            clip=5.0,
        ),
        DataLoader(NoisySpeech([path for n, path in enumerate(paths) if n % 10], rate), batch_size=16, shuffle=True),
        until=f"{epochs} epochs",
        # The loss changes its meaning as its weight falls, so another number has to choose the best checkpoint.
        validate=Validate(DataLoader(NoisySpeech(paths[::10], rate), batch_size=16), monitor="snr_gain", mode="max"),
        hooks=[Anneal("weights.spectrum", Linear(end="50 %", final=0.1))],
        seed=seed,
    )


if __name__ == "__main__":
    denoiser(Path(sys.argv[1])).fit("runs/denoiser")
