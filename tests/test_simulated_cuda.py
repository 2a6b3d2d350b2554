"""The simulated device keeps CUDA's rules, or the tests that run on it would show nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from onward.compute.graphs import CudaGraphs
from tests.conftest import SIMULATED

worst_case = pytest.mark.skipif(not SIMULATED, reason="a real device does this only by chance")


def test_without_a_compiler_nothing_runs_and_the_exit_code_says_so():
    command = [sys.executable, Path(__file__).parent / "support" / "simulated_cuda", "echo", "ran"]
    done = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (77, "") and done.stderr.startswith("skipped: ")


@pytest.mark.gpu
def test_only_single_numbers_and_indices_may_come_from_the_host():
    values = torch.arange(3.0, device="cuda")
    assert (values * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        values.normal_(generator=torch.Generator())


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [torch.Tensor.cpu, torch.Tensor.nonzero, lambda x: x[x > 0], lambda x: x[0].item()])
def test_sync_debug_mode_refuses_a_wait(wait):
    values = torch.ones(3, device="cuda")
    with CudaGraphs(values.device).raising_on_waits(), pytest.raises(RuntimeError, match="synchronizing"):
        wait(values)


@pytest.mark.gpu
def test_a_forked_worker_cannot_use_the_device():
    torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match=r"forked subprocess|initialization error"):
        next(iter(DataLoader([1], num_workers=1, collate_fn=lambda _: torch.ones(1).cuda())))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_give_the_numbers_of_the_cpu(kind):
    def gradients(device):
        torch.manual_seed(0)
        layer, inputs = kind(3, 4).double().to(device), torch.randn(5, 2, 3).double().to(device)
        return torch.autograd.grad(layer(inputs)[0].square().sum(), list(layer.parameters()))

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), check_device=False)


@pytest.mark.gpu
@worst_case
def test_a_copy_to_the_host_arrives_only_at_a_wait():
    on_host, arrived = torch.zeros(1).pin_memory(), torch.cuda.Event()
    on_host.copy_(torch.ones(1, device="cuda"), non_blocking=True)
    arrived.record()
    assert (on_host.item(), arrived.query()) == (0, False)
    arrived.synchronize()
    assert (on_host.item(), arrived.query()) == (1, True)


@pytest.mark.gpu
@worst_case
def test_a_replay_spoils_its_pool_and_does_not_keep_its_inputs_alive():
    inputs = [torch.ones(2, device="cuda")]
    graphs = CudaGraphs(inputs[0].device)
    (replay, result), (other_replay, _) = (graphs.capture(lambda: inputs[0] * 2) for _ in range(2))
    replay()
    other_replay()
    assert result.isnan().all()
    inputs.clear()
    with pytest.raises(RuntimeError, match="has been freed"):
        replay()
