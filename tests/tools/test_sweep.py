"""Sweeps. One weight under SGD falls by the rate at each step, so every score can be worked out by hand."""

import csv
import json
import os
import random
import resource
import runpy
import signal
import statistics
import sys
import time
import types
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import onward
from onward import Review, Trainer, UsageError, Validate
from onward.cli.main import main
from onward.tools.sweep.search import propose, split_axes
from tests.support import CPU, Weight, assert_same_run, folder_content, lines, slope, walker
from tests.support.cli import Colour, Net, cli, kinds, named, nested, received, small  # noqa: F401
from tests.support.processes import Job, run, wait_until

sweep = partial(onward.sweep, parallel=0)  # a worker takes seconds to start


class Meddler(onward.Hook):
    """Does to the process what a file in the working directory asks for."""

    def __init__(self, lr):
        self.lr = lr

    def start(self, trainer):
        with open("starts.txt", "a") as file:
            print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") or "none", file=file)

    def after_step(self, trainer):
        if trainer.step == 3:
            if Path(f"raise-{self.lr}").exists():
                raise RuntimeError("=out of\nluck")
            if Path(f"crash-{self.lr}").exists():
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.kill(os.getpid(), signal.SIGSEGV)
            if Path(f"hold-{self.lr}").exists():
                Path(f"held-{self.lr}").touch()
                wait_until(lambda: not Path(f"hold-{self.lr}").exists() or trainer._fit_state.run.signals.reason)


def aim(lr: float = 0.1, target: float = -1.0, epochs: int = 2, seed: int = 0, mode: str = "min") -> Trainer:
    """After s steps the distance is |s x lr + target| + seed."""

    def review(model, batch, ctx):
        return Review(loss=(model.w * batch).mean(), scalars={"distance": (model.w - target).abs() + seed})

    data = [torch.ones(1)] * 2
    validate = Validate(data, monitor="distance", mode=mode)
    options = {"validate": validate, "test": data, "hooks": [Meddler(lr)], "save_every": "1 epoch", "seed": seed}
    return walker(f"{epochs} epochs", data, lr=lr, review=review, **options)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def command(space, *more, folder="s", recipe=aim, parallel=0):
    Path("space.yaml").write_text(space)
    options = ["--run-dir", folder, "--space", "space.yaml", *([] if parallel is None else ["--parallel", parallel])]
    return ["sweep", f"{recipe.__module__}:{recipe.__name__}", *map(str, [*options, *more])]


def table(folder="s"):
    with open(Path(folder, "results.csv"), newline="") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [row[name] for row in rows]


def in_order(rows):
    return sorted(rows, key=lambda row: row["trial"])


def starts():
    return [line.split() for line in Path("starts.txt").read_text().splitlines()]


def study(folder="s"):
    return optuna.load_study(study_name="sweep", storage=JournalStorage(JournalFileBackend(f"{folder}/optuna.log")))


def test_the_default_is_the_full_grid_with_one_seed_and_the_best_comes_first(cli):  # noqa: F811
    outcome = cli(*command("lr: [1.25e-1, 0.25]\ntarget: [-1, -3]\n", "--epochs", 3))
    rows = table()
    assert outcome.status == 0 and "best: distance 0 in trial-0002  lr 0.25  target -1" in outcome.err
    assert [(row["lr"], row["target"], row["score"], row["best_step"]) for row in rows] == [
        ("0.25", "-1.0", "0.0", "4"),
        ("0.125", "-1.0", "0.25", "6"),
        ("0.25", "-3.0", "1.5", "6"),
        ("0.125", "-3.0", "2.25", "6"),
    ]
    assert column(rows, "test/distance") == column(rows, "score") and "epochs" not in rows[0]
    assert {(row["seed"], row["state"], row["std"]) for row in rows} == {("0", "finished", "")}
    assert study().best_trial.number == 2
    before = folder_content("s")
    assert cli(*command('{"lr": [0.125, 25e-2], "target": [-1.0, -3.0]}', "--epochs", 3)).status == 0
    assert folder_content("s") == before


