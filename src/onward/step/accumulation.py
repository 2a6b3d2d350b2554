"""Accumulates, measures and clips gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from onward.base.errors import UsageError
from onward.compute.dtensor import whole
from onward.step.losses import Term, total_of


def gradient_norm(parameters: list[Tensor]) -> Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros((), device=parameters[0].device if parameters else None)
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    return whole(torch.nn.utils.get_total_norm(dense))


def gradients_of(
    loss: Tensor, parameters: list[Tensor], scaler: torch.amp.GradScaler | None, *, others: Iterable[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """Runs a backward pass and gives its gradients. The `grad` of the parameters, and of the `others`, stays."""
    before = {parameter: parameter.grad for parameter in (*parameters, *others)}
    try:
        for parameter in before:
            parameter.grad = None
        (loss if scaler is None else scaler.scale(loss)).backward()
        return {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient


@dataclass(slots=True)
class _Pool:
    """The gradients that share one count. Until the group's total is known, `expected` stands in for it."""

    expected: float
    total: float = 0.0
    gradients: list[Tensor | None] | None = None


class Accumulation:
    """Builds the gradient of one joined batch from a group of batches, weighting each by its count.

    With equal counts each loss is divided by the size of the group and nothing else is done, just as in a
    hand-written loop. Terms with counts of their own need a backward pass and a set of gradients each, since
    their final weights are not known before the last batch.
    """

    def __init__(self, parameters: list[Tensor], size: int, scaler: torch.amp.GradScaler | None) -> None:
        self._parameters, self.size, self._scaler = parameters, size, scaler
        self._pools: dict[str | None, _Pool] = {}
        self._active: _Pool | None = None
        self.has_loss = False

    @property
    def separate_sums(self) -> int:
        """How many sets of gradients are kept apart until `finish`."""
        return len(self._pools) if self.size > 1 else 1

    @property
    def totals(self) -> dict[str | None, float]:
        """Each term's counts so far."""
        return {name: pool.total for name, pool in self._pools.items()}

    def expect(self, counts: Mapping[str | None, float], total: float | None = None) -> None:
        """Takes the terms' counts before a `backward`. By default the group's `total` is expected from the first."""
        self.has_loss |= bool(counts)
        for name, count in counts.items():
            self._pools.setdefault(name, _Pool(total or count * self.size)).total += count

    def adopt(self, totals: Mapping[str | None, float], expected: float | None = None) -> None:
        """Takes the totals as a mean over all processes, as their gradients will be, before the last `backward`.

        The gradients so far are weighted anew, unless all processes have `expected` the same.
        """
        for name, total in totals.items():
            self.has_loss = True
            pool = self._pools.setdefault(name, _Pool(expected or total))
            if expected is None and pool.expected != total:
                held = [parameter.grad for parameter in self._parameters] if pool is self._active else pool.gradients
                if gradients := [gradient for gradient in held or () if gradient is not None]:
                    torch._foreach_mul_(gradients, pool.expected / total)
                pool.expected = total
            pool.total = total

    def backward(self, terms: list[Term]) -> None:
        """Adds one batch's gradients."""
        trained = []
        for term in terms:
            if term.loss.requires_grad:
                divisor = self._pools[term.name].expected / term.count
                trained.append(term if divisor == 1 else term._replace(loss=term.loss / divisor))
        if not trained:
            raise UsageError(
                "the loss has no gradient: it depends on no trainable parameter, or was computed under no_grad "
                "or after detach() or item()"
            )
        if self.size == 1:
            self._differentiate(total_of(trained), retain_graph=False)
            return
        for term in trained:
            self._activate(self._pools[term.name])
            self._differentiate(term.loss, retain_graph=term is not trained[-1])

    def add(self, gradients: Mapping[Tensor, Tensor], term: Term) -> None:
        """Adds gradients that were taken before their count was known, in place of `expect` and `backward`."""
        self.expect({term.name: term.count})
        if self.size == 1:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            return
        pool = self._pools[term.name]
        share, sums = term.count / pool.expected, pool.gradients or [None] * len(self._parameters)
        given = {index: gradients[weight] for index, weight in enumerate(self._parameters) if weight in gradients}
        known = {index: held for index in given if (held := sums[index]) is not None}
        if known:
            torch._foreach_add_(list(known.values()), [given.pop(index) for index in known], alpha=share)
        if given:
            for index, gradient in zip(given, torch._foreach_mul(list(given.values()), share), strict=True):
                sums[index] = gradient
        pool.gradients = sums

    def _differentiate(self, loss: Tensor, *, retain_graph: bool) -> None:
        if self._scaler is not None:
            loss = self._scaler.scale(loss)
        loss.backward(retain_graph=retain_graph)

    def _activate(self, pool: _Pool) -> None:
        if self._active is not None and self._active is not pool:
            self._active.gradients = [parameter.grad for parameter in self._parameters]
            for index, parameter in enumerate(self._parameters):
                parameter.grad = pool.gradients[index] if pool.gradients else None
            pool.gradients = None
        self._active = pool

    def finish(self) -> None:
        """Puts the true totals in the place of the expected ones. A second call does nothing."""
        pools, self._pools = self._pools, {}
        if not pools or self.size == 1:
            return
        active = self._active or next(iter(pools.values()))  # a process without a batch may have others' gradients
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if active.expected != active.total and gradients:
            torch._foreach_mul_(gradients, active.expected / active.total)
        for pool in pools.values():
            if pool.expected != pool.total and (aside := [grad for grad in pool.gradients or () if grad is not None]):
                torch._foreach_mul_(aside, pool.expected / pool.total)
            for parameter, gradient in zip(self._parameters, pool.gradients or (), strict=False):
                if gradient is not None:
                    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
