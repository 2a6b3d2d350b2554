"""LightningModules in the styles that people write. None knows of onward.

With `noisy`, the data is shuffled and augmented, and there is dropout.
"""

# ruff: noqa: RUF012

import copy
from collections import defaultdict

import lightning
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Noisy


def loader(size=38, batch_size=8, noisy=False):
    data = Noisy(size)
    return DataLoader(data if noisy else TensorDataset(data.x, data.y), batch_size=batch_size, shuffle=noisy)


class Parts:
    """What the styles share. `options` and `lightning_options` say the same to the two trainers."""

    options, lightning_options = {}, {}

    def __init__(self, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        self.noisy = noisy
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2 * noisy), nn.Linear(8, 2)
        self.net = nn.Sequential(*layers)
        self.build()

    def build(self):
        pass

    def data(self):
        validates = type(self).validation_step.__module__.startswith("tests.")
        return {"train": loader(noisy=self.noisy), "val": loader(13, 5) if validates else None}

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), 0.05)


class Base(Parts, lightning.LightningModule):
    pass


class Tutorial(Parts, pytorch_lightning.LightningModule):
    """The older package, a step without `batch_idx`, and a scheduler that is stepped each epoch by default."""

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), 0.3, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Metrics(Base):
    """torchmetrics, a best score that is kept in a metric, and a plateau rule."""

    def build(self):
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        scores = {"f1": torchmetrics.F1Score("binary"), "recall": torchmetrics.Recall("binary")}
        self.scores = torchmetrics.MetricCollection(scores | {"auc": torchmetrics.AUROC("binary")}, prefix="val/")
        self.best = torchmetrics.MaxMetric()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.log("train/acc", self.accuracy, on_step=True, on_epoch=True)
        return {"loss": F.cross_entropy(logits, batch[1])}

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]).softmax(1)[:, 1], batch[1])
        self.log_dict(self.scores)
        self.log_dict({"val/loss": self.loss(batch), "val/last": float(batch_idx)}, reduce_fx="max")

    def on_validation_epoch_end(self):
        self.best(self.scores["f1"].compute())
        self.log("val/best", self.best.compute())

    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), 0.2)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/f1"}}


class OneCycle(Base):
    """A schedule over the whole run, clipping, and accumulation with a short last group."""

    options = {"accumulate": 3, "clip": 0.2}
    lightning_options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}

    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters())
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class TwoSchedulers(Base):
    """A warm-up at every second step, a plateau rule on an epoch's training loss, and batches that are skipped."""

    def training_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (1, 2):
            return None
        loss = self.loss(batch) * (1 + self.global_step / 10)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = optim.SGD([{"params": self.net[0].parameters()}, {"params": self.net[1:].parameters()}], 0.2)
        warmup = {"scheduler": lr_scheduler.LinearLR(optimizer), "interval": "step", "frequency": 2}
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3), "monitor": "loss"}
        return [optimizer], [warmup, plateau]


class Pool:
    def __init__(self):
        self.images = []


class Gan(Base):
    """Manual optimization with toggling, a scheduler of its own, and a pool of earlier fakes."""

    def build(self):
        self.automatic_optimization = False
        self.generator, self.pool = nn.Linear(4, 4), Pool()

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        real = batch[0]
        fake = self.generator(torch.randn_like(real) if self.noisy else real.flip(1))
        self.toggle_optimizer(for_generator)
        loss = F.softplus(-self(fake)).mean()
        self.manual_backward(loss)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        self.pool.images = [*self.pool.images[-2:], fake.detach()]
        with self.toggled_optimizer(for_critic):
            critic = F.softplus(-self(real)).mean() + F.softplus(self(self.pool.images[0])).mean()
            self.manual_backward(critic * (1 + self.global_step / 100))
            self.clip_gradients(for_critic, 0.05, "value")
            for_critic.step()
            for_critic.zero_grad()
        self.log_dict({"g_loss": loss, "d_loss": critic})

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = optim.Adam(self.generator.parameters(), 0.05), optim.RMSprop(self.net.parameters())
        return {"optimizer": first, "lr_scheduler": lr_scheduler.ExponentialLR(first, 0.5)}, {"optimizer": second}


