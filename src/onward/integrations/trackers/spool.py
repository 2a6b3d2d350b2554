"""Leaves media in files, where they wait for the sender, also across a kill."""

import hashlib
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from onward.api import Audio, Image, Table


def spool(folder: Path, step: int, name: str, item: Any) -> None:
    """Writes the content, and then a `.entry` file that tells what it is. The sender looks only for the latter."""
    folder.mkdir(exist_ok=True)
    stem = folder / f"{step}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
    kind, path = _write(item, stem)
    partial = stem.with_suffix(".partial")
    partial.write_text(json.dumps({"step": step, "name": name, "kind": kind, "suffix": path.suffix}))
    partial.replace(stem.with_suffix(".entry"))


def _write(item: Any, stem: Path) -> tuple[str, Path]:
    if isinstance(item, Audio):
        with wave.open(str(path := stem.with_suffix(".wav")), "wb") as file:
            file.setparams((1, 2, item.rate, 0, "NONE", ""))
            file.writeframes((item.scaled().numpy() * 32767).astype(np.int16).tobytes())
        return "audio", path
    if isinstance(item, Image):
        pixels = item.scaled().permute(1, 2, 0).squeeze(2).numpy()
        PIL.Image.fromarray(pixels).save(path := stem.with_suffix(".png"))
        return "image", path
    if hasattr(item, "savefig"):
        item.savefig(path := stem.with_suffix(".png"))
        return "image", path
    if isinstance(item, str):
        (path := stem.with_suffix(".txt")).write_text(item, encoding="utf-8", errors="backslashreplace")
        return "text", path
    if isinstance(item, Table):
        kind, content = "table", {"columns": list(item.header), "data": [list(row) for row in item.rows]}
    else:
        kind, content = "histogram", _histogram(item)
    (path := stem.with_suffix(".json")).write_text(json.dumps(content, default=str))
    return kind, path


def _histogram(buckets: Any) -> dict[str, Any]:
    """The buckets from the first to the last that is used, with one edge more than counts."""
    counts = [] if buckets.counts is None else buckets.counts.tolist()
    used = [index for index, count in enumerate(counts) if count]
    if not used:
        return {"counts": [], "edges": []}
    lowest, highest = buckets.moments[:2].tolist()
    return {"counts": counts[used[0] : used[-1] + 1], "edges": [lowest, *buckets.edges()[used[0] : used[-1]], highest]}
