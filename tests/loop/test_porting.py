"""What goes wrong when a hand-written loop is ported: each is handled, or named, and never silently wrong."""

import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import onward
from onward import Hook, Objective, OnwardWarning, Review, Trainer, UsageError, Validate
from tests.support import (
    CPU,
    Noisy,
    assert_resumes_exactly,
    assert_same_weights,
    classifier,
    classify,
    column,
    network,
    slope,
    walker,
)


def with_output(model, batch, ctx):
    review = classify(model, batch, ctx)
    review.output = batch[1]
    return review


def test_a_metric_that_calls_the_model_sees_eval_mode_and_leaves_no_trace():
    model, seen = network(), []

    def probe(targets):
        seen.append((model.training, torch.is_grad_enabled()))
        return model(Noisy().x).mean()

    validate = Validate(DataLoader(Noisy(12), 5), metrics={"probe": probe})
    probed = classifier(model=model, review=with_output, validate=validate, objective={"metrics": {"probe": probe}})
    plain = classifier()
    result = probed.fit(progress=False)
    plain.fit(progress=False)
    probed.evaluate()
    assert set(seen) == {(False, False)}
    assert_same_weights(model.state_dict(), plain.model.state_dict())
    assert column(result, "probe", "val")[-1] == model.eval()(Noisy().x).mean().item()


class Graphs:
    def __init__(self, *values):
        self.values = torch.tensor(values)


class SizedGraphs(Graphs):
    def __len__(self):
        return len(self.values)


def graph_review(model, batch, ctx):
    return Review((model.w * 0 + batch.values).mean())


def test_a_batch_of_ones_own_class_counts_by_its_length():
    data = [SizedGraphs(1.0), SizedGraphs(2.0, 3.0, 6.0)]
    assert walker("1 step", data, review=graph_review).evaluate(data) == {"loss": pytest.approx(3)}


def test_a_batch_whose_size_nothing_tells_gets_a_warning():
    data = [Graphs(1.0), Graphs(2.0, 3.0, 6.0)]
    with pytest.warns(OnwardWarning, match="how many samples a Graphs holds"):
        walker("1 step", data, review=graph_review).evaluate(data)


def test_a_function_that_gives_an_iterator_is_called_for_each_pass(tmp_path):
    def make():
        first, second = (DataLoader(Noisy(), 4, shuffle=True) for _ in range(2))

        def pairs():
            return (
                [torch.cat(fields) for fields in zip(*pair, strict=True)] for pair in zip(first, second, strict=True)
            )

        return classifier("2 epochs", data=pairs, validate=Validate(pairs))

    assert_resumes_exactly(make, tmp_path, [4, 13])
    assert make().fit(progress=False).step == 20


def test_a_limited_iterator_goes_on_from_epoch_to_epoch():
    data = onward.limited(lambda: map(torch.tensor, itertools.count(1.0)), 2)
    trainer = walker("2 epochs", data)
    trainer.fit(progress=False)
    assert trainer.model.w == -(1 + 2 + 3 + 4)


def test_endless_data_under_validation_by_epoch_is_pointed_out(capsys):
    walker("4 steps", lambda: itertools.repeat(torch.ones(1)), validate=Validate([torch.ones(1)])).fit()
    assert "if it never ends, give Validate an interval in steps" in capsys.readouterr().err


class Buckets:
    def __init__(self, tokens, epoch=0):
        self.tokens, self.epoch, self.made = tokens, epoch, time.time()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.arange(40).view(-1, self.tokens).tolist())


def test_a_changed_batch_sampler_is_refused_on_resuming(tmp_path):
    def make(until, tokens):
        return classifier(until, data=DataLoader(Noisy(), batch_sampler=Buckets(tokens)))

    first = make("7 steps", 10)
    first.fit(tmp_path, progress=False)
    first.until = "8 steps"  # what the run has done to the sampler is no change
    first.fit(tmp_path, progress=False)
    with pytest.raises(UsageError, match=r"train\.sampler\.tokens was 10 and is now 4\. "):
        make("9 steps", 4).fit(tmp_path, progress=False)
    assert make("9 steps", 10).fit(tmp_path, progress=False).step == 9
    assert classifier("10 steps", data=first.data).fit(tmp_path, progress=False).step == 10


def test_a_scheduler_that_nothing_steps_gets_a_warning():
    trainer = walker("2 steps")
    LambdaLR(trainer.objectives[""].optimizer, lambda step: step / 100)
    with pytest.warns(OnwardWarning, match="a scheduler was made for the SGD, but onward does not step it"):
        trainer.fit(progress=False)


