"""A batch that does not fit into memory is split, if that changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer, UsageError, Validate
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
    with pytest.warns(onward.OnwardWarning, match="not exact: it ran out of memory"):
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


def squares(model, x):
    return model(x).square().mean()


def contrastive(model, x):
    return F.cross_entropy(model(x) @ x.T, torch.arange(len(x)))


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


LOSSES = {  # each with the layer before the last, and whether the parts of a batch add up
    "plain": (squares, nn.Tanh, True),
    "dropout": (squares, nn.Dropout, True),
    "noise": (lambda model, x: squares(model, x + 0.1 * torch.randn_like(x)), nn.Tanh, True),
    "a penalty": (penalty, nn.Tanh, True),
    "contrastive": (contrastive, nn.Tanh, False),
    "contrastive with dropout": (contrastive, nn.Dropout, False),
    "BatchNorm": (squares, lambda: nn.BatchNorm1d(4), False),
    "mixup": (lambda model, x: squares(model, (x + x[torch.randperm(len(x))]) / 2), nn.Tanh, False),
    "a sum": (lambda model, x: model(x).square().sum(), nn.Dropout, False),
}


def tight(name, most=8, **options):
    loss, layer, _ = LOSSES[name]

    def review(model, x, ctx):
        if len(x) > most:
            raise torch.OutOfMemoryError("out of memory")
        return Review(loss(model, x.clone()))

    torch.manual_seed(0)
    model = nn.Sequential(layer(), nn.Linear(4, 4))
    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.01))
    return Trainer(
        model, objective, list(torch.randn(2, 16, 4)), until="2 steps", **{"compute": Compute("cpu")} | options
    )


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_loss_that_adds_up_is_split_unasked(name):
    if LOSSES[name][2]:
        with pytest.warns(onward.OnwardWarning, match="not exact"):
            assert tight(name).fit().step == 2
    else:
        with pytest.raises(UsageError, match=r"train batch of 16 samples.*another result.*split_batches=True"):
            tight(name).fit()


def test_splitting_can_be_asked_for_and_forbidden():
    with pytest.warns(onward.OnwardWarning, match="not exact"):
        assert tight("contrastive", compute=Compute("cpu", split_batches=True)).fit().step == 2
    with pytest.raises(torch.OutOfMemoryError):
        tight("plain", compute=Compute("cpu", split_batches=False)).fit()


def test_an_evaluation_is_split_only_if_its_score_stays():
    data = [torch.randn(16, 4)]
    assert tight("BatchNorm").evaluate(data) == pytest.approx(tight("BatchNorm", 16).evaluate(data))
    with pytest.raises(UsageError, match="val batch of 16 samples"):
        tight("contrastive").evaluate(data)


def test_a_prediction_is_split_only_if_its_outputs_stay():
    def predicted(finish):
        def function(model, x, ctx):
            if len(x) > 4:
                raise torch.OutOfMemoryError("out of memory")
            return finish(x)

        return tight("plain", predict=function).predict([batch]).outputs

    batch = torch.randn(16, 4)
    assert torch.equal(predicted(torch.relu), batch.relu())
    with pytest.raises(UsageError, match="predict batch of 16 samples"):
        predicted(lambda x: x - x.mean(0))


@pytest.mark.parametrize(
    ("name", "accumulate", "told"), [("contrastive", 2, True), ("contrastive", 1, False), ("dropout", 2, False)]
)
def test_the_check_tells_when_accumulation_is_not_the_joined_batch(name, accumulate, told):
    findings = tight(name, 16, accumulate=accumulate).check().findings
    assert [(finding.kind, finding.fault) for finding in findings] == [("accumulation", False)] * told
