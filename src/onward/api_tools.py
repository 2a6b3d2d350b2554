"""The public names of the tools and integrations, which a script that only trains never waits for."""

from onward.integrations.lightning.build import from_lightning
from onward.integrations.trackers.writers import MLflow, WandB
from onward.integrations.transformers.build import from_transformers
from onward.tools.check import CheckReport, Finding
from onward.tools.export.api import export
from onward.tools.export.result import Export
from onward.tools.load import load
from onward.tools.probe_hooks import Latency, ReceptiveField
from onward.tools.probes import Timing, latency, receptive_field
from onward.tools.rate_finder import RateCurve, find_rate
from onward.tools.replay.api import replay
from onward.tools.replay.result import Replay
from onward.tools.sweep.api import sweep

__all__ = [
    "CheckReport",
    "Export",
    "Finding",
    "Latency",
    "MLflow",
    "RateCurve",
    "ReceptiveField",
    "Replay",
    "Timing",
    "WandB",
    "export",
    "find_rate",
    "from_lightning",
    "from_transformers",
    "latency",
    "load",
    "receptive_field",
    "replay",
    "sweep",
]
