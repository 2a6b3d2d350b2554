"""Mixing and packing, as functions from a position to a sample. They have no state, so a resume has none to restore."""
