"""Scores a model on whole sets, and leaves no trace on it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import length_hint
from typing import Any

from torch import nn

from onward.base.batch_size import SizeWatch
from onward.base.clock import Clock
from onward.base.errors import UsageError
from onward.base.meters import MOST_PENDING
from onward.base.review import Context, Review
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime
from onward.compute.distributed.gpus import Parcel
from onward.compute.signals import Signals
from onward.data.feed import Feed, named_feeds
from onward.data.ordered import keeping_last
from onward.data.reader import MicroBatch, Reader
from onward.data.source import Notices
from onward.data.uneven import padded_batches
from onward.data.unreadable import LeftOut
from onward.evaluation.validate import Validate
from onward.metrics.outputs import any_alike, sample_shapes
from onward.metrics.scorer import Scorer
from onward.metrics.window import Scores, Window, split_media
from onward.step.forward import ForwardPass, eval_mode_with_reviews
from onward.step.losses import LossReader
from onward.step.memory import MemoryLimit
from onward.step.objective import Objective, optimizers_of

Watcher = Callable[[Any, Review, str], None]

_FULL = "to score only the full batches, give onward.limited(loader, len(loader))"
_MOST_REHEARSED = 16  # batches


def _whole(feed: Feed, name: str) -> Feed:
    """Gives the feed without `drop_last`. A state that is carried from batch to batch fits no shorter batch."""
    whole = replace(feed, data=keeping_last(feed.data, name))
    if feed.chunking and feed.chunking.contiguous and whole.data is not feed.data:
        if feed.limit is None and length_hint(whole.data, -1) != length_hint(feed.data):
            raise UsageError(f"the {name} loader has drop_last=True, so its last samples would not be scored; {_FULL}")
        return feed
    return whole


class Evaluator:
    """The sets of one `Validate`. Each pass has the same randomness, so equal weights get equal scores.

    Attributes:
        left_out: Is given a split and each sample that `tolerant` has left out of its score. By default it warns.
    """

    def __init__(
        self,
        validate: Validate,
        single: str,
        model: nn.Module,
        objectives: Mapping[str, Objective],
        runtime: Runtime,
        seed: int,
        notices: Notices,
    ) -> None:
        self.validate, self._model, self.runtime = validate, model, runtime
        self._seed = derive(seed, "evaluate")
        self._source: int | None = None  # the number of the review whose outputs the metrics get
        self.evidence: dict[str, Any] = {}
        self.left_out: Callable[[str, LeftOut], None] = lambda split, sample: notices.warn(
            f"{sample} of the {split} data is left out: {sample.error}"
        )
        self._given = named_feeds(validate.data, single)
        self.readers = {
            name: Reader(name, _whole(feed, name), self._seed, notices, repeatable=True, world=runtime.world)
            for name, feed in self._given.items()
        }
        if validate.review is not None:
            self._passes = [ForwardPass(model, validate.review, runtime)]
            self._losses = [LossReader(self._passes[0])]
        else:
            self._passes = [ForwardPass(model, objective.review, runtime) for objective in objectives.values()]
            self._losses = [
                LossReader(forward, objective.weights, name + "/" if name else "")
                for forward, (name, objective) in zip(self._passes, objectives.items(), strict=True)
            ]
        self._limits = [MemoryLimit(forward, adapts=not runtime.sharded) for forward in self._passes]
        self.reviews = [forward.review for forward in self._passes]
        runtime.bring(self.reviews, optimizers_of(objectives))

    @contextmanager
    def _eval_mode(self, *, trial: bool = False) -> Iterator[None]:
        """Surrounds a pass. An adapter's review may do so too, to clean up after one that is cut short."""
        around = getattr(getattr(self.validate.review, "__self__", None), "_around_pass", nullcontext)
        with eval_mode_with_reviews(self._model, self.reviews), around(trial):
            yield

    def _review(
        self, name: str, context: Context, window: Window, watch: Watcher | None, cut: Callable[[], bool]
    ) -> Generator[tuple[int, Any], None, None]:
        """Reviews this process's share of the set. Gives the number and output of each micro-batch that counts."""
        for reader in self._losses:
            reader.sizes = SizeWatch(self.readers[name].stated_sizes(), scores=True)
        with closing(self.readers[name].whole_pass()) as microbatches:
            for microbatch, own in padded_batches(microbatches, self.runtime, cut):
                for number, reader in enumerate(self._losses):
                    forward = partial(self._forward, number, replace(context, snapshot=window.fresh))
                    for part, (batch, review) in self._limits[number].each(microbatch, context, forward):
                        losses = reader.read(review, part, None) if own else None
                        if losses is not None:
                            losses.add_to(window)
                            if watch is not None:
                                watch(batch, review, context.split)
                            self._check_one_source(number, review)
                            yield microbatch.index, review.output
                        del batch, review, losses  # or they would be alive during the next forward pass
                window.fresh = False
                if len(window.meters.pending) > MOST_PENDING:
                    window.drain()

    def _forward(self, number: int, context: Context, microbatch: MicroBatch) -> tuple[Any, Review]:
        forward = self._passes[number]
        reseed(self._seed + microbatch.index * len(self._passes) + number, self.runtime.generators)
        self.evidence = {"batch": microbatch.batch}
        batch = forward.to_device(microbatch)
        review = forward.call(batch, microbatch, replace(context))
        self.evidence = {}
        return batch, review

    def _check_one_source(self, number: int, review: Review) -> None:
        if review.output is None or not self.validate.metrics:
            return
        if self._source not in (None, number):
            raise UsageError(
                "several objectives give an output, so the metrics would count each sample twice; "
                "let one give it, or pass Validate(review=...)"
            )
        self._source = number

    def _feed(self, outputs: Iterable[tuple[int, Any]], scorer: Scorer, signals: Signals | None) -> bool:
        """Gives every process's outputs to the scorer, in the order of the set. Tells whether there were any."""
        world, counted = self.runtime.world, False
        if world.size > 1:
            own = [(index, Parcel(output if scorer.metrics else None)) for index, output in outputs]
            if signals is not None:
                signals.interrupt()
            parcels = sorted(chain.from_iterable(world.all_gather(own)), key=lambda pair: pair[0])
            outputs = ((index, parcel.unpack(self.runtime.device)) for index, parcel in parcels)  # as on one process
        for _, output in outputs:
            scorer.add(output)
            counted = True
            del output
        if signals is not None:
            signals.interrupt()
        return counted

    @contextmanager
    def _naming_short_batch(self, name: str) -> Iterator[None]:
        """Explains the failure of a review that has relied on `drop_last`."""
        try:
            yield
        except Exception as error:
            reader, given = self.readers[name], self._given[name].data
            if reader.feed.data is not given and reader.position.batch > length_hint(given):
                error.add_note(f"evaluation reads the last, short batch too, despite drop_last; {_FULL}")
            raise

    def score(
        self,
        name: str,
        split: str,
        clock: Clock,
        *,
        number: int = 0,
        watch: Watcher | None = None,
        signals: Signals | None = None,
    ) -> Scores:
        """Scores one set. `number` counts validations, for costly metrics. A signal raises `Interrupted`."""
        world, reader, window = self.runtime.world, self.readers[name], Window()
        scorer = Scorer({key: metric for key, metric in self.validate.metrics.items() if number % metric.every == 0})
        context = Context(False, clock.step, clock.epoch, split=split)
        with self._eval_mode():  # a metric may call the model too, as a probe of its features does
            cut = signals.urgent if signals else lambda: False
            with closing(self._review(name, context, window, watch, cut)) as outputs, self._naming_short_batch(name):
                counted = self._feed(outputs, scorer, signals)
            reader.check_alike(world.all_gather(reader.position.batch))
            for sample in reader.count_left_out():
                self.left_out(split, sample)
            if not counted:
                raise UsageError(f"every batch of the {name} data has a count of 0, so there is nothing to score")
            values, media = window.joined(world).summary()
            results = scorer.results()
        if clash := results.keys() & values.keys():
            raise UsageError(f"{min(clash)!r} is the name of both a scalar of the review and a metric; rename one")
        whole_values, whole_media = split_media(results, {})
        return world.broadcast(values | whole_values), media | whole_media

    def rehearse(self, name: str) -> tuple[list[str], bool]:
        """Reviews the first batch. Gives the names that a validation would log, and whether the list is complete.

        It reads on while that may turn a metric's tensor into a list of samples, as the whole set then would.
        """
        window, scorer = Window(), Scorer(self.validate.metrics)
        shapes: list[dict[Any, Any]] = []

        def noted(outputs: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for index, output in outputs:
                shapes.append(sample_shapes(output) if scorer.keeps else {})
                yield index, output

        def has_enough() -> bool:
            return len(shapes) >= _MOST_REHEARSED or (bool(shapes) and not any_alike(shapes))

        with self._eval_mode(trial=True):
            with (
                closing(self._review(name, Context(split=name), window, None, has_enough)) as outputs,
                self._naming_short_batch(name),
            ):
                self._feed(noted(outputs), scorer, None)
            for losses in self._losses:
                losses.sizes.refuse_guess(self.readers[name].known_batches())
            names = list(window.joined(self.runtime.world).summary()[0])
            try:
                return names + list(split_media(scorer.results(), {})[0]), True
            except UsageError:
                raise
            except Exception:  # a few batches may be too little for a metric, as one class is for an AUC
                return names + list(self.validate.metrics), False

    def close(self) -> None:
        for reader in self.readers.values():
            reader.source.close()
