"""A run in a bucket survives what people, their tools and their keys do to it."""

import errno
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

import onward
from onward import OnwardWarning, StoreError, UsageError, load_weights
from onward.base import heartbeat
from onward.checkpoints import frozen
from onward.runs import formats
from onward.runs.locate import open_run, url_of
from onward.runs.remote import contents, object_store, reconcile, shelf, upload_thread
from onward.runs.remote.object_store import FileStore, ObjectStore, open_store
from tests.support import assert_same_run, folder_content, housekeeping, lines, released, walker
from tests.support.buckets import download, index_at, keys_at, steps_at, stray_keys
from tests.support.crashing import At
from tests.support.housekeeping import Killed, Paces, Turns, job, killed_at, small_and_in_turns

EACH_STEP = [True] * 13


@pytest.fixture(autouse=True)
def on(monkeypatch, tmp_path):
    """Moves to the machine of that name."""

    def move(name):
        monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / name))

    move("a")
    return move


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "drive" / "run"


@pytest.fixture
def url(bucket):
    return f"file://{bucket}"


@pytest.fixture
def in_turns():
    with small_and_in_turns():
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with small_and_in_turns():
        job().fit(folder := tmp_path_factory.mktemp("unbroken"), progress=False)
    return folder


def fit(run, *hooks, pause=None, until=12, make=job, **options):
    """Gives the step that it has gone on from."""
    paces = Paces(housekeeping.Notes(), pause, EACH_STEP)
    try:
        make(until, hooks=[paces, *hooks]).fit(run, progress=False, **options)
    except SystemExit:
        assert pause
    return next(iter(paces.begun), None)


def cache_of(tmp_path, machine="a"):
    return next((tmp_path / machine).glob("*/run"))


@pytest.mark.long
def test_seeded_sequences_lose_nothing(tmp_path):
    ends, events, failures = housekeeping.play(range(12), lambda folder: f"file://{folder}/drive/run", tmp_path)
    assert failures == []
    assert ends["the unbroken bytes"] >= 8 and events["kill"] >= 12


@pytest.mark.parametrize("lost", ["checkpoints/step-00000000", "shared", "mirror.json", "metrics.jsonl"])
@pytest.mark.parametrize("live", [True, False], ids=["under the trainer", "in a pause"])
def test_what_is_deleted_in_the_bucket_goes_up_again(lost, live, in_turns, url, bucket, unbroken, tmp_path):
    def delete():
        (shutil.rmtree if (bucket / lost).is_dir() else os.unlink)(bucket / lost)

    if not live:
        fit(url, pause=6)
        delete()
    fit(url, *[At(delete, 11)] * live)
    assert_same_run(unbroken, download(url, tmp_path / "copy"))
    assert (steps_at(url), stray_keys(url)) == ([0, 4, 8, 10, 12], set())
    assert index_at(url)["checkpoints"] == {"0": True, "4": True, "8": True, "10": False, "12": True}


@pytest.mark.parametrize("index", [None, b"{", b"[" * 5000])
def test_another_machine_needs_neither_the_index_nor_step_0_nor_the_log(index, in_turns, url, bucket, on, unbroken):
    fit(url, pause=7)
    shutil.rmtree(bucket / "checkpoints/step-00000000")
    for name in ("metrics.jsonl", "mirror.json"):
        (bucket / name).unlink()
    if index:
        (bucket / "mirror.json").write_bytes(index)
    on("b")
    assert [record.step for record in open_run(bucket).records()][-1] >= 6
    assert fit(url) == 7
    assert_same_run(unbroken, download(url, bucket.with_name("copy")))


def test_a_newer_folder_that_is_synced_over_the_bucket_is_resumed(in_turns, url, bucket, unbroken, tmp_path):
    fit(local := tmp_path / "local", pause=2)
    shutil.copytree(local, bucket)
    fit(url, pause=3)
    fit(local, pause=10)
    shutil.copytree(local, bucket, dirs_exist_ok=True)
    assert fit(url) == 10
    assert_same_run(unbroken, download(url, tmp_path / "copy"))
    assert steps_at(url) == [0, 4, 8, 10, 12]


