"""Trains an unchanged LightningModule. `build.py` has `from_lightning`, and is the place to start reading.

Nothing here imports Lightning by name: a module brings its own, be it `lightning.pytorch` or `pytorch_lightning`.
"""
