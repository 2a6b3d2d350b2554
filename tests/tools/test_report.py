"""`onward report`: the page is parsed, and its curves are read back through its own axes."""

import json
import math
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward import Review, Validate
from onward.tools.report.charts import Axis
from onward.tools.report.history import Curve
from tests.support import Crash, CrashAt, fit_with_crashes, folder_content, lines, slope, walker
from tests.support.cli import cli  # noqa: F401

# ruff: noqa: F811


class Page(HTMLParser):
    def __init__(self, path="page.html"):
        super().__init__()
        self.root = Element("root")
        self._open = [self.root]
        self.feed(Path(path).read_text(encoding="utf-8"))
        assert self._open == [self.root]

    def handle_starttag(self, tag, attributes):
        element = SubElement(self._open[-1], tag, dict(attributes))
        if tag not in ("meta", "input", "br"):
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        SubElement(self._open[-1], "words").text = data

    def table(self, name):
        rows = self.root.findall(f".//table[@id='{name}']/tr")
        return [[words(cell) for cell in row if cell.tag != "words"] for row in rows]

    def chart(self, title):
        (figure,) = (each for each in self.root.iter("figure") if words(each.find(".//h3")) == title)
        return Chart(figure)


class Chart:
    def __init__(self, figure):
        self.figure = figure
        self.log = "log scale" in words(figure)

    def _read(self, axis, percent):
        ticks = self.figure.findall(f".//text[@class='{axis}']")
        labels = [float(words(tick).removeprefix("step ").replace("k", "e3").replace("M", "e6")) for tick in ticks]
        log = self.log and axis == "y"
        line = np.polyfit([float(tick.get(axis)[:-1]) for tick in ticks], np.log(labels) if log else labels, 1)
        return np.exp(np.polyval(line, percent)) if log else np.polyval(line, percent)

    def curves(self):
        """For each, its unbroken pieces, as rows of step and value."""
        found = []
        for path in self.figure.findall(".//path[@class='curve']"):
            pieces = [np.array(each.split("L")[1].split(), float) / 10 for each in path.get("d").split("M")[1:]]
            found.append([np.c_[self._read("x", each[::2]), self._read("y", each[1::2])] for each in pieces])
        return found

    def marks(self, name):
        uses = self.figure.findall(f".//use[@href='#{name}']")
        return sorted(round(self._read("x", float(use.get("x")[:-1]))) for use in uses)


def words(element):
    return " ".join("".join(element.itertext()).split())


def report(cli, *runs):
    outcome = cli("report", *runs, "--out", "page.html")
    assert outcome.status == 0, outcome.err
    return Page()


def with_log(name, rows, log="metrics.jsonl"):
    if not Path(name).exists():
        walker("1 step").fit(name, progress=False)
    Path(name, log).write_text("".join(json.dumps(row) + "\n" for row in rows))


def training(values):
    return [{"step": step, "epoch": 0, "split": "train", "loss": value} for step, value in enumerate(values, 1)]


def test_the_curves_and_marks_lie_where_the_run_put_them(cli):
    def make():
        def review(model, batch, ctx):
            if ctx.training:
                return Review(slope(model, batch, ctx).loss * (math.nan if ctx.step == 12 else 1))
            return Review((model.w + 4) ** 2 + 1)  # best at step 4, so step 6 backs off

        hooks, recover = [onward.BackOff(1, 0.5, times=1)], onward.Rollback("5 steps", check="1 step")
        return walker("16 steps", review=review, validate=Validate([torch.ones(1)]), hooks=hooks, recover=recover)

    fit_with_crashes(make, "run", [9])
    before = folder_content("run")
    page = report(cli, "run")
    assert folder_content("run") == before
    chart = page.chart("loss")
    for (drawn,), split in zip(chart.curves(), ["train", "val"], strict=True):
        np.testing.assert_allclose(drawn, [[line["step"], line["loss"]] for line in lines("run", split)], atol=0.05)
    assert [chart.marks(name) for name in ("best", "back_off", "restart", "rollback")] == [[4], [6], [9], [13]]
    assert "damaged" not in words(page.root)
    assert page.chart("lr").marks("back_off") == [6]
    assert page.chart("lr").marks("best") == []
    assert [row[1:3] for row in page.table("events")[1:]] == [["6", "back-off"], ["9", "restart"], ["13", "rollback"]]
    assert page.table("runs")[1] == [
        "run",
        "finished",
        "100 % of 16 steps",
        "16",
        "loss 1 at step 4",
        "reached 16 steps",
    ]


