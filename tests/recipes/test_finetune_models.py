"""The finetune recipe on many kinds of model: experts, state spaces, vision towers, 16 and 4 bits, adapters, shards."""

import json
import shlex

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import onward
from onward import UsageError
from onward.recipes.finetune import finetune
from tests.support import assert_resumes_exactly, assert_same_weights, column, fit_with_crashes, lines, processes
from tests.support.architectures import reader_of, save_architecture
from tests.support.cli import cli  # noqa: F401
from tests.support.language_models import shouts, write_rows

TOKENS = torch.arange(3, 23)[None]
QUICK = {"steps": 2, "lr": 0.02, "new_tokens": 1, "device": "cpu"}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", shouts())


def logits(model):
    return model.eval()(input_ids=TOKENS).logits.detach()


def exported(trainer, run_dir, out, **options):
    onward.export(run_dir, out, trainer=trainer, format="pretrained", checkpoint="last", **options)
    return out


@pytest.mark.parametrize(
    ("kind", "targets", "adapted"),
    [
        ("mixtral", None, "experts"),
        ("gpt_oss", "q_proj, gate_up_proj", "experts"),
        ("phimoe", None, "q_proj"),
        ("mamba", None, "in_proj"),
        ("falcon_h1", None, "in_proj"),
        ("mistral3", None, "up_proj"),
    ],
)
def test_every_adapter_trains_and_is_exported(kind, targets, adapted, data, tmp_path, run_dir):
    base = save_architecture(tmp_path / "base", kind)
    trainer = finetune(base, data, lora=2, lora_dropout=0.5, lora_targets=targets, **QUICK)
    trainer.fit(run_dir, progress=False)
    moved = {name: bool(weight.any()) for name, weight in trainer.model.named_parameters() if "lora_B" in name}
    assert all(moved.values()) and any(adapted in name for name in moved)
    assert not torch.equal(*(trainer.model.train()(input_ids=TOKENS).logits for _ in range(2)))
    adapter = exported(trainer, run_dir, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(reader_of(kind).from_pretrained(base), adapter)
    torch.testing.assert_close(logits(loaded), logits(trainer.model))


def test_a_whole_export_has_the_vision_tower_that_training_left_out(data, tmp_path, run_dir):
    base = save_architecture(tmp_path / "base", "qwen3_5")
    (base / "preprocessor_config.json").write_text('{"patch_size": 2}')
    (trainer := finetune(base, data, lora=2, val_share=0, **QUICK)).fit(run_dir, progress=False)
    out = exported(trainer, run_dir, tmp_path / "out", merge=True)
    before, after = (reader_of("qwen3_5").from_pretrained(folder) for folder in (base, out))
    assert_same_weights(after.model.visual.state_dict(), before.model.visual.state_dict())
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert not torch.allclose(logits(before), logits(trainer.model), atol=1e-3)
    for model in (after, AutoModelForCausalLM.from_pretrained(out)):
        torch.testing.assert_close(logits(model), logits(trainer.model))


@pytest.mark.parametrize(("kind", "left_out"), [("gemma3", "vision_tower"), ("jamba", "dt_proj")])
def test_a_run_keeps_adapters_that_the_default_leaves_out(kind, left_out, data, tmp_path, run_dir):
    """0.2 had them on all linear layers."""
    base = save_architecture(tmp_path / "base", kind)

    def make(targets=None):
        return finetune(base, data, lora=2, lora_dropout=0.5, lora_targets=targets, val_share=0, **QUICK)

    assert not any(left_out in name and "lora_" in name for name in make().model.state_dict())
    (whole := make("all-linear")).fit(progress=False)
    targets = iter(["all-linear", None])
    resumed = fit_with_crashes(lambda: make(next(targets)), run_dir, [1])
    assert_same_weights(resumed.model.state_dict(), whole.model.state_dict())
    adapter = exported(make(), run_dir, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(reader_of(kind).from_pretrained(base), adapter)
    assert_same_weights(loaded.state_dict(), whole.model.state_dict())
    (follower := make()).fit(start_from=run_dir, progress=False)
    assert follower.model.state_dict().keys() == whole.model.state_dict().keys()


@pytest.mark.parametrize("kind", ["lfm2", "falcon_h1", "mamba2"])
def test_a_hybrids_folder_is_read_and_its_faint_leak_forbids_packing(kind, data, tmp_path):
    base = save_architecture(tmp_path / "base", kind)
    assert_same_weights(onward.load_weights(base), AutoModelForCausalLM.from_pretrained(base).state_dict())
    with pytest.raises(UsageError, match="cannot keep packed examples"):
        finetune(base, data, pack=True)


def test_a_routers_loss_does_not_grow_with_accumulation(tmp_path):
    base = save_architecture(tmp_path / "base", "mixtral")
    data = write_rows(tmp_path / "same.jsonl", shouts()[:1] * 4)
    routers = []
    for settings in ({"router_loss": 9}, {"router_loss": 9, "batch_size": 1, "accumulate": 4, "recompute": True}, {}):
        trainer = finetune(base, data, val_share=0, clip=0, **QUICK | settings | {"steps": 1})
        trainer.objective.optimizer = torch.optim.SGD(trainer.model.parameters(), 1.0)
        trainer.fit(progress=False)
        routers.append(trainer.model.model.layers[0].mlp.gate.weight)
    torch.testing.assert_close(routers[0], routers[1])
    assert (routers[0] - routers[2]).abs().max() > 1e-3


def test_a_frozen_base_stays_in_bf16_unless_its_run_has_it_in_float32(data, tmp_path):
    base = save_architecture(tmp_path / "base", "gemma2", torch.bfloat16)  # which keeps a rounded constant
    assert_resumes_exactly(lambda: finetune(base, data, lora=2, pack=True, **QUICK), tmp_path, [1])
    types = {("lora_" in name, weight.dtype) for name, weight in onward.load_weights(tmp_path / "broken").items()}
    assert types == {(False, torch.bfloat16), (True, torch.float32)}
    assert finetune(base, data).model.dtype == torch.float32

    (wide := finetune(base, data, lora=2, precision="fp32", **QUICK)).fit(progress=False)
    precisions = iter(["fp32", None])
    resumed = fit_with_crashes(
        lambda: finetune(base, data, lora=2, precision=next(precisions), **QUICK), tmp_path / "wide", [1]
    )
    assert_same_weights(resumed.model.state_dict(), wide.model.state_dict())


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_qlora_resumes_predicts_and_merges_into_the_model_that_was_trained(kind, dtype, data, tmp_path):
    base = save_architecture(tmp_path / "base", kind, dtype, hidden_size=64, intermediate_size=64, head_dim=32)

    def make():
        return finetune(base, data, lora=2, qlora=True, **QUICK)

    assert_resumes_exactly(make, tmp_path, [1])
    stored = onward.load_weights(tmp_path / "broken", "last")
    codes = [weight for name, weight in stored.items() if name.endswith("base_layer.weight")]
    assert {weight.dtype for weight in codes} == {torch.uint8} and min(map(len, codes)) == 64 * 64 / 2
    (trainer := make()).fit(tmp_path / "broken", progress=False)
    trainer.predict(data, out=tmp_path / "out.jsonl")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 8
    adapter = exported(trainer, tmp_path / "broken", tmp_path / "adapter")
    assert torch.equal(logits(finetune(adapter, data, qlora=True).model), logits(trainer.model))
    merged = AutoModelForCausalLM.from_pretrained(exported(trainer, tmp_path / "broken", tmp_path / "all", merge=True))
    assert {weight.dtype for weight in merged.parameters()} == {torch.float32}
    tolerance = 1e-5 if dtype is torch.float32 else 1e-2
    torch.testing.assert_close(logits(merged), logits(trainer.model).float(), atol=tolerance, rtol=0)


def test_an_adapter_is_trained_further(cli, llama, data):  # noqa: F811
    flags = ["--data", data, "--val-data", data, "--steps", 2, "--lr", 0.02, "--new-tokens", 1]
    lora = ["--lora", 2, "--lora-alpha", 7, "--lora-targets", "q_proj,v_proj"]
    assert cli("train", "finetune", "--model", llama, *lora, *flags, "--run-dir", "first").status == 0
    assert cli("export", "first", "--format", "pretrained", "--out", "adapter").status == 0
    assert cli("train", "finetune", "--model", "adapter", *flags, "--run-dir", "second").status == 0
    first, second = ([line["loss"] for line in lines(run, "val")] for run in ("first", "second"))
    assert first[0] > first[-1] == second[0] > second[-1]
    assert cli("export", "second", "--format", "pretrained", "--out", "again").status == 0
    with open("again/adapter_config.json") as file:
        assert json.load(file)["base_model_name_or_path"] == str(llama)
    cli("train", "finetune", "--model", "adapter", *flags, "--lora", 4).refused("rank of 2", "--merge")
    cli("train", "finetune", "--model", llama, *lora, *flags, "--start-from", "adapter").refused("as --model")


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"warmup": "0"}, [1, 0.75, 0.5, 0.25]),
        ({"warmup": "2", "schedule": "constant"}, [0.1, 0.55, 1, 1]),
        ({"warmup": "0.25", "schedule": "cosine"}, [0.1, 1, 0.75, 0.25]),
    ],
)
def test_the_schedule_is_logged_as_one_rate(llama, data, settings, factors):
    trainer = finetune(llama, data, epochs=0.5, batch_size=1, val_share=0, lr=0.01, device="cpu", **settings)
    trainer.log_every = 1
    result = trainer.fit(progress=False)
    assert column(result, "lr") == pytest.approx([0.01 * factor for factor in factors])
    assert {name for line in result.history for name in line if name.startswith("lr")} == {"lr"}
    assert {line["split"] for line in result.history} == {"train"}


