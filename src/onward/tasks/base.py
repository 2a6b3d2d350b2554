"""What the ready review functions have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.describe import described
from onward.base.errors import UsageError
from onward.base.host_work import free_to_read, host_work, known_to_be_natural
from onward.base.review import Context, Review
from onward.data.fields import Field, call_with_fields, field_of, input_fields, names_the_keys
from onward.metrics.scorer import check_name
from onward.tasks.criteria import IGNORED, Criterion, may_ignore
from onward.tasks.mixup import Mixed, Mixup, mixed_loss

BatchMetric = Callable[[Tensor, Tensor], Any]

_TARGET_FIELDS = ("labels", "label", "targets", "target", "y")


class Task(ABC):
    """A review function that runs the model on a batch's inputs and compares the result with its targets.

    `Regression` documents the arguments.
    """

    _logs: tuple[str, ...]
    _default: Criterion

    def __init__(
        self,
        criterion: Criterion | None = None,
        *,
        mixup: Mixup | None = None,
        metrics: Mapping[str, BatchMetric] | None = None,
        inputs: Field = 0,
        targets: Field = 1,
        carry: bool = False,
    ) -> None:
        name = type(self).__name__
        if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
            raise UsageError(f"{name}'s criterion must be a function or an instance of a loss, not {criterion!r}")
        if not isinstance(mixup, Mixup | None):
            raise UsageError(f"{name}'s mixup must be onward.Mixup(alpha), not {mixup!r}")
        if not isinstance(metrics, Mapping | None):
            raise UsageError(f"{name}'s metrics must be a dict of functions by name, not {metrics!r}")
        for key, metric in (metrics or {}).items():
            check_name(key)
            if key in self._logs:
                raise UsageError(f"{name} logs {key!r} itself; choose another name")
            if hasattr(metric, "compute") or not callable(metric):
                raise UsageError(
                    f"{name}'s metric {key!r} must be a function of (predictions, targets); "
                    "a metric over the whole set goes into Validate(metrics=...)"
                )
        self.criterion = type(self)._default if criterion is None else criterion
        self.mixup, self.metrics = mixup, dict(metrics or {})
        self.inputs, self.targets, self.carry = inputs, targets, carry

    def __call__(self, model: nn.Module, batch: Any, ctx: Context) -> Review:
        return self._review(model, batch, ctx, observed=True)

    def _unobserved_review(self, model: nn.Module, batch: Any, ctx: Context) -> Review:
        """Reviews a training batch where no hook or metric will look at the review."""
        if type(self).__call__ is not Task.__call__:
            return self(model, batch, ctx)
        return self._review(model, batch, ctx, observed=bool(self.metrics))

    def _review(self, model: nn.Module, batch: Any, ctx: Context, *, observed: bool) -> Review:
        targets = self._targets_of(batch)
        inputs, by_keyword = self._inputs_of(model, batch)
        if not isinstance(targets, Tensor) or not targets.ndim:
            found = "a single number" if isinstance(targets, Tensor) else f"of type {type(targets).__name__}"
            raise UsageError(f"the targets are {found}; they must be a tensor of numbers with a row for each sample")
        readable = free_to_read(targets)
        natural = not (readable or targets.is_floating_point()) and known_to_be_natural(targets, ctx)
        if by_keyword and (readable or ctx.snapshot):
            _refuse_unshifted(model, inputs, targets)
        state, pairing = ctx.carry if self.carry and ctx.carry is not None else (None, None)
        # A carried state has seen one blend of sequences, so the later chunks must keep to it.
        mixed = Mixed(inputs, None) if self.mixup is None else self.mixup(inputs, ctx, pairing)
        outputs, state = self._forward(model, mixed.inputs, state, by_keyword)
        outputs, targets = self._aligned(outputs, targets.to(outputs.device))
        if readable or (host_work.get() is None and ctx.snapshot):  # a device is waited for only after a log line
            self._check_values(outputs, targets)
        kind = outputs.device.type  # the loss is in full precision already, and CUDA's autocast refuses BCELoss
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            criterion, smoothed = self._criterion_for(outputs), self._smoothed(targets)
            loss, count = mixed_loss(mixed.pairing, criterion, outputs, smoothed, natural=natural)
        with torch.no_grad():
            predictions = self._predictions(widened(outputs.detach()))
        carry = (state, mixed.pairing) if self.carry else None
        ignoring = not targets.is_floating_point() and may_ignore(self.criterion, natural=natural)
        if ignoring and not (observed or readable) and (scalars := self._scalars_without_waiting(predictions, targets)):
            return Review(loss=loss, scalars=scalars, count=count, carry=carry)
        compared = self._compared(predictions, targets, ignoring=ignoring)
        scalars = self._scalars(*compared) | {name: metric(*compared) for name, metric in self.metrics.items()}
        return Review(loss=loss, scalars=scalars, count=count, carry=carry, output=compared)

    def predict(self, model: nn.Module, batch: Any, ctx: Context) -> Review:
        """Returns probabilities, or a regression's values, for a batch that needs no targets."""
        inputs, by_keyword = (batch, False) if isinstance(batch, Tensor) else self._inputs_of(model, batch)
        outputs, state = self._forward(model, inputs, ctx.carry, by_keyword)
        return Review(output=self._predictions_as_given(widened(outputs)), carry=state)

    def settings(self) -> dict[str, Any]:
        """Returns what a resumed run must share with its first start."""
        own = {name: value for name, value in vars(self).items() if name not in ("criterion", "mixup", "metrics")}
        mixup = self.mixup and self.mixup.settings()
        return {"task": type(self).__name__, "criterion": _description(self.criterion), "mixup": mixup, **own}

    def _targets_of(self, batch: Any) -> Any:
        if not _is_left_open(batch, self.targets, 1):
            return field_of(batch, self.targets, "targets")
        found = [name for name in _TARGET_FIELDS if name in batch]
        if len(found) != 1:
            raise UsageError(
                f"a batch has the fields ({', '.join(map(repr, batch))}), and just one of "
                f"{', '.join(_TARGET_FIELDS)} would be taken for the targets; choose them with targets=..."
            )
        return batch[found[0]]

    def _inputs_of(self, model: nn.Module, batch: Any) -> tuple[Any, bool]:
        """Gives the inputs, and whether they are a dict of keyword arguments."""
        if not _is_left_open(batch, self.inputs, 0):
            inputs = field_of(batch, self.inputs, "inputs")
            return inputs, not self.carry and names_the_keys(model, inputs)
        fields = input_fields(model, batch, (self.targets,) if isinstance(self.targets, str) else _TARGET_FIELDS)
        if not self.carry:
            return fields, True
        if len(fields) != 1:
            raise UsageError(
                "with carry=True the model is called as model(inputs, state), but a batch has the input fields "
                f"({', '.join(map(repr, fields))}); choose with inputs=..."
            )
        return next(iter(fields.values())), False

    def _forward(self, model: nn.Module, inputs: Any, state: Any, by_keyword: bool) -> tuple[Tensor, Any]:
        if by_keyword:
            result = call_with_fields(model, inputs, "choose with inputs=..."), None
        else:
            result = model(inputs, state) if self.carry else (model(inputs), None)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UsageError("with carry=True, the model must return (outputs, state)")
        outputs = getattr(result[0], "logits", result[0])
        if not isinstance(outputs, Tensor):
            raise UsageError(
                f"the model returned a {type(outputs).__name__}, but {type(self).__name__} needs a tensor; "
                "give carry=True if it returns (outputs, state), or write a review of your own"
            )
        return outputs, result[1]

    def _criterion_for(self, outputs: Tensor) -> Criterion:
        """Gives the criterion, with its class weights on the device of the outputs."""
        criterion = self.criterion
        if isinstance(criterion, nn.Module):
            if any(tensor.device != outputs.device for tensor in chain(criterion.parameters(), criterion.buffers())):
                criterion.to(outputs.device)
        elif isinstance(criterion, partial):
            for key, value in criterion.keywords.items():
                if isinstance(value, Tensor):
                    criterion.keywords[key] = value.to(outputs.device)
        return criterion

    def _aligned(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Brings both into one shape, since a criterion would broadcast (N, 1) against (N,) into N x N pairs."""
        if [size for size in outputs.shape if size != 1] == [size for size in targets.shape if size != 1]:
            outputs = outputs.reshape(targets.shape)
        if outputs.shape != targets.shape:
            raise UsageError(
                f"the model's outputs have the shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}; "
                f"{type(self).__name__} needs one target for each output"
            )
        outputs = widened(outputs)
        return outputs, targets.to(outputs.dtype)

    def _check_values(self, outputs: Tensor, targets: Tensor) -> None:  # noqa: B027
        """Raises if they are out of the task's range."""

    def _smoothed(self, targets: Tensor) -> Tensor:
        return targets

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def _predictions_as_given(self, outputs: Tensor) -> Tensor:
        return self._predictions(torch.atleast_1d(outputs))

    def _compared(self, predictions: Tensor, targets: Tensor, *, ignoring: bool) -> tuple[Tensor, Tensor]:
        return predictions, targets

    def _scalars_without_waiting(self, predictions: Tensor, targets: Tensor) -> dict[str, Any] | None:
        """Replaces `_compared` and `_scalars`, which wait for the device where targets may be ignored."""
        return None

    @abstractmethod
    def _scalars(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]: ...


def _is_left_open(batch: Any, field: Field, default: int) -> bool:
    """Whether a dict batch meets the default position, which says nothing about it."""
    return type(batch) is not list and field == default and isinstance(batch, Mapping) and default not in batch


def _refuse_unshifted(model: nn.Module, inputs: Mapping[str, Any], targets: Tensor) -> None:
    """Raises if the targets equal a causal model's input, which it would learn to copy.

    Such a model of transformers shifts its labels itself, but only for its own loss.
    """
    tokens = inputs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.shape != targets.shape or not getattr(model, "can_generate", bool)():
        return
    counted = targets != IGNORED
    if counted.sum() > len(targets) and torch.equal(tokens[counted].long(), targets[counted].long()):
        raise UsageError(
            "the targets equal input_ids, so this language model would learn to copy its input; make each target the "
            "next token, or return the model's own loss from a review of your own"
        )


def widened(outputs: Tensor) -> Tensor:
    """Converts half precision to float32, as it would round targets and probabilities."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def _description(criterion: Any) -> Any:
    """Gives a criterion's name and plain settings."""
    if isinstance(criterion, partial):
        return _description(criterion.func) | described(criterion.keywords)
    if not isinstance(criterion, nn.Module):
        return {"name": getattr(criterion, "__name__", type(criterion).__name__)}
    plain = {key: value for key, value in vars(criterion).items() if isinstance(value, int | float | str)}
    plain = {key: value for key, value in plain.items() if key[0] != "_" and key != "training"}
    # A user's buffers may be running statistics, which change; torch's own are settings.
    weights = {key: getattr(criterion, key, None) for key in ("weight", "pos_weight")}
    fixed = {key: value for key, value in weights.items() if type(value) is Tensor}
    return {"name": type(criterion).__name__} | described(plain | fixed)
