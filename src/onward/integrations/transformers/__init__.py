"""Trains an unchanged `transformers.Trainer`. `build.py` has `from_transformers`, and is the place to start reading.

The trainer has its own step, precision, DDP and evaluation, so it needs what a hand-written loop needs: a `Run`. Its
own `train` is called, and only the loop over epochs and steps within that is replaced, by the one in `training.py`.
"""
