"""Makes torch choose deterministic kernels, and learns where it has none.

In torch's strict mode an operator without a deterministic kernel raises, and no list of those can be whole, since
extensions have their own. So the default is `warn_only`, in which no operator raises and each such one gives an alert.
Only attention gets other kernels in that mode than in the strict one, so its backward pass alone is made strict.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsIndex

import torch

from onward.compute.switches import assigned

Note = Callable[[str], None]

_OFF, _WARN, _STRICT = range(3)  # as torch.get_deterministic_debug_mode gives them
_ATTENTION = {  # the backward passes; only cuDNN's has no deterministic form
    "_flash_attention_backward": True,
    "_efficient_attention_backward": True,
    "_cudnn_attention_backward": False,
}
_listeners: list[Note] = []  # one for each runtime under the default; an evaluation may lie within a run


def switches_against_exactness() -> Iterator[str]:
    """Yields the reasons why kernels on CUDA, with torch's switches as they stand, may differ from run to run."""
    mode = torch.get_deterministic_debug_mode()
    if mode == _OFF:
        yield "deterministic kernels are turned off"
    elif mode == _WARN and not _listeners:
        yield "the script has set warn_only=True, which leaves attention and some operators non-deterministic"
    if torch.backends.cudnn.benchmark:
        yield "the script has set cudnn.benchmark, which chooses kernels by timing them"


@contextmanager
def _mode(*, warn_only: bool) -> Iterator[None]:
    from torch._inductor import config as inductor  # torch overwrites its flag along with the mode

    with ExitStack() as undo:
        undo.enter_context(assigned(inductor, "deterministic", True))
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        # Filling costs a kernel for each allocation, and matters only to code that reads what it never wrote.
        undo.enter_context(assigned(torch.utils.deterministic, "fill_uninitialized_memory", False))
        yield


@contextmanager
def strict_kernels() -> Iterator[None]:
    """Makes every operator deterministic, or raise."""
    with _mode(warn_only=False), assigned(torch.backends.cudnn, "benchmark", False):
        yield


@contextmanager
def deterministic_where_possible(note: Note, *, several_gpus: bool) -> Iterator[None]:
    """Makes every operator deterministic that can be, and notes the others. A mode that the script has set stands.

    Args:
        several_gpus: The backward pass has a thread for each GPU. The mode is process-wide, so while attention is
            strict on one, an operator could raise on another. Attention is then noted instead.
    """
    with ExitStack() as undo:
        if torch.get_deterministic_debug_mode() == _OFF:
            undo.enter_context(_mode(warn_only=True))
            undo.enter_context(_hearing_alerts())
            undo.enter_context(_without_cudnn_attention())
            operators = {name: strict and not several_gpus for name, strict in _ATTENTION.items()}
            undo.enter_context(strict_within(operators, "CUDA"))
        elif not _listeners:
            yield
            return
        _listeners.append(note)
        undo.callback(_listeners.pop)
        yield


def _alert(operator: str) -> None:
    for note in _listeners:
        note(f"{operator} has no deterministic kernel")


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Rules out cuDNN's attention as the strict mode does, unless the script has narrowed the choice itself."""
    cuda = torch.backends.cuda
    with ExitStack() as undo:
        if cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled():
            undo.callback(cuda.enable_cudnn_sdp, True)
            cuda.enable_cudnn_sdp(False)
        yield


@contextmanager
def strict_within(operators: dict[str, bool], dispatch_key: str) -> Iterator[None]:
    """Runs each of these kernels in the strict mode, or where its entry is False, gives an alert for it."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
            for name, strict in operators.items():
                try:
                    plain = torch.library.get_kernel(f"aten::{name}", dispatch_key)
                except RuntimeError:  # this build of torch lacks it
                    continue
                kernel = _wrapped(name, plain.call_boxed, strict=strict)
                library.impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)
        yield
    finally:
        del library  # which puts torch's kernels back


def _wrapped(name: str, call: Callable[..., Any], *, strict: bool) -> Callable[..., Any]:
    def kernel(*arguments: Any, **options: Any) -> Any:
        if torch.get_deterministic_debug_mode() != _WARN:
            return call(*arguments, **options)
        if not strict or (options.get("num_splits_key") or 1) > 1:  # the strict mode refuses split keys
            _alert(name)  # torch's own comes once in a process
            return call(*arguments, **options)
        torch.set_deterministic_debug_mode(_STRICT)
        try:
            return call(*arguments, **options)
        finally:
            torch.set_deterministic_debug_mode(_WARN)

    return kernel


class _AlertPattern:
    """Stands for the pattern in a warning filter, where it sees each warning before any filter can hide it."""

    pattern = r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"

    def match(self, text: str) -> bool:
        if found := re.match(self.pattern, text):
            _alert(found[1])
        return bool(found and _listeners)


_IGNORE_ALERTS: Any = ("ignore", _AlertPattern(), UserWarning, None, 0)


class _Filters(list[Any]):
    """Python's warning filters, with the one for alerts always in front.

    A filter that a script adds during the run would come before it, and then hide an alert or raise it as an error.
    """

    def insert(self, index: SupportsIndex, item: Any) -> None:
        super().insert(index or 1, item)

    def pop(self, index: SupportsIndex = -1) -> Any:
        return super().pop(index or 1)

    def __getitem__(self, index: Any) -> Any:  # catch_warnings works on a copy
        return _Filters(self) if index == slice(None) else super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:  # resetwarnings empties it in this way, or in the next
        super().__setitem__(index, value)
        self._lead()

    def __delitem__(self, index: Any) -> None:
        super().__delitem__(index)
        self._lead()

    def _lead(self) -> None:
        if _IGNORE_ALERTS not in self:
            super().insert(0, _IGNORE_ALERTS)


@contextmanager
def _hearing_alerts() -> Iterator[None]:
    """Turns torch's alerts into notes. Filters that the script adds meanwhile are kept."""
    own: Any = warnings.filters
    with assigned(warnings, "filters", _Filters([_IGNORE_ALERTS, *own])):
        with warnings.catch_warnings():  # makes Python forget which warnings it has shown, and so would skip
            pass
        try:
            yield
        finally:
            own[:] = [entry for entry in warnings.filters if entry != _IGNORE_ALERTS]
