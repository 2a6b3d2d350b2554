"""Between two log lines, the step makes none of the calls that would have to wait for an accelerator."""

from collections import Counter

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import onward
from onward import Histogram, Review
from tests.support import CPU, Noisy, classify, network

aten = torch.ops.aten


class CopiesToHost(TorchFunctionMode):
    """On a CPU these calls reach no operator, so they must be seen before torch dispatches them."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # The trainer's own device is a torch.device, so only the word itself means the host.
        to_host = function is Tensor.to and "cpu" in [each for each in (*args, *kwargs.values()) if type(each) is str]
        if to_host or function in (Tensor.cpu, Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.note()
        return function(*args, **kwargs)


class ResultsForHost(TorchDispatchMode):
    """Sees the operators that give a Python value, or a shape that depends on values, whoever calls them."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if waits:
            self.note()
        return function(*args, **kwargs or {})


def reads_between_log_lines(count_of):
    """The number of reads in each step that has any. Two batches make a step, and `count_of` gets their targets."""

    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        media = {"h": Histogram(batch[0])}
        return Review(losses={"a": result.loss}, count=count_of(batch[1]), scalars=result.scalars, media=media)

    def note():
        reads[trainer.step] += 1

    model, reads = network(), Counter()
    objective = onward.Objective(review, torch.optim.SGD(model.parameters(), 0.1), clip=1, schedule=onward.Cosine())
    hooks = [onward.EMA(), onward.Prune(0.5, end="50 %"), onward.Anneal("model.3.p", onward.Linear())]
    options = {"until": "20 steps", "accumulate": 2, "log_every": 10, "compute": CPU}
    trainer = onward.Trainer(model, objective, list(DataLoader(Noisy(), 7)), hooks=hooks, **options)
    with CopiesToHost(note), ResultsForHost(note):
        trainer.fit(progress=False)
    return {step: number for step, number in reads.items() if step % 10}


@pytest.mark.parametrize("count_of", [lambda y: None, len, lambda y: {"a": len(y)}], ids=["none", "number", "dict"])
def test_the_step_never_reads_from_the_device(count_of):
    assert reads_between_log_lines(count_of) == {}


def test_a_count_that_is_a_tensor_costs_one_read_a_batch_and_no_more():
    assert reads_between_log_lines(lambda y: (y >= 0).sum()) == {step: 2 for step in range(20) if step % 10}


@pytest.fixture
def as_on_a_device(monkeypatch):
    for module in ("step.execution", "tasks.criteria", "tasks.base"):
        monkeypatch.setattr(f"onward.{module}.free_to_read", lambda tensor: False)


def padded_sequences(calls, **options):
    """The second of its batches is all padding."""
    torch.manual_seed(0)
    data = [(torch.randn(4, 6, 4), torch.randint(3, (4, 6))) for _ in range(4)]
    for (_, targets), length in zip(data, (6, 0, 2, 5), strict=True):
        targets[:, length:] = -100
    model = torch.nn.Linear(4, 3)
    model.weight.register_hook(lambda _: calls.append("backward"))
    objective = onward.Objective(onward.MultiClass(dim=-1), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    return onward.Trainer(model, objective, data, until="1 epoch", compute=CPU, **options)


def test_on_a_device_padding_costs_no_read_and_the_count_is_read_after_the_backward_pass(request):
    expected = (plain := padded_sequences([])).fit().history
    request.getfixturevalue("as_on_a_device")
    calls = []
    trainer = padded_sequences(calls)
    with ResultsForHost(lambda: trainer.step < 4 and calls.append("read")):
        (line,) = trainer.fit(progress=False).history
    assert calls[calls.index("backward") :] == ["backward", "read"] * 4
    assert line == pytest.approx(expected[0])
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-7)


def test_on_a_device_sequences_take_the_kernel_that_is_deterministic(as_on_a_device):
    with torch.profiler.profile() as profile:
        padded_sequences([]).fit(progress=False)
    names = {event.key for event in profile.key_averages()}
    assert "aten::nll_loss_forward" in names and "aten::nll_loss2d_forward" not in names
