"""A step's samples, for people and for programs."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onward.base.nested import children, is_array
from onward.runs.formats import strict
from onward.tools.samples.listing import Sample
from onward.tools.status import aligned, printable


def as_text(samples: Sequence[Sample], step: int, *, show: bool) -> str:
    first = samples[0]
    sources = Counter(sample.source for sample in samples).most_common()
    seen = ", ".join(f"{count} of {source}" for source, count in sources)
    if first.source is None:
        seen = "its data has no indices, so its batches are listed"
    table = [["BATCH", "POSITION", "SOURCE", "INDEX", "DOCUMENTS"]]
    for sample in samples:
        cells = [sample.batch, sample.position, sample.source, sample.index, " ".join(sample.documents)]
        table.append(["" if cell is None else printable(cell) for cell in cells])
    filled = [column for column in zip(*table, strict=True) if any(column[1:])]
    heading, *rows = aligned(list(zip(*filled, strict=True)))
    lines = [printable(f"step {step}, in epoch {first.epoch + 1} of {first.split}: {seen}"), heading]
    for row, sample in zip(rows, samples, strict=True):
        lines += [row, *(f"    {printable(line)}" for line in _lines(sample.content) if show)]
    return "\n".join(lines)


def _lines(content: Any) -> list[str]:
    """Shows a sample: tokens in full, and other arrays as their library abridges them."""
    fields = children(content)
    if fields is not None and not (isinstance(content, list) and all(type(item) is int for item in content)):
        return [f"{name}: {line}" for name, value in fields.items() for line in _lines(value)]
    if is_array(content) and content.ndim == 1 and "int" in str(content.dtype):
        content = content.tolist()
    return str(content).splitlines() or [""]


def as_json(samples: Sequence[Sample]) -> str:
    return "[\n" + ",\n".join(json.dumps(strict(_plain(sample))) for sample in samples) + "\n]"


def _plain(value: Any) -> Any:
    if hasattr(type(value), "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (fields := children(value)) is not None:
        return {str(name): _plain(item) for name, item in fields.items()}
    return value if isinstance(value, str | int | float | None) else repr(value)
