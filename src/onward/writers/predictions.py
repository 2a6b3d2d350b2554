"""Writes predictions: as CSV or TSV with a row for each sample, or by any writer, whole or not at all."""

import csv
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.base.errors import StoreError, UsageError, number_between
from onward.base.spreadsheet import as_text
from onward.runs.atomic import atomically, writing
from onward.runs.layout import PARTIAL
from onward.runs.lock import Lock
from onward.runs.outputs import Output
from onward.runs.records import RunInfo

Batches = Iterable[tuple[list[Any], Any]]  # the ids of some samples, and their outputs on the CPU
PredictionWriter = Callable[[Path, Batches], object]


class ValueTable:
    """Writes predictions as a CSV table, with the id and a column for each output.

    A file name that ends in .tsv or .tab gets tabs, and any other gets commas.

    Args:
        names: A name for each output, in the model's order. By default their numbers.
        id_column: The heading of the first column.
    """

    def __init__(self, names: Sequence[object] | None = None, *, id_column: str = "id") -> None:
        if isinstance(names, str):
            raise UsageError(f"{type(self).__name__} needs a list of names, not the text {names!r}")
        self.names = None if names is None else [str(name) for name in names]
        self.id_column = id_column
        if repeated := [name for name, times in Counter(self.names or ()).items() if times > 1]:
            raise UsageError(f"{type(self).__name__} was given the name {repeated[0]!r} twice")

    def __call__(self, path: Path, batches: Batches) -> None:
        delimiter = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            table = csv.writer(file, delimiter=delimiter)
            names: list[str] | None = None
            for ids, outputs in batches:
                matrix = self._matrix(outputs, ids)
                if names is None:
                    names = self.names or [str(number) for number in range(matrix.shape[1])]
                    table.writerow(map(as_text, [self.id_column, *self._headings(names)]))
                if matrix.shape[1] != len(names):
                    raise UsageError(
                        f"{type(self).__name__} expects {len(names)} outputs for each sample, "
                        f"but sample {ids[0]!r} has {matrix.shape[1]}"
                    )
                table.writerows([as_text(id_), *row] for id_, row in zip(ids, self._rows(matrix, names), strict=True))

    def _matrix(self, outputs: Any, ids: list[Any]) -> Tensor:
        if not isinstance(outputs, Tensor) or outputs.ndim > 2:
            found = (
                f"the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            )
            raise UsageError(
                f"{type(self).__name__} needs outputs of the shape (samples, values), not {found}; "
                "write a .npz file instead, or give a writer of your own"
            )
        return outputs.reshape(len(ids), -1)

    def _headings(self, names: list[str]) -> list[str]:
        return ["value"] if self.names is None and len(names) == 1 else names

    def _rows(self, matrix: Tensor, names: list[str]) -> Iterator[Iterable[str]]:
        # NumPy prints the fewest digits that give the same number back in its dtype.
        return (map(str, row) for row in matrix.numpy())


class ProbabilityTable(ValueTable):
    """Writes predictions as a CSV table, with the id and each class's probability under its name."""

    def _matrix(self, outputs: Any, ids: list[Any]) -> Tensor:
        matrix = super()._matrix(outputs, ids)
        _refuse(
            ~((matrix >= 0) & (matrix <= 1)),
            matrix,
            ids,
            f"{type(self).__name__} needs probabilities; "
            "if the model gives logits, apply softmax or sigmoid in the trainer's predict function",
        )
        if matrix.shape[1] == 1 and len(self.names or ()) == 2:  # of the second of two classes
            return torch.cat([1 - matrix, matrix], 1)
        return matrix

    def _headings(self, names: list[str]) -> list[str]:
        return ["probability"] if self.names is None and len(names) == 1 else names


class ClassTable(ValueTable):
    """Writes predictions as a CSV table, with the id and, under `label`, the class with the highest output.

    The outputs may be logits or probabilities. A single output is the probability of the second of two classes, which
    is chosen from `threshold` on. `names` and `id_column` are as in `ValueTable`.

    Example:
        >>> trainer.predict(batches, "guesses.csv", writer=onward.ClassTable(["cat", "dog", "bird"]))
    """

    def __init__(self, names: Sequence[object] | None = None, *, threshold: float = 0.5, id_column: str = "id") -> None:
        super().__init__(names, id_column=id_column)
        self.threshold = number_between("threshold", threshold, 0, 1)

    def _matrix(self, outputs: Any, ids: list[Any]) -> Tensor:
        matrix = super()._matrix(outputs, ids)
        if matrix.shape[1] == 1 and len(self.names or "01") == 2:
            _refuse(~((matrix >= 0) & (matrix <= 1)), matrix, ids, "ClassTable takes a single output for a probability")
            return torch.cat([matrix < self.threshold, matrix >= self.threshold], 1).float()
        _refuse(matrix.isnan(), matrix, ids, "no class can be chosen")
        return matrix

    def _headings(self, names: list[str]) -> list[str]:
        return ["label"]

    def _rows(self, matrix: Tensor, names: list[str]) -> Iterator[Iterable[str]]:
        return ([as_text(names[index])] for index in matrix.argmax(1).tolist())


class LabelSetTable(ProbabilityTable):
    """Writes multi-label predictions as a CSV table, with the id and a column `labels`.

    That column holds every class whose probability reaches `threshold`, joined by `separator`.
    """

    def __init__(
        self,
        names: Sequence[object] | None = None,
        *,
        threshold: float = 0.5,
        separator: str = ";",
        id_column: str = "id",
    ) -> None:
        super().__init__(names, id_column=id_column)
        self.threshold, self.separator = number_between("threshold", threshold, 0, 1), separator
        if unclear := [name for name in self.names or () if separator in name]:
            raise UsageError(f"the label {unclear[0]!r} holds the separator {separator!r}; choose another separator")

    def _headings(self, names: list[str]) -> list[str]:
        return ["labels"]

    def _rows(self, matrix: Tensor, names: list[str]) -> Iterator[Iterable[str]]:
        # Each label is guarded, as some spreadsheets split at semicolons; and then the cell, as "-1;2" is no number.
        guarded = [as_text(name) for name in names]
        for row in matrix >= self.threshold:
            yield [as_text(self.separator.join(guarded[index] for index in row.nonzero().flatten().tolist()))]


def _refuse(bad: Tensor, matrix: Tensor, ids: list[Any], reason: str) -> None:
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        raise UsageError(f"sample {ids[row]!r} has the output {matrix[row, column].item():g}: {reason}")


def checked(writer: PredictionWriter) -> PredictionWriter:
    if isinstance(writer, type) or not callable(writer):
        raise UsageError(f"a writer is a function of (path, batches) or an instance like ClassTable(), not {writer!r}")
    return writer


def destination(out: str | os.PathLike[str], source: object, run: RunInfo | None, *, overwrite: bool) -> Output:
    if Path(out).expanduser().is_dir():
        raise UsageError(f"{os.fspath(out)} is not a plain file; give the name of the file to write the predictions to")
    inputs = [source] if isinstance(source, str | os.PathLike) else []
    return Output(out, [run], overwrite=overwrite, inputs=inputs, beside_records=True)


def deliver(writer: PredictionWriter, output: Output, batches: Batches) -> None:
    """Runs a writer so that its file appears whole or not at all."""
    failures: list[Exception] = []
    path = output.path

    def watched() -> Iterator[tuple[list[Any], Any]]:
        try:
            yield from batches
        except Exception as error:
            failures.append(error)
            raise

    with _alone(path), atomically(path, output.commit) as partial:
        stream = watched()
        try:
            with writing(path):
                partial.unlink(missing_ok=True)  # what a kill has left, for a writer that appends
                writer(partial, stream)
        except Exception:
            if not failures:
                raise
        if failures:  # an input that cannot be read is no failed write, and no writer may swallow it
            raise failures[0]
        if next(stream, None) is not None or not partial.is_file():
            raise UsageError("the writer must read all batches, and write to the path that it is given")


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Locks the destination, since two writers would share the partial file and deliver a blend."""
    lock = Lock(path.with_name(f"{PARTIAL}{path.name}.lock"))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except TimeoutError:
            raise StoreError(f"another prediction is being written to {path}; wait, or name another file") from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock.path.unlink()
        lock.release()