@pytest.mark.parametrize("count", [2, 6])
def test_only_the_settings_that_differ_are_compared(cli, count):
    for number in range(count):
        config = {"same": 1, "kind": [1, "1"][number % 2], "lr": 1 + number} | ({"extra": None} if number else {})
        walker("2 steps", lr=1 + number, seed=0).fit(f"sweep/{number}", progress=False, config=config)
    page = report(cli, "sweep")
    table = page.table("differing")
    rows = table[1:] if count == 2 else zip(*(row[1:] for row in table), strict=True)  # many runs get a row each
    assert {name: values[:2] for name, *values in rows} == {
        "config.kind": ["1", '"1"'],
        "config.extra": ["-", "null"],
        "config.lr": ["1", "2"],  # and not the optimizer's rate again
    }
    assert "config.same" in words(page.root.find(".//dl"))
    ends = [curve[0][-1, 1] for curve in page.chart("train loss").curves()]
    assert ends == pytest.approx([-1 - number for number in range(count)], abs=0.02)


def test_other_data_is_a_difference_and_so_is_a_rate_that_is_not_the_configs(cli):
    for size in 2, 3:
        data = DataLoader(TensorDataset(torch.ones(size)), collate_fn=lambda rows: rows[0][0][None])
        walker("1 step", data, lr=2 * size, seed=0).fit(f"runs/{size}", progress=False, config={"lr": size})
    rows = {name: values for name, *values in report(cli, "runs").table("differing")}
    assert (rows["config.lr"], rows["optimizer.lr"]) == (["2", "3"], ["4", "6"])
    assert ["2", "3"] in [values for name, values in rows.items() if name.startswith("data.train")]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_of_many_runs_the_best_come_first_and_have_colours_of_their_own(cli, mode):
    walker("1 step", validate=Validate([torch.ones(1)], mode=mode)).fit("run", progress=False)
    info = json.loads(Path("run/run.json").read_text())
    for number in range(12):
        info["result"]["best"]["score"] = number
        Path(shutil.copytree("run", f"runs/{number}"), "run.json").write_text(json.dumps(info))
    labels = list(report(cli, "runs").root.iter("label"))
    assert [int(words(label)) for label in labels] == sorted(range(12), reverse=mode == "max")
    assert [label.get("class").split()[1] for label in labels] == [f"c{number}" for number in range(9)] + ["c9"] * 3


def test_a_run_that_diverged_does_not_flatten_the_others(cli):
    for name, values in {"a": [4, 3, 2], "b": [5, 4, 3], "c": [3, 1e30, None]}.items():
        with_log(f"runs/{name}", [row | {"lr": row["loss"]} for row in training(values)])
    page = report(cli, "runs")
    chart = page.chart("train loss")
    drawn = {tuple(curve[0][:, 1].round(1)) for curve in chart.curves()}
    assert drawn == {(4, 3, 2), (5, 4, 3), (3, 5.4)}  # the last leaves at the top
    assert "higher" in words(chart.figure)
    assert "higher" not in words(page.chart("train lr").figure)


def test_more_splits_than_colours_get_a_chart_each(cli):
    with_log("run", [row | {"split": f"set{number}"} for number in range(11) for row in training([1, 2])])
    assert len(report(cli, "run").chart("set10 loss").curves()) == 1


def test_the_best_is_ringed_among_equals_in_a_thinned_curve(cli):
    walker("1 step", validate=Validate([torch.ones(1)], mode="max")).fit("run", progress=False)
    info = json.loads(Path("run/run.json").read_text())
    info["result"]["best"] |= {"step": 1001, "score": 1.0}
    Path("run/run.json").write_text(json.dumps(info))
    with_log("run", [row | {"split": "val"} for row in training([0.5] * 1000 + [1.0] * 1000)])
    assert report(cli, "run").chart("loss").marks("best") == pytest.approx([1001], abs=2)


