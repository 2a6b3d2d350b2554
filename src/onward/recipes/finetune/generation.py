"""Continues prompts: one for each validation, and those of `onward predict`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward import Context, UsageError
from onward.recipes.finetune.batches import IGNORED
from onward.recipes.finetune.files import DataFiles, Problems
from onward.recipes.finetune.layouts import BadRowError
from onward.recipes.finetune.model import without_peft
from onward.recipes.finetune.rows import Row, read_rows
from onward.recipes.finetune.tokens import Encoder

_SAMPLE_PROMPT = 16  # tokens of a held-out text


@contextmanager
def _without_generation_config(model: Any) -> Iterator[None]:
    """Sets aside the model's own penalties, beams and banned tokens, which `generate` would apply even when greedy."""
    base = without_peft(model)
    own = base.generation_config
    base.generation_config = type(own)()
    try:
        yield
    finally:
        base.generation_config = own


@dataclass(frozen=True)
class Generator:
    """Continues prompts, within the model's `limit` of positions. With `chat`, a bare prompt is a user's message."""

    encoder: Encoder
    limit: int | None
    chat: bool
    new_tokens: int
    temperature: float

    def share_stops(self, model: Any) -> None:
        """Has an export of the model stop where the run's samples do."""
        if self.chat:
            model.generation_config.eos_token_id = self.encoder.template.stop_tokens()

    def continuation(self, model: Any, prompt: Tensor) -> str:
        """Generates the text after a prompt. At a temperature above 0 it draws from torch's global generator."""
        stops = self.encoder.template.stop_tokens()
        sampling = {"temperature": self.temperature} if self.temperature else {}
        with nullcontext() if sampling else _without_generation_config(model):
            tokens = model.generate(
                input_ids=prompt[None],
                attention_mask=torch.ones_like(prompt[None]),
                max_new_tokens=min(self.new_tokens, self.limit - len(prompt)) if self.limit else self.new_tokens,
                do_sample=bool(sampling),
                eos_token_id=stops,
                pad_token_id=stops[0],
                use_cache=True,
                **sampling,
            )[0].tolist()
        if tokens[-1] in stops:
            tokens.pop()
        # Decoded by itself, the new text would lose its leading space under some tokenizers.
        before, whole = self.encoder.decode(prompt.tolist()), self.encoder.decode(tokens)
        return whole[len(before) :] if whole.startswith(before) else self.encoder.decode(tokens[len(prompt) :])

    def sample(self, model: Any, batch: dict[str, Any]) -> str:
        """Gives the prompt of the batch's last row, or the beginning of its text, with what the model makes of it."""
        counted = (batch["labels"][-1] != IGNORED).nonzero().flatten().tolist()
        size = counted[0] + 1 if counted[0] else min(_SAMPLE_PROMPT, (len(counted) + 1) // 2)
        prompt = batch["input_ids"][-1, :size]
        return self.encoder.decode(prompt.tolist()) + (
            self.continuation(model, prompt).rstrip() if size != self.limit else ""
        )

    def prompts(self, source: DataFiles) -> list[dict[str, Any]]:
        """Makes a batch of each prompt, so that none needs padding."""
        problems, batches = Problems(source), []
        for row in read_rows(problems, answered=False):
            text = row.messages[-1]["content"] if row.messages else row.text or row.prompt or ""
            asked = (
                Row(row.line, messages=[{"role": "user", "content": text}]) if self.chat and not row.messages else row
            )
            try:
                tokens = self.encoder.prompt(asked)
                if self.limit and len(tokens) >= self.limit:
                    raise BadRowError(f"it has {len(tokens)} tokens, which fill the model's {self.limit} positions")
                batches.append({"prompt": [text], "input_ids": torch.tensor([tokens])})
            except BadRowError as error:
                problems.add(row.line, error)
        problems.raise_if_any()
        return batches

    def predict(self, model: Any, batch: dict[str, Any], ctx: Context) -> list[str]:
        return [self.continuation(model, prompt) for prompt in batch["input_ids"]]

    def write(self, path: Path, batches: Iterable[tuple[list[Any], Any]]) -> None:
        """Writes continuations: as JSONL if the file's name ends so, and otherwise as text to read."""
        if path.suffix.lower() not in ("", ".txt", ".jsonl"):
            raise UsageError(f"continuations cannot be written as {path.suffix}; end the name in .txt or .jsonl")
        with path.open("w", encoding="utf-8") as file:
            for prompt, completion in (pair for batch in batches for pair in zip(*batch, strict=True)):
                if path.suffix.lower() == ".jsonl":
                    file.write(json.dumps({"prompt": prompt, "completion": completion}, ensure_ascii=False) + "\n")
                elif self.chat:
                    file.write(f"{prompt}\n\n{completion.strip()}\n\n---\n\n")
                else:
                    file.write(f"{prompt}{completion}\n\n---\n\n")
