"""`onward resume`."""

import os

from onward.base.errors import UsageError
from onward.cli.parser import CommandParser
from onward.cli.train import add_training_options, train
from onward.runs.layout import CONFIG


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "resume",
        "RUN [--NAME VALUE ...]",
        "Resumes a run, with the recipe and the settings that it has stored. Flags override those: a higher "
        "limit, such as --epochs, extends a finished run.",
    )
    parser.add_argument("run_dir", nargs="?", metavar="RUN", help="the run folder")
    add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["resume", *arguments]
    if options.run_dir is None:
        return parser.show_help() if options.help else parser.error("name a run folder")

    from onward.config.stored import stored_config
    from onward.runs.locate import open_run

    name, stored = stored_config(options.run_dir)
    if not open_run(options.run_dir).checkpoints.steps():  # it would begin afresh, and without its --start-from
        raise UsageError(f"{options.run_dir} has no checkpoint yet; repeat the `onward train` command that began it")
    options.config, options.start_from = os.path.join(options.run_dir, CONFIG), None
    return train(parser, options, flags, name, stored)
