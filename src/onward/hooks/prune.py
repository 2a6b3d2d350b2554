"""Gradual magnitude pruning."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.weight_norm import WeightNorm

from onward.base.durations import Duration, interval, share_between, single_span
from onward.base.errors import UsageError, not_among, number_between, whole_number
from onward.base.media import Last
from onward.compute.dtensor import is_sharded, local, own_shard, placed_like
from onward.compute.optimizers import trained_parameters
from onward.compute.tensors import is_arithmetic, require_arithmetic
from onward.compute.weights import by_plain_name
from onward.hooks.smallest import all_but_smallest, all_but_smallest_shared
from onward.loop.hook import BuiltinHook
from onward.loop.trainer import Trainer, handle_of
from onward.step.objective import Objective, optimizers_of

RAMPS: dict[str, Callable[[float], float]] = {
    "linear": lambda u: u,
    "cubic": lambda u: 1 - (1 - u) ** 3,
    "exponential": lambda u: math.exp(-((1 - u) ** 3)),
}


def _weight_norm_gains(model: nn.Module) -> Iterator[Tensor]:
    """Yields the gains of torch's two weight normalisations. They are like biases, but have a weight's dimensions."""
    for module in model.modules():
        if isinstance(module, ParametrizationList) and isinstance(module[0], nn.utils.parametrizations._WeightNorm):
            yield module.get_parameter("original0")
        for hook in getattr(module, "_forward_pre_hooks", {}).values():
            if isinstance(hook, WeightNorm):
                yield module.get_parameter(hook.name + "_g")


class Prune(BuiltinHook):
    """Gradual magnitude pruning zeroes more and more of the smallest weights, and holds them at zero.

    The method is that of Zhu and Gupta, 2017. Of n prunable weights, round(p x n) are removed at sparsity p. The model
    is not reparametrised: saved weights, averages too, hold real zeros under plain keys. Ranking and patience start
    once the ramp has ended.

    Args:
        sparsity: The share of the prunable weights to remove.
        start: Where the ramp begins.
        end: Where it reaches the target.
        remaining: In place of `sparsity`: how many of all the model's parameters are to remain.
        ramp: "linear", "cubic" (1 - (1 - u)^3) or "exponential" (exp(-(1 - u)^3)).
        per_layer: Prune each parameter to the sparsity, rather than rank all weights together.
        parameters: Names of parameters or modules, or patterns such as "encoder.*.weight"; by default all that
            are trained. Of these, those with two or more dimensions are pruned, but for the gains of weight
            normalisation.
        every: The interval at which the masks follow the ramp, beside at its start and end. By default they
            follow it in a hundred stages, or at each step if the ramp has fewer.

    Example:
        >>> trainer.hooks = [onward.Prune(0.5, end="1 epoch")]
        >>> result = trainer.fit()
        >>> int((model.weight == 0).sum()), model.weight.numel()
        (6, 12)
    """

    priority = 30  # before the averages take the step's weights
    rewinds = True

    _masks: dict[str, Tensor]
    _level: float  # the sparsity that the masks stand at
    _removed: int
    _done: bool

    def __init__(
        self,
        sparsity: float | None = None,
        start: str | Duration = "0 steps",
        end: str | Duration = "75 %",
        *,
        remaining: int | None = None,
        ramp: str = "cubic",
        per_layer: bool = False,
        parameters: Sequence[str] | None = None,
        every: str | Duration | None = None,
    ) -> None:
        if (sparsity is None) == (remaining is None):
            raise UsageError("Prune needs either a sparsity or a number of remaining parameters")
        if ramp not in RAMPS:
            raise not_among("ramp", ramp, "the ramps", RAMPS)
        self.sparsity = None if sparsity is None else number_between("Prune's sparsity", sparsity, 0, 1, closed=True)
        self.remaining = None if remaining is None else whole_number("Prune's remaining", remaining)
        self.begin, self.end = single_span(start, "Prune's start"), single_span(end, "Prune's end")
        if type(self.begin) is type(self.end) and self.end.amount < self.begin.amount:
            raise UsageError(f"Prune ends at '{self.end}', before it starts at '{self.begin}'")
        self.ramp, self.per_layer = ramp, per_layer
        self.parameters = [parameters] if isinstance(parameters, str) else parameters and list(parameters)
        self.every = None if every is None else interval(every, "Prune's every")

    def _chosen(self, trainer: Trainer) -> dict[str, Tensor]:
        gains = set(map(id, _weight_norm_gains(trainer.model)))
        named: dict[str, Tensor] = by_plain_name(trainer.model.named_parameters())
        weights = {name: weight for name, weight in named.items() if weight.ndim >= 2 and id(weight) not in gains}
        if self.parameters is None:
            return weights
        chosen = set()
        for pattern in self.parameters:
            matches = {name for name in weights if fnmatchcase(name, pattern) or name.startswith(pattern + ".")}
            if not matches:
                raise not_among("Prune's parameter", pattern, "those with two or more dimensions", weights)
            chosen |= matches
        return {name: weight for name, weight in weights.items() if name in chosen}

    def start(self, trainer: Trainer) -> None:
        self._candidates, self._world = self._chosen(trainer), handle_of(trainer).runtime.world
        self._total = sum(parameter.numel() for parameter in trainer.model.parameters())
        owners = {id(weight): name for name, weight in self._candidates.items()}
        everything = by_plain_name(trainer.model.named_parameters(remove_duplicate=False))  # tied ones too
        self._keys = {key: owners[id(weight)] for key, weight in everything.items() if id(weight) in owners}
        self.load_state_dict({"masks": {}, "level": 0.0, "removed": 0, "done": False})
        if self.parameters is not None or all(isinstance(hook, BuiltinHook) for hook in trainer.hooks):
            self._take(self._prunable_now(trainer))
        else:  # a hook may yet thaw them
            self._take([name for name, weight in self._candidates.items() if is_arithmetic(weight)])

    def _prunable_now(self, trainer: Trainer) -> Collection[str]:
        """Names the weights that were asked for, or else those that are trained or have been pruned before."""
        if self.parameters is not None:
            return self._candidates
        trained = set(map(id, trained_parameters(optimizers_of(trainer.objectives))))
        return {name for name, weight in self._candidates.items() if id(weight) in trained or name in self._masks}

    def _take(self, names: Collection[str]) -> None:
        """Makes these the weights to prune, and works out the sparsity that they are to reach."""
        self._weights = {name: weight for name, weight in self._candidates.items() if name in names}
        require_arithmetic(self._weights, "Prune", "name what it is to prune with parameters=[...]")
        self._prunable = sum(weight.numel() for weight in self._weights.values())
        if not self._prunable:
            raise UsageError(
                "Prune found no trained parameter with two or more dimensions; name frozen ones with parameters=[...]"
            )
        fewest = self._total - self._prunable
        if self.remaining is not None and not fewest <= self.remaining <= self._total:
            raise UsageError(
                f"Prune cannot leave {self.remaining} parameters: the model has {self._total}, "
                f"and {fewest} of them are not prunable"
            )
        self._target = self.sparsity or (self._total - (self.remaining or self._total)) / self._prunable

    def before_update(self, trainer: Trainer, objective: Objective) -> None:
        """Zeroes the removed weights' gradients, so that they take no part in the norm or the optimizer's moments."""
        pairs = [(self._weights[name].grad, mask) for name, mask in self._masks.items()]
        dense = [(gradient, mask) for gradient, mask in pairs if gradient is not None and not gradient.is_sparse]
        if dense:
            torch._foreach_mul_([gradient for gradient, _ in dense], [mask for _, mask in dense])

    def after_step(self, trainer: Trainer) -> None:
        clock, run = trainer.clock, handle_of(trainer)
        if not self._done and self.begin.reached(clock):
            self._done = self.end.reached(clock)
            share, before = (min(share_between(self.begin, self.end, at), 1.0) for at in (clock, clock.previous()))
            due = int(100 * share) > int(100 * before) if self.every is None else self.every.due(clock)
            if self._done or due or not self._masks:
                share, prunable = 1.0 if self._done else share, self._prunable
                self._take(self._prunable_now(trainer))
                if self._prunable != prunable:  # a layer has been thawed
                    self._level = self._removed / self._prunable
                self._select(max(self._level, self._target * RAMPS[self.ramp](share)))
        prefix = "" if self.name == "prune" else self.name + "/"
        run.log(prefix + "sparsity", Last(self._removed / self._prunable))
        run.log(prefix + "remaining_parameters", Last(self._total - self._removed))

    @torch.no_grad()
    def enforce(self) -> None:
        if self._masks:
            torch._foreach_mul_([self._weights[name] for name in self._masks], list(self._masks.values()))

    @torch.no_grad()
    def _select(self, level: float) -> None:
        groups = [[name] for name in self._weights] if self.per_layer else [list(self._weights)]
        sizes = [sum(self._weights[name].numel() for name in names) for names in groups]
        counts = [round(level * size) for size in sizes]
        if self.remaining is not None and self.per_layer:
            # Rounding the running total, not each layer, lands on the very number that was asked for.
            totals = [round(level * sum(sizes[:index])) for index in range(len(sizes) + 1)]
            counts = [after - before for before, after in pairwise(totals)]
        for names, count in zip(groups, counts, strict=True):
            self._remove_smallest(names, count)
        self._level, self._removed = level, sum(counts)
        self.enforce()

    def _remove_smallest(self, names: list[str], count: int) -> None:
        weights = [self._weights[name] for name in names]
        sizes = [local(weight).abs().to(torch.promote_types(weight.dtype, torch.float32)) for weight in weights]
        for name, size in zip(names, sizes, strict=True):
            if name in self._masks:
                size.masked_fill_(local(self._masks[name]) == 0, -1)  # what is gone stays gone
        if is_sharded(weights[0]):
            _, shards = own_shard(weights[0].device_mesh)  # type: ignore[attr-defined]
            kept = all_but_smallest_shared(sizes, count, self._world, shards)
        else:
            kept = all_but_smallest(sizes, count)
        for name, weight, keep in zip(names, weights, kept, strict=True):
            self._masks[name] = torch.empty_like(weight)
            local(self._masks[name]).copy_(keep)

    def settled(self) -> bool:
        return self._done

    def constrain(self, weights: dict[str, Any]) -> dict[str, Any]:
        masked = {name: weights[name] * mask for name, mask in self._masks.items()}
        return weights | {key: masked[name] for key, name in self._keys.items() if name in masked}

    def state_dict(self) -> dict[str, Any]:
        masks = {name: mask != 0 for name, mask in self._masks.items()}
        return {"masks": masks, "level": self._level, "removed": self._removed, "done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In the weights' own dtype and layout, which is what makes multiplying them all one fast call.
        self._masks = {
            name: torch.empty_like(weight).copy_(placed_like(state["masks"][name], weight))
            for name, weight in self._candidates.items()
            if name in state["masks"]
        }
        if self._masks:
            self._take(self._masks if self.parameters is None else self._candidates)
        self._level = state["level"]
        self._removed = state["removed"]
        self._done = state["done"] and self._level >= self._target
