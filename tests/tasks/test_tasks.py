import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Binary, Context, Mixup, MultiClass, MultiLabel, Objective, Regression, Trainer, UsageError, Validate
from tests.support import CPU, assert_resumes_exactly, assert_same_weights, classifier, column

WEIGHTS = torch.tensor([1.0, 5, 0.25], dtype=torch.float64)


def reviewed(task, outputs, targets):
    return task(nn.Identity(), (torch.as_tensor(outputs), torch.as_tensor(targets)), Context())


def trainer_of(task, model, batches, until="1 epoch", **options):
    objective = Objective(task, torch.optim.SGD(model.parameters(), 0.5))
    return Trainer(model, objective, batches, until=until, **{"compute": CPU, "seed": 0} | options)


def test_multi_class_trains_as_the_hand_written_review_does():
    ready, own = classifier(review=MultiClass()), classifier()
    assert ready.fit(progress=False).history == own.fit(progress=False).history
    assert_same_weights(ready.model.state_dict(), own.model.state_dict())


def indices(*shape, ignored=None):
    targets = torch.randint(3, (10, *shape))
    if ignored is not None:
        targets[0] = ignored  # the first batch counts for nothing
        targets.view(-1)[-3::2] = ignored
    return targets


@pytest.mark.parametrize(
    ("task", "reference", "make_targets"),
    [
        (MultiClass(), F.cross_entropy, lambda: indices(ignored=-100)),
        (MultiClass(nn.CrossEntropyLoss(WEIGHTS)), partial(F.cross_entropy, weight=WEIGHTS), indices),
        (
            MultiClass(partial(F.cross_entropy, weight=WEIGHTS, ignore_index=7, label_smoothing=0.1)),
            partial(F.cross_entropy, weight=WEIGHTS, ignore_index=7, label_smoothing=0.1),
            lambda: indices(ignored=7),
        ),
        (MultiClass(nn.NLLLoss(WEIGHTS, reduction="sum")), partial(F.nll_loss, weight=WEIGHTS), indices),
        (MultiClass(nn.CrossEntropyLoss(reduction="none")), F.cross_entropy, lambda: indices(ignored=-100)),
        (MultiClass(nn.MultiMarginLoss()), F.multi_margin_loss, indices),
        (
            MultiClass(nn.CrossEntropyLoss(WEIGHTS)),
            partial(F.cross_entropy, weight=WEIGHTS),
            lambda: torch.rand(10, 3).double().softmax(1),
        ),
        (MultiLabel(), F.binary_cross_entropy_with_logits, lambda: torch.rand(10, 3).double().round()),
        (Regression(nn.L1Loss(reduction="sum")), F.l1_loss, lambda: torch.randn(10, 3).double()),
    ],
)
def test_means_and_updates_do_not_depend_on_the_batches(task, reference, make_targets):
    model, inputs, targets = nn.Linear(4, 3).double(), torch.randn(10, 4).double(), make_targets()
    twin = copy.deepcopy(model)
    loss = reference(twin(inputs), targets)
    loss.backward()
    batches = list(zip(inputs.split([1, 6, 3]), targets.split([1, 6, 3]), strict=True))
    trainer = trainer_of(task, model, batches, accumulate=3)
    scores = trainer.evaluate(batches)
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-12)
    assert scores == pytest.approx(trainer.evaluate([(inputs, targets)]), abs=1e-12)
    trainer.fit(progress=False)
    torch.testing.assert_close(model.weight, twin.weight - 0.5 * twin.weight.grad, rtol=0, atol=1e-10)


def test_padded_sequences_are_averaged_by_token():
    model = nn.Linear(4, 3).double()
    batches = [(torch.randn(2, length, 4).double(), torch.randint(3, (2, length))) for length in (3, 7)]
    batches[1][1][0, 2:] = -100
    logits = torch.cat([model(x).flatten(0, 1) for x, _ in batches])
    targets = torch.cat([y.flatten() for _, y in batches])
    metrics = {"tokens": lambda probabilities, targets: len(targets), "sum": lambda p, _: p.sum()}
    scores = trainer_of(MultiClass(dim=-1), model, batches).evaluate(Validate(batches, metrics=metrics))
    accuracy = (logits.argmax(1) == targets).sum().item() / 15
    expected = {"loss": F.cross_entropy(logits, targets).item(), "accuracy": accuracy, "tokens": 15, "sum": 15}
    assert scores == pytest.approx(expected)


def test_a_criterion_of_ones_own_is_counted_by_its_ignore_index():
    class Focal(nn.Module):
        ignore_index = 5

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs, targets, ignore_index=5)

    review = reviewed(MultiClass(Focal()), [[2.0, 0], [0, 1], [0, 1]], [0, 5, 5])
    assert (review.count, review.scalars["accuracy"].tolist()) == (1, [True])
    mixed, targets = Mixup(1)(torch.randn(6, 2), Context(training=True)), torch.tensor([0, 5, 1, 1, 5, 5])
    torch.testing.assert_close(
        mixed.loss_and_count(Focal(), mixed.inputs, targets),
        mixed.loss_and_count(nn.CrossEntropyLoss(ignore_index=5), mixed.inputs, targets),
    )


