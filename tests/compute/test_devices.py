"""Devices of any make, and what differs on one: generators, optimizer state and pinned memory."""

import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from onward import Compute, Objective, Trainer, UsageError
from onward.base.seeding import reseed
from onward.compute import devices, host_buffers
from onward.compute.compute import Runtime, activated
from onward.compute.distributed.gpus import lost_ranks
from onward.compute.distributed.launch import reduces_in_switch
from onward.compute.distributed.world import current_world
from onward.data.move import move
from tests.support import Noisy, assert_resumes_exactly, classifier, classify, network, processes


@pytest.fixture
def accelerator(monkeypatch):
    """Makes torch report two devices of a kind, with the second as the current one, and gives their generators."""

    def install(kind):
        generators = (torch.Generator(), torch.Generator())
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        for name, value in {"default_generators": generators, "init": list, "current_device": lambda: 1}.items():
            monkeypatch.setattr(torch.xpu, name, value)
        monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generators[0])
        return generators

    return install


@pytest.mark.parametrize(
    ("kind", "wanted", "chosen"), [("xpu", None, "xpu:0"), ("xpu", "xpu", "xpu:1"), ("mps", None, "mps:0")]
)
def test_another_accelerator_is_chosen_seeded_and_not_called_exact(accelerator, kind, wanted, chosen):
    generator = accelerator(kind)[int(chosen[-1])].manual_seed(5)
    with activated(Compute(wanted), nn.Dropout()) as runtime:
        reseed(7)
        assert (str(runtime.device), generator.initial_seed()) == (chosen, 7)
        assert not torch.are_deterministic_algorithms_enabled()
    assert generator.initial_seed() == 5
    assert [kind in reason for reason in runtime.inexact] == [True]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Runtime(Compute(), nn.Linear(1, 1).double()),
        lambda: Runtime(Compute(), nn.Dropout()).bring([nn.Linear(1, 1).double()], []),
        lambda: Runtime(Compute(), nn.Dropout()).bring([], [torch.optim.SGD(nn.Linear(1, 1).double().parameters())]),
        lambda: move({"x": np.zeros(2)}, devices.resolve("mps")),
    ],
    ids=["model", "review", "parameter", "batch"],
)
def test_float64_on_a_mac_names_the_cure(accelerator, attempt):
    accelerator("mps")
    with pytest.raises(UsageError, match=r'Compute\("cpu"\)'):
        attempt()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["NAdam", "ASGD", "Adagrad", "Adadelta", "Adamax", "RAdam", "RMSprop", "Rprop", "Adafactor"]
)
def test_an_optimizers_state_returns_to_the_side_where_it_was(name, tmp_path):
    def make():
        model = network()
        objective = Objective(classify, getattr(torch.optim, name)(model.parameters(), 0.01))
        return Trainer(model, objective, DataLoader(Noisy(), 8), until="4 steps", seed=0)

    assert_resumes_exactly(make, tmp_path, [2])


@pytest.mark.gpu
@pytest.mark.parametrize("refuser", ["cudaHostRegister", "torch"])
def test_a_run_goes_on_where_memory_cannot_be_pinned(refuser, monkeypatch, tmp_path):
    asked = []

    def register(*_):
        asked.append(threading.current_thread())
        return 2  # out of memory

    def refusing(allocate):
        def call(*arguments, pin_memory=False, **options):
            if pin_memory:
                asked.append(None)
                raise RuntimeError("CUDA error: out of memory")
            return allocate(*arguments, **options)

        return call

    def make():
        torch.manual_seed(0)
        data = [(torch.randn(32, 1024), torch.zeros(32).long())]
        return classifier("4 steps", model=nn.Linear(1024, 512), data=data, validate=None, compute=Compute())

    monkeypatch.setattr(host_buffers, "_refused", threading.Event())
    if refuser == "torch":
        monkeypatch.setattr(torch, "empty", refusing(torch.empty))
        monkeypatch.setattr(torch, "empty_like", refusing(torch.empty_like))
    else:
        monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=register))
    assert_resumes_exactly(make, tmp_path, [2])
    assert len(asked) == 1
    assert asked[0] is None or not asked[0].is_alive()  # the error has ended with its thread


def join_beside_two_gpus(given, wanted, afterwards):
    """The group is over gloo, as the GPUs are only reported."""
    seen, join = [], dist.init_process_group
    os.environ.pop("NCCL_ALGO", None)
    os.environ.update({"NCCL_ALGO": given} if given else {})

    def init_process_group(backend, **options):
        seen.append(os.environ.get("NCCL_ALGO"))
        join("gloo", **options)

    cuda = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": int, "set_device": int}
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(dist, "init_process_group", init_process_group):
        assert Runtime(Compute("cpu"), nn.Linear(1, 1)).world.size == 3
    for want in (wanted, True):  # only the first run's wish can count
        reduces_in_switch(torch.device("cuda"), wanted=want)
    assert (seen, os.environ.get("NCCL_ALGO")) == ([given or "^NVLS"], afterwards)


@pytest.mark.parametrize("case", [(None, False, "^NVLS"), (None, True, None), ("Ring", True, "Ring")])
def test_a_group_is_made_without_nvls_and_may_have_more_processes_than_gpus(case):
    assert processes.run_ranks(3, join_beside_two_gpus, *case) == [0, 0, 0]


def outlive_the_last_rank(folder):
    world = current_world()
    assert lost_ranks(world) == []
    assert world.background.all_gather(world.rank) == [0, 1, 2]  # asking has taken no message
    world.barrier()
    if world.rank == 2:
        os._exit(9)
    processes.wait_until(lambda: time.sleep(0.05) or lost_ranks(world) == [2], 30)
    (folder / str(world.rank)).touch()
    processes.wait_until((folder / str(1 - world.rank)).exists)
    os._exit(0)


def test_a_process_learns_without_an_exchange_that_another_is_gone(tmp_path):
    assert processes.run_ranks(3, outlive_the_last_rank, tmp_path) == [0, 0, 9]