def test_a_later_phase_may_go_on_without_the_scheduler():
    model, data = network(), DataLoader(Noisy(), 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for schedule in (onward.Stepped(LambdaLR(optimizer, lambda step: min(1, step / 2))), None):
        trainer = Trainer(model, Objective(classify, optimizer, schedule=schedule), data, until="3 steps", compute=CPU)
        assert column(trainer.fit(progress=False), "lr") == [0.5]


def test_a_changed_warm_up_is_not_taken_for_a_changed_rate(tmp_path):
    def make(length):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        schedule = onward.Stepped(LambdaLR(optimizer, lambda step: min(1, (step + 1) / length)))
        objective = Objective(classify, optimizer, schedule=schedule)
        return Trainer(model, objective, DataLoader(Noisy(), 8), until="2 steps", compute=CPU)

    make(10).fit(tmp_path, progress=False)
    with pytest.raises(UsageError, match=r"lr at the start of its schedule was 0\.05 and is now 0\.025"):
        make(20).fit(tmp_path, progress=False)


def test_a_hook_that_leaves_the_model_in_eval_mode_gets_a_warning():
    class Sample(Hook):
        def after_validation(self, trainer, scores):
            trainer.model.eval()

    with pytest.warns(OnwardWarning, match="after_validation has left the model to train in eval mode"):
        classifier("2 epochs", hooks=[Sample()]).fit(progress=False)

    class Tidy(Sample):
        def before_step(self, trainer):
            trainer.model.train()

    assert classifier("2 epochs", hooks=[Tidy()]).fit(progress=False).step == 10


def test_an_attribute_that_hides_an_event_is_refused():
    class Late(Hook):
        def __init__(self):
            self.start = 100

    with pytest.raises(UsageError, match="Late's attribute 'start' hides that event"):
        walker("1 step", hooks=[Late()])


def test_a_bare_tensor_is_refused_as_media():
    def review(model, batch, ctx):
        return Review(slope(model, batch, ctx).loss, media={"picture": torch.zeros(3, 3)})

    with pytest.raises(UsageError, match="'picture' is a bare array; wrap it in Image"):
        walker("1 step", review=review).fit(progress=False)


def test_the_check_finds_a_leftover_backward():
    def review(model, batch, ctx):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if ctx.training:
            loss.backward(retain_graph=True)
        return Review(loss)

    (finding,) = classifier(review=review).check().findings
    assert "leaves gradients of its own" in finding.problem


def test_a_schedule_of_ones_own_that_holds_an_object_resumes(tmp_path):
    class Own(onward.Schedule):
        def __init__(self):
            self.helper = object()

        def __call__(self, clock):
            return 0.5

    first, second = Own(), Own()
    walker("1 step", objective={"schedule": first}).fit(tmp_path, progress=False)
    assert walker("2 steps", objective={"schedule": second}).fit(tmp_path, progress=False).step == 2


class Matrix:
    """As SciPy's sparse arrays are."""

    shape = (4, 9)

    def __len__(self):
        raise TypeError("ambiguous")


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ([SizedGraphs(), SizedGraphs(1.0, 2.0, 3.0)], 2),
        ({"vocabulary": SizedGraphs(1.0, 2.0, 3.0), "texts": ["a", "b"]}, 2),
        ({"images": [Graphs()], "texts": ["a"]}, 1),
        ({"graphs": SizedGraphs(1.0, 2.0, 3.0), "name": "a"}, 3),
        (Matrix(), 4),
    ],
)
def test_a_list_of_samples_tells_the_count_before_any_object_does(batch, count):
    def review(model, given, ctx):
        return Review(model.w * 0 + isinstance(given, Tensor))

    data = [batch, torch.ones(1)]
    assert walker("1 step", review=review).evaluate(data) == {"loss": 1 / (count + 1)}


def test_a_timer_may_be_called_start_once_its_hook_has_started():
    class Timer(Hook):
        after_step = None

        def before_step(self, trainer):
            self.start = 1.0

    assert walker("2 steps", hooks=[Timer()], test=[torch.ones(1)]).fit(progress=False).test == {"loss": -2}


def test_a_limited_function_that_gives_an_iterator_validates():
    validate = Validate(onward.limited(lambda: map(torch.tensor, itertools.count(1.0)), 3))
    assert column(walker("2 epochs", validate=validate).fit(progress=False), "loss", "val") == [-4, -8]


def test_training_metrics_never_call_a_layers_own_train():
    calls = []

    class Merging(torch.nn.Linear):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    options = {"review": with_output, "objective": {"metrics": {"samples": len}}, "validate": None}
    assert column(classifier("3 steps", model=Merging(4, 2), **options).fit(progress=False), "samples") == [24]
    assert calls == []


def test_a_metric_that_needs_gradients_is_told_how_to_get_them():
    def probe(targets):
        torch.nn.Linear(1, 1)(torch.ones(1)).sum().backward()

    trainer = classifier(review=with_output, validate=Validate(DataLoader(Noisy(), 8), metrics={"probe": probe}))
    with pytest.raises(RuntimeError, match=r"enter torch\.enable_grad"):
        trainer.evaluate()


def test_an_output_that_only_later_batches_have_reaches_the_metric():
    def review(model, batch, ctx):
        return Review(slope(model, batch, ctx).loss, output={"word": "two" if batch == 2 else None})

    validate = Validate([torch.ones(1), torch.full((1,), 2.0)], metrics={"found": lambda word: word.index("two")})
    assert walker("1 step", review=review).evaluate(validate)["found"] == 1
