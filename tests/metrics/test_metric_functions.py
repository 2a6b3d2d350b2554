"""Metrics that are functions of a whole set's outputs."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import onward
from onward import (
    Review,
    Validate,
)
from tests.support import (
    Noisy,
    assert_same_weights,
    classifier,
    classify,
    column,
    fit_with_crashes,
    lines,
    network,
    slope,
    walker,
)

ONE = [torch.ones(1)]


@pytest.mark.filterwarnings("ignore:No (posi|nega)tive samples")
@pytest.mark.parametrize("size", [1, 4, 6])
def test_metrics_over_a_whole_set(size):
    def f1(scores, targets):
        hits = ((scores > 0.5) & (targets == 1)).sum()
        return {"macro": 2 * hits / ((scores > 0.5).sum() + targets.sum())}

    def needs_both_classes(scores, targets):
        return 1 / (len(targets.unique()) - 1)

    samples = list(zip([0.9, 0.8, 0.4, 0.7, 0.3, 0.1], [1, 1, 1, 0, 0, 0], strict=True))
    metrics = {"f1": f1, "auc": torchmetrics.AUROC("binary"), "both": needs_both_classes}
    review = lambda model, batch, ctx: Review(output=tuple(batch))  # noqa: E731
    validate = Validate(DataLoader(samples, size), monitor="f1/macro", metrics=metrics, review=review)
    result = walker("2 epochs", validate=validate, test=DataLoader(samples, 5)).fit()
    assert result.test == pytest.approx({"f1/macro": 2 / 3, "auc": 8 / 9, "both": 1})
    assert column(result, "auc", "val") == pytest.approx([8 / 9] * 2)


def test_outputs_of_unequal_length_and_text_reach_a_metric_as_lists():
    def review(model, batch, ctx):
        return Review(model.w, output={"tokens": batch, "words": ["word"] * len(batch)})

    metrics = {"size": lambda tokens, words: sum(map(len, tokens)) + 100 * len(words)}
    validate = Validate([torch.ones(2, 3), torch.ones(1, 5)], metrics=metrics)
    assert walker("1 step", review=review, validate=validate).evaluate()["size"] == 311


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_texts_of_a_loader_reach_a_metric_in_order(size):
    seen = []
    loader = DataLoader([(torch.ones(1), text) for text in "abcdef"], size)
    validate = Validate(loader, metrics={"seen": lambda inputs, texts: seen.append(texts) or 0})
    walker("1 step", review=lambda model, batch, ctx: Review(model.w, output=tuple(batch))).evaluate(validate)
    assert seen == [list("abcdef")]


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_samples_in_a_tuple_are_refused_and_not_cut_short(sizes):
    validate = Validate([torch.ones(size) for size in sizes], metrics={"samples": lambda rows: len(rows)})
    trainer = walker("1 step", review=lambda model, batch, ctx: Review(model.w, output={"rows": batch.unbind()}))
    with pytest.raises(onward.UsageError, match="a list"):
        trainer.evaluate(validate)


def test_costly_metrics_and_a_cap_on_batches(run_dir):
    def review(model, batch, ctx):
        return Review(model.w + 0, output=torch.tensor([ctx.step]))

    def make():
        validate = Validate(onward.limited(ONE * 9, 2), every="1 step", metrics={"n": onward.Costly(len, every=3)})
        objective = {"metrics": {"all": sum, "some": onward.Costly(sum, every=2)}}
        return walker("8 steps", review=review, validate=validate, objective=objective, log_every=4)

    fit_with_crashes(make, run_dir, [1, 2, 7])
    assert [(line["step"], line["n"]) for line in lines(run_dir, "val") if "n" in line] == [(3, 2), (6, 2)]
    assert [(line["all"], line["some"]) for line in lines(run_dir, "train")] == [(6, 2), (22, 10)]


def test_a_monitored_entry_of_a_metric_may_be_absent_from_the_first_batch():
    review = lambda model, batch, ctx: Review(model.w + 0, output=batch)  # noqa: E731
    metrics = {"recall": lambda classes: {int(each): 0.5 for each in classes}}
    validate = Validate([torch.zeros(1), torch.ones(1)], monitor="recall/1", metrics=metrics)
    assert walker("1 step", review=review, validate=validate).fit().best.score == 0.5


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
