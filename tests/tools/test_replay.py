"""A replay is held against what a hook saw in the run itself."""

import copy
import json
import shlex
import shutil
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import onward
from onward import Objective, OnwardError, OnwardWarning, Review, Trainer, UsageError, Validate, replay
from tests.support import (
    CPU,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    classify,
    fit_with_crashes,
    folder_content,
    lines,
    walker,
)
from tests.support.cli import cli  # noqa: F401


class Witness(onward.Hook):
    priority = -100

    def __init__(self):
        self.states, self.batches = {}, {}

    def before_step(self, trainer):
        optimizer = trainer.objectives[""].optimizers[""]
        self.states[trainer.step + 1] = copy.deepcopy((trainer.model.state_dict(), optimizer.state_dict()))

    def after_batch(self, trainer, batch, review, split):
        if split == "train":
            self.batches.setdefault(trainer.step + 1, []).append(batch)

    def confirm(self, result):
        weights, optimizer = self.states[result.step]
        assert_same_weights(result.weights, weights)
        torch.testing.assert_close(result.optimizers["optimizer"]["state"], optimizer["state"], rtol=0, atol=0)
        assert result.optimizers["optimizer"]["param_groups"] == optimizer["param_groups"]
        torch.testing.assert_close(result.batches, self.batches[result.step], rtol=0, atol=0)


def witnessed(make, run):
    trainer = make()
    trainer.hooks.append(witness := Witness())
    trainer.fit(run, progress=False)
    return witness


