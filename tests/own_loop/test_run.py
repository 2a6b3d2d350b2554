"""What a `Run` logs and keeps, what it refuses, and what it says of a loop that does not repeat itself."""

import gc
import json
import shutil
import signal
import subprocess
import weakref
from contextlib import suppress
from itertools import cycle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import onward
from onward.cli.main import main
from onward.tools.status import statuses
from tests.support import (
    Crash,
    Noisy,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    folder_content,
    lines,
    own_loops,
    processes,
    tensorboard_events,
)
from tests.support.own_loops import Killed, Script


def killed(shape, run_dir, stop, **options):
    with pytest.raises(Killed):
        shape(Script(run_dir, stop=stop, **options))


def inexact(run_dir):
    return json.loads((run_dir / "run.json").read_text()).get("inexact", [])


def test_the_log_has_means_by_sample_and_lines_of_other_splits_at_their_step(run_dir):
    with onward.Run(run_dir, {"notes": {}}, log_every=3, progress=False) as run:
        run.log("val", loss=9)
        for epoch in run.epochs(2):
            for batch in run.batches([torch.zeros(3), torch.full((1,), 4.0)]):
                run.log(value=batch.mean(), step_of_run=run.step)
            run.log(split="val", loss=torch.tensor(1.0 + epoch))
        run.log("test", loss=0.5)
    assert [(*line.values(),) for line in lines(run_dir)] == [
        (0, 0, "val", 9),
        (2, 1, "val", 1),
        (3, 1, "train", 4 / 7, 1),
        (4, 2, "val", 2),
        (4, 2, "test", 0.5),
        (4, 2, "train", 4, 3),
    ]
    result = json.loads((run_dir / "run.json").read_text())["result"]
    assert (result["best"], result["test"], run.step) == ({"step": 2, "epoch": 1, "score": 1}, {"loss": 0.5}, 4)
    assert [event.step for event in tensorboard_events(run_dir).Tensors("val/loss")] == [0, 2, 4]


def test_the_best_weights_are_those_that_were_scored_and_the_tools_read_the_run(run_dir, tmp_path, capsys):
    script, scored = Script(run_dir, monitor="dev/accuracy", keep=2, save_every="1 h"), {}
    with script.run() as run:
        for step, batch in zip(run.steps(5), script.loader(), strict=False):
            scored[step] = {name: value.clone() for name, value in script.model.state_dict().items()}
            run.log("dev", accuracy=[1, 5, 4, 2, 3][step])
            run.log("other", accuracy=9)
            script.learn(batch)
    assert_same_weights(onward.load_weights(run_dir), scored[1])
    assert_same_weights(onward.load_weights(run_dir, "last"), script.model.state_dict())
    assert checkpoint_steps(run_dir) == [0, 2, 3, 5]
    assert main(["status", str(run_dir)]) == 0 and "dev/accuracy 5 at step 2" in capsys.readouterr().out
    assert main(["report", str(run_dir), "--out", str(tmp_path / "report.html")]) == 0
    assert main(["export", str(run_dir), "--out", str(tmp_path / "best.safetensors")]) == 0
    assert_same_weights(onward.load_weights(tmp_path / "best.safetensors"), scored[1])


@pytest.mark.parametrize(
    "command", ["replay {} --step 1", "fork {} --run-dir {}2", "export {} --out {}.onnx --checkpoint last"]
)
def test_a_tool_that_needs_a_trainer_names_what_a_loop_can_do_instead(command, run_dir, capsys):
    with Script(run_dir).run() as run:
        list(run.steps(2))
    assert main([word.format(run_dir) for word in command.split()]) != 0
    assert "a loop of its own, without onward's Trainer, so run its script again" in capsys.readouterr().err


def test_each_pass_and_each_step_draws_anew(run_dir):
    with onward.Run(run_dir, {"notes": {}}, progress=False) as run:
        loader = run.batches(DataLoader(range(12), 4, shuffle=True))
        passes = [[(batch, torch.rand(()).item()) for batch in loader] for _ in run.epochs(2) for _ in range(2)]
    orders = {tuple(torch.cat([batch for batch, _ in steps]).tolist()) for steps in passes}
    assert [sorted(order) for order in orders] == [list(range(12))] * 4
    assert len({drawn for steps in passes for _, drawn in steps}) == run.step == 12
    assert (len(loader), loader.dataset) == (3, range(12))


