"""Raw predictions as a NumPy archive, written in memory that does not grow with their number."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from onward.base.errors import UsageError
from onward.base.nested import children
from onward.writers.predictions import Batches


class TensorFile:
    """Writes predictions as a NumPy .npz file, with the arrays `ids` and `outputs`.

    Nested outputs are named like `outputs.logits`. An output whose shape differs between samples is stored flat, beside
    their shapes in `outputs.shapes`.
    """

    def __call__(self, path: Path, batches: Batches) -> None:
        with ExitStack() as stack:

            def spool() -> IO[bytes]:
                # Beside the result, since the system's temporary folder may be memory.
                return stack.enter_context(tempfile.TemporaryFile(dir=path.parent))

            ids = _Ids(spool())
            arrays: dict[str, _Array] = {}
            for batch_ids, outputs in batches:
                named = dict(_named("outputs", outputs))
                arrays = arrays or {name: _Array(name, spool(), spool()) for name in named}
                if named.keys() != arrays.keys():
                    raise UsageError(f"the outputs were ({', '.join(arrays)}) and are now ({', '.join(named)})")
                ids.add(batch_ids)
                for name, blocks in named.items():
                    for block in blocks:
                        arrays[name].add(block)
            with zipfile.ZipFile(path, "w") as archive:
                ids.store(archive)
                for array in arrays.values():
                    array.store(archive)


def _named(name: str, outputs: Any) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yields each array's name and its samples, in blocks of one shape."""
    if isinstance(outputs, Tensor):
        yield name, [outputs.numpy()]
    elif isinstance(outputs, list) and all(isinstance(item, Tensor | int | float) for item in outputs):
        yield name, [np.asarray(item)[None] for item in outputs]
    elif not isinstance(outputs, list) and (fields := children(outputs)) is not None:
        for key, value in fields.items():
            if value is not None:
                yield from _named(f"{name}.{key}", value)
    else:
        raise UsageError(f"TensorFile stores tensors and numbers, and {name} holds others; give a writer of your own")


@contextmanager
def _entry(archive: zipfile.ZipFile, name: str, dtype: Any, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    # A bare ZipInfo has a fixed date, so equal predictions give equal files.
    with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as entry:
        header = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(entry, header)
        yield entry


class _Ids:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.count, self.width, self.numbers = file, 0, 1, True

    def add(self, ids: list[Any]) -> None:
        texts = [str(label) for label in ids]
        self.file.write(json.dumps(texts).encode() + b"\n")
        self.count += len(ids)
        self.width = max(self.width, *map(len, texts))
        self.numbers &= all(type(label) is int and abs(label) < 2**63 for label in ids)

    def store(self, archive: zipfile.ZipFile) -> None:
        dtype = np.dtype(np.int64 if self.numbers else f"U{self.width}")
        self.file.seek(0)
        with _entry(archive, "ids", dtype, (self.count,)) as entry:
            for line in self.file:
                entry.write(np.array(json.loads(line)).astype(dtype).tobytes())


class _Array:
    def __init__(self, name: str, values: IO[bytes], shapes: IO[bytes]) -> None:
        self.name, self.values, self.shapes = name, values, shapes
        self.count = self.size = 0
        self.ragged = False

    def add(self, block: np.ndarray) -> None:
        if not self.count:
            self.dtype, self.shape = block.dtype, block.shape[1:]
        if block.dtype != self.dtype or block.ndim - 1 != len(self.shape):
            raise UsageError(
                f"{self.name} was {self.dtype} of the shape {self.shape} for each sample, "
                f"and is now {block.dtype} of the shape {block.shape[1:]}"
            )
        self.values.write(block.tobytes())
        self.shapes.write(np.array(block.shape[1:], np.int64).tobytes() * len(block))
        self.count, self.size = self.count + len(block), self.size + block.size
        self.ragged |= block.shape[1:] != self.shape

    def store(self, archive: zipfile.ZipFile) -> None:
        parts: list[tuple[str, Any, tuple[int, ...], IO[bytes]]]
        parts = [(self.name, self.dtype, (self.size,) if self.ragged else (self.count, *self.shape), self.values)]
        if self.ragged:
            parts.append((self.name + ".shapes", np.int64, (self.count, len(self.shape)), self.shapes))
        for name, dtype, shape, file in parts:
            file.seek(0)
            with _entry(archive, name, dtype, shape) as entry:
                shutil.copyfileobj(file, entry)