def test_a_trial_is_the_run_that_train_would_make_and_the_other_commands_take_it(cli):  # noqa: F811
    assert cli(*command("lr: [0.01, 0.02]", "--epochs", 1, recipe=small)).status == 0
    assert cli("train", named(small), "--run-dir", "alone", "--lr", 0.02, "--epochs", 1).status == 0
    assert_same_run("alone", "s/trial-0001")
    assert cli("test", "s/trial-0001").status == 0
    assert onward.load("s/trial-0001").state_dict().keys() == onward.load_weights("alone").keys()
    assert cli("resume", "s/trial-0001", "--epochs", 2).status == 0
    assert lines("s/trial-0001", "val")[-1]["epoch"] == 2


def test_seeds_give_a_mean_and_a_spread_and_more_can_be_added():
    options = {"settings": {"mode": "max", "epochs": 1}, "progress": False}
    sweep(aim, "s", {"lr": [0.25, 0.125]}, seeds=2, **options)
    rows = sweep(aim, "s", {"lr": [0.25, 0.125]}, seeds=3, **options)
    assert column(rows, "score") == [0.75, 1.75, 2.75, 0.5, 1.5, 2.5]
    assert [(row["mean"], row["std"], row["seeds"]) for row in rows] == [(1.75, 1, 3)] * 3 + [(1.5, 1, 3)] * 3
    assert len(starts()) == 6
    listed = sweep(aim, "listed", {"lr": 0.25, "seed": [3, 5]}, **options)
    assert column(listed, "mean") == [4.5, 4.5] and column(listed, "seed") == [3, 5]


def test_seeds_count_up_from_the_flag(cli):  # noqa: F811
    assert cli(*command("lr: [0.25]", "--seed", 5, "--seeds", 2)).status == 0
    assert [(row["seed"], row["score"]) for row in table()] == [("5", "5.0"), ("6", "6.0")]


def test_a_value_that_is_derived_from_the_seed_is_reported_as_it_was_used():
    space = {"lr": 0.25, "target": lambda s: -2 - s["seed"]}
    sweep(aim, "s", space | {"seed": [1]}, progress=False)
    rows = sweep(aim, "s", space | {"seed": [1, 2]}, progress=False)
    assert [(row["target"], row["score"]) for row in rows] == [(-3, 3), (-4, 5)]


def demanding(epochs: int, lr: float) -> Trainer:
    return aim(lr, epochs=epochs)


def test_a_setting_without_a_default_can_be_derived():
    rows = sweep(demanding, "s", {"epochs": [1, 2], "lr": lambda s: 0.5 / s["epochs"]}, progress=False)
    assert [(row["lr"], row["score"]) for row in rows] == [(0.5, 0), (0.25, 0)]


def test_random_search_keeps_to_its_ranges_derives_values_and_can_be_extended():
    space = {"lr": {"log_uniform": [1e-6, 1]}, "epochs": {"uniform": [1, 2]}, "target": lambda s: -2 * s["lr"]}
    sweep(aim, "s", space, search="random", trials=2, progress=False)
    rows = in_order(sweep(aim, "s", space, search="random", trials=8, progress=False))
    assert all(1e-6 <= row["lr"] <= 1 and row["target"] == -2 * row["lr"] and row["score"] == 0 for row in rows)
    assert statistics.median(column(rows, "lr")) < 0.05 and set(column(rows, "epochs")) == {1, 2}
    assert in_order(sweep(aim, "again", space, search="random", trials=3, progress=False)) == rows[:3]
    with pytest.raises(UsageError, match="target was"):
        sweep(aim, "s", space | {"target": lambda s: -3 * s["lr"]}, search="random", trials=8)


def test_random_search_repeats_no_combination():
    rows = sweep(aim, "s", {"lr": [0.1, 0.2, 0.3]}, search="random", trials=50, progress=False)
    assert sorted(column(rows, "lr")) == [0.1, 0.2, 0.3]


