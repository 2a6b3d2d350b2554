"""The working tree beside an earlier commit: the same bytes, and no slower (Linux).

    python benchmarks/same_bytes.py [COMMIT or TREE] [--jobs plain ...] [--processes 1 3] [--cache FOLDER]
    python benchmarks/same_bytes.py [COMMIT or TREE] --time

Each job of tests/support/crashing.py runs unbroken under the commit's source. The working tree must give the same
weights, optimizer state, averages and metrics.jsonl, byte for byte, in two ways: in an unbroken run of its own, and
by resuming a run of the commit that was killed with SIGKILL.

With --time, the tiny MLP of benchmarks/speed trains under both sources, which take turns every 100 steps.
"""

import argparse
import gc
import hashlib
import multiprocessing
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "21197fb"

# Nothing here imports onward at the top, since each process first chooses the source that it runs.


class RunFailed(Exception):
    """A run did not end as it should have."""


def source_of(reference, scratch):
    """The `src` folder of an unpacked tree, or of a commit, which is unpacked in `scratch`."""
    if Path(reference, "src", "onward").is_dir():
        return Path(reference, "src").resolve()
    archive = scratch / "source.tar"
    if subprocess.run(["git", "archive", "--output", archive, reference, "src"], cwd=ROOT).returncode:
        raise SystemExit(f"{reference} is neither a commit of this repository nor a folder that holds src/onward")
    shutil.unpack_archive(archive, scratch, filter="data")
    return scratch / "src"


def use_source(source):
    """Makes this process, and those that it starts, import onward from `source`."""
    sys.path[:0] = [str(source), str(ROOT)]
    os.environ["PYTHONPATH"] = str(source)
    import onward

    if not Path(onward.__file__).is_relative_to(source):
        raise RuntimeError(f"onward comes from {onward.__file__}, not from {source}")


def interpreter(source):
    """An executor whose one process runs onward from `source`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_source, (source,))


def cache_key(source):
    """A name that changes with the source, the jobs and the libraries that do the arithmetic."""
    digest = hashlib.sha256(f"{version('torch')} {version('numpy')}".encode())
    jobs = [ROOT / "tests/support/__init__.py", ROOT / "tests/support/crashing.py"]
    for file in [*sorted(source.rglob("*.py")), *jobs]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def job_names():
    from tests.support import crashing

    return list(crashing.RELEASED_JOBS)


def die_after_checkpoint(step):
    """Once a checkpoint of at least `step` exists, this process is killed just before the next one is complete."""
    saved = 0

    def audit(event, arguments):
        nonlocal saved
        if event == "os.rename" and (name := re.fullmatch(r"step-(\d+)", Path(arguments[1]).name)):
            if saved >= step:
                os.kill(os.getpid(), signal.SIGKILL)
            saved = int(name[1])

    sys.addaudithook(audit)


def fit(job, run_dir, kill_step):
    from tests.support import crashing

    if kill_step is not None:
        die_after_checkpoint(kill_step)
    crashing.JOBS[job]().fit(run_dir, progress=False)


def run(job, size, run_dir, kill_step=None):
    """Runs a job on `size` real processes, to its end or until the first of them is killed."""
    from tests.support import processes

    output = Path(f"{run_dir}-output")
    output.mkdir(parents=True)
    with processes.ranks(size, fit, job, run_dir, kill_step, output=output) as ranks:
        if kill_step is None:
            codes, expected = [rank.wait(600) for rank in ranks], [0] * size
        else:
            codes, expected = [ranks[0].wait(600)], [-signal.SIGKILL]
    if codes != expected:
        last_line = (output / "0.txt").read_text().strip().rpartition("\n")[2]
        raise RunFailed(f"exit codes {codes}: {last_line}")


def make_reference(job, size, folder):
    """Leaves an unbroken run and a killed one in `folder`, which appears only when both are there."""
    from tests.support import checkpoint_steps

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        runs = Path(scratch, "runs")
        run(job, size, runs / "unbroken")
        run(job, size, runs / "killed", kill_step=checkpoint_steps(runs / "unbroken")[-1] // 3)
        runs.rename(folder)


def differences(job, size, reference, run_dir, resume):
    """Runs a job, anew or from the reference's killed run, and names what differs from the unbroken reference."""
    from tests.support import checkpoint_steps, lines, outcome

    if resume:
        shutil.copytree(reference / "killed", run_dir)
    run(job, size, run_dir)
    if resume:  # a run that began again would give the same bytes too
        saved = checkpoint_steps(reference / "killed")[-1]
        resumed = [line["step"] for line in lines(run_dir, name="timings.jsonl") if line.get("event") == "resume"]
        if resumed != [saved]:
            raise RunFailed(f"it did not resume at step {saved}")
    expected, found = outcome(reference / "unbroken"), outcome(run_dir)
    return [name for name in expected | found if expected.get(name) != found.get(name)]


