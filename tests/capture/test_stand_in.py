"""The stand-in must fall into the traps of a real graph, or the tests that use it would show nothing."""

import pytest
import torch

from onward.compute.graphs import BY_DEVICE


@pytest.fixture
def device(capturing):
    return torch.empty(0, device=capturing().device).device


def test_a_capture_runs_nothing_and_a_replay_freezes_numbers_and_addresses(device):
    state = {"weight": torch.ones(2, device=device), "rate": 1.0}
    first = state["weight"]
    replay, _ = BY_DEVICE[device.type](device).capture(lambda: state["weight"].add_(state["rate"]))
    assert first.tolist() == [1, 1]
    state.update(weight=torch.zeros(2, device=device), rate=5.0)
    replay()
    assert (first.tolist(), state["weight"].tolist()) == ([2, 2], [0, 0])


def test_a_replay_reads_its_inputs_anew_and_overwrites_its_result(device):
    inputs = torch.ones(2, device=device)
    replay, result = BY_DEVICE[device.type](device).capture(lambda: inputs * 2)
    replay()
    inputs.fill_(3)
    assert result.tolist() == [2, 2]
    replay()
    assert result.tolist() == [6, 6]


def test_a_wait_makes_the_capture_fail_and_dropout_works_afterwards(device):
    inputs = torch.ones(200, device=device)
    with pytest.raises(RuntimeError):
        BY_DEVICE[device.type](device).capture(lambda: inputs.sum().item())
    assert 0 < torch.dropout(inputs, 0.5, True).count_nonzero() < 200
