"""`onward replay`, and `onward.replay`."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from onward.cli.flags import CommandParser, output_path
from onward.core.errors import whole_number

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer
    from onward.tools.replay import Replay


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "replay",
        "RUN --step N [--out DIR] [--debug] [--inexact] [--NAME VALUE ...]",
        "Rebuilds the weights, the optimizer state and the batches from just before a step, and confirms the way "
        "there against the log. Other flags override the recipe's settings, such as the place of its data. The run "
        "folder is only read.",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run folder")
    parser.add_argument("--step", type=int, metavar="N", help="the update to stop before; the first is 1")
    parser.add_argument("--out", "--output", metavar="DIR", help="a folder to write them to")
    parser.add_argument("--debug", action="store_true", help="take that step, and find its first non-finite value")
    parser.add_argument("--inexact", action="store_true", help="go on although the replay differs from the log")
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None or options.step is None:
        parser.error("name a run folder and a --step")

    from onward.cli.restore import rebuilt  # it imports torch

    with redirect_stdout(sys.stderr):  # what a recipe prints
        trainer = rebuilt(options.run, flags)[0] if flags else None
        result = replay(
            options.run, options.step, trainer=trainer, out=options.out, debug=options.debug, inexact=options.inexact
        )
    print(result)
    if options.debug and result.cause is None:
        print(f"the loss, the gradients and the weights stay finite in step {result.step}")
    if options.out is not None:
        print(f"wrote {options.out}")
    return 0


def replay(
    run_dir: str | os.PathLike[str],
    step: int,
    *,
    trainer: Trainer | None = None,
    out: str | os.PathLike[str] | None = None,
    debug: bool = False,
    inexact: bool = False,
) -> Replay:
    """The weights, optimizer state and batches from just before a step. The run and the trainer stay as they are.

    Args:
        run_dir: The run folder. The run may be in progress.
        step: The update, as in "loss is not finite at step 53". The first is 1.
        trainer: A script's own trainer. By default the recipe that the folder names is imported and called.
        out: A folder to write them to.
        debug: Take that step under anomaly detection, and find where its first non-finite value comes from.
        inexact: Warn, rather than fail, where the replay differs from the run's log.
    """
    from onward.cli.restore import rebuilt
    from onward.tools.replay import Route, check_folder, walk, write_folder

    run = os.fspath(run_dir)
    folder = None if out is None else output_path(os.fspath(out), run)
    if folder is not None:
        check_folder(folder)
    route = Route(run, whole_number("the step", step))
    trainer = trainer or rebuilt(run, instead=f"in its script, call onward.replay({run!r}, {step}, trainer=trainer)")[0]
    result = walk(trainer, route, debug=debug, inexact=inexact)
    if folder is not None:
        write_folder(result, folder)
    return result
