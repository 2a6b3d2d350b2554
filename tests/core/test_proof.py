"""A start is the same run, goes on as not exact, or is refused."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import onward
from onward import Compute, Objective, OnwardWarning, Review, Trainer, UsageError, Validate
from onward.tools.status import statuses
from tests.support import CPU, Notes, assert_same_weights, folder_content, processes, walker
from tests.support.restarts import attempt, checks, crash, pause

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Net(nn.Module):
    def __init__(self, scale=1.0, inner=nn.ReLU, detach=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), inner(), nn.Dropout(0.2))
        self.head, self.scale, self.detach = nn.Linear(8, 2), scale, detach

    def forward(self, x):
        features = self.body(x)
        return self.scale * self.head(features.detach() if self.detach else features)


class Rows(torch.utils.data.Dataset):
    """It keeps nothing in memory that a fingerprint could see."""

    def __init__(self, transform=lambda x: x, label=lambda y: y):
        self.transform, self.label = transform, label

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(X[index]), self.label(Y[index])


def job(until="30 steps", *, net=Net, loss=F.cross_entropy, rows=Rows, data=None, schedule=None, extra=False, **more):
    torch.manual_seed(0)
    model = net()
    optimizer = more.pop("optimizer", lambda model: torch.optim.Adam(model.parameters(), 0.01))(model)

    def review(model, batch, ctx):
        logits = model(batch[0])
        return Review(loss(logits, batch[1]), scalars={"mean": logits.mean()} if extra else None, output=logits)

    objective = Objective(review, optimizer, schedule=schedule or (lambda clock: 1.0))
    data = DataLoader(rows(), 8, shuffle=True) if data is None else data
    options = {"save_every": "10 steps", "log_every": 4, "seed": 0, "compute": CPU} | more
    return Trainer(model, objective, data, until=until, **options)


STOPS = {
    "a pause": lambda make, run_dir: pause(make, run_dir, 13),
    "a crash": lambda make, run_dir: crash(make(), run_dir, 13),
    "the end": lambda make, run_dir: make().fit(run_dir, progress=False),
}
EDITS = {
    "an activation": {"net": lambda: Net(inner=nn.Tanh)},
    "a constant in forward": {"net": lambda: Net(scale=1.01)},
    "the loss": {"loss": lambda logits, y: F.cross_entropy(logits, y, label_smoothing=0.01)},
    "the reduction": {"loss": lambda logits, y: F.cross_entropy(logits, y, reduction="sum")},
    "a transform": {"rows": lambda: Rows(transform=lambda x: x / 2)},
    "the labels": {"rows": lambda: Rows(label=lambda y: 1 - y)},
}


def altered(change):
    def build():
        change(net := Net())
        return net

    return {"net": build}


class Descent(torch.optim.Optimizer):
    """It keeps its count where no state_dict looks."""

    def __init__(self, parameters, rule=torch.sign):
        super().__init__(parameters, {"lr": 0.01})
        self.rule, self.count = rule, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            weight -= self.rule(weight.grad) * 0.1 / self.count


def decaying(name):
    def build(model):
        named = dict(model.named_parameters())
        return torch.optim.AdamW([{"params": [named.pop(name)], "weight_decay": 0.5}, {"params": list(named.values())}])

    return build


class Clamps(onward.Hook):
    def __init__(self, most):
        self.most = most

    def after_step(self, trainer):
        trainer.model.head.weight.data.clamp_(-self.most, self.most)


class Teaches(onward.Hook):
    def __init__(self, momentum):
        self.momentum, self.teacher = momentum, nn.Linear(8, 2).requires_grad_(False)

    def after_step(self, trainer):
        self.teacher.weight.lerp_(trainer.model.head.weight.detach(), self.momentum)


STAGES = {
    "a frozen layer": altered(lambda net: net.body[0].requires_grad_(False)),
    "a norm in eval mode": altered(lambda net: net.body[1].eval()),
}
EDITS |= {
    "a stopped gradient": {"net": lambda: Net(detach=True)},
    "a reversed gradient": altered(lambda net: net.body[0].weight.register_hook(torch.neg)),
    "a norm's momentum": altered(lambda net: setattr(net.body[1], "momentum", 0.11)),
    **STAGES,
}
# Weights that stand still do not show these.
EDITS_OF_TRAINING = {
    "a schedule's function": {"schedule": lambda clock: 0.5},
    "the order": {"data": DataLoader(Rows(), 8)},
}
REFUSED = [(stop, edit) for stop in STOPS for edit in EDITS]
REFUSED += [(stop, edit) for stop in ("a pause", "a crash") for edit in EDITS_OF_TRAINING]


def content(run_dir):
    return {name: file for name, file in folder_content(run_dir).items() if name != ".lock"}


@pytest.mark.parametrize(("stop", "edit"), REFUSED)
def test_an_edit_is_refused_and_leaves_the_folder_until_it_is_accepted(stop, edit, run_dir):
    STOPS[stop](job, run_dir)
    before, changed = content(run_dir), (EDITS | EDITS_OF_TRAINING)[edit]
    for until in ("30 steps",) if stop == "the end" and edit in STAGES else ("30 steps", "40 steps"):
        with pytest.raises(
            UsageError, match=r"(gave the .* and now gives|the same loss).*new folder, fork .*accept_changes"
        ):
            job(until, **changed).fit(run_dir, progress=False)
        assert content(run_dir) == before
    job(**changed).fit(run_dir, progress=False, accept_changes=True)
    assert checks(run_dir)[-1][1:] == ("skipped", "changes were accepted")
    assert job("35 steps", **changed).fit(run_dir, progress=False).inexact == []
    assert checks(run_dir)[-1] == (30, "verified", "weights")


@pytest.mark.parametrize("second", STAGES.values(), ids=STAGES)
def test_a_script_that_trains_in_stages_may_be_run_again(second, run_dir):
    for _ in range(2):
        steps = [job("10 steps").fit(run_dir, progress=False).step, job(**second).fit(run_dir, progress=False).step]
    assert steps == [30, 30] and checks(run_dir) == []


EDITS_OF_THE_UPDATE = {
    "an optimizer's rule": (
        lambda edited: {"optimizer": lambda model: Descent(model.parameters(), torch.tanh if edited else torch.sign)},
        "what its update does to the model",
    ),
    "the weights that decay": (
        lambda edited: {"optimizer": decaying("body.1.bias" if edited else "body.1.weight")},
        "the gradients of group 0",
    ),
    "a hook's bound": (lambda edited: {"hooks": [Clamps(0.19 if edited else 0.2)]}, "what its hooks do to the model"),
    "a teacher's momentum": (lambda edited: {"hooks": [Teaches(0.2 if edited else 0.1)]}, "hooks do to hooks.teaches"),
}


@pytest.mark.parametrize(("options", "named"), EDITS_OF_THE_UPDATE.values(), ids=EDITS_OF_THE_UPDATE)
@pytest.mark.parametrize("stop", ["a pause", "a crash"])
def test_an_edit_that_acts_after_the_gradients_is_refused_and_the_same_code_is_verified(stop, options, named, tmp_path):
    STOPS[stop](lambda: job(**options(False)), run_dir := tmp_path / "run")
    before = content(run_dir)
    with pytest.raises(UsageError, match=f"gives the same loss as before, but differs in .*{named}"):
        job(**options(True)).fit(run_dir, progress=False)
    assert content(run_dir) == before
    for folder in (run_dir, tmp_path / "unbroken"):
        job(**options(False)).fit(folder, progress=False)
    assert checks(run_dir)[0][1:] == ("verified", "step")
    assert_same_weights(*(onward.load_weights(folder, "last") for folder in (run_dir, tmp_path / "unbroken")))


def test_a_pause_calls_no_hook_after_its_trial_step_that_only_watches(run_dir):
    class Watches(onward.Hook):
        def after_step(self, trainer):
            seen.append(trainer.step)

    seen = Notes()
    pause(lambda: job(hooks=[Watches()]), run_dir, 13)
    assert seen == list(range(1, 14))


def test_a_review_that_normalises_its_weights_in_training_ends_with_those_that_were_saved(run_dir):
    class Normalised(Net):
        def forward(self, x):
            if self.training:
                self.head.weight.data.mul_(0.9)
            return super().forward(x)

    for _ in range(2):
        (trainer := job("5 steps", net=Normalised)).fit(run_dir, progress=False)
        assert_same_weights(trainer.model.state_dict(), onward.load_weights(run_dir, "last"))


class Renamed(Net):
    pass


class WithId(Rows):
    def __getitem__(self, index):
        return *super().__getitem__(index), time.time()


HARMLESS = {"nothing": {}, "a rename": {"net": Renamed}, "a logged value": {"extra": True}, "a field": {"rows": WithId}}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.parametrize("stop", STOPS)
def test_an_edit_that_changes_no_number_is_verified(stop, edit, run_dir, tmp_path):
    STOPS[stop](job, run_dir)
    result = job("40 steps", **edit).fit(run_dir, progress=False)
    job("40 steps").fit(tmp_path / "unbroken", progress=False)
    assert_same_weights(*(onward.load_weights(folder, "last") for folder in (run_dir, tmp_path / "unbroken")))
    assert checks(run_dir)[0][1:] == ("verified", "weights" if stop == "the end" else "step")
    assert (result.inexact, statuses([str(run_dir)])[0].verified) == ([], 1)


def test_a_module_that_has_become_a_function_is_no_change(run_dir):
    class Function(nn.Identity):
        forward = staticmethod(F.relu)

    pause(job, run_dir, 13)
    job(net=lambda: Net(inner=Function)).fit(run_dir, progress=False)
    assert checks(run_dir) == [(13, "verified", "step")]


def unseeded(x):
    return x + torch.tensor(np.random.default_rng().normal(size=4), dtype=torch.float32)


class ByTheClock(IterableDataset):
    def __iter__(self):
        return ((X[index], Y[index]) for index in np.random.default_rng(time.time_ns()).permutation(40))


UNREPEATABLE = {
    "an augmentation": lambda: {"rows": lambda: Rows(unseeded)},
    "a shuffle": lambda: {"data": DataLoader(ByTheClock(), 8)},
    "a generator": lambda: {"data": ((unseeded(X[:8]), Y[:8]) for _ in range(99))},
    "noise in the update": lambda: {
        "optimizer": lambda model: Descent(model.parameters(), lambda g: g * unseeded(0)[0])
    },
    "noise in the loss": lambda: {"loss": lambda logits, y: F.cross_entropy(unseeded(logits[:, [0, 1, 0, 1]]), y)},
}


@pytest.mark.parametrize("options", UNREPEATABLE.values(), ids=UNREPEATABLE)
@pytest.mark.parametrize("stop", ["a pause", "a crash"])
def test_what_does_not_repeat_itself_goes_on_as_not_exact(stop, options, run_dir):
    STOPS[stop](lambda: job(**options()), run_dir)
    with pytest.warns(OnwardWarning, match="not exact"):
        result = job(**options()).fit(run_dir, progress=False)
    (row,) = statuses([str(run_dir)])
    assert (result.step, row.verified, row.inexact) == (30, 0, result.inexact) and result.inexact


def test_a_finished_run_that_does_not_repeat_itself_gives_its_result(run_dir):
    results = [job(rows=lambda: Rows(unseeded)).fit(run_dir, progress=False) for _ in range(2)]
    assert results[0] == results[1]


def test_where_the_numbers_cannot_tell_the_structure_does(run_dir):
    pause(lambda: job(rows=lambda: Rows(unseeded)), run_dir, 13)
    with pytest.raises(UsageError, match=r"had Linear, BatchNorm1d, ReLU, Dropout at 'body\.\*', and now has .*Tanh"):
        job(rows=lambda: Rows(unseeded), net=lambda: Net(inner=nn.Tanh)).fit(run_dir)


def test_rounding_goes_on_as_not_exact(run_dir):
    pause(job, run_dir, 13)
    with pytest.warns(OnwardWarning, match="step 14 differs by rounding"):
        assert job(net=lambda: Net(scale=1 + 3e-7)).fit(run_dir, progress=False).step == 30


def test_another_thread_count_is_never_refused_and_hides_no_edit(run_dir, tmp_path):
    def wide(**options):
        body = nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 700), nn.Dropout(), nn.Linear(700, 2))
        return job("15 steps", net=lambda: body, **options)

    pause(wide, run_dir, 13)
    torch.set_num_threads(3)
    try:
        with pytest.raises(UsageError, match="gave the loss"):
            wide(**EDITS["the reduction"]).fit(run_dir)
        assert wide().fit(run_dir, progress=False).step == 15
    finally:
        torch.set_num_threads(1)


@pytest.mark.gpu
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_another_device_is_never_refused(stop, devices, run_dir):
    STOPS[stop](lambda: job(compute=Compute(devices[0])), run_dir)
    with pytest.warns() if stop != "the end" else nullcontext():  # its dropout draws other numbers
        assert job("40 steps", compute=Compute(devices[1])).fit(run_dir, progress=False).step == 40


def test_a_pause_leaves_the_model_and_the_log_as_they_were_saved(run_dir):
    class Noisy(onward.Hook):
        def before_step(self, trainer):
            trainer.event("begins")

    def two(model, weights):
        objective = job(net=lambda: model).objective
        return {name: Objective(objective.review, torch.optim.SGD(each, 0.1)) for name, each in weights.items()}

    for several in (False, True):
        trainer, folder = job(hooks=[Noisy()]), run_dir / str(several)
        if several:
            trainer.objective = two(
                trainer.model, {name: part.parameters() for name, part in trainer.model.named_children()}
            )
        pause(lambda: trainer, folder, 13)  # noqa: B023
        assert_same_weights(trainer.model.state_dict(), onward.load_weights(folder, "last"))
        assert json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 12
        assert json.loads((folder / "witnesses.jsonl").read_text().splitlines()[-1])["step"] == 13


def test_a_hook_that_shapes_the_model_as_it_starts_is_no_change_of_a_finished_run(run_dir):
    class Doubles(onward.Hook):
        def start(self, trainer):
            self._handle = trainer.model.head.register_forward_hook(lambda module, inputs, output: 2 * output)

        def close(self, trainer):
            self._handle.remove()

    results = [job(hooks=[Doubles()]).fit(run_dir, progress=False) for _ in range(2)]
    assert results[0] == results[1]


def in_memory(edit=lambda x, y: None, split_seed=0, rows=1000, **options):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    edit(x, y := (x[:, 0] > 0).long())
    train, val, test = random_split(TensorDataset(x, y), [0.8, 0.1, 0.1], torch.Generator().manual_seed(split_seed))
    sets = {"data": DataLoader(train, 8), "validate": Validate(DataLoader(val, 50)), "test": DataLoader(test, 50)}
    return job("2 steps", **sets | options)


OTHER_DATA = {
    "one label": ("train", lambda: in_memory(lambda x, y: y[501:502].neg_().add_(1))),
    "one value": ("train", lambda: in_memory(lambda x, y: x[501, 2:3].add_(1e-3))),
    "the split": ("train", lambda: in_memory(split_seed=1)),
    "the validation set": ("val", lambda: in_memory(validate=Validate(DataLoader(TensorDataset(X, Y), 50)))),
    "the test set": ("test", lambda: in_memory(test=DataLoader(TensorDataset(X, Y), 50))),
}


@pytest.mark.parametrize(("split", "make"), OTHER_DATA.values(), ids=OTHER_DATA)
def test_other_data_is_refused_wherever_it_differs(split, make, run_dir):
    in_memory().fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=f"the {split} data"):
        make().fit(run_dir)
    accepted = make().fit(run_dir, progress=False, accept_changes=True)
    assert make().fit(run_dir, progress=False) == accepted


def test_the_refusal_of_an_unseeded_split_names_the_seed_that_draws_it_again(run_dir):
    def make():
        train, _ = random_split(TensorDataset(X, Y), [32, 8])
        return walker(
            "4 steps", DataLoader(train, 8), review=lambda model, batch, ctx: Review(model.w * batch[0].sum())
        )

    torch.manual_seed(2**40)
    pause(make, run_dir, 2)
    torch.manual_seed(2**40 + 1)
    with pytest.raises(UsageError, match=rf"torch\.manual_seed\({2**40}\)"):
        make().fit(run_dir)
    torch.manual_seed(2**40)
    assert make().fit(run_dir, progress=False).inexact == []


def test_data_that_a_fit_has_shuffled_is_the_same_data_to_the_next(run_dir):
    class Shuffles(list):
        def set_epoch(self, epoch):
            self[:] = sorted(self, key=lambda batch: hash((epoch, batch.item())))

    trainer = walker("2 epochs", Shuffles(torch.arange(5.0).split(1)))
    trainer.fit(run_dir, progress=False)
    trainer.until = "3 epochs"
    assert trainer.fit(run_dir, progress=False).inexact == []


@pytest.mark.parametrize(
    ("first", "second", "refused"),
    [(0, 1, True), (0, 0, False), (0, 2**50, False), (2**50, 1, False), (2**30, 2**30 + 7, False)],
)
def test_torchs_seed_counts_where_the_script_has_set_it_both_times(first, second, refused, run_dir):
    torch.manual_seed(first)
    walker("2 steps").fit(run_dir, progress=False)
    torch.manual_seed(second)
    with pytest.raises(UsageError, match=r"seed was 0 and is now 1.*at random") if refused else nullcontext():
        walker("4 steps").fit(run_dir, progress=False)


def test_a_large_seed_counts_if_it_comes_with_other_arguments(run_dir, monkeypatch):
    torch.manual_seed(20_000_000)
    walker("2 steps").fit(run_dir, progress=False)
    monkeypatch.setattr(sys, "argv", ["train.py", "--seed", "30000000"])
    torch.manual_seed(30_000_000)
    with pytest.raises(UsageError, match="seed was 20000000"):
        walker("4 steps").fit(run_dir)


@pytest.mark.parametrize(
    ("arguments", "backbone", "head", "refused"),
    [("b", 2, 0, True), ("a", 2, 0, False), ("b", 2, 1, False), ("b", 1, 0, False)],
)
def test_other_frozen_weights_are_refused_unless_they_may_be_chance(
    arguments, backbone, head, refused, run_dir, monkeypatch
):
    def start(arguments, backbone, head):
        def build(net):
            for layer, seed in ((net.body[0].requires_grad_(False), backbone), (net.head, head)):
                nn.init.normal_(layer.weight, generator=torch.Generator().manual_seed(seed))

        monkeypatch.setattr(sys, "argv", ["train.py", arguments])
        return job("2 steps", seed=None, **altered(build)).fit(run_dir, progress=False)

    first = start("a", 1, 0)
    with pytest.raises(UsageError, match="other frozen weights") if refused else nullcontext():
        assert start(arguments, backbone, head) == first


@pytest.mark.parametrize(("size", "refused"), [(7, True), (8, False)])
def test_drop_last_is_a_change_where_it_drops_anything(size, refused, run_dir):
    pause(lambda: job(data=DataLoader(Rows(), size)), run_dir, 2)
    with pytest.raises(UsageError, match="differs in its drop_last") if refused else nullcontext():
        assert job(data=DataLoader(Rows(), size, drop_last=True)).fit(run_dir, progress=False).inexact == []


def test_another_start_is_refused_but_not_one_that_has_moved_trained_on_or_gone(tmp_path):
    for name, until in (("a", "2 steps"), ("b", "3 steps")):
        walker(until).fit(tmp_path / name, progress=False)

    def go_on(steps, start):
        return walker(f"{steps} steps").fit(tmp_path / "run", start_from=start, progress=False).step

    go_on(1, tmp_path / "a")
    for other in (tmp_path / "b", {"w": torch.tensor(5.0)}):
        with pytest.raises(UsageError, match=r"it began from .*a, and start_from now gives other weights"):
            go_on(2, other)
    moved = shutil.move(tmp_path / "a", tmp_path / "moved")
    assert (go_on(2, tmp_path / "a"), go_on(3, None), go_on(4, moved)) == (2, 3, 4)
    walker("9 steps").fit(moved, progress=False)
    assert go_on(5, moved) == 5
    with pytest.raises(UsageError, match="it began without start_from"):
        walker("9 steps").fit(tmp_path / "b", start_from=moved)


def test_another_parent_or_step_of_a_fork_is_refused(tmp_path):
    for name in "ab":
        walker("4 steps", keep="all", save_every=1).fit(tmp_path / name, progress=False)

    def fork(parent, step, folder="fork"):
        return walker("6 steps").fit(tmp_path / folder, fork_from=tmp_path / parent, fork_step=step, progress=False)

    fork("a", 2)
    for other in (("a", 3), ("b", 2), ("a", 2, "b")):
        with pytest.raises(UsageError, match=r"it is a fork of .* at step 2|it is no fork"):
            fork(*other)
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert [fork(*same).step for same in (("moved", 2), ("a", 2), ("moved", None))] == [6, 6, 6]


def test_a_second_fit_keeps_edited_weights_by_refusing_but_takes_stored_ones(run_dir):
    trainer = job("12 steps", validate=Validate([(X, 1 - Y)]))
    trainer.fit(run_dir, progress=False)
    trainer.model.load_state_dict(trainer.weights("best"))
    trainer.until = "14 steps"
    assert trainer.fit(run_dir, progress=False).step == 14
    nn.init.constant_(trainer.model.head.bias, 7)
    with pytest.raises(UsageError, match="the weights were edited"):
        trainer.fit(run_dir)
    assert trainer.model.head.bias.tolist() == [7, 7]


def test_a_hook_whose_state_would_be_lost_is_a_change(run_dir):
    class Counts(onward.Hook):
        def state_dict(self):
            return {"seen": 1}

        def load_state_dict(self, state):
            pass

    pause(lambda: job(hooks=[Counts()]), run_dir, 3)
    with pytest.raises(UsageError, match="it had a hook 'counts'"):
        job().fit(run_dir)


def test_a_run_without_witnesses_resumes_and_gains_them(run_dir):
    pause(job, run_dir, 13)
    (run_dir / "witnesses.jsonl").unlink()
    crash(job(), run_dir, 16)
    assert checks(run_dir) == []
    with pytest.raises(UsageError, match="step 14 gave"):
        job(**EDITS["the loss"]).fit(run_dir)


def on_several(run_dir, step, edit=None, shard=False):
    def make():
        size = int(os.environ["WORLD_SIZE"])
        return job(accumulate=6 // size, compute=Compute("cpu", shard=shard), **EDITS.get(edit, {}))

    try:
        attempt(make, run_dir, step, signal.SIGTERM)
    except SystemExit:
        pass
    except UsageError:
        os._exit(2)


@pytest.mark.parametrize("shard", [False, True])
def test_several_processes_prove_and_refuse_together(shard, run_dir, tmp_path):
    assert processes.run_ranks(3, on_several, run_dir, 13, None, shard) == [0] * 3
    assert processes.run_ranks(3, on_several, run_dir, None, "the loss", shard) == [2] * 3
    alone = shutil.copytree(run_dir, tmp_path / "alone")
    assert processes.run_ranks(3, on_several, run_dir, None, None, shard) == [0] * 3
    assert checks(run_dir) == [(13, "verified", "step")]
    with pytest.warns(OnwardWarning, match="processes was 3 and is now 1"):
        assert job(accumulate=6).fit(alone, progress=False).step == 30


class Doubles(onward.Hook):
    def before_step(self, trainer):
        if trainer.step >= 3 and not trainer.model.head._forward_hooks:
            trainer.model.head.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize("until", ["30 steps", "35 steps"])
def test_a_finished_run_whose_hook_sets_up_the_model_between_steps_is_the_same_run(until, run_dir, tmp_path):
    job(hooks=[Doubles()]).fit(run_dir, progress=False)
    for folder in (run_dir, tmp_path / "unbroken"):
        assert job(until, hooks=[Doubles()]).fit(folder, progress=False).inexact == []
    assert_same_weights(*(onward.load_weights(folder, "last") for folder in (run_dir, tmp_path / "unbroken")))


def test_a_hook_does_not_hide_another_loss_from_a_finished_run(run_dir):
    job(hooks=[Clamps(1)]).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match="gave the loss"):
        job(hooks=[Clamps(1)], **EDITS["the loss"]).fit(run_dir)


@pytest.mark.parametrize(("hooks", "found"), [([], [(30, "verified", "weights")]), ([Clamps(1)], [])])
def test_a_finished_run_whose_hooks_may_have_been_edited_is_not_called_verified(hooks, found, run_dir, monkeypatch):
    job(hooks=hooks).fit(run_dir, progress=False)
    monkeypatch.setattr("onward.core.start.is_edited", lambda before: True)
    assert job("32 steps", hooks=hooks).fit(run_dir, progress=False).step == 32
    assert checks(run_dir) == found


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_the_proof_does_not_move_a_teacher_that_the_review_updates(kind, run_dir):
    class Taught(Net):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Parameter(torch.zeros(()), False) if kind == "parameter" else nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.teacher.data.add_(1)
            return super().forward(x)

    for steps in (5, 5, 9):
        (trainer := job(f"{steps} steps", net=Taught)).fit(run_dir, progress=False)
        assert trainer.model.teacher == steps
