"""The way to a step, planned on records alone."""

from dataclasses import replace

import pytest

from onward import StoreError
from onward.compute.distributed.world import SOLO
from onward.runs import formats
from onward.runs.events import Resumed, Started
from onward.runs.layout import INFO, METRICS, TIMINGS
from onward.runs.records import Change, Incident, Outcome, Record, State, event_record
from onward.runs.route import OutOfReachError, Planner
from onward.runs.storage import Memory
from onward.runs.stored_run import StoredRun
from tests.support.stored import run_info, snapshot

LR = Change("optimizer.lr", "optimizer.lr was 1 and is now 2")
SIZE = Change("train.batch_size", "train.batch_size was 1 and is now 2")


def stored_run(kept, *happenings, processes=1, **info):
    """Has come to step 40, with a training line at every fourth. A checkpoint's one setting is its step."""
    storage = Memory()
    starts = [Started(step=0, processes=processes), *(event for event in happenings if isinstance(event, Started))]
    records = [Record(step, 0, "train", {"loss": 1.0}) for step in range(4, 41, 4)]
    records = sorted(records + [line for line in happenings if isinstance(line, Record)], key=lambda line: line.step)
    for name, lines in ((TIMINGS, map(formats.event_line, starts)), (METRICS, map(formats.record_line, records))):
        storage.write(name, "".join(formats.json_line(line) + "\n" for line in lines).encode())
    storage.write(INFO, formats.run_json(run_info(settings={"of": "now"}, **info)).encode())
    for step in kept:
        storage.add(snapshot(step, {"of": step}).with_facts(processes=processes), SOLO)
    return StoredRun(storage)


def route(run, step, damaged=(), **options):
    return Planner(run, step).route(lambda at: None if at in damaged else run.storage.checkpoint(at), **options)


def changed(step, change=LR):
    return Resumed(step=step, processes=1, changes=[change])


def went_back(step, to_step):
    return event_record(step, 0, Incident.BACK_OFF, {"to_step": to_step})


def out_of_memory(step):
    return event_record(step, 0, Incident.OUT_OF_MEMORY, {})


@pytest.mark.parametrize(
    ("step", "options", "start", "end"),
    [
        (1, {}, 0, 4),
        (20, {}, 10, 20),
        (21, {}, 20, 24),
        (21, {"damaged": [20]}, 10, 24),
        (21, {"latest_start": 9}, 0, 24),
        (41, {}, 20, 40),
    ],
)
def test_it_leads_from_the_nearest_sound_checkpoint_to_the_next_training_line(step, options, start, end):
    found = route(stored_run([0, 10, 20]), step, **options)
    assert (found.start, found.end, list(found.checkpoints), found.settings) == (start, end, [start], {"of": "now"})
    assert min(record.step for record in found.records) >= start


def test_it_takes_along_the_checkpoints_that_the_run_went_back_to():
    assert set(route(stored_run([0, 10, 20], went_back(22, 10)), 23).checkpoints) == {10, 20}
    assert route(stored_run([0, 20], went_back(22, 10)), 23).start == 0  # which makes that of step 10 again
    beyond = route(stored_run([0, 20], went_back(23, 10)), 22)
    assert (beyond.start, beyond.end) == (20, 21)


def test_it_has_the_settings_of_that_time():
    run = stored_run([0, 10, 20], changed(10))
    assert (route(run, 5).settings, route(run, 11).settings) == ({"of": 0}, {"of": "now"})
    assert route(run, 9).end == 8  # the line of step 12 was logged under other settings


@pytest.mark.parametrize("through", [False, True])
@pytest.mark.parametrize(
    ("happenings", "words"),
    [
        ([changed(15)], "accepted at step 15"),
        ([Resumed(step=15, processes=2)], "on 2 processes"),
    ],
)
def test_a_start_that_cannot_be_repeated_bars_the_very_next_step(happenings, words, through):
    """Even before that step is taken, its batches and learning rates would be the wrong ones."""
    run = stored_run([0, 10], *happenings)
    assert route(run, 15, through=through).end == 14
    with pytest.raises(OutOfReachError, match=words):
        route(run, 16, through=through)


def test_the_step_after_a_checkpoint_of_several_processes_is_out_of_reach():
    with pytest.raises(OutOfReachError, match="on 3 processes"):
        route(stored_run([0, 10], processes=3), 11)


@pytest.mark.parametrize(("through", "furthest"), [(False, 15), (True, 14)])
def test_a_step_that_ran_out_of_memory_can_be_come_to_but_not_taken(through, furthest):
    run = stored_run([0, 10], out_of_memory(15))
    assert route(run, furthest, through=through).end == furthest - 1
    with pytest.raises(OutOfReachError, match="out of memory at step 15"):
        route(run, furthest + 1, through=through)


def test_steps_that_the_run_has_not_taken_are_out_of_reach():
    with pytest.raises(OutOfReachError, match="no further than step 40"):
        route(stored_run([0]), 41, through=True)
    with pytest.raises(OutOfReachError, match="ended at step 40"):
        route(stored_run([0], status=State.FINISHED, result=Outcome(40, 0, None, None, [])), 41)


def test_it_needs_a_checkpoint_and_a_whole_log():
    run = stored_run([0, 10])
    with pytest.raises(StoreError, match="no sound checkpoint"):
        route(run, 11, damaged=[0, 10])
    saved = run.storage.checkpoint(10)
    saved.about = replace(saved.about, metrics_bytes=len(run.read(METRICS)) + 1)
    with pytest.raises(StoreError, match="has lost lines"):
        route(run, 11)


@pytest.mark.parametrize(("step", "before", "after"), [(5, [0], [10]), (11, [], [20, 30]), (25, [20], [30])])
def test_neighbours_reach_up_to_the_changes_that_matter(step, before, after):
    run = stored_run([0, 10, 20, 30, 40], changed(10, SIZE), changed(20), changed(30, SIZE))
    assert Planner(run, step).neighbours(lambda change: change == SIZE) == (before, after)
