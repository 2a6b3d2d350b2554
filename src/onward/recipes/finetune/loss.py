"""The cross-entropy of the next token, computed without ever holding all the logits."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

from onward import Review, UsageError
from onward.recipes.finetune.batches import IGNORED
from onward.recipes.finetune.model import without_peft

_LOGITS_AT_ONCE, _LOGITS_IN_CACHE = 2**25, 2**19  # the softmax takes the latter at a time on a CPU
_MOST_ROWS = 1024  # at once; under fp16, the head's gradient of many more could overflow


@dataclass(frozen=True)
class LogitRule:
    """How a model makes its logits of its head's output: it keeps the first `size`, scales and softly caps them."""

    size: int
    scale: float
    cap: float | None

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> "LogitRule | None":
        """Measures the rule, by putting known numbers in place of the head's output. Gives None if none holds."""
        tiny, huge, fed = 2.0**-30, 2.0**40, []

        def feed(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            known = torch.linspace(-100, 100, output.numel()).view(output.shape)
            known.view(-1)[:2] = torch.tensor([tiny, huge])
            fed.append(known)
            return known.clone()

        if (head := model.get_output_embeddings()) is None:
            return None
        with head.register_forward_hook(feed):
            logits = model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False).logits.float()
        # A model may use the head's weight, and not call it.
        if len(fed) != 1 or fed[0].shape[:-1] != logits.shape[:-1]:
            return None
        scale, top = logits[0, 0, 0].item() / tiny, logits[0, 0, 1].item()
        rule = cls(logits.shape[-1], scale, top if 0 < top < scale * huge / 2 else None)
        made = rule.apply_(fed[0])[0][..., : rule.size]
        return rule if made.shape == logits.shape and torch.allclose(made, logits, rtol=1e-5, atol=1e-6) else None

    def apply_(self, output: Tensor) -> tuple[Tensor, Tensor | float]:
        """Turns the head's output into logits, in place. Gives their derivatives too."""
        slope: Tensor | float = self.scale
        if self.cap is not None:
            slope = output.mul_(self.scale / self.cap).tanh_().square().sub_(1).mul_(-self.scale)
            output.mul_(self.cap)
        elif self.scale != 1:
            output.mul_(self.scale)
        output[..., self.size :] = -math.inf
        return output, slope


@dataclass(frozen=True)
class NextTokenLoss:
    """The model's own loss: the cross-entropy, and for a mixture of experts `router` times its load-balancing loss.

    Without a `rule`, the model computes all its logits itself.
    """

    rule: LogitRule | None
    router: float

    @classmethod
    def of(cls, model: Any, router: float | None = None) -> "NextTokenLoss":
        """Takes a model without adapters. By default the router's loss counts if the model's config asks for it."""
        config = model.config.get_text_config()
        if router and not _has_router_loss(model):
            raise UsageError(f"router_loss is set, but a {config.model_type} model has no load-balancing loss")
        if router is None and getattr(config, "output_router_logits", False) and _has_router_loss(model):
            router = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        return cls(LogitRule.of(model), router or 0.0)

    def __call__(self, model: Any, batch: dict[str, Any]) -> Review:
        """With `count`, each token weighs the same in an accumulated step and in the logs, whichever batch it is in."""
        inputs: dict[str, Any] = {name: batch[name] for name in ("input_ids", "position_ids") if name in batch}
        labels, head, states = batch["labels"], model.get_output_embeddings(), []
        counted = labels != IGNORED

        def take_states(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            states.append(arguments[0])
            return (arguments[0][:1, :1].detach(), *arguments[1:])

        with ExitStack() as hooks:
            if self.rule is not None:
                hooks.enter_context(head.register_forward_pre_hook(take_states))
            if self.router:
                # The mask keeps padding out of the router's loss. In the attention it would join packed rows.
                inputs |= {"output_router_logits": True, "attention_mask": counted.flip(1).cumsum(1).flip(1) > 0}
                backbone = without_peft(model).base_model
                hooks.enter_context(backbone.register_forward_pre_hook(_without_mask, with_kwargs=True))
            output = model(**inputs, use_cache=False)
        if self.rule is None:
            total = cross_entropy(output.logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        elif batch["sparse"]:  # picking rows waits for the device, which pays only if many are left out
            total = summed_cross_entropy(head, self.rule, states.pop()[counted], labels[counted])
        else:
            total = summed_cross_entropy(head, self.rule, states.pop().flatten(0, 1), labels.flatten())
        count = counted.sum()
        loss = total / count.clamp(1)
        if not self.router:
            return Review(loss, count=count)
        terms = {"cross_entropy": loss.detach(), "router_loss": output.aux_loss.detach()}
        return Review(loss + self.router * output.aux_loss, count=count, scalars=terms)


@torch.no_grad()
def _has_router_loss(model: Any) -> bool:
    output = model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False, output_router_logits=True)
    return isinstance(getattr(output, "aux_loss", None), Tensor)


def _without_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"attention_mask": None}


