"""A forward pass that leaves no trace, for lazy modules to make their weights and for tuning to try a layout."""

from collections.abc import Sequence
from contextlib import closing

import torch
from torch import nn

from onward.base.review import Context, ReviewFunction
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime
from onward.data.reader import Reader
from onward.step.forward import ForwardPass, eval_mode_with_reviews


def dry_run(model: nn.Module, reviews: Sequence[ReviewFunction], training: Reader, runtime: Runtime, seed: int) -> None:
    """Calls each review on the first batch of the `training` set, whose position stays as it is."""
    reader = Reader(training.name, training.feed, seed, training.source.notices, repeatable=True)
    with (
        closing(reader.source),
        closing(reader.whole_pass()) as microbatches,
        eval_mode_with_reviews(model, reviews),
        torch.enable_grad(),
    ):
        microbatch = next(microbatches)
        reseed(derive(seed, "dry run"), runtime.generators)
        for review in reviews:
            ForwardPass(model, review, runtime).run(microbatch, Context(training=True, split=reader.name))
