"""The crash harness: real processes, killed with SIGKILL and started again until their run is done.

Every feature that has state belongs in one of the jobs here. benchmarks/same_bytes.py also runs the jobs under earlier
commits, so they and the imports at the top of this file use public names only.
"""

import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

import onward
from onward import Objective, Review, Trainer, Validate
from tests.support import Noisy, classifier, classify, lines, network, processes


def plain():
    """Loader workers, augmentation, dropout and BatchNorm."""
    data = DataLoader(Noisy(), 8, shuffle=True, num_workers=2, persistent_workers=True)
    return classifier("4 epochs", data=data, test=DataLoader(Noisy(12), 5), save_every="2 steps", log_every=3)


def steered():
    """Schedules, back-off, stop rules, several sets and optimizers, skipped steps, window metrics and tuning."""

    def review(model, batch, ctx):
        x, y = batch
        logits = model(x * (float("nan") if ctx.training and ctx.step % 11 == 6 else 1))
        losses = {"fit": F.cross_entropy(logits, y), "size": logits.square().mean()}
        return Review(losses=losses, output=logits[:, 0], media={"logits": onward.Histogram(logits)})

    model = network()
    body, head = torch.optim.Adam(model[:2].parameters(), 0.3), torch.optim.SGD(model[4].parameters(), 0.5, 0.9)
    objective = Objective(
        review,
        {"body": body, "head": head},
        weights={"fit": 1, "size": 0.1},
        clip={"body": 1},
        schedule={"body": onward.Stepped(StepLR(body, 2, 0.9), "1 epoch"), "head": ReduceLROnPlateau(head, patience=0)},
        metrics={"median": torch.median},
    )
    hooks = [
        onward.BackOff(1, 0.5, times=2),
        onward.EarlyStop(4),
        onward.NoImprovement("30 steps"),
        onward.MinRate(1e-9),
        onward.Anneal("weights.size", onward.Cosine("20 steps", restarts=True)),
        onward.Anneal("model.3.p", onward.Linear(final=0.5)),
        onward.Reinitialise("4", every="9 steps"),
    ]
    data = {"a": DataLoader(Noisy(), 8, shuffle=True), "b": onward.occasional(DataLoader(Noisy(16), 8), "2 epochs")}
    held_out = DataLoader(Noisy(12), 5)
    validate = [
        Validate(held_out, every="3 steps", monitor="loss/fit", before_training=True),
        Validate({"watch": held_out}),
    ]
    options = {"test": held_out, "hooks": hooks, "recover": "skip", "keep": 2, "log_every": 4, "save_every": "0.01 s"}
    tuned = onward.Compute("cpu", tune=True)
    return Trainer(model, objective, data, until="6 epochs", validate=validate, seed=0, compute=tuned, **options)


def rolling_back():
    """A non-finite input and a spike, with saves that fall by wall time."""

    def review(model, batch, ctx):
        x, y = batch
        scale = {7: float("nan")}.get(ctx.step, 1) if ctx.training else 1
        result = classify(model, (x * scale, y), ctx)
        result.loss = result.loss * (300 if ctx.training and ctx.step == 21 else 1)
        return result

    recover = onward.Rollback("6 steps", spike=10, check="3 steps")
    hooks = [onward.EMA(0.5)]
    return classifier("6 epochs", review=review, recover=recover, hooks=hooks, save_every="0.002 s", log_every=4)


class At(onward.Hook):
    """Acts after these steps only, and so never again after a restart."""

    def __init__(self, act, *steps):
        self.act, self.steps = act, steps

    def after_step(self, trainer):
        if trainer.step in self.steps:
            self.act()


class Curriculum(Sampler):
    """A hook sets its level, which it reads at each index. It counts its own place and epochs, as some do."""

    def __init__(self):
        self.level, self.place, self.epochs = 10, 0, 0

    def __len__(self):
        return 40

    def __iter__(self):
        while self.place < 40:
            self.place += 1
            yield int(torch.randint(self.level, ())) + self.epochs
        self.place, self.epochs = 0, self.epochs + 1

    def harder(self):
        self.level += 5

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def curriculum():
    """Hooks that steer a sampler which workers read ahead, thaw a layer, and put another to rest."""
    model, sampler = network(), Curriculum()
    model[0].requires_grad_(False)
    hooks = [At(sampler.harder, 3, 10, 16), At(model[0].requires_grad_, 7), At(model[1].eval, 13)]
    data = DataLoader(Noisy(), 4, sampler=sampler, num_workers=1)
    return classifier("3 epochs", model=model, data=data, hooks=hooks, save_every="2 steps")


