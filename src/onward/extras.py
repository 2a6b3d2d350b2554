"""Optional dependencies. Any package may use this, recipes and integrations included."""

from importlib.util import find_spec

from onward.core.errors import UsageError


def require(what: str, *modules: str, extra: str) -> None:
    """Raises an error with the command that installs `extra`, unless all `modules` are there. It imports nothing.

    Example:
        require("a plot", "matplotlib", extra="plots")
    """
    if missing := [name for name in modules if not _is_installed(name)]:
        raise UsageError(f"{what} needs {' and '.join(missing)}: pip install 'onward[{extra}]'")


def _is_installed(module: str) -> bool:
    """A plain folder of that name, such as W&B's own ./wandb, can be imported too. It has no origin."""
    spec = find_spec(module)
    return spec is not None and spec.origin is not None
