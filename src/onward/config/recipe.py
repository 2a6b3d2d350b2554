"""A recipe: a typed function that returns a Trainer, and the settings that its signature declares."""

import inspect
import json
import os
import random
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jsonargparse
import numpy as np
import torch
from jsonargparse import Namespace
from jsonargparse.typing import register_type

from onward.base.describe import described
from onward.base.errors import UsageError, not_among, whole_number
from onward.base.secrets import masked_settings, note_secrets
from onward.base.warned import keep_with, keeping
from onward.config.file import Bare, parse
from onward.config.hints import alternatives, is_plain_list, only_lists, only_words, placeholder, takes_text, typed
from onward.config.names import (
    BUILT_IN,
    RESERVED,
    Flags,
    import_recipe,
    option,
    search_working_directory,
    stored_name,
    unknown_setting,
)
from onward.config.stored import with_lost_settings, with_secrets
from onward.config.trust import code_in, in_working_directory, recipe_code, require_trust, trusts_working_directory
from onward.loop.trainer import Trainer

_UNSTORABLE = "Unable to serialize instance"  # what jsonargparse writes for a lambda or a ready-made object
_NOISE = re.compile(
    r'^Parser key "[^"]*":|Does not validate against.*\s+Subtypes: .*\s+Errors:\s+-'
    r"|- Expected a <class 'NoneType'>.*|Given value( type)?: .*"
)
_SCALARS: dict[str, tuple[str, tuple[type, ...]]] = {
    "INT": ("a whole number", (int,)),
    "FLOAT": ("a number", (int, float)),
    "BOOL": ("true or false", (bool,)),
    "TEXT": ("text", (str,)),
    "PATH": ("a path", (str,)),
}


class _Change(NamedTuple):
    name: str  # a setting; or, from a flag, an object's argument (model.width) or a list's next item (hooks+)
    value: Any
    where: str


def _load(text: str) -> Any:
    """Reads a text for jsonargparse, whose own way takes `#fff` for a comment and `a: b` for a mapping."""
    value = typed(parse(text, "the value") if _is_structured(text) else Bare(text))
    return text if value is None else value


