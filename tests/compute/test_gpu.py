"""What needs a CUDA device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Objective, Review, Trainer, Validate
from onward.data.move import move
from tests.support import Noisy, assert_resumes_exactly, classifier, column

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"precision": "fp16"}, {"tune": True}, {"compile": True}], ids=str
)
def test_resuming_is_exact(options, tmp_path):
    def make():
        hooks = [onward.EMA(0.5), onward.SWA(refresh_batch_norm=True), onward.Prune(0.5), onward.BackOff(1)]
        data = DataLoader(Noisy(), 8, shuffle=True, num_workers=1, pin_memory=True)
        return classifier(data=data, hooks=hooks, compute=Compute("cuda", deterministic=True, **options))

    assert_resumes_exactly(make, tmp_path, [2, 5, 11])


def test_a_cudnn_rnn_with_dropout_resumes_exactly(tmp_path):
    def review(model, batch, ctx):
        output, state = model(batch, ctx.carry)
        return Review(F.mse_loss(output, batch), carry=state)

    def make():
        torch.manual_seed(0)
        model, data = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5), onward.chunked(list(torch.randn(3, 4, 10, 8)), 4)
        objective, compute = (
            Objective(review, torch.optim.Adam(model.parameters())),
            Compute("cuda", deterministic=True),
        )
        return Trainer(model, objective, data, until="2 epochs", validate=Validate(data), log_every=1, compute=compute)

    assert_resumes_exactly(make, tmp_path, [1, 4, 9, 10])


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_nothing_synchronises_between_log_lines(precision):
    class Strict(onward.Hook):
        def before_step(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.step < 19 else "default")

        def close(self, trainer):
            torch.cuda.set_sync_debug_mode("default")

    hooks = [Strict(), onward.EMA(), onward.Prune(0.5, end="2 steps")]
    objective = {"clip": 1, "schedule": onward.Cosine()}
    options = {"validate": None, "log_every": 20, "accumulate": 2, "compute": Compute("cuda", precision)}
    assert classifier("20 steps", hooks=hooks, objective=objective, **options).fit().step == 20


def test_copies_that_overlap_compute_arrive_intact():
    busy, sums = torch.randn(2048, 2048, device="cuda"), []
    for number in range(50):
        busy = busy @ busy / 2048
        sums.append(move({"x": torch.full((512, 512), float(number)).T}, busy.device)["x"].mean())
    assert torch.stack(sums).tolist() == list(range(50))


def test_it_learns_under_fp16():
    losses = column(classifier("10 epochs", compute=Compute("cuda", "fp16")).fit(), "loss", "val")
    assert losses[-1] < 0.7 * losses[0]


def test_a_real_lack_of_memory_is_met_by_splitting():
    def review(model, batch, ctx):
        torch.empty(int(len(batch[0]) * 0.2 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
        return Review(model(batch[0]).square().mean())

    with pytest.warns(onward.OnwardWarning, match="out of memory"):
        assert classifier("2 steps", review=review, validate=None, compute=Compute("cuda")).fit().step == 2