def test_tpe_closes_in_on_the_best():
    options = {"settings": {"epochs": 1, "lr": 1.0}, "progress": False}
    rows = in_order(sweep(aim, "s", {"target": {"uniform": [-100, 100]}}, search="tpe", trials=22, **options))
    assert statistics.median(column(rows[10:], "score")) < statistics.median(column(rows[:10], "score")) / 2


@pytest.mark.parametrize(("mode", "weak", "strong"), [("min", 0.001, 0.05), ("max", 0.05, 0.001)])
def test_pruning_stops_a_weak_trial_for_good_and_lets_a_strong_one_finish(cli, mode, weak, strong):  # noqa: F811
    arguments = command(f"lr: [0.01, 0.011, 0.012, {weak}, {strong}]", "--epochs", 3, "--mode", mode, "--prune-trials")
    assert cli(*arguments).status == 0
    assert [(row["state"], row["step"]) for row in in_order(table())[3:]] == [("pruned", "4"), ("finished", "6")]
    assert column(table(), "trial")[::4] == ["trial-0004", "trial-0003"]
    assert [(row["state"], row["score"]) for row in onward.results("s/trial-0003")] == [("pruned", None)]
    assert "is finished: pruned" in cli("resume", "s/trial-0003").err


def crossed(lr: float = 1.0, fold: int = 0, seed: int = 0, steps: int = 1) -> Trainer:
    """The validation's loss is 10 x fold + seed - steps x lr. The test's is 100 x lr + fold + seed."""
    if Path(f"raise-{lr}-{fold}").exists():
        raise RuntimeError("out of luck")

    def review(model, batch, ctx):
        return Review(loss=(model.w * batch[0] + batch[1]).mean())

    train, val, test = (
        [torch.tensor(row)] for row in ([1.0, 0], [1.0, 10 * fold + seed], [0.0, 100 * lr + fold + seed])
    )
    return walker(f"{steps} steps", train, lr=lr, review=review, validate=Validate(val), test=test, seed=seed)


@pytest.mark.parametrize("fold", [[0, 2], {"uniform": [0, 1]}])
def test_combinations_are_ranked_over_their_folds_and_seeds_and_not_by_the_test(fold, capsys):
    rows = sweep(crossed, "s", {"fold": fold, "lr": [1, 2]}, seeds=2, search="random", trials=2)
    runs = [(number, seed) for number in ([0, 2] if isinstance(fold, list) else [0, 1]) for seed in (0, 1)]
    assert [(row["lr"], row["fold"], row["seed"]) for row in rows] == [(lr, *run) for lr in (2, 1) for run in runs]
    val, test = [10 * number + seed - 2 for number, seed in runs], [200 + number + seed for number, seed in runs]
    expected = [way(scores) for scores in (val, test) for way in (statistics.mean, statistics.stdev)]
    for row in (rows[0], rows[3], table()[0]):
        names = "mean", "std", "mean/test/loss", "std/test/loss", "seeds", "trials"
        assert [float(row[name]) for name in names] == pytest.approx([*expected, 2, 4])
    best, tested = capsys.readouterr().err.splitlines()[-2:]
    assert best.endswith(f"over 4 trials in {rows[0]['trial']}  lr 2")
    assert tested == f"its test: loss {expected[2]:.4g} +- {expected[3]:.2g}"


def test_a_combination_that_lacks_its_hard_fold_does_not_win():
    Path("raise-1.0-1").touch()
    rows = sweep(crossed, "s", {"lr": [1, 2], "fold": [0, 1]}, progress=False)
    found = [(row["lr"], row["mean"], row["mean/test/loss"], row["trials"]) for row in rows[::2]]
    assert found == [(2, 3, 200.5, 2), (1, -1, 100, 1)]


