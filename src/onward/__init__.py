"""Train PyTorch models in runs that survive being killed, byte for byte.

`onward.api_reading`, `onward.api` and `onward.api_tools` list the public names. They are imported in that order until a
name is found, so that neither `onward --help` nor `onward.results` waits for torch.
"""

import importlib
import typing

from onward.base.pid_one import heed_sigterm as _heed_sigterm
from onward.base.version import __version__ as __version__

_heed_sigterm()

if typing.TYPE_CHECKING:
    from onward.api import *  # noqa: F403
    from onward.api_reading import *  # noqa: F403
    from onward.api_tools import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        lists = (importlib.import_module(f"onward.{module}") for module in ("api_reading", "api", "api_tools"))
        if name == "__all__":
            return sorted(public for module in lists for public in module.__all__)
        for module in () if name.startswith(("_", "api")) else lists:
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'onward' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
