"""The names of the timings. A report reads them without importing torch."""

PHASES = ("loading", "transfer", "forward", "backward", "update", "validation", "saving", "other")
FIGURES = ("tokens_per_second", "peak_memory_gib", "mfu")