def test_an_older_end_that_is_copied_over_the_run_does_not_name_its_best(in_turns, url, bucket, unbroken):
    fit(url, until=6)
    older = (bucket / "run.json").read_bytes()
    fit(url)
    (bucket / "run.json").write_bytes(older)
    torch.testing.assert_close(load_weights(url), load_weights(unbroken, 8), rtol=0, atol=0)


def test_a_purged_cache_gets_its_log_and_its_best_back(in_turns, url, unbroken, tmp_path):
    fit(url, pause=7)
    (cache_of(tmp_path) / "metrics.jsonl").unlink()
    shutil.rmtree(cache_of(tmp_path) / "checkpoints/step-00000004")
    assert fit(url) == 7
    assert_same_run(unbroken, download(url, tmp_path / "copy"))


def test_what_people_put_beside_the_run_is_left_alone(in_turns, url, bucket, on):
    fit(url, pause=2)
    (bucket / "notes.txt").write_text("first")
    fit(f"{url}/cooled", fork_from=url, pause=4)
    on("b")
    fit(url, pause=4)
    on("a")
    fit(f"{url}/cooled", fork_from=url)
    shutil.copytree(bucket / "checkpoints/step-00000002", bucket / "checkpoints/mine")
    (bucket / "checkpoints/step-00000004/notes.txt").write_text("good")
    (bucket / "notes.txt").write_text("second")
    before = [folder_content(bucket / name) for name in ("cooled", "checkpoints/mine")]
    on("b")
    fit(url)
    assert [folder_content(bucket / name) for name in ("cooled", "checkpoints/mine")] == before
    assert [(bucket / name).read_text() for name in ("notes.txt", "checkpoints/step-00000004/notes.txt")] == [
        "second",
        "good",
    ]


def test_a_drive_that_is_away_costs_nothing(in_turns, url, bucket, unbroken, tmp_path):
    def unmount():
        bucket.parent.rename(tmp_path / "away")
        bucket.parent.mkdir()

    with pytest.raises(StoreError, match="or its drive has gone"):
        fit(url, At(unmount, 6))
    with pytest.warns(OnwardWarning, match="holds no run, so this start goes on from its copy in"):
        assert fit(url) == 6
    shutil.rmtree(bucket.parent)
    (tmp_path / "away").rename(bucket.parent)
    assert fit(url) is None  # it has no step left to take
    assert_same_run(unbroken, download(url, tmp_path / "copy"))


@pytest.mark.parametrize("left", ["timings.jsonl", "checkpoints/step-00000004/state.json"])
def test_the_remains_of_a_run_are_not_taken_for_a_folder_of_other_things(left, in_turns, url, bucket):
    fit(url, pause=5)
    for key in keys_at(url)[2] - {left}:
        (bucket / key).unlink()
    assert fit(url, until=6) == 5
    assert steps_at(url) == [0, 4, 6]


def test_a_cache_of_another_run_is_set_aside(in_turns, url, bucket, on, tmp_path):
    fit(url, pause=6)
    shutil.rmtree(bucket)
    on("b")
    fit(url, pause=2)
    on("a")
    with pytest.warns(OnwardWarning, match="holds another run"):
        assert fit(url) == 2
    (aside,) = cache_of(tmp_path).parent.glob("set-aside-*")
    assert open_run(aside).checkpoints.newest().step == 6


def offline_from(step, monkeypatch):
    """A hook after which nothing goes up."""

    def cut():
        monkeypatch.setattr(Turns, "take_turn", lambda _: None)
        monkeypatch.setattr(Turns, "wait", lambda _: None)

    return At(cut, step)


@pytest.mark.parametrize(("rate", "resumed", "weight"), [(1.0, 8, -12), (2.0, 4, -2 - 2 * 10)])
def test_work_that_never_went_up_counts_unless_the_run_has_gone_another_way(rate, resumed, weight, in_turns, url, on):
    def walking(lr):
        return lambda until, hooks: walker(f"{until} steps", lr=lr, hooks=hooks, save_every=2)

    with pytest.MonkeyPatch.context() as patch:
        fit(url, offline_from(3, patch), pause=8, make=walking(1.0))
    on("b")
    assert fit(url, pause=4, make=walking(rate), accept_changes=True) == 2
    on("a")
    assert fit(url, make=walking(rate)) == resumed
    assert load_weights(url, "last")["w"] == weight
    assert [attempt.step for attempt in open_run(url).attempts()] == [0, 2, resumed]
    assert len(list(Path(os.environ["ONWARD_CACHE"]).glob("*/set-aside-step-00000008"))) == (rate == 2)


