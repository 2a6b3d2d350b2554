"""What a model is called with: real examples, without what it never reads, and the sizes that may vary."""

from collections import defaultdict
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.clock import Clock
from onward.base.nested import map_tensors, tensors_in
from onward.base.review import Context
from onward.base.seeding import reseed
from onward.compute.compute import Runtime
from onward.data.feed import named_feeds
from onward.data.reader import MicroBatch, Reader
from onward.data.source import QUIET
from onward.loop.experiment import plan_for
from onward.loop.trainer import Trainer
from onward.step.forward import ForwardPass
from onward.tools.export.result import Shape

Call = tuple[tuple[Any, ...], dict[str, Any]]
Size = list[tuple[int, int]]  # the places that share it: the number of a call's tensor, and one of its axes

BATCHES = 3


def real_calls(trainer: Trainer, module: nn.Module, runtime: Runtime, clock: Clock, seed: int) -> list[Call]:
    """Records what the review passes to the module on the first batches, in evaluation."""
    calls: list[Call] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True).contiguous(), (args, kwargs)))

    data = trainer.data if trainer.test is None else trainer.test
    plan = trainer.validations[0] if trainer.validations else plan_for(trainer, data)
    reviews = [objective.review for objective in trainer.objectives.values()] if plan.review is None else [plan.review]
    passes = [ForwardPass(trainer.model, review, runtime) for review in reviews]
    name, feed = next(iter(named_feeds(plan.data, "val").items()))
    reader = Reader(name, feed, seed, QUIET, repeatable=True)

    def review(microbatch: MicroBatch, *, snapshot: bool) -> None:
        reseed(seed + microbatch.index, runtime.generators)
        for forward in passes:
            context = Context(False, clock.step, clock.epoch, snapshot=snapshot, split=name)
            forward.run(microbatch, context)

    with closing(reader.source), closing(reader.whole_pass()) as whole:
        microbatches = list(islice(whole, BATCHES))
    # Unwatched: a review may prepare itself there, or call the model for its media.
    review(microbatches[0], snapshot=True)
    with module.register_forward_pre_hook(note, with_kwargs=True, prepend=True):
        for microbatch in microbatches:
            review(microbatch, snapshot=False)
    return calls


def outputs_of(module: nn.Module, call: Call) -> Any:
    args, kwargs = map_tensors(torch.clone, call)  # a model may work in place on its input
    return module(*args, **kwargs)


def _tried(module: nn.Module, call: Call) -> list[Tensor] | None:
    """Gives the outputs of a call, or None if the model does not take it."""
    try:
        return tensors_in(outputs_of(module, call))
    except Exception:
        return None


def without_unread(module: nn.Module, calls: list[Call]) -> list[Call]:
    """Drops the entries of a batch that the model does not read, so that the file asks for no labels or names."""

    def edited(call: Call, key: Any, stand_in: dict[Any, Any]) -> Call:
        def edit(value: Any) -> Any:
            holds = type(value) is dict and key in value
            return {name: item for name, item in value.items() if name != key} | stand_in if holds else value

        return tuple(map(edit, call[0])), {name: edit(value) for name, value in call[1].items()}

    def same(call: Call, expected: list[Tensor]) -> bool:
        found = _tried(module, call)
        return found is not None and len(found) == len(expected) and all(map(torch.equal, found, expected))

    args, kwargs = calls[0]
    for key in [key for value in (*args, *kwargs.values()) if type(value) is dict for key in value]:
        # An optional mask may change nothing on these batches, but a model that reads it fails on a bare object.
        if all(
            same(edited(call, key, stand_in), expected)
            for call in calls
            for expected in [tensors_in(outputs_of(module, call))]
            for stand_in in ({}, {key: object()})
        ):
            calls = [edited(call, key, {}) for call in calls]
    return calls


def resized(call: Call, size: Size, length: int) -> Call:
    """Cuts the call to that length, or fills it with repeats."""
    tensors = tensors_in(call)
    for number, axis in size:
        tensors[number] = tensors[number].index_select(axis, torch.arange(length) % tensors[number].shape[axis])
    return map_tensors(lambda _: tensors.pop(0), call)  # type: ignore[no-any-return]


def length_of(call: Call, size: Size) -> int:
    return tensors_in(call)[size[0][0]].shape[size[0][1]]


def variations(module: nn.Module, call: Call, size: Size, *, is_batch: bool) -> list[Call]:
    """Gives the call at a shorter and at a longer length, if the model takes them."""
    own = length_of(call, size)
    lengths = {1 if is_batch else max(own // 2, 2), own + own // 2 + 3} - {own}
    others = [resized(call, size, length) for length in lengths]
    return [other for other in others if _tried(module, other) is not None]


def sizes_of(module: nn.Module, call: Call) -> list[Size]:
    """Finds the batch size, and each other size that the model takes at another length, such as a sequence's."""
    places: defaultdict[int, Size] = defaultdict(list)
    for number, tensor in enumerate(tensors_in(call)):
        for axis, length in enumerate(tensor.shape):
            places[length].append((number, axis))
    if not places:
        return []
    alike = next(iter(places.values()))
    first = list(dict(reversed(alike)).items())  # of each tensor's axes that are as long as the batch
    last = list((dict(alike) | dict(alike[:1])).items())  # as in the state of an RNN with as many layers as samples
    batch = next((size for size in (first, last) if variations(module, call, size, is_batch=True)), first)
    others = [[place for place in size if place not in batch] for length, size in places.items() if length > 1]
    return [batch, *(size for size in others if size and variations(module, call, size, is_batch=False))]


def form(call: Call, free: list[Size]) -> str:
    """Describes all that must agree between the calls of one exported file."""
    shapes = iter(shapes_of(call, free))
    return repr(map_tensors(lambda tensor: (next(shapes), tensor.dtype), call))


def shapes_of(call: Call, free: list[Size]) -> tuple[Shape, ...]:
    places = {place for size in free for place in size}
    return tuple(
        tuple(None if (number, axis) in places else length for axis, length in enumerate(tensor.shape))
        for number, tensor in enumerate(tensors_in(call))
    )
