"""What the watchdogs of a run's processes tell each other, and which rank they conclude is at fault.

They talk through the store that the process group was set up with, since a hang blocks the group itself.
"""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

from onward.base.errors import listed
from onward.base.heartbeat import Phase
from onward.compute.distributed.gpus import lost_ranks
from onward.compute.distributed.world import World

SILENT = 3.0  # seconds without a word from a rank's watchdog, after which it counts as missing


@dataclass(frozen=True)
class RankState:
    """One process, as its watchdog sees it.

    Attributes:
        tick: Changes for as long as the watchdog runs.
        waiting: It waits for the other ranks.
        limit: The seconds that its phase may take.
        unusual: It has stalled for long enough to warn.
        overdue: It has stalled for long enough to give up.
        signal: The number of a signal that it has heard.
    """

    tick: int = 0
    phase: Phase = Phase.STEP
    waiting: bool = False
    limit: float = math.inf
    unusual: bool = False
    overdue: bool = False
    signal: int | None = None


class Peers:
    """Keeps track of the other processes. `exchange` may block, so it runs on a thread apart from the watchdog's.

    Attributes:
        states: The last word of each.
        silent: For how many seconds of this stall each has said nothing new.
        lost: Those that had ended when `find_lost` last asked.
    """

    def __init__(self, world: World) -> None:
        self._store: Any = world.group.get_group_store()
        self._rank, self._others = world.rank, [rank for rank in range(world.size) if rank != world.rank]
        self._seen: dict[int, int | None] = {}
        self.states: dict[int, RankState] = {}
        self.silent = dict.fromkeys(self._others, 0.0)
        self._asked_at = math.inf  # of the oldest exchange that the store has not answered
        self._world = world
        self.lost: list[int] = []

    def exchange(self, own: RankState, *, listen: bool) -> None:
        """Publishes this rank's state, and with `listen` reads the others', as only a stalled process needs to."""
        self._asked_at = min(self._asked_at, time.monotonic())
        with suppress(RuntimeError):  # the store has gone with its process
            self._store.set(_key(self._rank), json.dumps(astuple(own)))
            if listen:
                known = [rank for rank in self._others if rank in self.states or self._store.check([_key(rank)])]
                words = self._store.multi_get([_key(rank) for rank in known]) if known else []
                self.states = {rank: RankState(*json.loads(word)) for rank, word in zip(known, words, strict=True)}
            else:
                self.states = {}
            self._asked_at = math.inf

    @property
    def store_answers(self) -> bool:
        """An exchange that is merely under way is no sign that the store's process is at fault."""
        return time.monotonic() - self._asked_at < SILENT / 2

    def count_silence(self, seconds: float, *, stalled: bool) -> None:
        states = self.states
        for rank in self._others:
            tick = states[rank].tick if rank in states else None
            self.silent[rank] = self.silent[rank] + seconds if stalled and tick == self._seen.get(rank) else 0.0
            self._seen[rank] = tick

    def find_lost(self) -> None:
        """Tells the ranks that have ended from those that are only silent, as a stopped one is. It may block."""
        self.lost = lost_ranks(self._world)

    def missing(self) -> list[int]:
        return [rank for rank, seconds in self.silent.items() if seconds >= SILENT]


def _key(rank: int) -> str:
    return f"onward/watchdog/{rank}"


def show_ranks(ranks: list[int]) -> str:
    return f"ranks {listed(ranks, 8)}" if ranks[1:] else f"rank {listed(ranks)}"


def who_hangs(states: Mapping[int, RankState]) -> str:
    """Names the ranks that are not waiting for the others, by phase."""
    busy = {rank: state for rank, state in sorted(states.items()) if not state.waiting}
    by_phase: dict[str, list[int]] = {}
    for rank, state in (busy or dict(sorted(states.items()))).items():
        by_phase.setdefault(state.phase, []).append(rank)
    verb = "in" if busy else "waiting for other ranks in"
    return "; ".join(f"{show_ranks(ranks)} {verb} {phase}" for phase, ranks in by_phase.items())