@pytest.mark.parametrize("place", ["a cache that is ahead", "format 2"])
def test_a_start_that_the_proof_refuses_leaves_the_bucket_as_it_was(place, in_turns, url, bucket):
    def edited(model, batch, ctx):
        return onward.Review(loss=3 * model.w)

    if place == "format 2":
        released.fixture_run("format-2-bucket", bucket)
        trainer = released.trainer()
    else:
        walker("2 steps").fit(url, progress=False)
        with killed_at(3), pytest.raises(Killed):
            walker("6 steps").fit(url, progress=False)
        assert steps_at(url) == [0, 2]
        trainer = walker("12 steps", review=edited)
    before = folder_content(bucket)
    with pytest.raises(UsageError, match="differs from this one"):
        trainer.fit(url, progress=False)
    assert folder_content(bucket) == before


def test_a_backlog_is_committed_one_by_one_from_the_newest_and_nothing_goes_up_twice(in_turns, url, monkeypatch):
    def noting(store, key, *rest):
        put(store, key, *rest)
        sent.append(key)

    put, sent, progress = ObjectStore.put, [], []
    monkeypatch.setattr(ObjectStore, "put", noting)
    for _ in range(2):
        with killed_at(25), pytest.raises(Killed):
            walker("8 steps", keep="all", save_every=1).fit(url, progress=False)
        progress.append(steps_at(url))
    walker("8 steps", keep="all", save_every=1).fit(url, progress=False)
    assert progress[0] == list(range(progress[0][0], 9)) and len(progress[0]) < len(progress[1]) < 9
    files = [key for key in sent if key.startswith("checkpoints")]
    assert sent.index("checkpoints/step-00000008/manifest.json") < sent.index("metrics.jsonl")
    assert (steps_at(url), stray_keys(url), len(files)) == (list(range(9)), set(), len(set(files)))


def test_a_save_reads_and_lists_no_more_with_many_checkpoints_than_with_few(url, monkeypatch):
    def counting(function, size=lambda _: 1):
        def call(*arguments):
            result = function(*arguments)
            work[-1] += size(result)
            return result

        return call

    work = housekeeping.Notes([0])
    for module in (contents, shelf, onward.runs.checkpoint):
        monkeypatch.setattr(module, "read_manifest", counting(formats.read_manifest))
    monkeypatch.setattr(ObjectStore, "listing", counting(ObjectStore.listing, len))
    monkeypatch.setattr(ObjectStore, "stat", counting(ObjectStore.stat))
    hooks = [Paces(housekeeping.Notes(), None, [True] * 30), At(lambda: work.append(0), *range(30))]
    with small_and_in_turns(piece=2**18):
        walker("30 steps", keep="all", save_every=1, hooks=hooks).fit(url, progress=False)
    assert 0 < work[28] == work[6]


def test_frozen_files_go_once_no_checkpoint_names_them(in_turns, url, bucket):
    class Teaches(onward.Hook):
        def after_step(self, trainer):
            trainer.model[0].weight.data += 1

    fit(url, Teaches())
    assert (steps_at(url), stray_keys(url)) == ([0, 4, 8, 10, 12], set())
    assert len(list(bucket.glob("shared/*.safetensors"))) == 5 + 1  # and the bias, which has not changed


def test_format_2_is_whole_after_each_write_of_its_migration(url, bucket, on, tmp_path):
    def copying(method):
        def call(*arguments):
            method(*arguments)
            if not any(bucket.glob("checkpoints/step-00000016")):
                states.append(shutil.copytree(bucket, tmp_path / f"state-{len(states)}"))

        return call

    states, table = [], "checkpoints/step-00000000/model.frozen-0.safetensors"
    released.fixture_run("format-2-bucket", bucket)
    with torch.serialization.safe_globals(released.SAFE_GLOBALS), small_and_in_turns(frozen_from=frozen.LARGE):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("put", "delete"):
                patch.setattr(FileStore, name, copying(getattr(FileStore, name)))
            released.with_a_frozen_table().fit(url, progress=False)
        places = [((state / table).exists(), any(state.glob("shared/*.safetensors"))) for state in states]
        assert list(dict.fromkeys(places)) == [(True, False), (True, True), (False, True)]
        for number, state in enumerate(states):
            assert [load_weights(state, step)["table"].sum() for step in (0, 12, 13)] == [7, 7, 7]
            if places.index(places[number]) == number:
                on(f"machine-{number}")
                released.with_a_frozen_table().fit(state, progress=False)
                shutil.rmtree(state / "checkpoints/step-00000000")
                assert_same_run(download(url, f"{state}-expected"), download(f"file://{state}", f"{state}-found"))


