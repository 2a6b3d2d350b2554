"""Jobs in float64 that must give the same numbers on any number of processes. Each takes `accumulate` and `compute`."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import onward
from onward import Objective, Review, Trainer, Validate, load_weights
from onward.tools.status import statuses
from tests.support import Noisy, checkpoint_steps, lines


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 2)).double()


def classify(model, batch, ctx):
    logits = model(batch[0].double())
    scalars = {"accuracy": logits.argmax(1) == batch[1]}
    return Review(F.cross_entropy(logits, batch[1]), scalars=scalars, output=(logits[:, 1].sigmoid(), batch[1]))


def in_order(scores, _):
    return (scores * torch.arange(len(scores))).mean()


def job(accumulate, compute, *, model=None, review=classify, data=None, objective=None, until="3 epochs", **options):
    """14 batches, of which the last is short: at 6 a step, the last group leaves one of three processes idle."""
    model = network() if model is None else model
    data = DataLoader(Noisy(53), 4, shuffle=True) if data is None else data
    held_out = DataLoader(Noisy(17), 4)
    objective = Objective(review, torch.optim.AdamW(model.parameters(), 0.05), **(objective or {}))
    options = {"validate": Validate(held_out), "test": held_out, "log_every": 2, "seed": 0} | options
    return Trainer(model, objective, data, until=until, accumulate=accumulate, compute=compute, **options)


def ordinary(accumulate, compute):
    """Dropout, augmentation in a worker, clipping, a schedule, and whole-set metrics that depend on the order."""
    import torchmetrics  # here, or each process of every test would spend seconds on it

    metrics = {"order": in_order, "auc": torchmetrics.AUROC("binary")}
    data = DataLoader(Noisy(53), 4, shuffle=True, num_workers=1, persistent_workers=True)
    objective = {"clip": 0.3, "schedule": onward.Linear("10 steps"), "metrics": {"order": in_order}}
    validate = Validate(DataLoader(Noisy(17), 4), metrics=metrics)
    return job(accumulate, compute, data=data, objective=objective, validate=validate)


def methods(accumulate, compute):
    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        return Review(result.loss + (not ctx.training and ctx.epoch == 3))

    hooks = [onward.EMA(0.5), onward.SWA("1 epoch"), onward.Prune(0.5, end="4 steps"), onward.BackOff(1, 0.5)]
    model = network()
    model[0].weight.data[:, 0] = 0  # ties, for the first masks
    return job(accumulate, compute, model=model, review=review, hooks=hooks, until="4 epochs")


def uneven_counts(accumulate, compute):
    """Batches with 1, 9 and 0 valid targets, and a step in which none has any."""

    def review(model, batch, ctx):
        return Review(F.cross_entropy(model(batch[0].double()), batch[1]), count=(batch[1] >= 0).sum())

    torch.manual_seed(1)
    counts = [1, 9, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 2]
    data = [(torch.randn(9, 4), torch.tensor([1] * count + [-100] * (9 - count))) for count in counts]
    return job(accumulate, compute, review=review, data=data)


def by_tokens(accumulate, compute):
    """A mix of packed documents, of whose tokens a varying number counts."""

    def review(model, batch, ctx):
        tokens = batch["input_ids"]
        counted = batch["position_ids"][:, -1] > 0
        return Review(F.cross_entropy(model(tokens.double())[counted], tokens[counted, 0] % 2), count=counted.sum())

    documents = [list(range(length % 7)) for length in range(40)]
    sources = {"a": onward.packed(documents, 4), "b": onward.packed(documents[:9], 4, separator=3)}
    data = DataLoader(onward.mixed(sources, {"a": 2, "b": 1}, size=10**12), 4)
    validate = Validate(DataLoader(sources["b"], 2), every="50 samples")
    options = {"validate": validate, "test": None, "log_every": "30 tokens", "until": "120 tokens"}
    return job(accumulate, compute, review=review, data=data, objective={"schedule": onward.Cosine()}, **options)


def terms(accumulate, compute):
    def review(model, batch, ctx):
        logits, chosen = model(batch[0].double()), batch[0][:, 1] > 1
        losses = {"all": F.cross_entropy(logits, batch[1]), "some": logits[chosen].square().mean()}
        return Review(losses=losses, count={"all": len(logits), "some": chosen.sum()})

    return job(accumulate, compute, review=review, objective={"weights": {"all": 1, "some": 0.3}})


def unused_parameters(accumulate, compute):
    """One layer serves few batches, one none, and one thaws on the way. Weight decay would show a stray gradient."""

    def review(model, batch, ctx):
        logits = model["main"](batch[0].double())
        return Review(F.cross_entropy(model["rare"](logits) if batch[0][0, 0] > 1.2 else logits, batch[1]))

    class Thaw(onward.Hook):
        def before_step(self, trainer):
            trainer.model["main"][0].requires_grad_(trainer.step >= 4)

    model = nn.ModuleDict({"main": network(), "rare": nn.Linear(2, 2), "never": nn.Linear(2, 2)}).double()
    return job(accumulate, compute, model=model, review=review, hooks=[Thaw()])


def two_objectives(accumulate, compute):
    trainer = job(accumulate, compute)
    model = trainer.model
    objectives = {
        "head": Objective(classify, torch.optim.Adam(model[3].parameters(), 0.05)),
        "body": Objective(classify, torch.optim.SGD(model[0].parameters(), 0.5), every=2),
    }
    return Trainer(model, objectives, trainer.data, until="3 epochs", accumulate=accumulate, compute=compute, seed=0)


def own_sampler(accumulate, compute):
    """The user has added a DistributedSampler, which would pad 53 samples to 54."""
    size, rank = 6 // accumulate, torch.distributed.get_rank() if accumulate < 6 else 0
    return job(accumulate, compute, data=DataLoader(Noisy(53), 4, sampler=DistributedSampler(Noisy(53), size, rank)))


class Flow(IterableDataset):
    def __iter__(self):
        return (Noisy(53)[index] for index in torch.randperm(53))


def iterable(accumulate, compute):
    return job(accumulate, compute, data={"flow": DataLoader(Flow(), 4), "more": DataLoader(Noisy(9), 4)})


def poisoned(model, batch, ctx):
    """One batch of the fifth step is bad, so only one process sees it."""
    bad = ctx.training and ctx.step == 4 and (batch[0][:, 0] == 7).any()
    return classify(model, (batch[0] * (torch.nan if bad else 1), batch[1]), ctx)


def marked():
    torch.manual_seed(1)
    return [(torch.randn(4, 4).index_fill(1, torch.tensor(0), number), torch.arange(4) % 2) for number in range(14)]


def skipping(accumulate, compute):
    return job(accumulate, compute, review=poisoned, data=marked(), recover="skip")


def rolling_back(accumulate, compute):
    recover = onward.Rollback("2 steps", spike=100, check="2 steps")
    return job(accumulate, compute, review=poisoned, data=marked(), recover=recover, hooks=[onward.EMA(0.5)])


def stopped_by_one(accumulate, compute):
    class Stop(onward.Hook):
        def after_batch(self, trainer, batch, review, split):
            if split == "train" and trainer.step == 4 and batch[0][0, 0] == 8:
                trainer.stop("seen by one process")

    return job(accumulate, compute, data=marked(), hooks=[Stop()])


def carried_state(accumulate, compute):
    """Each process takes some of a batch's sequences, so `accumulate` means the same for any number of them."""

    def review(model, batch, ctx):
        output, state = model(batch["x"], ctx.carry)
        assert len(batch["names"]) == len(output)
        return Review((output - batch["level"][:, None, None]).square().mean(), carry=state)

    torch.manual_seed(0)
    model = nn.GRU(2, 2, batch_first=True).double()
    batches = [{"x": torch.randn(n, 7, 2).double(), "level": torch.rand(n), "names": ["a"] * n} for n in (5, 2, 4)]
    data = onward.chunked(batches, 3)
    return job(
        2, compute, model=model, review=review, data=data, validate=Validate(data), test=data, hooks=[onward.EMA(0.5)]
    )


