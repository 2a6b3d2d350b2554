"""Gradients at fixed addresses, where one graph leaves them and the next finds them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from onward.capture.probe import is_plain


class StaticGradients:
    def __init__(self) -> None:
        self._buffers: dict[Tensor, Tensor] = {}
        self._made = 0

    def store(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Copies each parameter's gradient to its address. A sparse one has none, and is given back as it is."""
        plain = {parameter: gradient for parameter, gradient in gradients.items() if is_plain(gradient)}
        for parameter, gradient in plain.items():
            if parameter not in self._buffers or _form(self._buffers[parameter]) != _form(gradient):
                self._buffers[parameter] = torch.empty_like(gradient)
                self._made += 1
        stored = {parameter: self._buffers[parameter] for parameter in plain}
        if plain:
            with torch.no_grad():
                torch._foreach_copy_(list(stored.values()), list(plain.values()))
        return {**gradients, **stored}

    @property
    def generation(self) -> int:
        """Changes whenever a buffer is made."""
        return self._made

    def settle(self, parameters: Sequence[Tensor]) -> tuple[bool, ...]:
        """Moves what is elsewhere to its address. Gives which parameters have a gradient."""
        gradients, buffers = [each.grad for each in parameters], self._buffers
        pairs = zip(parameters, gradients, strict=True)
        if elsewhere := {each: grad for each, grad in pairs if grad is not None and grad is not buffers.get(each)}:
            for parameter, buffer in self.store(elsewhere).items():
                parameter.grad = buffer
        return tuple([each is not None for each in gradients])

    def hand_out_copies(self, parameters: Sequence[Tensor]) -> None:
        """For code that may keep a gradient, which the next replay would overwrite."""
        if static := [each for each in parameters if each.grad is not None and each.grad is self._buffers.get(each)]:
            copies = torch._foreach_mul([self._buffers[each] for each in static], 1)  # one kernel for all
            for parameter, copy in zip(static, copies, strict=True):
                parameter.grad = copy


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
