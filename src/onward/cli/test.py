"""`onward test`."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from onward.base.errors import UsageError
from onward.base.secrets import masked_settings
from onward.cli.parser import CommandParser
from onward.runs.atomic import write_text
from onward.runs.formats import to_json
from onward.runs.locate import open_run
from onward.runs.outputs import Output, outputs_in

_SCORES = "scores.json"


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "test",
        "RUN [--checkpoint WHICH] [--out DIR] [--NAME VALUE ...]",
        "Evaluates a checkpoint and its averages on the recipe's test data, and prints the result as JSON. Override "
        "the recipe's settings to score other data. The run folder is only read.",
    )
    parser.add_run_argument()
    parser.add_checkpoint_options()
    parser.add_argument("--out", "--output", metavar="DIR", help="a folder for the scores and any tables")
    parser.add_overwrite_option()
    options, flags = parser.split(arguments)
    if options.run is None:
        return parser.show_help() if options.help else parser.error("name a run folder")

    from onward.config.stored import stored_config
    from onward.tools.restore import restore, score, settings_help

    _, stored = stored_config(options.run)
    if options.help:
        return parser.show_help(*settings_help(options.run, trust_code=options.trust_code))
    if "test_data" in stored and "data" in dict(flags) and "test_data" not in dict(flags):
        # As `data`, it would be split again, and only a part of it scored.
        flags = [("test_data" if key == "data" else key, text) for key, text in flags]
        print("onward: --data is taken as --test-data", file=sys.stderr)
    with _results_folder(options.out, options.run, overwrite=options.overwrite) as folder:
        with redirect_stdout(sys.stderr):  # what a recipe prints would spoil the JSON
            restored = restore(
                options.run,
                options.checkpoint,
                average=options.average,
                flags=flags,
                scores=True,
                accept_changes=options.accept_changes,
                trust_code=options.trust_code,
            )
            split, scores = score(restored, options.average, folder)
        clock, config = restored.trainer.clock, masked_settings(restored.config)
        report = to_json(
            {"checkpoint": clock.step, "epoch": clock.epoch, "split": split, "scores": scores, "config": config}
        )
        print(report, end="")
        if folder is not None:
            write_text(folder / _SCORES, report)
    return 0


def _results_folder(given: str | None, run: str, *, overwrite: bool) -> AbstractContextManager[Path | None]:
    if given is None:
        return nullcontext()
    path, info = Path(given).expanduser(), open_run(run).info()
    if not path.is_dir() and (path.exists() or path.suffix == ".json"):
        raise UsageError(f"--out {given} names a file; name a folder, in which {_SCORES} is then written")
    Output(os.path.join(given, _SCORES), [info], overwrite=overwrite)  # refuses it before the work
    return outputs_in(given, info, overwrite=overwrite)