def test_format_2_opens_without_its_index_and_under_the_keys_of_a_second_upload(bucket, url):
    released.fixture_run("format-2-bucket", bucket)
    (bucket / "mirror.json").unlink()
    for file in [*bucket.glob("checkpoints/step-00000013/*"), *bucket.glob("checkpoints/*/*frozen*")]:
        file.rename(f"{file}.0a1b2c3d")
    resumed = released.with_a_frozen_table()
    with torch.serialization.safe_globals(released.SAFE_GLOBALS):
        assert load_weights(url, 13)["table"].sum() == 7
        resumed.fit(url, progress=False)
    assert [attempt.step for attempt in open_run(url).attempts()] == [0, 13]


@pytest.mark.parametrize(
    ("own", "theirs", "merged"),
    [("a|b|", "a|", "a|b|"), ("", "a|", "a|"), ("a|b|c", "a|d|", "a|b|c|d|"), ("a|d|", "a|b|d|e|", "a|b|d|e|")],
)
def test_logs_of_two_machines_are_joined(own, theirs, merged):
    own, theirs, merged = (text.replace("|", "\n").encode() for text in (own, theirs, merged))
    assert reconcile.merged_lines(own, theirs) == merged


# Slow links, and missing rights.


def test_bytes_that_move_are_progress_only_while_the_trainer_waits_for_them(url, monkeypatch):
    def beats_during_upload():
        before, moves = heartbeat.beats_of(main), (store := trainer._fit_state.folder.mirror._bucket).moves
        store.overwrite("large", bytes(1000))
        found.append((heartbeat.beats_of(main) - before, store.moves - moves))

    def put(store, key, *rest):
        if key == "checkpoints/step-00000002/manifest.json":
            while store.on_move is None:
                time.sleep(0.01)
            beats_during_upload()
        ObjectStore.put(store, key, *rest)

    monkeypatch.setattr(object_store, "_PART", 10)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(FileStore, "put", put)
    main = threading.get_ident()
    found, trainer = housekeeping.Notes(), walker("2 steps", hooks=[At(beats_during_upload, 1)])
    trainer.fit(url, progress=False)
    assert found[0][0] == 0 and min(found[0][1], found[1][0]) >= 100


def test_an_upload_that_stands_still_is_told_while_training_goes_on(url, tmp_path, monkeypatch):
    def put(store, key, *rest):
        if key.startswith("checkpoints"):
            assert thawed.wait(60)
        ObjectStore.put(store, key, *rest)

    def thaw_once_told():
        deadline = time.monotonic() + 30
        while "stood still" not in (cache_of(tmp_path) / "log.txt").read_text() and time.monotonic() < deadline:
            time.sleep(0.02)
        monkeypatch.setattr(upload_thread, "STANDSTILL", 99.0)
        thawed.set()

    thawed = threading.Event()
    monkeypatch.setattr(FileStore, "put", put)
    monkeypatch.setattr(upload_thread, "STANDSTILL", 0.2)
    with pytest.warns(OnwardWarning, match=f"upload to {url} has stood still.*only in {tmp_path}/a/"):
        walker("3 steps", hooks=[At(thaw_once_told, 2)]).fit(url, progress=False)
    assert steps_at(url)[-1] == 3


def denied(*_):
    raise PermissionError("Access Denied")


