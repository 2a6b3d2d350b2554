"""Takes the readings that prove a restart: of a training step, and of a batch at weights that stand still."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.clock import Clock
from onward.base.digest import digest
from onward.base.meters import PART, Meters, Row, read
from onward.base.nested import is_stateful, leaves
from onward.base.review import Context, Review, ReviewFunction
from onward.base.seeding import derive, has_drawn, preserved_randomness, reseed
from onward.compute.compute import Runtime
from onward.compute.dtensor import is_sharded, local
from onward.compute.tensors import exact_copy, is_dense
from onward.compute.weights import SavedBuffers
from onward.core.proof import RESTING, TRAINED
from onward.core.sketches import Moves, Sample, joined, norm, sample, sketch, sum_of_squares
from onward.data.feed import Feed, is_one_shot
from onward.data.reader import MicroBatch, Reader
from onward.data.source import Notices, parts_of
from onward.runs.records import Reading, Sketch
from onward.step.forward import ForwardPass, can_be_called_aside, eval_mode_with_reviews
from onward.step.train_step import TrainStep

_MOST_FROZEN_BYTES = 2**28  # beyond this they are taken for a pretrained base, which no review moves
_SILENT = Notices(lambda _: None, lambda _: None)  # the run's own readers say all that there is to say


class StepReader:
    """Collects the numbers of one step as it is taken: losses, gradients, rates, and how the weights move."""

    def __init__(self, microbatches: Sequence[MicroBatch], meters: Meters, runtime: Runtime, moves: Moves) -> None:
        self._batches = [_digest(microbatch.batch) for microbatch in microbatches]  # before a review can change them
        self._meters, self._first_row, self._runtime = meters, len(meters.pending), runtime
        self._losses: dict[str, list[Row]] = {}
        self._rates: dict[str, float] = {}
        self._gradients: dict[str, tuple[list[Tensor], list[Tensor]]] = {}  # the norms of whole ones, and of shards
        self._sketches: dict[str, Sketch] = {}
        self._copies, self._drew, self._moves = 1, False, moves

    def note(self, train_step: TrainStep, *, gradients: bool = True) -> None:
        """Reads an objective just before its update. Of an optimizer that passes more than once, the first counts."""
        prefix = train_step.prefix
        if prefix in self._losses:
            return
        if not self._losses:
            self._moves.end_stage("its passes do")
        rows = self._meters.pending[self._first_row :]
        self._losses[prefix] = [row for row in rows if row.name.partition(PART)[0] == f"{prefix}loss"]
        self._drew |= has_drawn()
        if gradients:
            present: list[Any] = [weight.grad for weight in train_step.parameters() if weight.grad is not None]
            shards = list(filter(is_sharded, present))
            self._copies = self._runtime.world.size // shards[0].device_mesh.size(-1) if shards else 1
            whole = [norm(gradient) for gradient in present if not is_sharded(gradient)]
            self._gradients[f"{prefix}gradient norm"] = whole, [norm(local(shard)) for shard in shards]
            self._rates |= {key: rate for state in train_step.optimizers for key, rate in state.rates.logged().items()}
            self._sketch_gradients(train_step)

    def _sketch_gradients(self, train_step: TrainStep) -> None:
        """Sketches the gradients of each group apart, which also shows a parameter that has moved to another."""
        for state in train_step.optimizers:
            for number, group in enumerate(state.optimizer.param_groups):
                gradients = {id(weight): weight.grad for weight in group["params"] if weight.grad is not None}
                sampled = sample(gradients, shards_only=not self._runtime.world.is_main)
                self._sketches[f"the gradients of group {number} of the {state.label}"] = sketch(sampled)

    def reading(self, train_steps: Sequence[TrainStep], *, updated: bool) -> Reading:
        """Joins what all processes have read, in a way that does not depend on how the batches were dealt out."""
        for train_step in train_steps:
            self.note(train_step, gradients=False)  # one that updates itself, or had nothing to learn from
        if updated:
            self._moves.end_stage("its update does")
        rows = [row for some in self._losses.values() for row in some]
        numbers = zip(rows, read(row.value for row in rows), read(row.count for row in rows), strict=True)
        losses = [(row.name, value * row.factor, count) for row, value, count in numbers]
        squares = {
            name: (sum_of_squares(whole), sum_of_squares(shards)) for name, (whole, shards) in self._gradients.items()
        }
        gathered = self._runtime.world.all_gather((self._batches, losses, squares, self._drew, self._sketches))
        batches, losses_by_rank, squares_by_rank, drew, sketches = zip(*gathered, strict=True)
        values = _mean_losses(loss for some in losses_by_rank for loss in some)
        for name, (whole, _) in squares_by_rank[0].items():
            values[name] = math.sqrt(whole + sum(theirs[name][1] for theirs in squares_by_rank) / self._copies)
        portable = not any(drew) and not self._runtime.compute.sync_batch_norm
        digests = sorted(batch for some in batches for batch in some)
        return self._with_moves(Reading(digests, _finite(values | self._rates), portable, joined(sketches)))

    def after_hooks(self, so_far: Reading, *, idle: bool) -> Reading:
        """Adds what `after_step` has done, which is nothing if there are no such hooks."""
        self._moves.end_stage("its hooks do", idle=idle)
        return self._with_moves(so_far)

    def _with_moves(self, reading: Reading) -> Reading:
        return replace(reading, moves=joined(self._runtime.world.all_gather(self._moves.sketches)))


def shows_a_move(sketches: Iterable[Sketch]) -> bool:
    return any(any(moved.projections) for moved in sketches)


def _mean_losses(losses: Iterable[tuple[str, float, float]]) -> dict[str, float]:
    """Gives each objective's loss. Terms with counts of their own are averaged apart, and then added."""
    by_name = defaultdict(list)
    for name, total, count in losses:
        by_name[name].append((total, count))
    means: defaultdict[str, float] = defaultdict(float)
    for name, pairs in by_name.items():
        totals, counts = zip(*pairs, strict=True)
        means[name.partition(PART)[0]] += sum(totals) / sum(counts)
    return dict(means)


