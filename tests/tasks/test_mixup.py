from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onward import Context, Mixup, Review, UsageError
from tests.support import classifier, column

TRAINING = Context(training=True)
LOGITS, LABELS = torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([0, 1])
PAIRING = torch.tensor([1, 0]), torch.tensor([0.8, 0.6])


@pytest.mark.parametrize("targets", [LABELS, torch.eye(2)], ids=["indices", "soft"])
@pytest.mark.parametrize(
    "criterion",
    [F.cross_entropy, nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="sum"), lambda o, t: F.cross_entropy(o, t)],
)
def test_the_worked_cross_entropy(criterion, targets):
    mixed = Mixup()(LOGITS, TRAINING, PAIRING)
    assert mixed.loss(criterion, LOGITS, targets).item() == pytest.approx(0.6201, abs=5e-5)
    assert F.cross_entropy(LOGITS, mixed.blend(torch.eye(2))).item() == pytest.approx(0.6201, abs=5e-5)
    unmixed = Mixup()(LOGITS, Context(training=False))
    assert unmixed.loss(criterion, LOGITS, targets).item() == pytest.approx(0.2201, abs=5e-5)


def focal(outputs, targets):
    return ((1 - outputs.softmax(1).gather(1, targets[:, None])) ** 2).mean()


@pytest.mark.parametrize("per", ["sample", "batch"])
@pytest.mark.parametrize(
    ("criterion", "shape", "make_targets"),
    [
        (nn.CrossEntropyLoss(label_smoothing=0.1), (6, 3), lambda: torch.randint(3, (6,))),
        (nn.CrossEntropyLoss(), (6, 3, 4), lambda: torch.randint(3, (6, 4))),
        (focal, (6, 3), lambda: torch.randint(3, (6,))),
        (nn.KLDivLoss(reduction="batchmean"), (6, 3), lambda: torch.rand(6, 3).softmax(1)),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), (6, 3), lambda: torch.rand(6, 3).round()),
        (F.binary_cross_entropy_with_logits, (6,), lambda: torch.rand(6).round()),
        (nn.MultiLabelSoftMarginLoss(), (6, 3), lambda: torch.rand(6, 3).round()),
        (partial(F.huber_loss, delta=0.3), (6, 2, 2), lambda: torch.randn(6, 2, 2)),
        (lambda o, t: (o - t).abs(), (6, 2), lambda: torch.randn(6, 2)),
    ],
)
def test_loss_and_gradient_are_those_of_a_loop_over_the_samples(criterion, shape, make_targets, per):
    outputs, targets = torch.randn(shape, requires_grad=True), make_targets()
    mixed = Mixup(1, per=per)(torch.randn(6, 2), TRAINING)
    partners, weights = mixed.pairing
    expected = sum(
        weight * criterion(outputs[[i]], targets[[i]]).mean()
        + (1 - weight) * criterion(outputs[[i]], targets[[int(partners[i])]]).mean()
        for i, weight in enumerate(weights.expand(6))
    )
    found = mixed.loss(criterion, outputs, targets)
    torch.testing.assert_close(found, expected / 6)
    torch.testing.assert_close(torch.autograd.grad(found, outputs), torch.autograd.grad(expected / 6, outputs))


def test_class_weights_and_ignored_targets_decide_the_count():
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3]), ignore_index=9)
    mixed = Mixup()(LOGITS, TRAINING, PAIRING)
    costs = -LOGITS.log_softmax(1)
    loss, count = mixed.loss_and_count(criterion, LOGITS, torch.tensor([1, 9]))
    assert count.item() == pytest.approx(0.8 * 3 + 0.4 * 3)
    assert loss.item() == pytest.approx((2.4 * costs[0, 1] + 1.2 * costs[1, 1]).item() / 3.6)
    assert mixed.loss_and_count(criterion, LOGITS, torch.tensor([9, 9]))[1] == 0
    assert criterion.reduction == "mean"


