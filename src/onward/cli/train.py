"""The commands that train a run: `train`, `resume` and `fork`."""

import argparse
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.base.errors import UsageError, not_among, whole_number
from onward.base.imports import import_for_good
from onward.cli.parser import CommandParser
from onward.config.file import read_config
from onward.config.hints import typed
from onward.config.names import FORMS, Flags
from onward.runs.layout import CONFIG, INFO
from onward.runs.locate import open_run
from onward.runs.outputs import is_run
from onward.runs.records import CONFIG_PREFIX

if TYPE_CHECKING:
    from onward.config.recipe import Recipe


def train(arguments: list[str]) -> int:
    parser = CommandParser(
        "train",
        "RECIPE [--run-dir DIR] [--config FILE] [--NAME VALUE ...]",
        "Trains a recipe. The same command again resumes the run. `onward train RECIPE --help` adds the "
        "recipe's own settings to this list.",
    )
    add_recipe_options(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="the run folder (default: runs/ and the recipe's name)")
    parser.add_argument("--start-from", metavar="PATH", help="weights for a new run: a run, a checkpoint or a file")
    _add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["train", *arguments]
    name, stored = chosen_recipe(parser, options)
    if name is None:
        return parser.show_help()
    return _fit_recipe(parser, options, flags, name, stored)


def add_recipe_options(parser: CommandParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=f"{FORMS} (default: the config's own)")
    parser.add_argument("--config", metavar="FILE", help="settings in YAML or JSON; flags override them")
    parser.add_trust_option()


def chosen_recipe(parser: CommandParser, options: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    """Gives the recipe's name, which only `--help` may go without, and the content of the config file."""
    stored = {} if options.config is None else read_config(options.config)
    name = options.recipe or typed(stored.get("recipe"), str)
    if not isinstance(name, str) and not options.help:
        parser.error(f"name a recipe: {FORMS}")
    return name if isinstance(name, str) else None, stored


def imported_recipe(options: argparse.Namespace, name: str, stored: Mapping[str, Any], flags: Flags) -> "Recipe":
    """Imports the recipe. A config of the user's may name any code, but one that lies in a run folder may not.

    The options of `resume` and `fork` have no `recipe`: their config is always a run's.
    """
    from onward.config.recipe import Recipe, recipe_of_folder  # it imports torch

    named = getattr(options, "recipe", None) is not None
    if "recipe" in options and (options.config is None or not _lies_in_run(Path(options.config).expanduser())):
        return Recipe(name)
    return recipe_of_folder(name, stored, options.config, flags, trust_code=options.trust_code, named=named)


def _lies_in_run(file: Path) -> bool:
    return any((folder / INFO).exists() or is_run(folder) for folder in (file.parent, file.resolve().parent))


def _add_training_options(parser: CommandParser) -> None:
    parser.add_argument("--accept-changes", action="store_true", help="resume although settings differ from the run's")
    parser.add_argument("--print-config", action="store_true", help="print every setting as YAML, and do not train")
    parser.add_argument(
        "--processes", type=int, default=1, metavar="N", help="multi-GPU training: processes on this machine"
    )
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="N",
        help="start again after a hang, a crash or a kill, up to N times",
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        help="the longest time without progress, such as '15 min' (default: the recipe's Compute)",
    )
    parser.add_argument("--track", metavar="NAME", help="also log to wandb, mlflow, or both: a,b")
    parser.add_argument("--quiet", action="store_true", help="print warnings and errors only")


def _fit_recipe(
    parser: CommandParser, options: argparse.Namespace, flags: Flags, name: str, stored: Mapping[str, Any], **more: Any
) -> int:
    """Builds the recipe and fits it. `stored` is the content of `options.config`, and `more` goes to `fit`."""
    # These import torch, which the help and the complaints above need not wait for.
    import_for_good("onward.api")
    from onward.base.describe import to_yaml
    from onward.compute.compute import timeout_seconds
    from onward.config.trust import trust
    from onward.core.settings import ChangedSettingsError

    with redirect_stdout(sys.stderr if options.print_config else sys.stdout):  # a module may print as it is imported
        recipe = imported_recipe(options, name, stored, flags)
    if options.help:
        return parser.show_help(*recipe.help())
    writers = [] if options.track is None else _trackers(options.track)
    timeout = timeout_seconds(options.timeout, "--timeout")
    processes = whole_number("--processes", options.processes)
    restarts = whole_number("--restarts", options.restarts, 0)
    config = recipe.resolve(stored, str(options.config), flags)
    if options.print_config:
        print(to_yaml(config), end="")
        return 0
    run_dir = Path("runs", recipe.title) if options.run_dir is None else options.run_dir
    before = open_run(run_dir).info()  # refuses a foreign folder before the recipe spends time on its data
    if before is not None and type(config.get("keep")) is int and "keep" not in {*stored, *dict(flags)}:
        kept = before.settings.get(f"{CONFIG_PREFIX}keep")
        if kept == "all" or (type(kept) is int and kept > config["keep"]):
            config["keep"] = kept  # a recipe's default must not delete checkpoints
    trust(name, stored)  # as a fork's parent has it
    trust(name, config)
    if _needs_supervisor(processes, restarts):
        from onward.resilience.supervisor import supervise

        return supervise(_in_a_child(options.command_line), processes=processes, restarts=restarts, timeout=timeout)
    trainer, config = recipe.build(config)
    if options.timeout is not None:
        trainer.compute = replace(trainer.compute, timeout=options.timeout)
    try:
        trainer.fit(
            run_dir,
            writers=writers,
            progress=not options.quiet,
            start_from=options.start_from,
            accept_changes=options.accept_changes,
            config=config,
            **more,
        )
    except ChangedSettingsError as error:
        raise UsageError(
            str(ChangedSettingsError(error.folder, error.changes, "--accept-changes", error.seed))
        ) from None
    return 0


