"""Folders that Hugging Face's libraries write, against what their own `from_pretrained` makes of them."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from onward import OnwardWarning, Review, StoreError, UsageError, load_weights
from onward.checkpoints.pretrained import PretrainedFolder
from tests.support import assert_same_weights, classifier

transformers = pytest.importorskip("transformers")


def gpt2(kind="GPT2LMHeadModel"):
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return getattr(transformers, kind)(config)


def started(model, start, **options):
    """The weights of step 0."""

    def review(model, batch, ctx):
        return Review(model(batch).logits.mean())

    trainer = classifier("1 step", model=model, review=review, data=[torch.ones(1, 4).long()], validate=None, keep=1)
    trainer.fit(start.parent / "run", start_from=start, **options)
    return load_weights(start.parent / "run", 0)


@pytest.mark.parametrize("shard_size", ["1GB", "3KB"])
def test_a_folder_loads_with_its_tied_weights(tmp_path, shard_size):
    model = gpt2()
    model.save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("model/*.safetensors"))) > 1) == (shard_size == "3KB")
    state = torch.get_rng_state()
    assert_same_weights(load_weights(tmp_path / "model"), model.state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_weights(load_weights(tmp_path / "model", submodule="transformer"), model.transformer.state_dict())
    assert_same_weights(started(gpt2(), tmp_path / "model"), model.state_dict())


def test_one_shard_warns_and_a_missing_one_is_named(tmp_path):
    gpt2().save_pretrained(tmp_path, max_shard_size="3KB")
    shard = min(tmp_path.glob("*.safetensors"))
    with pytest.warns(OnwardWarning, match="one of several shards.*name its folder"):
        load_weights(shard)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(StoreError, match=f"{shard.name} is a damaged"):
        load_weights(tmp_path)
    shard.unlink()
    with pytest.raises(StoreError, match=f"is incomplete: it lacks {shard.name}"):
        load_weights(tmp_path)


def test_the_layout_of_the_published_gpt2(tmp_path):
    """It lacks the prefix of the body, holds masks that are no longer state, and also comes as a pickle."""
    model, folder = gpt2(), tmp_path / "model"
    model.save_pretrained(folder)
    published = {
        key.removeprefix("transformer."): each for key, each in load_file(folder / "model.safetensors").items()
    }
    published["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)
    torch.save(published, folder / "pytorch_model.bin")
    save_file({key: each.clone() for key, each in published.items()}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    assert_same_weights(load_weights(folder), model.state_dict())
    (folder / "model.safetensors").unlink()
    assert_same_weights(started(gpt2(), folder), model.state_dict())


def test_experts_that_transformers_joins_as_it_loads(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=20, num_hidden_layers=1, num_local_experts=2, **sizes)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path)
    assert_same_weights(load_weights(tmp_path), model.state_dict())


def test_a_new_head_needs_strict_false(tmp_path):
    model, fresh = gpt2(), gpt2("GPT2ForSequenceClassification")
    model.save_pretrained(tmp_path / "model")
    head = fresh.score.weight.detach().clone()
    with pytest.raises(UsageError, match=r"the model's score\.weight is missing"):
        started(fresh, tmp_path / "model")
    expected = {key: each for key, each in model.state_dict().items() if key != "lm_head.weight"}
    assert_same_weights(started(fresh, tmp_path / "model", strict=False), expected | {"score.weight": head})


def test_an_adapter_goes_into_a_peft_model(tmp_path):
    peft = pytest.importorskip("peft")

    def with_lora():
        return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False))

    trained = with_lora()
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    weights = started(with_lora(), tmp_path / "adapter", strict=False)
    adapter = {key: each for key, each in trained.state_dict().items() if "lora" in key}
    assert len(adapter) == 4
    assert_same_weights({key: weights[key] for key in adapter}, adapter)


def test_without_transformers_it_says_that_tied_names_may_lack(tmp_path, monkeypatch):
    gpt2().save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.warns(OnwardWarning, match="tied"):
        assert_same_weights(load_weights(tmp_path), load_file(tmp_path / "model.safetensors"))


def test_some_rows_can_be_read_alone(tmp_path):
    model = gpt2()
    model.save_pretrained(tmp_path, max_shard_size="3KB")
    folder = PretrainedFolder(tmp_path)
    name = folder.names_for(model)["lm_head.weight"]
    assert folder.shape(name) == (50, 8)
    for rows in (range(7, 20), range(50, 50)):
        assert torch.equal(folder.rows(name, rows), model.lm_head.weight[rows.start : rows.stop])
