"""EMA and SWA."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import EMA, SWA, Objective, Review, Trainer, UsageError, Validate, load_weights
from tests.support import (
    CPU,
    Noisy,
    Weight,
    assert_same_weights,
    classifier,
    column,
    fit_with_crashes,
    lines,
    slope,
    walker,
)

ONE = [torch.ones(1)]


def through(weights, **options):
    """A walker whose weight takes these values, and whose validation loss is that weight."""
    steps = torch.tensor([0.0, *weights]).diff()
    return walker("1 epoch", list(-steps.view(-1, 1)), **{"validate": Validate(ONE, every="1 step")} | options)


@pytest.mark.parametrize("crashes", [[], [1, 2]])
def test_worked_numbers(crashes, tmp_path):
    fit_with_crashes(lambda: through([1, 2, 6], hooks=[SWA(every="1 step")]), tmp_path / "swa", crashes)
    assert [line["loss"] for line in lines(tmp_path / "swa", "val/swa")] == pytest.approx([1, 1.5, 3])
    fit_with_crashes(lambda: through([1, 2, 3], hooks=[EMA(0.1)]), tmp_path / "ema", crashes)
    assert [line["loss"] for line in lines(tmp_path / "ema", "val/ema")] == pytest.approx([1, 1.9, 2.89])
    assert [line["loss"] for line in lines(tmp_path / "ema", "val")] == [1, 2, 3]


def test_a_slow_average_of_16_bit_weights_still_moves(run_dir):
    model = Weight(2.0).bfloat16()
    data = [torch.ones(1), -torch.ones(1), *[torch.zeros(1)] * 99]  # to 1, and then at 2 for 100 steps
    objective = Objective(slope, torch.optim.SGD(model.parameters(), 1))
    Trainer(model, objective, data, until="1 epoch", hooks=[EMA(0.999)], compute=CPU).fit(run_dir)
    average = load_weights(run_dir, "last", average=True)["w"]
    assert (average.dtype, average) == (torch.bfloat16, torch.tensor(2 - 0.999**100).bfloat16())


def test_before_its_start_an_average_is_not_validated_saved_or_ranked(run_dir):
    validate = Validate(ONE, every="1 step", monitor="swa/loss")
    hooks = [SWA("2 steps", "1 step")]
    result = through([0, 1, 4, 2, 9], hooks=hooks, validate=validate, test=ONE, keep="all", save_every="1 step").fit(
        run_dir
    )
    assert column(result, "loss", "val/swa") == pytest.approx([4, 3, 5])
    assert (result.best.step, result.test) == (4, {"loss": 2, "swa/loss": 3})
    assert [load_weights(run_dir, average=which)["w"] for which in (None, True, "swa", False)] == [3, 3, 3, 2]
    with pytest.raises(UsageError, match="step 2 has no average"):
        load_weights(run_dir, 2, average=True)


def test_several_averages_need_names(run_dir):
    with pytest.raises(UsageError, match="two hooks are named 'ema'"):
        through([1], hooks=[EMA(0.5), EMA(0.9)])
    through([2, 4], hooks=[EMA(0.5, name="fast"), EMA(0.75, name="slow")]).fit(run_dir)
    assert [load_weights(run_dir, "last", average=name)["w"] for name in ("fast", "slow")] == [3, 2.5]
    with pytest.raises(UsageError, match="several averages"):
        load_weights(run_dir, average=True)


def test_swa_takes_the_end_of_each_epoch_after_its_start(run_dir):
    walker("4 epochs", hooks=[SWA("2 epochs")]).fit(run_dir)
    assert load_weights(run_dir, "last", average=True)["w"] == -7


def test_batch_norm_refresh_weights_by_size_on_unmixed_inputs_and_leaves_the_model_alone(run_dir):
    def review(model, batch, ctx):
        return Review(model(batch + 100 * ctx.training).mean())

    def fit(hooks, folder=None):
        model = nn.BatchNorm1d(1)
        data = [torch.tensor([[0.0], [2]]), torch.tensor([[4.0], [4], [8], [8]])]
        objective = Objective(review, torch.optim.SGD(model.parameters(), 0.1))
        Trainer(model, objective, data, until="2 epochs", hooks=hooks, compute=CPU).fit(folder)
        return model

    assert_same_weights(fit([SWA(refresh_batch_norm=True)], run_dir).state_dict(), fit([]).state_dict())
    average = load_weights(run_dir, "last", average=True)
    assert (average["running_mean"].item(), average["running_var"].item()) == pytest.approx((4.3333, 4.2222), abs=1e-4)


def test_averages_agree_with_torch_and_keep_tied_weights_tied(run_dir):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    twin = copy.deepcopy(model)
    objective = Objective(lambda m, x, _: Review(m(x).square().mean()), torch.optim.SGD(model.parameters(), 0.5))
    Trainer(model, objective, [torch.eye(3)], until="5 steps", hooks=[EMA(0.6)], compute=CPU).fit(run_dir)
    stock = torch.optim.swa_utils.AveragedModel(twin, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.6))
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(5):
        optimizer.zero_grad()
        twin(torch.eye(3)).square().mean().backward()
        optimizer.step()
        stock.update_parameters(twin)
    assert_same_weights(load_weights(run_dir, "last", average=True), stock.module.state_dict())


def test_the_best_average_gives_the_recorded_score(run_dir):
    validate = Validate(DataLoader(Noisy(12), 5), monitor="val/swa/loss")
    trainer = classifier(validate=validate, hooks=[SWA("1 epoch", refresh_batch_norm=True)])
    result = trainer.fit(run_dir)
    trainer.model.load_state_dict(load_weights(run_dir))
    assert trainer.evaluate()["loss"] == result.best.score


def test_a_warm_up_lowers_the_first_decays():
    trainer = walker("4 steps", hooks=[onward.EMA(0.3, warmup=True)])
    trainer.fit()
    average = -1.0
    for weight, decay in ((-2, 2 / 11), (-3, 3 / 12), (-4, 0.3)):
        average = decay * average + (1 - decay) * weight
    assert trainer.weights("last", average=True)["w"].item() == pytest.approx(average, abs=1e-12)


def test_parameters_outside_the_model_are_averaged_as_those_in_it(tmp_path):
    def make(inside):
        torch.manual_seed(0)
        model, head, data = nn.Linear(4, 3), nn.Linear(3, 1), list(torch.randn(4, 8, 4))
        optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.3)
        if inside:
            model.head = head
        objective = Objective(lambda model, x, ctx: Review(head(model(x)).square().mean()), optimizer)
        options = {"validate": Validate(data, monitor="ema/loss"), "test": data, "hooks": [EMA(0.9)], "seed": 0}
        return Trainer(model, objective, data, until="3 epochs", compute=CPU, **options)

    make(True).fit(tmp_path / "inside")
    fit_with_crashes(lambda: make(False), tmp_path / "outside", [6])
    assert lines(tmp_path / "outside") == lines(tmp_path / "inside")
    assert lines(tmp_path / "outside", "test/ema")
