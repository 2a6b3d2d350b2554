"""What needs a CUDA device."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Objective, Review, Trainer, Validate
from onward.data.move import move
from tests.support import Noisy, assert_resumes_exactly, assert_same_weights, classifier
from tests.support.unusual_state import Collecting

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


class Strict(onward.Hook):
    def before_step(self, trainer):
        torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.step < 19 else "default")

    def close(self, trainer):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_nothing_synchronises_between_log_lines(precision):
    hooks = [Strict(), onward.EMA(), onward.Prune(0.5, end="2 steps")]
    objective = {"clip": 1, "schedule": onward.Cosine()}
    options = {"validate": None, "log_every": 20, "accumulate": 2, "compute": Compute("cuda", precision)}
    assert classifier("20 steps", hooks=hooks, objective=objective, **options).fit().step == 20


@pytest.mark.real_gpu(needs="streams that race")
def test_copies_that_overlap_compute_arrive_intact():
    busy, sums = torch.randn(2048, 2048, device="cuda"), []
    for number in range(50):
        busy = busy @ busy / 2048
        sums.append(move({"x": torch.full((1024, 1024), float(number)).T}, busy.device)["x"].mean())
    assert torch.stack(sums).tolist() == list(range(50))


def test_small_pinned_and_subclassed_tensors_arrive_as_with_to():
    class Mask(torch.Tensor):
        pass

    batch = [torch.rand(4), torch.rand(1 << 18), torch.rand(1 << 21).pin_memory(), torch.rand(2).as_subclass(Mask)]
    moved = move(batch, torch.device("cuda", 0))
    assert [type(each) for each in moved] == [type(each) for each in batch]
    assert all(ours.is_cuda and torch.equal(ours.cpu(), given) for ours, given in zip(moved, batch, strict=True))


def test_a_second_fit_with_forked_workers(tmp_path):
    for name in "ab":
        data = DataLoader(Collecting(8), 4, num_workers=1)
        assert classifier("2 steps", data=data, compute=Compute("cuda")).fit(tmp_path / name).step == 2


def test_classes_of_sequences_are_deterministic_and_no_count_makes_torch_wait():
    data = [(torch.randn(4, 7, 4), torch.randint(-1, 3, (4, 7)))]
    task, compute = onward.MultiClass(nn.CrossEntropyLoss(ignore_index=-1), dim=-1), Compute("cuda", deterministic=True)
    options = {"hooks": [Strict()], "validate": None, "log_every": 20, "compute": compute}
    assert classifier("20 steps", data=data, model=nn.Linear(4, 3), review=task, **options).fit().step == 20


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.real_gpu(needs="Inductor")
def test_torchs_own_graphs_with_two_calls_in_a_review(accumulate):
    def weights(mode):
        torch.manual_seed(0)
        model, data = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), list(torch.randn(8, 8, 4))
        review = lambda model, x, ctx: Review((model(x) - model(x / 2)).square().mean())  # noqa: E731
        options = {"accumulate": accumulate, "validate": Validate(data), "compute": Compute("cuda", compile=mode)}
        Trainer(
            model, Objective(review, torch.optim.SGD(model.parameters(), 0.1)), data, until="2 epochs", **options
        ).fit()
        return model.state_dict()

    torch.testing.assert_close(weights("reduce-overhead"), weights(False), rtol=0, atol=1e-4)


def test_a_save_pins_little_of_torchs_memory_and_holds_the_weights(run_dir):
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    model = nn.Sequential(nn.Linear(4, 3072), nn.Linear(3072, 3072), nn.Linear(3072, 2))
    classifier("3 steps", model=model, save_every="1 step", compute=Compute("cuda")).fit(run_dir)
    assert_same_weights(onward.load_weights(run_dir, "last"), model.cpu().state_dict())
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before < 3072 * 3072 * 4


def test_a_run_without_deterministic_kernels_is_recorded_as_not_exact_once(run_dir):
    with pytest.warns(onward.OnwardWarning, match="not exact"):
        classifier("2 steps", compute=Compute("cuda", deterministic=False)).fit(run_dir)
    classifier("4 steps", compute=Compute("cuda", deterministic=False)).fit(run_dir)
    assert len(json.loads((run_dir / "run.json").read_text())["inexact"]) == 1


def test_a_real_lack_of_memory_is_met_by_splitting():
    def review(model, batch, ctx):
        torch.empty(int(len(batch[0]) * 0.2 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
        return Review(model(batch[0]).square().mean())

    with pytest.warns(onward.OnwardWarning, match="out of memory"):
        trainer = classifier(
            "2 steps", model=torch.nn.Linear(4, 2), review=review, validate=None, compute=Compute("cuda")
        )
        assert trainer.fit().step == 2