def scripted(scores):
    return Validate([torch.ones(1)], review=lambda model, batch, ctx: Review(loss=scores[ctx.step // 5]))


def backing_off():
    """The best is step 5 until step 20. It backs off at steps 10 and 15, and the checkpoint of step 5 is deleted."""
    hooks = [onward.BackOff(1, 0.5), onward.EMA(0.5)]
    options = {"validate": scripted([0, 3, 4, 4, 2, 1, 0]), "objective": {"schedule": onward.Cosine(final=0.1)}}
    return classifier("30 steps", hooks=hooks, keep=onward.Keep(every="8 steps"), **options)


def test_every_step_is_rebuilt_through_back_offs_from_the_nearest_usable_checkpoint(tmp_path):
    witness = witnessed(backing_off, tmp_path)
    assert checkpoint_steps(tmp_path) == [0, 8, 16, 24, 25, 30]
    before, trainer = folder_content(tmp_path), backing_off()
    for step, start in {1: 0, 8: 0, 9: 8, 10: 8, 11: 0, 16: 0, 17: 16, 26: 25, 30: 25}.items():
        result = replay(tmp_path, step, trainer=trainer)
        witness.confirm(result)
        assert result.start == start
    assert result.confirmed == [27, 30]
    assert folder_content(tmp_path) == before
    trainer.fit(progress=False)  # as if it had never been used
    assert_same_weights(trainer.model.state_dict(), onward.load_weights(tmp_path, "last"))
    witness.confirm(replay(tmp_path, 12, trainer=trainer))


def test_the_state_is_the_one_that_hooks_leave_for_the_step(tmp_path):
    def make():
        betas = onward.Anneal("optimizer.betas.0", onward.Cosine(final=0.5))
        return classifier("6 steps", hooks=[onward.Reinitialise(["0"], every="3 steps"), betas])

    witnessed(make, tmp_path).confirm(replay(tmp_path, 4, trainer=make()))


def test_a_trainer_without_a_seed_takes_the_runs_whatever_torch_has(tmp_path):
    trainer, again = classifier("4 steps", seed=None), classifier("4 steps", seed=None)
    torch.manual_seed(1)
    trainer.fit(tmp_path, progress=False)
    torch.manual_seed(0)
    assert replay(tmp_path, 3, trainer=again).confirmed == [3] and again.seed is None


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    witness = witnessed(backing_off, tmp_path)
    (tmp_path / "checkpoints/step-00000024/model.safetensors").write_bytes(b"torn")
    result = replay(tmp_path, 25, trainer=backing_off())
    witness.confirm(result)
    assert result.start == 16


@pytest.mark.parametrize("recover", ["skip", onward.Rollback("4 steps", check="4 steps")])
def test_skips_and_rollbacks_on_the_way(tmp_path, recover):
    def review(model, batch, ctx):
        return Review(loss=classify(model, batch, ctx).loss * (torch.nan if ctx.training and ctx.step == 4 else 1))

    def make():
        return classifier("14 steps", review=review, recover=recover, accumulate=2, validate=None)

    witness = witnessed(make, tmp_path)
    assert len(lines(tmp_path, "event")) == 1
    for step in (5, 7, 12):
        witness.confirm(replay(tmp_path, step, trainer=make()))


def test_restarts_an_extension_and_logs_by_wall_time_are_no_obstacle(tmp_path):
    witness = witnessed(lambda: classifier("14 steps"), tmp_path / "unbroken")
    fit_with_crashes(lambda: classifier("7 steps", log_every=2), tmp_path / "run", [3])

    def make():
        return classifier("14 steps or 1 h", log_every="0.000001 s", hooks=[onward.TimeLimit("1 h", per_job=True)])

    make().fit(tmp_path / "run", progress=False)
    for step in checkpoint_steps(tmp_path / "run")[1:]:
        shutil.rmtree(tmp_path / f"run/checkpoints/step-{step:08d}")
    result = replay(tmp_path / "run", 13, trainer=make())
    witness.confirm(result)
    assert result.confirmed == [2, 4, 5, 6, *range(8, 14)]


def test_a_run_in_progress(tmp_path):
    class Replaying(Witness):
        def after_step(self, trainer):
            if trainer.step == 9:
                trainer._fit_state.run.wait_for_save()
                self.result = replay(tmp_path, 8, trainer=twin)
                with pytest.raises(UsageError, match="has not come so far"):
                    replay(tmp_path, 14, trainer=twin)

    twin = classifier()
    classifier(hooks=[witness := Replaying()]).fit(tmp_path, progress=False)
    witness.confirm(witness.result)


def test_a_start_whose_validation_was_cut_short(tmp_path):
    class Cut(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 10:
                signal.raise_signal(signal.SIGTERM)

    def make():
        validate = scripted([0, 3, 4, 4])
        return classifier("12 steps", hooks=[onward.BackOff(1, 0.5)], validate=validate, log_every=2, keep="all")

    witness = witnessed(make, tmp_path / "unbroken")
    (trainer := make()).hooks.append(Cut())
    with pytest.raises(SystemExit):
        trainer.fit(tmp_path / "run", progress=False)
    assert lines(tmp_path / "run", "event") == []
    result = replay(tmp_path / "run", 11, trainer=make())
    witness.confirm(result)
    assert result.start == 10


def test_checkpoints_may_be_deleted_during_the_replay(tmp_path):
    class Delete(onward.Hook):
        def before_step(self, trainer):
            shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)

    (trainer := backing_off()).keep = onward.Keep(every="5 steps")
    witness = witnessed(lambda: trainer, tmp_path)
    trainer.hooks[-1] = Delete()
    result = replay(tmp_path, 15, trainer=trainer)
    witness.confirm(result)
    assert (result.start, result.confirmed) == (10, [12, 15])


def test_the_carried_state_comes_along(tmp_path):
    def make():
        def review(model, batch, ctx):
            return Review(loss=(model.w * batch).mean(), carry=batch.sum() + (ctx.carry or 0))

        return walker("6 steps", onward.chunked([torch.arange(6.0)[None]], 2), review=review)

    make().fit(tmp_path, progress=False)
    result = replay(tmp_path, 3, trainer=make())
    assert (result.batches[0].tolist(), result.carry, result.weights["w"]) == ([[4, 5]], {"": 6}, -3)
    assert replay(tmp_path, 4, trainer=make()).carry == {}


def test_changed_code_is_noticed_even_between_two_lines(tmp_path):
    walker("9 steps", log_every=5).fit(tmp_path, progress=False)
    changed = walker("9 steps", log_every=5, review=lambda model, batch, ctx: Review(loss=2 * model.w))
    with pytest.raises(OnwardError, match=r"at step 5, the train loss was -2.0 and is now -8.0"):
        replay(tmp_path, 2, trainer=changed, out=tmp_path.with_name("never"))
    assert not tmp_path.with_name("never").exists()
    with pytest.warns(OnwardWarning, match="differs from its log"):
        assert "not exact" in str(replay(tmp_path, 2, trainer=changed, inexact=True))
    with pytest.raises(UsageError, match=r"optimizer.lr was 1.0 and is now 0.5"):
        replay(tmp_path, 2, trainer=walker("9 steps", lr=0.5))
    for step, message in {0: "at least 1", 10: "ended at step 9"}.items():
        with pytest.raises(UsageError, match=message):
            replay(tmp_path, step, trainer=changed)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"objective": {"schedule": onward.Warmup("2 steps") * onward.Cosine("1 h")}}, "rate schedule"),
        (lambda: {"objective": {"schedule": lambda clock: 1 / (1 + clock.seconds)}}, "rate schedule"),
        (lambda: {"until": "4 steps and 0.000001 s", "hooks": [onward.SWA("10 %")]}, "SWA follows wall time"),
        (lambda: {"hooks": [onward.EMA(0.5, every="1 min")]}, "EMA follows wall time"),
        (lambda: {"hooks": [onward.BackOff(1)], "validate": Validate([torch.ones(1)], every="1 h")}, "BackOff acts"),
        (lambda: {"recover": "rollback", "log_every": "1 h"}, "Rollback acts"),
    ],
)
def test_training_by_the_clock_is_refused(tmp_path, options, reason):
    with warnings.catch_warnings(action="ignore"):
        walker(**{"until": "4 steps"} | options()).fit(tmp_path, progress=False)
        with pytest.raises(UsageError, match=f"depended on the clock, as .*{reason}"):
            replay(tmp_path, 3, trainer=walker(**{"until": "4 steps"} | options()))


