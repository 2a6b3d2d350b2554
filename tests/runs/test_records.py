"""Records and events on their own: what is written comes back, and what earlier versions wrote is upgraded."""

import ast
import hashlib
import json
from dataclasses import fields, replace
from pathlib import Path

import pytest

import onward
from onward import Clock, StoreError
from onward.base.errors import Cause
from onward.base.ranking import Best
from onward.runs import events, formats, layout
from onward.runs.attempts import attempts_in
from onward.runs.compare import first_difference
from onward.runs.records import Change, Origin, Outcome, ParameterCounts, Record, State
from tests.support.released import FIXTURES
from tests.support.stored import facts, run_info

FULL = run_info(
    status=State.FINISHED,
    reason="reached 9 steps",
    result=Outcome(9, 1, Best(6, 0, 0.25), {"loss": 0.5, "auc": None}, ["test/confusion.csv"]),
    forked_from=Origin("s3://bucket/parent", 3, "b" * 32, ["lr was 1 and is now 2"]),
    parameters=ParameterCounts(3, 2, 1),
    tuning={"fused": True},
    heartbeat=True,
    inexact=["a kernel is not deterministic"],
    git={"commit": "abc", "modified": False},
    settings={"seed": 0, "config.name": "é", "config.sizes": [1, {"a": None}]},
    data={"train": {"list#0 length": 4}},
)
EVENTS = [
    events.Window(step=3, seconds=1.5, tokens=0, samples=0, figures={"loading": 0.25, "mfu": None}),
    events.Window(step=3),
    events.Started(step=0, seconds=0.0, processes=1),
    events.Resumed(step=4, processes=2, after=Cause.STORAGE, changes=[Change("config.a b", "a b was 1 and is now 2")]),
    events.Paused(step=5, reason="the job is nearly over", cause=Cause.TIME_LIMIT, figures={"saving": 1.0}),
    events.Ended(step=9, seconds=2.0),
    events.Failed(step=2, cause=Cause.LOST_PROCESS),
    events.Stalled(step=2, reason="no progress"),
    events.Hung(step=2, reason="no progress"),
    events.RestartChecked(step=6, outcome=events.Finding.DIFFERS, by="lines", reason="the loss"),
    events.EnergyUsed(step=7, kwh=0.5, kg_co2=0.0),
]


def read_info(content):
    return formats.read_run_json(content, "here")


def resealed(content):
    unsealed = {key: value for key, value in content.items() if key != "sha256"}
    seal = hashlib.sha256(json.dumps(unsealed, sort_keys=True).encode()).hexdigest()
    return json.dumps(unsealed | {"sha256": seal}).encode()


@pytest.mark.parametrize("info", [FULL, run_info(), run_info(forked_from=Origin("parent", 3, "b" * 32, []))])
def test_run_json_comes_back(info):
    text = formats.run_json(info, owner="me")
    assert read_info(json.loads(text)) == info
    assert formats.owner_in(text.encode()) == "me"


@pytest.mark.parametrize("run", [None, FULL])
def test_a_manifest_comes_back_without_what_changes_in_a_run(run):
    clock = Clock(6, 0.5, 2.0, 0.25, 1.0, tokens=7.5, samples=12, previous_tokens=6, previous_samples=10)
    about = replace(facts(6, needs=[3]), clock=clock, best=Best(3, 0, 1.0), early=True, horizon="9 steps", run=run)
    manifest = formats.read_manifest(formats.manifest_json(6, about, {"a": "1"}).encode(), "here")
    lasting = run and replace(run, status=State.INTERRUPTED, reason=None, result=None, settings={})
    assert (manifest.step, manifest.files, manifest.about) == (6, {"a": "1"}, replace(about, run=lasting))


@pytest.mark.parametrize("event", EVENTS, ids=lambda event: type(event).__name__)
def test_an_event_comes_back(event):
    assert formats.read_event(json.loads(formats.json_line(formats.event_line(event)))) == event


