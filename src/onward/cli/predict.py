"""`onward predict`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.base.errors import UsageError
from onward.cli.parser import CommandParser
from onward.runs.locate import open_run
from onward.runs.outputs import Output

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer
    from onward.writers.predictions import PredictionWriter


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "predict",
        "RUN [--data NEW] [--out FILE] [--probabilities] [--checkpoint WHICH] [--average [NAME]] [--NAME VALUE ...]",
        "Runs inference on every sample once, in order, with its id. Other flags override the recipe's settings, "
        "such as its batch size. The run folder is only read.",
    )
    parser.add_run_argument()
    parser.add_argument("--data", metavar="NEW", help="what to predict (default: the recipe's test data)")
    parser.add_argument(
        "--out", "--output", metavar="FILE", help="a .csv or .tsv table, or .npz for raw outputs (default: print them)"
    )
    parser.add_argument("--probabilities", action="store_true", help="write each class's probability, not the label")
    parser.add_overwrite_option()
    parser.add_checkpoint_options()
    options, flags = parser.split(arguments)
    if options.run is None:
        return parser.show_help() if options.help else parser.error("name a run folder")

    from onward.tools.restore import restore, settings_help

    if options.help:
        title, settings = settings_help(options.run, trust_code=options.trust_code)
        return parser.show_help(title, {name: text for name, text in settings.items() if name != "data"})
    if options.data is not None and not (options.data and Path(options.data).expanduser().exists()):
        raise UsageError(f"--data {options.data}: there is no such file or folder")
    out, inputs = None, [text for text in (options.data, *dict(flags).values()) if text]
    if options.out is not None:  # it is refused before the recipe is built
        out = Output(options.out, [open_run(options.run).info()], overwrite=options.overwrite, inputs=inputs).path
    with tempfile.TemporaryDirectory() as scratch:
        with redirect_stdout(sys.stderr):  # what a recipe prints is no prediction
            trainer = restore(
                options.run,
                options.checkpoint,
                average=options.average,
                flags=flags,
                accept_changes=options.accept_changes,
                trust_code=options.trust_code,
            ).trainer
            path = out or Path(scratch, "predictions" if trainer._predict.writer else "predictions.csv")
            _refuse_other_formats(trainer, path)
            writer = _probabilities(trainer, path) if options.probabilities else None
            trainer.predict(options.data or _test_data(trainer), path, writer=writer, overwrite=options.overwrite)
        if out is None:
            _print(path)
        else:
            print(f"wrote {options.out}, with the weights of step {trainer.step}", file=sys.stderr)
    return 0


def _test_data(trainer: Trainer) -> Any:
    from onward.data.feed import named_feeds
    from onward.loop.experiment import plan_for

    if trainer.test is None:
        raise UsageError("the recipe has no test data; say what to predict with --data")
    feeds = named_feeds(plan_for(trainer, trainer.test).data, "test")
    if len(feeds) > 1:
        raise UsageError(f"the recipe has several test sets ({', '.join(feeds)}); say what to predict with --data")
    return next(iter(feeds.values()))


def _refuse_other_formats(trainer: Trainer, path: Path) -> None:
    """Refuses a name that is no table's, such as that of a recording, under which CSV would be written."""
    from onward.writers.predictions import ValueTable

    known = ("", ".csv", ".tsv", ".tab", ".txt", ".npz")
    if isinstance(trainer._predict.writer, ValueTable) and path.suffix.lower() not in known:
        raise UsageError(f"predictions cannot be written as {path.suffix}; end the name in .csv, .tsv or .npz")


def _probabilities(trainer: Trainer, path: Path) -> PredictionWriter:
    from onward.evaluation.predict import default_writer
    from onward.writers.predictions import ProbabilityTable, ValueTable

    usual = default_writer(trainer._predict, trainer.objectives, path)
    if not isinstance(usual, ValueTable):
        raise UsageError("--probabilities is for a .csv or .tsv file, and a recipe that writes a table of classes")
    return ProbabilityTable(usual.names, id_column=usual.id_column)


def _print(path: Path) -> None:
    if not hasattr(sys.stdout, "buffer"):  # as in a notebook
        print(path.read_text("utf-8", "replace"), end="")
        return
    with path.open("rb") as file, suppress(BrokenPipeError):  # as under `| head`
        sys.stdout.flush()
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
