"""Quick imports at the start of onward's own processes."""

import gc
import importlib
import sys


def import_for_good(module: str) -> None:
    """Imports a module that brings torch with it, and keeps the garbage collector away from all that then exists.

    The collector would walk torch's objects again and again during the import, and several times more at exit.
    """
    if "torch" in sys.modules:  # this is the user's own process, or the work is done
        return
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
