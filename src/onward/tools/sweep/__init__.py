"""Hyperparameter search: the space, the choice of settings, the workers, and the table of results."""
