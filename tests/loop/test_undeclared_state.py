"""State that nobody has declared comes back on resuming, and what is no state does not."""

import collections
import itertools
import json
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import OnwardWarning, Review
from tests.support import (
    Crash,
    CrashAt,
    Noisy,
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    classify,
    folder_content,
    processes,
)
from tests.support.hidden_state import KINDS, AfterStep, Augmented, Centred, attributes, scaled


def inexact(run_dir):
    return json.loads((run_dir / "run.json").read_text()).get("inexact", [])


def stored(run_dir):
    """The undeclared state of the last checkpoint, as text; empty if it has none."""
    file = run_dir / "checkpoints" / f"step-{checkpoint_steps(run_dir)[-1]:08d}" / "state.json"
    entry = dict(json.loads(file.read_text())["loop"]["dict"]).get("undeclared")
    return json.dumps(entry) if entry else ""


class Signal(onward.Hook):
    def __init__(self, step, number):
        self.step, self.number = step, number

    def after_step(self, trainer):
        if trainer.step == self.step:
            trainer.weights("last")  # which waits for the save that is under way
            os.kill(os.getpid(), self.number)


def train_until_signal(kind, run_dir, step, number):
    trainer = KINDS[kind]()
    trainer.hooks, trainer.save_every = [*trainer.hooks, Signal(step, number)], 5
    trainer.fit(run_dir, progress=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_really_killed_run_equals_an_unbroken_one(kind, tmp_path):
    """It goes on from the middle of an epoch, from the end of one, and from just before the end of one."""
    KINDS[kind]().fit(tmp_path / "unbroken", progress=False)
    for step, number, code in [(3, signal.SIGTERM, 143), (8, signal.SIGKILL, -9), (9, signal.SIGTERM, 143)]:
        assert processes.run_ranks(1, train_until_signal, kind, tmp_path / "broken", step, number) == [code]
    KINDS[kind]().fit(tmp_path / "broken", progress=False)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    assert inexact(tmp_path / "broken") == []


@pytest.mark.parametrize("kind", ["attributes", "linked_objects", "set_epoch_that_adds_up", "teacher_made_at_start"])
@pytest.mark.parametrize("how", ["higher limit", "after a failure", "in memory"])
def test_second_fit_of_one_trainer(kind, how, tmp_path):
    (unbroken := KINDS[kind]()).fit(progress=False)
    trainer, folder = KINDS[kind](), None if how == "in memory" else tmp_path
    if how == "after a failure":  # the objects have gone beyond the only checkpoint, that of step 0
        trainer.hooks.append(CrashAt(3))
        with pytest.raises(Crash):
            trainer.fit(folder, progress=False)
        trainer.hooks.pop()
    else:
        trainer.until = "7 steps"
        trainer.fit(folder, progress=False)
    trainer.until = "15 steps"
    trainer.fit(folder, progress=False)
    assert_same_weights(unbroken.model.state_dict(), trainer.model.state_dict())


def test_edit_between_two_fits_stands():
    trainer = attributes()
    trainer.fit(progress=False)
    trainer.model.calls, trainer.until = 100, "17 steps"
    trainer.fit(progress=False)
    assert trainer.model.calls == 102


def test_finished_run_gives_its_state_to_the_rest_of_the_script(tmp_path):
    attributes().fit(tmp_path, progress=False)
    (again := attributes()).fit(tmp_path, progress=False)
    assert again.model.calls == 15


def test_fork_and_replay_go_on_with_it(tmp_path):
    (parent := attributes()).save_every, parent.keep = 5, "all"
    parent.fit(tmp_path / "parent", progress=False)
    (fork := attributes()).fit(tmp_path / "fork", fork_from=tmp_path / "parent", fork_step=7, progress=False)
    assert_same_weights(parent.model.state_dict(), fork.model.state_dict())
    assert onward.replay(tmp_path / "parent", 3, trainer=parent).confirmed == [3]
    assert parent.model.calls == 15


def test_checkpoint_is_scored_with_the_state_that_it_had(tmp_path):
    batches = list(DataLoader(Noisy(12), 6))

    def build(until="15 steps"):
        return classifier(until, model=Centred(), save_every=5, keep="all", predict=lambda model, x, ctx: model(x[0]))

    (short := build("5 steps")).fit(progress=False)
    (trainer := build()).fit(tmp_path, progress=False)
    for asked in (trainer, build()):
        calls = asked.model.calls
        found = asked.predict(batches, run_dir=tmp_path, checkpoint=5)
        assert torch.equal(found.outputs, short.predict(batches).outputs)
        assert asked.model.calls == calls


def test_rollback_returns_tensors_and_what_is_spoilt_but_no_counter():
    baseline = [0.0]

    def review(model, batch, ctx):
        loss = classify(model, (batch[0] * (torch.nan if ctx.training and ctx.step == 6 else 1), batch[1]), ctx).loss
        baseline[0] += float(loss.detach()) * ctx.training
        return Review(loss * (1 + baseline[0]))

    trainer = classifier("15 steps", model=Centred(), review=review, recover=onward.Rollback("3 steps"), validate=None)
    result = trainer.fit(progress=False)
    assert [line["event"] for line in result.history if "event" in line] == ["rollback"]
    assert trainer.model.calls == 15 and trainer.model.centre.isfinite().all() and baseline[0] > 0


class Counting(onward.Hook):
    def __init__(self, rate):
        self.settings_ = {"rate": rate, "steps": 0}

    def start(self, trainer):
        self.limit, self.folder, self.began, self.first = (
            trainer.until.amount,
            f"/{trainer.step}",
            time.time(),
            trainer.step,
        )
        self.lock, self.total = threading.Lock(), 0

    def after_step(self, trainer):
        self.settings_["steps"] += 1
        self.total += 1


def test_what_the_script_sets_anew_keeps_its_new_value(tmp_path):
    classifier("4 steps", hooks=[Counting(0.1)]).fit(tmp_path, progress=False)
    before = time.time()
    classifier("6 steps", hooks=[hook := Counting(0.2)]).fit(tmp_path, progress=False)
    assert (hook.settings_, hook.limit, hook.folder) == ({"rate": 0.2, "steps": 6}, 6, "/4")
    assert (hook.total, hook.first) == (6, 0) and hook.began >= before


@pytest.mark.parametrize("fraction", [0, 0.125])
def test_a_count_that_equals_the_time_of_day_is_no_clock(fraction, tmp_path):
    def count(trainer):
        trainer.model.tokens += tokens
        return trainer.model.tokens / time.time()

    tokens = float(int(time.time()) // 2) + fraction
    for until in ("2 steps", "3 steps"):
        trainer = classifier(until, hooks=[AfterStep(count)])
        trainer.model.tokens = 0.0
        trainer.fit(tmp_path, progress=False)
    assert trainer.model.tokens == 3 * tokens


def test_a_time_from_the_data_is_no_clock(tmp_path):
    row = {"timestamp": int(time.time()) - 86400.25}

    def note(trainer):
        trainer.model.newest = row["timestamp"]

    for _ in range(2):
        trainer = classifier("2 steps", hooks=[AfterStep(note)])
        trainer.model.newest = 0.0
        trainer.fit(tmp_path, progress=False)
    assert trainer.model.newest == row["timestamp"]


class Stamping(onward.Hook):
    def __init__(self):
        self.direct, self.passed_on, self.table, self.cell = None, 0.0, {"at": 0.0}, [0.0]

    def after_step(self, trainer):
        self.direct = time.time()
        stamp = time.time()
        self.passed_on = stamp + 60
        self.table["at"] = stamp
        self.cell[0] = stamp


def test_a_reading_of_the_clock_keeps_its_age_over_a_pause(tmp_path, monkeypatch):
    classifier("2 steps", hooks=[Stamping()]).fit(tmp_path, progress=False)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
    classifier("2 steps", hooks=[hook := Stamping()]).fit(tmp_path, progress=False)
    readings = [hook.direct, hook.passed_on - 60, hook.table["at"], hook.cell[0]]
    assert readings == pytest.approx([time.time()] * 4, abs=600, rel=0)


def test_an_ordered_dict_is_sound_after_a_new_key_is_undone():
    from onward.objects.baseline import Scope, remember
    from onward.objects.user_code import UserCode

    table = collections.OrderedDict(first=1)
    restore = remember(Scope(nn.Module(), UserCode(), others=[("table", table)]))
    table["second"] = 2
    restore()
    assert list(table.items()) == [("first", 1)]


def test_a_state_dict_may_read_a_config_that_raises_for_unknown_names():
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Configured(onward.Hook):
        def state_dict(self):
            return {"rate": self.config.rate}

        def load_state_dict(self, state):
            pass

    (hook := Configured()).config = Config(rate=1)
    assert classifier("1 step", hooks=[hook]).fit(progress=False).step == 1


def test_declared_state_is_not_stored_twice(tmp_path):
    class Declaring(onward.Hook):
        n = 0

        def after_step(self, trainer):
            self.n += 1
            trainer.model[1].eval()
            trainer.model[0].requires_grad_(False)

        def state_dict(self):
            return {"count": self.n}

        def load_state_dict(self, state):
            self.n = state["count"]

    hooks = [Declaring(), onward.Anneal("model.3.p", onward.Linear(final=0.5)), onward.EMA(0.5)]
    classifier(hooks=hooks).fit(tmp_path, progress=False)
    assert stored(tmp_path) == ""


def test_activations_that_nothing_reads_are_not_stored(tmp_path):
    class Showing(nn.Linear):
        def forward(self, x):
            self.attention = x.repeat(1, 1000)
            return super().forward(x)

    classifier("2 steps", model=Showing(4, 2)).fit(tmp_path, progress=False)
    assert stored(tmp_path) == ""


class Lazy(Noisy):
    """Opens a file when first read, and keeps what it has read."""

    def __init__(self):
        super().__init__()
        self.opened, self.file, self.samples = False, None, {}

    def __getitem__(self, index):
        if not self.opened:
            self.opened, self.file = True, open(__file__)  # noqa: SIM115
        self.samples.setdefault(index, torch.zeros(100_000))
        return self.x[index] + self.file.tell(), self.y[index]


def test_handles_and_caches_are_left_out_and_do_no_harm(tmp_path):
    assert_resumes_exactly(lambda: classifier(data=DataLoader(Lazy(), 8)), tmp_path, [3, 7])
    assert stored(tmp_path / "broken") == "" and inexact(tmp_path / "broken") == []


@pytest.mark.parametrize(
    "held",
    [
        {"api_key": "hunter2-hunter2"},
        {"url": "https://me:hunter2@host"},
        {"headers": {"Authorization": "x hunter2"}},
        {"error": "no login with password=hunter2"},
    ],
)
def test_secret_is_not_stored(held, tmp_path):
    hook = AfterStep(lambda trainer: vars(hook).update(json.loads(json.dumps(held))))
    classifier("2 steps", hooks=[hook]).fit(tmp_path, progress=False)
    assert [name for name, content in folder_content(tmp_path).items() if b"hunter2" in content] == []


def with_iterator():
    counter = itertools.count()
    return scaled(lambda _: 1 + 0 * next(counter))


def with_lock_and_counter():
    def count(trainer):
        hook.lock, hook.calls = threading.Lock(), trainer.step

    return classifier("15 steps", hooks=[hook := AfterStep(count)])


def with_counter_beside_a_lock():
    held = {}
    return scaled(lambda loss: held.update(lock=threading.Lock(), loss=loss) or 1)


def with_counter_in_workers():
    class Counting(Noisy):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    return classifier("15 steps", data=DataLoader(Counting(), 8, num_workers=1))


def with_too_much():
    history = collections.deque()
    return scaled(lambda _: history.extend([0] * 1_000_001 * (not history)) or 1)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (with_iterator, "variable counter is an iterator"),
        (with_lock_and_counter, "hooks.after_step.lock holds a lock.*calls cannot come back"),
        (with_counter_beside_a_lock, "variable held holds a lock.*numbers beside"),
        (with_counter_in_workers, "data.train.dataset.reads changes in loader workers"),
        (with_too_much, "variable history is too large"),
    ],
)
def test_what_cannot_be_saved_is_named_once_and_makes_a_resumed_run_inexact(build, words, tmp_path):
    def count(caught):  # the garbage of other tests may warn meanwhile
        return sum(issubclass(warning.category, OnwardWarning) for warning in caught)

    trainer = build()
    trainer.until, trainer.save_every = "4 steps", 1
    with pytest.warns(OnwardWarning, match=words) as caught:
        trainer.fit(tmp_path, progress=False)
    assert count(caught) == 1 and inexact(tmp_path) == []
    with pytest.warns(OnwardWarning, match=f"not exact: it was resumed, and .*{words}") as caught:
        build().fit(tmp_path, progress=False)
    assert count(caught) == len(inexact(tmp_path)) == 1


