"""A run's own config.yaml: onward reads whatever it wrote, and notices what the file has lost."""

import os
import random
import warnings
from pathlib import Path
from typing import Any

import pytest
from torch import nn

import onward
from tests.support import walker
from tests.support.cli import Net, cli  # noqa: F401

# ruff: noqa: F811

LAYERED, COUNTING = f"{__name__}:layered", f"{__name__}:counting"

received = {}
found_in_data = {}


def layered(
    model: nn.Module,
    gain: float = 1.0,
    seed: int = 0,
    weights: dict[str, Any] | None = None,
    widths: list[int] | None = None,
) -> onward.Trainer:
    received.update(width=model.layers[0].out_features, gain=gain, seed=seed, weights=weights, widths=widths)
    return walker("1 step")


def counting(
    words: list[str] | None = None,
    ids: dict[str, int] | None = None,
    letters: str | None = None,
    tree: Any = None,
) -> onward.Trainer:
    received.update(words=words, ids=ids, letters=letters, tree=tree)
    trainer = walker("1 step")
    trainer.derived = dict(found_in_data)
    return trainer


TRUE = {"width": 12, "gain": 0.125, "seed": 31, "weights": {"a": 1, "b": 25}, "widths": [16, 32]}


def train_layered(cli, weights="{a: 1, b: 25}"):
    model = ["--model", f"{Net.__module__}.Net", "--model.width", 12]
    others = ["--gain", 0.125, "--seed", 31, "--weights", weights, "--widths", "[16, 32]"]
    assert cli("train", LAYERED, "--run-dir", "run", *model, *others).status == 0
    return Path("run/config.yaml")


def loaded_settings():
    received.clear()
    onward.load("run", "last")
    return received


def test_a_config_that_is_cut_short_gives_the_true_settings_or_a_refusal_with_a_way_out(cli):
    file = train_layered(cli)
    whole = file.read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    sizes = {0, *line_ends[:-1], *(end - 2 for end in line_ends), *(max(0, end - 5) for end in line_ends)}
    for size in sorted(sizes):
        file.write_bytes(whole[:size])
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert loaded_settings() == TRUE, whole[:size]
            assert ["has lost" in str(warning.message) for warning in caught] == [True]
        except onward.UsageError as error:
            assert "delete it" in str(error)
            assert not whole[:size].endswith(b"\n")  # only a broken line is beyond reading


@pytest.mark.filterwarnings("always::onward.OnwardWarning")
def test_a_run_resumes_without_its_config(cli):
    train_layered(cli).unlink()
    received.clear()
    outcome = cli("resume", "run")
    assert (outcome.status, received) == (0, TRUE)
    assert "has lost model, gain, seed, weights, widths" in outcome.err


def test_a_line_that_is_lost_from_the_middle_is_named(cli):
    file = train_layered(cli)
    file.write_text(file.read_text().replace("gain: 0.125\n", ""))
    with pytest.warns(onward.OnwardWarning, match="has lost gain, so"):
        assert loaded_settings() == TRUE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_edits_by_hand_stand(cli, encoding):
    file = train_layered(cli)
    file.write_text(file.read_text().replace("0.125", "0.12").replace("- 32", "- 3"), encoding)
    assert loaded_settings() == TRUE | {"gain": 0.12, "widths": [16, 3]}


def test_a_setting_that_the_recipe_has_dropped_can_be_deleted(cli):
    file = train_layered(cli)
    info = Path("run/run.json")
    info.write_text(info.read_text().replace('"config.gain"', '"config.old": 1, "config.gain"'))
    assert "old" not in file.read_text()
    assert loaded_settings() == TRUE


@pytest.mark.filterwarnings("always::onward.OnwardWarning")
@pytest.mark.parametrize("first_lost", ["weights:", "  encoder: 3"])
def test_a_lost_mapping_that_cannot_be_told_from_its_dotted_names_is_refused(cli, first_lost):
    weights = "{encoder.bias: 2, encoder: 3}"
    file = train_layered(cli, weights)
    file.write_text(file.read_text().partition(first_lost)[0])
    cli("resume", "run").refused("has lost the setting weights", "--weights")
    assert cli("resume", "run", "--weights", weights).status == 0


def odd_text(draw):
    pieces = [
        *"aÄ½→犬🐕\"'\\#:-[]{}&*!|>%@` \t\r\n\0\x85\ufeff\u2028",
        "null",
        "1e3",
        ".iNf",
        "<<",
        "no",
        "coding: gbk",
    ]
    return "".join(draw.choices(pieces, k=draw.randint(1, 3)))


def deep(levels):
    return [deep(levels - 1)] if levels else 1


DERIVED = {
    "100,000 words": lambda draw: {"words": [f"wörter{number}" for number in range(100_001)]},
    "odd words": lambda draw: {"words": [odd_text(draw) for _ in range(500)]},
    "odd keys": lambda draw: {"ids": {odd_text(draw): number for number in range(500)}},
    "an alphabet that is no prose": lambda draw: {"letters": "".join(map(chr, range(0xA1, 0x3000)))},
    "a file name that is not UTF-8": lambda draw: {"words": [os.fsdecode(b"caf\xe9.wav")]},
    "a deep tree": lambda draw: {"tree": deep(50)},
}


@pytest.mark.parametrize("case", DERIVED)
def test_derived_values_come_back_as_they_were(cli, monkeypatch, case):
    derived = DERIVED[case](random.Random(0))
    with monkeypatch.context() as with_data:
        with_data.setitem(globals(), "found_in_data", derived)
        assert cli("train", COUNTING, "--run-dir", "run").status == 0
    assert {key: value for key, value in loaded_settings().items() if value is not None} == derived
