"""A run's settings, and which changes of them need the user's consent on resuming."""

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from onward.base.describe import arguments_in, described, flat, is_stored_by_value
from onward.base.durations import Duration, Epochs, Samples, Seconds, Steps, Tokens, duration
from onward.base.errors import UsageError, listed
from onward.base.secrets import MASK, masked_settings
from onward.runs.formats import upgraded_settings
from onward.runs.records import ARGUMENT_PREFIX, CONFIG_PREFIX, Change, config_in

_FREE = {"workers", "num_workers", "save_every", "log_every"}
# Free only at the top or in a trainer's own sections: elsewhere they may be a recording device or a keep rate.
_FREE_IN_PLACE = re.compile(
    r"((trainer|compute|init_args)\.)*(device|compile|tune|shard|cache|keep)|(.+\.)?compute\.(init_args\.)?(timeout|deterministic)"
)
# The names of a limit in each unit, and the seconds or items in one. Any of `_FILLERS` may stand beside them.
_UNITS: dict[type, dict[str, int]] = {
    Epochs: {"epoch": 1},
    Steps: {"step": 1, "iter": 1, "iteration": 1, "update": 1},
    Tokens: {"token": 1},
    Samples: {"sample": 1},
    Seconds: {"second": 1, "minute": 60, "hour": 3600},
}
_LIMIT_WORDS = {"until", "limit", "time", "budget"}
_FILLERS = {"max", "num", "n", "nb", "number", "of", "total", "train", "training", *_LIMIT_WORDS}


class Role(Enum):
    COMPARED = auto()  # a change needs consent
    FREE = auto()  # it does not change what is learnt
    LIMIT = auto()  # it holds the run's limit, and is free if it held the old limit too


class Setting(NamedTuple):
    """A value as JSON gives it back, and what a change of it means."""

    value: Any
    role: Role = Role.COMPARED


class ChangedSettingsError(UsageError):
    """The run that is started is not the one in its folder.

    Args:
        seed: The run's, if torch had not been seeded when it began.
        can_fork: False for a loop of the user's own, which has no forks.
    """

    def __init__(
        self,
        folder: str,
        changes: list[Change],
        consent: str = "accept_changes=True",
        seed: int | None = None,
        *,
        can_fork: bool = True,
    ) -> None:
        self.folder, self.changes, self.seed = folder, changes, seed
        message = (
            f"the run in {folder} differs from this one: {listed([change.text for change in changes], 8, '; ')}. "
            f"Use a new folder, {'fork the run, ' * can_fork}or pass {consent} to go on with the change"
        )
        if seed is not None and any(change.setting.endswith((".data", "code")) for change in changes):
            message += f". If torch drew the data, its split or a constant, first call torch.manual_seed({seed})"
        if any(change.setting == "seed" for change in changes):
            message += ". If the script draws its seed at random, have it use the run's instead"
        super().__init__(message)


def values_of(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Gives the values as they are stored and compared, which is with their secrets masked."""
    return masked_settings({name: setting.value for name, setting in settings.items()})


def config_settings(
    config: Mapping[str, Any] | None, limit: Duration, free: Collection[str] = ()
) -> dict[str, Setting]:
    """Gives each entry of a user's config its role. `free` are those that the user declares so, or whole sections."""
    settings = {}
    entries = [(CONFIG_PREFIX, *entry) for entry in flat("", described(config or {})).items()]
    entries += [(ARGUMENT_PREFIX, *entry) for entry in arguments_in(config or {}).items()]
    for prefix, name, value in entries:
        declared = any(f"{name}.".startswith(f"{section}.") for section in free)
        if declared or is_free(name, value):
            role = Role.FREE
        else:
            role = Role.LIMIT if _holds_limit(name, value, limit) else Role.COMPARED
        settings[prefix + name] = Setting(value, role)
    return settings


def is_free(name: str, value: Any) -> bool:
    """Tells whether an entry of a config says how a run is carried out, and not what it learns."""
    return name.rpartition(".")[2] in _FREE or (bool(_FREE_IN_PLACE.fullmatch(name)) and not isinstance(value, float))


def _holds_limit(name: str, value: Any, limit: Duration) -> bool:
    """A value is not enough, as a crop of 2 may well meet 2 epochs: the name must say that it is the limit."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower())
    meaning = {word.removesuffix("s") for word in words if word not in _FILLERS}
    if not meaning and _LIMIT_WORDS.isdisjoint(words):
        return False
    if isinstance(value, str):
        names = {"duration", "length", *(word for units in _UNITS.values() for word in units)}
        try:
            return meaning <= names and duration(value) in (limit, *limit.spans())
        except UsageError:
            return False
    return isinstance(value, int | float) and any(
        meaning <= {word} and span.amount == value * size
        for span in limit.spans()
        for word, size in _UNITS.get(type(span), {}).items()
    )


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the old value of each setting that now has another. A secret may be rotated, added or dropped."""
    before = upgraded_settings(masked_settings(before), now, is_stored_by_value)  # older runs hold them in the clear

    def is_new_or_dropped_option(name: str) -> bool:  # by another version of a library, and not by the user
        on_one_side = (name in before) != (name in now)
        of_optimizer = "optimizer." in name.replace("/", ".") and not name.startswith(CONFIG_PREFIX)
        return on_one_side and (of_optimizer or name.startswith(ARGUMENT_PREFIX))

    changed = (name for name in [*before, *now] if before.get(name) != now.get(name))
    return {
        name: before.get(name)
        for name in changed
        if not (is_new_or_dropped_option(name) or MASK in (before.get(name), now.get(name)))
    }


def needing_consent(before: Mapping[str, Any], now: Mapping[str, Setting], old_limit: Duration) -> list[Change]:
    """Lists the changes that are not free. A start that is given no config leaves the stored one standing."""
    values, found = values_of(now), {}
    for name, old in differing(before, values).items():
        label, role = name.removeprefix(CONFIG_PREFIX), now.get(name, Setting(None)).role
        if name != label and name not in now and (not config_in(now) or is_free(label, old)):
            continue
        if role is Role.FREE or (role is Role.LIMIT and _holds_limit(label, old, old_limit)):
            continue
        if name.endswith(".lr") and name.removesuffix("lr") + "initial_lr" in now:
            label += " at the start of its schedule"
        text = f"{label} was {old!r} and is now {values.get(name)!r}"
        found[text] = Change(name, text)  # the config's `seed` and the run's own are one change
    return list(found.values())
