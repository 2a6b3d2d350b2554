"""Reaches a step that has no checkpoint, by replaying the parent under its own settings."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from onward.base.describe import described, flat
from onward.base.errors import OnwardError
from onward.base.settings import needing_consent
from onward.compute.distributed.world import current_world
from onward.loop.trainer import Trainer
from onward.store.checkpoint import MemoryCheckpoint
from onward.store.folder import RunFolder
from onward.store.jsonl import METRICS, parse_line
from onward.tools.check.stage import given_sets
from onward.tools.fork.settings import put_back
from onward.tools.replay.route import Line, Route
from onward.tools.replay.walking import Walker, on_route
from onward.writers.resumed_log import end_of_step


class InexactError(OnwardError):
    """The replay would not give the parent's state. The message is a clause that says why."""


class ForkRoute(Route):
    """The way up to the end of `step`, from one of the checkpoints in `starts`."""

    def __init__(self, folder: RunFolder, step: int, starts: list[int]) -> None:
        self._starts = starts
        if not any(start < step for start in starts):
            raise InexactError("it has no checkpoint before that step to replay from")
        if current_world().size > 1:
            raise InexactError("that step would have to be replayed, which takes a fork that begins on one process")
        super().__init__(folder, step)
        last = max(*folder.checkpoints.steps(), *(line["step"] for line in self.lines), 0)
        if step > last:
            raise InexactError(f"it has come no further than step {last}")
        if any(line.get("event") == "out_of_memory" and line["step"] == step for line in self.lines):
            raise InexactError("it ran out of memory in that step")

    def refusal(self, reason: str) -> OnwardError:
        return InexactError(reason)

    def mismatch(self, difference: str, explanation: str) -> OnwardError:
        return InexactError(f"a replay differs from its log: {difference}. {explanation}")

    def _nearest_usable(self, kept: list[int]) -> tuple[int, dict[int, MemoryCheckpoint]]:
        latest = max(start for start in self._starts if start < self.step)
        start, found = super()._nearest_usable([step for step in kept if step <= latest])
        return start, found | (self._load(self._returns(start, self.step) - found.keys()) or {})


def replay_to(
    route: ForkRoute, trainer: Trainer, config: Mapping[str, Any] | None, say: Callable[[str], None]
) -> tuple[dict[int, MemoryCheckpoint], bytes]:
    """Returns the checkpoints that the replay has at the route's step, and the parent's log up to there."""
    if any(isinstance(data, Iterator) for data in given_sets(trainer.data)):
        raise InexactError("a replay would spend the training data, which is an iterator")
    other_config = _config_changes(route.settings, config, trainer)
    if other_config and (rebuilt := _from_its_recipe(route, config or {})):
        trainer, other_config = rebuilt, []
    if any(each.timed or each.every.timed for each in trainer.validations):
        raise InexactError("its validations fell by wall time")
    with on_route(trainer, route, prepare=lambda: put_back(trainer, route.settings)) as walker:
        checkpoints, lines = _up_to_step(walker, route)
        for _ in range(route.step, route.end):  # up to the first line that can confirm the step
            walker.complete_step()
    if not any(step >= route.step for step in walker.result.confirmed):
        if other_config:
            raise InexactError(f"{other_config[0]}, and it has no line yet that could confirm a replay")
        say(f"{route.folder.name} has no line from step {route.step} on that could confirm the replay")
    return checkpoints, _log_up_to(route, len(lines))


def _up_to_step(walker: Walker, route: ForkRoute) -> tuple[dict[int, MemoryCheckpoint], list[Line]]:
    loop, run = walker.loop, walker.loop.run
    run.settings.values = route.settings  # with its config, which the replay is not given
    walker.approach()
    lines = walker.complete_step()
    loop.save_last()
    store = run.folder.checkpoints
    return {step: saved for step in store.steps() if (saved := store.loaded(step))}, lines


def _log_up_to(route: ForkRoute, count: int) -> bytes:
    """With `count` lines of the step itself. Any further ones were logged as the next step began."""
    log = route.folder.read(METRICS)
    end = end_of_step(io.BytesIO(log), route.step - 1)
    following = log[end:].split(b"\n", count)[:count]
    return log[:end] + b"".join(
        text + b"\n" for text in following if (parse_line(text) or {}).get("step") == route.step
    )


def _config_changes(settings: Mapping[str, Any], config: Mapping[str, Any] | None, trainer: Trainer) -> list[str]:
    before = {name: value for name, value in settings.items() if name.startswith("config.")}
    return needing_consent(before, flat("config.", described(config or {})), trainer.until, trainer.until)


def _from_its_recipe(route: ForkRoute, config: Mapping[str, Any]) -> Trainer | None:
    """The parent's own trainer. Only the recipe that the user has named for the fork is imported."""
    if "recipe" in config and config["recipe"] == route.settings.get("config.recipe"):
        from onward.tools.restore import rebuilt  # jsonargparse is of no use to a training script

        with suppress(OnwardError, OSError):  # its data may have moved, and the log will tell if the fork's own does
            return rebuilt(route.folder.name)[0]
    return None
