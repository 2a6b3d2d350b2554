"""Validation, tests and prediction as a module sees them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from onward.api import Context, Review, UsageError
from onward.integrations.lightning.facade import FailedElsewhereError, TrainerFacade, gathered
from onward.integrations.lightning.loaders import Numbered, Transfer
from onward.integrations.lightning.logs import Call, Totals, across_processes, is_metric, logged_name, samples_in
from onward.integrations.lightning.methods import overrides, takes_batch_idx
from onward.integrations.lightning.state import ModuleState
from onward.integrations.lightning.training import outside_autocast


class _Weight:
    """A parameter as it stood before a pass, which may write into it or give it other memory."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._memory = parameter, parameter.data
        self._values = parameter.data.to("cpu", copy=True)

    def has_changed(self) -> bool:
        return not torch.equal(self._parameter.data.cpu(), self._values)

    def put_back(self) -> None:
        self._parameter.data = self._memory.copy_(self._values)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta


@dataclass
class _Pass:
    """One pass over the data.

    Attributes:
        counts: Whether Lightning would make it too. A rehearsal, or the pass of an average, must leave no trace.
        undo: Puts the module's attributes back.
        place: The epoch and the step of the facade before it.
        buffers: The versions of the module's buffers before it.
        swapped: The weights that its opening methods have changed, as to score an average.
        samples: Those that this process has seen, if there are several.
    """

    stage: str
    counts: bool
    undo: Callable[[], None]
    place: tuple[int, int]
    buffers: dict[str, tuple[int, int]]
    swapped: list[_Weight] = field(default_factory=list)
    batches: int = 0
    samples: int = 0