def test_a_trial_is_pruned_by_its_own_fold():
    space = {"lr": [1, 1.1, 1.2, 2, 0.1], "fold": [0, 1]}
    rows = in_order(sweep(crossed, "s", space, settings={"steps": 3}, prune_trials=True, progress=False))
    assert column(rows, "state") == ["finished"] * 8 + ["pruned"] * 2


def test_tpe_follows_the_mean_over_the_folds():
    """The easy fold is best at x = 0, and the mean at x = 1."""
    axes = {"x": optuna.distributions.FloatDistribution(0, 1)}
    scored = partial(optuna.trial.create_trial, distributions=axes)
    earlier = [[scored(params={"x": x / 19}, value=cost) for cost in (x, 100 - 3 * x)] for x in range(20)]
    assert all(propose("tpe", axes, seed, earlier)["x"] > 0.7 for seed in range(3))


def test_folds_are_told_by_their_names():
    numbers, switch = map(optuna.distributions.CategoricalDistribution, (["1", "2"], ["true", "false"]))
    folds = ["fold", "data.init_args.fold", "test_fold", "fold_idx", "split_seed"]
    others = ["folds", "n_fold", "unfold", "fold_size", "fold.size", "seeds"]
    searched, repeated = split_axes(dict.fromkeys(folds + others, numbers) | {"conv.fold": switch})
    assert (list(repeated), list(searched)) == (folds, [*others, "conv.fold"])


def test_a_stored_sweep_that_drew_its_folds_gets_the_missing_ones(monkeypatch):
    """Version 0.2 searched a fold as any other setting."""
    start = partial(sweep, crossed, "s", {"fold": [0, 1], "lr": {"uniform": [1, 2]}}, search="random", trials=2)
    with monkeypatch.context() as patch:
        for module in ("store", "sweeping"):
            patch.setattr(f"onward.tools.sweep.{module}.split_axes", lambda axes: (dict(axes), {}))
        rates = sorted(column(start(), "lr"), reverse=True)
    rows = start()
    assert column(rows, "lr") == [rates[0]] * 2 + [rates[1]] * 2
    assert column(rows[::2], "mean") == pytest.approx([5 - rate for rate in rates])


def test_nested_keys_reach_classes_dataclasses_and_dicts(cli):  # noqa: F811
    space = "model:\n  class_path: tests.support.cli.Net\n  init_args:\n    width: [3, 5]\noptimizer.lr: [1e-2]\n"
    assert cli(*command(space, "--optimizer", "torch.optim.SGD", recipe=nested)).status == 0
    assert column(in_order(table()), "model.init_args.width") == ["3", "5"]
    assert onward.load("s/trial-0001").layers[0].out_features == 5
    space = "augment:\n  noise: [0.2, 0.3]\nname: ['=1+1', 1.10]\nbetas: [[0.5, 0.6]]\nextra.depth: 2\n"
    assert cli(*command(space, folder="k", recipe=kinds)).status == 0
    assert [(row["augment.noise"], row["name"]) for row in table("k")[1:3]] == [("0.2", "1.10"), ("0.3", "'=1+1")]
    config = cli("resume", "k/trial-0003", "--print-config").yaml()
    assert (config["betas"], config["extra"], config["augment"]["noise"]) == ([0.5, 0.6], {"depth": 2}, 0.3)


def test_classes_are_shown_as_they_were_written_and_python_may_give_them_as_they_are():
    space = {"optimizer": [torch.optim.Adam, {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}}]}
    rows = in_order(sweep(nested, "s", space, settings={"model": Net}, progress=False))
    assert rows[0]["optimizer"] == "torch.optim.adam.Adam" and json.loads(rows[1]["optimizer"]) == space["optimizer"][1]
    sweep(kinds, "k", {"lr": [1]}, settings={"colour": Colour.blue}, progress=False)
    assert received["colour"] is Colour.blue


def test_a_list_setting_needs_two_levels_and_a_sweep_without_scores_says_so(cli):  # noqa: F811
    cli(*command("betas: [0.9, 0.99]", recipe=kinds)).refused("betas takes a list", "[[1, 2], [3, 4]]")
    assert "no score to rank them by" in cli(*command("lr: [1]", recipe=kinds)).err


