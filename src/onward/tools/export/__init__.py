"""A checkpoint as one file that needs nothing of onward's: its weights, or the model itself."""
