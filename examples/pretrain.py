"""Pretrains a small transformer on a mix of text files, to a limit in tokens.

    onward train examples/pretrain.py:pretrain --run-dir runs/pretrain \\
        --sources '{prose: book.txt, code: code.py}' --weights '{prose: 3, code: 1}'

The learning rate stays constant after its warm-up, so the run can be extended at will with --until. For a finished
model at any point, fork a cool-down from there (a warmup-stable-decay schedule). `onward status` tells the tokens:

    onward fork runs/pretrain --run-dir runs/cooled --cool-down "4M tokens" --until "5M tokens"

Where the loss has a spike, `onward samples runs/pretrain --step N --show` prints what that step was trained on.
"""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from onward import Compute, Keep, Linear, Objective, Review, Trainer, UsageError, Validate, Warmup, mixed, packed

END = 256  # the token after each document; the others are bytes


def pretrain(
    sources: dict[str, Path],
    weights: dict[str, float] | None = None,
    until: str = "4M tokens",
    cool_down: str | None = None,
    every: str = "500k tokens",
    lr: float = 3e-3,
    batch_size: int = 16,
    context: int = 128,
    width: int = 128,
    layers: int = 3,
    seed: int = 0,
    device: str = "auto",
) -> Trainer:
    """Pretrains a language model on bytes.

    Args:
        sources: Text files by name. Each paragraph is a document, and every twentieth is held out.
        weights: Each source's share of the tokens. By default they are equal.
        until: The limit.
        cool_down: From here to the limit, the learning rate falls to 0.
        every: How often to validate, and to keep a checkpoint to fork from.
        lr: AdamW's learning rate.
        batch_size: Windows to a batch.
        context: Tokens that the model sees at once.
        width: Of the transformer; a multiple of 32.
        layers: Of the transformer.
        seed: Of the first weights and of the order of the data.
        device: auto, cpu, cuda or mps.
    """

    def windows(name, held_out):
        paragraphs = re.split(rb"\n\s*\n", sources[name].read_bytes())
        chosen = [each for number, each in enumerate(paragraphs) if (number % 20 == 0) == held_out]
        if sum(map(len, chosen)) <= context:
            raise UsageError(f"{sources[name]} has too few paragraphs to train on some and hold out others")
        return packed(chosen, context + 1, separator=END)  # one more, as each token's target is the next

    # The data comes as functions, so that onward.load works without the files.
    def training():
        shares = weights or dict.fromkeys(sources, 1)
        mix = mixed({name: windows(name, False) for name in sources}, shares, size=10**12, seed=seed)
        return DataLoader(mix, batch_size)

    def validation():
        return {name: DataLoader(windows(name, True), batch_size) for name in sources}

    model = Transformer(context, width, layers)
    schedule = Warmup("10 steps") if cool_down is None else Warmup("10 steps") * Linear(start=cool_down)
    return Trainer(
        model,
        Objective(review, torch.optim.AdamW(model.parameters(), lr), clip=1.0, schedule=schedule),
        training,
        until=until,
        validate=Validate(validation, every=every),
        keep=Keep(every=every),
        seed=seed,
        log_every=10,
        compute=Compute(device),
    )


class Transformer(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, input_ids, position_ids):
        document = (position_ids == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()  # the earlier tokens of the same document
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, visible[:, None])
        return self.head(hidden)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden, visible):
        query, key, value = self.project(hidden).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, visible)
        hidden = hidden + self.join(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


def review(model, batch, ctx):
    tokens, positions = batch["input_ids"], batch["position_ids"]
    logits, targets = model(tokens[:, :-1], positions[:, :-1]), tokens[:, 1:]
    # The count is what durations in tokens add up.
    return Review(F.cross_entropy(logits.flatten(0, 1), targets.flatten()), count=targets.numel())
