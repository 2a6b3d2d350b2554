"""Jobs that keep state where nobody has declared it. Each takes 15 steps, and its weights depend on that state."""

import copy
import enum
import heapq
import random
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, default_collate

import onward
from onward import Review
from tests.support import Noisy, classifier, classify, network

KINDS = {}


def kind(job):
    KINDS[job.__name__] = job
    return job


def scaled(factor, **options):
    """A classifier whose training loss is multiplied by `factor(loss)`."""

    def review(model, batch, ctx):
        loss = classify(model, batch, ctx).loss
        return Review(loss * (factor(float(loss.detach())) if ctx.training else 1))

    return classifier("15 steps", review=review, **options)


class AfterStep(onward.Hook):
    def __init__(self, act):
        self.act = act

    def after_step(self, trainer):
        self.act(trainer)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls, self.centre = network(), 0, torch.zeros(2)

    def forward(self, x):
        logits = self.net(x)
        if self.training:
            self.calls += 1
            self.centre = 0.5 * self.centre + 0.5 * logits.detach().mean(0)
        return (logits - self.centre) * min(1, 0.1 + self.calls / 20)


@kind
def attributes():
    return classifier("15 steps", model=Centred())


SEEN = 0


@kind
def closure_and_global():
    global SEEN
    SEEN, mean = 0, 1.0

    def factor(loss):
        global SEEN
        nonlocal mean
        SEEN, mean = SEEN + 1, 0.5 * mean + loss
        return mean / SEEN

    return scaled(factor)


@kind
def generators():
    python, legacy = random.Random(1), np.random.RandomState(2)
    draw, own = np.random.default_rng(3).random, torch.Generator().manual_seed(4)
    return scaled(lambda _: python.gauss(1, 0.1) + legacy.rand() + draw() + float(torch.rand((), generator=own)))


Item = namedtuple("Item", "loss tensor")


@dataclass
class Node:
    value: float
    other: "Node | None" = None


@kind
def linked_objects():
    """A deque of named tuples, and objects that refer to each other in a cycle."""
    recent, ring = deque(maxlen=4), []

    def factor(loss):
        recent.append(Item(loss, torch.tensor(loss)))
        ring.append(Node(loss, ring[-1] if ring else None))
        ring[0].other = ring[-1]
        ring[-1].other.value += 0.1
        return float(sum(item.loss * item.tensor for item in recent)) + ring[0].other.other.value + ring[0].value

    return scaled(factor)


class Augmented(Noisy):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.x[index] + self.rng.normal(), self.y[index]


@kind
def generator_of_dataset():
    return classifier("15 steps", data=DataLoader(Augmented(), 8, shuffle=True))


@kind
def generator_in_workers():
    return classifier("15 steps", data=DataLoader(Augmented(), 8, shuffle=True, num_workers=2))


class Distil(onward.Hook):
    def start(self, trainer):
        self.teacher = copy.deepcopy(trainer.model).eval()
        self.first_norm = float(trainer.model[0].weight.detach().norm())

    def after_step(self, trainer):
        self.teacher[4].weight.data.lerp_(trainer.model[4].weight.data, 0.3)


@kind
def teacher_made_at_start():
    """A copy of the first weights, of which a part follows the model through `.data`."""
    hook = Distil()

    def review(model, batch, ctx):
        if not ctx.training:
            return classify(model, batch, ctx)
        distance = F.mse_loss(model(batch[0]), hook.teacher(batch[0]).detach())
        return Review(classify(model, batch, ctx).loss + hook.first_norm * distance)

    return classifier("15 steps", review=review, hooks=[hook])


