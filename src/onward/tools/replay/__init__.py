"""Rebuilds a run as it was just before any of its steps."""

from onward.tools.replay.result import Replay, check_folder, write_folder
from onward.tools.replay.route import Route
from onward.tools.replay.walking import walk

__all__ = ["Replay", "Route", "check_folder", "walk", "write_folder"]