def test_keys_that_may_not_delete_finish_the_run_with_one_warning(in_turns, url, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(FileStore, "_delete", denied)
    with pytest.warns(OnwardWarning, match="could not delete from.*superseded checkpoints stay") as caught:
        fit(url)
    assert (len(caught), steps_at(url)) == (1, [0, 2, 4, 6, 8, 10, 12])
    assert_same_run(unbroken, download(url, tmp_path / "copy"))


def test_keys_that_may_not_list_read_a_run_and_a_file(in_turns, url, bucket, unbroken, monkeypatch):
    def only_if_there(method):
        return lambda store, path, *rest: method(store, path, *rest) if os.path.exists(path) else denied()

    fit(url)
    monkeypatch.setattr(FileStore, "_find", denied)
    for name in ("_stat", "_get"):
        monkeypatch.setattr(FileStore, name, only_if_there(getattr(FileStore, name)))
    torch.testing.assert_close(load_weights(url), load_weights(unbroken), rtol=0, atol=0)
    shutil.copy(bucket / "checkpoints/step-00000012/model.safetensors", bucket.parent)
    assert load_weights(f"file://{bucket.parent}/model.safetensors").keys() == {"2.weight", "2.bias"}


def test_a_finished_run_is_only_read(in_turns, url, on, monkeypatch):
    fit(url)
    on("b")
    monkeypatch.setattr(FileStore, "_put", denied)
    assert job().fit(url, progress=False).step == 12


def test_s3_keys_are_renewed_urls_are_normalised_and_a_log_may_grow_under_its_reader(s3, on, tmp_path, monkeypatch):
    def write_keys(secret):
        Path(tmp_path, "keys").write_text(f"[default]\naws_access_key_id={s3.key}\naws_secret_access_key={secret}\n")

    url, file_system = s3.url(), s3.file_system()
    write_keys("expired")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    store = open_store(url)
    with pytest.raises(StoreError, match="the keys are wrong"):
        store.put("log", b"first\n", None)
    write_keys(s3.secret)
    store.put("log", b"first\n", None)
    assert store.listing() == {"log": store.stat("log")}

    with store.open("log") as log:
        file_system.pipe_file(f"{url}/log", b"first\nsecond\n")
        assert log.read() == b"first\n"
    for odd in ("//".join(url.rsplit("/", 1)), f"{url}/x/.."):
        assert open_store(odd).url == url

    prefixes, call = [], store._fs._call_s3
    monkeypatch.setattr(store._fs, "_call_s3", lambda *a, **k: prefixes.append(k.get("Prefix", "/")) or call(*a, **k))
    monkeypatch.setattr(store._fs, "call_s3", lambda *_, **k: prefixes.append(k["Prefix"]))
    store.check_trainable()
    store.listing()
    store.listing("checkpoints")
    assert len(prefixes) >= 3 and all(prefix.endswith("/") for prefix in prefixes)  # as a directory bucket demands


def test_trouble_with_the_cache_names_the_cache(url, on, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.EFBIG, "File too large")

    walker("1 step").fit(f"memory://{tmp_path.name}/layers=[64,32]", progress=False)
    on("b")
    monkeypatch.setattr(ObjectStore, "_get", full)
    with pytest.raises(StoreError, match=f"could not write {tmp_path}/b/.*File too large"):
        walker("2 steps").fit(f"memory://{tmp_path.name}/layers=[64,32]")
    (tmp_path / "file").touch()
    on("file/cache")
    with pytest.raises(StoreError, match=f"{tmp_path}/file/cache/.* cannot be written.*set ONWARD_CACHE"):
        walker("1 step").fit(url)


def test_a_copy_of_a_bucket_without_its_index_is_known_by_its_first_checkpoint(tmp_path):
    (tmp_path / "checkpoints/step-00000000").mkdir(parents=True)
    (tmp_path / "checkpoints/step-00000000/lines-0123456789ab").touch()
    assert url_of(tmp_path) == f"file://{tmp_path}"


def test_a_repository_is_no_place_to_train():
    with pytest.raises(UsageError, match="each write is a commit"):
        ObjectStore("hf://user/model/run", None, "user/model/run").check_trainable()


@pytest.mark.parametrize("name", ["what?lr=1", "team::run"])
def test_a_copy_of_a_bucket_opens_and_resumes_under_any_path(name, url, bucket, tmp_path):
    walker("2 steps").fit(url, progress=False)
    copy = shutil.copytree(bucket, tmp_path / name)
    assert load_weights(copy, "last")["w"] == -2
    walker("3 steps").fit(copy, progress=False)
    assert [line["step"] for line in lines(copy)] == [1, 2, 3]
