"""What a run holds on to."""

import gc
import weakref

import pytest
import torch

import onward
from onward import Objective, Review, Trainer, Validate
from tests.support import Notes, crashing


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


def test_a_back_off_frees_the_moments_that_it_replaces(run_dir):
    model, seen = torch.nn.Linear(2, 1), Notes()
    optimizer = torch.optim.Adam(model.parameters())

    def review(model, batch, ctx):
        return Review(model(batch).sum() if ctx.training else torch.tensor(float(ctx.step)))  # each score is worse

    class Counts(onward.Hook):
        def after_step(self, trainer):
            seen.append(weakref.ref(optimizer.state[model.weight]["exp_avg"]))
            assert len({id(moment()) for moment in seen if moment() is not None}) == 1

    data, hooks = [torch.ones(2)], [onward.BackOff(1), Counts()]
    trainer = Trainer(model, Objective(review, optimizer), data, until="4 steps", validate=Validate(data), hooks=hooks)
    result = trainer.fit(run_dir, progress=False)
    assert any(line.get("event") == "back_off" for line in result.history)
