"""Tells a label that marks a bad answer, as in KTO's data, from one that is only its row's class."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from onward import UsageError
from onward.recipes.finetune.files import DataFiles, Problems, read_values
from onward.recipes.finetune.layouts import BadRowError, in_one_layout, known_names

_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


class Labels:
    """Judges the rows of one set. It reads the set once more, but only if a row has the label false or 0."""

    def __init__(self, source: DataFiles) -> None:
        self._source = source
        self._are_verdicts: Callable[[type], bool] = cache(self._judge)

    def rejects(self, given: dict[str, Any]) -> bool:
        if "kto_tag" in given:
            if (is_good := _TRUTHS.get(_spelled(given["kto_tag"]))) is None:
                raise BadRowError("the kto_tag must be true or 1 for a good answer, and false or 0 for a bad one")
            return not is_good
        is_false = "label" in given and _TRUTHS.get(_spelled(given["label"])) is False
        return is_false and _exchange(given) is not None and self._are_verdicts(type(given["label"]))

    def _judge(self, kind: type) -> bool:
        """Goes by the labels of one type, since those of another come from other data."""
        source, are_numbers = self._source, False
        good, bad = set[tuple[int, int]](), set[tuple[int, int]]()
        for _, value in read_values(Problems(source), known_names(source.columns)):
            with suppress(BadRowError):
                given = in_one_layout(value, source.columns, answered=True) if isinstance(value, dict) else {}
                if type(given.get("label")) is kind and (exchange := _exchange(given)):
                    if (label := _spelled(given["label"])) not in _TRUTHS:
                        return False  # a third class
                    (good if _TRUTHS[label] else bad).add(exchange)
                    are_numbers |= not label.isalpha()
        # Preferences that were unpaired: most bad answers have a prompt of their own, which has a good answer too.
        are_paired = 2 * len({prompt for prompt, _ in bad} & {prompt for prompt, _ in good}) > len(bad)
        is_the_answer = len(good) > 1 and all(len({answer for _, answer in rows}) == 1 for rows in (good, bad))
        if are_paired and not are_numbers:
            return True
        if not are_paired and (are_numbers or is_the_answer):
            return False
        raise UsageError(
            f"in {source}, the label {'0' if are_numbers else 'false'} may be a row's class, or may mark its answer as "
            "bad. Set columns to {label: null} to learn every row, or to {kto_tag: label} to leave those rows out"
        )


def _spelled(label: Any) -> str:
    """Gives it as a CSV file would."""
    return str(label).strip().lower()


def _exchange(given: dict[str, Any]) -> tuple[int, int] | None:
    """Hashes a row's prompt and its answer. A text has neither, so its label is its class."""
    if (messages := given.get("messages")) and isinstance(messages, list):
        return hash(str(messages[:-1])), hash(str(messages[-1]))
    return (hash(str(given.get("prompt"))), hash(str(given["completion"]))) if "completion" in given else None