def test_multi_label_with_a_threshold():
    logits, targets = torch.tensor([[0.4, 0.1], [0.9, 0.35]]).logit(), [[1, 0], [1, 0]]
    review = reviewed(MultiLabel(threshold=0.3), logits, targets)
    assert review.loss.item() == pytest.approx(-math.log(0.4 * 0.9 * 0.9 * 0.65) / 4)
    assert review.scalars["accuracy"].tolist() == [True, False]
    assert review.scalars["label_accuracy"].tolist() == [[True, True], [True, False]]
    assert reviewed(MultiLabel(), logits, targets).scalars["accuracy"].tolist() == [False, True]


@pytest.mark.parametrize("logits", [True, False])
def test_binary_with_smoothed_labels(logits):
    probabilities = torch.tensor([0.8, 0.6])
    outputs = probabilities.logit() if logits else probabilities
    expected = -(0.95 * math.log(0.8 * 0.4) + 0.05 * math.log(0.2 * 0.6)) / 2
    smoothed_here = reviewed(Binary(logits=logits, smoothing=0.1), outputs, [True, False])
    smoothed_before = reviewed(Binary(logits=logits), outputs, [0.95, 0.05])
    for review in (smoothed_here, smoothed_before):
        assert review.loss.item() == pytest.approx(expected)
        assert review.scalars["accuracy"].tolist() == [True, False]
        torch.testing.assert_close(review.output, (probabilities, torch.tensor([1, 0])))


@pytest.mark.parametrize(
    ("outputs", "targets"), [((3, 1), (3,)), ((3,), (3, 1)), ((3, 1), (3, 1)), ((1, 1, 3), (1, 3))]
)
def test_a_column_is_not_broadcast_against_a_row(outputs, targets):
    values, wanted = torch.tensor([1.0, 2, 3]).reshape(outputs), torch.tensor([1, 2, 6]).reshape(targets)
    review = reviewed(Regression(), values, wanted)
    assert [review.loss, review.scalars["mse"].mean(), review.scalars["mae"].mean()] == [3, 3, 1]
    assert reviewed(Binary(), values - 1.5, wanted > 1).scalars["accuracy"].flatten().tolist() == [True] * 3


def test_a_model_that_squeezes_a_batch_of_one_and_a_column_of_indices():
    assert reviewed(Regression(), 2.0, [5.0]).loss == 9
    assert reviewed(Regression(), 2.0, [[5.0]]).loss == 9
    assert reviewed(MultiClass(), [[2.0, 0], [0, 1]], [[0], [1]]).loss.item() == pytest.approx(0.2201, abs=5e-5)


def test_mixed_precision_does_not_round_the_targets():
    assert reviewed(Regression(), torch.tensor([1000.0]).bfloat16(), [1001.0]).loss == 1


def test_extra_metrics_and_those_of_the_whole_set():
    def f1(probabilities, targets):
        said = probabilities >= 0.5
        return 2 * (said & targets.bool()).sum() / (said.sum() + targets.sum())

    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    inputs, targets = torch.tensor([[0.1], [0.3], [0.5], [-1], [0.7]]), torch.tensor([1, 0, 1, 1, 0])
    batches = [{"x": x, "y": y} for x, y in zip(inputs.split(3), targets.split(3), strict=True)]
    task = Binary(
        inputs="x", targets="y", metrics={"yes": lambda p, y: p > 0.5, "share": lambda p, y: y.float().mean()}
    )
    plan = Validate(batches, metrics={"f1": f1})
    scores = trainer_of(task, model, batches).evaluate(plan)
    assert [scores[name] for name in ("yes", "share", "f1")] == pytest.approx([4 / 5, 3 / 5, 4 / 7])


@pytest.mark.parametrize(
    ("task", "criterion", "targets"),
    [
        (MultiClass, F.cross_entropy, torch.tensor([0, 1, 2, 1])),
        (MultiLabel, F.binary_cross_entropy_with_logits, torch.eye(4)[:, :3]),
        (Binary, F.binary_cross_entropy_with_logits, torch.eye(4)[:, :3]),
        (Regression, F.mse_loss, torch.arange(12.0).reshape(4, 3)),
    ],
)
def test_each_task_takes_mixup(task, criterion, targets):
    inputs, training = torch.randn(4, 3), Context(training=True)
    torch.manual_seed(1)
    mixed = Mixup(1)(inputs, training)
    torch.manual_seed(1)
    review = task(mixup=Mixup(1))
    assert review(nn.Identity(), (inputs, targets), training).loss == mixed.loss(criterion, mixed.inputs, targets)
    assert review(nn.Identity(), (inputs, targets), Context()).loss == criterion(inputs, targets)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.seen = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3), []

    def forward(self, inputs, state):
        self.seen.append((inputs[:, 0], state is None))
        hidden, state = self.lstm(inputs, state)
        return self.head(hidden), state


