"""Samples that cannot be read: `tolerant`, and what happens without it."""

import json
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import onward
from onward import OnwardWarning, Review, UsageError, Validate, tolerant
from tests.support import (
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    checkpoint_steps,
    classifier,
    classify,
    crashing,
    lines,
    processes,
    walker,
)


class Numbers(Dataset):
    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"cannot identify {object()}")
        return torch.tensor(float(index), dtype=torch.float64)


class Flawed(Noisy):
    def __init__(self, size=40, bad=(3, 17)):
        super().__init__(size)
        self.bad = bad

    def __getitem__(self, index):
        sample = super().__getitem__(index)  # it draws random numbers before it fails
        if index in self.bad:
            raise KeyError("corrupt")
        return sample


def left_out(run_dir):
    events = [line for line in lines(run_dir, "event") if line["event"] == "unreadable_sample"]
    return [(line["step"], line["data"], line["index"]) for line in events]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(9))], ids=["each", "together"])
def test_a_batch_goes_on_without_its_bad_samples(wrap, run_dir):
    trainer = walker("2 epochs", tolerant(DataLoader(wrap(Numbers(9, {1, 3, 4, 5})), 3), 4))
    assert trainer.fit(run_dir).step == 6
    assert trainer.model.w.item() == -2 * ((0 + 2) / 2 + (6 + 7 + 8) / 3)  # the middle batch has nothing left
    first = [(1, "train", 1), (2, "train", 3), (2, "train", 4), (2, "train", 5)]
    assert left_out(run_dir) == first + [(step + 3, *rest) for step, *rest in first]
    assert lines(run_dir, "event")[0]["error"] == "OSError: cannot identify <object object>"


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: Subset(mix, range(2, 60))], ids=["mix", "subset"])
def test_a_sample_of_a_mix_counts_once_by_its_source(wrap, run_dir):
    def trainer(until, most):
        mix = onward.mixed({"a": Numbers(3, {1}), "b": Numbers(4, {1})}, {"a": 1, "b": 1}, size=60)
        return walker(until, tolerant(DataLoader(wrap(mix), 4), most))

    for until in ("5 steps", "1 epoch"):
        trainer(until, most=2).fit(run_dir)
    named = [(line["source"], line["index"]) for line in lines(run_dir, "event") if "index" in line]
    assert set(named) == {("a", 1), ("b", 1)} and len(named) > 12
    with pytest.raises(UsageError, match=r"2 of the train data's samples.*sample 1 of 'b'"):
        trainer("1 epoch", most=1).fit()


def flawed(workers=0, accumulate=2, most=2):
    def loader(dataset, **options):
        return tolerant(DataLoader(dataset, 4, num_workers=workers, **options), most)

    options = {"validate": Validate(loader(Flawed(12))), "test": loader(Flawed(12, bad=[0])), "accumulate": accumulate}
    return classifier("2 epochs", data=loader(Flawed(), shuffle=True), **options)


def test_the_result_is_the_same_with_workers_and_across_resumes(tmp_path):
    assert_resumes_exactly(flawed, tmp_path, [2, 5, 7])
    flawed(workers=2).fit(tmp_path / "workers")
    assert_same_run(tmp_path / "unbroken", tmp_path / "workers")
    found = [(data, index) for _, data, index in left_out(tmp_path / "workers")]
    assert sorted(found) == [("test", 0), *[("train", 3)] * 2, *[("train", 17)] * 2, *[("val", 3)] * 2]


