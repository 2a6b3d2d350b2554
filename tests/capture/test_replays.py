"""Replayed steps have the bits of eager ones, whatever else the run does."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Objective, Review, Trainer, Validate
from onward.compute.torch_internals import OVERRIDES_STALE_STREAMS
from tests.support import (
    Crash,
    CrashAt,
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    classifier,
    classify,
    column,
    crashing,
    lines,
    network,
)
from tests.support.graphs import replayed_steps, standing_in


def replayed_like_eager(make, tmp_path):
    """Gives the number of replayed steps, once the run has proved to be the eager one."""
    make().fit(tmp_path / "graphs", progress=False)
    with standing_in():
        make().fit(tmp_path / "eager", progress=False)
    assert_same_run(tmp_path / "eager", tmp_path / "graphs")
    assert replayed_steps(tmp_path / "eager") == 0
    return replayed_steps(tmp_path / "graphs")


def log_of(tmp_path):
    return (tmp_path / "graphs" / "log.txt").read_text()


def test_it_gives_the_weights_of_a_hand_written_loop(capturing, run_dir):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()

    def loss(model, x):
        return (model(x) - x[:, :2]).square().mean()

    batches = [torch.randn(size, 4, dtype=torch.float64) for size in (5, 3) * 12]
    ours, theirs = model(), model()
    optimizer = torch.optim.SGD(theirs.parameters(), 1.0, momentum=0.9)
    for step in range(12):
        optimizer.param_groups[0]["lr"] = 2.0 ** -(3 + step % 3)  # exact in the float32 that the device holds
        optimizer.zero_grad()
        loss(theirs, torch.cat(batches[2 * step : 2 * step + 2])).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
    objective = Objective(
        lambda model, x, ctx: Review(loss(model, x)),
        torch.optim.SGD(ours.parameters(), 1.0, momentum=0.9),
        schedule=lambda clock: 2.0 ** -(3 + clock.step % 3),
        clip=0.5,
    )
    Trainer(ours, objective, batches, until="1 epoch", accumulate=2, log_every=4, compute=capturing()).fit(run_dir)
    torch.testing.assert_close(ours.cpu().state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
    assert [line["replayed"] for line in lines(run_dir, name="timings.jsonl") if "replayed" in line] == [0.5, 1, 1]
    assert "eagerly" not in (run_dir / "log.txt").read_text()


@pytest.mark.parametrize("methods", [*([each] for each in crashing.METHODS), crashing.METHODS], ids=" + ".join)
def test_each_method_and_all_of_them(methods, capturing, tmp_path):
    def make():
        trainer = crashing.composed(methods)
        trainer.compute = capturing(precision=trainer.compute.precision)
        trainer.until = "6 epochs"
        return trainer

    assert replayed_like_eager(make, tmp_path) >= 0.6 * lines(tmp_path / "graphs")[-1]["step"]
    assert "eagerly" not in log_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "tune"),
    [(name, False) for name in ("Adam", "SGD", "RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta", "ASGD")]
    + [("AdamW", True), ("SGD", True)],
)
def test_torchs_optimizers_follow_their_schedule_and_stay_as_they_were(name, tune, capturing, tmp_path):
    def make(compute=None):
        trainer = classifier("2 epochs", validate=None, compute=compute or capturing(tune=tune))
        optimizer = getattr(torch.optim, name)(trainer.model.parameters(), lr=0.01, weight_decay=0.1)
        trainer.objective = Objective(classify, optimizer, schedule=onward.Cosine(final=0.1))
        made.append(trainer)
        return trainer

    made = []
    assert replayed_like_eager(make, tmp_path) == 8
    assert "eagerly" not in log_of(tmp_path)
    group = made[0].objectives[""].optimizer.param_groups[0]
    assert (group["lr"], group.get("capturable", False)) == (0.01, False)
    make(capturing(capture=False)).fit(progress=False)
    torch.testing.assert_close(made[0].model[4].state_dict(), made[2].model[4].state_dict(), rtol=0, atol=2e-3)


class Tempered(nn.Linear):
    temperature = 2.0

    def forward(self, x):
        logits = super().forward(x) / self.temperature
        onward.log(self, "size", logits.abs())
        return logits


def test_annealed_values_and_loss_weights_reach_the_graph(capturing, tmp_path):
    def review(model, batch, ctx):
        logits = model(batch[0])
        return Review(losses={"fit": F.cross_entropy(logits, batch[1]), "size": logits.square().mean()})

    def make(compute=None):
        torch.manual_seed(0)
        hooks = [
            onward.Anneal("model.temperature", onward.Linear(final=0.25)),
            onward.Anneal("weights.size", onward.Piecewise({"0 steps": 0, "5 steps": 0, "20 steps": 1})),
        ]
        options = {"objective": {"weights": {"fit": 1, "size": 0.5}}, "compute": compute or capturing()}
        return classifier("4 epochs", model=Tempered(4, 2), review=review, hooks=hooks, validate=None, **options)

    assert replayed_like_eager(make, tmp_path) == 16  # with the term and without it, two steps to warm up
    plain = make(capturing(capture=False)).fit(progress=False)
    for name in ("loss", "weight/size", "size", "model.temperature"):
        assert [line[name] for line in lines(tmp_path / "graphs", "train")] == pytest.approx(column(plain, name), 1e-4)


def test_an_annealed_beta_leaves_only_the_update_eager(capturing, tmp_path):
    def make():
        return classifier("5 epochs", hooks=[onward.Anneal("optimizer.betas.0", onward.Linear())], compute=capturing())

    assert replayed_like_eager(make, tmp_path) == 23
    assert "the optimizer runs eagerly, not as a CUDA graph: optimizer.param_groups[0]['betas']" in log_of(tmp_path)


def poisoned(position):
    data = list(zip(Noisy(200).x.split(8), Noisy(200).y.split(8), strict=True))
    data[position][0].fill_(torch.nan)
    return data


@pytest.mark.parametrize(
    "options",
    [
        {"recover": "skip"},
        {"recover": onward.Rollback("6 steps", check="3 steps")},
        {"recover": "skip", "precision": "fp16"},
    ],
    ids=["skip", "rollback", "fp16"],
)
def test_a_bad_step_is_undone(options, capturing, tmp_path):
    def make():
        compute = capturing(precision=options.get("precision"))
        return classifier("1 epoch", data=poisoned(13), recover=options["recover"], compute=compute)

    assert replayed_like_eager(make, tmp_path) >= 21
    assert {line["event"] for line in lines(tmp_path / "graphs", "event")} & {"skip", "rollback"}


def test_hooks_may_change_what_a_graph_has_frozen(capturing, tmp_path):
    def make():
        def replace_weight():
            model[4].weight.data = model[4].weight.data * 0.5

        model = network()
        model[0].requires_grad_(False)
        acts = [model[0].requires_grad_, model[1].eval, lambda: setattr(model[3], "p", 0.5), replace_weight]
        hooks = [crashing.At(act, 35 * number) for number, act in enumerate(acts, 1)]
        hooks.append(onward.Reinitialise("4", every="160 steps"))
        return classifier("170 steps", model=model, hooks=hooks, validate=None, log_every=50, compute=capturing())

    assert replayed_like_eager(make, tmp_path) == 170 - 2 * 5
    assert "eagerly" not in log_of(tmp_path)


def test_what_a_hook_keeps_is_not_overwritten(capturing):
    class Keep(onward.Hook):
        def after_batch(self, trainer, batch, review, split):
            self.keep(batch[0], review.loss, review.output[0], review.scalars["accuracy"])

        def before_update(self, trainer, objective):
            self.keep(trainer.model[0].weight.grad)

        def after_step(self, trainer):
            self.keep(trainer.model[0].weight.grad)

        def keep(self, *tensors):
            kept.extend((each, each.clone()) for each in tensors)

    kept = []
    classifier("2 epochs", review=onward.MultiClass(), hooks=[Keep()], validate=None, compute=capturing()).fit()
    assert len(kept) == 60 and all(torch.equal(*pair) for pair in kept)


def test_snapshots_media_and_window_metrics(capturing, tmp_path):
    def review(model, batch, ctx):
        logits = model(batch[0])
        media = {"logits": onward.Histogram(logits)} | ({"text": f"{logits[0, 0].item()}"} if ctx.snapshot else {})
        scalars = {"first": onward.Last(logits[0, 0]), "constant": 3}
        return Review(F.cross_entropy(logits, batch[1]), media=media, scalars=scalars, output=logits[:, 0])

    def make():
        objective = {"metrics": {"median": lambda values: values.cpu().median()}}
        return classifier("4 epochs", review=review, objective=objective, log_every=5, compute=capturing())

    assert replayed_like_eager(make, tmp_path) == 20 - 4 - 1


@pytest.mark.parametrize("accumulate", [1, 3])
def test_counts_on_the_device_with_padding_and_an_empty_batch(accumulate, capturing, tmp_path):
    def make(compute=None):
        torch.manual_seed(0)
        data = [(torch.randn(4, 6, 4), torch.randint(3, (4, 6))) for _ in range(18)]
        for number, (_, targets) in enumerate(data):
            targets[:, number % 7 :] = -100
        task = onward.MultiClass(nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])), dim=-1)
        options = {"accumulate": accumulate, "validate": None, "compute": compute or capturing()}
        return classifier("1 epoch", data=data, model=nn.Linear(4, 3), review=task, **options)

    assert replayed_like_eager(make, tmp_path) == {1: 16, 3: 5}[accumulate]
    plain = make(Compute("cpu")).fit(progress=False)
    for name in ("loss", "accuracy"):
        assert [line[name] for line in lines(tmp_path / "graphs", "train")] == pytest.approx(column(plain, name), 1e-4)


def test_mixup_draws_anew_for_each_replay(capturing, tmp_path):
    def make(compute=None):
        torch.manual_seed(0)
        task = onward.MultiClass(mixup=onward.Mixup(1.0, start="6 steps"))
        return classifier("4 epochs", model=nn.Linear(4, 2), review=task, compute=compute or capturing())

    assert replayed_like_eager(make, tmp_path) == 15
    plain = column(make(Compute("cpu")).fit(progress=False), "loss")
    assert [line["loss"] for line in lines(tmp_path / "graphs", "train")] == pytest.approx(plain, 1e-4)


def test_a_gan_with_a_gradient_penalty(capturing, tmp_path):
    def critic(model, x, ctx):
        real = model["critic"](x.requires_grad_())
        (slope,) = torch.autograd.grad(real.sum(), x, create_graph=True)
        fake = model["critic"](model["generator"](torch.randn_like(x)).detach())
        return Review(losses={"gap": fake.mean() - real.mean(), "penalty": slope.square().mean()})

    def generator(model, x, ctx):
        return Review(-model["critic"](model["generator"](torch.randn_like(x))).mean())

    def make():
        torch.manual_seed(0)
        model = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Sequential(nn.Linear(4, 1), nn.Tanh())})
        objectives = {
            "critic": Objective(critic, torch.optim.Adam(model["critic"].parameters())),
            "generator": Objective(generator, torch.optim.Adam(model["generator"].parameters()), every=2),
        }
        return Trainer(model, objectives, list(torch.randn(12, 8, 4)), until="1 epoch", seed=0, compute=capturing())

    assert replayed_like_eager(make, tmp_path) == 9


def test_a_teacher_that_the_review_updates_moves_once_a_step(capturing, run_dir):
    def review(model, batch, ctx):
        model.teacher.data.add_(1)
        return classify(model, batch, ctx)

    model = network()
    model.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
    classifier("2 epochs", model=model, review=review, validate=None, compute=capturing()).fit(run_dir)
    assert (model.teacher.item(), model[1].num_batches_tracked.item(), replayed_steps(run_dir)) == (10, 10, 8)


@pytest.mark.parametrize("kind", ["schedule-free", "SAM", "LBFGS"])
def test_other_optimizers_update_eagerly_from_replayed_gradients(kind, capturing, tmp_path):
    from pytorch_optimizer import SAM
    from schedulefree import AdamWScheduleFree

    makers = {
        "schedule-free": AdamWScheduleFree,
        "SAM": lambda parameters: SAM(parameters, torch.optim.SGD, lr=0.1),
        "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
    }

    def make():
        torch.manual_seed(0)
        trainer = classifier("2 epochs", model=nn.Linear(4, 2), compute=capturing())
        trainer.objective = Objective(classify, makers[kind](trainer.model.parameters()))
        return trainer

    assert replayed_like_eager(make, tmp_path) >= 8


def test_a_compiled_or_recomputed_model(capturing, tmp_path):
    def make(**options):
        torch.manual_seed(0)
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        return classifier("2 epochs", model=blocks, validate=None, compute=capturing(**options))

    assert replayed_like_eager(lambda: make(compile="reduce-overhead"), tmp_path / "compiled") == 8
    assert replayed_like_eager(lambda: make(recompute=True), tmp_path / "recomputed") == 8


def test_an_output_that_the_script_holds_does_not_keep_steps_from_being_replayed(capturing, tmp_path):
    def make():
        model = network().cuda()
        outputs.append(model(torch.ones(8, 4, device="cuda")))  # its graph ties the gradients to the default stream
        return classifier("2 epochs", model=model, validate=None, compute=capturing())

    if not OVERRIDES_STALE_STREAMS.exists:
        pytest.skip("it needs torch 2.13")
    outputs = []
    assert replayed_like_eager(make, tmp_path) == 8
    assert OVERRIDES_STALE_STREAMS.get()() is False


def convolving(layers, **options):
    """The backward pass of a convolution is deterministic only on request."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), *layers(), nn.Conv1d(1, 2, 3), nn.Flatten(), nn.LazyLinear(2))
    return classifier("4 epochs", model=model, validate=None, **options)


