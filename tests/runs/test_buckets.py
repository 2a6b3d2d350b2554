"""Runs at URLs: on a real S3 server where that makes a difference, and otherwise at file:// URLs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import onward
from onward import Keep, OnwardWarning, StoreError, UsageError, load_weights
from onward.runs.remote import fence, object_store, upload_thread
from tests.checkpoints import test_frozen
from tests.support import (
    Crash,
    CrashAt,
    assert_same_run,
    assert_same_weights,
    buckets,
    checkpoint_steps,
    classifier,
    crashing,
    folder_content,
    processes,
    released,
    scripted,
    tensorboard_events,
    walker,
)
from tests.support.buckets import download, index_at, keys_at, steps_at, stray_keys
from tests.support.cli import cli, named, small  # noqa: F401
from tests.support.crashing import At

# ruff: noqa: F811


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """Gives the next start an empty disk."""
    disks = (tmp_path / f"disk-{number}" for number in range(1000))

    def move():
        monkeypatch.setenv("ONWARD_CACHE", str(disk := next(disks)))
        return disk

    return move


@pytest.fixture
def on_disk(tmp_path, new_machine):
    new_machine()
    return f"file://{tmp_path}/bucket/run"


@pytest.fixture(params=["file", "s3"])
def url(request, on_disk):
    return on_disk if request.param == "file" else request.getfixturevalue("s3").url()


def job(until="3 epochs", *hooks, **options):
    return classifier(until, hooks=[onward.EMA(0.5), *hooks], **{"save_every": 4} | options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job().fit(folder := tmp_path_factory.mktemp("unbroken"), progress=False)
    return folder


def until_uploaded(url, step):
    """A hook that waits before the next step."""

    class Waits(onward.Hook):
        def before_step(self, trainer):
            if trainer.step == step:
                processes.wait_until(lambda: step in steps_at(url))

    return Waits()


@pytest.mark.long
def test_a_new_machine_goes_on_from_the_bucket(url, new_machine, unbroken, tmp_path):
    for step in (6, 13):
        with pytest.raises(Crash):
            job("3 epochs", CrashAt(step)).fit(url)
        disk = new_machine()
    trainer = job()
    result = trainer.fit(url)
    copy = download(url, tmp_path / "copy")
    assert_same_run(unbroken, copy)
    crashing.assert_restarts_agree(copy)
    assert [event.step for event in tensorboard_events(copy).Tensors("val/loss")] == [5, 10, 15]
    assert (steps_at(url)[0], steps_at(url)[-1], stray_keys(url)) == (0, 15, set())
    assert list(disk.rglob("*.safetensors")) == []  # a finished run frees the disk
    assert_same_weights(trainer.weights(), load_weights(unbroken))
    before = index_at(url)
    assert job().fit(url) == result
    assert index_at(url) == before


def test_any_other_file_system_of_fsspec(new_machine, unbroken, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    for until in ("1 epoch", "3 epochs"):
        new_machine()
        job(until).fit(url)
    assert_same_run(unbroken, download(url, tmp_path / "copy"))
    assert "has no conditional writes" in (tmp_path / "copy" / "log.txt").read_text()


@pytest.mark.filterwarnings("ignore:the last start was cut off")
def test_the_bucket_can_be_resumed_after_each_single_write(on_disk, new_machine, tmp_path, monkeypatch):
    def short(*hooks):
        return scripted([3, 1, 2, 0], hooks=hooks, test=[torch.ones(1)], save_every=1)

    def copying(method):
        def call(*arguments):
            method(*arguments)
            if not re.search("safetensors|state|lines", str(arguments[1])):
                states.append(shutil.copytree(tmp_path / "bucket" / "run", tmp_path / f"state-{len(states)}"))

        return call

    states = []
    short().fit(tmp_path / "local", progress=False)
    with monkeypatch.context() as patch:
        for name in ("put", "delete"):
            patch.setattr(object_store.FileStore, name, copying(getattr(object_store.FileStore, name)))
        short(*(until_uploaded(on_disk, step) for step in (0, 2))).fit(on_disk, progress=False)
    assert len(states) > 20
    for state in states:
        new_machine()
        short().fit(f"file://{state}", progress=False)
        assert_same_run(tmp_path / "local", download(f"file://{state}", f"{state}-copy"))


def test_kills_during_uploads_with_the_disk_wiped(s3, tmp_path):
    url = s3.url()
    crashing.frozen_base().fit(tmp_path / "unbroken", progress=False)
    assert buckets.kill_until_done("frozen_base", url, s3, tmp_path, seed=0, most=2) == 2
    assert_same_run(tmp_path / "unbroken", download(url, tmp_path / "copy"))


def _pauses(url, cache):
    os.environ["ONWARD_CACHE"] = cache
    job("3 epochs", At(lambda: os.kill(os.getpid(), signal.SIGTERM), 7)).fit(url, progress=False)


def test_a_pause_waits_for_its_upload(on_disk):
    assert processes.run(_pauses, on_disk, os.environ["ONWARD_CACHE"]) == 128 + signal.SIGTERM
    assert steps_at(on_disk)[-1] == 7
    assert json.loads(Path(on_disk.removeprefix("file://"), "run.json").read_text())["status"] == "interrupted"


def test_slow_uploads_hold_no_step_up_and_skip_all_but_the_newest_and_the_kept(on_disk, monkeypatch):
    put, uploaded, under_way, trained = object_store.ObjectStore.put, [], threading.Event(), threading.Event()

    def slow(self, key, *rest):
        if key.startswith("checkpoints/step-00000001"):
            under_way.set()
            assert trained.wait(60)
        if key.endswith("manifest.json"):
            uploaded.append(int(key[17:25]))
        put(self, key, *rest)

    def finish():
        trainer.weights("last")  # waits for the save of step 19
        trained.set()

    monkeypatch.setattr(object_store.ObjectStore, "put", slow)
    hooks = [until_uploaded(on_disk, 0), At(lambda: under_way.wait(60), 2), At(finish, 20)]
    trainer = walker("20 steps", hooks=hooks, save_every=1, keep=Keep(every="8 steps"))
    trainer.fit(on_disk)
    assert sorted(set(uploaded) - {19}) == [0, 1, 8, 16, 20]
    assert uploaded[2] >= 19 and uploaded.index(16) < uploaded.index(8)  # the newest first
    assert [load_weights(on_disk, step)["w"] for step in (8, 16, 20)] == [-8, -16, -20]


def test_frozen_weights_go_up_once_also_from_a_new_machine(on_disk, new_machine):
    for until in ("2 steps", "4 steps"):
        new_machine()
        trainer = test_frozen.job(until)
        trainer.fit(on_disk, progress=False)
    assert steps_at(on_disk) == [0, 1, 2, 3, 4]
    assert sum(map(len, folder_content(on_disk.removeprefix("file://")).values())) < 4.5 * 2**20
    assert_same_weights(load_weights(on_disk, 4), trainer.model.state_dict())


@pytest.mark.long
def test_a_last_upload_that_fails_says_where_the_run_is(s3, unbroken, tmp_path, monkeypatch):
    """The server is killed in the middle of the last checkpoint's upload."""
    url, put = s3.url(), object_store.ObjectStore.put

    def killing(self, key, *rest):
        if key.endswith("step-00000015/state.json") and not killed:
            killed.append(s3.kill())
        put(self, key, *rest)

    killed = []
    monkeypatch.setattr(object_store.ObjectStore, "put", killing)
    monkeypatch.setattr(upload_thread, "PATIENCE", 0.5)
    try:
        with (
            pytest.warns(OnwardWarning, match="tried again"),
            pytest.raises(StoreError, match=f"last upload could not be made.*{tmp_path}/cache/run-.*/run;"),
        ):
            job().fit(url)
        with pytest.raises(StoreError, match=f"could not read {url}"):  # and it is not taken for a new run
            job().fit(url)
    finally:
        s3.start()
    assert 15 not in steps_at(url)
    job("3 epochs", CrashAt(14)).fit(url)  # it takes no step
    assert_same_run(unbroken, download(url, tmp_path / "copy"))
    assert stray_keys(url) == set()


