"""Finds out whether one sample's output depends on the others in its batch.

The model is called again as the review called it, in eval mode, with one sample replaced by another. So BatchNorm's
statistics, and whatever the review does across the batch, such as mixup or a contrastive loss, are no leak.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence
from torch.utils.data import DataLoader, default_collate

from onward.base.batch_size import batch_size, size_of
from onward.base.nested import children, is_array, leaves
from onward.base.review import Context
from onward.base.seeding import reseed
from onward.compute.weights import eval_mode
from onward.data.reader import MicroBatch
from onward.loop.training import Training
from onward.tools.check.calls import Call, copied, watching
from onward.tools.check.report import Finding

_MOST_CALLS = 8  # of one review, which may call a cell for each frame


@dataclass(frozen=True)
class Samples:
    """The samples of one batch. Those of unequal length come as a PackedSequence, a nested tensor or a list.

    Attributes:
        count: How many there are.
        listed: The batch has them in a list. Otherwise a list holds fields, even if its length is `count`.
    """

    count: int
    listed: bool = False

    def parts(self, tree: Any) -> Iterator[Any]:
        """Yields the dense tensors in a tree, and as one part each whatever holds samples of unequal length."""
        if self.are_in(tree) or (isinstance(tree, Tensor) and tree.layout == torch.strided and not tree.is_nested):
            yield tree
        elif not isinstance(tree, Tensor | PackedSequence):
            for item in (children(tree) or {}).values():
                yield from self.parts(item)

    def are_in(self, part: Any) -> bool:
        if isinstance(part, PackedSequence):
            return int(part.batch_sizes[0]) == self.count
        if isinstance(part, Tensor):
            return part.is_nested and part.size(0) == self.count
        if not (self.listed and isinstance(part, list | tuple) and len(part) == self.count):
            return False
        dense = all(isinstance(item, Tensor) and item.layout == torch.strided and item.ndim for item in part)
        return dense and len({(item.ndim, item.dtype) for item in part}) == 1


def _unequal_samples(batch: Any) -> Samples | None:
    """Finds samples of unequal length. Returns None if the batch's first arrays have an axis over the samples."""
    if (size := size_of(batch)).by_list:
        return Samples(size.count, listed=True)
    first = next(_arrays(batch), None)
    if isinstance(first, PackedSequence):
        return Samples(int(first.batch_sizes[0]))
    return Samples(first.size(0)) if isinstance(first, Tensor) and first.is_nested else None


def _arrays(tree: Any) -> Iterator[Any]:
    if isinstance(tree, PackedSequence) or (is_array(tree) and tree.ndim):
        yield tree
    else:
        for item in (children(tree) or {}).values():
            yield from _arrays(item)


def _each_sample(part: Any) -> list[Tensor]:
    """Lists the samples of a part that `Samples.are_in`, in the order of the batch."""
    if isinstance(part, PackedSequence):
        return unpack_sequence(part)
    return list(part.unbind() if isinstance(part, Tensor) else part)


def _replace_sample(part: Any, sample: int, donor: int) -> None:
    """Gives one sample the values of another, in place. They are repeated or cut, so that all lengths stay."""
    samples = _each_sample(part)
    shape, source = samples[sample].shape, samples[donor].flatten()
    values = source[torch.arange(shape.numel()) % len(source)].view(shape)
    if isinstance(part, PackedSequence):  # whose samples are copies
        rows = unpack_sequence(part._replace(data=torch.arange(len(part.data), device=part.data.device)))
        part.data[rows[sample]] = values
    else:
        samples[sample].copy_(values)


def _samples(training: Training, microbatch: MicroBatch) -> Samples:
    if (unequal := _unequal_samples(microbatch.batch)) is not None:
        return unequal
    feed = next(reader.feed for reader in training.stream.readers if reader.name == training.stream.split)
    shape: Any = next((leaf.shape for leaf in leaves(microbatch.batch) if is_array(leaf) and leaf.ndim), ())
    time_first = feed.chunking is not None and feed.chunking.dim == 0
    if len(shape) > 1 and time_first:
        return Samples(int(shape[1]))
    loader = feed.data
    if isinstance(loader, DataLoader) and loader.collate_fn is not default_collate and loader.batch_size in shape[1:2]:
        return Samples(int(shape[1]))  # as pad_sequence gives it
    return Samples(batch_size(microbatch.batch))


def _outputs(training: Training, call: Call, inputs: Any, samples: Samples) -> list[Tensor | list[Tensor]]:
    """Returns the floats that have an axis over the samples; those of unequal length as a list of samples."""
    reseed(0, training.runtime.generators)
    runtime = training.runtime
    with torch.autocast(runtime.device.type, runtime.dtype, enabled=runtime.dtype is not None):
        output = call.module(*inputs[0], **inputs[1])
    parts = [_each_sample(part) if samples.are_in(part) else part for part in samples.parts(output)]
    return [
        copied(part)
        for part in parts
        if (isinstance(part, list) or samples.count in part.shape[:2])
        and all(leaf.is_floating_point() and leaf.numel() for leaf in leaves(part))
    ]


