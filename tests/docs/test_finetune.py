"""The Hugging Face example, on a tiny GPT-2 that needs no download."""

import runpy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import onward
from onward.cli.main import main
from tests.support import assert_resumes_exactly, lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
finetune = runpy.run_path(str(EXAMPLE))["finetune"]
WORDS = ["<end>", "to", "be", "or", "not"]
PARAGRAPHS = [[1 + place % 4 for place in range(size)] for size in (1, 11, 3, 7, 2, 9, 4, 5)]


def settings(folder, dropout):
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 5, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)).save_pretrained(folder / "gpt2")
    tokenizer = Tokenizer(models.WordLevel({word: code for code, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder / "gpt2")
    (folder / "text").write_text("\n\n".join(" ".join(WORDS[code] for code in each) for each in PARAGRAPHS))
    return {"data": folder / "text", "pretrained": str(folder / "gpt2"), "val_paragraphs": 2, "device": "cpu"}


def test_accumulated_batches_give_the_gradient_of_the_mean_over_all_tokens(tmp_path):
    class Gradients(onward.Hook):
        def before_update(self, trainer, objective):
            self.found = {name: each.grad.clone() for name, each in trainer.model.named_parameters()}

    trainer = finetune(**settings(tmp_path, dropout=0), steps=1, batch_size=2, accumulate=3, tokens=16)
    trainer.hooks.append(gradients := Gradients())
    trainer.fit(progress=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")
    for paragraph in PARAGRAPHS[:6]:  # one at a time, without padding, by the loss of transformers itself
        ids = torch.tensor([[0, *paragraph, 0]])
        (model(ids, labels=ids).loss * (len(paragraph) + 1) / 39).backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(gradients.found, expected, atol=1e-6, rtol=1e-5)


def test_it_resumes_exactly_with_dropout(tmp_path):
    given = settings(tmp_path, dropout=0.1) | {"steps": 7, "batch_size": 2, "accumulate": 2, "tokens": 4, "lr": 0.01}
    assert_resumes_exactly(lambda: finetune(**given), tmp_path, [1, 4])


def test_the_result_goes_back_to_transformers_with_its_weights_tied(tmp_path, run_dir):
    given = settings(tmp_path, dropout=0.1) | {"steps": 20, "lr": 0.02, "tokens": 16}
    flags = [f"--{name}={value}" for name, value in given.items()]
    assert main(["train", f"{EXAMPLE}:finetune", "--run-dir", str(run_dir), "--quiet", *flags]) == 0
    before, after = (line["loss"] for line in lines(run_dir, "val"))
    assert after < 0.7 * before
    (tmp_path / "text").unlink()
    onward.load(run_dir).save_pretrained(tmp_path / "tuned")
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    held_out = [torch.tensor([[0, *paragraph, 0]]) for paragraph in PARAGRAPHS[6:]]
    total = sum(tuned(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in held_out)
    assert total / 11 == pytest.approx(after, abs=1e-5)