def test_training_goes_on_through_an_outage(on_disk, unbroken, tmp_path):
    folder, log = tmp_path / "bucket", Path(os.environ["ONWARD_CACHE"])

    def fail():
        folder.rename(tmp_path / "away")
        folder.symlink_to(folder)

    def mend():
        processes.wait_until(lambda: "tried again" in next(log.glob("*/run/log.txt")).read_text())
        folder.unlink()
        (tmp_path / "away").rename(folder)

    idle = At(lambda: wait_for_mirror(trainer), 3)
    trainer = job("3 epochs", idle, At(fail, 3), At(mend, 12))
    with pytest.warns(OnwardWarning, match="could not read file://.*training goes on") as caught:
        trainer.fit(on_disk)
    assert len(caught) == 1
    assert_same_run(unbroken, download(on_disk, tmp_path / "copy"))


def wait_for_mirror(trainer):
    trainer.weights("last")  # waits for the save
    trainer._fit_state.folder.mirror.wait()


def test_wrong_keys_and_a_missing_bucket_are_refused_before_the_first_step(s3, monkeypatch, cli):
    url = s3.url()
    with pytest.raises(UsageError, match="there is no bucket 'absent'"):
        walker("1 step", hooks=[CrashAt(0)]).fit("s3://absent/run")
    assert not s3.file_system().exists("absent")
    walker("1 step").fit(url)
    file_system, root, keys = keys_at(url)
    texts = b"".join(file_system.cat_file(f"{root}/{key}") for key in keys)
    assert s3.key.encode() not in texts and s3.secret.encode() not in texts
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    for attempt in (walker("2 steps", hooks=[CrashAt(1)]).fit, load_weights):
        with pytest.raises(StoreError, match=f"could not read {url}: .*the keys are wrong"):
            attempt(url)
    assert "unreadable" in cli("status", url).out


