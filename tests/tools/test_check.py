"""The check on planted bugs: each must be found, named, and be the only fault."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Hook, Objective, Review, Trainer, UsageError, Validate
from onward.base.errors import IncompleteStateWarning
from onward.runs.folder import RunFolder
from onward.tools.check.failures import warned
from onward.writers.logger import RunLogger
from tests.support import (
    CPU,
    Noisy,
    classifier,
    classify,
    network,
)


def fault(trainer, kind, *words):
    report = trainer.check()
    faults = [finding for finding in report.findings if finding.fault]
    assert [finding.kind for finding in faults][:1] == [kind], report
    assert not report.ok
    assert faults[0].advice
    for word in words:
        assert word in faults[0].problem, report
    return report


def only_fault(trainer, kind, *words):
    report = fault(trainer, kind, *words)
    assert sum(finding.fault for finding in report.findings) == 1, report


def no_finding(trainer):
    report = trainer.check()
    assert report.findings == (), report


def only_warning(trainer, kind, *words):
    report = trainer.check()
    assert [(finding.kind, finding.fault) for finding in report.findings] == [(kind, False)], report
    assert report.ok
    assert all(word in report.findings[0].problem for word in words), report


class Between(nn.Module):
    """Two layers, with `function(self, hidden)` between them."""

    def __init__(self, function=lambda self, hidden: hidden, **attributes):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 8), nn.Linear(8, 2), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.function(self, self.first(x).tanh()))


def scaled(factor):
    return lambda model, batch, ctx: Review(loss=factor(ctx) * classify(model, batch, ctx).loss)


@pytest.mark.parametrize(
    ("review", "words"),
    [
        (lambda model, batch, ctx: classify(model, batch, ctx).loss, "returned a Tensor"),
        (lambda model, batch, ctx: Review(loss=F.cross_entropy(model(batch[0]), batch[1], reduction="none")), "shape"),
        (lambda model, batch, ctx: Review(loss=classify(model, batch, ctx).loss.detach()), "gradient"),
        (lambda model, batch, ctx: Review(loss=model(batch["x"]).mean()), "test_check.py:"),
        (lambda model, batch, ctx: Review(loss=F.mse_loss(model(batch[0]).sum(1, True), 1.0 * batch[1])), "broadcasts"),
    ],
)
def test_malformed_review(review, words):
    only_fault(classifier(review=review), "review", words)


def test_a_failure_is_laid_to_where_it_came_from_whatever_its_words():
    def complain(*_):
        raise onward.UsageError("the monitor on the wall is off")

    only_fault(classifier(review=complain), "review", "on the wall")
    only_fault(classifier(data=DataLoader(Noisy(), 8, collate_fn=complain)), "data", "on the wall")


@pytest.mark.parametrize(("category", "fault"), [(IncompleteStateWarning, True), (onward.OnwardWarning, False)])
def test_a_warning_is_a_fault_by_its_type(category, fault):
    with warnings.catch_warnings(record=True, action="always") as caught:
        RunLogger(RunFolder()).warn(category("the state_dict does not hold all of its position"))
    assert [finding.fault for finding in warned(caught)] == [fault]


def test_missing_monitor():
    validate = Validate(DataLoader(Noisy(12), 5), monitor="acuracy", mode="max")
    only_fault(classifier(validate=validate), "monitor", "did you mean 'accuracy'")
    only_fault(classifier(validate=None, hooks=[onward.EarlyStop(2)]), "monitor", "EarlyStop")


def test_dropout_in_evaluation():
    only_fault(classifier(model=Between(lambda self, h: F.dropout(h, 0.5))), "evaluation", "dropout", "in model")


def test_noise_in_evaluation_may_be_meant():
    only_warning(classifier(model=Between(lambda self, h: h + torch.randn_like(h))), "evaluation", "draws random")


def test_evaluation_with_a_generator_of_its_own():
    rng = np.random.default_rng(0)
    fault(classifier(review=scaled(lambda ctx: 1 if ctx.training else rng.random())), "evaluation", "val/loss")


def test_rate_of_zero():
    only_fault(classifier(lr=0.0), "loss", "nor any weight")


def test_loss_that_ignores_the_model():
    def review(model, batch, ctx):
        return Review(loss=model(batch[0]).sum() * 0 + batch[0].mean())

    model = network()
    objective = Objective(review, torch.optim.AdamW(model.parameters(), 0.1))
    only_fault(Trainer(model, objective, DataLoader(Noisy(), 8), until="9 epochs"), "loss", "the weights moved")


def test_loss_that_is_not_finite():
    only_fault(classifier(review=scaled(lambda ctx: float("nan"))), "loss", "not finite at step 1")


def test_parameters_without_gradient():
    only_fault(
        classifier(model=Between(lambda self, h: h.detach())), "gradient", "model.first.weight, model.first.bias"
    )
    only_fault(classifier(model=Between(spare=nn.Linear(2, 2))), "gradient", "model.spare.weight")
    only_warning(classifier(model=Between(lambda self, h: (3 * h).round())), "gradient", "model.first.weight", "zero")


def test_head_replaced_after_the_optimizer_was_made():
    trainer = classifier(model=Between())
    trainer.model.last = nn.Linear(8, 2)
    only_fault(trainer, "setup", "no optimizer holds last.weight, last.bias")


def test_layers_in_a_plain_list():
    model = Between(lambda self, h: self.blocks[0](h), blocks=[nn.Linear(8, 8)])
    only_fault(classifier(model=model), "optimizer", "model.blocks[0].weight")


@pytest.mark.parametrize(
    "mixing", [lambda self, h: h - h.mean(0), lambda self, h: h.softmax(0), lambda self, h: h.T.reshape(h.shape)]
)
def test_leak_across_the_batch(mixing):
    only_fault(classifier(model=Between(mixing)), "leak", "in model (Between)")


def test_leak_names_the_layer_that_lacks_batch_first():
    model = Between(lambda self, h: self.rnn(h.view(-1, 4, 2))[0].flatten(1), rnn=nn.GRU(2, 2))
    only_fault(classifier(model=model), "leak", "model.rnn (GRU)")


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.x[index] + self.rng.random(), self.y[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_dataset_with_its_own_generator_is_sound(workers):
    no_finding(classifier("2 epochs", data=DataLoader(OwnGenerator(), 8, num_workers=workers)))


def test_dataset_that_counts_in_its_workers():
    class Counting(Noisy):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return self.x[index] + self.reads / 100, self.y[index]

    only_fault(classifier("2 epochs", data=DataLoader(Counting(), 8, num_workers=1)), "data", "dataset.reads")


def test_dataset_that_augments_in_place():
    class InPlace(Noisy):
        def __getitem__(self, index):
            return self.x[index].mul_(1.1), self.y[index]

    only_fault(classifier(data=DataLoader(InPlace(), 8)), "data", "data.dataset.x")


class Late(Hook):
    def __init__(self, begun):
        self.begun = begun

    def after_step(self, trainer):
        if self.begun(trainer):
            trainer.model.no_such_layer.reset_parameters()


@pytest.mark.parametrize(
    ("begun", "step"),
    [
        (lambda trainer: trainer.epoch >= 700, 3500),
        (lambda trainer: trainer.step == 123_456, 123_456),
        (lambda trainer: trainer.epoch_ended and trainer.epoch in (30, 60), 150),
        (lambda trainer: trainer.clock.fraction > 0.9, 4_500_001),
    ],
)
def test_hook_that_fails_in_its_late_phase(begun, step):
    trainer = classifier("1000000 epochs", hooks=[Late(begun)])
    only_fault(trainer, "hook", "Late.after_step", f"in step {step} ", "no_such_layer", "test_check.py:")


def test_late_phase_of_a_run_by_wall_time():
    only_fault(classifier("24 h", hooks=[Late(lambda trainer: trainer.clock.seconds > 80_000)]), "hook", "Late")


def test_phase_after_the_end_of_the_run_is_not_visited():
    assert classifier("10 epochs", hooks=[Late(lambda trainer: trainer.epoch >= 11)]).check().findings == ()


class Decay(Hook):
    def __init__(self):
        self.calls = 0

    def before_update(self, trainer, objective):
        self.calls += 1
        trainer.model[0].weight.grad /= self.calls


class Withheld(Decay):
    name = "decay"

    def __getstate__(self):
        return {}


def test_hook_without_a_state_dict_is_sound():
    no_finding(classifier(hooks=[Decay()]))


def test_hook_that_withholds_its_state():
    words = "resumed at step 2 ", "model/0.weight at step 3", "hooks.decay.calls (2, but 0 after resuming)"
    only_fault(classifier(hooks=[Withheld()], log_every=50), "resume", *words)


def test_hook_that_loads_less_than_it_saves():
    class Forgetful(Decay):
        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            pass

    only_fault(classifier(hooks=[Forgetful()]), "resume", "hooks/forgetful/calls at step 2 (2 against 0)")


def test_state_in_a_closure():
    calls = 0

    def warm_up(ctx):
        nonlocal calls
        calls += ctx.training
        return min(1, calls / 10)

    no_finding(classifier(review=scaled(warm_up)))
    assert calls == 0


SEEN = 0


def count_globally(ctx):
    global SEEN
    SEEN += ctx.training
    return 1 + SEEN


def test_state_in_a_global():
    no_finding(classifier(review=scaled(count_globally)))
    assert SEEN == 0


def test_state_in_an_attribute_of_the_model():
    def centre(self, hidden):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean(0)
        return hidden - self.mean

    no_finding(classifier(model=Between(centre, mean=torch.zeros(8))))


def test_state_in_a_stream():
    class Drifting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return ((x * self.passes, y) for x, y in DataLoader(Noisy(), 8))

    no_finding(classifier(data=Drifting()))
    Drifting.__getstate__ = lambda self: {}
    only_fault(classifier(data=Drifting()), "resume", "the train batch of step", "data.passes")


def test_late_switch_that_no_checkpoint_can_hold():
    class Calm(Hook):
        def after_step(self, trainer):
            if trainer.step == 2000:
                trainer.model.function = lambda self, hidden: hidden / 2

    report = fault(classifier("9000 steps", model=Between(), hooks=[Calm()]), "resume", "does not equal")
    assert "model.function holds a function" in str(report)


def test_scheduler_stepped_by_a_hook():
    class Stepper(Hook):
        def after_step(self, trainer):
            self.scheduler.step()

    trainer = classifier(hooks=[Stepper()])
    trainer.hooks[0].scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.objectives[""].optimizer, lambda n: 0.9**n)
    no_finding(trainer)


def test_hook_that_fails_only_after_a_resume():
    class Teacher(Hook):
        def __getstate__(self):
            return {}

        def before_step(self, trainer):
            if trainer.step == 0:
                self.scale = 2.0
            trainer.log("scale", self.scale)

    only_fault(classifier(hooks=[Teacher()]), "resume", "after a save and resume", "Teacher.before_step")


def test_counter_that_has_had_no_effect_yet():
    class Counter(Hook):
        calls = 0

        def __getstate__(self):
            return {}

        def after_step(self, trainer):
            self.calls += 1

    only_warning(classifier(hooks=[Counter()]), "resume", "hooks.counter.calls")


def test_run_that_does_not_repeat():
    review = scaled(lambda ctx: np.random.default_rng().random() if ctx.training else 1)
    only_fault(classifier(review=review), "resume", "even without a resume")


def test_iterator_is_reported_and_not_moved():
    counter = itertools.count(1)
    only_fault(classifier(review=scaled(lambda ctx: next(counter))), "resume", "variable counter is an iterator")
    assert next(counter) == 1


def test_generator_as_data_is_not_spent():
    batches = (batch for batch in DataLoader(Noisy(), 8))
    with pytest.raises(UsageError, match="give a function that builds it"):
        classifier(data=batches).check()
    assert len(list(batches)) == 5


def test_warnings_of_the_run_are_findings():
    def review(model, batch, ctx):
        warnings.warn("the review has a doubt", onward.OnwardWarning, stacklevel=1)
        return classify(model, batch, ctx)

    only_warning(classifier(review=review), "setup", "has a doubt")


def test_ignore():
    trainer = classifier(model=Between(lambda self, h: h - h.mean(0)), compute=CPU)
    assert trainer.check(ignore=["leak"]).findings == ()
    with pytest.raises(UsageError, match="did you mean 'leak'"):
        trainer.check(ignore=["leaks"])


RECIPE = """
import torch
from onward import Objective, Review, Trainer

