"""Each shape of loop gives the numbers that it gives without onward, and resumes exactly."""

from contextlib import suppress
from itertools import cycle, islice

import pytest

from onward.tools.status import statuses
from tests.support import assert_same_run, folder_content, own_loops
from tests.support.own_loops import SHAPES, Killed, Script


def ran(shape, *arguments, **options):
    shape(script := Script(*arguments, **options))
    return script


def stopped_until_done(shape, run_dir, stops, **options):
    """Ends each start after a few backward passes, as by a kill and by a pause in turn."""
    for stop, pause in islice(zip(cycle(stops), cycle([False, True])), 40):
        with suppress(Killed, SystemExit):
            return ran(shape, run_dir, stop=stop, pause=pause, **options)
    raise AssertionError("the run never finished")


@pytest.mark.parametrize("shape", SHAPES)
def test_without_randomness_it_ends_as_it_does_without_onward(shape, run_dir):
    assert ran(shape, run_dir, noisy=False, save_every=7).result() == ran(shape, noisy=False).result()


@pytest.mark.parametrize("shape", SHAPES)
def test_it_resumes_exactly_and_once_finished_only_loads_its_state(shape, run_dir, tmp_path):
    expected = ran(shape, tmp_path / "unbroken", save_every="1 h").result()
    assert stopped_until_done(shape, run_dir, [5, 1, 7, 3], save_every=4).result() == expected
    assert_same_run(tmp_path / "unbroken", run_dir)
    (status,) = statuses([str(run_dir)])
    assert (status.state, status.differed) == ("finished", 0) and status.verified > 0
    before, again = folder_content(run_dir), ran(shape, run_dir)
    assert again.passes == 0 and again.result() == expected and folder_content(run_dir) == before


@pytest.mark.parametrize(
    "shape",
    [
        own_loops.scheduler_before_epoch,
        own_loops.own_batches,
        own_loops.accumulation,
        own_loops.stages,
        own_loops.steered_data,
        own_loops.one_iterator,
    ],
)
def test_a_higher_limit_goes_on_as_if_it_had_been_given_at_first(shape, run_dir, tmp_path):
    expected = ran(shape, tmp_path / "unbroken", length=3, save_every="1 h").result()
    ran(shape, run_dir, length=2, save_every="1 h")
    assert stopped_until_done(shape, run_dir, [2, 99], length=3, save_every="1 h").result() == expected
    assert_same_run(tmp_path / "unbroken", run_dir)