class Sequences(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"signal": torch.randn(10, 3) + index % 2, "label": index % 2}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.norm, self.drop = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.1)
        self.rnn, self.head, self.rebuild = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 2), nn.Linear(3, 3)

    def forward(self, x, state):
        features = self.drop(self.norm(self.front(x).mT).mT).float()
        with torch.autocast(x.device.type, enabled=False):  # not every CPU has an LSTM in bf16
            hidden, state = self.rnn(features, state)
        return self.head(hidden.mean(1)), state


METHODS = ("accumulation", "carried state", "mixup", "EMA", "SWA", "pruning", "back-off", "two objectives", "bf16")


def composed(methods=METHODS, order=1, shard=False):
    """Any choice of the training methods, in one run."""

    def review(model, batch, ctx):
        state, pairing = ctx.carry or (None, None)
        mixed = mixup(batch["signal"], ctx, pairing)
        logits, state = model(mixed.inputs, state)
        setback = not ctx.training and ctx.epoch == 3  # so that a back-off is certain
        return Review(mixed.loss(F.cross_entropy, logits, batch["label"]) + setback, carry=(state, mixed.pairing))

    def rebuild(model, batch, ctx):
        return Review(F.mse_loss(model.rebuild(batch["signal"]), batch["signal"]))

    torch.manual_seed(0)
    model, mixup = Recurrent(), onward.Mixup(0.4, start="1 epoch" if "mixup" in methods else "99 epochs")
    main = [parameter for name, parameter in model.named_parameters() if "rebuild" not in name]
    objectives = {"main": Objective(review, torch.optim.Adam(main, 0.02), clip=1, schedule=onward.Cosine(final=0.1))}
    if "two objectives" in methods:
        objectives["rebuild"] = Objective(rebuild, torch.optim.SGD(model.rebuild.parameters(), 0.1, 0.9), every=2)
    hooks = {
        "EMA": onward.EMA(0.7),
        "SWA": onward.SWA("1 epoch", refresh_batch_norm=True),
        "pruning": onward.Prune(0.5, "1 step", "2 epochs", parameters="*"),
        "back-off": onward.BackOff(1, 0.5, times=1),
    }
    data, held_out = DataLoader(Sequences(), 4, shuffle=True), DataLoader(Sequences(), 16)
    if "carried state" in methods:
        data, held_out = onward.chunked(data, 4), onward.chunked(held_out, 4)
    return Trainer(
        model,
        objectives,
        data,
        until="4 epochs",
        validate=Validate(held_out, monitor="main/loss"),
        test=held_out,
        hooks=[hook for name, hook in hooks.items() if name in methods][::order],
        accumulate=2 if "accumulation" in methods else 1,
        seed=0,
        log_every=3,
        save_every="2 steps",
        compute=onward.Compute("cpu", "bf16" if "bf16" in methods else None, shard=shard),
    )


def sharded():
    """For several processes."""
    return composed(set(METHODS) - {"two objectives", "carried state"}, shard=True)


def schedule_free():
    """An optimizer with modes, rules with a margin, an average that warms up, and a loss weight that a hook sets."""
    from schedulefree import AdamWScheduleFree

    def review(model, batch, ctx):
        return Review(losses={"fit": classify(model, batch, ctx).loss, "size": model[0].weight.square().mean()})

    trainer = classifier("5 epochs", save_every="2 steps")
    objective = Objective(review, AdamWScheduleFree(trainer.model.parameters(), 0.05), weights={"fit": 1, "size": 0})
    trainer.objective = objective
    trainer.hooks = [
        onward.EMA(0.9, warmup=True),
        onward.BackOff(2, 0.5, min_delta=0.2),
        At(lambda: objective.weights.update(size=0.1), 7),
    ]
    return trainer


