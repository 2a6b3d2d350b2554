"""Signals, full disks, damaged files, second trainers and exceptions."""

import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import Review, StoreError, UsageError, Validate, load_weights
from onward.checkpoints import tensor_files
from tests.support import (
    Crash,
    CrashAt,
    Noisy,
    assert_same_run,
    checkpoint_steps,
    classifier,
    classify,
    folder_content,
    lines,
    processes,
    tensorboard_events,
    walker,
)
from tests.support.crashing import At

ONE = [torch.ones(1)]


def status(run_dir):
    info = json.loads((run_dir / "run.json").read_text())
    return info["status"], info["reason"]


def with_workers(review=classify):
    loaders = [DataLoader(Noisy(size), 8, shuffle=True, num_workers=2) for size in (40, 32)]
    return classifier(data=loaders[0], validate=Validate(loaders[1]), review=review, log_every=50)


def signalled(run_dir, number, where, step):
    """Sends a signal to its whole process group, from inside backward or from a validation batch."""

    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        if ctx.step == step and where == "backward" and ctx.training:
            result.loss.register_hook(lambda _: os.killpg(0, number))
        if ctx.step == step and where == "validation" and not ctx.training:
            print("validation batch", flush=True)
            os.killpg(0, number)
        return result

    try:
        with_workers(review).fit(run_dir)
        print("the rest of the script")
    finally:
        print(f"{len(multiprocessing.active_children())} children")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with_workers().fit(path := tmp_path_factory.mktemp("unbroken"))
    return path


@pytest.mark.parametrize(
    ("number", "where", "step", "saved"),
    [
        *((number, "backward", 6, 7) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)),
        (signal.SIGTERM, "validation", 10, 10),
        (signal.SIGTERM, "validation", 15, 15),
    ],
)
def test_a_signal_saves_and_exits_cleanly(number, where, step, saved, unbroken, run_dir, tmp_path):
    with processes.Job(signalled, run_dir, number, where, step, output=tmp_path / "output") as job:
        assert job.wait() == 128 + number
        assert job.survivors() == []
    output = (tmp_path / "output").read_text()
    assert "Traceback" not in output and "the rest of the script" not in output and "0 children" in output
    most = 2 if where == "validation" else 0  # the pause may read one more, for the next start's proof
    assert most // 2 <= output.count("validation batch") <= most
    assert (checkpoint_steps(run_dir)[-1], status(run_dir)) == (saved, ("interrupted", number.name))
    assert all(line["split"] == "val" and line["step"] < saved for line in lines(run_dir))  # a pause only saves
    with_workers().fit(run_dir)
    assert_same_run(unbroken, run_dir)


def stuck(run_dir, ready):
    def review(model, batch, ctx):
        if ctx.step == 7:
            Path(ready).touch()
            time.sleep(300)
        return classify(model, batch, ctx)

    with_workers(review).fit(run_dir, progress=False)


def test_a_second_ctrl_c_exits_at_once_and_the_last_checkpoint_stands(unbroken, run_dir, tmp_path):
    with processes.Job(stuck, run_dir, tmp_path / "ready", output=tmp_path / "output") as job:
        processes.wait_until(lambda: (tmp_path / "ready").exists() and 5 in checkpoint_steps(run_dir))
        job.signal(signal.SIGINT, group=True)
        assert job.wait(0.5) is None
        job.signal(signal.SIGINT, group=True)
        assert job.wait() == 130
        processes.wait_until(lambda: not job.survivors(), timeout=4)  # left alone, a worker waits 5 s
    assert "Traceback" not in (tmp_path / "output").read_text()
    with_workers().fit(run_dir)
    assert_same_run(unbroken, run_dir)


def test_a_second_trainer_is_refused_and_a_killed_one_leaves_no_lock(unbroken, run_dir, tmp_path):
    with processes.Job(stuck, run_dir, tmp_path / "ready") as job:
        processes.wait_until(lambda: (tmp_path / "ready").exists() and 5 in checkpoint_steps(run_dir))
        before = folder_content(run_dir)
        with pytest.raises(StoreError, match="another trainer is running"):
            with_workers().fit(run_dir)
        assert folder_content(run_dir) == before
        workers = set(job.survivors()) - {job.pid}
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)  # so that they outlive the trainer, with whatever they inherited
        job.signal(signal.SIGKILL)
        assert job.wait() == -signal.SIGKILL
        assert workers and set(job.survivors()) == workers
        with_workers().fit(run_dir)
    assert_same_run(unbroken, run_dir)


