"""Settings that are given as flags, such as `--batch-size 32`."""

from collections.abc import Sequence

Flags = Sequence[tuple[str, str | None]]  # each setting's name, with underscores, and its text; None if it had none

# The options of all the commands that take settings, and the config key that names the recipe.
RESERVED = frozenset(
    {"recipe", "help", "version", "quiet", "config", "print_config", "run_dir", "accept_changes", "start_from"}
    | {"checkpoint", "average", "ignore_findings", "output", "out", "probabilities", "processes", "timed_steps"}
    | {"track", "restarts", "timeout"}
)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")
