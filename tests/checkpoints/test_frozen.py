"""Frozen tensors are written once, and only as long as they do stay the same."""

import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onward
from onward import Objective, Review, StoreError, Trainer, load_weights
from onward.checkpoints import frozen
from tests.support import (
    CPU,
    Crash,
    CrashAt,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    crashing,
    fit_with_crashes,
    processes,
)

MB = 2**20


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 64)).requires_grad_(False)
        self.teacher = nn.Linear(1024, 512).requires_grad_(False)
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.base(x)) - self.teacher(x).mean()


def job(until="6 steps", *, dtype=torch.float32, hooks=(), **options):
    """The base has a large layer and a small one. The optimizer holds them too, as is usual."""
    torch.manual_seed(0)
    model = Student().to(dtype)

    def review(model, x, ctx):
        return Review(model(x).square().mean())

    objective = Objective(review, torch.optim.Adam(model.parameters()))
    options = {"save_every": 1, "keep": "all", "seed": 0, "compute": CPU} | options
    return Trainer(model, objective, [torch.ones(2, 1024, dtype=dtype)], until=until, hooks=hooks, **options)


def new_bytes(run_dir):
    """By step, the size of the files that no earlier checkpoint has."""
    seen, sizes = set(), {}
    for step in checkpoint_steps(run_dir):
        stats = [file.stat() for file in run_dir.glob(f"checkpoints/step-{step:08d}/*")]
        sizes[step] = sum(stat.st_size for stat in stats if stat.st_ino not in seen)
        seen |= {stat.st_ino for stat in stats}
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_saves_write_the_trained_part_only_also_with_an_average_and_after_a_restart(run_dir, dtype):
    trainer = fit_with_crashes(lambda: job(dtype=dtype, hooks=[onward.EMA(0.5)]), run_dir, [1, 1, 3])
    sizes = new_bytes(run_dir)
    assert sizes[0] > 2 * MB
    assert list(sizes) == [0, 1, 3, 4, 5, 6]
    assert max(sizes[step] for step in (3, 4, 5, 6)) < 30_000
    assert_same_weights(load_weights(run_dir, "last"), trainer.model.state_dict())
    assert_same_weights(load_weights(run_dir, 5, average=True, submodule="base"), trainer.model.base.state_dict())


def test_a_write_through_data_is_saved_and_older_checkpoints_keep_their_values(run_dir):
    trainer = job()
    weight = trainer.model.teacher.weight
    weight.data[-1, -1] = 0.0
    trainer.hooks = [crashing.At(lambda: weight.data[-1, -1].neg_(), 2, 4)]  # only one bit, which `==` cannot see
    trainer.fit(run_dir, progress=False)
    signs = [load_weights(run_dir, step)["teacher.weight"][-1, -1].signbit().item() for step in range(7)]
    assert signs == [False, False, True, True, False, False, False]
    assert [round(size / MB) for size in new_bytes(run_dir).values()] == [4, 0, 2, 0, 2, 0, 0]


def test_a_teacher_in_the_review_is_written_once_too(run_dir):
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(512, 512)  # no optimizer holds it

        def forward(self, model, x, ctx):
            return Review((model(x) - self.teacher(x).detach()[:, :1]).square().mean())

    model = nn.Linear(512, 1)
    objective = Objective(Distil(), torch.optim.SGD(model.parameters()))
    Trainer(model, objective, [torch.ones(1, 512)], until="2 steps", compute=CPU).fit(run_dir, progress=False)
    assert [round(size / MB) for size in new_bytes(run_dir).values()] == [1, 0]


def test_each_checkpoint_is_whole_when_the_others_are_deleted_and_in_a_copy(tmp_path, run_dir):
    job().fit(tmp_path / "unbroken", progress=False)
    with pytest.raises(Crash):
        job(hooks=[CrashAt(4)]).fit(run_dir, progress=False)
    for step in range(4):
        shutil.rmtree(run_dir / "checkpoints" / f"step-{step:08d}")
    shutil.copytree(run_dir, tmp_path / "copy")
    for folder in (run_dir, tmp_path / "copy"):
        job().fit(folder, progress=False)
        assert_same_run(tmp_path / "unbroken", folder)


def test_a_file_system_without_hard_links(tmp_path, run_dir, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    job("2 steps").fit(tmp_path / "linked", progress=False)
    monkeypatch.setattr(os, "link", refuse)
    job("2 steps").fit(run_dir, progress=False)
    assert_same_run(tmp_path / "linked", run_dir)
    assert min(new_bytes(run_dir).values()) > 4 * MB


def test_damage_to_a_shared_file_is_not_handed_on(run_dir):
    def damage():
        trainer.weights("last")  # waits for the save
        with next(run_dir.glob("checkpoints/step-00000002/model.frozen-0.*")).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\x01\x02\x03\x04")

    trainer = job("4 steps", hooks=[crashing.At(damage, 3)])
    trainer.fit(run_dir, progress=False)
    assert_same_weights(load_weights(run_dir, 4), trainer.model.state_dict())
    with pytest.raises(StoreError, match="fails its checksum"):
        load_weights(run_dir, 2)


def test_a_model_with_nothing_large_frozen_keeps_one_file(run_dir):
    trainer = job("1 step")
    trainer.model.requires_grad_(True).base[1].requires_grad_(False)
    trainer.fit(run_dir, progress=False)
    last = run_dir / "checkpoints" / "step-00000001"
    assert list(last.glob("*frozen*")) == []
    assert_same_weights(load_file(last / "model.safetensors"), trainer.model.state_dict())


def test_a_fork_shares_within_its_own_folder(tmp_path, run_dir):
    job(keep=1).fit(run_dir, progress=False)
    job().fit(tmp_path / "fork", fork_from=run_dir, fork_step=2, progress=False)
    assert_same_run(run_dir, tmp_path / "fork")
    assert [round(size / MB) for size in new_bytes(tmp_path / "fork").values()] == [4, 0, 0, 0, 0]


def _sharded(run_dir):
    for until in ("2 steps", "3 steps"):
        job(until, compute=onward.Compute("cpu", shard=True)).fit(run_dir, progress=False)


def test_each_process_shares_its_own_shards(run_dir):
    assert processes.run_ranks(2, _sharded, run_dir) == [0, 0]
    assert [round(size / MB) for size in new_bytes(run_dir).values()] == [4, 0, 0, 0]
    assert_same_weights(load_weights(run_dir, 3, submodule="base"), job().model.base.state_dict())


def test_bytes_are_compared_in_every_piece_and_only_where_they_lie_in_order(monkeypatch):
    monkeypatch.setattr(frozen, "_PIECE", 16)
    values = torch.full((5, 5), torch.nan)
    others = [values.clone() for _ in range(25)]
    for index, other in enumerate(others):
        other.view(-1)[index] = 1
    unlike = [*others, values.view(25), values.view(torch.int32), values.T]
    pairs = [(values, other) for other in [values.clone(), *unlike]]
    assert frozen.same_bytes(pairs, threads=3) == [True] + [False] * len(unlike)