def verdict(comparison):
    try:
        different = comparison.result()
    except RunFailed as error:
        return f"FAILED with {error}"
    return f"DIFFERENT in {', '.join(different)}" if different else "same"


def compare_bytes(source, jobs, sizes, cache, scratch):
    """Prints a line for each job and number of processes. Tells whether all were the same."""
    cache = cache / cache_key(source)
    cache.mkdir(parents=True, exist_ok=True)
    all_same = True
    with interpreter(source) as earlier, interpreter(ROOT / "src") as current:
        known = current.submit(job_names).result()
        if unknown := set(jobs or ()) - set(known):
            raise SystemExit(f"there is no job {unknown.pop()!r}; the jobs are: {', '.join(known)}")
        for size, job in product(sizes, jobs or known):
            name = f"{job}-on-{size}"
            reference = cache / name
            try:
                if not reference.exists():
                    earlier.submit(make_reference, job, size, reference).result()
            except RunFailed as error:
                print(f"{name:<20} the commit's own run FAILED with {error}", flush=True)
                all_same = False
                continue
            compare = partial(current.submit, differences, job, size, reference)
            unbroken = verdict(compare(scratch / f"{name}-unbroken", resume=False))
            resumed = verdict(compare(scratch / f"{name}-resumed", resume=True))
            print(f"{name:<20} unbroken: {unbroken}; resumed: {resumed}", flush=True)
            all_same = all_same and unbroken == resumed == "same"
    if not all_same:
        print(f"The commit's runs are in {cache}, and the working tree's in {scratch}.")
    return all_same


def compare_time(source, starts=5, rounds=6):
    """Prints the MLP's time per step under the working tree, over its time under `source`."""
    sys.path.insert(0, str(ROOT / "benchmarks" / "speed"))
    import torch
    from jobs import JOBS
    from loops import LOOPS, with_onward
    from relay import race

    def train(source, work):
        use_source(source)
        with_onward(work)

    # The commit runs twice, so that its ratio to itself shows the method's own error.
    sources = {"the commit": source, "the commit again": source, "the working tree": ROOT / "src"}
    LOOPS.update({name: partial(train, folder) for name, folder in sources.items()})
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # one core, so that background threads are not free
    gc.freeze()  # or each fork's first full collection would copy every page
    seconds, _, _ = race(JOBS["mlp"], list(sources), starts, rounds, "cpu")
    base = seconds.pop("the commit")
    print(f"A step under the commit: {1e3 * statistics.median(base):.3f} ms. Over that, in {len(base)} rounds:")
    for name, times in seconds.items():
        ratios = [mine / theirs for mine, theirs in zip(times, base, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"{name:<17} {median:.3f}x (quartiles {low:.3f} to {high:.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", nargs="?", default=RELEASE, help="a commit or an unpacked tree (the release)")
    parser.add_argument("--jobs", nargs="+", help="the jobs to compare (all)")
    parser.add_argument("--processes", nargs="+", type=int, default=[1], help="the numbers of processes (1)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the commit's runs for the next call")
    parser.add_argument("--time", action="store_true", help="compare the time of a step, and not the bytes")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as unpacked:
        source = source_of(options.reference, Path(unpacked).resolve())
        if options.time:
            compare_time(source)
            return
        scratch = Path(tempfile.mkdtemp(prefix="onward-same-bytes-"))  # it stays if there is something to look at
        if not compare_bytes(source, options.jobs, options.processes, (options.cache or scratch).resolve(), scratch):
            raise SystemExit(1)
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