def test_a_batch_that_fails_to_load_loses_no_step(run_dir):
    class Flawed(Noisy):
        def __getitem__(self, index):
            if index == self.flaw:
                raise Crash
            return super().__getitem__(index)

    def start(flaw):
        script, Flawed.flaw = Script(run_dir, save_every="1 h", log_every=1), flaw
        with script.run() as run:
            for number, batch in enumerate(run.batches(DataLoader(Flawed(20), 4))):
                script.learn(batch)
                run.log(number=number)

    with pytest.raises(Crash):
        start(13)
    assert checkpoint_steps(run_dir) == [0, 3]
    start(None)
    assert [line["number"] for line in lines(run_dir)] == [0, 1, 2, 3, 4]


class Counting(torch.optim.SGD):
    """It counts in an attribute, which its state dict does not have."""

    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        super().step()


def test_in_a_notebook_the_cell_goes_on_with_the_objects_that_ctrl_c_has_left(run_dir, tmp_path, monkeypatch):
    def cell(script, stop=None):
        with script.run() as run:
            for _ in run.epochs(2):
                for batch in run.batches(script.loader()):
                    script.learn(batch)
                    if run.step == stop:
                        signal.raise_signal(signal.SIGINT)
        return run.step

    def built(folder):
        script = Script(folder, save_every="1 h")
        script.optimizer = Counting(script.model.parameters(), momentum=0.5)
        return script

    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    unbroken, script, last = built(tmp_path / "unbroken"), built(run_dir), built(run_dir)
    assert [cell(unbroken), cell(script, 2), cell(script, 6), cell(last)] == [10, 3, 7, 10]
    assert last.result() == unbroken.result()


def test_it_holds_nothing_once_it_is_over(run_dir):
    own_loops.scheduler_after_epoch(script := Script(run_dir, length=1))
    model, script = weakref.ref(script.model), None
    gc.collect()
    assert model() is None


def edited(script, smoothing=0.0, momentum=0.5, batch_size=4, size=20, lr=0.05, gamma=0.5):
    script.optimizer = torch.optim.Adam(script.model.parameters(), lr)
    scheduler, teacher = lr_scheduler.ExponentialLR(script.optimizer, gamma), script.network()
    loader = script.loader(size, batch_size)
    with script.run(scheduler=scheduler, teacher=teacher) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(loader):
                script.optimizer.zero_grad()
                script.backward(torch.nn.functional.cross_entropy(script.model(x), y, label_smoothing=smoothing))
                script.optimizer.step()
                teacher[0].weight.data.lerp_(script.model[0].weight.data, momentum)
            scheduler.step()


@pytest.mark.parametrize(
    ("edit", "said", "stop"),
    [
        ({"smoothing": 0.1}, "step 1 gave the optimizer's gradient norm", 2),
        ({"momentum": 0.6}, "differs in what its update does", 4),
        ({"batch_size": 5}, "train.batch_size was 4 and is now 5", 4),
        ({"size": 24}, "the train data is not the data that it began with", 4),
        ({"lr": 0.01}, "lr at the start of its schedule was 0.05 and is now 0.01", 8),
    ],
)
def test_an_edit_is_refused_although_no_loss_is_logged_and_can_be_accepted(edit, said, stop, run_dir):
    killed(edited, run_dir, stop, save_every=2)
    before = folder_content(run_dir)
    with pytest.raises(onward.UsageError, match=said):
        edited(Script(run_dir), **edit)
    assert folder_content(run_dir) == before
    edited(script := Script(run_dir, accept_changes=True), **edit)
    assert script.optimizer.param_groups[0]["lr"] == pytest.approx(edit.get("lr", 0.05) / 4)


def test_a_finished_run_refuses_another_model_and_an_extended_one_other_data_too(run_dir):
    def start(epochs, size=20, layer=torch.nn.ReLU, **options):
        script = Script(run_dir, **options)
        script.model[2], loader = layer(), script.loader(size)
        with script.run() as run:
            for _ in run.epochs(epochs):
                for batch in run.batches(loader):
                    script.learn(batch)
        return run.step

    start(2)
    before = folder_content(run_dir)
    for epochs, edit, said in (
        (2, {"layer": torch.nn.Tanh}, "now has .*Tanh"),
        (3, {"layer": torch.nn.Tanh}, "now has .*Tanh"),
        (3, {"size": 24}, "not the data that it began with"),
    ):
        with pytest.raises(onward.UsageError, match=said):
            start(epochs, **edit)
        assert folder_content(run_dir) == before
    assert [start(3), start(4, size=24, accept_changes=True)] == [15, 21]
    assert '"verified"' not in (run_dir / "timings.jsonl").read_text()


