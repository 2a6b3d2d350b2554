"""Tiny causal language models on disk, and data to tune them on."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from onward.recipes.finetune import finetune

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system must be first') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}<turn>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
WORDS = ["red", "green", "blue", "dog", "cat", "bird", "pear", "plum"]


def save_tokenizer(folder, *, chat):
    """A token for each byte, and one for " a". With `chat` it has a template, and puts a token before each text."""
    names = ["<end>", "<begin>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"]
    tokenizer = Tokenizer(models.BPE({name: code for code, name in enumerate(names)}, [("Ġ", "a")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:3])
    options = {"bos_token": "<begin>", "chat_template": CHAT_TEMPLATE} if chat else {}
    if chat:
        tokenizer.post_processor = processors.TemplateProcessing("<begin> $A", special_tokens=[("<begin>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", **options).save_pretrained(folder)


def save_model(folder, config_class, *, chat=False, **sizes):
    torch.manual_seed(0)
    config = config_class(vocab_size=260, bos_token_id=1, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, chat=chat)
    return folder


def save_gpt2(folder):
    return save_model(folder, GPT2Config, n_positions=96, n_embd=16, n_layer=2, n_head=2)


def save_llama(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return save_model(folder, LlamaConfig, chat=True, max_position_embeddings=96, **sizes)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def chat(*contents):
    """The user and the assistant take turns."""
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(contents)]


def marked(trainer, loader):
    """Each sequence as text, with the tokens that the loss falls on in braces."""
    decode, found = trainer.model.tokenizer.decode, []
    for item in loader.dataset:
        inputs, labels = item["input_ids"].tolist(), item["labels"].tolist()
        assert all(label in (-100, token) for label, token in zip(labels, inputs[1:], strict=False))
        pieces = [
            decode(token) if label == -100 else f"{{{decode(label)}}}"
            for token, label in zip([*inputs[1:], []], labels, strict=True)
        ]
        found.append((decode(inputs[0]) + "".join(pieces)).replace("}{", ""))
    return found


def learned(model, path, rows=None, **settings):
    if rows is not None:
        write_rows(path, rows)
    trainer = finetune(model, path, val_data=path, **settings)
    return marked(trainer, trainer.data())


def shouts():
    return [{"prompt": f"Shout {word}:", "completion": f" {word.upper()}"} for word in WORDS]
