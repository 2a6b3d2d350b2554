"""A config's values are stored by value, whatever their kind, so that a resume notices each change."""

import argparse
import datetime
import enum
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from omegaconf import OmegaConf
from torch import nn

from onward import UsageError
from tests.support import walker


class Window(enum.Enum):
    HANN = 1
    HAMMING = 2


class Depth(enum.IntEnum):
    SMALL = 18
    LARGE = 50


class Split(enum.StrEnum):
    DEV = "dev"
    EVAL = "eval"


@dataclass
class Data:
    folder: Path = Path("clips")
    mix: list = field(default_factory=lambda: [0.8, 0.2])
    num_workers: int = 0


@dataclass
class OtherData(Data):
    pass


def fit(run_dir, steps, config, **options):
    return walker(f"{steps} steps").fit(run_dir, config=config, progress=False, **options)


def listed(*items):
    return OmegaConf.create(list(items))


# A value, another of its kind, and the first as config.yaml holds it.
VALUES = {
    "OmegaConf list": (listed(0.8, 0.2), listed(0.1, 0.9), [0.8, 0.2]),
    "OmegaConf dicts in a list": (listed({"gain": 1}), listed({"gain": 2}), [{"gain": 1}]),
    "enum": (Window.HANN, Window.HAMMING, "HANN"),
    "enum of numbers": (Depth.SMALL, Depth.LARGE, 18),
    "enum of text": (Split.DEV, Split.EVAL, "dev"),
    "NumPy dtype": (np.dtype("int16"), np.dtype("int32"), "int16"),
    "NumPy scalar type": (np.float32, np.float64, "class float32"),
    "NumPy date": (np.datetime64("2024-01-01"), np.datetime64("2024-01-02"), "2024-01-01"),
    "NumPy complex array": (np.array([1j]), np.array([2j]), ["1j"]),
    "torch dtype": (torch.bfloat16, torch.float16, "torch.bfloat16"),
    "path in a dataclass": (Data(), Data(Path("other")), {"folder": "clips", "mix": [0.8, 0.2], "num_workers": 0}),
    "class of a dataclass": (Data(), OtherData(), {"folder": "clips", "mix": [0.8, 0.2], "num_workers": 0}),
    "namespace": (argparse.Namespace(hop=5), argparse.Namespace(hop=6), {"hop": 5}),
    "set": ({"dog", "cat"}, {"dog", "cow"}, ["cat", "dog"]),
    "range": (range(3), range(4), "range(0, 3)"),
    "time": (datetime.timedelta(hours=1), datetime.timedelta(hours=2), "1:00:00"),
    "class": (nn.ReLU, nn.GELU, "class ReLU"),
    "function": (F.relu, F.gelu, "function relu"),
    "partial": (partial(F.elu, alpha=5), partial(F.elu, alpha=6), {"_function": "function elu", "alpha": 5}),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_is_stored_and_its_change_is_refused(kind, run_dir):
    value, other, written = VALUES[kind]
    fit(run_dir, 1, {"option": value})
    assert yaml.safe_load((run_dir / "config.yaml").read_text()) == {"option": written}
    with pytest.raises(UsageError, match=r"this one: option\S* was"):
        fit(run_dir, 2, {"option": other})
    assert fit(run_dir, 2, {"option": value}).step == 2


def test_an_omegaconf_config_is_compared_with_its_interpolations_resolved(run_dir, monkeypatch):
    config = OmegaConf.create({"mix": [0.8, "${oc.env:SHARE}"], "unset": "???", "dangling": "${nowhere}"})
    monkeypatch.setenv("SHARE", "low")
    fit(run_dir, 1, config)
    stored = yaml.safe_load((run_dir / "config.yaml").read_text())
    assert stored == {"mix": [0.8, "low"], "unset": "???", "dangling": "${nowhere}"}
    monkeypatch.setenv("SHARE", "high")
    with pytest.raises(UsageError, match=r"mix was \[0\.8, 'low'\] and is now \[0\.8, 'high'\]"):
        fit(run_dir, 2, config)


def test_the_fields_of_a_dataclass_are_settings_of_their_own(run_dir):
    fit(run_dir, 1, {"data": Data()})
    fit(run_dir, 2, {"data": Data(num_workers=4)})
    with pytest.raises(UsageError, match=r"this one: data\.mix was \[0\.8, 0\.2\] and is now \[1\]\. "):
        fit(run_dir, 3, {"data": Data(mix=[1])})


class Opaque:
    def __init__(self, steps=(), log_dir="", api_key=""):
        self._steps, self.log_dir, self.api_key, self.made = steps, log_dir, api_key, object()


def scaled(factor):
    return lambda x: factor * x


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda n: Opaque([1, n]), "option.steps.1 was 2 and is now 3"),
        (lambda n: Opaque([nn.Upsample(2, mode=["area", "nearest"][n % 2])]), "option.steps.0.mode was 'area'"),
        (lambda n: [scaled(n)], "option.0.factor was 2 and is now 3"),
    ],
)
def test_an_object_is_compared_by_the_arguments_that_it_was_made_with(make, change, run_dir):
    fit(run_dir, 1, {"option": make(2), "logger": Opaque(log_dir="monday", api_key="first-key")})
    logger = Opaque(log_dir="tuesday", api_key="second-key")
    assert fit(run_dir, 2, {"option": make(2), "logger": logger}).inexact == []
    with pytest.raises(UsageError, match=change):
        fit(run_dir, 3, {"option": make(3), "logger": logger})
    assert "-key" not in (run_dir / "run.json").read_text()


def test_an_object_is_compared_by_its_type_and_by_no_argument_that_is_new(run_dir):
    config = {"model": {"tokenizer": Opaque()}}
    fit(run_dir, 1, config)
    assert fit(run_dir, 2, {"model": {"tokenizer": Opaque([1])}}).step == 2
    with pytest.raises(UsageError, match="tokenizer was 'a Opaque' and is now 3"):
        fit(run_dir, 3, config | {"model": {"tokenizer": 3}})


# What version 0.1 stored for a value, any value now, and a third.
PLACEHOLDERS = [
    ("a ListConfig", listed(0.1, 0.9), listed(0.5, 0.5)),
    ("a ListConfig", [0.1, 0.9], [0.5, 0.5]),
    ("a Window", Window.HANN, Window.HAMMING),
    ("a Data", Data(), Data(mix=[1])),
    ("a ClassThatIsGone", {"depth": 1}, {"depth": 2}),
    ("a function", nn.ReLU, nn.GELU),
    ([1, "a dtype"], [1, torch.float16], [1, torch.bfloat16]),
]


@pytest.mark.parametrize(("stored", "value", "other"), PLACEHOLDERS)
def test_a_placeholder_of_the_first_release_matches_any_value_once(stored, value, other, run_dir):
    fit(run_dir, 1, {"option": stored})
    assert fit(run_dir, 2, {"option": value}).step == 2
    with pytest.raises(UsageError, match=r"this one: option\S* was"):
        fit(run_dir, 3, {"option": other})


def test_text_that_looks_like_a_placeholder_is_compared(run_dir):
    fit(run_dir, 1, {"prompt": "a cat", "window": Window.HANN})
    with pytest.raises(UsageError, match="prompt was 'a cat' and is now 'a dog'; window was"):
        fit(run_dir, 2, {"prompt": "a dog", "window": Window.HAMMING})
