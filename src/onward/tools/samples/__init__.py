"""Finds the samples that a step of a run saw, from a checkpoint's place in the data and without training."""