@pytest.mark.parametrize("wrap", [iter, lambda turns: (turn for turn in turns)])
@pytest.mark.parametrize("where", ["step", "validation", "step, and then break"])
def test_an_exception_that_the_script_catches_does_not_finish_the_run(where, wrap, run_dir, tmp_path):
    def start(folder, fails):
        script = Script(folder, save_every=2)
        with script.run() as run, suppress(Crash):
            for epoch in run.epochs(3):
                try:
                    for batch in wrap(run.batches(script.loader())):
                        script.learn(batch)
                        if fails and run.step == 7 and "step" in where:
                            raise Crash
                except Crash:
                    if "break" in where:
                        break
                    raise
                if fails and epoch == 1:
                    raise Crash

    with pytest.warns(onward.OnwardWarning, match="the run is not finished"):
        start(run_dir, True)
    assert json.loads((run_dir / "run.json").read_text())["status"] == "failed"
    start(run_dir, False)
    start(tmp_path / "unbroken", False)
    assert_same_run(run_dir, tmp_path / "unbroken")


def test_a_run_finishes_if_its_loop_goes_on_after_an_exception_or_drops_its_iterator(run_dir):
    def take_one(run):
        batches = iter(run.batches([1, 2]))
        return next(batches)

    with onward.Run(run_dir, {"notes": {}}, progress=False) as run:
        for _ in run.epochs(2):
            with suppress(Crash):
                for _ in run.batches([1, 2]):
                    raise Crash
        take_one(run)
    assert (json.loads((run_dir / "run.json").read_text())["status"], run.step) == ("finished", 3)


def test_a_refusal_cannot_be_swallowed_by_the_loop(run_dir):
    def shape(script, scale):
        with script.run() as run, suppress(Exception):
            for x, y in run.batches(script.loader()):
                script.learn((x * scale, y))

    with pytest.raises(SystemExit):
        shape(Script(run_dir, stop=2, pause=True), 1)
    with pytest.raises(onward.UsageError, match="step 3 gave"):
        shape(Script(run_dir), 2)


def test_a_limit_in_the_config_is_free_and_one_behind_a_break_needs_consent(run_dir, tmp_path):
    def shape(script, most):
        with script.run() as run:
            for step in run.steps(script.length):
                script.learn(next(iter(script.loader())))
                if step + 1 == most:
                    break
        return run.step

    def start(steps, most, **options):
        return shape(Script(run_dir, length=steps, config={"steps": steps, "most": most}, **options), most)

    assert [start(2, 4), start(6, 4), start(7, 4)] == [2, 4, 4]
    with pytest.raises(onward.UsageError, match="most was 4 and is now 5"):
        start(7, 5)
    assert start(7, 5, accept_changes=True) == 5


def unseeded(script):
    with script.run() as run:
        for _ in run.epochs(2):
            for number, (x, y) in enumerate(run.batches(script.loader())):
                script.learn((x + torch.tensor(np.random.default_rng().random((4, 4))).float(), y))
                run.log(number=number)


def prefetching(script):
    data = Noisy()
    with script.run() as run:
        rows = torch.arange(4)
        for _ in run.steps(10):
            script.learn((data.x[rows], data.y[rows]))
            rows = torch.randint(40, (4,))
            run.log(number=run.step % 5)


@pytest.mark.parametrize(
    ("shape", "stop", "said"),
    [
        (unseeded, 2, "does not repeat itself"),
        (unseeded, 4, "does not repeat itself"),
        (prefetching, 4, "carries rows"),
    ],
)
def test_a_loop_that_does_not_repeat_itself_goes_on_with_each_step_counted_once(shape, stop, said, run_dir):
    killed(shape, run_dir, stop, save_every=2, log_every=1)
    with pytest.warns(onward.OnwardWarning) as warned:
        shape(script := Script(run_dir, log_every=1))
    assert said in " ".join(str(warning.message) for warning in warned) and len(inexact(run_dir)) == 1
    assert [line["number"] for line in lines(run_dir)] == [0, 1, 2, 3, 4] * 2
    assert script.optimizer.state_dict()["state"][0]["step"] == script.model[1].num_batches_tracked == 10


def counting(script):
    with script.run() as run:
        done = 0
        for _ in run.epochs(3):
            for batch in run.batches(script.loader(40)):
                done += 1
                script.optimizer.param_groups[0]["lr"] = 0.001 * done
                run.log(loss=script.learn(batch))


def test_a_schedule_that_would_begin_again_with_its_counter_is_refused(run_dir):
    killed(counting, run_dir, 4, save_every=2)
    with pytest.raises(onward.UsageError, match=r"the loop carries done from step to step.*run\.step"):
        counting(Script(run_dir))


