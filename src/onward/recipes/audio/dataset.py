"""Cuts cached features to the length that the model takes."""

import hashlib
import math
import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset

from onward import UsageError
from onward.recipes.audio.cache import FeatureCache
from onward.recipes.audio.clips import Clip
from onward.recipes.audio.corpus import Encoding
from onward.recipes.audio.features import HOP, SILENCE

_WINDOWS_AT_ONCE = 256


def fingerprint_of(clips: list[Clip]) -> str:
    content = repr([(clip.labels, clip.checksum) for clip in clips])
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


class Spectrograms(Dataset[dict[str, Any]]):
    """Reads each clip from the cache when it is asked for, so the set may be larger than memory.

    With a `shift`, as in training, a clip gives one window at a random place. Without, it gives as many windows
    as cover it. A short clip lies in the middle of silence.
    """

    # Not among the attributes that a run compares, since paths and rows may change. `fingerprint` has what counts.
    __slots__ = ("clips",)

    def __init__(self, clips: list[Clip], encoding: Encoding, cache: FeatureCache, shift: float | None = None) -> None:
        self.clips, self._encoding, self._cache = clips, encoding, cache
        self._frames = max(1, round(encoding.seconds / HOP))
        self._shift = None if shift is None else min(round(shift / HOP), self._frames // 2)
        self._numbers = {name: number for number, name in enumerate(encoding.classes)}
        self.fingerprint = fingerprint_of(clips)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.clips[index]
        features, _ = self._cache.load(clip.path)
        spare = len(features) - self._frames
        first, last = (0, spare) if spare > 0 else (spare // 2, spare // 2)
        if self._shift is None:
            starts = np.linspace(first, last, math.ceil(len(features) / self._frames)).round().astype(int).tolist()
        else:
            starts = [random.randint(first - self._shift, last + self._shift)]
        return {"index": index, "name": clip.name, "target": self._target(clip), "windows": self._cut(features, starts)}

    def _cut(self, features: NDArray[np.float16], starts: list[int]) -> Tensor:
        windows = np.full((len(starts), 1, features.shape[1], self._frames), SILENCE, np.float32)
        for window, start in zip(windows, starts, strict=True):
            part, offset = features[max(start, 0) : max(start + self._frames, 0)], max(-start, 0)
            window[0, :, offset : offset + len(part)] = part.T
        return torch.from_numpy((windows - self._encoding.mean) / self._encoding.std)

    def _target(self, clip: Clip) -> Any:
        numbers = [self._numbers[label] for label in clip.labels]
        if not self._encoding.multi_label:
            return numbers[0] if numbers else -1
        row = np.zeros(len(self._numbers), np.float32)
        row[numbers] = 1
        return row

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """`windows` is one tensor in training, and otherwise a list with a tensor for each clip.

        A training batch has no names, since a CUDA graph takes nothing new but tensors.
        """
        windows = [sample["windows"] for sample in samples]
        return {
            "index": torch.tensor([sample["index"] for sample in samples]),
            **({"name": [sample["name"] for sample in samples]} if self._shift is None else {}),
            "target": torch.from_numpy(np.array([sample["target"] for sample in samples])),
            "windows": windows if self._shift is None else torch.cat(windows),
        }


class OverWindows(nn.Module):
    """Gives a clip the mean of its windows' logits; or their maximum, since a tag holds if it holds anywhere."""

    def __init__(self, model: nn.Module, encoding: Encoding) -> None:
        super().__init__()
        self.model, self._encoding = model, encoding

    def forward(self, windows: Tensor | list[Tensor]) -> Tensor:
        if isinstance(windows, Tensor):
            return self._logits(windows)
        logits = torch.cat([self._logits(part) for part in torch.cat(windows).split(_WINDOWS_AT_ONCE)])
        clips = logits.split([len(of_clip) for of_clip in windows])
        return torch.stack([own.amax(0) if self._encoding.multi_label else own.mean(0) for own in clips])

    def _logits(self, windows: Tensor) -> Tensor:
        logits, shape = self.model(windows), (len(windows), len(self._encoding.classes))
        if not isinstance(logits, Tensor) or logits.shape != shape:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UsageError(f"the model must map {tuple(windows.shape)} to logits of the shape {shape}, not {found}")
        return logits