def _is_structured(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _dtype(name: object) -> torch.dtype:
    if not isinstance(found := vars(torch).get(str(name).removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype such as float32")
    return found


jsonargparse.set_loader("onward", _load, exceptions=(UsageError,))
jsonargparse.set_dumper("onward", json.dumps)
for _kind, _reader in ((torch.device, torch.device), (torch.dtype, _dtype)):
    register_type(_kind, str, _reader, (RuntimeError, TypeError, ValueError), fail_already_registered=False)


class Recipe:
    """Imports a recipe. A config is a plain dict: the key "recipe", and then every setting.

    Args:
        search_here: Whether modules are also looked for in the working directory.

    Attributes:
        name: The recipe's name as a run stores it.
        title: Its function's name.
    """

    def __init__(self, name: str, *, search_here: bool = True) -> None:
        _seed_everything(0)  # a module may draw its data as it is imported
        if search_here and name not in BUILT_IN:
            search_working_directory()  # also for class paths
        self.name, self._function = stored_name(name), import_recipe(name)
        self.title = self.name.rpartition(":")[2]
        self._parser = jsonargparse.ArgumentParser(exit_on_error=False, add_help=False, parser_mode="onward")
        parameters = inspect.signature(self._function).parameters
        self._refuse_reserved(parameters)
        for parameter in parameters.values():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(f"the setting {parameter.name!r} of {self.title} is positional-only; it needs a name")
        self._parser.add_function_arguments(self._function, as_group=False, fail_untyped=False)
        self._takes_seed = any(action.dest == "seed" for action in self._parser._actions)
        if not self._takes_seed:
            self._parser.add_argument("--seed", type=int, default=0, help="Seeds the weights, data order and dropout.")
        self._actions = {action.dest: action for action in self._parser._actions if not action.dest.endswith(".help")}
        self._refuse_reserved(self._actions)
        self._required = [name for name, action in self._actions.items() if action.required]
        self._required += [
            name
            for name, parameter in parameters.items()
            if parameter.default is parameter.empty
            and parameter.annotation is parameter.empty
            and name in self._actions
        ]
        for action in self._actions.values():
            action.required = False  # settings are applied one by one, so that an error can name its source

    def _refuse_reserved(self, names: Mapping[str, Any]) -> None:
        if taken := sorted(RESERVED & {name.partition(".")[0] for name in names}):
            raise UsageError(
                f"the setting {taken[0]!r} of {self.title} has a name that the command line needs; rename it "
                f"(reserved: {', '.join(sorted(RESERVED))})"
            )

    def hint(self, name: str) -> Any:
        return getattr(self._actions.get(name), "_typehint", Any)

    def resolve(
        self,
        stored: Mapping[str, Any],
        source: str,
        flags: Flags = (),
        *,
        later: Collection[str] = (),
        places: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Makes a config of the defaults, overridden by `stored` (read from the file `source`), and then by the flags.

        Args:
            later: Required settings that may be missing.
            places: For messages, where some of the flags were written, if not on the command line.
        """
        unset = {_owner(name) for name in self._actions} - {name for name, _ in flags}
        stored = with_secrets(with_lost_settings(stored, unset, source), flags, self._defaults, source)
        changes: dict[str, list[_Change]] = {}
        for name, value in self._leaves({key: value for key, value in stored.items() if key != "recipe"}):
            if name in changes:
                raise UsageError(f"{source}: the key {name!r} is given twice; keep one")
            changes[name] = [self._change(name, value, f"{name} in {source}")]
        for name, text in flags:
            change = self._flag(name, text, (places or {}).get(name) or option(name))
            changes.setdefault(name if name in self._actions else _owner(name), []).append(change)
        namespace = self._parser.get_defaults()
        lists = self._plain_lists({given[-1].name: given[-1].value for given in changes.values()})
        for name, given in changes.items():
            namespace = namespace if name in lists else self._apply(namespace, given)
        for name in self._required:
            if name not in changes and name not in later:
                raise UsageError(f"{self.title} needs the setting {name!r}; give {option(name)} or put it in a config")
        with self._complaints(self.title):
            # Once more, as a resumed run will read it: only then are a default class's own defaults filled in.
            settings = self._plain(self._parser.parse_object(self._plain(namespace))) | lists
        for name in {_owner(name) for name in changes} - settings.keys():
            raise UsageError(f"the default of {name} holds objects that cannot be stored; give its whole value")
        if settings.get("seed") is not None and whole_number("seed", settings["seed"], least=0) >= 2**63:
            raise UsageError(f"seed must be below 2**63, not {settings['seed']}")
        return {"recipe": self.name, **settings}

    def _defaults(self) -> dict[str, Any]:
        return self._plain(self._parser.get_defaults())

    def _plain_lists(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Selects the lists that can bypass jsonargparse, whose time grows with the square of their length."""
        return {name: list(v) for name, v in values.items() if "." not in name and is_plain_list(v, self.hint(name))}

    def _leaves(self, given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yields each setting. The fields of a dataclass are settings of their own, with dotted names."""
        for key, value in given.items():
            name = prefix + key.replace("-", "_")
            if isinstance(value, dict) and self._is_group(name):
                yield from self._leaves(value, name + ".")
            else:
                yield name, value

    def _unknown(self, name: str, where: str) -> UsageError:
        return UsageError(f"{where}: {unknown_setting(name, self.title, self._actions)}")

    def _is_group(self, name: str) -> bool:
        return any(setting.startswith(name + ".") for setting in self._actions)

    def _change(self, name: str, given: Any, where: str) -> _Change:
        if name not in self._actions:
            raise self._unknown(name, where)
        hint = self.hint(name)
        value, kind = typed(given, hint), placeholder(hint)
        if self._is_group(name):
            raise UsageError(f"{where} is a group of settings; set its fields, which --help lists")
        if value is None and kind != "VALUE" and type(None) not in alternatives(hint):
            raise UsageError(f"{where} needs a value")
        if value is not None and kind in _SCALARS and type(value) not in _SCALARS[kind][1]:
            raise UsageError(f"{where} must be {_SCALARS[kind][0]}, not {value!r:.80}")
        if value is not None and (words := only_words(hint)) and value not in words:
            raise UsageError(f"{where} must be one of {', '.join(words)}, not {value!r:.80}")
        if isinstance(value, str | int | float) and only_lists(hint) and not _is_structured(str(value)):
            raise UsageError(f"{where} must be a list in square brackets, as in '[1, 2]', not {value!r:.80}")
        for item in value if isinstance(value, list) else [value]:
            if stray := _stray_arguments(item):
                raise UsageError(f"{where}: {stray[0]!r} stands beside class_path; put arguments under init_args")
        return _Change(name, value, where)

    def _flag(self, name: str, text: str | None, where: str) -> _Change:
        hint, owner = self.hint(name), _owner(name)
        has_parts = owner in self._actions and not self._is_group(owner)
        if name not in self._actions and not (has_parts and placeholder(self.hint(owner)) not in _SCALARS):
            raise self._unknown(name, where)
        if name.endswith(".help"):
            self._parser.parse_args([f"--{name}", *filter(None, [text])])  # prints a class's arguments, and exits
        if text is None and bool not in alternatives(hint):
            raise UsageError(f"{where} needs a value")
        text = "true" if text is None else text
        if name not in self._actions:
            return _Change(name, text, where)
        if _is_structured(text) and placeholder(hint) not in ("TEXT", "PATH"):
            return self._change(name, parse(text, where), where)
        clears = text == "null" and type(None) in alternatives(hint)
        literal = Bare(text).value() is None and takes_text(hint, text) and not clears
        return self._change(name, text if literal else Bare(text), where)

    def _apply(self, namespace: Namespace, changes: list[_Change]) -> Any:
        """Applies one setting's changes together, since a class and its arguments may come from different places."""
        with self._complaints(", ".join(dict.fromkeys(change.where for change in changes))):
            if len(changes) == 1 and changes[0].name in self._actions:
                name, value, _ = changes[0]
                held = namespace.get(name, ...)
                if isinstance(value, str | int | float | None) and type(held) is type(value) and held == value:
                    return namespace  # each parse checks all settings again, and most stored ones are defaults
                return self._parser.parse_object({name: value}, namespace=namespace)
            words = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value, _ in changes]
            return self._parser.parse_args(words, namespace=namespace)

    @contextmanager
    def _complaints(self, where: str) -> Iterator[None]:
        try:
            yield
        except jsonargparse.ArgumentError as error:
            detail = _NOISE.sub("", str(error))
            detail = re.sub(r"<class '([\w.]+)'>", r"\1", detail).replace("Parser key", "argument")
            raise UsageError(f"{where}: {' '.join(detail.split()):.600}") from None

    def _plain(self, namespace: Namespace) -> dict[str, Any]:
        """Dumps the settings. A default that cannot be written down, such as a lambda, is left to the function."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", rf"\s*{_UNSTORABLE}")
            text = self._parser.dump(_absolute(namespace), format="json", skip_unset=False)
        settings = json.loads(text, parse_constant=lambda word: word.replace("Infinity", ".inf").replace("NaN", ".nan"))
        return _storable(settings)

    def build(self, config: Mapping[str, Any]) -> tuple[Trainer, dict[str, Any]]:
        """Seeds, and calls the recipe. Gives the config too, completed by what the recipe derived from its data."""
        settings = {name: value for name, value in config.items() if name != "recipe"}
        note_secrets(settings)  # before the recipe can raise an error that quotes one
        _seed_everything(settings.get("seed") or 0)
        lists = self._plain_lists(settings)
        names = settings.keys() if self._takes_seed else settings.keys() - {"seed"}
        with keeping() as warned:
            objects = self._instantiate({name: value for name, value in settings.items() if name not in lists})
            trainer = self._function(**{name: objects[name] for name in names} | lists)
        if not isinstance(trainer, Trainer):
            raise UsageError(f"the recipe {self.title} must return an onward.Trainer, not {type(trainer).__name__}")
        keep_with(trainer, warned)
        for name in trainer.derived.keys() - self._actions.keys():
            raise not_among("the derived value", name, f"the settings of {self.title}", self._actions)
        if not trainer.derived:
            return trainer, dict(config)
        return trainer, self.resolve({**config, **described(trainer.derived)}, "trainer.derived")

    def _instantiate(self, settings: dict[str, Any]) -> Any:
        try:
            return self._parser.instantiate(self._parser.parse_object(deepcopy(settings)))  # it edits what it parses
        except ValueError as error:
            # Under an optional type, jsonargparse wraps what a constructor raises in a complaint about the type.
            cause: BaseException = error
            while str(cause).startswith("Does not validate against") and cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from cause.__cause__

    def help(self) -> tuple[str, dict[str, tuple[str, str]]]:
        """Gives a title, and each setting's placeholder and description."""
        defaults = masked_settings(self._defaults())
        rows = {}
        for name, action in self._actions.items():
            if self._is_group(name):
                continue
            default: Any = defaults
            for key in name.split("."):
                default = default.get(key, "the recipe's own") if isinstance(default, dict) else default
            default = default.get("class_path", default) if isinstance(default, dict) else default
            shown = default if isinstance(default, str) and default else json.dumps(default, ensure_ascii=False)
            note = "(required)" if name in self._required else f"(default: {shown})"
            text = (action.help or "").replace("%%", "%")
            rows[name] = (placeholder(self.hint(name)), f"{text} {note}".strip())
        return f"settings of {self.title}", rows


def recipe_of_folder(
    name: str, stored: Mapping[str, Any], source: str, flags: Flags = (), *, trust_code: bool, named: bool = False
) -> Recipe:
    """Imports the recipe in a run's config, and refuses it if that would run code which the user has not named.

    Args:
        named: Whether the user has named the recipe itself in this command.
    """
    if trust_code:
        return Recipe(name)
    require_trust([] if named else recipe_code(name), source)
    given = code_in(name, dict(flags))
    recipe = Recipe(name, search_here=named or trusts_working_directory() or any(map(in_working_directory, given)))
    # Only now, since the recipe may have made more modules importable.
    require_trust([text for text in code_in(name, stored) if text not in given], source)
    return recipe


def _owner(name: str) -> str:
    return name.partition(".")[0].removesuffix("+")


def _stray_arguments(value: Any) -> list[str]:
    is_object = isinstance(value, dict) and "class_path" in value
    return [key for key in value if key not in ("class_path", "init_args", "dict_kwargs")] if is_object else []


def _storable(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the innermost keys whose values could not be written down."""

    def pruned(value: Any) -> Any:
        if isinstance(value, list):
            return [pruned(item) for item in value]
        return _storable(value) if isinstance(value, dict) else value

    return {key: kept for key, value in settings.items() if _UNSTORABLE not in repr(kept := pruned(value))}


def _seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _absolute(value: Any) -> Any:
    """Makes all paths absolute, so that a run can be resumed from any directory."""
    if isinstance(value, PurePath):
        return Path(os.path.abspath(os.path.expanduser(value)))
    if isinstance(value, Namespace):
        copy = value.clone()
        for key, item in value.items():
            copy[key] = _absolute(item)
        return copy
    if type(value) is dict:
        return {key: _absolute(item) for key, item in value.items()}
    return type(value)(map(_absolute, value)) if type(value) in (list, tuple, set) else value