def test_an_accepted_change_is_refused_only_on_the_way(tmp_path):
    for until, lr in (("2 steps", 1.0), ("4 steps", 0.5), ("8 steps", 1.0)):
        walker(until, lr=lr, keep=onward.Keep(every="6 steps")).fit(tmp_path, progress=False, accept_changes=True)
    with pytest.raises(UsageError, match=r"accepted at step 2 \(optimizer.lr was 1.0 and is now 0.5\)"):
        replay(tmp_path, 5, trainer=walker("8 steps"))
    assert replay(tmp_path, 8, trainer=walker("8 steps")).weights["w"] == -6
    assert replay(tmp_path, 2, trainer=walker("8 steps")).weights["w"] == -1


def test_each_side_of_an_accepted_change_is_replayed_with_its_own_settings(tmp_path):
    for until, lr in (("3 steps", 1.0), ("6 steps", 0.5)):
        walker(until, lr=lr, log_every=1, keep="all").fit(tmp_path, progress=False, accept_changes=True)
    for step, lr, weight in ((3, 1.0, -2), (4, 0.5, -3), (6, 0.5, -4)):
        result = replay(tmp_path, step, trainer=walker("6 steps", lr=lr))
        assert (result.weights["w"], bool(result.confirmed)) == (weight, True)
        with pytest.raises(UsageError, match=f"optimizer.lr was {lr} and is now"):
            replay(tmp_path, step, trainer=walker("6 steps", lr=1.5 - lr))


def test_a_split_for_memory_and_several_processes_are_refused(tmp_path):
    def review(model, batch, ctx):
        if ctx.step == 2 and len(batch) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return Review(loss=(model.w * batch).mean())

    trainer = walker("6 steps", [torch.ones(4)], review=review)
    with pytest.warns(OnwardWarning, match="out of memory"):
        trainer.fit(tmp_path, progress=False)
    with pytest.raises(UsageError, match="ran out of memory at step 3"):
        replay(tmp_path, 4, trainer=trainer)
    assert replay(tmp_path, 3, trainer=trainer).weights["w"] == -2
    timings = tmp_path / "timings.jsonl"
    timings.write_text(timings.read_text().replace('"processes": 1', '"processes": 2'))
    with pytest.raises(UsageError, match="ran on 2 processes"):
        replay(tmp_path, 2, trainer=trainer)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def fragile(fault: str = "forward") -> Trainer:
    """The fourth batch is all zeros, or all NaN."""
    torch.manual_seed(0)
    risky = {"forward": lambda x: x.abs().log(), "backward": lambda x: x.abs().sqrt()}.get(fault, torch.tanh)
    mask = nn.Sequential(Apply(lambda x: F.pad(x, (0, 1), value=-torch.inf)), Apply(lambda x: x.exp()[:, :2].log()))
    model = nn.Sequential(nn.Linear(2, 2, bias=False), mask, nn.Sequential(Apply(risky)), nn.Linear(2, 1))
    data = [torch.rand(3, 2) for _ in range(8)]
    data[3] *= torch.nan if fault == "batch" else 0

    def review(model, batch, ctx):
        return Review(losses={"fit": model(batch).square().mean() / (batch.sum() if fault == "loss" else 1)})

    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.001))
    return Trainer(model, objective, data, until="1 epoch", log_every=3, compute=CPU)


