"""Frozen parameters, and the train and eval modes of the model and the review."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import (
    Review,
    Validate,
)
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    assert_same_weights,
    classifier,
    classify,
    network,
)
from tests.support.crashing import At


def test_each_submodule_keeps_its_mode():
    trainer = classifier()
    trainer.model[1].eval()
    trainer.fit()
    assert [module.training for module in trainer.model] == [True, False, True, True, True]
    assert trainer.model[1].num_batches_tracked == 0
    arrived_in_eval = classifier(model=network().eval())
    arrived_in_eval.fit()
    assert arrived_in_eval.model[1].num_batches_tracked == 15


def distillation(teacher, **options):
    """A student in `network`'s form, and a teacher that is in no optimizer."""

    def review(model, batch, ctx):
        with torch.no_grad():
            target = model["teacher"](batch[0])
        return Review((model["student"](batch[0]) - target).square().mean())

    model = nn.ModuleDict({"student": network(), "teacher": teacher})
    trainer = classifier("2 epochs", model=model, review=review, **options)
    trainer.objective.optimizer = torch.optim.Adam(model["student"].parameters())
    return trainer


def other_teacher():
    torch.manual_seed(1)
    return nn.Sequential(nn.Dropout(), nn.Linear(4, 2))


def modes_of(model):
    return {name: {module.training for module in part.modules()} for name, part in model.items()}


def test_of_a_model_in_eval_mode_only_what_is_trained_is_switched():
    trainer = distillation(other_teacher())
    trainer.model.eval()
    trainer.fit()
    assert modes_of(trainer.model) == {"student": {True}, "teacher": {False}}
    probe = nn.Sequential(network().requires_grad_(False), nn.Dropout(), nn.Linear(2, 2)).eval()
    classifier("1 step", model=probe).fit()
    assert (probe[0][1].num_batches_tracked, probe[1].training) == (0, True)


def test_a_model_in_eval_mode_beside_its_reference_stays_so():
    trainer = distillation(network(), log_every=1)
    trainer.model.eval()
    assert trainer.fit().history[0]["loss"] == 0


@pytest.mark.parametrize(("width", "switched"), [(2, False), (3, True)], ids=["a reference", "a wider teacher"])
def test_a_model_in_eval_mode_stays_so_only_beside_a_twin_that_the_review_holds(width, switched):
    model, other = (nn.Sequential(nn.Linear(4, size), nn.Dropout(), nn.Linear(size, 2)).eval() for size in (2, width))

    def review(model, batch, ctx):
        return Review((model(batch[0]) - other(batch[0])).square().mean())

    classifier("1 step", model=model, review=review).fit(progress=False)
    assert (model[1].training, other.training) == (switched, False)


@pytest.mark.parametrize("event", ["before_step", "after_batch", "before_update", "after_step", "after_validation"])
@pytest.mark.parametrize(
    "look",
    [lambda model: model.eval(), lambda model: model["student"].eval(), lambda model: model.eval().train()],
    ids=["eval", "eval of a part", "eval and train"],
)
def test_a_hook_that_looks_at_the_model_does_not_change_training(event, look):
    def act(self, trainer, *arguments):
        if arguments[-1:] != ("val",):
            look(trainer.model)

    plain = distillation(other_teacher().eval())
    watched = distillation(other_teacher().eval(), hooks=[type("Sample", (onward.Hook,), {event: act})()])
    assert watched.fit().history == plain.fit().history


def test_a_hooks_start_may_put_the_whole_model_in_eval_mode():
    class Rest(onward.Hook):
        def start(self, trainer):
            trainer.model.eval()

    trainer = classifier(hooks=[Rest()])
    trainer.fit()
    assert trainer.model[1].num_batches_tracked == 0


def test_thawing_and_modes_last_over_a_restart(tmp_path):
    def make():
        model = network()
        model[0].requires_grad_(False)
        hooks = [At(model[0].requires_grad_, 3), At(model[1].eval, 6), At(lambda: model[0].requires_grad_(False), 11)]
        return classifier(model=model, hooks=hooks)

    assert_resumes_exactly(make, tmp_path, [2, 4, 7, 8, 12])


def test_what_the_script_freezes_between_two_starts_is_not_overruled(tmp_path):
    classifier("2 steps").fit(tmp_path, progress=False)
    second = classifier("4 steps")
    second.model[0].requires_grad_(False)
    second.fit(tmp_path, progress=False)
    assert torch.equal(second.model[0].weight, onward.load_weights(tmp_path, 2)["0.weight"])


def test_a_review_that_is_a_module_is_evaluated_in_eval_mode():
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        def forward(self, model, batch, ctx):
            assert self.training == ctx.training
            return Review(self.norm(model(batch[0])).square().mean())

    review = Loss()
    classifier(review=review, test=DataLoader(Noisy(), 8)).fit(progress=False)
    assert review.norm.num_batches_tracked == 15


class Adapted(nn.Linear):
    """Merges its adapter into the weight in eval mode, as LoRA's layers do."""

    def __init__(self):
        super().__init__(4, 2)
        self.adapter, self.merged = nn.Parameter(torch.zeros(2, 4)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def test_a_layer_that_merges_in_eval_mode_trains_under_a_resting_root_and_predicts_as_it_scored():
    def make(resting):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Identity()).train(not resting).append(Adapted())
        return classifier(model=model, validate=Validate([batch]))

    batch = (Noisy().x, Noisy().y)
    usual, trainer = make(False), make(True)
    usual.fit(progress=False)
    best = trainer.fit(progress=False).best
    assert_same_weights(trainer.model.state_dict(), usual.model.state_dict())
    trainer.model.eval()
    logits = trainer.predict([batch], checkpoint="best").outputs
    assert classify(lambda _: logits, batch, None).loss.item() == pytest.approx(best.score)


def test_a_review_may_hold_an_exported_teacher():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = torch.export.export(nn.Linear(4, 2), (torch.ones(8, 4),)).module()

        def forward(self, model, batch, ctx):
            return Review((model(batch[0]) - self.teacher(batch[0])).square().mean())

    assert classifier("1 epoch", review=Distil(), validate=Validate(DataLoader(Noisy(), 8))).fit(progress=False).best
