"""Gives a new run its first weights: those of another, or those that lazy modules make from a batch."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from onward.compute.weights import load_into
from onward.core.errors import UsageError
from onward.core.review import Context
from onward.core.seeding import derive, reseed
from onward.data.reader import Reader
from onward.loop.loop import Run
from onward.step.forward import ForwardPass, eval_mode_with_reviews
from onward.store.weights import best_or_last, find_checkpoint, load_weights, weights_in

Start = Mapping[str, Any] | str | os.PathLike[str]


def warm_start(run: Run, start: Start) -> dict[str, Any]:
    """Loads the weights, and gives the states of the averages that come with them."""
    if isinstance(start, Mapping):
        load_into(run.model, start, "start_from")
        return {}
    if not isinstance(start, str | os.PathLike):
        raise UsageError(f"start_from must be a state dict or a path, not of type {type(start).__name__}")
    if Path(start).is_file():
        load_into(run.model, load_weights(start), str(start))
        return {}
    is_run = not (Path(start) / "manifest.json").exists()
    saved = find_checkpoint(start, best_or_last(start) if is_run else "last")
    load_into(run.model, weights_in(saved, False, scored=is_run, place=run.state.staging), str(start))
    run.logger.inform(f"starting from the weights of step {saved.step} of {start}")
    names = {hook.name for hook in run.hooks.averages}
    return {name: state for name, state in run.state.read(saved, "hooks").items() if name in names}


def materialise(run: Run) -> None:
    """Lazy modules need to see a batch before their weights can be saved."""
    if any(map(is_lazy, [*run.model.parameters(), *run.model.buffers()])):
        dry_run(run)


def dry_run(run: Run) -> None:
    """Reviews one training batch with every objective, and leaves no trace."""
    own = run.stream.readers[0]
    reader = Reader(own.name, own.feed, run.seed, run.notices, repeatable=True)
    eval_mode = eval_mode_with_reviews(run.model, [each.objective.review for each in run.learners])
    with closing(reader.source), closing(reader.whole_pass()) as microbatches, eval_mode, torch.enable_grad():
        microbatch = next(microbatches)
        reseed(derive(run.seed, "dry run"), run.runtime.generators)
        for learner in run.learners:
            reviewer = ForwardPass(run.model, learner.objective.review, run.runtime)
            reviewer.call(reviewer.fetch(microbatch), microbatch, Context(training=True, split=own.name))
