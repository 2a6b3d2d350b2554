"""The walker's slots, and that watching, digesting and restoring agree on where state is and whose code it is."""

import importlib
import random
import sys
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from onward.capture.guard import Guard
from onward.objects.digests import differing, digests_of_objects
from onward.objects.experiment import ExperimentObjects
from onward.objects.snapshot import Snapshot
from onward.objects.tables import tables_of
from onward.objects.user_code import UserCode
from onward.objects.walker import Walker

HELPER = "level = calls = 1\ndef count(): return calls\n"
PACKAGE = """
import random
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from . import helper

calls = 1
recent = deque([1], maxlen=2)
generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()

class Base:
    shared = 1

class Slotted(Base):
    __slots__ = ("value", "later")

@dataclass(frozen=True)
class Frozen:
    value: int = 1

def make():
    count, slotted, frozen, table, tags = 1, Slotted(), Frozen(), {"a": [1]}, {1}
    slotted.value = 1

    @torch.no_grad()
    def step(where, bound, default=[1]):
        global calls, made
        nonlocal count
        match where:
            case "global": calls += 1
            case "new global": made = 1
            case "another module's global": helper.level += 1
            case "closure": count += 1
            case "default": default.append(2)
            case "partial": bound.append(2)
            case "function attribute": step.__wrapped__.calls += 1
            case "class attribute": Base.shared += 1
            case "slot": slotted.value += 1
            case "empty slot": slotted.later = 1
            case "frozen": object.__setattr__(frozen, "value", frozen.value + 1)
            case "nested": table["a"][0] += 1
            case "new item": table["b"] = 1
            case "set": tags.add(2)
            case "deque": recent.append(recent[-1] + 1)
            case "Python's generator": generators[0].random()
            case "NumPy's generator": generators[1].random()
            case "NumPy's older generator": generators[2].rand()
            case "torch's generator": torch.rand(1, generator=generators[3])
        return repr([
            calls, globals().get("made"), helper.level, count, default, bound, step.__wrapped__.calls, Base.shared,
            slotted.value, hasattr(slotted, "later"), frozen, table, tags, recent, generators[0].getstate(),
            generators[1].bit_generator.state, generators[2].get_state(), generators[3].get_state().tolist(),
        ])

    step.__wrapped__.calls = 1
    return partial(step, bound=[1])
"""
PLACES = [line.split('"')[1] for line in PACKAGE.splitlines() if line.strip().startswith("case ")]


@pytest.fixture(params=["project", "site-packages"])
def package(request, tmp_path, monkeypatch):
    (folder := tmp_path / request.param / "walked").mkdir(parents=True)
    (folder / "__init__.py").write_text(PACKAGE)
    (folder / "helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("walked")
    del sys.modules["walked"], sys.modules["walked.helper"]


class Reviewed(ExperimentObjects):
    def __init__(self, review):
        super().__init__(SimpleNamespace(review=review), UserCode([review]))

    def roots(self):
        return [("review", self.owner.review)], []


@pytest.mark.parametrize("where", PLACES)
def test_every_use_finds_a_change_whether_or_not_the_users_package_is_installed(where, package):
    review = package.make()
    objects, before = Reviewed(review), review(None)
    guard, snapshot, digests = Guard({"review": review}), Snapshot(objects), digests_of_objects(objects)[0]
    assert guard.changed() is None
    assert review(where) != before
    assert guard.changed() is not None
    if where != "partial":  # what only a library's object holds is restored, but is not reported as the user's
        assert differing(digests, digests_of_objects(objects)[0])
    snapshot.restore()
    assert review(None) == before and guard.changed() is None


def test_an_installed_package_is_a_library_unless_the_user_has_written_a_part_of_the_run_in_it(package):
    installed = "site-packages" in package.__file__
    things = package, package.helper, package.make, package.Base, package.Frozen()
    assert [UserCode().owns(thing) for thing in things] == [not installed] * 5
    assert all(map(UserCode([package.make()]).owns, things))
    libraries = nn.Linear(1, 1), np.mean, random.Random(), Walker, pytest, deque, package.make().func
    assert not any(map(UserCode(libraries[:4]).owns, libraries))


def walker():
    return Walker(lambda slot: tables_of(slot.value, UserCode()))


@dataclass(frozen=True, slots=True)
class Point:
    x: int


def test_a_slot_has_a_path_and_a_value(package):
    model = nn.Sequential(nn.Dropout(0.5))
    model.register_buffer("centre", torch.zeros(1))
    code = UserCode([review := package.make()])
    roots = {"model": model, "point": Point(1), "recent": deque([1]), "review": review.func.__wrapped__}
    slots = {slot.path: slot for slot in Walker(lambda slot: tables_of(slot.value, code)).walk(roots.items())}
    ones = "point.x", "recent[0]", "review's variable count"
    ones += "the global calls", "the global helper.level", "the global Base.shared"
    assert [slots[path].value for path in ones] == [1] * 6
    assert slots["model.0.p"].value == 0.5 and slots["model.centre"].value is model.centre
    assert slots["review's variable table['a'][0]"].expression == "table['a'][0]"
    assert slots["the global helper.level"].expression == "helper.level"


def test_globals_of_one_name_in_two_modules_have_different_paths(package):
    code = UserCode([package.make])
    roots = {"first": package.helper.count, "second": package.make().func.__wrapped__}
    slots = Walker(lambda slot: tables_of(slot.value, code)).walk(roots.items())
    paths = [slot.path for slot in slots if slot.key == "calls" and slot.table.starts_path]
    assert paths == ["the global calls", "the global walked.calls"]


def test_an_object_is_entered_once_by_its_shortest_path_and_each_reference_is_a_slot():
    shared = [1]
    root = {"far": [shared], "near": shared}
    root["cycle"] = root
    found = {slot.path: slot.is_alias for slot in walker().walk([("root", root)])}
    entered = dict.fromkeys(["root", "root['far']", "root['near']", "root['near'][0]"], False)
    assert found == entered | {"root['cycle']": True, "root['far'][0]": True}


def test_a_bounded_walk_shares_its_spare_items():
    roots = {"short": [0] * 3, "fits": [0] * 5, "cut": [0] * 10**6, "late": dict.fromkeys(range(9))}
    slots = list(walker().walk(roots.items(), breadth=3, spare=4))
    assert [sum(slot.parent is root for slot in slots) for root in slots[:4]] == [3, 5, 5, 3]


def test_a_long_chain_needs_no_recursion():
    chain = None
    for _ in range(5000):
        chain = [chain]
    *_, last = walker().walk([("chain", chain)])
    assert last.path == "chain" + "[0]" * 5000