class Interrupt(onward.Hook):
    def after_step(self, trainer):
        if trainer.step == 2:
            signal.raise_signal(signal.SIGINT)


def test_in_a_notebook_an_interrupt_saves_and_returns(monkeypatch):
    shell = type("Shell", (), {"kernel": object()})()
    monkeypatch.setitem(sys.modules, "IPython", type("IPython", (), {"get_ipython": staticmethod(lambda: shell)}))
    trainer = walker("5 steps", hooks=[Interrupt()])
    result = trainer.fit(progress=False)
    assert (result.step, result.reason, len(result.history)) == (2, "interrupted", 2)
    assert (trainer.fit(progress=False).step, trainer.model.w.item()) == (5, -5)


def test_handlers_are_restored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the paused run is saved
    before = signal.signal(signal.SIGUSR1, own := lambda *_: None)
    try:
        with pytest.raises(SystemExit, match="130"):
            walker("5 steps", hooks=[Interrupt()]).fit()
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_fit_works_off_the_main_thread(unbroken, run_dir):
    thread = threading.Thread(target=with_workers().fit, args=(run_dir,))
    thread.start()
    thread.join()
    assert_same_run(unbroken, run_dir)


def test_a_fit_beside_one_in_another_thread_is_refused_and_disturbs_nothing(run_dir, tmp_path):
    def others():
        with ThreadPoolExecutor() as pool, pytest.raises(onward.UsageError, match="in another thread"):
            pool.submit(second.fit, tmp_path / "second").result()
        assert walker("2 steps").fit().step == 2  # in the same thread

    second = classifier()
    classifier(hooks=[At(others, 3)]).fit(run_dir)
    assert not (tmp_path / "second").exists()
    with ThreadPoolExecutor() as pool:
        pool.submit(second.fit, tmp_path / "second").result()
    assert_same_run(tmp_path / "second", run_dir)


@pytest.mark.parametrize("work", ["evaluate", "predict"])
def test_another_thread_leaves_a_runs_generators_alone_and_is_recorded(work):
    def held(model, batch, ctx):
        begun.set()
        assert go_on.wait(60)
        return Review(model.w * batch.mean()) if work == "evaluate" else batch

    def review(model, batch, ctx):
        if len(draws) == 1 and beside:  # the other thread begins in this step, and ends in the next
            thread.start()
            assert begun.wait(60)
        elif len(draws) == 2 and beside:
            go_on.set()
            thread.join()
        draws.append(torch.rand(()).item())
        return Review(model.w * draws[-1])

    begun, go_on, draws, beside = threading.Event(), threading.Event(), [], False
    other = walker("1 step", review=held, predict=held)
    assert walker("4 steps", review=review, seed=0).fit(progress=False).inexact == []
    thread = threading.Thread(target=getattr(other, work), args=([torch.ones(1)] * 2,))
    alone, draws, beside = draws, [], True
    with pytest.warns(onward.OnwardWarning, match="not exact: another thread"):
        result = walker("4 steps", review=review, seed=0).fit(progress=False)
    assert draws == alone and len(result.inexact) == 1


def test_a_process_that_user_code_forks_can_still_be_terminated():
    class Fork(onward.Hook):
        def after_step(self, trainer):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(int)
                pool.apply_async(time.sleep, (300,))
                time.sleep(0.05)

    assert walker("1 step", hooks=[Fork()]).fit().step == 1


def out_of_room(run_dir, limit):
    class Fill(onward.Hook):
        def before_step(self, trainer):
            if trainer.step == 7:
                processes.wait_until(lambda: 5 in checkpoint_steps(run_dir))
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    trainer = with_workers()
    trainer.data = DataLoader(Noisy(), 8, shuffle=True)  # workers need room for shared memory
    trainer.validations[0].data = DataLoader(Noisy(32), 8, shuffle=True)
    trainer.hooks.append(Fill())
    try:
        trainer.fit(run_dir, progress=False)
    except StoreError as error:
        sys.exit(42 if os.strerror(errno.EFBIG) in str(error) else 1)