def test_urls_that_cannot_work_are_refused(on_disk, tmp_path, monkeypatch, cli):
    for url, message in [
        ("memory://me:hunter/2@host/run", r"memory://<masked>@host/run holds a password"),
        ("memory://host/run?sig=hunter", r"run\?<masked> holds a password or a query"),
        ("simplecache::memory://host/run", "goes through a cache"),
        ("nonesuch://host/run", "Protocol not known"),
    ]:
        for attempt in (walker("1 step").fit, load_weights):
            with pytest.raises(UsageError, match=message):
                attempt(url)
        assert "hunter" not in cli("status", url).out
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UsageError, match=r"needs s3fs: pip install '\.\[s3\]'"):
        walker("1 step").fit("s3://bucket/run")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").touch()
    with pytest.raises(StoreError, match=r"holds other things \(cat.jpg\)"):
        walker("1 step").fit(f"file://{tmp_path}/photos")
    with pytest.raises(StoreError, match="is a file, not a run folder"):
        walker("1 step").fit(f"file://{tmp_path}/photos/cat.jpg")
    assert os.listdir(tmp_path / "photos") == ["cat.jpg"]
    with pytest.raises(StoreError, match=f"there is no run in {on_disk}"):
        load_weights(on_disk)


def errors_of(trainer, url, **options):
    """Another machine's `fit`, from start to end."""
    try:
        trainer.fit(url, progress=False, **options)
    except Exception as error:
        return [error]
    return []


@pytest.mark.parametrize(
    "stalled_in", ["step-00000008/model", "step-00000008/manifest", "metrics.jsonl", "mirror.json"]
)
def test_an_older_trainer_cannot_spoil_the_run_however_late_its_write_lands(
    url, new_machine, tmp_path, monkeypatch, stalled_in
):
    """The newer start changes the rate, so all their bytes differ. It runs to its end while that write is under way."""
    kind = type(object_store.open_store(url))
    write, armed, stalled, resumed = kind.put, [], threading.Event(), threading.Event()

    def stalling(self, key, *rest):
        if armed and stalled_in in key and not stalled.is_set():
            stalled.set()
            assert resumed.wait(60)
        write(self, key, *rest)

    def newer():
        assert stalled.wait(60)
        new_machine()
        assert errors_of(walker("10 steps", lr=2.0, save_every=4, keep="all"), url, accept_changes=True) == []
        download(url, tmp_path / "before")
        resumed.set()

    monkeypatch.setattr(kind, "put", stalling)
    arm = At(lambda: armed.append(wait_for_mirror(older)), 7)
    older = walker("99 steps", hooks=[arm, At(newer, 9), buckets.Paced()], save_every=4)
    with pytest.raises(StoreError, match="was taken over by a newer start while this trainer was running"):
        older.fit(url)
    assert older.step < 99
    assert folder_content(download(url, tmp_path / "after")) == folder_content(tmp_path / "before")
    assert load_weights(url, 8)["w"] == (-8 if stalled_in == "metrics.jsonl" else -4 - 2 * 4)  # the log comes last


