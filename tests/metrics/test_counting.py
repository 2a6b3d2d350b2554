"""Means over batches of any size and kind, against worked numbers."""

import pytest
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

import onward
from onward import Review, UsageError, Validate
from tests.support import (
    Notes,
    column,
    walker,
)


@pytest.mark.parametrize("size", [1, 4, 10])
def test_means_do_not_depend_on_the_batch_size(size):
    def review(model, batch, ctx):
        scalars = {"each": batch, "mean": batch.mean(), "number": batch.mean().item(), "array": batch.numpy()}
        scalars |= {"single": batch.mean().numpy(), "last": onward.Last(batch[-1].numpy())}
        return Review(loss=model.w * 0 + batch.mean(), scalars=scalars)

    batches = list(torch.arange(10.0).split(size))
    result = walker("1 epoch", batches, review=review, validate=Validate(batches), log_every="1 epoch").fit()
    for split in ("train", "val"):
        assert [column(result, name, split) for name in ("loss", "each", "mean", "number", "array")] == [[4.5]] * 5
        assert [column(result, name, split) for name in ("single", "last")] == [[4.5], [9]]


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


VALUES = torch.arange(25.0)


class Flow(IterableDataset):
    def __iter__(self):
        return iter(VALUES)


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class OwnBatches(BatchSampler):
    pass


class ReadyBatches(list):
    def __init__(self, size):
        super().__init__(BatchSampler(range(25), size, drop_last=True))
        self.batch_size, self.drop_last = size, True


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch.to("cpu") for batch in self.loader)

    def __getattr__(self, name):
        return getattr(self.loader, name)


def scores(data, review=lambda model, batch, ctx: Review(model.w + batch.mean(), output=batch)):
    return walker("1 step", review=review, validate=Validate(data, metrics={"samples": len})).evaluate()


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(VALUES, 10, drop_last=True),
        DataLoader(VALUES, 30, shuffle=True, drop_last=True),
        DataLoader(Flow(), 10, drop_last=True),
        DataLoader(VALUES, None, sampler=BatchSampler(range(25), 10, drop_last=True)),
        DataLoader(VALUES, batch_sampler=OwnBatches(range(25), 10, drop_last=True)),
        DataLoader(VALUES, batch_sampler=ReadyBatches(5)),
        OwnLoader(VALUES, 10, drop_last=True),
        Wrapped(DataLoader(VALUES, 10, drop_last=True)),
    ],
)
def test_evaluation_reads_every_sample_despite_drop_last(loader):
    as_given = sum(map(len, loader))
    assert scores(loader) == {"loss": pytest.approx(12), "samples": 25}
    assert sum(map(len, loader)) == as_given


def test_samples_that_cannot_be_got_back_are_refused():
    with pytest.raises(UsageError, match="ReadyBatches has drop_last=True"):
        scores(DataLoader(VALUES, batch_sampler=ReadyBatches(10)))
    streams = onward.chunked(DataLoader(VALUES[:, None], 10, drop_last=True), None, contiguous=True)
    with pytest.raises(UsageError, match=r"onward\.limited"):
        scores(streams)
    assert scores(onward.limited(streams, 2))["samples"] == 20


def test_a_review_that_needs_full_batches_is_told_how_to_get_them():
    def review(model, batch, ctx):
        return Review(model.w + batch.view(2, 5).mean(), output=batch)

    loader = DataLoader(VALUES, 10, drop_last=True)
    with pytest.raises(RuntimeError, match=r"onward\.limited\(loader, len\(loader\)\)"):
        scores(loader, review)
    assert scores(onward.limited(loader, len(loader)), review)["samples"] == 20


@pytest.mark.parametrize(
    ("widths", "kind", "calls"),
    [((3, 5, 5), list, 2), ((3, 3, 3, 5), list, 4), ((3, 3), Tensor, 2), ([3] * 20, Tensor, 16)],
)
def test_a_metric_gets_the_same_type_in_the_trial_as_later(widths, kind, calls):
    given, steps = Notes(), Notes()

    def review(model, batch, ctx):
        steps.extend([] if ctx.training else [ctx.step])
        return Review(model.w + 0, output={"frames": batch, "labels": batch.sum(-1)})

    def metric(frames, labels):
        given.append((type(frames), type(labels)))
        return 0

    validate = Validate([torch.ones(2, width) for width in widths], metrics={"f1": metric})
    walker("1 epoch", review=review, validate=validate).fit(progress=False)
    assert (given, steps.count(0)) == ([(kind, Tensor)] * 2, calls)


class Graphs:
    def __init__(self, *values):
        self.values = torch.tensor(values)


class SizedGraphs(Graphs):
    def __len__(self):
        return len(self.values)


def graph_review(model, batch, ctx):
    return Review((model.w * 0 + batch.values).mean())


def test_a_batch_that_moves_itself_in_place_arrives():
    class InPlace(SizedGraphs):
        def to(self, device):
            self.values = self.values.to(device) + 1

    assert walker("1 step", review=graph_review).evaluate([InPlace(1.0)]) == {"loss": 2}


def test_a_batch_of_ones_own_class_counts_by_its_length():
    data = [SizedGraphs(1.0), SizedGraphs(2.0, 3.0, 6.0)]
    assert walker("1 step", data, review=graph_review).evaluate(data) == {"loss": pytest.approx(3)}


def test_a_batch_whose_size_nothing_tells_is_refused():
    data = [Graphs(1.0), Graphs(2.0, 3.0, 6.0)]
    with pytest.raises(UsageError, match="how many samples a Graphs holds"):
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
