"""Rebuilds the state of a run just before any of its steps."""
