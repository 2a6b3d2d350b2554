"""A model that is built on the meta device gets its values from a file or its own initialisation, or is refused."""

import pytest
import torch
from torch import nn

from onward import Objective, UsageError, load_weights
from tests.support import CPU, assert_resumes_exactly, assert_same_weights, classifier, classify
from tests.support.sharding_jobs import language_job, language_model_loss, meta_transformer, sentences, small_llama


def first_weights(trainer, run_dir, **options):
    trainer.until = "1 step"
    trainer.fit(run_dir, progress=False, **options)
    return load_weights(run_dir, 0)


def test_its_own_initialisation_fills_tied_weights_and_buffers_that_are_not_stored(tmp_path):
    model = meta_transformer(width=32, words=100)
    weights = first_weights(language_job(model, CPU), tmp_path / "first")
    assert model.head.weight is model.embed.weight
    assert weights["embed.weight"][:-1].std().item() == pytest.approx(0.3, rel=0.05)
    assert not weights["embed.weight"][-1].any()
    assert weights["blocks.0.mlp.weight"].abs().max().item() == pytest.approx(32**-0.5, rel=0.02)
    assert not weights["blocks.0.attention.out_proj.bias"].any()
    assert not torch.equal(weights["blocks.0.mlp.weight"], weights["blocks.1.mlp.weight"])
    assert torch.equal(model.positions.flatten(), torch.arange(160.0).double().sin())
    other = first_weights(language_job(meta_transformer(width=32, words=100), CPU, seed=1), tmp_path / "other")
    assert not torch.equal(weights["embed.weight"], other["embed.weight"])


def test_it_resumes_exactly_and_predicts_from_a_run_without_a_fit(tmp_path):
    def make():
        return language_job(
            meta_transformer(), CPU, until="4 steps", predict=lambda model, batch, ctx: model(batch[:, 1:])
        )

    assert_resumes_exactly(make, tmp_path, [2])
    trained = make()
    trained.fit(tmp_path / "unbroken")
    _, outputs = make().predict(sentences(1), run_dir=tmp_path / "unbroken", checkpoint="last")
    assert torch.equal(outputs, trained.predict(sentences(1))[1])


class Mixed(nn.Module):
    """Stock layers on the meta device, beside one that has its weights already."""

    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.rnn, self.norm = nn.GRU(4, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.norm(self.rnn(x[None])[0][0]))


def test_real_weights_stay_and_an_optimizer_with_early_state_trains_the_rest(run_dir):
    trainer = classifier(model=Mixed())
    model, head = trainer.model, trainer.model.head.weight.clone()
    trainer.objective = Objective(classify, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=1))
    weights = first_weights(trainer, run_dir)
    assert torch.equal(weights["head.weight"], head)
    assert_same_weights(
        {key[5:]: each for key, each in weights.items() if "norm" in key}, nn.BatchNorm1d(4).state_dict()
    )
    assert 0 < (model.rnn.weight_ih_l0 - weights["rnn.weight_ih_l0"]).abs().max() < 0.01


def test_the_check_leaves_the_weights_that_a_fit_would_have_made(tmp_path):
    checked, fresh = (classifier(model=Mixed()) for _ in range(2))
    fresh.model.head.load_state_dict(checked.model.head.state_dict())
    assert checked.check().ok
    assert_same_weights(first_weights(checked, tmp_path / "checked"), first_weights(fresh, tmp_path / "fresh"))


def test_what_nothing_fills_is_refused_by_name_until_it_is_loaded(run_dir):
    model = Mixed()
    model.scale = nn.Parameter(torch.ones(2, device="meta"))
    model.register_buffer("mask", torch.ones(2, dtype=torch.bool, device="meta"))
    model.norm.table = torch.ones(2, device="meta")
    trainer = classifier(model=model)
    for attempt in (lambda: trainer.fit(run_dir), trainer.evaluate):
        with pytest.raises(UsageError, match=r"nothing gives values to scale, mask, norm.table\."):
            attempt()
    assert not run_dir.exists()
    del model.norm.table
    given = {"scale": torch.full((2,), 3.0), "mask": torch.tensor([True, False])}
    weights = first_weights(trainer, run_dir, start_from=given, strict=False)
    assert_same_weights({key: weights[key] for key in given}, given)


def test_an_initialisation_in_the_constructor_is_refused_unless_the_weights_are_loaded():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        nn.init.zeros_(model[1].weight)
    trainer = classifier("1 step", model=model)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"did to 1\.weight is lost"):
            trainer.fit()
    assert trainer.fit(start_from={"1.weight": torch.zeros(2, 4)}, strict=False).step == 1


def test_a_hugging_face_model_is_initialised_as_transformers_does_it(run_dir):
    with torch.device("meta"):
        model = small_llama(initializer_range=0.5)
    weights = first_weights(language_job(model, CPU, review=language_model_loss), run_dir)
    matrices = torch.cat([each.flatten() for each in weights.values() if each.ndim == 2])
    assert matrices.std().item() == pytest.approx(0.5, rel=0.1)
    assert all((each == 1).all() for each in weights.values() if each.ndim == 1)
    assert_same_weights(model.named_buffers(), small_llama().named_buffers())


def test_lora_on_a_meta_base_starts_as_the_pretrained_model(run_dir, tmp_path):
    import peft

    source, words = small_llama(), sentences(1)[0]
    source.save_pretrained(tmp_path / "base")
    with torch.device("meta"):
        model = peft.get_peft_model(small_llama(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    trainer = language_job(model, CPU, review=language_model_loss)
    weights = first_weights(trainer, run_dir, start_from=tmp_path / "base", strict=False)
    assert all(each.any() == ("lora_A" in key) for key, each in weights.items() if "lora" in key)
    model.load_state_dict(weights)
    assert torch.equal(model(words).logits, source(words).logits)
