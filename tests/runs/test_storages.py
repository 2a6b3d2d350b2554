"""A disk, memory and a bucket give a reader the same run."""

import json
from contextlib import contextmanager

import pytest

from onward import StoreError
from onward.base.errors import Cause
from onward.checkpoints.tensor_files import load_whole, read_part
from onward.compute.distributed.world import SOLO
from onward.runs import formats
from onward.runs.events import Started, Window
from onward.runs.folder import RunFolder
from onward.runs.layout import CONFIG, METRICS, TIMINGS
from onward.runs.locate import folder_to_train_in, open_run
from onward.runs.records import Record, State
from onward.runs.remote.object_store import ObjectStore, UnreachableError
from onward.runs.stored_run import StoredRun
from tests.support import folder_content
from tests.support.stored import run_info, snapshot

START, LINE = Started(step=0, processes=1), Record(1, 0, "train", {"loss": 0.5})


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))


@contextmanager
def begun(folder):
    with folder.held():
        folder.write_info(run_info())
        yield folder


@pytest.mark.parametrize("kind", ["disk", "memory", "bucket"])
def test_what_a_trainer_writes_is_what_a_reader_gets(kind, run_dir):
    name = {"disk": str(run_dir), "bucket": f"file://{run_dir}"}.get(kind)
    folder = folder_to_train_in(name) if name else RunFolder()

    def reader():
        return open_run(name) if name else StoredRun(folder.storage)

    assert (reader().info(), reader().checkpoints.newest(), reader().read(CONFIG)) == (None, None, b"")
    with begun(folder):
        folder.write(CONFIG, "é: 1\n")
        timings = map(formats.event_line, [START, Window(step=1)])
        for log, lines in ((METRICS, [formats.record_line(LINE)]), (TIMINGS, timings)):
            with folder.open_log(log) as file:
                file.writelines(f"{formats.json_line(line)}\n".encode() for line in lines)
        for step in (1, 2, 3, 4):
            folder.commit(snapshot(step, {"of": step}, needs=[1, 3][: step // 2 + 1]), SOLO)
        folder.update_info(status=State.INTERRUPTED)

    run = reader()
    assert run.info() == run_info(status=State.INTERRUPTED)
    assert (run.read(CONFIG), list(run.records()), run.events()) == ("é: 1\n".encode(), [LINE], [START])
    assert run.checkpoints.steps() == [1, 3, 4]
    newest = run.checkpoints.newest()
    assert (newest.step, newest.about.needs, newest.about.run.id, newest.settings) == (4, [1, 3], "a" * 32, {"of": 4})
    assert [read_part(load_whole(run, step), "model")["w"] for step in (1, 3, 4)] == [1, 3, 4]
    assert (run.checkpoints.unsound([1, 2]), load_whole(run, 2)) == ([2], None)
    with pytest.raises(StoreError, match="the steps kept are: 1, 3, 4"):
        run.checkpoints.open(2)
    assert not run.storage.pulse().locked


def test_a_bucket_that_does_not_answer_is_not_taken_for_one_without_checkpoints(run_dir, monkeypatch):
    with begun(folder_to_train_in(f"file://{run_dir}")) as folder:
        folder.commit(snapshot(1), SOLO)
    (run_dir / "run.json").unlink()

    def listing(*_):
        raise UnreachableError("it is down")

    monkeypatch.setattr(ObjectStore, "listing", listing)
    with pytest.raises(StoreError, match="it is down") as raised:
        open_run(f"file://{run_dir}").info()
    assert raised.value.cause is Cause.STORAGE


def test_a_folder_that_is_copied_to_a_bucket_keeps_the_files_beside_a_damaged_manifest(run_dir):
    with begun(folder_to_train_in(run_dir)) as folder:
        for step in (1, 2):
            folder.commit(snapshot(step, permanent=True), SOLO)
    manifest = run_dir / "checkpoints/step-00000001/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sha256": "0"}))
    before = folder_content(manifest.parent)
    with begun(folder_to_train_in(f"file://{run_dir}")) as folder:
        folder.commit(snapshot(3), SOLO)
    assert folder_content(manifest.parent) == before


def test_a_checkpoint_that_is_damaged_in_the_cache_does_not_go_up(run_dir):
    with begun(folder_to_train_in(f"file://{run_dir}")) as folder:
        warnings = []
        folder.mirror.report_to(warnings.append, print)
        folder.commit(snapshot(1), SOLO)
        folder.mirror.wait()
        folder.add_checkpoint(snapshot(2, permanent=True), SOLO)
        (folder.path / "checkpoints/step-00000002/model.safetensors").write_bytes(b"damaged")
        folder.commit(snapshot(3), SOLO)
    assert open_run(f"file://{run_dir}").checkpoints.steps() == [1, 3]
    assert warnings == [f"{folder.path}/checkpoints/step-00000002 is damaged, and is not uploaded"]