@kind
def second_optimizer():
    """A critic with an optimizer and a scheduler that onward knows nothing of."""
    critic = network()[0]
    optimizer = torch.optim.Adam(critic.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)

    def learn(trainer):
        critic(torch.randn(4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return scaled(lambda _: float(critic.weight.detach().norm()), hooks=[AfterStep(learn)])


@kind
def class_and_function_variables():
    class Tally:
        total = 0.0

    def factor(loss, seen=[]):  # noqa: B006
        seen.append(loss)
        Tally.total += loss
        factor.calls = getattr(factor, "calls", 0) + 1
        return (max(seen) + Tally.total) / factor.calls

    return scaled(factor)


class Ring:
    __slots__ = ("place", "values")

    def __init__(self):
        self.place, self.values = 1, np.zeros(300_000)

    def add(self, value):
        self.values[self.place] = value
        self.place += 1
        return self.values[:20].sum() / self.place


@kind
def large_ring_buffer():
    """So few of its values are written that a sample of them would not tell."""
    return scaled(Ring().add)


class Hardest(Sampler):
    def __init__(self):
        self.rng, self.heap, self.banned, self.counts = random.Random(0), [], set(), defaultdict(Counter)

    def __len__(self):
        return 40

    def __iter__(self):
        for _ in range(40):
            index = self.rng.choice([index for index in range(40) if index not in self.banned])
            self.counts[index % 2][index] += 1
            yield self.heap[0][1] if self.heap and self.counts[index % 2][index] > 1 else index
        self.banned.clear()

    def note(self, trainer):
        heapq.heappush(self.heap, (-trainer.step % 7, trainer.step))
        self.banned.add(trainer.step)


@kind
def steered_sampler():
    """Workers read it ahead, while a hook changes its heap and its set."""
    sampler = Hardest()
    data = DataLoader(Noisy(), 8, sampler=sampler, num_workers=1)
    return classifier("15 steps", data=data, hooks=[AfterStep(sampler.note)])


class Reshuffled(Noisy):
    def __init__(self):
        super().__init__()
        self.order, self.rng = list(range(40)), None

    def set_epoch(self, epoch):
        self.rng = np.random.default_rng(epoch)
        self.rng.shuffle(self.order)

    def __getitem__(self, index):
        return self.x[self.order[index]] + self.rng.normal(), self.y[self.order[index]]


@kind
def set_epoch_that_adds_up():
    return classifier("15 steps", data=DataLoader(Reshuffled(), 8))


class Buffered(IterableDataset):
    def __init__(self):
        self.samples, self.buffer, self.rng, self.noise = Noisy(), [], random.Random(0), 0.0

    def __iter__(self):
        buffer = self.buffer
        for index in range(40):
            buffer.append(self.samples[index])
            if len(buffer) > 5:
                x, y = buffer.pop(self.rng.randrange(6))
                yield x + self.noise, y

    def harder(self, trainer):
        self.noise += 0.1


@kind
def steered_stream():
    """Its shuffle buffer lasts from epoch to epoch, and a hook changes it in the middle of each."""
    stream = Buffered()
    return classifier("15 steps", data=DataLoader(stream, 8), hooks=[AfterStep(stream.harder)])


@kind
def endless_generator():
    rng, samples = random.Random(0), Noisy()

    def batches():
        while True:
            yield default_collate([samples[rng.randrange(40)] for _ in range(8)])

    return classifier("15 steps", data=onward.limited(batches(), 5))


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.finish, self.phase = network(), F.relu, Phase.EARLY

    def forward(self, x):
        if self.training and not hasattr(self, "origin"):
            self.register_buffer("origin", x.mean(0), persistent=False)
        return self.finish(self.net(x - getattr(self, "origin", 0))) * self.phase.value


@kind
def swapped_parts():
    """A hook replaces a layer, a function and an enum once; a buffer outside the state dict is made on the way."""

    def switch(trainer):
        if trainer.step == 2:
            model.net[2], model.finish, model.phase = nn.LeakyReLU(0.3), F.silu, Phase.LATE

    model = Switching()
    return classifier("15 steps", model=model, hooks=[AfterStep(switch)])


class Centring(onward.Hook):
    """Registers a forward hook with a mean of its own, and counts from the step at which it first started."""

    def __init__(self):
        self.first = 0

    def start(self, trainer):
        def centre(module, inputs, output):
            if module.training:
                mean.lerp_(output.detach().mean(0), 1 / (2 + trainer.step - self.first))
            return output - mean

        self.first, mean = trainer.step, torch.zeros(8)
        self.handle = trainer.model[2].register_forward_hook(centre)

    def close(self, trainer):
        self.handle.remove()


@kind
def forward_hook_made_at_start():
    return classifier("15 steps", hooks=[Centring()])


@kind
def two_sets_and_accumulation():
    """The second set, whose long list is shuffled in place, has not begun at the first restart."""
    stream, shuffled = Buffered(), Reshuffled()
    shuffled.order = list(range(40)) * 2000
    data = {"a": DataLoader(stream, 3), "b": DataLoader(shuffled, 8, num_workers=1)}
    return classifier("15 steps", data=data, accumulate=2, hooks=[AfterStep(stream.harder)])


class Reading:
    """Reads this file, which it opens when first needed."""

    def __init__(self):
        self.file = None

    def __call__(self, loss):
        self.file = self.file or open(__file__, "rb")  # noqa: SIM115
        return self.file.read(1)[0] / 100

    def __getstate__(self):
        return {"place": self.file.tell() if self.file else 0}

    def __setstate__(self, state):
        self.file = open(__file__, "rb")  # noqa: SIM115
        self.file.seek(state["place"])


@kind
def place_in_a_file():
    return scaled(Reading())


@kind
def chunks_of_a_drawn_batch():
    class Sequences(Augmented):
        def __getitem__(self, index):
            return self.x[:3] + self.rng.normal()

    def review(model, batch, ctx):
        return Review(model(batch[:, 0]).square().mean())

    return classifier("15 steps", data=onward.chunked(DataLoader(Sequences(), 8), 1), review=review, validate=None)
