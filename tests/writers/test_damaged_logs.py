"""No damage to a log, and no failure to write one, spoils a run, or ends one that is under way."""

import errno
import os
import re
import shutil
import threading

import pytest

import onward
from onward import OnwardWarning, StoreError
from onward.runs.folder import RunFolder
from tests.support import Crash, CrashAt, assert_same_run, lines, walker
from tests.support.crashing import At

LOGS = ["metrics.jsonl", "timings.jsonl", "log.txt"]


def trainer(*hooks):
    return walker("40 steps", save_every="20 steps", hooks=hooks)


def crash(run_dir, step):
    with pytest.raises(Crash):
        trainer(CrashAt(step)).fit(run_dir)


def steps(history):
    return [line["step"] for line in history]


def zero_out(file, start, count=512):
    content = file.read_bytes()
    file.write_bytes(content[:start] + bytes(count) + content[start + count :])


def test_zeros_in_the_middle_of_the_metrics_cost_only_their_lines(run_dir):
    crash(run_dir, 25)
    content = (run_dir / "metrics.jsonl").read_bytes()
    first, last = (content[:offset].count(b"\n") + 1 for offset in (300, 812))
    zero_out(run_dir / "metrics.jsonl", 300)
    for _ in ("to the end", "finished already"):
        with pytest.warns(OnwardWarning, match="metrics.jsonl has a damaged line"):
            assert steps(trainer().fit(run_dir).history) == [*range(1, first), *range(last + 1, 41)]
    assert onward.load_weights(run_dir, "last")["w"] == -40


def test_zeros_across_the_checkpoints_place_leave_no_step_twice(run_dir):
    crash(run_dir, 35)
    content = (run_dir / "metrics.jsonl").read_bytes()
    zero_out(run_dir / "metrics.jsonl", content.index(b'{"step": 19,'))
    with pytest.warns(OnwardWarning, match="shorter than it was at step 20"):
        trainer().fit(run_dir)
    assert steps(lines(run_dir)) == [*range(1, 19), *range(21, 41)]


@pytest.mark.parametrize("missing", [30, 100, 333])
def test_metrics_that_are_cut_short_are_never_glued_after_one_more_crash(missing, run_dir):
    crash(run_dir, 20)
    file = run_dir / "metrics.jsonl"
    file.write_bytes(file.read_bytes()[:-missing])
    whole = file.read_bytes().count(b"\n")
    with pytest.warns(OnwardWarning, match="shorter than it was at step 20"):
        crash(run_dir, 33)
    with pytest.warns(OnwardWarning, match="shorter than it was at step 20"):
        history = trainer().fit(run_dir).history
    assert steps(history) == steps(lines(run_dir)) == [*range(1, whole + 1), *range(21, 41)]


def test_metrics_that_an_editor_has_saved_with_other_line_ends_keep_each_step_once(run_dir):
    crash(run_dir, 25)
    file = run_dir / "metrics.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    with pytest.warns(OnwardWarning, match="was changed after step 20"):
        assert steps(trainer().fit(run_dir).history) == list(range(1, 41))


@pytest.mark.parametrize("name", ["timings.jsonl", "log.txt"])
def test_the_other_logs_may_hold_anything(name, run_dir, tmp_path):
    crash(run_dir, 25)
    (run_dir / name).write_bytes(b'\xff{"event"\n[]\n{"step": 1, "event": null}\n' + bytes(2**21))
    trainer().fit(run_dir)
    trainer().fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


@pytest.mark.parametrize("name", ["timings.jsonl", "log.txt", "tensorboard"])
def test_a_log_that_cannot_be_opened_is_left_out(name, run_dir):
    crash(run_dir, 25)
    if name == "tensorboard":
        shutil.rmtree(run_dir / name)
        (run_dir / name).touch()
    else:
        (run_dir / name).unlink()
        (run_dir / name).mkdir()
    with pytest.warns(OnwardWarning) as caught:
        assert trainer().fit(run_dir).step == 40
    assert any(re.search(f"could not .*{name}.*goes on without", str(each.message)) for each in caught)


def test_a_start_that_cannot_open_its_metrics_is_refused_and_loses_no_line(run_dir):
    crash(run_dir, 25)
    file = run_dir / "metrics.jsonl"
    aside = file.rename(run_dir / "aside")
    file.mkdir()
    with pytest.raises(StoreError, match=r"could not open .*metrics.jsonl for writing: Is a directory"):
        trainer().fit(run_dir)
    file.rmdir()
    aside.rename(file)
    assert steps(trainer().fit(run_dir).history) == list(range(1, 41))


class Filling:
    """A file that takes only a part of a line, and then nothing, while the disk is `full`."""

    full = False

    def __init__(self, file):
        self._file, self._room = file, 9

    def write(self, content):
        if not Filling.full:
            return self._file.write(content)
        if not self._room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room, self._room = self._room, 0
        return self._file.write(content[:room])

    def __getattr__(self, name):
        return getattr(self._file, name)


def test_lines_wait_while_the_disk_is_full(run_dir, tmp_path, monkeypatch):
    trainer().fit(tmp_path / "unbroken")
    open_log = RunFolder.open_log
    monkeypatch.setattr(RunFolder, "open_log", lambda *arguments: Filling(open_log(*arguments)))
    hooks = [At(lambda: monkeypatch.setattr(Filling, "full", not Filling.full), 3, 9)]
    with pytest.warns(OnwardWarning, match="could not write .*No space left") as caught:
        trainer(*hooks).fit(run_dir)
    assert len(caught) == len(LOGS)
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert "warning: could not write metrics.jsonl" in (run_dir / "log.txt").read_text()


def test_logs_that_are_deleted_under_the_run_come_back(run_dir, tmp_path):
    trainer().fit(tmp_path / "unbroken")
    trainer(At(lambda: [(run_dir / name).unlink() for name in LOGS], 7)).fit(run_dir)
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert lines(run_dir, name="timings.jsonl")[0]["event"] == "start"


def test_no_line_is_glued_to_one_that_was_cut_under_the_run(run_dir):
    with pytest.warns(OnwardWarning, match="metrics.jsonl was changed by another program"):
        trainer(At(lambda: os.truncate(run_dir / "metrics.jsonl", 120), 7)).fit(run_dir)
    assert steps(lines(run_dir)) == [1, *range(7, 41)]


def test_no_step_waits_while_the_logs_are_synced(run_dir, monkeypatch):
    syncing, went_on, fsync = threading.Event(), threading.Event(), os.fsync

    def slow(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("metrics.jsonl") and os.fstat(descriptor).st_size:
            syncing.set()
            assert went_on.wait(60)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow)
    assert trainer(At(syncing.wait, 21), At(went_on.set, 25)).fit(run_dir).step == 40


def test_a_replay_needs_sound_lines_from_its_checkpoint_on(run_dir):
    trainer().fit(run_dir)
    zero_out(run_dir / "metrics.jsonl", 300, 20)
    assert onward.replay(run_dir, 30, trainer=trainer()).step == 30
    with pytest.raises(StoreError, match="has lost lines"):
        onward.replay(run_dir, 10, trainer=trainer())
