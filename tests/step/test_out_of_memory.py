"""A batch that does not fit into memory is split."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer, Validate
from tests.support import fit_with_crashes, lines, walker


def cramped(most, sizes, where="forward"):
    def review(model, batch, ctx):
        def use_memory(_=None):
            if len(batch["x"]) > most:
                raise torch.OutOfMemoryError("out of memory")

        sizes.append((ctx.training, len(batch["names"])))
        loss = F.cross_entropy(model(batch["x"]), batch["y"])
        if where == "backward" and ctx.training:
            loss.register_hook(use_memory)
        else:
            use_memory()
        return Review(loss, count=(batch["y"] >= 0).sum(), output=batch["y"])

    torch.manual_seed(0)
    model = nn.Linear(3, 2).double()
    targets = torch.tensor([0, 1, -100, -100, 1, -100, 0, 0])
    data = [{"x": torch.randn(size, 3).double(), "y": targets[:size], "names": ["a"] * size} for size in (2, 8)]
    objective = Objective(review, torch.optim.Adam(model.parameters(), 0.1), clip=1)
    validate = Validate(data, metrics={"order": lambda y: (y[y >= 0] * torch.arange(7)).sum()})
    options = {"until": "3 steps", "accumulate": 2, "log_every": 1, "compute": Compute("cpu")}
    return Trainer(model, objective, data, validate=validate, **options)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_that_does_not_fit_is_split_with_the_same_update_and_that_is_remembered(where, run_dir):
    sizes = []
    with pytest.warns(onward.OnwardWarning, match="out of memory.*byte for byte"):
        split = fit_with_crashes(lambda: cramped(2, sizes, where), run_dir, [2])
    history = (whole := cramped(8, [])).fit().history
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-10)
    assert [(line["step"], line["samples"]) for line in lines(run_dir, "event")] == [(1, 4), (1, 2)]
    assert lines(run_dir)[2:] == [pytest.approx(line, abs=1e-10) for line in history]
    assert [size for training, size in sizes if training and size > 2] == [8, 4]


@pytest.mark.parametrize(
    "data",
    [
        [torch.ones(1)],
        [(torch.ones(4), torch.ones(2, 9))],
        [(torch.ones(4), object())],
        onward.chunked([torch.ones(4, 4)], 2),
    ],
    ids=["one sample", "a graph", "an object", "a chunk"],
)
def test_what_cannot_be_split_raises_the_error_itself(data):
    def review(model, batch, ctx):
        raise torch.OutOfMemoryError("mine")

    with pytest.raises(torch.OutOfMemoryError, match="mine"):
        walker("1 step", data, review=review).fit()
