"""Whether one sample's output depends on the others in its batch.

The model is called again as the review called it, in eval mode, with one sample replaced by another. So BatchNorm's
statistics, and whatever the review does across the batch, such as mixup or a contrastive loss, are no leak.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from onward.compute.weights import eval_mode
from onward.core.nested import batch_size, is_array, leaves
from onward.core.review import Context
from onward.core.seeding import reseed
from onward.data.reader import MicroBatch
from onward.loop.run import Run
from onward.tools.check.calls import Call, copied, watching
from onward.tools.check.report import Finding

_MOST_CALLS = 8  # of one review, which may call a cell for each frame


def _samples(run: Run, microbatch: MicroBatch) -> int:
    feed = next(reader.feed for reader in run.stream.readers if reader.name == run.stream.split)
    shape: Any = next((leaf.shape for leaf in leaves(microbatch.batch) if is_array(leaf) and leaf.ndim), ())
    time_first = feed.chunking is not None and feed.chunking.dim == 0
    if len(shape) > 1 and time_first:
        return int(shape[1])
    loader = feed.data
    if isinstance(loader, DataLoader) and loader.collate_fn is not default_collate and loader.batch_size in shape[1:2]:
        return int(shape[1])  # as pad_sequence gives it
    return batch_size(microbatch.batch)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _outputs(run: Run, call: Call, inputs: Any, size: int) -> list[Tensor]:
    reseed(0, run.runtime.generators)
    runtime = run.runtime
    with torch.autocast(runtime.device.type, runtime.dtype, enabled=runtime.dtype is not None):
        outputs = _tensors(call.module(*inputs[0], **inputs[1]))
    return [each.clone() for each in outputs if size in each.shape[:2] and each.is_floating_point() and each.numel()]


def _others_changed(before: list[Tensor], after: list[Tensor], size: int, sample: int | None) -> bool:
    for old, new in zip(before, after, strict=True):
        if old.shape != new.shape:
            continue
        change = (old - new).abs().nan_to_num(0, 0, 0)
        for axis, length in enumerate(old.shape):
            if length == size and sample is not None:
                change.select(axis, sample).zero_()
        if change.max() > max(1e-5, 4 * torch.finfo(old.dtype).eps) * old.abs().nan_to_num(0, 0, 0).max():
            return True
    return False


def _leaks(run: Run, call: Call, size: int) -> bool:
    tensors = _tensors(call.inputs)
    index = next((n for n, each in enumerate(tensors) if size in each.shape[:2] and each.dtype != torch.bool), None)
    if index is None:
        return False
    signal = tensors[index]
    may_be_time_first = signal.ndim > 2 or not signal.is_floating_point()
    axes = [axis for axis, length in enumerate(signal.shape[: 1 + may_be_time_first]) if length == size]

    def leaks_along(axis: int, sample: int, donor: int) -> bool:
        inputs = copied(call.inputs)
        _tensors(inputs)[index].select(axis, sample).copy_(signal.select(axis, donor))
        return _others_changed(usual, _outputs(run, call, inputs, size), size, sample)

    try:
        usual = _outputs(run, call, copied(call.inputs), size)
        if not axes or _others_changed(usual, _outputs(run, call, copied(call.inputs), size), size, None):
            return False  # a module that keeps state differs from call to call anyway
        return all(leaks_along(axis, 0, size - 1) or leaks_along(axis, size - 1, 0) for axis in axes)
    except Exception:  # the changed input does not fit its lengths or masks, which says nothing of a leak
        return False


def _calls(run: Run, microbatch: MicroBatch, *, inner: bool) -> list[Call]:
    calls: list[Call] = []
    for train_step in run.train_steps:
        reseed(0, run.runtime.generators)
        # A review that cannot do with eval mode has usually called the model by the time that it fails.
        with watching(run, inner=inner) as made, torch.enable_grad(), suppress(Exception):
            train_step.forward.run(microbatch, Context(training=True, split=run.stream.split))
        calls += made if inner else made[:_MOST_CALLS]
    return calls


def leaking_samples(run: Run, microbatch: MicroBatch) -> Iterator[Finding]:
    size = _samples(run, microbatch)
    if size < 2:
        return
    with eval_mode(run.model):
        calls = _calls(run, microbatch, inner=False)
        run.model.eval()  # whatever the review has set
        outer = next((call for call in calls if _leaks(run, call, size)), None)
        if outer is None:
            return
        within = [call for call in _calls(run, microbatch, inner=True) if call.path.startswith(outer.path + ".")]
        run.model.eval()
        culprit = next((call for call in within if _leaks(run, call, size)), outer)
    yield Finding(
        "leak",
        f"samples leak into one another in {culprit.path} ({type(culprit.module).__name__}): in eval mode, changing "
        f"one of a batch of {size} changes the output for others",
        "Look for a mean or softmax over dim 0, a view or reshape in place of a transpose, a missing batch_first=True, "
        "or a BatchNorm without running statistics.",
    )
