"""Outputs for unlabelled data: every sample once, in order, with its id."""

import inspect
import os
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from onward.base.batch_size import batch_size
from onward.base.clock import Clock
from onward.base.errors import UsageError
from onward.base.nested import children, is_array, leaves
from onward.base.review import Context, Review
from onward.base.seeding import derive, reseed
from onward.compute.compute import Runtime
from onward.compute.distributed.world import SOLO
from onward.compute.weights import eval_mode
from onward.data.feed import Data, Feed, as_feed
from onward.data.fields import ID_FIELDS, Field, call_with_fields, field_of, input_fields, names_the_keys
from onward.data.ordered import in_order
from onward.data.reader import MicroBatch, Reader
from onward.data.source import QUIET
from onward.data.uneven import padding_batch
from onward.metrics.outputs import as_host_tensors, by_sample, joined_batches, joined_chunks
from onward.runs.outputs import Output
from onward.step.forward import ForwardPass
from onward.step.memory import MemoryLimit
from onward.step.objective import Objective, optimizers_of
from onward.tasks.base import Task
from onward.tasks.standard import Binary, MultiClass, MultiLabel
from onward.writers.predictions import (
    ClassTable,
    LabelSetTable,
    PredictionWriter,
    ValueTable,
    checked,
    deliver,
)
from onward.writers.tensors import TensorFile

PredictFunction = Callable[[Any, Any, Context], Any]


@dataclass(frozen=True)
class Predict:
    """Says how to run inference on unlabelled batches. Give it as `Trainer(predict=...)`.

    Attributes:
        function: `function(model, batch, ctx)` gives outputs with a row for each sample, or a
            `Review(output=..., carry=...)`. By default a ready review gives probabilities or values; with any
            other, the model is called on the batch's first field.
        ids: The position or key of the samples' ids in a batch, or a function of the batch. By default a field
            named "id" or "ids", or else each sample's index.
        data: A function that builds batches from a path, as `onward predict --data PATH` needs.
        writer: The writer for tables, where `predict` is given none.
        join: How the outputs of chunks become a sequence's: their time axis, or "last" for the last chunk's.
            By default the axis that was chunked.

    Example:
        >>> trainer.predict = onward.Predict(lambda model, batch, ctx: model(batch[0]).argmax(1))
        >>> trainer.predict(batches).outputs.shape
        torch.Size([40])
    """

    function: PredictFunction | None = None
    _: KW_ONLY
    ids: Field | None = None
    data: Callable[[Path], Data] | None = None
    writer: PredictionWriter | None = None
    join: int | str | None = None

    def __post_init__(self) -> None:
        for name in ("function", "data", "writer"):
            if not ((value := getattr(self, name)) is None or callable(value)):
                raise UsageError(f"Predict's {name} must be a function, not {value!r}")
        if self.join not in (None, "last") and not isinstance(self.join, int):
            raise UsageError(f"Predict's join must be an axis or 'last', not {self.join!r}")
        try:
            inspect.signature(self.function or _call_model).bind(None, None, None)
        except TypeError:
            raise UsageError("the predict function must take (model, batch, ctx)") from None


class Predictions(NamedTuple):
    """`Trainer.predict` returns this when it is given no file.

    It holds each sample's id in `ids`, and the outputs of the whole set, joined on the CPU, in `outputs`.
    """

    ids: list[Any]
    outputs: Any


def as_predict(given: Predict | PredictFunction | None) -> Predict:
    return given if isinstance(given, Predict) else Predict(given)


class PredictionJob:
    """One call of `Trainer.predict`. It refuses a wrong writer before any work is done."""

    def __init__(
        self,
        plan: Predict,
        objectives: Mapping[str, Objective],
        data: Data | str | os.PathLike[str],
        out: Output | None,
        writer: PredictionWriter | None,
    ) -> None:
        if out is None and writer is not None:
            raise UsageError("a writer needs a path to write to; give predict an `out`")
        task = _task_of(objectives)
        self._plan, self._data, self._objectives = plan, data, objectives
        self._function = plan.function or (task.predict if task else _call_model)
        self._file: tuple[PredictionWriter, Output] | None = None
        if out is not None:
            self._file = checked(writer or default_writer(plan, objectives, out.path)), out

    def run(self, model: nn.Module, runtime: Runtime, clock: Clock, seed: int) -> Predictions | None:
        seed = derive(seed, "predict")
        reviews = [objective.review for objective in self._objectives.values()]
        runtime.bring([self._function, *reviews], optimizers_of(self._objectives))
        with eval_mode(model):
            reseed(seed, runtime.generators)
            feed = _feed(self._plan, self._data)
            predictor = _Predictor(model, self._function, self._plan, runtime, feed, clock, seed)
            with closing(predictor.walk()) as batches:
                if self._file is None:
                    ids, outputs = zip(*batches, strict=True)
                    return Predictions([id_ for some in ids for id_ in some], joined_batches(list(outputs)))
                if runtime.world.is_main:
                    deliver(*self._file, batches)
                else:
                    deque(batches, maxlen=0)
        runtime.world.barrier()  # the file is there for every process
        return None