def test_a_refused_start_leaves_the_running_trainer_alone(on_disk, new_machine):
    def second():
        errors.extend(errors_of(walker("9 steps"), on_disk))
        new_machine()
        errors.extend(errors_of(walker("9 steps", lr=2.0), on_disk))

    errors = []
    assert walker("9 steps", hooks=[until_uploaded(on_disk, 4), At(second, 5)], save_every=4).fit(on_disk).step == 9
    assert "another trainer is running" in str(errors[0])  # on the same machine, whose lock shows that it lives
    assert "differs from this one" in str(errors[1])


def test_checkpoints_that_the_older_trainer_adds_while_the_newer_starts_are_set_aside(on_disk, new_machine, tmp_path):
    class Slow(onward.Hook):
        def start(self, trainer):
            new_machine()
            older = walker("20 steps", save_every=1, hooks=[until_uploaded(on_disk, 19)], seed=0)
            assert errors_of(older, on_disk) == []

    walker("4 steps").fit(on_disk)
    new_machine()
    with pytest.raises(Crash), pytest.warns(OnwardWarning, match="is not what this trainer goes on from"):
        walker("9 steps", hooks=[Slow(), CrashAt(4)]).fit(on_disk)
    (aside,) = tmp_path.glob("bucket/run/checkpoints/set-aside-*-step-00000020")
    assert load_weights(aside)["w"] == -20
    assert (steps_at(on_disk), stray_keys(on_disk)) == ([0, 4], set())
    new_machine()
    assert [line["step"] for line in walker("9 steps").fit(on_disk).history] == list(range(1, 10))


def test_a_stale_local_copy_gives_way_to_the_bucket(on_disk, new_machine, monkeypatch, tmp_path):
    first = os.environ["ONWARD_CACHE"]
    with pytest.raises(Crash):
        walker("9 steps", hooks=[CrashAt(4)], save_every=4).fit(on_disk)
    new_machine()
    walker("6 steps", lr=2.0).fit(on_disk, accept_changes=True)
    monkeypatch.setenv("ONWARD_CACHE", first)
    with pytest.raises(Crash):
        walker("9 steps", lr=2.0, hooks=[CrashAt(8)], save_every=4).fit(on_disk)
    assert load_weights(on_disk, "last")["w"] == -4 - 2 * 4


def test_a_damaged_checkpoint_in_the_bucket_gives_way_to_the_one_before(on_disk, new_machine, unbroken, tmp_path):
    with pytest.raises(Crash):
        job("3 epochs", until_uploaded(on_disk, 10), CrashAt(13)).fit(on_disk)
    (tmp_path / "bucket/run/checkpoints/step-00000012/optimizers.safetensors").write_bytes(b"damaged")
    (tmp_path / "bucket/run/run.json").write_text("{")
    new_machine()
    with pytest.warns(OnwardWarning, match="not valid JSON|goes on from step 10|is set aside"):
        job().fit(on_disk)
    assert_same_run(unbroken, download(on_disk, tmp_path / "copy"))


def test_readers_download_only_what_they_need(on_disk, monkeypatch, cli):
    job().fit(on_disk)
    fetched, original = [], object_store.ObjectStore.download
    monkeypatch.setattr(
        object_store.ObjectStore, "download", lambda *given: fetched.append(given[1]) or original(*given)
    )
    load_weights(on_disk, "last")
    assert [key[12:] for key in fetched if "manifest" not in key] == [
        "step-00000015/state.json",
        "step-00000015/model.safetensors",
    ]
    fetched.clear()
    assert cli("status", on_disk).status == 0
    assert fetched == []
    code = f"import sys; from onward.cli.main import main; main(['status', {on_disk!r}]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_status_goes_by_the_heartbeat(on_disk, cli, monkeypatch):
    def look():
        wait_for_mirror(trainer)
        first = index_at(on_disk)["time"]
        processes.wait_until(lambda: index_at(on_disk)["time"] > first)
        states.append(cli("status", on_disk, "--json").json()[0]["state"])
        lost = shutil.copytree(on_disk.removeprefix("file://"), "lost", ignore=shutil.ignore_patterns(".*"))
        Path(lost, "mirror.json").write_text(json.dumps(index_at(on_disk) | {"time": first - 3600}))
        states.append(cli("status", lost, "--json").json()[0]["state"])

    for module in (upload_thread, fence):
        monkeypatch.setattr(module, "HEARTBEAT", 0.05)
    states, trainer = [], walker("3 steps", hooks=[At(look, 2)])
    trainer.fit(on_disk)
    assert states == ["running", "interrupted"]