@contextmanager
def put_back(modules: Sequence[nn.Module], restore_objects: Callable[[], None]) -> Iterator[None]:
    """Undoes what a review does beside giving a loss, such as moving a teacher or filling a queue."""
    buffers = [SavedBuffers(module) for module in modules]
    frozen = [weight.data for module in modules for weight in module.parameters() if _is_frozen(weight)]
    fits = sum(weight.nbytes for weight in frozen) <= _MOST_FROZEN_BYTES
    copies = [(weight, weight.to("cpu", copy=True)) for weight in frozen] if fits else []
    try:
        yield
    finally:
        for weight, copy in copies:
            weight.copy_(copy)
        for saved in buffers:
            saved.restore()
        restore_objects()


def _is_frozen(weight: nn.Parameter) -> bool:
    return (
        type(weight) is nn.Parameter
        and not (weight.requires_grad or weight.is_meta)
        and is_dense(weight)
        and weight.is_contiguous()
    )


def can_be_read_aside(feed: Feed) -> bool:
    """Tells whether a training set can give its first batch again without losing its place."""
    return not is_one_shot(feed.data) and not any(map(is_stateful, parts_of(feed.data)))


def read_at_rest(
    model: nn.Module,
    reviews: Sequence[ReviewFunction],
    split: str,
    feed: Feed,
    runtime: Runtime,
    seed: int,
    clock: Clock,
    trained: Sequence[Sequence[Tensor]] | None = None,
) -> Reading | None:
    """Reviews the first batch of a set as an evaluation would. Gives None if the reviews cannot do that.

    Every process reads that same batch, so the reading does not depend on how many there are.

    Args:
        trained: If given, the batch is reviewed as in training, and the gradients of these groups are read too.
    """
    chosen = list(filter(can_be_called_aside, reviews))
    reader = Reader(split, feed, derive(seed, "proof"), _SILENT, repeatable=True)
    with ExitStack() as undo:
        for review in filter(is_stateful, reviews):
            undo.callback(review.load_state_dict, exact_copy(review.state_dict()))  # type: ignore[attr-defined]
        undo.enter_context(preserved_randomness())
        if trained is None:
            undo.enter_context(eval_mode_with_reviews(model, reviews, flags_only=True))
        else:
            undo.enter_context(torch.set_grad_enabled(runtime.sharded is None))  # whose gradients only a step gathers
        if runtime.compute.compile:  # one pass is not worth a graph of its own
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(closing(reader.source))
        microbatch = None
        with suppress(Exception):  # the run itself tells of broken data
            microbatch = next(undo.enter_context(closing(reader.whole_pass()))) if chosen else None
        if not all(runtime.world.all_gather(microbatch is not None)) or microbatch is None:
            return None  # on all processes, since a sharded model needs each of them
        try:
            batch = _digest(microbatch.batch)
            reseed(derive(seed, "proof"))
            context = Context(trained is not None, clock.step, clock.epoch, split=split)
            results = [ForwardPass(model, review, runtime).run(microbatch, context) for review in chosen]
            values = _numbers_in(results)
            gradients = _gradients_of(_terms(results), trained or ())
        except Exception:  # a review need not work outside training
            return None
        if trained is not None:
            values.pop("output norm", None)  # an output may be added for a metric
            values |= {TRAINED: sum(map(len, trained)), RESTING: sum(not module.training for module in model.modules())}
        hooks = sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())
        return Reading([batch], _finite(values), not has_drawn(), gradients, module_hooks=hooks) if values else None


