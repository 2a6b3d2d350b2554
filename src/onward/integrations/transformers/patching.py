"""Tells which of a trainer's methods are its own, and replaces some for the length of a fit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def base_class() -> Any:
    """Gives `transformers.Trainer`, or None if the script has not imported it."""
    return getattr(sys.modules.get("transformers.trainer"), "Trainer", None)


def overrides(trainer: Any, method: str) -> bool:
    bound = getattr(trainer, method)
    return getattr(bound, "__func__", bound) is not getattr(base_class(), method)


@contextmanager
def assigned(holder: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object these attributes for a while."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
