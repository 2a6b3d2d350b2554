"""Batches in containers of the user's own."""

from collections import UserDict
from collections.abc import MutableMapping

import pytest
import torch

from onward.base.nested import take_rows


class Wrapping(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class WithAttributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [Wrapping, WithAttributes, UserDict])
def test_cutting_a_batch_leaves_it_whole_and_each_part_has_only_its_own_rows(kind):
    batch = kind(x=torch.arange(4))
    parts = [take_rows(batch, rows, lambda part: 0 if torch.is_tensor(part) else None) for rows in ([0, 1], [2, 3])]
    assert [part["x"].tolist() for part in (*parts, batch)] == [[0, 1], [2, 3], [0, 1, 2, 3]]
    assert all(type(part) is kind and getattr(part, "x", part["x"]) is part["x"] for part in parts)
