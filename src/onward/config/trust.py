"""Which code a run folder may have imported: only what this user has named, now or when training on this machine."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from onward.base.errors import UsageError, listed
from onward.base.secrets import named_values
from onward.config.file import Bare
from onward.config.names import BUILT_IN, stored_name
from onward.config.stored import Lost
from onward.runs.formats import without_own_modules

_IMPORTED_BY = {"audio": "model"}  # the settings that the built-in recipes import
_JSON = re.compile(r"\s*[\[{].*(class_path|_target_|\\)", re.DOTALL)  # which jsonargparse reads, with any escapes

_unrecorded: set[str] = set()  # what this process has trained, where the home folder cannot be written


def _entry(name: str) -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return home / "onward" / "trusted" / hashlib.sha256(ascii(without_own_modules(name)).encode()).hexdigest()[:32]


def _is_trusted(name: str) -> bool:
    with suppress(RuntimeError):  # a container's user may have no home
        return name in _unrecorded or os.path.exists(_entry(name))
    return False


def _module_of(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Finds the first module with code on the way to a dotted name, and imports nothing."""
    for part in re.split(r"[.:]", name):
        spec = PathFinder.find_spec(part, path)
        if spec is None or spec.loader is not None:
            return spec
        path = [os.path.join(folder, part) for folder in path]  # a plain folder
    return None


def _could_import(name: str) -> bool:
    top, *rest = re.split(r"[.:]", name)
    if not rest or not all(part.isidentifier() for part in (top, *rest)):
        return False
    by_other_finder = (finder.find_spec(top, None) for finder in sys.meta_path if finder is not PathFinder)
    return bool(_module_of(name, [os.getcwd(), *sys.path]) or any(by_other_finder))


def code_in(recipe: str, config: Mapping[str, Any]) -> list[str]:
    """Lists the values that name code. Under a recipe of the user's, which may import any, a dotted name is enough."""
    found = []
    settings = {key: value.value if isinstance(value, Lost) else value for key, value in config.items()}
    for setting, value in named_values(settings):
        text = value.text if isinstance(value, Bare) else value
        if setting == "recipe" or not isinstance(text, str) or (isinstance(value, Bare) and value.value() is None):
            continue
        named = setting.rpartition(".")[2] in ("class_path", "_target_") or setting == _IMPORTED_BY.get(recipe)
        if named or _JSON.match(text) or (recipe not in BUILT_IN and _could_import(text)):
            found.append(text)
    return list(dict.fromkeys(found))


def recipe_code(recipe: str) -> list[str]:
    return [] if recipe in BUILT_IN else [stored_name(recipe)]


def trust(recipe: str, config: Mapping[str, Any]) -> None:
    """Records the code that the user is about to train with, and the folders that it is imported from."""
    names = recipe_code(recipe) + code_in(recipe, config)
    folders = [folder for folder in map(os.path.abspath, sys.path) if any(_module_of(name, [folder]) for name in names)]
    if place := recipe.rpartition(":")[0].endswith(".py") and stored_name(recipe).rpartition(":")[0]:
        folders.append(os.path.dirname(place))
    for name in [*names, *map(os.path.realpath, [os.getcwd(), *folders])] if names else ():
        try:
            _entry(name).parent.mkdir(parents=True, exist_ok=True)
            _entry(name).touch()
        except (OSError, RuntimeError):
            _unrecorded.add(name)


def trusts_working_directory() -> bool:
    """Tells whether the user has trained code from here. Otherwise it may be a received folder, with any module."""
    return _is_trusted(os.path.realpath(os.getcwd()))


def in_working_directory(name: str) -> bool:
    return _module_of(name, [os.getcwd()]) is not None


def require_trust(names: Iterable[str], source: str) -> None:
    """Refuses the names that the user has not trained with, or that would now be found in another folder."""
    at_home = trusts_working_directory()
    if unknown := [name for name in names if not _is_trusted(name) or (not at_home and in_working_directory(name))]:
        shown = listed([f"{name!r:.300}" for name in unknown], 8)
        raise UsageError(
            f"{source} names code that you have not trained with here: {shown}. Importing it would run it; "
            "if you trust it, pass --trust-code (in Python, trust_code=True)"
        )