class OwnAccumulation(Base):
    """Manual optimization that carries gradients from step to step, and optimizers that share parameters."""

    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        if batch_idx % 3 == 2:
            for optimizer in self.optimizers():
                optimizer.step()
            self.zero_grad()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), 0.1), optim.Adam(self.net[0].parameters(), 0.01)


class Teacher(Base):
    """A mean teacher, whose state is spread over plain attributes, a cache, and `on_save_checkpoint`."""

    def build(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(2), persistent=False)
        self.losses, self.strength, self.seen = defaultdict(list), 0.1, set()

    def on_train_start(self):
        self.teacher[0].weight.mul_(0.5)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)

    def training_step(self, batch, batch_idx):
        target = self.teacher(batch[0]) - self.centre
        self.centre.lerp_(target.mean(0), 0.5)
        self.seen.add(batch_idx * self.current_epoch)
        return self.loss(batch) + self.strength * F.mse_loss(self(batch[0]), target) / len(self.seen)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses["train"].append(outputs["loss"])
        for mine, students in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mine.lerp_(students.detach(), 1 / (self.global_step + 1))

    def validation_step(self, batch, batch_idx):
        self.losses["val"].append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.strength += torch.stack(self.losses.pop("val")).mean().item()

    def on_train_epoch_end(self):
        self.strength *= torch.stack(self.losses.pop("train")).mean().item()
        self.log("strength", self.strength)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Data(lightning.LightningDataModule):
    def __init__(self, noisy):
        super().__init__()
        self.noisy, self.shift, self.calls = noisy, torch.zeros(4), []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(f"setup {stage}")
        self.classes = 2

    def teardown(self, stage):
        self.calls.append(f"teardown {stage}")

    def train_dataloader(self):
        return {"long": loader(noisy=self.noisy), "short": loader(16, noisy=self.noisy)}

    def val_dataloader(self):
        return [loader(13, 5), loader(7, 4)]

    def test_dataloader(self):
        return loader(9, 4)

    def predict_dataloader(self):
        return loader(6, 4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [torch.cat(pair) for pair in zip(*batch.values(), strict=True)] if self.trainer.training else batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.shift = self.shift + 0.01
        return batch[0] + self.shift + dataloader_idx, batch[1]

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.shift = state["shift"]


class WithDataModule(Base):
    """Several loaders for training and for validation, a layer that is made in `setup`, a test and predictions."""

    def data(self):
        return {"datamodule": Data(self.noisy)}

    def setup(self, stage):
        if stage == "fit":
            self.net[4] = nn.Linear(8, self.trainer.datamodule.classes)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch) + batch_idx)
        self.log(f"size_{dataloader_idx}", float(len(batch[0])), reduce_fx="sum", add_dataloader_idx=False)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]) + batch_idx


class OwnUpdate(Base):
    """A warm-up in `optimizer_step`, and a `backward` of its own."""

    options, lightning_options = {"clip": 0.3}, {"gradient_clip_val": 0.3}

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * min(1, (self.trainer.global_step + 1) / 10)

    def backward(self, loss):
        (loss * 2).backward()


class Halving:
    """A scheduler in the manner of timm's."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def advance(self, epoch):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / (epoch + self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Gradients(Base):
    """Methods that edit the gradients, a scheduler that is not torch's, and loaders of its own."""

    def data(self):
        return {}

    def train_dataloader(self):
        return loader(noisy=self.noisy)

    def on_after_backward(self):
        self.net[0].weight.grad[0] = 0

    def on_before_optimizer_step(self, optimizer):
        self.net[4].bias.grad += 0.1
        self.log("head_norm", self.net[4].weight.grad.norm(), on_epoch=True)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.1 * (self.current_epoch + 1), "norm")

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.advance(self.current_epoch)

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": Halving(optimizer), "interval": "epoch"}]


class QuasiNewton(Base):
    def configure_optimizers(self):
        return optim.LBFGS(self.parameters(), 0.1, max_iter=3)


STYLES = [Tutorial, Metrics, OneCycle, TwoSchedulers, Gan, OwnAccumulation, Teacher, WithDataModule, OwnUpdate]
STYLES += [Gradients, QuasiNewton]
