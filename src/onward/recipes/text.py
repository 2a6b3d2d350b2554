"""A character-level language model: `onward train text --data FILE`."""

import functools
import json
import math
import unicodedata
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import onward
from onward import Compute, Context, Objective, OnwardWarning, Predict, Review, Trainer, UsageError, Validate
from onward.recipes.checks import require_below_one, require_positive
from onward.recipes.reading import read_text

_PADDING = -100  # cross_entropy's ignore_index
_SAMPLE_LENGTH, _TEMPERATURE = 300, 0.8
_PASSAGES, _PASSAGE_LENGTH = 16, 200  # of the training text, by which a run knows it again

State = tuple[Tensor, Tensor]


def text(
    data: Path,
    *,
    epochs: int = 1,
    lr: float = 7e-3,
    batch_size: int | None = None,
    seed: int = 0,
    chunk: int = 16,
    carry: bool = True,
    width: int = 256,
    layers: int = 1,
    val_share: float = 0.1,
    test_data: Path | None = None,
    alphabet: str | None = None,
    save_every: str | None = None,
    device: str = "auto",
    capture: bool | None = None,
) -> Trainer:
    """Returns a trainer for an LSTM language model, which continues a text one character at a time.

    Args:
        data: A text file.
        epochs: Passes over the text.
        lr: Adam's peak learning rate.
        batch_size: The text is cut into this many streams, which are read side by side. By default 64, or down to 4
            so that a short text has 500 steps an epoch.
        seed: The random seed of the first weights and the samples.
        chunk: The characters of each stream in a step: the span of truncated backpropagation (TBPTT).
        carry: Carry the hidden state from one chunk to the next. If false, each chunk starts from nothing.
        width: Units in a layer.
        layers: LSTM layers.
        val_share: The share at the end of the text that validates.
        test_data: Another text file, on which the best checkpoint is scored.
        alphabet: The characters that the model knows. By default those of the data.
        save_every: The interval between checkpoints; by default as short as is cheap. A new best is saved too.
        device: auto, cpu, cuda or mps.
        capture: Replay the training step as a CUDA graph, which spares the host the launch of each kernel.
    """
    require_positive(epochs=epochs, lr=lr, batch_size=batch_size, chunk=chunk, width=width, layers=layers)
    require_positive(val_share=val_share)
    require_below_one(val_share=val_share)

    whole = functools.cache(lambda: _read(data))

    def parts() -> tuple[str, str]:
        return _split_as_the_run(whole(), val_share, data, trainer.remembered)

    torch.manual_seed(seed)
    if alphabet is None:
        alphabet = "".join(sorted(set().union(*_split(whole(), val_share, data))))
    model = CharLSTM(alphabet, width, layers)
    size = batch_size or min(64, max(4, len(_split(whole(), val_share, data)[0]) // (500 * chunk)))

    def streams(content: str, source: Path) -> Iterable[Any]:
        if len(content) < 2:
            raise UsageError(f"{source} has {len(content)} characters, so there is no next one to predict")
        return onward.chunked([side_by_side(model.encode(content, source), size, chunk)], chunk)

    optimizer, decay = torch.optim.Adam(model.parameters(), lr), onward.Linear(start="40 %", final=0.01)
    trainer = Trainer(
        model,
        Objective(functools.partial(review, carry=carry), optimizer, clip=1.0, schedule=decay),
        lambda: streams(parts()[0], data),
        until=f"{epochs} epochs",
        validate=Validate(lambda: streams(parts()[1], data), every="250 steps"),
        test=None if test_data is None else lambda: streams(_read(test_data), test_data),
        predict=Predict(_continued, ids="prompt", data=_prompts, writer=_write_texts),
        seed=seed,
        save_every=save_every,
        compute=Compute(device, capture=bool(capture)),
    )
    trainer.derived = {"alphabet": model.alphabet, "batch_size": size}
    return trainer


class CharLSTM(nn.Module):
    """A character's code is its place in `alphabet`. One more code stands for all other characters."""

    def __init__(self, alphabet: str, width: int, layers: int) -> None:
        super().__init__()
        if not alphabet or len(set(alphabet)) < len(alphabet):
            raise UsageError(f"the alphabet must hold one or more characters, each once, unlike {alphabet!r}")
        self.alphabet = alphabet
        self.embedding = nn.Embedding(len(alphabet) + 1, 32)
        self.lstm = nn.LSTM(32, width, layers, batch_first=True)
        self.head = nn.Linear(width, len(alphabet) + 1)

    def forward(self, codes: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        hidden, after = self.lstm(self.embedding(codes), state)
        return self.head(hidden), after

    def encode(self, content: str, source: object = "the text") -> Tensor:
        if unknown := set(content) - set(self.alphabet):
            warnings.warn(
                f"{source} has characters outside the model's alphabet, which all count as one unknown character: "
                f"{''.join(sorted(unknown))[:40]!r}",
                OnwardWarning,
                stacklevel=2,
            )
        codes = {character: code for code, character in enumerate(self.alphabet)}
        other = len(codes)
        return torch.from_numpy(np.fromiter((codes.get(char, other) for char in content), np.int32, len(content)))

    @torch.no_grad()
    def generate(self, prompt: str, length: int = _SAMPLE_LENGTH, temperature: float = _TEMPERATURE) -> str:
        """The prompt, and `length` characters more, drawn with torch's global generator."""
        require_positive(temperature=temperature)
        start = prompt or ("\n" if "\n" in self.alphabet else self.alphabet[0])
        codes, state, drawn = self.encode(start, "a prompt")[None].to(self.head.weight.device), None, []
        for _ in range(length):
            logits, state = self(codes, state)
            codes = torch.multinomial((logits[:, -1, :-1].float() / temperature).softmax(1).nan_to_num(1), 1)
            drawn.append(self.alphabet[int(codes)])
        return prompt + "".join(drawn)


def side_by_side(codes: Tensor, streams: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets, shaped (streams, length). The end is padded, so each character but the first is a target."""
    count = len(codes) - 1
    length = max(math.ceil(count / streams), min(chunk, count))
    padding = (0, -count % length)
    return F.pad(codes[:-1], padding).view(-1, length), F.pad(codes[1:], padding, value=_PADDING).view(-1, length)


def review(model: CharLSTM, batch: tuple[Tensor, Tensor], ctx: Context, *, carry: bool) -> Review:
    inputs, targets = batch
    logits, state = model(inputs, ctx.carry)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten().long())
    return Review(
        loss=loss,
        scalars={"bits_per_char": loss.detach() / math.log(2)},
        count=(targets != _PADDING).sum(),
        carry=state if carry else None,
        media={"sample": model.generate("")} if ctx.snapshot and not ctx.training else None,
    )


def _read(path: Path) -> str:
    """Reads a text, with an accented letter as one character also where the file has it as two."""
    return unicodedata.normalize("NFC", read_text(Path(path)))


def _split(whole: str, share: float, source: Path) -> tuple[str, str]:
    cut = len(whole) - round(len(whole) * share)
    if min(cut, len(whole) - cut) < 2:
        raise UsageError(f"{source} has {len(whole)} characters, too few to both train and validate on")
    return whole[:cut], whole[cut:]


def _split_as_the_run(whole: str, share: float, source: Path, remembered: dict[str, bytes]) -> tuple[str, str]:
    """Holds out the text that the run has validated on, wherever it stands now. All the rest trains."""
    if "split" in remembered:
        old_share, *marks = json.loads(remembered["split"])
        validated, *samples = (_Passage(*mark) for mark in marks)
        start = validated.start_in(whole)
        if start >= 0 and share == old_share:
            return whole[:start] + whole[start + validated.length :], whole[start : start + validated.length]
        if start >= 0 or any(sample.start_in(whole) >= 0 for sample in samples):  # or else it is another text
            raise UsageError(
                f"this run validates on the {validated.length} characters of {source} from {validated.first!r} on, and "
                "another part may hold text that it has trained on; keep those and val_share as they were, or begin "
                "a new run"
            )
    trained, held_out = _split(whole, share, source)
    starts = range(0, max(len(trained) - _PASSAGE_LENGTH, 1), max(len(trained) // _PASSAGES, _PASSAGE_LENGTH))
    passages = [held_out, *(trained[start : start + _PASSAGE_LENGTH] for start in starts)]
    remembered["split"] = json.dumps([share, *map(_Passage.of, passages)]).encode()
    return trained, held_out


class _Passage(NamedTuple):
    """Finds a piece of text again without holding it: by its two ends, its length and its checksum."""

    first: str
    last: str
    length: int
    checksum: int

    @classmethod
    def of(cls, piece: str) -> "_Passage":
        return cls(piece[:16], piece[-16:], len(piece), zlib.crc32(piece.encode()))

    def start_in(self, whole: str) -> int:
        """Gives the last place where it stands, or -1."""
        start = len(whole) - self.length + 1
        while start > 0 and (start := whole.rfind(self.first, 0, start - 1 + len(self.first))) >= 0:
            end = start + self.length
            if whole.endswith(self.last, 0, end) and self.of(whole[start:end]) == self:
                return start
        return -1


def _prompts(path: Path) -> list[dict[str, list[str]]]:
    prompts = [{"prompt": [line]} for line in _read(path).split("\n") if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompt; write one on each line")
    return prompts


def _continued(model: CharLSTM, batch: dict[str, list[str]], ctx: Context) -> list[str]:
    return [model.generate(prompt) for prompt in batch["prompt"]]


def _write_texts(path: Path, batches: Iterable[tuple[list[Any], Any]]) -> None:
    if path.suffix.lower() in (".csv", ".tsv", ".tab"):
        raise UsageError("the continuations are plain text, not a table; name a file that ends in .txt")
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{continued}\n\n---\n\n" for _, texts in batches for continued in texts)
