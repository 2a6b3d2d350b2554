"""Optional dependencies. Any package may use this, recipes and integrations included."""

from importlib.util import find_spec

from onward.core.errors import UsageError


def require(what: str, *modules: str, extra: str) -> None:
    """Raises an error with the command that installs `extra`, unless all `modules` are there. It imports nothing.

    Example:
        require("a plot", "matplotlib", extra="plots")
    """
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(f"{what} needs {' and '.join(missing)}: pip install 'onward[{extra}]'")
