"""The models that are timed on a GPU, from one that waits for the host to one that fills the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from onward.recipes.audio.model import ResidualCNN


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            normalised(inputs, outputs, 3, stride), nn.ReLU(inplace=True), normalised(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def normalised(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        for inputs, outputs, stride in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]:
            layers += [Residual(inputs, outputs, stride), Residual(outputs, outputs, 1)]
        self.features, self.classify = nn.Sequential(*layers), nn.Linear(512, 10)

    def forward(self, x):
        return self.classify(self.features(x).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.predict = nn.Embedding(64, 32), nn.Linear(256, 64)
        self.lstm = nn.LSTM(32, 256, num_layers=2, batch_first=True)

    def forward(self, tokens):
        states, _ = self.lstm(self.codes(tokens))
        return self.predict(states)


class DecoderLayer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.dropout = dropout
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(), narrow, nn.Dropout(dropout))

    def forward(self, x):
        heads = [each.unflatten(2, (-1, 64)).transpose(1, 2) for each in self.project(x).chunk(3, 2)]
        attended = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, words, length, width, depth, dropout):
        super().__init__()
        self.codes, self.positions = nn.Embedding(words, width), nn.Parameter(0.02 * torch.randn(length, width))
        layers = [DecoderLayer(width, dropout) for _ in range(depth)]
        self.predict = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    def forward(self, tokens):
        return self.predict(self.codes(tokens) + self.positions)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


class Job(NamedTuple):
    """`words` is the size of the vocabulary where the inputs are tokens."""

    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    steps: int
    bf16: bool = False
    words: int | None = None

    def batch(self):
        if self.words is None:
            return torch.randn(self.shape), torch.randint(10, self.shape[:1])
        return torch.randint(self.words, self.shape), torch.randint(self.words, self.shape)


JOBS = {
    "MLP": Job(mlp, (32, 64), 1000),
    "CNN": Job(lambda: ResidualCNN(10), (64, 1, 32, 64), 150),
    "LSTM": Job(Recurrent, (64, 32), 150, words=64),
    "ResNet-18": Job(ResNet18, (128, 3, 32, 32), 100, bf16=True),
    "GPT-11M": Job(lambda: GPT(64, 256, 384, 6, 0.2), (32, 256), 100, bf16=True, words=64),
    "GPT-160M": Job(lambda: GPT(50304, 1024, 768, 12, 0.0), (8, 1024), 50, bf16=True, words=50304),
}