def mixed_tagger(**options):
    torch.manual_seed(0)
    batches = [(torch.randn(6, 1, 2).expand(6, 10, 2), torch.randint(3, (6, 10)))] * 2
    task = MultiClass(dim=-1, carry=True, mixup=Mixup(1))
    return trainer_of(task, Tagger(), onward.chunked(batches, 4), log_every=1, **options)


def test_the_chunks_of_a_sequence_keep_their_partners(tmp_path):
    trainer = mixed_tagger()
    trainer.fit(progress=False)
    inputs, fresh = zip(*trainer.model.seen[-6:], strict=True)
    assert fresh == (True, False, False) * 2
    assert [torch.equal(inputs[0], each) for each in inputs] == [True] * 3 + [False] * 3
    assert_resumes_exactly(mixed_tagger, tmp_path / "plain", [1, 5])
    assert_resumes_exactly(partial(mixed_tagger, accumulate=2), tmp_path / "accumulated", [1, 2])


@pytest.mark.parametrize("task", [MultiClass, MultiLabel, Regression])
def test_mixup_under_mixed_precision(task):
    def losses(precision):
        torch.manual_seed(0)
        batches = [(torch.randn(16, 4), torch.eye(3)[torch.randint(3, (16,))])] * 4
        compute = onward.Compute("cpu", precision)
        trainer = trainer_of(task(mixup=Mixup(1)), nn.Linear(4, 3), batches, compute=compute, log_every=1)
        return column(trainer.fit(progress=False), "loss")

    assert losses("bf16") != losses(None)
    assert losses("bf16") == pytest.approx(losses(None), rel=0.02)


@pytest.mark.parametrize(
    "changed",
    [
        MultiClass(nn.CrossEntropyLoss(), mixup=Mixup(0.4)),
        MultiClass(nn.CrossEntropyLoss(label_smoothing=0.1), mixup=Mixup()),
        MultiClass(nn.CrossEntropyLoss(torch.ones(2)), mixup=Mixup()),
        MultiClass(nn.CrossEntropyLoss()),
    ],
)
def test_a_changed_task_is_not_resumed_in_silence(changed, run_dir):
    classifier("1 step", review=MultiClass(nn.CrossEntropyLoss(), mixup=Mixup())).fit(run_dir, progress=False)
    with pytest.raises(onward.OnwardError, match="and is now"):
        classifier("2 steps", review=changed).fit(run_dir, progress=False)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: reviewed(Regression(), torch.ones(3, 3), torch.ones(3)), r"\(3, 3\) and the targets \(3,\)"),
        (lambda: reviewed(MultiLabel(), torch.ones(3, 2), [0, 1, 1]), "one target for each output"),
        (lambda: reviewed(MultiClass(), torch.ones(3, 1), [0, 0, 0]), "use Binary"),
        (lambda: reviewed(MultiClass(), torch.ones(2, 5, 3), torch.ones(2, 5).long()), "along dim 1"),
        (lambda: reviewed(MultiClass(), torch.ones(2, 3), [0.0, 1.0]), r"\.long\(\)"),
        (lambda: reviewed(MultiClass(), torch.ones(2, 3), [1, 3]), "class index 3"),
        (lambda: reviewed(Binary(), torch.ones(2), [-1, 1]), "from 0 to 1"),
        (lambda: reviewed(Binary(logits=False), [2.0], [1]), "logits=True"),
        (lambda: MultiClass()(nn.Identity(), {"x": 1, "z": 2}, Context()), "'x', 'z'.*targets="),
        (lambda: MultiClass()(nn.Identity(), (torch.ones(1, 2), ["cat"]), Context()), "of type list"),
        (lambda: Regression()(nn.GRU(2, 2), (torch.ones(1, 2), torch.ones(1, 2)), Context()), "carry=True"),
        (lambda: Binary(nn.BCELoss()), "logits=False"),
        (lambda: Binary(nn.BCEWithLogitsLoss(), logits=False), "logits=True"),
        (lambda: MultiClass(nn.CrossEntropyLoss), "an instance"),
        (lambda: MultiClass(mixup=0.2), r"Mixup\(alpha\)"),
        (lambda: MultiClass(metrics={"accuracy": max}), "itself"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake()


@pytest.mark.gpu
def test_class_weights_follow_the_model_to_its_device():
    def fitted(device):
        torch.manual_seed(0)
        batches = [(torch.randn(8, 4).double(), torch.randint(3, (8,)))] * 3
        task = MultiClass(nn.CrossEntropyLoss(WEIGHTS.clone()), mixup=Mixup(1))
        trainer = trainer_of(task, nn.Linear(4, 3).double(), batches, compute=onward.Compute(device))
        trainer.fit(progress=False)
        return trainer.model.weight.cpu()

    torch.testing.assert_close(fitted("cuda"), fitted("cpu"))