def test_a_line_of_metrics_comes_back_with_null_for_what_is_not_finite():
    line = formats.json_line(formats.record_line(Record(3, 1, "val/ema", {"loss": float("inf"), "é": 2})))
    assert line == '{"step": 3, "epoch": 1, "split": "val/ema", "loss": null, "é": 2}'
    assert formats.read_record(json.loads(line)) == Record(3, 1, "val/ema", {"loss": None, "é": 2})


@pytest.mark.parametrize("name", ["format-1", "format-1-finished", "format-2", "format-3", "format-3-loop"])
def test_nothing_that_a_release_stored_is_lost_in_reading(name):
    """Each stored value is written again, beside the keys that have been added since."""

    def is_within(old, new):
        if isinstance(old, dict):
            return all(key in new and is_within(value, new[key]) for key, value in old.items())
        return old == new

    def without(content, *keys):
        return {key: value for key, value in content.items() if key not in keys}

    stored = json.loads((FIXTURES / name / "run.json").read_text())
    assert is_within(without(stored, "format", "owner"), json.loads(formats.run_json(read_info(stored))))
    for file in (FIXTURES / name).glob("checkpoints/*/manifest.json"):
        manifest = formats.read_manifest(file.read_bytes(), file)
        again = json.loads(formats.manifest_json(manifest.step, manifest.about, manifest.files))
        assert is_within(without(json.loads(file.read_text()), "format", "sha256"), again)
    for line in map(json.loads, (FIXTURES / name / "timings.jsonl").read_text().splitlines()):
        assert is_within(line, formats.event_line(formats.read_event(line)))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"event": "pause", "reason": "SIGUSR1"}, {"cause": "SIGUSR1"}),
        ({"event": "pause", "reason": "the job's time limit"}, {"cause": Cause.TIME_LIMIT}),
        ({"event": "pause", "reason": "something else"}, {"cause": Cause.PAUSE}),
        ({"event": "pause", "reason": "the time limit", "cause": "SIGTERM"}, {"cause": "SIGTERM"}),
        ({"event": "failure"}, {"cause": Cause.FAILURE}),
        ({"event": "start"}, {"processes": 1, "seconds": None, "after": None, "changes": []}),
        ({"event": "of a later version", "count": 2}, {"figures": {"count": 2}}),
    ],
)
def test_an_older_line_gets_the_fields_that_it_lacks(line, expected):
    event = formats.read_event({"step": 1, "time": events.now(), **line})
    assert {name: getattr(event, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("train.batch_size was 4 and is now 8", "train.batch_size"),
        ("optimizer.lr at the start of its schedule was 0.1 and is now 0.2", "optimizer.lr"),
        ("the number of processes was 2 and is now 1, and each had data of its own", "processes"),
    ],
)
def test_an_older_change_is_named_by_its_sentence(text, setting):
    line = {"step": 1, "time": events.now(), "event": "resume", "changes": [text]}
    assert formats.read_event(line).changes == [Change(setting, text)]


def test_run_json_may_lack_just_the_keys_that_a_resume_does_without():
    stored, needed = json.loads(formats.run_json(FULL)), set()
    for field in fields(FULL):
        try:
            read_info({key: value for key, value in stored.items() if key != field.name})
        except formats.MalformedKeyError:
            needed.add(field.name)
    assert needed == {"status", "result", "seed", "until", "horizon", "versions", "hardware", "settings", "data"}
    assert read_info(stored | {"of a later version": 1}) == FULL


@pytest.mark.parametrize("change", [{"seed": "0"}, {"status": "asleep"}, {"settings": []}, {"result": {"step": 1}}])
def test_a_value_of_the_wrong_type_is_named(change):
    with pytest.raises(formats.MalformedKeyError, match=next(iter(change))):
        read_info(json.loads(formats.run_json(FULL)) | change)


