"""The training step: forward, backward, gradient accumulation, clipping and the optimizer's update."""