@pytest.mark.parametrize(
    ("space", "more", "words"),
    [
        ("lrr: [1, 2]", [], ["space.yaml", "did you mean 'lr'"]),
        ("lr: [0.1, 0.2]\nepochs: [1, 2, many]", [], ["space.yaml: epochs must be a whole number"]),
        ("lr: 0.1, 0.2", [], ["lr must be a number"]),
        ("lr: []", [], ["lr lacks a value"]),
        ("mode:", [], ["mode lacks a value"]),
        ("", [], ["the space space.yaml is empty"]),
        ("# nothing", [], ["varies nothing"]),
        ("lr: [1e-3, 0.001]", [], ["0.001 twice"]),
        ("lr: [1, 2]", ["--lr", 3], ["also set", "--lr"]),
        ("lr: {uniform: [0, 1]}", [], ["a grid cannot", "--search"]),
        ("lr: {uniform: [0, 1]}", ["--search", "tpe"], ["--trials"]),
        ("lr: {min: 0, max: 1}", [], ["unknown key 'min'", "uniform"]),
        ("lr: {log_uniform: [0, 1]}", [], ["above 0"]),
        ("lr: {uniform: [2, 1]}", [], ["the lower first"]),
        ("lr: {uniform: [1, 2, 3]}", [], ["not a range"]),
        ("lr: [1, 2]", ["--trials", 1], ["every combination"]),
        ("lr: [1, 2]", ["--search", "tpee"], ["did you mean 'tpe'"]),
        ("lr: [1, 2]", ["--seeds", 0], ["at least 1"]),
        ("lr: [1, 2]", ["--gpus", 99], ["GPU '99'"]),
        ("seed: [1, 2]", ["--seeds", 2], ["lists seeds already"]),
    ],
)
def test_a_wrong_space_is_refused_before_anything_is_written(cli, space, more, words):  # noqa: F811
    cli(*command(space, *more)).refused(*words)
    assert not Path("s").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"gpus": 1}, "a list of numbers"), ({"parallel": -1}, "at least 0"), ({"settings": "a.yaml"}, "must be a dict")],
)
def test_wrong_arguments_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        sweep(aim, "s", {"lr": [1]}, **options)


def test_a_changed_sweep_or_a_foreign_folder_is_refused(cli):  # noqa: F811
    assert cli(*command("lr: [0.1]")).status == 0
    before = folder_content("s")
    cli(*command("lr: [0.1, 0.2]")).refused("lr was 0.1 and is now [0.1, 0.2]")
    cli(*command("lr: [0.1]", "--epochs", 3)).refused("epochs was 2 and is now 3")
    cli(*command("lr: [0.1]", "--prune-trials")).refused("pruning was False")
    cli(*command("lr: [0.1]", folder="s/trial-0000")).refused("run.json but no sweep")
    assert folder_content("s") == before


def test_a_failed_trial_is_recorded_while_the_rest_go_on_and_can_be_tried_again(cli):  # noqa: F811
    Path("raise-0.1").touch()
    arguments = command("lr: [-1, 0.1, 0.2]", "--quiet")
    outcome = cli(*arguments)
    assert outcome.status == 0 and "trial-0001 failed: RuntimeError" in outcome.err
    assert column(in_order(table()), "state") == ["failed", "failed", "finished"]
    assert column(in_order(table()), "reason")[1] == "RuntimeError: =out of luck"
    assert "Invalid learning rate" in Path("s/failures/trial-0000.txt").read_text()
    Path("raise-0.1").unlink()
    assert cli(*arguments).status == 0 and len(starts()) == 2
    Path("s/failures/trial-0001.txt").unlink()
    assert cli(*arguments).status == 0
    assert column(in_order(table()), "state") == ["failed", "finished", "finished"]
    assert study().trials[1].value == pytest.approx(0.6)  # TPE and the pruner now go by its score
    outcome = cli(*command("lr: [-1]", folder="hopeless"))
    assert outcome.status == 1 and "every trial failed" in outcome.err