def test_a_run_whose_groups_had_names_goes_on_under_them(llama, data, run_dir):
    old, new = (finetune(llama, data, schedule="constant", **QUICK | {"steps": steps}) for steps in (1, 2))
    for group, name in zip(old.objective.optimizer.param_groups, ("matrices", "vectors"), strict=True):
        group["name"] = name
    old.fit(run_dir, progress=False)
    assert column(new.fit(run_dir, progress=False), "lr/vectors")[-1] == 0.02


@pytest.mark.parametrize(("clip", "limit"), [(None, 1), (0.25, 0.25), (0, None)])
def test_clipping(llama, data, clip, limit):
    trainer = finetune(llama, data, clip=clip, steps=1, val_share=0, schedule="constant", warmup="0", device="cpu")
    trainer.objective.optimizer = torch.optim.SGD(trainer.model.parameters(), 1.0)
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
    trainer.fit(progress=False)
    step = (torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before).norm().item()
    assert step == pytest.approx(limit, 1e-4) if limit else step > 1.1


def test_a_finished_run_is_extended_by_the_command_that_is_printed(cli, llama, data):  # noqa: F811
    flags = ["--model", llama, "--data", data, "--val-data", data, "--lr", 0.01, "--new-tokens", 1]
    assert cli("train", "finetune", *flags, "--validate-every", 100, "--run-dir", "run").status == 0
    refused = cli("resume", "run", "--epochs", 3)
    assert refused.status == 2
    assert cli(*shlex.split(refused.err.rpartition(": onward ")[2])).status == 0
    assert lines("run-longer", "val")[-1]["loss"] < lines("run", "val")[-1]["loss"] - 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning-rate 1e-4", "did you mean 'lr'"),
        ("--gradient_accumulation_steps 2", "--accumulate"),
        ("--output-dir run", "--run-dir"),
        ("--load-in-4bit", "--qlora"),
        ("--precision bfloat16", "must be one of bf16, fp16, fp32"),
        ("--warmup soon", "'100 steps'"),
        ("--qlora", "set lora to a rank"),
        ("--qlora --lora 2 --shard", "cannot be sharded"),
    ],
)
def test_a_wrong_flag_gets_its_cure(cli, llama, data, flags, message):  # noqa: F811
    cli("train", "finetune", "--model", llama, "--data", data, *flags.split()).refused(message)


