"""Finds the state in a user's Python objects, wherever it is kept, in order to watch, digest or restore it."""
