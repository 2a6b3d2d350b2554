"""Means over batches of any size and kind, against worked numbers."""

import pytest
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward import OnwardWarning, Review, Validate
from tests.support import (
    column,
    walker,
)


@pytest.mark.parametrize("size", [1, 4, 10])
def test_means_do_not_depend_on_the_batch_size(size):
    def review(model, batch, ctx):
        scalars = {"each": batch, "mean": batch.mean(), "number": batch.mean().item(), "array": batch.numpy()}
        return Review(loss=model.w * 0 + batch.mean(), scalars=scalars)

    batches = list(torch.arange(10.0).split(size))
    result = walker("1 epoch", batches, review=review, validate=Validate(batches), log_every="1 epoch").fit()
    for split in ("train", "val"):
        assert [column(result, name, split) for name in ("loss", "each", "mean", "number", "array")] == [[4.5]] * 5


def test_every_sample_is_scored_once():
    labels = torch.arange(25) % 3

    def review(model, batch, ctx):
        return Review(loss=model.w, scalars={"accuracy": batch[0] == batch[0]}, output=batch[0])

    validate = Validate(DataLoader(TensorDataset(labels), 10), metrics={"predictions": len})
    assert walker("1 step", review=review, validate=validate).evaluate() == {
        "loss": 0,
        "accuracy": 1,
        "predictions": 25,
    }


def test_an_evaluation_loader_that_drops_samples_gets_a_warning():
    with pytest.warns(onward.OnwardWarning, match="drop_last"):
        walker("1 step").evaluate(DataLoader(torch.ones(25), 10, drop_last=True))
    assert walker("1 step").evaluate(DataLoader(torch.ones(20), 10, drop_last=True)) == {"loss": 0}


class Graphs:
    def __init__(self, *values):
        self.values = torch.tensor(values)


class SizedGraphs(Graphs):
    def __len__(self):
        return len(self.values)


def graph_review(model, batch, ctx):
    return Review((model.w * 0 + batch.values).mean())


def test_a_batch_of_ones_own_class_counts_by_its_length():
    data = [SizedGraphs(1.0), SizedGraphs(2.0, 3.0, 6.0)]
    assert walker("1 step", data, review=graph_review).evaluate(data) == {"loss": pytest.approx(3)}


def test_a_batch_whose_size_nothing_tells_gets_a_warning():
    data = [Graphs(1.0), Graphs(2.0, 3.0, 6.0)]
    with pytest.warns(OnwardWarning, match="how many samples a Graphs holds"):
        walker("1 step", data, review=graph_review).evaluate(data)


class Matrix:
    """As SciPy's sparse arrays are."""

    shape = (4, 9)

    def __len__(self):
        raise TypeError("ambiguous")


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ([SizedGraphs(), SizedGraphs(1.0, 2.0, 3.0)], 2),
        ({"vocabulary": SizedGraphs(1.0, 2.0, 3.0), "texts": ["a", "b"]}, 2),
        ({"images": [Graphs()], "texts": ["a"]}, 1),
        ({"graphs": SizedGraphs(1.0, 2.0, 3.0), "name": "a"}, 3),
        (Matrix(), 4),
    ],
)
def test_a_list_of_samples_tells_the_count_before_any_object_does(batch, count):
    def review(model, given, ctx):
        return Review(model.w * 0 + isinstance(given, Tensor))

    data = [batch, torch.ones(1)]
    assert walker("1 step", review=review).evaluate(data) == {"loss": 1 / (count + 1)}