def corpus():
    """Packed documents in a mix whose weights change, loaded by workers, with every duration in tokens or samples."""

    def review(model, batch, ctx):
        tokens, counted = batch["input_ids"], batch["position_ids"][:, 1:] > 0
        logits = model(tokens[:, :-1])[counted]
        return Review(F.cross_entropy(logits, tokens[:, 1:][counted]), count=counted.sum())

    draw = random.Random(0)
    web, code = ([draw.choices(range(1, 9), k=draw.randrange(20)) for _ in range(count)] for count in (30, 5))
    both = onward.mixed({"web": web, "code": code}, {"web": 1, "code": 1}, size=40)
    sources = {"web": onward.packed(web, 8, separator=0), "both": onward.packed(both, 8)}
    mix = onward.mixed(sources, [(0, {"web": 3, "both": 1}), (70, {"web": 1, "both": 2})], size=10**12)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Dropout(0.1), nn.Linear(6, 9))
    schedule = onward.Warmup("100 tokens") * onward.Cosine()
    return Trainer(
        model,
        Objective(review, torch.optim.Adam(model.parameters(), 0.05), schedule=schedule),
        DataLoader(mix, 3, num_workers=2),
        until="1k tokens",
        validate=Validate(DataLoader(onward.packed(code, 8), 2), every="50 samples"),
        hooks=[onward.EMA(0.5, start="300 tokens", every="70 tokens")],
        seed=0,
        log_every="90 tokens",
        save_every="8 samples",
        compute=onward.Compute("cpu"),
    )


def frozen_base():
    """A large frozen layer that checkpoints share, an average of it, and a teacher that changes now and then."""

    def review(model, batch, ctx):
        features = model["base"](batch[0].repeat(1, 128))
        return Review(F.cross_entropy(model["head"](features + model["teacher"](features)), batch[1]))

    torch.manual_seed(0)
    model = nn.ModuleDict({"base": nn.Linear(512, 512), "teacher": nn.Linear(512, 512), "head": nn.Linear(512, 2)})
    for name in ("base", "teacher"):
        model[name].requires_grad_(False)
    hooks = [onward.EMA(0.5), At(lambda: model["teacher"].weight.data.mul_(0.5), 3, 4, 11)]
    return classifier(model=model, review=review, hooks=hooks, save_every="2 steps")


def manual():
    """A review that steps its own optimizer, at every third batch."""

    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        if ctx.training:
            result.loss.backward()
        if ctx.training and ctx.step % 3 == 2:
            objective.optimizer.step()
            objective.optimizer.zero_grad()
        return result

    trainer = classifier("4 epochs", review=review, objective={"manual": True}, save_every="2 steps")
    objective = trainer.objectives[""]
    return trainer


class Tape(IterableDataset):
    """Each worker has another number of augmented samples, and can seek in them."""

    place = 0

    def __iter__(self):
        worker, samples = get_worker_info().id, Noisy()
        while self.place < 20 - 7 * worker:
            self.place += 1
            yield samples[self.place + 20 * worker]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def seeking():
    """An iterable with a state in each of its workers."""
    return classifier("3 epochs", data=DataLoader(Tape(), 3, num_workers=2, drop_last=True), save_every="1 step")


def meta_in_groups():
    """Built on the meta device and recomputed. On four processes, it is also sharded within two groups."""
    from tests.support.sharding_jobs import Transformer, language_job

    with torch.device("meta"):
        model = Transformer(blocks=1)
    compute = onward.Compute("cpu", "bf16", shard=2, recompute=True)
    return language_job(model, compute, until="4 steps", hooks=[onward.EMA(0.5)], save_every="1 step")


def undeclared():
    """State in attributes, a closure, a hook, a sampler that workers read ahead, and a dataset's generator in them."""
    from tests.support.hidden_state import AfterStep, Augmented, Centred, Hardest, scaled

    def factor(loss):
        recent.append(loss)
        return len(recent) / sum(recent) + rng.random()

    recent, rng, sampler = deque(maxlen=3), random.Random(0), Hardest()
    data = DataLoader(Augmented(), 8, sampler=sampler, num_workers=1)
    options = {"test": DataLoader(Noisy(12), 5), "save_every": "2 steps"}
    return scaled(factor, model=Centred(), data=data, hooks=[AfterStep(sampler.note)], **options)


