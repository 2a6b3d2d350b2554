"""The trainer, and the loop that puts its steps, validations, logs and checkpoints in order."""
