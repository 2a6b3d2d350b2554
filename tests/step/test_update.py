"""Accumulation, clipping and the update, against worked numbers and hand-written loops."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Objective, Review, Trainer, UsageError, Validate
from tests.support import CPU, Weight, assert_same_weights, classifier, column, lines, walker


def tokens(valid):
    targets = torch.randint(3, (10,))
    targets[valid:] = -100
    return torch.randn(10, 4, dtype=torch.float64), targets


def masked(model, batch, ctx):
    return Review(loss=F.cross_entropy(model(batch[0]), batch[1]), count=(batch[1] != -100).sum())


@pytest.mark.parametrize("counts", [(1, 9, 0), (0, 1, 9), (3, 3, 3)])
def test_accumulation_gives_the_update_of_the_joined_batch(counts):
    batches = [tokens(valid) for valid in counts]
    model = nn.Linear(4, 3).double()
    twin = copy.deepcopy(model)
    objective = Objective(masked, torch.optim.SGD(model.parameters(), 1))
    result = Trainer(model, objective, batches, until="1 step", accumulate=3, compute=CPU).fit()
    loss = masked(twin, [torch.cat(field) for field in zip(*batches, strict=True)], None).loss
    loss.backward()
    torch.testing.assert_close(model.weight, twin.weight - twin.weight.grad, rtol=0, atol=1e-10)
    assert column(result, "loss") == pytest.approx([loss.item()], abs=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_terms_with_counts_of_their_own_accumulate_exactly(seed):
    def review(model, batch, ctx):
        x, first, second = batch
        losses = {"a": F.cross_entropy(model(x), first), "b": F.cross_entropy(model(2 * x), second)}
        return Review(losses=losses, count={"a": (first >= 0).sum(), "b": (second >= 0).sum()})

    draw = random.Random(seed)
    batches = [(*tokens(draw.choice([0, 2, 7])), tokens(draw.choice([0, 1, 10]))[1]) for _ in range(3)]
    batches.insert(draw.randrange(4), (*tokens(1), tokens(4)[1]))
    model = nn.Linear(4, 3).double()
    twin = copy.deepcopy(model)
    objective = Objective(review, torch.optim.SGD(model.parameters(), 1), weights={"a": 1, "b": 0.5})
    result = Trainer(model, objective, batches, until="1 step", accumulate=4, compute=CPU).fit()
    losses = review(twin, [torch.cat(field) for field in zip(*batches, strict=True)], None).losses
    (total := losses["a"] + 0.5 * losses["b"]).backward()
    torch.testing.assert_close(model.weight, twin.weight - twin.weight.grad, rtol=0, atol=1e-10)
    assert column(result, "loss") == pytest.approx([total.item()], abs=1e-10)


def test_a_step_whose_batches_all_count_zero_changes_nothing():
    model = nn.Linear(4, 3).double()
    before = copy.deepcopy(model.state_dict())
    objective = Objective(masked, torch.optim.AdamW(model.parameters(), 1))
    trainer = Trainer(model, objective, [tokens(0)] * 12, until="100 epochs", compute=CPU)
    with pytest.raises(onward.UsageError, match="no batch has given a loss to learn from in 12 steps"):
        trainer.fit()
    assert_same_weights(model.state_dict(), before)


def test_a_review_may_skip_the_first_epochs_but_not_all():
    def make(until):
        return walker(until, review=lambda model, _, ctx: Review(model.w + 0) if ctx.step >= 20 else Review(count=0))

    assert column(make("21 steps").fit(), "loss") == [0]
    with pytest.raises(onward.UsageError, match="no batch has given a loss to learn from in 20 steps"):
        make("20 steps").fit()


def test_the_short_last_group_is_a_step_of_its_own():
    trainer = walker("1 epoch", [torch.ones(1)] * 5, accumulate=4)
    assert (trainer.fit().step, trainer.model.w.item()) == (2, -2)


@pytest.mark.parametrize(("batches", "steps"), [(7, 2), (4, 1), (3, 1)])
def test_steps_an_epoch_and_the_total_of_the_bar(batches, steps, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert walker("3 epochs", [torch.ones(1)] * batches, accumulate=4).fit().step == 3 * steps
    assert f"{3 * steps}/{3 * steps}" in capsys.readouterr().err


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_norm_is_logged_before_clipping_and_after_unscaling(precision):
    model = Weight([0.0, 0.0])
    objective = Objective(lambda m, b, _: Review((m.w * b).sum()), torch.optim.SGD(model.parameters(), 1), clip=1)
    batches = [torch.tensor([[3.0, 4.0]])]
    result = Trainer(model, objective, batches, until="1 step", compute=Compute("cpu", precision)).fit()
    assert column(result, "grad_norm") == [5]
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])


def test_an_update_that_overflows_fp16_is_skipped_and_logged():
    def review(model, batch, ctx):
        weight = model.w.clone()
        if ctx.step == 1:
            weight.register_hook(lambda gradient: gradient * torch.inf)
        return Review(loss=weight)

    swa = onward.SWA(every="1 step")
    trainer = walker("4 steps", review=review, compute=Compute("cpu", "fp16"), hooks=[swa])
    result = trainer.fit()
    assert (trainer.model.w.item(), swa.state_dict()["count"]) == (-3, 3)
    assert [(line["step"], line["event"]) for line in result.history if line["split"] == "event"] == [(2, "skip")]


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.Adagrad(parameters),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_arithmetic_is_that_of_a_hand_written_loop(make, accumulate):
    batches = [(torch.randn(5, 4), torch.randn(5, 2)) for _ in range(6)]
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    twin = copy.deepcopy(model)
    objective = Objective(lambda m, b, _: Review(F.mse_loss(m(b[0]), b[1])), make(model.parameters()), clip=0.5)
    validate = Validate(batches, every="1 step")
    Trainer(model, objective, batches, until="2 epochs", accumulate=accumulate, validate=validate, compute=CPU).fit()

    optimizer = make(twin.parameters())
    for number, (x, y) in enumerate(batches * 2, 1):
        (F.mse_loss(twin(x), y) / accumulate).backward()
        if number % accumulate == 0:
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model.state_dict(), twin.state_dict())


def test_an_optimizer_that_needs_a_closure(tmp_path):
    x, y = torch.randn(20, 3), torch.randn(20, 1)
    model = nn.Linear(3, 1)
    twin, start = copy.deepcopy(model), F.mse_loss(model(x), y).item()
    for until in ("1 step", "3 steps"):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        objective = Objective(lambda m, b, _: Review(F.mse_loss(m(b[0]), b[1])), optimizer)
        result = Trainer(model, objective, [(x, y)], until=until, log_every=1, compute=CPU).fit(tmp_path)

    def closure():
        twin.zero_grad()
        (loss := F.mse_loss(twin(x), y)).backward()
        return loss

    optimizer = torch.optim.LBFGS(twin.parameters(), max_iter=2)
    for _ in range(3):
        optimizer.step(closure)
    assert_same_weights(model.state_dict(), twin.state_dict())
    assert column(result, "loss")[0] == start


@pytest.mark.parametrize("make", [torch.optim.SparseAdam, lambda parameters: torch.optim.SGD(parameters, momentum=0.9)])
def test_sparse_gradients_accumulate_clip_and_resume(make, tmp_path):
    def fit(until, folder):
        torch.manual_seed(0)
        model = nn.Embedding(9, 2, sparse=True)
        objective = Objective(lambda m, b, _: Review(m(b).square().mean()), make(list(model.parameters())), clip=0.1)
        batches = [torch.tensor([1, 1, 2]), torch.tensor([3])]
        Trainer(model, objective, batches, until=until, accumulate=2, compute=CPU).fit(tmp_path / folder)
        return model.weight

    first = fit("1 step", "broken")
    assert torch.equal(fit("3 steps", "broken"), last := fit("3 steps", "unbroken"))
    assert (first != last).any(1).nonzero().flatten().tolist() == [1, 2, 3]


def test_one_sample_and_one_step(run_dir):
    sample = DataLoader(torch.ones(1), 32, shuffle=True)
    result = walker("1 step", sample, validate=Validate(sample), test=sample, log_every=50).fit(run_dir)
    assert (result.step, result.epoch, result.best.score, result.test) == (1, 1, -1, {"loss": -1})
    assert [line["split"] for line in lines(run_dir)] == ["val", "train", "test"]


@pytest.mark.parametrize(
    ("review", "message"),
    [
        (lambda model: model.w, "returned a Parameter"),
        (lambda model: Review(), "gave no loss"),
        (lambda model: Review(model.w.expand(3)), r"shape \(3,\)"),
        (lambda model: Review(model.w.detach()), "no gradient"),
        (lambda model: Review(model.w, losses={"a": model.w}), "either `loss`"),
        (lambda model: Review(model.w, count=-1), "count is -1"),
        (lambda model: Review(model.w, count={"a": 1}), "named terms"),
        (lambda model: Review(model.w, scalars={"step": 1}), "'step' is reserved"),
        (lambda model: Review(model.w, scalars={"a": object()}), "'a' is of type object"),
        (lambda model: Review(model.w, scalars=[1]), "dicts by name"),
    ],
)
def test_a_malformed_review_is_named(review, message):
    with pytest.raises(UsageError, match=message):
        classifier(model=Weight(), review=lambda model, *_: review(model), validate=None).fit()