def job(lr: float = 0.1) -> Trainer:
    model = torch.nn.Linear(2, 1)
    review = lambda model, batch, ctx: Review(loss=model(batch).square().mean())
    return Trainer(model, Objective(review, torch.optim.SGD(model.parameters(), lr)), [torch.eye(2)], until="9 steps")
"""


def test_command(tmp_path, monkeypatch, capsys):
    from onward.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "checked.py").write_text(RECIPE)
    assert main(["check", "checked.py:job"]) == 0
    assert capsys.readouterr().out.startswith("no faults, no warnings; rehearsed")
    assert main(["check", "checked.py:job", "--lr", "0"]) == 1
    assert capsys.readouterr().out.startswith("fault [loss]")
    assert main(["check", "checked.py:job", "--lr", "0", "--ignore-findings", "loss,leak"]) == 0
    assert main(["check"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checked.py"]


def test_one_long_sequence_is_rehearsed_by_its_chunks():
    def review(model, batch, ctx):
        return Review(loss=model(batch.flatten(0, 1)).square().mean())

    data = onward.chunked([torch.randn(3, 400, 4)], 2)
    trainer = classifier("1 epoch", data=data, review=review, validate=None, hooks=[Withheld()])
    assert "of the first 200," in fault(trainer, "resume", "hooks.decay.calls").scope


def test_the_check_finds_a_leftover_backward():
    def review(model, batch, ctx):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if ctx.training:
            loss.backward(retain_graph=True)
        return Review(loss)

    (finding,) = classifier(review=review).check().findings
    assert "leaves gradients of its own" in finding.problem
