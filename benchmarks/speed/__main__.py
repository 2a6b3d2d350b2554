"""onward beside a hand-written loop, Lightning, Ignite and Accelerate, as Markdown tables (Linux).

    make benchmark
    python benchmarks/speed [--only mlp cnn ...] [--quick] [--device cuda]

All loops train the same model on the same data with one thread, taking turns every few steps. A round is one epoch,
with its logging; start-up and the final save lie outside the rounds. A figure is the median of the rounds' paired
ratios, with their quartiles. The loops must agree on the loss of every step of a short run, or nothing is timed.
"""

import argparse
import gc
import importlib
import os
import platform
import re
import statistics
import sys
from importlib.metadata import version
from pathlib import Path
from time import perf_counter

import costs
import torch
from jobs import JOBS
from loops import PEERS
from relay import forked, race, same_loss

DEFAULTS = ["by hand", "by hand again", "onward", *PEERS]
RACES = {  # the loops, and the rounds of each start
    "mlp": (DEFAULTS, 6),
    "tensors": (["by hand", "by hand again", "onward", "tuned"], 4),
    "cnn": ([*DEFAULTS, "tuned", "methods"], 3),
    "lstm": (DEFAULTS, 3),
    "transformer": (DEFAULTS, 3),
}
STARTS = 3
PARTS = [*RACES, "lightning", "resume", "import", "memory"]


def spread(values, unit="x"):
    if len(values) == 1:
        return f"{values[0]:.3f}{unit}"
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.3f}{unit} ({low:.3f} to {high:.3f})"


def ratios(mine, theirs):
    return [one / other for one, other in zip(mine, theirs, strict=True)]


def milliseconds(seconds):
    return f"{1e3 * statistics.median(seconds):.4g} ms"


def table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) + "\n" if rows else ""


class Report:
    def __init__(self, quick, device):
        self.quick, self.device = quick, device
        self.targets, self.loops, self.jobs = [], [], []

    def verdict(self, what, measured, target, met):
        self.targets.append([what, measured, target, "met" if met else "**missed**"])

    def at_most(self, what, values, limit, unit="x"):
        self.verdict(what, spread(values, unit), f"{limit:.2f}{unit} or less", statistics.median(values) <= limit)

    def steps(self, name):
        job, (loops, rounds) = JOBS[name], RACES[name]
        loss, gap = same_loss(job, [loop for loop in loops if loop not in ("by hand again", "methods")], self.device)
        steps, opening, closing = race(job, loops, *((1, 1) if self.quick else (STARTS, rounds)), self.device)
        over_hand = {loop: ratios(steps[loop], steps["by hand"]) for loop in loops}
        if name != "tensors":
            self.at_most(f"Defaults over by hand, {job.title}", over_hand["onward"], 1.05 if name == "mlp" else 1.02)
        if name == "mlp":
            fastest = min(PEERS, key=lambda peer: statistics.median(over_hand[peer]))
            values = ratios(steps["onward"], steps[fastest])
            what = f"Defaults over the fastest peer ({fastest}), {job.title}"
            self.verdict(what, spread(values), "below 1x", statistics.median(values) < 1)
        if "tuned" in loops:
            self.at_most(f"`tune=True` over by hand, {job.title}", over_hand["tuned"], 0.8 if name == "cnn" else 0.6)
        if "methods" in loops:
            what = f"EMA, pruning, clipping and a schedule over defaults, {job.title}"
            self.at_most(what, ratios(steps["methods"], steps["onward"]), 1.03)
        cells = [spread(over_hand[loop]) if loop in loops else "" for loop in DEFAULTS[1:]]
        more = [1e6 * (own - hand) for own, hand in zip(steps["onward"], steps["by hand"], strict=True)]
        self.loops.append([job.title, milliseconds(steps["by hand"]), f"{statistics.median(more):+.0f} µs", *cells])
        once = [milliseconds(each["onward"]) for each in (opening, closing)]
        self.jobs.append([job.title, str(len(steps["onward"])), f"{loss:.4f}", f"{gap:.1e}", *once])

    def lightning(self):
        job, variants = JOBS["mlp"], ["", " with self.log"]
        loops = ["by hand", *(trainer + each for trainer in ("Lightning", "from_lightning") for each in variants)]
        same_loss(job, loops, self.device)
        steps, _, _ = race(job, loops, *((1, 1) if self.quick else (STARTS, 6)), self.device)
        for each in variants:
            values = ratios(steps["from_lightning" + each], steps["Lightning" + each])
            self.at_most(f"`from_lightning` over Lightning{each}, {job.title}", values, 0.75)

    def resuming(self):
        far, rounds = (1000, 3) if self.quick else (100_000, 21)
        with forked(lambda pipe: costs.resuming(10, far, rounds)) as ask:
            early, late = ask()
        self.at_most(f"Resuming at batch {far:,} over batch 10 ({milliseconds(early)})", ratios(late, early), 1.2)

    def importing(self):
        rounds = 1 if self.quick else 5
        statement = "from onward import Trainer"
        self.at_most(f"`{statement}` on top of torch", costs.importing(statement, rounds), 0.15, " s")
        seconds, imported = costs.helping(rounds)
        measured = f"{spread(seconds, ' s')}, {'with' if imported else 'without'} torch"
        self.verdict("`onward --help`", measured, "without torch", not imported)

    def memory(self):
        for name in ["mlp"] if self.quick else ["mlp", "large"]:
            (hand, state), (own, _) = costs.memory(name, "by hand"), costs.memory(name, "onward")
            self.verdict(
                f"Peak memory over by hand ({hand / 1e6:.0f} MB), {JOBS[name].title}",
                f"{(own - hand) / 1e6:+.1f} MB",
                f"{(state + 0.05 * hand) / 1e6:+.1f} MB: a checkpoint of {state / 1e6:.1f} MB and 5 %",
                own <= 1.05 * hand + state,
            )

    def __str__(self):
        once = ["onward's start-up", "Its last step and final save"]
        tables = [
            table(["What", "Median (quartiles)", "Target", "Verdict"], self.targets),
            table(["Job", "A step by hand", "onward adds", "By hand again", *DEFAULTS[2:]], self.loops),
            table(["Job", "Rounds", "Checked loss", "Largest relative gap", *once], self.jobs),
        ]
        return "\n".join(filter(None, tables))


