"""Fine-tunes a pretrained causal language model from Hugging Face on the paragraphs of a text file.

    pip install transformers
    onward train examples/finetune_gpt2.py:finetune --data FILE --run-dir runs/gpt2

Kill it at any moment and run the same command again: it ends with the same weights. Afterwards,
`onward.load("runs/gpt2").save_pretrained(FOLDER)` gives the best checkpoint back to transformers.
"""

import functools
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from onward import Compute, Linear, Objective, Review, Trainer, UsageError, Validate, Warmup

PADDING = -100  # the label that cross_entropy ignores


def finetune(
    data: Path,
    pretrained: str = "distilbert/distilgpt2",
    steps: int = 200,
    lr: float = 5e-5,
    batch_size: int = 4,
    accumulate: int = 4,
    tokens: int = 128,
    val_paragraphs: int = 200,
    seed: int = 0,
    save_every: str = "5 min",
    device: str = "auto",
) -> Trainer:
    """Fine-tunes a causal language model.

    Args:
        data: A UTF-8 text file, with an empty line between paragraphs.
        pretrained: A model's name on the Hugging Face Hub, or a folder.
        steps: Optimizer updates.
        lr: AdamW's highest learning rate.
        batch_size: Paragraphs to a batch.
        accumulate: Batches to a step.
        tokens: A longer paragraph is cut into pieces of this many tokens.
        val_paragraphs: How many paragraphs at the end of the file validate.
        seed: Of the data order and dropout.
        save_every: When to save, beside at each new best.
        device: auto, cpu, cuda or mps.
    """
    # GPT-2's output layer is tied to its embedding. A checkpoint stores that weight once, and the tie survives.
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)

    @functools.cache
    def paragraphs():
        found = [part.strip() for part in re.split(r"\n\s*\n", data.read_text("utf-8-sig")) if part.strip()]
        if not 0 < val_paragraphs < len(found):
            raise UsageError(f"{data} has {len(found)} paragraphs, so {val_paragraphs} cannot be held out")
        return found

    def loader(texts, shuffle):
        marked = [[tokenizer.eos_token_id, *ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
        pieces = [torch.tensor(ids[at : at + tokens + 1]) for ids in marked for at in range(0, len(ids) - 1, tokens)]
        return DataLoader(pieces, batch_size, shuffle=shuffle, collate_fn=collate)

    # The data comes as functions, so that onward.load works without the file.
    return Trainer(
        model,
        Objective(review, torch.optim.AdamW(model.parameters(), lr), clip=1.0, schedule=Warmup("5 %", 0.1) * Linear()),
        lambda: loader(paragraphs()[:-val_paragraphs], shuffle=True),
        until=f"{steps} steps",
        validate=Validate(
            lambda: loader(paragraphs()[-val_paragraphs:], False), every="50 steps", before_training=True
        ),
        accumulate=accumulate,
        seed=seed,
        log_every=5,
        save_every=save_every,
        compute=Compute(device),
    )


def collate(pieces):
    """A dict of tensors, padded on the right. Each label is the token after its input."""
    labels = pad_sequence([piece[1:] for piece in pieces], batch_first=True, padding_value=PADDING)
    inputs = pad_sequence([piece[:-1] for piece in pieces], batch_first=True)
    return {"input_ids": inputs, "attention_mask": (labels != PADDING).long(), "labels": labels}


def review(model, batch, ctx):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    labels = batch["labels"].flatten()
    # With `count`, each token weighs the same in an accumulated step and in the logs, whichever batch it is in.
    return Review(loss=F.cross_entropy(logits.flatten(0, 1), labels), count=(labels != PADDING).sum())
