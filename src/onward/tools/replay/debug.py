"""Takes one step under anomaly detection, and finds where its first non-finite value comes from."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from onward.base.errors import NonFiniteError
from onward.base.nested import tensors_in
from onward.base.review import Review
from onward.compute.tensors import dense_parts
from onward.compute.weights import strip_compile_prefix
from onward.data.reader import MicroBatch
from onward.loop.training import Training
from onward.step.losses import Term

_REVIEW = "the review function"


def debug_step(training: Training, take_step: Callable[[], None]) -> tuple[str | None, bool]:
    """Gives the cause, if there is one, and whether the step came to its end."""
    watch = _Watch()
    with ExitStack() as stack:
        # Torch's own check would end the step at a NaN, pass over an infinity, and name no module.
        stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in training.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                path = strip_compile_prefix(name)
                label = f"the module {path!r}" if path else "the model"
                label += f" ({type(module).__name__})"
                stack.enter_context(module.register_forward_pre_hook(partial(watch.enter, label), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(watch.leave, always_call=True))
        training.callbacks.after_forward.append(watch.after_forward)
        stack.callback(training.callbacks.after_forward.remove, watch.after_forward)
        try:
            take_step()
            complete = True
        except Exception as error:
            # Some losses, such as BCELoss, raise on what they are given.
            watch.forward = watch.forward or (None if isinstance(error, NonFiniteError) else watch.suspect)
            if not (watch.forward or isinstance(error, NonFiniteError)):
                raise
            complete = False
    if watch.forward:
        return f"forward: {watch.forward}", complete
    if _spoiled([weight.grad for weight in training.parameters()]):
        cause = watch.backward or "the gradients ceased to be finite as they were summed or clipped"
        return f"backward: {cause}", complete
    if tensors := training.non_finite.find():
        return f"update: the loss and the gradients are finite, but afterwards {tensors[0]} is not", complete
    return None, complete


def _spoiled(tree: Any) -> str | None:
    """Names the kind of non-finite value that the tree holds, if any."""
    parts = [part.detach() for tensor in tensors_in(tree) for part in dense_parts(tensor)]
    values = [
        part.float() if part.itemsize == 1 else part for part in parts if part.is_floating_point() or part.is_complex()
    ]
    bad = [value for value in values if not value.isfinite().all()]
    return None if not bad else "NaN" if any(value.isnan().any() for value in bad) else "infinity"


class _Watch:
    """Follows the modules' calls, and their operations in the backward pass.

    Attributes:
        suspect: The source of the non-finite values that the current review is passing on.
        forward: That of the first loss that was not finite.
        backward: That of the first gradient that was not.
    """

    def __init__(self) -> None:
        self.suspect: str | None = None
        self.forward: str | None = None
        self.backward: str | None = None
        self._from_outside = False
        self._calls: list[tuple[str, str | None, str | None]] = []  # each: its label, its input's fault, the suspect
        self._nodes: set[Any] = set()

    def enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        caller = self._calls[-1][0] if self._calls else _REVIEW
        self._claim((args, kwargs), caller)
        given, before = _spoiled((args, kwargs)), self.suspect
        if given and not self.suspect:
            self.suspect, self._from_outside = f"{caller} passed {given} to {label}", not self._calls
        self._calls.append((label, given, before))

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._calls:
            return
        label, given, before = self._calls.pop()
        self._claim(output, label)
        if made := _spoiled(output):
            if not self.suspect:
                self.suspect, self._from_outside = f"{label} gave {made} from finite inputs", False
        elif output is not None and (given or not before):
            self.suspect = None  # it went no further, as the -inf of an attention mask does not

    def after_forward(self, review: Review, microbatch: MicroBatch, terms: list[Term]) -> None:
        losses = [term.loss for term in terms]
        self._claim(losses, _REVIEW)
        if not self.forward and (fault := _spoiled(losses)):
            names = [f" {name!r}" for name, loss in (review.losses or {}).items() if _spoiled(loss)]
            self.forward = self.suspect or f"{_REVIEW} made {fault} of the loss{''.join(names[:1])}; no module gave any"
            if (self._from_outside or not self.suspect) and (held := _spoiled(microbatch.batch)):
                self.forward = f"the batch holds {held}, and {self.forward}"
        self.suspect = None

    def _claim(self, tree: Any, label: str) -> None:
        """Watches the operations behind these tensors that nobody has claimed yet, as the work of `label`."""
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(tree)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):  # not a parameter
                self._nodes.add(node)
                node.register_hook(partial(self._after_backward, f"in {node.name()}{_source_line(node)}", label))
                waiting += [earlier for earlier, _ in node.next_functions]

    def _after_backward(self, where: str, label: str, results: Any, given: Any) -> None:
        if not self.backward and (fault := _spoiled(results)):
            self.backward = f"{label} gave a gradient of {fault}, {where}"


def _source_line(node: Any) -> str:
    """Finds where the operation was called, outside torch, by the stack that anomaly detection has kept."""
    frames = (re.match(r'\s*File "(.*)", line (\d+)', text) for text in node.metadata.get("traceback_", ()))
    own = [frame for frame in frames if frame and not frame[1].startswith(os.path.dirname(torch.__file__) + os.sep)]
    return f" from {own[-1][1]}:{own[-1][2]}" if own else ""