def test_validation_that_is_cut_short_counts_once(tmp_path):
    class Seen(onward.Hook):
        batches = 0

        def __init__(self, fails):
            self.fails = fails

        def after_batch(self, trainer, batch, review, split):
            self.batches += split == "val"
            if self.fails and self.batches == 2:
                raise Crash

    with pytest.raises(Crash):
        classifier("5 steps", hooks=[Seen(True)]).fit(tmp_path, progress=False)
    assert checkpoint_steps(tmp_path)[-1] == 5
    classifier("5 steps", hooks=[hook := Seen(False)]).fit(tmp_path, progress=False)
    assert hook.batches == 3


def test_workers_do_not_repeat_each_others_draws():
    draws = []

    class Drawing(Augmented):
        def __getitem__(self, index):
            return self.x[index], self.y[index], self.rng.random()

    def review(model, batch, ctx):
        draws.extend(batch[2].tolist())
        return classify(model, batch[:2], ctx)

    classifier("2 epochs", data=DataLoader(Drawing(), 8, num_workers=2), review=review, validate=None).fit(
        progress=False
    )
    assert len(set(draws)) == 80


@pytest.mark.gpu
def test_tensors_and_generators_return_to_the_device(tmp_path):
    def build(until):
        model, own = Centred(), torch.Generator("cuda").manual_seed(0)
        model.centre = model.centre.cuda()
        trainer = scaled(
            lambda _: 1 + torch.rand((), generator=own, device="cuda"), model=model, compute=onward.Compute("cuda")
        )
        trainer.until = until
        return trainer

    (unbroken := build("6 steps")).fit(progress=False)
    for until in ("3 steps", "6 steps"):
        (resumed := build(until)).fit(tmp_path, progress=False)
    assert resumed.model.centre.is_cuda
    assert_same_weights(unbroken.model.state_dict(), resumed.model.state_dict())