@pytest.mark.filterwarnings("ignore:.*not exact")
@pytest.mark.parametrize(
    ("deterministic", "layers"),
    [(False, list), (None, lambda: [nn.Linear(4, 4), nn.ReflectionPad1d(1)])],
    ids=["switched off", "an operator has no such kernel"],
)
def test_kernels_that_are_not_deterministic_are_compared_by_norms(
    deterministic, layers, capturing, run_dir, monkeypatch
):
    monkeypatch.setattr("onward.capture.graphed.FIRST_CHECK", 8)
    (ours := convolving(layers, compute=capturing(deterministic=deterministic))).fit(run_dir)
    assert replayed_steps(run_dir) == 20 - 2 - 1  # all but the warm-up and one later comparison
    (plain := convolving(layers, compute=capturing(deterministic=deterministic, capture=False))).fit()
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-3)


def test_a_graph_keeps_the_memory_that_it_reads(capturing, run_dir):
    def review(model, batch, ctx):
        return Review(classify(model, batch, ctx).loss * unseen().factor)

    def drop():
        storage = weakref.ref(holder.factor.untyped_storage())
        holder.factor = torch.ones((), device="cuda")
        survived.append(storage() is not None)

    holder, survived = nn.Identity(), []
    holder.factor, unseen = torch.ones((), device="cuda"), weakref.ref(holder)  # no guard follows a weak reference
    classifier("2 epochs", review=review, hooks=[crashing.At(drop, 5)], validate=None, compute=capturing()).fit(run_dir)
    assert (survived, replayed_steps(run_dir)) == ([True], 8)


