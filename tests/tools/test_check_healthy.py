"""The check on sound experiments: no finding, and no trace."""

import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import onward
from onward import Hook, Objective, Review, Stepped, Trainer, Validate
from tests.support import (
    CPU,
    Crash,
    CrashAt,
    Noisy,
    assert_same_run,
    assert_same_weights,
    classifier,
    classify,
    network,
)


def adam(module):
    return torch.optim.Adam(module.parameters(), 0.01)


def frozen():
    model = network()
    model[0].requires_grad_(False)
    model[1].eval()
    return classifier(model=model)


def gan():
    def discriminate(model, batch, ctx):
        real = batch[0].requires_grad_(ctx.training)
        on_real, fake = model.d(real), model.g(torch.randn(len(real), 3)).detach()
        loss = F.softplus(-on_real).mean() + F.softplus(model.d(fake)).mean()
        if ctx.training:
            loss = loss + torch.autograd.grad(on_real.sum(), real, create_graph=True)[0].square().mean()
        return Review(loss=loss)

    def generate(model, batch, ctx):
        return Review(loss=F.softplus(-model.d(model.g(torch.randn(len(batch[0]), 3)))).mean())

    generator = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 1))
    objectives = {"d": Objective(discriminate, adam(critic)), "g": Objective(generate, adam(generator), every=5)}
    validate = Validate(DataLoader(Noisy(12), 5), monitor=None)
    model = nn.ModuleDict({"g": generator, "d": critic})
    return Trainer(model, objectives, DataLoader(Noisy(), 8), until="4 epochs", validate=validate, compute=CPU, seed=0)


def carried(dim=1):
    def review(model, batch, ctx):
        output, state = model(batch, ctx.carry)
        return Review(loss=F.mse_loss(output, batch), carry=state)

    model = nn.LSTM(4, 4, batch_first=dim == 1)
    data = onward.chunked(list(torch.randn(3, 4, 10, 4).transpose(1, 2 - dim)), 4, dim)
    return Trainer(model, Objective(review, adam(model)), data, until="3 epochs", validate=Validate(data), seed=0)


def mixed():
    def review(model, batch, ctx):
        (x, y), share, partners = batch, np.random.beta(1, 1), torch.randperm(len(batch[0]))
        logits = model(share * x + (1 - share) * x[partners])
        return Review(loss=share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[partners]))

    return classifier(review=review)


def transformer():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(8, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, tokens):
            mask = nn.Transformer.generate_square_subsequent_mask(8)
            return self.layer(self.embed(tokens), src_mask=mask) @ self.embed.weight.T

    def review(model, batch, ctx):
        return Review(loss=F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()))

    data = list(torch.randint(8, (3, 8, 8)))  # every axis is as long as the batch
    return classifier(model=Reader(), review=review, data=data, validate=Validate(data))


def methods():
    hooks = [onward.EMA(0.9), onward.SWA("2 epochs", refresh_batch_norm=True), onward.Prune(0.5, "1 epoch", "50 %")]
    hooks += [onward.BackOff(1, 0.5), onward.EarlyStop(2), onward.Anneal("model.3.p", onward.Linear())]
    schedule = onward.Warmup("1 epoch") * onward.Cosine()
    return classifier(
        "8 epochs", hooks=hooks, objective={"schedule": schedule, "clip": 1.0}, test=DataLoader(Noisy(), 8)
    )


def stock_scheduler():
    model = network()
    del model[1]  # BatchNorm, under which accumulation is not the joined batch
    optimizer = adam(model)
    schedule = Stepped(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "1 epoch")
    loader = DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    return Trainer(model, Objective(classify, optimizer, schedule=schedule), loader, until="3 epochs", accumulate=3)


class Shuffler:
    """A sampler that remembers its earlier epochs."""

    def __init__(self):
        self.order, self.rng = list(range(40)), random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 40


