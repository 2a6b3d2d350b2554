"""What a run holds on to."""

import gc
import weakref

import pytest

from tests.support import crashing


@pytest.mark.parametrize("job", ["plain", "steered", "rolling_back", "composed"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_finished_fit_leaves_no_cycle_that_holds_the_model(job, on_disk, run_dir):
    crashing.JOBS[job]().fit(progress=False)  # what is imported on the way may keep frames
    gc.collect()
    gc.disable()
    try:
        trainer = crashing.JOBS[job]()
        result = trainer.fit(run_dir if on_disk else None, progress=False)
        parameter = weakref.ref(next(trainer.model.parameters()))
        del trainer
        assert result.step and parameter() is None
    finally:
        gc.enable()
