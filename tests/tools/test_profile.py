"""`onward profile`, with bottlenecks planted on a clock that moves only when it is told to."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from onward import Hook, UsageError
from onward.cli.main import main
from onward.tools.profile import profile
from onward.tools.profile_report import Operator, Profile, Setup
from tests.support import CPU, Crash, CrashAt, slope, walker


@pytest.fixture
def planted(monkeypatch):
    """Builds a trainer whose phases take the given seconds."""
    now = [0.0]
    monkeypatch.setattr("onward.metrics.timer.perf_counter", lambda: now[0])

    def build(until="1000 steps", **costs):
        def spend(phase, value=None):
            now[0] += costs.get(phase, 0) * (100 if torch.autograd._profiler_enabled() else 1)
            return value

        def review(model, batch, ctx):
            result = spend("forward", slope(model, batch, ctx))
            result.loss.register_hook(lambda _: spend("backward"))
            return result

        class Slow(Hook):
            def after_step(self, trainer):
                spend("other")

        data = DataLoader(torch.ones(2000), collate_fn=lambda rows: spend("loading", torch.stack(rows)))
        compute = replace(CPU, move=lambda batch, device: spend("transfer", batch))
        trainer = walker(until, data, review=review, hooks=[Slow()], compute=compute)
        trainer.objectives[""].optimizers[""].register_step_post_hook(lambda *_: spend("update"))
        return trainer

    return build


@pytest.mark.parametrize(
    ("phase", "words"),
    [
        ("loading", ("loading takes 90 % of a step: ", "num_workers")),
        ("transfer", ("transfer takes 90 % of a step: ", "smaller tensors")),
        ("forward", ("forward and backward take 92 % of a step: ", "accelerator")),
        ("backward", ("forward and backward take 92 % of a step: ", "accelerator")),
        ("update", ("the update takes 90 % of a step: ", "fused")),
        ("other", ("hooks, logging and the loop take 90 % of a step: ", "(Slow)")),
    ],
)
def test_a_planted_bottleneck_is_named_without_the_profilers_overhead(planted, tmp_path, phase, words):
    costs = dict.fromkeys(["loading", "transfer", "forward", "backward", "update", "other"], 0.002) | {phase: 0.09}
    found = profile(planted(**costs), tmp_path / "trace.json", steps=4)
    assert found.phases == pytest.approx(costs)
    (advice,) = found.advice()
    assert advice.startswith(words[0]) and words[1] in advice
    assert "a step takes 100.00 ms on cpu" in str(found) and advice in str(found)


@pytest.mark.parametrize(
    ("until", "seconds", "steps", "expected"),
    [(1000, 0.01, None, (50, 5)), (1000, 3, None, (4, 5)), (1000, 3, 7, (7, 5)), (10, 0.01, 20, (4, 3))],
)
def test_the_steps_are_bounded_by_number_by_time_and_by_the_run(planted, tmp_path, until, seconds, steps, expected):
    found = profile(planted(f"{until} steps", forward=seconds), tmp_path / "trace.json", steps=steps)
    assert (found.timed, found.traced) == expected


def advice_for(phases, **setup):
    plain = Setup("cpu", workers=0, cores=8, tuned=False, compiled=False, mixed=False, hooks=[])
    operators = [Operator("aten::convolution_backward", 0.01, 4)]
    return Profile(1, phases, operators, replace(plain, **setup), "trace.json", 1).advice()


def test_the_advice_is_ordered_and_leaves_out_what_is_in_use():
    phases = {"forward": 0.39, "loading": 0.61}
    first, second = advice_for(phases)
    assert first.startswith("loading takes 61 % of a step: raise num_workers (now 0, on 8 cores)")
    assert "tune=True" in second and "bf16" not in second
    assert "raise num_workers" not in advice_for(phases, workers=7)[0]
    assert "bf16" in advice_for(phases, device="cuda")[1]
    assert "Compute(" not in " ".join(advice_for(phases, device="cuda", tuned=True, mixed=True, compiled=True))


def test_a_failure_reaches_the_caller_and_keeps_the_earlier_trace(tmp_path):
    (trace := tmp_path / "trace.json").write_text("earlier")
    with pytest.raises(Crash):
        profile(walker("100 steps", hooks=[CrashAt(6)]), trace, steps=1, overwrite=True)
    assert trace.read_text() == "earlier"


def test_a_run_of_two_steps_is_refused(tmp_path):
    with pytest.raises(UsageError, match="at least 3 steps"):
        profile(walker("2 steps"), tmp_path / "trace.json")


def test_the_command_writes_a_chrome_trace_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["profile", "digits", "--timed-steps", "2", "--lr", "0.01"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [".onward-outputs", "onward-trace.json"]
    names = [event.get("name", "") for event in json.loads((tmp_path / "onward-trace.json").read_text())["traceEvents"]]
    assert {name for name in names if name.startswith("step ")} == {f"step {number}" for number in range(6, 11)}
    operators = [line.split(" x   ")[1] for line in capsys.readouterr().out.splitlines() if " x   " in line]
    assert len(operators) == 5 and not any(name.startswith("step ") for name in operators)
    assert "aten::addmm" in names and set(operators) <= set(names)


@pytest.mark.parametrize("command", ["profile", "check"])
def test_the_help_lists_the_settings_of_a_recipe_that_is_named(capsys, command):
    for recipe in [], ["digits"]:
        assert main([command, *recipe, "--help"]) == 0
        assert ("--batch-size" in capsys.readouterr().out) == bool(recipe)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a recipe"),
        (["digits", "--timed-steps", "0"], "timed steps"),
        (["digits", "--timed-steps", "few"], "--timed-steps"),
        (["digits", "--out", "notes.txt"], "ends in .json"),
        (["digits", "--out", "notes.txt/trace.json"], "notes.txt"),
    ],
)
def test_bad_arguments_get_one_error(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["profile", *arguments]) in (1, 2)
    assert complaint in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"
