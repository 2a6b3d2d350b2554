"""When the user's hooks are called, what they may do, and what is refused."""

import random

import numpy as np
import pytest
import torch

import onward
from onward import (
    Hook,
    UsageError,
    Validate,
)
from tests.support import (
    assert_resumes_exactly,
    classifier,
    column,
    walker,
)

ONE = [torch.ones(1)]


def test_hooks_run_in_a_fixed_order_and_can_log_and_stop():
    calls = []

    class Trace(onward.Hook):
        def __getattribute__(self, name):
            if name in (
                "start",
                "before_step",
                "after_batch",
                "before_update",
                "after_step",
                "after_validation",
                "close",
            ):
                return lambda trainer, *_: calls.append(f"{name} {trainer.step}")
            return super().__getattribute__(name)

    class AtEpochEnd(Hook):
        priority = 1

        def after_step(self, trainer):
            trainer.log("ended", trainer.epoch_ended)
            if trainer.epoch_ended:
                calls.append("first")
                trainer.event("milestone", weight=trainer.model.w)
                trainer.stop("enough")

    result = walker("9 steps", hooks=[Trace(), AtEpochEnd()], validate=Validate(ONE)).fit()
    assert ", ".join(calls) == (
        "start 0, before_step 0, after_batch 0, before_update 0, after_step 1, before_step 1, after_batch 1, "
        "before_update 1, first, after_step 2, after_batch 2, after_validation 2, close 2"
    )
    assert (result.reason, column(result, "ended"), column(result, "weight", "event")) == ("enough", [0, 1], [-2])


def test_an_attribute_that_hides_an_event_is_refused():
    class Late(Hook):
        def __init__(self):
            self.start = 100

    with pytest.raises(UsageError, match="Late's attribute 'start' hides that event"):
        walker("1 step", hooks=[Late()])


def test_a_timer_may_be_called_start_once_its_hook_has_started():
    class Timer(Hook):
        after_step = None

        def before_step(self, trainer):
            self.start = 1.0

    assert walker("2 steps", hooks=[Timer()], test=[torch.ones(1)]).fit(progress=False).test == {"loss": -2}


def test_hooks_that_draw_random_numbers_resume_exactly(tmp_path):
    class Jitter(onward.Hook):
        def shake(self, trainer, *_):
            trainer.model[0].bias.data += torch.rand(()) + random.random() + np.random.rand()

        before_step = after_step = after_validation = before_update = shake

    assert_resumes_exactly(lambda: classifier(hooks=[Jitter()]), tmp_path, [3, 5, 11])


def test_a_hook_may_write_into_the_folder_of_a_new_run(run_dir):
    class Samples(onward.Hook):
        def start(self, trainer):
            (run_dir / "samples").mkdir(parents=True)

    assert walker("1 step", hooks=[Samples()]).fit(run_dir).step == 1


def test_after_a_finished_run_the_script_finds_its_hooks_and_annealed_values_as_the_first_time(run_dir):
    class Count(onward.Hook):
        def start(self, trainer):
            self.steps = []

        def after_step(self, trainer):
            self.steps.append(trainer.step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps += state["steps"]

    for _ in range(2):
        trainer = classifier("2 steps", hooks=[Count(), onward.Anneal("model.3.p", onward.Linear(final=0.5))])
        trainer.fit(run_dir)
        assert (trainer.hooks[0].steps, trainer.model[3].p) == ([1, 2], 0.1)