def hardware(device):
    if device == "cuda":
        with forked(lambda pipe: torch.cuda.get_device_name()) as ask:  # CUDA must not start before a fork
            return ask()
    cpu = dict(re.findall(r"(?m)^(.+?)\t+: (.*)", Path("/proc/cpuinfo").read_text()))
    if "cpu family" not in cpu:
        return platform.machine()
    return (
        f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})"  # a virtual machine's name is vague
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the rows to measure")
    parser.add_argument("--quick", action="store_true", help="one round of each, to try the benchmark itself")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the timed steps")
    options, began = parser.parse_args(), perf_counter()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    torch.set_num_threads(1)
    if options.device == "cpu":  # one core, so that background threads are not free
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    libraries, modules = ["torch", "onward"], ["torch._dynamo", "onward.api"]
    if "lightning" in options.only or any(PEERS.keys() & RACES[part][0] for part in options.only if part in RACES):
        libraries += ["lightning", "pytorch-ignite", "accelerate"]
        modules += ["lightning", "ignite.engine", "accelerate"]
    try:
        for module in modules:  # once, ahead of the forks
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}; `make benchmark` installs the dependency group 'peers'") from None
    gc.freeze()  # or each fork's first full collection would copy every page
    report = Report(options.quick, options.device)
    others = {
        "lightning": report.lightning,
        "resume": report.resuming,
        "import": report.importing,
        "memory": report.memory,
    }
    for part in dict.fromkeys(options.only):
        print(f"{perf_counter() - began:4.0f} s  {part}", file=sys.stderr)
        if part in RACES:
            report.steps(part)
        else:
            others[part]()
    print(report)
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    print(f"{hardware(options.device)}, one thread; Python {platform.python_version()}, {versions}.")
    print(f"It took {perf_counter() - began:.0f} s." + " A quick run's figures mean little." * options.quick)


if __name__ == "__main__":
    main()
