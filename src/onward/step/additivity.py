"""Tries whether the parts of a batch give the loss of the whole, as splitting and accumulation assume."""

import math
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm

from onward.base.batch_size import batch_size
from onward.base.meters import Meters, Row
from onward.base.nested import leaves
from onward.base.review import Context
from onward.base.seeding import preserved_randomness, reseed
from onward.compute.master_weights import has_narrow_weights
from onward.compute.weights import SavedBuffers
from onward.data.microbatch import is_out_of_memory, split_batch, with_samples
from onward.data.reader import MicroBatch
from onward.objects.baseline import Scope, remember
from onward.objects.user_code import UserCode
from onward.objects.watched import Root
from onward.step.forward import ForwardPass, eval_mode_with_reviews
from onward.step.losses import LossReader

_NOISE = 1 / 3  # of a loss that draws random numbers in any mode; a sum in place of a mean is off by a half


def parts_add_up(forward: ForwardPass, microbatch: MicroBatch, context: Context) -> bool | None:
    """Tells whether the micro-batch's halves, weighted by their counts, give what it gives whole. It leaves no trace.

    None means that this batch cannot tell. In training the losses are compared, and in evaluation every mean.
    """
    half = batch_size(microbatch.batch) // 2
    if not half or len(split_batch(microbatch, half)) < 2:
        return None
    if context.training and any(map(_uses_batch_statistics, forward.model.modules())):
        return False
    first, second = list(range(half)), list(range(half, 2 * half))
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        if forward.runtime.compute.compile:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        trial = _Trial(forward, microbatch, context)
        if not (whole := trial.means(first + second)):
            return None
        if trial.agree(whole, trial.means(first, second)):
            return True
        # Dropout and noise fall otherwise on a half. They fall alike on batches of one shape, so exchange halves.
        if not trial.agree(trial.means(first + second, second + first), trial.means(first + first, second + second)):
            return False
        with eval_mode_with_reviews(forward.model, [forward.review], flags_only=True):  # does the size matter?
            doubled = trial.means(first + first)
            is_steady = trial.agree(doubled, trial.means(first + first, seed=1))
            return trial.agree(doubled, trial.means(first), None if is_steady else _NOISE)


def _uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, batchnorm._BatchNorm) and module.training


class _Trial:
    """Reviews choices of a micro-batch's samples, each time from the same state and with the same random numbers."""

    def __init__(self, forward: ForwardPass, microbatch: MicroBatch, context: Context) -> None:
        model, review, runtime = forward.model, forward.review, forward.runtime
        self._forward = ForwardPass(model, review, runtime)
        self._microbatch, self._context = microbatch, replace(context, snapshot=False)
        self._buffers = [SavedBuffers(module) for module in (model, review) if isinstance(module, nn.Module)]
        scope = Scope(model, UserCode([review]), [("review", review)])
        self._restore_objects = remember(scope, [Root.MODEL, Root.SCORING])
        is_coarse = runtime.dtype is not None or has_narrow_weights(model)
        self._rounding = 1e-2 if is_coarse else 1e-4 if runtime.device.type == "cpu" else 2e-3  # TF32

    def agree(self, ours: Mapping[str, float], theirs: Mapping[str, float], tolerance: float | None = None) -> bool:
        return ours.keys() == theirs.keys() and all(
            math.isclose(value, theirs[name], rel_tol=tolerance or self._rounding, abs_tol=1e-6)
            or (math.isnan(value) and math.isnan(theirs[name]))
            for name, value in ours.items()
        )

    def means(self, *batches: list[int], seed: int = 0) -> dict[str, float]:
        """Gives the means over batches of these samples. It keeps no activations, unless the review needs gradients."""
        try:
            with torch.no_grad():
                return self._means(batches, seed)
        except RuntimeError as error:
            if is_out_of_memory(error) or not self._context.training:
                raise
        with torch.enable_grad():
            return self._means(batches, seed)

    def _means(self, batches: tuple[list[int], ...], seed: int) -> dict[str, float]:
        meters = Meters()
        try:
            for samples in batches:
                reseed(seed, self._forward.runtime.generators)
                meters.pending += self._rows(with_samples(self._microbatch, samples))
                meters.drain()
        finally:
            for buffers in self._buffers:
                buffers.restore()
            self._restore_objects()
        return meters.means()

    def _rows(self, microbatch: MicroBatch) -> list[Row]:
        review = self._forward.run(microbatch, replace(self._context))
        if (losses := LossReader(self._forward).read(review, microbatch, None)) is None:
            return []
        if self._context.training:
            return [row for row in losses.means if row.name.startswith("loss")]
        outputs = () if losses.terms else leaves(review.output)  # which are then all that shows the model's work
        return losses.means + [row for output in outputs if (row := _checksum(output))]


def _checksum(output: object) -> Row | None:
    """Gives a mean that follows an output's values. It is not linear, or it would hide a normalisation."""
    if isinstance(output, str):
        return Row("text", zlib.crc32(output.encode(errors="replace")), 1, 1)
    if not isinstance(output, Tensor | np.ndarray | Real):
        return None
    values = torch.as_tensor(output).detach().float()
    return Row("output", (values + 1).asinh().abs().sum(), 1, values.numel())