def test_a_run_of_format_1_always_gets_the_same_id():
    """A tracker knows the run by it. This is the one that 0.2 gave."""
    assert (
        read_info(json.loads((FIXTURES / "format-1" / "run.json").read_text())).id == "44139066a3435c58a13d4c5a120d2c3d"
    )


def test_an_altered_manifest_is_damaged_and_a_newer_one_is_refused():
    content = json.loads(formats.manifest_json(6, facts(6), {}))
    assert formats.read_manifest(json.dumps(content | {"step": 7}).encode(), "here") is None
    assert formats.read_manifest(resealed(content | {"of a later version": 1}), "here").about == facts(6)
    with pytest.raises(StoreError, match="upgrade onward"):
        formats.read_manifest(resealed(content | {"format": formats.FORMAT + 1, "about": None}), "here")


def test_each_attempt_gets_the_cause_of_its_end():
    def resumed(step, after=None):
        return events.Resumed(step=step, processes=1, after=after)

    log = [
        *(events.Started(step=0, processes=1), resumed(1), events.Paused(step=2, reason="", cause="SIGTERM")),
        *(resumed(2, Cause.KILL), events.Failed(step=3, cause=Cause.LOST_PROCESS), resumed(3, Cause.STORAGE)),
        *(events.Hung(step=4, reason=""), resumed(4), events.Ended(step=5)),
    ]
    causes = [Cause.KILL, "SIGTERM", Cause.STORAGE, Cause.HANG, Cause.FINISHED]
    assert [(attempt.step, attempt.cause) for attempt in attempts_in(log)] == list(enumerate(causes))


@pytest.mark.parametrize(
    ("stored", "short"),
    [
        ("onward.core.schedules.Cosine", "onward.Cosine"),
        (['{"class_path": "onward.store.keep.Keep"}'], ['{"class_path": "onward.Keep"}']),
        ({"a": ["onward.hooks.ema.EMA", 1]}, {"a": ["onward.EMA", 1]}),
        *((same, same) for same in ("onward.recipes.digits.Net", "my.onward.a.Net", "onward.notes.txt", None)),
    ],
)
def test_only_the_paths_of_onwards_classes_are_shortened(stored, short):
    assert formats.without_own_modules(stored) == short


@pytest.mark.parametrize(
    ("name", "decisive"),
    [
        *((name, True) for name in ("loss", "critic/loss", "loss/time", "lr/head", "grad_norm")),
        *((name, False) for name in ("ms_ssim", "duration_error", "accuracy", "gate/open", "items")),
        *((name, None) for name in ("step_time", "tokens/s", "gpu_mem_gb", "samples_per_second")),
    ],
)
def test_all_values_are_compared_but_those_that_measure_the_machine(name, decisive):
    difference = first_difference(Record(1, 0, "train", {name: 1.0}), Record(1, 0, "train", {name: 2.0}))
    assert (difference and difference.decisive) == decisive


def test_a_comparison_names_a_decisive_difference_first_and_takes_null_for_what_is_not_finite():
    earlier = Record(1, 0, "train", {"accuracy": 1, "loss": None, "dropped": 1})
    assert first_difference(earlier, Record(1, 0, "train", {"accuracy": 1, "loss": float("nan"), "new": 2})) is None
    difference = first_difference(earlier, Record(1, 0, "train", {"accuracy": 0, "loss": 2.0}))
    assert difference == ("the train loss was not finite and is now 2.0", True)


def test_no_other_package_spells_the_name_of_a_runs_file():
    """A sentence for people may name one, so only text without spaces counts."""
    files = (layout.INFO, layout.CONFIG, layout.METRICS, layout.TIMINGS, layout.TEXT_LOG, layout.INDEX)
    names = {*files, layout.MANIFEST, layout.STATE, layout.CHECKPOINTS, layout.stalls_file(0)}
    root = Path(onward.__file__).parent
    spelling = {
        path.relative_to(root)
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and " " not in (text := str(node.value)) and names & set(text.split("/"))
    }
    assert {path.parts[0] for path in spelling} == {"runs"}, spelling
