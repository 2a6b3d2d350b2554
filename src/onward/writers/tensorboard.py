"""TensorBoard events."""

import io
import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from onward.base.media import Audio, Buckets, Image, Table, is_figure
from onward.runs.events import curves_of
from onward.runs.formats import read_event, strict
from onward.runs.records import EVENT, Record, event_name
from onward.writers.writer import Writer


class TensorBoard(Writer):
    """Writes TensorBoard events, into a new file at each start of the run.

    It writes in the caller's thread, so nothing is in flight at a kill or a fork, and it numbers its files:
    readers go by name, and the usual names, made of the time and the process id, can sort wrongly. After a failed
    write it warns and writes no more, since readers stop at a torn record.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._file: io.FileIO | None = None

    def start(self, step: int) -> None:
        names = (re.fullmatch(r"events\.out\.tfevents\.(\d+)\.onward", file.name) for file in self._path.glob("*"))
        number = max((int(name[1]) for name in names if name), default=0) + 1
        try:
            self._path.mkdir(exist_ok=True)
            self._file = io.FileIO(self._path / f"events.out.tfevents.{number:010d}.onward", "w")
        except OSError as error:
            self._give_up(error)
        self._add(file_version="brain.Event:2")
        # Readers drop what they hold from the step of a start on, but they ignore the first start they meet.
        self._add(step=0 if number == 1 else step, session_log=SessionLog(status=SessionLog.START))
        self._add(step=step, session_log=SessionLog(status=SessionLog.START))

    def _add(self, **fields: Any) -> None:
        if self._file is None:
            return
        try:
            RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.close()
        self._warn(f"could not write {self._path}: {error.strerror}; the run goes on without TensorBoard events")

    def write(self, record: Record) -> None:
        if name := event_name(record):
            values = _values(f"{EVENT}/{name}", json.dumps(strict(dict(record.values))))
        else:
            values = [
                Summary.Value(tag=f"{record.split}/{name}", simple_value=float("nan") if value is None else value)
                for name, value in record.values.items()
            ]
        for name, item in record.media.items():
            values += _values(f"{record.split}/{name}", item)
        self._add(step=record.step, summary=Summary(value=values))

    def onward_timings(self, line: Mapping[str, Any]) -> None:
        if numbers := curves_of(event := read_event(dict(line))):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
            self._add(step=event.step, summary=Summary(value=values))

    def write_graph(self, model: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        from torch.utils.tensorboard._pytorch_graph import graph

        self._add(graph_def=graph(model, inputs, use_strict_trace=False)[0].SerializeToString())

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # a network file system reports a failed write only now
                file.close()


def _values(tag: str, item: Any) -> list[Any]:
    if isinstance(item, Buckets):
        return _histogram(f"{tag}/histogram", item)  # one tag cannot be both a scalar and a histogram
    if isinstance(item, Audio):
        return list(summary.audio(tag, item.scaled(), item.rate).value)
    if is_figure(item):
        item = _rendered(item)
    if isinstance(item, Image):
        return list(summary.image(tag, item.scaled(), dataformats="CHW").value)
    if isinstance(item, Table):
        item = _aligned(item)
    item = item.encode(errors="backslashreplace").decode()  # a file's name may hold bytes that are not UTF-8
    # TensorBoard renders Markdown; indented, the user's text stays text.
    return list(summary.text(tag, "".join(f"    {line}\n" for line in item.splitlines())).value)


def _aligned(table: Table) -> str:
    rows = [
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in (table.header, *table.rows[:100])
    ]
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)) for row in rows)


def _rendered(figure: Any) -> Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)  # pyplot would hold every figure of the run
    return Image(np.array(canvas.buffer_rgba()).transpose(2, 0, 1))


def _histogram(tag: str, buckets: Buckets) -> list[Any]:
    counts = [] if buckets.counts is None else buckets.counts.tolist()
    used = [index for index, count in enumerate(counts) if count]
    if not used:
        return []
    span = slice(max(used[0] - 1, 0), used[-1] + 1)
    lowest, highest, total, squares = buckets.moments.tolist()
    histogram = HistogramProto(
        min=lowest,
        max=highest,
        num=sum(counts),
        sum=total,
        sum_squares=squares,
        bucket_limit=Buckets.edges()[span],
        bucket=counts[span],
    )
    return [Summary.Value(tag=tag, histo=histogram)]