def test_the_limit_counts_distinct_samples_across_resumes_and_can_be_raised(run_dir, tmp_path):
    def fit(most, until, folder=run_dir):
        return walker(until, tolerant(DataLoader(Numbers(12, {1, 4, 10}), 2), most), accumulate=2).fit(folder)

    fit(2, "1 step")
    with pytest.raises(UsageError, match=r"3 of the train data's .* allows 2.*sample 1 \(OSError.*sample 4.*sample 10"):
        fit(2, "2 epochs")
    assert checkpoint_steps(run_dir)[-1] == 2
    fit(3, "2 epochs")
    fit(3, "2 epochs", tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_a_chunked_batch_with_nothing_left_is_one_empty_step():
    class Sequences(Numbers):
        def __getitem__(self, index):
            return super().__getitem__(index).expand(4)

    trainer = walker("1 epoch", onward.chunked(tolerant(DataLoader(Sequences(3, {1}), 1), 1), 2))
    assert (trainer.fit().step, trainer.model.w.item()) == (5, -4)


def test_outside_a_run_each_gets_a_warning():
    data = tolerant(DataLoader(Numbers(4, {2}), 2), 1)
    with pytest.warns(OnwardWarning, match="sample 2 is left out"):
        assert [batch.tolist() for batch in data] == [[0, 1], [3]]
    trainer = walker("1 step", review=lambda model, batch, ctx: Review(batch.mean()))
    with pytest.warns(OnwardWarning, match="sample 2 of the val data is left out"):
        assert trainer.evaluate(data) == {"loss": pytest.approx(4 / 3)}
    with pytest.raises(UsageError, match="allows 0"):
        trainer.evaluate(tolerant(data, 0))


def test_the_check_passes_a_tolerant_run():
    assert flawed(accumulate=1).check().findings == ()


def test_what_it_cannot_mend_is_refused():
    with pytest.raises(UsageError, match="map-style dataset"):
        walker("1 step", tolerant([torch.ones(1)], 1)).fit()
    with pytest.raises(UsageError, match="tolerant's most must be a whole number"):
        tolerant(DataLoader(Noisy()), 0.1)


class Failing(Noisy):
    """Its 31st sample fails in some way, while a file says so."""

    def __init__(self, how, switch):
        super().__init__()
        self.how, self.switch = how, switch

    def __getitem__(self, index):
        if index == 30 and self.switch.exists():
            if self.how == "raises":
                raise KeyError("corrupt")
            time.sleep(300)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("how", "options", "named"),
    [
        ("raises", {}, "sample 30 of"),
        ("raises", {"num_workers": 2}, "sample 30 of"),
        ("hangs", {"num_workers": 1, "timeout": 2}, "samples 28, 29, 30, 31"),
    ],
)
def test_without_it_the_error_names_the_sample_and_the_finished_steps_are_saved(how, options, named, run_dir, tmp_path):
    def fit(folder):
        classifier(data=DataLoader(Failing(how, tmp_path / "switch"), 4, **options), accumulate=2).fit(folder)

    (tmp_path / "switch").touch()
    with pytest.raises(KeyError if how == "raises" else RuntimeError, match=named):
        fit(run_dir)
    assert checkpoint_steps(run_dir) == [0, 3]  # the step that failed had read one of its two batches
    assert named in json.loads((run_dir / "run.json").read_text())["reason"]
    (tmp_path / "switch").unlink()
    options = {}
    fit(run_dir)
    fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_a_sampler_with_a_state_is_saved_as_it_stood(run_dir, tmp_path):
    class Once(Noisy):
        reads = 0

        def __getitem__(self, index):
            Once.reads += 1
            if Once.reads == 70:
                raise OSError("a glitch")
            return super().__getitem__(index)

    def fit(folder):
        sampler = crashing.Curriculum()
        data = DataLoader(Once(), 4, sampler=sampler)
        classifier(data=data, accumulate=2, hooks=[crashing.At(sampler.harder, 3, 7)]).fit(folder)

    with pytest.raises(OSError, match="a glitch"):
        fit(run_dir)
    assert checkpoint_steps(run_dir)[-1] == 8
    fit(run_dir)
    fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_a_dataset_whose_state_has_seen_the_failed_batch_is_not_saved(run_dir):
    class Counting(Numbers):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    with pytest.raises(OSError, match="sample 5"):
        walker("1 epoch", DataLoader(Counting(9, {5}), 2)).fit(run_dir)
    assert checkpoint_steps(run_dir) == [0]


@pytest.mark.parametrize("fails_at", [5, 9, 15])
@pytest.mark.parametrize("stateful", [False, True])
def test_an_iterable_that_fails_loses_no_step(stateful, fails_at, run_dir, tmp_path):
    class Plain(IterableDataset):
        reads = place = 0

        def __iter__(self):
            for index in range(self.place, 8):
                Plain.reads += 1
                if Plain.reads == fails_at:
                    raise OSError("a glitch")
                self.place = index + 1 if stateful else 0
                yield torch.tensor(float(index))
            self.place = 0

    class Stateful(Plain):
        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    def fit(folder):
        walker("3 epochs", DataLoader(Stateful() if stateful else Plain(), 1), accumulate=2).fit(folder)

    with pytest.raises(OSError, match="a glitch"):
        fit(run_dir)
    assert checkpoint_steps(run_dir)[-1] == lines(run_dir)[-1]["step"] > 0
    fit(run_dir)
    fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_a_bad_validation_sample_loses_no_step(run_dir, tmp_path):
    def fit(folder, bad):
        classifier(validate=Validate(DataLoader(Flawed(12, bad), 5))).fit(folder)

    with pytest.raises(KeyError, match="sample 11"):
        fit(run_dir, [11])
    assert checkpoint_steps(run_dir) == [0, 5]
    fit(run_dir, [])
    fit(tmp_path / "unbroken", [])
    assert_same_run(tmp_path / "unbroken", run_dir)


def worker_killed_in_a_step(run_dir, kill):
    def review(model, batch, ctx):
        if kill and ctx.step == 2:
            (worker,) = torch.multiprocessing.active_children()
            os.kill(worker.pid, signal.SIGKILL)
            time.sleep(0.2)  # torch's own handler would raise here
        return classify(model, batch, ctx)

    data = DataLoader(Noisy(), 4, shuffle=True, num_workers=1)
    classifier("1 epoch", data=data, review=review).fit(run_dir, progress=False)


def test_a_worker_that_is_killed_during_a_step_loses_none(run_dir, tmp_path):
    assert processes.run(worker_killed_in_a_step, run_dir, True, output=tmp_path / "output") == 1
    assert "while waiting for the samples" in (tmp_path / "output").read_text()
    assert checkpoint_steps(run_dir)[-1] >= 3
    for folder in (run_dir, tmp_path / "unbroken"):
        worker_killed_in_a_step(folder, False)
    assert_same_run(tmp_path / "unbroken", run_dir)


def on_three(folder):
    with pytest.raises(UsageError, match="allows 1"):
        flawed(accumulate=1, most=1).fit(folder / "run", progress=False)
    for name in ("run", "unbroken"):
        flawed(accumulate=1).fit(folder / name, progress=False)


def test_three_processes_leave_out_what_one_does(tmp_path):
    assert processes.run_ranks(3, on_three, tmp_path) == [0] * 3
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    assert "the finished steps are saved" in (tmp_path / "run" / "log.txt").read_text()
    flawed(accumulate=3).fit(tmp_path / "one")
    assert left_out(tmp_path / "run") == left_out(tmp_path / "one")