SHARED_MODEL = Weight()


def careless(lr: float = 0.1) -> Trainer:
    objective = onward.Objective(slope, torch.optim.SGD(SHARED_MODEL.parameters(), lr))
    return Trainer(SHARED_MODEL, objective, [torch.ones(1)], until="1 step", compute=CPU)


def test_no_trial_goes_on_from_the_weights_of_another():
    rows = in_order(sweep(careless, "s", {"lr": [1, 2]}, progress=False))
    assert column(rows, "state") == ["finished", "failed"] and "build the model inside" in rows[1]["reason"]


def limited(lr: float = 0.1) -> Trainer:
    return walker("2 steps", lr=lr, hooks=[onward.TimeLimit("1 h", per_job=True), Meddler(lr)])


def test_a_limit_on_the_job_counts_from_the_start_of_the_sweep(monkeypatch):
    clock = types.SimpleNamespace(time=lambda: time.time() + (4000 if len(starts()) > 1 else 0))
    monkeypatch.setattr("onward.tools.sweep.trial.time", clock)
    with pytest.raises(SystemExit, match="75"):
        sweep(limited, "s", {"lr": [1, 2, 3]}, progress=False)
    assert column(in_order(table()), "state") == ["finished", "unfinished"]


def test_a_script_must_guard_its_sweep_and_a_recipe_needs_a_name(monkeypatch):
    script = (
        "import onward\nfrom tests.support import walker\ndef job(lr: float = 1):\n    return walker('1 step', lr=lr)\n"
    )
    Path("mine.py").write_text(script + "onward.sweep(job, 's', {'lr': [1, 2]})\n")
    with pytest.raises(UsageError, match="__main__"):
        runpy.run_path("mine.py", run_name="__main__")
    Path("mine.py").write_text(
        script + "if __name__ == '__main__':\n    onward.sweep(job, 's', {'lr': [1, 2]}, parallel=0)\n"
    )
    runpy.run_path("mine.py", run_name="__main__")
    assert onward.load("s/trial-0001", "last").w == -2
    with pytest.raises(UsageError, match="top level"):
        sweep(lambda lr=1.0: aim(lr), "t", {"lr": [1]})
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UsageError, match=r"'\.\[sweep\]"):
        sweep(aim, "t", {"lr": [1]})


# Real processes.


def exits_with(arguments):
    sys.exit(main(arguments))


def dies_at_a_write(arguments, number):
    """SIGKILL at the n-th wait for the disk, of which each change to the sweep or to a run has one."""
    fsync, calls = os.fsync, iter(range(10**6))

    def counted(descriptor):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = counted
    exits_with(arguments)


def assert_same_sweep(first, second):
    assert table(second) == table(first)
    assert len(study(second).get_trials(states=[optuna.trial.TrialState.COMPLETE])) == len(table(first))
    assert len(list(Path(second).glob("trial-*"))) == len(table(first))
    for name in column(table(first), "trial"):
        assert_same_run(Path(first, name), Path(second, name))


@pytest.mark.filterwarnings("ignore:the last start was cut off")
def test_a_sweep_that_is_killed_again_and_again_ends_as_one_that_never_was():
    space, more = "lr: {uniform: [0, 1]}", ("--search", "random", "--trials", 2, "--seeds", 2, "--quiet")
    assert main(command(space, *more, folder="unbroken")) == 0
    arguments, chance = command(space, *more), random.Random(0)
    for number in [0, 0, 0, 1, *(chance.randrange(30) for _ in range(6))]:
        assert run(dies_at_a_write, arguments, number) == -signal.SIGKILL
        with open("s/optuna.log", "a") as journal:
            journal.write('{"op_code": 4, "worker_')
    assert main(arguments) == 0
    assert_same_sweep("unbroken", "s")


