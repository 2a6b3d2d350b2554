"""Models and optimizers whose state is more than plain tensors, and a hand-written loop to compare them with."""

import gc
import io
import os
import signal

import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Objective, Review, Trainer, Validate
from tests.support import CPU, Noisy

WIDTH = 64  # torchao quantises a moment from 4096 values on


class Scaled(torch.Tensor):
    """Bytes and a scale. Like many a wrapper subclass it has next to no operators: no `sum`, `clone` or `copy_`."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, values):
        scale = float(values.abs().max()) / 127
        return cls((values / scale).round().to(torch.int8), scale)

    def floats(self):
        return self.codes * self.scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, outer_size, outer_stride):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(str(function))
        return Scaled(args[0].codes, args[0].scale)


class Tagged(torch.Tensor):
    """A plain subclass."""


class Net(nn.Module):
    """A trunk, which each case chooses, under a head that is trained."""

    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.head = trunk, nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.trunk(x).relu())


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs, bias=False)


def quantised(config):
    from torchao import quantization

    trunk = nn.Sequential(linear()).requires_grad_(False)
    quantization.quantize_(trunk, getattr(quantization, config)())
    return trunk


class NF4Linear(nn.Module):
    """As in QLoRA. Its blocks are not of the default sizes, which are all that NF4's `clone` knows."""

    def __init__(self):
        from torchao.quantization import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / 8, 32, 16), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight)


class OwnWrapper(nn.Module):
    """A frozen weight, and a running mean that changes in its inner tensor and in its plain attribute."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(Scaled.of(torch.randn(WIDTH, WIDTH) / 8), requires_grad=False)
        self.register_buffer("mean", Scaled.of(torch.randn(WIDTH)))

    def forward(self, x):
        if self.training:
            new = Scaled.of(0.5 * self.mean.floats() + 0.5 * x.mean(0))
            self.mean.codes.copy_(new.codes)
            self.mean.scale = new.scale
        return (x - self.mean.floats()) @ self.weight.floats()


class OwnSubclass(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(WIDTH).as_subclass(Tagged))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.5)
        return (x - self.mean).as_subclass(torch.Tensor)


class Graph(nn.Module):
    """A sparse buffer whose number of values changes with each training batch."""

    def __init__(self, layout, blocksize=None):
        super().__init__()
        self.options = {"layout": layout, "blocksize": blocksize}
        self.register_buffer("edges", (torch.randn(WIDTH, WIDTH) - 2).relu().to_sparse(**self.options))

    def forward(self, x):
        edges = self.edges.to_dense()
        if self.training:
            self.edges = (0.5 * edges + (x.T @ x / len(x) - 1).relu()).to_sparse(**self.options)
        return x + x @ edges


class Bank(nn.Module):
    """A nested buffer of the latest batches."""

    def __init__(self, layout):
        super().__init__()
        self.register_buffer("rows", torch.nested.nested_tensor([torch.randn(3, WIDTH)], layout=layout))

    def forward(self, x):
        rows = list(self.rows.unbind())
        if self.training:
            self.rows = torch.nested.nested_tensor([*rows[-2:], x[: len(rows)]], layout=self.rows.layout)
        return x - torch.cat(rows).mean(0)


class Streamed(nn.Module):
    """Its extra state is a stream, as that of Transformer Engine's layers is."""

    def __init__(self):
        super().__init__()
        self.largest = torch.rand(())

    def forward(self, x):
        if self.training:
            self.largest = 0.5 * self.largest + 0.5 * x.max()
        return x / self.largest

    def get_extra_state(self):
        stream = io.BytesIO()
        torch.save(self.largest, stream)
        stream.seek(0)
        return stream

    def set_extra_state(self, stream):
        self.largest = torch.load(stream)


TRUNKS = {
    "int8": lambda: quantised("Int8WeightOnlyConfig"),
    "int8 activations": lambda: quantised("Int8DynamicActivationInt8WeightConfig"),
    "float8": lambda: quantised("Float8WeightOnlyConfig"),
    "nf4": NF4Linear,
    "torch's int8": lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(linear())),
    "own wrapper": OwnWrapper,
    "own subclass": OwnSubclass,
    "coo": lambda: Graph(torch.sparse_coo),
    "csr": lambda: Graph(torch.sparse_csr),
    "bsc": lambda: Graph(torch.sparse_bsc, (2, 2)),
    "jagged": lambda: Bank(torch.jagged),
    "nested": lambda: Bank(torch.strided),
    "stream": Streamed,
}
OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]
CASES = [*TRUNKS, *OPTIMIZERS]
NOT_BROADCAST = ("torch's int8", "stream")  # their state is neither a parameter nor a buffer, so DDP leaves it too


def built(case, seed=0):
    """A model and its optimizer, which is given the frozen parameters too."""
    torch.manual_seed(seed)
    if case in TRUNKS:
        model = Net(TRUNKS[case]())
        return model, torch.optim.AdamW(model.parameters(), 0.01)
    from torchao import optim

    model = Net(nn.Sequential(linear(), linear()))
    return model, getattr(optim, case)(model.parameters(), 0.01)


def batches(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [(x, x[:, :1].sin()) for x in torch.randn(count, 8, WIDTH, generator=generator)]


TRAIN, VALIDATION = batches(6, 1), batches(2, 2)


def review(model, batch, ctx):
    return Review(loss=F.mse_loss(model(batch[0]), batch[1]))


def trainer_for(case, *, seed=0, review=review, **options):
    model, optimizer = built(case, seed)
    defaults = {"until": "6 steps", "validate": Validate(VALIDATION, every="2 steps"), "log_every": 1, "seed": 0}
    return Trainer(model, Objective(review, optimizer), TRAIN, compute=CPU, **defaults | options)


def outputs_of(model):
    model.eval()
    with torch.no_grad():
        outputs = model(VALIDATION[0][0])
    model.train()
    return outputs


def by_hand(case):
    """The loop of torchao's README. Gives the losses, and the model's outputs at the start and after each step."""
    model, optimizer = built(case)
    losses, outputs = [], [outputs_of(model)]
    for x, y in TRAIN:
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        outputs.append(outputs_of(model))
    return losses, outputs


class KillAt(onward.Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.step == self.step:
            trainer.weights("last")  # which waits for the save that is under way
            os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(cases, folder, step):
    """Each case in a child of its own, so that they share the time that importing torchao takes."""
    import torchao.optim  # noqa: F401

    torch.compiler.set_stance("force_eager")
    for case in cases:
        if (child := os.fork()) == 0:
            try:
                trainer_for(case, hooks=[KillAt(step)], save_every="3 steps").fit(folder / case, progress=False)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, case


def train_as_a_rank(cases, folder):
    """Each process builds other weights, as an unseeded script does."""
    torch.compiler.set_stance("force_eager")
    rank = int(os.environ["RANK"])
    for case in cases:
        outputs = {}
        for name, until in (("start", "0 steps"), ("end", "3 steps")):
            trainer = trainer_for(case, seed=0 if case in NOT_BROADCAST else rank, until=until)
            trainer.fit(progress=False)
            outputs[name] = outputs_of(trainer.model)
        torch.save(outputs, folder / f"{case}-{rank}.pt")


class Collecting(Noisy):
    def __getitem__(self, index):
        gc.collect()
        return super().__getitem__(index)
