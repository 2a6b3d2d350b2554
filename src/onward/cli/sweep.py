"""`onward sweep`."""

from onward.cli.parser import CommandParser
from onward.cli.train import add_recipe_options, chosen_recipe
from onward.tools.sweep.api import open_space


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "sweep",
        "RECIPE --run-dir DIR --space FILE [--NAME VALUE ...]",
        "Searches a recipe's hyperparameters, with a run folder for each trial. The recipe's flags set what all trials "
        "share. The same command again resumes the sweep, or joins it as one more worker.",
    )
    add_recipe_options(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="the folder of the sweep")
    parser.add_argument("--space", metavar="FILE", help="what varies, in YAML or JSON, as in `lr: [1e-3, 1e-2]`")
    parser.add_argument("--search", default="grid", metavar="KIND", help="grid, random or tpe (default: grid)")
    parser.add_argument("--trials", type=int, metavar="N", help="the combinations that random or tpe tries")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each combination (default: 1)")
    parser.add_argument("--prune-trials", action="store_true", help="stop the trials that are worse than the median")
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="worker processes; 0 trains in this one (default: 1, or one a GPU)"
    )
    parser.add_argument("--gpus", metavar="LIST", help="the GPUs to spread the trials over, as in 0,1")
    parser.add_argument("--quiet", action="store_true", help="print warnings and errors only")
    options, flags = parser.split(arguments)
    name, stored = chosen_recipe(parser, options)
    if name is None:
        return parser.show_help()
    if options.help:
        from onward.config.recipe import Recipe

        return parser.show_help(*Recipe(name).help())
    if options.run_dir is None or options.space is None:
        parser.error("a sweep needs --run-dir DIR and --space FILE")
    space = open_space(name, options.space, stored, str(options.config), flags)
    from onward.tools.sweep.sweeping import Sweeping

    gpus = [] if options.gpus is None else [gpu.strip() for gpu in options.gpus.split(",")]
    how = (options.search, options.trials, options.seeds, options.prune_trials, options.parallel)
    Sweeping(space, *how, gpus, progress=not options.quiet).run(options.run_dir)
    return 0