def test_a_mean_that_cannot_be_taken_apart_is_refused():
    def hidden_weights(outputs, targets):
        return F.cross_entropy(outputs, targets, torch.tensor([1.0, 9]))

    with pytest.raises(UsageError, match="per='batch'"):
        Mixup()(LOGITS, TRAINING, PAIRING).loss(hidden_weights, LOGITS, LABELS)
    mixed = Mixup()(LOGITS, TRAINING, (PAIRING[0], torch.tensor(0.8)))
    expected = 0.8 * hidden_weights(LOGITS, LABELS) + 0.2 * hidden_weights(LOGITS, LABELS.flip(0))
    torch.testing.assert_close(mixed.loss(hidden_weights, LOGITS, LABELS), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(2,), (2, 2), (2, 2, 2), (2, 1, 3, 2, 2)])
def test_inputs_of_any_rank_and_dtype(shape, dtype):
    inputs = torch.stack([torch.zeros(shape[1:]), torch.full(shape[1:], 10.0)]).to(dtype)
    expected = torch.stack([torch.full(shape[1:], 2.0), torch.full(shape[1:], 6.0)]).to(dtype)
    torch.testing.assert_close(Mixup()(inputs, TRAINING, PAIRING).inputs, expected)
    assert not inputs[0].any()


def test_nested_inputs_share_their_pairs_and_the_rest_passes_through():
    values, lengths = torch.randn(8, 3), torch.arange(8)
    inputs = {"a": values, "more": (2 * values[:, 0], lengths), "scale": torch.tensor(2.0), "names": ["x"] * 8}
    found = Mixup(1)(inputs, TRAINING).inputs
    assert not torch.equal(found["a"], values)
    torch.testing.assert_close(found["more"][0], 2 * found["a"][:, 0])
    assert (found["more"][1] is lengths, found["scale"], found["names"]) == (True, 2, ["x"] * 8)


@pytest.mark.parametrize(("alpha", "mean"), [(1, 0.75), (2, 0.6875), (0.5, 0.8183), (0.001, 0.9993)])
def test_weights_follow_the_folded_beta_distribution(alpha, mean):
    partners, weights = Mixup(alpha)(torch.zeros(20_000), TRAINING).pairing
    assert weights.mean().item() == pytest.approx(mean, abs=0.004)
    assert 0.5 <= weights.min() <= weights.max() <= 1
    assert sorted(partners.tolist()) == list(range(20_000))
    assert Mixup(alpha, per="batch")(torch.zeros(5), TRAINING).pairing[1].shape == ()


def mixing(mixup):
    def review(model, batch, ctx):
        mixed = mixup(batch[0], ctx)
        loss = mixed.loss(F.cross_entropy, model(mixed.inputs), batch[1])
        return Review(loss=loss, scalars={"mixed": not torch.equal(mixed.inputs, batch[0])})

    return review


def test_it_mixes_from_its_epoch_on_and_never_in_evaluation():
    result = classifier(review=mixing(Mixup(1, start="2 epochs")), log_every="1 epoch").fit(progress=False)
    assert column(result, "mixed") == [0, 0, 1]
    assert column(result, "mixed", "val") == [0, 0, 0]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Mixup(0), "alpha must be a number above 0"),
        (lambda: Mixup(per="samples"), "did you mean 'sample'"),
        (lambda: Mixup(start="0.5 epochs"), "whole epochs"),
        (lambda: Mixup(start=2), "a number and its unit"),
        (lambda: Mixup(start="5 epochs")(torch.ones(2, 3).long(), TRAINING), "no floating-point tensor"),
        (lambda: Mixup()(LOGITS, TRAINING).loss(F.mse_loss, torch.ones(3), torch.ones(3)), "paired 2 inputs"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake()


def test_an_evaluation_may_have_inputs_that_could_not_be_mixed():
    clips = [torch.ones(1, 3) for _ in range(5)]
    assert Mixup()(clips, Context(training=False)).inputs is clips
