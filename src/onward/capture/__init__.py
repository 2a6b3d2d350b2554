"""`Compute(capture=True)`: runs a function as a CUDA graph, wherever that gives what the function gives."""