def test_every_command_takes_a_url(url, cli):
    assert cli("train", named(small), "--run-dir", url, "--epochs", 1).status == 0
    assert cli("resume", url, "--epochs", 2).status == 0
    assert cli("train", named(small), "--run-dir", "local").status == 0
    assert cli("test", url).json()["scores"] == cli("test", "local").json()["scores"]
    assert cli("predict", url).out == cli("predict", "local").out != ""
    assert cli("export", url, "--checkpoint", "5,10").status == 0
    assert_same_weights(load_weights("run.safetensors"), load_weights("local", [5, 10]))
    assert cli("replay", url, "--step", 3).status == 0
    assert cli("fork", url, "--step", 7, "--run-dir", f"{url}-fork").status == 0
    assert_same_run("local", download(f"{url}-fork", "copy"))
    rows = cli("status", url.rpartition("/")[0], "--json").json()
    assert [(row["run"], row["state"], row["step"], row["checkpoint"]) for row in rows] == [
        (name, "finished", 10, 10) for name in (url, f"{url}-fork")
    ]
    assert rows[1]["forked_from"]["run"] == url
    (local,), table = onward.results("local"), onward.results(url.rpartition("/")[0])
    assert [(row["lr"], row["test/loss"]) for row in table] == [(local["lr"], local["test/loss"])] * 2
    assert cli("report", url, "--out", "page.html").status == 0
    cli("export", url, "--out", f"{url}.safetensors").refused("is a URL")


def test_weights_at_a_url(url, tmp_path, unbroken):
    job("1 epoch").fit(url)
    file_system, root, _ = keys_at(url)
    weights = load_weights(unbroken, 15)
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    file_system.put(str(unbroken / "checkpoints" / "step-00000015"), f"{root}-alone", recursive=True)
    file_system.makedirs(f"{root}-pretrained", exist_ok=True)
    for name in ("model.safetensors", "config.json"):
        file_system.put_file(str(tmp_path / name), f"{root}-pretrained/{name}")
    sources = dict.fromkeys([f"{url}-alone", f"{url}-pretrained", f"{url}-pretrained/model.safetensors"], weights)
    sources |= {url: load_weights(url, 5), f"{url}/checkpoints/step-00000000": load_weights(unbroken, 0)}
    for source, expected in sources.items():
        assert_same_weights(load_weights(source), expected)
        trainer = classifier("1 step", keep="all")
        trainer.fit(folder := tmp_path / "started", start_from=source, progress=False)
        assert_same_weights(load_weights(folder, 0), expected)
        shutil.rmtree(folder)


def test_a_folder_of_the_first_release_that_is_copied_to_a_bucket_resumes(url):
    file_system, root, _ = keys_at(url)
    file_system.put(str(released.FIXTURES / "format-1"), root, recursive=True)
    assert load_weights(url, 0)["layer.weight"].tolist() == [[0.5, -0.25], [0.125, 1]]
    history = released.trainer().fit(url).history
    assert history == [pytest.approx(line, abs=1e-9) for line in released.trainer().fit().history]
    assert stray_keys(url) == set()


def test_a_copy_of_a_bucket_is_a_run_folder(on_disk, unbroken, tmp_path):
    job("1 epoch").fit(on_disk)
    copy = shutil.copytree(tmp_path / "bucket" / "run", tmp_path / "copy")
    job().fit(copy)
    assert_same_weights(load_weights(copy, "last"), load_weights(unbroken, "last"))


def _on_ranks(run_dir, cache, until):
    os.environ["ONWARD_CACHE"] = cache.format(rank=os.environ["RANK"])
    job(until, compute=onward.Compute("cpu", shard=True)).fit(run_dir, progress=False)


def test_several_processes(on_disk, tmp_path):
    assert processes.run_ranks(2, _on_ranks, tmp_path / "local", "", "2 epochs") == [0, 0]
    for until in ("1 epoch", "2 epochs"):
        assert processes.run_ranks(2, _on_ranks, on_disk, f"{tmp_path}/{until}", until) == [0, 0]
    assert_same_run(tmp_path / "local", download(on_disk, tmp_path / "copy"))
    assert checkpoint_steps(tmp_path / "copy")[0] == 0
    assert processes.run_ranks(2, _on_ranks, on_disk, f"{tmp_path}/{{rank}}", "3 epochs", output=tmp_path) == [1, 1]
    assert "set ONWARD_CACHE to a folder on a file system that they all have" in (tmp_path / "0.txt").read_text()
