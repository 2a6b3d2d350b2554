"""Measures BatchNorm statistics for weights that never ran in training."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import batchnorm

from onward.base.review import Context
from onward.base.seeding import reseed
from onward.compute.distributed.world import on_host
from onward.compute.weights import strip_compile_prefix, swapped
from onward.data.uneven import padded_batches
from onward.loop.handle import RunHandle
from onward.loop.trainer import Trainer, handle_of
from onward.step.forward import ForwardPass, eval_mode_with_reviews


class BatchNormRefresh:
    """Makes a pass over the training data, and averages BatchNorm's batch statistics, weighted by size.

    The batches are reviewed as in evaluation, so without mixup or dropout, but those layers normalise by each batch.
    """

    def __init__(self, run: RunHandle) -> None:
        self._seed = run.seed("refresh")
        self._readers = run.training_sets(self._seed)
        self._counts = True  # false for a batch that is borrowed from another process

    def statistics(self, trainer: Trainer, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """Gives the running means and variances that belong with `weights`. The model is left as it was."""
        run, model = handle_of(trainer), trainer.model
        names: dict[batchnorm._BatchNorm, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, batchnorm._BatchNorm) and module.training and module.track_running_stats:
                names.setdefault(module, []).append(strip_compile_prefix(name) and strip_compile_prefix(name) + ".")
        if not names:
            return {}
        sums: dict[int, list[Any]] = {}
        reviews = [objective.review for objective in trainer.objectives.values()]
        with swapped(model, weights), eval_mode_with_reviews(model, reviews), ExitStack() as stack:
            for number, layer in enumerate(names):
                layer.training = True
                stack.enter_context(layer.register_forward_pre_hook(partial(self._measure, sums, number)))
            self._review_all(run, [ForwardPass(model, review, run.runtime) for review in reviews])
        run.signals.interrupt()
        totals: dict[int, list[Any]] = {}
        for some in run.runtime.world.all_gather(on_host(sums)):
            for number, values in some.items():
                _add(totals, number, values)
        prefixes = list(names.values())
        return {
            f"{prefix}running_{what}": (total / size).to(weights[f"{prefix}running_{what}"])
            for number, (size, *both) in totals.items()
            for what, total in zip(("mean", "var"), both, strict=True)
            for prefix in prefixes[number]
        }

    def _review_all(self, run: RunHandle, passes: list[ForwardPass]) -> None:
        for reader in self._readers:
            with closing(reader.source), closing(reader.whole_pass()) as microbatches:
                for microbatch, self._counts in padded_batches(microbatches, run.runtime, run.signals.urgent):
                    for forward in passes:
                        reseed(self._seed + microbatch.index, run.runtime.generators)
                        context = Context(False, run.clock.step, run.clock.epoch, split=reader.name)
                        forward.run(microbatch, context)

    def _measure(self, sums: dict[int, list[Any]], number: int, layer: object, inputs: tuple[Tensor, ...]) -> None:
        if self._counts:
            values = inputs[0].to(torch.promote_types(inputs[0].dtype, torch.float32))
            size = values.numel() // values.shape[1]
            variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)])
            _add(sums, number, [size, size * mean, size * variance])


def _add(sums: dict[int, list[Any]], number: int, values: list[Any]) -> None:
    sums[number] = [old + new for old, new in zip(sums.get(number, [0, 0, 0]), values, strict=True)]