def summed_cross_entropy(head: nn.Module, rule: LogitRule, states: Tensor, labels: Tensor) -> Tensor:
    """Runs the head on a few rows of `states` at a time.

    Each chunk is differentiated at once, so its logits are neither kept for the backward pass nor computed again.
    """
    trained = [weight for weight in head.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    learns, rows = states.requires_grad or bool(trained), min(_LOGITS_AT_ONCE // rule.size + 1, _MOST_ROWS)
    passes = _LinearHead(head, trained, rows) if type(head) is nn.Linear else _AnyHead(head, trained)
    in_cache = _LOGITS_IN_CACHE // rule.size + 1 if states.is_cpu else rows
    sums, of_states = [], []
    for chunk, targets in zip(states.detach().split(rows), labels.split(rows), strict=True):
        output = passes.forward(chunk)
        for part, own in zip(output.split(in_cache), targets.split(in_cache), strict=True):
            sums.append(_loss_then_gradient_(part, own, rule, learns=learns))
        if learns:
            of_states.append(passes.backward(chunk, output))
    total: Tensor = torch.stack(sums).sum()
    if learns:
        total = _Differentiated.apply(total, [torch.cat(of_states), *passes.gradients], states, *trained)  # type: ignore[no-untyped-call]
    return total


class _AnyHead:
    """Takes chunks through a head and back, and sums up the `gradients` of its trained weights in float32."""

    def __init__(self, head: nn.Module, trained: list[nn.Parameter]) -> None:
        self._head, self._trained = head, trained
        self.gradients = [torch.zeros_like(weight, dtype=torch.float32) for weight in trained]

    def forward(self, chunk: Tensor) -> Tensor:
        self._input = chunk.detach().requires_grad_(torch.is_grad_enabled())
        output: Tensor = self._head(self._input)
        self._output = output
        return output.detach()

    def backward(self, chunk: Tensor, gradient: Tensor) -> Tensor:
        of_chunk, *of_weights = torch.autograd.grad(self._output, [self._input, *self._trained], gradient)
        for total, part in zip(self.gradients, of_weights, strict=True):
            total.add_(part)
        return of_chunk


class _LinearHead(_AnyHead):
    """Differentiates a linear head by hand. Autograd would allocate logits and a whole gradient for each chunk."""

    def __init__(self, head: nn.Linear, trained: list[nn.Parameter], rows: int) -> None:
        super().__init__(head, trained)
        device = head.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
        self._weight, self._bias = head.weight.detach().to(dtype), head.bias
        self._output = self._weight.new_empty(rows, head.out_features)

    def forward(self, chunk: Tensor) -> Tensor:
        output = torch.mm(chunk.to(self._weight.dtype), self._weight.T, out=self._output[: len(chunk)])
        return output if self._bias is None else output.add_(self._bias.detach())

    def backward(self, chunk: Tensor, gradient: Tensor) -> Tensor:
        for total in self.gradients:
            if total.ndim == 1:  # the bias's
                total.add_(gradient.sum(0))
            elif gradient.dtype is torch.float32:
                total.addmm_(gradient.T, chunk)
            else:
                total.add_(gradient.T @ chunk)
        return gradient @ self._weight


def _loss_then_gradient_(output: Tensor, labels: Tensor, rule: LogitRule, *, learns: bool) -> Tensor:
    """Gives the summed loss, and writes its gradient over the head's `output`: a row's softmax, less 1 at its label."""
    logits, slope = rule.apply_(output.float())
    counted, places = (labels != IGNORED)[:, None], labels.clamp(0)[:, None]
    at_labels = logits.sub_(logits.amax(1, keepdim=True)).gather(1, places)
    sums = logits.exp_().sum(1, keepdim=True)
    losses = (sums.log() - at_labels).masked_fill_(~counted, 0)
    if learns:
        logits.mul_(counted / sums).scatter_(1, places, torch.expm1(-losses))
        output.copy_(logits.mul_(slope) if isinstance(slope, Tensor) or slope != 1 else logits)
    return losses.sum()


class _Differentiated(torch.autograd.Function):
    """Joins a number to the graph, given its gradients with respect to the `inputs`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient.float() * factor for gradient in ctx.saved_tensors)