class Evaluation:
    """A review for `validation_step` and `test_step`, and the metric that gives what they have logged.

    The review's output is a batch's logged values. `update` gets those of all processes, in the order of the set.

    Attributes:
        on_request: Whether the user has asked for this pass, by `evaluate`.
    """

    def __init__(self, facade: TrainerFacade, state: ModuleState, transfer: Transfer) -> None:
        self._facade, self._state, self._transfer = facade, state, transfer
        self._module, self._totals = facade.lightning_module, Totals(facade.lightning_module)
        self._pass: _Pass | None = None
        self.on_request = self._is_trial = False

    _review_at_rest = None  # a single batch would begin a pass of the module's hooks, and never end it

    @contextmanager
    def _around_pass(self, trial: bool) -> Iterator[None]:
        """Undoes a pass that is cut short, before anything can save the weights that it has swapped in."""
        self._is_trial = trial
        try:
            yield
        except BaseException as error:
            paused = not isinstance(error, Exception)  # which all processes are, so none waits for another
            if self._pass is not None and self._pass.swapped and (paused or self._facade.world_size == 1):
                for event in (
                    "epoch_end",
                    "end",
                ):  # they may swap more back than is copied here, such as a large average
                    with suppress(Exception):
                        self._call(event)
            raise
        finally:
            self.reset()

    def _call(self, event: str, *arguments: Any) -> None:
        assert self._pass is not None
        with outside_autocast(self._module.device):
            getattr(self._module, f"on_{self._pass.stage}_{event}")(*arguments)

    def _begin(self, split: str, step: int, epoch: int) -> _Pass:
        facade, module = self._facade, self._module
        stage = "test" if split.partition("/")[0] == "test" else "validation"
        if not overrides(module, f"{stage}_step"):
            raise UsageError(f"{type(module).__name__} has no {stage}_step")
        running = facade.run is not None
        rehearsal = stage == "validation" and not running and not self.on_request
        if rehearsal:
            self._state.start_fit()
        counts = not rehearsal and "/" not in split and not (running and self.on_request)
        place = facade.current_epoch, facade.global_step
        self._pass = _Pass(stage, counts, self._state.remember(), place, self._buffer_versions())
        if stage == "test" or not running:  # the weights may be those of an earlier step
            facade.current_epoch = epoch
            facade.global_step = step if module.automatic_optimization else facade.global_step
        facade.stage, facade.guards_sanity_check = "sanity_check" if self._is_trial else stage, False
        if any(overrides(module, f"on_{stage}_{event}") for event in ("start", "epoch_start")):
            self._pass.swapped = [_Weight(weight) for weight in module.parameters() if _is_plain(weight.data)]
        self._call("start")
        self._call("epoch_start")
        self._pass.swapped = [weight for weight in self._pass.swapped if weight.has_changed()]
        self._totals.add(self._take_logs(None))
        return self._pass

    def _buffer_versions(self) -> dict[str, tuple[int, int]]:
        saved = self._module.state_dict().keys()
        return {name: (id(buffer), buffer._version) for name, buffer in self._module.named_buffers() if name in saved}

    def _take_logs(self, batch: Any, suffix: str = "") -> list[tuple[str, tuple[str, Any, int]]]:
        calls = self._facade.log_calls
        entries = []
        for call in calls:
            names = [call.name, f"{call.name}_epoch"] if call.on_step else [call.name]
            entries += [(name + suffix * call.add_dataloader_idx, self._totals.entry(call, batch)) for name in names]
        calls.clear()
        return entries

    def review(self, module: Any, batch: Any, ctx: Context) -> Review:
        this = self._pass or self._begin(ctx.split, ctx.step, ctx.epoch)
        batch, *numbers = batch if isinstance(batch, Numbered) else (batch, this.batches)
        this.batches += 1
        with outside_autocast(module.device):
            batch = self._transfer(batch, *numbers[1:])
        if self._facade.world_size > 1:
            this.samples += samples_in(batch) or 1
        self._call("batch_start", batch, *numbers)
        step = getattr(module, f"{this.stage}_step")
        outputs = step(batch, *numbers) if takes_batch_idx(step) else step(batch)
        self._call("batch_end", outputs, batch, *numbers)
        entries = self._take_logs(batch, f"/dataloader_idx_{numbers[1]}" if numbers[1:] else "")
        return Review(count=1, output=((ctx.split, ctx.step, ctx.epoch), entries))

    def update(self, place: tuple[str, int, int], entries: list[tuple[str, tuple[str, Any, int]]]) -> None:
        if self._pass is None:  # this process had no batch
            self._begin(*place)
        self._totals.add(entries)

    def compute(self) -> dict[str, Any]:
        facade, this = self._facade, self._pass
        assert this is not None
        before = dict(facade.callback_metrics)
        try:
            facade.callback_metrics.update(self._totals.values())
            self._end_epoch(this)
            self._totals.add(self._take_logs(None))
            values = self._totals.values()
            facade.callback_metrics.update(values)
            self._totals.reset()
            self._call("end")
            results = {**values, **facade.media}
        except BaseException:
            self.reset()
            raise
        finally:
            if not this.counts:
                facade.callback_metrics = before
        if this.counts and this.stage == "validation" and facade.run is not None:
            changed = [name for name, now in self._buffer_versions().items() if this.buffers.get(name) != now]
            self._state.validated_buffers = {name: self._module.get_buffer(name).clone() for name in changed}
        self._end(this, undo=not this.counts)
        if facade.guards_sanity_check:  # to a rehearsal, a metric's failure means that it has not seen all names
            raise RuntimeError("the module may log more outside its sanity check")
        split = "test" if this.stage == "test" else "val"
        return {logged_name(name, split): value for name, value in results.items()}

    def _end_epoch(self, this: _Pass) -> None:
        """Calls the module's epoch-end method, and joins what it has logged on each process."""
        facade = self._facade
        try:
            self._call("epoch_end")
        except Exception as error:
            if facade.stage == "sanity_check" and not isinstance(error, FailedElsewhereError):  # the run goes on
                gathered(FailedElsewhereError(repr(error)), facade.world_size)
            raise
        if facade.world_size == 1:
            return
        calls = facade.log_calls
        own = [call._replace(value=call.value.cpu()) for call in calls if isinstance(call.value, Tensor)]
        shares: dict[tuple[str, int], list[tuple[Call, int]]] = {}
        for theirs, samples in gathered((own, this.samples), facade.world_size):
            repeats: Counter[str] = Counter()
            for call in theirs:
                repeats[call.name] += 1
                shares.setdefault((call.name, repeats[call.name]), []).append((call, samples))
        calls[:] = [*map(across_processes, shares.values()), *(call for call in calls if is_metric(call.value))]

    def reset(self) -> None:
        """Undoes a pass that was cut short."""
        if self._pass is not None:
            self._end(self._pass, undo=True)

    def _end(self, this: _Pass, *, undo: bool) -> None:
        facade = self._facade
        if undo:
            for weight in this.swapped:
                weight.put_back()
            this.undo()
        facade.current_epoch, facade.global_step = this.place
        facade.stage, self._pass, self._totals.entries = "train", None, {}
        facade.log_calls.clear()
        facade.media.clear()


class Prediction:
    """Calls `predict_step`, and the methods around it."""

    def __init__(self, facade: TrainerFacade, transfer: Transfer) -> None:
        self._facade, self._transfer = facade, transfer
        self._batches = 0

    def __call__(self, module: Any, batch: Any, ctx: Context) -> Any:
        if not self._batches:
            self._facade.stage = "predict"
            module.on_predict_start()
            module.on_predict_epoch_start()
        batch_idx, self._batches = self._batches, self._batches + 1
        batch = self._transfer(batch)
        module.on_predict_batch_start(batch, batch_idx)
        step = module.predict_step
        outputs = step(batch, batch_idx) if takes_batch_idx(step) else step(batch)
        module.on_predict_batch_end(outputs, batch, batch_idx)
        self._facade.log_calls.clear()  # prediction has no line to log them in
        return outputs

    def end(self, *, failed: bool) -> None:
        began, self._batches = self._batches > 0, 0
        if began and not failed:
            self._facade.lightning_module.on_predict_epoch_end()
            self._facade.lightning_module.on_predict_end()
        self._facade.stage = "train"
