"""Hugging Face models and peft, as their READMEs use them."""

import peft
import pytest
import torch
import transformers
from torch import nn

import onward
from tests.support import CPU, assert_same_weights
from tests.support.readme_loops import assert_survives_kills

TOKENS = list(torch.randint(50, (6, 4, 8), generator=torch.Generator().manual_seed(0)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder for `from_pretrained`."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    folder = tmp_path_factory.mktemp("pretrained")
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def pretrained(folder, dropout=0.1):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **rates)


def with_lora(folder, dropout=0.1):
    base = pretrained(folder, dropout)
    base.gradient_checkpointing_enable()
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def next_token(model, batch, ctx):
    return onward.Review(loss=model(input_ids=batch, labels=batch).loss)


def finetuner(model, parameters=None, until="3 epochs", review=next_token):
    objective = onward.Objective(review, torch.optim.AdamW(parameters or model.parameters(), 0.01))
    validate = onward.Validate(TOKENS[:1])
    return onward.Trainer(model, objective, TOKENS, until=until, validate=validate, seed=0, compute=CPU, log_every=2)


def test_lora_trains_as_by_hand_with_its_base_in_training_mode(saved):
    model, seen = with_lora(saved, 0.0), []
    block = model.base_model.model.transformer.h[0]
    block.ln_1.register_forward_pre_hook(lambda module, _: seen.append(module.training))
    finetuner(model, until="1 epoch").fit(progress=False)
    assert seen.count(True) == 2 * 6  # gradient checkpointing runs each block twice

    expected = with_lora(saved, 0.0).train()
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01)
    for batch in TOKENS:
        optimizer.zero_grad()
        expected(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
    assert_same_weights(model.state_dict(), expected.state_dict())


class LoraJob:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self):
        return finetuner(with_lora(self.folder))


def test_lora_with_dropout_resumes_exactly_and_the_check_finds_no_fault(saved, tmp_path):
    assert_survives_kills(LoraJob(saved), tmp_path, steps=[9])
    assert [each for each in LoraJob(saved)().check().findings if each.fault] == []


def test_a_teacher_and_other_modules_keep_their_modes(saved):
    model = nn.ModuleDict({name: pretrained(saved) for name in ("student", "unheld", "frozen")})
    model["frozen"].requires_grad_(False)
    model["resting"] = nn.Dropout().eval()
    held = [*model["student"].parameters(), *model["frozen"].parameters()]
    trainer = finetuner(model, held, "1 step", lambda model, batch, ctx: next_token(model["student"], batch, ctx))
    trainer.fit(progress=False)
    assert [name for name, module in model.items() if module.training] == ["student"]


def test_an_embedding_that_was_replaced_after_the_optimizer_was_made_is_refused(saved):
    model = pretrained(saved)
    trainer = finetuner(model, until="1 step")
    model.transformer.wpe = nn.Embedding(16, 16)
    with pytest.raises(onward.UsageError, match=r"no optimizer holds transformer\.wpe\.weight, while"):
        trainer.fit(progress=False)


def test_training_a_part_of_a_model_and_a_parameter_of_the_loss_is_not_refused(saved):
    model, scale = pretrained(saved), nn.Parameter(torch.ones(()))

    def review(model, batch, ctx):
        return onward.Review(loss=scale * next_token(model, batch, ctx).loss)

    finetuner(model, [scale, *model.transformer.ln_f.parameters()], "1 step", review).fit(progress=False)
    assert scale < 1
