"""The ready reviews on dict batches, and on models with keyword inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BatchEncoding, BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from onward import Context, Mixup, MultiClass, Objective, Regression, Trainer, UsageError
from tests.support import CPU

X, Y = torch.tensor([[1.0], [2.0]]), torch.tensor([[0.0], [0.0]])


class Scaled(nn.Module):
    def forward(self, x, scale=1.0):
        return x * scale


class ReadsDict(nn.Module):
    def forward(self, x):
        return x["x"] * x.get("scale", 1)


class WithState(nn.Module):
    def forward(self, inputs, state):
        return inputs, state


def trainer_of(task, model, batches):
    objective = Objective(task, torch.optim.SGD(model.parameters(), 0.5))
    return Trainer(model, objective, batches, until="1 epoch", compute=CPU, seed=0)


@pytest.mark.parametrize("nested", [False, True])
def test_a_classifier_of_transformers_trains_as_on_its_own_loss(nested):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=3, **sizes, **drops))
    twin, labels = copy.deepcopy(model), torch.tensor([0, 2, 1, 2])
    inputs = {"input_ids": torch.randint(9, (4, 5)), "attention_mask": torch.ones(4, 5).tril(1).long()}
    batch = (BatchEncoding(inputs), labels) if nested else BatchEncoding(inputs | {"labels": labels})
    trainer = trainer_of(MultiClass(), model, [batch])
    trainer.fit(progress=False)
    twin(**inputs, labels=labels).loss.backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    ids, probabilities = trainer.predict([inputs | {"id": list("abcd")}])
    assert ids == list("abcd")
    torch.testing.assert_close(probabilities, twin(**inputs).logits.softmax(1))


@pytest.mark.parametrize(
    ("model", "batch", "options", "factor"),
    [
        (Scaled(), {"scale": X * 0 + 3, "x": X, "y": Y}, {}, 3),
        (Scaled(), {"x": X, "scale": 3, "target": Y, "id": torch.arange(2), "path": ["a", "b"]}, {}, 3),
        (Scaled(), {"x": X, "scale": 3, "price": Y}, {"targets": "price"}, 3),
        (Scaled(), {"x": X, "scale": 3, "label": Y}, {"inputs": "x"}, 1),
        (Scaled(), ({"x": X, "scale": 3}, Y), {}, 3),
        (nn.Identity(), {"image": X, "label": Y, "path": ["a", "b"]}, {}, 1),
        (nn.Identity(), {0: X, 1: Y}, {}, 1),
        (ReadsDict(), ({"x": X, "scale": 3}, Y), {}, 3),
        (ReadsDict(), ({"x": X}, Y), {}, 1),
        (ReadsDict(), {"x": X, "scale": 3, "y": Y}, {"inputs": lambda batch: batch}, 3),
        (WithState(), {"frames": X, "y": Y}, {"carry": True}, 1),
    ],
)
def test_the_model_gets_its_inputs_in_review_and_prediction(model, batch, options, factor):
    task = Regression(**options)
    assert task(model, batch, Context()).loss == 2.5 * factor**2
    assert torch.equal(task.predict(model, batch, Context()).output, X * factor)


def test_prediction_without_a_ready_review_follows_the_same_rule():
    model = nn.Linear(1, 1)
    trainer = trainer_of(lambda model, batch, ctx: None, model, [X])
    assert torch.equal(trainer.predict([{"image": X, "path": ["a", "b"]}]).outputs, model(X))
    with pytest.raises(UsageError, match=r"\('image', 'mask'\), but the model's forward takes \(input\)"):
        trainer.predict([{"image": X, "mask": X}])
    trainer.model = Scaled()
    assert torch.equal(trainer.predict([({"x": X, "scale": 3}, Y)]).outputs, X * 3)


def test_mixup_blends_keyword_inputs_as_it_does_positional_ones():
    task, losses = Regression(mixup=Mixup(1.0)), []
    x, y = torch.randn(6, 1), torch.randn(6, 1)
    for batch in [(x, y), {"x": x, "y": y}]:
        torch.manual_seed(0)
        losses.append(task(Scaled(), batch, Context(training=True)).loss)
    assert losses[0] == losses[1] != F.mse_loss(x, y)


@pytest.mark.parametrize(
    ("model", "batch", "options", "message"),
    [
        (Scaled(), {"x": X, "mask": X, "y": Y}, {}, r"\('x', 'mask'\).*takes \(x, scale\).*inputs="),
        (Scaled(), {"y": Y}, {}, r"fields \(\).*inputs="),
        (Scaled(), {"x": X, "label": Y, "target": Y}, {}, "just one of.*targets="),
        (WithState(), {"a": X, "b": X, "y": Y}, {"carry": True}, r"model\(inputs, state\).*inputs="),
    ],
)
def test_fields_that_do_not_fit_are_named(model, batch, options, message):
    with pytest.raises(UsageError, match=message):
        Regression(**options)(model, batch, Context())


def test_a_language_model_is_not_taught_to_copy_its_input():
    config = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(9, (2, 6))
    with pytest.raises(UsageError, match="would learn to copy"):
        MultiClass(dim=-1)(model, {"input_ids": tokens, "labels": tokens}, Context())
    review = MultiClass(dim=-1)(model, {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}, Context())
    torch.testing.assert_close(review.loss, model(tokens, labels=tokens).loss)
