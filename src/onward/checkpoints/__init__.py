"""Turns live state into the tensors and trees of a checkpoint and back, and reads weights from other files."""