class CountingTrainer:
    def __init__(self, script):
        self.done = 0
        with script.run() as run:
            for batch in run.batches(script.loader(80)):
                script.learn(batch)
                self.done += 1
                if self.done == 6:
                    break


def test_a_run_that_a_reset_counter_may_have_ended_too_late_is_not_exact(run_dir):
    killed(CountingTrainer, run_dir, 4, save_every=2)
    killed(CountingTrainer, run_dir, 4, save_every=2)
    with pytest.warns(onward.OnwardWarning, match=r"reset the counter self\.done.*run\.step"):
        CountingTrainer(Script(run_dir))
    assert len(inexact(run_dir)) == 1


def numbered(script):
    number = 0
    with script.run() as run:
        for index, batch in enumerate(run.batches(script.loader(80))):
            script.learn(batch)
            number = index + 1
            if number == 6:
                break


def equal_by_chance(script):
    chosen = 0
    with script.run() as run:
        for batch in run.batches(script.loader(80)):
            script.learn(batch)
            chosen = 3
            if run.step == chosen + 2:
                break


@pytest.mark.parametrize("shape", [numbered, equal_by_chance])
def test_a_variable_that_only_had_the_number_of_steps_is_no_reset_counter(shape, run_dir, tmp_path):
    shape(Script(tmp_path / "unbroken"))
    killed(shape, run_dir, 4, save_every=2)
    shape(Script(run_dir))
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert inexact(run_dir) == []


def summing(script):
    with script.run() as run:
        for _ in run.epochs(3):
            total = 0.0
            for batch in run.batches(script.loader(40)):
                total += script.learn(batch).item()
            run.log("val", loss=total)


def keeping_its_best(script):
    best = 9.0
    with script.run() as run:
        for _ in run.epochs(3):
            for batch in run.batches(script.loader(40)):
                script.learn(batch)
            best = min(best, script.validate().item())


def cycling(script):
    batches = cycle(script.loader())
    with script.run() as run:
        for _ in run.steps(1000):
            script.learn(next(batches))


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
@pytest.mark.parametrize(
    ("shape", "said"),
    [
        (
            own_loops.accumulation,
            ["exact: resumed at step 7, the script has the same state and the same log at step 13"],
        ),
        (keeping_its_best, ["exact: resumed at step 7", "but a restart resets best."]),
        (counting, ["not exact: resumed at step 7, the script fails", "carries done"]),
        (
            summing,
            ["learns the same up to step 13, but logs otherwise", "at step 10, the val loss was", "carries total"],
        ),
        (cycling, ["differs at step 13 in the model, the optimizer", "carries batches"]),
    ],
)
def test_a_rehearsal_tells_whether_a_script_resumes_exactly(shape, said, run_dir, monkeypatch, capsys):
    def in_this_process(command, env, **_):
        with monkeypatch.context() as patch, pytest.raises((SystemExit, onward.UsageError)) as ended:
            patch.setenv("ONWARD_REHEARSAL", env["ONWARD_REHEARSAL"])
            shape(Script(run_dir))
        return subprocess.CompletedProcess(command, int(ended.type is not SystemExit), "")

    monkeypatch.setattr("onward.tools.rehearse.subprocess", type("", (), vars(subprocess) | {"run": in_this_process}))
    assert main(["rehearse", "python", "train.py", "--help"]) == (
        shape not in (own_loops.accumulation, keeping_its_best)
    )
    printed = capsys.readouterr().out
    assert [text for text in said if text not in printed] == [] and not run_dir.exists(), printed


def without_optimizer(script):
    other = torch.optim.SGD(script.model.parameters(), 0.1)
    with script.run() as run:
        for batch in run.batches(script.loader()):
            torch.optim.SGD(script.model.parameters(), 0.1).step()  # one that lives for a step is no mistake
            script.learn(batch)
            if run.step > 1:
                other.step()


def without_scheduler(script):
    scheduler = lr_scheduler.StepLR(script.optimizer, 30)
    with script.run() as run:
        for batch in run.batches(script.loader()):
            script.learn(batch)
        scheduler.step()


def without_scaler(script):
    scaler = torch.amp.GradScaler("cpu")
    with script.run() as run:
        for batch in run.batches(script.loader()):
            script.backward(scaler.scale(script.loss(batch)))
            scaler.step(script.optimizer)


def in_block(body, **state):
    def shape(script):
        with script.run(**state) as run:
            body(run)

    return shape


def in_step(body):
    return in_block(lambda run: [body(run) for _ in run.steps(3)])


