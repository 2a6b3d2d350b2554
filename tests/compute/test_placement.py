"""What works with the model follows it to the device."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Objective, Review, Trainer, Validate
from tests.support import Noisy, assert_resumes_exactly, classifier, classify, network

pytestmark = pytest.mark.gpu


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
        self.register_buffer("weight", torch.tensor([1.0, 2.0]))

    def forward(self, logits, targets):
        return F.cross_entropy(logits * self.scale, targets, self.weight)

    def review(self, model, batch, ctx):
        return with_criterion(model, batch, ctx, self)


def with_criterion(model, batch, ctx, criterion):
    return Review(criterion(model(batch[0]), batch[1]))


class Holder:
    def __init__(self, criterion):
        self.criteria = [criterion]

    def __call__(self, model, batch, ctx):
        return with_criterion(model, batch, ctx, self.criteria[0])


class ModuleReview(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, model, batch, ctx):
        return with_criterion(model, batch, ctx, self.criterion)


def closure(criterion):
    return lambda model, batch, ctx: with_criterion(model, batch, ctx, criterion)


def bare_parameter(criterion):
    scale = criterion.scale
    return lambda model, batch, ctx: Review(F.cross_entropy(model(batch[0]) * scale, batch[1]))


HOLDERS = {
    "ready": onward.MultiClass,
    "module": ModuleReview,
    "method": lambda criterion: criterion.review,
    "object": Holder,
    "partial": lambda criterion: partial(with_criterion, criterion=criterion),
}
TRAINED = HOLDERS | {"closure": closure, "parameter": bare_parameter}


def trainer_with(hold, optimizer=torch.optim.Adam):
    model, criterion = network(), Scaled()
    objective = Objective(hold(criterion), optimizer([*model.parameters(), criterion.scale], 0.01))
    data = DataLoader(Noisy(), 8)
    return Trainer(model, objective, data, until="6 steps", seed=0, compute=Compute(deterministic=True)), criterion


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])  # Adagrad's state exists at once
@pytest.mark.parametrize("hold", TRAINED.values(), ids=TRAINED)
def test_what_is_trained_outside_the_model_resumes_exactly(hold, optimizer, tmp_path):
    assert_resumes_exactly(lambda: trainer_with(hold, optimizer)[0], tmp_path, [3])


@pytest.mark.parametrize("hold", TRAINED.values(), ids=TRAINED)
def test_evaluate_and_predict_move_it_without_a_fit(hold):
    trainer, criterion = trainer_with(hold)
    assert trainer.evaluate(DataLoader(Noisy(), 8))["loss"] > 0
    trainer, criterion = trainer_with(hold)
    trainer.predict = lambda model, batch, ctx: model(batch[0]) * criterion.scale
    assert trainer.predict(DataLoader(Noisy(), 8)).outputs.shape == (40, 2)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_the_reviews_of_validation_and_test_move(hold):
    validate, test = (Validate(DataLoader(Noisy(), 8), review=hold(Scaled())) for _ in range(2))
    result = classifier("1 epoch", validate=validate, test=test, compute=Compute()).fit(progress=False)
    assert result.best.score > 0
    assert result.test["loss"] > 0


def test_a_ready_reviews_metric_that_is_a_module_moves():
    review = onward.MultiClass(metrics={"scaled": Scaled()})
    assert classifier(review=review, compute=Compute()).evaluate()["scaled"] > 0


def test_an_untrained_module_that_a_review_only_names_stays_on_the_host():
    judge = nn.Linear(4, 1)

    def review(model, batch, ctx):
        judge(batch[0].cpu())
        return classify(model, batch, ctx)

    assert classifier("2 steps", review=review, compute=Compute()).fit(progress=False).step == 2


def test_it_follows_the_model_back_to_the_cpu():
    trainer, criterion = trainer_with(ModuleReview)
    trainer.fit(progress=False)
    trainer.until, trainer.compute = "8 steps", Compute("cpu", deterministic=True)
    assert trainer.fit(progress=False).step == 8
    assert criterion.scale.is_cpu
