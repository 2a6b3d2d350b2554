"""Ready review functions for the usual tasks."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from onward.base.errors import UsageError, number_between
from onward.base.meters import Ratio
from onward.tasks.base import Task, widened
from onward.tasks.criteria import IGNORED, Criterion, option, weighs_targets


class MultiClass(Task):
    """This ready review function is for classification, with one class for each sample or position of a sequence.

    The model gives logits, and the targets are class indices or probabilities. It logs `accuracy`. The review's output
    is (probabilities, class indices), of the shapes (M, classes) and (M,), without the ignored targets.

    Args:
        dim: The axis of the classes in the model's outputs: -1 for (batch, time, classes).
        criterion: The loss function, by default the cross-entropy. For label smoothing or class weights, give an
            `nn.CrossEntropyLoss` that has them.
        **options: `mixup`, `metrics`, `inputs`, `targets` and `carry`, as in `Regression`.

    Example:
        >>> review = onward.MultiClass(torch.nn.CrossEntropyLoss(label_smoothing=0.1))
        >>> objective = onward.Objective(review, optimizer)
    """

    _logs = ("accuracy",)
    _default = staticmethod(functional.cross_entropy)

    def __init__(self, criterion: Criterion | None = None, *, dim: int = 1, **options: Any) -> None:
        super().__init__(criterion, **options)
        self.dim = dim

    def _aligned(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        given = f"the model's outputs have the shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}"
        if not 0 < abs(self.dim) < outputs.ndim or outputs.shape[self.dim] < 2:
            raise UsageError(f"{given}; MultiClass needs two or more classes along dim {self.dim}; for one, use Binary")
        soft = targets.shape == outputs.shape
        outputs = widened(outputs).movedim(self.dim, 1)
        if soft:
            return outputs, targets.movedim(self.dim, 1).to(outputs.dtype)
        shape = outputs.shape[:1] + outputs.shape[2:]
        if targets.shape not in (shape, (*shape, 1), (shape[0], 1, *shape[1:])):
            raise UsageError(
                f"{given}; with the classes along dim {self.dim}, MultiClass needs indices of the shape "
                f"{tuple(shape)}, or probabilities shaped like the outputs"
            )
        if targets.is_floating_point():
            raise UsageError(f"the class indices are of type {targets.dtype}; convert them with .long()")
        return outputs, targets.reshape(shape).long()

    def _check_values(self, outputs: Tensor, targets: Tensor) -> None:
        # A criterion that is not torch's may hide an ignore_index of its own.
        if targets.is_floating_point() or not weighs_targets(self.criterion):
            return
        classes, ignored = outputs.shape[1], option(self.criterion, "ignore_index", IGNORED)
        wrong = targets[((targets < 0) | (targets >= classes)) & (targets != ignored)]
        if len(wrong):
            raise UsageError(
                f"a target has the class index {wrong[0]}, but the model has the classes 0 to {classes - 1}, "
                f"and the criterion ignores only {ignored}"
            )

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def _predictions_as_given(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(self.dim)

    def _compared(self, predictions: Tensor, targets: Tensor, *, ignoring: bool) -> tuple[Tensor, Tensor]:
        predictions = predictions.movedim(1, -1).flatten(0, -2)
        if targets.is_floating_point():
            return predictions, targets.argmax(1).flatten()
        if not ignoring:
            return predictions, targets.flatten()
        kept = targets.flatten() != option(self.criterion, "ignore_index", IGNORED)
        return predictions[kept], targets.flatten()[kept]

    def _scalars(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        return {"accuracy": predictions.argmax(1) == targets}

    def _scalars_without_waiting(self, predictions: Tensor, targets: Tensor) -> dict[str, Any] | None:
        if type(self) is not MultiClass:
            return None
        kept = targets != option(self.criterion, "ignore_index", IGNORED)
        return {"accuracy": Ratio(((predictions.argmax(1) == targets) & kept).sum(), kept.sum())}


class Binary(Task):
    """This ready review function is for binary classification, with a yes or no for each output.

    Targets lie from 0 to 1, and count as yes from 0.5 on. It logs `accuracy`. The review's output is (probabilities,
    targets as 0 or 1).

    Args:
        threshold: The probability from which a prediction counts as yes.
        logits: False if the model ends in a sigmoid and gives probabilities.
        smoothing: Label smoothing, which moves the targets of the loss towards 0.5: 0.1 makes them 0.05 and 0.95.
        criterion: The loss function, by default the binary cross-entropy.
        **options: `mixup`, `metrics`, `inputs`, `targets` and `carry`, as in `Regression`.
    """

    _logs: tuple[str, ...] = ("accuracy",)
    _default = staticmethod(functional.binary_cross_entropy_with_logits)

    def __init__(
        self,
        criterion: Criterion | None = None,
        *,
        threshold: float = 0.5,
        logits: bool = True,
        smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(functional.binary_cross_entropy if criterion is None and not logits else criterion, **options)
        self.threshold = number_between("threshold", threshold, 0, 1)
        self.logits = logits
        self.smoothing = number_between("smoothing", smoothing, 0, 1, closed=True)
        of_logits = (
            isinstance(criterion, nn.BCEWithLogitsLoss) or criterion is functional.binary_cross_entropy_with_logits
        )
        of_probabilities = isinstance(criterion, nn.BCELoss) or criterion is functional.binary_cross_entropy
        if of_probabilities if logits else of_logits:
            wanted = "logits" if of_logits else "probabilities"
            raise UsageError(f"this criterion takes {wanted}; give logits={of_logits} if the model returns those")

    def _check_values(self, outputs: Tensor, targets: Tensor) -> None:
        if _outside_0_to_1(targets):
            found = f"{targets.min():g} to {targets.max():g}"
            raise UsageError(f"{type(self).__name__} needs targets from 0 to 1, but these reach from {found}")
        if not self.logits and _outside_0_to_1(outputs):
            raise UsageError("the model's outputs are no probabilities; give logits=True if they are logits")

    def _smoothed(self, targets: Tensor) -> Tensor:
        return targets * (1 - self.smoothing) + self.smoothing / 2 if self.smoothing else targets

    def _predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.logits else outputs

    def _compared(self, predictions: Tensor, targets: Tensor, *, ignoring: bool) -> tuple[Tensor, Tensor]:
        return predictions, (targets >= 0.5).long()

    def _scalars(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        return {"accuracy": (predictions >= self.threshold) == targets}


class MultiLabel(Binary):
    """This ready review function is for multi-label classification. It takes the arguments of `Binary`.

    A sample's labels are a row of 0s and 1s on the last axis. It logs `accuracy`, the share of samples whose whole set
    of labels is right, and `label_accuracy`, the share of single decisions that are.
    """

    _logs = ("accuracy", "label_accuracy")

    def _aligned(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        outputs, targets = super()._aligned(outputs, targets)
        return (outputs[:, None], targets[:, None]) if outputs.ndim == 1 else (outputs, targets)

    def _scalars(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        right = (predictions >= self.threshold) == targets
        return {"accuracy": right.all(-1), "label_accuracy": right}


class Regression(Task):
    """This ready review function is for regression. It logs `mae` and `mse`.

    Args:
        criterion: Any `criterion(outputs, targets)`, a loss module or a function. By default the mean squared error.
        mixup: A `Mixup`, applied in training.
        metrics: More values to log, by name: functions of a batch's `(predictions, targets)` that give a value for each
            sample, or their mean. What is not a mean, such as an F1 score, belongs in `Validate`.
        inputs: The position or key of the inputs in a batch. By default the first field; of a dict batch, all fields
            but the targets and the ids, as keyword arguments.
        targets: The position or key of the targets. By default the second field; of a dict batch, the one named labels,
            label, targets, target or y.
        carry: The model is called as `model(inputs, state)` and returns `(outputs, state)`, for `chunked` data.
    """

    _logs = ("mae", "mse")
    _default = staticmethod(functional.mse_loss)

    def _scalars(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        errors = (predictions - targets).abs()
        return {"mae": errors, "mse": errors.square()}


def _outside_0_to_1(values: Tensor) -> bool:
    return bool(((values < 0) | (values > 1)).any())
