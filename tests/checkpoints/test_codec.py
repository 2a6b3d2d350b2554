"""The codec, without a trainer around it."""

import enum
import io
import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from onward import StoreError, UsageError
from onward.checkpoints.codec import ON_CPU, decode, encoded
from tests.support.unusual_state import Tagged


class Boxed(torch.Tensor):
    """A wrapper subclass, as quantised tensors are: its data pointer is 0."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return Boxed(args[0].inner)


def test_tensors_without_memory_of_their_own_are_not_taken_for_one():
    _, tensors = encoded({"part": {"first": Boxed(torch.zeros(3)), "second": Boxed(torch.ones(3))}})
    assert {name: each.tolist() for name, each in tensors["part"].items()} == {
        "first/inner": [0, 0, 0],
        "second/inner": [1, 1, 1],
    }


def test_a_tied_tensor_is_stored_once_but_its_negated_view_is_not_tied():
    weight = torch.ones(3)
    _, tensors = encoded({"part": {"first": weight, "tied": weight, "negated": torch._neg_view(weight)}})
    assert {name: each.tolist() for name, each in tensors["part"].items()} == {
        "first": [1, 1, 1],
        "negated": [-1, -1, -1],
    }


class Stage(enum.Enum):
    WARM = 1
    COLD = 2


class Counts:
    def __init__(self, seen):
        self.seen = seen


class Packed:
    """Its state is not its attributes."""

    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        return [str(self.number)]

    def __setstate__(self, state):
        self.number = int(state[0])


@dataclass
class Derived:
    width: int

    def __post_init__(self):
        self.area = self.width**2


def through_a_file(state):
    trees, tensors = encoded({"part": state})
    stored = load(save({name: each.clone().contiguous() for name, each in tensors.get("part", {}).items()}))
    return decode(json.loads(json.dumps(trees["part"])), lambda _, name: stored[name], ON_CPU)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def as_bytes(tensor):
    return tensor.dtype, tensor.view(torch.uint8).tolist()


def sparse_view(tensor):
    return tensor.layout, tensor.values().tolist(), tensor.to_dense().tolist()


def quantised_view(tensor):
    return tensor.dtype, tensor.qscheme(), tensor.dequantize().tolist()


MATRIX = torch.tensor([[0.0, 1.5, 0, 0], [0, 0, 0, -2]])
READ_SAFELY = {
    "bytearray": (lambda: bytearray(b"\0ab"), bytes),
    "layout": (lambda: torch.sparse_csr, str),
    "qscheme": (lambda: torch.per_channel_affine, str),
    "storage": (lambda: MATRIX.storage(), lambda storage: (storage.dtype, storage.tolist())),
    "parameter": (lambda: nn.Parameter(MATRIX), lambda each: (each.requires_grad, each.tolist())),
    "csr": (MATRIX.to_sparse_csr, sparse_view),
    "csc": (MATRIX.to_sparse_csc, sparse_view),
    "bsr": (lambda: MATRIX.to_sparse_bsr((1, 2)), sparse_view),
    "bsc": (lambda: MATRIX.to_sparse_bsc((2, 2)), sparse_view),
    "empty csr": (torch.zeros(2, 2).to_sparse_csr, sparse_view),
    "qint8": (lambda: torch.quantize_per_tensor(MATRIX, 0.1, 3, torch.qint8), quantised_view),
    "quint8 by channel": (
        lambda: torch.quantize_per_channel(MATRIX, torch.tensor([0.1, 0.3]), torch.tensor([1, 9]), 0, torch.quint8),
        quantised_view,
    ),
    "float8 scales": (lambda: torch.tensor([1.0, 4.0]).to(torch.float8_e8m0fnu), as_bytes),
    "float4": (lambda: torch.tensor([7, 200], dtype=torch.uint8).view(torch.float4_e2m1fn_x2), as_bytes),
    "bits16": (lambda: torch.tensor([7, -300], dtype=torch.int16).view(torch.bits16), as_bytes),
    "safe object": (lambda: Counts({"a": MATRIX}), lambda counts: counts.seen["a"].tolist()),
    "safe object with its own state": (lambda: Packed(12), vars),
    "safe class": (lambda: Counts, id),
    "dataclass": (lambda: Derived(3), vars),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|beta)")
@pytest.mark.parametrize("name", READ_SAFELY)
def test_what_torch_reads_safely_comes_back_as_from_torch(name):
    make, view = READ_SAFELY[name]
    with torch.serialization.safe_globals([Counts, Packed, Derived]):
        ours, torchs = (way({"_extra_state": make()})["_extra_state"] for way in (through_a_file, through_torch))
    assert type(ours) is type(torchs) and view(ours) == view(torchs) == view(make())


def test_a_stream_keeps_its_place_and_an_enum_its_identity():
    stream = io.BytesIO(b"abcdef")
    stream.read(2)
    stream, stage = through_a_file([stream, Stage.COLD])
    assert (stream.read(), stream.getvalue(), stage) == (b"cdef", b"abcdef", Stage.COLD)


def test_a_plain_subclass_keeps_its_class_and_its_attributes():
    tensor = MATRIX.as_subclass(Tagged)
    tensor.unit = "metres"
    back = through_a_file(tensor)
    assert (type(back), back.unit, back.tolist()) == (Tagged, "metres", MATRIX.tolist())


def test_reading_calls_nothing_of_a_subclass():
    calls = []

    class Watched(Boxed):
        def __new__(cls, inner):
            calls.append("new")
            return super().__new__(cls, inner)

        def __setstate__(self, state):
            calls.append("setstate")

        def __setattr__(self, name, value):
            calls.append("setattr")
            super().__setattr__(name, value)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    tensor = Watched(MATRIX)
    calls.clear()
    back = through_a_file(tensor)
    assert calls == [] and type(back) is Watched and torch.equal(back.inner, MATRIX)


@pytest.mark.parametrize(
    "tree",
    [
        {"composite": "wrapper", "class": "trap.Trap"},
        {"enum": "A", "type": "trap.Trap"},
        {"global": "trap.Trap"},
        {"object": "trap.Trap", "new": False, "arguments": [], "state": None},
        {"object": "builtins.print", "new": False, "arguments": ["called"], "state": None},
        {"dtype": "torch.load"},
    ],
)
def test_reading_imports_and_calls_nothing_that_a_file_names(tree, tmp_path, monkeypatch, capsys):
    (tmp_path / "trap.py").write_text("print('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StoreError, match=r"trap\.Trap|builtins\.print|torch\.load"):
        decode(tree, None, ON_CPU)
    assert capsys.readouterr().out == ""


def test_an_object_that_is_no_longer_among_the_safe_globals_is_not_rebuilt():
    with torch.serialization.safe_globals([Packed]):
        trees, _ = encoded({"part": Packed(1)})
    with pytest.raises(StoreError, match="add_safe_globals"):
        decode(trees["part"], None, ON_CPU)


def test_a_refusal_names_the_attribute_of_a_subclass():
    tensor = Boxed(MATRIX)
    tensor.rounding = lambda values: values
    with pytest.raises(UsageError, match=r"'model/trunk.weight/rounding' is of type function.*add_safe_globals"):
        encoded({"model": {"trunk.weight": tensor}})
