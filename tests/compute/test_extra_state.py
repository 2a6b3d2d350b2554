"""Extra state that each process changes by its own batches."""

import signal

from tests.support import assert_same_run, processes
from tests.support.unusual_state import KillAt, trainer_for


def train(run_dir, kill_at):
    trainer_for("stream", hooks=[KillAt(kill_at)], save_every="2 steps").fit(run_dir, progress=False)


def test_each_process_gets_its_own_back_after_a_kill(tmp_path):
    assert processes.run_ranks(3, train, tmp_path / "unbroken", None) == [0, 0, 0]
    assert -signal.SIGKILL in processes.run_ranks(3, train, tmp_path / "killed", 3)
    assert processes.run_ranks(3, train, tmp_path / "killed", None) == [0, 0, 0]
    assert "from step 2" in (tmp_path / "killed" / "log.txt").read_text()
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_one_process_goes_on_from_several(run_dir):
    assert -signal.SIGKILL in processes.run_ranks(2, train, run_dir, 3)
    assert trainer_for("stream").fit(run_dir, progress=False).step == 6
    assert "from step 2" in (run_dir / "log.txt").read_text()
