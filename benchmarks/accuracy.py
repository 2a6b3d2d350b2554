"""The recipes' accuracy on real data, through the command line. It fails if a target is missed.

    python benchmarks/accuracy.py DATA [--only NAME ...] [--seed N] [--keep FOLDER]

DATA holds fsdd/manifest.csv and tinyshakespeare.txt; docs/figures.md says where to get them.
The gpt2 job downloads distilbert/distilgpt2 and needs about 5 GB of disk.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onward

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "finetune_gpt2.py"


def train(run, *arguments, kill_after=None):
    """Runs `onward train` to its end. With `kill_after`, it is first killed once that step is saved."""
    command = [sys.executable, "-m", "onward", "train", *map(str, arguments), "--run-dir", str(run), "--quiet"]
    if kill_after is not None:
        with subprocess.Popen(command) as process:
            while process.poll() is None and not any(step >= kill_after for step in saved_steps(run)):
                time.sleep(0.05)
            time.sleep(1)  # so that there is work to lose
            process.kill()
        if process.returncode != -signal.SIGKILL:
            raise SystemExit(f"{run.name} ended with {process.returncode} before it could be killed")
    subprocess.run(command, check=True)
    return json.loads((run / "run.json").read_text())["result"]


def saved_steps(run):
    return [int(path.name[5:]) for path in run.glob("checkpoints/step-" + "[0-9]" * 8)]


def lines(run, name, **wanted):
    parsed = map(json.loads, (run / name).read_text().splitlines())
    return [line for line in parsed if wanted.items() <= line.items()]


def resumed_at(run):
    return lines(run, "timings.jsonl", event="resume")[0]["step"]


def fsdd(data, run, seed):
    result = train(run, "audio", "--data", data / "fsdd/manifest.csv", "--seed", seed, "--cache", f"{run}-cache")
    accuracy = result["test"]["accuracy"]
    return f"test accuracy {accuracy:.2%} (at least 98.5 %)", accuracy >= 0.985


def fsdd_methods(data, run, seed):
    flags = ["--mixup", 0.2, "--swa", "--prune", 0.8, "--save-every", "100 steps", "--cache", f"{run}-cache"]
    result = train(run, "audio", "--data", data / "fsdd/manifest.csv", "--seed", seed, *flags, kill_after=600)
    weights = [each for each in onward.load_weights(run, average=True).values() if each.ndim >= 2]
    sparsity = sum(int((each == 0).sum()) for each in weights) / sum(each.numel() for each in weights)
    accuracy = result["test"]["swa/accuracy"]
    return (
        f"the average's test accuracy {accuracy:.2%} (at least 97.5 %), sparsity {sparsity:.3f} (0.800), "
        f"killed and resumed from step {resumed_at(run)} of {result['step']}",
        accuracy >= 0.975 and round(sparsity, 3) == 0.8,
    )


def fsdd_speaker(data, run, seed):
    manifest = run.with_suffix(".csv")
    with (data / "fsdd/manifest.csv").open() as source, manifest.open("w", newline="") as target:
        rows = [[data / "fsdd" / row["path"], row["label"], row["speaker"]] for row in csv.DictReader(source)]
        csv.writer(target).writerows([["path", "label", "speaker"], *rows])
    flags = ["--group", "speaker", "--seed", seed, "--split-seed", seed, "--cache", f"{run}-cache"]
    result = train(run, "audio", "--data", manifest, *flags)
    with (run / "test/predictions.csv").open(encoding="utf-8-sig") as file:
        speakers = {row["speaker"] for row in csv.DictReader(file)}
    return f"test accuracy {result['test']['accuracy']:.2%} on {', '.join(speakers)}", len(speakers) == 1


def shakespeare(data, run, seed):
    bits = {}
    for carry in ("true", "false"):
        train(run / carry, "text", "--data", data / "tinyshakespeare.txt", "--seed", seed, "--carry", carry)
        bits[carry] = lines(run / carry, "metrics.jsonl", split="val")[-1]["bits_per_char"]
    return (
        f"{bits['true']:.3f} bits a character (at most 2.48); reset at each chunk {bits['false']:.3f} (0.10 worse)",
        bits["true"] <= 2.48 and bits["false"] - bits["true"] >= 0.10,
    )


def gpt2(data, run, seed):
    arguments = [f"{EXAMPLE}:finetune", "--data", data / "tinyshakespeare.txt", "--seed", seed, "--steps", 12]
    arguments += ["--batch-size", 2, "--accumulate", 2, "--tokens", 64, "--val-paragraphs", 20]
    unbroken, killed = run / "unbroken", run / "killed"
    train(unbroken, *arguments)
    train(killed, *arguments, "--save-every", "4 steps", kill_after=4)
    first, second = (onward.load_weights(each, "last") for each in (unbroken, killed))
    same = first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
    same = same and (unbroken / "metrics.jsonl").read_bytes() == (killed / "metrics.jsonl").read_bytes()
    before, *_, after = (line["loss"] for line in lines(killed, "metrics.jsonl", split="val"))
    return (
        f"validation loss {before:.3f} to {after:.3f}; killed and resumed from step {resumed_at(killed)} of 12, "
        f"weights and metrics.jsonl {'equal' if same else 'DIFFER from'} those of an unbroken run",
        same and after < before and resumed_at(killed) < 12,
    )


def main():
    jobs = {job.__name__: job for job in (fsdd, fsdd_methods, fsdd_speaker, shakespeare, gpt2)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs; by default they are deleted")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True)
    missed = False
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            began = os.times()
            text, met = jobs[name](options.data.resolve(), Path(options.keep or scratch, name), options.seed)
            now = os.times()
        cpu = now.children_user + now.children_system - began.children_user - began.children_system
        times = f"{now.elapsed - began.elapsed:.0f} s, {cpu:.0f} s of CPU"
        print(f"{name}: {text}; {times}{'' if met else '; MISSED'}", flush=True)
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
