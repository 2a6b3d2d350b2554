"""Activation checkpointing saves memory and changes no bit."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import onward
from onward import Compute, Review, UsageError
from onward.compute.blocks import blocks_of
from tests.support import assert_same_run, classifier, classify


class Restless(nn.Module):
    """Its forward pass changes all that it can: buffers, an attribute, generators, and the list that it is given."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.register_buffer("centre", torch.zeros(4))
        self.calls = 0

    def forward(self, *, features):
        self.calls += self.training
        hidden = self.layers(sum(features) - self.centre).tanh() * (random.random() + 1 / (1 + self.calls))
        self.centre.data.lerp_(hidden.detach().float().mean(0), 0.1)
        onward.log(self, "size", hidden.abs().mean())
        features.append(hidden)
        return hidden


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList([Restless(), Restless()]), nn.Linear(4, 2)

    def forward(self, x):
        features = [x]
        for block in [*self.blocks, self.blocks[0]]:
            block(features=features)
        return self.head(features[-1])


def two_backward_passes(model, batch, ctx):
    logits = model(batch[0]).float()
    losses = {"fit": nn.functional.cross_entropy(logits, batch[1]), "size": logits[:2].square().mean()}
    return Review(losses=losses, count={"fit": len(logits), "size": 2})


@pytest.mark.parametrize(("review", "precision"), [(classify, None), (two_backward_passes, "bf16")])
def test_it_changes_no_byte_of_a_run(review, precision, tmp_path):
    for recompute in (False, True):
        compute = Compute("cpu", precision, recompute=recompute)
        trainer = classifier("2 epochs", model=Dense(), review=review, accumulate=2, compute=compute)
        trainer.fit(tmp_path / str(recompute), progress=False)
    assert_same_run(tmp_path / "False", tmp_path / "True")
    assert not any("forward" in vars(module) for module in trainer.model.modules())


class Router:
    def __init__(self):
        self.load, self.seen, self.noise = np.zeros(4), {"batches": 0}, np.random.default_rng(0)


SHARED = torch.Generator()


class Routed(nn.Linear):
    """Keeps state in all the ways that are no buffer: generators, and writes in place to what it holds."""

    def __init__(self):
        super().__init__(4, 4)
        self.noise, self.load, self.router, self.late = torch.Generator().manual_seed(1), torch.zeros(4), Router(), None

    def forward(self, x, given):
        if self.late is None:
            self.late = torch.zeros(2**15)
        self.router.seen["batches"] += 1
        masks = [torch.rand(x.shape, generator=generator) > 0.2 for generator in (self.noise, SHARED, given)]
        bias = self.load + self.late[:4] + torch.tensor(self.router.load + self.router.noise.random()).float()
        hidden = (super().forward(x) - 0.1 * bias / self.router.seen["batches"]).tanh() * sum(masks)
        self.load.data += hidden.detach().mean(0)
        self.late += 1
        self.router.load += 1
        return hidden


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.noise = nn.ModuleList([Routed(), Routed()]), torch.Generator().manual_seed(2)

    def forward(self, x):
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x, self.noise)
        return x


@pytest.mark.parametrize("review", [classify, two_backward_passes])
def test_a_block_may_have_generators_and_count_in_place(review):
    def fit(recompute):
        SHARED.manual_seed(3)
        trainer = classifier("1 epoch", model=Experts(), review=review, accumulate=2, validate=None)
        trainer.compute = Compute("cpu", recompute=recompute)
        history, block = trainer.fit().history, trainer.model.blocks[0]
        return history, block.weight.tolist(), block.load.tolist(), block.router.seen, block.late[0].item()

    assert fit(True) == fit(False)


def activations_alive_after_forward(**options):
    made, alive = [], []

    class Note(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            made.append(weakref.ref(x.untyped_storage()))
            return x

    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        alive.append(sum(each() is not None for each in made))
        return result

    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 9), nn.Tanh(), Note(), nn.Linear(9, 4)) for _ in range(5)))
    classifier("1 step", model=model, review=review, validate=None, compute=Compute("cpu", **options)).fit()
    return alive


def test_what_a_block_computes_inside_is_not_kept():
    assert (activations_alive_after_forward(), activations_alive_after_forward(recompute=True)) == ([5], [0])


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_hugging_face_model_with_lora_trains_alike(use_cache, tmp_path):
    import peft
    import transformers

    def review(model, batch, ctx):
        return Review(model(input_ids=batch, labels=batch, use_cache=use_cache).loss)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    for recompute in (False, True):
        torch.manual_seed(0)
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, attention_dropout=0.2, **sizes))
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
        data, compute = list(torch.randint(20, (3, 2, 6))), Compute("cpu", recompute=recompute)
        trainer = classifier("1 epoch", model=model, review=review, data=data, validate=None, compute=compute)
        trainer.fit(tmp_path / str(recompute), progress=False)
    assert_same_run(tmp_path / "False", tmp_path / "True")
    assert blocks_of(nn.Sequential(base, nn.ReLU())) == list(base.model.layers)


class Counting(nn.LayerNorm):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm, Counting])
def test_it_changes_nothing_in_a_compiled_model(norm, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()) for _ in range(2)))

        def forward(self, x):
            return self.blocks(x)

    for recompute in (False, True):
        torch.manual_seed(0)
        torch.compiler.reset()
        model, compute = torch.compile(Model(), backend="aot_eager"), Compute("cpu", recompute=recompute)
        classifier("2 steps", model=model, validate=None, compute=compute).fit(tmp_path / str(recompute))
    assert_same_run(tmp_path / "False", tmp_path / "True")


def test_a_copy_made_during_fit_has_its_own_weights_and_the_check_finds_no_fault():
    class Copy(onward.Hook):
        def after_step(self, trainer):
            twin = copy.deepcopy(trainer.model)
            twin[4].bias.data.fill_(100)
            assert twin(torch.randn(3, 4)).min() > 50

    classifier("1 step", hooks=[Copy()], compute=Compute("cpu", recompute=True)).fit()
    assert classifier(compute=Compute("cpu", recompute=True)).check().ok


def test_which_modules_are_blocks():
    layers = [nn.TransformerEncoderLayer(4, 2, 4, batch_first=True) for _ in range(3)]
    heads = {"cats": nn.Linear(4, 2), "dogs": nn.Linear(4, 2)}
    assert blocks_of(nn.ModuleDict({"0": layers[0], "layer1": layers[1], **heads})) == layers[:2]
    assert blocks_of(nn.ModuleDict({"body": nn.ModuleList(layers), **heads})) == layers
    assert blocks_of(nn.Sequential(nn.Sequential(*layers), nn.ReLU(), heads["cats"])) == [*layers, heads["cats"]]
    encoder = nn.TransformerEncoder(layers[0], 2)
    assert blocks_of(nn.Sequential(encoder)) == list(encoder.layers)
    with pytest.raises(UsageError, match="has found no blocks"):
        classifier(model=nn.Linear(4, 2), compute=Compute("cpu", recompute=True)).fit()