def test_time_is_weighted_by_seconds_and_a_kill_loses_some(cli):
    def window(step, seconds, loading):
        figures = {"samples_per_second": step, "tokens_per_second": 9 * step, "peak_memory_gib": 2, "mfu": 0.4}
        return {"step": step, "seconds": seconds, "loading": loading, "other": 1 - loading, "tokens": 99, **figures}

    rows = [{"step": 0, "event": "start"}, window(10, 10, 1), window(20, 40, 0), window(30, 50, 0)]
    rows += [{"step": 20, "event": "resume", "seconds": 40}, window(25, 50, 1) | {"event": "pause", "reason": "SIGINT"}]
    rows += [
        {"step": 25, "event": "resume", "seconds": 50},
        window(30, 60, 0),
        {"step": 30, "event": "energy", "kwh": 1},
    ]
    rows += [{"step": 30, "latency/median": 3}, window(30, 70, 0) | {"event": "end"}]
    with_log("run", [row | {"time": "noon"} for row in rows], "timings.jsonl")
    page = report(cli, "run")
    titles = [span.get("title") for span in page.root.findall(".//div[@class='bar']/span")]
    assert titles == ["loading: 20.0 s, 25.0 %", "other: 60.0 s, 75.0 %"]
    assert all(page.chart(name).curves() for name in ("tokens_per_second", "peak_memory_gib", "mfu"))
    assert words(page.root.find(".//span[@class='total']")) == "70.0 s + 10.0 s lost"
    np.testing.assert_allclose(
        page.chart("samples_per_second").curves()[0][0], [[10] * 2, [20] * 2, [30] * 2], atol=0.1
    )
    assert [row[1:] for row in page.table("events")[1:]] == [
        ["20", "restart", "after a kill or a failure, at noon; it had come to step 30"],
        ["25", "restart", "after a pause by SIGINT, at noon"],
    ]


def test_nulls_are_gaps_and_only_damage_in_the_middle_is_reported(cli):
    with_log("run", training([1, 2, None, 4, None, 6, 7]))
    with open("run/metrics.jsonl", "ab") as file:
        file.write('{"step": 8, "epoch": 0, "split": "train", "é'.encode()[:-1])
    page = report(cli, "run")
    assert [piece[:, 1].round().tolist() for piece in page.chart("loss").curves()[0]] == [[1, 2], [4], [6, 7]]
    assert page.chart("loss").marks("hole") == [3, 5]
    assert "damaged" not in words(page.root)
    with open("run/metrics.jsonl", "ab") as file:
        file.write(b'\n[]\n\n{"step": 9, "epoch": 0, "split": "train", "loss": 9}\n')
    page = report(cli, "run")
    assert "2 damaged lines in metrics.jsonl of run" in words(page.root)
    assert page.chart("loss").curves()[0][-1][-1] == pytest.approx([9, 9], abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [[], [None], [0], [0.1, 0.1 + 1e-17], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [0, 5e-324], [1, math.inf]]
)
def test_any_numbers_can_be_drawn(cli, values):
    with_log("run", training(values))
    for svg in report(cli, "run").root.findall(".//figure//svg"):
        places = [float(each.get(key)[:-1]) for each in svg.iter("circle") for key in ("cx", "cy")]
        assert all(0 <= place <= 100 for place in places)


def test_a_chart_without_a_finite_value_has_no_scale_to_misread(cli):
    with_log("run", training([None, None]))
    chart = report(cli, "run").chart("loss")
    assert (chart.marks("hole"), chart.figure.findall(".//text[@class='y']")) == ([1, 2], [])


def test_an_axis_has_a_few_distinct_labels_that_say_where_they_are():
    generator = np.random.default_rng(0)
    for _ in range(500):
        low = generator.choice([-1, 1]) * 10 ** generator.uniform(-9, 9)
        axis = Axis(np.array([low, low + abs(low) * 10 ** generator.uniform(-8, 8)]), margin=0.06, may_be_log=True)
        places, labels = zip(*axis.ticks(), strict=True)
        assert 2 <= len(labels) <= 6
        values = np.array([float(label.replace("k", "e3").replace("M", "e6")) for label in labels])
        np.testing.assert_allclose(axis.place(values), places, atol=0.01)


