"""Weights & Biases and MLflow.

A tracker's library runs in a process of its own, the sender, which follows the run's logs. In the trainer's process it
could block a step, hold the GIL, or draw from `random` between a reseed and the step that depends on it.
`writers` and `spool` run in the trainer. The other modules run in the sender, and do not import torch.
"""