def test_restarts_and_checks_fall_anywhere(capturing, tmp_path, monkeypatch):
    def make():
        hooks = [onward.EMA(0.5), onward.BackOff(1)]
        data, validate = DataLoader(Noisy(44), 8, shuffle=True), Validate(DataLoader(Noisy(12), 5))
        return classifier("5 epochs", data=data, hooks=hooks, validate=validate, compute=capturing())

    monkeypatch.setattr("onward.capture.graphed.FIRST_CHECK", 3)
    assert_resumes_exactly(make, tmp_path, [7, 8, 19])
    assert replayed_steps(tmp_path / "unbroken") > replayed_steps(tmp_path / "broken") > 0


@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD", "Adagrad"])
def test_a_restart_that_takes_no_step_would_save_the_counters_where_they_were(name, capturing, run_dir):
    def make(*hooks):
        trainer = classifier("4 steps", hooks=list(hooks), validate=None, save_every="2 steps", compute=capturing())
        trainer.objective = Objective(classify, getattr(torch.optim, name)(trainer.model.parameters()))
        return trainer

    class Places(onward.Hook):
        def __init__(self):
            self.found = {}

        def before_step(self, trainer):
            states = trainer.objectives[""].optimizer.state.values()
            self.found[trainer.step] = [{key: value.device for key, value in state.items()} for state in states]

    unbroken, resumed = Places(), Places()
    make(unbroken).fit()
    with pytest.raises(Crash):
        make(Places(), CrashAt(2)).fit(run_dir)
    make(resumed).fit(run_dir)
    assert resumed.found[2] == unbroken.found[2] != []


