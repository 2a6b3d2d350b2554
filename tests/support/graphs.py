"""A stand-in for CUDA graphs on the CPU, with their traps.

It records operators and replays them on the same memory. So Python values and addresses are frozen, a capture changes
no tensor, a wait for the device makes it fail, and a replay spoils the results of every graph in its pool.
"""

import re
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from onward.capture.no_graphs import NoGraphs
from onward.compute import graphs

aten = torch.ops.aten
_DEVICES = ["cpu", "cuda"]  # on which optimizers take the paths that they take on CUDA


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _address(tensor):
    """The same memory, whatever becomes of the tensor."""
    with _disable_current_modes():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.own, self.originals = [], {}, {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._local_scalar_dense.default and _memory(args[0]) not in self.constants:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = tree_map_only(torch.Tensor, _address, (args, kwargs))
        for tensor in _tensors(given):
            if operator is aten.lift_fresh.default:
                self.constants.add(_memory(tensor))
            if _memory(tensor) not in self.own and _memory(tensor) not in self.originals:
                self.originals[_memory(tensor)] = (tensor.untyped_storage(), tensor.untyped_storage().clone())
        result = operator(*args, **kwargs)
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            known = {_memory(each) for each in _tensors(given)}
            made = [_address(each) if _memory(each) not in known else None for each in _tensors(result)]
            self.own |= {_memory(each): each for each in made if each is not None}
            self.calls.append((operator, given, made))
        return result

    def __enter__(self):
        self.constants, self.randomness = set(), torch.get_rng_state()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        for storage, original in self.originals.values():
            storage.copy_(original)
        self.originals = None
        torch.set_rng_state(self.randomness)

    def spoil(self):
        for tensor in self.own.values():
            tensor.untyped_storage().fill_(255)


class RecordedGraphs(NoGraphs):
    def __init__(self, device):
        self.pool = WeakSet()

    def capture(self, function):
        with Recording() as recording:
            result = function()
        recording.spoil()
        self.pool.add(recording)

        def replay():
            for each in self.pool:
                each.spoil()
            for operator, (args, kwargs), made in recording.calls:
                for into, value in zip(made, _tensors(operator(*args, **kwargs)), strict=True):
                    if into is not None:
                        into.untyped_storage().copy_(value.untyped_storage())

        return replay, result


@contextmanager
def standing_in(*, eager=False):
    """Within it, `Compute("cpu", capture=True)` captures. With `eager`, the same steps run without graphs."""
    backends = {"cpu": NoGraphs, "cuda": NoGraphs} if eager else {"cpu": RecordedGraphs}
    optimizers = [each for name, each in sys.modules.items() if name.startswith("torch.optim.")]
    with ExitStack() as stack:
        stack.enter_context(patch.dict(graphs.BY_DEVICE, backends))
        stack.enter_context(patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: _DEVICES))
        for module in optimizers:
            if hasattr(module, "_get_capturable_supported_devices"):
                stack.enter_context(patch.object(module, "_get_capturable_supported_devices", lambda **_: _DEVICES))
        yield


def replayed_steps(run_dir):
    """Over all starts that came to an end."""
    return sum(map(int, re.findall(r"(\d+) of \d+ steps .* were replayed", Path(run_dir, "log.txt").read_text())))