def _terms(reviews: Sequence[Review]) -> list[Any]:
    return [term for review in reviews for term in (review.loss, *(review.losses or {}).values()) if term is not None]


def _gradients_of(terms: Sequence[Any], groups: Sequence[Sequence[Tensor]]) -> dict[str, Sketch]:
    """Sketches each group's gradients, and leaves `grad` alone. Gives none under reentrant checkpointing."""
    trained = {id(weight): weight for group in groups for weight in group}
    sampled: Sample = {}

    def sample_and_drop(key: int, gradient: Tensor | None) -> Tensor | None:
        """Keeps only a sample, since a second set of whole gradients beside the last step's may not fit."""
        if gradient is None or gradient.layout is not torch.strided:
            return None
        sampled.update(sample({key: gradient}))
        return gradient.new_zeros(()).expand(gradient.shape)

    try:
        with ExitStack() as hooks:
            for key, weight in trained.items():
                hooks.enter_context(weight.register_hook(partial(sample_and_drop, key)))
            losses = [term for term in terms if term.requires_grad]
            torch.autograd.grad(losses, list(trained.values()), allow_unused=True)
    except (RuntimeError, AttributeError, ValueError):
        return {}
    return {
        f"the gradients of group {number}": sketch({key: sampled[key] for key in map(id, group) if key in sampled})
        for number, group in enumerate(groups)
    }


def _numbers_in(reviews: Sequence[Review]) -> dict[str, float]:
    terms = _terms(reviews)
    outputs = [leaf for review in reviews for leaf in leaves(review.output) if isinstance(leaf, Tensor)]
    values = {"loss": sum(float(torch.as_tensor(term).detach()) for term in terms)} if terms else {}
    norms = [norm(output) for output in outputs if is_dense(output) and output.is_floating_point()]
    return values | ({"output norm": math.sqrt(sum_of_squares(norms))} if norms else {})


def _digest(batch: Any) -> str:
    try:
        return digest(batch)
    except Exception:  # a batch may hold anything, and no run may fail for the sake of its proof
        return ""


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
