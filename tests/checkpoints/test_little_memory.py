"""A save where the memory has no room for a copy of the state."""

import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from torch import nn

import onward
from onward.checkpoints import saver, tensor_files
from onward.checkpoints.checkpointer import Checkpointer
from onward.checkpoints.codec import encoded
from onward.checkpoints.tensor_files import LiveTensors
from onward.compute.distributed.world import World
from onward.compute.free_memory import free_memory
from onward.runs.layout import OPTIMIZERS
from tests.support import CPU, Crash, assert_same_run, checkpoint_steps, processes

MB = 2**20
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def awkward(device):
    table = torch.randn(6, 5, 7, device=device)
    return {
        "transposed": table.permute(2, 0, 1),
        "one row": table[:1],
        "column": table[:, 0, 0],
        "one of a column": table[2:3, 0, 0],
        "repeated": table[0, 0].expand(9, 7),
        "negated": table._neg_view(),
        "scalar": table[0, 0, 0],
        "empty": table[:0],
        'größe "\\\n': table > 0,
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("piece", [8, 100, MB])
def test_a_file_that_is_written_in_pieces_has_the_bytes_of_the_librarys(piece, device, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE", piece)
    kinds = {
        kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and not str(kind).startswith("torch.q")
    }
    bits = {str(kind): torch.randint(2, (48,), dtype=torch.uint8).view(kind) for kind in kinds}
    tensors = encoded({"part": bits})[1]["part"] | awkward(device)
    copies = {name: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for name, tensor in tensors.items()}
    LiveTensors(tensors).write(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == save(copies)
    assert LiveTensors(tensors).link_if_same(tmp_path / "file", tmp_path / "link")
    tensors["transposed"][-1, -1, -1] += 1
    assert not LiveTensors(tensors).link_if_same(tmp_path / "file", tmp_path / "other")


MEMINFO = {"proc/meminfo": f"MemTotal: 9 kB\nMemAvailable: {900 * 1024} kB\n"}
STATUS = {"proc/self/status": "Name:\tpython\nVmSize: 307200 kB\nVmHWM: 2048 kB\nVmRSS: 1024 kB\nVmData: 204800 kB\n"}


def v2(group, limit, used, cached=0):
    stat = f"anon 1\nactive_file {cached * MB // 2}\ninactive_file {cached * MB // 2}\n"
    files = {"memory.max": limit if limit == "max" else limit * MB, "memory.current": used * MB, "memory.stat": stat}
    return {f"sys/fs/cgroup/{group}/{name}": f"{text}\n" for name, text in files.items()}


def v1(group, limit, used, cached):
    stat = f"inactive_file 0\ntotal_inactive_file {cached * MB}\n"
    files = {"memory.limit_in_bytes": limit * MB, "memory.usage_in_bytes": used * MB, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/{name}": f"{text}\n" for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "megabytes"),
    [
        ({}, 900),
        ({"proc/self/cgroup": "0::/\n"} | v2("", 500, 400, cached=60), 160),
        ({"proc/self/cgroup": "0::/job/step\n"} | v2("job/step", "max", 100) | v2("job", 500, 200), 300),
        ({"proc/self/cgroup": "0::/job\n"} | v2("job", 5000, 200), 900),
        ({"proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/1f\n0::/\n"} | v1("", 500, 450, cached=20), 70),
        ({"proc/self/cgroup": "0::/\n"} | {k: v for k, v in v2("", 500, 400).items() if "stat" not in k}, 100),
        ({"proc/self/limits": f"Max data size {500 * MB} unlimited bytes\nMax address space unlimited 9 bytes\n"}, 300),
        ({"proc/self/limits": f"Max address space {500 * MB} unlimited bytes\n"}, 200),
    ],
    ids=[
        "no limit",
        "a container",
        "SLURM",
        "a wide limit",
        "a container under v1",
        "no statistics",
        "ulimit -d",
        "ulimit -v",
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves_at_the_peak(files, megabytes, tmp_path):
    for name, text in (MEMINFO | STATUS | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == (megabytes - 1) * MB


def copies_on_one_machine():
    torch.distributed.init_process_group("gloo")
    world, saver.free_memory = World(torch.distributed.group.WORLD), lambda: 500 * MB
    assert saver.has_room(world, 200 * MB if world.is_main else MB)
    assert not saver.has_room(world, 300 * MB if world.is_main else MB)
    assert not saver.has_room(world, 100 * MB)
    assert saver.has_room(world, 100 * MB, held=100 * MB)


def test_processes_add_up_their_copies_and_decide_alike():
    assert processes.run_ranks(3, copies_on_one_machine) == [0] * 3


def test_a_tensor_that_is_not_copied_into_a_weight_keeps_its_strides(run_dir):
    class Keeper(nn.Linear):
        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    for until in ("1 step", "2 steps"):
        model = Keeper(256, 256)
        model.kept = torch.ones(256, 256).T
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        objective = onward.Objective(lambda model, *_: onward.Review(model.bias.sum()), optimizer)
        onward.Trainer(model, objective, [torch.ones(1)], until=until, compute=CPU).fit(run_dir, progress=False)
    assert model.kept.stride() == (1, 256)


@pytest.mark.parametrize("pause_at", [2, 3], ids=["within an epoch", "at its end"])
def test_a_loop_of_the_users_own_resumes_without_a_second_copy(pause_at, tmp_path, monkeypatch):
    def train(run_dir, stop=None):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizers.append(optimizer := torch.optim.Adam(model.parameters()))
        with onward.Run(run_dir, {"model": model, "optimizer": optimizer}, save_every=pause_at) as run:
            for _ in run.epochs(2):
                for batch in run.batches(list(torch.randn(3, 2, generator=torch.Generator().manual_seed(0)))):
                    if run.step == stop:
                        raise Crash
                    model(batch).square().sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()

    def read(checkpointer, saved, name, read=Checkpointer.read):
        held.append(len(optimizers[-1].state) * (name == OPTIMIZERS))
        return read(checkpointer, saved, name)

    optimizers, held = [], []
    train(tmp_path / "unbroken")
    monkeypatch.setattr(saver, "_SMALL", 0)
    monkeypatch.setattr(saver, "free_memory", lambda: 0)
    monkeypatch.setattr(saver, "_host_buffer", None)
    monkeypatch.setattr(Checkpointer, "read", read)
    with pytest.raises(Crash):
        train(tmp_path / "run", stop=pause_at + 1)
    train(tmp_path / "run")
    assert held and not any(held)
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def large(until, frozen=0, hooks=(), compute=CPU):
    model = nn.Module()
    model.trained = nn.Parameter(torch.zeros(8))
    model.base = nn.Parameter(torch.arange(frozen * MB // 4, dtype=torch.float32), requires_grad=False)
    optimizer = torch.optim.SGD([model.trained], 1.0)
    objective = onward.Objective(lambda model, *_: onward.Review(model.trained.sum()), optimizer)
    return onward.Trainer(model, objective, [torch.ones(1)], until=until, save_every=1, hooks=hooks, compute=compute)


def under_a_limit(run_dir):
    large("2 steps").fit(run_dir.with_name("for the imports"), progress=False)
    for until, room in (("2 steps", 150), ("3 steps", 410)):  # `ulimit` also counts a file that is mapped to be read
        resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
        trainer = large(until, frozen=260)
        used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + room * MB, -1))
        trainer.fit(run_dir, progress=False)
        del trainer


@pytest.mark.skipif(not Path("/proc/self/limits").exists(), reason="only Linux tells the free memory")
def test_a_run_whose_state_fits_only_once_saves_and_resumes(run_dir):
    assert processes.run(under_a_limit, run_dir) == 0
    assert checkpoint_steps(run_dir)[-1] == 3
    weights = onward.load_weights(run_dir, "last")
    assert weights["trained"].tolist() == [-3] * 8
    assert torch.equal(weights["base"], torch.arange(260 * MB // 4, dtype=torch.float32))


@pytest.mark.parametrize("device", DEVICES)
def test_the_copy_is_given_up_when_memory_gets_short_and_frozen_files_stay_shared(device, run_dir, monkeypatch):
    free, held = [100 * MB], []

    class Watch(onward.Hook):
        def __getstate__(self):
            return {}

        def before_step(self, trainer):
            held.append(sum(copy.nbytes for copy in trainer._fit_state.run._core.checkpointer._saver._buffer.values()))
            free[0] = 100 * MB if trainer.step < 2 else 3 * MB

    monkeypatch.setattr(saver, "_SMALL", 0)
    monkeypatch.setattr(saver, "free_memory", lambda: free[0])
    trainer = large("4 steps", frozen=4, hooks=[Watch()], compute=onward.Compute(device))
    trainer.keep = "all"
    trainer.fit(run_dir, progress=False)
    assert [size // MB for size in held] == [0, 4, 4, 0]
    assert len({file.stat().st_ino for file in run_dir.glob("checkpoints/*/model.frozen*")}) == 1


@pytest.mark.parametrize(("free", "kept"), [(MB, True), (0, False)], ids=["with room", "without"])
def test_the_last_steps_gradients_give_way_to_the_pass_that_proves_the_end(free, kept, run_dir, monkeypatch):
    monkeypatch.setattr(saver, "_SMALL", 0)
    monkeypatch.setattr(saver, "free_memory", lambda: free)
    for until in ("2 steps", "3 steps"):
        trainer = large(until)
        trainer.fit(run_dir, progress=False)
        assert (trainer.model.trained.grad is not None) is kept
    assert trainer.model.trained.tolist() == [-3] * 8