class Careful(Hook):
    """Keeps a late phase in its state, and holds a lock, a scratch value and a timer, which need no saving."""

    def __init__(self):
        self.lock, self.total, self.phase = threading.Lock(), 0.0, None

    def after_batch(self, trainer, batch, review, split):
        self.last, self.time = review.loss.item(), time.perf_counter()

    def after_step(self, trainer):
        if trainer.step == 9:
            self.phase = torch.rand(2)
        if trainer.step >= 9:
            self.total += self.phase.sum().item()
            trainer.log("total", self.total)

    def state_dict(self):
        return {"total": self.total, "phase": self.phase}

    def load_state_dict(self, state):
        self.total, self.phase = state["total"], state["phase"]


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(40))


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return classifier(data=StatefulDataLoader(Noisy(32), 8, shuffle=True))


def with_metrics():
    from torchmetrics.classification import MulticlassF1Score

    def review(model, batch, ctx):
        logits = model(batch[0])
        return Review(loss=F.cross_entropy(logits, batch[1]), output=(logits, batch[1]))

    metrics = {"f1": MulticlassF1Score(2), "margin": lambda logits, labels: logits.abs().mean()}
    return classifier(review=review, validate=Validate(DataLoader(Noisy(12), 5), monitor="f1", metrics=metrics))


def shared_parameters():
    model = network()
    objectives = {name: Objective(classify, adam(model)) for name in ("first", "second")}
    return Trainer(model, objectives, loader(), until="2 epochs", seed=0)


def loader():
    return DataLoader(Noisy(), 8, shuffle=True)


HEALTHY = {
    "batch norm and dropout": classifier,
    "frozen layers": frozen,
    "gan": gan,
    "shared parameters": shared_parameters,
    "carried state": carried,
    "time first": lambda: carried(0),
    "mixup": mixed,
    "transformer": transformer,
    "methods": methods,
    "stock scheduler": stock_scheduler,
    "workers": lambda: classifier(data=DataLoader(Noisy(), 8, shuffle=True, num_workers=1, persistent_workers=True)),
    "own sampler": lambda: classifier(data=DataLoader(Noisy(), 8, sampler=Shuffler())),
    "careful hook": lambda: classifier(hooks=[Careful()]),
    "stream": lambda: classifier(data=DataLoader(Stream(), 8)),
    "stateful loader": stateful_loader,
    "metrics": with_metrics,
    "builders": lambda: classifier(data=loader, validate=Validate(loader), test=loader),
    "built generator": lambda: classifier("5 steps", data=lambda: (batch for _ in range(99) for batch in loader())),
    "several sets": lambda: classifier(data={"a": loader(), "b": onward.occasional(loader(), "2 epochs")}),
    "lazy": lambda: classifier(model=nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))),
    "rollback": lambda: classifier(recover=onward.Rollback("4 steps")),
    "bf16": lambda: classifier(compute=onward.Compute("cpu", "bf16")),
    "one step": lambda: classifier("1 step"),
}


def randomness():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm_and_no_trace(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    HEALTHY[name]().fit("plain", progress=False)
    torch.manual_seed(0)
    trainer = HEALTHY[name]()
    before = randomness()
    report = trainer.check()
    assert report.findings == (), report
    assert randomness() == before
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]
    trainer.fit("checked", progress=False)
    assert_same_run("plain", "checked")


def test_faulty_experiment_is_left_as_it_was(tmp_path):
    class Everywhere(Noisy):
        fetched = 0

        def __init__(self):
            super().__init__()
            self.rng, self.generator, self.seen = np.random.RandomState(0), torch.Generator().manual_seed(0), set()

        def __getitem__(self, index):
            Everywhere.fetched += 1
            self.seen.add(index)
            self.x[index] += self.rng.rand() + torch.rand((), generator=self.generator)
            return self.x[index] / (len(self.seen) + Everywhere.fetched), self.y[index]

    class Meddler(Hook):
        def start(self, trainer):
            trainer.model[0].weight.register_hook(lambda gradient: gradient + 1)
            trainer.model[2].register_forward_hook(lambda module, inputs, output: output * 2)

    for name in ("plain", "checked"):
        Everywhere.fetched = 0
        trainer = classifier(data=DataLoader(Everywhere(), 8), hooks=[Meddler()])
        if name == "checked":
            assert not trainer.check().ok
        trainer.fit(tmp_path / name, progress=False)
    assert_same_run(tmp_path / "plain", tmp_path / "checked")


