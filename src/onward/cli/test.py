"""`onward test`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from onward.base.errors import UsageError
from onward.cli.parser import CommandParser
from onward.runs.atomic import write_text, writing
from onward.runs.formats import to_json
from onward.runs.locate import output_path


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "test",
        "RUN [--checkpoint WHICH] [--out DIR] [--NAME VALUE ...]",
        "Evaluates a checkpoint and its averages on the recipe's test data, and prints the result as JSON. Override "
        "the recipe's settings to score other data. The run folder is only read.",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run folder")
    parser.add_checkpoint_options()
    parser.add_argument("--out", "--output", metavar="DIR", help="a folder for the scores and any tables")
    options, flags = parser.split(arguments)
    if options.run is None:
        return parser.show_help() if options.help else parser.error("name a run folder")

    from onward.config.recipe import Recipe
    from onward.config.stored import stored_config
    from onward.tools.restore import restore, score

    name, stored = stored_config(options.run)
    if options.help:
        return parser.show_help(*Recipe(name).help())
    folder = None if options.out is None else _results_folder(options.out, options.run)
    if "test_data" in stored and "data" in dict(flags) and "test_data" not in dict(flags):
        # As `data`, it would be split again, and only a part of it scored.
        flags = [("test_data" if key == "data" else key, text) for key, text in flags]
        print("onward: --data is taken as --test-data", file=sys.stderr)
    with redirect_stdout(sys.stderr):  # what a recipe prints would spoil the JSON
        restored = restore(
            options.run,
            options.checkpoint,
            average=options.average,
            flags=flags,
            scores=True,
            accept_changes=options.accept_changes,
        )
        split, scores = score(restored, options.average, folder)
    clock = restored.trainer.clock
    report = to_json(
        {"checkpoint": clock.step, "epoch": clock.epoch, "split": split, "scores": scores, "config": restored.config}
    )
    print(report, end="")
    if folder is not None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "scores.json", report)
    return 0


def _results_folder(given: str, run: str) -> Path:
    path = output_path(given, run)
    if not path.is_dir() and (path.exists() or path.suffix == ".json"):
        raise UsageError(f"--out {given} names a file; name a folder, in which scores.json is then written")
    return path
