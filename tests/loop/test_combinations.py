"""What researchers combine trains as a hand-written loop does, and resumes exactly under onward's hooks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import onward
from onward import Objective, Review, Trainer, Validate
from tests.support import CPU, assert_resumes_exactly, assert_same_weights


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def reconstruction(model, x):
    return F.mse_loss(model(x), x)


def adam(model):
    return [torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.05)]


def muon_and_adamw():
    model = layers()
    matrices, others = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    return model, [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.02)], reconstruction


def prodigy():
    from pytorch_optimizer import Prodigy

    return (model := layers()), [Prodigy(model.parameters(), d0=1e-2)], reconstruction


def adafactor_without_a_rate():
    from transformers.optimization import Adafactor

    return (model := layers()), [Adafactor(model.parameters(), lr=None)], reconstruction


def spectral_norm_and_an_orthogonal_layer():
    model = layers()
    parametrizations.spectral_norm(model[0])
    parametrizations.orthogonal(model[2])
    return model, adam(model), reconstruction


def torchs_own_pruning():
    model = layers()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model, adam(model), reconstruction


def quantisation_aware_training():
    from torch.ao import quantization

    model = layers()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)

    def loss(model, x):
        model.apply(quantization.enable_observer if model.training else quantization.disable_observer)
        return reconstruction(model, x)

    return model, adam(model), loss


def a_mean_teacher():
    from torch.optim import swa_utils

    student = layers()
    teacher = swa_utils.AveragedModel(student, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7)).requires_grad_(False)

    def loss(model, x):
        if model.training:
            model["teacher"].update_parameters(model["student"])
        return reconstruction(model["student"], x) + F.mse_loss(model["student"](x), model["teacher"](x))

    return nn.ModuleDict({"student": student, "teacher": teacher}), adam(student), loss


def complex_weights():
    model = nn.Linear(4, 4, dtype=torch.complex64)
    return model, adam(model), lambda model, x: (model(x + 1j * x.flip(1)) - x).abs().mean()


def a_metric_inside_the_model():
    from torchmetrics import MeanMetric

    def loss(model, x):
        value = reconstruction(model["layers"], x)
        if model.training:
            model["baseline"].update(value.detach())
            return value / model["baseline"].compute()
        return value

    model = nn.ModuleDict({"layers": layers(), "baseline": MeanMetric()})
    model["baseline"].persistent(True)
    return model, adam(model), loss


def tied_gpt2_with_dora_and_checkpointing():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1, "use_cache": False}
    base = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=2, use_dora=True, fan_in_fan_out=True, modules_to_save=["ln_f"]))

    def loss(model, x):
        tokens = (x.abs() * 4).long().clamp(max=15)
        return model(input_ids=tokens, labels=tokens).loss

    return model, adam(model), loss


COMBINATIONS = [
    muon_and_adamw,
    prodigy,
    adafactor_without_a_rate,
    spectral_norm_and_an_orthogonal_layer,
    torchs_own_pruning,
    quantisation_aware_training,
    a_mean_teacher,
    complex_weights,
    a_metric_inside_the_model,
    tied_gpt2_with_dora_and_checkpointing,
]
BATCHES = list(torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(0)))


def trainer_for(build, setback=False, **options):
    torch.manual_seed(0)
    model, optimizers, loss = build()

    def review(model, x, ctx):
        return Review(loss(model, x) + (9 if setback and not ctx.training and ctx.epoch == 2 else 0))

    objective = Objective(review, dict(zip("ab", optimizers, strict=False)), clip=1.0)
    options |= {"validate": Validate(BATCHES), "seed": 0, "log_every": 2, "compute": CPU}
    return Trainer(model, objective, BATCHES, until="3 epochs", **options)


@pytest.mark.parametrize("build", COMBINATIONS)
def test_it_gives_the_weights_of_a_hand_written_loop(build):
    torch.manual_seed(0)
    model, optimizers, loss = build()
    for _ in range(3):
        model.train()
        for x in BATCHES:
            model.zero_grad()
            loss(model, x).backward()
            for optimizer in optimizers:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
                optimizer.step()
    (trainer := trainer_for(build)).fit(progress=False)
    assert_same_weights(*(one.named_parameters() for one in (trainer.model, model)))


@pytest.mark.parametrize("build", COMBINATIONS)
def test_it_resumes_exactly_with_an_average_and_a_back_off(build, tmp_path):
    def make():
        return trainer_for(build, setback=True, hooks=[onward.EMA(0.5), onward.BackOff(1, times=1)])

    assert_resumes_exactly(make, tmp_path, [0, 3, 9])
    assert "back_off" in (tmp_path / "broken" / "metrics.jsonl").read_text()
