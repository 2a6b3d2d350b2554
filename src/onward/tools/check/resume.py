"""Compares a rehearsal that was saved and resumed with one that went straight on."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise

from onward.base.errors import listed
from onward.data.seeking import StatefulSource
from onward.data.source import DataPosition
from onward.data.stream import Stream
from onward.objects.digests import Digests, differing, outermost
from onward.tools.check.rehearsal import Notes, Rehearsal
from onward.tools.check.report import Finding

_SAVE_IT = (
    "onward saves numbers, tensors, generators, containers and objects of your own classes by itself. Keep anything "
    "else in a hook's state_dict and load_state_dict, or work it out from the step."
)
_MOST_BATCHES = 2000
_MOST_SECONDS = 2


@dataclass(frozen=True)
class _Difference:
    step: int
    what: str
    name: str
    values: tuple[str, str]

    def __str__(self) -> str:
        if self.what == "batch":
            return f"the {self.name.partition('/')[0]} batch of step {self.step}"
        shown = "" if "#" in self.values[0][:1] + self.values[1][:1] else " ({} against {})".format(*self.values)
        return f"{'the logged ' * (self.what == 'log')}{self.name} at step {self.step}{shown}"


def _differences(first: Notes, second: Notes, ignore: Collection[str] = ()) -> Iterator[_Difference]:
    for (step, what, ours), (_, other, theirs) in zip(first.trace, second.trace, strict=False):
        if what != other:  # one of them has written a line more
            ours, theirs, what = (ours, {}, what) if what == "log" else ({}, theirs, other)
        for name in differing(ours, theirs):
            if name not in ignore:
                yield _Difference(step, what, name, (ours.get(name, "nothing"), theirs.get(name, "nothing")))


def _objects(first: Notes, second: Notes, step: int, in_data: bool) -> list[str]:
    if step not in first.objects or step not in second.objects:
        return []
    return differing(first.objects[step][in_data], second.objects[step][in_data])


def _lost(straight: Notes, resumed: Notes, pause: int, in_data: bool) -> tuple[list[str], list[str]]:
    """Lists what a resume did not bring back; and of that, what the next step did not overwrite."""
    lost = _objects(straight, resumed, pause, in_data)
    following = next(step for step in straight.steps if step > pause)
    later = set(_objects(straight, resumed, following, in_data))
    return lost, [path for path in lost if path in later]


def _with_values(paths: list[str], ours: Digests, theirs: Digests) -> str:
    shown = []
    for path in outermost(paths):
        values = ours.get(path, "unset"), theirs.get(path, "unset")
        readable = values[0] != values[1] and not any(value.startswith("#") for value in values)
        shown.append(f"{path} ({values[0]}, but {values[1]} after resuming)" if readable else path)
    return listed(shown)


def inexact_resumes(straight: Notes, broken: Rehearsal, again: Rehearsal, data_at_fault: bool) -> Iterator[Finding]:
    """Reports where a resume changes the run. `again`, a second unbroken one, is performed only to explain that."""
    resumed = broken.notes
    # Where the next step ends in a pause too, even what every step overwrites is lost again.
    following = dict(pairwise(straight.steps))
    apart = [pause for pause in broken.pauses if following.get(pause) not in broken.pauses]
    lasting = {pause: _lost(straight, resumed, pause, False)[1] for pause in apart}
    if not any(_differences(straight, resumed)) and not any(lasting.values()):
        return
    control = again.perform()
    unsteady = list(_differences(straight, control))
    if first := next((found for found in unsteady if found.what == "batch" or found.name.startswith("model/")), None):
        if not (data_at_fault and first.what == "batch"):
            yield Finding(
                "resume",
                f"two runs from the same seed differ even without a resume, first in {first}",
                "Look for a generator without a seed, or for use of the time; on a GPU, pass "
                "Compute(deterministic=True). Until then a resume cannot be exact, nor be checked.",
            )
        return
    # What else differs between two unbroken runs follows the wall clock, as a hook's own timer does.
    timers = {found.name for found in unsteady}
    timers |= {path for step in straight.objects for path in _objects(straight, control, step, False)}
    if logged := next((found for found in unsteady if found.what == "log"), None):
        advice = "metrics.jsonl will differ from run to run. If it is a time, send it through a Writer instead."
        yield Finding("resume", f"two runs from the same seed differ in {logged}", advice, fault=False)
    if first := next(_differences(straight, resumed, timers), None):
        if not (data_at_fault and first.what == "batch"):
            yield _inexact(straight, broken, first, timers)
        return
    for pause, paths in lasting.items():
        if paths := [path for path in paths if path not in timers]:
            yield Finding(
                "resume",
                f"a resume at step {pause} loses "
                f"{_with_values(paths, straight.objects[pause][0], resumed.objects[pause][0])}, though the "
                "rehearsed steps came out the same",
                f"A cache or a record does no harm, but a counter may tell later in the run. {_SAVE_IT}",
                fault=False,
            )
            return


def _inexact(straight: Notes, broken: Rehearsal, first: _Difference, timers: set[str]) -> Finding:
    resumed, in_data = broken.notes, first.what == "batch"
    earlier = [pause for pause in broken.pauses if pause < first.step + (first.what == "state")] or broken.pauses[:1]
    pause = earlier[-1]
    problem = f"a run that is saved and resumed at step {pause} does not equal one that goes straight on. "
    problem += f"The first state that differs is {first}"
    for where in (True, False) if in_data else (False,):
        lost, lasting = _lost(straight, resumed, pause, where)
        if paths := [path for path in dict.fromkeys([*lasting, *lost]) if path not in timers]:
            digests = straight.objects[pause][where], resumed.objects[pause][where]
            problem += f". The checkpoint does not bring back {_with_values(paths, *digests)}"
            break
    advice = _SAVE_IT
    if in_data:
        advice = (
            "Make each batch a function of its indices, the epoch (set_epoch) and the global generators, which "
            "onward seeds. No checkpoint holds what the data keeps in workers, or inside a library's objects."
        )
    elif first.name.startswith("hooks/") and first.step == pause:
        advice = "Make the hook's load_state_dict restore all that its state_dict gives."
    return Finding("resume", problem, advice)


def resume_further_on(stream: Stream) -> None:
    """Tries a loader's `state_dict` further into its data than a rehearsal goes, since a buffer must fill to be lost.

    The source warns of what it finds, as it would in a real run.
    """
    stream.close()
    for source in (reader.source for reader in stream.readers if isinstance(reader.source, StatefulSource)):
        position, deadline = DataPosition(), None
        with closing(source.read(DataPosition())) as batches:
            for number, (_, last, bookmark) in enumerate(islice(batches, _MOST_BATCHES), 1):
                deadline = deadline or time.monotonic() + _MOST_SECONDS
                if last or time.monotonic() > deadline:
                    break
                if number & (number - 1) == 0:  # a power of two, so as not to end up in the last buffer alone
                    position = DataPosition(batch=number, loader_state=bookmark)
        with closing(source):
            source.catch_up(position, lambda: False)
