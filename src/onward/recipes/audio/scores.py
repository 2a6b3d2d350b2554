"""What a test says beyond its accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onward import Table
from onward.recipes.audio.clips import Clip

THRESHOLD = 0.5


def _decisions(probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """What was said and what is true, as booleans shaped (clips, classes)."""
    if targets.ndim == 2:
        return probabilities >= THRESHOLD, targets.bool()
    classes = torch.arange(probabilities.shape[1])
    return probabilities.argmax(1, keepdim=True) == classes, targets[:, None] == classes


def macro_f1(probabilities: Tensor, targets: Tensor, index: Tensor) -> float:
    """The mean F1 score of the classes that occur or are predicted."""
    said, true = _decisions(probabilities, targets)
    return float((2 * (said & true).sum(0).double() / (said.sum(0) + true.sum(0))).nanmean())


def tables(
    classes: Sequence[str], clips: Sequence[Clip], probabilities: Tensor, targets: Tensor, index: Tensor
) -> dict[str, Table]:
    said, true = _decisions(probabilities, targets)
    counts = torch.stack([said & true, said & ~true, ~said & true, ~said & ~true]).sum(1).T.tolist()
    if targets.ndim == 2:  # with several labels to a clip, no one class is mistaken for another
        header = ["class", "true positives", "false positives", "false negatives", "true negatives"]
        matrix = counts
    else:
        header = ["true \\ predicted", *classes]
        matrix = (true.T.double() @ said.double()).long().tolist()
    scores = [
        [
            name,
            hits + misses,
            _share(hits, hits + false),
            _share(hits, hits + misses),
            _share(2 * hits, 2 * hits + false + misses),
        ]
        for name, (hits, false, misses, _) in zip(classes, counts, strict=True)
    ]
    return {
        "confusion": Table(header, [[name, *row] for name, row in zip(classes, matrix, strict=True)]),
        "classes": Table(["class", "clips", "precision", "recall", "f1"], scores),
        "predictions": _predictions(classes, [clips[place] for place in index.tolist()], said, true, probabilities),
    }


def _share(part: int, whole: int) -> float | str:
    return round(part / whole, 4) if whole else ""


def _predictions(classes: Sequence[str], clips: list[Clip], said: Tensor, true: Tensor, probabilities: Tensor) -> Table:
    """`confidence` is the probability of the chosen class, or of the least certain of a clip's yes-or-no decisions."""
    confidence = probabilities.where(said, 1 - probabilities).amin(1).tolist()
    rows: list[list[Any]] = [
        [
            clip.name,
            ";".join(clip.labels),
            ";".join(classes[number] for number in chosen.nonzero().flatten().tolist()),
            int(right),
            round(sure, 4),
            *clip.columns.values(),
        ]
        for clip, chosen, right, sure in zip(clips, said, (said == true).all(1), confidence, strict=True)
    ]
    return Table(["path", "label", "predicted", "correct", "confidence", *clips[0].columns], rows)
