"""A small transformer, and checks of sharding that run inside each process, on the CPU or on a GPU."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from onward import Compute, Objective, Review, Trainer
from onward.compute.dtensor import whole


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.1)
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)
        self.mlp = nn.Linear(width, width)

    def forward(self, x):
        x = x + self.attention(*[self.norm(x)] * 3, need_weights=False)[0]
        return x + self.drop(self.mlp(x).tanh())


class Transformer(nn.Module):
    """Its blocks are in a ModuleDict, its head is tied, and its positions are a buffer that no state dict holds."""

    def __init__(self, blocks=2, width=6, words=11):
        super().__init__()
        self.embed = nn.Embedding(words, width, padding_idx=words - 1)
        self.blocks = nn.ModuleDict({str(number): Block(width) for number in range(blocks)})
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.empty(5, width), persistent=False)
        self.init_weights()

    def init_weights(self):
        nn.init.normal_(self.embed.weight, std=0.3)
        self.embed.weight.data[-1] = 0
        self.positions = torch.arange(self.positions.numel()).view_as(self.positions).to(self.positions).sin()

    def forward(self, words):
        x = self.embed(words) + self.positions
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


def next_word(model, batch, ctx):
    """Word 0 is not to be predicted, so the batches have unequal counts."""
    logits, targets = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    return Review(F.cross_entropy(logits, targets, ignore_index=0), count=(targets > 0).sum())


def sentences(batches=10):
    return list(torch.randint(11, (batches, 2, 6), generator=torch.Generator().manual_seed(0)))


def language_job(model, compute, *, review=next_word, until="2 steps", **options):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    options = {"seed": 0, "log_every": 1} | options
    return Trainer(model, Objective(review, optimizer, clip=1), sentences(), until=until, compute=compute, **options)


def whole_state(model):
    return {key: whole(value).cpu() for key, value in model.state_dict().items()}


def bf16_equals_hand_written_fsdp2(device):
    """Bit for bit, and no block stays gathered, in either dtype, when the forward pass is over."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    model = nn.ModuleDict({f"layer{number}": nn.Linear(8, 8) for number in range(6)})
    twin, batches = nn.Sequential(*copy.deepcopy(model).values()), list(torch.randn(dist.get_world_size(), 4, 8))
    saved, alive = [], []

    def note(tensor):
        if tensor.shape == (8, 8):
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def review(model, x, ctx):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            for layer in model.values():
                x = layer(x)
        alive.append(sum(each().nbytes() > 0 for each in saved if each() is not None))
        return Review(x.float().square().mean())

    objective = Objective(review, torch.optim.SGD(model.parameters(), 1))
    Trainer(model, objective, batches, until="2 steps", compute=Compute(device, "bf16", shard=True)).fit(progress=False)
    assert (len(saved), alive) == (10, [0, 0])

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for unit in (*twin, twin):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.SGD(twin.parameters(), 1)
    for _ in range(2):
        optimizer.zero_grad()
        twin(batches[dist.get_rank()].to(device)).float().square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(*(list(whole_state(each).values()) for each in (model, twin)), rtol=0, atol=0)


def bf16_with_norms_and_a_block_that_thaws(device):
    from onward import Hook

    class Thaw(Hook):
        def before_step(self, trainer):
            trainer.model[0].requires_grad_(trainer.step > 0)

    def fitted(shard):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1))
        review = lambda model, x, ctx: Review((model(x) - x[:, :1]).square().mean())  # noqa: E731
        objective, compute = (
            Objective(review, torch.optim.SGD(model.parameters(), 0.2)),
            Compute(device, "bf16", shard=shard),
        )
        data = list(torch.randn(4, 16, 4))
        Trainer(model, objective, data, until="3 steps", hooks=[Thaw()], compute=compute).fit(progress=False)
        return model

    model, expected = fitted(True), whole_state(fitted(False))
    torch.testing.assert_close(whole_state(model), expected, rtol=0, atol=0.01)
    assert (expected["0.weight"] - 1).abs().max() > 0.03
    assert model(torch.randn(3, 4, device=device)).shape == (3, 1)  # the script's own call, outside autocast
    with pytest.warns(UserWarning, match="goes on computing in bf16"):
        review = lambda model, x, ctx: Review(model[2](x).mean())  # noqa: E731
        objective = Objective(review, torch.optim.SGD(model.parameters()))
        Trainer(model, objective, [], until="1 step", compute=Compute(device)).evaluate([torch.ones(2, 4)])


def meta_transformer(**sizes):
    with torch.device("meta"):
        return Transformer(**sizes).double()


def small_llama(**options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes, **options))


def language_model_loss(model, batch, ctx):
    return Review(model(input_ids=batch, labels=batch).loss)


def lora_on_a_frozen_bf16_base(device):
    import peft
    from torch.distributed.fsdp import FSDPModule

    def fitted(**options):
        torch.manual_seed(0)
        model = peft.get_peft_model(small_llama().bfloat16(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
        before = copy.deepcopy(model.state_dict())
        trainer = language_job(model, Compute(device, "bf16", **options), review=language_model_loss)
        trainer.objectives[""].optimizer.param_groups[0].update(eps=1, lr=1)  # so that rounding is not magnified
        trainer.fit(progress=False)
        return model, {key: value - before[key] for key, value in whole_state(model).items()}

    (model, moved), (_, expected) = fitted(shard=True, recompute=True), fitted()
    assert all(isinstance(layer, FSDPModule) for layer in model.base_model.model.model.layers)
    assert all("lora" in key for key in moved if moved[key].any())
    largest = max(each.abs().max().item() for each in expected.values())
    assert largest > 0
    torch.testing.assert_close(moved, expected, rtol=0, atol=0.03 * largest)


def in_a_group_of_one(run_dir, device, backend):
    """FSDP2 as the script has applied it, which is all of sharding that one device can run."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(backend)
    for until in ("2 steps", "4 steps"):
        model, mesh = meta_transformer(), init_device_mesh(device, (1,))
        for unit in (*model.blocks.values(), model):
            fully_shard(unit, mesh=mesh)
        language_job(model, Compute(device, recompute=True), until=until, accumulate=2).fit(run_dir, progress=False)
