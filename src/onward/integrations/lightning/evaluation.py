"""Validation, tests and prediction as a module and its callbacks see them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from onward.api import Context, Review, UsageError
from onward.integrations.lightning.callbacks import Callbacks, of_kind
from onward.integrations.lightning.facade import TrainerFacade
from onward.integrations.lightning.loaders import Numbered, Transfer
from onward.integrations.lightning.logs import (
    Call,
    Totals,
    across_processes,
    is_metric,
    logged_name,
    samples_in,
    step_value,
)
from onward.integrations.lightning.methods import attributes_in, is_a, overrides, takes_batch_idx
from onward.integrations.lightning.outputs import Outputs
from onward.integrations.lightning.state import ModuleState
from onward.integrations.lightning.strategy import FailedElsewhereError, gathered
from onward.integrations.lightning.training import outside_autocast

_ONLY_LOOK = ("ProgressBar", "Timer", "ThroughputMonitor")
_MODES = ("on_validation_model_eval", "on_test_model_eval", "on_predict_model_eval")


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


def _take_step(facade: TrainerFacade, stage: str, batch: Any, *numbers: int) -> Any:
    name = f"{stage}_step"
    takes_numbers = takes_batch_idx(getattr(facade.lightning_module, name))
    return facade.call_module(facade, name, batch, *(numbers if takes_numbers else ()))


@dataclass
class _Pass:
    """One pass over the data.

    Attributes:
        counts: Whether Lightning would make it too. A rehearsal, or the pass of an average, must leave no trace.
        undo: Puts the attributes of the module and the callbacks back.
        end_hold: Lets the loggers have its rows, or drops them.
        restore_logs: Puts back what was logged before it, and still waits for a line of training.
        seen: The number of each loader's next row, in Lightning's loop before it.
        place: The epoch and the step of the facade before it.
        buffers: The versions of the module's buffers before it.
        swapped: The weights that its opening methods have changed, as to score an average.
        in_row: The names of its values that the loggers get.
        samples: How many this process has seen. They are counted only on several processes.
    """

    stage: str
    counts: bool
    undo: Callable[[], None]
    end_hold: Callable[[bool], None]
    restore_logs: Callable[[], None]
    seen: dict[int, int]
    place: tuple[int, int]
    buffers: dict[str, tuple[int, int]]
    in_row: dict[str, None] = field(default_factory=dict)
    swapped: list[_Weight] = field(default_factory=list)
    batches: int = 0
    samples: int = 0


class Evaluation:
    """A review for `validation_step` and `test_step`, and the metric that gives what they have logged.

    The review's output is a batch's logged values. `update` gets those of all processes, in the order of the set.

    Attributes:
        on_request: Whether the user has asked for this pass, by `evaluate`.
        monitor: What a ModelCheckpoint ranks by, and a function that gives its value where training logs it.
    """

    def __init__(
        self, facade: TrainerFacade, callbacks: Callbacks, outputs: Outputs, state: ModuleState, transfer: Transfer
    ) -> None:
        self._facade, self._callbacks, self._outputs = facade, callbacks, outputs
        self._state, self._transfer = state, transfer
        self._module, self._totals = facade.lightning_module, Totals(facade.lightning_module)
        self._pass: _Pass | None = None
        self.on_request = self._is_trial = False
        self.monitor: tuple[str, Callable[[str], Any]] | None = None
        self._sets_modes = any(overrides(self._module, hook) for hook in _MODES)
        self._reads_stage = bool(attributes_in(self._module, "trainer") & {"state", "validating", "evaluating"})
        self._modes: list[tuple[torch.nn.Module, bool]] = []
        self.note_modes()

    def note_modes(self) -> None:
        """Notes the parts' modes before onward switches to eval mode. A module's own hook for that starts from them."""
        if self._sets_modes:
            self._modes = [(part, part.training) for part in self._module.modules()]

    def set_modes(self, stage: str) -> None:
        if overrides(self._module, hook := f"on_{stage}_model_eval"):
            for part, training in self._modes:
                part.training = training
            self._facade.call_module(self._facade, hook)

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
                self._facade.enter(self._facade.state.stage.value, aside=True)
                for event in ("epoch_end", "end"):  # they may swap more back than is copied here, as a large average
                    with suppress(Exception):
                        self._call(event)
            raise
        finally:
            self.reset()

    def _call(self, event: str, *arguments: Any) -> None:
        assert self._pass is not None
        with outside_autocast(self._module.device):
            self._facade.call(f"on_{self._pass.stage}_{event}", *arguments)

    def _begin(self, split: str, step: int, epoch: int) -> _Pass:
        facade, module = self._facade, self._module
        stage = "test" if split.partition("/")[0] == "test" else "validation"
        if not overrides(module, f"{stage}_step"):
            raise UsageError(f"{type(module).__name__} has no {stage}_step")
        running = facade.run is not None
        if stage == "test":
            self._outputs.confirm()  # the closing validation
        rehearsal = stage == "validation" and not running and not self.on_request
        if rehearsal:
            self._state.start_fit()
        counts = not rehearsal and "/" not in split and not (running and self.on_request)
        seen = dict(facade.epoch_loop.val_loop._seen_batches_per_dataloader)
        restorers = self._state.remember(), self._outputs.hold(), facade._results.set_aside()
        place = facade.current_epoch, facade.global_step
        self._pass = _Pass(stage, counts, *restorers, seen, place, self._buffer_versions())
        if stage == "test" or not running:  # the weights may be those of an earlier step
            facade.set_epoch(epoch)
            if module.automatic_optimization:
                facade.set_global_step(step)
        facade.guards_sanity_check = self._is_trial and self._reads_stage
        if self._is_trial:
            facade.enter("sanity_check")
            facade.call_callbacks(facade, "on_sanity_check_start")
        elif stage == "test":
            facade.enter("test")
            facade.test_loop._seen_batches_per_dataloader.clear()
            facade.epoch_loop._batches_that_stepped = facade.run.step if facade.run else step
        else:
            facade.enter("validate", aside=not (counts and running))
            if counts and running and overrides(module, "on_validation_model_zero_grad"):
                module.on_validation_model_zero_grad()
        facade._evaluation_loop.batch_progress.reset_on_run()
        self.set_modes(stage)
        opening = [f"on_{stage}_{event}" for event in ("start", "epoch_start")]
        may_swap = any(not is_a(callback, *_ONLY_LOOK) for callback in self._callbacks.having(*opening))
        if may_swap or any(overrides(module, hook) for hook in opening):
            self._pass.swapped = [_Weight(weight) for weight in module.parameters() if _is_plain(weight.data)]
        self._call("start")
        self._call("epoch_start")
        self._pass.swapped = [weight for weight in self._pass.swapped if weight.has_changed()]
        self._totals.add(self._take_logs(None))
        return self._pass

    def _buffer_versions(self) -> dict[str, tuple[int, int]]:
        saved = self._module.state_dict().keys()
        return {name: (id(buffer), buffer._version) for name, buffer in self._module.named_buffers() if name in saved}

    def _changed_buffers(self, this: _Pass) -> list[str]:
        """Names the buffers that the pass may have written. BatchNorm's kernel leaves their version as it is."""
        training = {path for path, part in self._module.named_modules() if part.training}
        versions = self._buffer_versions().items()
        return [name for name, now in versions if this.buffers.get(name) != now or name.rpartition(".")[0] in training]

    def _take_logs(self, batch: Any, suffix: str = "") -> list[tuple[str, tuple[str, Any, int]]]:
        assert self._pass is not None
        calls = self._facade._results.calls
        entries = []
        for call in calls:
            names = [call.name, f"{call.name}_epoch"] if call.on_step else [call.name]
            names = [name + suffix * call.add_dataloader_idx for name in names]
            entries += [(name, self._totals.entry(call, batch)) for name in names]
            if call.to_loggers and call.on_epoch:
                self._pass.in_row[names[-1]] = None
        calls.clear()
        return entries

    def _send_step(self, loop: Any, dataloader_idx: int, suffix: str) -> None:
        facade, row = self._facade, {}
        for call in facade._results.calls:
            if call.on_step and call.to_loggers and (value := step_value(call)) is not None:
                row[call.name + "_step" * bool(call.on_epoch) + suffix * call.add_dataloader_idx] = value
        facade.send(row, loop._seen_batches_per_dataloader[dataloader_idx])
        loop._seen_batches_per_dataloader[dataloader_idx] += 1

    def review(self, module: Any, batch: Any, ctx: Context) -> Review:
        this = self._pass or self._begin(ctx.split, ctx.step, ctx.epoch)
        batch, *numbers = batch if isinstance(batch, Numbered) else (batch, this.batches)
        this.batches += 1
        with outside_autocast(module.device):
            batch = self._transfer(batch, *numbers[1:])
        if self._facade.world_size > 1:
            this.samples += samples_in(batch) or 1
        loop, suffix = self._facade._evaluation_loop, f"/dataloader_idx_{numbers[1]}" if numbers[1:] else ""
        loop.batch_progress.increment_by(1)
        self._call("batch_start", batch, *numbers)
        self._call("batch_end", _take_step(self._facade, this.stage, batch, *numbers), batch, *numbers)
        if self._facade.has_loggers:
            self._send_step(loop, numbers[1] if numbers[1:] else 0, suffix)
        entries = self._take_logs(batch, suffix)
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
            facade._evaluation_loop._has_run |= this.counts
            facade.send({name: values[name] for name in this.in_row if name in values})
            self._call("end")
            if this.stage == "test" and overrides(self._module, "on_test_model_train"):
                self._module.on_test_model_train()
            if self._is_trial:
                facade.call_callbacks(facade, "on_sanity_check_end")
            results = dict(facade._results.take()) | values  # what `self.log` gave is what is monitored
            if self.monitor and this.stage == "validation" and self.monitor[0] not in results:
                value = self.monitor[1](self.monitor[0])
                results[self.monitor[0]] = math.nan if value is None else value
        except BaseException:
            self.reset()
            raise
        finally:
            if not this.counts:
                facade.callback_metrics = before
        if this.counts and this.stage == "validation" and facade.run is not None:
            changed = self._changed_buffers(this)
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
            if self._is_trial and not isinstance(error, FailedElsewhereError):  # the run goes on
                gathered(FailedElsewhereError(repr(error)), facade.world_size)
            raise
        if facade.world_size == 1:
            return
        calls = facade._results.calls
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
            seen = facade.epoch_loop.val_loop._seen_batches_per_dataloader
            seen.clear()
            seen.update(this.seen)
        if not undo and this.stage == "validation" and facade.run is not None:
            self._outputs.defer(this.end_hold)
        else:
            this.end_hold(not undo)
        facade.set_epoch(this.place[0])
        facade.set_global_step(this.place[1])
        facade.enter("train")
        self._pass, self._totals.entries = None, {}
        this.restore_logs()