# The first release can run these.
RELEASED_JOBS = {job.__name__: job for job in (plain, steered, rolling_back, curriculum, composed, sharded)}
JOBS = RELEASED_JOBS | {
    job.__name__: job
    for job in (
        meta_in_groups,
        corpus,
        manual,
        frozen_base,
        schedule_free,
        seeking,
        undeclared,
    )
}


class OwnLoop:
    """Stands in for a trainer: a loop under `onward.Run`."""

    def __init__(self, shape, **options):
        self._shape, self._options = shape, options

    def fit(self, run_dir, progress):
        from tests.support import own_loops

        getattr(own_loops, self._shape)(own_loops.Script(run_dir, save_every=2, progress=progress), **self._options)


OWN_LOOPS = {
    "own_loop": partial(OwnLoop, "data_parallel", num_workers=1, persistent_workers=True),
    "own_loop_sharded": partial(OwnLoop, "data_parallel", shard=True),
    "own_loop_stopping": partial(OwnLoop, "early_stopping"),
}

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.truncate"}


def train(job, run_dir, kill_after=None, kill_at_operation=None, victim=0):
    """Runs in the child. It kills itself after some seconds of `fit`, or before its n-th change to a file."""
    from onward.compute.distributed.world import current_world

    trainer, process, operations = (JOBS | OWN_LOOPS)[job](), os.getpid(), []
    rank = int(os.environ.get("RANK", 0))
    if rank != victim:
        kill_after = kill_at_operation = None
    current_world().barrier()  # a launcher would end the others; here they must know of the victim to miss it

    def audit(event, arguments):
        if event not in _FILE_EVENTS or os.getpid() != process:
            return
        path = str(arguments[0])
        # Removing a tree goes by names that are relative to an open folder.
        ours = path.startswith(str(run_dir)) or event in ("os.remove", "os.rmdir")
        if ours and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            operations.append(f"{event} {path.removeprefix(str(run_dir))}")
            if len(operations) == kill_at_operation:
                os.kill(process, signal.SIGKILL)

    sys.addaudithook(audit)
    if kill_after is not None:
        timer = threading.Timer(kill_after, os.kill, (process, signal.SIGKILL))
        timer.daemon = True
        timer.start()
    began = time.monotonic()
    trainer.fit(run_dir, progress=False)
    if rank == 0:
        Path(f"{run_dir}.trace").write_text("\n".join([str(time.monotonic() - began), *operations]))


def unbroken(job, run_dir, size=1):
    """The seconds that the job takes, and its changes to files."""
    assert processes.run_ranks(size, train, job, run_dir) == [0] * size
    seconds, *operations = Path(f"{run_dir}.trace").read_text().splitlines()
    return float(seconds), operations


def assert_restarts_agree(run_dir):
    """The jobs are sound, so no restart may find a difference or be excused from looking."""
    checks = [line for line in lines(run_dir, name="timings.jsonl") if line.get("event") == "restart_check"]
    assert [line for line in checks if line["outcome"] != "verified"] == []


def kill_until_done(job, run_dir, seconds, seed, size=1):
    """Kills a random process, at a random time and at a random file operation in turn. Gives the number of kills."""
    draw = random.Random(seed)
    output = run_dir.with_name(run_dir.name + "-output")
    output.mkdir()
    for kills in range(500):
        patience = 1 + kills / 10  # a slow start must not keep it from ever getting on
        when = (draw.uniform(0, seconds / 3 * patience), None) if kills % 2 else (None, draw.randint(1, 80))
        victim = draw.randrange(size)
        codes = processes.run_ranks(size, train, job, run_dir, *when, victim, output=output)
        if codes == [0] * size:
            shutil.rmtree(output)
            assert_restarts_agree(run_dir)
            return kills
        assert codes[victim] == -signal.SIGKILL and None not in codes, f"exit codes {codes}; see {output}"
    raise AssertionError("the run never finished")
