"""The sets of a run: what it trains on, validates on and is tested on, kept apart and the same at every start."""

import datetime
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onward import UsageError
from onward.recipes.finetune.corpus import Corpus, read_corpus
from onward.recipes.finetune.examples import Examples
from onward.recipes.finetune.files import DataFiles
from onward.recipes.finetune.layouts import Columns, require_columns
from onward.recipes.finetune.old_split import old_held_out
from onward.recipes.finetune.sources import Data, files_of, sources_of
from onward.recipes.finetune.split import (
    HELD_OUT,
    TRAINED,
    Split,
    among,
    distinct,
    hold_out,
    recalled,
    refuse_excerpt,
    remember,
    without_rows,
)
from onward.recipes.finetune.tokens import Encoder

_DATE, _TEMPLATE, _OWN_LENGTH = "date", "chat template", "own length"  # what a run remembers
_MOST_DAYS = 14  # that are tried for a run of 0.2


@dataclass(eq=False, kw_only=True)
class Sets:
    """Reads each set when it is first needed, since a stored run can predict and be exported without its data.

    Attributes:
        data: By split: train, and where they are given, validation and test.
        own_encoder: Gives an encoder with the model's own template.
        template_file: The user's, in place of the model's template.
        length: As the user gave it.
        limit: The most positions that the model has.
        remembered: The trainer's, once there is one.
    """

    data: Mapping[str, Data | None]
    encoder: Encoder
    own_encoder: Callable[[], Encoder]
    template_file: str | None
    columns: Columns
    length: int | None
    limit: int | None
    val_share: float
    date: str | None
    skips: bool
    remembered: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_columns(self.columns)
        self._sources = {split: sources_of(data) for split, data in self.data.items() if data is not None}
        # The day is among the arguments so that the rows are read anew when a resumed run has learned its own.
        self._files, self._corpus, self._fitted = cache(self._find), cache(self._read), cache(self._fit)
        self._usable = cache(self._without_held_out)
        self._day()

    def check(self) -> None:
        """Finds the bad rows. With a length, whether it cuts the held-out ones is known only from the run's folder."""
        if self.length is None:  # a resumed run is given the stored length, and must not take it for a wish to cut
            self.remembered[_OWN_LENGTH] = b"%d" % self.row_length()
        self._all_rows()
        for split in self._sources.keys() - {"train"} if self.length is None else ():
            self._held_out(split)

    def hand_over(self, remembered: Any) -> None:
        """Moves to the trainer's own dict, into which it reads what a stored run remembers."""
        remembered.update(self.remembered)
        self.remembered = remembered

    def recall_template(self) -> None:
        """Goes back to the chat template that the run was trained with, unless the user now names another file."""
        file, source = json.loads(self.remembered.get(_TEMPLATE, b"[null, null]"))
        if source and file == self.template_file:
            self.encoder.template.replace_source(source)

    def has_chats(self) -> bool:
        return self._corpus("train", self._day()).chat

    def row_length(self) -> int:
        return self.length or self._corpus("train", self._day()).enough_length(self.limit)

    def training(self) -> Split:
        """Gives the examples to train on, and those to validate on."""
        if self._is_old_run():
            self.remembered.inexact = "onward 0.2 began it, whose loss rounds otherwise"
        if source := self.encoder.tokenizer.chat_template:
            self.remembered[_TEMPLATE] = json.dumps([self.template_file, source]).encode()
        if "validation" in self._sources:
            trained = self._usable(self._day())
            remember(self.remembered, TRAINED, trained.column("key"))
            return trained, self.unseen("validation")
        if self._is_old_run() and self.val_share:
            self._recover_split()
        trained = self._usable(self._day())
        held_out = trained.select(np.arange(0))
        if self.val_share:
            trained, held_out = hold_out(trained, self.val_share, self._files("train"), self.remembered)
        remember(self.remembered, TRAINED, trained.column("key"))
        return trained, held_out

    def validation(self) -> Examples:
        return self.unseen("validation") if "validation" in self._sources else self.training()[1]

    def unseen(self, split: str) -> Examples:
        """Gives a held-out set without the rows that the run has trained on."""
        keys = recalled({} if self._is_the_training_data(split) else self.remembered, TRAINED)
        return without_rows(self._held_out(split), keys, self._files(split), "among those that the run has trained on")

    def prompts(self, data: Path) -> DataFiles:
        self._day()
        return DataFiles(str(data), files_of(sources_of(data), "test", self.columns), self.columns)

    def _find(self, split: str) -> DataFiles:
        sources = self._sources[split]
        return DataFiles(", ".join(sources), files_of(sources, split, self.columns), self.columns)

    def _read(self, split: str, _: datetime.date) -> Corpus:
        self.encoder.template.check_arguments()
        return read_corpus(self._files(split), self.encoder)

    def _fit(self, split: str, day: datetime.date, length: int, cuts: bool) -> Examples:
        return self._corpus(split, day).fitted(length, self.limit, cuts=cuts, skips=self.skips)

    def _all_rows(self) -> Examples:
        cuts = self.length is not None and self.remembered.get(_OWN_LENGTH) != b"%d" % self.length
        return self._fitted("train", self._day(), self.row_length(), cuts)

    def _held_out(self, split: str) -> Examples:
        whole = _OWN_LENGTH in self.remembered
        return self._fitted(split, self._day(), (self.limit or sys.maxsize) if whole else self.row_length(), not whole)

    def _is_the_training_data(self, split: str) -> bool:
        """Tells whether the user asks to score the rows that are learned, by giving their path to validate on.

        The same name on the Hub does not ask for that: it was meant to find a validation split there.
        """
        if "validation" not in self._sources or any(source.is_on_the_hub for source in self._sources["validation"]):
            return False
        return self._is_same(split, "validation") and self._is_same("validation", "train")

    def _is_same(self, split: str, other: str) -> bool:
        """Tells whether two splits are the same files. Those are listed only if need be, as they may be elsewhere."""
        first, second = ([Path(source).resolve() for source in self._sources[name]] for name in (split, other))
        return first == second and (
            all(path.is_file() for path in first) or self._files(split).paths == self._files(other).paths
        )

    def _without_held_out(self, _: datetime.date) -> Examples:
        examples, source = self._all_rows(), self._files("train")
        for split in ("validation", "test"):
            if split in self._sources and not self._is_the_training_data(split):
                held_out, name = self._held_out(split), self._files(split)
                refuse_excerpt(examples, held_out, source, name)
                examples = without_rows(
                    examples, distinct(held_out.column("key")), source, f"also in the {split} data, {name}"
                )
        return examples

    def _day(self) -> datetime.date:
        """Gives the template the run's date, which a resumed run knows only once it has opened its folder."""
        template = self.encoder.template
        if self.date:
            template.date = _parsed(self.date)
        elif template.is_dated and self._is_old_run() and self.remembered.started:
            template.date = self.remembered.started.astimezone().date()
        elif template.is_dated and _DATE in self.remembered:
            template.date = _parsed(self.remembered[_DATE].decode())
        if template.is_dated:
            self.remembered[_DATE] = template.date.isoformat().encode()
        return template.date

    def _is_old_run(self) -> bool:
        return bool(getattr(self.remembered, "fingerprints", ())) and TRAINED not in self.remembered

    def _recover_split(self) -> None:
        """Has a run of 0.2 remember its split, and the day on which its template gave that."""
        if self._all_rows().is_one_text():
            return
        encoder, first_day = self.own_encoder(), self._day()
        # Its records are those of its last start, which may have been on a later day, or in another time zone.
        later = range(2, min((datetime.date.today() - first_day).days + 2, _MOST_DAYS))
        for shift in (0, 1, -1, *later) if encoder.template.is_dated and not self.date else (0,):
            encoder.template.date = first_day + datetime.timedelta(shift)
            marks = self.remembered.fingerprints
            if lines := old_held_out(self._files("train"), encoder, self.row_length(), self.val_share, marks):
                break
        else:
            raise UsageError(
                f"this run has not stored which rows of {self._files('train')} it holds out, and they cannot be found "
                "again, as the rows or the tokenizer have changed. If the chat template writes the date, set date to "
                "the day of the run's last start; or else begin a new run, with start_from for its weights"
            )
        examples = self._all_rows()
        keys, is_held = examples.column("key"), np.isin(examples.column("line"), lines)
        remember(self.remembered, TRAINED, keys[~is_held])
        remember(self.remembered, HELD_OUT, keys[~among(keys, recalled(self.remembered, TRAINED))])
        if encoder.template.is_dated:
            self.remembered[_DATE] = encoder.template.date.isoformat().encode()


def _parsed(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise UsageError(f"date must be a day such as 2026-07-26, not {text!r}") from None
