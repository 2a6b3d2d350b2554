"""Each argument of `Trainer` and `Objective` means the same when it is assigned."""

import inspect

import pytest
import torch

import onward
from onward import Objective, Review, Trainer, UsageError, Validate
from tests.support import CPU, Weight, checkpoint_steps

ONE = [torch.ones(1)]


def review(model, batch, ctx):
    spoilt = ctx.training and ctx.step == 2 and batch.item() == 7
    return Review(losses={"slope": model.w * batch.mean() * (torch.nan if spoilt else 1)}, output=batch)


def doubled(model, batch, ctx):
    return review(model, 2 * batch, ctx)


# For each argument: a function of the model that gives a value, and a value that is refused.
OF_TRAINER = {
    "objective": (lambda model: {"own": Objective(doubled, torch.optim.SGD(model.parameters(), 1))}, "loss"),
    "data": (lambda _: [torch.full((1,), 2.0)], None),
    "until": (lambda _: "3 steps", "50 %"),
    "validate": (lambda _: Validate(ONE, every="2 steps"), ONE),
    "test": (lambda _: ONE, None),
    "predict": (lambda _: lambda model, batch, ctx: batch + 1, 3),
    "hooks": (lambda _: (onward.EMA(0.5),), onward.EMA()),
    "accumulate": (lambda _: 2, 0),
    "seed": (lambda _: 5, -1),
    "log_every": (lambda _: 2, "often"),
    "save_every": (lambda _: 1, "often"),
    "keep": (lambda _: 3, "some"),
    "recover": (lambda _: "skip", "pray"),
    "compute": (lambda _: onward.Compute("cpu", "fp16"), "cpu"),
}
OF_OBJECTIVE = {
    "review": (lambda _: doubled, 3),
    "optimizer": (lambda model: [torch.optim.SGD(model.parameters(), 0.5)], "SGD"),
    "weights": (lambda _: {"slope": 3}, {"slope": 0}),
    "clip": (lambda _: 0.5, -1),
    "schedule": (lambda _: onward.Linear(), 0.5),
    "every": (lambda _: 2, "often"),
    "metrics": (lambda _: {"most": torch.max}, 3),
    "manual": (lambda _: True, None),
}


def build(given=None):
    """`given` names the argument that gets its value in the constructor."""
    model = Weight()
    inner, outer = ({given: table[given][0](model)} if given in table else {} for table in (OF_OBJECTIVE, OF_TRAINER))
    objective = Objective(**{"review": review, "optimizer": torch.optim.SGD(model.parameters(), 1)} | inner)
    settings = {"objective": objective, "data": ONE * 2, "until": "6 steps", "log_every": 1, "compute": CPU}
    validate = Validate(ONE, every="1 step", monitor="own/loss" if given == "objective" else "loss")
    return Trainer(model, **settings | {"validate": validate, "predict": lambda model, batch, ctx: batch} | outer)


def outcome(trainer, run_dir):
    history = list(trainer.fit(run_dir, progress=False).history)
    settings = [str(each) for each in (trainer.seed, trainer.save_every, trainer.recover, trainer.compute.precision)]
    return history, checkpoint_steps(run_dir), trainer.predict(ONE).outputs.tolist(), settings


def test_every_argument_is_tried():
    assert {"model", *OF_TRAINER} == set(inspect.signature(Trainer).parameters)
    assert set(OF_OBJECTIVE) == set(inspect.signature(Objective).parameters)


@pytest.mark.parametrize("name", [*OF_TRAINER, *OF_OBJECTIVE])
def test_an_assigned_value_is_converted_and_checked_as_in_the_constructor(name, tmp_path):
    make, refused = (OF_TRAINER | OF_OBJECTIVE)[name]
    trainer = build()
    holder = trainer if name in OF_TRAINER else trainer.objectives[""]
    if refused is not None:
        with pytest.raises(UsageError):
            setattr(holder, name, refused)
    setattr(holder, name, make(trainer.model))
    if name == "objective":
        trainer.validate = build(name).validate
    assigned = outcome(trainer, tmp_path / "assigned")
    assert assigned == outcome(build(name), tmp_path / "given")
    assert assigned != outcome(build(), tmp_path / "default")


def test_an_assigned_recovery_acts():
    trainer = build()
    trainer.data, trainer.recover = [torch.full((1,), 7.0)], "skip"
    assert [line["step"] for line in trainer.fit().history if line["split"] == "event"] == [3]


def test_an_unseeded_trainer_predicts_and_evaluates_by_torchs_seed():
    def draws(seed):
        torch.manual_seed(seed)
        trainer = build()
        trainer.predict = lambda model, batch, ctx: torch.rand(1)
        trainer.objectives[""].review = lambda model, batch, ctx: Review(loss=torch.rand(()))
        return trainer.predict(ONE).outputs.item(), trainer.evaluate()["loss"]

    assert draws(1) == draws(1)
    assert all(first != second for first, second in zip(draws(1), draws(2), strict=True))
