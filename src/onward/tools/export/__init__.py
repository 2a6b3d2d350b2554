"""A checkpoint as one file that needs nothing of onward's: its weights, or the model itself."""

from onward.tools.export.delivery import Export
from onward.tools.export.model import export_model
from onward.tools.export.weights import export_weights

__all__ = ["Export", "export_model", "export_weights"]
