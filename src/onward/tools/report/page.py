"""Fills the template."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from onward.base.errors import StoreError
from onward.base.version import __version__
from onward.extras import require
from onward.runs.outputs import Output
from onward.tools.report.charts import COLOURS, charts
from onward.tools.report.history import MARKED, MOST_LISTED, History, show_value
from onward.tools.status import (
    UNREADABLE,
    Status,
    printable,
    show_causes,
    show_goodput,
    show_progress,
    show_reason,
    show_restarts,
    show_samples,
    show_seconds,
    show_tokens,
    statuses,
)


def write_report(paths: Iterable[str], out: Path, *, overwrite: bool = False) -> list[Status]:
    """Gives the folders that could not be read. The page names them too."""
    template = _template()
    runs, left_out = [], []
    for status in statuses(paths):
        if status.state == UNREADABLE:
            left_out.append(status)
            continue
        try:
            runs.append(History(status))
        except Exception as error:  # whatever one folder holds, its neighbours are shown
            left_out.append(replace(status, state=UNREADABLE, reason=f"could not read {status.run}: {error}"))
    if not runs:
        raise StoreError("; ".join(printable(status.reason) for status in left_out))
    output = Output(out, [run.info for run in runs], overwrite=overwrite, beside_records=True)
    ranked = len(runs) > COLOURS and len({_contest(run) for run in runs if run.status.best}) == 1
    if ranked:
        runs.sort(key=lambda run: _contest(run)[1] * run.status.best.score if run.status.best else math.inf)
    colours = [min(number, COLOURS - 1) for number in range(len(runs))]
    places = [Path(os.path.abspath(run.status.run)) for run in runs]
    parent = Path(os.path.commonpath([place.parent for place in places]))
    differing, shared = _settings(runs)
    page = template.render(
        title=places[0].name if len(runs) == 1 else f"{len(runs)} runs in {parent.name or parent}",
        names=[str(place.relative_to(parent)) for place in places],
        runs=runs,
        left_out=left_out,
        colours=colours,
        ranked=ranked,
        charts=charts(runs, colours),
        phases=list(dict.fromkeys(phase for run in runs for phase in run.phases)),
        tested=_tested(runs),
        differing=differing,
        shared=shared,
        made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )
    output.write_text(page)
    return left_out


def _template() -> Any:
    require("onward report", "jinja2", extra="plots")
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files("onward.tools.report") / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str and not value.isprintable() else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "value": show_value,
        "seconds": show_seconds,
        "progress": show_progress,
        "tokens": show_tokens,
        "samples": show_samples,
        "reason": show_reason,
        "restarts": show_restarts,
        "causes": show_causes,
        "goodput": show_goodput,
    }
    environment.globals |= {"MARKED": MARKED, "MOST_LISTED": MOST_LISTED, "version": __version__}
    return environment.get_template("page.html")


def _contest(run: History) -> tuple[str | None, int]:
    """Gives what the run's best is a score of, and the sign that makes lower better."""
    return run.status.monitor, -1 if run.info.mode == "max" else 1


def _tested(runs: Sequence[History]) -> list[str]:
    """Lists the names of the test scores, the monitored ones first."""
    names = dict.fromkeys(name for run in runs for name in run.status.test or {})
    return sorted(names, key=lambda name: not any(f"/{run.status.monitor}".endswith(f"/{name}") for run in runs))


def _settings(runs: Sequence[History]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Gives the settings that differ, with each run's value, and those that all share. "1" is not 1 or true."""
    differing: dict[str, list[str]] = {}
    shared = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [
            json.dumps(run.settings[name], ensure_ascii=False, sort_keys=True) if name in run.settings else "-"
            for run in runs
        ]
        if len(set(values)) == 1:
            shared[name] = values[0]
        elif values != differing.get("config." + name.rpartition(".")[2]):  # `optimizer.lr` would repeat `config.lr`
            differing[name] = values
    return differing, shared