@pytest.mark.parametrize(
    ("fault", "step", "words"),
    [
        ("forward", 4, ["forward: the module '2.0' (Apply) gave infinity from finite inputs"]),
        ("backward", 5, ["since step 4", "backward: the module '2.0' (Apply)", "SqrtBackward0 from", "test_replay.py"]),
        ("batch", 4, ["forward: the batch holds NaN"]),
        ("loss", 4, ["forward: the review function made infinity of the loss 'fit'"]),
    ],
)
def test_the_command_that_a_nan_prints_names_its_cause(cli, tmp_path, fault, step, words):  # noqa: F811
    failed = cli("train", f"{__name__}:fragile", "--run-dir", "my run", "--fault", fault, "--quiet")
    command = shlex.split(failed.err[failed.err.index("onward replay") :])
    assert command[2:5] == ["my run", "--step", str(step)]
    for _ in range(2):  # the second takes the place of the first
        done = cli(*command[1:])
        assert [word for word in words if word not in done.out] == [], done
    out = tmp_path / command[command.index("--out") + 1]
    assert json.loads((out / "replay.json").read_text())["cause"] in done.out
    assert "stay finite in step 2" in cli("replay", "my run", "--step", 2, "--debug").out
    cli("replay", "my run", "--step", 6).refused(f"not finite at step {step}")


def test_debug_does_not_hold_its_eager_step_against_a_model_that_was_compiled_in_place(tmp_path):
    def rounding_otherwise(graph, _):
        return lambda *inputs: [output * 1.01 for output in graph(*inputs)]

    model = nn.Sequential(nn.Linear(4, 3), Apply(torch.tanh))
    model[1].compile(backend=rounding_otherwise)
    trainer = classifier(model=model, validate=None, until="1 step")
    trainer.fit(tmp_path / "run", progress=False)
    assert replay(tmp_path / "run", 1, trainer=trainer).confirmed == [1]
    debugged = replay(tmp_path / "run", 1, trainer=trainer, debug=True)
    assert (debugged.cause, debugged.confirmed) == (None, [])


def test_debug_tells_of_an_update_that_overflows_and_of_a_loss_that_raises(tmp_path):
    trainer = walker("2 steps", [torch.tensor([1e30])], lr=1e300)
    with pytest.raises(onward.NonFiniteError, match="trainer=trainer, debug=True"):
        trainer.fit(tmp_path / "update", progress=False)
    assert "update: " in replay(tmp_path / "update", 1, trainer=trainer, debug=True).cause

    def review(model, batch, ctx):
        return Review(loss=F.binary_cross_entropy(model(batch[0]), torch.ones(len(batch[0]), 1)))

    model = nn.Sequential(nn.Linear(4, 1), Apply(lambda x: (-x.abs()).sqrt()), nn.Sigmoid())
    trainer = classifier(model=model, review=review, validate=None)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        trainer.fit(tmp_path / "raises", progress=False)
    assert "the module '1' (Apply) gave NaN" in replay(tmp_path / "raises", 1, trainer=trainer, debug=True).cause


def test_the_files_let_a_hand_written_loop_take_the_step(cli, tmp_path):  # noqa: F811
    def make():
        model = nn.Linear(4, 2)
        return classifier("7 steps", model=model, objective={"schedule": onward.Linear("10 steps")})

    make().fit("run", progress=False)
    replay("run", 7, trainer=make(), out="deep/out")
    model = nn.Linear(4, 2)
    model.load_state_dict(load_file("deep/out/model.safetensors"))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(torch.load("deep/out/optimizers.pt")["optimizer"])
    ((x, y),) = torch.load("deep/out/batches.pt")
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert_same_weights(model.state_dict(), onward.load_weights("run", "last"))

    cli("replay", "run", "--step", 3).refused("onward.replay('run', 3, trainer=trainer)")
    cli("replay", "run", "--step", 3, "--out", "run/out").refused("inside the run folder")
    cli("replay", "run", "--step", 3, "--out", "deep").refused("exists")
    cli("replay", "run").refused("--step")
    assert sorted(each.name for each in (tmp_path / "deep").iterdir()) == [".onward-outputs", "out"]