class _Predictor:
    def __init__(
        self,
        model: nn.Module,
        function: PredictFunction,
        plan: Predict,
        runtime: Runtime,
        feed: Feed,
        clock: Clock,
        seed: int,
    ) -> None:
        def review(model: nn.Module, batch: Any, ctx: Context) -> Review:
            result = function(model, batch, ctx)
            return result if isinstance(result, Review) else Review(output=result)

        self._forward = ForwardPass(model, review, runtime)
        self._memory = MemoryLimit(self._forward, adapts=not runtime.sharded)
        self._plan, self._feed, self._clock, self._seed = plan, feed, clock, seed

    def walk(self) -> Generator[tuple[list[Any], Any], None, None]:
        """Yields the ids and outputs of each batch. Processes take batches in turn, and each gets all outputs."""
        data, indices = in_order(self._feed.data, per_process=self._feed.per_process)
        runtime, chunking = self._forward.runtime, self._feed.chunking
        # A state that passes from batch to batch, or a sharded model on sequences of any length, needs one order.
        world = SOLO if chunking and (chunking.contiguous or runtime.sharded) else runtime.world
        feed = Feed(data, self._feed.limit, per_process=self._feed.per_process)
        reader = Reader("prediction", feed, self._seed, QUIET, repeatable=True, world=world)
        empty = True
        with closing(reader.source), closing(reader.whole_pass()) as microbatches:
            while True:
                own = next(microbatches, None)
                if runtime.sharded and (spare := padding_batch(own, world)) and own is None:
                    self._call(spare.batch, spare.index, 0, fresh=True)
                result = None if own is None else self._predict(own)
                if result and reader.own and isinstance(result[0], int) and not isinstance(indices, count):
                    result = list(islice(indices, result[0])), result[1]  # its own sampler's, which others lack
                done = [gathered for gathered in world.all_gather(result) if gathered is not None]
                if not done:
                    break
                for ids, outputs in done:
                    if ids := list(islice(indices, ids)) if isinstance(ids, int) else ids:
                        empty = False
                        yield ids, outputs
        if empty:
            raise UsageError("the prediction data is empty: its batches hold no sample")

    def _predict(self, microbatch: MicroBatch) -> tuple[list[Any] | int, Any]:
        ids = self._ids(microbatch.batch)
        samples = ids if isinstance(ids, int) else len(ids)
        return ids, samples and by_sample(self._outputs(microbatch, samples), samples)

    def _ids(self, batch: Any) -> list[Any] | int:
        """Gives the batch's ids, or if it has none, its number of samples."""
        field = self._plan.ids
        if field is None and not isinstance(batch, list):
            field = next((name for name in ID_FIELDS if name in (children(batch) or ())), None)
        if field is None:
            chunking = self._feed.chunking
            if chunking is None or chunking.dim != 0:
                return batch_size(batch)
            return int(next((leaf.shape[1] for leaf in leaves(batch) if is_array(leaf) and leaf.ndim > 1), 1))
        ids = field_of(batch, field, "ids")
        listed = ids.tolist() if is_array(ids) else ids
        if not isinstance(listed, list | tuple | range) or any(isinstance(id_, list | Tensor) for id_ in listed):
            raise UsageError("the ids of a batch must be a list or vector with one name or number for each sample")
        return list(listed)

    def _outputs(self, microbatch: MicroBatch, samples: int) -> Any:
        batch, chunking = microbatch.batch, self._feed.chunking
        if chunking is None:
            parts = self._memory.each(
                microbatch, self._context(), lambda part: self._call(part.batch, part.index, 0, fresh=True)
            )
            outputs = [output for _, output in parts]
            return outputs[0] if len(outputs) == 1 else joined_batches(outputs)
        outputs, lengths = [], []
        for number, (chunk, size, *_) in enumerate(chunking.split(batch)):
            outputs.append(self._call(chunk, microbatch.index, number, fresh=number == 0 and not chunking.contiguous))
            lengths.append(int(size) // samples)
            if self._plan.join == "last":
                del outputs[:-1]
        return joined_chunks(outputs, lengths, chunking.dim, self._plan.join)

    def _context(self) -> Context:
        return Context(False, self._clock.step, self._clock.epoch, split="predict")

    def _call(self, batch: Any, index: int, chunk: int, *, fresh: bool) -> Any:
        microbatch = MicroBatch(batch, index, fresh, None)
        reseed(derive(self._seed, chunk) + index, self._forward.runtime.generators)
        output = self._forward.run(microbatch, self._context()).output
        if output is None:
            raise UsageError("the predict function gave no output; return the outputs, or Review(output=...)")
        return as_host_tensors(output)


def _call_model(model: nn.Module, batch: Any, ctx: Context) -> Any:
    if isinstance(batch, Mapping):
        return call_with_fields(model, input_fields(model, batch), "give Predict a function that calls the model")
    inputs = batch[0] if isinstance(batch, list | tuple) else batch
    return model(**inputs) if names_the_keys(model, inputs) else model(inputs)


def _task_of(objectives: Mapping[str, Objective]) -> Task | None:
    return next((objective.review for objective in objectives.values() if isinstance(objective.review, Task)), None)


def _feed(plan: Predict, data: Data | str | os.PathLike[str]) -> Feed:
    if isinstance(data, str | os.PathLike):
        if plan.data is None:
            raise UsageError(
                f"this trainer cannot read {os.fspath(data)}; give it predict=Predict(data=...), "
                "a function that builds batches from a path"
            )
        data = plan.data(Path(data).expanduser())
    return as_feed(data).built("prediction")


def default_writer(plan: Predict, objectives: Mapping[str, Objective], path: Path) -> PredictionWriter:
    """Chooses a writer: by the ending .npz, or else the plan's own, or else the table that suits the task."""
    task, ending = _task_of(objectives), path.suffix.lower()
    if ending == ".npz":
        return TensorFile()
    if plan.writer is not None:
        return plan.writer
    if ending not in (".csv", ".tsv", ".tab"):
        raise UsageError(f"there is no writer for {path.name}; end its name in .csv, .tsv or .npz, or give a writer")
    if plan.function is None and isinstance(task, Binary):
        return (LabelSetTable if isinstance(task, MultiLabel) else ClassTable)(threshold=task.threshold)
    return ClassTable() if plan.function is None and isinstance(task, MultiClass) else ValueTable()
