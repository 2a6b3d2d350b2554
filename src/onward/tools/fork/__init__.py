"""Finds the state of a run at any step, for another run to go on from."""

from onward.tools.fork.point import fork_into

__all__ = ["fork_into"]