def _trackers(names: str) -> list[Any]:
    from onward.integrations.trackers.writers import MLflow, WandB

    known = {"wandb": WandB, "mlflow": MLflow}
    chosen = dict.fromkeys(name.strip().lower() for name in names.split(","))
    for name in chosen.keys() - known.keys():
        raise not_among("--track", name, "the trackers", known)
    return [known[name]() for name in chosen]


def resume(arguments: list[str]) -> int:
    parser = CommandParser(
        "resume",
        "RUN [--NAME VALUE ...]",
        "Resumes a run, with the recipe and the settings that it has stored. Flags override those: a higher "
        "limit, such as --epochs, extends a finished run.",
    )
    parser.add_argument("run_dir", nargs="?", metavar="RUN", help="the run folder")
    parser.add_trust_option()
    _add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["resume", *arguments]
    if options.run_dir is None:
        return parser.show_help() if options.help else parser.error("name a run folder")

    from onward.config.stored import stored_config

    name, stored = stored_config(options.run_dir)
    if not open_run(options.run_dir).checkpoints.steps():  # it would begin afresh, and without its --start-from
        raise UsageError(f"{options.run_dir} has no checkpoint yet; repeat the `onward train` command that began it")
    options.config, options.start_from = os.path.join(options.run_dir, CONFIG), None
    return _fit_recipe(parser, options, flags, name, stored)


def fork(arguments: list[str]) -> int:
    parser = CommandParser(
        "fork",
        "RUN [--step N] --run-dir NEW [--NAME VALUE ...]",
        "Trains a new run that goes on from a step of another, with its recipe and its settings. Flags override "
        "those. RUN is only read, and may be running. The same command again resumes the new run.",
    )
    parser.add_argument("parent", nargs="?", metavar="RUN", help="the run to go on from")
    parser.add_argument("--step", type=int, metavar="N", help="any step of it (default: its newest checkpoint)")
    parser.add_argument("--run-dir", metavar="NEW", help="the new run's folder")
    parser.add_trust_option()
    _add_training_options(parser)
    options, flags = parser.split(arguments)
    options.command_line = ["fork", *arguments]
    if options.parent is None:
        return parser.show_help() if options.help else parser.error("name the run to fork")
    if options.run_dir is None and not (options.help or options.print_config):
        parser.error("name the new run's folder with --run-dir")

    from onward.config.stored import stored_config

    info = None if options.run_dir is None else open_run(options.run_dir).info()
    has_begun = info is not None and not info.is_unbegun_fork
    source = options.run_dir if has_begun else options.parent  # the parent may be gone by now
    name, stored = stored_config(source, "in its script, call fit(NEW, fork_from=RUN, fork_step=N)")
    options.config, options.start_from = os.path.join(source, CONFIG), None
    return _fit_recipe(parser, options, flags, name, stored, fork_from=options.parent, fork_step=options.step)


def _needs_supervisor(processes: int, restarts: int) -> bool:
    """Tells whether this process is to run its command again in children, which the children themselves are not."""
    from onward.compute.distributed.launch import from_slurm
    from onward.resilience.attempt import supervised

    if supervised() is not None or (processes == 1 and not restarts):
        return False
    several = bool(from_slurm(os.environ)) or int(os.environ.get("WORLD_SIZE", 1)) > 1
    if processes > 1 and (several or "RANK" in os.environ):
        raise UsageError("torchrun or srun has started several processes already; leave out --processes")
    if several:
        raise UsageError(
            "--restarts cannot start again the processes that torchrun or srun has started; use it with "
            "--processes on one node, or leave the restarts to torchrun --max-restarts or to SLURM's requeueing"
        )
    if os.name != "posix":
        raise UsageError("--processes and --restarts need Linux or macOS; start the processes with torchrun")
    return True


def _in_a_child(arguments: list[str]) -> list[str]:
    """Gives the command that runs onward in a child, which searches the working directory only if this process does."""
    searches_here = bool({"", os.getcwd()} & set(sys.path))
    return [sys.executable, "-u", *([] if searches_here else ["-P"]), "-m", "onward", *arguments]
