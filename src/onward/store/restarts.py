"""How the checks of a run's restarts came out, as timings.jsonl tells it. It does not import torch."""

from typing import IO

from onward.store.jsonl import read_events

EVENT = "restart_check"
VERIFIED, DIFFERS, SKIPPED = "verified", "differs", "skipped"


def restart_outcomes(timings: IO[bytes]) -> list[str | None]:
    """Returns the last finding for each restart, or None where there was nothing to compare."""
    outcomes: list[str | None] = []
    started = False
    for line in read_events(timings):
        if line["event"] == "resume" or (line["event"] == "start" and started):
            outcomes.append(None)
        elif line["event"] == EVENT and outcomes:
            outcomes[-1] = str(line.get("outcome"))
        started = started or line["event"] in ("start", "resume")
    return outcomes
