"""Hooks that change the data or the model once and for all, at any step, and still resume exactly."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

import onward
from onward import OnwardWarning, Review, UsageError, Validate
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    assert_same_weights,
    classifier,
    classify,
    column,
    network,
    walker,
)
from tests.support.crashing import At, Curriculum

EVERY_STEP = range(1, 15)


def steered(loader, *hooks):
    """The rate follows the share of the epoch, which depends on the epoch's length."""
    return classifier("3 epochs", data=loader, hooks=hooks, objective={"schedule": onward.Linear()})


def test_new_weights_of_a_sampler_count_from_the_next_epoch(tmp_path):
    class Mining(At):
        def __init__(self, sampler):
            super().__init__(lambda: sampler.weights.copy_(torch.rand(40)), 2, 5, 8)
            self.sampler = sampler

        def state_dict(self):
            return {"weights": self.sampler.weights}

        def load_state_dict(self, state):
            self.sampler.weights = state["weights"]

    def make():
        sampler = WeightedRandomSampler(torch.ones(40), 40)
        return steered(DataLoader(Noisy(), 8, sampler=sampler), Mining(sampler))

    assert_resumes_exactly(make, tmp_path, EVERY_STEP)
    assert make().check().ok


class Pool(Noisy):
    size = 24

    def __len__(self):
        return self.size

    def grow(self):
        self.size += 8

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_grows_within_an_epoch(tmp_path, shuffle):
    def make():
        pool = Pool()
        return steered(DataLoader(pool, 8, shuffle=shuffle), At(pool.grow, 1, 5))

    assert_resumes_exactly(make, tmp_path, range(1, 12))
    assert make().fit(progress=False).step == 3 + 4 + 5


@pytest.mark.parametrize(("workers", "stops"), [(0, EVERY_STEP), (1, [2, 4, 5, 8])])
def test_a_samplers_own_state(tmp_path, workers, stops):
    def make():
        sampler = Curriculum()
        return steered(DataLoader(Noisy(), 8, sampler=sampler, num_workers=workers), At(sampler.harder, 2, 5, 7, 13))

    assert_resumes_exactly(make, tmp_path, stops)
    assert workers or make().check().ok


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


def test_another_split_by_sampler_is_pointed_out(tmp_path):
    def make(until, indices):
        return classifier(until, data=DataLoader(Noisy(), 8, sampler=SubsetRandomSampler(indices)))

    make("2 steps", range(32)).fit(tmp_path, progress=False)
    with pytest.warns(OnwardWarning, match="SubsetRandomSampler differs in its indices"):
        make("4 steps", range(8, 40)).fit(tmp_path, progress=False)


def test_weights_that_a_second_fit_in_the_folder_replaces_are_pointed_out(tmp_path):
    trainer = walker("1 step")
    for until in ("1 step", "2 steps"):
        trainer.until = until
        trainer.fit(tmp_path, progress=False)
    trainer.model.w.data.fill_(5)
    trainer.until = "3 steps"
    with pytest.warns(OnwardWarning, match="replaced by those of step 2"):
        trainer.fit(tmp_path, progress=False)
    assert trainer.model.w == -3


@pytest.mark.parametrize(
    "assign",
    [
        lambda trainer: setattr(trainer, "data", []),
        lambda trainer: setattr(trainer, "accumulate", 2),
        lambda trainer: setattr(trainer, "objective", None),
        lambda trainer: setattr(trainer.objectives[""], "clip", 1),
        lambda trainer: setattr(trainer.objectives[""], "review", classify),
    ],
)
def test_an_assignment_that_would_do_nothing_is_refused(assign):
    trainer = walker("2 steps", hooks=[At(lambda: assign(trainer), 1)])
    with pytest.raises(UsageError, match="cannot be replaced"):
        trainer.fit(progress=False)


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


def test_pruning_a_frozen_part_has_to_be_asked_for():
    def fit(**options):
        model = network()
        model[0].requires_grad_(False)
        return classifier(model=model, hooks=[onward.Prune(0.5, **options)]).fit(progress=False)

    with pytest.warns(OnwardWarning, match=r"not trained, such as those of 0\.weight"):
        fit()
    assert column(fit(parameters="*"), "sparsity")[-1] == 0.5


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


def seen(loader, run_dir, until, **options):
    """The samples that this start trains on."""
    samples = []

    def review(model, batch, ctx):
        samples.extend(batch.tolist())
        return Review(model.w * 1)

    walker(until, loader, review=review, seed=0).fit(run_dir, progress=False, **options)
    return samples


class Placed:
    """It goes on from a place that it is given, as torchdata's samplers do."""

    def __init__(self, size):
        self.size, self.given, self.next = size, 0, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.given, self.next = self.next, 0
        while self.given < self.size:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.next = state["given"]


@pytest.mark.parametrize(
    ("stop", "size", "batch_size", "rest"),
    [("1 epoch", 48, 8, range(48)), ("2 steps", 40, 4, [*range(16, 40), *range(40)])],
)
def test_a_samplers_place_is_not_loaded_among_other_batches(tmp_path, stop, size, batch_size, rest):
    seen(DataLoader(range(40), 8, sampler=Placed(40)), tmp_path, stop)
    loader = DataLoader(range(size), batch_size, sampler=Placed(size))
    with pytest.warns(OnwardWarning) as caught:
        assert seen(loader, tmp_path, "2 epochs", accept_changes=True) == list(rest)
    assert any("saved state is not loaded" in str(each.message) for each in caught)


def test_a_sampler_whose_state_cannot_be_stored_is_replayed(tmp_path):
    class Opaque(Placed):
        def state_dict(self):
            return {"generator": torch.Generator()}

    with pytest.warns(OnwardWarning, match="Opaque cannot be taken or stored"):
        parts = [seen(DataLoader(range(40), 8, sampler=Opaque(40)), tmp_path, end) for end in ("2 steps", "1 epoch")]
    assert parts[0] + parts[1] == list(range(40))


@pytest.mark.parametrize("indices", [range(8, 40), torch.arange(8, 40), Subset(range(40), range(8, 40))])
def test_a_subset_samplers_indices_may_come_in_any_container(tmp_path, indices):
    loader = DataLoader(range(40), 8, sampler=SubsetRandomSampler(indices))
    assert sorted(seen(loader, tmp_path, "2 steps") + seen(loader, tmp_path, "1 epoch")) == list(range(8, 40))


def test_what_the_user_sets_between_two_fits_holds(tmp_path):
    sampler = Curriculum()
    trainer = classifier("2 steps", data=DataLoader(Noisy(), 8, sampler=sampler))
    trainer.fit(progress=False)
    sampler.level, trainer.until = 30, "2 epochs"
    trainer.fit(progress=False)
    assert (sampler.level, sampler.epochs) == (30, 2)

    trainer = classifier("2 steps", hooks=[At(lambda: trainer.model[0].requires_grad_(False), 1)])
    trainer.fit(tmp_path, progress=False)
    trainer.model.requires_grad_(True)
    trainer.until = "3 steps"
    trainer.fit(tmp_path, progress=False)
    assert trainer.model[0].weight.requires_grad


def test_a_review_may_hold_an_exported_teacher():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = torch.export.export(nn.Linear(4, 2), (torch.ones(8, 4),)).module()

        def forward(self, model, batch, ctx):
            return Review((model(batch[0]) - self.teacher(batch[0])).square().mean())

    assert classifier("1 epoch", review=Distil(), validate=Validate(DataLoader(Noisy(), 8))).fit(progress=False).best
