"""The public names that only read stored runs, and so do without torch."""

from onward.tools.results import results

__all__ = ["results"]
