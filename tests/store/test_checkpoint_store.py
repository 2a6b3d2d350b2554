"""Which checkpoints the store keeps, finds and sets aside, without a trainer around it."""

import random

import pytest
import torch

from onward import StoreError
from onward.compute.distributed.world import SOLO
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.checkpoint_store import CheckpointStore, MemoryCheckpointStore
from onward.store.codec import encoded


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "checkpoints")


def commit(store, *steps, needs=(), permanent=False, value=None):
    """Adds checkpoints whose one weight is `value`, or else their step."""
    for step in steps:
        trees, tensors = encoded({"model": {"w": torch.tensor(step if value is None else value)}})
        store.commit(MemoryCheckpoint(step, {"needs": list(needs), "permanent": permanent}, trees, tensors), SOLO)


def damage(store, step, name):
    (store.path / f"step-{step:08d}" / name).write_bytes(b"damaged")


def names(store):
    return sorted(path.name for path in store.path.iterdir())


def test_the_newest_and_one_fallback_are_kept(store):
    commit(store, 0, 5, 10, 15)
    assert names(store) == ["step-00000010", "step-00000015"]


def test_steps_go_by_number_when_their_names_get_longer(store):
    commit(store, 99_999_998, 99_999_999, 100_000_000)
    assert (store.steps(), store.newest().step) == ([99_999_999, 100_000_000], 100_000_000)


def test_a_checkpoint_stays_while_the_newest_or_the_fallback_needs_it(store):
    commit(store, 1)
    commit(store, 2, 3, 4, needs=[1])
    assert store.steps() == [1, 3, 4]
    commit(store, 5)
    assert store.steps() == [1, 4, 5]
    commit(store, 6)
    assert store.steps() == [5, 6]


def test_a_needed_checkpoint_does_not_keep_those_that_it_needed(store):
    commit(store, 1)
    commit(store, 2, needs=[1])
    commit(store, 3, 4, needs=[2])
    assert store.steps() == [2, 3, 4]


def test_a_permanent_checkpoint_outlasts_a_restart(store):
    commit(store, 1, permanent=True)
    commit(store, 2, 3, 4)
    commit(restarted := CheckpointStore(store.path), 5, 6)
    assert restarted.steps() == [1, 5, 6]


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_what_the_rule_says(store, seed):
    draw, permanent, needs = random.Random(seed), set(), {}
    for step in range(25):
        present = store.steps()
        needs[step] = draw.sample(present, draw.randint(0, min(2, len(present))))
        if draw.random() < 0.15:
            permanent.add(step)
        if draw.random() < 0.3:
            store = CheckpointStore(store.path)
        commit(store, step, needs=needs[step], permanent=step in permanent)
        fallback = max(step - 1, 0)
        assert set(store.steps()) == {step, fallback, *needs[step], *needs[fallback], *permanent}


def test_a_step_that_is_saved_again_replaces_the_first(store):
    commit(store, 1, 2)
    commit(store, 2, value=7)
    assert (names(store), store.newest().read("model")["w"]) == (["step-00000001", "step-00000002"], 7)


def test_nothing_is_deleted_while_a_recent_checkpoint_cannot_say_what_it_needs(store):
    commit(store, 1, 2)
    damage(store, 2, "manifest.json")
    commit(store, 3)
    assert store.steps() == [1, 2, 3]
    commit(store, 4)
    assert store.steps() == [2, 3, 4]  # the damaged one may have been permanent


@pytest.mark.parametrize("name", ["manifest.json", "state.json", "model.safetensors"])
def test_a_damaged_checkpoint_is_passed_over_and_only_tidying_sets_it_aside(store, name):
    commit(store, 1, 2)
    damage(store, 2, name)
    assert (store.newest().step, store.steps()) == (1, [1, 2])
    (note,) = store.tidy()
    assert name in note and "set aside as damaged-1-step-00000002" in note

    commit(store, 2)
    damage(store, 2, name)
    store.newest()
    store.tidy()
    assert names(store) == ["damaged-1-step-00000002", "damaged-2-step-00000002", "step-00000001"]


def test_no_checkpoint_is_told_from_no_sound_one(store):
    assert store.newest() is None
    commit(store, 1, 2)
    damage(store, 1, "state.json")
    damage(store, 2, "model.safetensors")
    with pytest.raises(StoreError, match=r"no sound checkpoint is left: .*model\.safetensors.*state\.json"):
        store.newest()


def test_needed_checkpoints_that_are_gone_or_damaged_are_named(store):
    commit(store, 1, 2, 3, permanent=True)
    damage(store, 2, "model.safetensors")
    assert store.unsound([0, 1, 2]) == [0, 2]
    with pytest.raises(StoreError, match="no checkpoint of step 0; the steps kept are: 1, 2, 3"):
        store.open(0)


def test_what_a_kill_left_half_done_goes_and_the_users_folders_stay(store):
    commit(store, 1)
    for name in (".partial-step-00000002", "step-00000001-copy", "step-1"):
        (store.path / name).mkdir()
    assert (store.steps(), store.tidy()) == ([1], [])
    commit(store, 2, 3)
    assert names(store) == ["step-00000001-copy", "step-00000002", "step-00000003", "step-1"]


def test_in_memory_only_the_newest_and_what_it_needs_are_kept():
    store = MemoryCheckpointStore()
    assert store.newest() is None
    commit(store, 1)
    commit(store, 2, 3, needs=[1])
    assert (store.newest().step, store.open(1).read("model")["w"]) == (3, 1)
    with pytest.raises(KeyError):
        store.open(2)
