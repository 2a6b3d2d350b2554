"""Python runs this at its start. It installs the simulated device when, and only if, the process imports torch."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        import_module("simulated_cuda_native")  # first, since torch asks only once whether there is CUDA
        super().exec_module(module)
        import_module("simulated_cuda").install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