def after_block(script):
    with script.run() as run:
        batches = run.batches(script.loader())
        list(batches)
    list(batches)


@pytest.mark.parametrize(
    ("shape", "said", "passes"),
    [
        (without_optimizer, "the loop's SGD is not in the Run's state", 4),
        (without_scheduler, "the loop's StepLR is not in the Run's state", 1),
        (without_scaler, "the loop's GradScaler is not in the Run's state", 1),
        (after_block, "belongs inside the block", 0),
        (lambda script: onward.Run(script.run_dir, {"notes": []}).batches([1]), "run.batches belongs inside", 0),
        (in_block(lambda run: None), "had no loop", 0),
        (in_block(lambda run: run.epochs("10")), r"run.epochs takes what range does", 0),
        (in_block(lambda run: None, best=0.0), r"'best' is of type float.*notes\['best'\]", 0),
        (in_block(lambda run: None, data=iter([1])), "'data' is an iterator", 0),
        (in_block(lambda run: list(zip(run.batches([1, 2]), run.batches([1, 2])))), r"run.batches\(zip", 0),  # noqa: B905
        (in_step(lambda run: run.log(report={"a": 1})), "'report' is of type dict, which cannot be logged", 0),
        (in_step(lambda run: run.log({"loss": 1})), "takes the name of a split", 0),
        (in_step(lambda run: run.log(epoch=1)), "cannot take 'epoch'", 0),
    ],
)
def test_a_mistake_is_told_at_once(shape, said, passes, run_dir):
    with pytest.raises(onward.UsageError, match=said):
        shape(script := Script(run_dir))
    assert script.passes == passes


def test_a_script_that_has_failed_with_no_step_saved_may_be_mended_freely(run_dir, tmp_path):
    for _ in range(2):
        with pytest.raises(onward.UsageError, match="StepLR is not in"):
            without_scheduler(Script(run_dir))
    for folder in (run_dir, tmp_path / "new"):
        own_loops.two_optimizers(Script(folder, length=1, save_every="1 h"))
    assert_same_run(tmp_path / "new", run_dir)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"compute": onward.Compute(precision="bf16")}, "cannot take Compute's precision"),
        ({"save_every": "1 epoch"}, "save_every is '1 epoch', which this loop does not count"),
        ({"monitor": "goodness"}, "pass mode="),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, said, run_dir):
    with pytest.raises(onward.UsageError, match=said):
        own_loops.own_batches(Script(run_dir, **options))
    assert not run_dir.exists()


def test_weights_that_are_not_finite_are_not_saved(run_dir):
    script = Script(run_dir)
    with pytest.raises(onward.NonFiniteError), script.run() as run:
        for x, y in run.batches(script.loader()):
            script.learn((x * (float("nan") if run.step == 2 else 1), y))
    assert checkpoint_steps(run_dir)[-1] == 2


def test_it_goes_on_from_a_bucket_on_another_machine(tmp_path, monkeypatch):
    own_loops.scheduler_after_epoch(unbroken := Script(tmp_path / "unbroken", save_every="1 h", length=2))
    url = f"file://{tmp_path}/bucket"
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "first"))
    with pytest.raises(SystemExit):
        own_loops.scheduler_after_epoch(Script(url, stop=7, pause=True, save_every="1 h", length=2))
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "second"))
    own_loops.scheduler_after_epoch(resumed := Script(url, save_every="1 h", length=2))
    assert (resumed.passes, resumed.result(), statuses([url])[0].verified) == (3, unbroken.result(), 1)


def test_a_start_on_another_machine_is_checked_although_the_checkpoint_went_up_before_the_next_step(
    tmp_path, monkeypatch
):
    bucket = tmp_path / "bucket"

    def train(machine, power):
        monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / machine))
        script = Script(f"file://{bucket}", save_every=3)
        with script.run() as run:
            for batch in run.batches(script.loader()):
                if machine == "first" and run.step == 3:
                    run._session.core.checkpointer.wait()
                    run._session.core.folder.mirror.wait()
                if machine == "first" and run.step == 4:
                    processes.wait_until(lambda: b'"step": 3' in (bucket / "witnesses.jsonl").read_bytes(), 20)
                    shutil.copytree(bucket, tmp_path / "as a kill leaves it")
                script.backward(script.loss(batch) ** power)
                script.optimizer.step()

    train("first", 1)
    shutil.rmtree(bucket)
    (tmp_path / "as a kill leaves it").rename(bucket)
    with pytest.raises(onward.UsageError, match=r"step 4 .*Use a new folder, or pass accept_changes"):
        train("second", 2)
