"""Training loops of many shapes. Each runs as it stands under `onward.Run`, and under `Bare`, without onward."""

import os
import random
import signal
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, TensorDataset
from tqdm import tqdm

import onward
from tests.support import Noisy


class Killed(BaseException):
    """Ends a start without a save, and is no failure of the script's."""


class Bare:
    """What a loop has in place of a `Run` when it does without onward."""

    epochs = steps = range
    step = depth = 0

    def batches(self, loader):
        for batch in loader:
            self.depth += 1
            try:
                yield batch
            finally:
                self.depth -= 1
                self.step += not self.depth

    def log(self, *split, **values):
        pass


class Script:
    """One start of a loop: builds what it trains, and can end it at its n-th backward pass.

    Args:
        run_dir: None does without onward.
        noisy: Whether the loop shuffles, augments and drops out.
        stop: At which backward pass of this start it is `Killed`, or with `pause` gets a SIGTERM.
    """

    def __init__(self, run_dir=None, *, noisy=True, stop=None, pause=False, length=3, **options):
        self.run_dir, self.noisy, self.length, self._stop, self._pause = run_dir, noisy, length, stop, pause
        self._options = {"save_every": 1, "log_every": 2, "progress": False} | options
        self.passes = 0
        torch.manual_seed(0)
        self.model = self.network()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
        self.held_out = Noisy(12)

    def network(self):
        dropout = nn.Dropout(0.2 * self.noisy)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), dropout, nn.Linear(8, 2))

    def dataset(self, size=20):
        return Noisy(size) if self.noisy else TensorDataset(Noisy(size).x, Noisy(size).y)

    def loader(self, size=20, batch_size=4, **options):
        return DataLoader(self.dataset(size), batch_size, shuffle=self.noisy, **options)

    @contextmanager
    def run(self, **more):
        self.state = {"model": self.model, "optimizer": self.optimizer} | more
        if self.run_dir is None:
            yield Bare()
        else:
            with onward.Run(self.run_dir, self.state, **self._options) as run:
                yield run

    def loss(self, batch):
        inputs, targets = batch
        return F.cross_entropy(self.model(inputs), targets)

    def backward(self, loss):
        self.passes += 1
        if self.passes == self._stop:
            if not self._pause:
                raise Killed
            os.kill(os.getpid(), signal.SIGTERM)
        loss.backward()

    def learn(self, batch):
        self.optimizer.zero_grad()
        self.backward(loss := self.loss(batch))
        self.optimizer.step()
        return loss

    @torch.no_grad()
    def validate(self):
        self.model.eval()
        loss = self.loss((self.held_out.x, self.held_out.y))
        self.model.train()
        return loss

    def result(self):
        """All that is in the state, in a form that can be compared."""
        return {name: _content(value) for name, value in self.state.items()}


def _content(value):
    if hasattr(value, "state_dict"):
        return _content(value.state_dict())
    if isinstance(value, dict | list | tuple):
        return {key: _content(item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}
    if isinstance(value, torch.Generator):
        return _content(value.get_state())
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return _content(vars(value)) if hasattr(value, "__dict__") else value


def scheduler_after_epoch(script):
    scheduler, loader = lr_scheduler.StepLR(script.optimizer, 1, 0.5), script.loader()
    with script.run(scheduler=scheduler) as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(loader):
                run.log(loss=(loss := script.learn(batch)))
            scheduler.step()
            run.log("val", loss=script.validate(), last=loss)


def scheduler_before_epoch(script):
    """It also validates first, counts from 1, and makes a loader with another batch size for each epoch."""
    scheduler = lr_scheduler.ExponentialLR(script.optimizer, 0.5)
    with script.run(scheduler=scheduler) as run:
        for epoch in run.epochs(1, script.length + 1):
            run.log("val", loss=script.validate())
            if epoch > 1:
                script.optimizer._opt_called = True  # or torch warns of the order, in a replay too
                scheduler.step()
            for batch in run.batches(script.loader(batch_size=3 + epoch)):
                run.log(loss=script.learn(batch))


def scheduler_each_batch(script):
    parts = [lr_scheduler.LinearLR(script.optimizer, 0.1, total_iters=3), lr_scheduler.StepLR(script.optimizer, 2)]
    scheduler, loader = lr_scheduler.SequentialLR(script.optimizer, parts, [3]), script.loader()
    with script.run(scheduler=scheduler) as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch), lr=scheduler.get_last_lr()[0])
                scheduler.step()