def _differs(old: Tensor, new: Tensor, size: int, sample: int | None) -> bool:
    """Tells whether two outputs differ apart from `sample`, along any axis of the length `size`."""
    if old.shape != new.shape:
        return False
    change = (old - new).abs().nan_to_num(0, 0, 0)
    for axis, length in enumerate(old.shape):
        if length == size and sample is not None:
            change.select(axis, sample).zero_()
    return bool(change.max() > max(1e-5, 4 * torch.finfo(old.dtype).eps) * old.abs().nan_to_num(0, 0, 0).max())


def _others_changed(before: list[Any], after: list[Any], size: int, sample: int | None) -> bool:
    for old, new in zip(before, after, strict=True):
        if isinstance(old, list):
            if any(_differs(old[other], new[other], size, None) for other in range(size) if other != sample):
                return True
        elif _differs(old, new, size, sample):
            return True
    return False


def _signal(inputs: Any, samples: Samples) -> Any:
    """Returns the first input that runs over the samples and is no mask."""
    for part in samples.parts(inputs):
        if samples.are_in(part) or (samples.count in part.shape[:2] and part.dtype != torch.bool):
            return part
    return None


def _leaks(training: Training, call: Call, samples: Samples) -> bool:
    signal, size = _signal(call.inputs, samples), samples.count
    if signal is None:
        return False
    axes: list[int | None] = [None]  # samples of unequal length lie along none
    if not samples.are_in(signal):
        may_be_time_first = signal.ndim > 2 or not signal.is_floating_point()
        axes = [axis for axis, length in enumerate(signal.shape[: 1 + may_be_time_first]) if length == size]

    def leaks_along(axis: int | None, sample: int, donor: int) -> bool:
        inputs = copied(call.inputs)
        if axis is None:
            _replace_sample(_signal(inputs, samples), sample, donor)
        else:
            _signal(inputs, samples).select(axis, sample).copy_(signal.select(axis, donor))
        return _others_changed(usual, _outputs(training, call, inputs, samples), size, sample)

    try:
        usual = _outputs(training, call, copied(call.inputs), samples)
        if not axes or _others_changed(usual, _outputs(training, call, copied(call.inputs), samples), size, None):
            return False  # a module that keeps state differs from call to call anyway
        return all(leaks_along(axis, 0, size - 1) or leaks_along(axis, size - 1, 0) for axis in axes)
    except Exception:  # the changed input does not fit its lengths or masks, which says nothing of a leak
        return False


def _on_whole_batches(calls: list[Call], samples: Samples) -> list[Call]:
    """Drops the calls that take listed samples one by one: a clip may by chance be as long as the list."""
    if not samples.listed:
        return calls
    counts = Counter(call.path for call in calls)
    return [call for call in calls if counts[call.path] < min(samples.count, _MOST_CALLS)]


def _calls(training: Training, microbatch: MicroBatch, *, inner: bool) -> list[Call]:
    calls: list[Call] = []
    for train_step in training.train_steps:
        reseed(0, training.runtime.generators)
        # A review that cannot do with eval mode has usually called the model by the time that it fails.
        with watching(training, inner=inner) as made, torch.enable_grad(), suppress(Exception):
            train_step.forward.run(microbatch, Context(training=True, split=training.stream.split))
        calls += made if inner else made[:_MOST_CALLS]
    return calls


def leaking_samples(training: Training, microbatch: MicroBatch) -> Iterator[Finding]:
    samples = _samples(training, microbatch)
    if samples.count < 2:
        return
    with eval_mode(training.model):
        calls = _on_whole_batches(_calls(training, microbatch, inner=False), samples)
        training.model.eval()  # whatever the review has set
        outer = next((call for call in calls if _leaks(training, call, samples)), None)
        if outer is None:
            return
        within = [call for call in _calls(training, microbatch, inner=True) if call.path.startswith(outer.path + ".")]
        training.model.eval()
        culprit = next((call for call in _on_whole_batches(within, samples) if _leaks(training, call, samples)), outer)
    yield Finding(
        "leak",
        f"samples leak into one another in {culprit.path} ({type(culprit.module).__name__}): in eval mode, changing "
        f"one of a batch of {samples.count} changes the output for others",
        "Look for a mean or softmax over dim 0, a view or reshape in place of a transpose, a missing batch_first=True, "
        "or a BatchNorm without running statistics.",
    )
