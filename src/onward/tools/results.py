"""Tables of settings and scores, with one flat row for each run. It does not import torch."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onward.base.errors import StoreError
from onward.runs.records import State
from onward.tools.status import UNREADABLE, Status, statuses

Row = dict[str, Any]

TEST = "test/"
PRUNED = "pruned: its best score is worse than the median of the finished trials at this validation"


def results(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Gives the settings and the scores of each run in a folder as one flat dict, ready for `pandas.DataFrame`.

    All rows have the same keys. Only a run whose `state` is "finished" has a `score` and test scores, so that no
    other enters a mean. It only reads, and does not import torch.

    Args:
        folder: A run, or a folder of runs down to four levels, such as a sweep's. It may be a URL.

    Example:
        >>> result = trainer.fit("runs/first", config={"width": 8})
        >>> [(row["state"], row["width"], row["step"]) for row in onward.results("runs")]
        [('finished', 8, 10)]
    """
    found = statuses([os.fspath(folder)])
    if all(status.state == UNREADABLE for status in found):
        raise StoreError(str(found[0].reason))
    return rows_of_runs(found)


def rows_of_runs(runs: Iterable[Status]) -> list[Row]:
    return [
        {name: _as_json(value) if isinstance(value, list | dict) else value for name, value in row.items()}
        for row in joined(list(map(_parts, runs)))  # a list could not be grouped by
    ]


def _parts(run: Status) -> list[Row]:
    state = "pruned" if run.reason == PRUNED else run.state
    finished, origin = state == State.FINISHED, run.forked_from or {}
    facts = {
        "seed": run.seed,
        "state": state,
        "monitor": run.monitor,
        "score": run.best.score if run.best and finished else None,
        "score_so_far": run.best.score if run.best and not finished else None,
        "best_step": run.best.step if run.best else None,
        "step": run.step,
        "epoch": run.epoch,
        "until": run.until,
        "seconds": run.seconds,
        "forked_from": origin.get("run"),
        "forked_at": origin.get("step"),
        "inexact": "; ".join(run.inexact or ()) or None,
        "reason": run.reason,
    }
    config = Settings(run.config or {})
    if config.get("seed") in (None, run.seed):
        config.pop("seed", None)
    tested = prefixed(TEST, run.test if finished else None)
    return [{"run": run.run}, config, facts, tested, prefixed("trainer.", run.settings)]


class Settings(Row):
    """A part of a row whose names the user has chosen, so that they may be those of other columns."""


def prefixed(prefix: str, values: Mapping[str, Any] | None) -> Row:
    return {prefix + name: value for name, value in (values or {}).items()}


def joined(rows: Sequence[Sequence[Row]]) -> list[Row]:
    """Joins the parts of each row, and gives all rows the same columns, with None for what one lacks.

    A setting gets "setting." in front if its name is that of another column, or reads as that of a test score.
    """
    sections = [
        (isinstance(parts[0], Settings), dict.fromkeys(name for part in parts for name in part))
        for parts in zip(*rows, strict=True)
    ]
    taken = {name for are_settings, names in sections if not are_settings for name in names}
    columns: dict[str, tuple[int, str]] = {}
    for index, (are_settings, names) in enumerate(sections):
        for name in names:
            column = name
            if are_settings and (name in taken or f"/{TEST}" in f"/{name}"):
                while column in names or column in columns:
                    column = f"setting.{column}"
            columns[column] = index, name
    return [{column: parts[index].get(name) for column, (index, name) in columns.items()} for parts in rows]


def csv_lines(rows: Sequence[Row]) -> list[list[Any]]:
    """Gives the header, and the cells of each row."""
    cells = (
        [_as_json(value) if isinstance(value, list | dict | bool) else value for value in row.values()] for row in rows
    )
    return [list(rows[0]), *cells]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
