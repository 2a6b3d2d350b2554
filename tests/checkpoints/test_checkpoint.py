"""State comes back from a checkpoint as it went in, or an error says why not. No trainer takes part."""

import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from onward import StoreError, UsageError
from onward.checkpoints.saver import Saver
from onward.checkpoints.tensor_files import read_part
from onward.compute.distributed.world import SOLO
from onward.runs.checkpoint import CheckpointFolder, DamagedError
from onward.runs.folder import RunFolder
from onward.runs.storage import Disk
from tests.support.stored import facts


def save(path, **parts):
    folder = RunFolder(Disk(path))
    with closing(Saver(folder, SOLO, lambda: None)) as saver:
        saver.save(0, parts, facts())
        saver.wait()
    return folder.checkpoints.open(0)


def bits(tensor):
    return tensor.resolve_conj().reshape(-1).contiguous().view(torch.uint8).tolist()


def assert_identical(found, expected):
    """Stricter than equality: types, order, layout, the sign of zero and the bits of NaN all count."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, bits(found)) == (expected.dtype, expected.shape, bits(expected))
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_identical(list(found.items()), list(expected.items()))
        assert getattr(found, "default_factory", None) is getattr(expected, "default_factory", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    else:
        assert repr(found) == repr(expected)


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Frozen:
    size: int
    shape: tuple = (1, 2)


LEAVES = [
    *(None, True, 0, -(2**70), 0.1, -0.0, 5e-324, float("nan"), float("-inf"), 1 - 2j),
    *("", "né\ud800", b"\0\xff", Path("a/b"), torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])),
    *(np.float32(0.1), np.float64(0.1), np.bool_(False), np.uint64(2**63), np.datetime64("2001-02-03")),
    *(np.array(3), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.array(["a", "bc"])),
    *(torch.tensor(1.5), torch.ones(0, 3), torch.arange(9)[2::3], torch.ones(1).expand(3), torch.tensor([1j]).conj()),
    *({1}, frozenset("a"), deque([1, (2,)], 3), Counter("aab"), defaultdict(list, a=[1]), Frozen(3)),
]
# Some of these read alike in a tensor's name, and some are words of the format itself.
KEYS = ["a", "a/a", "a'", "", "1", 1, None, (1, "a"), "key", "tensor", "dict"]


def random_tree(draw, depth):
    if depth == 0:
        return draw.choice(LEAVES) if draw.random() < 0.6 else torch.randn(2)
    items = [random_tree(draw, draw.randrange(depth)) for _ in range(draw.randint(0, 5))]
    kind = draw.choice([list, tuple, dict, OrderedDict, Pair])
    if kind is Pair:
        return Pair(items, random_tree(draw, 0))
    return kind(zip(draw.sample(KEYS, len(items)), items, strict=True) if issubclass(kind, dict) else items)


def test_every_kind_of_value(tmp_path):
    assert_identical(read_part(save(tmp_path, part=LEAVES), "part"), LEAVES)


@pytest.mark.parametrize("seed", range(5))
def test_random_trees(tmp_path, seed):
    draw = random.Random(seed)
    parts = {f"part{number}": random_tree(draw, 4) for number in range(20)}
    checkpoint = save(tmp_path, **parts)
    assert_identical({part: read_part(checkpoint, part) for part in parts}, parts)


def test_every_bit_of_every_dtype(tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 complex128 int64 int32 int16 int8"
    raw = torch.randint(256, (4096,), dtype=torch.uint8)
    state = [raw, raw > 127, *(raw.view(getattr(torch, name)) for name in names.split())]
    assert_identical(read_part(save(tmp_path, part=state), "part"), state)


def test_a_tensor_keeps_its_memory_layout(tmp_path):
    state = [torch.randn(2, 3).T, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    found = read_part(save(tmp_path, part=state), "part")
    assert_identical(found, state)
    assert [each.stride() for each in found] == [(1, 3), (60, 1, 15, 3)]


def test_tensors_whose_names_would_read_alike_stay_apart(tmp_path):
    one, two, three, four = (torch.full((2,), value) for value in range(4))
    state = {"a/b": one, "a": {"b": two}, 1: three, "1": four}
    assert_identical(read_part(save(tmp_path, part=state), "part"), state)


def test_the_json_is_strict(tmp_path):
    path = save(tmp_path, part=[float("nan"), float("inf")]).path
    assert list(json.loads((path / "state.json").read_bytes(), parse_constant=pytest.fail)) == ["part"]


def test_a_record_whose_class_is_gone_keeps_its_fields(tmp_path):
    kind = make_dataclass("Lost", ["size"])
    checkpoint = save(tmp_path, part=kind(3))
    kind.__qualname__ = "Renamed"
    found = read_part(checkpoint, "part")
    assert (isinstance(found, kind), found.size) == (False, 3)


def test_a_tensor_in_several_places_is_stored_once_and_read_into_memory_of_its_own(tmp_path):
    weight = torch.ones(3)
    checkpoint = save(tmp_path, model={"embedding": weight, "head": weight}, hooks=[weight])
    files = {file.name: list(load_file(file)) for file in checkpoint.path.glob("*.safetensors")}
    assert files == {"model.safetensors": ["embedding"]}
    found = read_part(checkpoint, "model")
    found["embedding"].zero_()
    assert found["head"].tolist() == read_part(checkpoint, "hooks")[0].tolist() == [1, 1, 1]


def test_other_views_of_one_memory_are_not_taken_for_the_same_tensor(tmp_path):
    square = torch.arange(4.0).view(2, 2)
    state = [square, square.T, square[:1], square[1:], square.view(4), square.view(torch.int32)]
    assert_identical(read_part(save(tmp_path, part=state), "part"), state)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "is of type object"),
        (torch.Generator(), "is of type Generator"),
        (np.array([None]), "is of type ndarray"),
        (defaultdict(lambda: 0), "is a defaultdict of a function"),
        (torch.empty(1, device="meta"), "is a tensor on the meta device"),
    ],
)
def test_what_cannot_be_stored_is_named_by_its_path_and_nothing_is_written(tmp_path, value, message):
    with pytest.raises(UsageError, match=f"the state 'hooks/mine/1' {message}"):
        save(tmp_path, hooks={"mine": [torch.ones(1), value]})
    assert list(tmp_path.iterdir()) == []


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize("harm", [flip_a_bit, cut_short, Path.unlink], ids=lambda harm: harm.__name__)
@pytest.mark.parametrize("name", ["manifest.json", "state.json", "model.safetensors"])
def test_damage_to_any_file_is_found_before_it_is_used(tmp_path, name, harm):
    path = save(tmp_path, model={"w": torch.ones(4)}).path
    harm(path / name)
    with pytest.raises(DamagedError, match=f"is damaged: {name} is missing"):
        read_part(CheckpointFolder(path), "model")


def test_a_manifest_that_was_edited_is_damaged(tmp_path):
    file = save(tmp_path, part=1).path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"step": 7}))
    with pytest.raises(StoreError, match=r"manifest\.json is missing or altered"):
        CheckpointFolder(file.parent)


def test_the_weights_can_be_read_although_another_part_is_damaged(tmp_path):
    checkpoint = save(tmp_path, model=torch.ones(1), optimizers=torch.zeros(1))
    flip_a_bit(checkpoint.path / "optimizers.safetensors")
    assert read_part(checkpoint, "model") == 1
    with pytest.raises(DamagedError, match=r"optimizers\.safetensors"):
        checkpoint.verify()