class Prediction:
    """Calls `predict_step`, and the hooks around it."""

    def __init__(self, facade: TrainerFacade, evaluation: Evaluation, transfer: Transfer) -> None:
        self._facade, self._evaluation, self._transfer = facade, evaluation, transfer
        self._batches = 0
        self._logged: dict[str, Any] = {}

    def __call__(self, module: Any, batch: Any, ctx: Context) -> Any:
        facade = self._facade
        if not self._batches:
            for writer in of_kind(facade.callbacks, "BasePredictionWriter"):
                raise UsageError(f"from_lightning cannot honour {type(writer).__name__}; give predict a file to write")
            facade.enter("predict")
            self._evaluation.set_modes("predict")
            facade.call("on_predict_start")
            facade.call("on_predict_epoch_start")
        batch_idx, self._batches = self._batches, self._batches + 1
        facade.predict_loop.batch_progress.increment_by(1)
        batch = self._transfer(batch)
        facade.call("on_predict_batch_start", batch, batch_idx)
        outputs = _take_step(facade, "predict", batch, batch_idx)
        facade.call("on_predict_batch_end", outputs, batch, batch_idx)
        self._logged.update(facade._results.take())
        return outputs

    def end(self, *, failed: bool) -> None:
        began, self._batches = self._batches > 0, 0
        if began and not failed:
            self._facade.call("on_predict_epoch_end")
            self._facade.call("on_predict_end")
        self._facade.enter("train")

    def take_logged(self) -> dict[str, Any]:
        """Gives the last value of each name that the default logger has been given."""
        logged, self._logged = self._logged, {}
        return logged | dict(self._facade._results.take())
