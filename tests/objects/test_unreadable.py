"""An object that raises at a mere look, such as a dead proxy, is no obstacle to a run."""

import weakref
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward.capture.guard import Guard
from tests.support import Noisy, assert_resumes_exactly, classifier, classify, network


class Target:
    pass


class Unbound:
    """A proxy for the object of a context that has not been entered."""

    @property
    def __class__(self):
        raise RuntimeError("outside of the context")


class Closed:
    def __getattribute__(self, name):
        raise OSError("closed")


class Lookup:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


KINDS = {"dead proxy": lambda: weakref.proxy(Target()), "unbound": Unbound, "closed": Closed, "lookup": Lookup}
shared = None


class Counting(onward.Hook):
    def __init__(self, held):
        self.held, self.steps = held, 0

    def after_step(self, trainer):
        self.steps += 1
        trainer.log("steps", self.steps)


def holding(odd):
    global shared

    def review(model, batch, ctx):
        assert shared is odd
        return classify(model, batch, ctx)

    model, data, shared = network(), Noisy(), odd
    for holder in (model, data):
        vars(holder).update(held=odd, nested={"a": (odd,), "b": [odd]}, many=[odd] * 300)
    data.column = [odd] * len(data)
    return classifier("7 steps", model=model, data=DataLoader(data, 8), review=review, hooks=[Counting(odd)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_holds_one_resumes(kind, tmp_path):
    assert_resumes_exactly(lambda: holding(KINDS[kind]()), tmp_path, [3])


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_and_the_guard_pass_it_over(kind):
    trainer = holding(KINDS[kind]())
    guard = Guard({"model": trainer.model, "review": trainer.objective.review})
    assert guard.changed() is None
    vars(trainer.model)["held"] = KINDS[kind]()
    assert guard.changed() == "model.held"
    trainer.check()


class Tally(Lookup):
    __slots__ = ("count", "later")


def test_an_object_that_raises_only_for_unknown_names_keeps_its_state(tmp_path):
    class Tallying(Counting):
        def after_step(self, trainer):
            self.held.count += 1
            trainer.log("count", self.held.count)

    def make():
        (tally := Tally()).count = 0
        return classifier("7 steps", hooks=[Tallying(tally)])

    assert_resumes_exactly(make, tmp_path, [4])


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_of_ones_own_may_hold_one(kind, run_dir):
    for epochs in (1, 2):
        trainer = holding(KINDS[kind]())
        model, optimizer = trainer.model, torch.optim.SGD(trainer.model.parameters(), 0.1)
        with onward.Run(run_dir, {"model": model, "optimizer": optimizer}, progress=False) as run:
            for _ in run.epochs(epochs):
                for x, _ in run.batches(trainer.data):
                    model(x).sum().backward()
                    optimizer.step()


@pytest.mark.parametrize("target", [Target, nn.Identity, Noisy, OrderedDict, partial(torch.ones, 2)])
def test_a_proxy_may_die_during_the_run(target, tmp_path):
    class Dropping(Counting):
        def after_step(self, trainer):
            super().after_step(trainer)
            vars(Target).get("alive", []).clear()

    def make():
        Target.alive = [target()]
        return classifier("7 steps", hooks=[Dropping(weakref.proxy(Target.alive[0]))])

    assert_resumes_exactly(make, tmp_path, [3])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", [lambda odd: odd, lambda odd: {"a": [odd]}], ids=["bare", "nested"])
@pytest.mark.parametrize("when", ["start", "after_step"])
def test_one_that_training_makes_is_a_handle(kind, wrap, when, run_dir):
    def assign(self, trainer):
        self.held = wrap(KINDS[kind]())

    for until in ("2 steps", "4 steps"):
        hook = type("Assigning", (onward.Hook,), {when: assign})()
        classifier(until, hooks=[hook]).fit(run_dir, progress=False)