def test_failed_rehearsal_is_undone():
    trainer = classifier(hooks=[CrashAt(7)])
    assert Crash.__name__ in str(trainer.check())
    assert_same_weights(trainer.model.state_dict(), network().state_dict())
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert (trainer.step, len(trainer.objectives[""].optimizer.state), len(trainer.hooks)) == (0, 0, 1)


def test_between_two_fits_in_memory():
    results = []
    for checked in (False, True):
        trainer = classifier("7 steps", hooks=[onward.EMA(0.9)], objective={"schedule": onward.Cosine("20 steps")})
        trainer.fit(progress=False)
        if checked:
            assert trainer.check().findings == ()
        trainer.until = "14 steps"
        results.append((trainer.fit(progress=False).history, trainer.model.state_dict()))
    assert results[0][0] == results[1][0]
    assert_same_weights(results[0][1], results[1][1])


def test_work_does_not_grow_with_the_run_or_the_data():
    fetches = np.zeros(1)
    count = memoryview(fetches)  # out of the check's sight, so that it is not put back

    class Endless(Dataset):
        def __len__(self):
            return 10**10

        def __getitem__(self, index):
            count[0] += 1
            return torch.randn(4), index % 2

    data = DataLoader(Endless(), 8, shuffle=True)
    report = classifier("1000 epochs", data=data, validate=Validate(DataLoader(Endless(), 8))).check()
    assert report.findings == (), report
    assert int(report.scope.split(",")[0].split()[-1]) == pytest.approx(1000 * 10**10 / 8)
    assert 0 < fetches[0] < 2000


def test_metric_that_needs_the_whole_set_is_no_fault():
    def fussy(labels):
        if len(labels) < 40:
            raise ValueError("only one class is present")
        return 1.0

    def review(model, batch, ctx):
        return Review(loss=classify(model, batch, ctx).loss, output=batch[1])

    report = classifier(review=review, validate=Validate(loader(), monitor="auc", metrics={"auc": fussy})).check()
    assert report.ok
    assert "may only need more data" in str(report)


def test_hook_that_needs_every_epoch_is_no_fault_and_the_rest_is_checked():
    class Trend(Hook):
        def __init__(self):
            self.by_epoch = {0: 0}

        def after_step(self, trainer):
            if trainer.epoch_ended:
                self.by_epoch[trainer.epoch] = self.by_epoch[trainer.epoch - 1] + 1

        def state_dict(self):
            return self.by_epoch

        def load_state_dict(self, state):
            self.by_epoch = state

    report = classifier("100 epochs", hooks=[Trend()]).check()
    assert [(finding.kind, finding.fault) for finding in report.findings] == [("hook", False)], report
    assert "leaps" in report.findings[0].advice
    assert "resumes" in report.scope


@pytest.mark.parametrize("seed", [0, 3, 2**40])
def test_a_trainer_without_a_seed_is_rehearsed_with_one(seed):
    torch.manual_seed(seed)
    model, data = nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), DataLoader(Noisy(), 8, shuffle=True)
    trainer = Trainer(model, Objective(classify, adam(model)), data, until="2 epochs", compute=CPU)
    assert trainer.check().findings == ()
    assert (trainer.seed, torch.initial_seed()) == (None, seed)


@pytest.mark.parametrize("steps", [4, 5, 6])
def test_what_every_step_overwrites_is_not_lost_between_two_pauses(steps):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.last_input = x
            return super().forward(x)

    assert classifier(f"{steps} steps", model=Keeping(4, 2)).check().findings == ()


def test_a_gradient_left_by_earlier_training_is_no_finding():
    trainer = classifier()
    trainer.model[0].earlier = torch.nn.Linear(1, 1)
    trainer.model[0].earlier.weight.grad = torch.ones(1, 1)
    assert trainer.check().findings == ()
    assert trainer.model[0].earlier.weight.grad == 1
