"""Which checkpoints a run folder keeps, finds and sets aside, without a trainer around it."""

import random

import pytest
import torch

from onward import StoreError
from onward.checkpoints.codec import encoded
from onward.checkpoints.tensor_files import Tensors, read_part
from onward.compute.distributed.world import SOLO
from onward.runs.checkpoint import Snapshot
from onward.runs.folder import RunFolder
from onward.runs.storage import Disk
from tests.support.stored import facts


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Disk(tmp_path))


def commit(folder, *steps, value=None, **about):
    """Adds checkpoints whose one weight is `value`, or else their step."""
    for step in steps:
        trees, tensors = encoded({"model": {"w": torch.tensor(step if value is None else value)}})
        folder.commit(Snapshot(step, facts(step, **about), trees, {"model": Tensors(tensors["model"])}), SOLO)


def damage(folder, step, name):
    (folder.path / f"checkpoints/step-{step:08d}" / name).write_bytes(b"damaged")


def names(folder):
    return sorted(path.name for path in (folder.path / "checkpoints").iterdir())


def test_the_newest_and_one_fallback_are_kept(folder):
    commit(folder, 0, 5, 10, 15)
    assert names(folder) == ["step-00000010", "step-00000015"]


def test_steps_go_by_number_when_their_names_get_longer(folder):
    commit(folder, 99_999_998, 99_999_999, 100_000_000)
    assert (folder.checkpoints.steps(), folder.checkpoints.newest().step) == ([99_999_999, 100_000_000], 100_000_000)


def test_a_checkpoint_stays_while_the_newest_or_the_fallback_needs_it(folder):
    commit(folder, 1)
    commit(folder, 2, 3, 4, needs=[1])
    assert folder.checkpoints.steps() == [1, 3, 4]
    commit(folder, 5)
    assert folder.checkpoints.steps() == [1, 4, 5]
    commit(folder, 6)
    assert folder.checkpoints.steps() == [5, 6]


def test_a_needed_checkpoint_does_not_keep_those_that_it_needed(folder):
    commit(folder, 1)
    commit(folder, 2, needs=[1])
    commit(folder, 3, 4, needs=[2])
    assert folder.checkpoints.steps() == [2, 3, 4]


def test_a_permanent_checkpoint_outlasts_a_restart(folder):
    commit(folder, 1, permanent=True)
    commit(folder, 2, 3, 4)
    commit(restarted := RunFolder(Disk(folder.path)), 5, 6)
    assert restarted.checkpoints.steps() == [1, 5, 6]


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_what_the_rule_says(folder, seed):
    draw, permanent, needs = random.Random(seed), set(), {}
    for step in range(25):
        present = folder.checkpoints.steps()
        needs[step] = draw.sample(present, draw.randint(0, min(2, len(present))))
        if draw.random() < 0.15:
            permanent.add(step)
        if draw.random() < 0.3:
            folder = RunFolder(Disk(folder.path))
        commit(folder, step, needs=needs[step], permanent=step in permanent)
        fallback = max(step - 1, 0)
        assert set(folder.checkpoints.steps()) == {step, fallback, *needs[step], *needs[fallback], *permanent}


def test_a_step_that_is_saved_again_replaces_the_first(folder):
    commit(folder, 1, 2)
    commit(folder, 2, value=7)
    assert (names(folder), read_part(folder.checkpoints.newest(), "model")["w"]) == (
        ["step-00000001", "step-00000002"],
        7,
    )


def test_nothing_is_deleted_while_a_recent_checkpoint_cannot_say_what_it_needs(folder):
    commit(folder, 1, 2)
    damage(folder, 2, "manifest.json")
    commit(folder, 3)
    assert folder.checkpoints.steps() == [1, 2, 3]
    commit(folder, 4)
    assert folder.checkpoints.steps() == [2, 3, 4]  # the damaged one may have been permanent


@pytest.mark.parametrize("name", ["manifest.json", "state.json", "model.safetensors"])
def test_a_damaged_checkpoint_is_passed_over_and_only_tidying_sets_it_aside(folder, name):
    commit(folder, 1, 2)
    damage(folder, 2, name)
    assert (folder.checkpoints.newest().step, folder.checkpoints.steps()) == (1, [1, 2])
    (note,) = folder.tidy()
    assert name in note and "set aside as damaged-1-step-00000002" in note

    commit(folder, 2)
    damage(folder, 2, name)
    folder.checkpoints.newest()
    folder.tidy()
    assert names(folder) == ["damaged-1-step-00000002", "damaged-2-step-00000002", "step-00000001"]


def test_no_checkpoint_is_told_from_no_sound_one(folder):
    assert folder.checkpoints.newest() is None
    commit(folder, 1, 2)
    damage(folder, 1, "state.json")
    damage(folder, 2, "model.safetensors")
    with pytest.raises(StoreError, match=r"no sound checkpoint is left: .*model\.safetensors.*state\.json"):
        folder.checkpoints.newest()


def test_needed_checkpoints_that_are_gone_or_damaged_are_named(folder):
    commit(folder, 1, 2, 3, permanent=True)
    damage(folder, 2, "model.safetensors")
    assert folder.checkpoints.unsound([0, 1, 2]) == [0, 2]
    with pytest.raises(StoreError, match="no checkpoint of step 0; the steps kept are: 1, 2, 3"):
        folder.checkpoints.open(0)


def test_what_a_kill_left_half_done_goes_and_the_users_folders_stay(folder):
    commit(folder, 1)
    for name in (".partial-step-00000002", "step-00000001-copy", "step-1"):
        (folder.path / "checkpoints" / name).mkdir()
    assert (folder.checkpoints.steps(), folder.tidy()) == ([1], [])
    commit(folder, 2, 3)
    assert names(folder) == ["step-00000001-copy", "step-00000002", "step-00000003", "step-1"]


def test_in_memory_only_the_newest_and_what_it_needs_are_kept():
    folder = RunFolder()
    assert folder.checkpoints.newest() is None
    commit(folder, 1)
    commit(folder, 2, 3, needs=[1])
    assert (folder.checkpoints.newest().step, read_part(folder.checkpoints.open(1), "model")["w"]) == (3, 1)
    with pytest.raises(StoreError, match="the steps kept are: 1, 3"):
        folder.checkpoints.open(2)