def test_two_workers_share_the_trials_and_one_takes_over_when_the_other_is_killed():
    space = "lr: [0.1, 0.2, 0.3, 0.4]"
    assert main(command(space, folder="unbroken")) == 0
    Path("starts.txt").unlink()
    for lr in (0.1, 0.2):
        Path(f"hold-{lr}").touch()
    with Job(exits_with, command(space)) as one, Job(exits_with, command(space)) as two:
        wait_until(lambda: Path("held-0.1").exists() and Path("held-0.2").exists())
        assert main(command(space)) == 0  # a third does the rest, and leaves theirs alone
        assert column(in_order(table()), "state") == ["unfinished", "unfinished", "finished", "finished"]
        one.kill()
        for lr in (0.1, 0.2):
            Path(f"hold-{lr}").unlink()
        assert two.wait() == 0
    assert len(starts()) == 5
    assert_same_sweep("unbroken", "s")


def test_a_signal_pauses_the_sweep():
    arguments = command("lr: [0.1, 0.2]")
    Path("hold-0.1").touch()
    with Job(exits_with, arguments) as job:
        wait_until(Path("held-0.1").exists)
        job.signal(signal.SIGUSR1)
        assert job.wait() == 128 + signal.SIGUSR1
    assert column(table(), "state") == ["unfinished"] and Path("s/trial-0000/checkpoints/step-00000003").exists()
    assert main(arguments) == 0
    assert column(table(), "state") == ["finished"] * 2


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_parallel_trials_run_at_once_and_pause_together_at_ctrl_c():
    space = "lr: [0.1, 0.2, 0.3, 0.4]"
    for lr in (0.1, 0.3):
        Path(f"hold-{lr}").touch()
    with Job(exits_with, command(space, parallel=2)) as job:
        wait_until(lambda: Path("held-0.1").exists() and Path("held-0.3").exists())
        job.signal(signal.SIGINT, group=True)
        assert job.wait() == 128 + signal.SIGINT
    workers = {int(pid) for pid, _ in starts()}
    assert len(workers - {job.pid}) == 2 and not any(map(is_alive, workers))
    assert column(in_order(table()), "state") == ["unfinished", "finished", "unfinished"]
    for name in ("trial-0000", "trial-0002"):
        assert json.loads(Path("s", name, "run.json").read_text())["status"] == "interrupted"
    for lr in (0.1, 0.3):
        Path(f"hold-{lr}").unlink()
    assert main(command(space)) == 0
    assert column(table(), "state") == ["finished"] * 4


def with_two_gpus(arguments):
    torch.cuda.device_count = lambda: 2
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,7"
    exits_with(arguments)


def test_a_worker_sees_one_of_the_gpus_of_the_job_and_dies_with_its_sweep():
    Path("hold-0.1").touch()
    with Job(with_two_gpus, command("lr: [0.1]", "--gpus", 1, parallel=None)) as job:
        wait_until(Path("held-0.1").exists)
        assert starts()[0][1] == "7"
        job.signal(signal.SIGKILL)
        wait_until(lambda: not is_alive(starts()[0][0]), timeout=30)


def test_a_trial_that_crashes_its_process_twice_has_failed_and_the_rest_go_on(capfd):
    Path("crash-0.1").touch()
    assert main(command("lr: [0.1, 0.2]", parallel=None)) == 0
    assert column(in_order(table()), "reason") == ["its process died twice, last of signal 11", "reached 2 epochs"]
    printed = capfd.readouterr().err
    assert len(starts()) == 3 and "in after_step" in printed and "trial-0000 from step" in printed


def test_a_recipe_in_a_notebook_works_but_not_in_parallel(monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(
        "from tests import support\ndef job(lr: float = 1):\n    return support.walker('1 step', lr=lr)", vars(notebook)
    )
    assert column(onward.sweep(notebook.job, "s", {"lr": [2]}, progress=False), "state") == ["finished"]
    with pytest.raises(UsageError, match="put it in a file"):
        sweep(notebook.job, "t", {"lr": [2]}, parallel=2)
