"""Handwritten digits of 8x8 pixels: a whole run in seconds, on data that comes with the package.

The data is by E. Alpaydin and C. Kaynak; see digits_data/NOTICE.md.
"""

import gzip
from importlib.resources import files
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from onward import Compute, Context, Objective, Review, Trainer, Validate
from onward.recipes.checks import require_positive


def digits(
    epochs: int = 20,
    lr: float = 3e-3,
    batch_size: int = 32,
    seed: int = 0,
    device: str = "cpu",
    capture: bool | None = None,
) -> Trainer:
    """Returns a trainer for a small convolutional network that classifies 8x8 images of digits.

    Args:
        epochs: Passes over the training data. Raise it to go on with a finished run.
        lr: Adam's learning rate.
        batch_size: The number of images in a batch.
        seed: The random seed of the first weights, the data order and dropout. The split is the same for all seeds.
        device: cpu, cuda, mps or auto. The network is too small to gain from an accelerator.
        capture: Replay the training step as a CUDA graph, which spares the host the launch of each kernel.
    """
    require_positive(epochs=epochs, lr=lr, batch_size=batch_size)
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )
    train, validation, test = splits()
    return Trainer(
        model,
        Objective(review, torch.optim.Adam(model.parameters(), lr, fused=True)),
        DataLoader(train, batch_size, shuffle=True),
        until=f"{epochs} epochs",
        validate=Validate(DataLoader(validation, 512), monitor="loss"),
        test=DataLoader(test, 512),
        seed=seed,
        compute=Compute(device, capture=bool(capture)),
    )


def review(model: nn.Module, batch: Any, ctx: Context) -> Review:
    images, labels = batch
    logits = model(images)
    return Review(loss=F.cross_entropy(logits, labels), scalars={"accuracy": logits.argmax(1) == labels})


def splits() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """Of every five images of a digit, three train, one validates and one tests. Pixels run from 0 to 1."""
    content = gzip.decompress((files("onward.recipes") / "digits_data" / "digits.csv.gz").read_bytes())
    table = torch.from_numpy(np.loadtxt(content.decode().splitlines(), delimiter=",", dtype=np.int64))
    images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64]
    place = F.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0] % 5
    train, validation, test = (
        TensorDataset(images[rows], labels[rows]) for rows in (place > 1, place == 1, place == 0)
    )
    return train, validation, test
