"""The cross-entropy of the next token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

from onward import Review
from onward.recipes.finetune.batches import IGNORED

_LOGITS_AT_ONCE = 2**22


def next_token_loss(model: Any, batch: dict[str, Any]) -> Review:
    """With `count`, each token weighs the same in an accumulated step and in the logs, whichever batch it is in."""
    inputs = {name: batch[name] for name in ("input_ids", "position_ids") if name in batch}
    labels, head = batch["labels"], model.get_output_embeddings()
    counted = labels != IGNORED
    if batch["sparse"] and head is not None:
        # The logits are the largest tensor of a step, so those of prompts and padding are never computed.
        def counted_only(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (arguments[0][counted][None], *arguments[1:])

        with head.register_forward_pre_hook(counted_only):
            logits = model(**inputs, use_cache=False).logits
        if logits.shape[:2] != labels.shape:  # a model may use the head's weight without calling it
            labels = labels[counted]
    else:
        logits = model(**inputs, use_cache=False).logits
    count = counted.sum()
    losses = TokenLosses.apply(logits.flatten(0, 1), labels.flatten())  # type: ignore[no-untyped-call]
    return Review(loss=losses.sum() / count.clamp(1), count=count)


class TokenLosses(torch.autograd.Function):
    """`cross_entropy(logits.float(), labels, reduction="none")`, without its three more tensors of the logits' size.

    It works on a few rows at a time, and writes the gradient over the logits. Autograd refuses any later use of them.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        rows = _LOGITS_AT_ONCE // logits.shape[1] + 1
        parts = zip(logits.split(rows), labels.split(rows), strict=True)
        losses = torch.cat([cross_entropy(part.float(), own, reduction="none") for part, own in parts])
        ctx.save_for_backward(logits, labels, losses)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        """A row's gradient is its softmax, less 1 at its label."""
        logits, labels, losses = ctx.saved_tensors
        weights, rows = (weights * (labels != IGNORED))[:, None], _LOGITS_AT_ONCE // logits.shape[1] + 1
        for part, weight in zip(logits.split(rows), weights.split(rows), strict=True):
            part.copy_(part.float().softmax(1).mul_(weight))
        at_labels = torch.expm1(-losses)[:, None] * weights  # before rounding to 16 bits, where 0.999 would be 1
        return logits.scatter_(1, labels.clamp(0)[:, None], at_labels.to(logits.dtype)), None
