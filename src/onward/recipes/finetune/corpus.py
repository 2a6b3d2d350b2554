"""Turns a set's files into checked examples, through the cache."""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from onward import OnwardWarning, UsageError
from onward.recipes.finetune.cache import Notes, cached
from onward.recipes.finetune.examples import Example, Examples
from onward.recipes.finetune.files import DataFiles, Problems
from onward.recipes.finetune.rows import read_rows
from onward.recipes.finetune.tokens import Encoder

_USUAL_LENGTH, _MOST_LENGTH = 512, 4096
_CODE = (
    *("cache", "corpus", "examples", "files", "labels", "layouts", "rows", "template", "tokens"),
    *("../checks", "../reading"),
)
_LIBRARIES = ("transformers", "tokenizers", "jinja2")
_REMARKS = {
    "rejected": "have the label false, which marks a bad answer, and are left out",
    "hidden tools": "list tools that the chat template does not write, so the model will not see them",
}


@dataclass(frozen=True)
class Corpus:
    """The examples of all rows that could be turned into tokens, at their whole length."""

    source: DataFiles
    examples: Examples
    notes: Notes

    @property
    def chat(self) -> bool:
        return bool(self.notes["counts"].get("chats"))

    def enough_length(self, limit: int | None) -> int:
        """Gives room for the longest prompt with its answer, up to the model's `limit`."""
        longest = int(self.examples.sizes()[~self.examples.are_texts()].max(initial=1)) - 1
        return min(max(longest, _USUAL_LENGTH), limit or _MOST_LENGTH, _MOST_LENGTH)

    def fitted(self, length: int, limit: int | None, *, cuts: bool, skips: bool) -> Examples:
        """Gives the examples to use. A longer row is bad unless the user `cuts`, and is refused unless they `skip`."""
        problems = Problems(self.source)
        problems.found, problems.units = dict(self.notes["problems"]), self.notes["units"]
        examples = replace(self.examples, most=min(length + 1, self.examples.most))  # the last token is only a target
        is_long = examples.sizes() < examples.column("size")
        has_no_room = is_long & (examples.column("first") > length)
        lines = examples.column("line")
        cut = np.unique(lines[is_long])
        # Of a chat that is several sequences, the later ones are its end.
        for line, has_answer in zip(cut.tolist(), np.isin(cut, lines[~has_no_room]), strict=True):
            if not has_answer:
                cure = "shorten it" if length == limit else "shorten it, or raise length"
                problems.add(line, f"its prompt leaves no room for an answer in {length} tokens; {cure}")
            elif not cuts:
                cure = "shorten it" if length == limit else "shorten it, raise length"
                cure += f", or set length to {length} in a new run to cut it"
                problems.add(line, f"it has more than {length} tokens; {cure}")
        examples = examples.select(~has_no_room & ~np.isin(lines, list(problems.found)))
        if not (skips and len(examples)):
            problems.raise_if_any("Or set skip_bad_rows to leave them out." if len(examples) else "")
        if not len(examples):
            raise UsageError(f"{self.source} holds no row")
        self._warn(problems, [line for line in cut.tolist() if line not in problems.found], length)
        return examples

    def _warn(self, problems: Problems, cut: list[int], length: int) -> None:
        remarks = [(self.notes["counts"].get(name), remark) for name, remark in _REMARKS.items()]
        if problems.found:
            line, reason = min(problems.found.items())
            remarks.append(
                (len(problems.found), f"are bad and left out, the first at {problems.place(line)}: {reason}")
            )
        if cut:
            first = problems.place(cut[0])
            remarks.append((len(cut), f"have more than {length} tokens and lose their end, the first at {first}"))
        for count, remark in remarks:
            if count:
                warnings.warn(f"in {self.source}, {count} of the rows {remark}", OnwardWarning, stacklevel=3)


def read_corpus(source: DataFiles, encoder: Encoder) -> Corpus:
    contents = _digests(source)
    depends_on = {
        "files": [[path.suffixes[-2:] for path in source.paths], contents],
        "columns": dict(source.columns),
        "encoder": encoder.identity(),
        "libraries": [version(name) for name in _LIBRARIES],
        "code": [_digest(Path(__file__).parent / f"{name}.py") for name in _CODE],
    }
    key = hashlib.sha256(json.dumps(depends_on, default=repr).encode()).hexdigest()[:32]
    corpus = Corpus(source, *cached(key, partial(_examples, source, encoder, contents)))
    if corpus.chat:  # as rendering has done, unless the tokens were there
        encoder.template.ensure()
    return corpus


def _examples(source: DataFiles, encoder: Encoder, contents: list[str], notes: Notes) -> Iterator[Example]:
    problems, counts = Problems(source), Counter[str]()
    rows = tqdm(read_rows(problems, counts=counts), "tokens", unit=" rows", delay=2, leave=False, disable=None)
    yield from encoder.examples_of(rows, problems.add, counts)
    if _digests(source) != contents:
        raise UsageError(f"{source} has changed while it was read; start again once it is written")
    notes |= {"problems": list(problems.found.items()), "units": problems.units, "counts": counts}


def _digests(source: DataFiles) -> list[str]:
    return [_digest(path) for path in source.paths]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
