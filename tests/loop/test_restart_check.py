"""Every restart checks the promise: by its first step, and by the lines that it logs again."""

import os
import shutil
import signal
import time
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, WeightedRandomSampler

import onward
from onward import OnwardWarning, Review, UsageError, Validate
from tests.support import (
    Noisy,
    Notes,
    assert_same_run,
    classifier,
    classify,
    lines,
    processes,
    slope,
    walker,
)
from tests.support.cli import cli  # noqa: F401
from tests.support.released import FIXTURES
from tests.support.released import trainer as format_1_trainer
from tests.support.restarts import attempt, checks, crash, kill, pause

# ruff: noqa: F811

DIFFERS = "differs from the attempt before it"


def sound(until="30 steps", **options):
    return classifier(until, **{"save_every": "10 steps", "validate": None, "log_every": 2} | options)


def forgetful(**options):
    """From its twelfth call on, the review doubles the loss. It counts them where no checkpoint looks."""
    calls = Notes()

    def review(model, batch, ctx):
        calls.append(ctx.step)
        return Review(slope(model, batch, ctx).loss * (2 if len(calls) >= 12 else 1))

    return walker("20 steps", review=review, save_every="10 steps", **options)


def test_state_that_shows_only_after_the_first_step_is_found_after_a_kill_and_told_once(cli, run_dir, tmp_path):
    kill(forgetful, run_dir, 16)
    assert processes.run(attempt, forgetful, run_dir, output=tmp_path / "console.txt") == 0
    for file in (tmp_path / "console.txt", run_dir / "log.txt"):
        (warning,) = [line for line in file.read_text().splitlines() if DIFFERS in line]
        assert "at step 12 the train loss was -22.0 and is now -11.0" in warning
    assert checks(run_dir)[-1] == (12, "differs", "lines")
    assert "1 restart, 0 verified, 1 differed" in cli("status", run_dir).out
    assert cli("report", run_dir, "--out", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "did not resume exactly" in page and "it differs at step 12, where the train loss was -22.0" in page


def test_kills_and_pauses_of_a_sound_run_are_verified_and_leave_its_bytes(cli, run_dir, tmp_path):
    kill(sound, run_dir, 15)
    pause(sound, run_dir, 18)
    pause(sound, run_dir, 25)  # at an epoch's end
    sound().fit(run_dir)
    sound().fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)
    assert checks(run_dir) == [
        (step, "verified", by) for step, by in [(10, "step"), (12, "lines"), (18, "step"), (25, "step")]
    ]
    assert "3 restarts, 3 verified" in cli("status", run_dir).out
    assert "RESTARTS" not in cli("status", tmp_path / "unbroken").out
    (row,) = cli("status", run_dir, "--json").json()
    assert (row["restarts"], row["verified"], row["differed"]) == (3, 3, 0)
    assert cli("report", run_dir, "--out", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "3 restarts, 3 verified" in page and "verified by" in page and "damaged" not in page


class Logs(onward.Hook):
    def __init__(self, name, value):
        self.name_to_log, self.value = name, value

    def after_step(self, trainer):
        trainer.log(self.name_to_log, self.value())
        trainer.event("seen", at=time.time())


def test_a_hooks_own_count_is_compared_and_a_time_is_not(run_dir):
    def make():
        times = [Logs(name, time.time) for name in ("step_time", "tokens/s", "perf/samples_per_second")]
        calls = Notes()
        return sound(hooks=[*times, Logs("calls", lambda: calls.append(0) or len(calls))])

    crash(make(), run_dir, 15)
    with pytest.warns(OnwardWarning, match=r"at step 12 the train calls was 11\.5 and is now 1\.5"):
        make().fit(run_dir)


def test_a_validation_is_compared_too(run_dir):
    def make():
        passes = Notes()

        def review(model, batch, ctx):
            passes.extend([] if ctx.training else [ctx.step])
            return Review(slope(model, batch, ctx).loss if ctx.training else torch.tensor(float(len(passes))))

        return walker("20 steps", review=review, validate=Validate([torch.ones(1)]), save_every="10 steps")

    crash(make(), run_dir, 15)
    with pytest.warns(OnwardWarning, match=r"at step 12 the val loss was \d+\.0 and is now 1\.0"):
        make().fit(run_dir)


class Shuffler(Sampler):
    def __init__(self, seed):
        self.seed = seed

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(torch.randperm(40, generator=torch.Generator().manual_seed(self.seed)).numpy())


class Rows(IterableDataset):
    """Its first batch does not depend on the seed."""

    def __init__(self, seed):
        self.rows = Noisy()
        self.order = [*range(8), *(index for index in Shuffler(seed) if index >= 8)]

    def __iter__(self):
        return (self.rows[index] for index in self.order)


class Batches:
    """A loader with a state, which lacks the seed."""

    def __init__(self, seed):
        self.order, self.rows, self.place = torch.tensor(list(Shuffler(seed))).view(5, 8), Noisy(), 0

    def __iter__(self):
        while self.place < 5:
            self.place += 1
            yield self.rows.x[self.order[self.place - 1]], self.rows.y[self.order[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


DATA = {
    "a sampler": lambda seed: DataLoader(Noisy(), 8, sampler=Shuffler(seed)),
    "a sampler with workers": lambda seed: DataLoader(Noisy(), 4, sampler=Shuffler(seed), num_workers=2),
    "an iterable": lambda seed: DataLoader(Rows(seed), 8),
    "a loader with a state": Batches,
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_after_a_pause_the_next_batch_tells(data, run_dir, tmp_path):
    pause(lambda: sound(data=data(0)), run_dir, 12)
    same = shutil.copytree(run_dir, tmp_path / "same")
    sound("14 steps", data=data(0)).fit(same)
    assert checks(same) == [(12, "verified", "step")]
    with pytest.raises(UsageError, match="differs from this one"):
        sound("14 steps", data=data(1)).fit(run_dir)


@pytest.mark.parametrize("step", [3, 4, 8])
def test_chunks_that_the_review_changes_in_place_are_no_difference(step, run_dir):
    def make():
        data = onward.chunked(lambda: (torch.full((1, 4), float(number)) for number in range(3)), 1)
        return walker("12 steps", data, review=lambda model, batch, ctx: slope(model, batch.add_(1), ctx))

    pause(make, run_dir, step)
    make().fit(run_dir)
    assert checks(run_dir) == [(step, "verified", "step")]


class Reweights(onward.Hook):
    """After the first validation, only the first samples are drawn."""

    def __init__(self, sampler):
        self.sampler = sampler

    def after_validation(self, trainer, scores):
        self.sampler.weights[8:] = 0


def reweighted(**options):
    sampler = WeightedRandomSampler(torch.ones(40), 40)
    return classifier("2 epochs", data=DataLoader(Noisy(), 8, sampler=sampler), hooks=[Reweights(sampler)], **options)


def test_a_sampler_that_a_hook_has_changed_goes_on_as_it_was(run_dir, tmp_path):
    crash(reweighted(), run_dir, 5)
    reweighted().fit(run_dir)
    reweighted().fit(tmp_path / "unbroken")
    assert lines(run_dir) == lines(tmp_path / "unbroken")


def test_a_hook_may_steer_the_data_after_a_validation_that_a_pause_has_cut(run_dir, tmp_path):
    pause(reweighted, run_dir, 5)
    assert lines(run_dir, "val") == []
    reweighted().fit(run_dir)
    reweighted().fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_accepted_changes_are_not_compared_until_a_checkpoint_has_them(run_dir):
    def changed():
        return sound(data=DataLoader(Noisy(), 8, sampler=Shuffler(1)))

    crash(sound(), run_dir, 15, config={"order": 0})
    crash(changed(), run_dir, 15, config={"order": 1}, accept_changes=True)
    crash(changed(), run_dir, 25, config={"order": 1})
    changed().fit(run_dir, config={"order": 1})
    skipped = (10, "skipped", "changes were accepted")
    assert checks(run_dir) == [skipped, skipped, (20, "verified", "step"), (22, "verified", "lines")]


def test_a_change_that_is_taken_back_is_not_compared(run_dir):
    crash(sound(), run_dir, 15)
    crash(sound(lr=0.5), run_dir, 15, accept_changes=True)
    sound().fit(run_dir, accept_changes=True)
    assert [outcome for _, outcome, _ in checks(run_dir)] == ["skipped", "skipped"]


@pytest.mark.parametrize(("first", "second"), [(2, 4), (4, 1), (1, "0.000001 s"), ("0.002 s", "0.003 s")])
def test_means_over_other_steps_are_not_compared(first, second, run_dir):
    crash(sound(log_every=first), run_dir, 19)
    sound(log_every=second).fit(run_dir)
    assert {outcome for _, outcome, _ in checks(run_dir)} == {"verified"}


def test_a_rollback_that_falls_on_another_log_step_ends_the_comparison(run_dir):
    def make(log_every):
        def review(model, batch, ctx):
            return classify(model, (batch[0] * (torch.nan if ctx.training and ctx.step == 10 else 1), batch[1]), ctx)

        validate = Validate(DataLoader(Noisy(12), 5), every="15 steps")
        return sound(review=review, recover=onward.Rollback("10 steps"), log_every=log_every, validate=validate)

    crash(make(1), run_dir, 19)
    shutil.rmtree(run_dir / "checkpoints/step-00000015")
    make(2).fit(run_dir)
    assert [line["step"] for line in lines(run_dir, "event")] == [12]
    assert {outcome for _, outcome, _ in checks(run_dir)} == {"verified"}


def test_an_ends_provisional_lines_are_not_compared(run_dir):
    def make(until):
        return classifier(until, test=DataLoader(Noisy(12), 5), keep=onward.Keep(every="4 steps"))

    make("7 steps").fit(run_dir)
    shutil.rmtree(run_dir / "checkpoints/step-00000007")
    make("8 steps").fit(run_dir)
    make("12 steps").fit(run_dir)
    assert [outcome for _, outcome, _ in checks(run_dir)] == ["verified"] * 3


def test_training_that_follows_wall_time_is_not_compared(run_dir):
    with pytest.warns(OnwardWarning, match="wall time"):
        crash(sound(objective={"schedule": onward.Cosine("1 s")}), run_dir, 15)
        sound(objective={"schedule": onward.Cosine("1 s")}).fit(run_dir)
    ((step, outcome, reason),) = checks(run_dir)
    assert (step, outcome) == (10, "skipped") and reason.endswith("follows wall time")


def test_a_run_of_the_first_release_resumes_without_a_word(run_dir):
    shutil.copytree(FIXTURES / "format-1", run_dir)
    format_1_trainer().fit(run_dir)
    assert checks(run_dir) == [(13, "skipped", "the checkpoint is from onward 0.1")]


def on_several(run_dir, step, seed_of_rank_1=None):
    """With a seed, each process has data of its own."""
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    data = None if seed_of_rank_1 is None else onward.per_process(DATA["a sampler"](seed_of_rank_1 * rank))
    with suppress(SystemExit):
        attempt(lambda: sound(data=data, accumulate=2 // size), run_dir, step, signal.SIGTERM)


def test_another_number_of_processes_is_no_change(run_dir):
    crash(sound(accumulate=2), run_dir, 15)
    assert processes.run_ranks(2, on_several, run_dir, 17) == [0, 0]
    assert processes.run_ranks(2, on_several, run_dir, None) == [0, 0]
    assert checks(run_dir)[-1] == (17, "verified", "step")


def refused_on_several(run_dir):
    with pytest.raises(UsageError, match="step 13"):
        on_several(run_dir, None, 2)


def test_other_data_on_one_process_is_refused_on_all(run_dir):
    assert processes.run_ranks(2, on_several, run_dir, 12, 1) == [0, 0]
    assert processes.run_ranks(2, refused_on_several, run_dir) == [0, 0]
