"""CUDA graphs, with the traps that the simulated device must share with a real one for other tests to show anything."""

import pytest
import torch

from onward.compute.graphs import CudaGraphs
from onward.data.move import move

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


def capture(function):
    return CudaGraphs(DEVICE).capture(function)


def test_a_capture_runs_nothing_and_a_replay_freezes_numbers_and_addresses():
    state = {"weight": torch.ones(2, device=DEVICE), "rate": 1.0, "on the host": torch.tensor(2.0)}
    first = state["weight"]
    replay, _ = capture(lambda: state["weight"].add_(state["rate"]).mul_(state["on the host"]))
    assert first.tolist() == [1, 1]
    state.update(weight=torch.zeros(2, device=DEVICE), rate=5.0)
    state["on the host"].fill_(7)
    replay()
    assert (first.tolist(), state["weight"].tolist()) == ([4, 4], [0, 0])


@torch.library.custom_op("onward_tests::double", mutates_args=())
def double(inputs: torch.Tensor) -> torch.Tensor:
    return inputs + inputs


@pytest.mark.parametrize("function", [lambda inputs: inputs * 2, double], ids=["aten", "custom"])
def test_a_replay_reads_its_inputs_anew_and_overwrites_its_result(function):
    inputs = torch.ones(2, device=DEVICE)
    replay, result = capture(lambda: function(inputs))
    replay()
    inputs.fill_(3)
    assert result.tolist() == [2, 2]
    replay()
    assert result.tolist() == [6, 6]


def test_replays_draw_what_eager_calls_draw_from_the_same_seed():
    def two_draws(draw):
        torch.manual_seed(5)
        return [draw().tolist() for _ in range(2)]

    replay, result = capture(lambda: torch.rand(4, device=DEVICE))
    first, second = two_draws(lambda: replay() or result)
    assert [first, second] == two_draws(lambda: torch.rand(4, device=DEVICE)) and first != second


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: x[x > 0]], ids=["item", "mask"])
def test_a_wait_makes_the_capture_fail_with_its_own_error_and_dropout_works_afterwards(wait):
    inputs = torch.ones(200, device=DEVICE)
    with pytest.raises(RuntimeError, match="not permitted"):
        capture(lambda: wait(inputs))
    assert 0 < torch.dropout(inputs, 0.5, True).count_nonzero() < 200
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_large_batches_are_still_freed_after_a_failed_capture():
    def reserved_after(batches):
        for _ in range(batches):
            move(torch.zeros(2 << 20), DEVICE)  # large enough for a stream of its own
            torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    inputs = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError):
        capture(lambda: inputs.sum().item())
    assert reserved_after(3) >= reserved_after(10)
