"""The codec, without a trainer around it."""

import torch

from onward.store.codec import encoded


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
    assert {name: each.inner.tolist() for name, each in tensors["part"].items()} == {
        "first": [0, 0, 0],
        "second": [1, 1, 1],
    }


def test_a_tied_tensor_is_stored_once_but_its_negated_view_is_not_tied():
    weight = torch.ones(3)
    _, tensors = encoded({"part": {"first": weight, "tied": weight, "negated": torch._neg_view(weight)}})
    assert {name: each.tolist() for name, each in tensors["part"].items()} == {
        "first": [1, 1, 1],
        "negated": [-1, -1, -1],
    }
