"""`onward fork`."""

import os

from onward.cli.parser import CommandParser
from onward.cli.train import add_training_options, train
from onward.runs.layout import CONFIG


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "fork",
        "RUN [--step N] --run-dir NEW [--NAME VALUE ...]",
        "Trains a new run that goes on from a step of another, with its recipe and its settings. Flags override "
        "those. RUN is only read, and may be running. The same command again resumes the new run.",
    )
    parser.add_argument("parent", nargs="?", metavar="RUN", help="the run to go on from")
    parser.add_argument("--step", type=int, metavar="N", help="any step of it (default: its newest checkpoint)")
    parser.add_argument("--run-dir", metavar="NEW", help="the new run's folder")
    add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["fork", *arguments]
    if options.parent is None:
        return parser.show_help() if options.help else parser.error("name the run to fork")
    if options.run_dir is None and not (options.help or options.print_config):
        parser.error("name the new run's folder with --run-dir")

    from onward.config.stored import stored_config
    from onward.runs.locate import open_run

    info = None if options.run_dir is None else open_run(options.run_dir).info()
    source = (
        options.parent if info is None or info.is_unbegun_fork else options.run_dir
    )  # the parent may be gone by now
    name, stored = stored_config(source, "in its script, call fit(NEW, fork_from=RUN, fork_step=N)")
    options.config, options.start_from = os.path.join(source, CONFIG), None
    return train(parser, options, flags, name, stored, fork_from=options.parent, fork_step=options.step)
