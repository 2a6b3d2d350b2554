"""The finetune recipe against transformers and peft themselves: gradients, resuming, predicting and exporting."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import onward
from onward import UsageError
from onward.recipes.finetune import finetune
from tests.support import (
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    classifier,
    column,
    lines,
    processes,
)
from tests.support.cli import cli  # noqa: F401
from tests.support.language_models import WORDS, chat, shouts, write_rows


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", shouts())


def own_loss(model, tokenizer, rows):
    """By the loss of transformers itself, one row at a time and without padding."""
    total = count = 0
    for row in rows:
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
        count += len(answer)
    return total / count


class Gradients(onward.Hook):
    def before_update(self, trainer, objective):
        self.found = {name: each.grad.clone() for name, each in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 8},
        {"batch_size": 3, "accumulate": 3, "recompute": True},
        {"batch_size": 2, "accumulate": 2, "pack": True, "length": 34},
    ],
)
def test_a_step_has_the_gradient_of_the_mean_over_all_answer_tokens(llama, data, settings):
    trainer = finetune(llama, data, val_data=data, steps=1, new_tokens=1, device="cpu", **settings)
    trainer.hooks.append(gradients := Gradients())
    result = trainer.fit(progress=False)
    model = AutoModelForCausalLM.from_pretrained(llama)
    loss = own_loss(model, AutoTokenizer.from_pretrained(llama), shouts())
    loss.backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(gradients.found, expected, atol=1e-6, rtol=1e-4)
    assert [column(result, "loss", split)[0] for split in ("val", "train")] == pytest.approx(
        [loss.item()] * 2, abs=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": 2, "lora_dropout": 0.1, "precision": "bf16", "recompute": True, "pack": True, "length": 34},
        {"accumulate": 2, "weight_decay": 0.1, "temperature": 1.0},
    ],
)
def test_it_resumes_exactly(gpt2, data, tmp_path, settings):
    given = {"steps": 6, "batch_size": 2, "lr": 0.01, "new_tokens": 3, "device": "cpu"} | settings
    assert_resumes_exactly(lambda: finetune(gpt2, data, **given), tmp_path, [1, 4])
    first, last = (onward.load_weights(tmp_path / "broken", step) for step in (0, 6))
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert changed == {name for name in first if "lora_" in name or "lora" not in settings}


def test_the_check_finds_no_fault(gpt2, data):
    report = finetune(gpt2, data, lora=2, epochs=3, new_tokens=2, device="cpu").check()
    assert not report.findings, str(report)


def test_a_tuned_chat_model_answers_as_its_export_does(cli, llama, tmp_path):  # noqa: F811
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat(word, "OK")} for word in WORDS])
    flags = ["--model", os.path.relpath(llama), "--data", rows, "--epochs", 15, "--lr", 0.02, "--new-tokens", 5]
    flags += ["--date", "2026-07-26"]
    assert cli("train", "finetune", *flags, "--run-dir", "run", "--validate-every", "15 epochs").status == 0
    assert "[assistant]OK\n" in Path("run/log.txt").read_text()
    assert "[assistant][[OK<turn>]]" in cli("samples", "run", "--step", 1, "--show").out
    assert cli("predict", "run", "--data", rows, "--out", "out.jsonl").status == 0
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert found == [{"prompt": word, "completion": "OK"} for word in WORDS]

    rows.unlink()
    Path("prompts.txt").write_text("fig\n\nyam\n")
    assert cli("predict", "run", "--data", "prompts.txt").out == "fig\n\nOK\n\n---\n\nyam\n\nOK\n\n---\n\n"
    assert cli("predict", "run", "--data", "prompts.txt", "--new-tokens", 1).out.startswith("fig\n\nO\n")
    cli("predict", "run", "--data", "prompts.txt", "--out", "out.csv").refused(".txt or .jsonl")
    Path("prompts.txt").write_text("fig\n" + "x" * 96)
    assert "line 2: it has 116 tokens" in cli("predict", "run", "--data", "prompts.txt").err

    assert cli("export", "run", "--format", "pretrained").status == 0
    tokenizer = AutoTokenizer.from_pretrained("run-pretrained")
    prompt = tokenizer.apply_chat_template(chat("fig"), add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained("run-pretrained").generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(tokens[0]) == "<begin>[user]fig<turn>\n[assistant]OK<turn>"
    cli("export", "run", "--format", "pretrained", "--merge").refused("no adapter to merge")


def test_an_adapter_and_its_merged_model_have_the_loss_that_the_run_logged(cli, gpt2, data):  # noqa: F811
    flags = ["--model", gpt2, "--data", data, "--val-data", data, "--lora", 4, "--epochs", 3, "--lr", 0.02]
    assert cli("train", "finetune", *flags, "--new-tokens", 1, "--run-dir", "run").status == 0
    losses = [line["loss"] for line in lines("run", "val")]
    assert min(losses) < losses[0] - 0.05
    assert cli("test", "run", "--data", data).json()["scores"]["loss"] == pytest.approx(min(losses))
    data.unlink()
    for out, reader, more in [
        ("adapter", AutoPeftModelForCausalLM, []),
        ("adapter", AutoModelForCausalLM, []),
        ("merged", AutoModelForCausalLM, ["--merge"]),
    ]:
        outcome = cli("export", "run", "--format", "pretrained", "--out", out, *more)
        assert outcome.status == 0 and "%|" not in outcome.err  # no progress bar, since this is no terminal
        model = reader.from_pretrained(out).eval()
        assert own_loss(model, AutoTokenizer.from_pretrained(out), shouts()).item() == pytest.approx(min(losses), 1e-5)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not Path("adapter/model.safetensors").exists() and not Path("merged/adapter_config.json").exists()


def test_an_export_leaves_the_trainer_and_other_files_alone(gpt2, tmp_path, run_dir):
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat(word, "OK")} for word in WORDS])
    trainer = finetune(gpt2, rows, lora=2, steps=1, new_tokens=1, device="cpu")
    trainer.fit(run_dir, progress=False)
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    options = {"trainer": trainer, "format": "pretrained", "merge": True}
    onward.export(run_dir, tmp_path / "out", half="bf16", **options)
    assert_same_weights(trainer.model.state_dict(), before)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    asked = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat("hi"), tokenize=False)
    assert asked == "User: hi\n"

    (tmp_path / "out/notes.md").write_text("mine")
    for out, message in [("out", "notes.md exists"), (gpt2, "the model that this run began from"), (rows, "a file")]:
        with pytest.raises(UsageError, match=message):
            onward.export(run_dir, tmp_path / out, overwrite=out != "out", **options)
    assert (tmp_path / "out/notes.md").read_text() == "mine"
    with pytest.raises(UsageError, match="for a model of transformers or peft"):
        onward.export(run_dir, tmp_path / "other", trainer=classifier(), format="pretrained")


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("target", ["lm_head", "wte"])
def test_a_merge_keeps_the_logits_where_tied_weights_have_an_adapter(gpt2, data, tmp_path, run_dir, target):
    trainer = finetune(gpt2, data, lora=2, lora_targets=[target], steps=2, lr=0.1, new_tokens=1, device="cpu")
    trainer.fit(run_dir, progress=False)
    onward.export(run_dir, tmp_path / "out", trainer=trainer, format="pretrained", merge=True, checkpoint="last")
    tokens = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(tokens).logits, trainer.model.eval()(tokens).logits)


def test_an_adapter_is_exported_with_the_token_that_ends_a_turn(llama, tmp_path, run_dir):
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat(word, "OK")} for word in WORDS])
    (trainer := finetune(llama, rows, lora=2, steps=1, new_tokens=1, device="cpu")).fit(run_dir, progress=False)
    onward.export(run_dir, tmp_path / "out", trainer=trainer, format="pretrained")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 2]


@pytest.mark.parametrize("lora", [0, 2])
def test_greedy_decoding_takes_the_likeliest_token_whatever_the_model_ships(gpt2, data, tmp_path, lora):
    folder = shutil.copytree(gpt2, tmp_path / "model")
    GenerationConfig(eos_token_id=0, repetition_penalty=9.0, no_repeat_ngram_size=1).save_pretrained(folder)
    trainer = finetune(folder, data, lora=lora, steps=1, new_tokens=4, device="cpu")
    trainer.fit(progress=False)
    (tmp_path / "prompts.txt").write_text("x")
    trainer.predict(tmp_path / "prompts.txt", out=tmp_path / "out.jsonl")
    model, tokens = trainer.model.eval(), trainer.model.tokenizer.encode("x")
    for _ in range(4):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    assert json.loads((tmp_path / "out.jsonl").read_text())["completion"] == model.tokenizer.decode(tokens[1:])
    assert model.generation_config.repetition_penalty == 9


class KillAt(onward.Hook):
    def __init__(self, step, run_dir):
        self.step, self.run_dir = step, run_dir

    def before_step(self, trainer):
        if trainer.step == self.step:
            processes.wait_until((self.run_dir / f"checkpoints/step-{self.step - 1:08d}").exists)
            os.kill(os.getpid(), signal.SIGKILL)


def tune(model, data, run_dir, kill_at=None):
    settings = {"lora": 4, "steps": 4, "lr": 2e-3, "batch_size": 2, "new_tokens": 2, "save_every": "2 steps"}
    trainer = finetune(model, data, device="cpu", **settings)
    trainer.hooks.append(KillAt(kill_at, run_dir))
    trainer.fit(run_dir, progress=False)


@pytest.mark.long
def test_distilgpt2_learns_and_ends_the_same_after_a_kill(data, tmp_path):
    weights = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("needs `hf download distilbert/distilgpt2`")
    model = Path(weights).parent
    with processes.Job(tune, model, data, tmp_path / "killed", 3, inherit=True) as job:
        tune(model, data, tmp_path / "unbroken")
        assert job.wait(600) == -signal.SIGKILL
    tune(model, data, tmp_path / "killed")
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    before, after = (line["loss"] for line in lines(tmp_path / "killed", "val"))
    assert after < before - 0.5


def test_loading_a_model_asks_for_no_kernels_from_the_hub(tmp_path, monkeypatch):
    from transformers import PreTrainedModel

    from onward.recipes.finetune.model import load_model
    from tests.support.language_models import save_gpt2

    source, asked = save_gpt2(tmp_path / "gpt2"), []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_, **__: asked.append(wanted))
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    assert load_model(str(source)).config._attn_implementation == "sdpa"
    assert asked == [False]


def test_adapters_are_added_with_the_hub_out_of_reach(gpt2, monkeypatch):
    import huggingface_hub
    import peft

    from onward.recipes.finetune.adapters import with_lora
    from onward.recipes.finetune.model import load_model

    model = load_model(str(gpt2))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(peft, "get_peft_model", lambda *_: huggingface_hub.is_offline_mode())
    assert with_lora(model, 2, None, 0.0, None) is True
    assert not huggingface_hub.is_offline_mode()
