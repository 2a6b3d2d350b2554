"""Questions to put to a model: what a layer sees, and how fast it answers. Asking changes nothing."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.base.batch_size import batch_size
from onward.base.errors import UsageError, not_among, whole_number
from onward.base.nested import is_array, leaves, map_tensors
from onward.base.seeding import preserved_randomness, reseed
from onward.compute.compute import Compute, Runtime
from onward.compute.weights import by_plain_name, eval_mode
from onward.data.chunks import Chunking
from onward.data.move import move
from onward.runs.atomic import atomically, writing
from onward.runs.outputs import Output

Call = Callable[..., Any]


def _call(model: nn.Module, *arguments: Any) -> Any:
    return model(*arguments)


@contextmanager
def _probing(model: nn.Module, precision: str | None = None) -> Iterator[Runtime]:
    """Puts the model in eval mode and under a fixed seed, on the device where it is."""
    first = next(chain(model.parameters(), model.buffers()), torch.zeros(0))
    runtime = Runtime(Compute(first.device, precision), model)
    with preserved_randomness(runtime.generators), eval_mode(model):
        reseed(0, runtime.generators)
        yield runtime


def receptive_field(
    model: nn.Module,
    inputs: Tensor,
    layer: str | nn.Module = "",
    *,
    picture: str | os.PathLike[str] | None = None,
    channel_dim: int = 1,
    call: Call = _call,
    overwrite: bool = False,
) -> np.ndarray:
    """Returns a layer's effective receptive field: the mean absolute input gradient of the centre of its output.

    The method is that of Luo et al., 2016. The centre's channels are summed. The mean is over the samples, and over the
    input's channels unless the input has fewer axes than the layer's output, or just two, as a waveform has.

    Args:
        model: It is run in eval mode.
        inputs: A batch of typical inputs.
        layer: A submodule or its dotted name. By default the whole model.
        picture: A PNG file to draw the field in, from black for 0 to white for its peak.
        channel_dim: The axis of the channels: -1 for (batch, time, channels).
        call: `call(model, inputs)`, for a model that takes more than one argument.
        overwrite: Replace `picture`, although onward has not drawn it.

    Example:
        >>> field = onward.receptive_field(torch.nn.Conv1d(1, 1, 3, padding=1), torch.randn(2, 1, 7))
        >>> (field > 0).tolist()
        [False, False, True, True, True, False, False]
    """
    if picture is not None and Path(picture).suffix.lower() != ".png":
        raise UsageError(f"the picture is a PNG file, so its name must end in .png, unlike {Path(picture).name!r}")
    chosen = _find_layer(model, layer)
    inputs = torch.as_tensor(inputs) if isinstance(inputs, np.ndarray) else inputs
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.ndim < 2 or not len(inputs):
        raise UsageError(
            "a receptive field needs a batch of floating-point inputs as one tensor; "
            "for tokens, give their embeddings and a `call` that runs the model on them"
        )
    centres: list[tuple[Tensor, int]] = []

    def note_centre(module: nn.Module, arguments: Any, output: Any) -> None:
        values = next((leaf for leaf in leaves(output) if isinstance(leaf, Tensor)), None)
        if values is not None:  # summed at once, before an in-place activation can change it
            channels = values.movedim(channel_dim, 1) if values.ndim > 2 else values
            while channels.ndim > 2:
                channels = channels.select(-1, channels.shape[-1] // 2)
            centres.append((channels.sum(), values.ndim))

    with torch.inference_mode(False), _probing(model) as runtime, _differentiable(model):
        leaf = inputs.detach().to(runtime.device, copy=True).requires_grad_()
        with chosen.register_forward_hook(note_centre):
            call(model, leaf.clone())
        if not centres:
            raise UsageError(f"the layer {layer!r} was not called, or gave no tensor; choose another")
        centre, rank = centres[-1]
        gradient = torch.autograd.grad(centre, leaf, allow_unused=True)[0] if centre.requires_grad else None
    if gradient is None:
        raise UsageError(f"no gradient leads from the layer {layer!r} to the inputs; is something detached on the way?")
    has_channels = inputs.ndim >= max(rank, 3)
    field = gradient.cpu().double().abs().mean((0, channel_dim) if has_channels else 0).numpy()
    if picture is not None:
        with Output(picture, overwrite=overwrite, beside_records=True).staged() as partial:
            draw(field, partial)
    return field


def _find_layer(model: nn.Module, layer: str | nn.Module) -> nn.Module:
    if isinstance(layer, nn.Module):
        return layer
    named: dict[str, nn.Module] = by_plain_name(model.named_modules(remove_duplicate=False))
    if layer not in named:
        raise not_among("layer", layer, "the model's modules", filter(None, named))
    return named[layer]


@contextmanager
def _differentiable(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # compiled code does not see a new hook
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False  # its recurrent layers have no backward pass in eval mode
        yield


def pixels_of(field: np.ndarray) -> np.ndarray:
    """Turns a field into grey values. A volume is seen along its first axis, and a line is drawn as a band."""
    flat = np.nan_to_num(field.reshape(-1, *field.shape[-2:]).max(0) if field.ndim > 1 else np.tile(field, (16, 1)))
    return np.asarray(np.round(255 * (flat / (flat.max() or 1))), dtype=np.uint8)


def draw(field: np.ndarray, path: Path) -> None:
    from PIL.Image import fromarray

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as partial:
            fromarray(pixels_of(field)).save(partial, "PNG")


@dataclass(frozen=True)
class Timing:
    """`latency` returns these measurements.

    Attributes:
        median_ms: The median time of one call of the model, until its device is done.
        p95_ms: 95 % of the calls took no longer.
        frames_per_second: Rows of the batch, over the mean time of a call.
    """

    median_ms: float
    p95_ms: float
    frames_per_second: float


def latency(
    model: nn.Module,
    inputs: Any,
    *,
    streaming: bool = False,
    time_dim: int = 1,
    warmup: int = 10,
    repeats: int = 100,
    precision: str | None = None,
    call: Call = _call,
) -> Timing:
    """Measures the latency of inference on the model's own device, and returns a `Timing`.

    The inputs are moved there first, outside the timing.

    Args:
        model: It is run in eval mode, without gradients.
        inputs: One batch of inputs, which the model gets as one argument.
        streaming: Feeds one frame at a time, as `outputs, state = model(frame, state)`. The state is None at the
            start of the sequence, which is repeated as often as needed.
        time_dim: The axis that frames are cut from. A frame keeps it, with length 1.
        warmup: Calls that are not timed.
        repeats: Calls that are.
        precision: "bf16" or "fp16", as in `Compute`.
        call: `call(model, inputs)`, or `call(model, frame, state)`, for a model that is called in another way.

    Example:
        >>> timing = onward.latency(model, torch.randn(1, 4), repeats=20)
        >>> timing.median_ms <= timing.p95_ms
        True
    """
    calls = whole_number("warmup", warmup, least=0) + whole_number("repeats", repeats)
    if streaming and not any(is_array(leaf) and leaf.ndim > abs(time_dim) for leaf in leaves(inputs)):
        raise UsageError(f"streaming cuts frames along time_dim={time_dim}, but no input has that axis beside another")
    seconds, frames = [], []
    with _probing(model, precision) as runtime, ExitStack() as stack:
        if runtime.dtype is not None:
            stack.enter_context(torch.autocast(runtime.device.type, runtime.dtype))
        inputs = move(inputs, runtime.device)
        devices = {runtime.device, *(weight.device for weight in model.parameters())} - {torch.device("cpu")}
        state = None
        for given, rows, fresh in islice(_feed(inputs, time_dim if streaming else None), calls):
            frames.append(rows)
            given = map_tensors(torch.clone, given)  # a model may change its input in place
            arguments = (given, None if fresh else state) if streaming else (given,)
            began = _when_done(devices)
            result = call(model, *arguments)
            seconds.append(_when_done(devices) - began)
            if streaming and not (isinstance(result, tuple | list) and len(result) == 2):
                raise UsageError("a streaming model must return (outputs, state); give a `call` that does")
            state = result[1] if streaming else None
            del result
    timed = np.array(seconds[warmup:])
    median, high = 1000 * np.percentile(timed, [50, 95])
    return Timing(float(median), float(high), float(sum(frames[warmup:]) / timed.sum()))


def _feed(inputs: Any, time_dim: int | None) -> Iterator[tuple[Any, float, bool]]:
    """Yields without end what to give the model, its number of rows, and whether it starts the sequence."""
    while True:
        if time_dim is None:
            yield inputs, batch_size(inputs), True
        else:
            for number, (frame, rows, *_) in enumerate(Chunking(1, time_dim, False, None).split(inputs)):
                yield frame, rows, number == 0


def _when_done(devices: set[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    return perf_counter()