def test_a_loss_gets_a_log_scale_and_an_accuracy_does_not():
    steps = np.arange(1.0, 1000)
    assert Axis(7 / steps, may_be_log=True).log
    assert not Axis(steps / (steps + 200), may_be_log=True).log


def test_thinning_keeps_the_extremes_of_every_stretch():
    values = np.random.default_rng(0).standard_cauchy(200_000)
    values[[77, 150_001]] = math.nan
    curve = Curve()
    for step, value in enumerate(values.tolist()):
        curve.add(step, value)
    steps, kept = curve.points()
    stretches = [values[start : start + 512] for start in range(0, len(values), 512)]
    expected = {512 * n + pick(each) for n, each in enumerate(stretches) for pick in (np.nanargmin, np.nanargmax)}
    assert steps.tolist() == sorted(expected | {0, 77, 150_001, 199_999})
    np.testing.assert_array_equal(kept, values[steps.astype(int)])


def test_a_long_run_makes_a_small_page_with_its_one_spike(cli):
    rows = training([500 if step == 12_345 else 1 + step % 7 / 10 for step in range(1, 40_001)])
    events = [{"step": step, "epoch": 0, "split": "event", "event": "skip"} for step in range(5000)]
    with_log("run", rows + events)
    page = report(cli, "run")
    ((drawn,),) = page.chart("loss").curves()
    assert drawn[drawn[:, 1].argmax()] == pytest.approx([12_345, 500], rel=0.01)
    assert page.table("events")[-1][3].startswith("5000 ")
    assert Path("page.html").stat().st_size < 50_000


def test_names_and_settings_stay_text_and_nothing_is_fetched(cli):
    text = "\"'><img src=x><script>{{ 7 * 7 }}&amp;"

    class Say(onward.Hook):
        def after_step(self, trainer):
            trainer.log(text, 1)
            trainer.event(text, **{text: text})
            trainer.stop(text + "\u202e")

    for number in range(2):
        config = {text: f"</style></title>{number}", "shared": text}
        walker("1 step", hooks=[Say()]).fit(f"{text}/{text}{number}", progress=False, config=config)
    for runs in [text], [f"{text}/{text}0"]:
        page = report(cli, *runs)
        assert not {each.tag for each in page.root.iter()} & {"img", "script", "link", "a"}
        assert {each.get("href", "#")[0] for each in page.root.iter()} == {"#"}
        assert not any("src" in each.attrib for each in page.root.iter())
        assert not re.search(r"url\(|@import|://", Path("page.html").read_text(encoding="utf-8"))
        assert page.table("runs")[1][0] == text + "0"
        assert page.table("runs")[1][-1] == text + r"\u202e"
        assert page.table("events")[1][2:] == [text, f"{text} {text}"]
        assert page.chart(f"train {text}" if runs == [text] else text).curves()


def test_a_run_without_lines_and_a_bad_folder_still_give_a_page(cli):
    with pytest.raises(Crash):
        walker("5 steps", hooks=[CrashAt(0)]).fit("runs/new", progress=False)
    shutil.copytree("runs/new", "runs/bad")
    Path("runs/bad/run.json").write_text("{")
    outcome = cli("report", "--out", "new/folder/page.html", "runs")
    assert outcome.status == 1
    assert "bad/run.json is not valid JSON" in outcome.err
    text = words(Page("new/folder/page.html").root)
    assert "Nothing has been logged yet" in text
    assert "bad/run.json is not valid JSON" in text


def test_refusals_write_nothing(cli, monkeypatch):
    walker("1 step").fit("run", progress=False)
    before = folder_content(".")
    cli("report", "run").refused("--out report.html")
    cli("report", "--out", "page.html").refused("name a run folder")
    cli("report", "run", "--out", "run/metrics.jsonl").refused("HTML file")
    cli("report", "nowhere", "--out", "page.html").refused("no such folder")
    cli("report", "run", "--out", "run/run.json/page.html").refused("could not write")
    monkeypatch.setitem(sys.modules, "jinja2", None)
    cli("report", "run", "--out", "page.html").refused("'.[plots]'")
    assert folder_content(".") == before