def test_capturing_can_be_switched_on_and_off_in_mid_run(capturing, run_dir):
    for until, capture in (("4 steps", False), ("9 steps", True), ("12 steps", False)):
        (switched := classifier(until, compute=capturing(capture=capture))).fit(run_dir)
    (plain := classifier("12 steps", compute=capturing(capture=False))).fit()
    assert replayed_steps(run_dir) == 3
    torch.testing.assert_close(switched.model[4].state_dict(), plain.model[4].state_dict(), rtol=0, atol=2e-3)


def test_a_finished_run_holds_no_graph_and_no_model(capturing):
    classifier("4 steps", compute=capturing()).fit()  # torch's first use of a dispatch mode leaves cycles
    gc.collect()
    gc.disable()
    try:
        (trainer := classifier("4 steps", compute=capturing())).fit()
        model = weakref.ref(trainer.model)
        del trainer
        assert model() is None
    finally:
        gc.enable()


def test_without_cuda_the_flag_changes_nothing_and_says_so(tmp_path):
    classifier(compute=Compute("cpu", capture=True)).fit(tmp_path / "graphs")
    classifier().fit(tmp_path / "plain")
    assert_same_run(tmp_path / "plain", tmp_path / "graphs")
    assert "capture=True does nothing without CUDA" in log_of(tmp_path)
