"""Trains an unchanged LightningModule, with its callbacks and loggers.

`build.py` has `from_lightning`, and is the place to start reading.
Nothing here imports Lightning by name: a module brings its own, be it `lightning.pytorch` or `pytorch_lightning`.
Its real `Trainer` holds the parts and calls the hooks (`facade.py`); only the loops are onward's.
"""
