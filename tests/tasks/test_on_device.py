"""A ready review gives on a GPU the numbers that it gives on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Binary, Compute, Mixup, MultiClass, MultiLabel, Objective, Regression, Trainer, UsageError, Validate

pytestmark = pytest.mark.gpu


def classes(number, ignored=None, shape=(8,)):
    """With `ignored`, the batches have in turn none of that value, some, nearly all, and nothing else."""
    targets = torch.randint(3, shape)
    if ignored is not None:
        targets[: (0, 3, 7, 8)[number % 4]] = ignored
    return targets


def masking(review):
    """Ignores targets that the host has not seen to be ignored."""
    return lambda model, batch, ctx: review(model, (batch[0], batch[1].masked_fill_(batch[1] == 2, -100)), ctx)


IGNORING = partial(classes, ignored=-100)
WEIGHTS = torch.tensor([1.0, 2.0, 3.0])
CASES = {
    "classes": (MultiClass, classes),
    "ignored": (MultiClass, IGNORING),
    "ignored in a column": (MultiClass, partial(IGNORING, shape=(8, 1))),
    "ignored int32": (MultiClass, lambda number: IGNORING(number).int()),
    "ignored class": (lambda: MultiClass(nn.CrossEntropyLoss(ignore_index=1)), partial(classes, ignored=1)),
    "ignored and weighted": (lambda: MultiClass(nn.CrossEntropyLoss(WEIGHTS.clone())), IGNORING),
    "ignored and summed": (lambda: MultiClass(partial(F.cross_entropy, reduction="sum")), IGNORING),
    "ignored and mixed": (lambda: MultiClass(mixup=Mixup(1.0)), IGNORING),
    "ignored with a metric": (lambda: MultiClass(metrics={"sure": lambda found, _: found.amax(1)}), IGNORING),
    "padded sequences": (lambda: MultiClass(dim=-1), partial(IGNORING, shape=(8, 5))),
    "mixed": (lambda: MultiClass(mixup=Mixup(1.0, per="batch")), classes),
    "soft": (MultiClass, lambda _: torch.randn(8, 3).softmax(1)),
    "binary": (partial(Binary, smoothing=0.1), lambda _: torch.randint(2, (8, 3))),
    "labels": (lambda: MultiLabel(nn.BCEWithLogitsLoss(pos_weight=WEIGHTS.clone())), lambda _: torch.rand(8, 3)),
    "regression": (lambda: Regression(mixup=Mixup(1.0)), lambda _: torch.randn(8, 3)),
}


def trainer_of(review, targets, compute, accumulate=1, lying_on="cpu", **options):
    torch.manual_seed(0)
    model, all_targets = nn.Linear(4, 3), [targets(number) for number in range(8)]
    inputs = (8, 5, 4) if all_targets[0].shape == (8, 5) else (8, 4)
    data = [(torch.randn(inputs).to(lying_on), each.to(lying_on)) for each in all_targets]
    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.1))
    options = {"validate": Validate(data), "log_every": 2, "seed": 0} | options
    return Trainer(model, objective, data, until="1 epoch", accumulate=accumulate, compute=compute, **options)


def assert_same_numbers(make_review, targets, *, compute=None, lying_on="cpu", **options):
    on_cpu = trainer_of(make_review(), targets, Compute("cpu"), **options)
    on_gpu = trainer_of(make_review(), targets, compute or Compute("cuda"), lying_on=lying_on, **options)
    expected, found = (trainer.fit(progress=False).history for trainer in (on_cpu, on_gpu))
    assert [line.pop("split") for line in found] == [line.pop("split") for line in expected]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(on_gpu.model.weight.cpu(), on_cpu.model.weight)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_numbers_of_the_cpu(case, accumulate):
    assert_same_numbers(*CASES[case], accumulate=accumulate)


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")  # that some of these steps run eagerly
@pytest.mark.parametrize(
    "targets", [classes, IGNORING, lambda number: IGNORING(number // 6), lambda _: IGNORING(1)], ids=range(4)
)
def test_also_in_a_graph(targets):
    assert_same_numbers(MultiClass, targets, compute=Compute("cuda", capture=True))


def test_also_where_the_host_has_not_seen_the_targets():
    own_move = Compute("cuda", move=lambda batch, device: [part.to(device) for part in batch])
    assert_same_numbers(MultiClass, IGNORING, accumulate=2, lying_on="cuda")
    assert_same_numbers(MultiClass, IGNORING, accumulate=2, compute=own_move)
    assert_same_numbers(lambda: masking(MultiClass()), classes, accumulate=2)


@pytest.mark.parametrize("capture", [False, True])
def test_plain_class_indices_are_counted_without_a_wait(capture):
    class ForbidWaits(onward.Hook):
        def after_step(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if trainer.step == 3 else "default")

    options = {"accumulate": 2, "log_every": 50, "validate": None, "hooks": [ForbidWaits()]}
    trainer = trainer_of(MultiClass(), classes, Compute("cuda", capture=capture), **options)
    try:
        assert trainer.fit(progress=False).step == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("review", "targets", "error"),
    [
        (MultiClass(), lambda _: torch.full((8,), 3), "class index 3"),
        (Binary(), lambda _: torch.full((8, 3), -1.0), "from 0 to 1"),
        (Binary(logits=False), lambda _: torch.ones(8, 3), "no probabilities"),
    ],
)
def test_values_out_of_range_are_refused_as_on_the_cpu(review, targets, error):
    with pytest.raises(UsageError, match=error):
        trainer_of(review, targets, Compute("cuda"), validate=None).fit(progress=False)
