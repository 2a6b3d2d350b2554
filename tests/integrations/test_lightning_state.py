"""A LightningModule's plain attributes: those that the run saves, and those that onward 0.2 had its adapter save."""

import shutil
import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import onward
from tests.support import Crash, CrashAt, assert_same_weights

L = pytest.importorskip("lightning")

RELEASED = Path(__file__).parents[1] / "fixtures" / "lightning-0.2"  # of `remembering("3 steps")`


class Pool:
    def __init__(self):
        self.images = deque(maxlen=4)


class Remembering(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 1), nn.Dropout(0.5))
        self.net.register_buffer("centre", torch.zeros(2), persistent=False)
        self.count, self.phase, self.pool, self.sums = 0, "early", Pool(), defaultdict(float)

    def training_step(self, batch, batch_idx):
        self.count += 1
        if self.count == 2:
            self.phase, self.net[1].p = "late", 0.25
        self.net.centre += batch.mean(0) / 10
        self.pool.images.append(batch)
        self.sums[self.count % 2] += float(batch.sum())
        inputs = torch.cat(list(self.pool.images)) - self.net.centre
        return (self.net(inputs) - len(self.phase) - self.sums[1]).square().mean() / self.count

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def remembering(until):
    torch.manual_seed(0)
    return onward.from_lightning(Remembering(), list(torch.randn(8, 4, 2)), until=until, compute=onward.Compute("cpu"))


def test_run_of_the_release_resumes_whole_and_again(tmp_path):
    (unbroken := remembering("7 steps")).fit(progress=False)
    shutil.copytree(RELEASED, tmp_path / "run")
    for until in ("5 steps", "7 steps"):
        (resumed := remembering(until)).fit(tmp_path / "run", progress=False)
    assert (resumed.model.count, resumed.model.phase, resumed.model.net[1].p) == (7, "late", 0.25)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


class Source(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class OnPolicy(L.LightningModule):
    """Its rollout depends on the weights that the epoch began with, which no replay has."""

    def __init__(self):
        super().__init__()
        self.net, self.rollout = nn.Linear(2, 2), []

    def collect(self):
        self.rollout += list(self.net(torch.randn(24, 2)).detach())
        yield from self.rollout
        self.rollout.clear()

    def train_dataloader(self):
        return DataLoader(Source(self.collect), 4)

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@pytest.mark.filterwarnings("ignore:.*does not begin this epoch as it did")
@pytest.mark.parametrize("stop", [6, 9, 11])
def test_rollout_is_not_collected_twice(stop, tmp_path):
    def build(until):
        torch.manual_seed(0)
        return onward.from_lightning(OnPolicy(), until=until)

    (unbroken := build("15 steps")).fit(progress=False)
    crashing = build("15 steps")
    crashing.hooks, crashing.save_every = [CrashAt(stop)], stop
    with pytest.raises(Crash):
        crashing.fit(tmp_path, progress=False)
    resumed = build("15 steps")
    assert resumed.fit(tmp_path, progress=False).epoch == 2
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())


class Described(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Linear(2, width)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hyper_parameters"]["note"] = "edited"
        checkpoint["saved_at"] = self.global_step

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["saved_at"], checkpoint["global_step"], checkpoint["hyper_parameters"]


def test_a_run_exports_as_a_ckpt_that_lightning_loads(tmp_path):
    def build():
        return onward.from_lightning(Described(3), list(torch.ones(4, 4, 2)), until="2 epochs", save_every=4)

    run, out = tmp_path / "run", tmp_path / "model.ckpt"
    build().fit(run, progress=False)
    fresh = build()
    own = fresh.model.net.weight.detach().clone()
    assert onward.export(run, out, trainer=fresh, checkpoint=4).step == 4
    loaded = Described.load_from_checkpoint(out)
    assert_same_weights(loaded.state_dict(), onward.load_weights(run, checkpoint=4))
    assert loaded.loaded == (4, 4, {"width": 3, "note": "edited"})
    assert torch.equal(fresh.model.net.weight, own) and fresh.model.hparams == {"width": 3}
    for options, message in [({"half": True}, "half precision"), ({"submodule": "net"}, "the whole LightningModule")]:
        with pytest.raises(onward.UsageError, match=message):
            onward.export(run, out, trainer=fresh, **options)
    fresh = onward.Trainer(fresh.model, fresh.objective, fresh.data, until="1 step")
    with pytest.raises(onward.UsageError, match="for a run of from_lightning"):
        onward.export(run, out, trainer=fresh, checkpoint=4)


class Scaler:
    def __init__(self):
        self.mean = 2.0


def test_on_save_checkpoint_finds_lightnings_keys_and_may_add_an_object_that_never_changes(tmp_path):
    class Scaled(Described):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["scaler"] = self.scaler
            checkpoint["optimizers"] = len(checkpoint.pop("optimizer_states"))

        def on_load_checkpoint(self, checkpoint):
            self.scaler, self.loaded = checkpoint["scaler"], checkpoint["optimizers"]

    for until in ("1 epoch", "2 epochs"):
        module = Scaled(3)
        module.scaler = Scaler()
        onward.from_lightning(module, list(torch.ones(4, 4, 2)), until=until).fit(tmp_path, progress=False)
    assert (module.scaler.mean, module.loaded) == (2, 1)


def test_a_librarys_space_goes_on_with_its_random_numbers_and_its_class_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := ModuleType("library"))
    vars(library).update(__file__="/site-packages/library.py", torch=torch)
    source = """
class Space:
    def seed(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def sample(self):
        return torch.rand((), generator=self._generator)

def made():
    class Output: ...
    return Output
"""

    class Explores(Described):
        def training_step(self, batch, batch_idx):
            self.kind = getattr(self, "kind", None) or library.made()
            return self.net(batch).square().mean() * self.space.sample()

    def fit(until, run_dir=None):
        torch.manual_seed(0)
        module = Explores(3)
        module.space = library.Space()
        module.space.seed(0)
        trainer = onward.from_lightning(module, list(torch.ones(4, 4, 2)), until=until)
        assert trainer.fit(run_dir, progress=False).inexact == []
        return module.state_dict()

    exec(source, vars(library))
    fit("2 steps", tmp_path)
    assert_same_weights(fit("4 steps", tmp_path), fit("4 steps"))


@dataclass
class Graphs:
    nodes: torch.Tensor

    def __len__(self):
        return len(self.nodes) // 5


@pytest.mark.parametrize(("beside", "samples"), [((), 2), ((None, torch.ones(2)), 2), ((torch.ones(10),), 10)])
def test_graphs_count_by_their_len_unless_the_targets_are_for_nodes(beside, samples):
    class OfGraphs(Described):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0].nodes).square().mean()

    trainer = onward.from_lightning(OfGraphs(3), [(Graphs(torch.ones(10, 2)), *beside)], until="1 step")
    trainer.fit(progress=False)
    assert trainer.clock.samples == samples