def test_compiled_wrapper_may_come_or_go(tmp_path):
    classifier("3 steps", model=Centred()).fit(tmp_path, progress=False)
    with torch.compiler.set_stance("force_eager"):
        classifier("5 steps", model=torch.compile(model := Centred())).fit(tmp_path, progress=False)
    assert model.calls == 5


@pytest.mark.parametrize(("consulted", "other_rate", "first"), [(False, False, 1), (True, True, 1), (False, True, 3)])
def test_only_a_mere_record_starts_afresh_and_only_with_other_settings(consulted, other_rate, first, tmp_path):
    def run(until, other_rate=False):
        steps = []
        note = (lambda _: steps.append(len(steps) + 1)) if consulted else lambda trainer: steps.append(trainer.step)
        trainer = classifier(until, hooks=[AfterStep(note)])
        trainer.objective.optimizer.param_groups[0]["lr"] /= 1 + other_rate
        trainer.fit(tmp_path, progress=False, accept_changes=other_rate)
        return steps

    run("2 steps")
    assert run("4 steps", other_rate) == list(range(first, 5))


def count_on_each_process(run_dir, until):
    rank, seen = int(os.environ["RANK"]), []
    classifier(until, hooks=[AfterStep(lambda _: seen.extend([rank] * (rank != 1)))]).fit(run_dir, progress=False)
    assert seen == [rank] * int(until.split()[0]) * (rank != 1)