@pytest.mark.parametrize("limit", [120, 3000], ids=["in a log line", "in a checkpoint"])
def test_a_failed_write_stops_with_the_reason_and_the_last_checkpoint_stands(limit, unbroken, run_dir):
    assert processes.run(out_of_room, run_dir, limit) == 42
    assert checkpoint_steps(run_dir) == [0, 5]
    with_workers().fit(run_dir)
    assert_same_run(unbroken, run_dir)


def test_a_full_disk_under_the_tensors_is_reported_with_the_reason(run_dir, monkeypatch):
    real = tensor_files.save_file
    monkeypatch.setattr(tensor_files, "save_file", lambda tensors, path: real(tensors, path / "no" / "folder"))
    with pytest.raises(StoreError, match=r"could not write .*step-00000009.*No such file"):
        walker("9 steps").fit(run_dir)
    assert status(run_dir)[0] == "failed"


def test_a_background_save_holds_its_own_step_while_training_goes_on(run_dir, monkeypatch):
    went_on, real = threading.Event(), tensor_files.save_file

    def slow(tensors, path):
        assert "00000002" not in str(path) or went_on.wait(60)
        real(tensors, path)

    class Release(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 4:
                went_on.set()

    classifier("2 steps", validate=None).fit(run_dir.with_name("short"))
    monkeypatch.setattr(tensor_files, "save_file", slow)
    classifier("4 steps", validate=None, hooks=[Release()], save_every="2 steps").fit(run_dir)
    for part in ("model", "optimizers"):
        file = f"checkpoints/step-00000002/{part}.safetensors"
        assert (run_dir / file).read_bytes() == (run_dir.with_name("short") / file).read_bytes()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizers.safetensors", "state.json", "manifest.json"])
def test_a_damaged_newest_checkpoint_is_set_aside(damage, name, tmp_path, run_dir):
    classifier().fit(tmp_path / "unbroken")
    classifier("7 steps").fit(run_dir)
    damage(run_dir / "checkpoints" / "step-00000007" / name)
    with pytest.warns(onward.OnwardWarning, match=f"{name}.*set aside.*from step 5"):
        classifier().fit(run_dir)
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert any((run_dir / "checkpoints" / "damaged-1-step-00000007").iterdir())


def test_a_run_with_no_sound_checkpoint_is_refused_not_restarted(run_dir):
    walker("1 step").fit(run_dir)
    for file in run_dir.glob("checkpoints/*/model.safetensors"):
        flip_a_bit(file)
    before = folder_content(run_dir)
    for attempt in (lambda: walker("2 steps").fit(run_dir), lambda: load_weights(run_dir, 1)):
        with pytest.raises(StoreError, match="fails its checksum"):
            attempt()
    assert folder_content(run_dir) == before


def test_each_step_shows_once_after_a_kill_in_the_middle_of_a_line(run_dir):
    with pytest.raises(Crash):
        walker("10 steps", save_every="5 steps", hooks=[CrashAt(8)]).fit(run_dir)
    assert (lines(run_dir)[-1]["step"], checkpoint_steps(run_dir)) == (8, [0, 5])
    for file in (*run_dir.glob("*.jsonl"), *run_dir.glob("tensorboard/*")):
        file.write_bytes(file.read_bytes()[:-9])
    walker("10 steps").fit(run_dir)
    assert [line["step"] for line in lines(run_dir)] == list(range(1, 11))
    assert [event.step for event in tensorboard_events(run_dir).Tensors("train/loss")] == list(range(1, 11))
    assert [line["step"] for line in lines(run_dir, name="timings.jsonl") if line.get("event") == "resume"] == [5]


def test_a_newer_format_is_refused_by_name(run_dir):
    walker("1 step").fit(run_dir)
    info = run_dir / "run.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format": 99}))
    for attempt in (lambda: walker("2 steps").fit(run_dir), lambda: load_weights(run_dir)):
        with pytest.raises(StoreError, match=r"format version 99.*upgrade"):
            attempt()