SPREAD = {
    "full": {"shard": True},
    "lora": {"shard": True, "lora": 2, "precision": "bf16", "recompute": True},
    "replicated": {},
}


def spread(base, data, batch_size, settings):
    trainer = finetune(base, data, val_data=data, batch_size=batch_size, **QUICK | settings | {"steps": 3, "lr": 1e-3})
    trainer.log_every = 1
    return trainer


def train_spread(base, data, folder):
    for name, settings in SPREAD.items():
        spread(base, data, 2, settings).fit(folder / name, progress=False)
    fit_with_crashes(lambda: spread(base, data, 2, SPREAD["lora"]), folder / "resumed", [1])


def test_three_processes_learn_what_one_does_and_resume_exactly(data, tmp_path):
    """The head is tied and capped, and in each epoch's last step two processes have no batch."""
    base = save_architecture(tmp_path / "base", "gemma2", final_logit_softcapping=0.5, num_hidden_layers=1)
    # First, so that the ranks inherit what these import.
    alone = {name: spread(base, data, 6, settings).fit(progress=False) for name, settings in SPREAD.items()}
    assert processes.run_ranks(3, train_spread, base, data, tmp_path, inherit=True) == [0] * 3
    assert lines(tmp_path / "resumed") == lines(tmp_path / "lora")
    for name, settings in SPREAD.items():
        for split, value in (("train", "grad_norm"), ("val", "loss")):
            found = [line[value] for line in lines(tmp_path / name, split)]
            assert found == pytest.approx(column(alone[name], value, split), 2e-2 if "precision" in settings else 1e-5)
