"""Named losses, several optimizers and several objectives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Objective, Review, Trainer, UsageError, Validate
from tests.support import CPU, assert_resumes_exactly, assert_same_weights, column, lines, network, walker

ONE = [torch.ones(1)]


def two_terms(a, b):
    return lambda model, batch, ctx: Review(losses={"a": model.w + a, "b": model.w + b})


def test_terms_and_weights_are_logged():
    trainer = walker("1 step", review=two_terms(2, 3), objective={"weights": {"a": 1, "b": 0.5}})
    assert trainer.evaluate(ONE) == {"loss": 3.5, "loss/a": 2, "loss/b": 3}
    expected = {"loss": 3.5, "loss/a": 2, "loss/b": 3, "weight/a": 1, "weight/b": 0.5, "lr": 1, "grad_norm": 1.5}
    assert trainer.fit().history == [{"step": 1, "epoch": 0, "split": "train", **expected}]
    assert trainer.model.w.item() == -1.5


def test_a_term_of_weight_zero_is_left_out_even_if_nan(run_dir):
    trainer = walker("1 step", review=two_terms(2, float("nan")), objective={"weights": {"a": 1, "b": 0}})
    trainer.fit(run_dir)
    assert (lines(run_dir)[0]["loss"], lines(run_dir)[0]["loss/b"], trainer.model.w.item()) == (2, None, -1)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"a": 1}, "exactly one"), ({"a": 1, "b": 1, "c": 1}, "exactly one"), ({"a": 0, "b": 0}, "all zero")],
)
def test_wrong_weights_are_an_error(weights, message):
    with pytest.raises(UsageError, match=message):
        walker("1 step", review=two_terms(2, 3), objective={"weights": weights}).fit()


def test_several_optimizers_each_clip_and_log_and_the_rest_is_untrained(run_dir):
    model = nn.ParameterList([torch.zeros(()) for _ in range(3)])
    optimizers = {"first": torch.optim.SGD([model[0]], 1), "second": torch.optim.SGD([model[1]], 0.1)}
    review = lambda m, *_: Review(3 * m[0] + 4 * m[1] + m[2])  # noqa: E731
    objective = Objective(review, optimizers, clip={"first": 1}, schedule={"second": lambda _: 0.5})
    (line,) = Trainer(model, objective, ONE, until="1 step", compute=CPU).fit(run_dir).history
    assert [parameter.item() for parameter in model] == pytest.approx([-1, -0.2, 0])
    assert [line[name] for name in ("grad_norm/first", "grad_norm/second", "lr/first", "lr/second")] == [3, 4, 1, 0.05]
    assert "2 trainable, 1 frozen" in (run_dir / "log.txt").read_text()


def test_optimizers_of_one_objective_cannot_share_a_parameter():
    shared = [nn.Parameter(torch.zeros(()))]
    with pytest.raises(UsageError, match="updated twice"):
        Objective(print, [torch.optim.SGD(shared), torch.optim.Adam(shared)])


def critic(model, real, ctx):
    fake = model["generator"](real.flip(0))
    return Review(F.softplus(-model["critic"](real)).mean() + F.softplus(model["critic"](fake)).mean())


def generator(model, real, ctx):
    return Review(F.softplus(-model["critic"](model["generator"](real.flip(0)))).mean())


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (3, 1), (2, 2)])
def test_alternating_objectives_equal_a_hand_written_gan(every, accumulate):
    batches = [torch.randn(4, 2) for _ in range(10 * accumulate)]
    model = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    twin = copy.deepcopy(model)
    objectives = {
        "critic": Objective(critic, torch.optim.Adam(model["critic"].parameters())),
        "generator": Objective(generator, torch.optim.Adam(model["generator"].parameters()), every=every),
    }
    validate = Validate(batches, monitor="generator/loss")
    trainer = Trainer(
        model, objectives, batches, until="10 steps", accumulate=accumulate, validate=validate, compute=CPU
    )
    result = trainer.fit()

    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in twin.items()}
    for step in range(10):
        for review in (critic, generator) if (step + 1) % every == 0 else (critic,):
            twin.zero_grad()
            for batch in batches[step * accumulate :][:accumulate]:
                (review(twin, batch, None).loss / accumulate).backward()
            optimizers[review.__name__].step()
    assert_same_weights(model.state_dict(), twin.state_dict())
    steps = [int(next(iter(each.optimizer.state.values()))["step"]) for each in objectives.values()]
    assert (result.epoch, steps) == (1, [10, 10 // every])
    assert {"critic/loss", "generator/loss", "critic/lr", "generator/grad_norm"} <= result.history[-1].keys()


def test_a_parameter_outside_the_model_is_saved_too(tmp_path):
    def make():
        model, scale = network(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*model.parameters(), scale], 0.1)
        objective = Objective(lambda m, batch, _: Review((scale * m(batch)).square().mean()), optimizer)
        return Trainer(model, objective, [torch.eye(4)], until="4 steps", log_every=1, compute=CPU)

    assert_resumes_exactly(make, tmp_path, [2])


def test_a_model_with_offloaded_layers_stays_where_it_is(tmp_path):
    from accelerate import dispatch_model

    model, batch = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.eye(2)
    expected = model(batch).sum().item()
    dispatch_model(model, {"0": "cpu", "1": "disk"}, main_device="cpu", offload_dir=tmp_path, force_hooks=True)
    model[1].reset_parameters = lambda: pytest.fail("the offloaded layer was given values")
    objective = Objective(lambda m, batch, _: Review(m(batch).sum()), torch.optim.SGD(model[0].parameters(), 0.1))
    assert Trainer(model, objective, [batch], until="1 step").evaluate([batch]) == {"loss": expected}
    assert [each.device.type for each in model.parameters()] == ["cpu", "cpu", "meta", "meta"]


@pytest.mark.gpu
def test_losses_on_different_devices_add_up():
    model = nn.ParameterList([torch.zeros(()), torch.zeros((), device="cuda")])
    objective = Objective(
        lambda m, *_: Review(losses={"a": m[0] + 1, "b": m[1] + 2}), torch.optim.SGD(model, 1), clip=9
    )
    assert column(Trainer(model, objective, ONE, until="1 step").fit(), "loss") == [3]
    assert [(each.device.type, each.item()) for each in model] == [("cpu", -1), ("cuda", -1)]


def test_named_training_sets_take_turns_with_logs_of_their_own(tmp_path):
    seen = []

    def review(model, batch, ctx):
        seen.append((ctx.step, ctx.split))
        return Review(model.w * 0 + batch.mean())

    def make():
        data = {"main": ONE * 3, "extra": onward.occasional([torch.zeros(1)], "2 epochs")}
        return walker("3 epochs", data, review=review, accumulate=2, log_every="1 epoch")

    assert_resumes_exactly(make, tmp_path, range(7))
    assert [split[6] for _, split in dict(seen).items()] == list("mmmmemm")
    logged = [(line["step"], line["split"], line["loss"]) for line in lines(tmp_path / "broken")]
    assert logged == [(2, "train/main", 1), (5, "train/main", 1), (5, "train/extra", 0), (7, "train/main", 1)]


def test_an_objective_that_sits_out_a_chunk_carries_nothing_over_it():
    carried = []

    def review(model, batch, ctx):
        carried.append(ctx.carry)
        return Review(model.w + 0, carry=batch)

    walker("1 epoch", onward.chunked([torch.ones(1, 4)] * 2, 2), review=review, objective={"every": 2}).fit()
    assert carried == [None, None]


def test_the_outputs_of_two_objectives_do_not_mix_in_a_metric():
    model = nn.Linear(1, 1)
    objective = Objective(lambda m, x, _: Review(m(x).sum(), output=x), torch.optim.SGD(model.parameters()))
    trainer = Trainer(model, {"a": objective, "b": objective}, ONE, until="1 step")
    with pytest.raises(UsageError, match="count each sample twice"):
        trainer.evaluate(Validate(ONE, metrics={"samples": len}))
