"""Steps one of torch's optimizers with the same kernels, and less of the Python around them.

For a small model that Python takes longer than all of onward's loop. For Adam on the CPU, torch makes ten calls for
each parameter, and a tensor for each number in them; here a few calls serve a whole group.
"""

import inspect
from collections.abc import Hashable
from functools import lru_cache
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from onward.compute.torch_internals import FUSED_ADAM, FUSED_ADAMW, step_is_observed

_SMALL = 2**18  # weights in a group; beyond it the Python hardly counts, and copies for the proof would
_ADAM_OPTIONS = frozenset(
    {"params", "lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"}
    | {"foreach", "fused", "capturable", "differentiable"}
)
_LABELS = frozenset({"name", "param_names", "initial_lr"})  # in a group, but no option of the step
_ADAM_STATE = frozenset({"step", "exp_avg", "exp_avg_sq"})

_variant_of, _gradient_of = attrgetter("variant"), attrgetter("grad")
_kind_of = attrgetter("__class__", "grad.layout", "device", "dtype")
_moments_of = itemgetter("exp_avg", "exp_avg_sq", "step")
_switches_of = itemgetter("fused", "maximize", "decoupled_weight_decay")


class LeanStep:
    """Takes an optimizer's step without the wrappers that call hooks and tell the profiler, while there are neither.

    Adam's arithmetic is done here too, but only for options that are known, and only once an update with the same
    options has had the bits of torch's own.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, kind = optimizer, type(optimizer)
        wrappers_file = inspect.getfile(Optimizer)
        self._bare_step = inspect.unwrap(kind.step, stop=lambda step: step.__code__.co_filename != wrappers_file)
        self._is_adam = kind in (Adam, AdamW) and self._bare_step.__code__.co_filename == inspect.getfile(Adam)
        self._proven: set[Hashable] = set()

    def take(self) -> bool:
        """Gives False, and does nothing, if the step needs its wrappers."""
        optimizer = self._optimizer
        is_patched = "step" in optimizer.__dict__  # as by a scheduler
        if is_patched or step_is_observed(optimizer) or optimizer.defaults.get("differentiable"):
            return False
        with torch.set_grad_enabled(False):
            groups = _adam_groups(optimizer) if self._is_adam else None
            if groups is None:
                self._bare_step(optimizer)
            elif self._proven.issuperset(map(_variant_of, groups)):
                for group in groups:
                    group.update()
            else:
                self._step_and_compare(groups)
        return True

    def _step_and_compare(self, groups: list["_AdamGroup"]) -> None:
        """Has torch take the step, and takes it on copies too. Any difference leaves all later steps to torch."""
        copies = [group.copy() for group in groups]
        self._bare_step(self._optimizer)
        for group, copy in zip(groups, copies, strict=True):
            try:
                copy.update()
            except Exception:  # torch has changed or dropped a kernel
                self._is_adam = False
                return
            if not all(map(torch.equal, group.written(), copy.written())):
                self._is_adam = False
            elif any(mean.any() for mean in group.means):  # without a gradient, any arithmetic agrees
                self._proven.add(group.variant)


class _AdamGroup(NamedTuple):
    """A group's options, and its tensors for each parameter that has a gradient.

    Attributes:
        variant: All that chooses among the kernels, or lets a term vanish. Each variant has its own proof.
    """

    options: dict[str, Any]
    variant: Hashable
    parameters: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]

    def written(self) -> list[Tensor]:
        return list(chain(self.parameters, self.means, self.squares, self.steps))

    def copy(self) -> "_AdamGroup":
        lists = (self.parameters, self.gradients, self.means, self.squares, self.steps)
        return _AdamGroup(self.options, self.variant, *([tensor.clone() for tensor in tensors] for tensors in lists))

    def update(self) -> None:
        steps = self.steps
        torch._foreach_add_(steps, [_constant(1, steps[0].dtype)] * len(steps) if steps[0].is_cpu else 1)
        if self.options["fused"]:
            self._update_fused()
        else:
            self._update_unfused()

    def _update_fused(self) -> None:
        options = self.options
        kernel = (FUSED_ADAMW if options["decoupled_weight_decay"] else FUSED_ADAM).get()
        kernel(
            self.parameters,
            self.gradients,
            self.means,
            self.squares,
            [],
            self.steps,
            lr=options["lr"],
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=False,
            maximize=options["maximize"],
        )

    def _update_unfused(self) -> None:
        options, _, parameters, gradients, means, squares, steps = self
        lr, decay, (beta1, beta2) = options["lr"], options["weight_decay"], options["betas"]
        dtype, number = parameters[0].dtype, len(parameters)
        counts, corrections, sizes = list(map(Tensor.item, steps)), {}, {}
        for count in set(counts):  # mostly one for all
            corrections[count], sizes[count] = _constant((1 - beta2**count) ** 0.5, dtype), -(lr / (1 - beta1**count))
        if decay and options["decoupled_weight_decay"]:
            torch._foreach_mul_(parameters, [_constant(1 - lr * decay, dtype)] * number)
        elif decay:
            gradients = list(torch._foreach_add(gradients, parameters, alpha=decay))
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, [_constant(beta2, dtype)] * number)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_div_(roots, list(map(corrections.__getitem__, counts)))
        torch._foreach_add_(roots, [_constant(options["eps"], dtype)] * number)
        torch._foreach_addcdiv_(parameters, means, roots, list(map(sizes.__getitem__, counts)))


def _adam_groups(optimizer: Optimizer) -> list[_AdamGroup] | None:
    """Gives None unless every group is a small and ordinary one that has had a step before."""
    groups = []
    for options in optimizer.param_groups:
        if not _has_known_options(options) or (group := _adam_group(options, optimizer.state)) is None:
            return None
        groups.append(group)
    return groups


def _has_known_options(options: dict[str, Any]) -> bool:
    if options.keys() - _LABELS != _ADAM_OPTIONS or options["amsgrad"] or type(options["lr"]) is not float:
        return False
    if options["capturable"] or options["differentiable"] or options["foreach"]:
        return False
    are_numbers = {*map(type, (*options["betas"], options["eps"], options["weight_decay"]))} <= {int, float}
    # Unless it is fused, torch goes one parameter at a time only on the CPU.
    is_single = not options["maximize"] and options["params"] and options["params"][0].is_cpu
    return are_numbers and bool(options["fused"] or is_single)


def _adam_group(options: dict[str, Any], state: dict[Tensor, Any]) -> _AdamGroup | None:
    """Collects a group's tensors. Each step does that anew, so the loops over them are left to `map`."""
    parameters = [parameter for parameter in options["params"] if parameter.grad is not None]
    if sum(map(Tensor.numel, parameters)) > _SMALL or len(kinds := set(map(_kind_of, parameters))) != 1:
        return None
    kind, layout, device, dtype = kinds.pop()
    states: list[Any] = list(map(state.get, parameters))
    if kind is not nn.Parameter or layout is not torch.strided or not all(states):
        return None
    if set(map(frozenset, states)) != {_ADAM_STATE}:
        return None
    if not options["fused"]:
        overlap = len(set(map(Tensor.data_ptr, parameters))) < len(parameters)  # so the order of the calls matters
        if overlap or not parameters[0].is_cpu or dtype not in (torch.float32, torch.float64):
            return None
    variant = (device, dtype, _switches_of(options), not options["lr"], not options["weight_decay"])
    means, squares, steps = map(list, zip(*map(_moments_of, states), strict=True))
    return _AdamGroup(options, variant, parameters, list(map(_gradient_of, parameters)), means, squares, steps)


@lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")
