"""Resuming, changed settings, warm starts, and leaving the user's things alone."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import EMA, Compute, Objective, Review, StoreError, Trainer, UsageError, Validate, load_weights
from tests.support import (
    CPU,
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    classifier,
    column,
    fit_with_crashes,
    folder_content,
    network,
    walker,
)

ONE = [torch.ones(1)]


def test_a_crash_before_any_step_changes_nothing(tmp_path):
    assert_resumes_exactly(lambda: classifier(accumulate=2, test=DataLoader(Noisy(), 8)), tmp_path, range(9))


def test_a_script_without_a_seed_resumes_exactly(tmp_path):
    def make(seed, until):
        trainer = classifier(until, seed=None)
        torch.manual_seed(seed)
        trainer.model[0].reset_parameters()
        return trainer

    make(1, "3 epochs").fit(tmp_path / "unbroken")
    make(1, "4 steps").fit(tmp_path / "broken")
    make(2, "3 epochs").fit(tmp_path / "broken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_hooks_that_draw_random_numbers_resume_exactly(tmp_path):
    class Jitter(onward.Hook):
        def shake(self, trainer, *_):
            trainer.model[0].bias.data += torch.rand(()) + random.random() + np.random.rand()

        before_step = after_step = after_validation = before_update = shake

    assert_resumes_exactly(lambda: classifier(hooks=[Jitter()]), tmp_path, [3, 5, 11])


def test_looking_changes_nothing():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.seen = 0

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

        def forward(self, x):
            self.calls += 1
            self.seen += 1
            return x + torch.rand(()) * self.calls

    def weights(**options):
        trainer = classifier(model=network().append(Counting()), **options)
        trainer.fit()
        return trainer.model.state_dict()

    watched = weights(validate=Validate(DataLoader(Noisy(), 9, True), every="1 step"), log_every=1, save_every="1 step")
    assert_same_weights(watched, weights(validate=None, log_every=50))


def test_the_callers_generators_are_left_as_they_were():
    trainer = classifier()
    draws = []
    for call in (lambda: None, trainer.fit, trainer.evaluate):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        call()
        draws.append((torch.rand(()).item(), np.random.rand(), random.random(), torch.initial_seed()))
    assert len(set(draws)) == 1


def test_the_three_generators_are_not_correlated_and_no_step_repeats_another():
    draws = []

    def review(model, batch, ctx):
        draws.extend([int(torch.randint(2**24, ())), np.random.randint(2**24), random.getrandbits(24)])
        return Review(model.w + 0)

    walker("20 epochs", review=review).fit()
    assert len(set(draws)) == 120


def test_each_submodule_keeps_its_mode():
    trainer = classifier()
    trainer.model[1].eval()
    trainer.fit()
    assert [module.training for module in trainer.model] == [True, False, True, True, True]
    assert trainer.model[1].num_batches_tracked == 0
    arrived_in_eval = classifier(model=network().eval())
    arrived_in_eval.fit()
    assert arrived_in_eval.model[1].num_batches_tracked == 15


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("validate", [None, Validate(DataLoader(Noisy(), 8))])
def test_lazy_modules(validate, tmp_path):
    def make():
        return classifier(
            model=nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)), validate=validate
        )

    assert_resumes_exactly(make, tmp_path, [0, 3])


def test_a_compiled_model_or_child_saves_plain_keys_and_resumes_either_way(tmp_path):
    def child_compiled():
        model = network()
        model[0] = torch.compile(model[0], backend="eager")
        return model

    models = iter([network(), torch.compile(network(), backend="eager"), network(), child_compiled()])
    assert_resumes_exactly(lambda: classifier(model=next(models), hooks=[EMA(), onward.Prune(0.5)]), tmp_path, [3, 7])
    assert load_weights(tmp_path / "broken", average=True).keys() == network().state_dict().keys()


def test_channels_last_weights_under_a_fused_optimizer(tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        objective = Objective(lambda m, x, _: Review(m(x).square().mean()), optimizer)
        return Trainer(model, objective, [torch.randn(2, 3, 4, 4)], until="4 steps", compute=CPU)

    assert_resumes_exactly(make, tmp_path, [2])


def test_user_state_comes_back_as_it_was(run_dir):
    state = {
        "numbers": [1, 2**70, 0.1, -0.0, float("inf"), True, None, 1j, np.float32(0.1), np.int8(3), np.bool_(True)],
        "text": ("né\ud800", b"\0\xff", Path("a/b"), torch.float16, torch.device("cpu"), torch.Size([2])),
        "containers": [
            {1: {"a"}, (1, 2): frozenset()},
            OrderedDict(a=1),
            Counter("aab"),
            deque([1], 3),
            defaultdict(list),
        ],
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), random.Random(0).getstate()],
        "tensors": [torch.eye(2, dtype=torch.bfloat16).T, torch.tensor([1j], dtype=torch.complex128), torch.ones(0)],
        "views": [torch.arange(4)[1:], torch.ones(1).expand(3), torch.Generator().get_state()[:9]],
        "dict": {"tensor": "looks like the format", "__metadata__": torch.ones(1)},
    }

    class Holder(onward.Hook):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            loaded.append(state)

    loaded = []
    fit_with_crashes(lambda: walker("2 steps", hooks=[Holder()]), run_dir, [1])
    assert repr(loaded) == repr([state])


def test_a_checkpoint_holds_no_pickle_and_other_tools_read_its_weights(run_dir):
    classifier("2 steps").fit(run_dir)
    folder = run_dir / "checkpoints" / "step-00000002"
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    for path in (run_dir, folder, folder / "model.safetensors"):
        assert_same_weights(load_weights(path), load_file(folder / "model.safetensors"))
    with pytest.raises(StoreError, match="no checkpoint of step 1; the steps kept are: 0, 2"):
        load_weights(run_dir, 1)
    with pytest.raises(StoreError, match="no such folder"):
        load_weights(run_dir / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, r"optimizer\.lr was 0\.01 and is now 0\.02"),
        ({"accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"objective": {"clip": 1}}, "clip was None and is now 1"),
        ({"objective": {"schedule": onward.Cosine(final=0.5)}}, "schedule was None and is now 'Cosine"),
        ({"data": DataLoader(Noisy(), 4)}, "batch_size was 8 and is now 4"),
        ({"hooks": [EMA(0.5)]}, r"ema\.decay was None and is now 0\.5"),
        ({"validate": Validate(DataLoader(Noisy(12), 5), monitor="accuracy")}, "monitor was 'loss'"),
        ({"compute": Compute("cpu", "bf16")}, "precision was None"),
        ({"recover": "rollback"}, "recover was None"),
    ],
)
def test_a_changed_setting_is_refused_with_both_values_until_it_is_accepted(change, message, run_dir):
    classifier("7 steps").fit(run_dir)
    before = folder_content(run_dir)
    with pytest.raises(UsageError, match=message):
        classifier(**change).fit(run_dir)
    assert folder_content(run_dir) == before
    classifier("2 epochs", **change).fit(run_dir, accept_changes=True)
    assert classifier(**change).fit(run_dir).epoch == 3


def test_an_accepted_rate_is_applied_even_after_a_crash(run_dir):
    walker("2 steps").fit(run_dir)

    class Fail(onward.Hook):
        def before_step(self, trainer):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        walker("4 steps", lr=0.5, hooks=[Fail()]).fit(run_dir, accept_changes=True)
    assert column(walker("4 steps", lr=0.5).fit(run_dir), "lr") == [1, 1, 0.5, 0.5]


def test_a_config_may_change_its_limit_and_nothing_else(run_dir):
    walker("2 epochs").fit(run_dir, config={"epochs": 2, "depth": 2, "workers": 0})
    assert walker("3 epochs").fit(run_dir, config={"epochs": 3, "depth": 2, "workers": 4}).epoch == 3
    with pytest.raises(UsageError, match="depth was 2 and is now 4"):
        walker("4 epochs").fit(run_dir, config={"epochs": 4, "depth": 4, "workers": 4})


def test_another_model_is_refused(run_dir):
    classifier("1 step").fit(run_dir)
    model = network()
    model[4] = nn.Linear(8, 3)
    with pytest.raises(UsageError, match=r"4\.weight is \(2, 8\) there and \(3, 8\) in the model"):
        classifier(model=model).fit(run_dir)


def test_a_warm_start_applies_to_a_fresh_run_only(run_dir):
    for until, start in (("2 steps", 10.0), ("4 steps", 99.0)):
        trainer = walker(until)
        trainer.fit(run_dir, start_from={"w": torch.tensor(start)})
    assert (load_weights(run_dir, 0)["w"], trainer.model.w) == (10, 6)


def test_a_warm_start_from_another_run_brings_its_averages(tmp_path):
    walker("4 steps", hooks=[EMA(0.5)], validate=Validate([-ONE[0]])).fit(tmp_path / "source")
    for number, (start, live, average) in enumerate([("", -3, -2.25), ("checkpoints/step-00000004", -5, -4.0625)]):
        result = walker("1 step", hooks=[EMA(0.5)], test=ONE).fit(
            tmp_path / str(number), start_from=tmp_path / "source" / start
        )
        assert (result.step, result.test) == (1, {"loss": live, "ema/loss": average})


def test_deterministic_kernels_are_set_for_the_run_alone():
    seen = []

    def review(model, batch, ctx):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return Review(model.w + 0)

    walker("1 step", review=review, compute=Compute("cpu", deterministic=True)).fit()
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ([True], False)


def test_bf16_serves_fresh_weights_in_training_and_evaluation():
    seen = []

    def review(model, batch, ctx):
        output = model(batch)
        seen.append((output.dtype, output.item()))
        return Review(output.float().sum())

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    objective, data = Objective(review, torch.optim.SGD(model.parameters(), 1)), [torch.ones(1, 1)]
    Trainer(model, objective, data, until="2 steps", test=data, compute=Compute("cpu", "bf16")).fit()
    assert seen == [(torch.bfloat16, value) for value in (0, -1, -2)]


def test_a_setting_that_equals_the_limit_by_chance_is_not_taken_for_it(run_dir):
    walker("2 epochs").fit(run_dir, config={"epochs": 2, "depth": 2})
    with pytest.raises(UsageError, match="settings: depth was 2 and is now 4\\. "):
        walker("4 epochs").fit(run_dir, config={"epochs": 4, "depth": 4})


def test_a_finished_run_takes_a_test_that_it_did_not_have(run_dir):
    walker("2 steps").fit(run_dir)
    assert walker("2 steps", test=ONE).fit(run_dir).test == {"loss": -2}


def test_pruning_that_is_added_later_is_not_beaten_by_a_dense_best(run_dir):
    classifier("1 epoch").fit(run_dir)
    classifier(hooks=[onward.Prune(1, "1 epoch", "2 epochs")]).fit(run_dir, accept_changes=True)
    assert not load_weights(run_dir)["0.weight"].any()


def test_an_inherited_average_waits_for_its_start(tmp_path):
    walker("2 epochs", hooks=[onward.SWA()]).fit(tmp_path / "source")
    result = walker("3 epochs", hooks=[onward.SWA("2 epochs")], validate=Validate(ONE)).fit(
        start_from=tmp_path / "source"
    )
    assert column(result, "step", "val/swa") == [4, 6]


def test_a_hook_may_write_into_the_folder_of_a_new_run(run_dir):
    class Samples(onward.Hook):
        def start(self, trainer):
            (run_dir / "samples").mkdir(parents=True)

    assert walker("1 step", hooks=[Samples()]).fit(run_dir).step == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: walker("1 step", review=onward.MultiClass), "is a class"),
        (lambda: walker("1 step", review=lambda model, batch: None), r"function of \(model, batch, ctx\)"),
        (lambda: walker("1 step", objective={"schedule": onward.Cosine}), "a schedule is a function"),
        (lambda: walker("1 step", objective={"weights": [1, 2]}), "weights must be a dict"),
        (lambda: walker("1 step").fit(writers=onward.Writer()), "writers as a list"),
        (
            lambda: walker("1 step", hooks=[type("Mine", (onward.Hook,), {"after_epoch": print})()]),
            "'after_epoch' is not",
        ),
        (lambda: walker("9 steps", review=lambda m, *_: Review(m.w + 0, carry=object())).fit(), "'carry/state' is of"),
    ],
)
def test_common_slips_are_named(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_after_a_finished_run_the_script_finds_its_hooks_and_annealed_values_as_the_first_time(run_dir):
    class Count(onward.Hook):
        def start(self, trainer):
            self.steps = []

        def after_step(self, trainer):
            self.steps.append(trainer.step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps += state["steps"]

    for _ in range(2):
        trainer = classifier("2 steps", hooks=[Count(), onward.Anneal("model.3.p", onward.Linear(final=0.5))])
        trainer.fit(run_dir)
        assert (trainer.hooks[0].steps, trainer.model[3].p) == ([1, 2], 0.1)


def test_a_buffer_that_grows(tmp_path):
    def review(model, batch, ctx):
        model.bank = torch.cat([model.bank, model.w.detach()[None]])
        return Review(model.w * model.bank.mean().cos() * batch[0])

    def make():
        trainer = walker("6 steps", review=review, validate=Validate([-ONE[0]]), test=ONE, hooks=[onward.BackOff(1)])
        trainer.model.register_buffer("bank", torch.zeros(0))
        return trainer

    assert_resumes_exactly(make, tmp_path, [3, 5])


def test_a_generator_that_is_under_way_is_not_replayed():
    trainer = walker("2 steps", (ONE[0] for _ in range(9)))
    trainer.fit()
    trainer.until = "4 steps"
    with pytest.raises(UsageError, match="an earlier fit has read from"):
        trainer.fit()


def test_a_fit_in_memory_after_one_in_a_folder_starts_from_the_model_as_it_stands(run_dir):
    trainer = walker("2 steps")
    for folder in (None, run_dir, None):
        trainer.fit(folder)
    assert trainer.model.w == -6


def test_settings_can_be_assigned():
    trainer = walker("4 steps")
    trainer.log_every, trainer.save_every, trainer.validate = 4, "1 step", Validate(ONE, every="4 steps")
    assert [line["split"] for line in trainer.fit().history] == ["val", "train"]