def own_batches(script):
    """It validates before it trains, as nanoGPT does."""
    data, generator = Noisy(), torch.Generator().manual_seed(1)
    with script.run(generator=generator) as run:
        for step in run.steps(4 * script.length):
            if step % 3 == 0:
                run.log("val", loss=script.validate())
            script.optimizer.param_groups[0]["lr"] = 0.05 * min(1, (step + 1) / 6)
            rows = torch.randint(40, (6,), generator=generator)
            noise = script.noisy * (torch.randn(6, 4) + np.random.rand() + random.random())
            run.log(loss=script.learn((data.x[rows] + noise, data.y[rows])))


def steps_in_epochs(script):
    data = Noisy()
    with script.run() as run:
        for _ in run.epochs(script.length):
            order = torch.randperm(40) if script.noisy else torch.arange(40)
            for start in run.steps(0, 40, 10):
                rows = order[start : start + 10]
                run.log(loss=script.learn((data.x[rows], data.y[rows])))


def whole_epochs(script):
    loader = script.loader(8)
    with script.run() as run:
        for _ in run.epochs(2 * script.length):
            for batch in loader:
                loss = script.learn(batch)
            run.log(loss=loss)
            run.log("val", loss=script.validate())


def accumulation(script):
    """It goes by `enumerate` around a progress bar, and carries gradients from one epoch into the next."""
    loader = script.loader()
    with script.run() as run:
        for _ in run.epochs(script.length):
            for number, batch in enumerate(tqdm(run.batches(loader), disable=True), 1):
                script.backward(loss := script.loss(batch))
                if number % 3 == 0:
                    script.optimizer.step()
                    script.optimizer.zero_grad()
                run.log(loss=loss, number=number)


def scaled(script):
    """Its scaler grows, overflows and skips."""
    scaler, loader = torch.amp.GradScaler("cpu", 2.0**124, growth_factor=8, growth_interval=2), script.loader()
    with script.run(scaler=scaler) as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(loader):
                script.optimizer.zero_grad()
                script.backward(scaler.scale(100 * (loss := script.loss(batch))))
                scaler.step(script.optimizer)
                scaler.update()
                run.log(loss=loss, scale=np.log2(scaler.get_scale()))


def two_optimizers(script):
    """A generator against a critic, with an average that is swapped in to be scored."""
    critic, loader = script.network(), script.loader()
    critics = [torch.optim.RMSprop(critic.parameters(), 0.01)]
    average = torch.optim.swa_utils.AveragedModel(script.model, use_buffers=True)
    with script.run(critic=critic, optimizers=critics, average=average) as run:
        for _ in run.epochs(script.length):
            for x, y in run.batches(loader):
                fake = script.model(x).repeat(1, 2)
                critics[0].zero_grad()
                (critic(x) - critic(fake.detach())).sigmoid().mean().backward()
                if run.step % 2 == 0:
                    critics[0].step()
                script.optimizer.zero_grad()
                script.backward(loss := F.cross_entropy(critic(fake), y))
                script.optimizer.step()
                average.update_parameters(script.model)
                run.log(loss=loss)


class Patience:
    def __init__(self):
        self.left = 2


def early_stopping(script):
    """It keeps notes, follows a plateau, cuts each epoch short, and ends by `break`."""
    scheduler, loader = lr_scheduler.ReduceLROnPlateau(script.optimizer, patience=0, threshold=0.9), script.loader()
    notes, patience = {"history": [], "seen": torch.zeros(2), "weights": None}, Patience()
    history, seen = notes["history"], notes["seen"]
    with script.run(scheduler=scheduler, notes=notes, patience=patience) as run:
        for _ in run.epochs(99):
            notes["total"] = 0.0
            for number, batch in enumerate(run.batches(loader)):
                notes["total"] += script.learn(batch).item()
                seen += batch[1].bincount(minlength=2)
                if number == 3:
                    break
            history.append(notes["total"])
            scheduler.step(notes["total"])
            notes["weights"] = {name: value.clone() for name, value in script.model.state_dict().items()}
            run.log("val", loss=script.validate())
            patience.left -= 1
            if patience.left < 0:
                break
        run.log("test", loss=script.validate())


def validation_within_epoch(script):
    """The validation's batches go through the run too, within a step."""
    loader, held_out = script.loader(), script.loader(8)
    with script.run() as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch))
                if run.step % 4 == 2:
                    with torch.no_grad():
                        run.log("val", loss=sum(map(script.loss, run.batches(held_out))))


def phases(script):
    """Three passes in each epoch: two sets, of which one is a new iterator each time, and a validation."""
    first, second, held_out = script.loader(12), script.loader(8), script.loader(8)
    with script.run() as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(first):
                loss = script.learn(batch)
            run.log(first=loss)
            for batch, _ in run.batches(zip(second, first, strict=False)):
                run.log(loss=script.learn(batch))
            script.model.eval()
            with torch.inference_mode():
                for batch in run.batches(held_out):
                    run.log(held_out=script.loss(batch))
            script.model.train()


