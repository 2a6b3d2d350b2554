"""A loop with its own DDP or FSDP2 on three processes, and loops that are really killed."""

import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch

import onward
from onward.base.seeding import reseed, seeding_apart
from onward.compute.dtensor import whole
from onward.tools.status import statuses
from tests.support import assert_same_run, assert_same_weights, crashing, own_loops, processes
from tests.support.own_loops import Script


def _without_and_with_pauses(folder, shard):
    """The last process alone hears each signal."""
    own_loops.data_parallel(bare := Script(noisy=False, length=2), shard)
    weights = {name.removeprefix("module."): whole(value) for name, value in bare.model.state_dict().items()}
    for stop in (2, 3, 2, None):
        stop = stop if os.environ["RANK"] == "2" else None
        try:
            script = Script(folder / "run", noisy=False, length=2, stop=stop, pause=True, save_every="1 h")
            own_loops.data_parallel(script, shard)
        except SystemExit as exit:
            assert exit.code == 128 + signal.SIGTERM
            if os.environ["RANK"] == "0" and not (folder / "first pause").exists():
                shutil.copytree(folder / "run", folder / "first pause")
    assert script.state["notes"] == bare.state["notes"]
    assert_same_weights(dict(script.model.named_buffers()), dict(bare.model.named_buffers()))
    if os.environ["RANK"] == "0":
        assert_same_weights(onward.load_weights(folder / "run", "last"), weights)


@pytest.mark.parametrize("shard", [False, True], ids=["DDP", "FSDP2"])
def test_three_processes_pause_together_and_end_as_they_do_without_onward(shard, tmp_path):
    assert processes.run_ranks(3, _without_and_with_pauses, tmp_path, shard) == [0] * 3
    (status,) = statuses([str(tmp_path / "run")])
    assert (status.state, status.causes, status.verified, status.differed) == ("finished", {"SIGTERM": 3}, 3, 0)

    with pytest.raises(onward.UsageError, match="the number of processes was 3 and is now 1"):
        own_loops.data_parallel(Script(tmp_path / "first pause", noisy=False, length=2))
    own_loops.data_parallel(alone := Script(tmp_path / "first pause", noisy=False, length=1, accept_changes=True))
    assert alone.passes == 15 - 3 * (3 if shard else 2)  # it goes on from the same sample


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.long
def test_kills_at_random_moments(size, tmp_path, job="own_loop"):
    seconds, _ = crashing.unbroken(job, tmp_path / "unbroken", size)
    assert crashing.kill_until_done(job, tmp_path / "killed", seconds, 1, size) > 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_generators_that_the_script_has_seeded_by_rank_stay_apart_and_the_others_alike():
    def draws(rank):
        with seeding_apart(rank, lambda own: [own, (own[0], "another", own[2], own[3])]):
            reseed(1)
            return torch.rand(()).item(), np.random.rand(), random.random()

    assert [first == second for first, second in zip(draws(0), draws(1), strict=True)] == [True, False, True]
