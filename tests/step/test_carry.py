"""Truncated backpropagation, against a hand-written loop."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onward import Compute, Linear, Objective, Review, Trainer, UsageError, Validate, chunked
from tests.support import CPU, assert_same_weights, column, fit_with_crashes, lines, walker

Memory = namedtuple("Memory", "hidden cell")


@dataclass
class Carried:
    layers: dict


def review(model, batch, ctx):
    state = None if ctx.carry is None else (ctx.carry.layers["lstm"].hidden, ctx.carry.layers["lstm"].cell)
    assert state is None or (type(ctx.carry) is Carried and not state[0].requires_grad)
    output, state = model(batch["x"], state)
    return Review(F.mse_loss(output, batch["y"]), carry=Carried({"lstm": Memory(*state)}))


def losses_by_hand(model, batches, contiguous):
    state = None
    for batch in batches:
        state = state if contiguous else None
        for x, y in zip(batch["x"].split(4, 1), batch["y"].split(4, 1), strict=True):
            output, state = model(x, state)
            state = tuple(each.detach() for each in state)
            yield F.mse_loss(output, y), x.shape[1]


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("crashes", [[], [1, 2, 3, 5, 6, 10]])
def test_an_lstm_equals_a_hand_written_loop(contiguous, crashes, run_dir):
    batches = [{"x": torch.randn(2, 10, 3), "y": torch.randn(2, 10, 5)} for _ in range(2)]
    twin = nn.LSTM(3, 5, batch_first=True)

    def make():
        model, data = copy.deepcopy(twin), chunked(batches, 4, contiguous=contiguous)
        objective = Objective(review, torch.optim.Adam(model.parameters(), 0.1), clip=0.1, schedule=Linear("16 steps"))
        return Trainer(model, objective, data, until="2 epochs", validate=Validate(data, every="4 steps"), compute=CPU)

    trainer = fit_with_crashes(make, run_dir, crashes)
    optimizer, step = torch.optim.Adam(twin.parameters()), 0
    for _ in range(2):
        for loss, _ in losses_by_hand(twin, batches, contiguous):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optimizer.param_groups[0]["lr"], step = 0.1 * (1 - step / 16), step + 1
            optimizer.step()
    assert trainer.step == step == 12
    assert_same_weights(trainer.model.state_dict(), twin.state_dict())
    with torch.no_grad():
        score = sum(loss.item() * length for loss, length in losses_by_hand(twin, batches, contiguous)) / 20
    assert lines(run_dir, "val")[-1]["loss"] == pytest.approx(score, abs=1e-12)


def test_accumulated_chunks_are_weighted_by_their_length():
    sequence = torch.arange(10.0).view(1, 10)
    trainer = walker("1 epoch", chunked([sequence], 4), accumulate=3)
    assert (trainer.fit().step, trainer.model.w.item()) == (1, pytest.approx(-4.5))


def test_a_step_that_is_taken_again_once_graphs_have_made_room_has_the_carry_that_it_began_with(monkeypatch):
    def review(model, batch, ctx):
        carries.append(ctx.carry)
        if len(carries) == 4:
            raise torch.OutOfMemoryError
        return Review(model.w + 0, carry=int(batch[0, 0]))

    carries = []
    monkeypatch.setattr("onward.step.execution.Eager.make_room", lambda _: True)
    walker("2 steps", chunked([torch.arange(6.0).view(1, 6)], 1), review=review, accumulate=2).fit()
    assert carries[:6] == [None, 0, 1, 2, 1, 2]


def test_only_the_current_chunk_is_moved_and_other_fields_pass_through():
    moved = []

    def move(batch, device):
        moved.append(batch)
        return batch

    batch = {
        "x": torch.ones(2, 10, 3),
        "more": [np.ones((2, 10)), torch.ones(2, 7)],
        "id": ["a", "b"],
        "y": torch.ones(2),
    }
    walker(
        "1 epoch", chunked([batch], 4), review=lambda m, *_: Review(m.w + 0), compute=Compute("cpu", move=move)
    ).fit()
    assert [(each["x"].shape[1], each["more"][0].shape[1]) for each in moved] == [(4, 4), (4, 4), (2, 2)]
    assert all(each["more"][1].shape == (2, 7) and each["id"] == ["a", "b"] and len(each["y"]) == 2 for each in moved)


def test_the_time_axis_and_the_fields_can_be_chosen():
    batch = (torch.ones(4, 6), torch.ones(6, 2, 6), torch.ones(6))
    assert [[tuple(field.shape) for field in chunk] for chunk in chunked([batch], 4, dim=-1, fields=[1])] == [
        [(4, 6), (6, 2, 4), (6,)],
        [(4, 6), (6, 2, 2), (6,)],
    ]
    assert [len(chunk) for chunk in chunked([torch.ones(5, 2)], 3, dim=0)] == [3, 2]


def test_the_fractional_epoch_follows_the_chunks():
    data = chunked([torch.ones(1, 4), torch.ones(1, 2)], 1)
    result = walker("1 epoch", data, objective={"schedule": Linear()}).fit()
    assert column(result, "lr") == [1, 0.875, 0.75, 0.625, 0.5, 0.25]


def test_a_batch_without_a_time_axis_is_an_error():
    with pytest.raises(UsageError, match="no array with a length along dim 1"):
        walker("1 step", chunked([torch.ones(3)], 2)).fit()