def until_a_step(script):
    loader = script.loader()
    with script.run() as run:
        while run.step < 4 * script.length:
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch))
                if run.step + 1 == 4 * script.length:
                    break


def stages(script):
    """It thaws a layer in the second epoch of its first loop, and then has a second loop."""
    script.model[0].requires_grad_(False)
    script.optimizer = torch.optim.Adam(script.model[1:].parameters(), 0.05)
    loader = script.loader(12)
    with script.run() as run:
        for epoch in run.epochs(3):
            if epoch == 1:
                script.optimizer.add_param_group({"params": script.model[0].requires_grad_().parameters(), "lr": 0.1})
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch))
        script.model[1].eval()
        script.optimizer.param_groups[0]["lr"] /= 2
        for _ in run.epochs(script.length - 1):
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch))


class Growing(Dataset):
    """The loop sets its strength, and it draws from a generator of its own."""

    def __init__(self):
        self.data, self.generator, self.strength = Noisy(16), np.random.default_rng(0), 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.data.x[index] + self.strength * self.generator.random(), self.data.y[index]


class Rotating(Sampler):
    """Each epoch's order follows from the last one's."""

    def __init__(self):
        self.order = list(range(16))

    def __len__(self):
        return 16

    def __iter__(self):
        self.order = self.order[3:] + self.order[:3]
        return iter(self.order)


def steered_data(script):
    loader = DataLoader(dataset := Growing(), 4, sampler=Rotating())
    with script.run() as run:
        for epoch in run.epochs(script.length):
            dataset.strength = 0.1 * (epoch + 1)
            for batch in run.batches(loader):
                run.log(loss=script.learn(batch))


class Endless(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        while True:
            yield from (self.dataset[index] for index in range(len(self.dataset)))


def one_iterator(script):
    """Each epoch takes some batches of one endless iterator."""
    batches = iter(DataLoader(Endless(script.dataset()), 3))
    with script.run() as run:
        for _ in run.epochs(script.length):
            for batch in run.batches(batches):
                run.log(loss=script.learn(batch))
                if run.step % 4 == 3:
                    break


def by_hand(script):
    """It has no module and no optimizer."""
    weights, data = [torch.zeros(4, 2, requires_grad=True), torch.zeros(2, requires_grad=True)], script.loader()
    script.model, script.optimizer = weights, None
    with script.run() as run:
        for _ in run.epochs(script.length):
            for x, y in run.batches(data):
                script.backward(loss := F.cross_entropy(x @ weights[0] + weights[1], y))
                for weight in weights:
                    weight.data -= 0.1 * weight.grad
                    weight.grad *= 0.5
                run.log(loss=loss)


def data_parallel(script, shard=False, **loading):
    """For any number of processes. It accumulates without syncing, and only the first process logs its validation."""
    from onward.compute.distributed.launch import join_group

    several, rank = join_group(), int(os.environ.get("RANK", 0))
    model = script.model = nn.Sequential(script.network(), nn.Linear(2, 33), nn.Tanh(), nn.Linear(33, 2))
    if several and shard:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[1])
        fully_shard(model)
    elif several:
        script.model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
    script.optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler, dataset, notes = lr_scheduler.StepLR(script.optimizer, 1, 0.8), script.dataset(58), {"total": 0.0}
    sampler = DistributedSampler(dataset, int(os.environ.get("WORLD_SIZE", 1)), rank)
    loader = DataLoader(dataset, 4, sampler=sampler, **loading)
    with script.run(scheduler=scheduler, notes=notes) as run:
        for epoch in run.epochs(script.length):
            sampler.set_epoch(epoch)
            for number, batch in enumerate(run.batches(loader)):
                updates = number % 2 == 0
                if several and shard:
                    model.set_requires_gradient_sync(updates)
                with script.model.no_sync() if several and not (shard or updates) else nullcontext():
                    script.backward(loss := script.loss(map(torch.as_tensor, batch)))
                if updates:
                    script.optimizer.step()
                    script.optimizer.zero_grad()
                notes["total"] += loss.item()
                run.log(loss=loss, total=notes["total"])
            scheduler.step()
            score = script.validate()
            if rank == 0:
                run.log("val", loss=score)


SHAPES = [
    scheduler_after_epoch,
    scheduler_before_epoch,
    scheduler_each_batch,
    own_batches,
    steps_in_epochs,
    whole_epochs,
    accumulation,
    scaled,
    two_optimizers,
    early_stopping,
    validation_within_epoch,
    phases,
    until_a_step,
    stages,
    steered_data,
    one_iterator,
    by_hand,
]
