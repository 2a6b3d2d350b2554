"""A trainer whose folder is deleted, moved or taken writes nothing into what is now another's."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import onward
from onward import Review, StoreError, Table
from tests.support import assert_same_run, checkpoint_steps, folder_content, processes, slope, walker
from tests.support.crashing import At


def review(model, batch, ctx):
    return Review(slope(model, batch, ctx).loss, media={"at": Table(["step"], [[ctx.step]])})


def old_run(act, **options):
    """It acts after step 3, when the checkpoint of step 2 is on the disk."""
    options = {"save_every": "2 steps", "test": [torch.ones(1)], "review": review} | options
    return walker(options.pop("until", "9 steps"), hooks=[At(act, 3), *options.pop("hooks", ())], **options)


def wait_for_step_2(run_dir):
    processes.wait_until(lambda: 2 in checkpoint_steps(run_dir))


def without_failure(content):
    return {name: value for name, value in content.items() if not name.startswith("failure")}


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))], ids=["rm", "mv"])
def test_the_old_trainer_leaves_a_new_run_of_the_same_name_alone(remove, run_dir):
    new = {}

    def replace():
        wait_for_step_2(run_dir)
        remove(run_dir)
        walker("5 steps", lr=7.0, save_every="1 step").fit(run_dir)
        new.update(folder_content(run_dir))

    with pytest.raises(StoreError, match="was deleted or moved while this trainer was running"):
        old_run(replace).fit(run_dir)
    assert without_failure(folder_content(run_dir)) == new


def test_a_deleted_folder_is_not_made_again(run_dir):
    with pytest.raises(StoreError, match="was deleted or moved"):
        old_run(lambda: (wait_for_step_2(run_dir), shutil.rmtree(run_dir))).fit(run_dir)
    assert not run_dir.exists()


def test_of_two_trainers_past_a_deleted_lock_the_older_one_stops(run_dir):
    new = {}

    def take_over():
        wait_for_step_2(run_dir)
        (run_dir / ".lock").unlink()
        torch.manual_seed(0)  # as in a process of its own
        old_run(lambda: None).fit(run_dir)
        new.update(folder_content(run_dir))

    with pytest.raises(StoreError, match="was taken over by another trainer"):
        old_run(take_over, log_every=2).fit(run_dir)
    assert folder_content(run_dir / "checkpoints") == {
        name.removeprefix("checkpoints/"): value for name, value in new.items() if name.startswith("checkpoints/")
    }


def test_a_lock_and_a_run_json_that_are_deleted_under_the_trainer_come_back(run_dir, tmp_path):
    def delete():
        for name in (".lock", "run.json"):
            (run_dir / name).unlink()

    def look():
        processes.wait_until(lambda: 4 in checkpoint_steps(run_dir))
        assert json.loads((run_dir / "run.json").read_text())["status"] == "running"
        with pytest.raises(StoreError, match="another trainer is running"):
            old_run(lambda: None).fit(run_dir)

    old_run(delete, hooks=[At(look, 5)]).fit(run_dir)
    old_run(lambda: None).fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def wait_to_be_replaced(run_dir, gate):
    def wait():
        wait_for_step_2(run_dir)
        Path(f"{gate}-reached").touch()
        processes.wait_until(Path(gate).exists)

    trainer = old_run(wait if os.environ["RANK"] == "0" else lambda: None)
    try:
        trainer.fit(run_dir, progress=False)
    except onward.OnwardError as error:
        sys.exit(42 if "was deleted or moved" in str(error) else 1)


def test_no_process_of_the_old_trainer_writes(run_dir, tmp_path):
    with processes.ranks(3, wait_to_be_replaced, run_dir, tmp_path / "gate") as ranks:
        processes.wait_until((tmp_path / "gate-reached").exists)
        shutil.rmtree(run_dir)
        walker("5 steps", lr=7.0).fit(run_dir)
        new = folder_content(run_dir)
        (tmp_path / "gate").touch()
        assert [rank.wait() for rank in ranks] == [42] * 3
    assert without_failure(folder_content(run_dir)) == new