def tied_and_direct(accumulate, compute):
    """Tied weights, a block that is called on its own, and a parameter that the review reads itself."""

    def review(model, batch, ctx):
        hidden = model.blocks[2](model.blocks[1](model.blocks[0](batch[0].double())).tanh())
        return Review(F.cross_entropy(hidden[:, :2] * model.scale, batch[1]))

    torch.manual_seed(0)
    model = nn.Module()
    model.blocks, model.scale = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Parameter(torch.ones(1))
    model.blocks[2].weight = model.blocks[0].weight
    hooks = [onward.EMA(0.5), onward.Prune(0.25, end="2 steps", per_layer=True)]
    return job(accumulate, compute, model=model.double(), review=review, hooks=hooks)


def evaluated_by_a_hook(accumulate, compute):
    class Peek(onward.Hook):
        def after_step(self, trainer):
            trainer.log("peek", trainer.evaluate()["loss"])

    return job(accumulate, compute, hooks=[Peek()], until="4 steps")


UNDER_BOTH = [
    evaluated_by_a_hook,
    ordinary,
    by_tokens,
    methods,
    uneven_counts,
    iterable,
    skipping,
    rolling_back,
    carried_state,
    tied_and_direct,
]
UNDER_DDP = [*UNDER_BOTH, terms, unused_parameters, two_objectives, own_sampler, stopped_by_one]


def rank():
    return int(os.environ["RANK"])


def assert_same_numbers(expected, found):
    assert lines(found) == [pytest.approx(line, abs=1e-10) for line in lines(expected)]
    one, three = statuses([str(expected), str(found)])
    assert (three.tokens, three.samples) == (one.tokens, one.samples)
    step = checkpoint_steps(expected)[-1]
    averages = [file.stem[8:] for file in expected.glob(f"checkpoints/*{step:08d}/average-*")]
    for average in (False, *averages):
        weights = [load_weights(run_dir, "last", average=average) for run_dir in (expected, found)]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-10)