def test_each_process_has_its_own(tmp_path):
    for until in ("2 steps", "4 steps"):
        assert processes.run_ranks(3, count_on_each_process, tmp_path, until) == [0, 0, 0]


def test_checkpoint_cannot_name_a_librarys_class_or_function():
    from onward.objects.baseline import Baseline, Scope
    from onward.objects.packing import MisfitError, Unpacker
    from onward.objects.user_code import UserCode

    made = [[False, "object", "threading:Thread", None, None, ["items", []]]]
    unpacker = Unpacker(Baseline(Scope(nn.Module(), UserCode())), made, {})
    for tree in (["made", 0], ["global", "os:system"], ["global", "this:s"], ["method", "text", "upper"]):
        with pytest.raises(MisfitError):
            unpacker.unpack(tree)


@pytest.mark.parametrize(
    "kind", ["attributes", "generators", "linked_objects", "large_ring_buffer", "second_optimizer"]
)
def test_remembered_state_comes_back(kind):
    from onward.loop.trainer import handle_of

    def try_twice(trainer):
        restore, losses = handle_of(trainer)._core.undeclared.remember(), []
        for _ in range(2):
            torch.manual_seed(0)
            with torch.no_grad():
                review = trainer.objective.review(trainer.model, batch, onward.Context(training=True))
            losses.append(float(review.loss))
            restore()
        assert losses[0] == losses[1]

    batch = next(iter(DataLoader(Noisy(), 8)))
    (plain := KINDS[kind]()).fit(progress=False)
    (tried := KINDS[kind]()).hooks.append(AfterStep(try_twice))
    tried.fit(progress=False)
    assert_same_weights(plain.model.named_parameters(), tried.model.named_parameters())