@pytest.mark.parametrize(("name", "content"), [("thesis.tex", "mine"), ("run.json", "{}"), ("run.json", "{")])
def test_a_folder_that_holds_something_else_is_left_alone(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(StoreError, match=r"not a run folder|not valid JSON"):
            walker("1 step").fit(path)
    assert folder_content(tmp_path) == {name: content.encode()}


@pytest.mark.parametrize("url", [Path("memory://bucket/run"), "memory:/bucket/run"], ids=str)
def test_a_url_is_not_taken_for_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (walker("1 step").fit, load_weights, lambda url: walker("1 step").fit(start_from=url)):
        with pytest.raises(UsageError, match="is a URL that has lost a slash"):
            attempt(url)
    assert list(tmp_path.iterdir()) == []


def test_a_local_folder_that_is_named_like_a_url_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walker("1 step").fit(tmp_path / "memory:/bucket/run")
    assert walker("2 steps").fit("memory:/bucket/run").step == 2


def test_state_that_cannot_be_stored_is_named_at_the_start(run_dir):
    class Tracker(onward.Hook):
        def state_dict(self):
            return {"fine": 1, "nested": [{"handle": threading.Lock()}]}

        def load_state_dict(self, state):
            pass

    with pytest.raises(UsageError, match="'hooks/tracker/nested/0/handle' is of type lock"):
        walker("1 step", hooks=[Tracker()]).fit(run_dir)
    assert not run_dir.exists()


def test_an_exception_leaves_its_evidence_and_is_raised_unchanged(run_dir):
    error = KeyError("mine")

    class Fail(onward.Hook):
        def after_batch(self, trainer, batch, review, split):
            if trainer.step == 1:
                raise error

    def review(model, batch, ctx):
        return Review(model.w * batch["x"].sum(), output=[model.w * 2, threading.Lock()])

    with pytest.raises(KeyError) as raised:
        walker("3 steps", [{"x": torch.full((1,), 3.0), "id": "a"}], review=review, hooks=[Fail()]).fit(run_dir)
    assert raised.value is error
    saved = {file.stem: torch.load(file, weights_only=True) for file in run_dir.glob("failure/*.pt")}
    assert (saved["batch"], saved["weights"], saved["gradients"]) == ({"x": 3, "id": "a"}, {"w": -3}, {"w": 3})
    assert (saved["review"]["loss"], saved["outputs"][0]) == (-9, -6)
    assert saved["outputs"][1].startswith("<unlocked")
    assert "raise error" in (run_dir / "failure" / "traceback.txt").read_text()
    assert (status(run_dir), checkpoint_steps(run_dir)) == (("failed", "KeyError: 'mine'"), [0])


def test_an_exception_in_validation_leaves_its_batch_and_no_worker(run_dir):
    def review(model, batch, ctx):
        if ctx.step and not ctx.training:
            raise Crash
        return classify(model, batch, ctx)

    before = set(multiprocessing.active_children())
    with pytest.raises(Crash):
        with_workers(review).fit(run_dir)
    assert set(multiprocessing.active_children()) == before
    assert torch.load(run_dir / "failure" / "batch.pt")[0].shape == (8, 4)


def test_a_run_that_has_lost_its_checkpoints_keeps_its_records(run_dir):
    walker("2 steps").fit(run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    before = folder_content(run_dir)
    with pytest.raises(StoreError, match="has lost its checkpoints"):
        walker("2 steps").fit(run_dir)
    assert folder_content(run_dir) == before


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: flip_a_bit(folder / "model.safetensors")])
def test_a_run_goes_on_without_a_best_checkpoint_that_is_damaged(damage, run_dir):
    def fit(until):
        return walker(until, validate=Validate([-ONE[0]]), test=ONE, save_every="1 step").fit(run_dir)

    assert fit("6 steps").best.step == 2
    damage(run_dir / "checkpoints" / "step-00000002")
    with pytest.warns(onward.OnwardWarning, match="damaged"):
        assert fit("8 steps").test == {"loss": -8}
